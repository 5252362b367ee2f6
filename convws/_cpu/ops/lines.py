"""Functions of each *line* of an array along one axis: reductions, the softmax, and a layer norm.

    for tile of the other axes:                                     a task
        up to three times, for block of the axis:
            reduce it; sum a function of it and of that result; write a function of both

Vectors run *along* the lines if those are contiguous, and otherwise across them. Whatever a later
pass needs is computed again, so that no buffer grows with the axis.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from convws._core.geometry import DType, Layout, Shape, even_block
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    every_lane,
    lane_numbers,
    load_some,
    maximum,
    negative,
    splat,
    square_root,
    store_some,
    where_equal,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import local_table
from convws._cpu.launch import Launch
from convws._cpu.micro.activations import activation
from convws._cpu.operands import UnaryOperands
from convws._cpu.ops import matrices
from convws._cpu.ops.matrices import MOST_AXES, TiledArray, copy_tile, matrix_of
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import Split, TaskGrid, TaskTile, blocks, find_tile
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import PerThread, Scratch, locate, threads_or_one

REDUCTIONS, MAPS = ("sum", "max", "argmax"), ("softmax", "layer_norm")
_BLOCK_VECTORS = 128
_TASK_VECTORS = 512


class _LinesJob(NamedTuple):
    grid: TaskGrid
    line: Split  # in blocks
    constant: float  # a sum's divisor, a layer norm's epsilon, or the sign of what is compared
    source: TiledArray
    result: TiledArray
    block: PerThread


class _Run(NamedTuple):
    """The vectors of one block of a line, or of some lines side by side."""

    address: int
    pitch: int
    vectors: int
    elements: int  # along the line; or across, the lines


def _terms(kind: Vector, name: str) -> tuple[Callable[..., Lanes], ...]:
    """Return the second pass's `term(x, found, i)`, and the third's `mapped(x, found, total)`."""
    decay = activation("decay", kind)
    if name == "softmax":
        return (
            helper(lambda x, largest, i: decay(x - largest, x, x)),
            helper(lambda x, largest, scale: decay(x - largest, x, x) * scale),
        )
    if name == "layer_norm":
        return (
            helper(lambda x, mean, i: (x - mean) * (x - mean)),
            helper(lambda x, mean, scale: (x - mean) * scale),
        )

    @helper
    def minus_index(x: Lanes, largest: Lanes, i: Lanes) -> Lanes:
        """The largest of these is the first place of the maximum, which a NaN always is."""
        elsewhere = where_equal(x, x, splat(kind, -math.inf), negative(i))
        return where_equal(x, largest, negative(i), elsewhere)

    return minus_index, minus_index


@kernel
def _over_lines(dtype: DType, lanes: int, name: str, is_along: bool) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    (term, mapped), numbers = _terms(kind, name), lane_numbers(kind)
    first_adds, second_adds = name in ("sum", "layer_norm"), name in MAPS
    is_sum, is_max, is_argmax, is_norm = (name == n for n in (*REDUCTIONS, "layer_norm"))
    line_axis, other_axis = (1, 2) if is_along else (2, 1)  # counted from the end

    @helper
    def move_to(
        job: _LinesJob, x: TiledArray, array: int, tile: TaskTile, first: int, block: int
    ) -> _Run:
        rank, length = len(job.grid.sizes), min(job.line.block, job.line.size - first)
        tile.starts[rank - line_axis], tile.extents[rank - line_axis] = first, length
        address, pitch = matrix_of(x, array, tile, block)
        if is_along:
            return _Run(address, vector_bytes, blocks(length, lanes), length)
        return _Run(address, pitch, length, tile.extents[rank - other_axis])

    @helper
    def transfer(x: TiledArray, array: int, tile: TaskTile, block: int) -> None:
        copy_tile(x, array, tile, matrix_of(x, array, tile, block))

    @helper
    def count(run: _Run, i: int) -> int:
        return run.elements - i * lanes if is_along else run.elements

    def folding(adds: bool, function: Callable[..., Lanes]) -> Any:
        """Return one pass, which sums a function's values or else finds the largest."""
        combine = helper(lambda a, b: a + b) if adds else maximum
        neutral, spread = 0.0 if adds else -math.inf, every_lane(adds)

        @helper
        def fold(job: _LinesJob, x: int, tile: TaskTile, block: int, found: Lanes) -> Lanes:
            total = splat(kind, neutral)
            sign = splat(kind, job.constant if is_max or is_argmax else 1.0)
            for first in range(0, job.line.size, job.line.block):
                run, part = move_to(job, job.source, x, tile, first, block), splat(kind, neutral)
                transfer(job.source, x, tile, block)
                index = numbers() + splat(kind, first) if is_along else splat(kind, first)
                for i in range(run.vectors):
                    value = load_some(kind, run.address + i * run.pitch, count(run, i), 1) * sign
                    value = function(value, found, index)
                    if is_along and count(run, i) < lanes:
                        left = splat(kind, count(run, i))
                        value = where_less(numbers(), left, value, splat(kind, neutral))
                    part, index = (
                        combine(part, value),
                        index + splat(kind, lanes if is_along else 1),
                    )
                total = combine(total, part)
            return spread(total) if is_along else total

        return fold

    first_pass = folding(first_adds, helper(lambda x, found, i: x))
    second_pass = folding(second_adds, term)

    def over_lines(job: _LinesJob, operands: UnaryOperands, index: int, slot: int) -> None:
        tile = TaskTile(local_table(MOST_AXES), local_table(MOST_AXES))
        find_tile(job.grid, index, tile)
        axis, step = len(job.grid.sizes) - other_axis, 1 if is_along else lanes
        x, y, block = operands.x, operands.y, locate(job.block, operands, slot)
        start, stop = tile.starts[axis], tile.starts[axis] + tile.extents[axis]
        constant, size, one = (
            splat(kind, job.constant),
            splat(kind, job.line.size),
            splat(kind, 1.0),
        )
        for line in range(start, stop, step):
            tile.starts[axis], tile.extents[axis] = line, min(step, stop - line)
            found = first_pass(job, x, tile, block, one)
            if not second_adds:
                if is_argmax:
                    found = zeros(kind) - second_pass(job, x, tile, block, found)
                else:
                    found = found / constant if is_sum else found * constant
                at = len(job.grid.sizes) - line_axis
                tile.starts[at], tile.extents[at] = 0, 1
                address, _ = matrix_of(job.result, y, tile, block)
                store_some(address, found, tile.extents[axis], 1)
                transfer(job.result, y, tile, block)
                continue
            found = found / size if is_norm else found
            total = second_pass(job, x, tile, block, found)
            scale = one / (square_root(total / size + constant) if is_norm else total)
            for first in range(0, job.line.size, job.line.block):
                run = move_to(job, job.source, x, tile, first, block)
                transfer(job.source, x, tile, block)
                out = move_to(job, job.result, y, tile, first, block)
                for i in range(run.vectors):
                    value = load_some(kind, run.address + i * run.pitch, count(run, i), 1)
                    store_some(
                        out.address + i * out.pitch, mapped(value, found, scale), count(run, i), 1
                    )
                transfer(job.result, y, tile, block)

    return over_lines


