"""The most that a tile's transforms can err by, found from their own arithmetic.

A rounding errs by at most u times a *value*, which is a linear form in the transform's inputs. The
exact rest of the algorithm would carry that to an output, times an *effect*. In the transform of x,
the value is a form in x and the effect is one in w; in that of w, it is the other way round. Either
way, the worst case is a sum of |form in x| * |form in w|, which Cauchy-Schwarz bounds.

Such bounds from |x| and |w| alone are loose. But most values that the last pass rounds are forms in
the points of one magnitude, whose norms are measured. Those are more roundings of each product.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from convws._cpu.winograd.matrices import Coefficients, Side, equal_points, matrix, steps_of


class TransformErrors(NamedTuple):
    """Their share of E (see `error_bound`)."""

    roundings: float  # to be added to r
    row_growth: tuple[float, ...]  # g
    column_growth: tuple[float, ...]
    peak_share: float  # c


class _Roundings(NamedTuple):
    """Each has a row of both."""

    values: Coefficients  # in terms of the transform's inputs
    effects: Coefficients  # on its results


class _AxisErrors(NamedTuple):
    """In units of u. Each array has an entry for each output."""

    measured: float  # roundings of each product, if this is the last pass
    unmeasured: Coefficients  # what the others can add, for |x| = |w| = 1
    every: Coefficients  # likewise of all the roundings of x and w
    products: Coefficients  # likewise of one rounding of each product
    reach: Coefficients  # the sum of |A|
    output: Coefficients  # what the output transform can add, if no sum is larger than 1


def _roundings(role: str, count: int, taps: int, fuses: bool) -> _Roundings:
    """Follow `linear_map`, with each register as a form in the inputs and the errors so far."""
    steps, (outputs, inputs) = steps_of(role, count, taps, count), matrix(role, count, taps).shape
    units = np.eye(inputs + 3 * sum(map(len, steps)))
    registers, values = list(units[:inputs]), []

    def rounded(form: Coefficients) -> Coefficients:
        values.append(form[:inputs])
        return form + units[inputs + len(values) - 1]  # type: ignore[no-any-return]

    for terms in steps:
        for place, (factor, index) in enumerate(terms):
            term = factor * registers[index]
            if float(np.float32(factor)) != factor:  # the factor itself is rounded
                term = rounded(term)
            if abs(math.frexp(factor)[0]) != 0.5 and not (place and fuses):
                term = rounded(term)
            registers.append(rounded(registers.pop() + term) if place else term)
    effects = np.array(registers[-outputs:])[:, inputs : inputs + len(values)]
    return _Roundings(np.reshape(values, (-1, inputs)), effects.T)


def _worst(first: Coefficients, second: Coefficients) -> float:
    """Bound the sum over rows of |first . a| * |second . b|, for a and b of norm 1."""
    sizes = np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1)
    live = sizes[0] * sizes[1] > 0
    balance = np.sqrt(sizes[1][live] / sizes[0][live])[:, None]  # any would be valid
    both = first[live] * balance, second[live] / balance
    return math.prod(float(np.linalg.norm(each, 2)) for each in both) if live.any() else 0.0


def _worst_of_pixels(pixels: Coefficients, taps: Coefficients) -> float:
    """Likewise, where each pixel has a norm of 1. Any weights of the pixels would be valid."""
    shares = np.sqrt(np.linalg.norm(taps, axis=1) @ np.abs(pixels))
    used = shares > 0
    return _worst(pixels[:, used] / shares[used], taps) * float(np.linalg.norm(shares))


def _measured(role: str, count: int, taps: int, found: _Roundings) -> tuple[float, _Roundings]:
    """Split the roundings by whether their value is a form in the points of one magnitude.

    Return the most that those add to such points, over the points' norm; and the other roundings.
    """
    rows, most, is_left = matrix(role, count, taps), 0.0, np.ones(len(found.values), bool)
    for group in equal_points(count):
        forms = found.values @ np.linalg.pinv(rows[group])
        is_own = np.isclose(forms @ rows[group], found.values, rtol=0, atol=1e-12).all(1)
        is_own &= ~np.delete(found.effects, group, 1).any(1)
        most = max(most, _worst(forms[is_own], found.effects[is_own][:, group]))
        is_left &= ~is_own
    return most, _Roundings(found.values[is_left], found.effects[is_left])


@functools.cache
def _axis_errors(count: int, taps: int, fuses: bool) -> _AxisErrors:
    roles = ("input", "weights", "output")
    b, g, a = (matrix(role, count, taps) for role in roles)
    x, w, y = (_roundings(role, count, taps, fuses) for role in roles)
    (of_x, x_left), (of_w, w_left) = (_measured(r, count, taps, f) for r, f in zip(roles, (x, w)))

    def worst(x: _Roundings, w: _Roundings, output: Coefficients) -> float:
        pixels = np.vstack([x.values, w.effects * output @ b])
        return _worst_of_pixels(pixels, np.vstack([x.effects * output @ g, w.values]))

    return _AxisErrors(
        measured=of_x + of_w,
        unmeasured=np.array([worst(x_left, w_left, output) for output in a]),
        every=np.array([worst(x, w, output) for output in a]),
        products=np.array([_worst_of_pixels(b, output[:, None] * g) for output in a]),
        reach=np.abs(a).sum(1),
        output=np.abs(y.values).sum(1) @ np.abs(y.effects),
    )


def _convex(values: Coefficients) -> Coefficients:
    """Raise values, outward from the least, until no slope is less than the one before."""
    values, least = values.copy(), int(values.argmin())
    for half in (values[least:], values[least::-1]):
        for i in range(2, len(half)):
            half[i] = max(half[i], 2 * half[i - 1] - half[i - 2])
    return values


@functools.cache
def transform_errors(down: Side, across: Side, fuses: bool) -> TransformErrors:
    """x and w are transformed down, and then across.

    For errors of the first pass, the exact last one is a direct sum over its taps. Those of the
    last pass fall on each point of the first, and such bounds of two axes multiply.
    """
    order = -1 if across[0] == 1 else 1  # a single point is only copied
    sides = (down, across)[::order]
    first, last = (_axis_errors(*side, fuses) for side in sides)
    outer = _convex(np.maximum(first.every, first.products))
    inner = _convex(math.sqrt(sides[1][1]) + last.unmeasured * max(first.products / outer))
    output = np.outer(first.output, last.reach) + np.outer(first.reach, last.output)
    rows, columns = (tuple(each.tolist()) for each in (outer, inner)[::order])
    return TransformErrors(last.measured, rows, columns, (output / np.outer(outer, inner)).max())
