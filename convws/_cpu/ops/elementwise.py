"""Chains of elementwise operations, in one pass over arrays of any layouts.

    for some tiles of the result, each small enough for L1:         a task
        pack each input's tile, unless its rows are contiguous
        apply each of the chain's `runs` to the whole tile
        copy the last one's result out, unless it could be written in place

A chain is data, so a new one compiles nothing. Operand `y` may be the very memory of an input.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from convws._core.chain import MOST_VALUES, Instruction
from convws._core.geometry import DType, Layout, Shape, ceil_div
from convws._core.plan import ALIGNMENT, PlanningError
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Lanes, Vector, load_some, prefetch, splat, store_some
from convws._cpu.jit.structs import call, local_table, opaque, records, table_address, table_at
from convws._cpu.launch import Launch
from convws._cpu.micro.activations import BINARY, activation
from convws._cpu.ops import matrices
from convws._cpu.ops.matrices import MOST_AXES, TiledArray, copy_tile, matrix_of
from convws._cpu.ops.runs import CHEAP, Lead, Link, Run, Tile, apply_run, lead_in
from convws._cpu.pack.copies import Action, Matrix
from convws._cpu.pack.grid import Split, TaskGrid, TaskTile, find_tile
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import PerThread, Scratch, locate, threads_or_one

_LEAST_BYTES, _TASK_BYTES = 4096, 32 * 1024  # a thread's blocks; a task's share of the result
_LONG_ROW = 8  # vectors
_VALUE_WORDS = MOST_VALUES * len(Matrix._fields)


class _ChainJob(NamedTuple):
    grid: TaskGrid
    tiles: Split
    inputs: Sequence[TiledArray]
    runs: Sequence[Run]
    result: TiledArray
    places: Sequence[int]  # each value's offset among the blocks, if it needs one
    blocks: PerThread


class _ChainOperands(NamedTuple):
    """The addresses of the inputs follow these two."""

    workspace: int
    y: int


_FIRST_INPUT = 8 * len(_ChainOperands._fields)


@kernel
def _apply(dtype: DType, lanes: int, name: str) -> Body:
    kind, size = Vector(dtype, lanes), dtype.itemsize
    function, is_binary = activation(name, kind), name in BINARY

    @helper
    def apply_some(
        a: int, b: int, y: int, count: int, first: Lanes, second: Lanes, lead: int
    ) -> None:
        prefetch(a + lead)
        other = load_some(kind, b, count, 1) if is_binary else first
        store_some(y, function(load_some(kind, a, count, 1), other, second), count, 1)

    def apply(run: Run, tile: Tile) -> None:
        link, values = run.links[0], records(Matrix, tile.values)
        first, second = splat(kind, link.first), splat(kind, link.second)
        (a, a_pitch), (y, y_pitch) = values[run.source], values[run.result]
        b, b_pitch = values[link.operand if is_binary else run.source]
        rows, columns, lead = tile.rows, tile.columns, lead_in(values[run.source], run.lead)
        if a_pitch == b_pitch == y_pitch == columns * size:
            rows, columns = 1, rows * columns
        whole, rest = columns // lanes * lanes * size, columns % lanes
        if not rest and columns < rows:  # a loop along so short a row would be all overhead
            for at in range(0, whole, lanes * size):
                left, right, result = a + at, b + at, y + at
                for _ in range(rows):
                    apply_some(left, right, result, lanes, first, second, lead)
                    left, right, result = left + a_pitch, right + b_pitch, opaque(result + y_pitch)
            return
        for _ in range(rows):
            at = 0
            while at < whole:
                apply_some(a + at, b + at, y + at, lanes, first, second, lead)
                at = opaque(at + lanes * size)
            if rest:
                apply_some(a + at, b + at, y + at, rest, first, second, lead)
            a, b, y = a + a_pitch, b + b_pitch, y + y_pitch

    return apply


def function_kernel(dtype: DType, name: str, columns: float = math.inf) -> Kernel:
    if name in (*CHEAP, "identity"):
        return apply_run(dtype, machine.current.narrowed(dtype, columns).lanes(dtype))
    return _apply(dtype, machine.current.lanes(dtype), name)


@kernel
def _run_chain() -> Body:
    def run_chain(job: _ChainJob, addresses: int, index: int, slot: int) -> None:
        tile = TaskTile(local_table(MOST_AXES), local_table(MOST_AXES))
        last = len(job.grid.sizes) - 1
        table = table_address(local_table(_VALUE_WORDS))
        values, final = records(Matrix, table), len(job.places) - 1
        operands, arrays = records(_ChainOperands, addresses)[0], table_at(addresses + _FIRST_INPUT)
        blocks, inputs = locate(job.blocks, operands, slot), len(job.inputs)
        first = index * job.tiles.block
        for turn in range(first, min(first + job.tiles.block, job.tiles.size)):
            find_tile(job.grid, turn, tile)
            rows, columns = tile.extents[last - 1], tile.extents[last]
            for i in range(inputs):
                values[i] = matrix_of(job.inputs[i], arrays[i], tile, blocks + job.places[i])
                if final == 0 and job.result.is_in_place:  # a plain copy goes straight there
                    values[0] = matrix_of(job.result, operands.y, tile, blocks)
                copy_tile(job.inputs[i], arrays[i], tile, values[i])
            for i in range(len(job.runs)):
                run, block = job.runs[i], blocks + job.places[job.runs[i].result]
                values[run.result] = Matrix(block, columns * job.result.item_size)
                if run.result == final:
                    values[final] = matrix_of(job.result, operands.y, tile, block)
                call(run.kernel, run, Tile(table, rows, columns))
            copy_tile(job.result, operands.y, tile, values[final])

    return run_chain


def _find_runs(
    inputs: int, instructions: Sequence[Instruction]
) -> Iterator[tuple[int, list[Instruction]]]:
    """Yield each run's result and its instructions, whose first arguments it carries along."""
    uses = [value for each in instructions for value in each.arguments]
    run: list[Instruction] = []
    for value, each in enumerate(instructions, inputs):
        if each.function in ("add", "multiply") and each.arguments[1] == value - 1:
            each = each._replace(arguments=each.arguments[::-1])
        follows = each.arguments[0] == value - 1 and uses.count(value - 1) == 1
        if run and not (follows and each.function in CHEAP and run[-1].function in CHEAP):
            yield value - 1, run
            run = []
        run.append(each)
    if run:
        yield inputs + len(instructions) - 1, run


