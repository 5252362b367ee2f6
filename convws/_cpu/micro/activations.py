"""The functions of one vector and two constants that epilogues and elementwise steps apply.

In an elementwise step, a binary function takes another vector in place of the first constant.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from convws._core.geometry import DType
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    both_bits,
    differing_bits,
    either_bits,
    multiply_add,
    negative,
    smaller,
    splat,
    to_exponent,
    where_equal,
    where_less,
    zeros,
)
from convws._cpu.jit.simd import maximum as larger
from convws._cpu.micro import elementary
from convws._cpu.micro.elementary import LOG_2, LOG_2_REST

Activation = Callable[[Lanes, Lanes, Lanes], Lanes]

_UNARY = (
    *("identity", "affine", "divide_by", "absolute", "clip", "leaky_relu"),
    *("hardsigmoid", "hardswish", "decay", "sigmoid", "silu", "tanh", "elu", "erf", "gelu"),
)
_BINARY = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "prelu"),
    *("less", "less_equal", "equal", "mask", "unless", "and", "or", "xor"),
)
UNARY, BINARY = _UNARY + elementary.UNARY, _BINARY + elementary.BINARY


@functools.cache
def activation(name: str, kind: Vector) -> Activation:
    """All keep a NaN, but for comparisons, which give 0 or 1, and the masks.

    `mask` gives the second constant where its other vector is 0, and `unless` where it is not.
    """
    if name not in (*UNARY, *BINARY):
        raise ValueError(f"{name!r} is not one of {', '.join((*UNARY, *BINARY))}")
    if name not in _UNARY + _BINARY:
        return elementary.function(name, kind)
    is_float = kind.element.kind == "f"
    dtype: DType = kind.element if is_float else np.dtype(float)
    info, is_single = np.finfo(dtype), dtype.itemsize == 4
    inverses = [1 / math.factorial(n) for n in range(7 if is_single else 13, 0, -1)]
    terms = [(-1) ** n / math.factorial(n) for n in range(6 if is_single else 13, -1, -1)]
    lowest, rounder = math.log(2) * info.minexp, 1.5 * 2.0**info.nmant + info.maxexp - 1
    highest = math.log(2) * info.maxexp
    tail = _normal_tail(9 if is_single else 24) if name in ("gelu", "erf") else (0.0,)
    near_zero = [
        2 / math.sqrt(math.pi) * term / (2 * n + 1) for n, term in enumerate(reversed(terms))
    ][::-1]
    series, of_minus, of_tail, of_square = (
        elementary.polynomial(kind, [*each]) for each in (inverses, terms, tail, near_zero)
    )

    @helper
    def exponential(power: Lanes) -> tuple[Lanes, Lanes]:
        """Return exp(power) and exp(power) - 1, as 2**n * exp(rest). No power is positive."""
        is_normal = where_less(power, splat(kind, lowest), zeros(kind), splat(kind, 1.0))
        power = where_less(power, splat(kind, lowest), splat(kind, lowest), power)
        shifted = multiply_add(power, splat(kind, 1 / math.log(2)), splat(kind, rounder))
        n, scale = shifted - splat(kind, rounder), to_exponent(shifted) * is_normal
        rest = multiply_add(n, splat(kind, -LOG_2), power)
        rest = multiply_add(n, splat(kind, -LOG_2_REST), rest)
        part = series(rest) * rest
        return multiply_add(part, scale, scale), multiply_add(part, scale, scale - splat(kind, 1.0))

    @helper
    def minus_abs(x: Lanes) -> Lanes:
        return where_less(x, zeros(kind), x, negative(x))

    @helper
    def identity(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        return x

    @helper
    def affine(x: Lanes, slope: Lanes, offset: Lanes) -> Lanes:
        return multiply_add(x, slope, offset)

    @helper
    def clip(x: Lanes, low: Lanes, high: Lanes) -> Lanes:
        x = where_less(x, low, low, x)
        return where_less(high, x, high, x)

    @helper
    def leaky_relu(x: Lanes, slope: Lanes, second: Lanes) -> Lanes:
        return where_less(x, zeros(kind), x * slope, x)

    @helper
    def hardsigmoid(x: Lanes, slope: Lanes, offset: Lanes) -> Lanes:
        return clip(multiply_add(x, slope, offset), zeros(kind), splat(kind, 1.0))

    @helper
    def hardswish(x: Lanes, slope: Lanes, offset: Lanes) -> Lanes:
        return x * hardsigmoid(x, slope, offset)

    @helper
    def decay(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        """Return exp(x), where x is not positive."""
        return exponential(x)[0]

    @helper
    def logistic_divisor(x: Lanes) -> Lanes:
        """Return 1 + exp(-x), which may be infinite."""
        x = clip(x, splat(kind, -highest), splat(kind, -lowest))
        shifted = multiply_add(x, splat(kind, -1 / math.log(2)), splat(kind, rounder))
        n = shifted - splat(kind, rounder)
        rest = multiply_add(n, splat(kind, LOG_2_REST), multiply_add(n, splat(kind, LOG_2), x))
        return multiply_add(of_minus(rest), to_exponent(shifted), splat(kind, 1.0))

    @helper
    def sigmoid(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        return splat(kind, 1.0) / logistic_divisor(x)

    @helper
    def silu(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        return x / logistic_divisor(x)

    @helper
    def tanh(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        less_one = exponential(minus_abs(x + x))[1]
        below = less_one / (less_one + splat(kind, 2.0))
        return where_less(x, zeros(kind), below, zeros(kind) - below)

    @helper
    def elu(x: Lanes, alpha: Lanes, second: Lanes) -> Lanes:
        return where_less(x, zeros(kind), alpha * exponential(minus_abs(x))[1], x)

    @helper
    def normal_tail(x: Lanes) -> Lanes:
        t = splat(kind, 3.0) / (splat(kind, 3.0) - minus_abs(x))
        return exponential(x * x * splat(kind, -0.5))[0] * t * of_tail(t - splat(kind, 0.5))

    @helper
    def erf(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        """Near zero the difference would cancel, so a series takes over."""
        beyond = normal_tail(x * splat(kind, math.sqrt(2)))
        inside = multiply_add(beyond, splat(kind, -2.0), splat(kind, 1.0))
        signed = where_less(x, zeros(kind), negative(inside), inside)
        return where_less(x * x, splat(kind, 0.25), x * of_square(x * x), signed)

    @helper
    def gelu(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        beyond = normal_tail(x)
        return x * where_less(x, zeros(kind), beyond, splat(kind, 1.0) - beyond)

    add, subtract = helper(lambda a, b, _: a + b), helper(lambda a, b, _: a - b)
    multiply, divide = helper(lambda a, b, _: a * b), helper(lambda a, b, _: a / b)
    maximum = helper(lambda a, b, _: larger(a, b))
    less = helper(lambda a, b, _: where_less(a, b, splat(kind, 1.0), zeros(kind)))
    if is_float:
        size = helper(lambda x, first, second: absolute(x))
        minimum = helper(lambda a, b, _: negative(larger(negative(a), negative(b))))
        equal = helper(lambda a, b, _: where_equal(a, b, splat(kind, 1.0), zeros(kind)))
    else:
        size = helper(lambda x, first, second: larger(x, zeros(kind) - x))
        minimum = helper(lambda a, b, _: smaller(a, b))
        equal = helper(lambda a, b, _: splat(kind, 1.0) - less(a, b, b) - less(b, a, b))
    less_equal = helper(lambda a, b, _: less(a, b, b) + equal(a, b, b))
    mask = helper(lambda a, keeps, fill: where_less(zeros(kind), keeps, a, fill))
    unless = helper(lambda a, drops, fill: where_less(zeros(kind), drops, fill, a))
    every = (
        *(identity, affine, divide, size, clip, leaky_relu),
        *(hardsigmoid, hardswish, decay, sigmoid, silu, tanh, elu, erf, gelu),
        *(add, subtract, multiply, divide, maximum, minimum, leaky_relu),
        *(less, less_equal, equal, mask, unless),
        helper(lambda a, b, _: both_bits(a, b)),
        helper(lambda a, b, _: either_bits(a, b)),
        helper(lambda a, b, _: differing_bits(a, b)),
    )
    function: Activation = every[(_UNARY + _BINARY).index(name)]
    return function


def _normal_tail(degree: int) -> tuple[float, ...]:
    """Fit P such that the normal distribution's tail beyond x is exp(-x*x/2) * t * P(t - 1/2).

    Here t is 3 / (3 + x). The highest power comes first.
    """

    def scaled_tail(centred: float) -> float:
        x = 3 / (centred + 0.5) - 3
        return math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) / (centred + 0.5)

    fit = Chebyshev.interpolate(np.vectorize(scaled_tail), degree, domain=(-0.42, 0.5))
    return tuple(map(float, fit.convert(kind=Polynomial).coef[::-1]))
