"""Taking in an input: as a NumPy array, or as one that is read in slices."""

import contextlib
from typing import Any

import numpy as np

from convws._arrays.out_of_core import OutOfCore, is_out_of_core, unwrap
from convws._core.arrays import Array, address
from convws._memory import is_on_gpu

_DLPACK_CUDA = (2, 13)  # the codes of device memory and of managed memory


def as_source(name: str, value: Any) -> Array | OutOfCore:
    """Take in an operand that may be too large to read whole."""
    if type(value) is np.ndarray:
        return value
    value = unwrap(value)
    return OutOfCore(name, value) if is_out_of_core(value) else as_array(name, value)


def as_array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    if isinstance(value := unwrap(value), np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored; "
            f"pass {name}.filled(0) or {name}.filled(np.nan)"
        )
    if is_on_gpu(value):  # NumPy would copy it to the host silently
        raise different_devices(name)
    if is_out_of_core(value):
        wrapped = OutOfCore(name, value)
        return np.asarray(wrapped[(slice(None),) * len(wrapped.shape)], wrapped.dtype, order="C")
    if is_tensor(value):
        return _view_of_tensor(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def _names_cuda(tensor: Any) -> bool:
    with contextlib.suppress(AttributeError, BufferError, RuntimeError, ValueError):
        return tensor.__dlpack_device__()[0] in _DLPACK_CUDA
    return False


def _view_of_tensor(name: str, tensor: Any) -> Array:
    if getattr(tensor, "requires_grad", False):
        if name == "out":
            raise ValueError("out requires grad, but autograd would not see the write; detach it")
        tensor = tensor.detach()
    for lazy in ("conj", "neg"):  # flags that DLPack cannot carry
        if hasattr(tensor, f"is_{lazy}") and getattr(tensor, f"is_{lazy}")():
            raise TypeError(f"{name} is a lazy view; pass {name}.resolve_{lazy}()")
    try:
        view = np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if _names_cuda(tensor):
            raise TypeError(
                f"{name} is on a GPU, but has no __cuda_array_interface__; "
                f"pass cupy.from_dlpack({name}) or torch.from_dlpack({name})"
            ) from None
        raise TypeError(
            f"{name} must be a dense CPU tensor of a dtype that NumPy has, such as float32; "
            f"got one of {getattr(tensor, 'dtype', 'unknown dtype')} ({error})"
        ) from None
    if name == "out" and not view.flags.writeable and hasattr(tensor, "__array__"):
        other = np.asarray(tensor)  # older NumPy takes all that comes by DLPack as read-only
        return other if address(other) == address(view) else view
    return view


def different_devices(name: str) -> ValueError:
    return ValueError(
        f"{name} is on a GPU, but other operands are on the host; pass all of them as device "
        "arrays, or all as host arrays (device='cuda' streams those through the GPU)"
    )
