"""Running a filter on any arrays: in memory, in files, or lazily.

A window of a file or of a Dask array is filtered as if it were the whole, and its halo is dropped.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convws._arrays.out_of_core import OutOfCore
from convws._arrays.sources import as_array
from convws._core.arrays import Array, Chunks, address, real_parts
from convws._core.filters import (
    Passes,
    TileChoice,
    cheapest_tile,
    cut_axis,
    modes_of,
    reaches_of,
)
from convws._core.geometry import DType, Layout, Shape
from convws._core.plan import MIB, format_bytes
from convws._core.regions import (
    Region,
    gather,
    overlap,
    runs_of,
    shape_of,
    shifted,
    slices,
    tiles_of,
    whole,
)
from convws._core.threads import get_num_threads, sharing_cores
from convws._cpu.filters import planning
from convws._cpu.program import Program
from convws._memory import WorkspaceError
from convws._memory.pool import WorkspacePool, default_pool

Source = Array | OutOfCore

_KERNEL_SHARE = 0.25  # of the budget, beside the windows
_LEAST_BYTES = MIB // 4  # smaller windows are all overhead
_MODEST_BYTES = 64 * MIB  # Ctrl-C waits for a window to be read


def run(passes: Passes, x: Source, y: Source, is_in_place: bool, budget: float) -> None:
    """Unless `x` and `y` are one array, they share no memory."""
    budget = min(budget, limit := default_pool()._limit_bytes)
    if 0 in x.shape:
        return
    if not passes:
        element_bytes = x.dtype.itemsize + y.dtype.itemsize
        most = max(min(budget, _MODEST_BYTES), _LEAST_BYTES) // element_bytes
        for part in runs_of(whole(x.shape), int(most)) if x.shape else [()]:
            y[slices(part)] = x[slices(part)]
        return
    steps = _steps(passes, x, y, is_in_place, budget)
    if (nbytes := max(nbytes for nbytes, _ in steps)) > limit:
        raise WorkspaceError(
            f"this filter needs a workspace of at least {format_bytes(nbytes)}, above the pool's "
            f"limit_mb of {limit / MIB:g}; raise the limit"
        )
    for _, step in steps:
        step()


def _steps(
    passes: Passes, x: Source, y: Source, is_in_place: bool, budget: float
) -> list[tuple[int, Callable[[], None]]]:
    """Return what to run, each with its bytes, so that none is refused after another has run."""
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and not _needs_spare(passes, x):
        first = tuple(each.part(0, 0) for each in passes), x.real, y.real, is_in_place, budget
        step = functools.partial(_run_in_memory, passes, x, y, is_in_place, budget, default_pool())
        return [(_program(*first).schedule.nbytes, step)]
    tile = _choose_tile(passes, x, y, is_in_place, budget)
    if len(passes) > 1:  # wide halos on every axis may cost more than rewriting the output
        alone = _choose_tile(passes[:1], x, y, is_in_place, budget)
        if (alone.excess, alone.cost * len(passes)) < tile[:2]:
            later = _steps(passes[1:], y, y, True, budget)
            return _steps(passes[:1], x, y, is_in_place, budget) + later
    share = budget * _KERNEL_SHARE
    step = functools.partial(_run_windows, passes, x, y, tile.extents, is_in_place, share)
    return [(tile.nbytes, step)]


def run_lazily(passes: Passes, x: Any, dtype: DType, budget: float) -> Any:
    if not passes or not x.size:
        return x.astype(dtype)
    reaches = reaches_of(passes)
    x = x.rechunk({axis: -1 for axis, reach in enumerate(reaches) if 2 * reach >= x.shape[axis]})
    return x.map_overlap(
        functools.partial(_filter_chunk, passes, dtype, budget),
        depth=tuple(reach * (count > 1) for reach, count in zip(reaches, x.numblocks)),
        boundary=tuple("periodic" if mode == "circular" else "none" for mode in modes_of(passes)),
        dtype=dtype,
        meta=np.empty((0,) * x.ndim, dtype),
    )


def _filter_chunk(passes: Passes, dtype: DType, budget: float, chunk: Any) -> Array:
    y = np.empty(chunk.shape, dtype)
    with sharing_cores():
        run(passes, as_array("input", chunk), y, False, budget)
    return y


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
    passes: Passes, x: Array, y: Array, is_in_place: bool, budget: float, pool: WorkspacePool
) -> None:
    def run_real(passes: Passes, x: Array, y: Array) -> None:
        program = _program(passes, x, y, is_in_place, budget)
        with pool._workspace(program.schedule.nbytes) as workspace:
            program.run({"x": address(x), "y": address(y), "workspace": workspace.address})

    for index, part in enumerate(real_parts(y)):
        terms = [
            (tuple(each.part(a, a ^ index) for each in passes), source)
            for a, source in enumerate(real_parts(x))
            if a == index or len(passes[0].weights) > 1
        ]
        run_real(*terms[0], part)
        for second in terms[1:]:
            run_real(*second, spare := np.empty_like(part))
            with np.errstate(all="ignore"):
                (np.add if index else np.subtract)(part, spare, out=part)


def _choose_tile(
    passes: Passes, x: Source, y: Source, is_in_place: bool, budget: float
) -> TileChoice:
    """A tile's cost is how often an element is read and written, in the chunks that it touches."""
    reaches = reaches_of(passes)
    x_chunk, y_chunk = (
        each.strides if isinstance(each.strides, Chunks) else (1,) * len(x.shape) for each in (x, y)
    )
    room = min(max(budget * (1 - _KERNEL_SHARE), _LEAST_BYTES), default_pool()._limit_bytes)
    # Slicing a file makes a copy, as does writing to one. In place, results wait for their turn.
    element_bytes = (3 + 2 * is_in_place) * max(x.dtype.itemsize, y.dtype.itemsize)

    def estimate(extents: Shape) -> TileChoice:
        reads, writes, nbytes = 1.0, 1.0, element_bytes
        for size, extent, reach, read, written in zip(x.shape, extents, reaches, x_chunk, y_chunk):
            is_cut = extent < size
            nbytes *= extent + 2 * reach * is_cut
            reads *= 1 + is_cut * (2 * reach + read - 1) / extent
            writes *= 1 + is_cut * (written - 1) / extent
        excess = max(0, nbytes - room)
        return TileChoice(
            excess, (reads + writes) * max(1, nbytes / _MODEST_BYTES), nbytes, extents
        )

    steps = tuple(y_chunk if isinstance(y, OutOfCore) else x_chunk)
    return cheapest_tile(x.shape, reaches, steps, estimate, min(room, _MODEST_BYTES), is_in_place)


