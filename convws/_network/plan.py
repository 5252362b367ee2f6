"""All the stages of a graph in one arena, and the loop over their tiles."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convws._core.arrays import Array, Chunks, Spec, address
from convws._core.geometry import Layout, Shape
from convws._core.plan import MIB
from convws._core.regions import shifted, slices
from convws._cpu import machine
from convws._memory import Workspace
from convws._network import operations as ops
from convws._network.crop import Choice
from convws._network.graph import Graph, Tensor
from convws._network.limits import Limits
from convws._network.lowering import Lowerer
from convws._network.stage import Band, Grid, Stage, region_of
from convws._network.staging import Stager, Staging, lifetimes
from convws._network.tile import Tiers, Tile

_SCRATCH_BYTES = 4 * MIB  # that a core can use; layers that are left their least run far slower
_MOST_KINDS = 32  # of a stage's tiles that are kept ready
_TRIES = 8

Memory = tuple[Workspace, int]  # a lease, and an offset in it


def _scratch_share(budget: float) -> float:
    """Return the bytes of the budget that go to the kernels' scratch.

    This decides algorithms and bits, so it must not depend on the number of threads.
    """
    return min(
        max(min(budget / 4, _SCRATCH_BYTES), budget / 16), _SCRATCH_BYTES * (os.cpu_count() or 1)
    )


def _make_tile(grid: Grid, *settings: Any) -> Callable[[Choice], Tile]:
    return functools.lru_cache(_MOST_KINDS)(lambda kind: Tile(grid.cropped(kind), *settings))


class PlannedStage:
    def __init__(
        self,
        stage: Stage,
        extents: Shape,
        layouts: Mapping[Tensor, Layout],
        lowerer: Lowerer,
        capacity: int | None,
    ) -> None:
        sides = enumerate(zip(stage.largest.shape, extents))
        edges = {axis: range(0, n + extent, extent) for axis, (n, extent) in sides if extent < n}
        self.stage, self.extents, self.grid = stage, extents, Grid(stage, edges)
        self.tile = _make_tile(self.grid, layouts, lowerer, capacity)
        self.steps = sum(step.number is not None for step in stage.steps)
        self.typical, self.forms = self.tile(self.grid.kinds()[0]), set()
        self.arena_bytes = self.spill_bytes = self.lower_bound = 0
        for tile in map(self.tile, self.grid.kinds()):
            self.forms.update(tile.forms)
            self.arena_bytes = max(self.arena_bytes, tile.tiers.arena_bytes)
            self.spill_bytes = max(self.spill_bytes, tile.tiers.spill_bytes)
            self.lower_bound = max(self.lower_bound, tile.tiers.lower_bound)


class Plan:
    """How to run a graph on `ends`: its sources and then its outputs, as they lie in memory."""

    def __init__(
        self,
        graph: Graph,
        ends: Mapping[Tensor, Spec],
        staging: Staging,
        scratch: float,
        limits: Limits,
        threads: int,
    ) -> None:
        self.graph, self.ends, self.limits = graph, list(ends), limits
        self.kept = lifetimes([stage for stage, _ in staging.stages])
        self._constants = {
            t: address(t.constant) for t in graph.sources() if t.constant is not None
        }
        layouts = {t: Layout(t.dtype, t.dense_strides()) for t in (*self.kept, *self._constants)}
        layouts |= {t: Layout(*s[1:]) for t, s in ends.items() if not isinstance(s.strides, Chunks)}
        layers = [s.operation for s in graph.steps if isinstance(s.operation, ops.Convolve)]
        is_cold = sum(layer.weights.w.nbytes for layer in layers) > 16 * machine.current.l2_bytes
        self._layouts, lowerer = layouts, Lowerer(scratch, threads, is_cold)
        self.stages = [
            PlannedStage(stage, extents, layouts, lowerer, limits.capacity)
            for stage, extents in staging.stages
        ]

        # The kept tensors come first, and then each stage's own arena and spill.
        intervals = [(t.nbytes, life.start, life.stop) for t, life in self.kept.items()]
        spilled = [staging.spills and t.nbytes > limits.budget / 256 for t in self.kept]
        for i, stage in enumerate(self.stages):
            intervals += [(stage.arena_bytes, i, i + 1), (stage.spill_bytes, i, i + 1)]
            spilled += [False, stage.spill_bytes > 0]
        self.tiers = Tiers.of(intervals, limits.capacity, spilled)
        self.nbytes = self.tiers.arena_bytes + self.tiers.spill_bytes * (not staging.spills)
        self.total_steps = sum(stage.steps * stage.grid.total for stage in self.stages)

    @property
    def samples(self) -> int:
        return math.prod(self.ends[0].shape[:1])

    @property
    def is_enlarged(self) -> bool:
        return self.nbytes > self.limits.budget

    def run(
        self,
        arrays: Sequence[Any],
        first: int,
        leases: Mapping[str, Memory],
        advance: Callable[[int], object] | None,
    ) -> None:
        """Run on the samples from `first` on, and tell `advance` of the steps that are done."""
        regions = [(leases[tier][0], leases[tier][1] + at) for tier, at in self.tiers.places]
        bases, files = dict(self._constants), {}
        for tensor, (lease, offset) in zip(self.kept, regions):
            bases[tensor] = lease.address + offset
        for tensor, array in zip(self.ends, arrays):
            if tensor in self._layouts:
                bases[tensor] = address(array) + (first and first * array.strides[0])
            else:
                files[tensor] = _Window(array, first)
        own = regions[len(self.kept) :]
        for stage, arena, spill in zip(self.stages, own[::2], own[1::2]):
            if reduction := stage.stage.reduction:
                ctypes.memset(bases[reduction.result], 0, reduction.result.nbytes)
            for bands in stage.grid.tiles():
                tile = stage.tile(tuple([band.kind for band in bands]))
                memory = {"arena": arena, "spill": spill}
                with _copies(tile, bands, files, memory) if files else contextlib.nullcontext():
                    addresses = self._addresses(tile, bands, bases, memory)
                    tile.program.run(addresses, advance and _in_steps(advance, stage.steps))

    def _addresses(
        self,
        tile: Tile,
        bands: Sequence[Band],
        bases: Mapping[Tensor, int],
        memory: Mapping[str, Memory],
    ) -> dict[str, int]:
        if not tile.is_ready:
            tile.prepare()
        addresses = {name: lease.address + offset for name, (lease, offset) in memory.items()}
        for tensor, name in tile.names.items():
            (origin, choice), offset = tile.ends[tensor], 0
            for band, index in zip(bands, choice):
                if part := band.parts[origin][index]:
                    offset += part.elements.start * self._layouts[origin].strides[part.axis]
            addresses[name] = bases[origin] + offset
        return addresses


class _Window(NamedTuple):
    """An out-of-core array, from one of its samples on."""

    array: Any
    first: int


@contextlib.contextmanager
def _copies(
    tile: Tile, bands: Sequence[Band], files: Mapping[Tensor, _Window], memory: Mapping[str, Memory]
) -> Iterator[None]:
    """Read a tile's out-of-core sources, and afterwards write its out-of-core outputs."""

    def copies(of_outputs: bool) -> Iterator[tuple[Any, tuple[slice, ...], Array]]:
        for tensor, (origin, choice) in tile.ends.items():
            if origin in files and (tensor in tile.graph.outputs) == of_outputs and tensor.nbytes:
                (array, first), region = files[origin], region_of(origin, choice, bands)
                tier, offset = tile.place_of(tensor)
                lease, start = memory[str(tier)]
                region = (*shifted(region[:1], (range(-first, 0),)), *region[1:])
                yield array, slices(region), lease.array(start + offset, tensor.shape, tensor.dtype)

    for array, index, copy in copies(of_outputs=False):
        with np.errstate(over="ignore"):
            copy[...] = array[index]
    yield
    for array, index, copy in copies(of_outputs=True):
        array[index] = copy


