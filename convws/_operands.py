"""A caller's arrays: taking them in, describing them to the planner, and finding their memory."""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convws._geometry import DType, Layout, Shape
from convws._memory import ALIGNMENT, is_on_gpu
from convws._settings import integers

Array = NDArray[Any]
Spec = tuple[Shape, DType, Shape]  # shape, dtype and strides: all that planning may depend on

_DATA_OFFSET = object.__basicsize__  # an ndarray's first field is its data pointer
_pointer_at = ctypes.c_int64.from_address


def address(array: Array) -> int:
    """`array.ctypes.data`, at a tenth of the cost."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


def aligned_bytes(nbytes: int) -> Array:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block[-address(block) % ALIGNMENT :][:nbytes]


def is_dask(value: Any) -> bool:
    """Whoever holds a Dask array has imported Dask, so this need not."""
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def as_array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored; "
            f"pass {name}.filled(0) or {name}.filled(np.nan)"
        )
    if is_on_gpu(value):  # NumPy would copy it to the host without a word
        raise different_devices(name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None


def different_devices(name: str) -> ValueError:
    return ValueError(
        f"{name} is on a GPU, but other operands are on the host; pass all of them as device "
        "arrays, or all as host arrays (device='cuda' streams those through the GPU)"
    )


def describe(array: Array) -> Spec:
    return array.shape, array.dtype, array.strides


def describe_or_imagine(name: str, value: Any, dtype: DType) -> Spec:
    """A shape stands for a C-contiguous array of `dtype`."""
    if not is_shape(value):
        return describe(as_array(name, value))
    shape: Any = integers(f"the shape of {name}", value)
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape of {name} must not be negative, got {shape}")
    return shape, *Layout.contiguous(dtype, shape)


def is_shape(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and all(np.ndim(item) == 0 for item in value)


def check_writable(out: Any, **inputs: Array | None) -> None:
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        if is_on_gpu(out):
            raise different_devices("out")
        raise TypeError(f"out must be a NumPy array with no mask, got {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("out must be writable, but it is read-only")
    if not out.flags.forc and _overlaps_itself(out):
        raise ValueError(f"out's elements overlap one another (strides {out.strides})")
    for name, array in inputs.items():
        if array is not None and _overlap(out, array):
            raise ValueError(f"out overlaps {name} in memory; pass a separate array")


def _overlap(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    """Two elements that meet differ first on some axis, where one can be moved to index 0."""
    while array.ndim and array.size:
        if _overlap(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
