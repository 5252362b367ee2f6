"""Choosing which tensors to keep whole, and how large the tiles between them are.

A tile recomputes the halo that it shares with its neighbours. Keeping a tensor whole ends a stage,
and the halo with it, but takes memory. The best to keep are the small ones, so each candidate keeps
all that are below some size. The moments of a whole image are always kept.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from convws._core.geometry import Shape
from convws._cpu import machine
from convws._network.building.graph import Graph, Tensor
from convws._network.operators.norms import Moments
from convws._network.operators.views import is_view
from convws._network.planning.stage import Stage
from convws._network.planning.stage_costs import (
    LEAST_TILE_BYTES,
    StageCosts,
    TileOption,
    step_cycles,
)

MOST_WORK = 4  # of all tiles, over that of the whole
_MEMORY_WEIGHT = 0.015  # beyond the caches, half of the memory is worth 1% of the time
_SPILL_CYCLES = 2  # for a byte, since the spill pool may be a file


def _score(cycles: float, nbytes: float) -> float:
    return float(cycles * max(nbytes, 8 * machine.current.l2_bytes) ** _MEMORY_WEIGHT)


class Partition(NamedTuple):
    stages: Sequence[tuple[Stage, TileOption]]
    nbytes: float  # estimated, of the tensors
    cycles: float
    spills: bool = False  # the tensors between the stages do not count against the budget


def lifetimes(stages: Sequence[Stage]) -> dict[Tensor, range]:
    """Return the stages during which each tensor between them is kept."""
    starts = {tensor: i for i, stage in enumerate(stages) for tensor in stage.targets}
    reads = ((t, i) for i, stage in enumerate(stages) for step in stage.steps for t in step.inputs)
    return {t: range(starts[t], i + 1) for t, i in reads if starts.get(t, i) < i}


class _Candidate(NamedTuple):
    stages: Sequence[Stage]
    options: Sequence[Sequence[TileOption]]
    kept_bytes: Sequence[int]  # during each stage

    def within(self, room: float, most_work: float, spills: bool) -> Partition | None:
        chosen, peak = [], 0.0
        for options, kept in zip(self.options, self.kept_bytes):
            held = 0 if spills else kept
            if not (fitting := [o for o in options if o.nbytes + held <= room]):
                return None
            _, best = min((_score(o.cycles, o.nbytes + held), o) for o in fitting)
            chosen.append(best)
            peak = max(peak, best.nbytes + held)
        if sum(option.work for option in chosen) > most_work:
            return None
        cycles = sum(o.cycles for o in chosen) + (
            _SPILL_CYCLES * sum(self.kept_bytes) if spills else 0
        )
        return Partition(list(zip(self.stages, chosen)), peak, cycles, spills)


class Partitioner:
    """`chunks` are those of out-of-core tensors, and `threads` may each take a tile."""

    def __init__(self, graph: Graph, chunks: Mapping[Tensor, Shape], threads: int = 1) -> None:
        steps = (step for step in graph.steps if not is_view(step, graph.outputs))
        self._graph, self._work = graph, {step.result: step_cycles(step) for step in steps}
        self._costs = functools.cache(lambda stage: StageCosts(stage, chunks, self._work, threads))
        self._most_work = MOST_WORK * sum(self._work.values())
        self.whole = self._costs(Stage(graph)).at(Stage(graph).shape)[0]

    def kept_sets(self) -> Iterator[list[Tensor]]:
        graph = self._graph
        reductions = [step for step in graph.steps if isinstance(step.operation, Moments)]
        moments, measured = {s.result for s in reductions}, {s.inputs[0] for s in reductions}
        inner = [tensor for tensor in self._work if tensor not in graph.outputs]
        # Sizes within a third of one another count as one, which keeps the candidates few.
        classes = {t: math.ceil(math.log(max(t.nbytes, LEAST_TILE_BYTES), 4 / 3)) for t in inner}
        for most in [0, *sorted(set(classes.values()))]:
            small = [tensor for tensor in inner if classes[tensor] <= most or tensor in moments]
            yield small
            if len(few := [t for t in small if t in moments or t in measured]) > len(moments):
                yield few

    def stages(self, kept: Sequence[Tensor]) -> list[Stage] | None:
        """Return the stages between the `kept` tensors, or None if they repeat too much work."""
        known, stages, work = set(kept), [], 0.0
        for targets in [*([tensor] for tensor in kept), self._graph.outputs]:
            stages.append(stage := Stage.leading_to(self._graph, targets, known))
            work += sum(self._work.get(step.result, 0) for step in stage.steps)
            if work > self._most_work:
                return None
        return stages

    def fewest_kept(self) -> list[Tensor]:
        return next(kept for kept in self.kept_sets() if self.stages(kept))

    def _candidates(self, room: float, spills: bool) -> Iterator[_Candidate]:
        whole = Stage(self._graph)
        yield _Candidate([whole], [[self.whole]], [0])
        for kept in dict.fromkeys(map(tuple, self.kept_sets())):
            if stages := self.stages(kept):
                kept_during = lifetimes(stages).items()
                held = [
                    sum(t.nbytes for t, life in kept_during if i in life)
                    for i in range(len(stages))
                ]
                options = [
                    self._costs(stage).options(room if spills else room - nbytes, self._most_work)
                    for stage, nbytes in zip(stages, held)
                ]
                yield _Candidate(stages, options, held)

    def choose(self, room: float, may_spill: bool) -> Partition:
        """Return the fastest that fits; or else one that needs little more than the least."""
        whole = Stage(self._graph)
        if self.whole.nbytes <= min(room, 2 * machine.current.l2_bytes):
            return Partition([(whole, self.whole)], self.whole.nbytes, self.whole.cycles)
        for spills in (False, True) if may_spill else (False,):
            candidates = list(self._candidates(room, spills))

            def fastest(room: float) -> Partition | None:
                fitting = (each.within(room, self._most_work, spills) for each in candidates)  # noqa: B023
                return min(
                    filter(None, fitting), key=lambda s: _score(s.cycles, s.nbytes), default=None
                )

            if best := fastest(room):
                return self._merged(best)
        room = max(room, LEAST_TILE_BYTES)
        while not (best := fastest(room)):
            room *= 1.1
        return self._merged(fastest(1.05 * room) or best)

    def _merged(self, partition: Partition) -> Partition:
        """Join neighbouring stages of one tile, whose tensors can then share memory."""
        stages: list[tuple[Stage, TileOption]] = []
        kept_during, stop = lifetimes([stage for stage, _ in partition.stages]), 0
        known: set[Tensor] = set()
        for is_whole, some in itertools.groupby(
            partition.stages, lambda s: s[1].extents == s[0].shape
        ):
            run = list(some)
            stop, targets = stop + len(run), [t for stage, _ in run for t in stage.targets]
            if is_whole and not partition.spills:
                needed = [t for t in targets if t not in kept_during or kept_during[t].stop > stop]
                stage = Stage(self._graph.leading_to(needed, known))
                run = [(stage, run[0][1]._replace(extents=stage.shape))]
            stages += run
            known.update(targets)
        return partition._replace(stages=stages)
