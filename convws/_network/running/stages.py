"""Running a plan's stages. On arrays in memory, all the tiles of one are a single native loop."""

import ctypes
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from convws._core.arrays import Array, address
from convws._core.geometry import Shape
from convws._core.progress import Report
from convws._core.regions import Region, overlap, shape_of, slices, whole
from convws._cpu.jit.compiler import load_kernels
from convws._cpu.program import Program
from convws._cpu.schedule import Place, Schedule, in_turn
from convws._memory import Workspace
from convws._network.building.graph import Tensor
from convws._network.building.operation import replaced
from convws._network.planning.arena_plan import MOST_VARIANTS, ArenaPlan, PlannedStage
from convws._network.planning.rolling import shifted
from convws._network.planning.tile_program import TileProgram
from convws._network.running.profile import Times
from convws._tiler.grid import Band, Tile, Transfer
from convws._tiler.loop import TileRunner

Memory = tuple[Workspace, int]  # a lease, and an offset in it
Advance = Callable[[int], object] | None  # is told how many more steps are done


def run(
    plan: ArenaPlan,
    arrays: Sequence[Any],
    corners: Sequence[Shape],
    leases: Mapping[str, Memory],
    advance: Advance,
    times: Times | None = None,
) -> None:
    """Run on the parts of the arrays that begin at these corners, and add to any `times`."""
    places = [(leases[tier][0], leases[tier][1] + at) for tier, at in plan.tiers.places]
    bases, files = dict(plan.constants), {}
    for tensor, (lease, offset) in zip(plan.kept, places):
        bases[tensor] = lease.address + offset
    for tensor, array, corner in zip(plan.operands, arrays, corners):
        if tensor in plan.layouts:
            bases[tensor] = address(array) + sum(map(operator.mul, corner, array.strides))
        else:
            files[tensor] = array
    if plan.held:
        bases[plan.held] = bases[plan.graph.outputs[0]]
    if not plan.is_loaded:
        _load(plan, files)
    own = places[len(plan.kept) :]  # each stage's arena, and then its spill
    for stage, arena, spill in zip(plan.stages, own[::2], own[1::2]):
        if reduction := stage.stage.reduction:
            ctypes.memset(bases[reduction.result], 0, reduction.result.nbytes)
        tiers = {"arena": arena, "spill": spill}
        if stage.program is None or times is not None:
            where = _Places(bases, tiers, dict(zip(plan.operands, corners)))
            _StageRunner(plan, stage, where, advance, times).run(stage.grid, files)
            continue
        addresses = {name: lease.address + offset for name, (lease, offset) in tiers.items()}
        addresses |= {str(id(tensor)): base for tensor, base in bases.items()}
        stage.program.run(addresses, _in_steps(advance, stage.total_steps))


def _load(plan: ArenaPlan, files: Mapping[Tensor, Any]) -> None:
    """Ask for all the kernels at once, so that any that must be compiled share the cores."""
    for stage in plan.stages:
        if len(stage.variants) <= MOST_VARIANTS and not _meets(stage, files):
            stage.program = Program(_tile_loop(plan, stage))
    wanted = [(stage.program or stage.typical.program).kernels() for stage in plan.stages]
    load_kernels(itertools.chain(*wanted, *(form.kernels() for form in plan.forms)))
    for form in plan.forms:
        form.fill()
    plan.is_loaded = True


def _meets(stage: PlannedStage, files: Mapping[Tensor, Any]) -> bool:
    return any(t in files for step in stage.stage.steps for t in (*step.inputs, step.result))


def _offset(plan: ArenaPlan, band: Band, origin: Tensor, part: int) -> int:
    span = band.spans[origin][part]
    return span.elements.start * plan.layouts[origin].strides[span.axis] if span else 0


def _tile_loop(plan: ArenaPlan, stage: PlannedStage) -> Schedule:
    """Return a loop nest with a level for each axis of the grid. Its operands are whole tensors."""
    axes = stage.grid.axes
    operands = {k: v for variant in stage.variants for k, v in stage.tile(variant).operands.items()}

    def loops(outer: Shape, within: Mapping[Shape, Schedule]) -> Schedule:
        """Return those that lie within bands of these variants, given the next level's."""
        level, parts = len(outer), []
        for run in axes[level].runs:
            variants, bands = zip(*(axes[level][index] for index in run[:2]))
            inner, starts, pitches = within[(*outer, variants[0])], {}, {}
            for name in inner.operands() & operands.keys():
                origin, choice = operands[name]
                offsets = [_offset(plan, band, origin, choice[level]) for band in bands]
                starts[name], pitches[name] = Place(name, offsets[0]), offsets[-1] - offsets[0]
            parts.append(inner.repeated(len(run), **pitches).bound(**starts))
        return in_turn(*parts).as_step()

    nests = {v: stage.tile(v).schedule.as_step(is_task=stage.threads > 1) for v in stage.variants}
    for _ in axes:
        nests = {outer: loops(outer, nests) for outer in {variant[:-1] for variant in nests}}
    nest = nests[()].bound(**{name: str(id(origin)) for name, (origin, _) in operands.items()})
    return nest.shared(stage.threads, arena=stage.tile_bytes)


