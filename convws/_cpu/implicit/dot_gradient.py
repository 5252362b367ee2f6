"""A convolution's weight gradient, from the same packed blocks as the implicit forward pass.

    for block of the result, and partial sum:                       a task
        for tile of positions and group:
            pack the output's gradient
            for block of input channels: pack them, and add their dot products with it

Operand `x` is the input, `y` the output's gradient, and `w` the contiguous result, which is added
to. A task owns a block of the result and adds tiles of positions to it in order. Where the result
is too small to share out, the tiles are also split among *partial sums*, which are added up in
order at the end. Tiles and partial sums depend on the shapes and the budget but not on the threads,
and so neither do the bits.
"""

import functools
import math
from typing import NamedTuple

from convws._core.geometry import Problem, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT, Buffer
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, kernel
from convws._cpu.jit.structs import call, local_table
from convws._cpu.launch import PART_CYCLES, TASK_CYCLES, Launch
from convws._cpu.micro.dots import Dots, dots_for
from convws._cpu.operands import ConvOperands, conv_operands
from convws._cpu.pack.blocks import (
    BlockLayout,
    Positions,
    count_columns,
    flatten_pointwise,
    worst_case,
)
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import (
    MAX_AXES,
    Split,
    TaskGrid,
    TaskTile,
    find_block,
    find_tile,
    is_whole,
)
from convws._cpu.pack.taps import Taps, list_taps
from convws._cpu.pack.window import Window, clear, copy, list_copies
from convws._cpu.partials import PARTIAL_BYTES, Partials, add_partials, result_of_span
from convws._cpu.schedule import Schedule, array_cycles, busiest, in_turn, single
from convws._cpu.scratch import (
    INDEX,
    PerThread,
    Scratch,
    aligned_total,
    locate,
    spread,
    threads_that_fit,
)

_ROWS, _PACKED_BYTES = 64, 96 * 1024  # the gradient's rows and the input stay in any L2
# A microkernel's rows of the gradient stay in L1, yet are long enough to hide their lane sums.
_ROW_BYTES, _THIN_ROW_BYTES = 3584, 16384
_MOST_PARTIALS = 64


class _DotsJob(NamedTuple):
    grid: TaskGrid
    tiles: int
    tile_block: int  # tiles that one task adds
    partials: Partials
    source: Window
    gradient: Window
    taps: Taps
    dots: Kernel
    item_size: int
    groups: Split
    outputs: Split  # a group's output channels, in blocks
    inputs: Split
    packed_channels: int  # input channels packed at a time
    kernel_size: int
    tables: PerThread
    packed: PerThread
    gradients: PerThread


@kernel
def _correlate_tiles() -> Body:
    def correlate_tiles(job: _DotsJob, operands: ConvOperands, index: int, slot: int) -> None:
        index, first_channel, task_channels = find_block(job.inputs, index)
        index, first_row, rows = find_block(job.outputs, index)
        index, first_group, groups = find_block(job.groups, index)
        partials = job.partials.number
        wave, partial = divmod(index, partials)
        channel_stop, tap_bytes = first_channel + task_channels, job.kernel_size * job.item_size
        result = result_of_span(job.partials, operands, partial)

        packed = locate(job.packed, operands, slot)
        gradients = locate(job.gradients, operands, slot)
        tables = locate(job.tables, operands, slot)
        offsets = tables + job.source.table_bytes + job.gradient.table_bytes
        list_taps(job.taps, job.packed_channels, offsets)
        tile, was_whole = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES)), False

        for turn in range(wave * job.tile_block, (wave + 1) * job.tile_block):
            if turn * partials + partial >= job.tiles:
                break
            find_tile(job.grid, turn * partials + partial, tile)
            columns = count_columns(job.source, tile)
            source = list_copies(job.source, tile, tables)
            gradient = list_copies(job.gradient, tile, tables + job.source.table_bytes)
            clear(packed, job.packed_channels * job.source.channel_pitch)
            if not (was_whole and is_whole(job.grid, tile)):  # the padding lanes may have moved
                clear(gradients, rows * job.gradient.channel_pitch)
            was_whole = is_whole(job.grid, tile)
            for group in range(first_group, first_group + groups):
                row = group * job.outputs.size + first_row
                copy(job.gradient, gradient, operands.y, row, rows, gradients)
                for channel in range(first_channel, channel_stop, job.packed_channels):
                    channels = min(job.packed_channels, channel_stop - channel)
                    first = group * job.inputs.size + channel
                    copy(job.source, source, operands.x, first, channels, packed)
                    dots = Dots(
                        rows=rows,
                        columns=columns,
                        depth=channels * job.kernel_size,
                        gradient=gradients,
                        gradient_pitch=job.gradient.channel_pitch,
                        packed=packed,
                        offsets=offsets,
                        sums=result + (row * job.inputs.size + channel) * tap_bytes,
                        sum_pitch=job.inputs.size * tap_bytes,
                        is_first=int(partials > 1 and turn == 0),
                        real=gradient,
                    )
                    call(job.dots, dots)

    return correlate_tiles


