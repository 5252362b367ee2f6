"""Cutting a grid of positions into boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import MAX_RANK, Shape, ceil_div, even_block
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.structs import Table

MAX_AXES = MAX_RANK + 1  # the batch is an axis too


class Grid(NamedTuple):
    sizes: Sequence[int]
    extents: Sequence[int]  # of a whole box

    @property
    def boxes(self) -> int:
        return math.prod(map(ceil_div, self.sizes, self.extents))


class Box(NamedTuple):
    """Where one box of a grid starts on each axis, and how far it reaches."""

    starts: Table
    extents: Table


@helper
def find_box(grid: Grid, index: int, box: Box) -> None:
    for axis in range(len(grid.sizes) - 1, -1, -1):
        size, extent = grid.sizes[axis], grid.extents[axis]
        index, place = divmod(index, (size + extent - 1) // extent)
        box.starts[axis] = place * extent
        box.extents[axis] = min(extent, size - place * extent)


@helper
def is_whole(grid: Grid, box: Box) -> bool:
    shortfall = 0
    for axis in range(len(grid.sizes)):
        shortfall += grid.extents[axis] - box.extents[axis]
    return shortfall == 0


def fit_extents(
    sizes: Sequence[int], halos: Sequence[int], positions: int, long_row: int = 1
) -> Shape:
    """A box of at most `positions`, filled from the last axis outwards.

    Outer axes are left four times their halo, so that few cells are staged twice, unless that
    would make rows shorter than `long_row`.
    """
    wanted = [min(size, max(1, 4 * halo)) for size, halo in zip(sizes, halos, strict=True)]
    extents: list[int] = []
    for axis in reversed(range(len(sizes))):
        least = max(wanted[axis], 1 if extents else long_row)
        most = min(positions, max(least, positions // math.prod(wanted[:axis])))
        extents.insert(0, even_block(sizes[axis], most))
        positions //= extents[0]
    return tuple(extents)