class _Places(NamedTuple):
    bases: Mapping[Tensor, int]  # the addresses of the tensors in memory
    tiers: Mapping[str, Memory]
    corners: Mapping[Tensor, Shape]


class _StageRunner(TileRunner):
    """Takes a few turns of one tile at a time: for files, a profile, or too many variants."""

    def __init__(
        self,
        plan: ArenaPlan,
        stage: PlannedStage,
        places: _Places,
        advance: Advance,
        times: Times | None,
    ) -> None:
        self._plan, self._stage, self._places, self._advance = plan, stage, places, advance
        self._times = times
        self._copies: dict[Transfer, Array] = {}
        self._turns, self._report = range(1), _in_steps(None, 0)

    def run_tile(self, tile: Tile, arrays: Mapping[Any, Any]) -> None:
        program = self._stage.tile(tile.variant)
        turns, count = program.turn.turns, program.turns_per_copy
        self._report = _in_steps(self._advance, self._stage.steps * turns)
        # The outputs begin with a copy, so that copies keep in step with a file's chunks.
        for first in range(-(-program.turn.first_output_turn % count), turns, count):
            self._turns = range(max(first, 0), min(first + count, turns))
            super().run_tile(tile, arrays)

    def _copied(self, program: TileProgram, tensor: Tensor) -> Region:
        """Return the part of a tile's operand that the present turns need."""
        region = whole(tensor.shape)
        if rows := program.rows_of(tensor, self._turns):
            return overlap(region, replaced(region, rows.axis, rows.elements))
        return region

    def _buffer(self, program: TileProgram, tensor: Tensor) -> Array:
        tier, offset = program.buffers[tensor]
        lease, start = self._places.tiers[str(tier)]
        return lease.array(start + offset, program.copies[tensor].shape, tensor.dtype)

    def transfers(self, tile: Tile) -> Iterator[Transfer]:
        program = self._stage.tile(tile.variant)
        self._copies.clear()
        for tensor in program.copies:
            (origin, choice), copied = program.origins[tensor], self._copied(program, tensor)
            if 0 not in (shape := shape_of(copied)):
                corner = (*self._places.corners[origin], *[0] * len(shape))
                sides = zip(copied, tile.region(origin, origin.shape, choice), corner)
                region = tuple(shifted(own, part.start + start) for own, part, start in sides)
                transfer = Transfer(
                    "write" if tensor in program.outputs else "read", origin, region
                )
                self._copies[transfer] = self._buffer(program, tensor)[slices(whole(shape))]
                yield transfer

    def copy_of(self, transfer: Transfer) -> Array:
        return self._copies[transfer]

    def compute(self, tile: Tile) -> None:
        (bases, tiers, _), program = self._places, self._stage.tile(tile.variant)
        addresses = {name: lease.address + offset for name, (lease, offset) in tiers.items()}
        for tensor, (origin, choice) in program.origins.items():
            if tensor in program.copies:  # where its first element would lie
                sides = zip(self._copied(program, tensor), program.copies[tensor].strides)
                base = address(self._buffer(program, tensor))
                offsets = [-part.start * stride for part, stride in sides]
            else:
                base, bands = bases[origin], zip(tile.bands, choice)
                offsets = [_offset(self._plan, band, origin, part) for band, part in bands]
            addresses[program.names[tensor]] = base + sum(offsets)
        each = program.program.tasks // program.turn.turns
        tasks = range(self._turns.start * each, self._turns.stop * each)
        if self._times is None:
            program.program.run(addresses, self._report, tasks)
            return
        actions = program.schedule.steps
        actions = actions[0].action.steps if program.turn.calls else actions  # type: ignore[union-attr, assignment]
        first = tasks.start
        program.program.run(addresses, None, range(0))  # so that no step is charged for loading
        for _, (label, step) in itertools.product(self._turns, zip(program.labels, actions)):
            began = perf_counter()
            program.program.run(addresses, None, range(first, first := first + step.action.tasks))
            # A call gives such tiles to several threads at once.
            self._times[label] += (perf_counter() - began) / self._stage.threads


def _in_steps(advance: Advance, steps: int) -> Report | None:
    """Turn a program's reports, which count tasks, into this many steps."""
    told = 0

    def report(done: int, total: int) -> None:
        nonlocal told
        if advance and (news := steps * done // total - told) > 0:
            told += news
            advance(news)

    return report if advance else None
