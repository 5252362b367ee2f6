"""Where an array keeps its elements, found through any wrappers and Dask graphs. No data is read.

No library has a public way to say this, so what they keep in private attributes is read here.
"""

import collections
import contextlib
import enum
import functools
import math
import os
import posixpath
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from convws._args.operands import Array, as_seen_from, file_identity, mapping_of, shares_memory
from convws._args.out_of_core import OutOfCore, is_instance

_MAX_DEPTH = 3  # of unknown objects inside one another; further on lies the whole program
_SCALARS = (str, bytes, int, float, range, slice, np.generic, np.dtype, type(None))
_LEAVES = (*_SCALARS, type, types.ModuleType, *weakref.ProxyTypes)
_CONTAINERS = (tuple, list, set, frozenset)
_SCIPY_VARIABLE = "xarray.backends.scipy_.ScipyArrayWrapper"
_NIFTI_PROXY = "nibabel.arrayproxy.ArrayProxy"


class Use(enum.IntEnum):
    """How much of an inner array an operand is known to stand for."""

    UNKNOWN = 0  # it is only referred to
    PART = 1
    WHOLE = 2


class Inner(NamedTuple):
    array: Any
    use: Use


class _Location(NamedTuple):
    container: Hashable  # a file, a directory or a store
    name: str | None = ""  # of the array in it; None if it could be any


def storage_of(operand: Array | OutOfCore) -> list[Inner]:
    """Return the arrays that may hold an operand's elements."""
    if isinstance(operand, np.ndarray):
        return [Inner(operand, Use.WHOLE)]
    memory = operand.memory()  # which says exactly what part of an array is used
    return inner_arrays(operand.array if memory is None else memory)


def inner_arrays(outer: Any) -> list[Inner]:
    """Return an array, and then every array that lies behind it."""
    found, queue = [], collections.deque([(outer, Use.WHOLE, 0)])
    seen: dict[tuple[int, Use], Any] = {}  # it holds each value, so that no id is used twice
    while queue:
        value, use, depth = queue.popleft()
        if issubclass(type(value), _LEAVES) or (id(value), use) in seen:
            continue
        seen[id(value), use] = value
        if isinstance(value, _CONTAINERS):  # most of a Dask graph
            queue.extend((member, use, depth) for member in value)
            continue
        is_located = _is_library_array(value)
        if is_located or value is outer or _size(value) is not None:
            found.append(Inner(value, use))
        if is_located:
            continue
        if (members := _known_members(value)) is not None:
            queue.extend((member, use, depth) for member in members)
        elif depth < _MAX_DEPTH:
            members = _members(value)
            wrapped, share = _wrapped_by(value, members)
            for member in members:
                if member is wrapped:
                    queue.append((member, min(use, share), depth))
                else:
                    queue.append((member, Use.UNKNOWN, depth + 1))
    return found


def shared_uses(written: list[Inner], others: list[Inner]) -> Iterator[tuple[Use, Use]]:
    """Yield both uses of each pair of arrays in which writing the first may change the second."""
    located = [(other, _locations(other.array)) for other in others]
    for array, use in written:
        locations = _locations(array)
        for other, other_locations in located:
            if isinstance(array, np.ndarray) and isinstance(other.array, np.ndarray):
                if shares_memory(array, as_seen_from(array, other.array)):
                    yield use, other.use
                continue
            for first in locations:
                for second in other_locations:
                    if first.container != second.container:
                        continue
                    if first.name is None or second.name is None:
                        yield Use.UNKNOWN, Use.UNKNOWN
                    elif first.name == second.name:
                        yield use, other.use


def is_same_array(first: Array | OutOfCore, second: Array | OutOfCore) -> bool:
    """Whether both are out-of-core, and each index is known to name the same element in both."""
    if not (isinstance(first, OutOfCore) and isinstance(second, OutOfCore)):
        return False
    a, b = first.array, second.array
    return a is b or (
        type(a) is type(b) and _is_library_array(a) and _locations(a)[0] == _locations(b)[0]
    )


def _size(value: Any) -> int | None:
    """Return an array's number of elements, or None for anything else."""
    if hasattr(type(value), "__getitem__") and not issubclass(type(value), (dict, *_CONTAINERS)):
        with contextlib.suppress(Exception):  # any object may be met here, in any state
            return int(math.prod(value.shape))
    return None


def _is_library_array(value: Any) -> bool:
    """Whether `_locations` says all there is to say, so that nothing inside need be looked at."""
    return isinstance(value, np.ndarray) or is_instance(
        value, "zarr.Array", "h5py.Dataset", "netCDF4.Variable", _NIFTI_PROXY, _SCIPY_VARIABLE
    )


