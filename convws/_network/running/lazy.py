"""A network on a Dask array: each stage is a lazy array, and each of its tiles is a task."""

import itertools
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np

from convws._core.arrays import Array, describe
from convws._core.geometry import Shape
from convws._core.threads import get_num_threads
from convws._network.building.graph import Graph, Tensor
from convws._network.building.trace import Trace
from convws._network.limits import MemorySettings
from convws._network.planning.arena_plan import ArenaPlan, fit
from convws._network.planning.cache import PlanCache
from convws._network.planning.halo import HaloTiles
from convws._network.planning.partition import Partitioner
from convws._network.planning.report import tell_of_excess
from convws._network.planning.stage import Stage
from convws._network.planning.stage_costs import MOST_WORK
from convws._network.running import stages
from convws._tiler.dask import check_can_be_lazy, chunk_edges, cut_at, map_tiles
from convws._tiler.grid import Grid, Span, Tile, Transfer

_MOST_WORK = 4  # of the passes; a chunk's halo comes on top of it


class _StageJob:
    """What a stage's tasks share, held once in Dask's graph. Each worker plans for itself."""

    def __init__(
        self,
        graphs: Mapping[Shape, tuple[Graph, list[Tensor]]],
        memory: MemorySettings,
        most_work: float = MOST_WORK,
    ) -> None:
        self.graphs, self._memory, self._most_work = graphs, memory, most_work
        self._plans: dict[Any, ArenaPlan] = {}

    def __reduce__(self) -> Any:
        return _StageJob, (self.graphs, self._memory, self._most_work)

    def run(self, variant: Shape, windows: Sequence[Array]) -> Array:
        graph, sources = self.graphs[variant]
        arrays = [*windows, np.empty(graph.outputs[0].shape, graph.outputs[0].dtype)]
        specs, threads = tuple(map(describe, arrays)), get_num_threads()
        if (plan := self._plans.get(key := (variant, specs, threads))) is None:
            operands, limits = dict(zip((*sources, *graph.outputs), specs)), self._memory.limits()
            plan = fit(graph, operands, limits, threads, most_work=self._most_work)
            limits.check(plan.tiers.arena_bytes, plan.tiers.spill_bytes)
            self._plans[key] = plan
        if plan.is_enlarged:
            tell_of_excess(plan, stacklevel=1)
        release = self._memory.page_releaser() if plan.tiers.spill_bytes else None
        with self._memory.lease(plan.tiers.arena_bytes, plan.tiers.spill_bytes) as leases:
            stages.run(plan, arrays, [()] * len(arrays), leases, release and (lambda _: release()))
        return arrays[-1]


def _merge_moments(*tiles: Array) -> Array:
    """Merge the tiles' moments by Chan's formula, into the first of the result's parts."""
    counts, sums, squares = np.moveaxis(np.concatenate(tiles, axis=1), 2, 0)
    count, total, merged = counts.sum(1), sums.sum(1), np.zeros_like(tiles[0])
    with np.errstate(all="ignore"):
        gaps = (sums - counts * (total / count)[:, None]) ** 2 / np.maximum(counts, 1)
        merged[:, 0] = np.stack([count, total, (squares + gaps).sum(1)], axis=1)
    return merged


def _edges(stage: Stage, arrays: Mapping[Tensor, Any]) -> dict[int, list[int]]:
    """Cut each axis where the largest source that it leads back to is cut, to scale."""
    inner = {}
    for axis, size in enumerate(stage.shape):
        if size > 1 and stage.largest.nbytes and not (axis == 1 and stage.reduction):
            held = stage.walk(Span(axis, range(size // 2, size // 2 + 1))).held
            for source in sorted(held.keys() & arrays.keys(), key=lambda t: -t.nbytes):
                if part := held[source][0]:
                    edges = chunk_edges(arrays[source], part.axis)
                    inner[axis] = [edge * size // edges[-1] for edge in edges]
                    break
    return cut_at(inner, stage.shape)


def _lazy_stage(stage: Stage, arrays: Mapping[Tensor, Any], memory: MemorySettings) -> Any:
    (target,), grid = stage.targets, Grid(stage, _edges(stage, arrays))
    crops = {variant: stage.cropped(tile, adds=False) for variant, tile in grid.variants().items()}
    graphs = {
        variant: (graph, [tensor for tensor in origins if tensor not in graph.outputs])
        for variant, (graph, origins) in crops.items()
    }

    def transfers(tile: Tile) -> list[Transfer]:
        origins = map(crops[tile.variant].origins.__getitem__, graphs[tile.variant][1])
        reads = (Transfer("read", t, tile.region(t, t.shape, choice)) for t, choice in origins)
        return [*reads, Transfer("write", target, tile.region(target, target.shape))]

    sources = Graph(stage.steps, ()).sources()
    operands: dict[Any, Any] = {t: arrays[t] for t in sources if t in arrays} or dict(arrays)
    operands |= {t: t.constant for t in sources if t.constant is not None}
    tiles = ((tile.variant, transfers(tile)) for tile in grid)
    name, merge = f"network-{uuid.uuid4().hex}", _merge_moments if stage.reduction else None
    return map_tiles(name, _StageJob(graphs, memory), tiles, operands, target.dtype, merge)


def _lazy_with_halo(
    x: Any, samples: int, groups: Sequence[HaloTiles], output: int, memory: MemorySettings
) -> Any:
    """Each sample's tile is a task, and a chunk of the result."""
    graphs: dict[Shape, tuple[Graph, list[Tensor]]] = {}
    tiles, dtype = [], groups[0].graph.outputs[output].dtype
    for number, (graph, source, bands, _) in enumerate(groups):
        graphs[number,] = graph.leading_to([result := graph.outputs[output]]), [source]
        for sample, spans in itertools.product(range(samples), itertools.product(*bands)):
            regions = []
            for tensor, i in ((source, 0), (result, 1 + output)):
                cut = {0: range(sample, sample + 1)} if samples > 1 else {}
                cut |= dict(each[i] for each in spans)
                regions.append(tuple(cut.get(a, range(n)) for a, n in enumerate(tensor.shape)))
            transfers = [Transfer("read", "x", regions[0]), Transfer("write", "y", regions[1])]
            tiles.append(((number,), transfers))
    tiles.sort(key=lambda tile: [part.start for part in tile[1][1].region])
    job = _StageJob(graphs, memory, groups[0].most_work)
    return map_tiles(f"network-{uuid.uuid4().hex}", job, tiles, {"x": x}, dtype)


def as_lazy(inputs: Sequence[Any], progress: Any) -> list[Any]:
    arrays = [da.asarray(x) for x in inputs]
    for x in arrays:
        check_can_be_lazy(x, None, None, progress or None)
    return arrays


def run_lazily(
    inputs: Sequence[Any], traced: Trace, plans: PlanCache, memory: MemorySettings
) -> Any:
    x, outputs = inputs[0], range(len(traced.graph.outputs))
    if x.ndim and x.shape[0] and (groups := plans.halo_tiles(traced)):
        samples = x.shape[0] if traced.keeps_batch else 1
        return tuple(_lazy_with_halo(x, samples, groups, i, memory) for i in outputs)
    traced = traced.at_batch(math.prod(x.shape[:1]))
    graph, arrays = traced.graph, dict(zip(traced.sources, inputs))
    kept = Partitioner(graph, {}).fewest_kept(_MOST_WORK)
    for tensor in (*kept, *graph.outputs):
        arrays[tensor] = _lazy_stage(Stage.of(graph.leading_to([tensor], kept)), arrays, memory)
    return tuple(arrays[tensor] for tensor in graph.outputs)
