"""Choosing Winograd's tile sizes and blocks."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from convws._core.geometry import Problem, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT, Buffer
from convws._cpu import machine
from convws._cpu.implicit import planning as implicit
from convws._cpu.launch import PART_CYCLES, Launch
from convws._cpu.micro import gemm
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import Split
from convws._cpu.pack.phases import Phase, split_phases
from convws._cpu.pack.taps import TapAxis, make_taps
from convws._cpu.schedule import (
    Packing,
    Schedule,
    array_cycles,
    busiest,
    direct_cycles,
    in_turn,
    result_operands,
    single,
    with_packing,
)
from convws._cpu.scratch import INDEX, Scratch, spread, threads_that_fit
from convws._cpu.winograd import forward
from convws._cpu.winograd.costs import PATCH_OUTPUTS, Costs, candidates
from convws._cpu.winograd.filters import PackJob, make_filters, pack_filters, weight_chunk
from convws._cpu.winograd.patches import input_chunk, make_patches, make_transformer, patch_extent
from convws._cpu.winograd.screen import make_screen
from convws._cpu.winograd.transforms import POINT_COUNTS

_MOST_PHASES = 16
_MOST_TAPS = 512  # of a kernel, which is gathered whole
_TILE_BLOCKS = (192, 96, 64, 48, 32, 24, 12, 1)
_PACKED_DEPTH = 1024  # of a product; it only bounds the table of steps
# Of L2: for weights that a task transforms, for the sums, and for weights that need no prefetch.
_PANEL_SHARE, _SUMS_SHARE, _NEAR_SHARE = 0.4, 1.0, 0.25
_SMALL_PATCH_BYTES = 512 * 1024  # a budget below this has patches of a quarter the size


def unsupported_reason(problem: Problem) -> str | None:
    geometry = problem.geometry
    if problem.dtype.kind != "f":
        return "it rounds, so it takes no integers"
    sides = geometry.axes[-2:]
    if any(axis.stride > 1 and axis.dilation > 1 for axis in sides):
        return "it takes a stride or a dilation on an axis, but not both"
    taps = [ceil_div(axis.kernel, axis.stride) for axis in sides]
    if not 2 <= max(taps) < POINT_COUNTS[-1] or geometry.taps > _MOST_TAPS:
        return (
            f"it takes 2 to {POINT_COUNTS[-1] - 1} taps in each stride phase of the last two axes, "
            f"and {_MOST_TAPS} in all"
        )
    if math.prod(axis.phases for axis in geometry.axes) > _MOST_PHASES:
        return f"it takes at most {_MOST_PHASES} stride phases"
    return None


def lower_bounds(problem: Problem) -> tuple[float, float]:
    """No tile multiplies less than the largest, and every vector goes through two transforms."""
    geometry, current = problem.geometry, machine.current
    lanes = machine.current.lanes(problem.dtype)
    taps = [axis.kernel / axis.phases for axis in geometry.axes[-2:]]
    saving = math.prod(n * (POINT_COUNTS[-1] - n + 1) / POINT_COUNTS[-1] for n in taps)
    inputs, outputs = (ceil_div(n, lanes) for n in (geometry.group_inputs, geometry.group_outputs))
    pixels = (
        geometry.batch
        * geometry.groups
        * math.prod(geometry.output_shape[2:])
        * (not geometry.has_gaps)
    )
    cycles = direct_cycles(problem) / saving * outputs * lanes / geometry.group_outputs
    cycles += (
        pixels
        * (inputs + outputs)
        * current.passes
        * (2 * current.costs.transform + current.costs.copy)
    )
    return (geometry.taps + 32) * current.vector_bytes, cycles + array_cycles(problem)


class _Blocks(NamedTuple):
    cycles: float
    patch_block: int
    row_blocks: int
    threads: int


class _PhasePlan:
    """One phase with its tile, its patches and its panels chosen."""

    def __init__(self, costs: Costs, shape: machine.Shape, patch_outputs: int) -> None:
        self.costs, self.shape, problem, phase = costs, shape, costs.problem, costs.phase
        lanes = machine.current.lanes(problem.dtype)
        extent = patch_extent(costs.rows, costs.columns, patch_outputs)
        self.width, self.patch_tiles = shape.vectors * lanes, extent.height * extent.width
        self.panels = ceil_div(problem.geometry.group_outputs, self.width)
        chunk = input_chunk(problem) if patch_outputs > 1 else lanes
        self.patches = patches = make_patches(
            problem, phase.axes, costs.rows, costs.columns, extent
        )
        self.source = make_transformer(problem, phase, patches, chunk, "input")
        self.result = make_transformer(problem, phase, patches, self.width, "output", Action.STORE)
        self.filters = make_filters(
            problem, phase, patches, weight_chunk(problem, chunk), self.width
        )
        self.screen = make_screen(problem.dtype, patches)
        self.tile_pitch = spread(costs.tile_bytes // costs.points)

    def channel_block(self, is_packed: bool) -> int:
        """A task's own transformed weights stay in L2 until they are used."""
        costs, chunk = self.costs, self.filters.chunk
        depth = (
            _PACKED_DEPTH
            if is_packed
            else _PANEL_SHARE
            * machine.current.l2_bytes
            // (costs.points * self.filters.pixel_bytes)
        )
        chunks = ceil_div(costs.problem.geometry.group_inputs, chunk)
        return chunk * even_block(
            chunks,
            int(depth // (chunk * costs.replicas)) if self.patch_tiles > 1 or is_packed else 1,
        )

    def panel_block(self, tiles: int, is_packed: bool) -> int:
        sums = self.costs.points * tiles * self.filters.pixel_bytes
        return (
            even_block(self.panels, int(_SUMS_SHARE * machine.current.l2_bytes // sums))
            if is_packed
            else 1
        )

    def sizes(self, patch_block: int, is_packed: bool) -> dict[str, int]:
        x, y = self.source, self.result
        points, tiles = self.costs.points, patch_block * self.patch_tiles
        depth, row = self.channel_block(is_packed) * x.replicas, self.patches.grid.extents[-1]
        return {
            "transformed input": points * spread(tiles * self.tile_pitch),
            "transformed sums": self.panel_block(tiles, is_packed)
            * points
            * spread(tiles * y.pixel_bytes),
            "weight panel": 0 if is_packed else points * spread(depth * y.pixel_bytes),
            "pixels": max(x.nbytes, y.nbytes, x.replicas * x.plane_bytes + y.plane_bytes),
            "magnitudes": self.screen.nbytes,
            "gathered weights": self.filters.scratch_bytes,
            "bias": y.pixel_bytes,
            "offsets": 16 * max(tiles, row) + gemm.STEP_BYTES * depth,
            "copy lists": x.window.table_bytes
            + patch_block * (forward.KEPT_BYTES + y.window.table_bytes),
        }

    def thread_bytes(self, patch_block: int, is_packed: bool) -> int:
        return sum(
            round_up(nbytes, ALIGNMENT) for nbytes in self.sizes(patch_block, is_packed).values()
        )

    def options(self, is_packed: bool, budget: float, threads: int) -> Iterator[_Blocks]:
        costs, patches, groups = self.costs, self.patches.number, self.costs.problem.geometry.groups
        wanted = {max(1, round(tiles * patches / costs.tiles)) for tiles in _TILE_BLOCKS}
        wanted.add(min(max(wanted), ceil_div(patches * groups, threads)))
        for patch_block in sorted({even_block(patches, most) for most in wanted}):
            fitting = int(min(threads, budget / self.thread_bytes(patch_block, is_packed)))
            count, row_blocks = ceil_div(patches, patch_block), 1
            while fitting:
                tasks = count * groups * row_blocks
                cycles = groups * costs.cycles(
                    self.shape, ceil_div(costs.tiles, count), row_blocks, is_packed
                )
                is_short = cycles / tasks < PART_CYCLES
                if is_short or row_blocks == self.panels:
                    yield _Blocks(
                        busiest(cycles, tasks, fitting),
                        patch_block,
                        row_blocks,
                        min(fitting, tasks),
                    )
                if row_blocks == self.panels or (is_short and tasks >= 4 * fitting):
                    break
                row_blocks = ceil_div(self.panels, ceil_div(self.panels, 2 * row_blocks))

    def launch(self, chosen: _Blocks, packed_offset: int | None = None) -> Schedule:
        costs, problem, is_packed = self.costs, self.costs.problem, packed_offset is not None
        geometry, dtype = problem.geometry, problem.dtype
        tiles = chosen.patch_block * self.patch_tiles
        channel_block, pixel_bytes = self.channel_block(is_packed), self.filters.pixel_bytes
        row_block = ceil_div(self.panels, chosen.row_blocks) * self.width
        scratch = Scratch(chosen.threads)
        sizes = self.sizes(chosen.patch_block, is_packed).items()
        replica_pitch = costs.tile_bytes // costs.points // costs.replicas
        a_taps, b_taps = (
            make_taps([TapAxis(costs.replicas, (0,), (0,), replica)], channel)
            for replica, channel in (
                (replica_pitch, dtype.itemsize),
                (pixel_bytes, costs.replicas * pixel_bytes),
            )
        )
        job = forward.WinogradJob(
            patches=self.patches,
            patch_block=chosen.patch_block,
            groups=geometry.groups,
            outputs=Split(geometry.group_outputs, row_block),
            inputs=Split(geometry.group_inputs, channel_block),
            panel_block=self.panel_block(tiles, is_packed),
            source=self.source,
            result=self.result,
            filters=self.filters,
            screen=self.screen,
            a=forward.Inputs(
                a_taps, spread(tiles * self.tile_pitch), self.tile_pitch, replica_pitch
            ),
            b=forward.Weights(
                taps=b_taps,
                is_packed=is_packed,
                offset=packed_offset or 0,
                point_pitch=costs.point_pitch(self.width)
                if is_packed
                else spread(channel_block * b_taps.channel_pitch),
                is_far=is_packed and costs.weight_bytes > _NEAR_SHARE * machine.current.l2_bytes,
            ),
            sum_pitch=spread(tiles * pixel_bytes),
            kernels=gemm.microkernels(dtype, self.shape),
            narrow_kernels=gemm.microkernels(
                dtype, gemm.tallest((costs.vectors - 1) % self.shape.vectors + 1)
            ),
            fallback=forward.fallback(),
            buffers=forward.Buffers(
                *(
                    scratch.per_thread(
                        name, n, INDEX if name in ("offsets", "copy lists") else dtype
                    )
                    for name, n in sizes
                )
            ),
        )
        tasks = ceil_div(self.patches.number, chosen.patch_block) * geometry.groups
        tasks *= ceil_div(geometry.group_outputs, row_block)
        launch = Launch(
            forward.convolve_patches(),
            job,
            operands=("x", "w", *result_operands(problem), *["packed"] * is_packed),
            tasks=tasks,
            scratch=scratch,
            cycles=chosen.cycles * chosen.threads,
        )
        samples = ceil_div(chosen.patch_block * geometry.batch, self.patches.number)
        return single(launch, samples)._replace(cycles=chosen.cycles)

    def pack(self, offset: int, threads: int) -> Schedule:
        geometry, dtype = self.costs.problem.geometry, self.costs.problem.dtype
        tasks = geometry.groups * self.panels
        scratch = Scratch(min(threads, tasks))
        job = PackJob(
            filters=self.filters,
            outputs=geometry.group_outputs,
            point_pitch=self.costs.point_pitch(self.width),
            offset=offset,
            scratch=scratch.per_thread("gathered weights", self.filters.scratch_bytes, dtype),
        )
        cycles = geometry.groups * self.costs.weights
        launch = Launch(
            pack_filters(),
            job,
            operands=("w", "packed"),
            tasks=tasks,
            scratch=scratch,
            cycles=cycles,
        )
        return single(launch)._replace(cycles=0)  # `Costs` counts it


def _least(problem: Problem, phase: Phase) -> _PhasePlan:
    """Return the smallest tile, alone in its patch, with one vector of channels on each side."""
    return _PhasePlan(candidates(problem, phase, most=0)[0], gemm.tallest(1), patch_outputs=1)


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    gaps = implicit.fill_bytes(problem) if problem.geometry.has_gaps else 0
    return max(
        [gaps, *(_least(problem, phase).thread_bytes(1, False) for phase in split_phases(problem))]
    )


def _choose_tile(problem: Problem, phase: Phase, budget: float) -> _PhasePlan:
    """The tile and the patch decide the bits, so they are chosen without regard to the threads."""
    threads, groups = machine.current.nominal_threads, problem.geometry.groups

    def rough_cycles(costs: Costs) -> float:
        def estimate(is_packed: bool, tiles: int) -> float:
            room = budget - (is_packed and not costs.is_kept) * costs.weight_bytes * groups
            tiles = int(min(room / 2 / (1.5 * costs.tile_bytes), tiles, costs.tiles))
            return (
                costs.cycles(costs.shape, even_block(costs.tiles, tiles), 1, is_packed)
                if tiles > 0
                else math.inf
            )

        return min(itertools.starmap(estimate, [(True, 32), (True, 96), (False, 96)]))

    every = sorted(candidates(problem, phase), key=rough_cycles)
    for costs in every:
        shape, outputs = costs.shape, PATCH_OUTPUTS // (1 if budget > _SMALL_PATCH_BYTES else 4)
        tasks = groups * ceil_div(costs.tiles, 24)
        while shape.vectors > 1 and (
            tasks * ceil_div(costs.vectors, shape.vectors) < threads
            or budget < shape.vectors * _SMALL_PATCH_BYTES
        ):
            shape = gemm.tallest(ceil_div(shape.vectors, 2))
        if (plan := _PhasePlan(costs, shape, outputs)).thread_bytes(1, False) <= budget:
            return plan
    return _least(problem, phase)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    gaps = [implicit.fill_with_bias(problem, budget, threads)] if problem.geometry.has_gaps else []
    phases = split_phases(problem)
    if budget < _SMALL_PATCH_BYTES and budget <= minimum_bytes(problem):
        plans = [_least(problem, phase) for phase in phases]
        least = (
            min(p.options(False, p.thread_bytes(1, False), 1), key=lambda b: b[1:]) for p in plans
        )
        return in_turn(*gaps, *map(_PhasePlan.launch, plans, least))

    plans = [_choose_tile(problem, phase, budget) for phase in phases]
    *offsets, nbytes = itertools.accumulate(
        (p.costs.packed_bytes(p.width) for p in plans), initial=0
    )
    is_kept = problem.keeps(nbytes)
    left = budget if is_kept else max(budget - nbytes, 0)
    unpacked = [min(plan.options(False, budget, threads)) for plan in plans]
    packed = [
        best for plan in plans if (best := min(plan.options(True, left, threads), default=None))
    ]
    if len(packed) < len(plans) or sum(b.cycles for b in packed) >= sum(b.cycles for b in unpacked):
        product = in_turn(*map(_PhasePlan.launch, plans, unpacked))
    else:
        packers = threads_that_fit(
            threads, left, round_up(max(p.filters.scratch_bytes for p in plans), ALIGNMENT)
        )
        packing = Packing(
            form=(
                problem.dtype,
                *(
                    (p.costs.phase.taps, p.costs.rows.points, p.costs.columns.points, p.width)
                    for p in plans
                ),
            ),
            buffer=Buffer(
                "transformed weights", (nbytes // problem.dtype.itemsize,), problem.dtype
            ),
            schedule=in_turn(*(plan.pack(offset, packers) for plan, offset in zip(plans, offsets))),
        )
        product = with_packing(
            packing, in_turn(*map(_PhasePlan.launch, plans, packed, offsets)), is_kept
        )
    waiting = array_cycles(problem, len(plans)) / min(
        threads, max((b.threads for b in unpacked), default=1)
    )
    return in_turn(*gaps, product._replace(cycles=product.cycles + waiting))
