"""The copy kernels, which move channels of rows between a caller's array and a block of scratch.

The array may have any dtype, strides and alignment; of a convolution's kernels, only these are
compiled for its dtype. A block holds the compute dtype, and is either *planar*, with each channel's
rows contiguous, or made of *pixels*, with each element's channels contiguous. Where the array runs
the same way the copy goes along it, and where it runs the other way, squares are transposed.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from convws._core.geometry import DType, ceil_div
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    broadcast,
    cast,
    interleave,
    load,
    load_some,
    prefetch,
    registers,
    store_some,
    transpose,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import call, local_table, opaque, records, table_address
from convws._cpu.micro.epilogue import NO_EPILOGUE, USUAL, Finish, finisher

INTERLEAVED_STRIDES = (2, 4, 8)  # the strides whose phases are interleaved in registers
STEPS = (1, 2, 3, 4)  # the strides, in elements, that vectors reach by shuffling
# Lines that are a multiple of so many bytes apart share too few cache sets to be written at once.
CROWDED_STRIDE = 1024
_LEAD_BYTES = 512  # how far ahead the lines of a transposition are fetched
_SQUARES = 8  # squares transposed on the stack before any is stored


class Action(enum.Enum):
    LOAD = "from the array"
    STORE = "to the array"
    ADD = "to what the array holds"


class Row(NamedTuple):
    """Where a row begins in the array and in the block, in bytes."""

    array: int
    block: int


class Run(NamedTuple):
    array: int
    block: int
    length: int


class CopyList(NamedTuple):
    """Every run of every row, listed once for all channels."""

    rows: int  # a table of `Row`
    row_count: int
    runs: int  # a table of `Run`
    run_count: int
    is_padded: int  # whether the copy skips elements of the block, which are zero padding


class CopySide(NamedTuple):
    """The array or the block, with its strides in bytes."""

    address: int
    channel: int
    element: int


class CopyJob(NamedTuple):
    where: CopyList
    channels: int
    array: CopySide
    block: CopySide
    phase_pitch: int  # bytes between the block's rows that interleave into one row of the array
    finish: Finish


class CopyVariant(NamedTuple):
    """What a copy kernel is compiled for."""

    action: Action
    stored: DType
    dtype: DType
    lanes: int
    step: int  # the array's stride within a vector, in elements; 0 to broadcast one
    activation: str | None = None


@functools.cache
def _array_access(variant: CopyVariant) -> tuple[Callable[..., Any], ...]:
    """Return `prepare(finish)`, `read(place, count)` and `write(prepared, place, value, count)`."""
    stored, kind = Vector(variant.stored, variant.lanes), Vector(variant.dtype, variant.lanes)
    step = max(variant.step, 1)
    repeats = variant.step == 0
    adds = variant.action is Action.ADD
    prepare, finished = finisher(kind, variant.activation, step)

    @helper
    def read(place: int, count: int) -> Lanes:
        value = broadcast(stored, place) if repeats else load_some(stored, place, count, step)
        return cast(kind, value)

    @helper
    def write(prepared: Any, place: int, value: Lanes, count: int) -> None:
        if adds:
            value = read(place, count) + value
        store_some(place, cast(stored, finished(prepared, value, place, count)), count, step)

    return prepare, read, write


@kernel
def _copy_along(variant: CopyVariant, is_pixels: bool) -> Body:
    (prepare, read, write), kind = _array_access(variant), Vector(variant.dtype, variant.lanes)
    lanes, size = variant.lanes, variant.dtype.itemsize
    loads, steps_back = variant.action is Action.LOAD, variant.action is not Action.ADD
    vector_lines = max(1, lanes * variant.step * variant.stored.itemsize // ALIGNMENT)
    lines = vector_lines if lanes > 1 and not is_pixels else 0

    @helper
    def fetch(place: int) -> None:
        """Prefetch the next channel, whose stream the hardware would detect only after a miss."""
        for line in range(lines):
            prefetch(place + line * ALIGNMENT)

    @helper
    def copy_vector(prepared: Any, array: int, block: int, count: int) -> None:
        if loads:
            store_some(block, read(array, count), count, 1)
        else:
            write(prepared, array, load_some(kind, block, count, 1), count)

    @helper
    def copy_line(
        prepared: Any, array: int, stride: int, block: int, length: int, ahead: int
    ) -> None:
        i = 0
        while i + lanes <= length:
            fetch(array + i * stride + ahead)
            copy_vector(prepared, array + i * stride, block + i * size, lanes)
            i = opaque(i + lanes)
        if i < length:
            fetch(array + i * stride + ahead)
            i = length - lanes if steps_back and i else i  # whole vectors need no mask
            copy_vector(prepared, array + i * stride, block + i * size, length - i)

    def copy_planes(copy: CopyJob) -> None:
        rows, runs = records(Row, copy.where.rows), records(Run, copy.where.runs)
        prepared, stride, row_count = prepare(copy.finish), copy.array.element, copy.where.row_count
        ahead = copy.array.channel
        for channel in range(copy.channels):
            for r in range(copy.where.run_count):
                array = copy.array.address + channel * copy.array.channel + runs[r].array
                block = copy.block.address + channel * copy.block.channel + runs[r].block
                length = runs[r].length
                if loads and length == 1:  # as each element of padding is; the mask folds away
                    for i in range(row_count):
                        copy_vector(prepared, array + rows[i].array, block + rows[i].block, 1)
                    continue
                for i in range(row_count):
                    here, there = array + rows[i].array, block + rows[i].block
                    copy_line(prepared, here, stride, there, length, ahead)

    def copy_pixels(copy: CopyJob) -> None:
        rows, runs = records(Row, copy.where.rows), records(Run, copy.where.runs)
        prepared, stride, channels = prepare(copy.finish), copy.array.channel, copy.channels
        pixel_stride, pixel_pitch = copy.array.element, copy.block.element
        is_dense = pixel_stride == channels * stride and pixel_pitch == channels * size
        for i in range(copy.where.row_count):
            for r in range(copy.where.run_count):
                array = copy.array.address + rows[i].array + runs[r].array
                block = copy.block.address + rows[i].block + runs[r].block
                count = runs[r].length
                lines, length = (1, count * channels) if is_dense else (count, channels)
                for line in range(lines):
                    here, there = array + line * pixel_stride, block + line * pixel_pitch
                    copy_line(prepared, here, stride, there, length, 0)

    return copy_pixels if is_pixels else copy_planes


class _Strip(NamedTuple):
    """Up to a vector's lanes of lines in the array, whose columns are lines of the block."""

    array: int
    stride: int  # bytes between the lines
    step: int  # bytes between the elements of a line
    lines: int
    length: int
    block: int
    pitch: int


