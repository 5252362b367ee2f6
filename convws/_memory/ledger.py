"""Who holds which bytes of a pool: growth, the limit, waiting, and fork.

Ctrl-C or a fork can cut in between any two bytecodes, so the state is valid after each one:

- `_leases` is the only record of what is taken. Free space and byte counts are derived from it.
- Every change is one store, append or pop. Ending a lease is a pop, so it needs no lock and
  cannot happen twice.
- Leases are known by weak reference. One that missed its `__exit__` ends when it is collected.
  A CUDA graph's lease always ends that way. It belongs to no thread, and nobody waits for it.
"""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import RLock, get_ident
from typing import Any, TypeVar

from convws._core.plan import ALIGNMENT
from convws._memory.blocks import EMPTY_BLOCK, Block
from convws._memory.segments import Occupancy, Span, best_fit, gaps

# Waiters are woken when a lease ends. They also look for themselves this often, because a
# collected lease wakes nobody and Windows does not deliver Ctrl-C during a wait.
_RECHECK_SECONDS = 0.05

_GRAPH = 0  # in place of the thread that opened a lease; no thread has this id

Ticket = weakref.ref[Any]
"""A weak reference to a lease."""

Segment = tuple[Block, int, int]
"""`(block, start, stop)`; a bare tuple, since every convolution makes one."""

_Result = TypeVar("_Result")


class WorkspaceError(MemoryError):
    """A pool cannot provide the memory that was asked of it.

    >>> try:
    ...     with convws.WorkspacePool(limit_mb=1).lease() as space:
    ...         space.array((2**20,), "float32")
    ... except convws.WorkspaceError as error:
    ...     print(error)
    4194304 bytes of workspace are needed, but the pool's limit is 1048576 bytes
    """


@dataclass(frozen=True, slots=True)
class PoolStats:
    """A pool's figures at one moment; see `WorkspacePool.stats`.

    >>> convws.WorkspacePool().stats().held_bytes
    0
    """

    held_bytes: int
    in_use_bytes: int
    peak_bytes: int
    largest_free_bytes: int
    allocations: int
    reuses: int


