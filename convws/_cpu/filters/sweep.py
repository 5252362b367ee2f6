"""The kernel that takes tiles of an array through the sums of one or more passes.

for line of tiles:                                          a task
    for tile of the line:                                   several only in place
        pack its window, and only then store the previous tile
        for sum:                                            from block to block
            for strip of vectors along the rows:
                for row, along the axis that is summed:     so that the taps stay in L1
                    for tap: accumulate

All blocks have the window's pitches, so a tap is one offset.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convws._args.dtypes import FLOAT64
from convws._core.geometry import DType
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    broadcast,
    cast,
    load,
    load_some,
    multiply_add,
    registers,
    splat,
    store,
    store_some,
    truncated,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, table_at
from convws._cpu.jit.team import Operands, is_halted
from convws._cpu.pack.grid import MAX_AXES, Grid, Split, Tile, blocks, find_tile
from convws._cpu.pack.window import Window, copy, list_copies
from convws._cpu.scratch import PerThread, locate

STRIP_VECTORS = 8  # enough sums at once to hide the latency of each


class SumJob(NamedTuple):
    """Tap `t` has its weight in operand `w`, and its offset among the blocks in `packed`."""

    first: int
    pairs: int  # the first tap that is half of a pair
    stop: int
    divisor: float
    ends_pass: int
    rounds: int  # as storing it would, for the next pass to read
    halos: Sequence[int]
    along: int
    target: int


class SweepJob(NamedTuple):
    lines: Grid
    cut_axis: int
    cut: Split  # of a line into tiles, along that axis
    pitches: Sequence[int]
    row_axis: int  # the axes from this one on are taken for one row, with the gaps between them
    channels: int
    source: Window
    result: Window
    fill: float
    window_bytes: int
    sums: Sequence[SumJob]
    held: int  # the block for the result of a line's first tile, if that is stored last; else 0
    blocks: PerThread
    copy_list: PerThread


def _strip(kind: Vector, result: DType, vectors: int) -> Callable[..., None]:
    """Return a function that computes so many vectors; or one, of which `count` lanes exist."""
    size, lanes, stored = kind.element.itemsize, kind.lanes, Vector(result, kind.lanes)
    step, is_whole, truncates = size * lanes, vectors > 1, result.kind != "f"

    @helper
    def strip(total: SumJob, operands: Operands, at: int, to: int, count: int) -> None:
        sums, offsets = registers(kind, vectors), table_at(operands.packed)
        count = lanes if is_whole else count
        for v in range(vectors):
            sums[v] = zeros(kind)
            unroll()
        for tap in range(total.first, total.pairs):
            weight, source = broadcast(kind, operands.w + tap * size), opaque(at + offsets[tap])
            for v in range(vectors):
                x = load(kind, source + v * step) if is_whole else load_some(kind, source, count, 1)
                sums[v] = sums[v] + x * weight
                unroll()
        for tap in range(total.pairs, total.stop, 2):
            weight = broadcast(kind, operands.w + tap * size)
            sign = broadcast(kind, operands.w + (tap + 1) * size)
            left, right = opaque(at + offsets[tap]), opaque(at + offsets[tap + 1])
            for v in range(vectors):
                a = load(kind, left + v * step) if is_whole else load_some(kind, left, count, 1)
                b = load(kind, right + v * step) if is_whole else load_some(kind, right, count, 1)
                sums[v] = sums[v] + multiply_add(b, sign, a) * weight
                unroll()
        if total.divisor != 1:
            for v in range(vectors):
                sums[v] = sums[v] / splat(kind, total.divisor)
                unroll()
        if truncates and total.ends_pass:
            for v in range(vectors):
                sums[v] = truncated(sums[v])
                unroll()
        if total.rounds:
            for v in range(vectors):
                sums[v] = cast(kind, cast(stored, sums[v]))
                unroll()
        for v in range(vectors):
            store_some(to + v * step, sums[v], count, 1)
            unroll()

    return strip


@kernel
def sweep(lanes: int, result: DType) -> Body:
    kind, size, span = Vector(FLOAT64, lanes), FLOAT64.itemsize, STRIP_VECTORS * lanes
    wide, narrow = _strip(kind, result, STRIP_VECTORS), _strip(kind, result, 1)

    @helper
    def add_up(
        job: SweepJob, total: SumJob, operands: Operands, tile: Tile, base: int, target: int
    ) -> None:
        length, planes = job.channels, 1
        for a in range(len(job.pitches)):
            extent = tile.extents[a] + total.halos[a]
            if a >= job.row_axis:
                length += (extent - 1) * job.pitches[a] // size
            elif a != total.along:
                planes *= extent
        rows, pitch = tile.extents[total.along] + total.halos[total.along], job.pitches[total.along]
        for plane in range(planes):
            corner, rest, start = base, plane, 0
            for a in range(job.row_axis - 1, -1, -1):
                if a != total.along:
                    rest, place = divmod(rest, tile.extents[a] + total.halos[a])
                    corner += place * job.pitches[a]
            while start < length and not is_halted(operands.halt):
                if length >= span and length - start > 2 * lanes:
                    start = min(start, length - span)  # a last strip overlaps the one before
                    for row in range(rows):
                        at = corner + row * pitch + start * size
                        wide(total, operands, at, opaque(at + target), 0)
                    start += span
                else:
                    for row in range(rows):
                        at = corner + row * pitch + start * size
                        narrow(total, operands, at, at + target, length - start)
                    start += lanes

    @helper
    def move(job: SweepJob, tile: Tile, turn: int) -> None:
        if job.cut.block:
            tile.starts[job.cut_axis] = turn * job.cut.block
            tile.extents[job.cut_axis] = min(job.cut.block, job.cut.size - turn * job.cut.block)

    def sweep(job: SweepJob, operands: Operands, index: int, slot: int) -> None:
        base, table = locate(job.blocks, operands, slot), locate(job.copy_list, operands, slot)
        tile, last = Tile(local_table(MAX_AXES), local_table(MAX_AXES)), len(job.sums) - 1
        find_tile(job.lines, index, tile)
        turns = blocks(job.cut.size, job.cut.block) if job.cut.block else 1
        for turn in range(turns + 1 + (job.held > 0)):
            if turn < turns:
                move(job, tile, turn)
                where = list_copies(job.source, tile, table)
                if where.is_padded:
                    for at in range(0, job.window_bytes, size * lanes):
                        store(base + at, splat(kind, job.fill))
                copy(job.source, where, operands.x, 0, job.channels, base)
            if is_halted(operands.halt):
                return
            if turn > (job.held > 0):
                move(job, tile, turn - 1 if turn <= turns else 0)
                block = base + (job.sums[last].target if turn <= turns else job.held)
                where = list_copies(job.result, tile, table)
                copy(job.result, where, operands.y, 0, job.channels, block)
            if turn < turns:
                move(job, tile, turn)
                for s in range(last + 1):
                    is_held = job.held > 0 and turn == 0 and s == last
                    target = job.held if is_held else job.sums[s].target
                    add_up(job, job.sums[s], operands, tile, base, target)

    return sweep
