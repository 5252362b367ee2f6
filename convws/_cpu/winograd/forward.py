"""The forward kernel. A task owns some pieces for some output channels of one group.

For each point, sums[tile, output channel] = inputs[tile, depth] @ weights[depth, output channel].
"""

from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Vector, load, registers, regroup, store
from convws._cpu.jit.structs import call, local_table, opaque, table_at
from convws._cpu.jit.team import Operands
from convws._cpu.micro.gemm import Product, Tiles, list_offsets, multiply
from convws._cpu.pack.grid import MAX_AXES, Box
from convws._cpu.pack.window import Route, clear, move, plot_route
from convws._cpu.scratch import Slab, locate
from convws._cpu.winograd.filters import Block, Filters, move_weights, transform_weights
from convws._cpu.winograd.pieces import (
    Pieces,
    Stager,
    Transformed,
    find_piece,
    from_points,
    transform_channels,
)
from convws._cpu.winograd.watch import Watch

PIECE_WORDS = 3  # each piece's tiles and its route's counts, before the route's table


class Job(NamedTuple):
    pieces: Pieces
    source: Stager
    result: Stager
    filters: Filters
    watch: Watch
    tiles: Tiles
    add_bias: Kernel
    plain: Kernel
    y_offset: int
    groups: int
    rows: int  # output channels of a group
    row_block: int  # of a task
    chunk_block: int  # chunks of output channels summed before they are transformed back
    channels: int
    channel_block: int  # for each product
    piece_block: int
    packed_offset: int  # -1 if each task transforms weights for itself
    weight_pitch: int  # between points
    tile_pitch: int
    input_pitch: int
    sum_pitch: int
    inputs: Slab
    sums: Slab
    panel: Slab
    staged: Slab
    magnitudes: Slab
    filter_scratch: Slab
    offsets: Slab
    routes: Slab  # the input's, then one for each piece's output


class Rows(NamedTuple):
    """Output channels of one group."""

    group: int
    first: int
    stop: int


@kernel
def add_bias(dtype: DType, lanes: int) -> Body:
    kind, cell, size = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize

    def add_bias(
        stager: Stager, bias: int, channels: int, plane: int, rows: int, width: int
    ) -> None:
        vector, pixel_bytes = registers(kind, 1), stager.pixel_bytes
        for first in range(0, channels, lanes):
            for i in range(lanes):
                regroup(cell, vector)[i] = load(cell, bias + min(first + i, channels - 1) * size)
            for row in range(rows):
                at = plane + row * stager.row_pitch + first * size
                stop = at + width * pixel_bytes
                while at < stop:
                    store(at, load(kind, at) + vector[0])
                    at = opaque(at + pixel_bytes)

    return add_bias


@helper
def _store_plane(
    job: Job, operands: Operands, route: Route, first: int, channels: int, plane: int, width: int
) -> None:
    y = job.result
    if operands.bias:
        bias = operands.bias + first * y.item_size
        call(job.add_bias, y, bias, channels, plane, job.pieces.rows.outputs, width)
    move(y.window, route, operands.y + job.y_offset, first, channels, plane)


@kernel
def plain() -> Body:
    def plain(
        job: Job,
        operands: Operands,
        slot: int,
        rows: Rows,
        source: Route,
        result: Route,
        height: int,
        width: int,
    ) -> None:
        """Convolve a wild piece tap by tap, in the buffers that would have transformed it."""
        x, y, filters = job.source, job.result, job.filters
        staged = locate(job.staged, operands, slot)
        weights = locate(job.filter_scratch, operands, slot)
        sums, offsets = staged + x.copies * x.plane_bytes, locate(job.offsets, operands, slot)
        list_offsets(offsets, x.chunk, filters.channel_pitch)
        for row in range(rows.first, rows.stop, y.chunk):
            count, first = min(y.chunk, rows.stop - row), rows.group * job.rows + row
            clear(sums, y.plane_bytes)
            for i, channel in enumerate(range(0, job.channels, x.chunk)):
                channels = min(x.chunk, job.channels - channel)
                move(
                    x.window,
                    source,
                    operands.x,
                    rows.group * job.channels + channel,
                    channels,
                    staged,
                )
                move_weights(
                    filters, operands.w, Block(rows.group, row, count, i, channels), weights
                )
                for c in range(x.copies):
                    copy = filters.copies[c]
                    for step in range(height * copy.rows * copy.columns):
                        line, tap = divmod(step, copy.rows * copy.columns)
                        down, across = divmod(tap, copy.columns)
                        pixels = staged + c * x.plane_bytes + (line + down) * x.row_pitch
                        taps = weights + copy.offset + down * filters.row_pitch
                        total = sums + line * y.row_pitch
                        product = Product(
                            width, y.chunk, channels,
                            pixels + across * x.pixel_bytes, x.pixel_bytes,
                            taps + across * filters.column_pitch, offsets,
                            total, y.pixel_bytes, total, y.pixel_bytes, 0, 0,
                        )  # fmt: skip
                        multiply(job.tiles, product)
            _store_plane(job, operands, result, first, count, sums, width)

    return plain


@helper
def _route_at(job: Job, routes: int, piece: int) -> int:
    return (
        routes
        + job.source.window.table_bytes
        + piece * (8 * PIECE_WORDS + job.result.window.table_bytes)
    )


