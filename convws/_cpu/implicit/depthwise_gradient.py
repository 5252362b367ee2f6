"""The weight gradient of a channels-last depthwise layer, with vectors across its channels.

    for span of positions and block of channels:                    a task
        for tile of the span:
            list the address of each pixel of x and of y
            for stretch of positions, vector of channels, some taps, and position:
                sums[tap, channel] += x[position + tap, channel] * y[position, channel]
        copy the sums to the result

Nothing is packed. Spans and tiles depend only on the shapes, so threads never change the bits.
"""

import math
from typing import Any, NamedTuple

from convws._core.geometry import DType, Problem, ceil_div, even_block, round_up
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    load,
    multiply_add,
    prefetch_early,
    registers,
    store,
    unroll,
)
from convws._cpu.jit.structs import local_table, opaque, table_at
from convws._cpu.micro.lookahead import fetch
from convws._cpu.operands import ConvOperands
from convws._cpu.pack.blocks import BlockLayout, Positions, count_columns, has_native_pixels
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import MAX_AXES, Split, TaskGrid, TaskTile, blocks, find_block, find_tile
from convws._cpu.pack.taps import Taps, list_taps
from convws._cpu.pack.window import Window, clear, list_copies, list_pixels
from convws._cpu.partials import Partials, Spans, result_of_span
from convws._cpu.schedule import Schedule, array_cycles
from convws._cpu.scratch import INDEX, PerThread, aligned_total, locate

# By the taps of a row that share their loads, the taps that are summed at a time. Nine hide the
# FMA's latency, and are a whole 3x3 kernel.
TAPS_BY_RUN = {1: 9, 3: 9, 5: 10, 7: 7}
_NEIGHBOURS = 4  # positions that share their loads; with more, AVX2 would run out of registers
_MOST_TAPS, _MOST_VECTORS = 256, 32  # limits for a task, so that its sums stay in the caches
_TILE_POSITIONS = 1024
# Positions that go through all the channels, so that memory is read in order. Pixels a kilobyte
# apart share a few cache sets, so a kernel that reads them only once takes fewer.
_STRETCH, _SHORT_STRETCH = 24, 8


class _DepthwiseBuffers(NamedTuple):
    copy_list: PerThread
    offsets: PerThread  # each tap's offset in the table of x
    x_addresses: PerThread
    y_addresses: PerThread  # 0 for a padding lane
    zeros: PerThread  # the pixel that padding points to
    sums: PerThread  # `[vector][tap][lane]`


class _GradientJob(NamedTuple):
    grid: TaskGrid
    tiles: Split  # the tiles, in spans
    channels: Split
    source: Window
    gradient: Window
    taps: Taps
    kernel_size: int
    stretch: int
    x_lead: int  # the bytes from a window's centre to what is fetched meanwhile
    y_lead: int
    new_pixels: int  # pixels of x that each position is the first to read
    partials: Partials
    buffers: _DepthwiseBuffers


class _AddressTables(NamedTuple):
    """A tile's two tables of addresses."""

    x: int
    y: int
    columns: int