class PoolLedger:
    """The state behind one pool. Without an allocator, it keeps the blocks it was given."""

    def __init__(
        self,
        limit_bytes: float,
        allocator: Callable[[int], Block] | None,
        blocks: tuple[Block, ...] = (),
        alignment: int = ALIGNMENT,
    ) -> None:
        self._limit_bytes = min(limit_bytes, sys.maxsize - alignment)
        self.is_limited = self._limit_bytes == limit_bytes
        self.alignment = alignment
        self._allocator = allocator
        self._blocks = blocks  # smallest first
        self._leases: dict[Ticket, tuple[int, list[Segment]]] = {}  # (opening thread, segments)
        self._waiting: dict[Ticket, SimpleQueue[None]] = {}  # in order of arrival
        self._lock: Any = RLock()  # unlike a Lock, it knows its owner
        self._peak_bytes = 0
        self._allocations = 0
        self._reuses = 0
        _ledgers.add(weakref.ref(self, _ledgers.discard))

    def begin(self, ticket: Ticket) -> None:
        self._leases[ticket] = (get_ident(), [])

    def is_open(self, ticket: Ticket) -> bool:
        return ticket in self._leases

    def end(self, ticket: Ticket) -> None:
        self._leases.pop(ticket, None)
        if self._waiting:
            self._wake_first_waiter()

    def take(self, ticket: Ticket, nbytes: int) -> Segment:
        """Add `nbytes`, a multiple of `alignment`, to an open lease, waiting if need be."""
        if not nbytes:
            return EMPTY_BLOCK, 0, 0
        segment = self._with_lock(self._try_take, ticket, nbytes)
        return segment or self._wait_for(self._try_take, ticket, nbytes)

    def take_for_graph(self, ticket: Ticket, nbytes: int) -> Segment:
        """Add `nbytes` to a graph's lease. They may overlap those that it already holds."""
        self._leases.setdefault(ticket, (_GRAPH, []))
        return self._with_lock(self._try_overlap, ticket, nbytes) or self.take(ticket, nbytes)

    def reserve(self, ticket: Ticket, nbytes: int) -> None:
        """Make room as `take` would, and leave it free."""
        if nbytes and not self._with_lock(self._find_room, ticket, nbytes):
            self._wait_for(self._find_room, ticket, nbytes)

    def trim(self) -> None:
        self._with_lock(lambda *_: self._drop_idle_blocks(), None, 0)

    def stats(self) -> PoolStats:
        if self._lock._is_owned():  # asked by the allocator, or by a signal handler
            return self._measure()
        return self._with_lock(lambda *_: self._measure(), None, 0)

    def _with_lock(
        self, action: Callable[[Any, int], _Result], ticket: Ticket | None, nbytes: int
    ) -> _Result:
        # The arguments are spelled out because a call through *args is markedly slower.
        lock = self._lock
        if lock._is_owned():
            raise RuntimeError(
                "the pool was used in the middle of one of its own operations: an allocator, "
                "finalizer or signal handler needs a pool of its own"
            )
        try:
            with lock:
                return action(ticket, nbytes)
        except BaseException:
            # `with` does not cover the bytecodes between its body and its exit.
            if lock._is_owned():
                lock.release()
            raise

    # Placement and growth, with the lock held.

    def _try_take(self, ticket: Ticket, nbytes: int) -> Segment | None:
        try:
            held = self._leases[ticket][1]
        except KeyError:
            raise ValueError("the lease ended while one of its arrays was being made") from None

        if not held and len(self._leases) == 1:
            # The usual call finds the pool idle, where best fit needs no search for gaps.
            for block in self._blocks:
                if block.nbytes >= nbytes:
                    self._reuses += 1
                    if nbytes > self._peak_bytes:
                        self._peak_bytes = nbytes
                    whole = (block, 0, nbytes)
                    held.append(whole)
                    return whole
            block = EMPTY_BLOCK  # or this frame would keep an outgrown block alive

        allocations = self._allocations
        segment = self._find_room(ticket, nbytes)
        if segment:
            if self._allocations == allocations:
                self._reuses += 1
            self._peak_bytes = max(self._peak_bytes, self._in_use_bytes() + nbytes)
            held.append(segment)
        return segment

    def _try_overlap(self, ticket: Ticket, nbytes: int) -> Segment | None:
        """Place `nbytes` as if the lease's own segments were free, and merge them with those."""
        held = self._leases[ticket][1]
        fitting = [(block, start) for block, start, stop in held if stop - start >= nbytes]
        others = [segment for segment in self._segments() if segment not in held]
        if fitting:
            block, start = fitting[0]
        elif held and (found := best_fit(self._occupancy(others), nbytes, self.alignment)):
            block, start = self._blocks[found[0]], found[1]
        else:
            return None
        stop = start + nbytes
        met = [each for each in held if each[0] is block and each[1] < stop and start < each[2]]
        edges = [start, stop, *(edge for each in met for edge in each[1:])]
        held[:] = [*(each for each in held if each not in met), (block, min(edges), max(edges))]
        self._reuses += 1
        self._peak_bytes = max(self._peak_bytes, self._in_use_bytes())
        return block, start, stop

    def _find_room(self, ticket: Ticket, nbytes: int) -> Segment | None:
        """Return a free segment, or None if the caller should wait for one."""
        if nbytes > self._limit_bytes:
            raise WorkspaceError(
                f"{nbytes} bytes of workspace are needed, but the pool's limit is "
                f"{self._limit_bytes} bytes"
            )
        if self._allocator is None and not self._blocks:
            raise WorkspaceError(
                "this pool's buffer was inherited through fork and may be shared with the parent "
                "process: call WorkspacePool.over on a buffer of this process's own"
            )
        self._forget_abandoned_leases()
        self._check_room_beside_graphs(nbytes)
        # Small requests queue too, or they could starve a large one. A holder goes first, since
        # the queue may be waiting for it.
        queue = list(self._waiting)
        if queue and queue[0] is not ticket and not self._holds_memory(ticket):
            return None
        segment = self._fit_or_grow(nbytes)
        if segment is None and self._holds_memory(ticket):
            stats = self._measure()
            raise WorkspaceError(
                f"{nbytes} bytes of workspace are needed, but {stats.in_use_bytes} bytes of the "
                f"pool's limit of {self._limit_bytes} are in use and its largest free run is "
                f"{stats.largest_free_bytes}. This thread already holds a lease, so waiting "
                "could deadlock: end that lease first, or use a larger pool"
            )
        return segment

    def _check_room_beside_graphs(self, nbytes: int) -> None:
        """Raise if `nbytes` would not fit even when every thread's leases had ended."""
        kept = self._segments(_GRAPH)
        if not kept or best_fit(self._occupancy(kept), nbytes, self.alignment):
            return
        kept_bytes = sum(block.nbytes for block in {block for block, _, _ in kept})
        if self._allocator is None or kept_bytes + nbytes > self._limit_bytes:
            raise WorkspaceError(
                f"{nbytes} bytes of workspace are needed, but captured CUDA graphs keep "
                f"{sum(stop - start for _, start, stop in kept)} bytes of the pool's limit of "
                f"{self._limit_bytes} until they are destroyed: give each graph a pool of its "
                "own, or use a larger pool"
            )

    def _fit_or_grow(self, nbytes: int) -> Segment | None:
        # Leases end without the lock, so a second attempt may find more to reuse or to free.
        with suppress(MemoryError):
            return self._fit(nbytes) or self._grow(nbytes)
        try:
            return self._fit(nbytes) or self._grow(nbytes)
        except WorkspaceError:
            raise
        except MemoryError as error:
            raise WorkspaceError(
                f"the allocator could not provide {nbytes} bytes of workspace, even with the "
                f"pool's idle memory freed ({self._in_use_bytes()} bytes are in use)"
            ) from error

    def _fit(self, nbytes: int) -> Segment | None:
        found = best_fit(self._occupancy(self._segments()), nbytes, self.alignment)
        if found is None:
            return None
        index, start = found
        return self._blocks[index], start, start + nbytes

    def _grow(self, nbytes: int) -> Segment | None:
        """Swap the idle blocks that are too small for one that is just large enough."""
        if self._allocator is None:
            return None
        busy = {block for block, _, _ in self._segments()}
        kept = tuple(block for block in self._blocks if block in busy or block.nbytes >= nbytes)
        if not busy.issuperset(kept):  # a large block fell idle since the search
            return self._fit(nbytes)
        if sum(block.nbytes for block in kept) + nbytes > self._limit_bytes:
            return None
        self._blocks = kept  # free first, so that old and new never exist together
        new = self._allocator(nbytes)
        if any(new.overlaps(block) for block in kept):
            raise ValueError(
                "allocator must return new memory on each call, got a buffer that is still in "
                "use; WorkspacePool.over(buffer) carves up a single buffer"
            )
        self._allocations += 1
        self._blocks = tuple(sorted((*kept, new), key=lambda block: block.nbytes))
        return new, 0, nbytes

    def _drop_idle_blocks(self) -> None:
        self._forget_abandoned_leases()  # their segments would keep blocks alive
        if self._allocator is not None:
            busy = {block for block, _, _ in self._segments()}
            self._blocks = tuple(block for block in self._blocks if block in busy)

    def _forget_abandoned_leases(self) -> None:
        for ticket in list(self._leases):
            if ticket() is None:
                self._leases.pop(ticket, None)
        for ticket in list(self._waiting):
            if ticket not in self._leases:
                self._waiting.pop(ticket, None)

    # What follows from the record. Dictionaries are copied first, as leases end at any moment.

    def _segments(self, thread: int | None = None) -> list[Segment]:
        """The live segments: all of them, or those of the leases that one thread opened."""
        segments = []
        for ticket in list(self._leases):
            opener, held = self._leases.get(ticket, (None, []))
            if ticket() is not None and thread in (None, opener):
                segments += held
        return segments

    def _occupancy(self, segments: list[Segment]) -> list[Occupancy]:
        taken: dict[Block, list[Span]] = {block: [] for block in self._blocks}
        for block, start, stop in segments:
            taken[block].append((start, stop))
        return [(block.nbytes, spans) for block, spans in taken.items()]

    def _in_use_bytes(self) -> int:
        return sum(stop - start for _, start, stop in self._segments())

    def _measure(self) -> PoolStats:
        blocks = self._occupancy(self._segments())
        free = [stop - start for block in blocks for start, stop in gaps(*block, self.alignment)]
        held_bytes = sum(capacity for capacity, _ in blocks)
        return PoolStats(
            held_bytes=held_bytes,
            in_use_bytes=held_bytes - sum(free),
            peak_bytes=self._peak_bytes,
            largest_free_bytes=max(free, default=0),
            allocations=self._allocations,
            reuses=self._reuses,
        )

    # Waiting.

    def _holds_memory(self, ticket: Ticket) -> bool:
        """Whether others could be waiting for this lease or this thread, in any pool."""
        _, held = self._leases.get(ticket, (None, []))
        return bool(held) or any(ledger._segments(get_ident()) for ledger in _live_ledgers())

    def _wait_for(
        self, attempt: Callable[[Ticket, int], Segment | None], ticket: Ticket, nbytes: int
    ) -> Segment:
        try:
            while True:
                # Queue before looking, or a lease that ends in between would wake nobody.
                wake_ups = self._waiting.setdefault(ticket, SimpleQueue())
                if segment := self._with_lock(attempt, ticket, nbytes):
                    return segment
                with suppress(Empty):
                    wake_ups.get(timeout=_RECHECK_SECONDS)
        finally:
            self._waiting.pop(ticket, None)
            self._wake_first_waiter()

    def _wake_first_waiter(self) -> None:
        for wake_ups in list(self._waiting.values())[:1]:
            wake_ups.put(None)

    def _reset_in_child(self) -> None:
        """Keep only the forking thread's leases, and only memory that the parent cannot see."""
        self._lock = RLock()
        self._waiting.clear()
        for ticket in list(self._leases):
            opener, held = self._leases.get(ticket, (None, []))
            held[:] = [segment for segment in held if segment[0].copied_by_fork]
            if opener != get_ident():
                self._leases.pop(ticket, None)
        self._blocks = tuple(block for block in self._blocks if block.copied_by_fork)


# Not a WeakSet, which cannot be iterated while another thread adds to it.
_ledgers: set[weakref.ref[PoolLedger]] = set()


def _live_ledgers() -> list[PoolLedger]:
    return [ledger for reference in list(_ledgers) if (ledger := reference()) is not None]


def holds_limited_memory() -> bool:
    """Whether this thread holds memory of a pool that has a limit.

    If so, this thread must not wait for other threads, which may be waiting for its memory.
    """
    return any(ledger.is_limited and ledger._segments(get_ident()) for ledger in _live_ledgers())


def _reset_ledgers_in_child() -> None:
    for ledger in _live_ledgers():
        ledger._reset_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_ledgers_in_child)
