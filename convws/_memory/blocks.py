"""Aligned blocks of host memory, from an allocator or from the caller."""

import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convws._core.plan import ALIGNMENT
from convws._memory.segments import align_down

Allocator = Callable[[int], Any]


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """A run of bytes whose address and size are multiples of its pool's alignment."""

    memory: Any  # keeps the bytes alive; on the host, an array of them
    address: int
    nbytes: int
    copied_by_fork: bool

    def overlaps(self, other: "Block") -> bool:
        return -self.nbytes < self.address - other.address < other.nbytes


def is_on_gpu(value: Any) -> bool:
    # A tensor that requires a gradient raises when asked for its interface.
    if isinstance(answer := getattr(value, "is_cuda", None), bool):
        return answer
    return hasattr(value, "__cuda_ndarray__") or hasattr(value, "__cuda_array_interface__")


def numpy_allocator(nbytes: int) -> NDArray[np.uint8]:
    """The default: tracemalloc sees NumPy's memory, and large arrays get huge pages."""
    return np.empty(nbytes, np.uint8)


def allocate_block(allocator: Allocator, nbytes: int) -> Block:
    """Make a block of exactly `nbytes`, however the allocator aligns its buffers."""
    requested = nbytes + ALIGNMENT
    name = f"the result of allocator({requested})"
    memory = _writable_bytes(allocator(requested), name)
    if memory.size < requested:
        raise ValueError(f"{name} must have at least {requested} bytes, got {memory.size}")
    return _aligned_block(memory, nbytes)


def borrow_block(buffer: object) -> Block:
    """Make a block of the aligned part of the caller's buffer."""
    memory = _writable_bytes(buffer, "buffer")
    return _aligned_block(memory, memory.size)


def _aligned_block(memory: NDArray[np.uint8], most_bytes: int) -> Block:
    address = memory.ctypes.data
    skipped = -address % ALIGNMENT
    aligned = memory[skipped:][:most_bytes]
    nbytes = align_down(aligned.size, ALIGNMENT)
    return Block(aligned[:nbytes], address + skipped, nbytes, _is_on_heap(memory))


def _writable_bytes(buffer: Any, name: str) -> NDArray[np.uint8]:
    if isinstance(buffer, np.ndarray):
        if buffer.dtype.hasobject:
            raise TypeError(f"{name} must hold plain bytes or numbers, got dtype {buffer.dtype}")
        if buffer.flags.f_contiguous:
            buffer = buffer.T
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a writable buffer, such as a bytearray, an mmap or a numeric NumPy "
            f"array, got {type(buffer).__name__}"
        ) from error
    if view.readonly:
        raise ValueError(f"{name} must be writable, got a read-only {type(buffer).__name__}")
    if not view.c_contiguous:
        raise ValueError(
            f"{name} must be contiguous, got shape {view.shape} with strides {view.strides}"
        )
    return np.frombuffer(view, np.uint8)


def _is_on_heap(owner: object) -> bool:
    """Whether the memory is known to be private. Anything else could be a shared mapping."""
    if isinstance(owner, memoryview):
        return _is_on_heap(owner.obj)
    if isinstance(owner, np.ndarray):
        return owner.flags.owndata or _is_on_heap(owner.base)
    return isinstance(owner, bytearray | array.array)


EMPTY_BLOCK = allocate_block(numpy_allocator, 0)
"""Serves requests for no bytes, which then need nothing from a pool."""
