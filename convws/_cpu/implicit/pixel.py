"""The pixel form: vectors across output channels, and the input broadcast from where it lies.

    for tile of positions and block of panels:                      a task
        pack the tile's input, unless it meets no padding and may be read in place
        for panel of output channels, block of input channels, and cell (see `segments`):
            y[position, output channel] += x[position, k] * panel[k, output channel]

A channels-last result is stored from the registers, each phase straight to its own pixels. Any
other passes through a block of sums that is channels-last, and is transposed from there.
"""

from collections.abc import Sequence
from typing import NamedTuple

from convws._cpu.implicit.segments import Segment
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import Table, local_table, records
from convws._cpu.micro import gemm
from convws._cpu.micro.epilogue import Finish
from convws._cpu.micro.gemm import Microkernels, PixelRun, Prefetch, Product, Rows
from convws._cpu.micro.lookahead import new_queue
from convws._cpu.operands import ConvOperands, residual_offset
from convws._cpu.pack.copies import CopyList
from convws._cpu.pack.grid import (
    MAX_AXES,
    Split,
    TaskGrid,
    TaskTile,
    find_block,
    find_tile,
    list_positions,
)
from convws._cpu.pack.taps import Taps, list_steps
from convws._cpu.pack.window import (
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
    run_bytes: int = 0  # of a tile's input, if the one before it fetches that as one run


class PixelOutput(NamedTuple):
    """Matrix C: y itself if `is_direct`, or else a block of sums."""

    window: Window
    is_direct: int
    is_fetched: int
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


class PixelBuffers(NamedTuple):
    copy_lists: PerThread
    steps: PerThread
    cells: PerThread
    rows: PerThread  # three tables for all the cells: the partial sums', A's and C's
    queue: PerThread
    block: PerThread
    partial_sums: PerThread
    sums: PerThread


class PixelJob(NamedTuple):
    grid: TaskGrid
    rows: int  # of all phases of a whole tile
    segments: Sequence[Sequence[Segment]]
    batch_axis: int
    cells: int
    reads_padding: int
    panels: Split  # the panels of all groups, in blocks
    outputs: int  # output channels of a group
    channels: int  # input channels of a group
    inputs: Split  # those, in blocks; or a single step, if the microkernel reads whole pixels
    item_size: int
    source: PixelInput
    weights: Panels
    result: PixelOutput
    buffers: PixelBuffers


class _Cell(NamedTuple):
    number: int  # among those of the whole grid
    first_row: int  # in the tables
    rows: int
    products: int  # of one channel, in this cell and the tile's earlier ones
    a: int  # where its first position lies
    c: int


CELL_BYTES = 8 * len(_Cell._fields)


@helper
def _list_cells(job: PixelJob, tile: TaskTile, a: InputLayout, cells: int, tables: int) -> int:
    """List the cells that a tile meets and their rows, and return how many they are."""
    y, extents, count, row, products = job.result, local_table(MAX_AXES), 0, 0, 0
    for index in range(job.cells):
        rest, rows, taps, in_a, in_c = index, 1, 1, 0, 0
        for axis in range(len(job.segments) - 1, -1, -1):
            rest, place = divmod(rest, len(job.segments[axis]))
            segment, corner = job.segments[axis][place], tile.starts[axis]
            start = max(segment.start, corner)
            extents[axis] = min(segment.stop, corner + tile.extents[axis]) - start
            rows, taps = rows * max(extents[axis], 0), taps * segment.taps
            in_a += (start - corner) * a.pitches[axis]
            in_c += (start if y.is_direct else start - corner) * y.pitches[axis]
            in_c += segment.offset * y.strides[axis]
        if rows:
            list_positions(extents, a.pitches, tables + 8 * (job.rows + row))
            list_positions(extents, y.pitches, tables + 8 * (2 * job.rows + row))
            products += rows * taps
            records(_Cell, cells)[count] = _Cell(index, row, rows, products, in_a, in_c)
            count, row = count + 1, row + rows
    return count


@helper
def _list_cell_steps(job: PixelJob, a: Taps, index: int, steps: int) -> int:
    """Return the cell's taps."""
    part, taps = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES)), 1
    for axis in range(len(job.segments) - 1, -1, -1):
        index, place = divmod(index, len(job.segments[axis]))
        segment = job.segments[axis][place]
        if axis != job.batch_axis:
            own = axis - (axis > job.batch_axis)
            part.starts[own], part.extents[own] = segment.first_tap, segment.taps
            taps *= segment.taps
    list_steps(a, job.weights.taps, part, job.inputs.block, steps)
    return taps


class _TileInput(NamedTuple):
    """Matrix A of one tile and group."""

    taps: Taps
    corner: int
    cells: int
    listed: Table  # the cell whose steps are in their table, and its taps
    next_run: int  # the next tile's input, if this panel is to fetch it; or 0


