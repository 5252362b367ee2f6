"""The functions of `convws.nn`. They check their arguments, and leave the rest to `operators`."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np
from numpy.typing import ArrayLike

from convws._api.functional import Ints, conv
from convws._args.dtypes import check_real, floating_dtype
from convws._args.resolving import padding_pairs, per_axis
from convws._args.settings import choice, flag, integers
from convws._arrays.sources import as_array
from convws._core.arrays import Array
from convws._core.chain import Instruction
from convws._core.geometry import PADDING_MODES, Places, Shape
from convws._core.loading import LateModule
from convws._network.building.recording import Symbol

if TYPE_CHECKING:
    from convws._network.operators import (
        elementwise,
        joining,
        layers,
        lines,
        norms,
        pooling,
        resizing,
    )
else:  # they import their kernels
    elementwise, joining, layers, norms, pooling, resizing, lines = (
        LateModule(f"convws._network.operators.{name}")
        for name in ("elementwise", "joining", "layers", "norms", "pooling", "resizing", "lines")
    )

Parameters = ParamSpec("Parameters")


def _step(function: Callable[Parameters, Any]) -> Callable[Parameters, Array]:
    """Make a function one step of a traced model, which its errors name."""

    @functools.wraps(function)
    def step(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        for given in (*arguments, *keywords.values()):
            for value in given if isinstance(given, (tuple, list)) else [given]:
                if isinstance(value, Symbol):
                    with value._recording.naming(function.__name__):
                        return function(*arguments, **keywords)
        return function(*arguments, **keywords)

    return step


def _value(name: str, value: Any) -> Any:
    if not isinstance(value, Symbol):
        check_real(name, (value := as_array(name, value)).dtype)
    return value


def _number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    return float(value)


def _epsilon(value: Any) -> float:
    if not _number("eps", value) >= 0:
        raise ValueError(f"eps must not be negative, got {value!r}")
    return float(value)


def _integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    number = integers(name, value)
    if not isinstance(number, int) or not least <= number <= most:
        raise ValueError(f"{name} must be one integer from {least} to {most}, got {value!r}")
    return number


def _spatial_rank(x: Any) -> int:
    if x.ndim < 3:
        raise ValueError(f"x must have shape (N, C, *spatial), but it has {x.ndim} axes")
    return int(x.ndim - 2)


def _spatial(name: str, value: Any, x: Any, least: int) -> Shape:
    return per_axis(name, integers(name, value), _spatial_rank(x), least)


def _for_channels(x: Any, **given: Any) -> list[Array | None]:
    """Return constants that have an item for each channel, or are None."""
    if x.ndim < 2:
        raise ValueError(f"x must have shape (N, C, ...), got {x.shape}")
    return _along(x, 1, **given)


def _along(x: Any, axis: int, **given: Any) -> list[Array | None]:
    arrays = {name: None if v is None else as_array(name, v) for name, v in given.items()}
    for name, array in arrays.items():
        if array is not None:
            check_real(name, array.dtype)
            if array.shape != (x.shape[axis],):
                raise ValueError(f"{name} must have shape {(x.shape[axis],)}, got {array.shape}")
    return list(arrays.values())


@_step
def relu(x: ArrayLike) -> Any:
    """Return `max(x, 0)`; NaN stays NaN.

    >>> convws.nn.relu([-1.0, 2.0])
    array([0., 2.])
    """
    value = _value("x", x)
    steps = [] if value.dtype.kind in "bu" else [Instruction("clip", (0,), 0.0, math.inf)]
    return elementwise.chain([value], steps, np.result_type(value.dtype))


@_step
def clip(x: ArrayLike, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Any:
    """Return `x`, held between two numbers or arrays. Integers stay so between two integers.

    >>> convws.nn.clip([-1.0, 2.0, 7.0], 0, 6)
    array([0., 2., 6.])
    """
    value = _value("x", x)
    low = _value("min", -math.inf if min is None else min)
    high = _value("max", math.inf if max is None else max)
    dtype = floating_dtype(value.dtype)
    if any(isinstance(each, Symbol) or each.ndim or np.isnan(each) for each in (low, high)):
        steps = [Instruction("maximum", (0, 1)), Instruction("minimum", (3, 2))]
        return elementwise.chain([value, low, high], steps, dtype)
    bounds = [each for each, given in ((low, min), (high, max)) if given is not None]
    if np.can_cast(value.dtype, np.int64) and all(
        each.dtype.kind != "f" and each.astype(value.dtype) == each and abs(each) <= 2**53
        for each in bounds
    ):
        dtype = np.result_type(value.dtype)
    return elementwise.chain([value], [Instruction("clip", (0,), float(low), float(high))], dtype)


@_step
def leaky_relu(x: ArrayLike, negative_slope: float = 0.01) -> Any:
    """Return `x`, times `negative_slope` where it is negative.

    >>> convws.nn.leaky_relu([-1.0, 2.0], 0.5)
    array([-0.5,  2. ])
    """
    slope = _number("negative_slope", negative_slope)
    return elementwise.activate("leaky_relu", _value("x", x), slope)


@_step
def prelu(x: ArrayLike, weight: ArrayLike) -> Any:
    """Return `x`, times `weight` where it is negative: one slope, or one for each channel.

    >>> convws.nn.prelu([[-1.0, -1.0]], [0.5, 0.25])
    array([[-0.5 , -0.25]])
    """
    value, slopes = _value("x", x), as_array("weight", weight)
    check_real("weight", slopes.dtype)
    if slopes.size == 1:
        return elementwise.activate("leaky_relu", value, float(slopes.item()))
    _for_channels(value, weight=slopes)
    slopes = elementwise.per_channel(slopes, value, floating_dtype(value.dtype))
    return elementwise.combine("prelu", value, slopes)


@_step
def elu(x: ArrayLike, alpha: float = 1.0) -> Any:
    """Return `x`, or `alpha * (exp(x) - 1)` where it is negative.

    >>> convws.nn.elu([-np.inf, 2.0], 0.5)
    array([-0.5,  2. ])
    """
    return elementwise.activate("elu", _value("x", x), _number("alpha", alpha))


@_step
def gelu(x: ArrayLike) -> Any:
    """Return `x` times the share of a normal distribution that lies below it.

    >>> convws.nn.gelu([0.0, 1.0]).round(4)
    array([0.    , 0.8413])
    """
    return elementwise.activate("gelu", _value("x", x))


@_step
def sigmoid(x: ArrayLike) -> Any:
    """Return `1 / (1 + exp(-x))`.

    >>> convws.nn.sigmoid([-np.inf, 0.0, np.inf])
    array([0. , 0.5, 1. ])
    """
    return elementwise.activate("sigmoid", _value("x", x))


@_step
def silu(x: ArrayLike) -> Any:
    """Return `x * sigmoid(x)`.

    >>> convws.nn.silu([0.0, 1.0]).round(4)
    array([0.    , 0.7311])
    """
    return elementwise.activate("silu", _value("x", x))


@_step
def tanh(x: ArrayLike) -> Any:
    """Return the hyperbolic tangent.

    >>> convws.nn.tanh([-np.inf, 0.0, np.inf])
    array([-1.,  0.,  1.])
    """
    return elementwise.activate("tanh", _value("x", x))


@_step
def hardsigmoid(x: ArrayLike) -> Any:
    """Return `clip(x / 6 + 1 / 2, 0, 1)`.

    >>> convws.nn.hardsigmoid([-4.0, 0.0, 4.0])
    array([0. , 0.5, 1. ])
    """
    return elementwise.activate("hardsigmoid", _value("x", x), 1 / 6, 1 / 2)


@_step
def hardswish(x: ArrayLike) -> Any:
    """Return `x * hardsigmoid(x)`.

    >>> convws.nn.hardswish([1.5, 4.0])
    array([1.125, 4.   ])
    """
    return elementwise.activate("hardswish", _value("x", x), 1 / 6, 1 / 2)


@_step
def softmax(x: ArrayLike, axis: int = 1) -> Any:
    """Return `exp(x)`, scaled to sum to 1 along `axis`.

    >>> convws.nn.softmax([[0.0, 0.0, -np.inf]])
    array([[0.5, 0.5, 0. ]])
    """
    value = _value("x", x)
    return lines.softmax(value, _integer("axis", axis, -value.ndim, value.ndim - 1) % value.ndim)


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """Return `x @ weight.T + bias`, where `weight` is `(outputs, inputs)`.

    >>> convws.nn.linear([[1.0, 2.0]], [[3.0, 4.0]], [0.5])
    array([[11.5]])
    """
    value, matrix = _value("x", x), as_array("weight", weight)
    check_real("weight", matrix.dtype)
    if matrix.ndim != 2 or value.shape[-1:] != matrix.shape[1:]:
        raise ValueError(
            f"weight must have shape (outputs, inputs), with the inputs on the last axis of x; "
            f"got {matrix.shape} for x of shape {value.shape}"
        )
    if 0 in value.shape[:-1] and not isinstance(value, Symbol):
        some = linear(np.zeros(matrix.shape[1:], value.dtype), matrix, bias)
        return np.empty((*value.shape[:-1], len(some)), some.dtype)

    layer = functools.partial(conv, bias=bias, channels_last=True)
    y: Array = layers.over_last_axis(value, matrix, layer)
    return y


@_step
def batch_norm(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Any:
    """Return `(x - mean) / sqrt(var + eps) * weight + bias`, with an item of each for a channel.

    >>> convws.nn.batch_norm([[3.0, 5.0]], [1, 1], [4, 1], eps=0)
    array([[1., 4.]])
    """
    if mean is None or var is None:
        raise TypeError("mean and var must be given, since a batch's own are never used")
    value = _value("x", x)
    means, variances, weights, biases = _for_channels(
        value, mean=mean, var=var, weight=weight, bias=bias
    )
    return norms.batch_norm(value, means, variances, weights, biases, _epsilon(eps))


@_step
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Any:
    """Normalise each sample over each group of its channels; `weight` and `bias` are by channel.

    With a group for each channel, this is instance normalisation.

    >>> convws.nn.group_norm([[[1.0, 3.0]]], 1, eps=0)
    array([[[-1.,  1.]]])
    """
    value = _value("x", x)
    weights, biases = _for_channels(value, weight=weight, bias=bias)
    return norms.group_norm(value, _integer("groups", groups, 1), weights, biases, _epsilon(eps))


@_step
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    axis: int = 1,
) -> Any:
    """Normalise each line along `axis`; `weight` and `bias` have an item for each of its elements.

    >>> convws.nn.layer_norm([[1.0, 3.0]], bias=[0, 1], eps=0)
    array([[-1.,  2.]])
    """
    value = _value("x", x)
    axis = _integer("axis", axis, -value.ndim, value.ndim - 1) % value.ndim
    given = _along(value, axis, weight=weight, bias=bias)
    y = lines.layer_norm(value, axis, _epsilon(eps))
    for function, items in zip(("multiply", "add"), given):
        if items is not None:
            items = items.astype(y.dtype).reshape(-1, *[1] * (y.ndim - 1 - axis))
            y = elementwise.combine(function, y, items)
    return y


@_step
def max_pool(
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    *,
    ceil_mode: bool = False,
) -> Any:
    """Return each window's largest value. `stride` is `kernel_size` by default.

    With `ceil_mode`, a last window that starts inside the input counts although it is cut short.

    >>> convws.nn.max_pool([[[1.0, 3.0, 2.0]]], 2, ceil_mode=True)
    array([[[3., 2.]]])
    """
    return _pool(x, kernel_size, stride, padding, ceil_mode, takes_maximum=True)


@_step
def avg_pool(
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Return each window's mean; see `max_pool`. Padding counts as zeros if `count_include_pad`.

    >>> convws.nn.avg_pool([[[1.0, 3.0, 2.0]]], 2, padding=1, count_include_pad=False)
    array([[[1. , 2.5]]])
    """
    counts = flag("count_include_pad", count_include_pad)
    return _pool(
        x, kernel_size, stride, padding, ceil_mode, takes_maximum=False, counts_padding=counts
    )


