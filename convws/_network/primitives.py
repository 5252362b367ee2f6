"""The operations that models are made of, with their shapes and dtypes worked out.

Each is recorded if an operand is a `Symbol`, and otherwise runs at once. Their arguments are of
the right types already; `convws.nn` and the ONNX reader see to that.
"""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convws._args.call import Request, check_request
from convws._args.dtypes import FLOAT32, compute_dtype, floating_dtype
from convws._args.settings import Settings
from convws._core.arrays import Spec, describe
from convws._core.chain import Instruction
from convws._core.geometry import Axis, DType, Places, Shape, ceil_div
from convws._core.loading import late
from convws._core.plan import MIB
from convws._core.regions import padded_runs
from convws._network import operations as ops
from convws._network.recording import Padded, Symbol
from convws._network.weights import Weights

Value = Any  # an array or a Symbol

_MOST_PARTS, _PART_ELEMENTS = 16, 2**15  # of a sample's moments, which threads share out
_MOST_REPEATS = 4096  # of an axis in its own padding


@late
def _run_at_once() -> Callable[..., Any]:
    from convws._network.lowering import run_at_once

    return run_at_once


def apply(operation: ops.Operation, inputs: Sequence[Value], shape: Shape, dtype: DType) -> Value:
    for value in inputs:
        if isinstance(value, Symbol):
            return value._derive(operation, inputs, shape, dtype)
    return _run_at_once()(operation, inputs, tuple(shape), dtype)


def chain(inputs: Sequence[Value], instructions: Sequence[Instruction], dtype: DType) -> Value:
    """Apply elementwise instructions to inputs that are broadcast together.

    A model gets a step for each instruction, since some may yet be folded into a layer.
    """
    values = list(inputs)
    if len(instructions) > 1 and any(isinstance(value, Symbol) for value in values):
        for each in instructions:
            alone = each._replace(arguments=tuple(range(len(each.arguments))))
            values.append(chain([values[i] for i in each.arguments], [alone], dtype))
        return values[-1]
    shapes = [value.shape for value in values]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not match") from None
    return apply(ops.Elementwise(tuple(instructions)), values, shape, dtype)


def activate(function: str, x: Value, first: float = 0.0, second: float = 0.0) -> Value:
    return chain([x], [Instruction(function, (0,), first, second)], floating_dtype(x.dtype))


def combine(function: str, left: Value, right: Value) -> Value:
    """Apply a binary function. One number becomes a constant of an instruction, where it can."""
    dtype = floating_dtype(np.result_type(left.dtype, right.dtype))
    for x, other, is_left in ((left, right, True), (right, left, False)):
        is_number = isinstance(other, np.ndarray) and other.size == 1 and other.ndim <= x.ndim
        if is_number and (unary := _with_number(function, float(other.flat[0]), is_left)):
            return chain([x], [unary], dtype)
    return chain([left, right], [Instruction(function, (0, 1))], dtype)


def _with_number(function: str, number: float, is_second: bool) -> Instruction | None:
    if not math.isfinite(number):
        return None
    if function == "divide":
        is_invertible = is_second and 1e-30 < abs(number) < 1e30
        return Instruction("affine", (0,), 1 / number, -0.0) if is_invertible else None
    name, *constants = {
        "add": ("affine", 1.0, number),
        "subtract": ("affine", 1.0, -number) if is_second else ("affine", -1.0, number),
        "multiply": ("affine", number, -0.0),  # which keeps the sign of a zero
        "maximum": ("clip", number, math.inf),
        "minimum": ("clip", -math.inf, number),
        "prelu": ("leaky_relu", number, 0.0) if is_second else ("", 0.0, 0.0),
    }[function]
    return Instruction(name, (0,), *constants) if name else None


def per_channel(values: Any, x: Value, dtype: DType) -> Any:
    return np.asarray(values, dtype).reshape(-1, *[1] * (x.ndim - 2))


def view(x: Value, operation: ops.View, shape: Shape) -> Value:
    if tuple(shape) == x.shape and operation == ops.View.at((0,) * x.ndim):
        return x
    if isinstance(x, Symbol):
        return apply(operation, [x], shape, x.dtype)
    corner = x[(*(slice(start, None) for start in operation.origin), ...)]
    return np.lib.stride_tricks.as_strided(corner, shape, operation.apply(x.strides)[1])


def transpose(x: Value, order: Sequence[int | None]) -> Value:
    """Reorder the axes. None adds an axis, and one that is left out must have one element."""
    shape = tuple(1 if axis is None else x.shape[axis] for axis in order)
    return view(x, ops.View(tuple((axis, 1) for axis in order), (0,) * x.ndim), shape)


def select(x: Value, axis: int, start: int, step: int, length: int) -> Value:
    """Slice one axis. A step of 0 repeats an element."""
    axes = tuple((a, step if a == axis else 1) for a in range(x.ndim))
    origin = tuple(start * (a == axis and length > 0) for a in range(x.ndim))
    return view(x, ops.View(axes, origin), (*x.shape[:axis], length, *x.shape[axis + 1 :]))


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
    return apply(ops.Reshape(), [x], shape, x.dtype)


