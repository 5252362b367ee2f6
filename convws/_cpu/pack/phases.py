"""A problem as plain convolutions, for the algorithms that know no transposed one."""

from collections.abc import Iterator, Sequence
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
    # Only where phases share their positions, and so their input:
    stored: tuple[Axis, ...] = ()  # which positions are this one's outputs
    siblings: tuple["Phase", ...] = ()  # the others, if this is the first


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


def on_shared_positions(phases: Sequence[Phase]) -> Phase | None:
    """Return phases with equal kernels as the first and its siblings, which read the same windows.

    Their outputs differ by a shift, so each leaves out a position or so at an end.
    """
    if len(phases) < 2:
        return None
    axes = []
    for alike in zip(*(phase.axes for phase in phases)):
        if any((axis.kernel, axis.dilation) != (alike[0].kernel, 1) for axis in alike):
            return None
        before = max(axis.before for axis in alike)
        positions = max(axis.output + before - axis.before for axis in alike)
        axes.append(alike[0]._replace(output=positions, before=before))

    def stored(own: Axis, shared: Axis) -> Axis:
        return Axis(own.output, shared.output, before=shared.before - own.before)

    first, *others = (
        phase._replace(axes=tuple(axes), stored=tuple(map(stored, phase.axes, axes)))
        for phase in phases
    )
    return first._replace(siblings=tuple(others))
