"""Every geometry as plain correlations, each a nest of loops with strides in elements.

    for sample, group, output, position:
        target[...] = bias[...] + sum over input, tap of weight[...] * source[..., element]

A transposed convolution is one nest for each stride phase, with only the taps that meet that phase.
A weight gradient runs the same nest, summing over samples and positions into the weights.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from convws._core.geometry import Axis, Geometry, Layout, Problem, Shape, ceil_div
from convws._core.regions import repeated_element


class NestLoop(NamedTuple):
    """`size` turns from `start` on, and what one turn adds to each operand's offset."""

    size: int
    source: int = 0
    weight: int = 0
    target: int = 0
    bias: int = 0
    element: int = 0  # what one turn adds to the element's index on its axis
    start: int = 0


class Elements(NamedTuple):
    """One spatial axis of the source."""

    size: int
    stride: int
    origin: int = 0  # the element where tap 0 meets position 0
    mode: str = "zeros"


class AxisWalk(NamedTuple):
    """The loops over one spatial axis."""

    positions: NestLoop
    taps: NestLoop
    elements: Elements


class Nest(NamedTuple):
    samples: NestLoop
    groups: NestLoop
    outputs: NestLoop
    inputs: NestLoop
    walks: tuple[AxisWalk, ...]
    source: int = 0  # the offsets at turn 0 of every loop
    weight: int = 0
    target: int = 0
    accumulate: bool = False  # whether to add to the target, and leave out the bias

    @property
    def loops(self) -> tuple[NestLoop, ...]:
        spatial = (loop for walk in self.walks for loop in (walk.positions, walk.taps))
        return (self.samples, self.groups, self.outputs, self.inputs, *spatial)

    def with_loops(self, loops: Iterable[NestLoop]) -> "Nest":
        samples, groups, outputs, inputs, *spatial = loops
        walks = map(AxisWalk, spatial[::2], spatial[1::2], (walk.elements for walk in self.walks))
        return self._replace(
            samples=samples, groups=groups, outputs=outputs, inputs=inputs, walks=tuple(walks)
        )

    @property
    def positions(self) -> int:
        return math.prod(walk.positions.size for walk in self.walks)

    @property
    def taps(self) -> int:
        return math.prod(walk.taps.size for walk in self.walks)


class ElementRun(NamedTuple):
    """A stretch of a padded axis that repeats distinct, evenly spaced elements of the array."""

    start: int
    size: int
    first: int  # the element that `start` repeats
    direction: int


def runs(mode: str, size: int, start: int, stop: int) -> Iterator[ElementRun]:
    """The elements from `start` to `stop` of an axis that is padded with copies of its own."""
    while start < stop:
        first, direction, length = repeated_element(start, size, mode)
        length = min(length, stop - start) if direction and length else 1
        yield ElementRun(start, length, first, direction or 1)
        start += length


def element_strides(layout: Layout) -> Shape:
    return tuple(stride // layout.dtype.itemsize for stride in layout.strides)


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _over_channels(geometry: Geometry, x: Shape, w: Shape, y: Shape) -> Nest:
    inputs, outputs = geometry.group_inputs, geometry.group_outputs
    w_input, w_output = (w[0], w[1]) if geometry.transposed else (w[1], w[0])
    w_group = w[0] * (inputs if geometry.transposed else outputs)
    return Nest(
        samples=NestLoop(geometry.batch, source=x[0], target=y[0]),
        groups=NestLoop(geometry.groups, x[1] * inputs, w_group, y[1] * outputs, bias=outputs),
        outputs=NestLoop(outputs, weight=w_output, target=y[1], bias=1),
        inputs=NestLoop(inputs, source=x[1], weight=w_input),
        walks=(),
    )


def convolution(geometry: Geometry, x: Shape, w: Shape, y: Shape) -> Nest:
    """Here and below, `x`, `w` and `y` are the operands' strides."""
    walks = tuple(
        AxisWalk(
            NestLoop(axis.output, target=y[a], element=axis.stride),
            NestLoop(axis.kernel, weight=w[a], element=axis.dilation),
            Elements(axis.size, x[a], -axis.before, axis.mode),
        )
        for a, axis in enumerate(geometry.axes, 2)
    )
    return _over_channels(geometry, x, w, y)._replace(walks=walks)


def bias_only(shape: Shape, y: Shape) -> Nest:
    """A nest with nothing to sum."""
    batch, channels, *sizes = shape
    geometry = Geometry(batch, channels, channels, channels, tuple(Axis(n, n) for n in sizes))
    unread = (0,) * len(shape)
    return convolution(geometry, unread, unread, y)._replace(inputs=NestLoop(0))


class _AxisPhase(NamedTuple):
    walk: AxisWalk
    weight: int  # the offset of its first tap
    target: int  # the offset of its first position
    in_padding: bool


def _phases(axis: Axis, run: ElementRun, x: int, w: int, y: int) -> Iterator[_AxisPhase]:
    """The stride phases of a run of fine elements. Those that no tap meets are left out."""
    stride, period = axis.stride, axis.period
    for tap in range(axis.phases):
        skipped = (tap * axis.dilation - axis.before - run.start) % stride
        if skipped < run.size:
            origin = (run.start + skipped + axis.before - tap * axis.dilation) // stride
            back = period * axis.dilation // stride
            positions = ceil_div(run.size - skipped, stride)
            walk = AxisWalk(
                NestLoop(positions, target=run.direction * stride * y, element=1),
                NestLoop(ceil_div(axis.kernel - tap, period), weight=period * w, element=-back),
                Elements(axis.size, x, origin),
            )
            first = run.first + run.direction * skipped
            yield _AxisPhase(walk, tap * w, first * y, not 0 <= run.start < axis.output)


def transposition(geometry: Geometry, x: Shape, w: Shape, y: Shape) -> Iterator[Nest]:
    """With a padding mode, what falls on the padding is added to the elements that it repeats.

    No nest writes an element twice, and those for the padding come last, so none needs atomics.
    """
    by_axis, has_gaps = [], False
    for a, axis in enumerate(geometry.axes, 2):
        phases = list(_phases(axis, ElementRun(0, axis.output, 0, 1), x[a], w[a], y[a]))
        has_gaps |= len(phases) < min(axis.stride, axis.output)
        if axis.mode != "zeros":
            start, stop = -axis.before, (axis.size - 1) * axis.stride + axis.span - axis.before
            for edge in ((start, min(stop, 0)), (max(start, axis.output), stop)):
                for run in runs(axis.mode, axis.output, *edge):
                    phases += _phases(axis, run, x[a], w[a], y[a])
        by_axis.append(phases)

    if has_gaps:
        yield bias_only(geometry.output_shape, y)
    nest = _over_channels(geometry, x, w, y)
    for in_padding in (False, True):
        for choice in itertools.product(*by_axis):
            if any(phase.in_padding for phase in choice) == in_padding:
                yield nest._replace(
                    walks=tuple(phase.walk for phase in choice),
                    weight=sum(phase.weight for phase in choice),
                    target=sum(phase.target for phase in choice),
                    accumulate=in_padding,
                )


def of_layer(problem: Problem) -> Iterator[Nest]:
    geometry, strides = problem.geometry, map(element_strides, (problem.x, problem.w, problem.y))
    if geometry.transposed:
        yield from transposition(geometry, *strides)
    else:
        yield convolution(geometry, *strides)
