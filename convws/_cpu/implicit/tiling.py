"""Cutting a problem into blocks that suit the caches, the budget and the threads."""

import functools
import math

from convws._core.geometry import Problem, Shape, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine as target
from convws._cpu.launch import PART_CYCLES, TASK_CYCLES
from convws._cpu.micro.gemm import tiles_for
from convws._cpu.pack import weights
from convws._cpu.pack.grid import Grid
from convws._cpu.pack.staging import CYCLES_PER_BYTE, CYCLES_PER_ROW, Positions, Staging, endless
from convws._cpu.schedule import busiest
from convws._cpu.scratch import INDEX, Scratch, Slab

# The sums and the staged input share a 512 KiB L2 with the weights that stream through it.
SUMS_BYTES, _STAGED_BYTES = 192 * 1024, 128 * 1024
_PLANE_BYTES = 64 * 1024  # with one channel on each side, long rows stream best from memory
_SHORT_ROW_BYTES = 768  # of positions: with fewer, each weight is not used enough for its fetch
_SHALLOW = 128  # positions give way until a product can be this deep
_ROWS = 256  # enough products for each staged cell to hide its copy
_DEPTH = 256  # enough steps to hide loading and storing the sums
_STRIP_BYTES = 16 * 1024  # a strip of the column matrix stays in L1 beside the streaming weights
_WIDEST_TILE = 8  # vectors


class Tiling:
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
        *outer, row = self.positions.box_of(self.most_positions, 32 * self.lanes)
        # A row that is cut anyway is cut into whole tiles.
        return (*outer, min(round_up(row, self.tiles.columns), self.positions.sizes[-1]))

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

    def halved(self, depth_too: bool) -> "Tiling | None":
        """The next smaller tiling, keeping rows and positions in balance."""
        positions, rows = math.prod(self.extents), self.rows
        depth = self.channels * self.problem.geometry.taps // self.positions.phases
        can_cut_rows = rows > len(self.tiles.by_height)
        can_cut_positions = positions > max(self.tiles.columns, 4 * self.lanes)
        if depth_too and self.channels > 1 and depth > max(16, min(positions, 4 * rows)):
            return Tiling(self.positions, self.most_positions, rows, depth // 2)
        if can_cut_positions and (positions > 2 * rows * self.positions.phases or not can_cut_rows):
            return Tiling(self.positions, ceil_div(positions, 2), rows, self.most_depth)
        if can_cut_rows:
            return Tiling(self.positions, self.most_positions, ceil_div(rows, 2), self.most_depth)
        return None


class _LeastTiling(Tiling):
    """Part of one row, staged as tightly as can be. Its size grows with the kernel's alone."""

    def __init__(self, positions: Positions) -> None:
        columns = _WIDEST_TILE * target.current.lanes(positions.problem.dtype)
        super().__init__(positions, columns, target.current.tiles[0].rows, 16)

    def _fit_extents(self) -> Shape:
        return self.positions.part_of_a_row(self.most_positions)

    def _stage(self) -> Staging:
        return Staging(self.positions, self.extents, self.positions.smallest(self.extents))


@functools.lru_cache(maxsize=128)
def _least_bytes(problem: Problem) -> int:
    return _LeastTiling(Positions(problem)).thread_bytes(weights.make_packer(problem), packs=True)


@functools.lru_cache(maxsize=128)
def least_bytes(problem: Problem) -> int:
    """Enough for an input of any size, and for this one: a narrow axis is staged another way."""
    return max(_least_bytes(endless(problem)), _least_bytes(problem))


def _first_tiling(positions: Positions) -> Tiling:
    """The fastest on one thread, when memory is no object."""
    geometry, size = positions.problem.geometry, positions.problem.dtype.itemsize
    most_rows = max(_ROWS // positions.phases, target.current.tiles[0].rows)
    rows = even_block(geometry.group_outputs, most_rows)
    copies = math.prod(len(reach.copies.origins) for reach, _ in positions.choices)
    channels = min(geometry.group_inputs, ceil_div(_SHALLOW * positions.phases, geometry.taps))
    staged_row = max(_SHORT_ROW_BYTES, _STAGED_BYTES // max(1, channels * copies))
    row_bytes = min(_PLANE_BYTES, staged_row, SUMS_BYTES // (rows * positions.phases))
    return Tiling(positions, max(row_bytes // size, 32), rows, _DEPTH)


def choose_tiling(
    positions: Positions, packer: weights.Packer, packs: bool, share: float, threads: int
) -> Tiling:
    if share <= least_bytes(positions.problem):
        return _LeastTiling(positions)
    tiling = _first_tiling(positions)
    while tiling.thread_bytes(packer, packs) > share:
        if (smaller := tiling.halved(depth_too=True)) is None:
            return _LeastTiling(positions)
        tiling = smaller
    groups = positions.problem.geometry.groups
    while True:
        cycles, tasks = tiling.block_cycles, tiling.blocks * groups
        is_even = busiest(threads, tasks, threads) < 1.04
        if cycles < PART_CYCLES / 2 and (is_even or cycles < 2 * TASK_CYCLES):
            return tiling
        smaller = tiling.halved(depth_too=False)
        if smaller is None or smaller.thread_bytes(packer, packs) > share:
            return tiling
        tiling = smaller
