"""Choosing the size of a tile. A caller estimates each size, and takes the one that suits it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from convws._core.geometry import Shape, ceil_div, round_up

_SMALL_LOSS = 0.01  # added to each ratio of costs, so that among equals the larger saving wins


class TileEstimate(NamedTuple):
    extents: Shape
    nbytes: float
    cost: float  # summed over the tiles; infinite rules out this size and all below it


def ever_smaller(
    sizes: Shape,
    estimate: Callable[[Shape], TileEstimate],
    multiples: Iterable[Shape] = (),
    *,
    least: Sequence[int] = (),
    factor: float = 2,
    has_batch: bool = False,
) -> Iterator[TileEstimate]:
    """Yield the whole, and then tiles that each take less memory than the last.

    Each step shortens by about `factor` the axis that costs least for the memory that it saves. A
    batch goes first, since it has no halo. Extents keep to each of the `multiples` for as long as
    they can, and never go below `least`.
    """

    def shortened(tile: TileEstimate, axis: int, multiple: int) -> TileEstimate | None:
        size, extent, floor = sizes[axis], tile.extents[axis], least[axis] if least else 1
        while extent > max(multiple, floor):
            wanted = ceil_div(size, math.ceil(factor * ceil_div(size, extent)))
            shorter = min(round_up(wanted, multiple), (extent - 1) // multiple * multiple)
            extent = max(shorter, floor)
            smaller = estimate((*tile.extents[:axis], extent, *tile.extents[axis + 1 :]))
            if smaller.cost == math.inf:
                break
            if smaller.nbytes < tile.nbytes:
                return smaller
        return None

    def loss(smaller: TileEstimate) -> float:
        saving = 1 - smaller.nbytes / tile.nbytes
        return math.log(smaller.cost / tile.cost + _SMALL_LOSS) / saving

    yield (tile := estimate(sizes))
    for steps in multiples or [(1,) * len(sizes)]:
        while True:
            tries = (shortened(tile, axis, multiple) for axis, multiple in enumerate(steps))
            batch = next(tries, None) if has_batch else None
            if (smaller := batch or min(filter(None, tries), key=loss, default=None)) is None:
                break
            yield (tile := smaller)


def transfers(sizes: Shape, extents: Shape, overlaps: Sequence[float]) -> float:
    """Return how often an element is moved, if tiles reach this far into their neighbours."""
    cut = (1 + overlap / n for size, n, overlap in zip(sizes, extents, overlaps) if n < size)
    return math.prod(cut)


def largest_tile(sizes: Shape, fits: Callable[[Shape], bool]) -> Shape:
    """Return the first of ever smaller, roughly square tiles that fits. Some must."""

    def estimate(extents: Shape) -> TileEstimate:
        surface = sum(1 / max(extent, 1) for extent, size in zip(extents, sizes) if size > 1)
        return TileEstimate(extents, math.prod(extents), surface or 1)

    return next(filter(fits, (tile.extents for tile in ever_smaller(sizes, estimate))))


def count_tiles(sizes: Shape, extents: Shape) -> int:
    return math.prod(ceil_div(size, extent) for size, extent in zip(sizes, extents) if size)
