"""Cutting a grid of positions into the tiles that a kernel's tasks work on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import MAX_RANK, Shape, ceil_div, even_block
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.structs import Table, table_at

MAX_AXES = MAX_RANK + 3  # the batch is an axis too, and Winograd adds two of phases


class TaskGrid(NamedTuple):
    sizes: Sequence[int]
    extents: Sequence[int]  # the shape of a whole tile
    outermost: int = 0  # the axis that changes slowest from one tile to the next

    @property
    def tiles(self) -> int:
        return math.prod(map(ceil_div, self.sizes, self.extents))


class Split(NamedTuple):
    """A range of `size` items, cut into blocks of `block`."""

    size: int
    block: int
    repeats: int = 1  # tasks in a row that take the same block

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, self.block)


class TaskTile(NamedTuple):
    """Where one tile of a grid starts on each axis, and how far it reaches."""

    starts: Table
    extents: Table


@helper
def blocks(size: int, block: int) -> int:
    """Return `ceil_div(size, block)`, in a kernel."""
    return (size + block - 1) // block


@helper
def find_block(split: Split, index: int) -> tuple[int, int, int]:
    """Return what is left of a task's index, and the first item and the length of its block."""
    index, repeat = divmod(index, split.repeats)
    index, place = divmod(index, blocks(split.size, split.block))
    first = place * split.block
    return index * split.repeats + repeat, first, min(split.block, split.size - first)


@helper
def find_tile(grid: TaskGrid, index: int, tile: TaskTile) -> None:
    for level in range(len(grid.sizes) - 1, -1, -1):
        # Level 0 is the outermost axis, and the other axes follow in their order.
        axis = level - (level <= grid.outermost) if level else grid.outermost
        size, extent = grid.sizes[axis], grid.extents[axis]
        index, place = divmod(index, blocks(size, extent))
        tile.starts[axis] = place * extent
        tile.extents[axis] = min(extent, size - place * extent)


@helper
def is_whole(grid: TaskGrid, tile: TaskTile) -> bool:
    shortfall = 0
    for axis in range(len(grid.sizes)):
        shortfall += grid.extents[axis] - tile.extents[axis]
    return shortfall == 0


@helper
def list_positions(extents: Table, pitches: Sequence[int], table: int) -> int:
    """Fill a table with the offset of each position of a tile, and return how many there are."""
    offsets, last = table_at(table), len(pitches) - 1
    count, pitch = extents[last], pitches[last]
    for i in range(count):
        offsets[i] = i * pitch
    for axis in range(last - 1, -1, -1):
        for turn in range(1, extents[axis]):
            later, shift = table_at(table + 8 * turn * count), turn * pitches[axis]
            for i in range(count):
                later[i] = offsets[i] + shift
        count *= extents[axis]
    return int(count)


def fit_extents(
    sizes: Sequence[int], halos: Sequence[int], positions: int, long_row: int = 1
) -> Shape:
    """Return a tile of at most `positions`, filled from the last axis outwards.

    Each outer axis gets four times its halo, so that few elements are packed twice, unless that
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
