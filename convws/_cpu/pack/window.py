"""Windows: which elements of an array a tile of positions needs, and where a block keeps them.

Along each axis a block holds one or more *replicas*. Element `i` of the replica with origin `o` is
the array's element `start * scale + i * step + o`. That one rule packs an input split by stride
phase, spells out the columns of im2col, and, run backwards, interleaves the phases of a transposed
convolution and folds columns back. Padding is resolved here, against the whole array, and nowhere
else.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import PADDING_MODES, Axis, DType, Epilogue, Layout, Shape
from convws._core.plan import ALIGNMENT
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel, subroutine
from convws._cpu.jit.simd import Vector, load, store, zeros
from convws._cpu.jit.structs import call, opaque, records, table_at
from convws._cpu.micro import lookahead
from convws._cpu.micro.epilogue import Constants, Finish, variant
from convws._cpu.operands import ConvOperands, residual_offset
from convws._cpu.pack.copies import (
    INTERLEAVED_STRIDES,
    Action,
    CopyJob,
    CopyList,
    CopySide,
    Row,
    Run,
    Strides,
    copy_kernel,
)
from convws._cpu.pack.grid import TaskTile, blocks

_ZEROS, _REFLECT, _REPLICATE, _CIRCULAR, _SYMMETRIC = range(len(PADDING_MODES))
_LINE, _BYTE = Vector(np.dtype(np.uint8), 64), Vector(np.dtype(np.uint8), 1)
_ROW_BYTES, _RUN_BYTES = 8 * len(Row._fields), 8 * len(Run._fields)
_GAP_BYTES = 640  # so many are cleared in the time that it takes to find and clear one short gap


class Replicas(NamedTuple):
    """How a block holds one axis, whatever the memory on either side."""

    step: int = 1
    origins: Sequence[int] = (0,)
    halo: int = 0  # elements after the last position's first
    spacing: int = 1  # elements from one position to the next

    def length(self, extent: int) -> int:
        return (extent - 1) * self.spacing + 1 + self.halo

    def elements(self, extent: int) -> int:
        return len(self.origins) * self.length(extent)


class WindowAxis(NamedTuple):
    size: int
    stride: int  # the array's stride, in bytes
    mode: int
    low: int  # elements outside [low, high) are zero under every mode
    high: int
    scale: int  # the array's elements from one start to the next
    replicas: Replicas
    pitch: int  # the block's stride, in bytes
    replica_pitch: int


class Window(NamedTuple):
    axes: Sequence[WindowAxis]
    offset: int  # bytes from the operand's address to the array
    channel_stride: int
    channel_pitch: int
    interleaved: int  # how many of the last axis's replicas the kernel interleaves at once
    joins_rows: int  # whether rows that follow one another on both sides are listed as one
    kernel: Kernel
    lister: Kernel
    epilogue: Constants
    row_bytes: int  # bytes of rows in the copy list; its runs follow them
    table_bytes: int


def window_axis(
    axis: Axis, stride: int, replicas: Replicas, pitch: int, replica_pitch: int = 0
) -> WindowAxis:
    """Return a window on the input side of `axis`."""
    low, high = (0, axis.size) if axis.mode == "zeros" else (-axis.before, axis.size + axis.after)
    return WindowAxis(
        size=axis.size,
        stride=stride,
        mode=PADDING_MODES.index(axis.mode),
        low=min(low, 0),
        high=max(high, axis.size),
        scale=replicas.step * replicas.spacing,
        replicas=replicas,
        pitch=pitch,
        replica_pitch=replica_pitch,
    )


def plain_axis(size: int, stride: int, pitch: int) -> WindowAxis:
    return WindowAxis(size, stride, _ZEROS, 0, size, 1, Replicas(), pitch, 0)


def folded(axis: WindowAxis, mode: str, start: int, size: int) -> WindowAxis:
    """Place `axis` at `start` in the padding of an axis of `size` elements."""
    replicas = axis.replicas._replace(origins=tuple(o + start for o in axis.replicas.origins))
    code, high = PADDING_MODES.index(mode), start + axis.size
    return axis._replace(size=size, mode=code, low=start, high=high, replicas=replicas)


def list_bytes(replicas: Sequence[Replicas], extents: Shape, padding: int) -> tuple[int, int]:
    """Return the most bytes of a copy list's rows, and of all of it.

    The last axis has this many elements of `padding` that are not zeros.
    """
    *outer, last = replicas
    rows = _ROW_BYTES * math.prod(map(Replicas.elements, outer, extents))
    return rows, rows + _RUN_BYTES * len(last.origins) * min(last.length(extents[-1]), padding + 1)


def joined_length(lengths: Sequence[int], strides: Shape) -> int:
    """Return the length of a run, for a window that joins rows and a block that has no gaps."""
    run = 1
    for length, stride in zip(lengths[::-1], strides[::-1], strict=True):
        if stride == run * strides[-1]:
            run *= length
    return run


def make_window(
    action: Action,
    array: Layout,
    dtype: DType,
    axes: Sequence[WindowAxis],
    extents: Shape,
    channel_pitch: int,
    *,
    is_pixels: bool = False,
    epilogue: Epilogue | None = None,
    offset: int = 0,
    joins_rows: bool = False,
) -> Window:
    """Return a window for tiles of up to `extents`. Only `array`'s channel stride is used."""
    last, step = axes[-1], axes[-1].replicas.step
    fills_rows = len(last.replicas.origins) == step and last.stride == array.dtype.itemsize
    stores_rows = action is Action.STORE and not is_pixels and fills_rows
    interleaved = step if stores_rows and step in INTERLEAVED_STRIDES else 1
    strides = Strides(array.dtype, array.strides[1], last.stride * step)
    padding = max(0, -last.low) + max(0, last.high - last.size)
    row_bytes, table_bytes = list_bytes([axis.replicas for axis in axes], extents, padding)
    return Window(
        axes=tuple(axes),
        offset=offset,
        channel_stride=array.strides[1],
        channel_pitch=channel_pitch,
        interleaved=interleaved,
        joins_rows=joins_rows and interleaved == 1,
        kernel=copy_kernel(action, strides, dtype, is_pixels, interleaved, variant(epilogue)),
        lister=list_lines(),
        epilogue=Constants.of(epilogue),
        row_bytes=row_bytes,
        table_bytes=table_bytes,
    )


