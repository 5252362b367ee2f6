"""Laying a launch's buffers out in the workspace, and finding them from a kernel."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from convws._core.geometry import DType, Shape, round_up
from convws._core.plan import ALIGNMENT, Buffer, PlanningError
from convws._cpu.jit.compiler import helper

INDEX = np.dtype(np.int64)


class PerThread(NamedTuple):
    """Where the first thread's buffer lies in the workspace."""

    offset: int
    nbytes: int


@helper
def locate(buffer: PerThread, operands: Any, slot: int) -> int:
    workspace: int = operands.workspace
    return workspace + buffer.offset + slot


class Scratch:
    """Lays buffers end to end in a workspace, and remembers them for the plan.

    A thread's buffers lie together, in its *slot*. Were each beside another thread's, the hardware
    would prefetch that one's lines, and the cores would take them from each other all the time.
    """

    def __init__(self, threads: int, shared: Buffer | None = None) -> None:
        """A `shared` buffer comes before the slots."""
        self.threads, self.slot_bytes = threads, 0
        self.shared_bytes = round_up(shared.nbytes, ALIGNMENT) if shared else 0
        self._declared: list[tuple[str, Shape, DType]] = []
        if shared and shared.nbytes:
            self._declared.append((shared.name, shared.shape, shared.dtype))

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(Buffer(*declared) for declared in self._declared)

    @property
    def nbytes(self) -> int:
        return self.shared_bytes + self.threads * self.slot_bytes

    def per_thread(self, name: str, nbytes: int, dtype: DType) -> PerThread:
        buffer = PerThread(self.shared_bytes + self.slot_bytes, round_up(nbytes, ALIGNMENT))
        if nbytes:
            self._declared.append((name, (self.threads, buffer.nbytes // dtype.itemsize), dtype))
        self.slot_bytes += buffer.nbytes
        return buffer


def aligned_total(sizes: Iterable[int]) -> int:
    """Return the bytes of a slot that holds buffers of these sizes."""
    return sum(round_up(nbytes, ALIGNMENT) for nbytes in sizes)


def threads_that_fit(threads: int, budget: float, thread_bytes: int) -> int:
    """Return how many of `threads` can each have `thread_bytes` of the budget."""
    if thread_bytes > budget:
        raise PlanningError(f"one thread needs {thread_bytes} bytes, but is left {budget}")
    return int(min(threads, budget / max(thread_bytes, 1)))


def threads_or_one(threads: int, budget: float, thread_bytes: int) -> int:
    """Like `threads_that_fit`, but return 1 if not even one thread fits."""
    return int(max(1, min(threads, budget / thread_bytes)))


def spread(nbytes: int) -> int:
    """Return a pitch of an odd number of cache lines, so that rows fall in different cache sets."""
    return round_up(nbytes, ALIGNMENT) | ALIGNMENT
