"""Resampling one axis through a filter of several taps: cubic, or widened against aliasing.

    for tile of the result, which spans two axes:                   a task
        for element of the resampled axis:
            list its taps and their weights
            for the rest of the tile, and vector: y = sum of weight * x[tap]

Vectors run along another axis, if that is contiguous. Otherwise they have one lane.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import DType, Layout, Places, Shape
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    broadcast,
    cast,
    load_some,
    multiply_add,
    splat,
    store,
    store_some,
    zeros,
)
from convws._cpu.jit.structs import local_table, table_at
from convws._cpu.launch import Launch
from convws._cpu.ops import matrices
from convws._cpu.ops.matrices import MOST_AXES, Dimension, corner_of
from convws._cpu.ops.resampling import ResamplingOperands
from convws._cpu.pack.grid import TaskGrid, TaskTile, find_tile
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import INDEX, PerThread, Scratch, locate, threads_or_one

_TASK_BYTES, _LEAST_ROWS = 32 * 1024, 16


class Filter(NamedTuple):
    is_cubic: int  # or else it is a triangle
    slope: float  # a cubic's, at a distance of 1
    width: float  # elements of the input to one unit of distance
    drops_outside: int  # or else the edges repeat

    @property
    def reach(self) -> int:
        """The taps are so many at or below a place, and as many above it."""
        return math.ceil((1 + self.is_cubic) * self.width)


class _FilteringJob(NamedTuple):
    grid: TaskGrid
    axis: int  # one of the last two
    size: int  # the size of x on that axis
    stride: int
    places: Places
    filter: Filter
    reach: int
    x_strides: Sequence[int]  # 0 on the resampled axis
    y_strides: Sequence[int]
    taps: PerThread  # an offset and a weight for each


@helper
def _weight(shape: Filter, distance: float) -> float:
    t, a = abs(distance) / shape.width, shape.slope
    if not shape.is_cubic:
        return max(1 - t, 0.0)
    if t <= 1:
        return ((a + 2) * t - (a + 3)) * t * t + 1
    return a * (((t - 5) * t + 8) * t - 4) if t < 2 else 0.0


@kernel
def _filter(source: DType, result: DType, dtype: DType, lanes: int) -> Body:
    x_kind, y_kind, kind = (Vector(each, lanes) for each in (source, result, dtype))
    scalar = Vector(dtype, 1)

    @helper
    def list_taps(job: _FilteringJob, place: int, table: int) -> tuple[int, float]:
        """Return the end of the list, and the sum of the weights."""
        (below, rest), total = divmod(place, job.places.denominator), 0.0
        for tap in range(below + 1 - job.reach, below + 1 + job.reach):
            weight = _weight(job.filter, tap - below - rest / job.places.denominator)
            if weight and (0 <= tap < job.size or not job.filter.drops_outside):
                table_at(table)[0] = min(max(tap, 0), job.size - 1) * job.stride
                store(table + 8, splat(scalar, weight))
                table, total = table + 16, total + weight
        return table, total

    def filter_tile(
        job: _FilteringJob, operands: ResamplingOperands, index: int, slot: int
    ) -> None:
        tile = TaskTile(local_table(MOST_AXES), local_table(MOST_AXES))
        find_tile(job.grid, index, tile)
        axis, other, table = (
            job.axis,
            2 * len(job.grid.sizes) - 3 - job.axis,
            locate(job.taps, operands, slot),
        )
        start = job.places.start + (table_at(operands.phase)[0] if operands.phase else 0)
        x, y = (
            operands.x + corner_of(job.x_strides, tile),
            operands.y + corner_of(job.y_strides, tile),
        )
        x_step, y_step, count = job.x_strides[other], job.y_strides[other], tile.extents[other]
        for element in range(tile.starts[axis], tile.starts[axis] + tile.extents[axis]):
            stop, total = list_taps(job, start + element * job.places.step, table)
            scale = splat(kind, 1 / total)
            for i in range(0, count, lanes):
                value = zeros(kind)
                for tap in range(table, stop, 16):
                    own = load_some(x_kind, x + i * x_step + table_at(tap)[0], count - i, 1)
                    value = multiply_add(cast(kind, own), broadcast(kind, tap + 8), value)
                store_some(y + i * y_step, cast(y_kind, value * scale), count - i, 1)
            y += job.y_strides[axis]

    return filter_tile


def kernel_for(source: DType, result: DType, dtype: DType, has_vectors: bool) -> Kernel:
    return _filter(source, result, dtype, machine.current.lanes(dtype) if has_vectors else 1)


def schedule(
    shape: Shape,
    axis: int,
    size: int,
    places: Places,
    taps: Filter,
    x: Layout,
    y: Layout,
    dtype: DType,
    budget: float,
    threads: int,
) -> Schedule:
    """`shape` is the result's, and `size` that of the axis in `x`."""
    others = matrices.dimensions(shape, [x, y])
    along = Dimension(others.pop(axis).size, (0, y.strides[axis]))
    *outer, last = matrices.merged(others, 2, least=1)
    has_vectors = last.strides == (x.dtype.itemsize, y.dtype.itemsize)
    axes = [*outer, along, last] if has_vectors else [*outer, last, along]
    grid = matrices.matrix_grid(axes, dtype, _TASK_BYTES, 1 if has_vectors else _LEAST_ROWS)
    scratch = Scratch(threads_or_one(threads, budget, 32 * taps.reach))
    job = _FilteringJob(
        grid=grid,
        axis=len(outer) + (not has_vectors),
        size=size,
        stride=x.strides[axis],
        places=places,
        filter=taps,
        reach=taps.reach,
        x_strides=tuple(a.strides[0] for a in axes),
        y_strides=tuple(a.strides[1] for a in axes),
        taps=scratch.per_thread("taps", 32 * taps.reach, INDEX),
    )
    task, current = kernel_for(x.dtype, y.dtype, dtype, has_vectors), machine.current
    lanes = current.lanes(dtype) if has_vectors else 1
    cycles = 2 * taps.reach * current.costs.copy * math.prod(shape) / lanes
    return single(Launch(task, job, ("x", "y", "phase"), grid.tiles, scratch, cycles))
