"""The overlap-save kernel. A task owns two boxes for some output channels of one group."""

from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._cpu.fft.fourier import Fourier, Pointwise, from_spectrum, to_spectrum
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    broadcast,
    largest_lane,
    load,
    magnitude,
    maximum,
    store,
    zeros,
)
from convws._cpu.jit.structs import call, local_table, opaque, table_address, table_at
from convws._cpu.jit.team import Operands
from convws._cpu.micro.gemm import Product, Tiles, list_offsets, multiply
from convws._cpu.outliers import Limits, is_swamped
from convws._cpu.pack.grid import MAX_AXES, Box, Grid, find_box
from convws._cpu.pack.window import Route, Window, clear, move, plot_route
from convws._cpu.scratch import Slab, locate


class Weights(NamedTuple):
    window: Window
    grid: Grid  # one box: the kernel
    offset: int  # of the first tap, which is the last in memory if the kernel is flipped
    group_stride: int
    row_stride: int
    row_taps: int


class Cells(NamedTuple):
    """Parts of a block so small that every window holds a whole one."""

    measure: Kernel
    limits: Limits
    rows: int
    row_pitch: int
    row_bytes: int
    height: int
    width_bytes: int


class Job(NamedTuple):
    fourier: Fourier
    grid: Grid
    boxes: int
    source: Window
    result: Window
    weights: Weights
    cells: Cells
    tiles: Tiles
    add_bias: Kernel
    groups: int
    rows: int  # output channels of a group
    row_block: int
    channels: int
    valid_bytes: int  # from a block's first output to its last
    spectra_offset: int  # of the weights', among the packed; 0 if each task makes its own
    blocks: Slab  # each is two planes: a spare, the sum, and one more than there are channels
    tables: Slab  # the kernel's route, then another route or a row of offsets


@kernel
def measure(dtype: DType, lanes: int) -> Body:
    kind, bits = Vector(dtype, lanes), Vector(np.dtype(f"i{dtype.itemsize}"), lanes)
    vector_bytes = lanes * dtype.itemsize

    def measure(cells: Cells, plane: int, extremes: int) -> None:
        """Widen the (smallest, largest) at `extremes` to take in each cell's largest magnitude."""
        found = table_at(extremes)
        for top in range(0, cells.rows, cells.height):
            for left in range(0, cells.row_bytes, cells.width_bytes):
                largest = zeros(bits)
                for row in range(top, min(top + cells.height, cells.rows)):
                    at = plane + row * cells.row_pitch + left
                    stop = at + min(cells.width_bytes, cells.row_bytes - left)
                    while at < stop:
                        largest = maximum(largest, magnitude(load(kind, at)))
                        at = opaque(at + vector_bytes)
                local = largest_lane(largest)
                found[0] = min(found[0], local if local else cells.limits.zero)
                found[1] = max(found[1], local)

    return measure