@functools.cache
def _square_reader(kind: Vector, steps_back: bool) -> tuple[Callable[..., Any], ...]:
    """Return the parts of a transposing store that all its variants share."""
    lanes = kind.lanes

    @helper
    def last_column(strip: _Strip) -> int:
        """Whole vectors need no mask, so the last square steps back."""
        return strip.length - (lanes if steps_back and strip.length > lanes else 1)

    @helper
    def take_square(square: Any, strip: _Strip, column: int) -> None:
        block, length = strip.block + column * strip.pitch, strip.length - column
        for i in range(lanes):
            square[i] = load_some(kind, block, strip.lines, 1) if i < length else zeros(kind)
            block = opaque(block + strip.pitch)
            unroll()
        transpose(square)

    return last_column, take_square


@kernel
def _copy_across(variant: CopyVariant, is_pixels: bool, is_staged: bool) -> Body:
    (prepare, read, write), kind = _array_access(variant), Vector(variant.dtype, variant.lanes)
    lanes, loads = variant.lanes, variant.action is Action.LOAD
    span = lanes * _SQUARES
    last_column, take_square = _square_reader(kind, variant.action is not Action.ADD)

    @helper
    def load_strip(strip: _Strip, prepared: Any) -> None:
        square = registers(kind, lanes)
        for first in range(0, strip.length, lanes):
            array, length = strip.array + first * strip.step, strip.length - first
            for i in range(lanes):
                if lanes > 1:  # these are more streams than the hardware follows
                    prefetch(array + (_LEAD_BYTES if is_pixels else span * strip.stride))
                square[i] = read(array, length) if i < strip.lines else zeros(kind)
                array = opaque(array + strip.stride)
                unroll()
            transpose(square)
            block = strip.block + first * strip.pitch
            for i in range(lanes):
                if i < length:
                    store_some(block, square[i], strip.lines, 1)
                    block = opaque(block + strip.pitch)
                unroll()

    @helper
    def store_strip(strip: _Strip, prepared: Any) -> None:
        square, last = registers(kind, lanes), last_column(strip)
        for first in range(0, strip.length, lanes):
            column = min(first, last)
            take_square(square, strip, column)
            place = strip.array + column * strip.step
            for i in range(lanes):
                if i < strip.lines:
                    write(prepared, place, square[i], strip.length - column)
                    place = opaque(place + strip.stride)
                unroll()

    @helper
    def stage_strip(strip: _Strip, prepared: Any) -> None:
        """Write several vectors to each line in turn."""
        square, squares, last = registers(kind, lanes), registers(kind, span), last_column(strip)
        for start in range(0, strip.length, span):
            stop = min(start + span, strip.length)
            for first in range(start, stop, lanes):
                take_square(square, strip, min(first, last))
                for i in range(lanes):
                    squares[first - start + i] = square[i]
                    unroll()
            for i in range(min(lanes, strip.lines)):
                first = start
                while first < stop:
                    column = min(first, last)
                    place = strip.array + i * strip.stride + column * strip.step
                    write(prepared, place, squares[first - start + i], stop - column)
                    first = opaque(first + lanes)

    copy_strip = load_strip if loads else stage_strip if is_staged else store_strip

    def copy_across(copy: CopyJob) -> None:
        rows, runs = records(Row, copy.where.rows), records(Run, copy.where.runs)
        prepared, channels, x, y = prepare(copy.finish), copy.channels, copy.array, copy.block
        for c in range(0, channels if is_pixels else 1, lanes):  # the loops follow the array
            for i in range(copy.where.row_count):
                for r in range(copy.where.run_count):
                    array = x.address + c * x.channel + rows[i].array + runs[r].array
                    block = y.address + c * y.channel + rows[i].block + runs[r].block
                    n, rest = runs[r].length, channels - c
                    if is_pixels:
                        strip = _Strip(array, x.channel, x.element, rest, n, block, y.element)
                        copy_strip(strip, prepared)
                    for e in range(0, 0 if is_pixels else n, lanes):
                        at, to = array + e * x.element, block + e * y.element
                        strip = _Strip(at, x.element, x.channel, n - e, channels, to, y.channel)
                        copy_strip(strip, prepared)

    return copy_across


