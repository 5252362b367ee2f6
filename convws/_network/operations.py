"""What a step does, as a value. The shapes belong to its tensors.

Every operation can be *restricted* to a range of its result on one axis. That gives another
operation, and the window of each input that it reads. Tiling is made of nothing else.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, NamedTuple, TypeVar

from convws._core.chain import Instruction
from convws._core.geometry import Axis, Epilogue, Places, Shape, ceil_div
from convws._network.weights import Weights
from convws._routes.tiles import clipped_window

Item = TypeVar("Item")


class Span(NamedTuple):
    axis: int
    elements: range


class Cut(NamedTuple):
    """The `operation` takes the `windows` to the range that is `covered`, which may be wider."""

    operation: "Operation"
    windows: Mapping[int, Span | None]  # by input; None is all of it, and one left out is not read
    covered: range
    pace: Fraction = Fraction(1)  # the input's elements for each of the result's


@dataclass(frozen=True)
class Operation:
    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        """Return None if the whole of this axis has to be computed at once."""
        raise NotImplementedError

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        """Whether each sample's result comes from the same sample of each input alone."""
        return True

    def _alike(self, part: Span, inputs: Sequence[Shape]) -> Cut:
        return Cut(self, dict.fromkeys(range(len(inputs)), part), part.elements)


def _with(items: tuple[Item, ...], index: int, item: Item) -> tuple[Item, ...]:
    return (*items[:index], item, *items[index + 1 :])


@dataclass(frozen=True)
class Elementwise(Operation):
    """A chain over inputs that are broadcast as NumPy does. With no instruction, a copy."""

    instructions: tuple[Instruction, ...] = ()

    @property
    def name(self) -> str:
        return "+".join(label(name, *rest) for name, _, *rest in self.instructions) or "copy"

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut:
        axes = [part.axis - len(result) + len(shape) for shape in inputs]
        windows = {
            i: Span(axis, part.elements) if axis >= 0 and shape[axis] > 1 else None
            for i, (axis, shape) in enumerate(zip(axes, inputs))
        }
        return Cut(self, windows, part.elements)


def label(function: str, first: float, second: float) -> str:
    return "relu" if (function, first, second) == ("clip", 0, math.inf) else function


@dataclass(frozen=True)
class Convolve(Operation):
    """A layer. A second input is the residual of its epilogue."""

    weights: Weights
    axes: tuple[Axis, ...]
    groups: int = 1
    transposed: bool = False
    algorithm: str = "auto"
    precision: str = "high"
    budget: float = math.inf
    epilogue: Epilogue | None = None

    @property
    def name(self) -> str:
        function, first, second, adds = self.epilogue or Epilogue()
        ending = "+add" * adds + f"+{label(function, first, second)}" * (function != "identity")
        kernel = "x".join(str(axis.kernel) for axis in self.axes)
        return f"{'deconv' if self.transposed else 'conv'} {kernel}{ending}"

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        if part.axis < 2:
            return None if part.axis else self._alike(part, inputs)
        axis = self.axes[part.axis - 2]
        window, local = clipped_window(axis, part.elements, self.transposed)
        windows = dict(enumerate([Span(part.axis, window), part][: len(inputs)]))
        pace = Fraction(1, axis.stride) if self.transposed else Fraction(axis.stride)
        operation = replace(self, axes=_with(self.axes, part.axis - 2, local))
        return Cut(operation, windows, part.elements, pace)


@dataclass(frozen=True)
class Pool(Operation):
    """The maximum of each window; or its mean, in which `counted` padding stands for zeros."""

    axes: tuple[Axis, ...]
    counted: tuple[Shape, ...] | None = None  # before and after each axis

    @property
    def name(self) -> str:
        return "max_pool" if self.counted is None else "avg_pool"

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut:
        if part.axis < 2:
            return self._alike(part, inputs)
        axis = self.axes[part.axis - 2]
        window, local = clipped_window(axis, part.elements)
        operation = replace(self, axes=_with(self.axes, part.axis - 2, local))
        return Cut(operation, {0: Span(part.axis, window)}, part.elements, Fraction(axis.stride))


@dataclass(frozen=True)
class View(Operation):
    """Slices, transposes and broadcasts, which need move no data."""

    axes: tuple[tuple[int | None, int], ...]  # for each of the result's: the input's, and a step
    origin: Shape

    @classmethod
    def at(cls, origin: Shape) -> "View":
        return cls(tuple((axis, 1) for axis in range(len(origin))), origin)

    def apply(self, strides: Shape) -> tuple[int, Shape]:
        """Return the result's offset and strides."""
        steps = tuple(0 if axis is None else strides[axis] * step for axis, step in self.axes)
        return sum(map(int.__mul__, self.origin, strides)), steps

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut:
        (axis, step), elements = self.axes[part.axis], part.elements
        if axis is None:
            return Cut(self, {0: None}, elements)
        first, last = (self.origin[axis] + i * step for i in (elements[0], elements[-1]))
        window = range(min(first, last), max(first, last) + 1)
        operation = replace(self, origin=_with(self.origin, axis, first - window.start))
        return Cut(operation, {0: Span(axis, window)}, elements, Fraction(abs(step) or 1))

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return self.axes[:1] == ((0, 1),) and result[0] == inputs[0][0]


