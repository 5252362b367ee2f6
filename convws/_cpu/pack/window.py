"""Windows: which cells of an array a box of positions needs, and where a block keeps them.

Along each axis a block holds one or more *copies*. Cell `i` of the copy with origin `o` is the
array's cell `(start + i) * step + o`. That one rule stages an input split by stride phase, spells
out the columns of im2col, and, run backwards, interleaves the phases of a transposed convolution
and folds columns back. Padding is resolved here, against the whole array, and nowhere else.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import PADDING_MODES, Axis, DType, Layout, Shape
from convws._cpu.jit.compiler import Kernel, helper
from convws._cpu.jit.simd import Vector, store, zeros
from convws._cpu.jit.structs import Table, call, table_at
from convws._cpu.pack.grid import Box
from convws._cpu.pack.pixels import pixel_mover
from convws._cpu.pack.rows import WEAVES, Move, mover

_ZEROS, _REFLECT, _REPLICATE, _CIRCULAR, _SYMMETRIC = range(len(PADDING_MODES))
_LINE, _BYTE = Vector(np.dtype(np.uint8), 32), Vector(np.dtype(np.uint8), 1)


class WindowAxis(NamedTuple):
    size: int
    stride: int  # of the array, in bytes
    mode: int
    low: int  # cells outside [low, high) are zero under every mode
    high: int
    scale: int  # cells from one start to the next: `step`, unless boxes skip positions
    step: int
    origins: Sequence[int]
    halo: int  # cells beyond one for each position
    pitch: int  # of the block, in bytes
    copy_pitch: int


class Window(NamedTuple):
    axes: Sequence[WindowAxis]
    channel_stride: int
    channel_pitch: int
    weave: int  # how many of the last axis's copies the mover interleaves at once
    mover: Kernel
    row_capacity: int
    table_bytes: int


class Route(NamedTuple):
    """The rows and runs that one box moves, listed once for all its channels."""

    table: int
    rows: int
    runs: int
    is_padded: int  # some cells of the block may be left as they were


class Runs(NamedTuple):
    """A route as stretches of equal length, each gapless in both the array and the block."""

    table: int  # of each one's (array offset, block offset)
    table_pitch: int
    number: int
    cells: int
    offset: int  # to be added to those of the array


class Copies(NamedTuple):
    """The part of a `WindowAxis` that does not depend on memory."""

    step: int = 1
    origins: Sequence[int] = (0,)
    halo: int = 0


def window_axis(
    axis: Axis, mode: str, stride: int, copies: Copies, pitch: int, copy_pitch: int
) -> WindowAxis:
    """A window on the input side of `axis`."""
    low, high = (0, axis.size) if mode == "zeros" else (-axis.before, axis.size + axis.after)
    code = PADDING_MODES.index(mode)
    low, high = min(low, 0), max(high, axis.size)
    return WindowAxis(axis.size, stride, code, low, high, copies.step, *copies, pitch, copy_pitch)


def folded(slab: WindowAxis, mode: str, start: int, size: int) -> WindowAxis:
    """Place `slab` at `start` in the padding of an axis of `size` cells."""
    origins = tuple(origin + start for origin in slab.origins)
    code, high = PADDING_MODES.index(mode), start + slab.size
    return slab._replace(size=size, mode=code, low=start, high=high, origins=origins)


def make_window(
    action: str,
    array: Layout,
    dtype: DType,
    axes: Sequence[WindowAxis],
    extents: Shape,
    channel_pitch: int,
) -> Window:
    """A window for boxes of up to `extents`; `action` is "load", "store" or "add".

    "gather" and "scatter" load and store a block that has its channels last.
    """
    *outer, last = axes
    fills_rows = len(last.origins) == last.step and last.stride == array.dtype.itemsize
    weave = last.step if action == "store" and fills_rows and last.step in WEAVES else 1
    rows = math.prod(len(a.origins) * (e + a.halo) for a, e in zip(outer, extents, strict=False))
    padding = max(0, -last.low) + max(0, last.high - last.size)
    runs = len(last.origins) * min(extents[-1] + last.halo, padding + 1)
    cell_stride = last.stride * last.step
    if action in ("gather", "scatter"):
        kernel = pixel_mover(action, array.dtype, dtype, cell_stride, array.strides[1])
    else:
        kernel = mover(action, array.dtype, dtype, cell_stride, weave)
    table_bytes = 8 * (2 * rows + 3 * runs)
    return Window(tuple(axes), array.strides[1], channel_pitch, weave, kernel, rows, table_bytes)


@helper
def _resolve(axis: WindowAxis, cell: int) -> int:
    """The cell of the array that stands for `cell`, or -1 for a zero."""
    size = axis.size
    if not axis.low <= cell < axis.high:
        return -1
    if 0 <= cell < size:
        return cell
    if axis.mode == _REPLICATE or size == 1:
        return 0 if cell < 0 else size - 1
    if axis.mode == _CIRCULAR:
        return cell % size
    repeats_edge = int(axis.mode == _SYMMETRIC)
    period = 2 * (size - 1 + repeats_edge)
    cell %= period
    return min(cell, period - repeats_edge - cell)


@helper
def _list_rows(window: Window, box: Box, table: Table) -> tuple[int, bool]:
    """Each axis, innermost first, repeats the list so far once for each of its live cells."""
    table[0] = table[1] = 0
    rows, is_padded = 1, False
    for a in range(len(window.axes) - 2, -1, -1):
        axis, live = window.axes[a], 0
        start, array_base, block_base = box.starts[a] * axis.scale, 0, 0
        for i in range(box.extents[a] + axis.halo):
            for copy in range(len(axis.origins)):
                cell = _resolve(axis, start + i * axis.step + axis.origins[copy])
                if cell < 0:
                    is_padded = True
                    continue
                array_shift = cell * axis.stride - array_base
                block_shift = i * axis.pitch + copy * axis.copy_pitch - block_base
                for row in range(rows):
                    table[2 * (live * rows + row)] = table[2 * row] + array_shift
                    table[2 * (live * rows + row) + 1] = table[2 * row + 1] + block_shift
                if live == 0:
                    array_base, block_base = array_shift, block_shift
                live += 1
        rows *= live
    return rows, is_padded


@helper
def _list_runs(window: Window, box: Box, table: Table) -> tuple[int, bool]:
    """Each copy of the last axis is one run inside the array, and one for each padding cell."""
    last = len(window.axes) - 1
    axis, runs, is_padded = window.axes[last], 0, False
    cells, step = (box.extents[last] + axis.halo) * window.weave, axis.step // window.weave
    for copy in range(len(axis.origins) // window.weave):
        origin = box.starts[last] * axis.scale + axis.origins[copy]
        i = max(0, -((origin - axis.low) // step))
        stop = min(cells, -((origin - axis.high) // step))
        inside = min(stop, -((origin - axis.size) // step))
        is_padded |= i > 0 or stop < cells
        while i < stop:
            cell = origin + i * step
            length = inside - i if 0 <= cell < axis.size else 1
            table[3 * runs] = _resolve(axis, cell) * axis.stride
            table[3 * runs + 1] = i * axis.pitch + copy * axis.copy_pitch
            table[3 * runs + 2] = length
            runs += 1
            i += length
    return runs, is_padded


@helper
def plot_route(window: Window, box: Box, table: int) -> Route:
    rows, pads_rows = _list_rows(window, box, table_at(table))
    runs, pads_runs = _list_runs(window, box, table_at(table + 16 * window.row_capacity))
    return Route(table, rows, runs, int(pads_rows or pads_runs))


@helper
def move(window: Window, route: Route, array: int, first: int, channels: int, block: int) -> None:
    """Move `channels` channels of `array`, from the `first` on, into or out of `block`."""
    last = window.axes[len(window.axes) - 1]
    request = Move(
        route.table,
        route.rows,
        route.table + 16 * window.row_capacity,
        route.runs,
        channels,
        array + first * window.channel_stride,
        block,
        window.channel_stride,
        window.channel_pitch,
        last.stride * (last.step // window.weave),
        last.pitch,
        last.copy_pitch,
    )
    call(window.mover, request)


@helper
def clear(address: int, nbytes: int) -> None:
    """Moves skip zero padding, so a padded block is cleared once, before its first channel."""
    whole = nbytes - nbytes % 32
    for offset in range(0, whole, 32):
        store(address + offset, zeros(_LINE))
    for offset in range(whole, nbytes):
        store(address + offset, zeros(_BYTE))


@helper
def first_cell(window: Window, route: Route, array: int, channel: int) -> int:
    rows, runs = table_at(route.table), table_at(route.table + 16 * window.row_capacity)
    return int(array + channel * window.channel_stride + rows[0] + runs[0])


@helper
def join_rows(window: Window, route: Route) -> Runs:
    """Of a route whose rows are one contiguous run each."""
    rows, run = table_at(route.table), table_at(route.table + 16 * window.row_capacity)
    row_bytes, joined = run[2] * window.axes[len(window.axes) - 1].pitch, 1
    while joined < route.rows and (
        rows[2 * joined] - rows[0] == rows[2 * joined + 1] - rows[1] == joined * row_bytes
    ):
        joined += 1
    return Runs(route.table, 16 * joined, route.rows // joined, joined * run[2], run[0])
