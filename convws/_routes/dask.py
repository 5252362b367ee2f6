"""A Dask array in, a lazy one out: each task gathers its window and makes an ordinary call."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.base import is_dask_collection, tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from convws._args.call import Context, Request, check_request
from convws._args.settings import Settings, callers_shape, channels_first
from convws._arrays.out_of_core import check_block
from convws._arrays.sources import as_array
from convws._core.arrays import Array, Spec, describe
from convws._core.geometry import DType, Geometry, Shape
from convws._core.plan import Plan
from convws._core.threads import sharing_cores
from convws._cpu.tuning import UntunedError
from convws._memory.pool import WorkspacePool, check_pool, host_pool, names_gpu
from convws._routes.chunks import Part, as_slice, cut_along_chunks, settings_of_window

Parts = tuple[Part, ...]  # one task's: batch, channel, then space


@dataclass(frozen=True, eq=False, repr=False)
class _LazyJob:
    """What all tasks share, held once in the graph. Not a tuple, which Dask would look into."""

    settings: Settings
    geometry: Geometry
    x_ndim: int
    x_dtype: DType
    w: Array
    bias: Array | None
    context: Context
    convolve: Callable[..., Array]  # the front end's, for arrays in memory

    def __sizeof__(self) -> int:
        """Dask weighs this when it places tasks and when it spills."""
        return object.__sizeof__(self) + self.w.nbytes

    def in_callers_order(self, items: Any) -> tuple[Any, ...]:
        return callers_shape(self.settings, tuple(items), self.x_ndim)

    def window_shape(self, parts: Parts) -> Shape:
        return self.in_callers_order(part.length for part in parts)

    def arguments(self, parts: Parts) -> tuple[Settings, Array, Array | None]:
        """The settings, weights and bias of one task's call."""
        settings, outputs = settings_of_window(self.settings, parts[2:]), parts[1].output
        if len(outputs) == self.geometry.out_channels:
            return settings, self.w, self.bias
        first, stop = (end // self.geometry.group_outputs for end in (outputs.start, outputs.stop))
        rows = len(self.w) // self.geometry.groups
        bias = None if self.bias is None else self.bias[as_slice(outputs)]
        return settings._replace(groups=stop - first), self.w[first * rows : stop * rows], bias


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
    """Return the convolution of a Dask array as a lazy one.

    Tasks may run in other processes, so they do not share a layer's packed weights.
    """
    check_can_be_lazy(x, out, context.stream, context.progress or None)
    w, bias = _snapshot("w", w), None if bias is None else _snapshot("bias", bias)
    pool, device = _pool_for_tasks(context.pool, context.device), context.device
    specs = Spec.contiguous(x.shape, x.dtype), describe(w), None if bias is None else describe(bias)
    call = check_request(Request(settings, *specs))
    geometry, dtype = call.problem.geometry, call.dtype
    job = _LazyJob(
        settings, geometry, x.ndim, x.dtype, w, bias, Context(pool, device), convolve_window
    )
    one_sample: Any = (1,)
    chunks: Any = channels_first(settings, x.chunks, len(geometry.axes), missing=one_sample)
    axes = cut_along_chunks(geometry, chunks)
    _check_plans(job, axes, explain)

    operation = "deconv" if settings.transposed else "conv"
    token = tokenize(x.name, x.chunks, repr(settings), w, bias, pool and pool._limit_bytes, device)
    name, job_key = f"{operation}-{token}", f"{operation}-weights-{token}"
    layer: dict[Any, Any] = {job_key: job}
    source = name_of_chunks(x)
    for numbered in itertools.product(*map(enumerate, axes)):
        index, parts = zip(*numbered)
        sources = [(source, *job.in_callers_order(at)) for at in _chunks_read(parts)]
        task = functools.partial(_convolve_chunk, parts)
        layer[(name, *job.in_callers_order(index))] = (task, job_key, *sources)
    chunks = job.in_callers_order(tuple(len(part.output) for part in parts) for parts in axes)
    return lazy_array(name, layer, [x], chunks, dtype)


def lazy_array(
    name: str, layer: dict[Any, Any], inputs: Sequence[Any], chunks: Any, dtype: DType
) -> Any:
    """Return the array whose chunks are the keys `(name, *index)` of a layer over some others."""
    meta = np.empty((0,) * len(chunks), dtype)
    if isinstance(inputs[0], DaskArray):
        graph = HighLevelGraph.from_collections(name, layer, inputs)
        return DaskArray(graph, name, chunks, meta=meta)
    # Under query planning, arrays are of another class, which has no public constructor.
    from_graph, _ = inputs[0].__dask_postpersist__()
    keys = [(name, *index) for index in itertools.product(*map(range, map(len, chunks)))]
    tasks = {key: task for each in inputs for key, task in each.__dask_graph__().items()}
    return from_graph(tasks | layer, meta, chunks, keys, name.rpartition("-")[0])


def name_of_chunks(x: Any) -> Any:
    return next(flatten(x.__dask_keys__()))[0]  # not `x.name`, once an expression is lowered


def check_can_be_lazy(x: Any, out: Any, stream: Any, progress: Any) -> None:
    for name, value, hint in (
        ("out", out, "write the result with its store() or to_zarr()"),
        ("progress", progress, "use Dask's ProgressBar or dashboard when computing the result"),
        ("stream", stream, "tasks run later, perhaps in other processes"),
    ):
        if value is not None:
            raise ValueError(
                f"{name} must be None when x is a Dask array, got {type(value).__name__}; {hint}"
            )
    if any(map(math.isnan, x.shape)):
        raise ValueError(
            f"x must have known chunk sizes, but its shape is {x.shape}; "
            "call x.compute_chunk_sizes() first"
        )
    as_array("x", x._meta)  # refuses masked chunks, and chunks on a GPU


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


def _check_plans(job: _LazyJob, axes: list[list[Part]], explain: Callable[..., Plan]) -> None:
    """Raise now what planning would raise in a task: a case not covered, or a limit too low."""
    largest = tuple(max(parts, key=lambda part: (len(part.output), part.length)) for parts in axes)
    window = np.broadcast_to(np.empty((), job.x_dtype), job.window_shape(largest))
    settings, w, bias = job.arguments(largest)
    with contextlib.suppress(UntunedError):  # tasks tune where they run
        explain(settings, {"x": window, "w": w, "bias": bias}, None, job.context)


def _chunks_read(parts: Parts) -> list[Shape]:
    return list(itertools.product(*(part.chunks for part in parts)))


def _convolve_chunk(parts: Parts, job: _LazyJob, *chunks: Any) -> Array:
    window = _gather(job, parts, dict(zip(_chunks_read(parts), chunks, strict=True)))
    settings, w, bias = job.arguments(parts)
    with sharing_cores():
        return job.convolve(settings, window, w, bias, None, job.context)


def _gather(job: _LazyJob, parts: Parts, chunks: dict[Shape, Any]) -> Array:
    shape = job.window_shape(parts)
    window = None
    for copies in itertools.product(*(part.copies for part in parts)):
        index, here, there = zip(*copies)
        chunk = as_array("x", chunks[index][job.in_callers_order(there)])
        check_block(
            "x", chunk, job.in_callers_order(at.stop - at.start for at in there), job.x_dtype
        )
        is_whole = chunk.shape == shape and all(elements.step == 1 for elements in here)
        if is_whole and chunk.dtype == job.x_dtype:  # Dask does not hold chunks to its own dtype
            return chunk  # the window lies in one chunk, so it needs no copy
        if window is None:
            window = np.zeros(shape, job.x_dtype)
        window[job.in_callers_order(here)] = chunk
    return np.zeros(shape, job.x_dtype) if window is None else window
