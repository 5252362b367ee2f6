"""The implementation of `convws.compat.torch`.

A convolution ties together three tensors: x, w, and g, the gradient of the result y. Any two give
the third's counterpart, by a product whose own gradients are products of the same three kinds. So
these differentiate one another to any order. With u as the gradient of the product:

    product          gradient of its left    gradient of its right
    y  = Y(x, w)     DX(u, w)                DW(u, x)
    dx = DX(g, w)    Y(u, w)                 DW(g, u)
    dw = DW(g, x)    Y(x, u)                 DX(g, u)

DX and DW conjugate their right operand, so the table holds for complex numbers as it stands.
"""

import dataclasses
import sys
import types
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from convws._functional import Ints
from convws._geometry import DType, Shape
from convws._routing import back_end
from convws._settings import Settings, make_geometry, read_settings

try:
    import torch
    from torch import Tensor
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "convws.compat.torch needs PyTorch, which is not installed; install torch, "
        "or call convws.conv on NumPy arrays",
        name="torch",
    ) from error

_DTYPES: dict[torch.dtype, DType] = {
    torch.float16: np.dtype("float16"),
    torch.float32: np.dtype("float32"),
    torch.float64: np.dtype("float64"),
    torch.complex64: np.dtype("complex64"),
    torch.complex128: np.dtype("complex128"),
    torch.int64: np.dtype("int64"),
}

_Public = TypeVar("_Public", bound=Callable[..., Tensor])


def _public(function: _Public) -> _Public:
    function.__module__ = "convws.compat.torch"  # so that pickles name only public things
    return function


@_public
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: str | Ints = 0,
    dilation: Ints = 1,
    groups: SupportsIndex = 1,
    *,
    workspace_mb: float = 1024,
) -> Tensor:
    """`torch.nn.functional.conv1d` inside a budget; the parameters are as for `conv2d`.

    >>> import torch
    >>> from convws.compat.torch import conv1d
    >>> conv1d(torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[[1.0, 10.0]]]), padding="same")
    tensor([[21., 32.,  3.]])
    """
    settings = _conv_settings(stride, padding, dilation, groups, workspace_mb)
    return _convolve(1, settings, input, weight, bias)


@_public
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: str | Ints = 0,
    dilation: Ints = 1,
    groups: SupportsIndex = 1,
    *,
    workspace_mb: float = 1024,
) -> Tensor:
    """`torch.nn.functional.conv2d` inside a budget, with autograd.

    Parameters
    ----------
    input
        `(N, C_in, H, W)`, or `(C_in, H, W)` with no batch; any strides.
    weight
        `(C_out, C_in/groups, kH, kW)`, with the dtype and device of `input`.
    bias
        `(C_out,)`, likewise.
    stride, dilation
        An integer, or one for each axis.
    padding
        An integer, one for each axis, "valid" or "same".
    groups
        How many independent groups the channels form.
    workspace_mb
        The ceiling on scratch memory in MiB, for this call and for each of its gradients. One
        that is too small for a batch of one is enlarged.

    Examples
    --------
    >>> import torch
    >>> from convws.compat.torch import conv2d
    >>> weight = torch.ones(1, 1, 2, 2, requires_grad=True)
    >>> conv2d(torch.arange(9.0).view(1, 1, 3, 3), weight, workspace_mb=4).sum().backward()
    >>> weight.grad.flatten()
    tensor([ 8., 12., 20., 24.])
    """
    settings = _conv_settings(stride, padding, dilation, groups, workspace_mb)
    return _convolve(2, settings, input, weight, bias)


@_public
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: str | Ints = 0,
    dilation: Ints = 1,
    groups: SupportsIndex = 1,
    *,
    workspace_mb: float = 1024,
) -> Tensor:
    """`torch.nn.functional.conv3d` inside a budget; the parameters are as for `conv2d`.

    >>> import torch
    >>> from convws.compat.torch import conv3d
    >>> conv3d(torch.ones(1, 2, 8, 8, 8), torch.ones(4, 2, 3, 3, 3), stride=2, padding=1).shape
    torch.Size([1, 4, 4, 4, 4])
    """
    settings = _conv_settings(stride, padding, dilation, groups, workspace_mb)
    return _convolve(3, settings, input, weight, bias)


