"""Implicit im2col: the column matrix is addressed through a table of offsets, and never built.

A task owns one box of positions for some output channels. It stages the input a few channels at a
time, lets the tile add their products to its sums, and stores the sums.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from convws._cpu import weights
from convws._cpu.grid import MAX_AXES, Box, Grid, find_box, fit_extents
from convws._cpu.native import target
from convws._cpu.native.jit import Body, helper, kernel
from convws._cpu.native.structs import call, local_table, table_at
from convws._cpu.native.team import Operands
from convws._cpu.schedule import (
    INDEX,
    PART_CYCLES,
    TASK_CYCLES,
    Launch,
    Schedule,
    Scratch,
    Slab,
    Step,
    busiest,
    in_turn,
    locate,
)
from convws._cpu.staging import (
    CYCLES_PER_BYTE,
    CYCLES_PER_ROW,
    Positions,
    Staging,
    count_columns,
    endless,
    flatten_pointwise,
)
from convws._cpu.taps import Taps, list_taps
from convws._cpu.tile import FROM_SUMS, FROM_ZERO, Product, Tiles, multiply, tiles_for
from convws._cpu.window import Window, clear, move, plot_route
from convws._geometry import Axis, Problem, Shape, ceil_div, even_block, round_up
from convws._plan import ALIGNMENT

# The sums and the staged input share a 512 KiB L2 with the weights that stream through it.
_SUMS_BYTES, _STAGED_BYTES = 192 * 1024, 128 * 1024
_PLANE_BYTES = 8 * 1024  # with few channels, a staged plane and its sums stay in L1
_ROWS = 256  # enough products for each staged cell to hide its copy
_DEPTH = 256  # enough steps to hide loading and storing the sums
_STRIP_BYTES = 12 * 1024  # a strip of the column matrix stays in L1 beside the streaming weights
_WIDEST_TILE = 8  # vectors
_THREAD_BYTES = 32 * 1024  # with less than this, another thread does not make up for tiny blocks


class _Job(NamedTuple):
    grid: Grid
    source: Window
    result: Window
    taps: Taps
    tiles: Tiles
    item_size: int
    groups: int
    group_block: int
    rows: int  # output channels of a group
    row_block: int
    channels: int  # input channels of a group
    channel_block: int
    kernel_size: int
    phase_pitch: int
    weight_pitch: int  # between packed rows; 0 if each task packs a panel for itself
    packer: weights.Packer
    staged: Slab
    staged_bytes: int
    sums: Slab
    tables: Slab  # the two routes, the offsets, and the packer's
    panel: Slab


@helper
def _accumulate(
    job: _Job, operands: Operands, slot: int, block: weights.Panel, offsets: int, columns: int
) -> None:
    """Add the staged channels' products to the sums of every phase."""
    size, start = job.item_size, FROM_SUMS
    if block.first_channel == 0:
        start = operands.bias + block.first_row * size if operands.bias else FROM_ZERO
    if job.weight_pitch:
        pitch, packed_channels, skipped = job.weight_pitch, job.channels, block.first_channel
        packed = operands.w + block.first_row * pitch
    else:
        pitch, packed_channels, skipped, packed = block.row_pitch, block.channels, 0, block.address
        table = offsets + 8 * job.channel_block * job.kernel_size
        call(job.packer.pack, job.packer, operands.w, block, table)
    earlier_taps = 0
    for phase in range(len(job.taps.per_phase)):
        taps = job.taps.per_phase[phase]
        product = Product(
            block.rows,
            columns,
            block.channels * taps,
            packed + (earlier_taps * packed_channels + skipped * taps) * size,
            pitch,
            locate(job.staged, operands, slot),
            offsets + 8 * earlier_taps * job.channel_block,
            locate(job.sums, operands, slot) + phase * job.phase_pitch,
            job.result.channel_pitch,
            start,
        )
        multiply(job.tiles, product)
        earlier_taps += taps


