"""Choosing which tensors to keep whole, and how the stages between them are cut."""

import copy
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from convws._core.collector import weakly_cached
from convws._core.geometry import Shape
from convws._cpu import machine
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.weights import Weights
from convws._network.operators.norms import Moments
from convws._network.operators.views import is_view
from convws._network.planning.in_result import may_overwrite
from convws._network.planning.kept import Kept, KeptSets
from convws._network.planning.splitting import split
from convws._network.planning.stage import Stage
from convws._network.planning.stage_costs import (
    LEAST_TILE_BYTES,
    MOST_WORK,
    StageCosts,
    StepCost,
    TileOption,
)
from convws._tiler.grid import Span

LEAN_WORK = 1.14  # if some plan repeats no more than this, one that does is not considered
_MEMORY_WEIGHT = 0.015  # beyond the caches, half of the memory is worth 1% of the time
_SPILL_CYCLES = 16  # to write and read a byte, since the spill pool may be a file
_LEAST_WAITS = 1.15  # a candidate's time is seldom less than this times its work
_MOST_SPLITS, _LEAST_SPLIT_GAIN = 3, 0.03  # tensors that are kept in part; a share of the time
_TILE_SHARE = 0.1  # of the room, that such a part leaves to the stages
_KEPT_SHARES = (0.97, 0.9, 0.8, 0.65, 0.5, 0.35, 0.2, 0.1, 0.03)  # of the room, that are tried


def _score(cycles: float, nbytes: float) -> float:
    return float(cycles * max(nbytes, 8 * machine.current.l2_bytes) ** _MEMORY_WEIGHT)


class Partition(NamedTuple):
    stages: Sequence[tuple[Stage, TileOption]]
    nbytes: float  # estimated, of the tensors
    cycles: float
    spills: bool = False  # the tensors between the stages do not count against the budget
    held: Tensor | None = None  # lies in the result's memory
    kept: Kept = ()  # before any stages were merged


def lifetimes(stages: Sequence[Stage]) -> dict[Tensor, range]:
    """Return the stages during which each tensor between them is kept."""
    starts = {tensor: i for i, stage in enumerate(stages) for tensor in stage.targets}
    reads = ((t, i) for i, stage in enumerate(stages) for step in stage.steps for t in step.inputs)
    return {t: range(starts[t], i + 1) for t, i in reads if starts.get(t, i) < i}


def _kept_bytes(stages: Sequence[Stage]) -> list[int]:
    held = np.zeros(len(stages), object)
    for tensor, life in lifetimes(stages).items():
        held[life.start : life.stop] += tensor.nbytes
    return list(held)


class _Candidate(NamedTuple):
    kept: Kept
    stages: Sequence[Stage]
    kept_bytes: Sequence[int]  # during each stage
    total_kept: int
    work: float  # in cycles, were no stage cut
    multiplications: float


