"""Memory that borders on pages which fault when touched, so that an overrun ends the process."""

import ctypes
import mmap
import os

import numpy as np
import pytest

PROT_NONE = 0
# All ones is NaN as a float; the other is a huge offset if it is read as a table entry.
JUNK_BYTES = (0xFF, 0x7B)
POOL_ALIGNMENT = 64

needs_mprotect = pytest.mark.skipif(os.name != "posix", reason="guard pages need mprotect")


def guarded_bytes(nbytes, side, alignment=1):
    """Bytes with a guard page right "before" them, or as soon "after" them as alignment allows."""
    page = mmap.PAGESIZE
    usable = -(-nbytes // page) * page
    region = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for offset in (0, page + usable):
        if mprotect(region.ctypes.data + offset, page, PROT_NONE):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    start = {"before": page, "after": page + (usable - nbytes) // alignment * alignment}[side]
    return region[start : start + nbytes]


def guarded_copy(array, side):
    copy = guarded_bytes(array.nbytes, side).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
