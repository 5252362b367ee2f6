"""ONNX's operations, each a function of its inputs and then its attributes.

A signature says what is supported: only a `Tensor` may depend on the model's input, and a `Literal`
lists an attribute's values. `Annotated` gives a test of a constant, and the objection if it fails.
What was an attribute in older opsets arrives by the same name. An error names a size only if it
depends on that size: one that is the same at two sizes of the input is taken for the file's fault.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Annotated, Any, Literal

import numpy as np
from onnx import helper

from convws._args.dtypes import compute_dtype
from convws._args.settings import read_settings
from convws._core.arrays import Array
from convws._core.geometry import Places, Shape, ceil_div
from convws._network import primitives as p
from convws._network.recording import Symbol
from convws._network.weights import Weights

Tensor = Annotated[Any, "computed"]
Matrix = Annotated[Array, lambda b: b.ndim == 2, "a constant that is not a matrix"]
OneIndex = Annotated[Array, lambda indices: indices.size == 1, "more than one index"]
Exponent = Annotated[
    Array, lambda n: n.size == 1 and n.item() in (1, 2, 3, 4), "an exponent other than 1, 2, 3 or 4"
]
Inference = Annotated[Any, lambda is_training: not is_training.any(), "training mode"]
AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]

NODES: dict[str, Callable[..., Any]] = {}
_MOST_POOLED = 16  # elements of an axis in one step towards its maximum
_MOST_ROUNDED = 2**20  # elements of a resized axis that float32 still counts well


def node(function: Callable[..., Any]) -> Callable[..., Any]:
    NODES[function.__name__.title().replace("_", "")] = function
    return function


def integers(values: Any) -> list[int]:
    return [] if values is None else list(map(int, np.ravel(values)))


def _axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is not among {ndim}")
    return axis % ndim


def _axes(axes: Any, ndim: int) -> list[int]:
    """None stands for all."""
    found = list(range(ndim)) if axes is None else [_axis(a, ndim) for a in integers(axes)]
    if len(set(found)) < len(found):
        raise ValueError(f"axes {found} repeat")
    return found


def _alike(*values: Any) -> list[Any]:
    """Give constants the dtype of the computed values, which the caller may have chosen."""
    dtype = next(value.dtype for value in values if isinstance(value, Symbol))
    return [v if isinstance(v, Symbol) else np.asarray(v).astype(dtype, copy=False) for v in values]


def _binary(function: str, *values: Any) -> Any:
    return functools.reduce(functools.partial(p.combine, function), _alike(*values))


def _as_dtype(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else p.chain([x], [], dtype)


def _widened(x: Any) -> Any:
    """Keep the steps within one node from overflowing float16."""
    return _as_dtype(x, compute_dtype(x.dtype))


def _broadcast_onto(function: str, x: Any, other: Any) -> Any:
    if (y := _binary(function, x, other)).shape != x.shape:
        raise ValueError(f"shape {other.shape} cannot be broadcast to {x.shape}")
    return y


def _check_rank(x: Any, least: int, most: float = math.inf) -> None:
    if not least <= x.ndim <= most:
        wanted = least if least == most else f"at least {least}"
        raise ValueError(f"its input must have {wanted} axes, not {x.ndim}")


# Layers


def _per_axis(name: str, values: Sequence[int] | None, rank: int, default: int = 1) -> Shape:
    if values and len(values) != rank:
        raise ValueError(f"{name} must have {rank} items, got {values}")
    return tuple(values or [default] * rank)


def _pairs(pads: Any, rank: int) -> list[Shape]:
    pads = integers(pads) or [0] * 2 * rank
    if len(pads) != 2 * rank:
        raise ValueError(f"pads must have {2 * rank} items, got {pads}")
    return list(zip(pads[:rank], pads[rank:]))


def _layer(x: Any, w: Array, b: Array | None, transposed: bool = False, **given: Any) -> Any:
    _check_rank(x, w.ndim, w.ndim)
    sides = len(w), w.shape[1] * given.get("groups", 1)
    inputs, outputs = sides if transposed else sides[::-1]
    if (channels := x.shape[-1 if given.get("channels_last") else 1]) != inputs:
        raise ValueError(f"weights of shape {w.shape} take {inputs} channels, not {channels}")
    if b is not None:
        _check_channels(outputs, b)
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "output_padding": 0}
    settings = read_settings(
        **defaults | {"output_size": None, "channels_last": False} | given,
        transposed=transposed,
        padding_mode="zeros",
        workspace_mb=math.inf,
        dtype=x.dtype,
        algorithm="auto",
        precision="high",
    )
    return p.convolve(x, settings, Weights(w, b))


def _window(
    w: Array, auto_pad: str, dilations: Any, kernel_shape: Any, pads: Any, strides: Any
) -> Any:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape {kernel_shape} is not that of weights of shape {w.shape}")
    named = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
    return {
        "stride": _per_axis("strides", strides, w.ndim - 2),
        "dilation": _per_axis("dilations", dilations, w.ndim - 2),
        "padding": named.get(auto_pad) or _pairs(pads, w.ndim - 2),
    }


@node
def conv(
    x: Tensor,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: AutoPad = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    return _layer(
        x, w, b, groups=group, **_window(w, auto_pad, dilations, kernel_shape, pads, strides)
    )


@node
def conv_transpose(
    x: Tensor,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: AutoPad = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    given = _window(w, auto_pad, dilations, kernel_shape, pads, strides)
    given["output_padding"] = _per_axis("output_padding", output_padding, w.ndim - 2, default=0)
    if output_shape:
        sizes = output_shape[2:] if len(output_shape) == w.ndim else output_shape
        given["output_size"] = _per_axis("output_shape", sizes, w.ndim - 2)
        given["padding"] = "same" if auto_pad == "SAME_UPPER" else "same_lower"
    return _layer(x, w, b, True, groups=group, **given)


def _dense(x: Any, matrix: Array, bias: Array | None = None) -> Any:
    def layer(pixels: Any) -> Any:
        w = np.expand_dims(matrix, tuple(range(2, pixels.ndim)))
        return _layer(pixels, w, bias, channels_last=True)

    return p.over_last_axis(x, layer)


@node
def mat_mul(a: Tensor, b: Matrix) -> Any:
    return _dense(a, b.T)


@node
def gemm(
    a: Tensor,
    b: Matrix,
    c: Array | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Any:
    if opset < 29:
        _check_rank(a, 2, 2)
    if transA and a.ndim > 1:
        a = p.transpose(a, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2))
    b = b if transB else b.T
    c = c if beta else None
    if alpha == 1 and (
        c is None or (beta == 1 and c.shape in (b.shape[:1], (1, len(b))[-a.ndim :]))
    ):
        return _dense(a, b, None if c is None else c.ravel())
    y = _binary("multiply", _dense(_widened(a), b), alpha)
    if c is not None:
        y = _broadcast_onto("add", y, beta * c.astype(y.dtype))
    return _as_dtype(y, a.dtype)


# Normalisation


def _check_channels(count: int, *constants: Array) -> None:
    if any(constant.shape != (count,) for constant in constants):
        raise ValueError(f"constants of shapes {[c.shape for c in constants]} are not ({count},)")


@node
def batch_normalization(
    x: Tensor,
    scale: Array,
    b: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Any:
    _check_channels(x.shape[1], scale, b, mean, var)
    return p.batch_norm(x, mean, var, scale, b, epsilon)


@node
def instance_normalization(x: Tensor, scale: Array, b: Array, *, epsilon: float = 1e-5) -> Any:
    """torch writes a group norm as this, of a tensor that it has reshaped to `(N, groups, -1)`."""
    _check_rank(x, 3)
    _check_channels(groups := x.shape[1], scale, b)
    image = p.reshaped_from(x)
    if image is None or image.ndim < 3 or image.shape[0] != x.shape[0] or image.shape[1] % groups:
        image = x
    return p.reshape(
        group_normalization(image, scale, b, epsilon=epsilon, num_groups=groups), x.shape
    )


@node
def group_normalization(
    x: Tensor,
    scale: Array,
    bias: Array,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
) -> Any:
    """Before opset 21 the constants are by group."""
    if x.shape[1] % num_groups:
        raise ValueError(f"num_groups={num_groups} does not divide {x.shape[1]} channels")
    _check_channels(num_groups if len(scale) == num_groups else x.shape[1], scale, bias)
    scale, bias = (np.repeat(c, x.shape[1] // len(c)) for c in (scale, bias))
    weight = None if (scale == 1).all() else scale
    return p.group_norm(x, num_groups, weight, bias if bias.any() else None, epsilon)


# Activations and arithmetic


def _define_activation(name: str, function: str, *constants: float) -> None:
    def activate(x: Tensor) -> Any:
        return p.activate(function, x, *constants)

    NODES[name] = activate


def _define_arithmetic(name: str, function: str) -> None:
    def combine(*values: Tensor) -> Any:
        return _binary(function, *values)

    NODES[name] = combine


_define_activation("Relu", "clip", 0, math.inf)
_define_activation("Sigmoid", "sigmoid")
_define_activation("Tanh", "tanh")
_define_activation("Erf", "erf")
_define_activation("HardSwish", "hardswish", 1 / 6, 1 / 2)
_define_activation("Neg", "affine", -1, -0.0)
_define_activation("Abs", "leaky_relu", -1)
_define_arithmetic("Add", "add")
_define_arithmetic("Sum", "add")
_define_arithmetic("Sub", "subtract")
_define_arithmetic("Mul", "multiply")
_define_arithmetic("Div", "divide")
_define_arithmetic("Max", "maximum")
_define_arithmetic("Min", "minimum")


@node
def p_relu(x: Tensor, slope: Tensor) -> Any:
    return _broadcast_onto("prelu", x, slope)


@node
def mean(*values: Tensor) -> Any:
    alike = _alike(*values)
    total = _binary("add", *(_widened(v) if isinstance(v, Symbol) else v for v in alike))
    return _as_dtype(_binary("divide", total, len(alike)), alike[0].dtype)


@node
def pow(x: Tensor, exponent: Exponent) -> Any:
    x = p.transpose(x, [*[None] * (exponent.ndim - x.ndim), *range(x.ndim)])
    return _binary("multiply", *[x] * int(exponent.item()))


@node
def clip(x: Tensor, min: Any = None, max: Any = None) -> Any:
    bounds = -math.inf if min is None else min, math.inf if max is None else max
    return p.activate("clip", x, *(float(np.asarray(bound).item()) for bound in bounds))


@node
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Any:
    return p.activate("leaky_relu", x, alpha)


@node
def elu(x: Tensor, *, alpha: float = 1) -> Any:
    return p.activate("elu", x, alpha)


@node
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return p.activate("hardsigmoid", x, alpha, beta)


@node
def swish(x: Tensor, *, alpha: float = 1) -> Any:
    return x * p.activate("sigmoid", x * alpha)


@node
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    if approximate == "none":
        return p.activate("gelu", x)
    return x * p.activate("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


@node
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Any:
    """Before opset 13 it takes all the axes from `axis` on as one."""
    axis = _axis((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    flat = x if opset >= 13 else p.reshape(x, (*x.shape[:axis], -1))
    return p.reshape(p.softmax(flat, axis), x.shape)


# Pooling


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
    _check_rank(x, rank + 2, rank + 2)
    given = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    kernel, stride, dilation = (_per_axis(name, values, rank) for name, values in given.items())
    padding = _pairs(None if auto_pad == "VALID" else pads, rank)
    for a, size in enumerate(x.shape[2:]):
        span = (kernel[a] - 1) * dilation[a] + 1
        if auto_pad.startswith("SAME"):
            total = max(0, (ceil_div(size, stride[a]) - 1) * stride[a] + span - size)
            padding[a] = (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]
        if not 0 <= min(padding[a]) <= max(padding[a]) < span:
            raise ValueError(f"pads {pads} must be from 0 to less than the kernel")
    return p.pool(x, kernel, stride, padding, ceil_mode=bool(ceil_mode), dilation=dilation, **kind)


@node
def max_pool(
    x: Tensor,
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


@node
def average_pool(
    x: Tensor,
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


def _reduce(x: Any, axes: Any, keepdims: int, skips_none: int, takes_maximum: bool) -> Any:
    if not integers(axes) and skips_none:
        return x
    reduced = sorted(_axes(integers(axes) or None, x.ndim))
    if not reduced:  # a scalar
        return x
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    order = [*[*kept, None, None][: max(len(kept), 2)], *reduced]
    y, inner = p.transpose(x, order), len(order) - 2 - len(reduced)
    if not (inner or takes_maximum):
        y = p.plane_means(y)
    while max(y.shape[2 + inner :]) > 1:  # in short steps, a maximum can be tiled
        longest = _MOST_POOLED if takes_maximum else max(y.shape)
        kernel = (*[1] * inner, *(min(size, longest) for size in y.shape[2 + inner :]))
        sides = [(0, 0)] * len(kernel)
        y = p.pool(y, kernel, kernel, sides, takes_maximum=takes_maximum, ceil_mode=True)
    return p.transpose(y, [order.index(axis) for axis in (range(x.ndim) if keepdims else kept)])


@node
def reduce_mean(
    x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    return _reduce(x, axes, keepdims, noop_with_empty_axes, takes_maximum=False)


@node
def reduce_max(
    x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    return _reduce(x, axes, keepdims, noop_with_empty_axes, takes_maximum=True)


@node
def global_average_pool(x: Tensor) -> Any:
    _check_rank(x, 3)
    return p.plane_means(x)


@node
def global_max_pool(x: Tensor) -> Any:
    _check_rank(x, 3)
    return reduce_max(x, range(2, x.ndim))


# Resizing

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]


def _ratio(scale: Any) -> Fraction:
    """Return the fraction that a float32 was rounded from, so that ties fall as they were meant."""
    simple = Fraction(float(scale)).limit_denominator(10_000)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(float(scale))


def _scaled_sizes(sizes: Sequence[int], scales: Any) -> list[int]:
    """A short axis is scaled in float32, as runtimes do. A long one would lose elements so."""
    if np.shape(scales) != (len(sizes),) or not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"scales must be {len(sizes)} positive numbers, got {scales}")
    exact = [math.floor(_ratio(scale) * size) for scale, size in zip(scales, sizes)]
    return [
        int(np.float32(scale) * np.float32(old)) if max(old, new) < _MOST_ROUNDED else new
        for scale, old, new in zip(scales, sizes, exact)
    ]


def _places(size: int, resized: int, scale: Fraction, coordinates: str, rounding: str) -> Places:
    half, step = Fraction(1, 2), 1 / scale
    start = half * step - half
    if coordinates == "half_pixel_symmetric":
        start += (size - resized * step) / 2
    elif coordinates == "tf_half_pixel_for_nn":
        start += half
    elif coordinates == "align_corners":
        start, step = Fraction(0), Fraction(size - 1, max(resized - 1, 1))
    elif coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and resized == 1):
        start = Fraction(0)
    start += {"round_prefer_floor": -half, "round_prefer_ceil": half}.get(rounding, 0)
    denominator = math.lcm(start.denominator, step.denominator)
    rounds_up = (denominator - 1) * (rounding in ("ceil", "round_prefer_floor"))
    return Places(int(start * denominator) + rounds_up, int(step * denominator), denominator)


@node
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: Literal[0] = 0,
    axes: Any = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
    opset: int,
) -> Any:
    if opset < 11:
        return upsample(x, roi, mode=mode)
    before = [x.shape[axis] for axis in _axes(axes, x.ndim)]
    if after := integers(sizes):
        if scales is not None and scales.size:
            raise ValueError("it has both scales and sizes")
        if len(after) != len(before) or min(after) < 1:
            raise ValueError(f"sizes must be {len(before)} positive numbers, got {after}")
        ratios = [Fraction(new, old) for new, old in zip(after, before, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            ratio = min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)
            ratios = [ratio] * len(ratios)
            after = [math.floor(ratio * size + Fraction(1, 2)) for size in before]
    else:
        after, ratios = _scaled_sizes(before, scales), list(map(_ratio, scales))
    how = coordinate_transformation_mode, nearest_mode * (mode == "nearest")
    sides = zip(_axes(axes, x.ndim), before, after, ratios)
    changed = {
        a: (new, _places(old, new, r, *how)) for a, old, new, r in sides if new != old or r != 1
    }
    return _resampled(x, changed, mode == "linear")


@node
def upsample(
    x: Tensor, scales: Any, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Any:
    changed, after = {}, _scaled_sizes(x.shape, scales)
    for axis, (size, resized, scale) in enumerate(zip(x.shape, after, scales)):
        if scale != 1:
            rounding = "ceil" * bool(scale < 1 and mode == "nearest")
            changed[axis] = resized, _places(size, resized, _ratio(scale), "asymmetric", rounding)
    return _resampled(x, changed, mode != "nearest")


def _resampled(x: Any, changed: dict[int, tuple[int, Places]], is_linear: bool) -> Any:
    """Where each element is only repeated, that is one copy for all the axes."""
    scale = [1] * x.ndim
    for axis, (size, (start, step, denominator)) in changed.items():
        scale[axis], rest = divmod(size, x.shape[axis])
        if (
            is_linear
            or rest
            or axis == 0
            or not 0 <= start < step
            or denominator != step * scale[axis]
        ):
            return p.resample(x, changed, is_linear)
    return p.expand(x, tuple(scale[min(changed) :])) if changed else x


# Moving data


@node
def identity(x: Tensor) -> Any:
    return x


@node
def dropout(x: Tensor, ratio: Any = None, training_mode: Inference = None, *, seed: int = 0) -> Any:
    return x


@node
def cast(
    x: Tensor, *, to: Literal[1, 10, 11], saturate: int = 1, round_mode: str = "", dtypes: Any
) -> Any:
    """`dtypes` maps the file's own float to the one that the caller chose."""
    return _as_dtype(x, dtypes.get(named := helper.tensor_dtype_to_np_dtype(to), named))


