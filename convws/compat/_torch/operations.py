"""The operations that torch's dispatcher knows, which hand tensors to the back ends in place.

Each takes some tensors, and then the fields of a `Layer`.
"""

import functools
import itertools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from convws._api import dispatch
from convws._args.call import Context, Planned, Request, check_bias
from convws._args.resolving import check_channels, resolve_axes
from convws._args.settings import Settings, read_settings
from convws._core.arrays import Spec
from convws._core.geometry import DType
from convws._core.threads import borrow, get_num_threads
from convws._memory.pool import default_pool
from convws.compat._torch.openmp import torchs_threads

DTYPES: dict[torch.dtype, DType] = {
    torch.float16: np.dtype("float16"),
    torch.bfloat16: np.dtype("float32"),  # which NumPy lacks, so it is converted
    torch.float32: np.dtype("float32"),
    torch.float64: np.dtype("float64"),
    torch.complex64: np.dtype("complex64"),
    torch.complex128: np.dtype("complex128"),
    torch.int64: np.dtype("int64"),
}


class Layer(NamedTuple):
    """All that a call's products share. Exported programs store these fields."""

    x_shape: Sequence[int]
    w_shape: Sequence[int]
    x_has_channels_last: bool
    transposed: bool
    stride: Sequence[int]
    padding: Sequence[int]  # before and after, for each axis; none if it is named
    padding_name: str
    dilation: Sequence[int]
    groups: int
    output_padding: Sequence[int]
    padding_mode: str
    workspace_mb: float
    algorithm: str
    precision: str

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Layer":
        """The dispatcher turns tuples into lists, which cannot be hashed."""
        return cls._make([tuple(field) if type(field) is list else field for field in fields])

    def with_input(self, x: Tensor) -> "Layer":
        """A trace keeps the shape that it first saw."""
        return Layer(tuple(x.shape), *self[1:])

    def settings(self) -> Settings:
        return _settings(*self[3:])

    def y_shape(self) -> tuple[int, ...]:
        """Sizes may be symbolic."""
        settings, rank = self.settings(), len(self.w_shape) - 2
        x_shape, w_shape = tuple(self.x_shape), tuple(self.w_shape)
        _, channels, _ = check_channels(settings, x_shape, w_shape)
        axes = resolve_axes(settings, x_shape[-rank:], w_shape[2:])
        return (*x_shape[: -rank - 1], channels, *(axis.output for axis in axes))


_LAYER = (
    "SymInt[] x_shape, SymInt[] w_shape, bool x_has_channels_last, bool transposed, int[] stride, "
    "int[] padding, str padding_name, int[] dilation, int groups, int[] output_padding, "
    "str padding_mode, float workspace_mb, str algorithm, str precision"
)


@functools.lru_cache(maxsize=256)
def _settings(*fields: Any) -> Settings:
    transposed, stride, sides, name, dilation, groups, extra, mode, *choices = fields
    padding = name or tuple(zip(sides[::2], sides[1::2], strict=True))
    budget, algorithm, precision = choices
    return read_settings(
        stride, padding, dilation, groups, budget, algorithm, precision, mode,
        transposed=transposed, output_padding=extra,
    )  # fmt: skip


def has_channels_last(tensor: Tensor) -> bool:
    """By the order of the strides, so that a crop of a channels-last tensor counts too."""
    sample, channel, *spatial = tensor.stride()
    strides = [sample, *spatial, channel]
    return 0 < channel < spatial[0] and all(a >= b for a, b in itertools.pairwise(strides))


def _new(like: Tensor, shape: Sequence[int], channels_last: bool = False) -> Tensor:
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    layout = last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _new_output(x: Tensor, w: Tensor, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    if bias is not None:
        check_bias(tuple(bias.shape), shape[1 - w.ndim])
    may_be_last = x.ndim == w.ndim > 3  # torch has no such format for the others
    return _new(x, shape, may_be_last and (has_channels_last(x) or has_channels_last(w)))


def _new_gradient(need: str, g: Tensor, layer: Layer) -> Tensor:
    if need == "x":
        return _new(g, layer.x_shape, layer.x_has_channels_last)
    return _new(g, layer.w_shape if need == "w" else [g.shape[1 - len(layer.w_shape)]])


def _facts(tensor: Tensor) -> Hashable:
    """Return all that a plan knows of a tensor, once it is known to have memory."""
    if not tensor.untyped_storage().data_ptr() and tensor.numel():
        raise TypeError(f"a tensor of shape {tuple(tensor.shape)} has had its memory freed")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cuda


def _array(tensor: Tensor | None) -> Any:
    """`numpy()` would forbid resizing it for good, and DLPack is read-only in older NumPy."""
    if tensor is None:
        return None
    if tensor.is_cuda:
        return tensor
    dtype = DTYPES[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "typestr": dtype.str,
        "strides": tuple([stride * dtype.itemsize for stride in tensor.stride()]),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))


def _spec(tensor: Tensor) -> Spec:
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return Spec(tuple(tensor.shape), DTYPES[tensor.dtype], strides)


