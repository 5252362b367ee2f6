"""Packing weights, as *rows* `[output channel][input channel][tap]` or as *panels*.

A panel is `[input channel][tap][output channel]`, for a microkernel's width of output channels.
Either is a copy whose channels are the output channels, a chunk of input channels at a time.

A stride phase reads only its own taps. So that it finds them in long runs, a panel may instead be
`[chunk][tap][input channel of the chunk][output channel]`; `by_taps` then gives a chunk's channels.
"""

import math
from typing import NamedTuple

from convws._core.geometry import Layout, Problem, Shape, ceil_div, even_block, round_up
from convws._core.plan import Buffer
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import local_table
from convws._cpu.launch import Launch
from convws._cpu.operands import ConvOperands, conv_operands
from convws._cpu.pack.blocks import dense_pitches
from convws._cpu.pack.copies import Action, Strides, copy_cycles
from convws._cpu.pack.grid import MAX_AXES, Split, TaskGrid, TaskTile, find_block, find_tile
from convws._cpu.pack.taps import Taps, weight_taps
from convws._cpu.pack.window import Window, clear, copy, list_copies, make_window, plain_axis
from convws._cpu.schedule import Packing, single
from convws._cpu.scratch import INDEX, PerThread, Scratch, locate, threads_or_one

_CHUNK_WEIGHTS = 256  # weights of one output channel in a chunk: the lines read then stay in L1
_TASK_ROWS = 32


class Packer(NamedTuple):
    window: Window
    grid: TaskGrid  # each tile is a chunk of input channels, with all their taps
    group_stride: int


class WeightBlock(NamedTuple):
    """Some output channels of a group, by one chunk of its input channels."""

    group: int
    first_row: int
    rows: int
    chunk: int


def weight_strides(problem: Problem) -> tuple[int, int, int]:
    """Return the bytes between groups, between output channels, and between input channels."""
    geometry, (first, second, *_) = problem.geometry, problem.w.strides
    if geometry.transposed:
        return first * geometry.group_inputs, second, first
    return first * geometry.group_outputs, first, second


def _pitches(problem: Problem, pitch: int, by_taps: int) -> Shape:
    """Return the bytes between input channels, and between the taps of each axis."""
    kernel = problem.geometry.weight_shape[2:]
    if by_taps:
        return (pitch, *dense_pitches(kernel, by_taps * pitch))
    return dense_pitches((1, *kernel), pitch)


def packed_taps(problem: Problem, pitch: int, by_taps: int = 0) -> Taps:
    """Return the taps of packed weights in which one follows another after `pitch` bytes."""
    channel_pitch, *pitches = _pitches(problem, pitch, by_taps)
    return weight_taps(problem.geometry, channel_pitch, pitches)


def make_packer(
    problem: Problem,
    channels: int,
    *,
    panel_pitch: int | None = None,
    row_pitch: int = 0,
    by_taps: int = 0,
    action: Action = Action.LOAD,
) -> Packer:
    """Return a packer of `channels` input channels at a time, into a panel or else into rows."""
    geometry, size = problem.geometry, problem.dtype.itemsize
    group_stride, row_stride, channel_stride = weight_strides(problem)
    kernel = geometry.weight_shape[2:]
    channel_pitch, *pitches = _pitches(problem, panel_pitch or size, by_taps)

    # Axes that are one run in memory become one, whose long rows copy faster.
    axes, extents = [plain_axis(geometry.group_inputs, channel_stride, channel_pitch)], [channels]
    for taps, stride, pitch in zip(kernel, problem.w.strides[2:], pitches, strict=True):
        follows = (axes[-1].stride, axes[-1].pitch) == (taps * stride, taps * pitch)
        if taps > 1 and (follows or axes[-1].size == 1):
            axes[-1] = plain_axis(axes[-1].size * taps, stride, pitch)
            extents[-1] *= taps
        elif taps > 1:
            axes.append(plain_axis(taps, stride, pitch))
            extents.append(taps)
    array, is_pixels = Layout(problem.w.dtype, (0, row_stride)), panel_pitch is not None
    window = make_window(
        action,
        array,
        problem.dtype,
        axes,
        tuple(extents),
        size if is_pixels else row_pitch,
        is_pixels=is_pixels,
    )
    return Packer(window, TaskGrid(tuple(axis.size for axis in axes), tuple(extents)), group_stride)


