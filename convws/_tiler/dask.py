"""Tiles as Dask tasks. Each gathers its windows from the chunks that they meet, and computes."""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from dask.array.core import Array as DaskArray
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from convws._arrays.out_of_core import check_block
from convws._arrays.sources import as_array
from convws._core.arrays import Array
from convws._core.geometry import DType, Shape
from convws._core.regions import Region, padded_runs, shape_of, slices
from convws._core.threads import sharing_cores
from convws._tiler.grid import Transfer


class LazyJob(Protocol):
    """What all the tasks share, held once in the graph. Not a tuple, which Dask would look into."""

    def run(self, task: Any, windows: Sequence[Array]) -> Array: ...


class _ChunkPart(NamedTuple):
    """On one axis, elements `there` of a chunk fill those `here` in a window. One may fill many."""

    chunk: int
    here: slice
    there: slice


class _LazyWindow(NamedTuple):
    shape: Shape
    dtype: DType
    parts: Sequence[Sequence[_ChunkPart]]  # listed by axis; the window is zero elsewhere

    def chunks(self) -> list[Shape]:
        return list(itertools.product(*({part.chunk: 0 for part in axis} for axis in self.parts)))

    def gather(self, given: Iterator[Any]) -> Array:
        chunks, window = dict(zip(self.chunks(), given)), None
        for parts in itertools.product(*self.parts):
            index, here, there = zip(*parts) if parts else ((), (), ())
            block = as_array("x", chunks[index][there])
            check_block("x", block, tuple(at.stop - at.start for at in there), self.dtype)
            is_whole = block.shape == self.shape and all(at.step == 1 for at in here)
            if is_whole and block.dtype == self.dtype:  # Dask does not hold chunks to its dtype
                return block
            window = np.zeros(self.shape, self.dtype) if window is None else window
            window[here] = block
        return np.zeros(self.shape, self.dtype) if window is None else window


def chunk_edges(x: Any, axis: int) -> list[int]:
    return [0, *itertools.accumulate(x.chunks[axis])]


def cut_at(inner: Mapping[int, Iterable[int]], shape: Shape) -> dict[int, list[int]]:
    """Return a grid's edges, given where each axis might be cut."""
    edges = {a: sorted({at for at in places if 0 < at < shape[a]}) for a, places in inner.items()}
    return {axis: [0, *places, shape[axis]] for axis, places in edges.items() if places}


def _chunk_parts(elements: range, origin: int, edges: list[int], mode: str) -> Iterator[_ChunkPart]:
    """Yield where padded `elements` come from, for a window whose first element is `origin`."""
    for here, there in padded_runs(elements, edges[-1], mode):
        targets = range(elements.start - origin, elements.stop - origin)[here]
        start = there.start
        while start < there.stop:
            chunk = bisect.bisect_right(edges, start) - 1
            stop = min(there.stop, edges[chunk + 1])
            own = targets[: stop - start] if stop < there.stop else targets
            target = slice(own.start, own.stop if own.stop >= 0 else None, own.step)
            yield _ChunkPart(chunk, target, slice(start - edges[chunk], stop - edges[chunk]))
            start, targets = stop, targets[len(own) :]


def _run_task(task: Any, windows: Sequence[Any], job: LazyJob, *chunks: Any) -> Array:
    given = iter(chunks)
    arrays = [each.gather(given) if isinstance(each, _LazyWindow) else each for each in windows]
    with sharing_cores():
        return job.run(task, arrays)


def map_tiles(
    name: str,
    job: LazyJob,
    tiles: Iterable[tuple[Any, Sequence[Transfer]]],
    arrays: Mapping[Hashable, Any],
    dtype: DType,
    merge: Callable[..., Array] | None = None,
) -> Any:
    """Return the lazy result of some tiles, each given as its job's `task` and its transfers.

    A tile reads from `arrays`, which may be in memory too, and its last transfer is its chunk of
    the result. Where tiles add to one chunk, `merge` combines them.
    """
    lazy = {key: x for key, x in arrays.items() if not isinstance(x, np.ndarray)}
    edges = {key: [chunk_edges(x, axis) for axis in range(x.ndim)] for key, x in lazy.items()}
    dtypes = {key: x.dtype for key, x in lazy.items()}
    # Not `x.name`, once an expression is lowered.
    names = {key: next(flatten(x.__dask_keys__()))[0] for key, x in lazy.items()}
    tasks: dict[Region, list[Any]] = collections.defaultdict(list)

    @functools.cache  # all the tiles of a band ask the same
    def parts(key: Hashable, axis: int, start: int, mode: str, *runs: range) -> list[_ChunkPart]:
        return [part for run in runs for part in _chunk_parts(run, start, edges[key][axis], mode)]

    def window_of(read: Transfer) -> _LazyWindow:
        _, key, region, modes, runs = read
        by_axis = [
            parts(key, a, at.start, modes[a] if modes else "zeros", *(runs[a] if runs else [at]))
            for a, at in enumerate(region)
        ]
        return _LazyWindow(shape_of(region), dtypes[key], by_axis)

    for task, (*reads, result) in tiles:
        windows, keys = list[Any](), list[Any]()
        for read in reads:
            if (key := read.operand) in lazy:
                windows.append(window := window_of(read))
                keys += ((names[key], *index) for index in window.chunks())
            else:
                windows.append(arrays[key][slices(read.region)])
        run = functools.partial(_run_task, task, windows)
        tasks[result.region].append((run, f"{name}-job", *keys))

    ranges = [{at: i for i, at in enumerate(dict.fromkeys(axis))} for axis in zip(*tasks)]
    layer: dict[Any, Any] = {f"{name}-job": job}
    for region, own in tasks.items():
        index = [numbers[at] for numbers, at in zip(ranges, region)]
        terms = {(f"{name}-tile", *index, i): task for i, task in enumerate(own)}
        layer |= terms | {(name, *index): (merge, *terms)} if merge else {(name, *index): own[0]}
    chunks = tuple(tuple(map(len, axis)) for axis in ranges)
    return _lazy_array(name, layer, list(lazy.values()), chunks, dtype)


def _lazy_array(
    name: str, layer: dict[Any, Any], inputs: Sequence[Any], chunks: Any, dtype: DType
) -> Any:
    meta = np.empty((0,) * len(chunks), dtype)
    if isinstance(inputs[0], DaskArray):
        graph = HighLevelGraph.from_collections(name, layer, inputs)
        return DaskArray(graph, name, chunks, meta=meta)
    # Under query planning, arrays are of another class, which has no public constructor.
    from_graph, _ = inputs[0].__dask_postpersist__()
    keys = [(name, *index) for index in itertools.product(*map(range, map(len, chunks)))]
    tasks = {key: task for each in inputs for key, task in each.__dask_graph__().items()}
    return from_graph(tasks | layer, meta, chunks, keys, name.rpartition("-")[0])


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
