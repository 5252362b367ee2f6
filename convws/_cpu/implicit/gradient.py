"""The implicit weight gradient, which leaves out the padding where that is most of the work.

A weight gradient is itself a convolution: the output's gradient is its kernel, the batch is its
channels, and stride and dilation change places. The forward algorithm knows how to trim that.
"""

import math

from convws._core.geometry import Axis, Geometry, Layout, Problem, ceil_div
from convws._cpu import machine
from convws._cpu.implicit import dot_gradient
from convws._cpu.implicit import planning as implicit
from convws._cpu.schedule import Schedule

_LEAST_SAVING = 8  # the dot products along positions are otherwise much the faster

unsupported_reason, lower_bounds = dot_gradient.unsupported_reason, dot_gradient.lower_bounds
minimum_bytes = dot_gradient.minimum_bytes


def _live_share(axis: Axis) -> float:
    """Return an upper bound on the share of an axis's products that meet data."""
    return min(
        1,
        len(axis.live_taps()) / axis.kernel,
        ceil_div(axis.size, axis.stride) / axis.output,
        ceil_div(axis.size, axis.dilation) / axis.kernel,
    )


def _as_convolution(problem: Problem) -> Problem:
    """Return that of one group."""
    geometry = problem.geometry
    axes = tuple(
        Axis(a.size, a.kernel, a.output, a.dilation, a.stride, a.before) for a in geometry.axes
    )
    x, w, y = (
        Layout(dtype, (strides[1], strides[0], *strides[2:]))
        for dtype, strides in (problem.x, problem.y, problem.w)
    )
    swapped = Geometry(geometry.group_inputs, geometry.batch, geometry.group_outputs, 1, axes)
    return problem._replace(geometry=swapped, x=x, w=w, y=y)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    geometry = problem.geometry
    live_share = math.prod(map(_live_share, geometry.axes))
    if geometry.padding_mode != "zeros" or _LEAST_SAVING * live_share > 1:
        return dot_gradient.schedule(problem, budget, threads)
    group = _as_convolution(problem)

    def by_dots(threads: int) -> Schedule:
        return dot_gradient.schedule(problem, budget, threads)

    def by_convolution(threads: int) -> Schedule:
        one = implicit.schedule(group, budget, threads).bound(w="y", y="w", bias=None)
        return one._replace(batch_tile=1).repeated(
            geometry.groups,
            x=geometry.group_inputs * problem.x.strides[1],
            y=geometry.group_outputs * problem.y.strides[1],
            w=geometry.group_outputs * problem.w.strides[0],
        )

    if implicit.minimum_bytes(group) > budget:
        return by_dots(threads)
    nominal = {
        way: way(machine.current.nominal_threads) for way in (by_dots, by_convolution)
    }  # their bits differ
    best = min(nominal, key=lambda way: nominal[way].cycles)
    return nominal[best] if threads == machine.current.nominal_threads else best(threads)
