"""Roots, powers, logarithms, sines and roundings of a vector of floats, to a few units of rounding.

Each takes three vectors, as the functions of `activations` do, and has NumPy's special values,
except that a power of -0 loses its sign.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    any_less,
    both_bits,
    cast,
    either_bits,
    floored,
    larger,
    maximum,
    multiply_add,
    negative,
    rounded,
    slow_cosine,
    slow_sine,
    smaller,
    splat,
    split_exponent,
    square_root,
    to_exponent,
    truncated,
    where_equal,
    where_less,
    zeros,
)

UNARY = ("sqrt", "floor", "rint", "trunc", "exp", "log", "log1p", "softplus", "sin", "cos")
BINARY = ("power", "hypot")
LOG_2, LOG_2_REST = 0.693359375, -2.1219444005469058e-4  # multiples of the first are exact
_PI = Fraction(314159265358979323846264338327950288419716939937510, 10**50)
_WIDE = np.dtype(np.float64)


def polynomial(kind: Vector, terms: list[float]) -> Callable[[Lanes], Lanes]:
    """The highest power comes first."""
    leading, others = terms[0], tuple(terms[1:])

    @helper
    def evaluate(x: Lanes) -> Lanes:
        total = splat(kind, leading)
        for term in others:
            total = multiply_add(total, x, splat(kind, term))
        return total

    return evaluate


def _exponential(kind: Vector) -> Callable[[Lanes], Lanes]:
    info = np.finfo(kind.element)
    degree = 7 if info.bits == 32 else 13
    series = polynomial(kind, [1 / math.factorial(n) for n in range(degree, -1, -1)])
    rounder = 1.5 * 2.0**info.nmant + info.maxexp - 1
    lowest, highest = (math.log(2) * n for n in (info.minexp - info.nmant - 2, info.maxexp + 1))

    @helper
    def exponential(x: Lanes) -> Lanes:
        x = smaller(splat(kind, highest), larger(splat(kind, lowest), x))
        n = rounded(x * splat(kind, 1 / math.log(2)))
        rest = multiply_add(n, splat(kind, -LOG_2_REST), multiply_add(n, splat(kind, -LOG_2), x))
        half = floored(n * splat(kind, 0.5))  # 2**n itself may be out of range
        scaled = series(rest) * to_exponent(half + splat(kind, rounder))
        return scaled * to_exponent(n - half + splat(kind, rounder))

    return exponential


def _logarithm(kind: Vector) -> Callable[[Lanes], Lanes]:
    info = np.finfo(kind.element)
    series = polynomial(
        kind, [2 / (2 * n + 1) for n in range(4 if info.bits == 32 else 10, -1, -1)]
    )
    tiny, shift = float(info.tiny), float(info.nmant)

    @helper
    def logarithm(x: Lanes) -> Lanes:
        zero, one, least = zeros(kind), splat(kind, 1.0), splat(kind, tiny)
        near_one, n = split_exponent(where_less(x, least, x * splat(kind, 2.0**shift), x))
        n, ratio = (
            n - where_less(x, least, splat(kind, shift), zero),
            (near_one - one) / (near_one + one),
        )
        small = multiply_add(n, splat(kind, LOG_2_REST), ratio * series(ratio * ratio))
        y = where_less(x, splat(kind, math.inf), multiply_add(n, splat(kind, LOG_2), small), x)
        y = where_less(x, zero, splat(kind, math.nan), y)
        return where_equal(x, zero, splat(kind, -math.inf), y)

    return logarithm


def _sine(kind: Vector, is_cosine: bool) -> Callable[..., Lanes]:
    """Take away a multiple of pi, in parts that are short enough for their products to be exact."""
    is_single = kind.element.itemsize == 4
    bits, most = (9, 4096.0) if is_single else (30, 2.0**20)
    first = Fraction(round(_PI * 2**bits), 2**bits)
    second = Fraction(round((_PI - first) * 4**bits * 8), 4**bits * 8)
    parts, shift = tuple(map(float, (-first, -second, first + second - _PI))), is_cosine / 2
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6 if is_single else 11, -1, -1)]
    series, slow = polynomial(kind, terms), slow_cosine if is_cosine else slow_sine

    @helper
    def sine(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        turns = rounded(multiply_add(x, splat(kind, 1 / math.pi), splat(kind, shift)))
        rest, half = x, turns * splat(kind, 0.5)
        for part in parts:
            rest = multiply_add(turns - splat(kind, shift), splat(kind, part), rest)
        y = rest * series(rest * rest)
        y = where_less(floored(half), half, negative(y), y)
        if any_less(splat(kind, most), absolute(x)):
            return where_less(splat(kind, most), absolute(x), slow(x), y)
        return y

    return sine


def _power(kind: Vector) -> Callable[..., Lanes]:
    wide = Vector(_WIDE, kind.lanes)  # since the exponent magnifies the logarithm's error
    exponential, logarithm = _exponential(wide), _logarithm(wide)

    @helper
    def power(x: Lanes, exponent: Lanes, second: Lanes) -> Lanes:
        zero, one, half = zeros(kind), splat(kind, 1.0), exponent * splat(kind, 0.5)
        y = cast(kind, exponential(cast(wide, exponent) * logarithm(cast(wide, absolute(x)))))
        y = where_equal(absolute(x), one, one, y)
        signed = where_less(floored(half), half, either_bits(y, both_bits(x, negative(zero))), y)
        no_root = where_less(splat(kind, -math.inf), x, splat(kind, math.nan), y)
        y = where_equal(floored(exponent), exponent, signed, where_less(x, zero, no_root, y))
        return where_equal(exponent, zero, one, y)

    return power


def function(name: str, kind: Vector) -> Callable[..., Lanes]:
    exponential, logarithm = _exponential(kind), _logarithm(kind)

    @helper
    def log1p(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        """The quotient makes up for what adding 1 has rounded away."""
        more = x + splat(kind, 1.0)
        y = logarithm(more) * (x / (more - splat(kind, 1.0)))
        return where_equal(more, splat(kind, 1.0), x, where_equal(x, splat(kind, math.inf), x, y))

    @helper
    def softplus(x: Lanes, first: Lanes, second: Lanes) -> Lanes:
        return larger(x, zeros(kind)) + log1p(exponential(negative(absolute(x))), first, second)

    @helper
    def hypot(x: Lanes, other: Lanes, second: Lanes) -> Lanes:
        a, b, infinity = absolute(x), absolute(other), splat(kind, math.inf)
        long, one = maximum(a, b), splat(kind, 1.0)
        ratio = where_equal(long, zeros(kind), long, smaller(a, b) / long)
        y = long * square_root(multiply_add(ratio, ratio, one))
        return where_equal(a, infinity, a, where_equal(b, infinity, b, y))

    plain = {"sqrt": square_root, "floor": floored, "rint": rounded, "trunc": truncated}
    if apply := (plain | {"exp": exponential, "log": logarithm}).get(name):
        return helper(lambda x, first, second: apply(x))
    if name in ("sin", "cos"):
        return _sine(kind, name == "cos")
    return {"log1p": log1p, "softplus": softplus, "hypot": hypot, "power": _power(kind)}[name]
