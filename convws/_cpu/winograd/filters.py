"""Transforming weights, for one chunk of output channels and one chunk of input channels at a time.

They are gathered as `[input channel][tap][output channel]`, and transformed to
`[point][depth][output channel]`. Packed weights hold that for each output chunk in turn.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from convws._core.geometry import Axis, Layout, Problem
from convws._core.plan import ALIGNMENT
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.structs import call, local_table
from convws._cpu.jit.team import Operands
from convws._cpu.pack.grid import MAX_AXES, Box, Grid, find_box
from convws._cpu.pack.phases import Phase
from convws._cpu.pack.weights import weight_strides
from convws._cpu.pack.window import Copies, Window, make_window, move, plot_route, window_axis
from convws._cpu.scratch import Slab, locate, spread
from convws._cpu.winograd.pieces import Pieces, copy_counts, input_chunk, output_chunk
from convws._cpu.winograd.transforms import Sweep, transform


class Copy(NamedTuple):
    """The taps that meet one copy of the input."""

    offset: int  # of the first, among the gathered weights
    rows: int
    columns: int
    down: Kernel
    across: Kernel


class Filters(NamedTuple):
    window: Window
    grid: Grid  # of the window: input channels by the chunk, and whole kernels
    copies: Sequence[Copy]
    row_pitch: int  # between a copy's taps; negative where the kernel is flipped
    column_pitch: int
    channel_pitch: int
    group_stride: int
    rows: int  # points
    columns: int
    chunk: int  # output channels
    pixel_bytes: int
    gathered_bytes: int
    scratch_bytes: int  # the gathered weights, a spare for the transform, and the window's table


def make_filters(problem: Problem, phase: Phase, pieces: Pieces, adjoint: bool = False) -> Filters:
    geometry, dtype, w = problem.geometry, problem.dtype, problem.w
    chunk, channels = output_chunk(dtype), input_chunk(problem)
    pixel_bytes, kernel = chunk * dtype.itemsize, geometry.weight_shape[2:]
    channel_pitch, *pitches = Layout.contiguous(dtype, (1, *kernel, chunk)).strides[:-1]
    group_stride, row_stride, channel_stride = weight_strides(problem)

    # Axes that are one run in memory become one, whose long rows transpose faster.
    axes = [(geometry.group_inputs, channels, channel_stride, channel_pitch)]
    for size, stride, pitch in zip(kernel, w.strides[2:], pitches, strict=True):
        if size > 1 and axes[-1][2] == size * stride:
            axes[-1] = (axes[-1][0] * size, axes[-1][1] * size, stride, pitch)
        elif size > 1:
            axes.append((size, size, stride, pitch))
    sizes, extents, *_ = zip(*axes, strict=True)
    window_axes = [window_axis(Axis(n, n), "zeros", s, Copies(), p, 0) for n, _, s, p in axes]
    action, array = "scatter" if adjoint else "gather", Layout(w.dtype, (0, row_stride))
    window = make_window(action, array, dtype, window_axes, extents, dtype.itemsize)

    missing = len(phase.axes) - len(kernel)
    taps, pitches = [range(1)] * missing + list(phase.taps), [0] * missing + pitches
    counts, copies = copy_counts(phase.axes), []
    for places in product(*map(range, counts)):
        own = [axis[place::count] for axis, place, count in zip(taps, places, counts, strict=True)]
        down, across = (
            transform(dtype, "weights", side.points, side.taps, len(used), adjoint)
            for side, used in zip(pieces[-2:], own[-2:], strict=True)
        )
        offset = sum(axis[0] * pitch for axis, pitch in zip(own, pitches, strict=True))
        copies.append(Copy(offset, len(own[-2]), len(own[-1]), down, across))
    row_pitch, column_pitch = (taps[a].step * counts[a] * pitches[a] for a in (-2, -1))
    gathered_bytes = channels * channel_pitch
    spare_bytes = pieces.rows.points * spread(channels * pieces.columns.taps * pixel_bytes)
    return Filters(
        window,
        Grid(sizes, extents),
        tuple(copies),
        row_pitch,
        column_pitch,
        channel_pitch,
        group_stride,
        pieces.rows.points,
        pieces.columns.points,
        chunk,
        pixel_bytes,
        gathered_bytes,
        gathered_bytes + spare_bytes + window.table_bytes,
    )


class Block(NamedTuple):
    """Some output channels of a group, by one chunk of its input channels."""

    group: int
    first_row: int
    rows: int
    chunk_index: int
    channels: int


@helper
def move_weights(filters: Filters, w: int, block: Block, scratch: int) -> None:
    box = Box(local_table(MAX_AXES), local_table(MAX_AXES))
    find_box(filters.grid, block.chunk_index, box)
    table = scratch + filters.scratch_bytes - filters.window.table_bytes
    route, array = plot_route(filters.window, box, table), w + block.group * filters.group_stride
    move(filters.window, route, array, block.first_row, block.rows, scratch)


@helper
def transform_weights(
    filters: Filters, w: int, block: Block, scratch: int, result: int, point_pitch: int
) -> None:
    move_weights(filters, w, block, scratch)
    spare, pixel, channels = scratch + filters.gathered_bytes, filters.pixel_bytes, block.channels
    for c in range(len(filters.copies)):
        copy = filters.copies[c]
        run = channels * pixel  # the spare is [row point][column][input channel][output channel]
        pitch = copy.columns * run | ALIGNMENT
        down = Sweep(
            scratch + copy.offset, filters.row_pitch, filters.column_pitch, filters.channel_pitch,
            spare, pitch, run, pixel,
            copy.columns, channels, pixel,
        )  # fmt: skip
        call(copy.down, down)
        across = Sweep(
            spare, run, pitch, 0,
            result + c * run, point_pitch, filters.columns * point_pitch, 0,
            filters.rows, 1, run,
        )  # fmt: skip
        call(copy.across, across)


@helper
def restore_weights(
    filters: Filters,
    w: int,
    block: Block,
    scratch: int,
    sums: int,
    point_pitch: int,
    row_pitch: int,
) -> None:
    """The adjoint of `transform_weights`, from rows that are `row_pitch` apart."""
    spare, pixel, channels = scratch + filters.gathered_bytes, filters.pixel_bytes, block.channels
    for c in range(len(filters.copies)):
        copy, run = filters.copies[c], channels * pixel
        pitch = copy.columns * run | ALIGNMENT
        across = Sweep(
            sums + c * channels * row_pitch, point_pitch, filters.columns * point_pitch, row_pitch,
            spare, run, pitch, pixel,
            filters.rows, channels, pixel,
        )  # fmt: skip
        call(copy.across, across)
        down = Sweep(
            spare, pitch, run, pixel,
            scratch + copy.offset, filters.row_pitch, filters.column_pitch, filters.channel_pitch,
            copy.columns, channels, pixel,
        )  # fmt: skip
        call(copy.down, down)
    move_weights(filters, w, block, scratch)


class PackJob(NamedTuple):
    filters: Filters
    rows: int  # of a group
    channels: int
    channel_chunk: int
    point_pitch: int
    offset: int  # among the packed weights of all phases
    scratch: Slab


@kernel
def pack_filters() -> Body:
    def pack_filters(job: PackJob, operands: Operands, index: int, slot: int) -> None:
        filters = job.filters
        group, row_index = divmod(index, -(-job.rows // filters.chunk))
        row, scratch = row_index * filters.chunk, locate(job.scratch, operands, slot)
        result = (
            operands.packed + job.offset + index * filters.rows * filters.columns * job.point_pitch
        )
        for i, channel in enumerate(range(0, job.channels, job.channel_chunk)):
            channels = min(job.channel_chunk, job.channels - channel)
            block = Block(group, row, min(filters.chunk, job.rows - row), i, channels)
            transform_weights(filters, operands.w, block, scratch, result, job.point_pitch)
            result += channels * len(filters.copies) * filters.pixel_bytes

    return pack_filters
