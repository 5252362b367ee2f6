"""The softmax along one axis, with vectors across the others.

    for tile of the other axes:                                     a task
        three times, for block of the axis:
            find the largest; sum the exponentials; divide them by that sum

The exponentials are computed twice, so that no buffer grows with the axis.
"""

import math
from typing import NamedTuple

from convws._core.geometry import DType, Layout, Shape, even_block
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import Lanes, Vector, load_some, maximum, splat, store_some, zeros
from convws._cpu.jit.structs import local_table
from convws._cpu.launch import Launch
from convws._cpu.micro.activations import activation
from convws._cpu.operands import UnaryOperands
from convws._cpu.ops import matrices
from convws._cpu.ops.matrices import MOST_AXES, TiledArray, copy_tile, matrix_of
from convws._cpu.pack.copies import Action, Matrix
from convws._cpu.pack.grid import Split, TaskGrid, TaskTile, find_tile
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import PerThread, Scratch, locate, threads_or_one

_BLOCK_ROWS = 128
_TASK_VECTORS = 512


class _SoftmaxJob(NamedTuple):
    grid: TaskGrid
    rows: Split  # the softmax's axis, in blocks
    source: TiledArray
    result: TiledArray
    block: PerThread


@kernel
def _normalise(dtype: DType, lanes: int) -> Body:
    kind, decay = Vector(dtype, lanes), activation("decay", Vector(dtype, lanes))

    @helper
    def fetch(job: _SoftmaxJob, x: int, tile: TaskTile, row: int, block: int) -> tuple[Matrix, int]:
        """Move the tile to a block of rows, and return its values and their number."""
        axis = len(job.grid.sizes) - 2
        tile.starts[axis], tile.extents[axis] = row, min(job.rows.block, job.rows.size - row)
        values = matrix_of(job.source, x, tile, block)
        copy_tile(job.source, x, tile, values)
        return values, tile.extents[axis]

    @helper
    def weight(values: Matrix, row: int, columns: int, largest: Lanes) -> Lanes:
        x = load_some(kind, values.address + row * values.pitch, columns, 1)
        return decay(x - largest, largest, largest)

    def normalise(job: _SoftmaxJob, operands: UnaryOperands, index: int, slot: int) -> None:
        tile = TaskTile(local_table(MOST_AXES), local_table(MOST_AXES))
        last = len(job.grid.sizes) - 1
        find_tile(job.grid, index, tile)
        block, first = locate(job.block, operands, slot), tile.starts[last]
        stop = first + tile.extents[last]
        for column in range(first, stop, lanes):
            columns = min(lanes, stop - column)
            tile.starts[last], tile.extents[last] = column, columns
            largest, total = splat(kind, -math.inf), zeros(kind)
            for row in range(0, job.rows.size, job.rows.block):
                values, rows = fetch(job, operands.x, tile, row, block)
                for i in range(rows):
                    x = load_some(kind, values.address + i * values.pitch, columns, 1)
                    largest = maximum(largest, x)
            for row in range(0, job.rows.size, job.rows.block):
                (values, rows), part = fetch(job, operands.x, tile, row, block), zeros(kind)
                for i in range(rows):
                    part = part + weight(values, i, columns, largest)
                total = total + part
            for row in range(0, job.rows.size, job.rows.block):
                values, rows = fetch(job, operands.x, tile, row, block)
                y = matrix_of(job.result, operands.y, tile, block)
                for i in range(rows):
                    share = weight(values, i, columns, largest) / total
                    store_some(y.address + i * y.pitch, share, columns, 1)
                copy_tile(job.result, operands.y, tile, y)

    return normalise


def schedule(
    shape: Shape, axis: int, x: Layout, y: Layout, dtype: DType, budget: float, threads: int
) -> Schedule:
    current, others = machine.current, matrices.dimensions(shape, [x, y])
    along, lanes = others.pop(axis), current.lanes(dtype)
    *outer, last = matrices.merged(others, 2, least=1)
    axes, rows = [*outer, along, last], even_block(along.size, _BLOCK_ROWS)
    columns = min(last.size, lanes * max(1, _TASK_VECTORS // along.size))
    grid = TaskGrid((*(a.size for a in outer), 1, last.size), (*[1] * len(outer), 1, columns))
    block_bytes = _BLOCK_ROWS * current.vector_bytes
    scratch = Scratch(threads_or_one(min(threads, grid.tiles), budget, block_bytes))
    job = _SoftmaxJob(
        grid=grid,
        rows=Split(along.size, rows),
        source=matrices.tiled_array(Action.LOAD, axes, 0, x.dtype, dtype),
        result=matrices.tiled_array(Action.STORE, axes, 1, y.dtype, dtype),
        block=scratch.per_thread("block", block_bytes, dtype),
    )
    task = _normalise(dtype, lanes)
    cycles = math.prod(shape) / min(lanes, last.size) * 60 * current.costs.fma
    return single(Launch(task, job, ("x", "y"), grid.tiles, scratch, cycles))