def kernel_for(dtype: DType, name: str, is_along: bool) -> Kernel:
    return _over_lines(dtype, machine.current.lanes(dtype), name, is_along)


def schedule(
    name: str,
    constant: float,
    shape: Shape,
    axis: int,
    x: Layout,
    y: Layout,
    dtype: DType,
    budget: float,
    threads: int,
) -> Schedule:
    """`shape` is that of `x`. A reduction's result has one element on the axis."""
    current, others = machine.current, matrices.dimensions(shape, [y, x])
    line, lanes = others.pop(axis), current.lanes(dtype)
    *outer, last = matrices.merged(others, 2, least=1)
    is_along = line.strides[1] == x.dtype.itemsize and line.size >= min(lanes, 2 * last.size)
    unit = lanes if is_along else 1
    block = unit * even_block(-(-line.size // unit), _BLOCK_VECTORS)
    lines = min(last.size, max(1, _TASK_VECTORS * unit // line.size) * (lanes // unit))
    order = -1 if is_along else 1
    axes = [*outer, *(line, last)[::order]]
    sizes = (*(a.size for a in outer), *(1, last.size)[::order])
    grid = TaskGrid(sizes, (*[1] * len(outer), *(1, lines)[::order]))
    block_bytes = _BLOCK_VECTORS * current.vector_bytes
    scratch = Scratch(threads_or_one(min(threads, grid.tiles), budget, block_bytes))
    job = _LinesJob(
        grid=grid,
        line=Split(line.size, block),
        constant=constant,
        source=matrices.tiled_array(Action.LOAD, axes, 1, x.dtype, dtype),
        result=matrices.tiled_array(Action.STORE, axes, 0, y.dtype, dtype),
        block=scratch.per_thread("block", block_bytes, dtype),
    )
    vectors = math.prod(shape) / min(lanes, line.size if is_along else last.size)
    task, cycles = kernel_for(dtype, name, is_along), vectors * vector_cycles(name)
    return single(Launch(task, job, ("x", "y"), grid.tiles, scratch, cycles))


def vector_cycles(name: str) -> float:
    return {"softmax": 60, "layer_norm": 20}.get(name, 8) * machine.current.costs.fma
