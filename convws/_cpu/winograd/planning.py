"""Choosing Winograd's tile sizes and blocks."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from convws._core.geometry import Layout, Problem, Shape, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT, Buffer
from convws._cpu import machine
from convws._cpu.implicit import planning as implicit
from convws._cpu.launch import PART_CYCLES, Launch
from convws._cpu.micro import gemm
from convws._cpu.micro.lookahead import queue_bytes
from convws._cpu.operands import conv_operands, result_operands
from convws._cpu.pack.grid import Split
from convws._cpu.pack.phases import Phase, on_shared_positions, split_phases
from convws._cpu.precision import tolerance
from convws._cpu.schedule import (
    Packing,
    Schedule,
    array_cycles,
    beside_packed,
    busiest,
    cold_cycles,
    in_turn,
    is_far,
    single,
    with_packing,
)
from convws._cpu.scratch import INDEX, Scratch, aligned_total, spread, threads_that_fit
from convws._cpu.winograd import forward, products
from convws._cpu.winograd.costs import PATCH_OUTPUTS, TileCosts, candidates, tile_of
from convws._cpu.winograd.fallback import MOST_ROWS, fallback
from convws._cpu.winograd.filters import (
    FilterPackJob,
    Form,
    PackedPanels,
    make_filters,
    pack_filters,
    weight_chunk,
)
from convws._cpu.winograd.input_statistics import input_statistics
from convws._cpu.winograd.job import (
    MatrixA,
    MatrixB,
    MatrixC,
    PhaseJobs,
    WinogradBuffers,
    WinogradJob,
)
from convws._cpu.winograd.layouts import through_pixels
from convws._cpu.winograd.matrices import MOST_SQUARE, MOST_TAPS, POINT_COUNTS
from convws._cpu.winograd.patches import (
    input_chunk,
    make_patches,
    make_transformer,
    one_plane,
    patch_extent,
)
from convws._cpu.winograd.suspects import make_check

_MOST_PHASES = 16
_MOST_WEIGHTS = 512  # taps in a kernel, which is gathered whole
_TILE_BLOCKS = (288, 192, 96, 64, 48, 32, 24, 12, 1)
_SUMS_SHARE, _NEAR_SHARE = 1.0, 0.25  # shares of L2: the sums, and weights that need no prefetch
_SHALLOW = 48  # a product of less depth spends much of its time on loading and storing sums
_BUSY = 0.8  # the share of the threads' time that tasks should fill
_IDLE_MARGIN = 1.05  # a penalty that breaks near-ties against plans that leave threads idle
_SAMPLED_WEIGHTS = 4608  # a filter's weights that partial sums may use; more are seldom reached
_SAMPLE_SHARE = 1 / 16  # the share of the budget for the sampled weights of a vector of filters
_SMALL_PATCH_BYTES = 512 * 1024  # a budget below this has patches of a quarter the size


def unsupported_reason(problem: Problem) -> str | None:
    geometry = problem.geometry
    if problem.dtype.kind != "f":
        return "it rounds, so it takes no integers"
    sides = geometry.axes[-2:]
    if any(axis.stride > 1 and axis.dilation > 1 for axis in sides):
        return "it takes a stride or a dilation on an axis, but not both"
    taps = [ceil_div(axis.kernel, axis.stride) for axis in sides]
    if not 2 <= max(taps) <= MOST_TAPS or geometry.taps > _MOST_WEIGHTS:
        return (
            f"it takes 2 to {MOST_TAPS} taps in each stride phase of the last two axes, "
            f"and {_MOST_WEIGHTS} in all"
        )
    if math.prod(axis.phases for axis in geometry.axes) > _MOST_PHASES:
        return f"it takes at most {_MOST_PHASES} stride phases"
    return None


def lower_bounds(problem: Problem) -> tuple[float, float]:
    """No tile multiplies less than the largest, and every vector goes through two transforms."""
    geometry, current = problem.geometry, machine.for_outputs(problem)
    lanes = current.lanes(problem.dtype)
    taps = [axis.kernel / axis.phases for axis in geometry.axes[-2:]]
    points = MOST_SQUARE if len(taps) > 1 and min(taps) > 1 else POINT_COUNTS[-1]
    saving = math.prod(n * (points - n + 1) / points for n in taps)
    inputs, outputs = (ceil_div(n, lanes) for n in (geometry.group_inputs, geometry.group_outputs))
    planes = 0 if geometry.has_gaps else geometry.batch * geometry.groups
    pixels = planes * math.prod(geometry.output_shape[2:])
    products = geometry.batch * geometry.positions * math.prod(geometry.weight_shape)
    cycles = products / saving * outputs / geometry.group_outputs * current.costs.fma
    cycles += pixels * (inputs + outputs) * (2 * current.costs.transform + current.costs.copy)
    return (geometry.taps + 32) * current.vector_bytes, cycles


class _TaskSplit(NamedTuple):
    cycles: float
    patch_block: int
    row_blocks: int
    threads: int
    idles: bool  # whether the threads are left waiting

    def score(self) -> float:
        return self.cycles * (_IDLE_MARGIN if self.idles else 1)


class _PackingChoices(NamedTuple):
    """What decides the packed weights, beyond the layer itself."""

    taps: Hashable  # that they hold for
    form: Form
    points: tuple[Shape, ...]  # of each phase's tile; just one, if they share their positions
    vectors: tuple[int, ...]  # of each phase's panels


def _taps(problem: Problem) -> Hashable:
    phases = split_phases(problem)
    taps = tuple(tuple(ceil_div(a.kernel, a.stride) for a in phase.axes) for phase in phases)
    return taps, on_shared_positions(phases) is None


def _given_choices(problem: Problem) -> _PackingChoices | None:
    """At a tiny size a layer can lose a stride or a phase, and then has to choose again."""
    given = problem.packed_like
    if isinstance(given, _PackingChoices) and given.taps == _taps(problem):
        return given
    return None


class _PhasePlan:
    """One phase with its tile, its patches and its panels chosen."""

    def __init__(
        self, costs: TileCosts, shape: machine.Shape, patch_outputs: int, form: Form
    ) -> None:
        self.costs, self.shape, self.form = costs, shape, form
        self.is_transformed = form is Form.TRANSFORMED
        problem, phase, rows, columns = costs.problem, costs.phase, costs.rows, costs.columns
        lanes = costs.lanes
        planes = costs.planes if patch_outputs > 1 else 1
        extent = patch_extent(rows, columns, patch_outputs)
        self.width, self.patch_tiles = shape.vectors * lanes, extent.height * extent.width
        self.panels = ceil_div(problem.geometry.group_outputs, self.width)
        chunk = input_chunk(problem) if patch_outputs > 1 else lanes
        self.patches = patches = make_patches(problem, phase.axes, rows, columns, extent, planes)
        self.source = make_transformer(problem, phase, patches, chunk, "input")
        loaded = one_plane(phase) if planes > 1 else None
        self.loaded = (
            make_transformer(problem, loaded, patches, chunk, "input") if loaded else self.source
        )
        self.result = make_transformer(problem, phase, patches, self.width, "output")
        self.statistics = input_statistics(problem, patches, costs.replicas, costs.sample, chunk)
        chunk = weight_chunk(problem, chunk)
        run = max(1, costs.chains * products.RUN // costs.replicas)
        run = 1 << (run if patch_outputs > 1 else min(run, chunk)).bit_length() - 1  # in channels
        self._filters_of = functools.partial(
            make_filters, problem, patches, chunk, run, self.width, costs.sample
        )
        self.filters = self._filters_of(phase)
        self.check = make_check(problem, patches, self.filters, self.statistics)
        depth = costs.product_depth(shape, form) if patch_outputs > 1 else 0
        channels, unit = problem.geometry.group_inputs, max(chunk, run)
        # A block is whole runs, so its size does not change the bits.
        units = even_block(ceil_div(channels, unit), depth // (unit * costs.replicas))
        self.channel_block = min(unit * units, round_up(channels, chunk))
        self.looks_ahead = patch_outputs == PATCH_OUTPUTS and is_far(problem)

    def matrices(self, patch_block: int, row_blocks: int) -> tuple[MatrixA, MatrixC, int]:
        """Return where the transformed inputs and sums lie, and how many panels the sums hold."""
        costs = self.costs
        tiles, replica_pitch = (
            patch_block * self.patch_tiles,
            costs.tile_bytes // costs.points // costs.replicas,
        )
        stack = patch_block if self.patches.planes > 1 else 1
        tile_pitch = spread((costs.replicas + stack - 1) * replica_pitch)
        inputs, panel = spread(tiles // stack * tile_pitch), tiles * self.filters.pixel_bytes
        panels = ceil_div(self.panels, row_blocks)
        room = max(inputs, _SUMS_SHARE * machine.current.l2_bytes / costs.points)
        block = even_block(panels, int(room // panel)) if self.is_transformed else 1
        sums = spread(block * panel)
        offset = costs.points * sums
        is_read_once = block == panels and costs.phases == 1
        if is_read_once and self.channel_block >= costs.problem.geometry.group_inputs:
            offset = inputs = sums = max(inputs, sums)
        is_far = offset + costs.points * inputs > machine.current.l2_bytes / 2
        a = MatrixA(offset, inputs, tile_pitch, replica_pitch, is_far)
        return a, MatrixC(sums, panel), block

    def sizes(self, patch_block: int, row_blocks: int) -> dict[str, int]:
        x, y = self.source, self.result
        points, tiles = self.costs.points, patch_block * self.patch_tiles
        depth, outputs = self.channel_block * x.replicas, math.prod(self.patches.grid.extents)
        a, c, panels = self.matrices(patch_block, row_blocks)
        taps = math.prod(map(len, self.costs.phase.taps))
        tile_outputs = y.rows.outputs * y.columns.outputs
        results = len(result_operands(self.costs.problem)) - 1  # y, and any residual
        arrays = (a.point_pitch + results * panels * c.panel_pitch) * tile_outputs
        prefetched = min(arrays, machine.current.l2_bytes / 2) if self.looks_ahead else 0
        statistics, record_bytes = self.statistics, forward.RECORD_BYTES + y.window.table_bytes
        panel_bytes = points * spread(depth * y.pixel_bytes)
        panel_bytes += self.filters.statistics.nbytes if self.form is Form.RAW else 0
        measured = patch_block + self.patches.planes - 1
        return {
            "transformed values": a.offset + points * a.point_pitch,
            "weight panel": 0 if self.is_transformed else panel_bytes,
            "pixels": max(x.nbytes, x.replicas * x.plane_bytes + y.nbytes),
            "input statistics": 2 * statistics.map_bytes + measured * statistics.nbytes,
            "peaks": max(self.patch_tiles * y.pixel_bytes, statistics.square_bytes),
            "suspects": self.check.scratch_bytes(self.costs.machine.vector_bytes),
            "gathered weights": self.filters.scratch_bytes,
            "bias": y.pixel_bytes,
            "offsets": 8 * tiles + gemm.STEP_BYTES * x.replicas,
            "direct sums": 8 + 24 * outputs + gemm.STEP_BYTES * taps,
            "copy lists": x.window.table_bytes + patch_block * record_bytes,
            "lookahead": queue_bytes(prefetched),
        }

    def thread_bytes(self, patch_block: int = 1, row_blocks: int = 1) -> int:
        return aligned_total(self.sizes(patch_block, row_blocks).values())

    def blocks(self, patch_block: int) -> int:
        """Return how many blocks the patches of a group make."""
        return self.patches.number // self.patches.line * ceil_div(self.patches.line, patch_block)

    def options(self, budget: float, threads: int) -> Iterator[_TaskSplit]:
        costs, patches, groups = self.costs, self.patches.number, self.costs.problem.geometry.groups
        wanted = {max(1, round(tiles * patches / costs.tiles)) for tiles in _TILE_BLOCKS}
        wanted |= {1, min(max(wanted), ceil_div(patches * groups, threads))}
        for patch_block in sorted({even_block(self.patches.line, most) for most in wanted}):
            count = self.blocks(patch_block)
            task_tiles = ceil_div(costs.tiles, count)
            largest = min(patch_block * self.patch_tiles, costs.tiles) / task_tiles
            for row_blocks in _row_blocks(self.panels):
                tasks = count * groups * row_blocks
                cycles = costs.cycles(self.shape, task_tiles, row_blocks, self.form)
                if cycles / tasks > PART_CYCLES and row_blocks < self.panels:
                    continue
                room = budget / self.thread_bytes(patch_block, row_blocks)
                if fitting := int(min(threads, tasks, room)):
                    time = busiest(cycles, tasks, fitting, largest)
                    idles = cycles < _BUSY * time * threads and threads > 1
                    yield _TaskSplit(time, patch_block, row_blocks, fitting, idles)
                if tasks >= 4 * threads:
                    break

    def best(self, budget: float, threads: int) -> _TaskSplit | None:
        options = self.options(budget, threads)
        return min(options, key=lambda blocks: (blocks.score(), blocks), default=None)

    def _phases(self, offset: int) -> list[tuple[Phase, PackedPanels]]:
        """Return the phase and its siblings, each with the place of its packed weights."""
        costs, phase = self.costs, self.costs.phase
        pitch = costs.packed_bytes(self.width, self.form) // costs.phases
        places = (costs.panels(self.width, self.form, at) for at in itertools.count(offset, pitch))
        return list(zip((phase, *phase.siblings), places))

    def launch(self, chosen: _TaskSplit, packed_offset: int = 0) -> Schedule:
        costs, problem, geometry = self.costs, self.costs.problem, self.costs.problem.geometry
        dtype, pixel_bytes = problem.dtype, self.filters.pixel_bytes
        scratch = Scratch(chosen.threads)
        row_block = ceil_div(self.panels, chosen.row_blocks) * self.width
        a, c, panel_block = self.matrices(chosen.patch_block, chosen.row_blocks)
        sizes = self.sizes(chosen.patch_block, chosen.row_blocks)
        panel_pitch = spread(self.channel_block * costs.replicas * pixel_bytes)
        is_far_away = costs.weight_bytes > _NEAR_SHARE * machine.current.l2_bytes
        last = gemm.last_shape(dtype, self.shape, problem.geometry.group_outputs)
        spare_pixels = (self.result.nbytes - self.result.plane_bytes) // pixel_bytes
        dtypes = [dtype] * 8 + [INDEX] * 4
        job = WinogradJob(
            patches=self.patches,
            patch_block=chosen.patch_block,
            outputs=Split(geometry.group_outputs, row_block),
            inputs=Split(geometry.group_inputs, self.channel_block),
            panel_block=panel_block,
            source=self.source,
            loaded=self.loaded,
            result=self.result,
            filters=self.filters,
            check=self.check,
            a=a,
            b=MatrixB(
                packed=costs.panels(self.width, self.form, packed_offset),
                point_pitch=costs.point_pitch(self.width) if self.is_transformed else panel_pitch,
                is_far=self.form is not Form.RAW and is_far_away,
            ),
            c=c,
            kernels=products.microkernels(dtype, costs.lanes, self.shape, costs.chains),
            narrow_kernels=products.microkernels(dtype, costs.lanes, last, costs.chains),
            fallback=fallback(dtype, costs.lanes),
            direct_kernel=products.one_vector_kernel(dtype, costs.lanes),
            direct_rows=min(MOST_ROWS, spare_pixels),
            buffers=WinogradBuffers(*map(scratch.per_thread, sizes, sizes.values(), dtypes)),
        )
        jobs = [job]
        for phase, panels in self._phases(packed_offset)[1:]:
            result = make_transformer(problem, phase, self.patches, self.width, "output")
            filters, b = self._filters_of(phase), job.b._replace(packed=panels)
            jobs.append(job._replace(result=result, filters=filters, b=b))
        tasks = self.blocks(chosen.patch_block) * geometry.groups
        reads = ("x", "w") if self.form is Form.RAW else ("x", "w", "packed")
        launch = Launch(
            forward.convolve_patches(),
            PhaseJobs(tuple(jobs)),
            operands=conv_operands(*reads, *result_operands(problem)),
            tasks=tasks * ceil_div(geometry.group_outputs, row_block),
            scratch=scratch,
            cycles=chosen.cycles * chosen.threads,
        )
        samples = ceil_div(chosen.patch_block * geometry.batch, self.patches.number)
        return single(launch, samples)._replace(cycles=chosen.cycles)

    def _packing_pitch(self) -> int:
        if self.is_transformed:
            return self.costs.point_pitch(self.width)
        return spread(self.filters.chunk * self.costs.replicas * self.filters.pixel_bytes)

    def _chunk_bytes(self) -> int:
        return 0 if self.is_transformed else self.costs.points * self._packing_pitch()

    def packing_bytes(self) -> int:
        """Return the scratch of one thread that packs."""
        return aligned_total([self.filters.scratch_bytes, self._chunk_bytes()])

    def pack(self, offset: int, threads: int) -> Schedule:
        geometry, dtype = self.costs.problem.geometry, self.costs.problem.dtype
        tasks, cycles = geometry.groups * self.panels, self.costs.packing_cycles(self.form)
        cycles /= self.costs.phases
        scratch = Scratch(min(threads, tasks))
        job = FilterPackJob(
            filters=self.filters,
            outputs=geometry.group_outputs,
            panels=self.costs.panels(self.width, self.form, offset),
            point_pitch=self._packing_pitch(),
            scratch=scratch.per_thread("gathered weights", self.filters.scratch_bytes, dtype),
            points=scratch.per_thread("weight panel", self._chunk_bytes(), dtype),
        )
        operands = conv_operands("w", "packed")
        jobs = [job]
        for phase, panels in self._phases(offset)[1:]:
            jobs.append(job._replace(filters=self._filters_of(phase), panels=panels))
        launches = (Launch(pack_filters(), each, operands, tasks, scratch, cycles) for each in jobs)
        return in_turn(*map(single, launches))


def _row_blocks(panels: int) -> list[int]:
    """Return the numbers of nearly equal blocks that some panels can be cut into."""
    sizes = (ceil_div(panels, 2**n) for n in range(panels.bit_length() + 1))
    return sorted({ceil_div(panels, size) for size in sizes})


def _least(problem: Problem, phase: Phase) -> _PhasePlan:
    """Return the smallest tile, alone in its patch, with one vector of channels on each side."""
    return _PhasePlan(candidates(problem, phase, 0, most=0)[0], gemm.tallest(1), 1, form=Form.RAW)


def _of_any_size(problem: Problem) -> Problem:
    """Return a problem with the same minimum, which all sizes and tiles of a plain layer share."""
    geometry = problem.geometry
    if geometry.transposed or not geometry.pads_only_zeros:
        return problem
    axes = tuple(axis._replace(size=axis.span, output=1, before=0) for axis in geometry.axes)
    x, y = (Layout.contiguous(a.dtype, (1,) * len(a.strides)) for a in (problem.x, problem.y))
    small = geometry._replace(batch=1, axes=axes)
    return Problem(small, problem.dtype, x, problem.w, y, precision=problem.precision)


@functools.lru_cache(maxsize=256)
def _least_bytes(problem: Problem) -> int:
    gaps = implicit.fill_bytes(problem) if problem.geometry.has_gaps else 0
    return max([gaps, *(_least(problem, phase).thread_bytes() for phase in split_phases(problem))])


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    return _least_bytes(_of_any_size(problem))


def _panel_shape(costs: TileCosts, form: Form, budget: float, threads: int) -> machine.Shape:
    """Narrow the panels until they make enough tasks, fit the budget, and can be deep enough."""
    shape, tasks = costs.shape, costs.problem.geometry.groups * ceil_div(costs.tiles, 12)
    while shape.vectors > 1:
        has_few_tasks = tasks * ceil_div(costs.vectors, shape.vectors) < threads
        is_large = budget < shape.vectors * _SMALL_PATCH_BYTES
        is_shallow = costs.product_depth(shape, form) < min(costs.depth, _SHALLOW)
        if not (has_few_tasks or is_large or (is_shallow and shape.vectors > 2)):
            break
        shape = gemm.tallest(ceil_div(shape.vectors, 2))
    return shape


def _shared_plan(
    costs: TileCosts, outputs: int, form: Form, budget: float, threads: int, given: int = 0
) -> _PhasePlan:
    """Where threads would idle, try smaller patches; and panels, unless their vectors are given."""
    shape = _panel_shape(costs, form, budget, threads)
    shape = shape if given in (0, shape.vectors) else gemm.tallest(given)
    plan = _PhasePlan(costs, shape, outputs, form)
    best = plan.best(budget, threads)
    if best is None or outputs == 1 or not best.idles:
        return plan
    for patch in (outputs, outputs // 2, outputs // 4):
        for vectors in range(shape.vectors, 0, -1):
            if vectors == shape.vectors or (vectors <= 2 and not given):
                smaller = costs.in_patches_of(patch)
                other = _PhasePlan(smaller, gemm.tallest(vectors), patch, form)
                blocks = other.best(budget, threads) or best
                if blocks.score() < best.score():
                    plan, best = other, blocks
    return plan


def _rough_cycles(costs: TileCosts, form: Form, budget: float) -> float:
    """The tile decides the bits, so it is ranked without regard to the threads."""
    threads, groups = machine.current.nominal_threads, costs.problem.geometry.groups
    shape = _panel_shape(costs, form, budget, threads)
    width, best = shape.vectors * costs.lanes, math.inf
    nbytes = costs.packed_bytes(width, form) if form else costs.gathered_bytes * groups
    packs = form is not Form.RAW and not costs.is_kept(width, form)
    share = (budget - nbytes if packs else budget) / threads
    tile_bytes = costs.tile_bytes + costs.points * shape.vectors * costs.machine.vector_bytes
    most = int(min(0.75 * share / tile_bytes, costs.tiles))
    for tiles in {even_block(costs.tiles, min(most, n)) for n in (24, 48, 128) if most > 0}:
        tasks = groups * ceil_div(costs.tiles, tiles)
        row_blocks = min(ceil_div(threads, tasks), ceil_div(costs.vectors, shape.vectors))
        cycles = costs.cycles(shape, tiles, row_blocks, form)
        best = min(best, busiest(cycles, tasks * row_blocks, threads))
    if packs:
        best, nbytes = best + costs.packing_cycles(form) / threads, costs.gathered_bytes * groups
    return best + cold_cycles(costs.problem, nbytes)


def _packed(plans: list[_PhasePlan], budget: float, threads: int) -> Schedule | None:
    problem = plans[0].costs.problem
    sizes = (plan.costs.packed_bytes(plan.width, plan.form) for plan in plans)
    *offsets, nbytes = itertools.accumulate(sizes, initial=0)
    left = beside_packed(problem, nbytes, budget)
    blocks = [best for plan in plans if (best := plan.best(left, threads))]
    if len(blocks) < len(plans):
        return None
    packers = threads_that_fit(threads, left, max(plan.packing_bytes() for plan in plans))
    packing = Packing(
        buffer=Buffer("transformed weights", (nbytes // problem.dtype.itemsize,), problem.dtype),
        schedule=in_turn(*(plan.pack(offset, packers) for plan, offset in zip(plans, offsets))),
        choices=_PackingChoices(
            _taps(problem),
            plans[0].form,
            tuple((plan.costs.rows.points, plan.costs.columns.points) for plan in plans),
            tuple(plan.shape.vectors for plan in plans),
        ),
    )
    product = in_turn(*map(_PhasePlan.launch, plans, blocks, offsets))
    return with_packing(packing, product, problem.keeps(nbytes))


def _unpacked(costs: TileCosts, outputs: int, budget: float, threads: int) -> Schedule:
    plan = _shared_plan(costs, outputs, Form.RAW, budget, threads)
    if plan.thread_bytes() > budget:
        plan = _PhasePlan(costs, gemm.tallest(1), outputs, form=Form.RAW)
    blocks = plan.best(budget, threads)
    assert blocks is not None
    return plan.launch(blocks)


def _best_tiles(
    every: list[list[TileCosts]], form: Form, budget: float
) -> tuple[float, Form, list[TileCosts]]:
    ranked = [
        min((_rough_cycles(c, form, budget), i, c) for i, c in enumerate(some)) for some in every
    ]
    return sum(cycles for cycles, *_ in ranked), form, [costs for *_, costs in ranked]


@functools.lru_cache(maxsize=4)  # the winner is scheduled again for the real thread count
def _choose_tiles(problem: Problem, budget: float) -> tuple[list[TileCosts], int, Form]:
    """Return each phase's tile, the outputs of a patch, and the form of the weights."""
    room = _SAMPLE_SHARE * (budget - minimum_bytes(problem)) / machine.current.vector_bytes
    one_vector = problem.geometry.taps * machine.current.lanes(problem.dtype)  # of channels
    sampled = int(min(max(_SAMPLED_WEIGHTS, one_vector), room)) if tolerance(problem) else 0
    phases = split_phases(problem)
    outputs = PATCH_OUTPUTS // (1 if budget > _SMALL_PATCH_BYTES else 4)
    ways = [phases, *([[shared]] if (shared := on_shared_positions(phases)) else [])]
    if given := _given_choices(problem):
        way = next(way for way in ways if len(way) == len(given.points))
        tiles = [tile_of(problem, phase, sampled, n) for phase, n in zip(way, given.points)]
        form = given.form
    else:
        every = [[candidates(problem, phase, sampled) for phase in way] for way in ways]
        ranked = (_best_tiles(some, form, budget) for some in every for form in Form)
        _, form, tiles = min(ranked, key=lambda each: each[:2])
    # The tile decides the bits, so what fits is decided by the narrowest panels.
    if any(
        _PhasePlan(c, gemm.tallest(1), outputs, Form.RAW).thread_bytes() > budget for c in tiles
    ):
        return [candidates(problem, phase, sampled, 0)[0] for phase in phases], 1, Form.RAW
    return tiles, outputs, form


