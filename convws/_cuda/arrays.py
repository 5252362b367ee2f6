"""A caller's device arrays, as addresses and strides. Reading one does not touch its GPU."""

import math
import sys
import types
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convws._core.geometry import DType, Layout, Shape
from convws._cuda.runtime import LEGACY_STREAM, Gpu
from convws._cuda.schedule import Operand

OPERAND_NAMES = ("x", "w", "bias", "y", "dx", "dw", "dbias")


class GpuArray(NamedTuple):
    owner: Any
    address: int  # of element [0, ..., 0]
    shape: Shape
    dtype: DType
    strides: Shape
    readonly: bool
    stream: int | None  # where its library may have work pending on it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def operand(self, gpu: Gpu) -> Operand:
        itemsize = self.dtype.itemsize
        reaches = [(n - 1) * stride // itemsize for n, stride in zip(self.shape, self.strides)]
        below = -sum(reach for reach in reaches if reach < 0) if self.size else 0
        span = sum(map(abs, reaches)) + 1 if self.size else 0
        return Operand(gpu.view(self.address - below * itemsize, (span,), self.dtype), below)

    def outline(self) -> NDArray[Any]:
        """A NumPy array at the same addresses, for checking overlap. It must never be read."""
        interface = {
            "version": 3,
            "data": (self.address or self.dtype.itemsize, self.readonly),  # NumPy refuses null
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": self.strides,
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(_Outline)


class _Outline(np.ndarray[Any, Any]):
    def __repr__(self) -> str:
        """A traceback that showed the values would crash."""
        return f"<outline of a device array of shape {self.shape}>"

    __str__ = __repr__


def read_array(name: str, value: Any) -> GpuArray:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.is_neg():  # a flag that the interface cannot carry
            raise TypeError(f"{name} is a lazy view; pass {name}.resolve_neg()")
        # A tensor names no stream, and has no interface while it requires a gradient.
        interface = value.detach().__cuda_array_interface__
        stream = torch.cuda.current_stream(value.device).cuda_stream
        readonly = value.requires_grad
    else:
        # The simulator's arrays have only NumPy's interface.
        interface = getattr(value, "__cuda_array_interface__", None) or value.__array_interface__
        stream, readonly = interface.get("stream"), interface["data"][1]
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked device array, whose mask would be ignored")

    address = int(interface["data"][0] or 0)
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    if not dtype.isnative:
        raise TypeError(f"{name} must have native byte order on a GPU, got dtype {dtype.str}")
    # Numba's interface calls a broadcast array contiguous.
    strides = value.strides if hasattr(value, "__cuda_ndarray__") else interface.get("strides")
    strides = tuple(map(int, strides or Layout.contiguous(dtype, shape).strides))
    if any(offset % dtype.itemsize for offset in (address, *strides)):
        raise ValueError(
            f"{name} must be aligned to its {dtype.itemsize}-byte items on a GPU, got address "
            f"{address:#x} and strides {strides}; pass a contiguous copy"
        )
    if stream is not None:
        stream = int(stream) or LEGACY_STREAM
    return GpuArray(value, address, shape, dtype, strides, bool(readonly), stream)
