"""The pixel form: vectors across output channels, and the input broadcast from where it lies.

    for tile of positions and block of panels:                      a task
        pack the tile's input, unless it needs no padding and may be read in place
        for panel of output channels, block of input channels, and phase:
            y[position, output channel] += x[position, k] * panel[k, output channel]

A channels-last result is stored from the registers, each phase straight to its own pixels. Any
other passes through a block of sums that is channels-last, and is transposed from there.
"""

from collections.abc import Sequence
from typing import NamedTuple

from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import local_table, records
from convws._cpu.micro import gemm
from convws._cpu.micro.epilogue import Finish
from convws._cpu.micro.gemm import STEP_BYTES, KOffsets, Microkernels, Prefetch, Product, Rows
from convws._cpu.micro.lookahead import new_queue
from convws._cpu.operands import ConvOperands, residual_offset
from convws._cpu.pack.grid import (
    MAX_AXES,
    Split,
    TaskGrid,
    TaskTile,
    blocks,
    find_block,
    find_tile,
    list_positions,
)
from convws._cpu.pack.taps import Taps, list_tap_steps
from convws._cpu.pack.window import (
    Replicas,
    Window,
    clear_padding,
    copy,
    copy_out,
    corner_inside,
    list_copies,
    look_ahead,
    look_ahead_out,
)
from convws._cpu.scratch import PerThread, locate


class InputLayout(NamedTuple):
    """Where A lies: its taps, and the bytes from one position to the next on each axis."""

    taps: Taps
    pitches: Sequence[int]


class PixelInput(NamedTuple):
    window: Window
    block_bytes: int
    plane_bytes: int  # of one channel, or of all if the block has pixels
    packed: InputLayout
    allows_in_place: int
    in_place: InputLayout


class PixelOutput(NamedTuple):
    """Matrix C: y itself if `is_direct`, or else a block of sums."""

    window: Window
    is_direct: int
    is_fetched: int
    phases: Sequence[Replicas]
    strides: Sequence[int]  # bytes between elements
    pitches: Sequence[int]  # bytes between positions


class Panels(NamedTuple):
    taps: Taps
    per_group: int
    nbytes: int
    channel_bytes: int
    is_far: int  # whether the panels overflow L2, so that each product prefetches the next one's
    partial: Microkernels  # no epilogue: for all blocks of input channels but the last
    final: Microkernels
    narrow: Microkernels  # `final` for a group's last panel


class OutermostAxis(NamedTuple):
    """A tile's first axis, for `_drop_dead_taps`. If no tap may be dropped, `kernel` is 1."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int


class PixelBuffers(NamedTuple):
    copy_lists: PerThread
    steps: PerThread
    rows: PerThread  # row tables: the partial sums', then each phase's record, A's and C's
    queue: PerThread
    block: PerThread
    partial_sums: PerThread
    sums: PerThread


class PixelJob(NamedTuple):
    grid: TaskGrid
    positions: int  # positions in a whole tile
    panels: Split  # the panels of all groups, in blocks
    outputs: int  # output channels of a group
    inputs: Split
    item_size: int
    outermost: OutermostAxis
    source: PixelInput
    weights: Panels
    result: PixelOutput
    buffers: PixelBuffers


class _TilePhase(NamedTuple):
    positions: int
    offset: int  # where its first position lies in C


@helper
def _phase_at(job: PixelJob, tables: int, phase: int) -> tuple[int, int, int]:
    """Return the addresses of a phase's record, and of its tables of the rows of A and of C."""
    record = tables + 8 * job.positions + 16 * (1 + job.positions) * phase
    return record, record + 16, record + 16 + 8 * job.positions


@helper
def _list_phase(job: PixelJob, tile: TaskTile, a: InputLayout, tables: int, phase: int) -> None:
    """At the end of an axis, some phases have one position fewer than the others."""
    y, index, offset, extents = job.result, phase, 0, local_table(MAX_AXES)
    for axis in range(len(y.phases) - 1, -1, -1):
        step, origins = y.phases[axis].step, y.phases[axis].origins
        index, place = divmod(index, len(origins))
        first = tile.starts[axis] * step + origins[place]
        left = blocks(y.window.axes[axis].size - first, step)
        extents[axis] = max(0, min(tile.extents[axis], left))
        offset += (first if y.is_direct else origins[place]) * y.strides[axis]
    record, a_rows, c_rows = _phase_at(job, tables, phase)
    list_positions(extents, y.pitches, c_rows)
    records(_TilePhase, record)[0] = _TilePhase(list_positions(extents, a.pitches, a_rows), offset)


@helper
def _drop_dead_taps(job: PixelJob, tile: TaskTile, steps: int) -> int:
    """Leave out the outermost axis's taps that meet only zeros, and return how many they were.

    Under a wide dilation they are many.
    """
    axis, taps = job.outermost, job.weights.taps.per_phase[0]
    start = tile.starts[0] * axis.stride - axis.before
    first = max(0, blocks(-start - (tile.extents[0] - 1) * axis.stride, axis.dilation))
    stop = min(axis.kernel, blocks(axis.size - start, axis.dilation))
    if not 0 < stop - first < axis.kernel:
        return 0
    table, inner = records(KOffsets, steps), taps // axis.kernel
    live = (stop - first) * inner
    for channel in range(job.inputs.block):
        for tap in range(live):
            table[channel * live + tap] = table[channel * taps + first * inner + tap]
    return taps - live


