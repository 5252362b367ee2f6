"""Concatenation, and padding as a concatenation of views."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from convws._core.geometry import (
    Shape,
)
from convws._core.regions import padded_runs
from convws._cpu.schedule import Place, Schedule, in_turn
from convws._network.building.operation import Cut, Operation, Site, layout_of, replaced
from convws._network.building.recording import Padded, Symbol, Value
from convws._network.operators.elementwise import (
    alike,
)
from convws._network.operators.onnx_nodes import (
    Computed,
    onnx_node,
    padding_pairs,
    read_axes,
    read_axis,
)
from convws._network.operators.views import View, sliced_along
from convws._network.running.eager import apply
from convws._tiler.grid import Span

_MOST_REPEATS = 4096  # of an axis in its own padding


@dataclass(frozen=True)
class Concat(Operation):
    axis: int

    is_copy = True

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut:
        if part.axis != self.axis:
            return self.same_part(part, inputs)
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

    def lengthened(
        self, axis: int, inputs: Sequence[Shape], result: Shape
    ) -> tuple[Operation, bool] | None:
        return None if axis == self.axis else (self, False)

    def lower(self, site: Site) -> Schedule:
        copies, offset, y = [], 0, layout_of(site.result)
        for i, x in enumerate(site.inputs):
            if 0 not in x.shape and i not in site.in_place:
                copies.append(site.chain(x.shape, [(layout_of(x), Place(str(i)))], (), y, offset))
            offset += x.shape[self.axis] * y.strides[self.axis]
        return in_turn(*copies)


def concat(arrays: Sequence[Value], axis: int) -> Value:
    shapes = [array.shape for array in arrays]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"arrays must match on every axis but {axis}, got shapes {tuple(shapes)}")
    shape = replaced(shapes[0], axis, sum(shape[axis] for shape in shapes))
    return apply(Concat(axis), arrays, shape, np.result_type(*(a.dtype for a in arrays)))


def pad(x: Value, padding: Sequence[Shape], mode: str, fill: float = 0) -> Value:
    """Pad the last axes of `x` by concatenation. Negative padding crops."""
    y = x
    for axis, (before, after) in reversed(list(enumerate(padding, x.ndim - len(padding)))):
        size = y.shape[axis] + min(before, 0) + min(after, 0)
        if mode == "zeros" and size < 0 <= (left := y.shape[axis] + before + after):
            before, after, size = 0, left, 0  # it crops into the other side's padding
        if size < 0 or (size == 0 and mode != "zeros" and max(before, after) > 0):
            raise ValueError(f"axis {axis} of x, of shape {x.shape}, has nothing left to pad")
        y = sliced_along(y, axis, max(-before, 0), 1, size)
        if max(before, after) > 0:
            sides = range(-max(before, 0), 0), range(size, size + after)
            head, tail = (_margin(y, axis, side, mode, fill) if side else [] for side in sides)
            y = concat([*head, y, *tail], axis)
    is_plain = fill == 0 and all(x.shape) and min(map(min, padding), default=0) >= 0
    if isinstance(y, Symbol) and y is not x and is_plain:
        y._recording.padded[y._tensor] = Padded(copy.copy(x), padding, mode)  # `+=` may rebind x
    return y


def _margin(x: Value, axis: int, elements: range, mode: str, fill: float) -> list[Value]:
    if mode == "zeros":
        shape = replaced(x.shape, axis, len(elements))
        value, spread = np.array(fill, x.dtype), View(((None, 0),) * x.ndim, ())
        if isinstance(x, Symbol):
            return [x._derive(spread, [value], shape, x.dtype)]
        return [np.broadcast_to(value, shape)]
    runs = list(itertools.islice(padded_runs(elements, x.shape[axis], mode), _MOST_REPEATS + 1))
    if len(runs) > _MOST_REPEATS:
        raise ValueError(f"padding may repeat an axis at most {_MOST_REPEATS} times")
    slices = []
    for here, there in runs:
        length, is_mirrored = len(elements[here]), here.step == -1
        step = 0 if there.stop - there.start < length else -1 if is_mirrored else 1
        slices.append(
            sliced_along(x, axis, there.stop - 1 if is_mirrored else there.start, step, length)
        )
    return slices


def padding(pads: Any, axes: Any, ndim: int) -> list[Shape]:
    """Return what a `Pad` adds before and after every axis."""
    padded = read_axes(axes, ndim)
    pairs = dict(zip(padded, padding_pairs(pads, len(padded))))
    return [pairs.get(axis, (0, 0)) for axis in range(ndim)]


@onnx_node("Pad")
def _read_pad(
    x: Computed,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Any:
    name = {"constant": "zeros", "edge": "replicate", "wrap": "circular"}.get(mode, mode)
    fill = float(np.asarray(value).item()) if value is not None and np.size(value) else 0
    return pad(x, padding(pads, axes, x.ndim), name, fill)


@onnx_node("Concat")
def _read_concat(*values: Computed, axis: int) -> Any:
    return concat(alike(*values), read_axis(axis, values[0].ndim))