def reshaped_from(x: Symbol) -> Symbol | None:
    step = x._recording.writers.get(x._tensor)
    if step is None or not isinstance(step.operation, ops.Reshape):
        return None
    return type(x)(x._recording, step.inputs[0])


def concat(arrays: Sequence[Value], axis: int) -> Value:
    shapes = [array.shape for array in arrays]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"arrays must match on every axis but {axis}, got shapes {tuple(shapes)}")
    shape = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    return apply(ops.Concat(axis), arrays, shape, np.result_type(*(a.dtype for a in arrays)))


def pad(x: Value, padding: Sequence[Shape], mode: str, fill: float = 0) -> Value:
    """Pad the last axes of `x` by concatenation. Negative padding crops."""
    y = x
    for axis, (before, after) in reversed(list(enumerate(padding, x.ndim - len(padding)))):
        size = y.shape[axis] + min(before, 0) + min(after, 0)
        if size < (mode != "zeros" and max(before, after) > 0):
            raise ValueError(f"axis {axis} of x, of shape {x.shape}, has nothing left to pad")
        y = select(y, axis, max(-before, 0), 1, size)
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
        shape = (*x.shape[:axis], len(elements), *x.shape[axis + 1 :])
        value, spread = np.array(fill, x.dtype), ops.View(((None, 0),) * x.ndim, ())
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
        slices.append(select(x, axis, there.stop - 1 if is_mirrored else there.start, step, length))
    return slices


def convolve(x: Symbol, settings: Settings, weights: Weights) -> Value:
    if x.ndim != weights.w.ndim:
        raise ValueError(f"x must have a batch and {weights.w.ndim} axes in all, got {x.shape}")
    bias = None if weights.bias is None else describe(weights.bias)
    request = Request(settings, Spec.contiguous(x.shape, x.dtype), describe(weights.w), bias)
    call = check_request(request)
    geometry, last = call.problem.geometry, x.ndim - 1
    axes = geometry.axes
    if settings.channels_last:
        x = transpose(x, (0, last, *range(1, last)))
    if any(axis.mode == "circular" for axis in axes):
        x, axes = _unwrapped(x, axes)
    elif not geometry.transposed:
        x, axes = _unpadded(x, axes)
    layer = ops.Convolve(
        weights=weights,
        axes=axes,
        groups=geometry.groups,
        transposed=geometry.transposed,
        algorithm=settings.algorithm.replace("tune", "auto"),
        precision=settings.precision,
        budget=settings.workspace_mb * MIB,
    )
    y = apply(layer, [x], geometry.output_shape, call.dtype)
    return transpose(y, (0, *range(2, x.ndim), 1)) if settings.channels_last else y


def over_last_axis(x: Value, layer: Callable[[Value], Value]) -> Value:
    """Apply a pointwise channels-last layer, which wants a batch and a spatial axis."""
    if x.ndim > 2:
        return layer(x)
    order = (0, None, 1) if x.ndim == 2 else (None, None, 0)
    return transpose(layer(transpose(x, order)), (0, 2)[-x.ndim :])


def _unwrapped(x: Symbol, axes: tuple[Axis, ...]) -> tuple[Symbol, tuple[Axis, ...]]:
    """Make a layer's circular padding a step of its own.

    A tile at one edge of a circular axis needs the other, which only a copy brings beside it.
    """
    sides = [(max(a.before, 0), max(a.after, 0)) if a.mode == "circular" else (0, 0) for a in axes]
    x = pad(x, sides, "circular")
    return x, tuple(
        axis._replace(
            size=size, before=axis.before - before, mode=axis.mode.replace("circular", "zeros")
        )
        for axis, size, (before, _) in zip(axes, x.shape[2:], sides, strict=True)
    )


def _unpadded(x: Symbol, axes: tuple[Axis, ...]) -> tuple[Symbol, tuple[Axis, ...]]:
    """Let a layer do the padding of the step before it."""
    if (padded := x._recording.padded.get(x._tensor)) is None or padded.mode == "circular":
        return x, axes
    source, sides = padded.source, padded.padding[-len(axes) :]
    clashes = any(axis.is_padded and {axis.mode, padded.mode} != {"zeros"} for axis in axes)
    if source.shape[:2] != x.shape[:2] or clashes:
        return x, axes
    return source, tuple(
        axis._replace(size=size, before=axis.before + before, mode=padded.mode)
        for axis, size, (before, _) in zip(axes, source.shape[2:], sides, strict=True)
    )


