"""A problem as plain convolutions, for the algorithms that know no transposed one."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from convws._core.geometry import Axis, Layout, Problem, ceil_div
from convws._cpu.pack.taps import first_taps, output_phase, phase_dilation


class Phase(NamedTuple):
    """A convolution that gives some elements of the output, from some taps of the weights."""

    axes: tuple[Axis, ...]
    taps: tuple[range, ...]  # the original tap for each of its own, on each axis
    y: Layout
    y_offset: int


def _axis_phases(axis: Axis) -> Iterator[tuple[Axis, range, int]]:
    jump = phase_dilation(axis)
    for first in first_taps(axis, transposed=True):
        taps, start = range(first, axis.kernel, axis.period)[::-1], output_phase(axis, first)
        if start < axis.output:
            output = ceil_div(axis.output - start, axis.stride)
            before = (taps[0] * axis.dilation - axis.before) // axis.stride
            dilation = jump if len(taps) > 1 else 1
            yield Axis(axis.size, output, len(taps), 1, dilation, before), taps, start


def split_phases(problem: Problem) -> list[Phase]:
    geometry, y = problem.geometry, problem.y
    if not geometry.transposed:
        return [Phase(geometry.axes, tuple(range(axis.kernel) for axis in geometry.axes), y, 0)]
    steps = [stride * axis.stride for stride, axis in zip(y.strides[2:], geometry.axes)]
    spaced, phases = y._replace(strides=(*y.strides[:2], *steps)), []
    for choice in product(*map(_axis_phases, geometry.axes)):
        axes, taps, starts = zip(*choice, strict=True)
        phases.append(Phase(axes, taps, spaced, sum(map(int.__mul__, starts, y.strides[2:]))))
    return phases