def _make_run(
    result: int,
    run: Sequence[Instruction],
    broadcast: Mapping[int, int],
    dtype: DType,
    columns: int,
) -> Run:
    """`broadcast` has the pitch of each value that has one element for each row."""
    links = []
    for name, arguments, first, second in run:
        operand = arguments[1] if name in BINARY else -1
        code = CHEAP.index(name) if name in CHEAP else -1
        if name != "identity":
            links.append(Link(code, operand, operand in broadcast, first, second))
    apply = function_kernel(dtype, run[0].function, columns)
    may_go_down = not any(broadcast.get(link.operand) for link in links)
    lead = Lead.of(columns * dtype.itemsize)
    return Run(apply, run[0].arguments[0], tuple(links), result, may_go_down, lead)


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
    if not instructions and target.is_in_place and sources[0].is_in_place:
        instructions = [Instruction("identity", (0,))]
    elif not instructions and target.is_in_place:
        sources = [sources[0]._replace(is_in_place=False)]
    runs, columns = dict(_find_runs(len(inputs), instructions)), axes[-1].size
    # Cheap instructions broadcast an operand themselves, if each element serves many vectors.
    heads = (run[0] for run in runs.values())
    loaded = {i for head in heads for i in head.arguments[: 1 if head.function in CHEAP else 2]}
    is_long = columns >= _LONG_ROW * current.lanes(dtype)
    broadcast = {
        i: x.strides[-2]
        for i, x in enumerate(sources if runs else ())
        if x.strides[-1] == 0 and (is_long or x.strides[-2] == 0)
        if inputs[i].dtype == dtype and i not in loaded
    }
    sources = [x._replace(is_in_place=True) if i in broadcast else x for i, x in enumerate(sources)]
    has_block = [not x.is_in_place for x in sources]
    has_block += (value in runs for value in range(len(inputs), len(inputs) + len(instructions)))
    has_block[-1] = not target.is_in_place or (not runs and has_block[-1])
    room = min(current.l1_bytes, max(budget / threads, _LEAST_BYTES))
    blocks = sum(has_block)
    block_bytes = int(room / (blocks + 2 if blocks else 1)) // ALIGNMENT * ALIGNMENT
    transposes = any(abs(x.strides[-1]) > abs(x.strides[-2]) > 0 for x in (*sources, target))
    least_rows = current.lanes(dtype) if transposes else 1
    grid = matrices.matrix_grid(axes, dtype, block_bytes, least_rows)

    nbytes = math.prod(shape) * dtype.itemsize
    tiles = Split(grid.tiles, ceil_div(_TASK_BYTES * grid.tiles, nbytes))
    tasks = tiles.blocks
    scratch = Scratch(threads_or_one(min(threads, tasks), budget, max(blocks * block_bytes, 1)))
    job = _ChainJob(
        grid=grid,
        tiles=tiles,
        inputs=tuple(sources),
        runs=tuple(_make_run(*run, broadcast, dtype, columns) for run in runs.items()),
        result=target,
        places=tuple(n * block_bytes for n in itertools.accumulate(has_block[:-1], initial=0)),
        blocks=scratch.per_thread("blocks", blocks * block_bytes, dtype),
    )
    values = len(inputs) + len(runs)
    cycles = values * (nbytes / current.vector_bytes * current.costs.copy)
    cycles += values * grid.tiles * current.costs.call
    cycles += 2 * current.costs.array_byte * current.far_bytes(nbytes)
    operands = ("y", *map(str, range(len(inputs))))
    return single(Launch(_run_chain(), job, operands, tasks, scratch, cycles))