@helper
def _transform_inputs(
    job: Job, operands: Operands, slot: int, first: int, rows: Rows
) -> tuple[int, int]:
    """Return the pieces and tiles that were transformed. Wild pieces are finished here instead."""
    box, last = Box(local_table(MAX_AXES), local_table(MAX_AXES)), len(job.source.window.axes) - 1
    routes, magnitudes = locate(job.routes, operands, slot), locate(job.magnitudes, operands, slot)
    pieces = total = 0
    for index in range(first, min(first + job.piece_block, job.pieces.number)):
        tiles = find_piece(job.pieces, index, box)
        if tiles == 0:
            continue
        entry = _route_at(job, routes, pieces)
        source = plot_route(job.source.window, box, routes)
        result = plot_route(job.result.window, box, entry + 8 * PIECE_WORDS)
        address = locate(job.inputs, operands, slot) + total * job.tile_pitch
        clear(magnitudes, job.watch.nbytes)
        transform_channels(
            job.source,
            source,
            operands.x,
            rows.group * job.channels,
            job.channels,
            tiles,
            locate(job.staged, operands, slot),
            Transformed(address, job.input_pitch, job.tile_pitch),
            job.watch.note,
            magnitudes,
        )
        height, width = box.extents[last - 1], box.extents[last]
        staged_width = (tiles - 1) * job.source.row_step + job.source.columns
        call(job.watch.judge, job.watch.limits, job.pieces, height, width, staged_width, magnitudes)
        if table_at(magnitudes)[0]:
            call(job.plain, job, operands, slot, rows, source, result, height, width)
        else:
            words = table_at(entry)
            words[0], words[1], words[2] = tiles, result.rows, result.runs
            pieces, total = pieces + 1, total + tiles
    return pieces, total


@helper
def _multiply_points(job: Job, operands: Operands, slot: int, rows: Rows, tiles: int) -> None:
    """The sums are `[chunk of output channels][point][tile][output channel]`."""
    filters, copies, pixel = job.filters, job.source.copies, job.filters.pixel_bytes
    points, chunks = filters.rows * filters.columns, -((rows.first - rows.stop) // filters.chunk)
    offsets, chunk_pitch = locate(job.offsets, operands, slot), points * job.weight_pitch
    for channel in range(0, job.channels, job.channel_block):
        stop = min(channel + job.channel_block, job.channels)
        depth, weights = (stop - channel) * copies, locate(job.panel, operands, slot)
        if job.packed_offset >= 0:
            first = rows.group * -(-job.rows // filters.chunk) + rows.first // filters.chunk
            weights = (
                operands.packed + job.packed_offset + first * chunk_pitch + channel * copies * pixel
            )
        else:
            scratch = locate(job.filter_scratch, operands, slot)
            for start in range(channel, stop, job.source.chunk):
                count, index = min(job.source.chunk, stop - start), start // job.source.chunk
                block = Block(rows.group, rows.first, rows.stop - rows.first, index, count)
                place = weights + (start - channel) * copies * pixel
                transform_weights(filters, operands.w, block, scratch, place, job.weight_pitch)
        inputs = locate(job.inputs, operands, slot) + channel * copies * job.source.item_size
        for point in range(points):
            for chunk in range(chunks):
                vectors = weights + chunk * chunk_pitch + point * job.weight_pitch
                coming = vectors + chunk_pitch
                if chunk == chunks - 1:
                    coming = weights + (point + 1) * job.weight_pitch
                sums = locate(job.sums, operands, slot) + (chunk * points + point) * job.sum_pitch
                product = Product(
                    tiles, filters.chunk, depth,
                    inputs + point * job.input_pitch, job.tile_pitch, vectors, offsets,
                    sums, pixel, sums if channel else 0, pixel,
                    coming if job.packed_offset >= 0 else 0, 0,
                )  # fmt: skip
                multiply(job.tiles, product)


@helper
def _store_outputs(job: Job, operands: Operands, slot: int, rows: Rows, pieces: int) -> None:
    y, plane = job.result, locate(job.staged, operands, slot)
    sums = locate(job.sums, operands, slot)
    for row in range(rows.first, rows.stop, y.chunk):
        count, first, done = min(y.chunk, rows.stop - row), rows.group * job.rows + row, 0
        for piece in range(pieces):
            entry = _route_at(job, locate(job.routes, operands, slot), piece)
            words = table_at(entry)
            values = Transformed(sums + done * y.pixel_bytes, job.sum_pitch, y.pixel_bytes)
            from_points(y, plane, plane + y.plane_bytes, words[0], values)
            route = Route(entry + 8 * PIECE_WORDS, words[1], words[2], 0)
            _store_plane(job, operands, route, first, count, plane, words[0] * y.row_step)
            done += words[0]
        sums += y.rows * y.columns * job.sum_pitch


@kernel
def convolve_pieces() -> Body:
    def convolve_pieces(job: Job, operands: Operands, index: int, slot: int) -> None:
        index, row_index = divmod(index, -(-job.rows // job.row_block))
        index, group = divmod(index, job.groups)
        first = row_index * job.row_block
        rows = Rows(group, first, min(first + job.row_block, job.rows))
        pieces, tiles = _transform_inputs(job, operands, slot, index * job.piece_block, rows)
        depth, step = job.channel_block * job.source.copies, job.chunk_block * job.filters.chunk
        list_offsets(locate(job.offsets, operands, slot), depth, job.filters.pixel_bytes)
        for row in range(rows.first, rows.stop if tiles else 0, step):
            some = Rows(group, row, min(row + step, rows.stop))
            _multiply_points(job, operands, slot, some, tiles)
            _store_outputs(job, operands, slot, some, pieces)

    return convolve_pieces
