"""Whether an array in memory can be written without changing another, or itself."""

import types
from typing import Any

import numpy as np

from convws._arrays.files import memory_map_of
from convws._arrays.sources import different_devices
from convws._core.arrays import Array, address
from convws._memory import is_on_gpu


def check_writable(out: Any, **inputs: Array) -> None:
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        if is_on_gpu(out):
            raise different_devices("out")
        raise TypeError(f"out must be a NumPy array with no mask, got {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("out must be writable, but it is read-only")
    if not out.flags.forc and _overlaps_itself(out):
        raise ValueError(f"out's elements overlap one another (strides {out.strides})")
    check_apart(out, inputs)


def check_apart(out: Array, inputs: dict[str, Array]) -> None:
    for name, array in inputs.items():
        if shares_memory(out, as_seen_from(out, array)):
            raise ValueError(f"out overlaps {name} in memory; pass a separate array")


def as_seen_from(first: Array, second: Array) -> Array:
    """If both map one file, move `second` into `first`'s map. Never read the result's data."""
    if first.base is None or second.base is None:
        return second
    own, other = memory_map_of(first), memory_map_of(second)
    if own is None or other is None or own.is_private or own.file != other.file:
        return second
    start = address(second) - other.origin + own.origin
    interface = second.__array_interface__ | {"data": (start, True)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def shares_memory(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    """Whether any two of the array's elements share memory.

    Two elements that meet differ first on some axis, where one can be moved to index 0.
    """
    while array.ndim and array.size:
        if shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
