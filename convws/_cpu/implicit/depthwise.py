"""The depthwise form: the lanes of a vector hold the channels of several groups.

    for block of samples, tile of positions and block of channels:  a task
        list the address of each pixel of x and of y
        for sample and phase:
            run the microkernel along each row, over all the channels

An array that is not channels-last is transposed through a block of pixels, and the input of a large
kernel is copied to one. The tile is then run for one vector of channels at a time. An input whose
pixels evict one another from L1 is copied too, a few cache lines of each at a time.
"""

from typing import NamedTuple

from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.structs import call, local_table, records, table_at
from convws._cpu.micro.depthwise import ComingRows, PixelTable, Stencil, TileRows
from convws._cpu.micro.epilogue import Finish
from convws._cpu.micro.gemm import STEP_BYTES, KOffsets
from convws._cpu.operands import ConvOperands, residual_offset
from convws._cpu.pack.blocks import count_columns
from convws._cpu.pack.copies import CopyList, Run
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
from convws._cpu.scratch import PerThread, locate


class PixelArray(NamedTuple):
    """The input or the output."""

    window: Window
    copier: Window  # the same, unless it takes several stride `phases` at once
    phases: int
    is_in_place: int
    pixels: int
    sample_stride: int
    block: PerThread  # a pixel of zeros (input only), then the pixels of an array that is copied
    addresses: PerThread
    coming: ComingRows


class DepthwiseJob(NamedTuple):
    grid: TaskGrid
    tiles: int
    samples: Split  # for arrays in place, whose grid is that of one sample
    channels: Split
    source: PixelArray
    result: PixelArray
    taps: Taps
    kernel_size: int
    weights: Taps
    microkernel: Kernel
    lanes: int
    item_size: int
    pixel_bytes: int  # in the blocks
    row_pixels: int
    outer_pixels: int
    phase_pixels: int
    row_taps: int
    lag: int
    skips_rows: int  # of taps that meet only zeros
    tables: PerThread  # the two copy lists, and the steps


@helper
def _list_addresses(
    job: DepthwiseJob,
    side: PixelArray,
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


@helper
def _move_to_next_sample(x: PixelArray, zeros: int, table: int) -> None:
    """A shift, as y has, would move the padding away from its zeros."""
    addresses, stride = table_at(table), x.sample_stride
    for i in range(x.pixels):
        addresses[i] += 0 if addresses[i] == zeros else stride


@kernel
def convolve_tile() -> Body:
    def convolve_tile(job: DepthwiseJob, operands: ConvOperands, index: int, slot: int) -> None:
        x, y, lanes, size = job.source, job.result, job.lanes, job.item_size
        index, first, count = find_block(job.channels, index)
        _, sample, samples = find_block(job.samples, index // job.tiles)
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
        x_start = operands.x + sample * x.sample_stride + start * size
        y_start = operands.y + sample * y.sample_stride + start * size
        source = _list_addresses(job, x, source, x_start, block, zeros, inputs)
        result = _list_addresses(job, y, result, y_start, sums, 0, outputs)

        sweep = stop - start if x.is_in_place and y.is_in_place else job.pixel_bytes // size
        for turn in range(samples):
            if turn:
                _move_to_next_sample(x, zeros, inputs)
            for channel in range(start, stop, sweep):
                channel = max(start, min(channel, stop - lanes))
                channels, shift = min(sweep, stop - channel), (channel - start) * size
                x_shift, y_shift = shift if x.is_in_place else 0, shift if y.is_in_place else 0
                y_shift += turn * y.sample_stride
                if not x.is_in_place:
                    copy(x.copier, source, operands.x, channel, channels, block)
                phase_steps = steps
                for phase in range(len(job.taps.per_phase)):
                    stencil = Stencil(
                        rows=TileRows(columns, job.row_pixels, job.outer_pixels, width),
                        channels=channels,
                        x=PixelTable(inputs, x_shift, x.coming),
                        y=PixelTable(outputs + 8 * phase * job.phase_pixels, y_shift, y.coming),
                        steps=phase_steps,
                        taps=job.taps.per_phase[phase],
                        row_taps=job.row_taps,
                        lag=job.lag,
                        w=operands.packed + channel * size,
                        input_pitch=job.weights.channel_pitch,
                        bias=operands.bias + channel * size if operands.bias else 0,
                        finish=Finish(y.window.epilogue, residual_offset(operands)),
                        last_tap=last_tap,
                        probe=8 * inside if skips_rows else 0,
                        padding=zeros if skips_rows else 0,
                    )
                    call(job.microkernel, stencil)
                    phase_steps += STEP_BYTES * job.taps.per_phase[phase]
                if not y.is_in_place:
                    copy_out(y.copier, result, operands, channel, channels, sums)

    return convolve_tile
