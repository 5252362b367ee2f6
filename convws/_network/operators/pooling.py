"""The maximum or the mean of each window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from convws._args.dtypes import floating_dtype
from convws._core.arrays import Array, Spec
from convws._core.chain import Instruction
from convws._core.geometry import Axis, Geometry, Layout, Problem, Shape, ceil_div
from convws._cpu import machine, select
from convws._cpu.implicit import planning as implicit
from convws._cpu.ops import pooling
from convws._cpu.schedule import Place, Schedule, in_turn
from convws._network.building.operation import Cut, Operation, Site, layout_of, replaced
from convws._network.building.recording import Value
from convws._network.operators.joining import pad
from convws._network.operators.norms import check_planes
from convws._network.operators.onnx_nodes import (
    AutoPad,
    Computed,
    check_rank,
    onnx_node,
    padding_pairs,
    per_axis,
)
from convws._network.running.eager import apply
from convws._tiler.grid import Span
from convws._tiler.windows import clipped_window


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
            return self.same_part(part, inputs)
        axis = self.axes[part.axis - 2]
        window, local = clipped_window(axis, part.elements)
        operation = replace(self, axes=replaced(self.axes, part.axis - 2, local))
        return Cut(operation, {0: Span(part.axis, window)}, part.elements, Fraction(axis.stride))

    def lower(self, site: Site) -> Schedule:
        """Run a depthwise layer, all of whose weights are one element in memory."""
        (x,), y, live = site.inputs, layout_of(site.result), tuple(map(_within_reach, self.axes))
        (batch, channels), dtype = x.shape[:2], site.dtype
        geometry = Geometry(batch, channels, channels, channels, live)
        problem = Problem(geometry, dtype, layout_of(x), Layout(dtype, (0,) * len(x.shape)), y)
        if self.counted is None:
            repeating = tuple(axis._replace(mode="replicate") for axis in live)
            problem = problem._replace(geometry=geometry._replace(axes=repeating))
            budget = max(site.budget, implicit.minimum_bytes(problem))
            return pooling.maxima(problem, budget, site.threads).bound(x="0", bias=None)
        sums = select.select_forward(problem, "implicit", site.budget, site.threads).schedule
        steps = [sums.bound(x="0", w=Place(np.array(1 / geometry.taps, dtype)), bias=None)]
        # Windows that count another number of elements are rescaled afterwards, an edge at a time.
        for a, (axis, counted) in enumerate(zip(self.axes, self.counted), 2):
            for outputs, counts in _uneven_windows(axis, counted, live[a - 2].kernel):
                factors = (live[a - 2].kernel / counts).astype(dtype)
                along = Layout(dtype, replaced((0,) * len(x.shape), a, dtype.itemsize))
                shape = replaced(site.result.shape, a, len(outputs))
                offset, multiply = outputs.start * y.strides[a], [Instruction("multiply", (0, 1))]
                inputs = [(y, Place("y", offset)), (along, Place(factors))]
                steps.append(site.chain(shape, inputs, multiply, y, offset))
        return in_turn(*steps)

    def cycles(self, inputs: Sequence[Spec], result: Spec) -> float:
        taps, current = math.prod(min(a.kernel, a.size) for a in self.axes), machine.current
        loads = taps * result.nbytes / current.vector_bytes
        return super().cycles(inputs, result) + loads * current.costs.load

    def channel_axis(self, known: Sequence[int | None], ranks: Sequence[int]) -> int | None:
        return 1


def _within_reach(axis: Axis) -> Axis:
    """Return the same windows, without the taps and the steps that stay in the padding."""
    if axis.output <= 2 and axis.dilation == 1:  # the first window then covers everything
        excess = max(0, min(axis.stride, axis.before) - axis.size)
        kernel, stride, before = (n - excess for n in (axis.kernel, axis.stride, axis.before))
        axis = axis._replace(kernel=max(kernel, 1), stride=stride, before=before)
    return axis.with_taps(axis.live_taps())


def _uneven_windows(axis: Axis, counted: Shape, taps: int) -> list[tuple[range, Array]]:
    """Return runs of outputs that may not count `taps` elements, with how many each does."""
    low, high = -counted[0], axis.size + counted[1]
    first = min(max(0, ceil_div(low + axis.before, axis.stride)), axis.output)
    stop = min(max(first, (high + axis.before - axis.span) // axis.stride + 1), axis.output)
    runs = [range(first), range(stop, axis.output)] if taps == axis.kernel else [range(axis.output)]

    def counts(outputs: range) -> Array:
        starts = np.array(outputs) * axis.stride - axis.before
        ends = [np.clip(-((starts - end) // axis.dilation), 0, axis.kernel) for end in (low, high)]
        counted: Array = np.maximum(ends[1] - ends[0], 1)
        return counted

    return [(outputs, counts(outputs)) for outputs in runs if outputs]


def pool(
    x: Value,
    kernel: Shape,
    stride: Shape,
    padding: Sequence[Shape],
    *,
    takes_maximum: bool,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    dilation: Shape = (),
) -> Value:
    check_planes(x)
    axes = []
    for size, taps, step, spacing, (before, after) in zip(
        x.shape[2:], kernel, stride, dilation or [1] * len(kernel), padding, strict=True
    ):
        axis = Axis(size, 0, taps, step, spacing, before)
        room = size + before + after - axis.span
        output = (ceil_div(room, step) if ceil_mode else room // step) + 1
        if ceil_mode and (output - 1) * step >= size + before:  # the last must start inside
            output -= 1
        if output < 1:
            raise ValueError(f"kernel_size {kernel} does not fit x of shape {x.shape}")
        axes.append(axis._replace(output=output))
    shape = (*x.shape[:2], *(axis.output for axis in axes))
    if not takes_maximum:
        counted = tuple(tuple(side) if counts_padding else (0, 0) for side in padding)
        return apply(Pool(tuple(axes), counted), [x], shape, floating_dtype(x.dtype))
    if (x.dtype.kind, x.dtype.itemsize) == ("u", 8):
        raise TypeError("x must not be uint64; pass x.astype('int64')")
    # The kernel replicates the edge, which a dilated window may skip. Such an axis is padded and
    # pooled alone, since the padding of several together can far exceed the input.
    for a, axis in enumerate(axes):
        if axis.dilation > 1 and axis.is_padded:
            live = axis.with_taps(axis.live_taps())
            if live.kernel == 1:  # which may miss the input by any distance
                reach = (live.output - 1) * live.stride + 1
                live = live._replace(before=min(max(live.before, -live.size), reach))
            sides = [(max(live.before, 0), max(live.after, 0)), *[(0, 0)] * (len(axes) - a - 1)]
            x = pad(x, sides, "zeros", np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf)
            alone = [Axis(size, size) for size in x.shape[2:]]
            alone[a] = live._replace(size=x.shape[2 + a], before=min(live.before, 0))
            pooled = (*x.shape[:2], *(each.output for each in alone))
            x = apply(Pool(tuple(alone)), [x], pooled, np.result_type(x.dtype))
            axes[a] = Axis(axis.output, axis.output)
    return apply(Pool(tuple(axes)), [x], shape, np.result_type(x.dtype))


def _pool(
    x: Any,
    auto_pad: str,
    ceil_mode: int,
    dilations: Any,
    kernel_shape: Any,
    pads: Any,
    strides: Any,
    **kind: Any,
) -> Any:
    rank = len(kernel_shape)
    check_rank(x, rank + 2, rank + 2)
    given = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    kernel, stride, dilation = (per_axis(name, values, rank) for name, values in given.items())
    padding = padding_pairs(None if auto_pad == "VALID" else pads, rank)
    for a, size in enumerate(x.shape[2:]):
        span = (kernel[a] - 1) * dilation[a] + 1
        if auto_pad.startswith("SAME"):
            total = max(0, (ceil_div(size, stride[a]) - 1) * stride[a] + span - size)
            padding[a] = (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]
        if not 0 <= min(padding[a]) <= max(padding[a]) < span:
            raise ValueError(f"pads {pads} must be from 0 to less than the kernel")
    return pool(x, kernel, stride, padding, ceil_mode=bool(ceil_mode), dilation=dilation, **kind)


@onnx_node("MaxPool")
def _read_max_pool(
    x: Computed,
    *,
    auto_pad: AutoPad = "",
    ceil_mode: int = 0,
    dilations: Any = None,
    kernel_shape: Any,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Any:
    return _pool(x, auto_pad, ceil_mode, dilations, kernel_shape, pads, strides, takes_maximum=True)


@onnx_node("AveragePool")
def _read_average_pool(
    x: Computed,
    *,
    auto_pad: AutoPad = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    kernel_shape: Any,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    window = auto_pad, ceil_mode, dilations, kernel_shape, pads, strides
    return _pool(x, *window, takes_maximum=False, counts_padding=bool(count_include_pad))