def reshaped_groups(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the fewest axes on each side that hold the same elements, but for those of size 1."""
    old, new = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (before, after))
    while old:
        group = [old.pop(0)], [new.pop(0)]
        while gap := math.prod(before[a] for a in group[0]) - math.prod(after[a] for a in group[1]):
            group[gap > 0].append((new if gap > 0 else old).pop(0))
        yield group


@dataclass(frozen=True)
class Reshape(Operation):
    """A copy into a result that is in C order."""

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        for old, new in reshaped_groups(inputs[0], result):
            if new[0] == part.axis and 1 in (len(old), len(new)):  # axes are only split, or joined
                pace = Fraction(inputs[0][old[0]], result[part.axis])
                window = range(
                    math.floor(part.elements.start * pace), math.ceil(part.elements.stop * pace)
                )
                covered = range(int(window.start / pace), int(window.stop / pace))
                return Cut(self, {0: Span(old[0], window)}, covered, pace)
        return None

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return inputs[0][:1] == result[:1]


@dataclass(frozen=True)
class Concat(Operation):
    axis: int

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut:
        if part.axis != self.axis:
            return self._alike(part, inputs)
        edges = itertools.accumulate((shape[self.axis] for shape in inputs), initial=0)
        first, stop = part.elements.start, part.elements.stop
        windows = {
            i: Span(self.axis, range(max(first, low) - low, min(stop, high) - low))
            for i, (low, high) in enumerate(itertools.pairwise(edges))
            if max(first, low) < min(stop, high)
        }
        return Cut(self, windows, part.elements)

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return self.axis > 0


@dataclass(frozen=True)
class Expand(Operation):
    """Each position becomes a block of `scale`: of copies, or of what some channels held."""

    scale: Shape  # of the last axes, which the channels precede
    source: Literal["copies", "neighbouring channels", "spread channels"]

    @property
    def name(self) -> str:
        return "upsample" if self.source == "copies" else "pixel_shuffle"

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        if (axis := part.axis - len(result) + len(self.scale)) < 0:
            return None if axis == -1 and self.source != "copies" else self._alike(part, inputs)
        scale = self.scale[axis]
        window = range(part.elements.start // scale, ceil_div(part.elements.stop, scale))
        covered = range(window.start * scale, window.stop * scale)
        return Cut(self, {0: Span(part.axis, window)}, covered, Fraction(1, scale))

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return len(result) > len(self.scale) + (self.source != "copies")


@dataclass(frozen=True)
class Resample(Operation):
    """Each element is the one at or below its place, or lies on the line to the next one."""

    axis: int
    places: Places
    is_linear: bool

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut:
        if part.axis != self.axis:
            return self._alike(part, inputs)
        (start, step, denominator), elements = self.places, part.elements
        size, pace = inputs[0][self.axis], Fraction(step, denominator)
        low, high = ((start + i * step) // denominator for i in (elements[0], elements[-1]))
        high += self.is_linear
        if pace != (ratio := Fraction(size, result[self.axis])):
            # Places that drift against the sizes would give every tile a window of its own.
            low = min(low, math.floor(elements.start * ratio) - 1)
            high, pace = max(high, math.ceil(elements.stop * ratio)), ratio
        low, high = (min(max(end, 0), size - 1) for end in (low, high))
        places = Places(start + elements.start * step - low * denominator, step, denominator)
        window = Span(self.axis, range(low, high + 1))
        return Cut(replace(self, places=places), {0: window}, elements, pace)

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return self.axis > 0


@dataclass(frozen=True)
class Softmax(Operation):
    axis: int

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        return None if part.axis == self.axis else self._alike(part, inputs)

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return self.axis > 0


@dataclass(frozen=True)
class Moments(Operation):
    """The count, the sum and the squares of each plane, as `(N, parts, 3, C)` in float64."""

    purpose: str  # the function that it serves
    has_squares: bool
    adds: bool = False  # to what the result holds, which is how tiles are measured in turn

    @property
    def name(self) -> str:
        return self.purpose

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        return None if part.axis else self._alike(part, inputs)


@dataclass(frozen=True)
class Statistic(Operation):
    """From moments, the mean of each `group` of channels; or one over its standard deviation."""

    group: int = 1
    epsilon: float | None = None  # that is added to the variance; None for the mean

    @property
    def name(self) -> str:
        return "mean" if self.epsilon is None else "deviation"

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        return None if part.axis else self._alike(part, inputs)