@kernel
def _convolve_box() -> Body:
    def convolve_box(job: _Job, operands: Operands, index: int, slot: int) -> None:
        index, row_index = divmod(index, -(-job.rows // job.row_block))
        index, group_index = divmod(index, -(-job.groups // job.group_block))
        box = Box(local_table(MAX_AXES), local_table(MAX_AXES))
        find_box(job.grid, index, box)
        columns = count_columns(job.source, box)

        staged, tables = locate(job.staged, operands, slot), locate(job.tables, operands, slot)
        source = plot_route(job.source, box, tables)
        result = plot_route(job.result, box, tables + job.source.table_bytes)
        offsets = tables + job.source.table_bytes + job.result.table_bytes
        list_taps(job.taps, job.channel_block, table_at(offsets))
        clear(staged, job.staged_bytes)  # junk columns too: stale subnormals would be slow

        rows = min(job.row_block, job.rows - row_index * job.row_block)
        panel = locate(job.panel, operands, slot)
        panel_pitch = job.channel_block * job.kernel_size * job.item_size
        first_group = group_index * job.group_block
        for group in range(first_group, min(first_group + job.group_block, job.groups)):
            first_row, channel = group * job.rows + row_index * job.row_block, 0
            while True:  # at least once: with no input channels, the sums are the bias
                channels = min(job.channel_block, job.channels - channel)
                move(
                    job.source, source, operands.x, group * job.channels + channel, channels, staged
                )
                block = weights.Panel(first_row, rows, channel, channels, panel, panel_pitch)
                _accumulate(job, operands, slot, block, offsets, columns)
                channel += channels
                if channel == job.channels:
                    break
            move(job.result, result, operands.y, first_row, rows, locate(job.sums, operands, slot))

    return convolve_box


class _Tiling:
    """One way to cut a problem into tasks, with the scratch and the time that it takes."""

    def __init__(
        self, positions: Positions, most_positions: int, most_rows: int, most_depth: int
    ) -> None:
        self.positions = positions
        self.problem = problem = positions.problem
        geometry, size = problem.geometry, problem.dtype.itemsize
        self.most_positions, self.most_depth = most_positions, most_depth
        self.lanes = target.current.lanes(problem.dtype)
        self.tiles = tiles_for(problem.dtype, geometry.group_outputs)
        self.rows = even_block(geometry.group_outputs, most_rows)
        self.extents = self._fit_extents()
        self.staging = self._stage()
        most_channels = min(
            most_depth * positions.phases // geometry.taps,
            _STRIP_BYTES // self.staging.strip_bytes(self.tiles.columns),
            _STAGED_BYTES // self.staging.channel_pitch,
        )
        self.channels = even_block(max(geometry.group_inputs, 1), most_channels)
        self.slack = _WIDEST_TILE * self.lanes * size  # the last tile runs over its columns
        self.phase_pitch = round_up(self.staging.columns * size + self.slack, ALIGNMENT)
        self.source = self.staging.input_window()
        self.result = self.staging.output_window("store", self.phase_pitch)
        self.grid = Grid(positions.sizes, self.extents)
        self.blocks = self.grid.boxes * ceil_div(geometry.group_outputs, self.rows)

    def _fit_extents(self) -> Shape:
        positions = self.positions
        return fit_extents(positions.sizes, positions.halos, self.most_positions, 32 * self.lanes)

    def _stage(self) -> Staging:
        product_cycles = self.problem.geometry.taps * self.rows / (2 * self.lanes)
        reaches = self.positions.fastest(self.extents, product_cycles)
        return Staging(self.positions, self.extents, reaches)

    @property
    def block_cycles(self) -> float:
        """For one box, one block of rows and one group."""
        geometry, size = self.problem.geometry, self.problem.dtype.itemsize
        vectors = round_up(self.staging.columns, self.tiles.columns) / self.lanes
        depth = geometry.group_inputs * geometry.taps
        products = vectors * depth * max(0.53 * self.rows, 0.9)  # thin tiles wait for loads
        cells = self.rows * self.positions.phases * math.prod(self.extents)
        store = cells * (2 * CYCLES_PER_BYTE * size + CYCLES_PER_ROW / self.extents[-1])
        return products + geometry.group_inputs * self.staging.load_cycles() + store + 100

    def reserve(self, scratch: Scratch, packer: weights.Packer, packs: bool) -> tuple[Slab, ...]:
        dtype, depth = self.problem.dtype, self.channels * self.problem.geometry.taps
        tables = self.source.table_bytes + self.result.table_bytes + 8 * depth + packer.table_bytes
        return (
            scratch.per_thread("offsets", tables, INDEX),
            scratch.per_thread("input block", self.staged_bytes, dtype),
            scratch.per_thread("sums", self.rows * self.result.channel_pitch, dtype),
            scratch.per_thread("weight panel", packs * self.rows * depth * dtype.itemsize, dtype),
        )

    @property
    def staged_bytes(self) -> int:
        return self.channels * self.staging.channel_pitch + self.slack

    def thread_bytes(self, packer: weights.Packer, packs: bool) -> int:
        scratch = Scratch(1)
        self.reserve(scratch, packer, packs)
        return scratch.nbytes

    def halved(self, depth_too: bool) -> "_Tiling | None":
        """The next smaller tiling, keeping rows and positions in balance."""
        positions, rows = math.prod(self.extents), self.rows
        depth = self.channels * self.problem.geometry.taps // self.positions.phases
        can_cut_rows = rows > len(self.tiles.by_height)
        can_cut_positions = positions > max(self.tiles.columns, 4 * self.lanes)
        if depth_too and self.channels > 1 and depth > max(16, min(positions, 4 * rows)):
            return _Tiling(self.positions, self.most_positions, rows, depth // 2)
        if can_cut_positions and (positions > 2 * rows * self.positions.phases or not can_cut_rows):
            return _Tiling(self.positions, ceil_div(positions, 2), rows, self.most_depth)
        if can_cut_rows:
            return _Tiling(self.positions, self.most_positions, ceil_div(rows, 2), self.most_depth)
        return None


class _LeastTiling(_Tiling):
    """Part of one row, staged as tightly as can be. Its size grows with the kernel's alone."""

    def __init__(self, positions: Positions) -> None:
        columns = _WIDEST_TILE * target.current.lanes(positions.problem.dtype)
        super().__init__(positions, columns, target.current.tiles[0].rows, 16)

    def _fit_extents(self) -> Shape:
        return self.positions.part_of_a_row(self.most_positions)

    def _stage(self) -> Staging:
        return Staging(self.positions, self.extents, self.positions.smallest(self.extents))


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    problem = endless(problem)
    return _LeastTiling(Positions(problem)).thread_bytes(weights.make_packer(problem), packs=True)


def _first_tiling(positions: Positions) -> _Tiling:
    """The fastest on one thread, when memory is no object."""
    geometry, size = positions.problem.geometry, positions.problem.dtype.itemsize
    most_rows = max(_ROWS // positions.phases, target.current.tiles[0].rows)
    rows = even_block(geometry.group_outputs, most_rows)
    row_bytes = min(_PLANE_BYTES, _SUMS_BYTES // (rows * positions.phases))
    return _Tiling(positions, max(row_bytes // size, 32), rows, _DEPTH)


def _tile_problem(
    positions: Positions, packer: weights.Packer, packs: bool, share: float, threads: int
) -> _Tiling:
    if share <= minimum_bytes(positions.problem):
        return _LeastTiling(positions)
    tiling = _first_tiling(positions)
    while tiling.thread_bytes(packer, packs) > share:
        if (smaller := tiling.halved(depth_too=True)) is None:
            return _LeastTiling(positions)
        tiling = smaller
    groups = positions.problem.geometry.groups
    while True:
        cycles, tasks = tiling.block_cycles, tiling.blocks * groups
        is_even = busiest(threads, tasks, threads) < 1.1
        if cycles < PART_CYCLES / 2 and (is_even or cycles < 2 * TASK_CYCLES):
            return tiling
        smaller = tiling.halved(depth_too=False)
        if smaller is None or smaller.thread_bytes(packer, packs) > share:
            return tiling
        tiling = smaller


def _launch(problem: Problem, weight_pitch: int, budget: float, threads: int) -> Schedule:
    """One launch over weights that are packed at `weight_pitch`, or, if that is 0, not packed."""
    geometry, positions = problem.geometry, Positions(problem)
    packer, packs = weights.make_packer(problem), weight_pitch == 0
    if budget < threads * _THREAD_BYTES:
        threads = max(1, int(budget // _THREAD_BYTES))
    tiling = _tile_problem(positions, packer, packs, budget / threads, threads)

    block_cycles = tiling.block_cycles
    if packs:
        depth = geometry.group_inputs * geometry.taps
        block_cycles += tiling.rows * depth * weights.CYCLES_PER_WEIGHT
    # Groups of one task share its tables, but leave enough tasks to even out the threads.
    most_groups = min(geometry.groups * tiling.blocks / (8 * threads), 500_000 / block_cycles)
    group_block = even_block(geometry.groups, int(max(most_groups, TASK_CYCLES / block_cycles)))
    tasks = tiling.blocks * ceil_div(geometry.groups, group_block)
    cycles = block_cycles * tiling.blocks * geometry.groups

    threads = int(min(threads, tasks, budget / tiling.thread_bytes(packer, packs)))
    scratch = Scratch(threads)
    tables, staged, sums, panel = tiling.reserve(scratch, packer, packs)
    job = _Job(
        tiling.grid,
        tiling.source,
        tiling.result,
        tiling.staging.taps(),
        tiling.tiles,
        problem.dtype.itemsize,
        geometry.groups,
        group_block,
        geometry.group_outputs,
        tiling.rows,
        geometry.group_inputs,
        tiling.channels,
        geometry.taps,
        tiling.phase_pitch,
        weight_pitch,
        packer if packs else packer._replace(pack=0),  # type: ignore[arg-type]  # not compiled
        staged,
        tiling.staged_bytes,
        sums,
        tables,
        panel,
    )
    launch = Launch(_convolve_box(), job, tasks, threads, cycles)
    return Schedule(
        tiling.extents[positions.batch_axis],
        scratch.buffers,
        busiest(cycles, tasks, threads),
        lambda operands: ((launch, operands),),
    )


def _convolve(problem: Problem, budget: float, threads: int) -> Schedule:
    """Use the weights where they lie, or pack them once if there is room, or panel by panel."""
    geometry, dtype = problem.geometry, problem.dtype
    depth = geometry.group_inputs * geometry.taps
    if depth == 0 or (weights.is_packed(problem) and problem.w.strides[0]):
        return _launch(problem, problem.w.strides[0] or 1, budget, threads)
    packing = weights.packing(problem, threads)
    if problem.prepared:
        return _launch(problem, depth * dtype.itemsize, budget, threads)._replace(packing=packing)

    scratch = Scratch(threads)
    scratch.shared("packed weights", (geometry.out_channels, depth), dtype)
    tables = scratch.shared("weight offsets", (packing.scratch_bytes // 8,), INDEX)
    if budget - scratch.nbytes < max(
        minimum_bytes(problem), min(budget / 2, threads * _SUMS_BYTES)
    ):
        return _launch(problem, 0, budget, threads)
    product = _launch(problem, depth * dtype.itemsize, budget - scratch.nbytes, threads)

    def steps(operands: Operands) -> Iterator[Step]:
        packed = operands.workspace
        yield packing.launch, operands._replace(y=packed, workspace=packed + tables)
        yield from product.steps(operands._replace(w=packed, workspace=packed + scratch.nbytes))

    cycles = product.cycles + packing.launch.cycles / threads
    return Schedule(product.batch_tile, scratch.buffers + product.buffers, cycles, steps)


def fill_with_bias(problem: Problem, budget: float, threads: int) -> Schedule:
    """A pointwise convolution of no input channels."""
    axes = tuple(Axis(axis.output, axis.output) for axis in problem.geometry.axes)
    geometry = problem.geometry._replace(
        in_channels=0, groups=1, axes=axes, transposed=False, padding_mode="zeros"
    )
    return _convolve(flatten_pointwise(problem._replace(geometry=geometry)), budget, threads)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    geometry = problem.geometry
    product = _convolve(flatten_pointwise(problem), budget, threads)
    has_gaps = geometry.transposed and any(axis.phases < axis.stride for axis in geometry.axes)
    if not has_gaps or problem.fold:
        return product
    return in_turn(fill_with_bias(problem, budget, threads), product)  # no tap meets some phases
