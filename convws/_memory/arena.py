"""The planner behind `convws.arena`. It sees only sizes and intervals."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import index

import numpy as np

from convws._core.geometry import ceil_div, round_up

# Counted in neighbours visited, not in seconds, so that every machine gives the same answer.
_MAX_WORK = 1_000_000
# Array elements visited by the skyline search, which is far cheaper for each.
_MAX_SKYLINE_WORK = 2_000_000_000
# Rankings tried side by side, to spread the cost of a NumPy call.
_POPULATION = 32


@dataclass(frozen=True)
class Placement:
    """The result of `place`.

    `offsets` has None where a buffer did not fit, `size` is the arena's size, and `lower_bound`
    is the peak of live bytes. `fragmented_bytes` sums the buffers left out although enough was
    free in total throughout their lifetimes.

    >>> convws.arena.place([(8, 0, 2), (4, 1, 3)], capacity=8).offsets
    (0, None)
    """

    offsets: tuple[int | None, ...]
    size: int
    lower_bound: int
    fragmented_bytes: int


def place(
    buffers: Iterable[tuple[int, int, int]], capacity: int | None = None, alignment: int = 1
) -> Placement:
    """Place `(nbytes, start, stop)` buffers so that no two live ones share a byte.

    Lifetimes are half-open, and offsets are multiples of `alignment`. Buffers that do not fit
    `capacity` are left out. One with no bytes or no lifetime takes no room, at offset 0.

    >>> convws.arena.place([(8, 0, 2), (4, 1, 3), (8, 2, 4)]).size
    12
    """
    alignment = _integer("alignment", alignment, 1)
    if capacity is not None:
        capacity = _integer("capacity", capacity, 0)
    if not np.iterable(buffers):
        raise TypeError(f"buffers must be a list of (nbytes, start, stop), got {buffers!r}")
    given = [_buffer(number, buffer) for number, buffer in enumerate(buffers)]
    nonempty = [i for i, (nbytes, start, stop) in enumerate(given) if nbytes and start < stop]
    arena = _ArenaSearch([given[i] for i in nonempty], alignment)
    found = arena.search(None)
    if capacity is not None and arena.height(found) > capacity:
        found = arena.search(capacity)
    offsets: list[int | None] = [0] * len(given)
    for i, offset in zip(nonempty, found):
        offsets[i] = offset
    return Placement(
        tuple(offsets),
        arena.height(found),
        arena.lower_bound,
        arena.fragmented(found, capacity or 0),
    )


def _integer(name: str, value: int, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return index(value)


def _buffer(number: int, buffer: tuple[int, int, int]) -> tuple[int, int, int]:
    name = f"buffer {number}"
    try:
        nbytes, start, stop = buffer
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be (nbytes, start, stop), got {buffer!r}") from None
    start = _integer(f"start of {name}", start)
    return _integer(f"nbytes of {name}", nbytes, 0), start, _integer(f"stop of {name}", stop, start)


class _ArenaSearch:
    """Buffers that all take room, and the search for a good order to place them in."""

    def __init__(self, buffers: list[tuple[int, int, int]], alignment: int) -> None:
        times = sorted({time for buffer in buffers for time in buffer[1:]})
        rank = {time: i for i, time in enumerate(times)}
        self.sizes = [nbytes for nbytes, _, _ in buffers]
        self.padded = [round_up(nbytes, alignment) for nbytes in self.sizes]
        self.lifetimes = [slice(rank[start], rank[stop]) for _, start, stop in buffers]
        starts = np.array([lifetime.start for lifetime in self.lifetimes])
        stops = np.array([lifetime.stop for lifetime in self.lifetimes])
        self.neighbours = [
            np.flatnonzero((starts < own.stop) & (stops > own.start)) for own in self.lifetimes
        ]
        self.lower_bound = max(self.live_bytes(self.sizes), default=0)
        # Padding can put the lower bound out of reach, so the search aims here.
        self.target = max(self.live_bytes(self.padded), default=0)

    def live_bytes(self, sizes: list[int]) -> list[int]:
        changes = np.zeros(2 * len(sizes), object)
        for nbytes, lifetime in zip(sizes, self.lifetimes):
            changes[lifetime.start] += nbytes
            changes[lifetime.stop] -= nbytes
        return list(changes.cumsum())

    def height(self, offsets: list[int | None]) -> int:
        return max((at + n for at, n in zip(offsets, self.sizes) if at is not None), default=0)

    def fragmented(self, offsets: list[int | None], capacity: int) -> int:
        live = self.live_bytes([0 if at is None else n for at, n in zip(offsets, self.sizes)])
        return sum(
            nbytes
            for at, nbytes, lifetime in zip(offsets, self.sizes, self.lifetimes)
            if at is None and max(live[lifetime]) + nbytes <= capacity
        )

    def first_fit(self, order: list[int], capacity: int | None) -> list[int | None]:
        offsets: list[int | None] = [None] * len(order)
        spans: list[tuple[int, int] | None] = [None] * len(order)
        for i in order:
            at, nbytes = 0, self.sizes[i]
            for low, high in sorted(filter(None, [spans[j] for j in self.neighbours[i].tolist()])):
                if at + nbytes <= low:
                    break
                if high > at:
                    at = high
            if capacity is None or at + nbytes <= capacity:
                offsets[i], spans[i] = at, (at, at + self.padded[i])
        return offsets

    def search(self, capacity: int | None) -> list[int | None]:
        """Start largest first, and keep promoting the buffers that stick out or are left out."""
        count = len(self.sizes)
        work = sum(len(others) + 8 for others in self.neighbours) + 1
        rounds = min(30, _MAX_WORK // work)
        enough = self.target + (self.target // 100 if count > 8 else 0) if capacity is None else 0
        generator = random.Random(0)
        order = sorted(range(count), key=lambda i: -self.sizes[i])
        best: tuple[int, list[int | None]] | None = None
        for _ in range(rounds + 1):
            offsets = self.first_fit(order, capacity)
            if capacity is None:
                cost = self.height(offsets)
            else:
                cost = sum(n for at, n in zip(offsets, self.sizes) if at is None)
            if best is None or cost < best[0]:
                best = cost, offsets
            if cost <= enough:
                break
            position = {i: float(p) for p, i in enumerate(order)}
            for i, at in enumerate(offsets):
                if at is None or (capacity is None and at + self.sizes[i] > enough):
                    position[i] *= generator.random()
            order.sort(key=position.__getitem__)
        assert best is not None
        # Within 4%, the little left to gain is not worth the long search.
        enough = self.target + self.target // 25
        if capacity is None and best[0] > enough:
            for order in self.skyline_orders():
                offsets = self.first_fit(order, None)
                if self.height(offsets) < best[0]:
                    best = self.height(offsets), offsets
                if best[0] <= enough:
                    break
        return best[1]

    def skyline_orders(self) -> Iterator[list[int]]:
        """Yield ever better orders that fill the arena from the bottom up.

        The buffer that can lie lowest goes next. A ranking breaks the ties, and is evolved.
        """
        count = len(self.sizes)
        rounds = min(count**2 // 40 + 4, _MAX_SKYLINE_WORK // (_POPULATION * count * (count + 200)))
        if not rounds:
            return
        # A key is floor * count + rank in 32 bits. Sizes are rounded: only the order is kept.
        unit = max(math.gcd(*self.padded), sum(self.padded) * count // 2**30 + 1)
        sizes = np.array([ceil_div(n, unit) * count for n in self.padded], np.int32)
        target = self.target // unit * count
        overlap = np.zeros((count, count), np.int32)
        for i, others in enumerate(self.neighbours):
            overlap[i, others] = 1
        lengths = np.array([lifetime.stop - lifetime.start for lifetime in self.lifetimes])
        generator = np.random.default_rng(0)
        rows = np.arange(_POPULATION)
        shape = (_POPULATION, count)
        scores = -(lengths + generator.random((_POPULATION, 1)) * lengths * sizes / sizes.mean())
        lowest, parent_cost = math.inf, math.inf
        for _ in range(rounds):
            ranks = scores.argsort(kind="stable").argsort().astype(np.int32)
            keys, tops = ranks.copy(), np.empty(shape, np.int64)
            for _ in range(count):
                chosen = keys.argmin(1)
                top = keys[rows, chosen] // count * count + sizes[chosen]
                tops[rows, chosen] = top
                raised = overlap[chosen]
                raised *= top[:, None]
                raised += ranks
                np.maximum(keys, raised, out=keys)
                keys[rows, chosen] = 2**31 - 1
            heights = tops.max(1)
            if heights.min() < lowest:
                lowest = heights.min()
                yield (tops[heights.argmin()] - sizes).argsort(kind="stable").tolist()
            # Most changes leave the height as it is, so score all that lies above the target.
            excess = np.maximum(tops - target, 0) // count
            costs = (excess**2 * lengths.astype(float)).sum(1)
            winner = costs.argmin()
            if costs[winner] <= parent_cost:
                parent, parent_cost, high = ranks[winner], costs[winner], excess[winner] > 0
            # A slowly rising threshold lets the search leave a local minimum.
            parent_cost *= 1.02
            extra = np.where(high, 3 / (high.sum() + 1), 0)
            chance = generator.random((_POPULATION, 1)) * (4 / count + extra)
            moved = generator.random(shape) < chance
            scores = np.where(
                moved, generator.random(shape) * np.where(high, parent, count), parent
            )