@_public
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: SupportsIndex = 1,
    dilation: Ints = 1,
    *,
    workspace_mb: float = 512,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d` inside a budget; see `conv_transpose2d`.

    >>> import torch
    >>> from convws.compat.torch import conv_transpose1d
    >>> conv_transpose1d(torch.tensor([[1.0, 2.0]]), torch.tensor([[[1.0, 10.0]]]), stride=2)
    tensor([[ 1., 10.,  2., 20.]])
    """
    settings = _deconv_settings(stride, padding, output_padding, groups, dilation, workspace_mb)
    return _convolve(1, settings, input, weight, bias)


@_public
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: SupportsIndex = 1,
    dilation: Ints = 1,
    *,
    workspace_mb: float = 512,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d` inside a budget, with autograd.

    Parameters
    ----------
    weight
        `(C_in, C_out/groups, kH, kW)`.
    padding
        Cells cropped from both ends of each axis of the result.
    output_padding
        Cells added at the end of each axis, fewer than `max(stride, dilation)`.

    The others are as for `conv2d`; note that `groups` comes before `dilation`.

    Examples
    --------
    >>> import torch
    >>> from convws.compat.torch import conv_transpose2d
    >>> x, weight = torch.ones(1, 4, 8, 8), torch.ones(4, 2, 3, 3)
    >>> conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1).shape
    torch.Size([1, 2, 16, 16])
    """
    settings = _deconv_settings(stride, padding, output_padding, groups, dilation, workspace_mb)
    return _convolve(2, settings, input, weight, bias)


@_public
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: SupportsIndex = 1,
    dilation: Ints = 1,
    *,
    workspace_mb: float = 512,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d` inside a budget; see `conv_transpose2d`.

    >>> import torch
    >>> from convws.compat.torch import conv_transpose3d
    >>> conv_transpose3d(torch.ones(1, 4, 3, 3, 3), torch.ones(4, 2, 2, 2, 2), stride=2).shape
    torch.Size([1, 2, 6, 6, 6])
    """
    settings = _deconv_settings(stride, padding, output_padding, groups, dilation, workspace_mb)
    return _convolve(3, settings, input, weight, bias)


# Arguments.


def _conv_settings(
    stride: Ints, padding: str | Ints, dilation: Ints, groups: SupportsIndex, workspace_mb: float
) -> Settings:
    return read_settings(
        False, stride, padding, dilation, groups, 0, None, "zeros",
        workspace_mb, False, None, "auto",
    )  # fmt: skip


def _deconv_settings(
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: SupportsIndex,
    dilation: Ints,
    workspace_mb: float,
) -> Settings:
    return read_settings(
        True, stride, padding, dilation, groups, output_padding, None, "zeros",
        workspace_mb, False, None, "auto",
    )  # fmt: skip