def _in_steps(advance: Callable[[int], object], steps: int) -> Callable[[int, int], None]:
    told = 0

    def report(done: int, total: int) -> None:
        nonlocal told
        if (news := steps * done // total - told) > 0:
            told += news
            advance(news)

    return report


def _stager(graph: Graph, ends: Mapping[Tensor, Spec]) -> Stager:
    copied = {tensor: s.strides for tensor, s in ends.items() if isinstance(s.strides, Chunks)}
    return Stager(graph, copied, copied)


def fit(graph: Graph, ends: Mapping[Tensor, Spec], limits: Limits, threads: int) -> Plan:
    """Return a plan within the limits, or else the smallest that was found.

    Stages are chosen by estimates, so where the real plan is too large they are chosen again.
    """
    stager, scratch = _stager(graph, ends), _scratch_share(limits.budget)
    room, plans = limits.budget - scratch if limits.budget < math.inf else math.inf, []
    for _ in range(_TRIES):
        staging = stager.choose(room, limits.has_spill_pool)
        share = max(scratch, min(_scratch_share(staging.nbytes), staging.nbytes / 16))
        plans.append(plan := Plan(graph, ends, staging, share, limits, threads))
        excess = max(plan.nbytes - limits.budget, plan.tiers.spill_bytes - limits.spill_limit)
        if excess <= 0:
            return plan
        if staging.nbytes > room:
            break
        room = 0.97 * (staging.nbytes - min(excess, staging.nbytes / 2))
    return min(plans, key=lambda plan: (plan.tiers.spill_bytes > limits.spill_limit, plan.nbytes))


def fit_samples(
    graph: Graph, ends: Mapping[Tensor, Spec], most: int, limits: Limits, threads: int
) -> Plan:
    """Return the plan for as many samples as fit whole, or else for one."""

    def resized(samples: int) -> tuple[Graph, dict[Tensor, Spec]]:
        batched, new = graph.with_batch(samples)
        return batched, {new[tensor]: spec for tensor, spec in ends.items()}

    samples = most
    if limits.budget < math.inf and (sample_bytes := _stager(*resized(1)).whole.nbytes):
        room = min(
            limits.budget - _scratch_share(limits.budget),
            (limits.capacity or 0) + limits.spill_limit,
        )
        samples = int(max(1, min(most, room / sample_bytes)))
    while True:
        plan = fit(*resized(samples), limits, threads)
        if samples == 1 or not (plan.is_enlarged or plan.tiers.spill_bytes > limits.spill_limit):
            return plan
        samples //= 2
