"""The one-dimensional transforms of F(outputs, taps), derived from their interpolation points.

    y = A' ((G w) * (B' x))

Points are 0, some pairs of opposite sign, perhaps one more, and infinity. A pair shares its even
and its odd terms, which halves the arithmetic. The interpolation's divisions are left to A, since
its roundings matter least: they scale with sums in which the channels have already cancelled.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from convws._core.geometry import DType
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    larger_magnitude,
    linear_map,
    load,
    prefetch,
    registers,
    store,
    zeros,
)
from convws._cpu.jit.structs import opaque

# Exact in binary, and close to the points that make `error_growth` least.
_PAIRS = {
    4: (1.0,),
    5: (0.6875,),
    6: (0.6875, 1.5),
    7: (0.625, 1.0),
    8: (1.0, 0.5, 2.0),
    10: (0.4375, 0.8125, 1.25, 2.25),
}
_UNPAIRED = {5: (2.0,), 7: (2.75,)}
POINT_COUNTS = tuple(_PAIRS)
MOST_TAPS = 7
MOST_SQUARE = 8  # more points round too much, unless the other axis has a single one
MOST_GROUPS = 5  # see `point_groups`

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


@functools.cache
def error_growth(count: int, taps: int) -> tuple[float, ...]:
    """Return how much larger each output's terms are than that output, on random data."""
    x, w, y = (matrix(role, count, taps) ** 2 for role in ("input", "weights", "output"))
    return tuple(np.sqrt(y @ (x.sum(1) * w.sum(1)) / taps).tolist())


@functools.cache
def point_groups(count: int, taps: int) -> dict[tuple[int, ...], Coefficients]:
    """Group the points by their magnitude, and return how much each group counts in each output."""
    weights = np.abs(matrix("output", count, taps))
    sizes = np.abs([*_finite_points(count), np.inf]) if count > 1 else np.zeros(1)
    sizes = np.maximum(sizes, np.unique(sizes)[-MOST_GROUPS:][0])  # the smallest may share one
    groups = (np.flatnonzero(sizes == size).tolist() for size in np.unique(sizes))
    return {tuple(points): weights[:, points].max(1) for points in groups}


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


class Values(NamedTuple):
    """The source or the result of a `TransformJob`, with its pitches in bytes."""

    address: int
    pitch: int  # bytes between the values of one transform
    outer: int
    inner: int


class TransformJob(NamedTuple):
    """A transform applied to `outer x inner` runs of vectors."""

    source: Values
    result: Values
    outer: int
    inner: int
    run_bytes: int
    # How far ahead to prefetch, or 0. The values are more streams than the hardware follows.
    source_lead: int
    result_lead: int


@helper
def _fields(values: Values) -> tuple[int, int, int, int]:
    """Read them once, or LLVM loads them again inside the loops."""
    return values.address, values.pitch, values.outer, values.inner


@kernel
def _transform(dtype: DType, lanes: int, role: str, count: int, taps: int, used: int) -> Body:
    (outputs, inputs), is_output = matrix(role, count, taps)[:, :used].shape, role == "output"
    apply = linear_map(steps_of(role, count, taps, used), inputs, outputs)
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize

    @helper
    def fetch(place: int, pitch: int, count: int) -> None:
        for _ in range(count):
            prefetch(place)
            place = opaque(place + pitch)

    def transform(job: TransformJob, bias: int, peaks: int) -> None:
        """For outputs, add the run at `bias`, and put each inner run's largest points in `peaks`.

        Either address may be 0.
        """
        values, run_bytes = registers(kind, count), job.run_bytes
        x, source_pitch, x_outer, x_inner = _fields(job.source)
        y, result_pitch, y_outer, y_inner = _fields(job.result)
        runs, source_lead, result_lead = job.inner, job.source_lead, job.result_lead
        for outer in range(job.outer):
            source, result, own_peaks = x + outer * x_outer, y + outer * y_outer, peaks
            for _ in range(runs):
                at = 0
                while at < run_bytes:
                    if source_lead:
                        fetch(source + at + source_lead, source_pitch, inputs)
                    if result_lead:
                        fetch(result + at + result_lead, result_pitch, outputs)
                    place = opaque(source + at)
                    for i in range(inputs):
                        values[i], place = load(kind, place), opaque(place + source_pitch)
                    if is_output and peaks:
                        peak = load(kind, own_peaks + at) if outer else zeros(kind)
                        for i in range(inputs):
                            peak = larger_magnitude(peak, absolute(values[i]))
                        store(own_peaks + at, peak)
                    apply(values)
                    if is_output and bias:
                        for i in range(outputs):
                            values[i] = values[i] + load(kind, bias + at)
                    place = opaque(result + at)
                    for i in range(outputs):
                        store(place, values[i])
                        place = opaque(place + result_pitch)
                    at = opaque(at + vector_bytes)
                source, result, own_peaks = source + x_inner, result + y_inner, own_peaks + x_inner

    return transform


def transform(dtype: DType, lanes: int, role: str, count: int, taps: int, used: int = 0) -> Kernel:
    """Weights may have only `used` of their taps, the rest being zero."""
    if role == "input" or (count == 1 and role == "weights"):  # one serves them all
        return _transform(dtype, lanes, "input", count, 1, count)
    return _transform(dtype, lanes, role, count, taps, used or count)
