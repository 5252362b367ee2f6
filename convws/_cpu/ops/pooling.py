"""The two poolings that are not convolutions: the maximum, and the mean of whole planes."""

import math
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Layout, Problem, Shape, ceil_div
from convws._cpu import implicit
from convws._cpu import machine as target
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
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, table_at
from convws._cpu.jit.team import Operands
from convws._cpu.launch import Launch
from convws._cpu.micro.gemm import Product, Tiles, tiles_for
from convws._cpu.ops.elementwise import MINIMUM_BYTES, box_window, contiguous_boxes, merge_axes
from convws._cpu.pack.grid import MAX_AXES, Box, Grid, find_box
from convws._cpu.pack.staging import count_columns
from convws._cpu.pack.window import Window, clear, move, plot_route
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import INDEX, Scratch, Slab, locate, spread

_PLANE_BYTES, _PLANES_BYTES = 8 * 1024, 14 * 1024
_WIDE = np.dtype(np.float64)  # for adding up boxes, of which a large plane has thousands


@kernel
def _maximum_tile(dtype: DType, lanes: int) -> Body:
    vectors = tiles_for(dtype, 1).columns // lanes
    kind, size, vector_bytes = Vector(dtype, lanes), dtype.itemsize, lanes * dtype.itemsize

    def maximum_tile(product: Product, first_row: int, tiles: int, height: int) -> None:
        offsets, largest = table_at(product.offsets), registers(kind, vectors)
        for column in range(0, product.columns * size, vectors * vector_bytes):
            for v in range(vectors):
                largest[v] = load(kind, product.vectors + column + offsets[0] + v * vector_bytes)
            for k in range(1, product.depth):
                source = product.vectors + column + offsets[k]
                for v in range(vectors):
                    largest[v] = maximum(largest[v], load(kind, source + v * vector_bytes))
            for v in range(vectors):
                store(product.sums + column + v * vector_bytes, largest[v])

    return maximum_tile


def maxima(problem: Problem, budget: float, threads: int) -> Schedule:
    """A depthwise layer that takes its taps' maximum. Replicated padding never changes one."""
    lanes, columns = target.current.lanes(problem.dtype), tiles_for(problem.dtype, 1).columns
    tiles = Tiles((_maximum_tile(problem.dtype, lanes),), columns)
    return implicit.with_tiles(problem, tiles, budget, threads)


class _MeanJob(NamedTuple):
    grid: Grid  # over one plane
    boxes: int
    cells: int
    source: Window
    result: Window
    channels: int
    channel_block: int
    sample_stride: int
    result_sample_stride: int
    blocks: Slab
    sums: Slab
    table: Slab


@kernel
def _average_planes(dtype: DType, lanes: int) -> Body:
    kind, cell, size, add_up = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize, lane_sums(1)
    wide = Vector(_WIDE, 1)

    def average_planes(job: _MeanJob, operands: Operands, index: int, slot: int) -> None:
        sample, channel_index = divmod(index, -(-job.channels // job.channel_block))
        first, pitch = channel_index * job.channel_block, job.source.channel_pitch
        channels = min(job.channel_block, job.channels - first)
        x, table = operands.x + sample * job.sample_stride, locate(job.table, operands, slot)
        blocks, sums = locate(job.blocks, operands, slot), locate(job.sums, operands, slot)
        box = Box(local_table(MAX_AXES), local_table(MAX_AXES))
        total, part = registers(kind, 1), registers(cell, 1)
        clear(sums, 8 * channels)
        for box_index in range(job.boxes):
            find_box(job.grid, box_index, box)
            nbytes = count_columns(job.source, box) * size
            move(job.source, plot_route(job.source, box, table), x, first, channels, blocks)
            for channel in range(channels):
                at, total[0] = blocks + channel * pitch, zeros(kind)
                stop = at + nbytes
                store(stop, total[0])  # fills the last vector
                while at < stop:
                    total[0], at = total[0] + load(kind, at), opaque(at + lanes * size)
                add_up(total, part)
                store(sums + 8 * channel, load(wide, sums + 8 * channel) + cast(wide, part[0]))
        for channel in range(channels):
            mean = load(wide, sums + 8 * channel) / splat(wide, job.cells)
            store(blocks + channel * size, cast(cell, mean))
        box.starts[0], box.extents[0] = first, channels
        y = operands.y + sample * job.result_sample_stride
        move(job.result, plot_route(job.result, box, table), y, 0, 1, blocks)

    return average_planes


def means(
    shape: Shape, x: Layout, y: Layout, dtype: DType, budget: float, threads: int
) -> Schedule:
    """Of each plane of `x`. It needs no more scratch than an elementwise operation."""
    batch, channels, size = *shape[:2], dtype.itemsize
    sizes, (planes,) = merge_axes(shape[2:], [Layout(x.dtype, x.strides[2:])])
    grid = contiguous_boxes(sizes, _PLANE_BYTES // size)
    pitch = spread(math.prod(grid.extents) * size + target.current.vector_bytes)
    block = min(channels, _PLANES_BYTES // pitch)
    source = box_window("load", planes, dtype, grid, x.strides[1], pitch)
    tasks = batch * ceil_div(channels, block)
    scratch = Scratch(int(max(1, min(threads, tasks, budget / MINIMUM_BYTES))))
    job = _MeanJob(
        grid,
        grid.boxes,
        math.prod(sizes),
        source,
        box_window("store", Layout(y.dtype, y.strides[1:2]), dtype, Grid((channels,), (block,))),
        channels,
        block,
        x.strides[0],
        y.strides[0],
        scratch.per_thread("planes", block * pitch, dtype),
        scratch.per_thread("sums", 8 * block, _WIDE),
        scratch.per_thread("offsets", source.table_bytes, INDEX),
    )
    task = _average_planes(dtype, target.current.lanes(dtype))
    cycles = 0.2 * math.prod(shape) * size
    return single(
        Launch(task, job, operands=("x", "y"), tasks=tasks, scratch=scratch, cycles=cycles)
    )
