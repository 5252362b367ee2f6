"""All the stages of a graph in one arena."""

import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping

from convws._core.arrays import Chunks, Spec, address
from convws._core.geometry import Layout
from convws._core.plan import MIB
from convws._cpu import machine
from convws._cpu.program import Program
from convws._network.building.graph import Graph, Tensor
from convws._network.building.weights import PackedForm, Weights
from convws._network.limits import Limits
from convws._network.operators.layers import Convolve, own_weight_bytes
from convws._network.planning.crop import Cropped
from convws._network.planning.in_result import find_held, may_overwrite, trails
from convws._network.planning.lowering import Lowerer
from convws._network.planning.partition import Partition, Partitioner, around, lifetimes
from convws._network.planning.rolling import Rolling
from convws._network.planning.stage import Stage
from convws._network.planning.stage_costs import MOST_WORK, TileOption
from convws._network.planning.tile_program import Tiers, TileProgram
from convws._tiler.grid import Grid, even_edges

_SCRATCH_BYTES = 4 * MIB  # that a core can use; layers that are left their least run far slower
_SPARE_FORM_BYTES = 3 * MIB  # of the 4 MiB in the bound on weights; the rest is for folded biases
MOST_VARIANTS = 128  # of a stage's tiles that are kept ready
_TRIES = 8
# Of a layer's weights. With their statistics, Winograd's usual tile and gathered form fit these.
_FORM_SHARES = (5.2, 2.2, 1, 0)

_Lower = Callable[[Cropped, Rolling | None, tuple[float, int]], TileProgram]


def scratch_share(budget: float) -> float:
    """Return the bytes of the budget that go to the kernels' scratch.

    This decides algorithms and bits, so it must not depend on the number of threads.
    """
    return min(
        max(min(budget / 4, _SCRATCH_BYTES), budget / 16), _SCRATCH_BYTES * (os.cpu_count() or 1)
    )


def room_for_tensors(limits: Limits) -> float:
    return limits.budget - scratch_share(limits.budget) if limits.budget < math.inf else math.inf


def _multiplications_by_layer(graph: Graph) -> Counter[Weights]:
    counts = Counter[Weights]()
    for operation, _, result, _ in graph.steps:
        if isinstance(operation, Convolve):
            counts[operation.weights] += round(operation.multiplications(result.shape))
    return counts


class PlannedStage:
    def __init__(
        self, stage: Stage, option: TileOption, scratch: float, threads: int, lower: _Lower
    ) -> None:
        self.stage, self.extents, self.rolling = stage, option.extents, option.rolling
        self.grid = Grid(stage, even_edges(stage.shape, option.extents))
        self.variants = variants = self.grid.variants()
        at_once = option.tiles_at_once if len(variants) <= MOST_VARIANTS else 1
        self.threads = min(threads, at_once)  # that each take a tile, in an arena of their own
        limits = scratch / at_once, threads if at_once == 1 else 1
        self.tile = functools.lru_cache(MOST_VARIANTS)(
            lambda variant: lower(stage.cropped(variants[variant]), option.rolling, limits)
        )
        self.typical, self.forms = self.tile(next(iter(variants))), dict[PackedForm, Weights]()
        self.steps = sum(step.number is not None for step in stage.steps)
        self.tile_bytes = self.spill_bytes = self.lower_bound = self.total_steps = 0
        self.multiplications, self._missing_threads = 0.0, at_once - self.threads
        self.program: Program | None = None  # of all its tiles, made by the first run

    def add_variants(self, which: slice) -> None:
        for variant in list(self.variants)[which]:
            tile, count = self.tile(variant), self.grid.count(variant)
            self.forms |= tile.forms
            self.tile_bytes = max(self.tile_bytes, tile.tiers.arena_bytes)
            self.spill_bytes = max(self.spill_bytes, tile.tiers.spill_bytes)
            self.lower_bound = max(self.lower_bound, self.threads * tile.tiers.lower_bound)
            self.multiplications += count * tile.multiplications
            self.total_steps += count * tile.turn.turns * self.steps

    @property
    def arena_bytes(self) -> int:
        return self.threads * self.tile_bytes

    @property
    def unused_bytes(self) -> int:
        """What it would take as well, if it had all the threads that it was planned for."""
        return self._missing_threads * self.tile_bytes


