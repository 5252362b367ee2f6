"""The overlap-save kernel.

    for pair of tiles, group and block of output channels:          a task
        pack both tiles' input channels, check them for outliers, and transform them
        for output channel:
            for input channel: spectrum += input's spectrum * weights' spectrum
            transform it back, add the bias, and copy both tiles to y

A pair that holds an outlier is convolved directly instead.
"""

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
from convws._cpu.jit.structs import call, local_table, opaque, records, table_address, table_at
from convws._cpu.jit.team import Operands
from convws._cpu.micro.epilogue import UNFINISHED
from convws._cpu.micro.gemm import (
    NO_PREFETCH,
    Microkernels,
    Product,
    Rows,
    from_matrix,
    list_rows,
    list_steps,
    multiply,
)
from convws._cpu.outliers import Limits, has_outlier
from convws._cpu.pack.copies import CopyList, Row
from convws._cpu.pack.grid import MAX_AXES, Grid, Tile, blocks, find_tile
from convws._cpu.pack.window import Window, clear, copy, copy_out, list_copies
from convws._cpu.scratch import PerThread, locate


class Weights(NamedTuple):
    window: Window
    grid: Grid  # one tile: the kernel
    offset: int  # of the first tap, which is the last in memory if the kernel is flipped
    group_stride: int
    row_stride: int
    row_taps: int


class Screen(NamedTuple):
    """Parts of a block so small that every window holds a whole one."""

    measure: Kernel
    limits: Limits
    rows: int
    row_pitch: int
    row_bytes: int
    height: int
    width_bytes: int


class FftJob(NamedTuple):
    fourier: Fourier
    grid: Grid
    tiles: int
    source: Window
    result: Window
    weights: Weights
    screen: Screen
    kernels: Microkernels
    add_bias: Kernel
    groups: int
    rows: int  # output channels of a group
    row_block: int
    channels: int
    valid_bytes: int  # from a block's first output to its last
    spectra_offset: int  # of the weights', among the packed; 0 if each task makes its own
    planes: PerThread  # two for each of: a spare, the sum, and one more than there are channels
    tables: PerThread  # the kernel's copy list, then another or the fallback's tables


@kernel
def measure(dtype: DType, lanes: int) -> Body:
    kind, bits = Vector(dtype, lanes), Vector(np.dtype(f"i{dtype.itemsize}"), lanes)
    vector_bytes = lanes * dtype.itemsize

    def measure(screen: Screen, plane: int, extremes: int) -> None:
        """Widen the (smallest, largest) at `extremes` to take in each part's largest magnitude."""
        found = table_at(extremes)
        for top in range(0, screen.rows, screen.height):
            for left in range(0, screen.row_bytes, screen.width_bytes):
                largest = zeros(bits)
                for row in range(top, min(top + screen.height, screen.rows)):
                    at = plane + row * screen.row_pitch + left
                    stop = at + min(screen.width_bytes, screen.row_bytes - left)
                    while at < stop:
                        largest = maximum(largest, magnitude(load(kind, at)))
                        at = opaque(at + vector_bytes)
                local = largest_lane(largest)
                found[0] = min(found[0], local if local else screen.limits.zero)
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
def _list_kernel(job: FftJob, table: int) -> CopyList:
    tile = Tile(local_table(MAX_AXES), local_table(MAX_AXES))
    find_tile(job.weights.grid, 0, tile)
    return list_copies(job.weights.window, tile, table)


@helper
def _pack_weights(job: FftJob, w: int, where: CopyList, row: int, channel: int, block: int) -> None:
    weights, (group, row) = job.weights, divmod(row, job.rows)
    array = w + weights.offset + group * weights.group_stride + row * weights.row_stride
    clear(block, 2 * job.fourier.plane_bytes)
    copy(weights.window, where, array, channel, 1, block)


@kernel
def transform_weights() -> Body:
    def transform_weights(job: FftJob, operands: Operands, index: int, slot: int) -> None:
        spare, (row, channel) = locate(job.planes, operands, slot), divmod(index, job.channels)
        where = _list_kernel(job, locate(job.tables, operands, slot))
        _pack_weights(job, operands.w, where, row, channel, spare)
        spectrum = operands.packed + job.spectra_offset + 2 * job.fourier.plane_bytes * index
        to_spectrum(job.fourier, operands.packed, spare, spectrum)

    return transform_weights


