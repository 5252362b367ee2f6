"""A convolution's weight gradient, from the same staged blocks as the implicit forward pass.

Operand `x` is the input, `y` the output's gradient, and `w` the contiguous result, which is added
to. A task owns a block of the result and adds boxes of positions to it in order. Where the result
is too small to share out, the boxes are also dealt to several *partial sums*, which are added up in
order at the end. Boxes and partial sums depend on the shapes and the budget but not on the threads,
and so neither do the bits.
"""

import functools
import math
from typing import NamedTuple

from convws._core.geometry import DType, Problem, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine as target
from convws._cpu.jit.compiler import Body, Kernel, kernel
from convws._cpu.jit.simd import Vector, load, store
from convws._cpu.jit.structs import call, local_table, table_at
from convws._cpu.jit.team import Operands
from convws._cpu.launch import PART_CYCLES, TASK_CYCLES, Launch
from convws._cpu.micro.dots import Dots, dots_for
from convws._cpu.pack.grid import MAX_AXES, Box, Grid, find_box, is_whole
from convws._cpu.pack.staging import (
    CYCLES_PER_BYTE,
    Positions,
    Staging,
    count_columns,
    endless,
    flatten_pointwise,
)
from convws._cpu.pack.taps import Taps, list_taps
from convws._cpu.pack.window import Window, clear, move, plot_route
from convws._cpu.schedule import Schedule, busiest, covers_all, in_turn, no_floors, single
from convws._cpu.scratch import INDEX, Scratch, Slab, locate, threads_that_fit

_ROWS, _STAGED_BYTES = 64, 96 * 1024  # the gradient's rows and the input stay in a 512 KiB L2
# A tile's rows of the gradient stay in L1, yet are long enough to hide adding up their lanes.
_ROW_BYTES, _THIN_ROW_BYTES = 3584, 16384
_PARTIAL_BYTES, _MOST_PARTIALS = 1024 * 1024, 64
_SUM_BYTES = 16 * 1024  # of the result, for each task that adds up partial sums

refusal, floors = covers_all, no_floors


class _Job(NamedTuple):
    grid: Grid
    boxes: int
    box_block: int  # boxes that one task adds
    partials: int
    source: Window
    gradient: Window
    taps: Taps
    dots: Kernel
    item_size: int
    groups: int
    group_block: int
    rows: int
    row_block: int
    channels: int
    channel_block: int  # of one task
    staged_channels: int  # at a time
    kernel_size: int
    result_bytes: int  # partial sums of this size begin the workspace
    tables: Slab
    staged: Slab
    gradients: Slab