def _output(x: Tensor, w: Tensor, bias: Tensor | None, layer: Layer) -> tuple[Tensor, Request]:
    y, settings = _new_output(x, w, bias, layer.with_input(x).y_shape()), layer.settings()
    dispatch.convolve(settings, _array(x), _array(w), _array(bias), _array(y), Context())
    return y, Request(settings, _spec(x), _spec(w), None if bias is None else _spec(bias), _spec(y))


def _gradient(
    need: str, g: Tensor, x: Tensor | None, w: Tensor | None, layer: Layer
) -> tuple[Tensor, Request]:
    settings, x_shape, needs = layer.settings(), tuple(layer.x_shape), frozenset([need])
    w = g.new_zeros(()).expand(layer.w_shape) if w is None else w
    target = result = _new_gradient(need, g, layer)
    if need == "x" and layer.x_has_channels_last:
        g, target = g.movedim(1, -1), result.movedim(1, -1)
        settings, x_shape = settings._replace(channels_last=True), tuple(target.shape)
    arrays = _array(g), x_shape if x is None else _array(x), _array(w)
    dispatch.differentiate(settings, *arrays, needs, Context(new_result=lambda _: _array(target)))
    x_spec = Spec.contiguous(x_shape, DTYPES[w.dtype]) if x is None else _spec(x)
    return result, Request(settings, x_spec, _spec(w), y=_spec(g), needs=needs)


@functools.lru_cache(maxsize=1024)
def _known_call(*facts: Hashable) -> list[tuple[Planned, Any, Any]]:
    """Return a place for a call's plan, and for the shape and strides of its result.

    Each layer drives Python out of the CPU's caches, so describing a call anew takes 0.3 ms.
    """
    return []


class Operation(NamedTuple):
    name: str
    dispatched: Callable[..., Tensor]
    direct: Callable[[Sequence[Any], Layer], Tensor]  # for where the dispatcher would add nothing


def _define(
    name: str,
    tensors: str,
    operands: Sequence[str],
    compute: Callable[..., tuple[Tensor, Request]],
    imagine: Callable[..., Tensor],
) -> Operation:
    """`operands` are the kernels' names for the tensors, and for the result.

    `compute` and `imagine` take the tensors and a `Layer`.
    """
    count, qualified = len(operands) - 1, f"convws::{name}"
    adds_to_result = operands[-1] in ("dw", "dbias")

    def run(given: Sequence[Any], layer: Layer) -> Tensor:
        pool, first = default_pool(), given[0]
        limits = pool._limit_bytes, get_num_threads()
        facts = [_facts(tensor) for tensor in given if tensor is not None]
        if known := _known_call(name, layer, limits, *facts):
            planned, shape, strides = known[0]
            result: Tensor = first.new_empty_strided(shape, strides)
            pairs = zip(operands, (*given, result.zero_() if adds_to_result else result))
            addresses = {role: each.data_ptr() for role, each in pairs if each is not None}
            dispatch.host.run_at(planned, addresses, pool)
            return result
        result, request = compute(*given, layer)
        is_addressed = first.is_cpu and first.itemsize > 2 and not first.is_complex()
        is_read_in_place = is_addressed and all(t is None or t.is_contiguous() for t in given[2:])
        if is_read_in_place and first.numel() and result.numel():
            planned = dispatch.planner(dispatch.host.Host)(request, *limits)
            known[:] = [] if planned.plan.enlarged else [(planned, result.shape, result.stride())]
        return result

    def direct(given: Sequence[Any], layer: Layer) -> Tensor:
        try:
            borrow(torchs_threads())
            if given[0].dtype != torch.bfloat16:
                return run(given, layer)
            return run([None if t is None else t.float() for t in given], layer).bfloat16()
        finally:
            borrow(None)

    def kernel(*arguments: Any) -> Tensor:
        return direct(arguments[:count], Layer.of(arguments[count:]))

    def fake(*arguments: Any) -> Tensor:
        return imagine(*arguments[:count], Layer.of(arguments[count:]))

    torch.library.define(qualified, f"({tensors}, {_LAYER}) -> Tensor")
    torch.library.impl(qualified, ("cpu", "cuda"), kernel)
    torch.library.register_fake(qualified, fake)
    return Operation(qualified, getattr(torch.ops.convws, name).default, direct)


output = _define(
    "output",
    "Tensor x, Tensor w, Tensor? bias",
    ("x", "w", "bias", "y"),
    _output,
    lambda x, w, bias, layer: _new_output(x, w, bias, layer.with_input(x).y_shape()),
)
input_gradient = _define(
    "input_gradient",
    "Tensor g, Tensor w",
    ("y", "w", "dx"),
    lambda g, w, layer: _gradient("x", g, None, w, layer),
    lambda g, w, layer: _new_gradient("x", g, layer),
)
weight_gradient = _define(
    "weight_gradient",
    "Tensor g, Tensor x",
    ("y", "x", "dw"),
    lambda g, x, layer: _gradient("w", g, x, None, layer),
    lambda g, x, layer: _new_gradient("w", g, layer),
)
bias_gradient = _define(
    "bias_gradient",
    "Tensor g",
    ("y", "dbias"),
    lambda g, layer: _gradient("bias", g, None, None, layer),
    lambda g, layer: _new_gradient("bias", g, layer),
)
