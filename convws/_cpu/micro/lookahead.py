"""A queue of cache lines that later copies will touch, for the microkernel to fetch meanwhile.

A copy between an array and a block does little but wait for memory, and a product hardly uses
memory at all. So a task lists the lines of its output and of the next task's input, and each step
of its products asks for one of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convws._core.plan import ALIGNMENT
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import Vector, from_bits, load, splat, store
from convws._cpu.jit.structs import opaque, records


class Queue(NamedTuple):
    """The addresses of the entries that are still to fetch, and of the end of their room."""

    first: int
    stop: int
    end: int


_HEADER = 8 * len(Queue._fields)
_BATCH = 8  # entries that are written at once, perhaps past the last
_ENTRIES = Vector(np.dtype(np.int64), _BATCH)
_line_offsets = from_bits(_ENTRIES, range(0, _BATCH * ALIGNMENT, ALIGNMENT))


def queue_bytes(array_bytes: float) -> int:
    """Return room for about this much memory, whose runs begin and end inside lines."""
    return _HEADER + 8 * (_BATCH + int(1.5 * array_bytes / ALIGNMENT)) if array_bytes else 0


@helper
def new_queue(address: int, nbytes: int) -> int:
    """Return an empty queue, or 0 if there is no room for one. Callers never add to queue 0."""
    if nbytes:
        first = address + _HEADER
        records(Queue, address)[0] = Queue(first, first, address + nbytes - 8 * _BATCH)
    return address if nbytes else 0


@helper
def add_run(queue: int, address: int, nbytes: int) -> None:
    first, stop, end = records(Queue, queue)[0]
    line = address & -ALIGNMENT
    lines = min((address + nbytes - line + ALIGNMENT - 1) // ALIGNMENT, (end - stop) // 8)
    entries, at = splat(_ENTRIES, line) + _line_offsets(), stop
    while at < stop + 8 * lines:
        store(at, entries)
        entries, at = entries + splat(_ENTRIES, _BATCH * ALIGNMENT), opaque(at + 8 * _BATCH)
    records(Queue, queue)[0] = Queue(first, stop + 8 * lines, end)


@helper
def mark(queue: int) -> int:
    return int(records(Queue, queue)[0].stop)


@helper
def repeat(queue: int, since: int, times: int, pitch: int) -> None:
    """Add the entries since a `mark` again, each time a pitch further on."""
    first, stop, end = records(Queue, queue)[0]
    nbytes = stop - since
    for time in range(1, times + 1):
        room = min(nbytes, end - stop)
        for at in range(0, room, 8 * _BATCH):
            store(stop + at, load(_ENTRIES, since + at) + splat(_ENTRIES, time * pitch))
        stop += room
    records(Queue, queue)[0] = Queue(first, stop, end)


@helper
def take(queue: int, most: int) -> tuple[int, int]:
    """Return the address of some entries, and their number."""
    if not queue:
        return 0, 0
    first, stop, end = records(Queue, queue)[0]
    count = min(most, (stop - first) // 8)
    records(Queue, queue)[0] = Queue(first + 8 * count, stop, end)
    return first, count


@helper
def fetch(fetch_line: Callable[[int], None], address: int, nbytes: int) -> int:
    """Apply a prefetch to each line of a run at once, without a queue, and return its end."""
    stop = address + nbytes
    while address < stop:
        fetch_line(address)
        address = opaque(address + ALIGNMENT)
    return stop
