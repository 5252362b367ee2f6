"""The implicit weight gradient: by dot products, panels or depthwise pixels, or as a convolution.

The last is for where padding is most of the work, which the forward algorithm knows how to trim.
The output's gradient is then the kernel, the batch is the channels, and stride and dilation change
places.
"""

import functools
import math
from collections.abc import Callable

from convws._core.geometry import Axis, Geometry, Layout, Problem, ceil_div
from convws._cpu import machine
from convws._cpu.implicit import depthwise_gradient, dot_gradient, panel_gradient
from convws._cpu.implicit import planning as implicit
from convws._cpu.schedule import Schedule, covers_all, no_bounds

_LEAST_SAVING = 8  # unless trimming saves this factor, the other methods are much faster

unsupported_reason, lower_bounds = covers_all, no_bounds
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
    """Return the convolution whose output is one group's weight gradient."""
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


def _by_convolution(problem: Problem, budget: float, threads: int) -> Schedule | None:
    geometry, group = problem.geometry, _as_convolution(problem)
    is_mostly_padding = _LEAST_SAVING * math.prod(map(_live_share, geometry.axes)) <= 1
    if not (geometry.pads_only_zeros and is_mostly_padding):
        return None
    if implicit.minimum_bytes(group) > budget:
        return None
    one = implicit.schedule(group, budget, threads).bound(w="y", y="w", bias=None)
    return one._replace(batch_tile=1).repeated(
        geometry.groups,
        x=geometry.group_inputs * problem.x.strides[1],
        y=geometry.group_outputs * problem.y.strides[1],
        w=geometry.group_outputs * problem.w.strides[0],
    )


@functools.lru_cache(maxsize=4)  # the winner is scheduled again for the real thread count
def _best_way(problem: Problem, budget: float) -> tuple[Callable[..., Schedule | None], Schedule]:
    """The ways give different bits, so they are ranked without regard to the threads."""
    ways = (
        dot_gradient.schedule,
        panel_gradient.schedule,
        depthwise_gradient.schedule,
        _by_convolution,
    )
    nominal = machine.current.nominal_threads
    schedules = [(way, each) for way in ways if (each := way(problem, budget, nominal))]
    return min(schedules, key=lambda pair: pair[1].cycles)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    way, nominal = _best_way(problem, budget)
    is_nominal = threads == machine.current.nominal_threads
    chosen = nominal if is_nominal else way(problem, budget, threads)
    assert chosen, "whether a way fits does not depend on the threads"
    return chosen