def padding(pads: Any, axes: Any, ndim: int) -> list[Shape]:
    """Return what a `Pad` adds before and after every axis."""
    padded = _axes(axes, ndim)
    pairs = dict(zip(padded, _pairs(pads, len(padded))))
    return [pairs.get(axis, (0, 0)) for axis in range(ndim)]


@node
def pad(
    x: Tensor,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Any:
    name = {"constant": "zeros", "edge": "replicate", "wrap": "circular"}.get(mode, mode)
    fill = float(np.asarray(value).item()) if value is not None and np.size(value) else 0
    return p.pad(x, padding(pads, axes, x.ndim), name, fill)


@node
def concat(*values: Tensor, axis: int) -> Any:
    return p.concat(_alike(*values), _axis(axis, values[0].ndim))


@node
def split(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Any:
    """Parts may be unequal only if they are listed, or if `num_outputs` is given."""
    size, lengths = x.shape[axis := _axis(axis, x.ndim)], integers(split)
    if {num_outputs or outputs, len(lengths) or outputs} != {outputs} or min([0, *lengths]) < 0:
        raise ValueError(f"its {outputs} outputs do not suit {lengths or num_outputs}")
    most = ceil_div(size, outputs)
    last = size - most * (outputs - 1) if num_outputs else most
    lengths = lengths or [*[most] * (outputs - 1), last]
    if min(lengths) < 0 or sum(lengths) != size:
        raise ValueError(f"{size} elements cannot be split into {lengths}")
    starts = itertools.accumulate(lengths, initial=0)
    return [p.select(x, axis, start, 1, length) for start, length in zip(starts, lengths)]


def sliced(shape: Shape, starts: Any, ends: Any, axes: Any, steps: Any) -> dict[int, range]:
    """Return the chosen elements of each axis that a `Slice` names."""
    count = np.size(starts)
    named = _axes(range(count) if axes is None else axes, len(shape))
    bounds = map(integers, (starts, ends, [1] * count if steps is None else steps))
    return {
        axis: range(shape[axis])[max(start, -shape[axis]) : stop : step]
        for axis, start, stop, step in zip(named, *bounds, strict=True)
    }


@node
def slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    for axis, chosen in sliced(x.shape, starts, ends, axes, steps).items():
        x = p.select(x, axis, chosen.start, chosen.step if len(chosen) > 1 else 1, len(chosen))
    return x


@node
def gather(x: Tensor, indices: OneIndex, *, axis: int = 0) -> Any:
    size, index = x.shape[axis := _axis(axis, x.ndim)], int(indices.item())
    if not -size <= index < size:
        raise ValueError(f"index {index} is not among {size} elements")
    one = p.select(x, axis, index % size, 1, 1)
    return p.reshape(one, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@node
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Any:
    order = range(x.ndim)[::-1] if perm is None else perm
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"perm {perm} does not order the {x.ndim} axes")
    return p.transpose(x, order)


@node
def reshape(x: Tensor, shape: Array, *, allowzero: int = 0) -> Any:
    if min(sizes := integers(shape), default=0) < -1 or sizes.count(-1) > 1:
        raise ValueError(f"{sizes} is not a shape")
    return p.reshape(x, tuple(n if n or allowzero else x.shape[a] for a, n in enumerate(sizes)))


@node
def flatten(x: Tensor, *, axis: int = 1) -> Any:
    axis = axis if axis == x.ndim else _axis(axis, x.ndim)
    return p.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@node
def squeeze(x: Tensor, axes: Any = None) -> Any:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = _axes(axes, x.ndim) if integers(axes) else ones
    if set(dropped) - set(ones):
        raise ValueError(f"axes {dropped} of shape {x.shape} do not all have one element")
    return p.transpose(x, [axis for axis in range(x.ndim) if axis not in dropped])


@node
def unsqueeze(x: Tensor, axes: Any) -> Any:
    ndim, old = x.ndim + np.size(axes), iter(range(x.ndim))
    return p.transpose(x, [None if a in _axes(axes, ndim) else next(old) for a in range(ndim)])


@node
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    _check_rank(x, 4, 4)
    source = "spread channels" if mode == "DCR" else "neighbouring channels"
    return p.expand(x, (blocksize, blocksize), source)


@node
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    _check_rank(x, 4, 4)
    (batch, channels, height, width), n = x.shape, blocksize
    blocks = p.reshape(x, (batch, channels, height // n, n, width // n, n))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return p.reshape(p.transpose(blocks, order), (batch, -1, height // n, width // n))
