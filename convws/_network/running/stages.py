"""Running a plan's stages. On arrays in memory, all the tiles of one are a single native loop."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from convws._core.arrays import Array, address
from convws._core.geometry import Shape
from convws._core.progress import Report
from convws._cpu.program import Program
from convws._cpu.schedule import Place, Schedule, in_turn
from convws._memory import Workspace
from convws._network.building.graph import Tensor
from convws._network.planning.arena_plan import MOST_VARIANTS, ArenaPlan, PlannedStage
from convws._tiler.grid import Band, GridAxis, Tile, Transfer
from convws._tiler.loop import TileRunner

Memory = tuple[Workspace, int]  # a lease, and an offset in it
Advance = Callable[[int], object] | None  # is told how many more steps are done


def run(
    plan: ArenaPlan,
    arrays: Sequence[Any],
    first: int,
    leases: Mapping[str, Memory],
    advance: Advance,
) -> None:
    """Run on the samples from `first` on."""
    places = [(leases[tier][0], leases[tier][1] + at) for tier, at in plan.tiers.places]
    bases, files = dict(plan.constants), {}
    for tensor, (lease, offset) in zip(plan.kept, places):
        bases[tensor] = lease.address + offset
    for tensor, array in zip(plan.operands, arrays):
        if tensor in plan.layouts:
            bases[tensor] = address(array) + (first * array.strides[0] if first else 0)
        else:
            files[tensor] = array
    own = places[len(plan.kept) :]  # each stage's arena, and then its spill
    for stage, arena, spill in zip(plan.stages, own[::2], own[1::2]):
        if reduction := stage.stage.reduction:
            ctypes.memset(bases[reduction.result], 0, reduction.result.nbytes)
        tiers = {"arena": arena, "spill": spill}
        if stage.program is None:
            for form in stage.forms:
                form.fill()
            if len(stage.variants) > MOST_VARIANTS or _meets(stage, files):
                runner = _StageRunner(plan, stage, _Places(bases, tiers, first), advance)
                runner.run(stage.grid, files)
                continue
            stage.program = Program(_tile_loop(plan, stage))
        addresses = {name: lease.address + offset for name, (lease, offset) in tiers.items()}
        addresses |= {str(id(tensor)): base for tensor, base in bases.items()}
        stage.program.run(addresses, _in_steps(advance, stage.steps * stage.grid.total))


def _meets(stage: PlannedStage, files: Mapping[Tensor, Any]) -> bool:
    return any(t in files for step in stage.stage.steps for t in (*step.inputs, step.result))


def _offset(plan: ArenaPlan, band: Band, origin: Tensor, part: int) -> int:
    span = band.spans[origin][part]
    return span.elements.start * plan.layouts[origin].strides[span.axis] if span else 0


def _even_runs(axis: GridAxis) -> list[tuple[int, list[Band], int]]:
    """Return each run of evenly spaced bands: their variant, the first two, and their number."""
    runs: list[tuple[int, list[Band], int]] = []
    for index in range(axis.length):
        variant, band = axis[index]
        if runs and runs[-1][0] == variant:
            _, bands, count = runs[-1]
            starts = zip(bands[0].starts(), bands[-1].starts(), band.starts())
            if count == 1 or all(own == a + count * (b - a) for a, b, own in starts):
                runs[-1] = variant, [*bands, band][:2], count + 1
                continue
        runs.append((variant, [band], 1))
    return runs


def _tile_loop(plan: ArenaPlan, stage: PlannedStage) -> Schedule:
    """Return a loop nest with a level for each axis of the grid. Its operands are whole tensors."""
    runs = list(map(_even_runs, stage.grid.axes))
    operands = {k: v for variant in stage.variants for k, v in stage.tile(variant).operands.items()}

    @functools.cache
    def loops(outer: Shape) -> Schedule:
        """Return those that lie within bands of these variants."""
        if (level := len(outer)) == len(runs):
            return stage.tile(outer).schedule.as_step(is_task=stage.threads > 1)
        parts = []
        for variant, bands, count in runs[level]:
            inner, starts, pitches = loops((*outer, variant)), {}, {}
            for name in inner.operands() & operands.keys():
                origin, choice = operands[name]
                offsets = [_offset(plan, band, origin, choice[level]) for band in bands]
                starts[name], pitches[name] = Place(name, offsets[0]), offsets[-1] - offsets[0]
            parts.append(inner.repeated(count, **pitches).bound(**starts))
        return in_turn(*parts).as_step()

    whole = loops(()).bound(**{name: str(id(origin)) for name, (origin, _) in operands.items()})
    return whole.shared(stage.threads, arena=stage.tile_bytes)


class _Places(NamedTuple):
    bases: Mapping[Tensor, int]  # the addresses of the tensors in memory
    tiers: Mapping[str, Memory]
    first_sample: int


class _StageRunner(TileRunner):
    """Takes one tile at a time, for files, or where the variants are too many to keep."""

    def __init__(
        self, plan: ArenaPlan, stage: PlannedStage, places: _Places, advance: Advance
    ) -> None:
        self._plan, self._stage, self._places, self._advance = plan, stage, places, advance
        self._copies: dict[Transfer, Tensor] = {}

    def transfers(self, tile: Tile) -> Iterator[Transfer]:
        program, first = self._stage.tile(tile.variant), self._places.first_sample
        self._copies.clear()
        for tensor, (origin, choice) in program.origins.items():
            if origin not in self._plan.layouts and tensor.nbytes:
                region = tile.region(origin, origin.shape, choice)
                samples = [range(at.start + first, at.stop + first) for at in region[:1]]
                action: Any = "write" if tensor in program.graph.outputs else "read"
                self._copies[transfer := Transfer(action, origin, (*samples, *region[1:]))] = tensor
                yield transfer

    def copy_of(self, tile: Tile, transfer: Transfer) -> Array:
        tier, offset = self._stage.tile(tile.variant).place_of(tensor := self._copies[transfer])
        lease, start = self._places.tiers[str(tier)]
        return lease.array(start + offset, tensor.shape, tensor.dtype)

    def compute(self, tile: Tile) -> None:
        (bases, tiers, _), program = self._places, self._stage.tile(tile.variant)
        addresses = {name: lease.address + offset for name, (lease, offset) in tiers.items()}
        for name, (origin, choice) in program.operands.items():
            offsets = (_offset(self._plan, b, origin, part) for b, part in zip(tile.bands, choice))
            addresses[name] = bases[origin] + sum(offsets)
        program.program.run(addresses, _in_steps(self._advance, self._stage.steps))


def _in_steps(advance: Advance, steps: int) -> Report | None:
    """Turn a program's reports, which count tasks, into this many steps."""
    told = 0

    def report(done: int, total: int) -> None:
        nonlocal told
        if advance and (news := steps * done // total - told) > 0:
            told += news
            advance(news)

    return report if advance else None