@kernel
def add_bias(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize

    def add_bias(bias: int, plane: int, nbytes: int) -> None:
        value = broadcast(kind, bias)
        for at in range(plane, plane + nbytes, vector_bytes):
            store(at, load(kind, at) + value)

    return add_bias


@helper
def _kernel_route(job: Job, table: int) -> Route:
    box = Box(local_table(MAX_AXES), local_table(MAX_AXES))
    find_box(job.weights.grid, 0, box)
    return plot_route(job.weights.window, box, table)


@helper
def _stage_weights(job: Job, w: int, route: Route, row: int, channel: int, block: int) -> None:
    weights, (group, row) = job.weights, divmod(row, job.rows)
    array = w + weights.offset + group * weights.group_stride + row * weights.row_stride
    clear(block, 2 * job.fourier.plane_bytes)
    move(weights.window, route, array, channel, 1, block)


@kernel
def transform_weights() -> Body:
    def transform_weights(job: Job, operands: Operands, index: int, slot: int) -> None:
        spare, (row, channel) = locate(job.blocks, operands, slot), divmod(index, job.channels)
        route = _kernel_route(job, locate(job.tables, operands, slot))
        _stage_weights(job, operands.w, route, row, channel, spare)
        spectrum = operands.packed + job.spectra_offset + 2 * job.fourier.plane_bytes * index
        to_spectrum(job.fourier, operands.packed, spare, spectrum)

    return transform_weights


@helper
def _correlate_spectra(job: Job, operands: Operands, route: Route, row: int, spare: int) -> None:
    fourier, block_bytes = job.fourier, 2 * job.fourier.plane_bytes
    total, spectra = spare + block_bytes, spare + 2 * block_bytes
    for channel in range(job.channels):
        weights = (
            operands.packed + job.spectra_offset + (row * job.channels + channel) * block_bytes
        )
        if job.spectra_offset == 0:
            weights = spectra + job.channels * block_bytes
            _stage_weights(job, operands.w, route, row, channel, spare)
            to_spectrum(fourier, operands.packed, spare, weights)
        spectrum, size = spectra + channel * block_bytes, fourier.rows * fourier.columns
        call(fourier.multiply, fourier, Pointwise(spectrum, weights, total, 1, channel, size))
    from_spectrum(fourier, operands.packed, total, spare)


@helper
def _correlate_plainly(
    job: Job, operands: Operands, route: Route, row: int, spare: int, offsets: int
) -> None:
    """For a wild pair of blocks: one product for each row of the kernel."""
    plane_bytes, size = job.fourier.plane_bytes, job.fourier.item_size
    weights, starts = spare + 4 * plane_bytes, table_at(route.table)
    list_offsets(offsets, job.weights.row_taps, size)
    clear(spare, 2 * plane_bytes)
    for channel in range(job.channels):
        _stage_weights(job, operands.w, route, row, channel, weights)
        for step in range(2 * route.rows):
            start, plane = starts[step // 2 * 2 + 1], step % 2 * plane_bytes
            staged = weights + (2 + 2 * channel) * plane_bytes + plane + start
            product = Product(
                1, job.valid_bytes // size, job.weights.row_taps,
                weights + start, 0, staged, offsets,
                spare + plane, plane_bytes, spare + plane, plane_bytes, 0, 0,
            )  # fmt: skip
            multiply(job.tiles, product)


@kernel
def convolve_pair() -> Body:
    def convolve_pair(job: Job, operands: Operands, index: int, slot: int) -> None:
        index, row_index = divmod(index, -(-job.rows // job.row_block))
        pair, group = divmod(index, job.groups)
        fourier = job.fourier
        plane_bytes = job.fourier.plane_bytes
        boxes = min(2, job.boxes - 2 * pair)
        spare, table = locate(job.blocks, operands, slot), locate(job.tables, operands, slot)
        kernel_route, table = _kernel_route(job, table), table + job.weights.window.table_bytes
        box, extremes = Box(local_table(MAX_AXES), local_table(MAX_AXES)), local_table(2)
        extremes[0], extremes[1] = job.cells.limits.largest, 0

        inputs = spare + 6 * plane_bytes
        clear(inputs, 2 * job.channels * plane_bytes)
        for part in range(boxes):
            find_box(job.grid, 2 * pair + part, box)
            route, plane = plot_route(job.source, box, table), inputs + part * plane_bytes
            move(job.source, route, operands.x, group * job.channels, job.channels, plane)
            for channel in range(job.channels):
                call(
                    job.cells.measure,
                    job.cells,
                    plane + 2 * channel * plane_bytes,
                    table_address(extremes),
                )
        is_wild = is_swamped(job.cells.limits, extremes[0], extremes[1])
        if not is_wild:
            for channel in range(job.channels):  # each spectrum takes the place before its block
                block = inputs + 2 * channel * plane_bytes
                to_spectrum(fourier, operands.packed, block, block - 2 * plane_bytes)

        first = group * job.rows + row_index * job.row_block
        for row in range(first, min(first + job.row_block, (group + 1) * job.rows)):
            if is_wild:
                _correlate_plainly(job, operands, kernel_route, row, spare, table)
            else:
                _correlate_spectra(job, operands, kernel_route, row, spare)
            for part in range(boxes):
                find_box(job.grid, 2 * pair + part, box)
                plane = spare + part * plane_bytes
                if operands.bias:
                    call(
                        job.add_bias,
                        operands.bias + row * fourier.item_size,
                        plane,
                        job.valid_bytes,
                    )
                move(job.result, plot_route(job.result, box, table), operands.y, row, 1, plane)

    return convolve_pair