def _pool(x: Any, kernel_size: Any, stride: Any, padding: Any, ceil_mode: Any, **kind: Any) -> Any:
    x = _value("x", x)
    kernel, pads = _spatial("kernel_size", kernel_size, x, 1), _spatial("padding", padding, x, 0)
    for taps, side in zip(kernel, pads):
        if 2 * side > taps:
            raise ValueError(f"padding must be at most half of kernel_size {taps}, got {side}")
    steps = kernel if stride is None else _spatial("stride", stride, x, 1)
    sides = list(zip(pads, pads))
    return pooling.pool(x, kernel, steps, sides, ceil_mode=flag("ceil_mode", ceil_mode), **kind)


@_step
def global_avg_pool(x: ArrayLike) -> Any:
    """Return the mean over all spatial axes, which are kept with size 1.

    >>> convws.nn.global_avg_pool([[[1.0, 3.0]]])
    array([[[2.]]])
    """
    return norms.plane_means(_value("x", x))


@_step
def pad(x: ArrayLike, padding: Any, mode: str = "zeros") -> Any:
    """Pad the spatial axes as `conv` would: by an integer or `(before, after)` for each.

    >>> convws.nn.pad([[[1.0, 2.0, 3.0]]], [(2, 0)], "reflect")
    array([[[3., 2., 1., 2., 3.]]])
    """
    value = _value("x", x)
    pairs = padding_pairs(integers("padding", padding), _spatial_rank(value))
    y = joining.pad(value, pairs, choice("mode", mode, PADDING_MODES))
    return elementwise.chain([y], [], np.result_type(y.dtype)) if y is value else y


