"""Laying a launch's buffers out in the workspace, and finding them from a kernel."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from convws._core.geometry import DType, Shape, round_up
from convws._core.plan import ALIGNMENT, Buffer, PlanningError
from convws._cpu.jit.compiler import helper

INDEX = np.dtype(np.int64)


class PerThread(NamedTuple):
    """A buffer's place in the workspace; each thread has its own row of it."""

    offset: int
    pitch: int


@helper
def locate(buffer: PerThread, operands: Any, slot: int) -> int:
    workspace: int = operands.workspace
    return workspace + buffer.offset + slot * buffer.pitch


class Scratch:
    """Lays buffers end to end in a workspace, and remembers them for the plan."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.nbytes = 0
        self._declared: list[tuple[str, Shape, DType]] = []

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(Buffer(*declared) for declared in self._declared)

    def shared(self, name: str, shape: Shape, dtype: DType) -> int:
        offset = self.nbytes
        if nbytes := math.prod(shape) * dtype.itemsize:
            self._declared.append((name, shape, dtype))
            self.nbytes += round_up(nbytes, ALIGNMENT)
        return offset

    def per_thread(self, name: str, nbytes: int, dtype: DType) -> PerThread:
        pitch = round_up(nbytes, ALIGNMENT)
        return PerThread(self.shared(name, (self.threads, pitch // dtype.itemsize), dtype), pitch)


def aligned_total(sizes: Iterable[int]) -> int:
    """Return the bytes that one thread's rows of buffers of these sizes take in a `Scratch`."""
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
