"""A caller's device arrays, as addresses and strides. Reading one does not touch its GPU."""

import functools
import math
import sys
import types
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convws._core.geometry import DType, Layout, Shape
from convws._cuda.runtime import LEGACY_STREAM, dense_layout
from convws._cuda.schedule import byte_bounds

# Cached, since a warm call has no time to work out an array's bounds.
_bounds = functools.lru_cache(maxsize=1024)(
    lambda shape, dtype, strides: byte_bounds(shape, Layout(dtype, strides))
)


class GpuArray(NamedTuple):
    owner: Any
    address: int  # the address of element [0, ..., 0]
    shape: Shape
    dtype: DType
    strides: Shape
    readonly: bool
    stream: int | None  # the stream on which its library may have work pending

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def memory(self) -> range:
        """The addresses from its lowest byte to its highest."""
        low, high = _bounds(self.shape, self.dtype, self.strides)
        return range(self.address + low, self.address + high)

    def may_overlap(self, other: "GpuArray") -> bool:
        first, second = self.memory, other.memory
        return first.start < second.stop and second.start < first.stop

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


def _interface(value: Any) -> Any:
    """Return the CUDA array interface, or NumPy's, which is all that the simulator has."""
    return (
        getattr(value, "_convws_interface", None)  # a result's, which orders no other stream
        or getattr(value, "__cuda_array_interface__", None)
        or value.__array_interface__
    )


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def address_of(value: Any) -> int:
    return int(_interface(value)["data"][0] or 0)


def read_array(name: str, value: Any) -> GpuArray:
    if is_tensor(value):
        if value.is_neg():  # a flag that the interface cannot carry
            raise TypeError(f"{name} is a lazy view; pass {name}.resolve_neg()")
        # A tensor names no stream, and has no interface while it requires a gradient.
        interface = value.detach().__cuda_array_interface__
        stream = sys.modules["torch"].cuda.current_stream(value.device).cuda_stream
        readonly = value.requires_grad
    else:
        interface = _interface(value)
        stream, readonly = interface.get("stream"), interface["data"][1]
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked device array, whose mask would be ignored")

    address = int(interface["data"][0] or 0)
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    if not dtype.isnative:
        raise TypeError(f"{name} must have native byte order on a GPU, got dtype {dtype.str}")
    # Numba's interface calls a broadcast array contiguous.
    strides = value.strides if hasattr(value, "__cuda_ndarray__") else interface.get("strides")
    strides = tuple(map(int, strides)) if strides else dense_layout(dtype, shape).strides
    if math.gcd(address, *strides) % dtype.itemsize:
        raise ValueError(
            f"{name} must be aligned to its {dtype.itemsize}-byte items on a GPU, got address "
            f"{address:#x} and strides {strides}; pass a contiguous copy"
        )
    if stream is not None:
        stream = int(stream) or LEGACY_STREAM
    return GpuArray(value, address, shape, dtype, strides, bool(readonly), stream)
