"""All the stages of a graph in one arena."""

import functools
import math
import os
from collections.abc import Callable, Mapping

from convws._core.arrays import Chunks, Spec, address
from convws._core.geometry import Layout
from convws._core.plan import MIB
from convws._cpu import machine
from convws._cpu.program import Program
from convws._network.building.graph import Graph, Tensor
from convws._network.building.weights import PackedForm
from convws._network.limits import Limits
from convws._network.operators.layers import Convolve
from convws._network.planning.crop import Cropped
from convws._network.planning.lowering import Lowerer
from convws._network.planning.partition import Partition, Partitioner, lifetimes
from convws._network.planning.stage import Stage
from convws._network.planning.stage_costs import TileOption
from convws._network.planning.tile_program import Tiers, TileProgram
from convws._tiler.grid import Grid, even_edges

_SCRATCH_BYTES = 4 * MIB  # that a core can use; layers that are left their least run far slower
MOST_VARIANTS = 128  # of a stage's tiles that are kept ready
_TRIES = 8

_Lower = Callable[[Cropped, tuple[float, int]], TileProgram]


def _scratch_share(budget: float) -> float:
    """Return the bytes of the budget that go to the kernels' scratch.

    This decides algorithms and bits, so it must not depend on the number of threads.
    """
    return min(
        max(min(budget / 4, _SCRATCH_BYTES), budget / 16), _SCRATCH_BYTES * (os.cpu_count() or 1)
    )


class PlannedStage:
    def __init__(
        self, stage: Stage, option: TileOption, scratch: float, threads: int, lower: _Lower
    ) -> None:
        self.stage, self.extents = stage, option.extents
        self.grid = Grid(stage, even_edges(stage.shape, option.extents))
        self.variants = variants = self.grid.variants()
        at_once = option.tiles_at_once if len(variants) <= MOST_VARIANTS else 1
        self.threads = min(threads, at_once)  # that each take a tile, in an arena of their own
        limits = scratch / at_once, threads if at_once == 1 else 1
        self.tile = functools.lru_cache(MOST_VARIANTS)(
            lambda variant: lower(stage.cropped(variants[variant]), limits)
        )
        self.steps = sum(step.number is not None for step in stage.steps)
        self.typical, self.forms = self.tile(next(iter(variants))), set[PackedForm]()
        self.tile_bytes = self.spill_bytes = self.lower_bound = 0
        for tile in map(self.tile, variants):
            self.forms.update(tile.forms)
            self.tile_bytes = max(self.tile_bytes, tile.tiers.arena_bytes)
            self.spill_bytes = max(self.spill_bytes, tile.tiers.spill_bytes)
            self.lower_bound = max(self.lower_bound, self.threads * tile.tiers.lower_bound)
        self.arena_bytes = self.threads * self.tile_bytes
        self.unused_bytes = (at_once - self.threads) * self.tile_bytes  # for want of threads
        self.program: Program | None = None  # of all its tiles, made by the first run


class ArenaPlan:
    """How to run a graph on its `operands`: its sources and then its outputs, as stored."""

    def __init__(
        self,
        graph: Graph,
        operands: Mapping[Tensor, Spec],
        partition: Partition,
        scratch: float,
        limits: Limits,
        threads: int,
    ) -> None:
        self.graph, self.operands, self.limits = graph, list(operands), limits
        self.kept = lifetimes([stage for stage, _ in partition.stages])
        self.constants = {t: address(t.constant) for t in graph.sources() if t.constant is not None}
        specs = {t: t.spec() for t in (*self.kept, *self.constants)} | dict(operands)
        layouts = {t: Layout(*s[1:]) for t, s in specs.items() if not isinstance(s.strides, Chunks)}
        layers = [s.operation for s in graph.steps if isinstance(s.operation, Convolve)]
        is_cold = sum(layer.weights.w.nbytes for layer in layers) > 16 * machine.current.l2_bytes
        lower = functools.partial(TileProgram, layouts, Lowerer(is_cold), limits.capacity)
        self.layouts = layouts
        self.stages = [PlannedStage(*each, scratch, threads, lower) for each in partition.stages]

        # The kept tensors come first, and then each stage's own arena and spill.
        intervals = [(t.nbytes, life.start, life.stop) for t, life in self.kept.items()]
        spilled = [partition.spills and t.nbytes > limits.budget / 256 for t in self.kept]
        for i, planned in enumerate(self.stages):
            intervals += [(planned.arena_bytes, i, i + 1), (planned.spill_bytes, i, i + 1)]
            spilled += [False, planned.spill_bytes > 0]
        self.tiers = Tiers.of(intervals, limits.capacity, spilled)
        self.nbytes = self.tiers.arena_bytes + (0 if partition.spills else self.tiers.spill_bytes)
        self.total_steps = sum(stage.steps * stage.grid.total for stage in self.stages)

    @property
    def samples(self) -> int:
        return math.prod(self.operands[0].shape[:1])

    @property
    def is_enlarged(self) -> bool:
        return self.nbytes > self.limits.budget


def _partitioner(graph: Graph, operands: Mapping[Tensor, Spec], limits: Limits) -> Partitioner:
    chunks = {t: s.strides for t, s in operands.items() if isinstance(s.strides, Chunks)}
    may_spill_tiles = limits.capacity is not None
    return Partitioner(graph, chunks, 1 if may_spill_tiles else machine.current.nominal_threads)


def fit(graph: Graph, operands: Mapping[Tensor, Spec], limits: Limits, threads: int) -> ArenaPlan:
    """Return a plan within the limits, or else the smallest that was found.

    Stages are chosen by estimates, so where the real plan is too large they are chosen again.
    """
    partitioner, scratch = _partitioner(graph, operands, limits), _scratch_share(limits.budget)
    room, plans = limits.budget - scratch if limits.budget < math.inf else math.inf, []
    for _ in range(_TRIES):
        partition = partitioner.choose(room, limits.has_spill_pool)
        share = max(scratch, min(_scratch_share(partition.nbytes), partition.nbytes / 16))
        plans.append(plan := ArenaPlan(graph, operands, partition, share, limits, threads))
        # Bits must not depend on the threads, so the plan has to fit with all that it could use.
        most = plan.nbytes + max(stage.unused_bytes for stage in plan.stages)
        excess = max(most - limits.budget, plan.tiers.spill_bytes - limits.spill_limit)
        if excess <= 0:
            return plan
        if partition.nbytes > room:
            break
        room = 0.97 * (partition.nbytes - min(excess, partition.nbytes / 2))
    return min(plans, key=lambda plan: (plan.tiers.spill_bytes > limits.spill_limit, plan.nbytes))


def fit_samples(
    graph: Graph, operands: Mapping[Tensor, Spec], most: int, limits: Limits, threads: int
) -> ArenaPlan:
    """Return the plan for as many samples as fit whole, or else for one."""

    def resized(samples: int) -> tuple[Graph, dict[Tensor, Spec]]:
        batched, new = graph.with_batch(samples)
        return batched, {new[tensor]: spec for tensor, spec in operands.items()}

    samples = most
    if limits.budget < math.inf:
        room = limits.budget - _scratch_share(limits.budget)
        room = min(room, (limits.capacity or 0) + limits.spill_limit)
        if sample_bytes := _partitioner(*resized(1), limits).whole.nbytes:
            samples = int(max(1, min(most, room / sample_bytes)))
    while True:
        plan = fit(*resized(samples), limits, threads)
        if samples == 1 or not (plan.is_enlarged or plan.tiers.spill_bytes > limits.spill_limit):
            return plan
        samples //= 2