class ArenaPlan:
    """How to run a graph on its `operands`: its sources and then its outputs, as stored.

    At first it has only each stage's typical tile, which is enough to refuse most plans.
    """

    def __init__(
        self,
        graph: Graph,
        operands: Mapping[Tensor, Spec],
        partition: Partition,
        scratch: float,
        limits: Limits,
        threads: int,
        lowerer: Lowerer,
    ) -> None:
        self.graph, self.operands, self.limits = graph, list(operands), limits
        between, self.held = lifetimes([stage for stage, _ in partition.stages]), partition.held
        self.kept = {tensor: life for tensor, life in between.items() if tensor is not self.held}
        self.constants = {t: address(t.constant) for t in graph.sources() if t.constant is not None}
        specs = {t: t.spec() for t in (*self.kept, *self.constants)} | dict(operands)
        specs |= {self.held: operands[graph.outputs[0]]} if self.held else {}
        layouts = {t: Layout(*s[1:]) for t, s in specs.items() if not isinstance(s.strides, Chunks)}
        lower = functools.partial(TileProgram, layouts, lowerer, limits.capacity)
        self.layouts, self.choices = layouts, lowerer.forms
        self.stages = [PlannedStage(*each, scratch, threads, lower) for each in partition.stages]

        self.partition, self.has_warned, self.is_loaded = partition, False, False
        self._add_variants(slice(1))

    def complete(self) -> None:
        self._add_variants(slice(1, None))

    def _add_variants(self, which: slice) -> None:
        for stage in self.stages:
            stage.add_variants(which)
        limits = self.limits
        # The kept tensors come first, and then each stage's own arena and spill.
        intervals = [(t.nbytes, life.start, life.stop) for t, life in self.kept.items()]
        spilled = [self.partition.spills and t.nbytes > limits.budget / 256 for t in self.kept]
        for i, planned in enumerate(self.stages):
            intervals += [(planned.arena_bytes, i, i + 1), (planned.spill_bytes, i, i + 1)]
            spilled += [False, planned.spill_bytes > 0]
        self.tiers = Tiers.of(intervals, limits.capacity, spilled)
        self.nbytes = self.tiers.arena_bytes + (
            0 if self.partition.spills else self.tiers.spill_bytes
        )
        self.total_steps = sum(stage.total_steps for stage in self.stages)
        self.multiplications = sum(stage.multiplications for stage in self.stages)
        self.forms = {form: of for stage in self.stages for form, of in stage.forms.items()}

    @property
    def samples(self) -> int:
        return math.prod(self.operands[0].shape[:1])

    @property
    def excess(self) -> float:
        """Bits must not depend on the threads, so a plan has to fit with all that it could use."""
        most = self.nbytes + max(stage.unused_bytes for stage in self.stages)
        return max(most - self.limits.budget, self.tiers.spill_bytes - self.limits.spill_limit)

    @property
    def is_enlarged(self) -> bool:
        return self.nbytes > self.limits.budget


def partitioner_for(
    graph: Graph, operands: Mapping[Tensor, Spec], limits: Limits, held: Tensor | None = None
) -> Partitioner:
    chunks = {t: s.strides for t, s in operands.items() if isinstance(s.strides, Chunks)}
    may_spill_tiles = limits.capacity is not None
    threads = 1 if may_spill_tiles else machine.current.nominal_threads
    return Partitioner(graph, chunks, threads, limits.spill_limit, held)


def _lower_limits(plan: ArenaPlan) -> dict[Weights, int]:
    """If the packed weights are over their bound, return lower limits for some layers.

    A packed byte saves least in the layer that uses it least. That is first held to a smaller
    tile, then to about the size of its weights, and then packs them anew in each launch.
    """
    held = Counter[Weights]()
    for form, weights in plan.forms.items():
        held[weights] += form.memory.nbytes
    excess = held.total() - own_weight_bytes(plan.graph) - plan.limits.budget - _SPARE_FORM_BYTES
    if excess <= 0:
        return {}
    uses, before, limits = _multiplications_by_layer(plan.graph), plan.choices.limits, {}
    ranked = sorted(held, key=lambda weights: uses[weights] / math.prod(weights.shape))
    for share in _FORM_SHARES:
        for weights in ranked:
            limit = int(share * weights.nbytes)
            least = max(limit, weights.nbytes if weights.is_derived else 0)
            if excess > 0 and held[weights] > least and limit < before.get(weights, math.inf):
                excess -= held[weights] - least
                limits[weights], held[weights] = limit, least
    return limits


def _forms_like(like: ArenaPlan, graph: Graph) -> tuple[dict[Weights, str], dict[Weights, int]]:
    """Return forms and limits under which another trace of a model packs nothing of its own."""
    theirs = {weights.identity(): form for weights, form in like.choices.kept.items()}
    forms = {
        weights: theirs.get(weights.identity()) for weights in _multiplications_by_layer(graph)
    }
    return {w: form for w, form in forms.items() if form}, {w: 0 for w in forms if not forms[w]}


