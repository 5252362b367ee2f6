"""Slices, transposes and reshapes."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from convws._core.arrays import Array, Spec
from convws._core.geometry import Shape, ceil_div
from convws._cpu.schedule import Schedule
from convws._network.building.graph import Step, Tensor
from convws._network.building.operation import Cut, Operation, Site, replaced
from convws._network.building.recording import Symbol, Value
from convws._network.operators.onnx_nodes import (
    Computed,
    check_rank,
    integers,
    onnx_node,
    read_axes,
    read_axis,
)
from convws._network.running.eager import apply
from convws._tiler.grid import Span


@dataclass(frozen=True)
class View(Operation):
    """Slices, transposes and broadcasts, which need move no data."""

    axes: tuple[tuple[int | None, int], ...]  # an input axis and a step, by result axis
    origin: Shape

    is_copy = True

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
        operation = replace(self, origin=replaced(self.origin, axis, first - window.start))
        return Cut(operation, {0: Span(axis, window)}, elements, Fraction(abs(step) or 1))

    def lengthened(
        self, axis: int, inputs: Sequence[Shape], result: Shape
    ) -> tuple[Operation, bool] | None:
        return (self, False) if self.axes[axis][0] is not None and self.axes[axis][1] > 0 else None

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return self.axes[:1] == ((0, 1),) and result[0] == inputs[0][0]

    def lower(self, site: Site) -> Schedule:
        offset, strides = self.apply(site.inputs[0].strides)
        return site.copy(site.result.shape, strides, site.result.strides, offset)

    def cycles(self, inputs: Sequence[Spec], result: Spec) -> float:
        return super().cycles([result], result)

    def shares_constant(self, constant: Shape, result: Shape) -> bool:
        return self.axes[0][0] is None

    def channel_axis(self, known: Sequence[int | None], ranks: Sequence[int]) -> int | None:
        origins = [axis for axis, _ in self.axes]
        return origins.index(known[0]) if known[0] is not None and known[0] in origins else None


def is_view(step: Step, outputs: Collection[Tensor]) -> bool:
    """Whether a step needs no kernel. A view that is an output has to be copied there."""
    return isinstance(step.operation, View) and step.result not in outputs


def reshaped_groups(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the fewest axes on each side that hold the same elements, but for those of size 1."""
    old, new = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (before, after))
    while old:
        group = [old.pop(0)], [new.pop(0)]
        while gap := math.prod(before[a] for a in group[0]) - math.prod(after[a] for a in group[1]):
            if gap > 0:
                group[1].append(new.pop(0))
            else:
                group[0].append(old.pop(0))
        yield group


@dataclass(frozen=True)
class Reshape(Operation):
    """A copy into a result that is in C order."""

    is_copy = True

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        for old, new in reshaped_groups(inputs[0], result):
            if new[0] == part.axis and 1 in (len(old), len(new)):  # axes are only split, or joined
                ratio = Fraction(inputs[0][old[0]], result[part.axis])
                window = range(
                    math.floor(part.elements.start * ratio), math.ceil(part.elements.stop * ratio)
                )
                covered = range(int(window.start / ratio), int(window.stop / ratio))
                return Cut(self, {0: Span(old[0], window)}, covered, ratio)
        return None

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return inputs[0][:1] == result[:1]

    def lower(self, site: Site) -> Schedule:
        (x,), y = site.inputs, site.result
        strides = [0] * len(x.shape)
        for old, new in reshaped_groups(x.shape, y.shape):
            pitch = y.strides[new[-1]]
            for axis in reversed(old):
                strides[axis], pitch = pitch, pitch * x.shape[axis]
        return site.copy(x.shape, x.strides, tuple(strides))

    def channel_axis(self, known: Sequence[int | None], ranks: Sequence[int]) -> int | None:
        return None


def view(x: Value, operation: View, shape: Shape) -> Value:
    if tuple(shape) == x.shape and operation == View.at((0,) * x.ndim):
        return x
    if isinstance(x, Symbol):
        return apply(operation, [x], shape, x.dtype)
    corner = x[(*(slice(start, None) for start in operation.origin), ...)]
    return np.lib.stride_tricks.as_strided(corner, shape, operation.apply(x.strides)[1])


def transpose(x: Value, order: Sequence[int | None]) -> Value:
    """Reorder the axes. None adds an axis, and one that is left out must have one element."""
    shape = tuple(1 if axis is None else x.shape[axis] for axis in order)
    return view(x, View(tuple((axis, 1) for axis in order), (0,) * x.ndim), shape)


def without_axes(x: Value, axes: Sequence[int]) -> Value:
    """Drop axes that have one element."""
    return transpose(x, [axis for axis in range(x.ndim) if axis not in axes])


