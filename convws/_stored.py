"""Arrays that are reached only by slicing: HDF5 datasets, Zarr arrays and their like."""

import os
import sys
from typing import Any

import numpy as np

from convws._geometry import DType, Shape
from convws._memory import holds_limited_memory, is_on_gpu

_RUN = 256  # with no chunks to go by, keep rows this long: a file pays for each run that it reads


class Chunks(tuple[int, ...]):
    """A stored array's chunk shape, which takes the place of strides in its description."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chunks) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return ~super().__hash__()


def is_dask(value: Any) -> bool:
    """Whoever holds a Dask array has imported Dask, so this need not."""
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def is_stored(value: Any) -> bool:
    return (
        not isinstance(value, (np.ndarray, np.generic))
        and isinstance(getattr(value, "dtype", None), np.dtype)
        and hasattr(value, "shape")
        and hasattr(value, "__getitem__")
        and not hasattr(value, "__dlpack__")
        and not is_on_gpu(value)
    )


class Stored:
    """One face for all of them. Nothing is read until it is sliced."""

    def __init__(self, name: str, array: Any) -> None:
        if hasattr(array, "nnz"):  # its slices are sparse too
            raise TypeError(
                f"{name} must be dense, got a sparse {type(array).__name__}; pass {name}.todense()"
            )
        self._name, self._array = name, array
        self.dtype: DType = array.dtype
        try:
            self.shape: Shape = tuple(map(int, array.shape))
        except (TypeError, ValueError):
            raise ValueError(f"{name} must have a known shape, got {array.shape}") from None
        self.strides = Chunks(self._chunk_shape())

    def _chunk_shape(self) -> list[int]:
        # A Zarr shard is read a chunk at a time, but rewritten whole.
        shards = getattr(self._array, "shards", None) if self._name == "out" else None
        chunks = shards or getattr(self._array, "chunks", None)
        if not isinstance(chunks, (tuple, list)) or len(chunks) != len(self.shape):
            return [1] * (len(self.shape) - 1) + [_RUN]
        return [int(np.max(sizes, initial=1)) for sizes in chunks]  # Dask lists every chunk

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        part = self._array[index]
        part = _compute(part) if is_dask(part) else part
        if np.ma.is_masked(part):
            raise TypeError(f"{self._name} has masked values, whose mask would be ignored")
        return part

    def __setitem__(self, index: tuple[slice, ...], values: Any) -> None:
        # Libraries differ in how they round. And they may keep what they are given, so copy.
        self._array[index] = values.astype(self.dtype)

    def check_writable(self, x: Any) -> None:
        array = self._array
        if is_dask(array):
            raise TypeError(
                "out must not be a Dask array; pass the array that it would be stored to"
            )
        if (
            not hasattr(array, "__setitem__")
            or getattr(array, "read_only", False)
            or getattr(getattr(array, "file", None), "mode", None) == "r"
        ):
            raise ValueError("out must be writable, but it is read-only")
        if isinstance(x, Stored) and _identity(x._array) == _identity(array):
            raise ValueError("out is the same stored array as x; pass a separate array")


def _compute(lazy: Any) -> Any:
    """Its tasks may be convolutions too, which in other threads would wait for our own lease."""
    dask = sys.modules["dask"]
    if holds_limited_memory() and dask.base.get_scheduler(collections=[lazy]) is dask.threaded.get:
        return lazy.compute(scheduler="synchronous")
    return lazy.compute()


def _identity(array: Any) -> Any:
    """Equal for two handles on one array."""
    if (place := getattr(array, "store_path", None)) is not None:  # Zarr
        root = getattr(place.store, "root", None)
        return os.path.realpath(os.path.join(root, place.path)) if root else str(place)
    if hasattr(array, "file") and hasattr(array, "id"):  # h5py
        return array.id
    return id(array)


def refuse_on_gpu(**operands: Any) -> None:
    for name, value in operands.items():
        if is_stored(value):
            raise TypeError(
                f"{name} is a {type(value).__name__}, which only the CPU reads in blocks; "
                "on CUDA, pass a NumPy array or a memory map"
            )
