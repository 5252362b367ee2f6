"""How a product is partitioned among blocks of threads.

A plan touches no GPU, so the choice is made for a nominal large GPU. The constants come from
instruction counts, not from timings.
"""

from typing import Any, NamedTuple

import numba

from convws._core.geometry import DType, ceil_div
from convws._cuda.schedule import Kernel, Launch

SIMULATED = bool(numba.config.ENABLE_CUDASIM)

DEPTH = 8  # the depth of the panels that a block multiplies between two barriers
QUAD = 4  # the float32 values of one 16-byte load, and the sums of a thread in the untiled kernels

# The simulator starts a Python thread for each CUDA thread, so it gets a very small GPU.
THREADS = 2 if SIMULATED else 256  # threads in a block, in all kernels but the tiled product
MULTIPROCESSORS = 1 if SIMULATED else 128
BUSY_THREADS = 16 if SIMULATED else 512  # threads that hide a multiprocessor's load latency
ISSUING_THREADS = 128  # one warp for each of its schedulers
MOST_LOOPING_BLOCKS = 2 if SIMULATED else 4096  # beyond this, threads take several items

MOST_PARTS = 256  # one thread adds the partial sums of a weight
FEWEST_STEPS = 2 if SIMULATED else 16  # a shorter partial sum costs more to store than to make
MOST_UNTILED_ROWS = 4  # so few rows would leave seven eighths of the smallest tile idle

STENCILS = tuple((taps, stride) for taps in (3, 5, 7) for stride in (1, 2))
STENCIL_ROWS = 8  # rows in one thread: more would save few loads, and be idle on small maps


def for_items(kernel: Kernel, items: int, args: tuple[Any, ...], phases: int = 1) -> Launch:
    """A launch of a kernel whose threads loop over its items."""
    blocks = min(ceil_div(items, THREADS), MOST_LOOPING_BLOCKS)
    return Launch(kernel, (blocks, phases), THREADS, args)


class BlockTile(NamedTuple):
    """The part of a product that one block computes, and the part of that in one thread."""

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @property
    def instructions(self) -> int:
        """Roughly what a block issues for one step of depth: products, then loads and addresses."""
        shared_loads = self.threads * (self.thread_rows + self.thread_columns) // QUAD
        addressing = 5 * self.rows + 10 * self.columns + 5 * self.threads
        return self.rows * self.columns + shared_loads + addressing


LARGE = BlockTile(128, 128, 8, 8)
_SMALLER = (BlockTile(64, 64, 4, 4), BlockTile(32, 32, 4, 4))


def tiles_for(dtype: DType) -> tuple[BlockTile, ...]:
    if SIMULATED:
        return (BlockTile(8, 16, 4, 4),)
    # 64 float64 sums and their operands would take nearly all of a thread's registers.
    return (LARGE, BlockTile(64, 128, 8, 8), *_SMALLER) if dtype.itemsize == 4 else _SMALLER


class Partition(NamedTuple):
    tile: BlockTile | None  # None for the untiled kernels
    blocks: int  # thread blocks for each part
    parts: int  # the partial sums that the depth is cut into


def partition(
    dtype: DType, groups: int, rows: int, columns: int, depth: int, most_parts: int = 1
) -> Partition:
    """The quickest way to compute `groups` products of `rows` by `depth` by `columns`."""

    def parts(blocks: int, threads: int, step: int) -> int:
        filling = MULTIPROCESSORS * BUSY_THREADS // (blocks * threads)
        return max(1, min(filling, depth // (step * FEWEST_STEPS), most_parts))

    def timed(tile: BlockTile) -> tuple[float, Partition]:
        blocks = groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        cut = parts(blocks, tile.threads, DEPTH)
        # Fewer warps than a multiprocessor has schedulers finish no sooner.
        turns = max(ceil_div(blocks * cut, MULTIPROCESSORS), ISSUING_THREADS / tile.threads)
        return turns * tile.instructions / cut, Partition(tile, blocks, cut)

    if rows <= MOST_UNTILED_ROWS or depth == 0:
        blocks = groups * rows * ceil_div(columns, QUAD)
        return Partition(None, blocks, parts(blocks, THREADS, THREADS))
    return min(map(timed, tiles_for(dtype)))[1]