def pack_cycles(problem: Problem, packer: Packer, rows: int, is_panel: bool) -> float:
    """Estimate packing all the input channels of some output channels."""
    window, length = packer.window, packer.grid.extents[-1]
    strides = Strides(problem.w.dtype, window.channel_stride, window.axes[-1].stride)
    runs = math.prod(packer.grid.sizes) / length
    return runs * copy_cycles(strides, problem.dtype, is_panel, rows, length)


@helper
def pack_block(packer: Packer, w: int, block: WeightBlock, packed: int, table: int) -> None:
    tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
    find_tile(packer.grid, block.chunk, tile)
    where, array = list_copies(packer.window, tile, table), w + block.group * packer.group_stride
    copy(packer.window, where, array, block.first_row, block.rows, packed)


class _PackJob(NamedTuple):
    packer: Packer
    rows: Split  # a group's output channels, in blocks
    chunks: int
    group_pitch: int
    block_pitch: int
    chunk_pitch: int
    is_panel: int
    table: PerThread


@kernel
def _pack_all() -> Body:
    def pack_all(job: _PackJob, operands: ConvOperands, index: int, slot: int) -> None:
        group, first_row, rows = find_block(job.rows, index)
        table, row_index = locate(job.table, operands, slot), first_row // job.rows.block
        packed = operands.packed + group * job.group_pitch + row_index * job.block_pitch
        if job.is_panel and rows < job.rows.block:
            clear(packed, job.block_pitch)  # stale subnormals in its spare lanes would be slow
        for chunk in range(job.chunks):
            block = WeightBlock(group, first_row, rows, chunk)
            pack_block(job.packer, operands.w, block, packed + chunk * job.chunk_pitch, table)

    return pack_all


def as_one_group(problem: Problem) -> Problem:
    """Return a convolution whose weights pack like those of all the narrow groups together."""
    geometry = problem.geometry
    one_group = geometry._replace(in_channels=geometry.group_inputs, groups=1, transposed=False)
    return problem._replace(geometry=one_group)


def packed_bytes(problem: Problem, width: int | None = None, by_taps: int = 0) -> int:
    geometry = problem.geometry
    rows = ceil_div(geometry.group_outputs, width or 1) * (width or 1) * geometry.groups
    channels = round_up(geometry.group_inputs, by_taps or 1)
    return rows * channels * geometry.taps * problem.dtype.itemsize


def packing(
    problem: Problem, budget: float, threads: int, width: int | None = None, by_taps: int = 0
) -> Packing:
    """Return how to pack all the weights: in panels of `width` output channels, or else in rows."""
    geometry, size = problem.geometry, problem.dtype.itemsize
    rows = geometry.group_outputs
    depth = round_up(geometry.group_inputs, by_taps or 1) * geometry.taps
    channels = even_block(geometry.group_inputs, _CHUNK_WEIGHTS // geometry.taps)
    if (whole := channels - channels % machine.current.lanes(problem.dtype)) > 0:
        channels = whole  # so that squares are transposed whole
    channels = by_taps or channels
    packer = make_packer(
        problem,
        channels,
        panel_pitch=width and width * size,
        row_pitch=depth * size,
        by_taps=by_taps,
    )
    row_block, nbytes = width or _TASK_ROWS, packed_bytes(problem, width, by_taps)
    tasks, table_bytes = geometry.groups * ceil_div(rows, row_block), packer.window.table_bytes
    scratch = Scratch(threads_or_one(min(threads, tasks), budget, table_bytes + 64))
    job = _PackJob(
        packer=packer,
        rows=Split(rows, row_block),
        chunks=packer.grid.tiles,
        group_pitch=nbytes // geometry.groups,
        block_pitch=row_block * depth * size,
        chunk_pitch=channels * geometry.taps * (width or 1) * size,
        is_panel=width is not None,
        table=scratch.per_thread("weight offsets", table_bytes, INDEX),
    )
    copying = pack_cycles(problem, packer, min(rows, row_block), is_panel=width is not None)
    cycles = tasks * (copying + machine.current.costs.task)
    cycles += 2 * machine.current.costs.scratch_byte * machine.current.far_bytes(nbytes)
    launch = Launch(_pack_all(), job, conv_operands("w", "packed"), tasks, scratch, cycles)
    return Packing(Buffer("packed weights", (nbytes // size,), problem.dtype), single(launch))