@kernel
def _correlate_boxes() -> Body:
    def correlate_boxes(job: _Job, operands: Operands, index: int, slot: int) -> None:
        index, channel_index = divmod(index, -(-job.channels // job.channel_block))
        index, row_index = divmod(index, -(-job.rows // job.row_block))
        index, group_index = divmod(index, -(-job.groups // job.group_block))
        wave, partial = divmod(index, job.partials)
        first_group = group_index * job.group_block
        first_channel = channel_index * job.channel_block
        channel_stop = min(first_channel + job.channel_block, job.channels)
        rows = min(job.row_block, job.rows - row_index * job.row_block)
        tap_bytes = job.kernel_size * job.item_size
        result = operands.w
        if job.partials > 1:
            result = operands.workspace + partial * job.result_bytes

        staged = locate(job.staged, operands, slot)
        gradients = locate(job.gradients, operands, slot)
        tables = locate(job.tables, operands, slot)
        offsets = tables + job.source.table_bytes + job.gradient.table_bytes
        list_taps(job.taps, job.staged_channels, table_at(offsets))
        box, was_whole = Box(local_table(MAX_AXES), local_table(MAX_AXES)), False

        for turn in range(wave * job.box_block, (wave + 1) * job.box_block):
            if turn * job.partials + partial >= job.boxes:
                break
            find_box(job.grid, turn * job.partials + partial, box)
            columns, last = count_columns(job.source, box), len(job.grid.sizes) - 1
            source = plot_route(job.source, box, tables)
            gradient = plot_route(job.gradient, box, tables + job.source.table_bytes)
            clear(staged, job.staged_channels * job.source.channel_pitch)
            if not (was_whole and is_whole(job.grid, box)):  # the junk columns may have moved
                clear(gradients, rows * job.gradient.channel_pitch)
            was_whole = is_whole(job.grid, box)
            for group in range(first_group, min(first_group + job.group_block, job.groups)):
                row = group * job.rows + row_index * job.row_block
                move(job.gradient, gradient, operands.y, row, rows, gradients)
                for channel in range(first_channel, channel_stop, job.staged_channels):
                    channels = min(job.staged_channels, channel_stop - channel)
                    first = group * job.channels + channel
                    move(job.source, source, operands.x, first, channels, staged)
                    dots = Dots(
                        rows,
                        columns,
                        channels * job.kernel_size,
                        gradients,
                        job.gradient.channel_pitch,
                        staged,
                        offsets,
                        result + (row * job.channels + channel) * tap_bytes,
                        job.channels * tap_bytes,
                        int(job.partials > 1 and turn == 0),
                        gradient.table,
                        gradient.rows,
                        box.extents[last],
                    )
                    call(job.dots, dots)

    return correlate_boxes


class _Partials(NamedTuple):
    number: int
    nbytes: int


@kernel
def _add_partials(dtype: DType) -> Body:
    cell, size = Vector(dtype, 1), dtype.itemsize

    def add_partials(partials: _Partials, operands: Operands, index: int, slot: int) -> None:
        start, result = index * _SUM_BYTES, operands.w
        for partial in range(partials.number):
            source = operands.workspace + partial * partials.nbytes
            for at in range(start, min(start + _SUM_BYTES, partials.nbytes), size):
                store(result + at, load(cell, result + at) + load(cell, source + at))

    return add_partials


def add_partials(dtype: DType, number: int, nbytes: int, scratch: Scratch) -> Schedule:
    """Adds the partial sums that begin `scratch` to operand `w`, in order."""
    launch = Launch(
        _add_partials(dtype),
        _Partials(number, nbytes),
        operands=("w",),
        tasks=ceil_div(nbytes, _SUM_BYTES),
        scratch=scratch,
        cycles=number * nbytes / dtype.itemsize,
    )
    return single(launch)


class _Blocks:
    """What one thread holds at a time."""

    def __init__(
        self, positions: Positions, most_positions: int, most_rows: int, staged_bytes: int
    ) -> None:
        self.problem = problem = positions.problem
        geometry, size = problem.geometry, problem.dtype.itemsize
        self.lanes = target.current.lanes(problem.dtype)
        self.dots, self.tile_rows, self.tile_taps = dots_for(problem.dtype, geometry.group_outputs)
        self.rows = min(geometry.group_outputs, most_rows)
        if staged_bytes:
            extents = positions.box_of(most_positions, 32 * self.lanes)
            reaches = positions.fastest(extents, geometry.taps * self.rows / (2 * self.lanes))
        else:
            extents = positions.part_of_a_row(most_positions)
            reaches = positions.smallest(extents)
        # The last vector must not read a neighbouring channel, which depends on the threads.
        self.staging = Staging(positions, extents, reaches, slack=self.lanes * size)
        self.grid = Grid(positions.sizes, extents)
        self.source = self.staging.input_window()
        row_bytes = round_up(self.staging.columns * size, ALIGNMENT)
        self.gradient = self.staging.output_window("load", row_bytes)
        channels = max(1, staged_bytes // self.staging.channel_pitch)
        whole_tiles = self.tile_taps // math.gcd(self.tile_taps, geometry.taps)
        self.channels = min(geometry.group_inputs, channels - channels % whole_tiles or channels)

    def reserve(self, scratch: Scratch) -> tuple[Slab, Slab, Slab]:
        dtype, depth = self.problem.dtype, self.channels * self.problem.geometry.taps
        tables = self.source.table_bytes + self.gradient.table_bytes + 8 * depth
        return (
            scratch.per_thread("offsets", tables, INDEX),
            scratch.per_thread("input block", self.channels * self.source.channel_pitch, dtype),
            scratch.per_thread("gradient block", self.rows * self.gradient.channel_pitch, dtype),
        )

    @property
    def nbytes(self) -> int:
        scratch = Scratch(1)
        self.reserve(scratch)
        return scratch.nbytes

    def cycles(self, rows: int, channels: int) -> float:
        """To add one box to a block of the result."""
        size, columns = self.problem.dtype.itemsize, self.staging.columns
        tiles = ceil_div(rows, self.tile_rows) * ceil_div(
            channels * self.problem.geometry.taps, self.tile_taps
        )
        step = max(0.55 * self.tile_rows * self.tile_taps, 0.8 * (self.tile_rows + self.tile_taps))
        moves = channels * self.staging.load_cycles() + 2 * rows * columns * size * CYCLES_PER_BYTE
        return tiles * (step * columns / self.lanes + 60) + moves + 100


def _least_blocks(positions: Positions) -> _Blocks:
    columns = 16 * target.current.lanes(positions.problem.dtype)
    return _Blocks(positions, columns, target.current.dot_tile[0], staged_bytes=0)


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    """Enough for an input of any size, and for this one: a narrow axis is staged another way."""
    problems = endless(problem), flatten_pointwise(problem)
    return max(_least_blocks(Positions(each)).nbytes for each in problems)


def _fit_blocks(positions: Positions, share: float) -> _Blocks:
    geometry, size = positions.problem.geometry, positions.problem.dtype.itemsize
    row_bytes = _ROW_BYTES if geometry.group_outputs > 1 else _THIN_ROW_BYTES
    for scale in (1, 2, 3, 4, 6):  # the rows, the positions and the staged input shrink together
        rows = round_up(_ROWS // scale, target.current.dot_tile[0])
        blocks = _Blocks(positions, row_bytes // size // scale, rows, _STAGED_BYTES // scale**2)
        if blocks.nbytes <= share:
            return blocks
    return _least_blocks(positions)


def _share_out(blocks: _Blocks, partials: int, threads: int) -> tuple[int, int, int]:
    """The groups, rows and channels of a task: as many as keep the threads evenly busy."""
    geometry = blocks.problem.geometry
    whole = [geometry.groups, geometry.group_outputs, geometry.group_inputs]
    block = [geometry.groups, blocks.rows, geometry.group_inputs]
    while True:
        groups, rows, channels = block
        tasks = partials * math.prod(map(ceil_div, whole, block))
        box_cycles = groups * blocks.cycles(rows, channels)
        is_even = threads == 1 or (tasks >= 4 * threads and busiest(threads, tasks, threads) < 1.1)
        is_small = box_cycles * blocks.grid.boxes / partials < 2 * TASK_CYCLES
        if box_cycles < PART_CYCLES / 2 and (is_even or is_small):
            return groups, rows, channels
        if groups > 1:
            block[0] = ceil_div(groups, 2)
        elif channels > 1 and (channels * geometry.taps > 2 * rows or rows <= blocks.tile_rows):
            block[2] = ceil_div(channels, 2)
        elif rows > blocks.tile_rows:
            block[1] = round_up(ceil_div(rows, 2), blocks.tile_rows)
        else:
            return groups, rows, channels


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    minimum, problem = minimum_bytes(problem), flatten_pointwise(problem)
    geometry, dtype, positions = problem.geometry, problem.dtype, Positions(problem)
    blocks = _fit_blocks(positions, budget / 2) if budget > minimum else _least_blocks(positions)
    boxes, result_bytes = blocks.grid.boxes, math.prod(geometry.weight_shape) * dtype.itemsize
    room = min(_PARTIAL_BYTES, budget / 4, budget - 2 * blocks.nbytes - ALIGNMENT)
    most_partials = min(room / result_bytes, _MOST_PARTIALS / geometry.groups)
    partials = ceil_div(boxes, even_block(boxes, ceil_div(boxes, max(1, int(most_partials)))))

    scratch = Scratch(threads)
    shape = (partials, *geometry.weight_shape) if partials > 1 else (0,)
    scratch.shared("partial sums", shape, dtype)
    threads = threads_that_fit(threads, budget - scratch.nbytes, blocks.nbytes)
    groups, rows, channels = _share_out(blocks, partials, threads)
    wave = partials * ceil_div(geometry.groups, groups) * ceil_div(geometry.group_outputs, rows)
    wave *= ceil_div(geometry.group_inputs, channels)
    scratch.threads = threads = min(threads, wave)

    turns, box_cycles = ceil_div(boxes, partials), groups * blocks.cycles(rows, channels)
    box_block = even_block(turns, int(PART_CYCLES / 2 / box_cycles))
    job = _Job(
        blocks.grid,
        boxes,
        box_block,
        partials,
        blocks.source,
        blocks.gradient,
        blocks.staging.taps(),
        blocks.dots,
        dtype.itemsize,
        geometry.groups,
        groups,
        geometry.group_outputs,
        rows,
        geometry.group_inputs,
        channels,
        min(channels, blocks.channels),
        geometry.taps,
        result_bytes,
        *blocks.reserve(scratch),
    )
    tasks, cycles = wave * ceil_div(turns, box_block), wave * turns * box_cycles
    launch = Launch(
        _correlate_boxes(),
        job,
        operands=("x", "w", "y"),
        tasks=tasks,
        scratch=scratch,
        cycles=cycles,
        wave=wave,
    )
    total = single(launch)
    if partials > 1:
        total = in_turn(total, add_partials(dtype, partials, result_bytes, scratch))
    samples = blocks.grid.extents[positions.batch_axis]
    return total._replace(batch_tile=samples, cycles=busiest(cycles, wave, threads))
