"""Running a filter on any arrays: in memory, in files, or lazily.

A window of a file or of a Dask array is filtered as if it were the whole, and its halo is dropped.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convws._arrays.out_of_core import OutOfCore
from convws._core.arrays import Array, Chunks, address, real_parts, real_products
from convws._core.filters import Passes, Terms, modes_of, reaches_of
from convws._core.geometry import DType, Layout, Shape
from convws._core.loading import load
from convws._core.plan import MIB, format_bytes
from convws._core.progress import Report, share_of
from convws._core.regions import Region, overlap, runs_of, shape_of, shifted, slices, whole
from convws._core.threads import get_num_threads
from convws._cpu.filters import planning
from convws._cpu.program import Program
from convws._memory import WorkspaceError
from convws._memory.pool import WorkspacePool, default_pool
from convws._tiler.grid import Band, Grid, Span, Tile, Transfer, even_edges
from convws._tiler.loop import TileRunner, like_a_kernel, move
from convws._tiler.sizing import TileEstimate, transfers

Source = Array | OutOfCore
Step = tuple[int, Callable[[Report | None], None]]  # its bytes, and what runs it

_KERNEL_SHARE = 0.25  # of the budget, beside the windows
_LEAST_BYTES = MIB // 4  # smaller windows are all overhead
_MODEST_BYTES = 64 * MIB  # Ctrl-C waits for a window to be read


def run(
    terms: Terms, x: Source, y: Source, is_in_place: bool, budget: float, report: Report | None
) -> None:
    """Unless `x` and `y` are one array, they share no memory."""
    budget = min(budget, limit := default_pool()._limit_bytes)
    if terms.passes and 0 not in x.shape:
        steps = _steps(terms, x, y, is_in_place, budget)
    else:
        steps = [(0, functools.partial(_copy, x, y, budget))]
    if (nbytes := max(nbytes for nbytes, _ in steps)) > limit:
        raise WorkspaceError(
            f"this filter needs a workspace of at least {format_bytes(nbytes)}, above the pool's "
            f"limit_mb of {limit / MIB:g}; raise the limit"
        )
    for index, (_, step) in enumerate(steps):
        step(share_of(report, index, len(steps)))


def _copy(x: Source, y: Source, budget: float, report: Report | None) -> None:
    most = max(min(budget, _MODEST_BYTES), _LEAST_BYTES) // (x.dtype.itemsize + y.dtype.itemsize)
    if 0 not in x.shape:
        for part in runs_of(whole(x.shape), int(most)) if x.shape else [()]:
            y[slices(part)] = x[slices(part)]
    if report:
        report(1, 1)


def _steps(terms: Terms, x: Source, y: Source, is_in_place: bool, budget: float) -> list[Step]:
    """Return all before any runs, so that none is refused after another has written."""
    passes = terms.passes
    is_direct = terms.is_plain and not _needs_spare(passes, x)
    if is_direct and isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
        first = tuple(each.part(0, 0) for each in passes), x.real, y.real, is_in_place, budget
        step = functools.partial(_run_in_memory, passes, x, y, is_in_place, budget, default_pool())
        return [(_program(*first).schedule.nbytes, step)]
    tile = _choose_tile(terms, x, y, is_in_place, budget)
    if terms.is_plain and len(passes) > 1:  # wide halos may cost more than rewriting the output
        head, tail = Terms((passes[:1],)), Terms((passes[1:],))
        alone = _choose_tile(head, x, y, is_in_place, budget)
        if _rank(alone._replace(cost=alone.cost * len(passes)), budget) < _rank(tile, budget):
            return _steps(head, x, y, is_in_place, budget) + _steps(tail, y, y, True, budget)
    share = budget * _KERNEL_SHARE
    step = functools.partial(_run_windows, terms, x, y, tile.extents, is_in_place, share)
    return [(int(tile.nbytes), step)]


class _Parts(NamedTuple):
    """Regions of a window."""

    outputs: Region
    inside: Region  # all but what wraps around


def _filter_window(
    terms: Terms, window: Array, parts: _Parts, dtype: DType, budget: float, pool: WorkspacePool
) -> Array:
    def term(passes: Passes) -> Array:
        sides = zip(modes_of(passes), whole(window.shape), parts.inside)
        own = tuple(every if mode == "circular" else inside for mode, every, inside in sides)
        y = np.empty(shape_of(own), dtype)
        _run_in_memory(passes, np.asarray(window[slices(own)]), y, False, budget, pool, None)
        y = np.asarray(y[slices(shifted(parts.outputs, own))])
        return np.multiply(y, y, out=y) if terms.is_magnitude else y

    with like_a_kernel():
        total = term(terms.each[0])
        for passes in terms.each[1:]:
            total += term(passes)
        return np.sqrt(total, out=total, casting="unsafe") if terms.is_magnitude else total


class _TiledFilter(NamedTuple):
    passes: Passes
    shape: Shape

    def band(self, outputs: Span) -> Band:
        axis, elements = outputs
        reach = reaches_of(self.passes)[axis]
        window = range(elements.start - reach, elements.stop + reach)
        if modes_of(self.passes)[axis] != "circular":
            (window,) = overlap((window,), (range(self.shape[axis]),))
        return Band(outputs, None, {"x": [Span(axis, window)], "y": [outputs]})

    def transfers(self, tile: Tile) -> list[Transfer]:
        window, outputs = (tile.region(name, self.shape) for name in "xy")
        return [
            Transfer("read", "x", window, modes_of(self.passes)),
            Transfer("write", "y", outputs),
        ]

    def parts(self, tile: Tile) -> _Parts:
        window, outputs = (tile.region(name, self.shape) for name in "xy")
        return _Parts(shifted(outputs, window), shifted(overlap(window, whole(self.shape)), window))


@dataclass(frozen=True)
class _FilterJob:
    terms: Terms
    dtype: DType
    budget: float

    def run(self, parts: _Parts, windows: Sequence[Array]) -> Array:
        budget = min(self.budget, (pool := default_pool())._limit_bytes)
        y = _filter_window(self.terms, windows[0], parts, self.dtype, budget, pool)
        return np.asarray(y, order="C")


def run_lazily(terms: Terms, x: Any, dtype: DType, budget: float) -> Any:
    """The result keeps the chunks of `x`, but joins those that are shorter than the halo."""
    if not (passes := terms.passes) or not x.size:
        return x.astype(dtype)
    lazy, work, inner = load("convws._tiler.dask"), _TiledFilter(passes, x.shape), {}
    for axis, (size, reach) in enumerate(zip(x.shape, reaches_of(passes))):
        inner[axis] = edges = [0]
        for edge in lazy.chunk_edges(x, axis):
            if edges[-1] + reach <= edge <= size - reach:
                edges.append(edge)
    grid = Grid(work, lazy.cut_at(inner, x.shape))
    tiles = ((work.parts(tile), work.transfers(tile)) for tile in grid)
    job = _FilterJob(terms, dtype, budget)
    token = load("dask.base").tokenize(x.name, x.chunks, repr(job))
    return lazy.map_tiles(f"filter-{token}", job, tiles, {"x": x}, dtype)


def _needs_spare(passes: Passes, x: Source) -> bool:
    return x.dtype.kind == "c" and any(len(each.weights) > 1 for each in passes)


@functools.lru_cache(maxsize=32)
def _planned(*arguments: Any) -> Program:
    schedule = planning.schedule(*arguments)
    schedule.check(("x", "y"), math.inf)
    return Program(schedule)


def _program(passes: Passes, x: Array, y: Array, is_in_place: bool, budget: float) -> Program:
    layouts = Layout(x.dtype, x.strides), Layout(y.dtype, y.strides)
    return _planned(passes, x.shape, *layouts, is_in_place, budget, get_num_threads())


def _run_in_memory(
    passes: Passes,
    x: Array,
    y: Array,
    is_in_place: bool,
    budget: float,
    pool: WorkspacePool,
    report: Report | None,
) -> None:
    def run_real(of_input: int, of_weights: int, y: Array, report: Report | None) -> None:
        x, real = sources[of_input], tuple(each.part(of_input, of_weights) for each in passes)
        program = _program(real, x, y, is_in_place, budget)
        with pool._workspace(program.schedule.nbytes) as workspace:
            program.run({"x": address(x), "y": address(y), "workspace": workspace.address}, report)

    sources, results, weight_parts = real_parts(x), real_parts(y), max(len(passes[0].weights), 1)
    for index, part in enumerate(results):
        (a, b, _), *others = real_products(index, len(sources), weight_parts)
        run_real(a, b, part, share_of(report, index, len(results)))
        for a, b, is_negated in others:
            run_real(a, b, spare := np.empty_like(part), None)
            with np.errstate(all="ignore"):
                (np.subtract if is_negated else np.add)(part, spare, out=part)


def _choose_tile(
    terms: Terms, x: Source, y: Source, is_in_place: bool, budget: float
) -> TileEstimate:
    """A tile's cost is how often an element is read and written, in the chunks that it touches."""
    reaches = reaches_of(terms.passes)
    x_chunk, y_chunk = (
        each.strides if isinstance(each.strides, Chunks) else (1,) * len(x.shape) for each in (x, y)
    )
    # Slicing a file makes a copy, as does writing to one. In place, results wait for their turn.
    copies = (5 if is_in_place else 3) + (len(terms.each) > 1)
    element_bytes = copies * max(x.dtype.itemsize, y.dtype.itemsize)
    reads = [2 * reach + chunk - 1 for reach, chunk in zip(reaches, x_chunk)]
    writes = [chunk - 1 for chunk in y_chunk]

    def estimate(extents: Shape) -> TileEstimate:
        sides = zip(x.shape, extents, reaches)
        nbytes = element_bytes * math.prod(n + 2 * r if n < size else n for size, n, r in sides)
        cost = transfers(x.shape, extents, reads) + transfers(x.shape, extents, writes)
        return TileEstimate(extents, nbytes, cost)

    multiple = tuple(y_chunk if isinstance(y, OutOfCore) else x_chunk)
    small = min(_room(budget), _MODEST_BYTES)
    tiles = planning.smaller_with_halos(x.shape, reaches, multiple, estimate, small, is_in_place)
    return min(tiles, key=lambda tile: _rank(tile, budget))


