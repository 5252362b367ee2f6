"""im2col and col2im: building the column matrix of some samples, and folding one back.

The matrix is `[sample][channel][tap][position]`. Both ways take the geometry of a convolution,
with its fine side as operand `x` and the columns as operand `y`.
"""

import math
from typing import NamedTuple

from convws._core.geometry import (
    Axis,
    DType,
    Epilogue,
    Geometry,
    Layout,
    Shape,
    ceil_div,
    even_block,
)
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, kernel
from convws._cpu.jit.structs import local_table
from convws._cpu.launch import Launch
from convws._cpu.operands import ConvOperands, conv_operands
from convws._cpu.pack.blocks import expanded
from convws._cpu.pack.copies import Action, Strides, copy_cycles
from convws._cpu.pack.grid import (
    MAX_AXES,
    Split,
    TaskGrid,
    TaskTile,
    find_block,
    find_tile,
    fit_extents,
)
from convws._cpu.pack.window import (
    Window,
    clear,
    copy,
    joined_length,
    list_copies,
    make_window,
    window_axis,
)
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import INDEX, PerThread, Scratch, locate, threads_or_one

_TILE_ROWS = 256  # rows of a tile, over all taps; this bounds the copy list
_TILE_ELEMENTS = 32_768  # over all taps; a tile then stays in L2 between clearing and copying


class _ColumnsJob(NamedTuple):
    grid: TaskGrid
    window: Window
    samples: int
    sample_stride: int
    sample_pitch: int
    channels: Split
    cleared_taps: int  # 0 for col2im
    table: PerThread


@kernel
def _copy_columns() -> Body:
    def copy_columns(job: _ColumnsJob, operands: ConvOperands, index: int, slot: int) -> None:
        index, first, channels = find_block(job.channels, index)
        index, sample = divmod(index, job.samples)
        tile, window = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES)), job.window
        find_tile(job.grid, index, tile)
        where = list_copies(window, tile, locate(job.table, operands, slot))

        columns = operands.y + sample * job.sample_pitch + first * window.channel_pitch
        last = window.axes[len(window.axes) - 1]
        tile_bytes = last.pitch
        for axis in range(len(window.axes)):  # a tile is one run of positions
            columns += tile.starts[axis] * window.axes[axis].pitch
            tile_bytes *= tile.extents[axis]
        if where.is_padded:
            for row in range(channels * job.cleared_taps):
                clear(columns + row * last.replica_pitch, tile_bytes)
        array = operands.x + sample * job.sample_stride
        residual = operands.residual - operands.x  # here x is the array, even if it is a result
        copy(window, where, array, first, channels, columns, residual)

    return copy_columns


def columns_shape(geometry: Geometry) -> Shape:
    return (geometry.batch, geometry.in_channels * geometry.taps, geometry.positions)


def im2col(geometry: Geometry, x: Layout, dtype: DType, budget: float, threads: int) -> Schedule:
    return _schedule(Action.LOAD, geometry, x, dtype, budget, threads)


def col2im(geometry: Geometry, x: Layout, dtype: DType, budget: float, threads: int) -> Schedule:
    """Add to `x`. Tiles overlap there, so they run one after another, always in the same order."""
    return _schedule(Action.ADD, geometry, x, dtype, budget, threads)


def store(
    shape: Shape,
    x: Layout,
    dtype: DType,
    budget: float,
    threads: int,
    epilogue: Epilogue | None = None,
    *,
    action: Action = Action.STORE,
    is_pixels: bool = False,
) -> Schedule:
    """Copy a contiguous block to `x`, or back: the columns of a one-tap kernel are the block."""
    geometry = Geometry(shape[0], shape[1], shape[1], 1, tuple(Axis(n, n) for n in shape[2:]))
    return _schedule(action, geometry, x, dtype, budget, threads, epilogue, is_pixels)


def _schedule(
    action: Action,
    geometry: Geometry,
    x: Layout,
    dtype: DType,
    budget: float,
    threads: int,
    epilogue: Epilogue | None = None,
    is_pixels: bool = False,
) -> Schedule:
    (*outer, width) = geometry.output_shape[2:]
    kernel, taps = geometry.weight_shape[2:], geometry.taps
    tile_elements = _TILE_ELEMENTS // (32 if is_pixels else 1)
    row = even_block(width, max(64, tile_elements // taps))
    rows = max(1, min(_TILE_ROWS // math.prod(kernel[:-1]), tile_elements // (taps * row)))
    extents = (*fit_extents(outer, [0] * len(outer), rows if row == width else 1), row)

    channel_pitch, *pitches = Layout.contiguous(dtype, (1, *kernel, *outer, width)).strides
    if is_pixels:
        channel_pitch, pitches = dtype.itemsize, [pitch * geometry.in_channels for pitch in pitches]
    sides = zip(geometry.axes, x.strides[2:], pitches[len(kernel) :], pitches)
    axes = [
        window_axis(axis, stride, expanded(axis, False).replicas, *pitch)
        for axis, stride, *pitch in sides
    ]
    window = make_window(
        action,
        x,
        dtype,
        axes,
        extents,
        channel_pitch,
        is_pixels=is_pixels,
        epilogue=epilogue,
        joins_rows=True,
    )
    unit = machine.current.lanes(dtype) if is_pixels else 1
    most = _TILE_ELEMENTS // (taps * math.prod(extents) * unit)
    channel_block = unit * even_block(ceil_div(geometry.in_channels, unit), most)
    grid = TaskGrid((*outer, width), extents)

    tasks = grid.tiles * geometry.batch * ceil_div(geometry.in_channels, channel_block)
    current = machine.current
    scratch = Scratch(threads_or_one(min(threads, tasks), budget, window.table_bytes + 64))
    job = _ColumnsJob(
        grid=grid,
        window=window,
        samples=geometry.batch,
        sample_stride=x.strides[0],
        sample_pitch=math.prod(columns_shape(geometry)[1:]) * dtype.itemsize,
        channels=Split(geometry.in_channels, channel_block),
        cleared_taps=taps if action is Action.LOAD else 0,
        table=scratch.per_thread("copy lists", window.table_bytes, INDEX),
    )
    elements = math.prod(columns_shape(geometry))
    strides = Strides(x.dtype, x.strides[1], x.strides[-1] * geometry.axes[-1].stride)
    run = joined_length(extents, x.strides[2:]) if taps == 1 else row
    copying = copy_cycles(strides, dtype, is_pixels, channel_block, run)
    cycles = elements / (channel_block * run) * copying + tasks * current.costs.task
    cycles += 2 * current.costs.array_byte * current.far_bytes(elements * dtype.itemsize)
    adds_residual = epilogue is not None and epilogue.adds_residual
    operands = conv_operands("x", "y", "residual") if adds_residual else conv_operands("x", "y")
    turns = grid.tiles if action is Action.ADD else 1  # tiles that add to one element take turns
    launch = Launch(_copy_columns(), job, operands, tasks // turns, scratch, cycles / turns)
    return single(launch, geometry.batch).repeated(turns, continues=True)