@kernel
def correlate_span(dtype: DType, lanes: int, run: int) -> Body:
    kind, scalar, size = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize
    vector_bytes, together = lanes * size, TAPS_BY_RUN[run]

    @helper
    def add_positions(sums: Any, x: int, y: int, shift: int, offsets: int, count: int) -> None:
        gradients = registers(kind, _NEIGHBOURS)
        for i in range(count):
            gradients[i] = load(kind, table_at(y)[i] + shift)
            unroll()
        for first in range(0, together, run):
            row = table_at(x + table_at(offsets)[first])
            for i in range(count + run - 1):
                value = load(kind, row[i] + shift)
                for t in range(run):
                    if 0 <= i - t < count:
                        sums[first + t] = multiply_add(value, gradients[i - t], sums[first + t])
                    unroll()
                unroll()
            unroll()

    @helper
    def are_live(y: int) -> bool:
        least = table_at(y)[0]
        for i in range(1, _NEIGHBOURS):
            least = min(least, table_at(y)[i])
        return bool(least != 0)

    @helper
    def add_products(
        job: _GradientJob,
        pixels: _AddressTables,
        shift: int,
        offsets: int,
        totals: int,
        x_ahead: int,
        y_ahead: int,
    ) -> tuple[int, int]:
        """Meanwhile prefetch as many bytes as are read. Return where the prefetches stopped."""
        sums, x, y = registers(kind, together), pixels.x, pixels.y
        x_bytes, stop = job.new_pixels * vector_bytes, y + 8 * pixels.columns
        for t in range(together):
            sums[t] = load(kind, totals + t * vector_bytes)
        while y < stop:
            count = 1
            if run > 1 and y + 8 * _NEIGHBOURS <= stop and are_live(y):
                add_positions(sums, x, y, shift, offsets, _NEIGHBOURS)
                count = _NEIGHBOURS
            elif table_at(y)[0]:
                add_positions(sums, x, y, shift, offsets, 1)
            x_ahead = fetch(prefetch_early, x_ahead, count * x_bytes)
            y_ahead = fetch(prefetch_early, y_ahead, count * vector_bytes)
            x, y = opaque(x + 8 * count), y + 8 * count
        for t in range(together):
            store(totals + t * vector_bytes, sums[t])
        return x_ahead, y_ahead

    @helper
    def list_addresses(window: Window, tile: TaskTile, array: int, lists: int, table: int) -> None:
        list_pixels(window, list_copies(window, tile, lists), array, vector_bytes, table)

    def correlate_span(job: _GradientJob, operands: ConvOperands, index: int, slot: int) -> None:
        buffers, taps = job.buffers, job.kernel_size
        span, first, channels = find_block(job.channels, index)
        stop = first + channels
        start = min(first, stop - lanes)  # the last vector steps back rather than overrun
        lists = locate(buffers.copy_list, operands, slot)
        offsets = locate(buffers.offsets, operands, slot)
        sums = locate(buffers.sums, operands, slot)
        x = locate(buffers.x_addresses, operands, slot)
        y = locate(buffers.y_addresses, operands, slot)
        zeros, pitch = locate(buffers.zeros, operands, slot), blocks(taps, together) * together
        clear(zeros, buffers.zeros.nbytes)
        clear(sums, buffers.sums.nbytes)
        clear(offsets, buffers.offsets.nbytes)  # spare taps read a pixel too, and are dropped
        list_taps(job.taps, 1, offsets)
        for t in range(taps):
            table_at(offsets)[t] = 8 * (table_at(offsets)[t] // vector_bytes)

        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        vectors = blocks(channels, lanes)
        first_tile = span * job.tiles.block
        for turn in range(first_tile, min(first_tile + job.tiles.block, job.tiles.size)):
            find_tile(job.grid, turn, tile)
            for i in range(buffers.x_addresses.nbytes // 8):
                table_at(x)[i] = zeros
            clear(y, buffers.y_addresses.nbytes)
            list_addresses(job.source, tile, operands.x + start * size, lists, x)
            list_addresses(job.gradient, tile, operands.y + start * size, lists, y)
            columns = count_columns(job.source, tile)
            x_ahead = table_at(x + table_at(offsets)[taps // 2])[0] + job.x_lead
            y_ahead = table_at(y)[0] + job.y_lead
            for column in range(0, columns, job.stretch):
                count = min(job.stretch, columns - column)
                pixels = _AddressTables(x + 8 * column, y + 8 * column, count)
                for v in range(vectors):
                    shift = (min(first + v * lanes, stop - lanes) - start) * size
                    for t in range(0, taps, together):
                        totals = sums + (v * pitch + t) * vector_bytes
                        x_ahead, y_ahead = add_products(
                            job, pixels, shift, offsets + 8 * t, totals, x_ahead, y_ahead
                        )

        result = result_of_span(job.partials, operands, span)
        for channel in range(first, stop):
            v = (channel - first) // lanes
            lane = channel - min(first + v * lanes, stop - lanes)
            own = sums + v * pitch * vector_bytes + lane * size
            for t in range(taps):
                store(result + (channel * taps + t) * size, load(scalar, own + t * vector_bytes))

    return correlate_span


def _covers(problem: Problem) -> bool:
    geometry, dtype = problem.geometry, problem.dtype
    return (
        geometry.in_channels == geometry.out_channels == geometry.groups
        and geometry.groups >= machine.current.lanes(dtype)
        and geometry.taps <= _MOST_TAPS
        and all(has_native_pixels(problem, a) for a in (problem.x, problem.y))
    )


def schedule(problem: Problem, budget: float, threads: int) -> Schedule | None:
    if not _covers(problem):
        return None
    geometry, dtype, current = problem.geometry, problem.dtype, machine.current
    lanes, positions, costs = current.lanes(dtype), Positions(problem), current.costs
    extents = positions.tile_of(_TILE_POSITIONS, _TILE_POSITIONS // 4)
    axes = positions.smallest(extents)
    block = BlockLayout(positions, extents, axes, pixel_bytes=current.vector_bytes)
    spans, vectors = Spans(problem, block.grid), ceil_div(geometry.groups, lanes)
    last = geometry.axes[-1]
    run = last.kernel if last.stride == last.dilation == 1 and last.kernel in TAPS_BY_RUN else 1
    x_pixels, taps = block.nbytes // current.vector_bytes, round_up(geometry.taps, TAPS_BY_RUN[run])
    sizes = {
        "copy list": block.list_bytes(),
        "tap offsets": 8 * taps,
        "input addresses": 8 * x_pixels,
        "gradient addresses": 8 * block.columns,
        "zeros": min(vectors, _MOST_VECTORS) * current.vector_bytes,
        "sums": min(vectors, _MOST_VECTORS) * taps * current.vector_bytes,
    }
    dtypes, thread_bytes = [INDEX] * 4 + [dtype] * 2, aligned_total(sizes.values())
    most = min(_MOST_VECTORS, vectors * spans.partials.number // (2 * threads))
    channels = Split(geometry.groups, lanes * even_block(vectors, most))
    tasks = channels.blocks  # in each span
    if not (fitting := spans.threads(threads, budget, tasks, thread_bytes)):
        return None
    scratch = spans.new_scratch(fitting)
    new_pixels = min(4, math.prod(axis.stride for axis in geometry.axes))
    reach = sum(a.span // 2 * stride for a, stride in zip(geometry.axes, problem.x.strides[2:]))
    is_crowded = problem.x.strides[-1] % 1024 == 0 and taps == TAPS_BY_RUN[run]
    stretch = _SHORT_STRETCH if is_crowded else _STRETCH
    job = _GradientJob(
        grid=block.grid,
        tiles=spans.tiles,
        channels=channels,
        source=block.input_window(),
        gradient=block.output_window(Action.LOAD, 0),
        taps=block.taps(),
        kernel_size=geometry.taps,
        stretch=stretch,
        x_lead=reach + stretch * new_pixels * problem.x.strides[-1],
        y_lead=stretch * problem.y.strides[-1],
        new_pixels=new_pixels,
        partials=spans.partials,
        buffers=_DepthwiseBuffers(*map(scratch.per_thread, sizes, sizes.values(), dtypes)),
    )
    loads = taps * (_NEIGHBOURS + run - 1) / (_NEIGHBOURS * run)
    cycles = math.prod(positions.sizes) * vectors * loads * (costs.load + 2 * costs.broadcast)
    cycles += spans.tiles.size * tasks * (costs.task + costs.element * x_pixels)
    cycles += array_cycles(problem) + spans.count * geometry.groups * geometry.taps * costs.element
    total = spans.schedule(correlate_span(dtype, lanes, run), job, tasks, scratch, cycles)
    return total._replace(batch_tile=extents[positions.batch_axis])