@helper
def _resolve(axis: WindowAxis, element: int) -> int:
    """Return the element of the array that stands for this one, or -1 for a zero."""
    size = axis.size
    if not axis.low <= element < axis.high:
        return -1
    if 0 <= element < size:
        return element
    if axis.mode == _REPLICATE or size == 1:
        return 0 if element < 0 else size - 1
    if axis.mode == _CIRCULAR:
        return element % size
    repeats_edge = 1 if axis.mode == _SYMMETRIC else 0
    period = 2 * (size - 1 + repeats_edge)
    element %= period
    return min(element, period - repeats_edge - element)


@helper
def _length(axis: WindowAxis, extent: int) -> int:
    return (extent - 1) * axis.replicas.spacing + 1 + axis.replicas.halo


@helper
def _continues(window: Window, axis: WindowAxis, run: Run) -> bool:
    """Whether the next element of an outer axis begins where `run` ends, on both sides."""
    last = window.axes[len(window.axes) - 1]
    is_plain = axis.replicas.step == len(axis.replicas.origins) == 1
    is_next = axis.stride == run.length * last.stride * last.replicas.step
    return is_plain and is_next and axis.pitch == run.length * last.pitch


@helper
def _list_rows(window: Window, tile: TaskTile, table: int, may_join: bool) -> tuple[int, bool]:
    """Each axis, innermost first, repeats the list so far once for each of its live elements.

    If it `may_join`, the only run is listed already, and an axis that continues it lengthens it.
    """
    rows, runs = records(Row, table), records(Run, table + window.row_bytes)
    rows[0], count, is_padded = Row(0, 0), 1, False
    for a in range(len(window.axes) - 2, -1, -1):
        axis, live, first = window.axes[a], 0, Row(0, 0)
        start, origins = tile.starts[a] * axis.scale, axis.replicas.origins
        length, origin = _length(axis, tile.extents[a]), start + origins[0]
        is_inside = max(axis.low, 0) <= origin <= min(axis.high, axis.size) - length
        if may_join and is_inside and _continues(window, axis, runs[0]):
            run = runs[0]
            runs[0] = Run(run.array + origin * axis.stride, run.block, run.length * length)
            continue
        for i in range(length):
            for replica in range(len(origins)):
                element = _resolve(axis, start + i * axis.replicas.step + origins[replica])
                if element < 0:
                    is_padded = True
                    continue
                array = element * axis.stride - first.array
                block = i * axis.pitch + replica * axis.replica_pitch - first.block
                for row in range(count):
                    rows[live * count + row] = Row(rows[row].array + array, rows[row].block + block)
                if live == 0:  # these have overwritten the list that the others repeat
                    first = Row(array, block)
                live += 1
        count *= live
    return count, is_padded