class _DotBlocking:
    """What one thread holds at a time."""

    def __init__(
        self, positions: Positions, most_positions: int, most_rows: int, packed_bytes: int
    ) -> None:
        self.problem = problem = positions.problem
        geometry, size = problem.geometry, problem.dtype.itemsize
        self.lanes = machine.current.lanes(problem.dtype)
        outputs = geometry.group_outputs
        self.dots, self.micro_rows, self.micro_taps = dots_for(problem.dtype, outputs)
        self.rows = min(outputs, most_rows)
        if packed_bytes:
            extents = positions.tile_of(most_positions, 32 * self.lanes)
            product_cycles = geometry.taps * self.rows * machine.current.costs.fma / self.lanes
            axes = positions.fastest(extents, product_cycles)
        else:
            extents = positions.part_of_a_row(most_positions)
            axes = positions.smallest(extents)
        # The last vector must not read a neighbouring channel, which depends on the threads.
        self.layout = BlockLayout(positions, extents, axes, slack=self.lanes * size)
        self.grid = self.layout.grid
        self.row_bytes = round_up(self.layout.columns * size, ALIGNMENT)
        channels = max(1, packed_bytes // self.layout.nbytes)
        unit = self.micro_taps // math.gcd(self.micro_taps, geometry.taps)
        self.channels = min(geometry.group_inputs, channels - channels % unit or channels)
        self.sizes = {
            "offsets": self.layout.list_bytes() + 8 * self.channels * geometry.taps,
            "input block": self.channels * self.layout.nbytes,
            "gradient block": self.rows * spread(self.row_bytes),
        }
        self.nbytes = aligned_total(self.sizes.values())

    def cycles(self, rows: int, channels: int) -> float:
        """Estimate adding one tile to a block of the result."""
        current, layout = machine.current, self.layout
        depth = channels * self.problem.geometry.taps
        calls = ceil_div(rows, self.micro_rows) * ceil_div(depth, self.micro_taps)
        fmas, loads = self.micro_rows * self.micro_taps, self.micro_rows + self.micro_taps
        step = max(1.1 * current.costs.fma * fmas, 2 * current.costs.load * loads)
        copies = layout.load_cycles(channels) + layout.positions.store_cycles(layout.extents, rows)
        products = calls * (step * layout.columns / self.lanes + current.costs.call)
        return products + copies + current.costs.call


def _least_blocking(positions: Positions) -> _DotBlocking:
    columns = 16 * machine.current.lanes(positions.problem.dtype)
    return _DotBlocking(positions, columns, machine.current.dot_shape.rows, packed_bytes=0)


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    """Return enough for an input of any size, and for this one: a narrow axis packs another way."""
    problems = worst_case(problem), flatten_pointwise(problem)
    return max(_least_blocking(Positions(each)).nbytes for each in problems)


def _fit_blocking(positions: Positions, share: float) -> _DotBlocking:
    geometry, size = positions.problem.geometry, positions.problem.dtype.itemsize
    row_bytes = _ROW_BYTES if geometry.group_outputs > 1 else _THIN_ROW_BYTES
    for scale in (1, 2, 3, 4, 6):  # the rows, the positions and the packed input shrink together
        rows = round_up(_ROWS // scale, machine.current.dot_shape.rows)
        columns = row_bytes // size // scale
        blocking = _DotBlocking(positions, columns, rows, _PACKED_BYTES // scale**2)
        if blocking.nbytes <= share:
            return blocking
    return _least_blocking(positions)


def _task_size(blocking: _DotBlocking, partials: int, threads: int) -> tuple[int, int, int]:
    """Return the groups, rows and channels of a task: as many as keep the threads evenly busy."""
    geometry = blocking.problem.geometry
    whole = [geometry.groups, geometry.group_outputs, geometry.group_inputs]
    block = [geometry.groups, blocking.rows, geometry.group_inputs]
    while True:
        groups, rows, channels = block
        tasks = partials * math.prod(map(ceil_div, whole, block))
        tile_cycles = groups * blocking.cycles(rows, channels)
        is_even = threads == 1 or (tasks >= 4 * threads and busiest(threads, tasks, threads) < 1.1)
        is_small = tile_cycles * blocking.grid.tiles / partials < 2 * TASK_CYCLES
        if tile_cycles < PART_CYCLES / 2 and (is_even or is_small):
            return groups, rows, channels
        if groups > 1:
            block[0] = ceil_div(groups, 2)
        elif channels > 1 and (channels * geometry.taps > 2 * rows or rows <= blocking.micro_rows):
            block[2] = ceil_div(channels, 2)
        elif rows > blocking.micro_rows:
            block[1] = round_up(ceil_div(rows, 2), blocking.micro_rows)
        else:
            return groups, rows, channels


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    minimum, problem = minimum_bytes(problem), flatten_pointwise(problem)
    geometry, dtype, positions = problem.geometry, problem.dtype, Positions(problem)
    has_room = budget > minimum
    blocking = _fit_blocking(positions, budget / 2) if has_room else _least_blocking(positions)
    tiles, result_bytes = blocking.grid.tiles, math.prod(geometry.weight_shape) * dtype.itemsize
    room = min(PARTIAL_BYTES, budget / 4, budget - 2 * blocking.nbytes - ALIGNMENT)
    most_partials = min(room / result_bytes, _MOST_PARTIALS / geometry.groups)
    partials = ceil_div(tiles, even_block(tiles, ceil_div(tiles, max(1, int(most_partials)))))

    shape = (partials, *geometry.weight_shape) if partials > 1 else (0,)
    scratch = Scratch(threads, Buffer("partial sums", shape, dtype))
    threads = threads_that_fit(threads, budget - scratch.nbytes, blocking.nbytes)
    groups, rows, channels = _task_size(blocking, partials, threads)
    wave = partials * ceil_div(geometry.groups, groups) * ceil_div(geometry.group_outputs, rows)
    wave *= ceil_div(geometry.group_inputs, channels)
    scratch.threads = threads = min(threads, wave)

    turns, tile_cycles = ceil_div(tiles, partials), groups * blocking.cycles(rows, channels)
    tile_block = even_block(turns, int(PART_CYCLES / 2 / tile_cycles))
    dtypes, sizes = (INDEX, dtype, dtype), blocking.sizes
    tables, packed, gradients = map(scratch.per_thread, sizes, sizes.values(), dtypes)
    job = _DotsJob(
        grid=blocking.grid,
        tiles=tiles,
        tile_block=tile_block,
        partials=Partials(partials, result_bytes if partials > 1 else 0),
        source=blocking.layout.input_window(),
        gradient=blocking.layout.output_window(Action.LOAD, blocking.row_bytes),
        taps=blocking.layout.taps(),
        dots=blocking.dots,
        item_size=dtype.itemsize,
        groups=Split(geometry.groups, groups),
        outputs=Split(geometry.group_outputs, rows),
        inputs=Split(geometry.group_inputs, channels),
        packed_channels=min(channels, blocking.channels),
        kernel_size=geometry.taps,
        tables=tables,
        packed=packed,
        gradients=gradients,
    )
    waves = ceil_div(turns, tile_block)  # each adds to the results of the one before
    cycles = wave * turns * tile_cycles + array_cycles(problem)
    operands = conv_operands("x", "w", "y")
    launch = Launch(_correlate_tiles(), job, operands, wave, scratch, cycles / waves)
    total = single(launch).repeated(waves, continues=True)
    if partials > 1:
        total = in_turn(total, add_partials(dtype, job.partials, scratch))
    samples = blocking.grid.extents[positions.batch_axis]
    return total._replace(batch_tile=samples, cycles=busiest(cycles, wave, threads))
