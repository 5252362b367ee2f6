"""im2col and col2im: building the column matrix of some samples, and folding one back.

The matrix is `[sample][channel][tap][position]`. Both kernels take the geometry of a convolution,
with its fine side as operand `x` and the columns as operand `y`.
"""

import math
from typing import NamedTuple

from convws._core.geometry import Axis, DType, Geometry, Layout, Shape, ceil_div, even_block
from convws._cpu.jit.compiler import Body, kernel
from convws._cpu.jit.structs import local_table
from convws._cpu.jit.team import Operands
from convws._cpu.launch import Launch
from convws._cpu.pack.grid import MAX_AXES, Box, Grid, find_box, fit_extents
from convws._cpu.pack.staging import CYCLES_PER_ROW, expanded
from convws._cpu.pack.window import Window, clear, make_window, move, plot_route, window_axis
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import INDEX, Scratch, Slab, locate

CYCLES_PER_COLUMN_BYTE = 0.5  # written out and read back, beyond the caches
_BOX_ROWS = 256  # over all taps; bounds the table of rows
_BOX_CELLS = 32_768  # over all taps; what a task writes stays in L2 between clearing and copying


class _Job(NamedTuple):
    grid: Grid
    window: Window
    samples: int
    sample_stride: int
    channels: int
    channel_block: int
    cleared_taps: int  # 0 for col2im
    table: Slab


@kernel
def _move_columns() -> Body:
    def move_columns(job: _Job, operands: Operands, index: int, slot: int) -> None:
        index, channel_index = divmod(index, -(-job.channels // job.channel_block))
        index, sample = divmod(index, job.samples)
        box, window = Box(local_table(MAX_AXES), local_table(MAX_AXES)), job.window
        find_box(job.grid, index, box)
        route = plot_route(window, box, locate(job.table, operands, slot))

        first = channel_index * job.channel_block
        channels = min(job.channel_block, job.channels - first)
        columns = operands.y + (sample * job.channels + first) * window.channel_pitch
        last = window.axes[len(window.axes) - 1]
        box_bytes = last.pitch
        for axis in range(len(window.axes)):  # a box is one run of positions
            columns += box.starts[axis] * window.axes[axis].pitch
            box_bytes *= box.extents[axis]
        if route.is_padded:
            for row in range(channels * job.cleared_taps):
                clear(columns + row * last.copy_pitch, box_bytes)
        move(window, route, operands.x + sample * job.sample_stride, first, channels, columns)

    return move_columns


def columns_shape(geometry: Geometry) -> Shape:
    return (geometry.batch, geometry.in_channels * geometry.taps, geometry.positions)


def im2col(geometry: Geometry, x: Layout, dtype: DType, budget: float, threads: int) -> Schedule:
    return _schedule("load", geometry, x, dtype, budget, threads)


def col2im(geometry: Geometry, x: Layout, dtype: DType, budget: float, threads: int) -> Schedule:
    """Adds to `x`. Boxes overlap there, so they run one after another, always in the same order."""
    return _schedule("add", geometry, x, dtype, budget, threads)


def store(shape: Shape, x: Layout, dtype: DType, budget: float, threads: int) -> Schedule:
    """Copies a contiguous block to `x`: the columns of a one-tap kernel are the block itself."""
    axes = tuple(Axis(size, size) for size in shape[2:])
    geometry = Geometry(shape[0], shape[1], shape[1], 1, axes)
    return _schedule("store", geometry, x, dtype, budget, threads)


def _schedule(
    action: str, geometry: Geometry, x: Layout, dtype: DType, budget: float, threads: int
) -> Schedule:
    sizes, kernel = geometry.output_shape[2:], geometry.weight_shape[2:]
    row = even_block(sizes[-1], max(64, _BOX_CELLS // geometry.taps))
    rows = max(1, min(_BOX_ROWS // math.prod(kernel[:-1]), _BOX_CELLS // (geometry.taps * row)))
    extents = (
        *fit_extents(sizes[:-1], (0,) * len(sizes[:-1]), rows if row == sizes[-1] else 1),
        row,
    )

    channel_pitch, *pitches = Layout.contiguous(dtype, (1, *kernel, *sizes)).strides
    axes = [
        window_axis(axis, geometry.padding_mode, stride, expanded(axis, False).copies, *pitch)
        for axis, stride, *pitch in zip(
            geometry.axes, x.strides[2:], pitches[len(sizes) :], pitches, strict=False
        )
    ]
    window = make_window(action, x, dtype, axes, extents, channel_pitch)
    channel_block = even_block(
        geometry.in_channels, _BOX_CELLS // (geometry.taps * math.prod(extents))
    )
    grid = Grid(sizes, extents)
    wave = geometry.batch * ceil_div(geometry.in_channels, channel_block)
    tasks = grid.boxes * wave

    scratch = Scratch(int(max(1, min(threads, tasks, budget / (window.table_bytes + 64)))))
    job = _Job(
        grid,
        window,
        geometry.batch,
        x.strides[0],
        geometry.in_channels,
        channel_block,
        geometry.taps if action == "load" else 0,
        scratch.per_thread("offsets", window.table_bytes, INDEX),
    )
    cell_cycles = CYCLES_PER_COLUMN_BYTE * dtype.itemsize + CYCLES_PER_ROW / row
    cycles = math.prod(columns_shape(geometry)) * cell_cycles
    launch = Launch(
        _move_columns(),
        job,
        operands=("x", "y"),
        tasks=tasks,
        scratch=scratch,
        cycles=cycles,
        wave=wave if action == "add" else 0,
    )
    return single(launch, geometry.batch)