@helper
def _list_runs(window: Window, tile: TaskTile, table: int) -> tuple[int, bool]:
    """A replica of the last axis is one run inside the array, and one for each padding element."""
    last, runs = len(window.axes) - 1, records(Run, table)
    axis, count, is_padded = window.axes[last], 0, False
    length = _length(axis, tile.extents[last]) * window.interleaved
    step = axis.replicas.step // window.interleaved
    for replica in range(len(axis.replicas.origins) // window.interleaved):
        origin = tile.starts[last] * axis.scale + axis.replicas.origins[replica]
        i = max(0, blocks(axis.low - origin, step))
        stop = min(length, blocks(axis.high - origin, step))
        inside = min(stop, blocks(axis.size - origin, step))
        is_padded |= i > 0 or stop < length
        while i < stop:
            element = origin + i * step
            runs[count] = run = Run(
                array=_resolve(axis, element) * axis.stride,
                block=i * axis.pitch + replica * axis.replica_pitch,
                length=inside - i if 0 <= element < axis.size else 1,
            )
            count, i = count + 1, i + run.length
    return count, is_padded


@subroutine
def list_copies(window: Window, tile: TaskTile, table: int) -> CopyList:
    runs, pads_runs = _list_runs(window, tile, table + window.row_bytes)
    rows, pads_rows = _list_rows(window, tile, table, window.joins_rows != 0 and runs == 1)
    return CopyList(table, rows, table + window.row_bytes, runs, int(pads_rows or pads_runs))


@helper
def copy(
    window: Window,
    where: CopyList,
    array: int,
    first: int,
    channels: int,
    block: int,
    residual: int = 0,
) -> None:
    """Copy `channels` channels of `array`, from the `first` on, into or out of `block`."""
    last = window.axes[len(window.axes) - 1]
    array += window.offset + first * window.channel_stride
    step = last.stride * (last.replicas.step // window.interleaved)
    request = CopyJob(
        where=where,
        channels=channels,
        array=CopySide(array, window.channel_stride, step),
        block=CopySide(block, window.channel_pitch, last.pitch),
        phase_pitch=last.replica_pitch,
        finish=Finish(window.epilogue, residual),
    )
    call(window.kernel, request)


@helper
def copy_out(
    window: Window, where: CopyList, operands: ConvOperands, first: int, channels: int, block: int
) -> None:
    """Like `copy`, into operand `y` and through the window's epilogue."""
    copy(window, where, operands.y, first, channels, block, residual_offset(operands))


@helper
def clear(address: int, nbytes: int) -> None:
    """Copies skip zero padding, so a padded block is cleared once, before its first channel."""
    stop = address + nbytes
    while address + 64 <= stop:
        store(address, zeros(_LINE))
        address = opaque(address + 64)
    for at in range(address, stop):
        store(at, zeros(_BYTE))


@helper
def clear_padding(window: Window, where: CopyList, block: int, nbytes: int) -> None:
    """Clear what a copy will skip in a block of pixels, or in one channel's, and perhaps more."""
    rows, runs, done = records(Row, where.rows), records(Run, where.runs), 0
    pitch = window.axes[len(window.axes) - 1].pitch
    has_long_runs = nbytes > _GAP_BYTES * where.row_count * where.run_count
    for i in range(where.row_count if has_long_runs else 0):
        for r in range(where.run_count):
            start = rows[i].block + runs[r].block
            if start > done:
                clear(block + done, start - done)
            done = max(done, start + runs[r].length * pitch)
    clear(block + done, nbytes - done)


@helper
def copy_bytes(source: int, target: int, nbytes: int) -> None:
    for at in range(nbytes):
        store(target + at, load(_BYTE, source + at))


@helper
def corner_inside(window: Window, tile: TaskTile) -> tuple[bool, int]:
    """Return whether a tile's window lies wholly in the array, and the offset of its corner."""
    is_inside, offset = True, window.offset
    for a in range(len(window.axes)):
        axis, origins = window.axes[a], window.axes[a].replicas.origins
        first, last = origins[0], origins[len(origins) - 1]
        start = tile.starts[a] * axis.scale
        reach = (_length(axis, tile.extents[a]) - 1) * axis.replicas.step
        is_inside &= start + min(first, last) >= 0 and start + max(first, last) + reach < axis.size
        offset += start * axis.stride
    return is_inside, offset


@helper
def list_pixels(window: Window, where: CopyList, array: int, pixel_bytes: int, table: int) -> None:
    """In place of copying pixels to a block, fill a table of that shape with their addresses."""
    rows, runs = records(Row, where.rows), records(Run, where.runs)
    last = window.axes[len(window.axes) - 1]
    stride = last.stride * last.replicas.step
    for i in range(where.row_count):
        for r in range(where.run_count):
            addresses = table_at(table + 8 * ((rows[i].block + runs[r].block) // pixel_bytes))
            first = array + window.offset + rows[i].array + runs[r].array
            for pixel in range(runs[r].length):
                addresses[pixel] = first + pixel * stride


@helper
def compact_pixels(
    window: Window, phases: int, where: CopyList, block: int, pixel_bytes: int, table: int
) -> CopyList:
    """Like `list_pixels`, for pixels copied to `block` with no gaps, so that short rows join.

    With several `phases`, the runs are those of a stride, and `window` copies them as one.
    """
    rows, runs, last = records(Row, where.rows), records(Run, where.runs), len(window.axes) - 1
    stride = window.axes[last].stride * window.axes[last].replicas.step
    length, first, offset = 0, runs[0].array, 0
    for r in range(where.run_count):
        length, first = length + runs[r].length, min(first, runs[r].array)
    for r in range(where.run_count):
        if phases > 1:
            offset = (runs[r].array - first) // stride * pixel_bytes
        for i in range(where.row_count):
            addresses = table_at(table + 8 * ((rows[i].block + runs[r].block) // pixel_bytes))
            place = block + i * length * pixel_bytes + offset
            for pixel in range(runs[r].length):
                addresses[pixel], place = place, place + phases * pixel_bytes
        runs[r] = Run(runs[r].array, offset, runs[r].length)
        offset += runs[r].length * pixel_bytes

    run_count, joined = min(where.run_count, 1) if phases > 1 else where.run_count, where.row_count
    for i in range(1, where.row_count):  # every break between rows must fall between the new ones
        if run_count != 1 or rows[i].array != rows[i - 1].array + length * stride:
            joined = math.gcd(joined, i)
    count = where.row_count // max(joined, 1)
    for i in range(count):
        rows[i] = Row(rows[i * joined].array, i * joined * length * pixel_bytes)
    if run_count == 1:
        runs[0] = Run(first, 0, joined * length)
    return CopyList(where.rows, count, where.runs, run_count, is_padded=0)


@kernel
def list_lines() -> Body:
    def list_lines(window: Window, where: CopyList, array: int, channels: int, queue: int) -> None:
        """Add what a copy touches of `array` to a `lookahead` queue, in the order of memory."""
        rows, runs, last = records(Row, where.rows), records(Run, where.runs), len(window.axes) - 1
        stride, pitch = window.axes[last].stride, window.channel_stride
        step = stride * (window.axes[last].replicas.step // window.interleaved)
        is_pixels = pitch < stride
        low, high = sys.maxsize, 0
        for r in range(where.run_count):
            low = min(low, runs[r].array)
            high = max(high, runs[r].array + (runs[r].length - 1) * step)
        high += channels * pitch if is_pixels else stride
        if low >= high:
            return
        if pitch % ALIGNMENT > 0 and not is_pixels:
            high += ALIGNMENT  # other channels start elsewhere in a line, so may reach one more
        corner, start, stop, mark = array + window.offset, 0, 0, lookahead.mark(queue)
        for i in range(where.row_count):  # rows that follow one another are one run
            if not start <= rows[i].array + low <= stop:
                lookahead.add_run(queue, corner + start, stop - start if i else 0)
                start = stop = rows[i].array + low
            stop = max(stop, rows[i].array + high)
        lookahead.add_run(queue, corner + start, stop - start)
        lookahead.repeat(queue, mark, 0 if is_pixels else channels - 1, pitch)

    return list_lines


@helper
def look_ahead(
    window: Window, where: CopyList, array: int, first: int, channels: int, queue: int
) -> None:
    if queue:
        call(window.lister, window, where, array + first * window.channel_stride, channels, queue)


@helper
def look_ahead_out(
    window: Window, where: CopyList, operands: ConvOperands, first: int, channels: int, queue: int
) -> None:
    """Queue what `copy_out` will touch."""
    for array in (operands.residual, operands.y):
        look_ahead(window, where, array, first, channels, queue if array else 0)