@kernel
def _store_phases(variant: CopyVariant, phases: int) -> Body:
    """Store planar rows of all the stride phases as one row of the array."""
    (prepare, _, write), kind = _array_access(variant), Vector(variant.dtype, variant.lanes)
    lanes, size = variant.lanes, variant.dtype.itemsize
    half, rounds = phases // 2, phases.bit_length() - 1

    def store_phases(copy: CopyJob) -> None:
        rows, run = records(Row, copy.where.rows), records(Run, copy.where.runs)[0]
        prepared, stride, phase_pitch = prepare(copy.finish), copy.array.element, copy.phase_pitch
        parts, shuffled = registers(kind, phases), registers(kind, phases)
        for channel in range(copy.channels if copy.where.run_count else 0):
            array_plane = copy.array.address + channel * copy.array.channel + run.array
            block_plane = copy.block.address + channel * copy.block.channel + run.block
            for i in range(copy.where.row_count):
                array, block = array_plane + rows[i].array, block_plane + rows[i].block
                for first in range(0, run.length, lanes * phases):
                    for p in range(phases):
                        parts[p] = load(kind, block + p * phase_pitch + first // phases * size)
                    for _ in range(rounds):  # perfect shuffles
                        for p in range(half):
                            pair = interleave(parts[p], parts[half + p], lanes)
                            shuffled[2 * p], shuffled[2 * p + 1] = pair
                        for p in range(phases):
                            parts[p] = shuffled[p]
                    for p in range(phases):
                        element = first + p * lanes
                        left = run.length - element
                        if left > 0:
                            write(prepared, array + element * stride, parts[p], left)
                        unroll()

    return store_phases


class Strides(NamedTuple):
    """An array's dtype and byte strides, as one copy walks it."""

    dtype: DType
    channel: int
    element: int

    def way(self, is_pixels: bool) -> tuple[bool, int | None]:
        """Return whether a copy transposes, and its step, which is None if no vector helps."""
        along, across = (self.channel, self.element) if is_pixels else (self.element, self.channel)
        for transposes, stride, steps in ((False, along, (0, *STEPS)), (True, across, STEPS[:2])):
            step, rest = divmod(stride, self.dtype.itemsize)
            if step in steps and not rest:
                return transposes, step
        return 0 < abs(across) < abs(along), None


def copy_kernel(
    action: Action,
    array: Strides,
    dtype: DType,
    is_pixels: bool,
    phases: int = 1,
    activation: str | None = None,
) -> Kernel:
    transposes, step = (False, 1) if phases > 1 else array.way(is_pixels)
    lanes = machine.current.lanes(dtype)
    if step is None or (step == 0 and action is not Action.LOAD):  # such an axis has one element
        lanes = step = 1
    variant = CopyVariant(action, array.dtype, dtype, lanes, step, activation)
    if phases > 1:
        return _store_phases(variant, phases)
    if not transposes:
        return _copy_along(variant, is_pixels)
    is_crowded = (array.channel if is_pixels else array.element) % CROWDED_STRIDE == 0
    is_usual = (
        action is Action.STORE
        and array.dtype == dtype
        and step == 1 < lanes
        and activation in USUAL
    )
    # Staging serves any store, and has only one copy of the epilogue to compile.
    return _copy_across(
        variant, is_pixels, action is not Action.LOAD and (is_crowded or not is_usual)
    )


def copy_cycles(array: Strides, dtype: DType, is_pixels: bool, channels: int, length: int) -> float:
    """Estimate copying one run of `length` elements of some channels."""
    costs, lanes = machine.current.costs, machine.current.lanes(dtype)
    transposes, step = array.way(is_pixels)
    if step is None:
        return costs.run + channels * length * costs.element * (2 if transposes else 1)
    if transposes:
        squares = ceil_div(channels, lanes) * ceil_div(length, lanes)
        return costs.run + squares * lanes * step * costs.transposition
    lines, length = (length, channels) if is_pixels else (channels, length)
    if is_pixels and array.element == channels * array.channel:
        lines, length = 1, lines * length
    return lines * (costs.run + ceil_div(length, lanes) * max(step, 1) * costs.copy)


class Matrix(NamedTuple):
    address: int
    pitch: int  # in bytes; the elements of a row are contiguous


def transposer(dtype: DType) -> Kernel:
    return copy_kernel(Action.LOAD, Strides(dtype, -1, dtype.itemsize), dtype, is_pixels=True)


@helper
def copy_matrix(kernel: Kernel, array: CopySide, rows: int, columns: int, block: CopySide) -> None:
    """Copy a matrix, treating each row as a channel that has a single run."""
    row, run = table_address(local_table(2)), table_address(local_table(3))
    records(Row, row)[0], records(Run, run)[0] = Row(0, 0), Run(0, 0, columns)
    call(kernel, CopyJob(CopyList(row, 1, run, 1, 0), rows, array, block, 0, NO_EPILOGUE))


@helper
def transpose_matrix(
    kernel: Kernel, source: Matrix, rows: int, columns: int, size: int, result: Matrix
) -> None:
    array = CopySide(source.address, source.pitch, size)
    copy_matrix(kernel, array, rows, columns, CopySide(result.address, size, result.pitch))