def _convolve(rank: int, settings: Settings, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    # torch.compile must not trace the planner. Asked for here, since a decorator would import it.
    run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
    return run(rank, settings, x, w, bias)


def _run(rank: int, settings: Settings, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    _check_tensor("input", x, x)
    _check_tensor("weight", w, x)
    if bias is not None:
        _check_tensor("bias", bias, x)
    if w.ndim != rank + 2:
        raise ValueError(
            f"weight must have {rank + 2} axes, two of channels and {rank} of kernel; "
            f"got shape {tuple(w.shape)}"
        )
    x_shape, w_shape = tuple(map(int, x.shape)), tuple(map(int, w.shape))
    y_shape = make_geometry(settings, x_shape, w_shape).output_shape[-x.ndim :]
    may_be_last = rank > 1 and x.ndim == w.ndim  # torch has no such format for the others
    x_last = may_be_last and _has_channels_last(x)
    y_last = x_last or (may_be_last and _has_channels_last(w))
    layer = _Layer(settings, x_shape, w_shape, y_shape, x_last, y_last, x.dtype, x.device)
    return _Output.of(layer, x, w, bias)


def _check_tensor(name: str, tensor: object, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(tensor).__name__}; "
            "convws.conv and convws.deconv take NumPy arrays"
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be a dense tensor, got {kind}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on the CPU or a CUDA device, got {tensor.device}")
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on input's device, {x.device}; got {tensor.device}")
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"{name} must have one of the dtypes {', '.join(map(str, _DTYPES.values()))}; "
            f"got {tensor.dtype}; convert it, with {name}.float() for example"
        )
    if tensor.dtype != x.dtype:
        raise TypeError(f"{name} must have input's dtype, {x.dtype}; got {tensor.dtype}")


def _has_channels_last(tensor: Tensor) -> bool:
    """By the order of the strides, so that a crop of a channels-last tensor counts too."""
    sample, channel, *spatial = tensor.stride()
    strides = [sample, *spatial, channel]
    return 0 < channel < spatial[0] and strides == sorted(strides, reverse=True)


# Tensors to the back ends, and back.


@dataclasses.dataclass(frozen=True)  # not a named tuple, which torch.func would take apart
class _Layer:
    """All that a call's products share. It holds no tensor, so it keeps none alive."""

    settings: Settings
    x_shape: Shape
    w_shape: Shape
    y_shape: Shape
    x_has_channels_last: bool
    y_has_channels_last: bool
    dtype: torch.dtype
    device: torch.device

    def zeros(self, shape: Shape) -> Tensor:
        """One element, broadcast."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(shape)

    def output(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        layout = torch.contiguous_format
        if self.y_has_channels_last:
            layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        y = torch.empty(self.y_shape, dtype=self.dtype, device=self.device, memory_format=layout)
        x, w = self._readable(x), self._readable(w)
        bias = None if bias is None else self._readable(bias)
        back_end(None, x).convolve(self.settings, x, w, bias, _writable(y), None, None, None, None)
        return y

    def gradient(
        self, need: str, g: Tensor, *, x: Tensor | None = None, w: Tensor | None = None
    ) -> Tensor:
        """The gradient of "x", given w; of "w", given x; or of "bias"."""
        settings, x_shape, g = self.settings, self.x_shape, self._readable(g)
        channels_last = need == "x" and self.x_has_channels_last
        if channels_last:
            settings, g = settings._replace(channels_last=True), g.movedim(1, -1)
            x_shape = (x_shape[0], *x_shape[2:], x_shape[1])
        results = back_end(None, g).differentiate(
            settings,
            g,
            x_shape if x is None else self._readable(x),
            self.zeros(self.w_shape) if w is None else self._readable(w),
            frozenset([need]),
            None, None, None, None,
        )  # fmt: skip
        (array,) = (result for result in results if result is not None)
        result = torch.as_tensor(array, device=self.device)
        # Detached, because autograd forbids writing to a view that a Function returned.
        return result.movedim(-1, 1).detach() if channels_last else result

    def _readable(self, tensor: Tensor) -> Tensor:
        """A tensor whose memory holds its values."""
        _refuse_recording()
        if tensor._is_zerotensor():  # autograd's symbolic zeros, such as the gradient of sgn
            return self.zeros(tuple(tensor.shape))
        if not _has_memory(tensor):
            raise TypeError(
                f"convws reads tensors from memory, but a {type(tensor).__name__} of shape "
                f"{tuple(tensor.shape)} has none: it is fake, freed or a wrapper; in place of "
                "is_grads_batched=True or vectorize=True, use torch.func.vmap or jacrev"
            )
        return tensor.detach().resolve_conj().resolve_neg()


def _refuse_recording() -> None:
    """A recorded graph would hold the allocation of a result, and nothing that fills it."""
    recorder = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if recorder is not None and recorder.get_proxy_mode() is not None:
        raise RuntimeError(
            "convws works outside torch's dispatcher, so make_fx, torch.export and "
            "torch.func.linearize cannot record it; use torch.nn.functional there"
        )


def _has_memory(tensor: Tensor) -> bool:
    try:
        storage = tensor.untyped_storage()
        return not tensor.numel() or (storage.device == tensor.device and storage.data_ptr() != 0)
    except RuntimeError:
        return False


def _writable(y: Tensor) -> Any:
    """`y.numpy()` would forbid resizing y for good, and DLPack is read-only in older NumPy."""
    if y.is_cuda:
        return y
    dtype = _DTYPES[y.dtype]
    if not y.numel():
        return np.empty(y.shape, dtype)
    interface = {
        "version": 3,
        "data": (y.data_ptr(), False),
        "shape": tuple(y.shape),
        "typestr": dtype.str,
        "strides": tuple(stride * dtype.itemsize for stride in y.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=y))


# Autograd.


class _Operation(torch.autograd.Function):
    """A function of a `_Layer` and tensors. A gradient or tangent of None stands for zeros."""

    @classmethod
    def of(cls, layer: _Layer, *tensors: Tensor | None) -> Tensor:
        """`apply`, with types."""
        result: Tensor = cls.apply(layer, *tensors)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layer = inputs[0]
        ctx.set_materialize_grads(False)

    @classmethod
    def vmap(
        cls, info: Any, axes: tuple[int | None, ...], layer: _Layer, *tensors: Tensor
    ) -> tuple[Tensor, int]:
        def item(index: int) -> list[Tensor]:
            pairs = zip(tensors, axes[1:], strict=True)
            return [each if axis is None else each.select(axis, index) for each, axis in pairs]

        if not info.batch_size:
            raise ValueError("vmap needs at least one item to convolve, got an axis of size 0")
        return torch.stack([cls.of(layer, *item(index)) for index in range(info.batch_size)]), 0


class _Product(_Operation):
    """Linear in each of two tensors, so the gradient of either needs only the other."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Operation.setup_context(ctx, inputs, output)
        left, right = inputs[1:3]
        needs_left, needs_right = ctx.needs_input_grad[1:3]
        ctx.save_for_backward(left if needs_right else None, right if needs_left else None)
        ctx.save_for_forward(left, right)  # torch lets go of these when the call returns

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Tensor:
        layer, (left, right) = ctx.layer, ctx.saved_tensors
        _, d_left, d_right, *d_bias = tangents
        if d_left is None and d_right is None:
            return cls.of(layer, layer.zeros(left.shape), layer.zeros(right.shape), *d_bias)
        if d_left is None:
            return cls.of(layer, left, d_right, *d_bias)
        tangent = cls.of(layer, d_left, right, *d_bias)
        if d_right is None:
            return tangent
        return _Sum.of(layer, tangent, cls.of(layer, left, d_right))


class _Output(_Product):
    @staticmethod
    def forward(layer: _Layer, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.output(x, w, bias)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, (x, w) = ctx.layer, ctx.saved_tensors
        return (
            None,
            _InputGradient.of(layer, u, w) if _needs(ctx, 1, u) else None,
            _WeightGradient.of(layer, u, x) if _needs(ctx, 2, u) else None,
            _BiasGradient.of(layer, u) if _needs(ctx, 3, u) else None,
        )


class _InputGradient(_Product):
    @staticmethod
    def forward(layer: _Layer, g: Tensor, w: Tensor) -> Tensor:
        return layer.gradient("x", g, w=w)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, (g, w) = ctx.layer, ctx.saved_tensors
        return (
            None,
            _Output.of(layer, u, w) if _needs(ctx, 1, u) else None,
            _WeightGradient.of(layer, g, u) if _needs(ctx, 2, u) else None,
        )


class _WeightGradient(_Product):
    @staticmethod
    def forward(layer: _Layer, g: Tensor, x: Tensor) -> Tensor:
        return layer.gradient("w", g, x=x)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, (g, x) = ctx.layer, ctx.saved_tensors
        return (
            None,
            _Output.of(layer, x, u) if _needs(ctx, 1, u) else None,
            _InputGradient.of(layer, g, u) if _needs(ctx, 2, u) else None,
        )


class _BiasGradient(_Operation):
    @staticmethod
    def forward(layer: _Layer, g: Tensor) -> Tensor:
        return layer.gradient("bias", g)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        spatial = [1] * (len(ctx.layer.w_shape) - 2)
        return None, None if u is None else u.view(len(u), *spatial).expand(ctx.layer.y_shape)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Tensor:
        return _BiasGradient.of(ctx.layer, tangent)


class _Sum(_Operation):
    """Inside `jvp`, an outer `torch.func.jvp` follows Functions but takes `+` for a constant."""

    @staticmethod
    def forward(layer: _Layer, first: Tensor, second: Tensor) -> Tensor:
        return first + second

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, u, u

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Tensor:
        given: list[Tensor] = [tangent for tangent in tangents if tangent is not None]
        return given[0] if len(given) == 1 else _Sum.of(ctx.layer, *given)


def _needs(ctx: Any, index: int, u: Tensor | None) -> bool:
    return u is not None and ctx.needs_input_grad[index]
