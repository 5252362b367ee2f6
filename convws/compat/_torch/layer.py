"""Tensors to the back ends and back, without copies."""

import dataclasses
import functools
import sys
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convws._api import dispatch
from convws._args.call import Context
from convws._args.settings import Settings
from convws._core.geometry import DType, Shape

DTYPES: dict[torch.dtype, DType] = {
    torch.float16: np.dtype("float16"),
    torch.float32: np.dtype("float32"),
    torch.float64: np.dtype("float64"),
    torch.complex64: np.dtype("complex64"),
    torch.complex128: np.dtype("complex128"),
    torch.int64: np.dtype("int64"),
}


@dataclasses.dataclass(frozen=True)  # not a named tuple, which torch.func would take apart
class Layer:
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
        dispatch.convolve(self.settings, x, w, bias, _writable(y), Context())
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
        results = dispatch.differentiate(
            settings,
            g,
            x_shape if x is None else self._readable(x),
            self.zeros(self.w_shape) if w is None else self._readable(w),
            frozenset([need]),
            Context(
                new_result=functools.partial(torch.empty, dtype=self.dtype, device=self.device)
            ),
        )
        result = torch.as_tensor(results[f"d{need}"], device=self.device)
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
    exporter = sys.modules.get("torch.onnx")
    if exporter is not None and exporter.is_in_onnx_export():
        raise RuntimeError(
            "convws works outside torch's dispatcher, so torch.onnx.export cannot record it; "
            "export the model with torch.nn.functional"
        )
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
    dtype = DTYPES[y.dtype]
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