class _Fitter:
    """Turns partitions of one graph into plans, whose packed weights keep to their bound."""

    def __init__(
        self,
        graph: Graph,
        operands: Mapping[Tensor, Spec],
        limits: Limits,
        threads: int,
        like: ArenaPlan | None,
    ) -> None:
        self._graph, self._operands, self._limits, self._threads = graph, operands, limits, threads
        self._kept, self._form_limits = _forms_like(like, graph) if like else ({}, {})
        self._lowerer = Lowerer(is_cold=own_weight_bytes(graph) > 16 * machine.current.l2_bytes)

    def plan(self, partition: Partition, must_complete: bool) -> ArenaPlan:
        """One whose typical tiles are already too large is left incomplete, if it may be."""
        share = min(scratch_share(partition.nbytes), partition.nbytes / 16)
        scratch = max(scratch_share(self._limits.budget), share)
        how = self._graph, self._operands, partition, scratch, self._limits, self._threads
        lowerer = self._lowerer.keeping(self._kept, self._form_limits)
        while True:
            plan = ArenaPlan(*how, lowerer)
            if plan.excess > 0 and not must_complete:
                return plan
            if not (limits := _lower_limits(plan)):
                plan.complete()
                if not (limits := _lower_limits(plan)):
                    return plan
            self._form_limits |= limits
            lowerer.limit(limits)


def _fit_with_held(
    graph: Graph, operands: Mapping[Tensor, Spec], limits: Limits, fitter: _Fitter, most_work: float
) -> ArenaPlan | None:
    """Return any plan within the limits that keeps a tensor in the result's memory."""
    room = room_for_tensors(limits)
    if (held := find_held(graph, operands, room)) is None:
        return None
    head = partitioner_for(graph.leading_to([held]), operands, limits)
    tail = partitioner_for(graph.leading_to(graph.outputs, [held]), operands, limits, held)
    head.most_work = tail.most_work = most_work
    for _ in range(_TRIES):
        partition = around(held, *(p.choose(room, limits.has_spill_pool) for p in (head, tail)))
        if partition.nbytes > room or not may_overwrite(*partition.stages[-1], held):
            break
        plan = fitter.plan(partition, must_complete=False)
        if plan.multiplications > most_work * graph.multiplications():
            break
        if plan.excess <= 0:
            last = plan.stages[-1]
            return plan if all(trails(last.tile(each), held) for each in last.variants) else None
        room = _less_room(partition, plan)
    return None


def _less_room(partition: Partition, too_large: ArenaPlan) -> float:
    return 0.97 * (partition.nbytes - min(too_large.excess, partition.nbytes / 2))


def fit(
    graph: Graph,
    operands: Mapping[Tensor, Spec],
    limits: Limits,
    threads: int,
    like: ArenaPlan | None = None,
    most_work: float = MOST_WORK,
) -> ArenaPlan:
    """Return a plan within the limits, or else the smallest that was found within `most_work`.

    Stages are chosen by estimates, so where the real plan is too large they are chosen again.
    It shares the packed weights of the plan that it is `like`, and its stages if those fit.
    """
    fitter = _Fitter(graph, operands, limits, threads, like)
    if plan := _fit_with_held(graph, operands, limits, fitter, most_work):
        return plan
    partitioner, room = partitioner_for(graph, operands, limits), room_for_tensors(limits)
    partitioner.most_work = most_work
    if like and (similar := partitioner.choose_like(like.partition, like.graph)):
        plan = fitter.plan(similar, must_complete=False)
        if plan.excess <= 0 and plan.multiplications <= most_work * graph.multiplications():
            return plan
    too_large: list[tuple[bool, int, Partition]] = []
    for _ in range(_TRIES):
        partition = partitioner.choose(room, limits.has_spill_pool)
        is_least = partition.nbytes > room  # so less room would give nothing smaller
        plan = fitter.plan(partition, must_complete=is_least and not too_large)
        work = plan.multiplications / (partitioner.whole.multiplications or 1)
        if work > most_work + 1e-9:
            partitioner.most_work *= 0.95 * most_work / work
            continue
        if plan.excess <= 0 or (is_least and not too_large):
            return plan
        too_large.append((plan.tiers.spill_bytes > limits.spill_limit, plan.nbytes, partition))
        if is_least:
            break
        room = _less_room(partition, plan)
    for *_, partition in sorted(too_large, key=lambda each: each[:2]):
        plan = fitter.plan(partition, must_complete=True)
        if plan.multiplications <= (most_work + 1e-9) * partitioner.whole.multiplications:
            return plan
    return fitter.plan(partitioner.uncut, must_complete=True)


def fit_samples(
    graph: Graph, operands: Mapping[Tensor, Spec], most: int, limits: Limits, threads: int
) -> ArenaPlan:
    """Return the plan for as many samples as fit whole, or else for one."""

    def resized(samples: int) -> tuple[Graph, dict[Tensor, Spec]]:
        batched, new = graph.with_batch(samples, operands)
        return batched, {new[tensor]: spec for tensor, spec in operands.items()}

    samples = most
    if limits.budget < math.inf and most > 1:
        room = min(room_for_tensors(limits), (limits.capacity or 0) + limits.spill_limit)
        if sample_bytes := partitioner_for(*resized(1), limits).whole.nbytes:
            samples = int(max(1, min(most, room / sample_bytes)))
    while True:
        plan = fit(*resized(samples), limits, threads)
        if samples == 1 or not (plan.is_enlarged or plan.tiers.spill_bytes > limits.spill_limit):
            return plan
        samples //= 2