def sliced_along(x: Value, axis: int, start: int, step: int, length: int) -> Value:
    """Slice one axis. A step of 0 repeats an element."""
    axes = tuple((a, step if a == axis else 1) for a in range(x.ndim))
    origin = tuple(start if a == axis and length else 0 for a in range(x.ndim))
    return view(x, View(axes, origin), replaced(x.shape, axis, length))


def reshape(x: Value, shape: Shape) -> Value:
    """Give `x` a new shape, in which one size may be -1."""
    try:
        shape = np.broadcast_to(False, x.shape).reshape(shape).shape
    except ValueError as error:
        raise ValueError(f"{error}; x has shape {x.shape}") from None
    if not isinstance(x, Symbol):
        return x.reshape(shape)
    if (earlier := reshaped_from(x)) is not None:
        return reshape(earlier, shape)
    keeps_batch = bool(shape) and x.shape[:1] == shape[:1]
    old, new = (
        [a for a, size in enumerate(each) if size != 1 or (a == 0 and keeps_batch)]
        for each in (x.shape, shape)
    )
    if [x.shape[a] for a in old] == [shape[a] for a in new]:
        return transpose(x, list(map(dict(zip(new, old)).get, range(len(shape)))))
    return apply(Reshape(), [x], shape, x.dtype)


def reshaped_from(x: Symbol) -> Symbol | None:
    step = x._recording.writers.get(x._tensor)
    if step is None or not isinstance(step.operation, Reshape):
        return None
    return type(x)(x._recording, step.inputs[0])


@onnx_node("Split")
def _read_split(
    x: Computed, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Any:
    """Parts may be unequal only if they are listed, or if `num_outputs` is given."""
    size, lengths = x.shape[axis := read_axis(axis, x.ndim)], integers(split)
    if {num_outputs or outputs, len(lengths) or outputs} != {outputs} or min([0, *lengths]) < 0:
        raise ValueError(f"its {outputs} outputs do not suit {lengths or num_outputs}")
    most = ceil_div(size, outputs)
    last = size - most * (outputs - 1) if num_outputs else most
    lengths = lengths or [*[most] * (outputs - 1), last]
    if min(lengths) < 0 or sum(lengths) != size:
        raise ValueError(f"{size} elements cannot be split into {lengths}")
    starts = itertools.accumulate(lengths, initial=0)
    return [sliced_along(x, axis, start, 1, length) for start, length in zip(starts, lengths)]


def sliced(shape: Shape, starts: Any, ends: Any, axes: Any, steps: Any) -> dict[int, range]:
    """Return the chosen elements of each axis that a `Slice` names."""
    count = np.size(starts)
    named = read_axes(range(count) if axes is None else axes, len(shape))
    bounds = map(integers, (starts, ends, [1] * count if steps is None else steps))
    return {
        axis: range(shape[axis])[max(start, -shape[axis]) : stop : step]
        for axis, start, stop, step in zip(named, *bounds, strict=True)
    }


@onnx_node("Slice")
def _read_slice(x: Computed, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    for axis, chosen in sliced(x.shape, starts, ends, axes, steps).items():
        x = sliced_along(x, axis, chosen.start, chosen.step if len(chosen) > 1 else 1, len(chosen))
    return x


@onnx_node("Transpose")
def _read_transpose(x: Computed, *, perm: Sequence[int] | None = None) -> Any:
    order = range(x.ndim)[::-1] if perm is None else perm
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"perm {perm} does not order the {x.ndim} axes")
    return transpose(x, order)


@onnx_node("Reshape")
def _read_reshape(x: Computed, shape: Array, *, allowzero: int = 0) -> Any:
    if min(sizes := integers(shape), default=0) < -1 or sizes.count(-1) > 1:
        raise ValueError(f"{sizes} is not a shape")
    return reshape(x, tuple(n if n or allowzero else x.shape[a] for a, n in enumerate(sizes)))


@onnx_node("Flatten")
def _read_flatten(x: Computed, *, axis: int = 1) -> Any:
    axis = axis if axis == x.ndim else read_axis(axis, x.ndim)
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@onnx_node("Squeeze")
def _read_squeeze(x: Computed, axes: Any = None) -> Any:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = read_axes(axes, x.ndim) if integers(axes) else ones
    if set(dropped) - set(ones):
        raise ValueError(f"axes {dropped} of shape {x.shape} do not all have one element")
    return without_axes(x, dropped)


@onnx_node("Unsqueeze")
def _read_unsqueeze(x: Computed, axes: Any) -> Any:
    ndim, old = x.ndim + np.size(axes), iter(range(x.ndim))
    return transpose(x, [None if a in read_axes(axes, ndim) else next(old) for a in range(ndim)])


@onnx_node("SpaceToDepth")
def _read_space_to_depth(
    x: Computed, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Any:
    check_rank(x, 4, 4)
    (batch, channels, height, width), n = x.shape, blocksize
    blocks = reshape(x, (batch, channels, height // n, n, width // n, n))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(transpose(blocks, order), (batch, -1, height // n, width // n))