@_step
def upsample(
    x: ArrayLike, scale: Ints, *, mode: str = "nearest", align_corners: bool = False
) -> Any:
    """Make each spatial axis `scale` times as long: by `"nearest"`, `"linear"` or `"cubic"`.

    With `align_corners`, the centres of the first and last elements stay where they are.

    >>> convws.nn.upsample([[[1.0, 3.0]]], 2), convws.nn.upsample([[[1.0, 3.0]]], 2, mode="linear")
    (array([[[1., 1., 3., 3.]]]), array([[[1. , 1.5, 2.5, 3. ]]]))
    """
    value, aligns = _value("x", x), flag("align_corners", align_corners)
    scales = _spatial("scale", scale, value, 1)
    norms.check_planes(value)
    if choice("mode", mode, ("nearest", "linear", "cubic")) == "nearest":
        if aligns:
            raise ValueError("align_corners is for mode='linear' or 'cubic'")
        return resizing.expand(value, scales)
    axes = {
        axis: (size * n, Places(0, size - 1, size * n - 1) if aligns else Places(1 - n, 2, 2 * n))
        for axis, (size, n) in enumerate(zip(value.shape[2:], scales), 2)
        if n > 1
    }
    cubic = dict.fromkeys(axes, resizing.CUBIC) if mode == "cubic" else None
    y = resizing.resample(value, axes, True, cubic)
    return y if axes else elementwise.chain([y], [], floating_dtype(y.dtype))


