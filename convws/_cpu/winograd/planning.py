"""Choosing Winograd's tile sizes and blocks."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from convws._core.geometry import Problem, ceil_div, even_block, round_up
from convws._core.plan import Buffer, total_bytes
from convws._cpu import implicit
from convws._cpu import machine as target
from convws._cpu.launch import PART_CYCLES, Launch
from convws._cpu.micro.gemm import tiles_for
from convws._cpu.pack.phases import Phase, split_phases
from convws._cpu.schedule import (
    NOMINAL_THREADS,
    Packing,
    Schedule,
    busiest,
    in_turn,
    product_cycles,
    single,
    with_packing,
)
from convws._cpu.scratch import INDEX, Scratch, Slab, spread, threads_that_fit
from convws._cpu.winograd import forward
from convws._cpu.winograd.costs import Costs, candidates
from convws._cpu.winograd.filters import PackJob, make_filters, pack_filters
from convws._cpu.winograd.pieces import (
    input_chunk,
    input_stager,
    make_pieces,
    output_chunk,
    output_stager,
)
from convws._cpu.winograd.transforms import POINT_COUNTS
from convws._cpu.winograd.watch import make_watch

_MOST_PHASES = 16
_MOST_TAPS = 512  # of a kernel, which is gathered whole
_PANEL_BYTES = 300 * 1024  # weights transformed by a task stay in L2 until they are used
_DEPTH = 256
_TILE_BLOCKS = (96, 48, 24, 12, 1)
_SUMS_BYTES = 1024 * 1024


def refusal(problem: Problem) -> str | None:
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


def floors(problem: Problem) -> tuple[float, float]:
    """No tile needs fewer multiplications than the largest, or is stored in less than 8 cycles."""
    geometry, chunk = problem.geometry, output_chunk(problem.dtype)
    taps = [ceil_div(axis.kernel, axis.stride) for axis in geometry.axes[-2:]]
    saving = math.prod(n * (POINT_COUNTS[-1] - n + 1) / POINT_COUNTS[-1] for n in taps)
    waste = round_up(geometry.group_outputs, chunk) / geometry.group_outputs
    vectors = math.prod(geometry.output_shape) / target.current.lanes(problem.dtype)
    least_bytes = geometry.taps * chunk * input_chunk(problem) * problem.dtype.itemsize
    return least_bytes, waste * (product_cycles(problem) / saving + 8 * vectors)


class _Cut(NamedTuple):
    cycles: float
    piece_block: int
    row_blocks: int
    threads: int


class _Layout:
    """One phase with its tile chosen."""

    def __init__(self, costs: Costs) -> None:
        self.costs, problem, phase = costs, costs.problem, costs.phase
        self.pieces = make_pieces(problem, phase.axes, costs.rows, costs.columns)
        self.source = input_stager(problem, phase, self.pieces)
        self.result = output_stager(problem, phase, self.pieces)
        self.filters = make_filters(problem, phase, self.pieces)
        self.watch = make_watch(problem.dtype, self.pieces)
        self.tile_pitch = spread(
            (costs.depth + -costs.depth // self.source.copies % self.source.chunk)
            * problem.dtype.itemsize
        )

    def channel_block(self, is_packed: bool) -> int:
        depth = (
            _DEPTH if is_packed else _PANEL_BYTES // (self.costs.points * self.filters.pixel_bytes)
        )
        chunk = self.source.chunk
        chunks = ceil_div(self.costs.problem.geometry.group_inputs, chunk)
        return chunk * even_block(chunks, depth // (chunk * self.source.copies))

    def chunk_block(self, piece_block: int, is_packed: bool) -> int:
        sums = self.costs.points * piece_block * self.pieces.tiles * self.filters.pixel_bytes
        return even_block(self.costs.chunks, _SUMS_BYTES // sums) if is_packed else 1

    def reserve(self, scratch: Scratch, piece_block: int, is_packed: bool) -> tuple[Slab, ...]:
        x, y, dtype = self.source, self.result, self.costs.problem.dtype
        tiles, points = piece_block * self.pieces.tiles, self.costs.points
        depth = self.channel_block(is_packed) * x.copies
        sums = self.chunk_block(piece_block, is_packed) * points * spread(tiles * y.pixel_bytes)
        panel = 0 if is_packed else points * spread(depth * y.pixel_bytes)
        staged = max(x.copies * x.plane_bytes, y.plane_bytes) + max(x.plane_bytes, y.plane_bytes)
        routes = x.window.table_bytes + piece_block * (
            8 * forward.PIECE_WORDS + y.window.table_bytes
        )
        return (
            scratch.per_thread(
                "transformed input", points * spread(tiles * self.tile_pitch), dtype
            ),
            scratch.per_thread("transformed sums", sums, dtype),
            scratch.per_thread("weight panel", panel, dtype),
            scratch.per_thread("pixels", staged, dtype),
            scratch.per_thread("magnitudes", self.watch.nbytes, dtype),
            scratch.per_thread("gathered weights", self.filters.scratch_bytes, dtype),
            scratch.per_thread("offsets", 8 * depth, INDEX),
            scratch.per_thread("routes", routes, INDEX),
        )

    def thread_bytes(self, piece_block: int, is_packed: bool) -> int:
        scratch = Scratch(1)
        self.reserve(scratch, piece_block, is_packed)
        return scratch.nbytes

    def cuts(self, is_packed: bool, budget: float, threads: int) -> Iterator[_Cut]:
        costs, pieces, groups = self.costs, self.pieces, self.costs.problem.geometry.groups
        wanted = {max(1, round(tiles / pieces.tiles)) for tiles in _TILE_BLOCKS}
        wanted.add(min(max(wanted), ceil_div(pieces.number * groups, threads)))
        for piece_block in sorted({even_block(pieces.number, most) for most in wanted}):
            fitting = int(min(threads, budget / self.thread_bytes(piece_block, is_packed)))
            blocks, row_blocks = ceil_div(pieces.number, piece_block), 1
            while fitting:
                tasks = blocks * groups * row_blocks
                cycles = groups * costs.cycles(ceil_div(costs.tiles, blocks), row_blocks, is_packed)
                is_short = cycles / tasks < PART_CYCLES
                if is_short or row_blocks == costs.chunks:
                    yield _Cut(
                        busiest(cycles, tasks, fitting),
                        piece_block,
                        row_blocks,
                        min(fitting, tasks),
                    )
                if row_blocks == costs.chunks or (is_short and tasks >= 8 * fitting):
                    break
                row_blocks = ceil_div(costs.chunks, ceil_div(costs.chunks, 2 * row_blocks))

    def launch(self, cut: _Cut, packed_offset: int) -> Schedule:
        costs, problem, is_packed = self.costs, self.costs.problem, packed_offset >= 0
        geometry, tiles = problem.geometry, cut.piece_block * self.pieces.tiles
        channel_block, pixel_bytes = self.channel_block(is_packed), self.filters.pixel_bytes
        row_block = ceil_div(costs.chunks, cut.row_blocks) * self.filters.chunk
        scratch = Scratch(cut.threads)
        job = forward.Job(
            self.pieces,
            self.source,
            self.result,
            self.filters,
            self.watch,
            tiles_for(problem.dtype, target.current.tiles[0].rows),
            forward.add_bias(problem.dtype, target.current.lanes(problem.dtype)),
            forward.plain(),
            costs.phase.y_offset,
            geometry.groups,
            geometry.group_outputs,
            row_block,
            self.chunk_block(cut.piece_block, is_packed),
            geometry.group_inputs,
            channel_block,
            cut.piece_block,
            packed_offset,
            costs.packed_pitch
            if is_packed
            else spread(channel_block * self.source.copies * pixel_bytes),
            self.tile_pitch,
            spread(tiles * self.tile_pitch),
            spread(tiles * pixel_bytes),
            *self.reserve(scratch, cut.piece_block, is_packed),
        )
        blocks = ceil_div(self.pieces.number, cut.piece_block)
        tasks = blocks * geometry.groups * ceil_div(geometry.group_outputs, row_block)
        launch = Launch(
            forward.convolve_pieces(),
            job,
            operands=("x", "w", "bias", "y", *["packed"] * is_packed),
            tasks=tasks,
            scratch=scratch,
            cycles=cut.cycles * cut.threads,
        )
        samples = ceil_div(cut.piece_block * geometry.batch, self.pieces.number)
        return single(launch, samples)._replace(cycles=cut.cycles)

    def pack(self, offset: int, threads: int) -> Schedule:
        geometry = self.costs.problem.geometry
        tasks = geometry.groups * self.costs.chunks
        scratch = Scratch(min(threads, tasks))
        slab = scratch.per_thread(
            "gathered weights", self.filters.scratch_bytes, self.costs.problem.dtype
        )
        rows, channels = geometry.group_outputs, geometry.group_inputs
        job = PackJob(
            self.filters, rows, channels, self.source.chunk, self.costs.packed_pitch, offset, slab
        )
        launch = Launch(
            pack_filters(),
            job,
            operands=("w", "packed"),
            tasks=tasks,
            scratch=scratch,
            cycles=tasks * self.costs.weights,
        )
        return single(launch)._replace(cycles=0)  # `Costs` counts it


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    """The smallest tile, one piece at a time, transforming weights as it goes."""
    smallest = [candidates(problem, phase)[0] for phase in split_phases(problem)]
    gaps = implicit.fill_bytes(problem) if problem.geometry.has_gaps else 0
    return max([gaps, *(_Layout(costs).thread_bytes(1, False) for costs in smallest)])


def _choose_tile(problem: Problem, phase: Phase, budget: float) -> _Layout:
    """The tile decides the bits, so it is chosen without regard to the threads."""

    def rough_cycles(costs: Costs) -> float:
        def on(is_packed: bool) -> float:
            room = (
                budget
                - (is_packed and not costs.is_kept) * costs.weight_bytes * problem.geometry.groups
            )
            fitting = min(
                room / NOMINAL_THREADS / (1.3 * costs.tile_bytes), _TILE_BLOCKS[0], costs.tiles
            )
            return costs.cycles(int(fitting), 1, is_packed) if fitting >= 1 else math.inf

        return min(on(True), on(False))

    layouts = map(_Layout, sorted(candidates(problem, phase), key=rough_cycles))
    return next(layout for layout in layouts if layout.thread_bytes(1, False) <= budget)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    layouts = [_choose_tile(problem, phase, budget) for phase in split_phases(problem)]
    gaps = [implicit.fill_with_bias(problem, budget, threads)] if problem.geometry.has_gaps else []
    if not layouts:
        return gaps[0]
    if budget <= minimum_bytes(problem):
        least = (
            min(a.cuts(False, a.thread_bytes(1, False), 1), key=lambda c: c[1:]) for a in layouts
        )
        return in_turn(*gaps, *(a.launch(cut, -1) for a, cut in zip(layouts, least)))
    unpacked = [min(layout.cuts(False, budget, threads)) for layout in layouts]
    *offsets, nbytes = (
        sum(a.costs.packed_bytes for a in layouts[:i]) for i in range(len(layouts) + 1)
    )
    buffer = Buffer("transformed weights", (nbytes // problem.dtype.itemsize,), problem.dtype)
    is_kept = problem.keeps(nbytes)
    left = budget if is_kept else budget - total_bytes([buffer])
    packed = [min(layout.cuts(True, max(left, 0), threads), default=None) for layout in layouts]
    cuts = [cut for cut in packed if cut]
    if len(cuts) < len(layouts) or sum(c.cycles for c in cuts) > sum(c.cycles for c in unpacked):
        return in_turn(*gaps, *(a.launch(cut, -1) for a, cut in zip(layouts, unpacked)))

    packers = threads_that_fit(
        threads, left, round_up(max(a.filters.scratch_bytes for a in layouts), 64)
    )
    form = (
        "winograd",
        problem.dtype,
        *((a.costs.phase.taps, a.costs.rows.points, a.costs.columns.points) for a in layouts),
    )
    packing = Packing(
        form, buffer, in_turn(*(a.pack(at, packers) for a, at in zip(layouts, offsets)))
    )
    product = with_packing(packing, in_turn(*map(_Layout.launch, layouts, cuts, offsets)), is_kept)
    return in_turn(*gaps, product)