def _run_windows(
    passes: Passes, x: Source, y: Source, extents: Shape, is_in_place: bool, budget: float
) -> None:
    """In place, tiles are written in the order that `cheapest_tile` asks for."""
    pool = WorkspacePool()  # of its own, so that no window can be refused
    array, reaches, modes = whole(x.shape), reaches_of(passes), modes_of(passes)
    cut = cut_axis(x.shape, extents, reaches) if is_in_place else None
    held = cut is not None and modes[cut] == "circular"

    def filtered(tile: Region) -> Array:
        wide = tuple(range(at.start - reach, at.stop + reach) for at, reach in zip(tile, reaches))
        window = tuple(
            around if mode == "circular" and at != axis else inside
            for at, axis, around, inside, mode in zip(
                tile, array, wide, overlap(wide, array), modes
            )
        )
        source = np.empty(shape_of(window), x.dtype)
        gather(x, window, modes, source)
        _run_in_memory(
            passes, source, result := np.empty(source.shape, y.dtype), False, budget, pool
        )
        return result[slices(shifted(tile, window))]

    for line in tiles_of(array, [x.shape[a] if a == cut else e for a, e in enumerate(extents)]):
        waiting: list[tuple[Region, Array]] = []
        for tile in tiles_of(line, extents):
            waiting.append((tile, filtered(tile)))
            if len(waiting) > held + (cut is not None):
                _write(y, *waiting.pop(held))
        while waiting:
            _write(y, *waiting.pop())


def _write(y: Source, tile: Region, values: Array) -> None:
    y[slices(tile)] = values
