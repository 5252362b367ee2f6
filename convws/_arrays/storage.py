"""The arrays behind an operand, found through wrappers and Dask graphs. No data is read."""

import collections
import contextlib
import enum
import functools
import itertools
import math
import os
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from convws._arrays.locations import is_group_or_path, is_library_array, locations_of
from convws._arrays.out_of_core import OutOfCore, is_instance
from convws._arrays.overlap import as_seen_from, shares_memory
from convws._core.arrays import Array

_MAX_DEPTH = 3  # levels of unknown objects to search; any deeper would reach the whole program
_SCALARS = (bytes, int, float, range, slice, np.generic, np.dtype, type(None))
_LEAVES = (*_SCALARS, type, types.ModuleType, *weakref.ProxyTypes)
_CONTAINERS = (tuple, list, set, frozenset)


class Use(enum.IntEnum):
    """How much of an inner array an operand is known to stand for."""

    UNKNOWN = 0  # it is only referred to
    PART = 1
    WHOLE = 2


class Inner(NamedTuple):
    array: Any  # an array, or else a group or path, any of whose arrays may be used
    use: Use


def storage_of(operand: Array | OutOfCore) -> list[Inner]:
    """Return the arrays that may hold an operand's elements."""
    if isinstance(operand, np.ndarray):
        return [Inner(operand, Use.WHOLE)]
    memory = operand.memory()  # a view says exactly which part of an array is used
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
        if is_group_or_path(value):
            if not isinstance(value, str) or os.path.exists(value):  # most strings are no paths
                found.append(Inner(value, Use.UNKNOWN))
            continue
        is_located = is_library_array(value)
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
                # A group or path beside the wrapped array only says where that came from.
                elif wrapped is None or not is_group_or_path(member):
                    queue.append((member, Use.UNKNOWN, depth + 1))
    return found


def shared_uses(written: list[Inner], others: list[Inner]) -> Iterator[tuple[Use, Use]]:
    """Yield both uses of each pair of arrays in which writing the first may change the second."""
    located = [(other, locations_of(other.array)) for other in others]
    for array, use in written:
        locations = locations_of(array)
        for other, other_locations in located:
            if isinstance(array, np.ndarray) and isinstance(other.array, np.ndarray):
                if shares_memory(array, as_seen_from(array, other.array)):
                    # Dask and xarray may use only the part of a larger array that is not written.
                    is_sure = other is others[0] or other.array.nbytes <= array.nbytes
                    yield use, other.use if is_sure else min(other.use, Use.PART)
                continue
            for first, second in itertools.product(locations, other_locations):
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
        type(a) is type(b) and is_library_array(a) and locations_of(a)[0] == locations_of(b)[0]
    )


def _size(value: Any) -> int | None:
    """Return an array's number of elements, or None for anything else."""
    if hasattr(type(value), "__getitem__") and not issubclass(type(value), (dict, *_CONTAINERS)):
        with contextlib.suppress(Exception):  # any object may be met here, in any state
            return int(math.prod(value.shape))
    return None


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
    if is_instance(value, "xarray.DataArray", "xarray.Variable"):
        return [getattr(value, "variable", value)._data]
    if str(type(value).__module__).partition(".")[0] in ("dask", "xarray"):
        return _members(value)
    return None


def _members(value: Any) -> list[Any]:
    """Return an object's attributes, or a function's constants and outer variables."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        members = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not yet assigned
                members.append(cell.cell_contents)
        return [*members, value.__code__.co_consts, value.__defaults__, value.__kwdefaults__]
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