@_step
def pixel_shuffle(x: ArrayLike, scale: int) -> Any:
    """Take `(..., C * scale**2, H, W)` to `(..., C, H * scale, W * scale)`.

    >>> convws.nn.pixel_shuffle(np.arange(4.0).reshape(1, 4, 1, 1), 2)[0, 0]
    array([[0., 1.],
           [2., 3.]])
    """
    if (value := _value("x", x)).ndim < 3:
        raise ValueError(f"x must have shape (..., C, H, W), got {value.shape}")
    return resizing.expand(value, (_integer("scale", scale, 1),) * 2, "neighbouring channels")


@_step
def concat(arrays: Sequence[ArrayLike], axis: int = 1) -> Any:
    """Join arrays along `axis`, by default the channels.

    >>> convws.nn.concat([[[1.0]], [[2.0, 3.0]]])
    array([[1., 2., 3.]])
    """
    if not isinstance(arrays, (tuple, list)):
        raise TypeError(f"arrays must be a tuple or a list of arrays, got {type(arrays).__name__}")
    if not arrays:
        raise ValueError("arrays must hold at least one array")
    values = [_value("arrays[i]", array) for array in arrays]
    if not (ndim := values[0].ndim):
        raise ValueError("arrays must have an axis to be joined along, got scalars")
    return joining.concat(values, _integer("axis", axis, -ndim, ndim - 1) % ndim)
