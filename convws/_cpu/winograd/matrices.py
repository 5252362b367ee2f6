"""The one-dimensional transforms of F(outputs, taps), derived from their interpolation points.

    y = A' ((G w) * (B' x))

Points are 0, some pairs of opposite sign, perhaps one more, and infinity. A pair shares its even
and its odd terms, which halves the arithmetic. The interpolation's divisions are left to A, since
its roundings matter least: they scale with sums in which the channels have already cancelled.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

# Exact in binary, and close to the points that make `error_growth` and the error bound least.
_PAIRS = {
    4: (1.0,),
    5: (0.6875,),
    6: (0.6875, 1.5),
    7: (0.5625, 1.125),
    8: (1.0, 0.5, 2.0),
    10: (0.4375, 0.8125, 1.25, 2.25),
}
_UNPAIRED = {5: (2.0,), 7: (2.75,)}
POINT_COUNTS = tuple(_PAIRS)
MOST_TAPS = 7
MOST_SQUARE = 8  # more points round too much, unless the other axis has a single one

Side = tuple[int, int]  # an axis's points and taps
Coefficients = np.ndarray
Steps = list[list[tuple[float, int]]]


def _finite_points(count: int) -> list[float]:
    pairs = (sign * point for point in _PAIRS[count] for sign in (1, -1))
    return [0.0, *pairs, *_UNPAIRED.get(count, ())]


def _evaluation(count: int, terms: int) -> Coefficients:
    """Return a polynomial's values at the points; at infinity, its leading coefficient."""
    powers = np.vander(_finite_points(count), terms, increasing=True)
    return np.vstack([powers, np.eye(terms)[-1]])


def _input_matrix(count: int) -> Coefficients:
    points = _finite_points(count)
    others = (polyfromroots(points[:i] + points[i + 1 :]) for i in range(len(points)))
    return np.array([*(np.append(other, 0) for other in others), polyfromroots(points)])


def _divisors(count: int, taps: int) -> tuple[Coefficients, Coefficients]:
    """Return what each point is divided by in G, and in A.

    G takes what makes A treat a pair alike, and a power of two that evens out the points' sizes.
    """
    points = _finite_points(count)
    whole = np.array([*(math.prod(p - q for q in points if q != p) for p in points), 1])
    sizes = np.sqrt((_evaluation(count, taps) ** 2).sum(1) * (_input_matrix(count) ** 2).sum(1))
    late = whole / 2 ** np.trunc(np.log2(sizes / sizes[0]))
    late[2 : count - 1 : 2] = late[1 : count - 2 : 2]
    return whole / late, late


def matrix(role: str, count: int, taps: int) -> Coefficients:
    """Return B' for the "input", G for the "weights", and A' for the "output"."""
    if count == 1:
        return np.ones((1, 1))
    if role == "input":
        return _input_matrix(count)
    early, late = _divisors(count, taps)
    if role == "weights":
        return _evaluation(count, taps) / early[:, None]  # type: ignore[no-any-return]
    return _evaluation(count, count - taps + 1).T / late  # type: ignore[no-any-return]


def _squared_terms(count: int, taps: int) -> Coefficients:
    """Return `[output, point]`: the mean square of each term, over that of the output."""
    x, w, y = (matrix(role, count, taps) ** 2 for role in ("input", "weights", "output"))
    terms: Coefficients = y * (x.sum(1) * w.sum(1)) / taps
    return terms


@functools.cache
def error_growth(count: int, taps: int) -> tuple[float, ...]:
    """Return how much larger each output's terms are than that output, on random data."""
    return tuple(np.sqrt(_squared_terms(count, taps).sum(1)).tolist())


@functools.cache
def bound_growth(count: int, taps: int) -> float:
    """Like the largest `error_growth`, if all the points' errors agree, as the check assumes."""
    return float(np.sqrt(_squared_terms(count, taps)).sum(1).max())


def equal_points(count: int) -> list[list[int]]:
    """Return the points of each magnitude, in rising order. They count alike in every output."""
    sizes = np.abs([*_finite_points(count), np.inf]) if count > 1 else np.zeros(1)
    return [np.flatnonzero(sizes == size).tolist() for size in np.unique(sizes)]


def _terms(row: Sequence[float], registers: Sequence[int]) -> list[tuple[float, int]]:
    """A factor of 1 goes first, where it is free. Small ones follow, so partial sums stay small."""
    terms = [(float(factor), index) for factor, index in zip(row, registers) if factor]
    return sorted(terms, key=lambda term: (term[0] != 1, abs(term[0])))


def _to_points(rows: Coefficients, divisors: Coefficients) -> Steps:
    """The rows of a pair, at p and -p, are `even + p * odd` and `even - p * odd`."""
    count, inputs = len(rows), range(rows.shape[1])
    halves: Steps = []
    points = [_terms(row, inputs) for row in rows]
    for plus, p in zip(range(1, count, 2), _PAIRS.get(count, ())):
        even, (first, second) = len(inputs) + len(halves), rows[plus : plus + 2]
        halves += [_terms((first + second) / 2, inputs), _terms((first - second) / 2 / p, inputs)]
        points[plus : plus + 2] = [[(1.0, even), (factor, even + 1)] for factor in (p, -p)]
    divided = [[(1 / float(d), len(inputs) + len(halves) + i)] for i, d in enumerate(divisors)]
    return halves + points + divided


def _from_points(rows: Coefficients) -> Steps:
    """The columns of a pair are only ever used as their sum or their difference."""
    count, rows = rows.shape[1], rows.copy()
    pairs = range(1, count - 2, 2)
    for plus in pairs:
        rows[:, plus : plus + 2] = rows[:, plus : plus + 2] @ [[0.5, 0.5], [0.5, -0.5]]
    combined = [[(1.0, plus), (sign, plus + 1)] for plus in pairs for sign in (1.0, -1.0)]
    places = [0, *range(count, count + len(combined)), *range(len(combined) + 1, count)]
    return combined + [_terms(row, places) for row in rows]


def steps_of(role: str, count: int, taps: int, used: int) -> Steps:
    """Return the arithmetic of `matrix`, for `linear_map`, on its first `used` columns."""
    rows = matrix(role, count, taps)
    if role == "output":
        return _from_points(rows)
    if role == "input" or count == 1:
        return _to_points(rows, np.ones(count))
    return _to_points(_evaluation(count, taps)[:, :used], _divisors(count, taps)[0])
