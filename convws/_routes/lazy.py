"""A layer on a Dask array: each task makes an ordinary call on its window."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.base import is_dask_collection, tokenize

from convws._args.call import Context, Request, check_request
from convws._args.settings import Settings, channels_first
from convws._arrays.sources import as_array
from convws._core.arrays import Array, Spec, describe
from convws._core.geometry import Axis, ceil_div
from convws._core.plan import Plan
from convws._core.regions import Region, shape_of
from convws._cpu.tuning import UntunedError
from convws._memory.pool import WorkspacePool, check_pool, host_pool, names_gpu
from convws._routes.layer_tiles import TiledLayer
from convws._tiler.dask import check_can_be_lazy, chunk_edges, cut_at, map_tiles
from convws._tiler.grid import Grid


@dataclass(frozen=True, eq=False, repr=False)
class _LayerJob:
    layer: TiledLayer
    w: Array
    bias: Array | None
    context: Context
    convolve: Callable[..., Array]  # the front end's, for arrays in memory

    def __sizeof__(self) -> int:
        """Dask weighs this when it places tasks and when it spills."""
        return object.__sizeof__(self) + self.w.nbytes

    def arguments(self, outputs: Region) -> tuple[Settings, Array, Array | None]:
        """Return the settings, weights and bias that compute a region of the result."""
        groups, axes = self.layer.groups_of(outputs[1]), self.layer.geometry_of(outputs).axes
        rows = len(self.w) // self.layer.geometry.groups
        bias = None if self.bias is None else self.bias[outputs[1].start : outputs[1].stop]
        settings = self.layer.settings._replace(groups=len(groups), axes=axes)
        return settings, self.w[groups.start * rows : groups.stop * rows], bias

    def run(self, outputs: Region, windows: Sequence[Array]) -> Array:
        settings, w, bias = self.arguments(outputs)
        return self.convolve(settings, *windows, w, bias, None, self.context)


def convolve(
    settings: Settings,
    x: Any,
    w: Any,
    bias: Any,
    out: Any,
    context: Context,
    convolve_window: Callable[..., Array],
    explain: Callable[..., Plan],
) -> Any:
    """Tasks may run in other processes, so they do not share a layer's packed weights."""
    check_can_be_lazy(x, out, context.stream, context.progress or None)
    w, bias = _snapshot("w", w), None if bias is None else _snapshot("bias", bias)
    pool, device = _pool_for_tasks(context.pool, context.device), context.device
    specs = Spec.contiguous(x.shape, x.dtype), describe(w), None if bias is None else describe(bias)
    call = check_request(Request(settings, *specs))
    layer = TiledLayer(call.problem.geometry, settings, x.ndim)
    job = _LayerJob(layer, w, bias, Context(pool, device), convolve_window)
    tiles = [
        (tile.region("y", layer.shape), list(layer.transfers(tile, "x", "y", skips_gaps=True)))
        for tile in Grid(layer, _edges(layer, x))
    ]

    # Raise now what planning would raise in a task: a case not covered, or a limit too low.
    outputs, (read, _) = max(tiles, key=lambda tile: math.prod(shape_of(tile[0])))
    window = np.broadcast_to(np.empty((), x.dtype), shape_of(read.region))
    own, *weights = job.arguments(outputs)
    with contextlib.suppress(UntunedError):  # tasks tune where they run
        explain(own, dict(zip(("x", "w", "bias"), (window, *weights))), None, job.context)

    token = tokenize(x.name, x.chunks, repr(settings), w, bias, pool and pool._limit_bytes, device)
    name = f"{'deconv' if settings.transposed else 'conv'}-{token}"
    return map_tiles(name, job, tiles, {"x": x}, call.dtype)


def _edges(layer: TiledLayer, x: Any) -> dict[int, list[int]]:
    """Cut the result where `x` is cut, to scale: an axis that keeps its size keeps its chunks."""
    geometry = layer.geometry
    edges: Any = tuple(chunk_edges(x, axis)[1:-1] for axis in range(x.ndim))
    edges = channels_first(layer.settings, edges, len(geometry.axes), ())  # type: ignore[arg-type]

    def moved(edge: int, axis: Axis) -> int:
        shift = max(0, axis.before - axis.span + 1)  # padding that no kernel reaches across
        if geometry.transposed:
            return edge * axis.stride - shift
        return ceil_div(edge + shift, axis.stride)

    inner = {0: edges[0]}
    # A group stays in one task, so that its sum is rounded once and takes its bias once.
    if inputs := geometry.group_inputs:
        inner[1] = [ceil_div(edge, inputs) * geometry.group_outputs for edge in edges[1]]
    for a, axis in enumerate(geometry.axes, 2):
        inner[a] = [moved(edge, axis) for edge in edges[a] if 0 < edge < axis.size]
    return cut_at(inner, layer.shape)


def _snapshot(name: str, value: Any) -> Array:
    if is_dask_collection(value):
        raise TypeError(f"{name} must be in memory, got a Dask collection; pass {name}.compute()")
    return np.array(as_array(name, value), order="C")


def _pool_for_tasks(pool: Any, device: Any) -> WorkspacePool | None:
    """None leaves each worker its own default pool, unless a limit has to travel to it."""
    if names_gpu(device):
        return None if pool is None else check_pool(pool)
    chosen = host_pool(pool)
    return None if pool is None and chosen._limit_bytes == math.inf else chosen
