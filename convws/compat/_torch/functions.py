"""The six functions, and the checks of their arguments."""

import functools
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from convws._api.functional import Ints
from convws._args.resolving import check_settings
from convws._args.settings import Settings, read_settings
from convws.compat._torch import operations
from convws.compat._torch.autograd import Output
from convws.compat._torch.operations import DTYPES, Layer, has_channels_last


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
    algorithm: str = "auto",
    precision: str = "high",
) -> Tensor:
    """`torch.nn.functional.conv1d` inside a budget; the parameters are as for `conv2d`.

    >>> import torch
    >>> from convws.compat.torch import conv1d
    >>> conv1d(torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[[1.0, 10.0]]]), padding="same")
    tensor([[21., 32.,  3.]])
    """
    settings = read_settings(stride, padding, dilation, groups, workspace_mb, algorithm, precision)
    return convolve(1, settings, input, weight, bias)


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
    algorithm: str = "auto",
    precision: str = "high",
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
    algorithm, precision
        As for `convws.conv`, in this call and in its gradients.

    Examples
    --------
    >>> import torch
    >>> from convws.compat.torch import conv2d
    >>> weight = torch.ones(1, 1, 2, 2, requires_grad=True)
    >>> conv2d(torch.arange(9.0).view(1, 1, 3, 3), weight, workspace_mb=4).sum().backward()
    >>> weight.grad.flatten()
    tensor([ 8., 12., 20., 24.])
    """
    settings = read_settings(stride, padding, dilation, groups, workspace_mb, algorithm, precision)
    return convolve(2, settings, input, weight, bias)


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
    algorithm: str = "auto",
    precision: str = "high",
) -> Tensor:
    """`torch.nn.functional.conv3d` inside a budget; the parameters are as for `conv2d`.

    >>> import torch
    >>> from convws.compat.torch import conv3d
    >>> conv3d(torch.ones(1, 2, 8, 8, 8), torch.ones(4, 2, 3, 3, 3), stride=2, padding=1).shape
    torch.Size([1, 4, 4, 4, 4])
    """
    settings = read_settings(stride, padding, dilation, groups, workspace_mb, algorithm, precision)
    return convolve(3, settings, input, weight, bias)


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
    algorithm: str = "auto",
    precision: str = "high",
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d` inside a budget; see `conv_transpose2d`.

    >>> import torch
    >>> from convws.compat.torch import conv_transpose1d
    >>> conv_transpose1d(torch.tensor([[1.0, 2.0]]), torch.tensor([[[1.0, 10.0]]]), stride=2)
    tensor([[ 1., 10.,  2., 20.]])
    """
    settings = read_settings(
        stride, padding, dilation, groups, workspace_mb, algorithm, precision,
        transposed=True, output_padding=output_padding,
    )  # fmt: skip
    return convolve(1, settings, input, weight, bias)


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
    algorithm: str = "auto",
    precision: str = "high",
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d` inside a budget, with autograd.

    Parameters
    ----------
    weight
        `(C_in, C_out/groups, kH, kW)`.
    padding
        Elements cropped from both ends of each axis of the result.
    output_padding
        Elements added at the end of each axis, fewer than `max(stride, dilation)`.

    The others are as for `conv2d`; note that `groups` comes before `dilation`.

    Examples
    --------
    >>> import torch
    >>> from convws.compat.torch import conv_transpose2d
    >>> x, weight = torch.ones(1, 4, 8, 8), torch.ones(4, 2, 3, 3)
    >>> conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1).shape
    torch.Size([1, 2, 16, 16])
    """
    settings = read_settings(
        stride, padding, dilation, groups, workspace_mb, algorithm, precision,
        transposed=True, output_padding=output_padding,
    )  # fmt: skip
    return convolve(2, settings, input, weight, bias)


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
    algorithm: str = "auto",
    precision: str = "high",
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d` inside a budget; see `conv_transpose2d`.

    >>> import torch
    >>> from convws.compat.torch import conv_transpose3d
    >>> conv_transpose3d(torch.ones(1, 4, 3, 3, 3), torch.ones(4, 2, 2, 2, 2), stride=2).shape
    torch.Size([1, 2, 6, 6, 6])
    """
    settings = read_settings(
        stride, padding, dilation, groups, workspace_mb, algorithm, precision,
        transposed=True, output_padding=output_padding,
    )  # fmt: skip
    return convolve(3, settings, input, weight, bias)


def convolve(rank: int, settings: Settings, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    if torch._C._is_any_autocast_enabled():
        x, w, bias = map(_autocast, (x, w, bias))
    _check_tensor("input", x, x)
    _check_tensor("weight", w, x)
    if bias is not None:
        _check_tensor("bias", bias, x)
    if w.ndim != rank + 2:
        raise ValueError(
            f"weight must have {rank + 2} axes, two of channels and {rank} of kernel; "
            f"got shape {tuple(w.shape)}"
        )
    is_last = x.ndim == w.ndim > 3 and has_channels_last(x)
    if torch.compiler.is_compiling():  # the compiler traces neither a cache nor these Functions
        fields = x.shape, w.shape, is_last, *_fields(settings, rank)
        return operations.output.dispatched(x, w, bias, *fields)
    x_shape, w_shape = tuple(x.shape), tuple(w.shape)
    if isinstance(w_shape[0], Tensor):  # in `torch.jit.trace`
        x_shape, w_shape = tuple(map(int, x_shape)), tuple(map(int, w_shape))
    return Output.of(Layer(x_shape, w_shape, is_last, *_cached_fields(settings, rank)), x, w, bias)


def _fields(settings: Settings, rank: int) -> tuple[Any, ...]:
    """Return the fields of a `Layer` that do not depend on the tensors."""
    stride, dilation, _, sides, extra, _ = zip(*check_settings(settings, rank))
    if not isinstance(settings.groups, int):
        raise TypeError(f"groups must be one integer, got {settings.groups!r}")
    name = settings.padding if isinstance(settings.padding, str) else ""
    padding = () if name else tuple(side for pair in sides for side in pair)
    geometry = settings.transposed, stride, padding, name, dilation, settings.groups, extra
    return (
        *geometry,
        settings.padding_mode,
        settings.workspace_mb,
        settings.algorithm,
        settings.precision,
    )


_cached_fields = functools.lru_cache(maxsize=256)(_fields)


def _autocast(tensor: Any) -> Any:
    """As for torch's own convolutions."""
    is_narrow = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize < 8
    if is_narrow and not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type):
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def _check_tensor(name: str, tensor: object, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(tensor).__name__}; "
            "convws.conv and convws.deconv take NumPy arrays"
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be a dense tensor, got {kind}")
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise ValueError(f"{name} must be on the CPU or a CUDA device, got {tensor.device}")
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on input's device, {x.device}; got {tensor.device}")
    if tensor.dtype not in DTYPES:
        raise TypeError(
            f"{name} must have one of the dtypes {', '.join(map(str, DTYPES))}; "
            f"got {tensor.dtype}; convert it, with {name}.float() for example"
        )
    if tensor.dtype != x.dtype:
        raise TypeError(f"{name} must have input's dtype, {x.dtype}; got {tensor.dtype}")
