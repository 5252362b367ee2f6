"""Chains of elementwise operations, in one pass over arrays of any layouts.

    for tile of the result, small enough for L1:                    a task
        pack each input's tile, unless it is contiguous already
        run each instruction over whole tiles
        copy the last one's result out, unless it could be written in place

A chain is data, so a new one compiles nothing. Operand `y` may be the very memory of an input.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import DType, Layout, Shape
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Lanes, Vector, load_some, splat, store_some
from convws._cpu.jit.structs import as_float, call, float_bits, local_table, opaque
from convws._cpu.jit.team import Operands
from convws._cpu.launch import Launch
from convws._cpu.micro.activations import activation
from convws._cpu.pack.blocks import count_columns
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import Grid, Tile, find_tile, fit_extents
from convws._cpu.pack.window import (
    Window,
    copy,
    corner_inside,
    list_copies,
    make_window,
    plain_axis,
)
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import INDEX, PerThread, Scratch, locate

OPERANDS = ("x", "w", "packed", "bias")  # that the inputs may lie in
BINARY = ("add", "subtract", "multiply", "divide", "prelu")
MOST_VALUES = 16  # the inputs and instructions of a chain
_MOST_AXES = 64  # that NumPy allows
_BLOCK_BYTES, _BLOCK_ROWS = 32 * 1024, 128  # of all a tile's values, which stay in L1
MINIMUM_BYTES = _BLOCK_BYTES + 16 * _BLOCK_ROWS + 64  # and a copy list of its rows


class Instruction(NamedTuple):
    """Values are numbered: first the inputs, and then the result of each instruction."""

    function: str
    arguments: tuple[int, ...]
    first: float = 0.0  # an activation's constants
    second: float = 0.0


class Input(NamedTuple):
    layout: Layout  # broadcast to the result's shape
    operand: str
    offset: int = 0


class _Array(NamedTuple):
    window: Window
    operand: int
    stays: int


class _Instruction(NamedTuple):
    kernel: Kernel
    left: int
    right: int
    first: int
    second: int


class _ChainJob(NamedTuple):
    grid: Grid
    inputs: Sequence[_Array]
    instructions: Sequence[_Instruction]
    result: _Array
    block_bytes: int
    blocks: PerThread
    table: PerThread


@kernel
def _apply(dtype: DType, lanes: int, name: str) -> Body:
    kind, size = Vector(dtype, lanes), dtype.itemsize
    leaky_relu = activation("leaky_relu", kind)
    function = (
        helper(
            {
                "add": lambda a, b, c: a + b,
                "subtract": lambda a, b, c: a - b,
                "multiply": lambda a, b, c: a * b,
                "divide": lambda a, b, c: a / b,
                "prelu": lambda a, b, c: leaky_relu(a, b, c),
            }[name]
        )
        if (is_binary := name in BINARY)
        else activation(name, kind)
    )

    @helper
    def apply_some(
        left: int, right: int, result: int, count: int, first: Lanes, second: Lanes
    ) -> None:
        other = load_some(kind, right, count, 1) if is_binary else first
        store_some(result, function(load_some(kind, left, count, 1), other, second), count, 1)

    def apply(instruction: _Instruction, left: int, right: int, result: int, count: int) -> None:
        first = splat(kind, as_float(instruction.first))
        second = splat(kind, as_float(instruction.second))
        at, whole = 0, (count - count % lanes) * size
        while at < whole:
            apply_some(left + at, right + at, result + at, lanes, first, second)
            at = opaque(at + lanes * size)
        apply_some(left + at, right + at, result + at, count % lanes, first, second)

    return apply


def function_kernel(dtype: DType, name: str) -> Kernel:
    return _apply(dtype, machine.current.lanes(dtype), name)


@kernel
def _run_chain() -> Body:
    def run_chain(job: _ChainJob, operands: Operands, index: int, slot: int) -> None:
        tile, y = Tile(local_table(_MOST_AXES), local_table(_MOST_AXES)), job.result
        find_tile(job.grid, index, tile)
        block, table = locate(job.blocks, operands, slot), locate(job.table, operands, slot)
        values = local_table(MOST_VALUES)
        arrays = (operands.x, operands.w, operands.packed, operands.bias)
        count, value = count_columns(y.window, tile), 0
        for i in range(len(job.inputs)):
            x, values[value] = job.inputs[i], block + value * job.block_bytes
            if x.stays:
                values[value] = arrays[x.operand] + corner_inside(x.window, tile)[1]
            else:
                copy(
                    x.window,
                    list_copies(x.window, tile, table),
                    arrays[x.operand],
                    0,
                    1,
                    values[value],
                )
            value += 1
        for i in range(len(job.instructions)):
            instruction, values[value] = job.instructions[i], block + value * job.block_bytes
            if y.stays and i == len(job.instructions) - 1:
                values[value] = operands.y + corner_inside(y.window, tile)[1]
            left, right = values[instruction.left], values[instruction.right]
            call(instruction.kernel, instruction, left, right, values[value], count)
            value += 1
        if not y.stays:
            copy(y.window, list_copies(y.window, tile, table), operands.y, 0, 1, values[value - 1])

    return run_chain


def merge_axes(shape: Shape, layouts: Sequence[Layout]) -> tuple[Shape, list[Layout]]:
    """Return as few axes as all the layouts allow, in the order of the last one's memory."""
    axes: list[tuple[int, Shape]] = []
    every = zip(shape, *(layout.strides for layout in layouts), strict=True)
    for size, *strides in sorted(every, key=lambda axis: -abs(axis[-1])):
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            axes[-1] = (axes[-1][0] * size, tuple(strides))
        elif size > 1:
            axes.append((size, tuple(strides)))
    sizes, steps = zip(*axes or [(1, (0,) * len(layouts))], strict=True)
    return sizes, [Layout(a.dtype, s) for a, s in zip(layouts, zip(*steps), strict=True)]


