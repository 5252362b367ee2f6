"""Arithmetic on regions, which have a range of cells on each axis."""

import itertools
from collections.abc import Callable, Iterator

from convws._core.geometry import Shape, ceil_div
from convws._core.regions import Region


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def inputs_of(region: Region, kernel: Shape) -> Region:
    return tuple(range(cells.start - k + 1, cells.stop) for cells, k in zip(region, kernel))


def overlap(first: Region, second: Region) -> Region:
    starts = [max(a.start, b.start) for a, b in zip(first, second)]
    return tuple(range(s, max(s, min(a.stop, b.stop))) for s, a, b in zip(starts, first, second))


def shifted(region: Region, origin: Region) -> Region:
    """Counted from the corner of `origin`."""
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(region, origin))


def tiles(region: Region, shape: Shape) -> Iterator[Region]:
    cuts = ([cells[i : i + n] for i in range(0, len(cells), n)] for cells, n in zip(region, shape))
    return itertools.product(*cuts)


def halved(shape: Shape, is_small: Callable[[Shape], bool]) -> Shape:
    """Halve the longest axis until the shape is small."""
    while not is_small(shape):
        axis = shape.index(max(shape))
        shape = (*shape[:axis], ceil_div(shape[axis], 2), *shape[axis + 1 :])
    return shape
