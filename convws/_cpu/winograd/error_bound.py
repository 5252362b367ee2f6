"""Winograd's bound E on the rounding error of an output, for the accuracy check (see `accuracy`).

At point p of a tile, U_p and V_p are the transformed weights and inputs, over the channels. Let r
be how often each product is rounded, and u half of eps. However those roundings fall, their sum
errs by at most u * |r * U_p|_2 * |V_p|_2, by Cauchy-Schwarz. Points of one magnitude count alike in
every output, so p may as well be a group of them. Even if all errors agree, output (i, j) errs by
at most

    E / u = sum over p of |A_ip * A_jp| * |r * U_p|_2 * |V_p|_2 + g_i * g_j * (|w|_2 * |x| + c * M)

A is the output transform, |x| the largest norm of a pixel, and M the largest of the points' sums.
r counts the roundings of the sum (see `products`), and those of the transforms that scale with U_p
and V_p. The last term covers every other rounding of the three transforms, at its worst (see
`roundings`). Nothing is assumed of the data, or of how errors combine.

|A| is powers of the points, and g is made convex, so E is convex in i and in j.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convws._core.geometry import Problem
from convws._cpu import machine
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    broadcast,
    larger,
    load,
    multiply_add,
    smaller,
    splat,
    store,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque
from convws._cpu.precision import least_square, tolerance
from convws._cpu.winograd.filter_statistics import LARGEST, NORM, SUMMARY_VECTORS
from convws._cpu.winograd.input_statistics import InputStatistics
from convws._cpu.winograd.patches import Patches
from convws._cpu.winograd.roundings import Side, transform_errors
from convws._cpu.winograd.transforms import MOST_GROUPS, point_groups

FACTORS = MOST_GROUPS + 1  # for each output of an axis: |A| of each group of points, and then g
_MARGIN = 1.01  # for errors of the second order, and the check's own roundings


class ErrorBound(NamedTuple):
    """All terms are divided by the tolerance, so that they add up to a threshold."""

    rounding: float  # u over the tolerance; 0 if outputs only have to be finite
    underflow: float  # the least threshold
    peak_share: float  # c
    groups: int
    group_pitch: int  # in the input statistics
    factors: Sequence[float]  # of a tile's rows, and then of its columns


@functools.cache
def _factors(side: Side, growth: tuple[float, ...]) -> tuple[float, ...]:
    table, groups = np.zeros((FACTORS, len(growth))), point_groups(*side)
    table[: len(groups)], table[-1] = list(groups.values()), growth
    return tuple(table.T.ravel().tolist())


def error_bound(problem: Problem, patches: Patches, inputs: InputStatistics) -> ErrorBound:
    info, allowed = np.finfo(problem.dtype), tolerance(problem)
    down, across, eps = patches.rows[:2], patches.columns[:2], float(info.eps)
    errors = transform_errors(down, across, machine.current.fuses)
    depth = patches.planes * inputs.depth_bytes // problem.dtype.itemsize
    rounding = (_MARGIN + depth * eps) * eps / 2 / allowed if allowed else 0.0
    return ErrorBound(
        rounding=rounding,
        underflow=float(info.tiny) * (1 + 2 * rounding * depth),
        peak_share=errors.peak_share,
        groups=len(inputs.groups.starts) - 1,
        group_pitch=inputs.group_pitch,
        factors=_factors(down, errors.row_growth) + _factors(across, errors.column_growth),
    )


def bound_steps(kind: Vector) -> tuple[Callable[..., Any], ...]:
    """Return the four steps to E, for a vector of filters: two for a tile, a row, an output."""
    size, least = kind.element.itemsize, least_square(kind.element)
    vector_bytes = kind.lanes * size

    @helper
    def transform_term(bound: ErrorBound, summary: int, norms: int, peak: Lanes) -> Lanes:
        """Return the last term without its growth."""
        norm, zero = load(kind, summary + NORM * vector_bytes), zeros(kind)
        term = multiply_add(peak, splat(kind, bound.peak_share), norm * broadcast(kind, norms))
        term = multiply_add(term, splat(kind, bound.rounding), splat(kind, bound.underflow))
        # A tile or a filter of zeros gives exact zeros. The peak shows subnormal inputs.
        return where_less(zero, smaller(broadcast(kind, norms + size) + peak, norm), term, zero)

    @helper
    def group_terms(bound: ErrorBound, summary: int, inputs: int, terms: int) -> Lanes:
        """Store each group's term without its |A|, and return their sum."""
        largest = larger(load(kind, summary + LARGEST * vector_bytes), splat(kind, least))
        unit, total = largest * splat(kind, bound.rounding), zeros(kind)
        weights = summary + SUMMARY_VECTORS * vector_bytes
        for row in range(0, bound.groups * vector_bytes, MOST_GROUPS * vector_bytes):
            own = zeros(kind)
            for i in range(MOST_GROUPS):
                at = row + i * vector_bytes
                term = load(kind, weights + at) * broadcast(kind, inputs) * unit
                store(terms + at, term)
                own, inputs = own + term, opaque(inputs + bound.group_pitch)
                unroll()
            total = total + own
        return total

    @helper
    def sum_down(bound: ErrorBound, factors: int, terms: int, last: Lanes, sums: Any) -> None:
        """Apply a row's factors, which leaves a sum for each factor of a column."""
        for i in range(MOST_GROUPS):
            sums[i] = zeros(kind)
        sums[MOST_GROUPS] = last * broadcast(kind, factors + MOST_GROUPS * size)
        stop = terms + bound.groups * vector_bytes
        while terms < stop:
            for i in range(MOST_GROUPS):
                term = load(kind, terms + i * vector_bytes)
                sums[i] = multiply_add(broadcast(kind, factors), term, sums[i])
                unroll()
            terms, factors = opaque(terms + MOST_GROUPS * vector_bytes), factors + size

    @helper
    def sum_across(factors: int, sums: Any) -> Lanes:
        total = zeros(kind)
        for i in range(FACTORS):
            total = multiply_add(broadcast(kind, factors + i * size), sums[i], total)
            unroll()
        return total

    return transform_term, group_terms, sum_down, sum_across