def _product(problem: Problem, budget: float, threads: int) -> Schedule:
    tiles, outputs, form = _choose_tiles(problem, budget)
    if form is not Form.RAW:
        widths = given.vectors if (given := _given_choices(problem)) else [0] * len(tiles)
        plans = [_shared_plan(c, outputs, form, budget, threads, n) for c, n in zip(tiles, widths)]
        if packed := _packed(plans, budget, threads):
            return packed
    return in_turn(*(_unpacked(costs, outputs, budget, threads) for costs in tiles))


def _in_place(problem: Problem, budget: float, threads: int) -> Schedule:
    gaps = [implicit.fill_with_bias(problem, budget, threads)] if problem.geometry.has_gaps else []
    phases = split_phases(problem)
    if budget <= minimum_bytes(problem):  # an enlarged call takes one tile at a time
        plans = [_least(problem, phase) for phase in phases]
        least = (min(p.options(p.thread_bytes(), 1), key=lambda b: b[1:]) for p in plans)
        return in_turn(*gaps, *map(_PhasePlan.launch, plans, least))
    product = _product(problem, budget, threads)
    # The hardware does not fetch ahead where a stride skips pixels of whole lines.
    is_scattered = problem.x.strides[-1] >= ALIGNMENT and any(p.axes[-1].stride > 1 for p in phases)
    passes = len(_choose_tiles(problem, budget)[0])
    waiting = array_cycles(problem, passes + is_scattered, passes**0.5) / threads
    return in_turn(*gaps, product._replace(cycles=product.cycles + waiting))


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    has_room = budget > 4 * max(minimum_bytes(problem), _SMALL_PATCH_BYTES / 2)
    transposing = through_pixels(problem, budget, threads, _in_place) if has_room else None
    return transposing or _in_place(problem, budget, threads)
