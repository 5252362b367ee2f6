"""Products of stacks of matrices, neither of which is known in advance.

for matrix of the stack, block of rows and block of columns:    a task
    for panel of columns and block of the depth:
        pack that part of B
        sums[row, column] += A[row, k] * B[k, column], with A read where it lies if it may be
    copy the sums to y, unless they could be kept there
"""

import math
from typing import NamedTuple

from convws._core.geometry import DType, Layout, Shape, even_block
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import local_table, records
from convws._cpu.launch import TASK_CYCLES, Launch
from convws._cpu.micro import gemm
from convws._cpu.micro.epilogue import NO_EPILOGUE
from convws._cpu.micro.gemm import NO_PREFETCH, STEP_BYTES, ZERO, KOffsets, Product, Rows
from convws._cpu.ops import matrices
from convws._cpu.ops.matrices import MOST_AXES, TiledArray, copy_tile, matrix_of
from convws._cpu.pack.copies import Action, Matrix
from convws._cpu.pack.grid import Split, TaskGrid, TaskTile, find_tile
from convws._cpu.pack.window import clear
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import INDEX, PerThread, Scratch, aligned_total, locate, threads_or_one

_ROWS, _DEPTH = 192, 256  # enough to repay packing B, and loading the sums
_LEAST_BYTES = 16 * 1024


class _ProductJob(NamedTuple):
    grid: TaskGrid
    depth: Split
    a: TiledArray  # whose columns are the depth; it is packed only to convert it
    b: TiledArray  # whose rows are the depth
    result: TiledArray
    kernels: gemm.Microkernels
    converted: PerThread
    panel: PerThread
    sums: PerThread
    tables: PerThread


class _ProductOperands(NamedTuple):
    workspace: int
    a: int
    b: int
    y: int


@helper
def _move(tile: TaskTile, last: int, top: int, rows: int, left: int, columns: int) -> None:
    tile.starts[last - 1], tile.extents[last - 1] = top, rows
    tile.starts[last], tile.extents[last] = left, columns


@kernel
def _multiply_tile() -> Body:
    def multiply_tile(job: _ProductJob, operands: _ProductOperands, index: int, slot: int) -> None:
        tile, last = (
            TaskTile(local_table(MOST_AXES), local_table(MOST_AXES)),
            len(job.a.strides) - 1,
        )
        find_tile(job.grid, index, tile)
        top, rows, size = tile.starts[last - 1], tile.extents[last - 1], job.b.item_size
        left, right, width = (
            tile.starts[last],
            tile.starts[last] + tile.extents[last],
            job.kernels.columns,
        )
        panel = Matrix(locate(job.panel, operands, slot), width * size)
        a = Matrix(locate(job.converted, operands, slot), job.depth.block * size)
        a_pitch = job.a.strides[last - 1] if job.a.is_in_place else a.pitch
        a_step = job.a.strides[last] if job.a.is_in_place else size
        steps = locate(job.tables, operands, slot)
        for k in range(job.depth.block):
            records(KOffsets, steps)[k] = KOffsets(k * a_step, k * panel.pitch)
        a_rows = gemm.list_rows(steps + STEP_BYTES * job.depth.block, rows, a_pitch)
        for column in range(left, right, width):
            columns = min(width, right - column)
            _move(tile, last, top, rows, column, columns)
            if columns < width:  # stale subnormals in the spare lanes would be slow
                clear(panel.address, job.depth.block * panel.pitch)
            sums = matrix_of(job.result, operands.y, tile, locate(job.sums, operands, slot))
            c_rows = gemm.list_rows(a_rows + 8 * rows, rows, sums.pitch)
            for k in range(0, job.depth.size, job.depth.block):
                depth = min(job.depth.block, job.depth.size - k)
                _move(tile, last, top, rows, k, depth)
                copy_tile(job.a, operands.a, tile, a)
                first, _ = matrix_of(job.a, operands.a, tile, a.address)
                _move(tile, last, k, depth, column, columns)
                copy_tile(job.b, operands.b, tile, panel)
                product = Product(
                    m=rows,
                    n=columns,
                    k=depth,
                    a=Rows(first, a_rows),
                    b=panel.address,
                    steps=steps,
                    c=Rows(sums.address, c_rows),
                    start=gemm.from_matrix(sums.address, sums.pitch) if k else ZERO,
                    finish=NO_EPILOGUE,
                    fetch=NO_PREFETCH,
                )
                gemm.multiply(job.kernels, product)
            _move(tile, last, top, rows, column, columns)
            copy_tile(job.result, operands.y, tile, sums)

    return multiply_tile


def schedule(
    shape: Shape,
    depth: int,
    a: Layout,
    b: Layout,
    y: Layout,
    dtype: DType,
    budget: float,
    threads: int,
) -> Schedule:
    """`shape` is the result's. The layouts have its rank."""
    (*stack, rows, columns), converts = shape, a.dtype != dtype
    kernel_shape = gemm.panel_shape(dtype, columns)
    kernels = gemm.microkernels(dtype, kernel_shape)
    pitch = kernels.columns * dtype.itemsize
    most = max(budget / threads, _LEAST_BYTES) / (2 * (pitch + STEP_BYTES)) - 2
    most = min(most, math.sqrt(most * kernels.columns) / 2) if converts else most
    height, block = (even_block(n, int(min(m, most))) for n, m in ((rows, _ROWS), (depth, _DEPTH)))
    panel_cycles = gemm.product_cycles(kernel_shape, height, kernel_shape.vectors, depth)
    panel_cycles += depth * kernel_shape.vectors * machine.current.costs.transposition
    width = min(columns, kernels.columns * math.ceil(20 * TASK_CYCLES / panel_cycles))
    grid = TaskGrid(shape, (*[1] * len(stack), height, width))

    axes, sizes = (
        matrices.dimensions(shape, [b, y, a]),
        (block * pitch, height * pitch, converts * height * block * dtype.itemsize),
    )
    table_bytes = STEP_BYTES * block + 16 * height
    nbytes = aligned_total([*sizes, table_bytes])
    scratch = Scratch(threads_or_one(min(threads, grid.tiles), budget, nbytes))
    job = _ProductJob(
        grid=grid,
        depth=Split(depth, block),
        a=matrices.tiled_array(Action.LOAD, axes, 2, a.dtype, dtype)._replace(
            is_in_place=not converts
        ),
        b=matrices.tiled_array(Action.LOAD, axes, 0, b.dtype, dtype)._replace(is_in_place=False),
        result=matrices.tiled_array(Action.STORE, axes, 1, y.dtype, dtype),
        kernels=kernels,
        converted=scratch.per_thread("converted rows", sizes[2], dtype),
        panel=scratch.per_thread("panel", sizes[0], dtype),
        sums=scratch.per_thread("sums", sizes[1], dtype),
        tables=scratch.per_thread("offsets", table_bytes, INDEX),
    )
    cycles = grid.tiles * math.ceil(width / kernels.columns) * panel_cycles
    return single(Launch(_multiply_tile(), job, ("a", "b", "y"), grid.tiles, scratch, cycles))
