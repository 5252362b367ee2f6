"""The depthwise form: the lanes of a vector hold the channels of several groups.

    for tile of positions and block of channels:                    a task
        list the address of each pixel of x and of y
        for phase and row of the tile:
            run the microkernel along the row, over all the channels

An array that is not channels-last is transposed through a block of pixels, and the input of a large
kernel is copied to one. The tile is then run for one vector of channels at a time. An input whose
pixels evict one another from L1 is copied too, a few cache lines of each at a time.
"""

import math
from typing import NamedTuple

from convws._core.geometry import Problem, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.structs import call, local_table, records, table_at
from convws._cpu.launch import TASK_CYCLES, Launch
from convws._cpu.micro import depthwise, epilogue
from convws._cpu.micro.depthwise import PixelTable, Stencil, TapRun
from convws._cpu.micro.epilogue import Finish
from convws._cpu.micro.gemm import STEP_BYTES, KOffsets
from convws._cpu.operands import ConvOperands, conv_operands, residual_offset, result_operands
from convws._cpu.pack import weights
from convws._cpu.pack.blocks import BlockLayout, Positions, count_columns, unsplit
from convws._cpu.pack.copies import Action, CopyList, Run
from convws._cpu.pack.grid import MAX_AXES, Split, TaskGrid, TaskTile, find_block, find_tile
from convws._cpu.pack.taps import Taps, list_tap_steps
from convws._cpu.pack.window import (
    Window,
    clear,
    compact_pixels,
    copy,
    copy_out,
    list_copies,
    list_pixels,
)
from convws._cpu.schedule import Schedule, array_cycles, is_far, single, with_packing
from convws._cpu.scratch import INDEX, PerThread, Scratch, locate, spread

_MOST_TAPS = 1024
# An input that meets more taps repays a copy, which is aligned and stays in L1, unless its map is
# so small that it stays there anyway.
_MOST_REUSE, _SMALL_MAP = 30, 256
_FEW_TAPS = 9  # such a kernel waits for memory, so more lines of each pixel are copied at a time
_COPY_SHARE = 0.5  # of a whole block's copy, since padding is left out and short rows are joined
_LEAD_BYTES = 8192  # how far ahead a signal is fetched
_LEAST_VECTORS = 512  # vectors in a task: enough to amortise building its tables
_LEAST_PIXELS = 16
_MOST_PIXELS = 1024  # pixels in a tile that is read in place, so their addresses stay in L1


class _PixelArray(NamedTuple):
    """The input or the output."""

    window: Window
    copier: Window  # the same, unless it takes several stride `phases` at once
    phases: int
    is_in_place: int
    pixels: int
    block: PerThread  # a pixel of zeros (input only), then the pixels of an array that is copied
    addresses: PerThread


class _DepthwiseJob(NamedTuple):
    grid: TaskGrid
    channels: Split
    source: _PixelArray
    result: _PixelArray
    taps: Taps
    kernel_size: int
    weights: Taps
    microkernel: Kernel
    lanes: int
    item_size: int
    pixel_bytes: int  # in the blocks
    row_pixels: int
    phase_pixels: int
    ahead: int  # the bytes from a row of x to the one that is fetched meanwhile
    lines: int  # cache lines that each microkernel prefetches
    is_early: int
    skips_rows: int  # of taps that meet only zeros
    tables: PerThread  # the two copy lists, and the steps


@helper
def _list_addresses(
    job: _DepthwiseJob,
    side: _PixelArray,
    where: CopyList,
    array: int,
    block: int,
    absent: int,
    table: int,
) -> CopyList:
    """Fill `table` with each pixel's address. Return the copy list, for an array that is copied."""
    pixel_bytes, addresses = job.pixel_bytes, table_at(table)
    for i in range(side.pixels):
        addresses[i] = absent
    if not side.is_in_place:
        return compact_pixels(side.copier, side.phases, where, block, pixel_bytes, table)
    list_pixels(side.window, where, array, pixel_bytes, table)
    return where


