"""Which file a path names, and which file an array's memory is mapped from."""

import contextlib
import functools
import mmap
import os
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np


class MemoryMap(NamedTuple):
    file: Hashable
    origin: int  # the address that the file's first byte would have
    is_private: bool  # copy-on-write: writes to the map never reach the file


def file_identity(file: str | os.PathLike[str] | int) -> Hashable:
    """Return a value that is equal for all the paths and descriptors of one file or directory."""
    try:
        status = os.stat(file)
    except OSError:
        return file if isinstance(file, int) else os.path.realpath(file)
    return status.st_dev, status.st_ino


def memory_map_of(array: Any) -> MemoryMap | None:
    """Return the map that an array is a view of, if its file can be told."""
    while True:
        base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
        if base is None:
            return None
        if isinstance(base, mmap.mmap):
            break
        array = base
    if isinstance(array, np.memmap) and array.filename:
        origin = array.ctypes.data - array.offset
        return MemoryMap(file_identity(array.filename), origin, array.mode == "c")
    return _listed_map(weakref.ref(base), np.frombuffer(base, np.uint8).ctypes.data)


@functools.lru_cache(maxsize=64)
def _listed_map(cache_key: Hashable, start: int) -> MemoryMap | None:
    """Find a map in Linux's list of them, since an `mmap` object does not tell its file."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, device, inode, *rest = line.split(maxsplit=5)
            low, high = (int(end, 16) for end in span.split(b"-"))
            if low <= start < high and int(inode):
                path = os.fsdecode(b"".join(rest).rstrip(b"\n"))
                file = file_identity(path) if os.path.exists(path) else (device, inode)
                return MemoryMap(file, low - int(offset, 16), permissions.endswith(b"p"))
    return None
