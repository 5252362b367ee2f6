"""Resampling one axis, to its nearest elements or linearly.

    for tile of the result, which spans two axes:                   a task
        for row and vector:
            y[i] = x[j] + fraction * (x[j + 1] - x[j]), where j + fraction is the place of i

Vectors run along another axis, if that is contiguous. Otherwise they have one lane.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import DType, Layout, Places, Shape
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Vector, cast, load_some, multiply_add, splat, store_some
from convws._cpu.jit.structs import local_table, opaque, table_at
from convws._cpu.launch import Launch
from convws._cpu.ops import matrices
from convws._cpu.ops.matrices import MOST_AXES, Dimension, corner_of
from convws._cpu.pack.grid import TaskGrid, TaskTile, find_tile
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import Scratch

_TASK_BYTES = 32 * 1024


class _ResamplingJob(NamedTuple):
    grid: TaskGrid
    axis: int
    size: int  # the size of x on that axis
    stride: int
    places: Places
    is_linear: int
    x_strides: Sequence[int]  # 0 on the resampled axis
    y_strides: Sequence[int]


class ResamplingOperands(NamedTuple):
    workspace: int
    x: int
    y: int
    phase: int  # if it is given, an integer that is added to the start of the places


@kernel
def _resample(source: DType, result: DType, dtype: DType, lanes: int) -> Body:
    x_kind, y_kind, kind = (Vector(each, lanes) for each in (source, result, dtype))

    @helper
    def neighbours(job: _ResamplingJob, below: int, rest: int) -> tuple[int, float]:
        """Return the offset of the lower one, and the share of the upper one."""
        is_between = job.is_linear and 0 <= below < job.size - 1
        fraction = rest / job.places.denominator if is_between else 0.0
        return min(max(below, 0), job.size - 1) * job.stride, fraction

    @helper
    def blend(x: int, upper: int, fraction: float, y: int, count: int) -> None:
        value = cast(kind, load_some(x_kind, x, count, 1))
        if fraction:
            other = cast(kind, load_some(x_kind, x + upper, count, 1)) * splat(kind, fraction)
            value = multiply_add(value, splat(kind, 1 - fraction), other)
        store_some(y, cast(y_kind, value), count, 1)

    def resample(job: _ResamplingJob, operands: ResamplingOperands, index: int, slot: int) -> None:
        tile = TaskTile(local_table(MOST_AXES), local_table(MOST_AXES))
        last = len(job.grid.sizes) - 1
        find_tile(job.grid, index, tile)
        step, denominator, upper = job.places.step, job.places.denominator, job.stride
        x_step, y_step, columns = job.x_strides[last], job.y_strides[last], tile.extents[last]
        whole, part = divmod(step, denominator)
        start = job.places.start + (table_at(operands.phase)[0] if operands.phase else 0)
        for _ in range(tile.extents[last - 1]):
            x = operands.x + corner_of(job.x_strides, tile)
            y = operands.y + corner_of(job.y_strides, tile)
            below, rest = divmod(tile.starts[job.axis] * step + start, denominator)
            (lower, fraction), i = neighbours(job, below, rest), 0
            while i < columns:
                blend(x + lower + i * x_step, upper, fraction, y + i * y_step, columns - i)
                i = opaque(i + lanes)
                if lanes == 1 and job.axis == last:
                    carry = int(rest + part >= denominator)  # branch-free on purpose: a hot loop
                    below, rest = below + whole + carry, rest + part - carry * denominator
                    lower, fraction = neighbours(job, below, rest)
            tile.starts[last - 1] += 1

    return resample


def kernel_for(source: DType, result: DType, dtype: DType, has_vectors: bool) -> Kernel:
    return _resample(source, result, dtype, machine.current.lanes(dtype) if has_vectors else 1)


def schedule(
    shape: Shape,
    axis: int,
    size: int,
    places: Places,
    is_linear: bool,
    x: Layout,
    y: Layout,
    dtype: DType,
    threads: int,
) -> Schedule:
    """`shape` is the result's, and `size` that of the axis in `x`."""
    others = matrices.dimensions(shape, [x, y])
    along = Dimension(others.pop(axis).size, (0, y.strides[axis]))
    axes = matrices.merged(others, 2, least=1)
    place = len([a for a in axes if a.size == 1 or abs(a.strides[1]) > abs(along.strides[1])])
    axes.insert(place, along)
    has_vectors = axes[-1].strides == (x.dtype.itemsize, y.dtype.itemsize)
    grid = matrices.matrix_grid(axes, dtype, _TASK_BYTES, least_rows=1)
    job = _ResamplingJob(
        grid=grid,
        axis=place,
        size=size,
        stride=x.strides[axis],
        places=places,
        is_linear=is_linear,
        x_strides=tuple(a.strides[0] for a in axes),
        y_strides=tuple(a.strides[1] for a in axes),
    )
    task, current = kernel_for(x.dtype, y.dtype, dtype, has_vectors), machine.current
    lanes = current.lanes(dtype) if has_vectors else 1
    cycles = 2 * current.costs.copy * math.prod(shape) / lanes
    return single(Launch(task, job, ("x", "y", "phase"), grid.tiles, Scratch(threads), cycles))