def _room(budget: float) -> float:
    return min(max(budget * (1 - _KERNEL_SHARE), _LEAST_BYTES), default_pool()._limit_bytes)


def _rank(tile: TileEstimate, budget: float) -> tuple[float, float]:
    """Any tile that fits beats all that do not."""
    return max(tile.nbytes, _room(budget)), tile.cost * max(1, tile.nbytes / _MODEST_BYTES)


class _FilterRunner(TileRunner):
    """In place, results wait to be written in the order that `cut_axis` describes."""

    def __init__(self, terms: Terms, x: Source, y: Source, cut: int | None, budget: float) -> None:
        self._terms, self._work = terms, _TiledFilter(terms.passes, x.shape)
        self._dtypes, self._cut, self._budget = (x.dtype, y.dtype), cut, budget
        self._pool = WorkspacePool()  # of its own, so that no window can be refused
        self._waiting: list[tuple[Transfer, Array]] = []

    def transfers(self, tile: Tile) -> list[Transfer]:
        return self._work.transfers(tile)

    def copy_of(self, transfer: Transfer) -> Array:
        self._window = np.empty(shape_of(transfer.region), self._dtypes[0])
        return self._window

    def compute(self, tile: Tile) -> None:
        settings = self._work.parts(tile), self._dtypes[1], self._budget, self._pool
        y = _filter_window(self._terms, self._window, *settings)
        self._waiting.append((self.transfers(tile)[1], y))
        del self._window

    def move(self, tile: Tile, transfer: Transfer, array: Any) -> None:
        if transfer.action == "read":
            super().move(tile, transfer, array)
            return
        cut, ready = self._cut, slice(None)
        if cut is not None and transfer.region[cut].stop < self._work.shape[cut]:
            # The next tile still reads this one, and on a circular axis the last reads the first.
            ready = slice(1 if modes_of(self._work.passes)[cut] == "circular" else 0, -1)
        for write, values in self._waiting[ready]:
            move(write, array, values)
        del self._waiting[ready]


def _run_windows(
    terms: Terms,
    x: Source,
    y: Source,
    extents: Shape,
    is_in_place: bool,
    budget: float,
    report: Report | None,
) -> None:
    edges = even_edges(x.shape, extents)
    cut = planning.cut_axis(x.shape, extents, reaches_of(terms.passes)) if is_in_place else None
    if cut is not None:
        edges[cut] = edges.pop(cut)  # the innermost
    grid = Grid(_TiledFilter(terms.passes, x.shape), edges)
    _FilterRunner(terms, x, y, cut, budget).run(grid, {"x": x, "y": y}, report)
    if report:
        report(1, 1)
