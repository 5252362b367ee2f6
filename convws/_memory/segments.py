"""Where a segment goes: best fit, cut from alternate ends, on bare integers.

There is no free list. Free space is whatever the taken spans leave, so a released span merges
with its free neighbours by being forgotten, and an interrupt has no second record to put out of
step. What counts as taken, and what memory the offsets refer to, is the caller's business.
"""

from collections.abc import Iterator, Sequence

from convws._core.geometry import round_up

Span = tuple[int, int]
"""The half-open range of offsets `(start, stop)`."""

Occupancy = tuple[int, Sequence[Span]]
"""A block's capacity, and its taken spans in any order. Offset 0 is aligned."""


def align_down(value: int, alignment: int) -> int:
    return value - value % alignment


def gaps(capacity: int, taken: Sequence[Span], alignment: int) -> Iterator[Span]:
    """Yield a block's free spans from low to high, each starting at an aligned offset."""
    gap_start = 0
    for start, stop in sorted(taken):
        if gap_start < start:
            yield gap_start, start
        gap_start = round_up(stop, alignment)
    if gap_start < capacity:
        yield gap_start, capacity


def best_fit(blocks: Sequence[Occupancy], size: int, alignment: int) -> tuple[int, int] | None:
    """Return `(block index, offset)` in the smallest gap that holds `size`, or None."""
    candidates = [
        (stop - start, index, start, stop)
        for index, (capacity, taken) in enumerate(blocks)
        if capacity >= size
        for start, stop in gaps(capacity, taken, alignment)
        if stop - start >= size
    ]
    if not candidates:
        return None
    _, index, start, stop = min(candidates)
    if _cuts_from_low_end((start, stop), blocks[index]):
        return index, start
    return index, align_down(stop - size, alignment)


def _cuts_from_low_end(gap: Span, block: Occupancy) -> bool:
    """Ping-pong: fill a block's edges first and then alternate, so the middle stays whole.

    A chain of buffers, each released once the next exists, then needs only the room of its
    largest neighbouring pair.
    """
    start, stop = gap
    capacity, taken = block
    if start == 0:
        return True
    if stop == capacity:
        return False
    return len(taken) % 2 == 0
