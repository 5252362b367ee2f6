"""Chains of elementwise operations, in one pass over arrays of any layouts.

    for some tiles of the result, each small enough for L1:         a task
        pack each input's tile, unless its rows are contiguous
        run each instruction over the whole tile
        copy the last one's result out, unless it could be written in place

A chain is data, so a new one compiles nothing. Operand `y` may be the very memory of an input.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.chain import MOST_VALUES, Instruction
from convws._core.geometry import DType, Layout, Shape, ceil_div
from convws._core.plan import ALIGNMENT, PlanningError
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Lanes, Vector, load_some, splat, store_some
from convws._cpu.jit.structs import call, local_table, opaque, records, table_address, table_at
from convws._cpu.launch import Launch
from convws._cpu.micro.activations import BINARY, activation
from convws._cpu.ops import matrices
from convws._cpu.ops.matrices import MOST_AXES, TiledArray, copy_tile, matrix_of
from convws._cpu.pack.copies import Action, Matrix
from convws._cpu.pack.grid import Split, TaskGrid, TaskTile, find_tile
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import PerThread, Scratch, locate, threads_or_one

_LEAST_BYTES, _TASK_BYTES = 4096, 32 * 1024  # a thread's blocks; a task's share of the result
_VALUE_WORDS = MOST_VALUES * len(Matrix._fields)


class _KernelCall(NamedTuple):
    kernel: Kernel
    left: int
    right: int
    first: float
    second: float


class _ChainJob(NamedTuple):
    grid: TaskGrid
    tiles: Split
    inputs: Sequence[TiledArray]
    instructions: Sequence[_KernelCall]
    result: TiledArray
    block_bytes: int
    blocks: PerThread


class _ChainOperands(NamedTuple):
    """The addresses of the inputs follow these two."""

    workspace: int
    y: int


_FIRST_INPUT = 8 * len(_ChainOperands._fields)


class _TileArguments(NamedTuple):
    left: Matrix
    right: Matrix
    result: Matrix
    rows: int
    columns: int


@kernel
def _apply(dtype: DType, lanes: int, name: str) -> Body:
    kind, size = Vector(dtype, lanes), dtype.itemsize
    function, is_binary = activation(name, kind), name in BINARY

    @helper
    def apply_some(a: int, b: int, y: int, count: int, first: Lanes, second: Lanes) -> None:
        other = load_some(kind, b, count, 1) if is_binary else first
        store_some(y, function(load_some(kind, a, count, 1), other, second), count, 1)

    def apply(instruction: _KernelCall, arguments: _TileArguments) -> None:
        first = splat(kind, instruction.first)
        second = splat(kind, instruction.second)
        a, a_pitch = arguments.left.address, arguments.left.pitch
        b, b_pitch = arguments.right.address, arguments.right.pitch
        y, y_pitch = arguments.result.address, arguments.result.pitch
        rows, columns = arguments.rows, arguments.columns
        if a_pitch == b_pitch == y_pitch == columns * size:
            rows, columns = 1, rows * columns
        whole, rest = columns // lanes * lanes * size, columns % lanes
        if not rest and columns < rows:  # a loop along so short a row would be all overhead
            for at in range(0, whole, lanes * size):
                left, right, result = a + at, b + at, y + at
                for _ in range(rows):
                    apply_some(left, right, result, lanes, first, second)
                    left, right, result = left + a_pitch, right + b_pitch, opaque(result + y_pitch)
            return
        for _ in range(rows):
            at = 0
            while at < whole:
                apply_some(a + at, b + at, y + at, lanes, first, second)
                at = opaque(at + lanes * size)
            if rest:
                apply_some(a + at, b + at, y + at, rest, first, second)
            a, b, y = a + a_pitch, b + b_pitch, y + y_pitch

    return apply


def function_kernel(dtype: DType, name: str) -> Kernel:
    return _apply(dtype, machine.current.lanes(dtype), name)


@kernel
def _run_chain() -> Body:
    def run_chain(job: _ChainJob, addresses: int, index: int, slot: int) -> None:
        tile = TaskTile(local_table(MOST_AXES), local_table(MOST_AXES))
        last = len(job.grid.sizes) - 1
        values = records(Matrix, table_address(local_table(_VALUE_WORDS)))
        operands, arrays = records(_ChainOperands, addresses)[0], table_at(addresses + _FIRST_INPUT)
        blocks, inputs = locate(job.blocks, operands, slot), len(job.inputs)
        final = inputs + len(job.instructions) - 1
        first = index * job.tiles.block
        for turn in range(first, min(first + job.tiles.block, job.tiles.size)):
            find_tile(job.grid, turn, tile)
            rows, columns = tile.extents[last - 1], tile.extents[last]
            for i in range(inputs):
                values[i] = matrix_of(job.inputs[i], arrays[i], tile, blocks + i * job.block_bytes)
                if final == 0 and job.result.is_in_place:  # a plain copy goes straight there
                    values[0] = matrix_of(job.result, operands.y, tile, blocks)
                copy_tile(job.inputs[i], arrays[i], tile, values[i])
            for i in range(inputs, final + 1):
                instruction, block = job.instructions[i - inputs], blocks + i * job.block_bytes
                values[i] = Matrix(block, columns * job.result.item_size)
                if i == final:
                    values[i] = matrix_of(job.result, operands.y, tile, block)
                left, right = values[instruction.left], values[instruction.right]
                arguments = _TileArguments(left, right, values[i], rows, columns)
                call(instruction.kernel, instruction, arguments)
            copy_tile(job.result, operands.y, tile, values[final])

    return run_chain


def schedule(
    shape: Shape,
    inputs: Sequence[Layout],
    instructions: Sequence[Instruction],
    result: Layout,
    dtype: DType,
    budget: float,
    threads: int,
) -> Schedule:
    """The inputs are operands "0", "1" and so on, broadcast. With no instruction, this copies."""
    if len(inputs) + len(instructions) > MOST_VALUES:
        raise PlanningError(f"a chain has at most {MOST_VALUES} inputs and instructions together")
    current, layouts = machine.current, [*inputs, result]
    axes = matrices.merged(matrices.dimensions(shape, layouts), len(layouts), least=2)
    axes = matrices.for_vectors(axes, [layout.dtype for layout in layouts])
    *sources, target = (
        matrices.tiled_array(action, axes, i, layouts[i].dtype, dtype)
        for i, action in enumerate([*[Action.LOAD] * len(inputs), Action.STORE])
    )
    if not instructions and target.is_in_place:
        sources = [sources[0]._replace(is_in_place=False)]
    values = len(inputs) + len(instructions)
    room = min(current.l1_bytes, max(budget / threads, _LEAST_BYTES))
    block_bytes = int(room / max(values, 3)) // ALIGNMENT * ALIGNMENT
    transposes = any(abs(x.strides[-1]) > abs(x.strides[-2]) > 0 for x in (*sources, target))
    least_rows = current.lanes(dtype) if transposes else 1
    grid = matrices.matrix_grid(axes, dtype, block_bytes, least_rows)

    nbytes = math.prod(shape) * dtype.itemsize
    tiles = Split(grid.tiles, ceil_div(_TASK_BYTES * grid.tiles, nbytes))
    tasks = ceil_div(*tiles)
    scratch = Scratch(threads_or_one(min(threads, tasks), budget, values * block_bytes))
    job = _ChainJob(
        grid=grid,
        tiles=tiles,
        inputs=tuple(sources),
        instructions=tuple(
            _KernelCall(function_kernel(dtype, name), at[0], at[-1], *constants)
            for name, at, *constants in instructions
        ),
        result=target,
        block_bytes=block_bytes,
        blocks=scratch.per_thread("blocks", values * block_bytes, dtype),
    )
    cycles = values * (nbytes / current.vector_bytes * current.costs.copy)
    cycles += values * grid.tiles * current.costs.call
    cycles += 2 * current.costs.array_byte * current.far_bytes(nbytes)
    operands = ("y", *map(str, range(len(inputs))))
    return single(Launch(_run_chain(), job, operands, tasks, scratch, cycles))