@helper
def _correlate_spectra(
    job: FftJob, operands: Operands, where: CopyList, row: int, spare: int
) -> None:
    fourier, block_bytes = job.fourier, 2 * job.fourier.plane_bytes
    total, spectra = spare + block_bytes, spare + 2 * block_bytes
    for channel in range(job.channels):
        weights = (
            operands.packed + job.spectra_offset + (row * job.channels + channel) * block_bytes
        )
        if job.spectra_offset == 0:
            weights = spectra + job.channels * block_bytes
            _pack_weights(job, operands.w, where, row, channel, spare)
            to_spectrum(fourier, operands.packed, spare, weights)
        spectrum, size = spectra + channel * block_bytes, fourier.rows * fourier.columns
        call(fourier.multiply, fourier, Pointwise(spectrum, weights, total, 1, channel, size))
    from_spectrum(fourier, operands.packed, total, spare)


@helper
def _correlate_directly(
    job: FftJob, operands: Operands, where: CopyList, row: int, spare: int, offsets: int
) -> None:
    """Take one product for each row of the kernel."""
    plane_bytes, size = job.fourier.plane_bytes, job.fourier.item_size
    weights, rows = spare + 4 * plane_bytes, records(Row, where.rows)
    only_row = list_rows(offsets, 1, 0)
    steps = list_steps(offsets + 8, job.weights.row_taps, size, size)
    clear(spare, 2 * plane_bytes)
    for channel in range(job.channels):
        _pack_weights(job, operands.w, where, row, channel, weights)
        for i in range(where.row_count):
            for plane in (0, plane_bytes):
                product = Product(
                    m=1,
                    n=job.valid_bytes // size,
                    k=job.weights.row_taps,
                    a=Rows(weights + rows[i].block, only_row),
                    b=weights + (2 + 2 * channel) * plane_bytes + plane + rows[i].block,
                    steps=steps,
                    c=Rows(spare + plane, only_row),
                    start=from_matrix(spare + plane, 0),
                    finish=UNFINISHED,
                    fetch=NO_PREFETCH,
                )
                multiply(job.kernels, product)


@kernel
def convolve_pair() -> Body:
    def convolve_pair(job: FftJob, operands: Operands, index: int, slot: int) -> None:
        index, row_index = divmod(index, blocks(job.rows, job.row_block))
        pair, group = divmod(index, job.groups)
        fourier = job.fourier
        plane_bytes = job.fourier.plane_bytes
        tiles = min(2, job.tiles - 2 * pair)
        spare, table = locate(job.planes, operands, slot), locate(job.tables, operands, slot)
        kernel_list, table = _list_kernel(job, table), table + job.weights.window.table_bytes
        tile, extremes = Tile(local_table(MAX_AXES), local_table(MAX_AXES)), local_table(2)
        extremes[0], extremes[1] = job.screen.limits.largest, 0

        inputs = spare + 6 * plane_bytes
        clear(inputs, 2 * job.channels * plane_bytes)
        for part in range(tiles):
            find_tile(job.grid, 2 * pair + part, tile)
            where, plane = list_copies(job.source, tile, table), inputs + part * plane_bytes
            copy(job.source, where, operands.x, group * job.channels, job.channels, plane)
            for channel in range(job.channels):
                own = plane + 2 * channel * plane_bytes
                call(job.screen.measure, job.screen, own, table_address(extremes))
        falls_back = has_outlier(job.screen.limits, extremes[0], extremes[1])
        if not falls_back:
            for channel in range(job.channels):  # each spectrum takes the place before its block
                block = inputs + 2 * channel * plane_bytes
                to_spectrum(fourier, operands.packed, block, block - 2 * plane_bytes)

        first = group * job.rows + row_index * job.row_block
        for row in range(first, min(first + job.row_block, (group + 1) * job.rows)):
            if falls_back:
                _correlate_directly(job, operands, kernel_list, row, spare, table)
            else:
                _correlate_spectra(job, operands, kernel_list, row, spare)
            for part in range(tiles):
                find_tile(job.grid, 2 * pair + part, tile)
                plane = spare + part * plane_bytes
                if operands.bias:
                    bias = operands.bias + row * fourier.item_size
                    call(job.add_bias, bias, plane, job.valid_bytes)
                copy_out(job.result, list_copies(job.result, tile, table), operands, row, 1, plane)

    return convolve_pair