def check_planes(x: Value) -> None:
    if x.ndim < 3 or 0 in x.shape[2:]:
        raise ValueError(f"x must have shape (N, C, *spatial) with no empty plane, got {x.shape}")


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
        output -= ceil_mode and (output - 1) * step >= size + before  # the last starts inside
        if output < 1:
            raise ValueError(f"kernel_size {kernel} does not fit x of shape {x.shape}")
        axes.append(axis._replace(output=output))
    shape = (*x.shape[:2], *(axis.output for axis in axes))
    if not takes_maximum:
        counted = tuple(tuple(side) if counts_padding else (0, 0) for side in padding)
        return apply(ops.Pool(tuple(axes), counted), [x], shape, floating_dtype(x.dtype))
    if (x.dtype.kind, x.dtype.itemsize) == ("u", 8):
        raise TypeError("x must not be uint64; pass x.astype('int64')")
    # The kernel replicates the edge, which a dilated window may skip. Such an axis is padded and
    # pooled alone, since the padding of several together can dwarf the input.
    for a, axis in enumerate(axes):
        if axis.dilation > 1 and axis.is_padded:
            live = axis.with_taps(axis.live_taps())
            if live.kernel == 1:  # which may miss the input by any distance
                reach = (live.output - 1) * live.stride + 1
                live = live._replace(before=min(max(live.before, -live.size), reach))
            sides = [(max(live.before, 0), max(live.after, 0)), *[(0, 0)] * (len(axes) - a - 1)]
            x = pad(x, sides, "zeros", -math.inf)
            alone = [Axis(size, size) for size in x.shape[2:]]
            alone[a] = live._replace(size=x.shape[2 + a], before=min(live.before, 0))
            pooled = (*x.shape[:2], *(each.output for each in alone))
            x = apply(ops.Pool(tuple(alone)), [x], pooled, np.result_type(x.dtype))
            axes[a] = Axis(axis.output, axis.output)
    return apply(ops.Pool(tuple(axes)), [x], shape, np.result_type(x.dtype))


def _moments(x: Value, purpose: str, has_squares: bool) -> Value:
    parts = min(_MOST_PARTS, math.prod(x.shape[1:]) // _PART_ELEMENTS + 1)
    shape = (x.shape[0], parts, 3, x.shape[1])
    return apply(ops.Moments(purpose, has_squares), [x], shape, np.dtype(np.float64))


def _one_per_plane(x: Value) -> Shape:
    return (*x.shape[:2], *[1] * (x.ndim - 2))


def plane_means(x: Value) -> Value:
    check_planes(x)
    moments = _moments(x, "global_avg_pool", has_squares=False)
    return apply(ops.Statistic(), [moments], _one_per_plane(x), floating_dtype(x.dtype))


def group_norm(x: Value, groups: int, weight: Any, bias: Any, epsilon: float) -> Value:
    """`weight` and `bias` have an item for each channel, or are None."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"groups must divide the channels of x, got {groups} for shape {x.shape}")
    dtype = floating_dtype(x.dtype)
    if 0 in x.shape:
        return chain([x], [], dtype)
    compute, group = compute_dtype(dtype), x.shape[1] // groups
    moments = _moments(x, "group_norm", has_squares=True)
    mean, scale = (
        apply(statistic, [moments], _one_per_plane(x), compute)
        for statistic in (ops.Statistic(group), ops.Statistic(group, epsilon))
    )
    if weight is not None:
        scale = combine("multiply", scale, per_channel(weight, x, compute))
    inputs = [x, mean, scale, *([] if bias is None else [per_channel(bias, x, compute)])]
    n = len(inputs)
    steps = [("subtract", (0, 1)), ("multiply", (n, 2)), ("add", (n + 1, 3))]
    return chain(inputs, [Instruction(*step) for step in steps[: n - 1]], dtype)


def batch_norm(x: Value, mean: Any, variance: Any, weight: Any, bias: Any, epsilon: float) -> Value:
    dtype = floating_dtype(x.dtype)
    with np.errstate(all="ignore"):
        scale = (1 if weight is None else weight) / np.sqrt(np.asarray(variance, float) + epsilon)
        shift = (0 if bias is None else bias) - mean * scale
        constants = [
            per_channel(each, x, np.result_type(dtype, FLOAT32)) for each in (scale, shift)
        ]
    steps = [Instruction("multiply", (0, 1)), Instruction("add", (3, 2))]
    return chain([x, *constants], steps, dtype)


def expand(x: Value, scale: Shape, source: Any = "copies") -> Value:
    *outer, channels = x.shape[: -len(scale)]
    if source != "copies":
        channels, rest = divmod(channels, math.prod(scale))
        if rest:
            raise ValueError(
                f"x of shape {x.shape} needs a multiple of {math.prod(scale)} channels"
            )
    shape = (*outer, channels, *map(int.__mul__, x.shape[-len(scale) :], scale))
    return apply(ops.Expand(scale, source), [x], shape, np.result_type(x.dtype))


def resample(x: Value, axes: dict[int, tuple[int, Places]], is_linear: bool) -> Value:
    """Give some axes new sizes, the last first: it is the slow one in a channels-first array."""
    for axis, (size, places) in sorted(axes.items(), reverse=True):
        if min(size, x.shape[axis]) < 1:
            raise ValueError(f"axis {axis} of x, of shape {x.shape}, cannot be resized to {size}")
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        x = apply(ops.Resample(axis, places, is_linear), [x], shape, floating_dtype(x.dtype))
    return x


def softmax(x: Value, axis: int) -> Value:
    return apply(ops.Softmax(axis), [x], x.shape, floating_dtype(x.dtype))
