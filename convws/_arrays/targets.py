"""Taking in `out`, so that a result reaches it whole or nothing is written.

Every entry point calls one of the `as_` functions, runs, and then calls `commit`. What can be
refused from descriptions is refused at once. The result is *staged* in a temporary file if only its
values can tell whether it fits `out`, or if an input may still need what `out` holds.
"""

import functools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from convws._arrays.out_of_core import (
    OutOfCore,
    is_dask,
    is_instance,
    is_out_of_core,
    is_xarray,
    unwrap,
)
from convws._arrays.overlap import as_seen_from, check_apart, check_writable
from convws._arrays.packed import Encoding, encoding_of
from convws._arrays.sources import as_array, is_tensor
from convws._arrays.storage import Inner, Use, inner_arrays, is_same_array, shared_uses, storage_of
from convws._core.arrays import Array, address
from convws._core.geometry import Shape
from convws._core.regions import slices, tiles_of, whole

Operand = Array | OutOfCore

_BLOCK_ELEMENTS = 2**15  # elements copied from a staged result at a time, or one chunk if larger


class Staged(OutOfCore):
    """Stands for `out`, with its chunks, but keeps what is written in a temporary file."""

    def __init__(self, target: Operand, encodings: Sequence[Encoding] = ()) -> None:
        super().__init__("out", target.array if isinstance(target, OutOfCore) else target)
        self._encodings = encodings

    @functools.cached_property
    def _values(self) -> Array:
        count = math.prod(self.shape)
        zeros = bytes(_BLOCK_ELEMENTS * self.dtype.itemsize)
        with tempfile.TemporaryFile() as file:
            # In a sparse file, a full disk would be a SIGBUS instead of an OSError.
            file.writelines(zeros for _ in range(0, count + 1, _BLOCK_ELEMENTS))
            file.flush()
            return np.asarray(np.memmap(file, self.dtype, "r+"))[:count].reshape(self.shape)

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        return self._values[index]

    def __setitem__(self, index: tuple[slice, ...], values: Any) -> None:
        self._values[index] = values

    def _blocks(self, extents: Shape = ()) -> Iterator[tuple[slice, ...]]:
        """Yield blocks of these extents, or else of several whole chunks."""
        if len(extents) != len(self.shape):
            sizes = list(self.strides)
            for axis in reversed(range(len(sizes))):
                times = max(1, _BLOCK_ELEMENTS // math.prod(sizes))
                sizes[axis] = max(1, min(sizes[axis] * times, self.shape[axis]))
            extents = tuple(sizes)
        return map(slices, tiles_of(whole(self.shape), extents))

    def check_values(self) -> None:
        for encoding in self._encodings:
            for index in self._blocks(encoding.chunks):
                if (misfits := encoding.misfits(self[index])).size:
                    raise ValueError(
                        f"out is packed as {encoding.description}, which cannot hold the result's "
                        f"value {misfits[0]}; nothing was written; pack it for a wider range"
                    )

    def store(self) -> None:
        for index in self._blocks():
            super().__setitem__(index, self[index])


def as_target(out: Any, **inputs: Any) -> Operand:
    """Return what to write a result to, in place of `out`."""
    if type(out) is np.ndarray and OutOfCore not in map(type, inputs.values()):
        check_writable(out, **inputs)
        return out
    return as_targets([out], inputs)[0]


def as_targets(outs: Sequence[Any], inputs: Mapping[str, Operand]) -> list[Operand]:
    """Return what to write each of a call's results to."""
    targets: list[Any] = list(map(_writable, outs))
    if OutOfCore not in map(type, (*targets, *inputs.values())):
        arrays: Any = dict(inputs)
        for number, target in enumerate(targets):
            check_apart(target, arrays)
            arrays[f"out[{number}]"] = target
        return targets
    written, is_shared = list(map(storage_of, targets)), False
    for name, operand in inputs.items():
        read = storage_of(operand)
        for inner in written:
            uses = set(shared_uses(inner, read))
            if (Use.WHOLE, Use.WHOLE) in uses:
                raise _overlap_error(name, inner)
            is_shared |= bool(uses)
    for number, earlier in enumerate(written):
        for inner in written[number + 1 :]:
            # Two parts of one array may well be apart, and staging would not help if they were not.
            uses = set(shared_uses(inner, earlier))
            if any(Use.WHOLE in pair and Use.UNKNOWN not in pair for pair in uses):
                raise _overlap_error(f"out[{number}]", inner)
    encodings = list(map(_encodings, written))
    if is_shared or any(encodings):  # stage all, so that none is written before another is refused
        return list(map(Staged, targets, encodings))
    return targets


def as_filter_operands(x: Operand, out: Any) -> tuple[Operand, Operand, bool]:
    """Return what to read and to write, and whether they are one array. `out` may overlap `x`."""
    y = _writable(out)
    source, target = (each.memory() if isinstance(each, OutOfCore) else each for each in (x, y))
    if source is not None and target is not None:
        pair = target, as_seen_from(target, source)
        is_in_place = len({(address(each), each.strides, each.dtype) for each in pair}) == 1
        if not is_in_place and np.may_share_memory(*pair):
            x = source.copy()
        return x, y, is_in_place
    written = storage_of(y)
    encodings = _encodings(written)
    if not encodings and is_same_array(x, y):
        return x, y, True
    if encodings or any(shared_uses(written, storage_of(x))):
        return x, Staged(y, encodings), False
    return x, y, False


def commit(*targets: Any) -> None:
    """Copy any staged results to their `out`, once all of them are known to fit."""
    staged = [target for target in targets if type(target) is Staged]
    for target in staged:
        target.check_values()
    for target in staged:
        target.store()


def _writable(out: Any) -> Operand:
    if type(out) is np.ndarray:
        check_writable(out)
        return out
    _check_keeps_writes(out)
    out = unwrap(out)
    if not is_out_of_core(out):
        out = as_array("out", out) if is_tensor(out) else out
        check_writable(out)
        return np.asarray(out)
    target = OutOfCore("out", out)
    for array, use in inner_arrays(out):
        if use is not Use.UNKNOWN:
            _check_keeps_writes(array)
            if _is_read_only(array):
                raise ValueError("out must be writable, but it is read-only")
    return target


def _check_keeps_writes(out: Any) -> None:
    """Refuse the lazy arrays that take an assignment, but never pass it on to their storage."""
    if is_dask(unwrap(out)):
        raise TypeError("out must not be a Dask array; pass the array that it would be stored to")
    if is_xarray(out) and hasattr(getattr(out, "variable", out)._data, "get_duck_array"):
        raise ValueError(
            "out is an xarray variable in a file or an index, and xarray would write only to a "
            "copy; pass the netCDF4, h5py or Zarr array itself, or out.load() to fill it in memory"
        )


def _is_read_only(array: Any) -> bool:
    if (
        is_instance(array, "netCDF4.Variable")
        and array.ndim
        and np.dtype(array.dtype).kind in "iuf"
    ):
        try:  # it does not tell its mode, and `array[:0] = ...` never reaches the C library
            array._put(np.empty(0, array.dtype), *([n] * array.ndim for n in (0, 0, 1)))
        except RuntimeError:
            return True
    if is_instance(array, "h5py.Dataset"):
        return bool(array.file.mode == "r")
    return not hasattr(array, "__setitem__") or getattr(array, "read_only", False)


def _encodings(written: list[Inner]) -> list[Encoding]:
    found = (encoding_of(array) for array, use in written if use is not Use.UNKNOWN)
    return [encoding for encoding in found if encoding is not None]


def _overlap_error(name: str, written: list[Inner]) -> ValueError:
    if isinstance(written[0].array, np.ndarray):
        return ValueError(f"out overlaps {name} in memory; pass a separate array")
    return ValueError(
        f"out is the same out-of-core array as {name}, or one that it reads; pass a separate array"
    )
