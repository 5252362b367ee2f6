"""Winograd's bound E on the rounding error of an output, for the accuracy check (see `accuracy`).

At point p of a tile, U_p and V_p are the transformed weights and inputs, over the channels. Let r
be how often each product is rounded, and u half of eps. However those roundings fall, they move
output o by at most u * |A_op| * |r * U_p|_2 * |V_p|_2, by Cauchy-Schwarz, where A is the output
transform. The same holds of a whole group G of points (see `groups`). So even if all errors agree,

    E / u = sum over G of |A_oG * r * U_G|_2 * |V_G|_2 + g_o * (|w|_2 * |x| + c * M)

|x| is the largest norm of a pixel, and M the largest of the points' sums. r counts the roundings of
the sum (see `products`), and those of the transforms that scale with U and V. The last term covers
every other rounding of the three transforms, at its worst (see `roundings`). Nothing is assumed of
the data, or of how errors combine.

|A| is powers of the points, and g is made convex, so E is convex along both axes of a tile.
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
    load,
    multiply_add,
    registers,
    smaller,
    splat,
    square_root,
    store,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.precision import tolerance
from convws._cpu.winograd.groups import FEW_GROUPS, MANY_GROUPS, PointGroups, count_groups
from convws._cpu.winograd.matrices import MOST_SQUARE, Side, matrix
from convws._cpu.winograd.patches import Patches
from convws._cpu.winograd.roundings import transform_errors

MOST_TERMS = 1 + MANY_GROUPS
_MARGIN = 1.01  # for errors of the second order, and the check's own roundings


class AxisFactors(NamedTuple):
    squares: Sequence[float]  # of A, as `[output][point]`
    growth: Sequence[float]  # its factor of g


class ErrorBound(NamedTuple):
    """All terms are divided by the tolerance, so that they add up to a threshold."""

    rounding: float  # u over the tolerance; 0 if outputs only have to be finite
    underflow: float  # the least threshold
    peak_share: float  # c
    other_roundings: float  # in r, besides those of the sum
    groups: PointGroups
    down: AxisFactors
    across: AxisFactors


@functools.cache
def _squares(side: Side) -> tuple[float, ...]:
    return tuple((matrix("output", *side) ** 2).ravel().tolist())


def error_bound(problem: Problem, patches: Patches, replicas: int) -> ErrorBound:
    info, allowed, fuses = np.finfo(problem.dtype), tolerance(problem), machine.current.fuses
    down, across, eps = patches.rows[:2], patches.columns[:2], float(info.eps)
    errors, depth = transform_errors(down, across, fuses), replicas * problem.geometry.group_inputs
    rounding = (_MARGIN + depth * eps) * eps / 2 / allowed if allowed else 0.0
    return ErrorBound(
        rounding=rounding,
        underflow=float(info.tiny) * (1 + 2 * rounding * depth),
        peak_share=errors.peak_share,
        other_roundings=errors.roundings + (not fuses),
        groups=PointGroups.of(down, across, count_groups(depth)),
        down=AxisFactors(_squares(down), errors.row_growth),
        across=AxisFactors(_squares(across), errors.column_growth),
    )


def factor_lister(kind: Vector) -> Callable[..., None]:
    vector_bytes, most_points = kind.lanes * kind.element.itemsize, MOST_SQUARE**2

    @helper
    def list_factors(bound: ErrorBound, table: int, unit: Lanes) -> None:
        """Replace each point's |r * U / unit|^2 by each output's *factors*: g, then the groups'."""
        groups, down, across = bound.groups, bound.down, bound.across
        squares, scale = registers(kind, most_points), unit * splat(kind, bound.rounding)
        for k in range(len(groups.rows)):
            weight = groups.weights[groups.rows[k] * groups.width + groups.columns[k]]
            squares[k] = load(kind, table + k * vector_bytes) * splat(kind, 1 / weight)
        for i in range(len(down.growth)):
            for j in range(len(across.growth)):
                store(table, splat(kind, down.growth[i] * across.growth[j]))
                table += vector_bytes
                for group in range(groups.number):
                    total = zeros(kind)
                    for k in range(groups.starts[group], groups.starts[group + 1]):
                        share = down.squares[i * groups.height + groups.rows[k]]
                        share *= across.squares[j * groups.width + groups.columns[k]]
                        total = multiply_add(splat(kind, share), squares[k], total)
                    store(table, square_root(total) * scale)
                    table += vector_bytes

    return list_factors


def bound_steps(kind: Vector) -> tuple[Callable[..., Any], ...]:
    """Return the two steps to E, for a vector of filters: one for a tile, and one for an output."""
    size = kind.element.itemsize
    vector_bytes = kind.lanes * size

    @helper
    def measure_tile(
        bound: ErrorBound, norm: Lanes, pixels: int, groups: int, peak: Lanes, measures: Any
    ) -> None:
        """List what the factors multiply. `pixels` has their largest 2-norm and 1-norm."""
        term = multiply_add(peak, splat(kind, bound.peak_share), norm * broadcast(kind, pixels))
        term = multiply_add(term, splat(kind, bound.rounding), splat(kind, bound.underflow))
        # A tile or a filter of zeros gives exact zeros. The peak shows subnormal inputs.
        least, zero = smaller(broadcast(kind, pixels + size) + peak, norm), zeros(kind)
        measures[0] = where_less(zero, least, term, zero)
        for i in range(MANY_GROUPS):
            if i < FEW_GROUPS or bound.groups.number > FEW_GROUPS:
                measures[1 + i] = broadcast(kind, groups + i * size)
            unroll()

    @helper
    def threshold(factors: int, measures: Any, groups: int) -> Lanes:
        total = load(kind, factors) * measures[0]
        for i in range(1, MOST_TERMS):
            if i <= FEW_GROUPS or groups > FEW_GROUPS:
                total = multiply_add(load(kind, factors + i * vector_bytes), measures[i], total)
            unroll()
        return total

    return measure_tile, threshold
