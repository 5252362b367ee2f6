"""Leaving out the taps and the outputs that meet nothing but zero padding."""

import functools
import math
from typing import NamedTuple

from convws._core.geometry import Axis, Problem, ceil_div


class Trimmed(NamedTuple):
    """A problem over a part of the weights and a part of the output, which start at these bytes."""

    problem: Problem
    w_offset: int = 0
    y_offset: int = 0


def _live_outputs(axis: Axis) -> range:
    """The outputs of a convolution whose windows overlap the input; at least one."""
    first = min(max(0, ceil_div(axis.before - axis.span + 1, axis.stride)), axis.output - 1)
    stop = min(axis.output, ceil_div(axis.before + axis.size, axis.stride))
    return range(first, max(stop, first + 1))


@functools.lru_cache(maxsize=16)  # each step of planning asks again
def trimmed(problem: Problem) -> Trimmed:
    """Trim only if that halves the products, since a part of the weights has to be packed."""
    geometry = problem.geometry
    if not geometry.pads_only_zeros:
        return Trimmed(problem)
    axes, w_offset, y_offset = [], 0, 0
    w_strides, y_strides = problem.w.strides[2:], problem.y.strides[2:]
    for axis, w_stride, y_stride in zip(geometry.axes, w_strides, y_strides):
        taps = axis.live_taps(geometry.transposed)
        axis = axis.with_taps(taps)
        outputs = range(axis.output) if geometry.transposed else _live_outputs(axis)
        before = axis.before - outputs.start * axis.stride
        axes.append(axis._replace(output=len(outputs), before=before))
        w_offset += taps.start * w_stride
        y_offset += outputs.start * y_stride
    whole, live = (math.prod(a.kernel * a.output for a in each) for each in (geometry.axes, axes))
    if 2 * live > whole:
        return Trimmed(problem)
    geometry = geometry._replace(axes=tuple(axes))
    return Trimmed(problem._replace(geometry=geometry), w_offset, y_offset)
