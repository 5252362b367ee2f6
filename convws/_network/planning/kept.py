"""Sets of tensors that may be worth keeping whole. All have the moments, and attention's operands.

Keeping a tensor takes memory, but ends a stage. Halos and histories then start afresh, each stage
has its own length of turn, and the passes of a norm begin there and not at the input.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from convws._core.arrays import Array
from convws._cpu import machine
from convws._network.building.graph import Graph, Tensor
from convws._network.operators.elementwise import Elementwise
from convws._network.operators.norms import Moments
from convws._network.operators.products import MatMul
from convws._network.operators.views import is_view
from convws._network.planning.stage_costs import StepCost

Kept = tuple[Tensor, ...]  # in the order of their steps

_MANY_QUERIES = 1024
_FUSED_WEIGHT_SHARE = 1 / 4  # of a tensor's bytes; a stage with more weights wants longer turns


class _Stages:
    """A stage for each kept tensor, and last one for the outputs. Only sums are known of them."""

    def __init__(self, graph: Graph, costs: Mapping[Tensor, StepCost], kept: Kept) -> None:
        self.tensors, numbers = kept, {tensor: i for i, tensor in enumerate(kept)}
        own = [costs.get(step.result, StepCost(0)) for step in graph.steps]
        self._cycles = np.array([cost.cycles for cost in own])
        self._weights = np.array([cost.weight_bytes for cost in own])
        self.nbytes = np.array([float(tensor.nbytes) for tensor in kept])
        self.is_kept = np.ones(len(kept), bool)
        # A row for each stage says which steps it runs, and then which kept tensors it reads.
        rows = np.zeros((len(kept) + 1, len(own) + len(kept)), bool)
        needs: dict[Tensor, Array] = {}
        for i, step in enumerate(graph.steps):
            row = needs[step.result] = np.zeros(rows.shape[1], bool)
            row[i] = True
            for tensor in step.inputs:
                if tensor in numbers:
                    row[len(own) + numbers[tensor]] = True
                elif tensor in needs:
                    row |= needs[tensor]
            if step.result in numbers or step.result in graph.outputs:
                rows[numbers.get(step.result, -1)] |= row
        self._rows, self._steps, self._reads = rows, rows[:, : len(own)], rows[:, len(own) :]
        self._lasts = len(kept) - self._reads[::-1].argmax(0)  # each tensor's last reader

    @property
    def kept(self) -> Kept:
        return tuple(tensor for tensor, is_kept in zip(self.tensors, self.is_kept) if is_kept)

    def readers(self, index: int) -> Array:
        return np.flatnonzero(self._reads[:, index])

    def held_bytes(self, without: int | None = None) -> Array:
        """Return what is kept during each stage. Without a tensor, its sources live for longer."""
        nbytes, lasts, runs = self.nbytes * self.is_kept, self._lasts, np.append(self.is_kept, True)
        if without is not None:
            nbytes[without], runs[without] = 0, False
            lasts = np.where(self._reads[without], np.maximum(lasts, lasts[without]), lasts)
        ends = np.bincount(lasts + 1, nbytes, len(nbytes) + 2)[:-1]
        held: Array = np.cumsum(np.append(nbytes, 0) - ends) * runs
        return held

    def live_during(self, stage: int) -> Array:
        return np.flatnonzero((self.is_kept & (self._lasts >= stage))[: stage + 1])

    def added_cycles(self, index: int) -> float:
        """Return the work that is repeated if each reader of a tensor computes it for itself."""
        own, readers = np.flatnonzero(self._steps[index]), self.readers(index)
        repeats = len(readers) - 1 - self._steps[readers[:, None], own].sum(0)
        return float(repeats @ self._cycles[own])

    def weight_bytes(self, *stages: int) -> float:
        return float(self._steps[list(stages)].any(0) @ self._weights)

    def drop(self, index: int) -> None:
        sources = self._reads[index]
        self._lasts[sources] = np.maximum(self._lasts[sources], self._lasts[index])
        self._rows[self.readers(index)] |= self._rows[index]
        self._rows[index] = self._reads[:, index] = self.is_kept[index] = False


def _attention(graph: Graph) -> tuple[set[Tensor], set[Tensor]]:
    """Return the keys and the values of attention over many positions, and its scores.

    Every tile of the queries needs the former whole, and the latter may be the largest tensors.
    """
    owners: dict[Tensor, Tensor] = {}
    operands, scores = set[Tensor](), set[Tensor]()
    for step in graph.steps:
        operation, inputs, result, _ = step
        if is_view(step, graph.outputs):
            owners[result] = owners.get(inputs[0], inputs[0])
        if isinstance(operation, MatMul) and result.shape[-2] >= _MANY_QUERIES:
            operands.add(owners.get(inputs[1], inputs[1]))
            scores |= {result} if min(result.shape[-2:]) > 4 * operation.depth else set()
        elif any(tensor in scores and tensor.nbytes <= result.nbytes for tensor in inputs):
            scores.add(result)
    return operands, scores - operands


class KeptSets:
    def __init__(self, graph: Graph, costs: Mapping[Tensor, StepCost]) -> None:
        """Views have no `costs`."""
        self._graph, self._costs = graph, costs
        operands, scores = _attention(graph)
        self._required = operands | {
            s.result for s in graph.steps if isinstance(s.operation, Moments)
        }
        self.everything = tuple(t for t in costs if t not in graph.outputs and t not in scores)
        self.fewest = self._with_required(set())

    def _with_required(self, tensors: set[Tensor]) -> Kept:
        return tuple(t for t in self.everything if t in tensors or t in self._required)

    @functools.cached_property
    def _costly(self) -> Kept:
        """The tensors that cost more to compute again than to read."""
        costly = set()
        for operation, inputs, result, _ in self._graph.steps:
            large = sum(2 * tensor.nbytes >= result.nbytes for tensor in set(inputs))
            is_small = result.nbytes < machine.current.l1_bytes
            is_cheap = operation.is_copy or (isinstance(operation, Elementwise) and large < 2)
            costly |= {result} if is_small or not is_cheap else set()
        return self._with_required(costly)

    def _fuse(self, stages: _Stages) -> None:
        """Drop large tensors that one stage alone reads, which then finds them in the cache."""
        for index in reversed(range(len(stages.tensors))):
            nbytes, readers = stages.nbytes[index], stages.readers(index)
            is_large = nbytes > 2 * machine.current.l2_bytes
            if is_large and len(readers) == 1 and stages.tensors[index] not in self._required:  # noqa: SIM102
                if stages.weight_bytes(index, readers[0]) < _FUSED_WEIGHT_SHARE * nbytes:
                    stages.drop(index)

    def _shrink(self, stages: _Stages, most_bytes: float) -> None:
        """Drop tensors until the rest fit, each time the one that frees most for the least work."""
        may_go = np.array([tensor not in self._required for tensor in stages.tensors], bool)
        for index in np.flatnonzero(stages.is_kept & may_go & (stages.nbytes > most_bytes))[::-1]:
            stages.drop(index)
        while (excess := np.maximum(stages.held_bytes() - most_bytes, 0)).any():

            def price(index: int, total: float = excess.sum()) -> tuple[bool, float]:
                freed = total - np.maximum(stages.held_bytes(index) - most_bytes, 0).sum()
                cycles = stages.added_cycles(index) + 1
                return freed <= 0, cycles / (freed if freed > 0 else stages.nbytes[index] + 1)

            if not (live := [i for i in stages.live_during(int(excess.argmax())) if may_go[i]]):
                return
            stages.drop(min(live, key=price))

    def within(self, limits: Sequence[float], fuses: bool) -> Iterator[Kept]:
        """Yield as much as can be kept in each of some falling numbers of bytes."""
        stages = _Stages(self._graph, self._costs, self._costly)
        for most_bytes in limits:
            if fuses:
                self._fuse(stages)
            if most_bytes < math.inf:
                self._shrink(stages, most_bytes)
            if fuses:
                self._fuse(stages)
            yield stages.kept

    @functools.cached_property
    def at_narrow_places(self) -> list[Kept]:
        """What crosses the narrowest place in each of 1, 2, 4 and more runs of steps."""
        steps, owners = self._graph.steps, {tensor: tensor for tensor in self.everything}
        lifetimes: dict[Tensor, range] = {}
        for i, step in enumerate(steps):
            if step.result not in self._costs and step.inputs[0] in owners:
                owners[step.result] = owners[step.inputs[0]]
            for tensor in (owners[t] for t in step.inputs if t in owners):
                lifetimes[tensor] = range(lifetimes[tensor].start, i)
            if owners.get(step.result) is step.result:
                lifetimes[step.result] = range(i, i)
        crossing = np.zeros(len(steps))  # the bytes that are live after each step
        for tensor, life in lifetimes.items():
            crossing[life.start : life.stop] += tensor.nbytes
        places, sets = np.array([life.start for life in lifetimes.values()]), []
        for count in (2**n for n in range((len(places) // 4).bit_length())):
            is_cut = np.zeros(len(steps), bool)
            for run in np.array_split(places, count):
                is_cut[run[-1 - crossing[run][::-1].argmin()]] = True
            sets.append(
                {t for t, life in lifetimes.items() if is_cut[life.start : life.stop].any()}
            )
        return list(map(self._with_required, sets))