class _TileInput(NamedTuple):
    """Matrix A of one tile and group."""

    matrix: InputLayout
    corner: int
    dead_taps: int


@helper
def _multiply_panel(
    job: PixelJob, operands: ConvOperands, slot: int, panel: int, x: _TileInput, queue: int
) -> None:
    a, corner, dead_taps = x
    w, inputs, size, width = job.weights, job.inputs, job.item_size, job.weights.final.columns
    group, place = divmod(panel, w.per_group)
    columns, output = min(width, job.outputs - place * width), group * job.outputs + place * width
    sums, is_direct = locate(job.buffers.sums, operands, slot), job.result.is_direct
    c = operands.y + output * size if is_direct else sums
    bias = gemm.from_column_bias(operands.bias, output * size)
    tables = locate(job.buffers.rows, operands, slot)
    partials, phases = locate(job.buffers.partial_sums, operands, slot), len(w.taps.per_phase)
    final = w.final if columns == width else w.narrow
    for channel in range(0, inputs.size, inputs.block):
        channels = min(inputs.block, inputs.size - channel)
        is_last = channel + channels == inputs.size
        b = operands.packed + panel * w.nbytes + channel * w.channel_bytes
        steps = locate(job.buffers.steps, operands, slot)
        ahead = b + inputs.block * w.channel_bytes
        for phase in range(phases):
            record, a_rows, c_rows = _phase_at(job, tables, phase)
            taps = w.taps.per_phase[phase] - dead_taps
            positions, offset = records(_TilePhase, record)[0]
            partial = Rows(partials + phase * job.positions * width * size, tables)
            nbytes = inputs.block * w.taps.per_phase[phase] * width * size  # this phase's weights
            prefetched = nbytes if w.is_far else 0
            product = Product(
                m=positions,
                n=columns,
                k=channels * taps,
                a=Rows(corner + channel * a.taps.channel_pitch, a_rows),
                b=b,
                steps=steps,
                c=Rows(c + offset, c_rows) if is_last else partial,
                start=gemm.from_matrix(partial.address, width * size) if channel else bias,
                finish=Finish(job.result.window.epilogue, residual_offset(operands)),
                fetch=Prefetch(job.result.is_fetched if is_last else 0, ahead, prefetched, queue),
            )
            gemm.multiply(final if is_last else w.partial, product)
            steps, ahead = steps + STEP_BYTES * inputs.block * taps, ahead + nbytes


@kernel
def convolve_tile() -> Body:
    def convolve_tile(job: PixelJob, operands: ConvOperands, index: int, slot: int) -> None:
        x, w, y, buffers = job.source, job.weights, job.result.window, job.buffers
        index, first, panels = find_block(job.panels, index)
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        find_tile(job.grid, index, tile)
        lists = locate(buffers.copy_lists, operands, slot)
        tables = locate(buffers.rows, operands, slot)
        block, sums = locate(buffers.block, operands, slot), locate(buffers.sums, operands, slot)
        source = list_copies(x.window, tile, lists)
        result, y_lists = source, lists + x.window.table_bytes
        if not job.result.is_direct:
            result = list_copies(y, tile, y_lists)

        is_inside, corner = corner_inside(x.window, tile)
        is_in_place, width = is_inside and x.allows_in_place, w.final.columns
        a = x.in_place if is_in_place else x.packed
        steps = locate(buffers.steps, operands, slot)
        list_tap_steps(a.taps, w.taps, job.inputs.block, steps)
        dead_taps = _drop_dead_taps(job, tile, steps)
        if job.inputs.block < job.inputs.size:
            gemm.list_rows(tables, job.positions, width * job.item_size)
        for phase in range(len(w.taps.per_phase)):
            _list_phase(job, tile, a, tables, phase)
        if source.is_padded:
            for at in range(block, block + x.block_bytes, x.plane_bytes):
                clear_padding(x.window, source, at, x.plane_bytes)

        for panel in range(first, first + panels):
            group, place = divmod(panel, w.per_group)
            channel, output = group * job.inputs.size, group * job.outputs + place * width
            outputs = min(width, job.outputs - place * width)
            if not is_in_place and (place == 0 or panel == first):
                copy(x.window, source, operands.x, channel, job.inputs.size, block)
            queue = new_queue(locate(buffers.queue, operands, slot), buffers.queue.nbytes)
            if not job.result.is_direct:
                look_ahead_out(y, result, operands, output, outputs, queue)
            if queue and panel == job.panels.size - 1:
                find_tile(job.grid, index + 1, tile)
                coming = list_copies(x.window, tile, lists)
                look_ahead(x.window, coming, operands.x, 0, job.inputs.size, queue)
            in_array = operands.x + corner + channel * x.window.channel_stride
            start = in_array if is_in_place else block
            _multiply_panel(job, operands, slot, panel, _TileInput(a, start, dead_taps), queue)
            if not job.result.is_direct:
                copy_out(y, result, operands, output, outputs, sums)

    return convolve_tile
