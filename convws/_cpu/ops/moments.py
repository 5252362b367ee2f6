"""The mean and the variance of each plane, for global pooling and for normalisation.

    for sample, block of channels and part:                         a task
        for tile of that part's positions:
            sum it, and sum its squares about its own mean
            merge both into the part's moments

Moments are float64, `[sample][part][count, sum, squares][channel]`. They merge by Chan's formula,
which loses nothing to a large mean, so an image may be measured one tile after another.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Layout, Shape, ceil_div, even_block
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    broadcast,
    cast,
    lane_sums,
    lane_total,
    load,
    load_some,
    multiply_add,
    prefetch,
    registers,
    splat,
    store,
    store_some,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import call, local_table, opaque, table_address
from convws._cpu.launch import Launch
from convws._cpu.operands import UnaryOperands
from convws._cpu.ops import matrices
from convws._cpu.ops.matrices import MOST_AXES, Dimension, TiledArray, copy_tile, matrix_of
from convws._cpu.pack.copies import Action, Matrix
from convws._cpu.pack.grid import Split, TaskGrid, TaskTile, find_block, find_tile
from convws._cpu.pack.window import clear
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import PerThread, Scratch, locate, threads_or_one

STATISTICS = ("mean", "sum", "deviation", "inverse deviation")
_SUM, _DEVIATION = map(STATISTICS.index, ("sum", "deviation"))
_WIDE = np.dtype(np.float64)
_DOUBLE = Vector(_WIDE, 1)
_CHAIN = 64  # vectors that are added in the compute dtype, before float64 takes over
_SUMS = 4  # that share those, so that no addition waits for the last
_BLOCK_BYTES = 16 * 1024
_LEAD = 96  # how many vectors ahead they are prefetched


class _MomentsTile(NamedTuple):
    """A tile, and the moments of its first channel."""

    values: Matrix
    positions: int
    channels: int
    moments: int
    pitch: int  # bytes from the counts to the sums, and on to the squares
    has_squares: int


class _MomentsJob(NamedTuple):
    grid: TaskGrid  # tiles of one sample's positions
    tiles: int
    parts: int
    channels: Split
    source: TiledArray
    is_pixels: int  # whether the channels are a tile's columns instead of its rows
    sample_stride: int
    result_stride: int  # bytes between samples
    add_tile: Kernel
    has_squares: int
    adds: int
    block: PerThread


def _merger(wide: Vector) -> Callable[..., None]:
    @helper
    def merge(tile: _MomentsTile, channel: int, total: Lanes, squares: Lanes) -> None:
        at, left, pitch = tile.moments + 8 * channel, tile.channels - channel, tile.pitch
        count, added = load_some(wide, at, left, 1), splat(wide, tile.positions)
        earlier, total = load_some(wide, at + pitch, left, 1), cast(wide, total)
        store_some(at, count + added, left, 1)
        store_some(at + pitch, earlier + total, left, 1)
        if tile.has_squares:
            squares = load_some(wide, at + 2 * pitch, left, 1) + cast(wide, squares)
            gap = total * count - earlier * added
            scale = multiply_add(count * added, count + added, splat(wide, 1e-300))  # never 0
            store_some(at + 2 * pitch, squares + gap * gap / scale, left, 1)

    return merge


def _summer(kind: Vector, is_squared: bool) -> Callable[..., Lanes]:
    @helper
    def added(total: Lanes, at: int, lanes: int, mean: Lanes) -> Lanes:
        value = load_some(kind, at, lanes, 1)
        return multiply_add(value - mean, value - mean, total) if is_squared else total + value

    @helper
    def sum_vectors(at: int, pitch: int, count: int, lanes: int, mean: Lanes) -> Lanes:
        """Add up some vectors, or else their squares about a mean, once they are in L1."""
        sums = registers(kind, _SUMS)
        for i in range(_SUMS):
            sums[i] = zeros(kind)
        for _ in range(count // _SUMS):
            for i in range(_SUMS):
                if not is_squared:
                    prefetch(at + _LEAD * pitch)
                sums[i], at = added(sums[i], at, lanes, mean), opaque(at + pitch)
                unroll()
        for _ in range(count % _SUMS):
            sums[0], at = added(sums[0], at, lanes, mean), opaque(at + pitch)
        return (sums[0] + sums[1]) + (sums[2] + sums[3])

    return sum_vectors


@kernel
def _add_pixels(dtype: DType, lanes: int) -> Body:
    kind, size, merge = Vector(dtype, lanes), dtype.itemsize, _merger(Vector(_WIDE, lanes))
    sum_values, sum_squares = _summer(kind, False), _summer(kind, True)

    def add_pixels(tile: _MomentsTile) -> None:
        pitch, count = tile.values.pitch, tile.positions
        for channel in range(0, tile.channels, lanes):
            first, left = tile.values.address + channel * size, tile.channels - channel
            total, squares = sum_values(first, pitch, count, left, zeros(kind)), zeros(kind)
            if tile.has_squares:
                mean = total / splat(kind, count)
                squares = sum_squares(first, pitch, count, left, mean)
            merge(tile, channel, total, squares)

    return add_pixels


@kernel
def _add_planes(dtype: DType, lanes: int) -> Body:
    kind, scalar, size = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize
    add_up, merge = lane_sums(1), _merger(Vector(_WIDE, 1))

    sum_values, sum_squares = _summer(kind, False), _summer(kind, True)

    def add_planes(tile: _MomentsTile) -> None:
        vector, sums, word = registers(kind, 1), registers(scalar, 1), local_table(1)
        (count, rest), pitch = divmod(tile.positions, lanes), lanes * size
        for channel in range(tile.channels):
            first = tile.values.address + channel * tile.values.pitch
            last = first + count * pitch
            vector[0] = sum_values(first, pitch, count, lanes, zeros(kind))
            if rest:
                vector[0] = vector[0] + load_some(kind, last, rest, 1)
            add_up(vector, sums)
            total, squares = sums[0], zeros(scalar)
            if tile.has_squares:
                mean = total / splat(scalar, tile.positions)
                store(table_address(word), mean)
                means = broadcast(kind, table_address(word))
                vector[0] = sum_squares(first, pitch, count, lanes, means)
                add_up(vector, sums)
                squares = sums[0]
                for place in range(last, last + rest * size, size):
                    gap = load(scalar, place) - mean
                    squares = multiply_add(gap, gap, squares)
            merge(tile, channel, total, squares)

    return add_planes


@kernel
def _measure_part() -> Body:
    def measure_part(job: _MomentsJob, operands: UnaryOperands, index: int, slot: int) -> None:
        index, first, channels = find_block(job.channels, index)
        sample, part = divmod(index, job.parts)
        pitch = 8 * job.channels.size
        moments = operands.y + sample * job.result_stride + 3 * part * pitch + 8 * first
        for moment in range(0 if job.adds else 3):
            clear(moments + moment * pitch, 8 * channels)

        tile = TaskTile(local_table(MOST_AXES), local_table(MOST_AXES))
        last = len(job.grid.sizes) - 1
        x, block = operands.x + sample * job.sample_stride, locate(job.block, operands, slot)
        channel_axis, position_axis = (last, last - 1) if job.is_pixels else (last - 1, last)
        for turn in range(part * job.tiles // job.parts, (part + 1) * job.tiles // job.parts):
            find_tile(job.grid, turn, tile)
            tile.starts[channel_axis], tile.extents[channel_axis] = first, channels
            values, positions = matrix_of(job.source, x, tile, block), tile.extents[position_axis]
            copy_tile(job.source, x, tile, values)
            request = _MomentsTile(values, positions, channels, moments, pitch, job.has_squares)
            call(job.add_tile, request)

    return measure_part


def measure(
    shape: Shape,
    x: Layout,
    result: Layout,
    dtype: DType,
    budget: float,
    threads: int,
    *,
    parts: int,
    has_squares: bool,
    adds: bool,
) -> Schedule:
    """Write the moments of `x`, or add them to those that operand `y` holds."""
    current, (batch, channels, *space) = machine.current, matrices.dimensions(shape, [x])
    lanes, size = current.lanes(dtype), dtype.itemsize
    *outer, last = matrices.merged(space, 1, least=1)
    is_pixels = channels.size > 1 and (channels.strides[0] == x.dtype.itemsize or last.size < lanes)
    length = even_block(last.size, _CHAIN * (1 if is_pixels else lanes))
    unit = lanes if is_pixels else 1
    block = unit * even_block(ceil_div(channels.size, unit), _BLOCK_BYTES // (unit * length * size))
    block, one = min(block, channels.size), Dimension(1, channels.strides)
    axes = [*outer, last, one] if is_pixels else [*outer, one, last]
    extents = (*[1] * len(outer), *((length, 1) if is_pixels else (1, length)))
    grid = TaskGrid(tuple(axis.size for axis in axes), extents)
    source = matrices.tiled_array(Action.LOAD, axes, 0, x.dtype, dtype)
    source = source._replace(is_in_place=x.dtype == dtype and source.strides[-1] == size)

    tasks = batch.size * parts * ceil_div(channels.size, block)
    scratch = Scratch(threads_or_one(min(threads, tasks), budget, _BLOCK_BYTES))
    block_bytes = 0 if source.is_in_place else block * length * size
    job = _MomentsJob(
        grid=grid,
        tiles=grid.tiles,
        parts=parts,
        channels=Split(channels.size, block),
        source=source,
        is_pixels=is_pixels,
        sample_stride=batch.strides[0],
        result_stride=result.strides[0],
        add_tile=(_add_pixels if is_pixels else _add_planes)(dtype, lanes),
        has_squares=has_squares,
        adds=adds,
        block=scratch.per_thread("block", block_bytes, dtype),
    )
    cycles = 2 * math.prod(shape) / lanes * current.costs.copy
    return single(Launch(_measure_part(), job, ("x", "y"), tasks, scratch, cycles))


class _SummaryJob(NamedTuple):
    parts: int
    channels: int
    group: int  # channels that share a statistic
    statistic: int
    epsilon: float
    sample_stride: int
    result_strides: Sequence[int]


@kernel
def _summarise(dtype: DType) -> Body:
    stored = Vector(dtype, 1)

    def summarise(job: _SummaryJob, operands: UnaryOperands, sample: int, slot: int) -> None:
        pitch, y = 8 * job.channels, operands.y + sample * job.result_strides[0]
        for first in range(0, job.channels, job.group):
            corner = operands.x + sample * job.sample_stride + 8 * first
            parts = range(corner, corner + 3 * pitch * job.parts, 3 * pitch)
            count = total = squares = 0.0
            for part in parts:
                for at in range(part, part + 8 * job.group, 8):
                    count, total = count + _load_double(at), total + _load_double(at + pitch)
            mean = total / count
            value = total if job.statistic == _SUM else mean
            if job.statistic >= _DEVIATION:
                for part in parts:
                    for at in range(part, part + 8 * job.group, 8):
                        own_count = _load_double(at)
                        gap = _load_double(at + pitch) - mean * own_count
                        squares += _load_double(at + 2 * pitch) + gap * gap / max(own_count, 1.0)
                value = math.sqrt(squares / count + job.epsilon)
                value = value if job.statistic == _DEVIATION else 1 / value
            for channel in range(first, first + job.group):
                store(y + channel * job.result_strides[1], cast(stored, splat(_DOUBLE, value)))

    return summarise


@helper
def _load_double(address: int) -> float:
    return float(lane_total(load(_DOUBLE, address)))


def summarise(
    shape: Shape, moments: Layout, result: Layout, statistic: str, group: int, epsilon: float
) -> Schedule:
    """Write one of the `STATISTICS` for each channel. `epsilon` is added to a variance."""
    batch, parts, _, channels = shape
    job = _SummaryJob(
        parts=parts,
        channels=channels,
        group=group,
        statistic=STATISTICS.index(statistic),
        epsilon=epsilon,
        sample_stride=moments.strides[0],
        result_strides=result.strides[:2],
    )
    task, cycles = _summarise(result.dtype), math.prod(shape) * machine.current.costs.element
    return single(Launch(task, job, ("x", "y"), batch, Scratch(1), cycles))