class Partitioner:
    """`chunks` are those of out-of-core tensors, and `threads` may each take a tile.

    A `held` source lies in the result's memory.
    """

    def __init__(
        self,
        graph: Graph,
        chunks: Mapping[Tensor, Shape],
        threads: int = 1,
        spill_limit: float = math.inf,
        held: Tensor | None = None,
    ) -> None:
        self._spill_limit, self._held = spill_limit, held
        self._cost_of = cost_of = functools.cache(StepCost.of)
        self._take(graph)
        alike: dict[Hashable, StageCosts] = {}  # a deep model repeats its blocks

        @functools.cache
        def costs(stage: Stage) -> StageCosts:
            steps = stage.whole.structure(
                Weights.kind, lambda t: (chunks.get(t), t.constant is None)
            )
            key = steps, stage.reduction is None  # which decides the tensor that tiles cut
            return alike.get(key) or alike.setdefault(
                key, StageCosts(stage, chunks, cost_of, threads)
            )

        self._costs = costs
        self.whole = self._costs(Stage(graph)).at(Stage(graph).shape)[0]
        self.uncut = Partition([(Stage(graph), self.whole)], self.whole.nbytes, self.whole.cycles)
        self._kept = KeptSets(graph, self._steps)
        self.most_work: float = MOST_WORK

    def _take(self, graph: Graph) -> None:
        steps = (step for step in graph.steps if not is_view(step, graph.outputs))
        self._graph = graph
        self._steps = {step.result: self._cost_of(step) for step in steps}
        self._candidate = weakly_cached(self._make_candidate)

    def _make_candidate(self, kept: Kept, joins_outputs: bool) -> _Candidate | None:
        """Return the stages between the `kept` tensors, or None if they repeat too much work."""
        known, stages, work, products = set(kept), [], 0.0, 0.0
        outputs = self._graph.outputs
        ends = [outputs] if joins_outputs else [(tensor,) for tensor in outputs]
        for targets in [*((tensor,) for tensor in kept), *ends]:
            stages.append(stage := Stage.of(self._graph.leading_to(targets, known)))
            costs = [self._steps[s.result] for s in stage.steps if s.result in self._steps]
            work += sum(cost.cycles for cost in costs)
            products += sum(cost.multiplications for cost in costs)
            if self._repeats(work, products) > MOST_WORK:
                return None
        return _Candidate(
            kept, stages, _kept_bytes(stages), sum(t.nbytes for t in kept), work, products
        )

    def _repeats(self, work: float, multiplications: float) -> float:
        """The steps that are not layers must not be repeated without end either."""
        return max(
            work / (self.whole.work or 1), multiplications / (self.whole.multiplications or 1)
        )

    def _kept_sets(self, most: float, spills: bool) -> Iterator[Kept]:
        """Those that are quick to find and to look into come first."""
        yield self._kept.fewest
        yield from self._kept.at_narrow_places
        shares = [2**-n for n in range(1, 12)] if spills else _KEPT_SHARES
        limits = [math.inf, *(share * min(most, self.whole.nbytes) for share in shares)]
        yield from self._kept.within(limits, fuses=True)
        yield from self._kept.within(limits, fuses=False)
        yield self._kept.everything

    def _candidates(self, room: float, spills: bool) -> Iterator[_Candidate]:
        most, seen = self._spill_limit if spills else room, set()
        for kept in self._kept_sets(most, spills):
            if kept not in seen and all(tensor.nbytes <= most for tensor in kept):
                for joins_outputs in (True, False)[: len(self._graph.outputs)]:
                    candidate = self._candidate(kept, joins_outputs)
                    if candidate and max(candidate.kept_bytes) <= most:
                        yield candidate
            seen.add(kept)

    def fewest_kept(self, most_work: float) -> Kept:
        """Return the least to keep, if passes may repeat so much work."""
        limits = [self.whole.nbytes / 2**n for n in range(12)]
        for kept in (self._kept.fewest, *reversed(list(self._kept.within(limits, fuses=True)))):
            found = self._candidate(kept, True)
            if found and self._repeats(found.work, found.multiplications) <= most_work:
                return kept
        return self._kept.everything

    def _overwriting(
        self, stage: Stage, options: list[TileOption], room: float
    ) -> list[TileOption]:
        """Return the options that remain if the stage overwrites what it reads."""
        if self._held is None or stage.targets != self._graph.outputs:
            return options
        axes, costs = range(len(stage.shape)), self._costs(stage)
        rolled = (option for axis in axes for option in costs.rolled_options(axis, room))
        return [each for each in (*options, *rolled) if may_overwrite(stage, each, self._held)]

    def _within(
        self, candidate: _Candidate, room: float, spills: bool, allowed: float, to_beat: float
    ) -> Partition | None:
        """Give each stage its fastest option that fits, and its share of the multiplications."""
        chosen, peak = [], 0.0
        cycles = candidate.work + (_SPILL_CYCLES * candidate.total_kept if spills else 0)
        for stage, kept in zip(candidate.stages, candidate.kept_bytes):
            held = 0 if spills else kept
            options = self._costs(stage).options(room - held)
            own = options[0].multiplications * allowed / (candidate.multiplications or 1)
            usable = self._overwriting(stage, options, room - held)
            fitting = [o for o in usable if o.nbytes + held <= room and o.multiplications <= own]
            if not fitting:
                return None
            chosen.append(best := min(fitting, key=lambda o: _score(o.cycles, o.nbytes + held)))
            peak = max(peak, best.nbytes + held)
            if (cycles := cycles + best.cycles - options[0].work) > to_beat:
                return None
        if sum(option.work for option in chosen) > MOST_WORK * self.whole.work:
            return None
        return Partition(
            list(zip(candidate.stages, chosen)), peak, cycles, spills, None, candidate.kept
        )

    def fastest(self, room: float, spills: bool = False, is_lean: bool = False) -> Partition | None:
        found = []
        if self.whole.nbytes <= room:
            found.append(self.uncut)
            if self.whole.nbytes <= 2 * machine.current.l2_bytes:
                return found[0]
        most = (LEAN_WORK if is_lean else self.most_work) * self.whole.multiplications
        byte_cycles = _SPILL_CYCLES if spills else 2 * machine.current.costs.array_byte
        for candidate in self._candidates(room, spills):
            best = min((each.cycles for each in found), default=math.inf)
            if best < _LEAST_WAITS * self.whole.work:
                break
            least = _LEAST_WAITS * (candidate.work + byte_cycles * candidate.total_kept)
            if candidate.multiplications <= most and least < best:
                found += filter(None, [self._within(candidate, room, spills, most, best)])
        return min(found, key=lambda each: _score(each.cycles, each.nbytes), default=None)

    def _cycles_of(self, steps: Iterable[Step]) -> float:
        return sum(self._steps[step.result].cycles for step in steps if step.result in self._steps)

    def _best_part(self, partition: Partition, room: float) -> tuple[Graph, Span] | None:
        """Return the steps to the tensor that would save most if kept in part, and that part."""
        stages, users = [stage for stage, _ in partition.stages], defaultdict(list)
        kept, held = set(lifetimes(stages)), _kept_bytes(stages)
        for i, stage in enumerate(stages):
            for step in stage.graph.steps:
                users[step.result].append(i)
        best, most = None, _LEAST_SPLIT_GAIN * partition.cycles
        for tensor, own in users.items():
            if len(own) < 2 or len(tensor.shape) < 3 or tensor not in self._steps:
                continue
            free = (1 - _TILE_SHARE) * room - max(held[own[0] : own[-1] + 1])
            share, size = min(free / (tensor.nbytes or 1), 0.9), tensor.shape[2]
            makers = self._graph.leading_to([tensor], kept)
            whole = self._cycles_of(makers.steps)
            if share * whole * (len(own) - 1) <= most or not int(share * size):
                continue
            saved = -share * whole
            for stage in (stages[i] for i in own):
                left = self._graph.leading_to(stage.targets, kept | {tensor}).steps
                saved += self._cycles_of(stage.steps) - self._cycles_of(left) - (1 - share) * whole
            if saved > most:
                best, most = (makers, Span(2, range(int(share * size)))), saved
        return best

    def _with_parts_kept(self, partition: Partition, room: float, most: int) -> Partition:
        """Fill what room is left with the first rows of tensors that several passes compute."""
        if most and not partition.spills and (found := self._best_part(partition, room)):
            graph, head = split(self._graph, *found)
            (other := copy.copy(self))._take(graph)
            old = lifetimes([stage for stage, _ in partition.stages])
            kept = tuple(s.result for s in graph.steps if s.result in old or s.result is head)
            joins_outputs = partition.stages[-1][0].targets == graph.outputs
            allowed = self.most_work * self.whole.multiplications
            if (candidate := other._candidate(kept, joins_outputs)) and (
                better := other._within(candidate, room, False, allowed, partition.cycles)
            ):
                return other._with_parts_kept(better, room, most - 1)
        return self._merged(partition, room)

    def choose(self, room: float, may_spill: bool) -> Partition:
        """Return the fastest that fits; or else one that needs little more than the least."""
        has_passes = any(isinstance(step.operation, Moments) for step in self._graph.steps)
        best = None if has_passes else self.fastest(room, is_lean=True)
        best = best or self.fastest(room) or (self.fastest(room, True) if may_spill else None)
        if best:
            return self._with_parts_kept(best, room, _MOST_SPLITS)
        low, high = max(room, LEAST_TILE_BYTES / 2), max(self.whole.nbytes, room)
        best = self.uncut._replace(nbytes=high)
        while high > 1.1 * low:
            middle = min(2 * low, math.sqrt(low * high))
            if found := self.fastest(middle, may_spill):
                best, high = found, found.nbytes
            else:
                low = middle
        return self._merged(best, best.nbytes)

    def choose_like(self, other: Partition, graph: Graph) -> Partition | None:
        """Keep what a partition of the same model at another size keeps, with no search."""
        own = {theirs.result: step.result for theirs, step in zip(graph.steps, self._graph.steps)}
        kinds = ([type(step.operation) for step in each.steps] for each in (graph, self._graph))
        if operator.ne(*kinds) or not all(own.get(t) in self._steps for t in other.kept):
            return None
        candidate = self._candidate(tuple(map(own.__getitem__, other.kept)), True)
        most = self.most_work * self.whole.multiplications
        found = candidate and self._within(candidate, other.nbytes, other.spills, most, math.inf)
        return self._merged(found, other.nbytes) if found else None

    def _merged(self, partition: Partition, room: float) -> Partition:
        """Join neighbouring stages of one tile, whose tensors can then share memory.

        What any of them reads or leaves is then kept throughout, for which there may be no room.
        """
        stages: list[tuple[Stage, TileOption]] = []
        kept_during, stop = lifetimes([stage for stage, _ in partition.stages]), 0
        known: set[Tensor] = set()
        for is_whole, some in itertools.groupby(
            partition.stages, lambda s: s[1].extents == s[0].shape and not s[1].rolling
        ):
            run = list(some)
            stop, targets = stop + len(run), [t for stage, _ in run for t in stage.targets]
            if is_whole and len(run) > 1 and not partition.spills:
                needed = [t for t in targets if t not in kept_during or kept_during[t].stop > stop]
                stage = Stage(self._graph.leading_to(needed, known))
                inner = set(targets).difference(needed)
                held = sum(
                    tensor.nbytes
                    for tensor, life in kept_during.items()
                    if life.start < stop and life.stop > stop - len(run) and tensor not in inner
                )
                if held + self._costs(stage).at(stage.shape)[0].nbytes <= room:
                    run = [(stage, run[0][1]._replace(extents=stage.shape))]
            stages += run
            known.update(targets)
        return partition._replace(stages=stages)


def around(held: Tensor, head: Partition, tail: Partition) -> Partition:
    """Join the stages that lead to a tensor in the result's memory, and those that follow it."""
    nbytes, spills = max(head.nbytes, tail.nbytes), head.spills or tail.spills
    return Partition([*head.stages, *tail.stages], nbytes, head.cycles + tail.cycles, spills, held)
