"""The two poolings that are not convolutions: the maximum, and the mean of whole planes."""

import math
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Layout, Problem, Shape, ceil_div
from convws._cpu import machine
from convws._cpu.implicit import depthwise, planar_planning
from convws._cpu.jit.compiler import Body, kernel
from convws._cpu.jit.simd import (
    Vector,
    cast,
    lane_sums,
    load,
    maximum,
    registers,
    splat,
    store,
    store_some,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, records
from convws._cpu.jit.team import Operands
from convws._cpu.launch import Launch
from convws._cpu.micro.gemm import Microkernels, Product, Step
from convws._cpu.ops.elementwise import MINIMUM_BYTES, contiguous_tiles, merge_axes, tile_window
from convws._cpu.pack.blocks import count_columns, is_channels_last
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import MAX_AXES, Grid, Tile, blocks, find_tile
from convws._cpu.pack.window import Window, clear, copy, list_copies
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import INDEX, PerThread, Scratch, locate, spread

_VECTORS = 4
_PLANE_BYTES, _PLANES_BYTES = 8 * 1024, 14 * 1024
_WIDE = np.dtype(np.float64)  # for adding up tiles, of which a large plane has thousands


@kernel
def _maximum_strips(dtype: DType, lanes: int) -> Body:
    kind, size, vector_bytes = Vector(dtype, lanes), dtype.itemsize, lanes * dtype.itemsize

    def maximum_strips(product: Product, first_row: int, stop_row: int) -> None:
        steps, largest = records(Step, product.steps), registers(kind, _VECTORS)
        for column in range(0, product.n, _VECTORS * lanes):
            for k in range(product.k):
                for v in range(_VECTORS):
                    vector = load(kind, product.b + steps[k].b + column * size + v * vector_bytes)
                    largest[v] = maximum(largest[v], vector) if k else vector
            for v in range(_VECTORS):
                place = product.c.address + column * size + v * vector_bytes
                store_some(place, largest[v], product.n - column - v * lanes, 1)

    return maximum_strips


def maxima(problem: Problem, budget: float, threads: int) -> Schedule:
    """Run a depthwise layer that takes its taps' maximum. Replicated padding never changes one."""
    is_pixels = is_channels_last(problem.x) and problem.dtype.kind == "f"
    if is_pixels and (across := depthwise.launch(problem, budget, threads, takes_maximum=True)):
        return across
    strips = _maximum_strips(problem.dtype, lanes := machine.current.lanes(problem.dtype))
    return planar_planning.launch(
        problem, budget, threads, kernels=Microkernels(strips, strips, 1, _VECTORS * lanes)
    )


class _MeanJob(NamedTuple):
    grid: Grid  # over one plane
    tiles: int
    elements: int
    source: Window
    result: Window
    channels: int
    channel_block: int
    sample_stride: int
    result_sample_stride: int
    blocks: PerThread
    sums: PerThread
    table: PerThread


@kernel
def _average_planes(dtype: DType, lanes: int) -> Body:
    kind, scalar, size, add_up = (
        Vector(dtype, lanes),
        Vector(dtype, 1),
        dtype.itemsize,
        lane_sums(1),
    )
    wide = Vector(_WIDE, 1)

    def average_planes(job: _MeanJob, operands: Operands, index: int, slot: int) -> None:
        sample, channel_index = divmod(index, blocks(job.channels, job.channel_block))
        first, pitch = channel_index * job.channel_block, job.source.channel_pitch
        channels = min(job.channel_block, job.channels - first)
        x, table = operands.x + sample * job.sample_stride, locate(job.table, operands, slot)
        planes, sums = locate(job.blocks, operands, slot), locate(job.sums, operands, slot)
        tile = Tile(local_table(MAX_AXES), local_table(MAX_AXES))
        total, part = registers(kind, 1), registers(scalar, 1)
        clear(sums, 8 * channels)
        for tile_index in range(job.tiles):
            find_tile(job.grid, tile_index, tile)
            nbytes = count_columns(job.source, tile) * size
            copy(job.source, list_copies(job.source, tile, table), x, first, channels, planes)
            for channel in range(channels):
                at, total[0] = planes + channel * pitch, zeros(kind)
                stop = at + nbytes
                store(stop, total[0])  # fills the last vector
                while at < stop:
                    total[0], at = total[0] + load(kind, at), opaque(at + lanes * size)
                add_up(total, part)
                store(sums + 8 * channel, load(wide, sums + 8 * channel) + cast(wide, part[0]))
        for channel in range(channels):
            mean = load(wide, sums + 8 * channel) / splat(wide, job.elements)
            store(planes + channel * size, cast(scalar, mean))
        tile.starts[0], tile.extents[0] = first, channels
        y = operands.y + sample * job.result_sample_stride
        copy(job.result, list_copies(job.result, tile, table), y, 0, 1, planes)

    return average_planes


def means(
    shape: Shape, x: Layout, y: Layout, dtype: DType, budget: float, threads: int
) -> Schedule:
    """Of each plane of `x`. It needs no more scratch than an elementwise operation."""
    batch, channels, size = *shape[:2], dtype.itemsize
    sizes, (planes,) = merge_axes(shape[2:], [Layout(x.dtype, x.strides[2:])])
    grid = contiguous_tiles(sizes, _PLANE_BYTES // size)
    pitch = spread(math.prod(grid.extents) * size + machine.current.vector_bytes)
    block = min(channels, _PLANES_BYTES // pitch)
    source = tile_window(Action.LOAD, planes, dtype, grid, x.strides[1], pitch)
    tasks = batch * ceil_div(channels, block)
    scratch = Scratch(int(max(1, min(threads, tasks, budget / MINIMUM_BYTES))))
    job = _MeanJob(
        grid,
        grid.tiles,
        math.prod(sizes),
        source,
        tile_window(
            Action.STORE, Layout(y.dtype, y.strides[1:2]), dtype, Grid((channels,), (block,))
        ),
        channels,
        block,
        x.strides[0],
        y.strides[0],
        scratch.per_thread("planes", block * pitch, dtype),
        scratch.per_thread("sums", 8 * block, _WIDE),
        scratch.per_thread("offsets", source.table_bytes, INDEX),
    )
    task = _average_planes(dtype, machine.current.lanes(dtype))
    cycles = 0.2 * math.prod(shape) * size
    return single(
        Launch(task, job, operands=("x", "y"), tasks=tasks, scratch=scratch, cycles=cycles)
    )