def contiguous_tiles(sizes: Shape, elements: int) -> Grid:
    """Return tiles that are one run of a C-contiguous copy, so that a short one leaves no holes."""
    elements, extents = min(elements, _BLOCK_ROWS * sizes[-1]), [1] * len(sizes)
    for axis in reversed(range(len(sizes))):
        (extents[axis],) = fit_extents([sizes[axis]], [0], elements)
        if extents[axis] < sizes[axis]:
            break
        elements //= sizes[axis]
    return Grid(sizes, tuple(extents))


def tile_window(
    action: Action,
    array: Layout,
    dtype: DType,
    grid: Grid,
    channel_stride: int = -1,
    channel_pitch: int = 0,
    offset: int = 0,
) -> Window:
    """Return a window with no padding, onto a block that is one tile, C-contiguous."""
    pitches = Layout.contiguous(dtype, tuple(grid.extents)).strides
    axes = list(map(plain_axis, grid.sizes, array.strides, pitches))
    array = Layout(array.dtype, (0, channel_stride))
    return make_window(
        action, array, dtype, axes, tuple(grid.extents), channel_pitch, offset=offset
    )


def schedule(
    shape: Shape,
    inputs: Sequence[Input],
    instructions: Sequence[Instruction],
    result: Layout,
    dtype: DType,
    budget: float,
    threads: int,
) -> Schedule:
    """With no instruction, this copies the one input."""
    sizes, (*layouts, result) = merge_axes(shape, [*(each.layout for each in inputs), result])
    block_bytes = _BLOCK_BYTES // max(4, len(inputs) + len(instructions)) // 64 * 64
    grid = contiguous_tiles(sizes, block_bytes // dtype.itemsize)

    def array(action: Action, layout: Layout, operand: int, offset: int = 0) -> _Array:
        stays = layout.dtype == dtype and layout.flattens(tuple(grid.extents), 0)
        return _Array(tile_window(action, layout, dtype, grid, offset=offset), operand, stays)

    sources = [
        array(Action.LOAD, at, OPERANDS.index(x.operand), x.offset)
        for x, at in zip(inputs, layouts)
    ]
    scratch = Scratch(int(max(1, min(threads, grid.tiles, budget / MINIMUM_BYTES))))
    job = _ChainJob(
        grid=grid,
        inputs=tuple(sources),
        instructions=tuple(
            _Instruction(
                function_kernel(dtype, name),
                arguments[0],
                arguments[-1],
                *map(float_bits, constants),
            )
            for name, arguments, *constants in instructions or [Instruction("identity", (0,))]
        ),
        result=array(Action.STORE, result, 0),
        block_bytes=block_bytes,
        blocks=scratch.per_thread("blocks", _BLOCK_BYTES, dtype),
        table=scratch.per_thread("copy lists", sources[0].window.table_bytes, INDEX),
    )
    current, nbytes = machine.current, math.prod(shape) * dtype.itemsize
    passes = 2 * current.costs.copy * (len(instructions) + 1) / current.vector_bytes
    cycles = nbytes * passes + 2 * current.costs.array_byte * current.far_bytes(nbytes)
    operands = (*{each.operand: None for each in inputs}, "y")
    return single(
        Launch(
            _run_chain(), job, operands=operands, tasks=grid.tiles, scratch=scratch, cycles=cycles
        )
    )
