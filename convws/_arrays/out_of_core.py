"""Out-of-core arrays, which are reached only by slicing: HDF5, Zarr, netCDF and their like."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convws._core.arrays import Chunks
from convws._core.geometry import DType, Layout, Shape
from convws._memory import holds_limited_memory, is_on_gpu

_RUN = 256  # with no chunks to go by, keep rows this long: a file pays for each run that it reads


def is_instance(value: Any, *classes: str) -> bool:
    """`isinstance` by full names. It imports nothing: an instance's module is already loaded."""
    for each in classes:
        module, _, name = each.rpartition(".")
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return True
    return False


def is_dask(value: Any) -> bool:
    # The two classes differ under query planning.
    return is_instance(value, "dask.array.Array", "dask.array.core.Array")


def is_xarray(value: Any) -> bool:
    return is_instance(value, "xarray.DataArray", "xarray.Variable")


def is_traced(value: Any) -> bool:
    """Whether this is the stand-in that a `Network` passes to its model."""
    return hasattr(type(value), "_record_convolution")


def unwrap(value: Any) -> Any:
    """Return the array inside an xarray object. One that is still in its file is read in slices."""
    if not is_xarray(value):
        return value
    variable = getattr(value, "variable", value)
    is_in_file = hasattr(variable._data, "get_duck_array") and not variable._in_memory
    return variable if is_in_file else variable.data


def check_block(name: str, block: Any, shape: Shape, dtype: DType) -> None:
    """Refuse a slice that is not what its array promised, since copying it would hide that."""
    if block.shape != shape:
        raise ValueError(f"a slice of {name} should have shape {shape}, but has {block.shape}")
    if not np.can_cast(block.dtype, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
        raise TypeError(
            f"{name} has dtype {dtype}, but one of its slices has {block.dtype}, whose values "
            f"would not survive the cast; give {name} the dtype that it really holds"
        )


def is_out_of_core(value: Any) -> bool:
    return (
        not isinstance(value, (np.ndarray, np.generic))
        and isinstance(getattr(value, "dtype", None), np.dtype)
        and hasattr(value, "shape")
        and hasattr(value, "__getitem__")
        and not hasattr(value, "__dlpack__")
        and not is_on_gpu(value)
        and not is_traced(value)
    )


class OutOfCore:
    """Gives all such arrays one interface. No element is read until it is sliced.

    Its dtype is that of an empty slice, since netCDF and NIfTI declare the integers in the file and
    return scaled floats.
    """

    def __init__(self, name: str, array: Any) -> None:
        if hasattr(array, "nnz"):  # its slices are sparse too
            raise TypeError(
                f"{name} must be dense, got a sparse {type(array).__name__}; pass {name}.todense()"
            )
        self._name, self.array = name, array
        try:
            self.shape: Shape = tuple(map(int, array.shape))
        except (TypeError, ValueError):
            raise ValueError(f"{name} must have a known shape, got {array.shape}") from None
        self._empty = array if is_dask(array) else self._read((slice(0, 0),) * len(self.shape))
        self.dtype: DType = self._empty.dtype
        self.strides: Shape = Chunks(self._chunk_shape())
        if name in ("w", "bias"):  # a call reads these whole
            self.strides = Layout.contiguous(self.dtype, self.shape).strides

    def _chunk_shape(self) -> list[int]:
        # A Zarr shard is read a chunk at a time, but rewritten whole.
        shards = getattr(self.array, "shards", None) if self._name == "out" else None
        chunks = shards or getattr(self.array, "chunks", None)
        if hasattr(type(self.array), "chunking"):  # netCDF4
            chunks = self.array.chunking()
        if not isinstance(chunks, (tuple, list)) or len(chunks) != len(self.shape):
            return [1] * (len(self.shape) - 1) + [_RUN]
        return [int(np.max(sizes, initial=1)) for sizes in chunks]  # Dask lists every chunk

    def _read(self, index: tuple[slice, ...]) -> NDArray[Any]:
        part = self.array[index]
        part = _compute(part) if is_dask(part) else part
        if np.ma.is_masked(part):
            raise TypeError(
                f"{self._name} has masked values, whose mask would be ignored; "
                "fill them first, for example with 0 or NaN"
            )
        return np.asarray(part)

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        part, shape = self._read(index), (len(range(n)[at]) for n, at in zip(self.shape, index))
        check_block(self._name, part, tuple(shape), self.dtype)
        return part

    def memory(self) -> NDArray[Any] | None:
        """Return the array in memory that this one wraps, if its slices are views of one."""
        owner = self._empty
        while isinstance(getattr(owner, "base", None), np.ndarray):
            owner = owner.base
        if owner is self._empty or self._empty.ndim != len(self.shape):
            return None
        whole = np.lib.stride_tricks.as_strided(self._empty, self.shape, self._empty.strides)
        (low, high), (start, stop) = map(np.lib.array_utils.byte_bounds, (owner, whole))
        return whole if low <= start and stop <= high else None

    def __setitem__(self, index: tuple[slice, ...], values: Any) -> None:
        # Libraries differ in how they round. And they may keep what they are given, so copy.
        self.array[index] = values.astype(self.dtype)


def _compute(lazy: Any) -> Any:
    """Compute a Dask array, avoiding Dask's threads while this one holds limited memory.

    Its tasks may be convolutions too, which in other threads would wait for our own lease.
    """
    dask = sys.modules["dask"]
    if holds_limited_memory() and dask.base.get_scheduler(collections=[lazy]) is dask.threaded.get:
        return lazy.compute(scheduler="synchronous")
    return lazy.compute()