@kernel
def _convolve_tile() -> Body:
    def convolve_tile(job: _DepthwiseJob, operands: ConvOperands, index: int, slot: int) -> None:
        x, y, lanes, size = job.source, job.result, job.lanes, job.item_size
        index, first, count = find_block(job.channels, index)
        stop = first + count
        start = max(0, min(first, stop - lanes))  # one vector or more
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        find_tile(job.grid, index, tile)
        columns, width = count_columns(x.window, tile), tile.extents[len(job.grid.sizes) - 1]

        tables = locate(job.tables, operands, slot)
        source = list_copies(x.window, tile, tables)
        result = list_copies(y.window, tile, tables + x.window.table_bytes)
        steps = tables + x.window.table_bytes + y.window.table_bytes
        list_tap_steps(job.taps, job.weights, 1, steps)
        for tap in range(job.kernel_size):  # turn block offsets into address table offsets
            step = records(KOffsets, steps)[tap]
            records(KOffsets, steps)[tap] = KOffsets(8 * (step.a // job.pixel_bytes), step.b)
        last_tap = records(KOffsets, steps)[job.kernel_size - 1].a
        zeros, sums = locate(x.block, operands, slot), locate(y.block, operands, slot)
        block = zeros + job.pixel_bytes
        inputs, outputs = locate(x.addresses, operands, slot), locate(y.addresses, operands, slot)
        is_full = stop - start >= lanes  # if not, clear the spare lanes: subnormals are slow
        clear(zeros, job.pixel_bytes if is_full and not x.is_in_place else x.block.nbytes)
        inside = records(Run, source.runs)[0].block // job.pixel_bytes
        # The probe must be a pixel of the array, in the first stride phase.
        skips_rows = job.skips_rows and source.run_count > 0 and inside < job.row_pixels
        source = _list_addresses(job, x, source, operands.x + start * size, block, zeros, inputs)
        result = _list_addresses(job, y, result, operands.y + start * size, sums, 0, outputs)

        sweep = stop - start if x.is_in_place and y.is_in_place else job.pixel_bytes // size
        for channel in range(start, stop, sweep):
            channel = max(start, min(channel, stop - lanes))
            channels, shift = min(sweep, stop - channel), (channel - start) * size
            x_shift, y_shift = shift if x.is_in_place else 0, shift if y.is_in_place else 0
            if not x.is_in_place:
                copy(x.copier, source, operands.x, channel, channels, block)
            phase_steps = steps
            for phase in range(len(job.taps.per_phase)):
                for row in range(0, columns, job.row_pixels):
                    results = outputs + 8 * (phase * job.phase_pixels + row)
                    stencil = Stencil(
                        width=width if table_at(results)[0] else 0,
                        channels=channels,
                        x=PixelTable(inputs + 8 * row, x_shift),
                        y=PixelTable(results, y_shift),
                        steps=phase_steps,
                        taps=job.taps.per_phase[phase],
                        w=operands.packed + channel * size,
                        input_pitch=job.weights.channel_pitch,
                        bias=operands.bias + channel * size if operands.bias else 0,
                        finish=Finish(y.window.epilogue, residual_offset(operands)),
                        ahead=table_at(inputs + 8 * row + last_tap)[0] + job.ahead,
                        lines=job.lines,
                        is_early=job.is_early,
                        probe=inputs + 8 * (row + inside if skips_rows else row),
                        padding=zeros if skips_rows else 0,
                    )
                    call(job.microkernel, stencil)
                phase_steps += STEP_BYTES * job.taps.per_phase[phase]
            if not y.is_in_place:
                copy_out(y.copier, result, operands, channel, channels, sums)

    return convolve_tile


def _covers(problem: Problem) -> bool:
    geometry, lanes = problem.geometry, machine.current.lanes(problem.dtype)
    group, widest = geometry.group_inputs, 1 if geometry.transposed else lanes // 2
    is_narrow = group == geometry.group_outputs <= widest and group in depthwise.RUNS
    return (
        is_narrow
        and 2 * geometry.in_channels >= lanes
        and geometry.taps <= _MOST_TAPS
        and not problem.fold
    )


def _is_crowded(problem: Problem) -> bool:
    """Whether a microkernel's pixels, two or three to a tap, evict one another from L1.

    Pixels a power of two apart share a few sets.
    """
    geometry, spacing = problem.geometry, math.gcd(problem.x.strides[-1], machine.WAY_BYTES)
    return 2 * geometry.taps * spacing > machine.current.l1_bytes and not geometry.transposed


def _microkernel_cycles(positions: Positions, pixels: int, run: TapRun) -> float:
    geometry, costs = positions.problem.geometry, machine.current.costs
    loads = (costs.load + costs.broadcast) * ((pixels - 1) * run.stride + 2 * run.taps)
    step = max(costs.fma * run.taps * pixels, loads) + 0.2 * loads
    overhead = positions.phases * (costs.accumulator * pixels + costs.run)
    return geometry.group_inputs * geometry.taps / run.taps * step + overhead


def _largest_block(
    positions: Positions, pixel_bytes: int, most: int, most_bytes: float
) -> BlockLayout:
    """A large kernel's halo can be most of a block."""
    lanes = machine.current.lanes(positions.problem.dtype)
    extents = positions.tile_of(max(most, _LEAST_PIXELS), 16 * lanes)
    block = BlockLayout(positions, extents, positions.smallest(extents), pixel_bytes=pixel_bytes)
    fits = block.nbytes <= most_bytes or most <= _LEAST_PIXELS
    return block if fits else _largest_block(positions, pixel_bytes, most // 2, most_bytes)


def _copied_block(block: BlockLayout, pixel_bytes: int) -> tuple[BlockLayout, int]:
    """Return the layout to copy by, and how many stride phases of a row it takes at once.

    The table of addresses separates them at no cost, where a copy would shuffle them.
    """
    positions, (*outer, own) = block.positions, block.axes
    last, is_ascending = positions.axes[-1], positions.problem.x.strides[-1] > 0
    is_plain = not positions.transposed and last.dilation == 1 and last.mode == "zeros"
    has_all_phases = own == positions.compact[-1] and len(own.replicas.origins) == last.stride > 1
    if not (is_plain and has_all_phases and is_ascending):
        return block, 1
    axes = [*outer, unsplit(last, False)]
    return BlockLayout(positions, block.extents, axes, pixel_bytes=pixel_bytes), last.stride


def launch(
    problem: Problem, budget: float, threads: int, takes_maximum: bool = False
) -> Schedule | None:
    """Return one launch over a single panel of all the channels, or None if it cannot run."""
    if not _covers(problem):
        return None
    geometry, dtype = problem.geometry, problem.dtype
    size, current = problem.dtype.itemsize, machine.current
    lanes, channels, group = current.lanes(dtype), geometry.in_channels, geometry.group_inputs
    x_in_place, y_in_place = (
        array.dtype == dtype and array.strides[1] == size and channels >= lanes
        for array in (problem.x, problem.y)
    )
    y_in_place &= group == 1 or epilogue.variant(problem.epilogue) in epilogue.USUAL
    reuse = geometry.taps / math.prod(axis.stride for axis in geometry.axes)
    has_room = budget / threads >= 4 * current.l1_bytes
    is_crowded = x_in_place and y_in_place and has_room and _is_crowded(problem)
    x_in_place &= not is_crowded and (reuse <= _MOST_REUSE or geometry.positions <= _SMALL_MAP)
    part_bytes = ALIGNMENT * (4 if geometry.taps <= _FEW_TAPS else 2)
    is_wide = is_crowded and 4 * geometry.taps * part_bytes <= current.l1_bytes
    pixel_bytes = part_bytes if is_wide else lanes * size
    positions, vectors = Positions(problem), ceil_div(channels, lanes)
    growth = max(positions.phases, math.prod(len(a.replicas.origins) for a in positions.compact))
    total = math.prod(positions.sizes)
    if x_in_place and y_in_place:  # whole pixels stream best, so tasks share out the rows first
        most = min(
            _MOST_PIXELS,
            budget / threads / (64 * growth),
            max(total / (4 * threads), min(total / threads, _LEAST_VECTORS / vectors)),
        )
    else:  # in L2: whole planes stream from memory much faster than strips do
        most = min(current.l2_bytes / 4, budget / threads / 4) / (pixel_bytes * growth)
        most = min(most, total * vectors / threads)
    most_bytes = math.inf if x_in_place else budget / threads / 2
    block = _largest_block(positions, pixel_bytes, int(most), most_bytes)
    extents = block.extents
    last = geometry.axes[-1]
    run = TapRun(last.kernel, last.stride)
    has_runs = not geometry.transposed and last.dilation == 1 < extents[-1]
    run = run if has_runs and run in depthwise.RUNS[group] else TapRun()

    def row_cycles(pixels: int) -> float:
        return ceil_div(extents[-1], pixels) * _microkernel_cycles(positions, pixels, run)

    pixels = min(depthwise.widths(run, group), key=row_cycles)
    # A row's last microkernel runs over, into the next row or into some spare pixels.
    x_pixels, phase_pixels = block.nbytes // pixel_bytes + pixels, block.columns + pixels

    copied, phases = _copied_block(block, pixel_bytes)
    costs, row_pixels = current.costs, block.pitches[-2] // pixel_bytes
    rows, sweep = math.prod(extents[:-1]), pixel_bytes // size
    vector_cycles = rows * row_cycles(pixels)
    if not (x_in_place and y_in_place):
        copy_cycles = 0 if x_in_place else _COPY_SHARE * copied.load_cycles(sweep)
        vector_cycles += (rows * costs.call + copy_cycles) * lanes / sweep
    if not y_in_place:
        vector_cycles += positions.store_cycles(extents, lanes, is_pixels=True)
    tiles = block.grid.tiles
    wanted_tasks = (2 if x_in_place or is_wide else 8) * threads
    most_vectors = max(vectors * tiles / wanted_tasks, TASK_CYCLES / vector_cycles)
    channel_block = lanes * even_block(vectors, int(min(most_vectors, 64)))
    channel_block = round_up(channel_block, sweep)
    tasks = tiles * ceil_div(channels, channel_block)

    scratch, y_pixels = Scratch(min(threads, tasks)), positions.phases * phase_pixels
    block_bytes = channel_block * size if x_in_place else x_pixels * pixel_bytes
    # A microkernel visits a few pixels at a stride, which the hardware's prefetchers follow badly.
    is_linear = channel_block >= channels and is_far(problem) and not geometry.transposed
    new_bytes = pixels * lanes * size * math.prod(axis.stride for axis in geometry.axes[-2:])
    activation = epilogue.variant(problem.epilogue) if y_in_place else None
    microkernel = depthwise.microkernel(dtype, lanes, pixels, run, group, activation, takes_maximum)
    table_bytes = block.list_bytes() + STEP_BYTES * geometry.taps
    source = block.input_window()
    result = block.output_window(Action.STORE, phase_pixels * pixel_bytes)
    job = _DepthwiseJob(
        grid=block.grid,
        channels=Split(channels, channel_block),
        source=_PixelArray(
            window=source,
            copier=source if copied is block else copied.input_window(),
            phases=phases,
            is_in_place=x_in_place,
            pixels=x_pixels,
            block=scratch.per_thread("input block", block_bytes, dtype),
            addresses=scratch.per_thread("input addresses", 8 * x_pixels, INDEX),
        ),
        result=_PixelArray(
            window=result,
            copier=result,
            phases=1,
            is_in_place=y_in_place,
            pixels=y_pixels,
            block=scratch.per_thread("sums", 0 if y_in_place else y_pixels * pixel_bytes, dtype),
            addresses=scratch.per_thread("output addresses", 8 * y_pixels, INDEX),
        ),
        taps=block.taps(),
        kernel_size=geometry.taps,
        weights=weights.packed_taps(problem, _panel_width(problem) * size),
        microkernel=microkernel,
        lanes=lanes,
        item_size=size,
        pixel_bytes=pixel_bytes,
        row_pixels=row_pixels,
        phase_pixels=phase_pixels,
        ahead=problem.x.strides[-2] if len(geometry.axes) > 1 else _LEAD_BYTES,
        lines=ceil_div(new_bytes, ALIGNMENT) if is_linear and x_in_place else 0,
        is_early=abs(problem.x.strides[-2]) > current.l1_bytes or len(geometry.axes) == 1,
        skips_rows=not takes_maximum,
        tables=scratch.per_thread("offsets", table_bytes, INDEX),
    )
    if scratch.nbytes > budget:
        return None
    cycles = vector_cycles * vectors * tiles + array_cycles(problem)
    cycles += tasks * (costs.task + costs.element * (x_pixels + y_pixels) / 2)
    reads = ("x",) if takes_maximum else ("x", "packed")
    operands = conv_operands(*reads, *result_operands(problem))
    run_tiles = Launch(_convolve_tile(), job, operands, tasks, scratch, cycles)
    return single(run_tiles, extents[positions.batch_axis])


def _panel_width(problem: Problem) -> int:
    """Return the output channels, padded so that the taps fall in different cache sets."""
    size = problem.dtype.itemsize
    return spread(problem.geometry.out_channels * size) // size


def schedule(problem: Problem, budget: float, threads: int) -> Schedule | None:
    if not _covers(problem):
        return None
    geometry = problem.geometry
    # Treated as one group, the weights pack like those of a plain convolution.
    one_group = geometry._replace(in_channels=geometry.group_inputs, groups=1, transposed=False)
    panel = problem._replace(geometry=one_group)
    nbytes = weights.packed_bytes(panel, width := _panel_width(problem))
    is_kept = problem.keeps(nbytes)
    if (left := budget if is_kept else budget - round_up(nbytes, ALIGNMENT)) <= 0:
        return None
    product, packing = launch(problem, left, threads), weights.packing(panel, left, 1, width)
    if product is None or packing.schedule.nbytes > left:
        return None
    return with_packing(packing, product, is_kept)