@helper
def _multiply_panel(
    job: PixelJob, operands: ConvOperands, slot: int, panel: int, x: _TileInput, queue: int
) -> None:
    w, inputs, size, width = job.weights, job.inputs, job.item_size, job.weights.final.columns
    group, place = divmod(panel, w.per_group)
    columns, output = min(width, job.outputs - place * width), group * job.outputs + place * width
    sums, is_direct = locate(job.buffers.sums, operands, slot), job.result.is_direct
    c = operands.y + output * size if is_direct else sums
    bias = gemm.from_column_bias(operands.bias, output * size)
    tables = locate(job.buffers.rows, operands, slot)
    partials = locate(job.buffers.partial_sums, operands, slot)
    cells = records(_Cell, locate(job.buffers.cells, operands, slot))
    steps, block_bytes = locate(job.buffers.steps, operands, slot), inputs.block * w.channel_bytes
    final = w.final if columns == width else w.narrow
    for channel in range(0, inputs.size, inputs.block):
        channels = min(inputs.block, inputs.size - channel)
        is_last, fetched = channel + channels == inputs.size, 0
        b = operands.packed + panel * w.nbytes + channel * w.channel_bytes
        # Each cell fetches a part of the next weights or input, in proportion to its time.
        coming, coming_bytes = x.next_run, job.source.run_bytes if x.next_run and is_last else 0
        if w.is_far:
            coming, coming_bytes = b + block_bytes, block_bytes
        fetch_rate = coming_bytes / max(cells[x.cells - 1].products, 1)
        for i in range(x.cells):
            cell = cells[i]
            if x.listed[0] != cell.number:
                x.listed[0] = cell.number
                x.listed[1] = _list_cell_steps(job, x.taps, cell.number, steps)
            a_rows = tables + 8 * (job.rows + cell.first_row)
            partial = Rows(partials + cell.first_row * width * size, tables)
            nbytes = int(fetch_rate * cell.products) - fetched
            is_fetched = job.result.is_fetched if is_last else 0
            product = Product(
                m=cell.rows,
                n=columns,
                k=channels * x.listed[1],
                a=Rows(x.corner + cell.a + channel * x.taps.channel_pitch, a_rows),
                b=b,
                steps=steps,
                c=Rows(c + cell.c, a_rows + 8 * job.rows) if is_last else partial,
                start=gemm.from_matrix(partial.address, width * size) if channel else bias,
                finish=Finish(job.result.window.epilogue, residual_offset(operands)),
                fetch=Prefetch(is_fetched, coming + fetched, nbytes, queue),
                run=PixelRun(job.channels, w.taps.channel_pitch),
            )
            gemm.multiply(final if is_last else w.partial, product)
            fetched += nbytes


@kernel
def convolve_tile() -> Body:
    def convolve_tile(job: PixelJob, operands: ConvOperands, index: int, slot: int) -> None:
        x, w, y, buffers = job.source, job.weights, job.result.window, job.buffers
        next_tile, next_first, _ = find_block(job.panels, index + 1)
        index, first, panels = find_block(job.panels, index)
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        find_tile(job.grid, index, tile)
        lists = locate(buffers.copy_lists, operands, slot)
        tables = locate(buffers.rows, operands, slot)
        block, sums = locate(buffers.block, operands, slot), locate(buffers.sums, operands, slot)
        is_inside, corner = corner_inside(x.window, tile)
        is_in_place = x.allows_in_place and (is_inside or not job.reads_padding)
        source = result = CopyList(0, 0, 0, 0, is_padded=0)
        if not is_in_place:
            source = list_copies(x.window, tile, lists)
        if not job.result.is_direct:
            result = list_copies(y, tile, lists + x.window.table_bytes)

        a, width, listed = x.in_place if is_in_place else x.packed, w.final.columns, local_table(2)
        cells = _list_cells(job, tile, a, locate(buffers.cells, operands, slot), tables)
        if cells == 0:  # all its outputs lie in the gaps of a transposed convolution
            return
        listed[0] = -1
        if job.inputs.block < job.inputs.size:
            gemm.list_rows(tables, job.rows, width * job.item_size)
        if source.is_padded and job.reads_padding:
            for at in range(block, block + x.block_bytes, x.plane_bytes):
                clear_padding(x.window, source, at, x.plane_bytes)

        for panel in range(first, first + panels):
            group, place = divmod(panel, w.per_group)
            channel, output = group * job.channels, group * job.outputs + place * width
            outputs = min(width, job.outputs - place * width)
            if not is_in_place and (place == 0 or panel == first):
                copy(x.window, source, operands.x, channel, job.channels, block)
            queue = new_queue(locate(buffers.queue, operands, slot), buffers.queue.nbytes)
            if not job.result.is_direct:
                look_ahead_out(y, result, operands, output, outputs, queue)
            next_run = 0
            if panel == first + panels - 1 and next_tile != index and (queue or x.run_bytes):
                find_tile(job.grid, next_tile, tile)
                if x.run_bytes:
                    next_run = operands.x + corner_inside(x.window, tile)[1]
                else:
                    coming = list_copies(x.window, tile, lists)
                    next_channel = next_first // w.per_group * job.channels
                    look_ahead(x.window, coming, operands.x, next_channel, job.channels, queue)
            in_array = operands.x + corner + channel * x.window.channel_stride
            inputs = _TileInput(a.taps, in_array if is_in_place else block, cells, listed, next_run)
            _multiply_panel(job, operands, slot, panel, inputs, queue)
            if not job.result.is_direct:
                copy_out(y, result, operands, output, outputs, sums)

    return convolve_tile
