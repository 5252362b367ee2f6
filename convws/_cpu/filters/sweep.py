"""The kernel that takes tiles of an array through the sums of one or more passes.

for line of tiles:                                          a task
    for tile of the line:                                   several only in place
        pack its window, and only then store the previous tile
        for sum:                                            from block to block
            for patch of vectors:                           the last overlaps the one before
                for tap: accumulate

All blocks have the window's pitches, so a tap is one offset. A sum within rows takes flat patches
along each row. A sum over several rows takes tall, narrow patches down each column, so that its
taps stay in L1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convws._args.dtypes import FLOAT64
from convws._core.geometry import DType
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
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
from convws._cpu.jit.team import is_halted
from convws._cpu.pack.grid import MAX_AXES, Split, TaskGrid, TaskTile, blocks, find_tile
from convws._cpu.pack.window import Window, copy, list_copies
from convws._cpu.scratch import PerThread, locate

PATCH_VECTORS = 8  # enough sums at once to hide the latency of each
_TALL_ROWS = 4


class SumJob(NamedTuple):
    """Tap `t` has its weight in operand `weights`, and its offset among the blocks in `offsets`."""

    first: int
    pairs: int  # the first tap that is half of a pair
    stop: int
    divisor: float
    ends_pass: int
    rounds: int  # whether to round to the result's dtype, as a store between passes would
    halos: Sequence[int]
    along: int  # the axis from one row to the next
    spans_rows: int  # whether its taps lie in several of those rows
    target: int


class SweepJob(NamedTuple):
    lines: TaskGrid
    cut_axis: int
    cut: Split  # a line's tiles, along `cut_axis`
    pitches: Sequence[int]
    row_axis: int  # this axis and the later ones form one row, gaps included
    channels: int
    source: Window
    result: Window
    fill: float
    window_bytes: int
    sums: Sequence[SumJob]
    held: int  # the block for the result of a line's first tile, if that is stored last; else 0
    blocks: PerThread
    copy_list: PerThread


class _Operands(NamedTuple):
    workspace: int
    x: int
    y: int
    weights: int
    offsets: int
    halt: int


class _SumPlane(NamedTuple):
    corner: int
    rows: int
    pitch: int
    length: int  # elements in a row
    target: int  # bytes from an element of block 0 to its sum


def _patch(kind: Vector, result: DType, rows: int, columns: int) -> Callable[..., None]:
    """Return a function that sums `rows x columns` vectors. A lone vector has `count` lanes."""
    size, lanes, stored = kind.element.itemsize, kind.lanes, Vector(result, kind.lanes)
    vectors, truncates = rows * columns, result.kind != "f"
    step, is_whole = size * lanes, vectors > 1

    @helper
    def read(row: int, column: int, count: int) -> Lanes:
        return load(kind, row + column * step) if is_whole else load_some(kind, row, count, 1)

    @helper
    def patch(total: SumJob, operands: _Operands, at: int, to: int, pitch: int, count: int) -> None:
        sums = registers(kind, vectors)
        offsets, weights = table_at(operands.offsets), operands.weights
        count = lanes if is_whole else count
        for v in range(vectors):
            sums[v] = zeros(kind)
            unroll()
        for tap in range(total.first, total.pairs):
            weight, source = broadcast(kind, weights + tap * size), at + offsets[tap]
            for v in range(vectors):
                if v % columns == 0:
                    source = opaque(source + pitch if v else source)
                sums[v] = sums[v] + read(source, v % columns, count) * weight
                unroll()
        for tap in range(total.pairs, total.stop, 2):
            weight, left = broadcast(kind, weights + tap * size), at + offsets[tap]
            sign, right = broadcast(kind, weights + (tap + 1) * size), at + offsets[tap + 1]
            for v in range(vectors):
                if v % columns == 0:
                    left = opaque(left + pitch if v else left)
                    right = opaque(right + pitch if v else right)
                a, b = read(left, v % columns, count), read(right, v % columns, count)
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
            store_some(to + v // columns * pitch + v % columns * step, sums[v], count, 1)
            unroll()

    return patch


@kernel
def sweep(lanes: int, result: DType) -> Body:
    kind, size, span = Vector(FLOAT64, lanes), FLOAT64.itemsize, PATCH_VECTORS * lanes
    flat, single = _patch(kind, result, 1, PATCH_VECTORS), _patch(kind, result, 1, 1)
    tall = _patch(kind, result, _TALL_ROWS, PATCH_VECTORS // _TALL_ROWS)
    tall_span = span // _TALL_ROWS

    @helper
    def down_columns(total: SumJob, operands: _Operands, plane: _SumPlane) -> None:
        for start in range(0, plane.length, tall_span):
            if is_halted(operands.halt):
                return
            column = plane.corner + min(start, plane.length - tall_span) * size
            for row in range(0, plane.rows, _TALL_ROWS):
                at = column + min(row, plane.rows - _TALL_ROWS) * plane.pitch
                tall(total, operands, at, at + plane.target, plane.pitch, 0)

    @helper
    def along_rows(total: SumJob, operands: _Operands, plane: _SumPlane) -> None:
        for row in range(plane.rows):
            first, start = plane.corner + row * plane.pitch, 0
            while start < plane.length and not is_halted(operands.halt):
                if plane.length >= span and plane.length - start > 2 * lanes:
                    at = first + min(start, plane.length - span) * size
                    flat(total, operands, at, at + plane.target, 0, 0)
                    start += span
                else:
                    at = first + start * size
                    single(total, operands, at, at + plane.target, 0, plane.length - start)
                    start += lanes

    @helper
    def add_up(
        job: SweepJob, total: SumJob, operands: _Operands, tile: TaskTile, base: int, target: int
    ) -> None:
        length, planes = job.channels, 1
        for a in range(len(job.pitches)):
            extent = tile.extents[a] + total.halos[a]
            if a >= job.row_axis:
                length += (extent - 1) * job.pitches[a] // size
            elif a != total.along:
                planes *= extent
        rows, pitch = tile.extents[total.along] + total.halos[total.along], job.pitches[total.along]
        prefers_tall = total.spans_rows or length < span
        for index in range(planes):
            corner, rest = base, index
            for a in range(job.row_axis - 1, -1, -1):
                if a != total.along:
                    rest, place = divmod(rest, tile.extents[a] + total.halos[a])
                    corner += place * job.pitches[a]
            plane = _SumPlane(corner, rows, pitch, length, target)
            if prefers_tall and rows >= _TALL_ROWS and length >= tall_span:
                down_columns(total, operands, plane)
            else:
                along_rows(total, operands, plane)

    @helper
    def move(job: SweepJob, tile: TaskTile, turn: int) -> None:
        if job.cut.block:
            tile.starts[job.cut_axis] = turn * job.cut.block
            tile.extents[job.cut_axis] = min(job.cut.block, job.cut.size - turn * job.cut.block)

    def sweep(job: SweepJob, operands: _Operands, index: int, slot: int) -> None:
        base, table = locate(job.blocks, operands, slot), locate(job.copy_list, operands, slot)
        tile, last = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES)), len(job.sums) - 1
        find_tile(job.lines, index, tile)
        turns = blocks(job.cut.size, job.cut.block) if job.cut.block else 1
        # Each turn stores the previous tile. A held first tile is stored in an extra, last turn.
        first_store = 2 if job.held > 0 else 1
        for turn in range(turns + first_store):
            if turn < turns:
                move(job, tile, turn)
                where = list_copies(job.source, tile, table)
                if where.is_padded:
                    for at in range(0, job.window_bytes, size * lanes):
                        store(base + at, splat(kind, job.fill))
                copy(job.source, where, operands.x, 0, job.channels, base)
            if is_halted(operands.halt):
                return
            if turn >= first_store:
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
