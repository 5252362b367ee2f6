"""A network on a Dask array: each stage is a lazy array, and each of its tiles is a task."""

import functools
import itertools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convws._arrays.out_of_core import check_block
from convws._arrays.sources import as_array
from convws._core.arrays import Array, describe
from convws._core.geometry import DType, Shape
from convws._core.regions import Region, shape_of, slices
from convws._core.threads import get_num_threads, sharing_cores
from convws._network.crop import Choice
from convws._network.graph import Graph, Tensor
from convws._network.limits import MemorySettings
from convws._network.plan import Plan, fit
from convws._network.stage import Grid, Stage, region_of
from convws._network.staging import Stager
from convws._network.trace import Trace
from convws._routes.chunks import Copy, copies_from_chunks
from convws._routes.dask import check_can_be_lazy, lazy_array, name_of_chunks


class _StageJob:
    """What a stage's tasks share, held once in Dask's graph. Each worker plans for itself."""

    def __init__(
        self, graphs: Mapping[Choice, tuple[Graph, list[Tensor]]], memory: MemorySettings
    ) -> None:
        self.graphs, self._memory = graphs, memory
        self._plans: dict[Any, Plan] = {}

    def __reduce__(self) -> Any:
        return _StageJob, (self.graphs, self._memory)

    def run(self, kind: Choice, windows: Sequence[Array]) -> Array:
        graph, sources = self.graphs[kind]
        arrays = [*windows, np.empty(graph.outputs[0].shape, graph.outputs[0].dtype)]
        specs, threads = tuple(map(describe, arrays)), get_num_threads()
        if (plan := self._plans.get(key := (kind, specs, threads))) is None:
            ends, limits = dict(zip((*sources, *graph.outputs), specs)), self._memory.limits()
            plan = fit(graph, ends, limits, threads)
            limits.check(plan.tiers.arena_bytes, plan.tiers.spill_bytes)
            self._plans[key] = plan
        with self._memory.lease(plan.tiers.arena_bytes, plan.tiers.spill_bytes) as leases:
            plan.run(arrays, 0, leases, None)
        return arrays[-1]


class _Gather(NamedTuple):
    """A window, and where its parts lie among a task's chunks."""

    shape: Shape
    dtype: DType
    parts: Sequence[Sequence[Copy]]  # one for each chunk, axis by axis

    def fill(self, chunks: Any) -> Array:
        window = np.empty(self.shape, self.dtype)
        for copies, chunk in zip(self.parts, chunks):
            here, there = (tuple(getattr(c, side) for c in copies) for side in ("here", "there"))
            part = as_array("x", chunk[there])
            check_block("x", part, window[here].shape, self.dtype)
            window[here] = part
        return window


def _run_tile(
    kind: Choice, windows: Sequence[Array | _Gather], job: _StageJob, *chunks: Any
) -> Array:
    left = iter(chunks)
    arrays = [each.fill(left) if isinstance(each, _Gather) else each for each in windows]
    with sharing_cores():
        return job.run(kind, arrays)


def _merge_moments(*tiles: Array) -> Array:
    """Merge the tiles' moments by Chan's formula, into the first of the result's parts."""
    counts, sums, squares = np.moveaxis(np.concatenate(tiles, axis=1), 2, 0)
    count, total, merged = counts.sum(1), sums.sum(1), np.zeros_like(tiles[0])
    with np.errstate(all="ignore"):
        gaps = (sums - counts * (total / count)[:, None]) ** 2 / np.maximum(counts, 1)
        merged[:, 0] = np.stack([count, total, (squares + gaps).sum(1)], axis=1)
    return merged


def _edges(array: Any, axis: int) -> list[int]:
    return [0, *itertools.accumulate(array.chunks[axis])]


def _grid(stage: Stage, arrays: Mapping[Tensor, Any]) -> dict[int, list[int]]:
    """Cut each axis where the largest source that it leads back to is cut, to scale."""
    edges = {}
    for axis, size in enumerate(stage.largest.shape):
        if size > 1 and stage.largest.nbytes and not (axis == 1 and stage.reduction):
            held = stage.walk(axis, range(size // 2, size // 2 + 1)).held
            for source in sorted(held.keys() & arrays.keys(), key=lambda t: -t.nbytes):
                if part := held[source][0]:
                    ends = _edges(arrays[source], part.axis)
                    edges[axis] = sorted({end * size // ends[-1] for end in ends})
                    break
    return {axis: ends for axis, ends in edges.items() if len(ends) > 2}


def _gather(array: Any, region: Region) -> tuple[_Gather, list[Any]]:
    """Return how to make a window, and the keys of the chunks that it takes."""
    by_axis = (
        copies_from_chunks(at, at.start, _edges(array, a), "zeros") for a, at in enumerate(region)
    )
    parts, name = list(itertools.product(*by_axis)), name_of_chunks(array)
    keys = [(name, *(copy.chunk for copy in copies)) for copies in parts]
    return _Gather(shape_of(region), array.dtype, parts), keys


def _lazy_stage(stage: Stage, arrays: Mapping[Tensor, Any], memory: MemorySettings) -> Any:
    (target,), edges, name = stage.targets, _grid(stage, arrays), f"network-{uuid.uuid4().hex}"
    grid, job = Grid(stage, edges), f"{name}-job"
    crops = {kind: grid.cropped(kind, adds=False) for kind in grid.kinds()}
    graphs = {
        k: (c.graph, [t for t in c.ends if t not in c.graph.outputs]) for k, c in crops.items()
    }
    layer: dict[Any, Any] = {job: _StageJob(graphs, memory)}
    places = itertools.product(*(range(len(bands)) for bands in grid.bands))
    for place, bands in zip(places, grid.tiles()):
        kind, windows, keys = tuple(band.kind for band in bands), [], []
        for origin, choice in map(crops[kind].ends.__getitem__, graphs[kind][1]):
            region = region_of(origin, choice, bands)
            if origin.constant is None:
                window, chunks = _gather(arrays[origin], region)
                keys += chunks
            windows.append(window if origin.constant is None else origin.constant[slices(region)])
        index = [dict(zip(edges, place)).get(axis, 0) for axis in range(len(stage.largest.shape))]
        key = (f"{name}-tile" if stage.reduction else name, *index)
        layer[key] = (functools.partial(_run_tile, kind, windows), job, *keys)
        if stage.reduction:
            merge = name, index[0], 0, 0, 0
            layer[merge] = (*layer.get(merge, (_merge_moments,)), key)
    cut = {axis: ends for axis, ends in edges.items() if not (axis and stage.reduction)}
    sizes = tuple(tuple(np.diff(cut.get(a, (0, n))).tolist()) for a, n in enumerate(target.shape))
    inputs = [arrays[t] for t in Graph(stage.steps, ()).sources() if t in arrays]
    return lazy_array(name, layer, inputs or list(arrays.values()), sizes, target.dtype)


def run_lazily(x: Any, progress: Any, trace: Any, memory: MemorySettings) -> Any:
    check_can_be_lazy(x, None, None, progress or None)
    traced: Trace = trace(x)
    graph, source = traced.graph, traced.source
    if traced.keeps_batch:
        graph, new = graph.with_batch(x.shape[0])
        source = new[source]
    arrays, kept = {source: x}, Stager(graph, (), {}).fewest_kept()
    for tensor in (*kept, *graph.outputs):
        arrays[tensor] = _lazy_stage(Stage.leading_to(graph, [tensor], kept), arrays, memory)
    results = tuple(arrays[tensor] for tensor in graph.outputs)
    return results if traced.returns_tuple else results[0]
