"""The six modules, and swapping them into a model."""

from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from convws._api.functional import Ints
from convws._args.settings import read_settings
from convws.compat._torch.functions import convolve

Model = TypeVar("Model", bound=nn.Module)


def _checked(workspace_mb: Any, algorithm: Any, precision: Any) -> dict[str, Any]:
    read_settings(1, 0, 1, 1, workspace_mb, algorithm, precision)
    return {"workspace_mb": workspace_mb, "algorithm": algorithm, "precision": precision}


class _InBudget(nn.modules.conv._ConvNd):
    workspace_mb: float
    algorithm: str
    precision: str

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, workspace_mb={self.workspace_mb}"


class _ConvBase(_InBudget):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: str | Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        workspace_mb: float = 1024,
        algorithm: str = "auto",
        precision: str = "high",
    ) -> None:
        base: Any = super()  # one of torch's six
        base.__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype,
        )  # fmt: skip
        vars(self).update(_checked(workspace_mb, algorithm, precision))

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        choices = self.workspace_mb, self.algorithm, self.precision
        settings = read_settings(*geometry, *choices, self.padding_mode)
        return convolve(len(self.kernel_size), settings, input, weight, bias)


class _ConvTransposeBase(_InBudget):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        workspace_mb: float = 512,
        algorithm: str = "auto",
        precision: str = "high",
    ) -> None:
        base: Any = super()  # one of torch's six
        base.__init__(
            in_channels, out_channels, kernel_size, stride, padding, output_padding, groups, bias,
            dilation, padding_mode, device, dtype,
        )  # fmt: skip
        vars(self).update(_checked(workspace_mb, algorithm, precision))

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        own: Any = self
        rank = len(self.kernel_size)
        extra = own._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        geometry = self.stride, self.padding, self.dilation, self.groups
        choices = self.workspace_mb, self.algorithm, self.precision
        settings = read_settings(*geometry, *choices, transposed=True, output_padding=extra)
        return convolve(rank, settings, input, self.weight, self.bias)


class Conv1d(_ConvBase, nn.Conv1d):
    """`torch.nn.Conv1d` inside a budget; see `Conv2d`.

    >>> from convws.compat.torch import Conv1d
    >>> Conv1d(2, 4, 3, workspace_mb=8)
    Conv1d(2, 4, kernel_size=(3,), stride=(1,), workspace_mb=8)
    """


class Conv2d(_ConvBase, nn.Conv2d):
    """`torch.nn.Conv2d` inside a budget. The three further keywords are those of `conv2d`.

    >>> import torch
    >>> from convws.compat.torch import Conv2d
    >>> Conv2d(3, 8, 3, padding=1, workspace_mb=8)(torch.ones(1, 3, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """


class Conv3d(_ConvBase, nn.Conv3d):
    """`torch.nn.Conv3d` inside a budget; see `Conv2d`.

    >>> from convws.compat.torch import Conv3d
    >>> Conv3d(2, 4, 3, precision="fast").precision
    'fast'
    """


class ConvTranspose1d(_ConvTransposeBase, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` inside a budget; see `Conv2d`.

    >>> from convws.compat.torch import ConvTranspose1d
    >>> ConvTranspose1d(2, 4, 3).workspace_mb
    512
    """


class ConvTranspose2d(_ConvTransposeBase, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` inside a budget; see `Conv2d`.

    >>> import torch
    >>> from convws.compat.torch import ConvTranspose2d
    >>> ConvTranspose2d(3, 8, 3, stride=2)(torch.ones(1, 3, 2, 2), output_size=(6, 5)).shape
    torch.Size([1, 8, 6, 5])
    """


class ConvTranspose3d(_ConvTransposeBase, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` inside a budget; see `Conv2d`.

    >>> from convws.compat.torch import ConvTranspose3d
    >>> ConvTranspose3d(2, 4, 3, algorithm="implicit").algorithm
    'implicit'
    """


_OURS: dict[type, type] = {
    kind: ours
    for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
    for kind in (ours, getattr(nn, ours.__name__))
}


def convert(
    module: Model, *, workspace_mb: float = 1024, algorithm: str = "auto", precision: str = "high"
) -> Model:
    """Make each convolution in `module` one of convws, in place, and return `module`.

    The layers stay the same objects, with their parameters, hooks and parametrizations. Subclasses
    of torch's are left alone, since they may compute something else.

    >>> import torch
    >>> from convws.compat.torch import convert
    >>> convert(torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3)), workspace_mb=8)[0]
    Conv1d(2, 4, kernel_size=(3,), stride=(1,), workspace_mb=8)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    choices = _checked(workspace_mb, algorithm, precision)
    for layer in module.modules():
        if ours := _OURS.get(parametrize.type_before_parametrizations(layer)):
            if parametrize.is_parametrized(layer):  # its class holds the properties of its weights
                ours = type(type(layer).__name__, (ours,), dict(vars(type(layer))))
            layer.__class__ = ours
            vars(layer).update(choices)
    return module