def _known_members(value: Any) -> list[Any] | None:
    """Return the values of a dictionary, or what a Dask or xarray object holds."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if is_instance(value, "xarray.backends.BackendArray") and hasattr(value, "get_array"):
        with contextlib.suppress(OSError):  # it reopens its file, which may be gone
            return [value.get_array()]
        return []
    if is_instance(value, "h5netcdf.Variable"):
        return [value._h5ds]
    if is_instance(value, "netCDF4.Dataset", "h5py.Group", "zarr.Group"):
        return []  # holding a file does not mean using all its arrays
    if is_instance(value, "xarray.DataArray", "xarray.Variable"):
        return [getattr(value, "variable", value)._data]
    if str(type(value).__module__).partition(".")[0] in ("dask", "xarray"):
        return _members(value)
    return None


def _members(value: Any) -> list[Any]:
    """Return an object's attributes, or the variables that a function takes from outside."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        members = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not yet assigned
                members.append(cell.cell_contents)
        return [*members, value.__defaults__, value.__kwdefaults__]
    state: Any = object.__getstate__(value)  # the dictionary, with the slots if there are any
    parts = state if isinstance(state, tuple) else [state]
    return [member for part in parts if part for member in part.values()]


def _wrapped_by(wrapper: Any, members: list[Any]) -> tuple[Any, Use]:
    """Return the only member that is large enough to hold a wrapper's elements, if there is one."""
    if size := _size(wrapper):
        large = {id(member): member for member in members if (_size(member) or 0) >= size}
        if len(large) == 1:
            (member,) = large.values()
            return member, Use.WHOLE if _size(member) == size else Use.PART
    return None, Use.UNKNOWN


def _locations(array: Any) -> list[_Location]:
    """Return the array's location by each name that it has, and then those of its sources."""
    if isinstance(array, np.ndarray):
        mapping = mapping_of(array)
        return [] if mapping is None else [_Location(file_identity(mapping.filename), None)]
    if is_instance(array, "zarr.Array"):
        return [_zarr_location(array.store, array.path)]
    if is_instance(array, "h5py.Dataset") and array.id.valid:
        return _hdf5_locations(array)
    if is_instance(array, "netCDF4.Variable") and _is_open(group := array.group()):
        return [_Location(file_identity(group.filepath()), posixpath.join(group.path, array.name))]
    locations = [_Location(id(array))]
    if is_instance(array, _NIFTI_PROXY):
        path, name = array.file_like, None
    elif is_instance(array, _SCIPY_VARIABLE):
        path = getattr(array.datastore._manager, "_args", [None])[0]
        name = f"/{array.variable_name}"
    else:
        return locations
    if isinstance(path, (str, os.PathLike)):
        locations.append(_Location(file_identity(path), name))
    return locations


def _is_open(group: Any) -> bool:
    return bool(group.isopen()) if group.parent is None else _is_open(group.parent)


def _hdf5_locations(dataset: Any) -> list[_Location]:
    own = dataset.file.filename
    locations = [_Location(dataset.id), _Location(file_identity(own), dataset.name)]
    locations += [_Location(file_identity(path), None) for path, *_ in dataset.external or ()]
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        beside = os.path.join(os.path.dirname(own), source.file_name)
        paths = [own] if source.file_name == "." else [beside, source.file_name]
        locations += [_Location(file_identity(path), None) for path in paths]
    return locations


def _zarr_location(store: Any, path: str) -> _Location:
    while hasattr(store, "_store"):  # a wrapper, for logging or caching
        store = store._store
    if is_instance(store, "zarr.storage.LocalStore"):
        return _Location(file_identity(store.root / path))
    if is_instance(store, "zarr.storage.ZipStore"):
        return _Location(file_identity(store.path), path)
    if is_instance(store, "zarr.storage.MemoryStore"):
        return _Location(id(store._store_dict), path)
    if is_instance(store, "zarr.storage.FsspecStore"):
        return _fsspec_location(store.fs, posixpath.join(store.path, path))
    if is_instance(getattr(store, "store", None), "obstore.store.LocalStore"):
        return _Location(file_identity(os.path.join(store.store.prefix or "/", path)))
    return _Location(str(store), path)


def _fsspec_location(system: Any, path: str) -> _Location:
    if is_instance(system, "fsspec.implementations.dirfs.DirFileSystem"):
        return _fsspec_location(system.fs, posixpath.join(system.path, path.lstrip("/")))
    if (inner := getattr(system, "sync_fs", None) or getattr(system, "fs", None)) is not None:
        return _fsspec_location(inner, path)
    if is_instance(system, "fsspec.implementations.zip.ZipFileSystem"):
        return _Location(file_identity(getattr(system.of, "path", str(system.of))), path.strip("/"))
    if "file" in system.protocol:
        return _Location(file_identity(system._strip_protocol(path)))
    return _Location(system.protocol, posixpath.normpath(system._strip_protocol(path)))
