"""The copy kernels, which move channels of rows between a caller's array and a block of scratch.

The array may have any dtype, strides and alignment; these are the only kernels that are compiled
for its dtype. A block holds the compute dtype, and is either *planar*, with each channel's rows
contiguous, or made of *pixels*, with each element's channels contiguous. Where the array runs the
same way the copy goes along it, and where it runs the other way, squares are transposed.
"""

import enum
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
from convws._cpu.micro.epilogue import UNFINISHED, Finish, finisher

WEAVES = (2, 4, 8)  # the strides whose phases are interleaved in registers
STEPS = (1, 2, 3, 4)  # the strides, in elements, that vectors reach by shuffling
_LEAD_BYTES = 512


class Action(enum.Enum):
    LOAD = "from the array"
    STORE = "to the array"
    ADD = "to what the array holds"


class Row(NamedTuple):
    """Offsets in bytes."""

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
    is_padded: int  # some elements of the block are left as they were


class Side(NamedTuple):
    """The array or the block, with its strides in bytes."""

    address: int
    channel: int
    element: int


class Copy(NamedTuple):
    where: CopyList
    channels: int
    array: Side
    block: Side
    phase_pitch: int  # between the block's rows that are woven into one of the array
    finish: Finish


class Form(NamedTuple):
    """What a copy kernel is compiled for."""

    action: Action
    stored: DType
    dtype: DType
    lanes: int
    step: int  # between the array's elements in a vector; 0 for one that is broadcast
    activation: str | None = None


def _array_access(form: Form) -> tuple[Callable[..., Any], ...]:
    """Return `prepare(finish)`, `read(place, count)` and `write(prepared, place, value, count)`."""
    stored, kind = Vector(form.stored, form.lanes), Vector(form.dtype, form.lanes)
    step = max(form.step, 1)
    repeats = form.step == 0
    adds, (prepare, finished) = form.action is Action.ADD, finisher(kind, form.activation, step)

    @helper
    def read(place: int, count: int) -> Lanes:
        return cast(
            kind, broadcast(stored, place) if repeats else load_some(stored, place, count, step)
        )

    @helper
    def write(prepared: Any, place: int, value: Lanes, count: int) -> None:
        if adds:
            value = read(place, count) + value
        store_some(place, cast(stored, finished(prepared, value, place, count)), count, step)

    return prepare, read, write


@kernel
def _copy_along(form: Form, is_pixels: bool) -> Body:
    (prepare, read, write), kind = _array_access(form), Vector(form.dtype, form.lanes)
    lanes, size = form.lanes, form.dtype.itemsize
    loads, steps_back = form.action is Action.LOAD, form.action is not Action.ADD

    lines = max(1, lanes * form.step * form.stored.itemsize // ALIGNMENT) * (
        lanes > 1 and not is_pixels
    )

    @helper
    def fetch(place: int) -> None:
        """The hardware would find the next channel's stream only when it is waited for."""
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

    def copy_planes(copy: Copy) -> None:
        rows, runs = records(Row, copy.where.rows), records(Run, copy.where.runs)
        prepared, stride, row_count = prepare(copy.finish), copy.array.element, copy.where.row_count
        ahead = copy.array.channel
        for channel in range(copy.channels):
            for r in range(copy.where.run_count):
                array = copy.array.address + channel * copy.array.channel + runs[r].array
                block = copy.block.address + channel * copy.block.channel + runs[r].block
                length = runs[r].length
                for i in range(row_count):
                    copy_line(
                        prepared,
                        array + rows[i].array,
                        stride,
                        block + rows[i].block,
                        length,
                        ahead,
                    )

    def copy_pixels(copy: Copy) -> None:
        rows, runs = records(Row, copy.where.rows), records(Run, copy.where.runs)
        prepared, stride, channels = prepare(copy.finish), copy.array.channel, copy.channels
        pixel_stride, pixel_pitch = copy.array.element, copy.block.element
        is_dense = pixel_stride == channels * stride and pixel_pitch == channels * size
        for i in range(copy.where.row_count):
            for r in range(copy.where.run_count):
                array = copy.array.address + rows[i].array + runs[r].array
                block = copy.block.address + rows[i].block + runs[r].block
                lines, length = (
                    (1, runs[r].length * channels) if is_dense else (runs[r].length, channels)
                )
                for line in range(lines):
                    copy_line(
                        prepared,
                        array + line * pixel_stride,
                        stride,
                        block + line * pixel_pitch,
                        length,
                        0,
                    )

    return copy_pixels if is_pixels else copy_planes


@kernel
def _copy_across(form: Form, is_pixels: bool) -> Body:
    (prepare, read, write), kind = _array_access(form), Vector(form.dtype, form.lanes)
    lanes, loads = form.lanes, form.action is Action.LOAD

    @helper
    def copy_square(
        prepared: Any, array: int, stride: int, lines: int, block: int, pitch: int, length: int
    ) -> None:
        """The array has `lines` lines of `length` elements, and the block their columns."""
        square = registers(kind, lanes)
        for i in range(lanes):
            if is_pixels and lanes > 1:  # so many streams at once are too many for the hardware
                prefetch(array + (0 if loads else i * stride) + _LEAD_BYTES)
            if loads:
                square[i] = read(array, length) if i < lines else zeros(kind)
                array = opaque(array + stride)
            else:
                square[i] = load_some(kind, block, lines, 1) if i < length else zeros(kind)
                block = opaque(block + pitch)
            unroll()
        transpose(square)
        for i in range(lanes):
            if loads and i < length:
                store_some(block, square[i], lines, 1)
                block = opaque(block + pitch)
            elif not loads and i < lines:
                write(prepared, array, square[i], length)
                array = opaque(array + stride)
            unroll()

    def copy_across(copy: Copy) -> None:
        rows, runs = records(Row, copy.where.rows), records(Run, copy.where.runs)
        prepared, channels = prepare(copy.finish), copy.channels
        array = Side(copy.array.address, copy.array.channel, copy.array.element)
        block = Side(copy.block.address, copy.block.channel, copy.block.element)
        sweep = lanes if is_pixels else max(channels, 1)  # the loops follow the array's memory
        for first in range(0, channels, sweep):
            for i in range(copy.where.row_count):
                for r in range(copy.where.run_count):
                    for e in range(0, runs[r].length, lanes):
                        here = array.address + rows[i].array + runs[r].array + e * array.element
                        there = block.address + rows[i].block + runs[r].block + e * block.element
                        elements = runs[r].length - e
                        for c in range(first, min(first + sweep, channels), lanes):
                            at, to = here + c * array.channel, there + c * block.channel
                            if is_pixels:
                                copy_square(
                                    prepared,
                                    at,
                                    array.channel,
                                    channels - c,
                                    to,
                                    block.element,
                                    elements,
                                )
                            else:
                                copy_square(
                                    prepared,
                                    at,
                                    array.element,
                                    elements,
                                    to,
                                    block.channel,
                                    channels - c,
                                )

    return copy_across


@kernel
def _weave(form: Form, phases: int) -> Body:
    """Store planar rows of all the stride phases as one row of the array."""
    (prepare, _, write), kind = _array_access(form), Vector(form.dtype, form.lanes)
    lanes, size = form.lanes, form.dtype.itemsize
    half, rounds = phases // 2, phases.bit_length() - 1

    def weave(copy: Copy) -> None:
        rows, run = records(Row, copy.where.rows), records(Run, copy.where.runs)[0]
        prepared, stride, phase_pitch = prepare(copy.finish), copy.array.element, copy.phase_pitch
        parts, woven = registers(kind, phases), registers(kind, phases)
        for channel in range(copy.channels if copy.where.run_count else 0):
            for i in range(copy.where.row_count):
                array = (
                    copy.array.address + channel * copy.array.channel + rows[i].array + run.array
                )
                block = (
                    copy.block.address + channel * copy.block.channel + rows[i].block + run.block
                )
                for first in range(0, run.length, lanes * phases):
                    for p in range(phases):
                        parts[p] = load(kind, block + p * phase_pitch + first // phases * size)
                    for _ in range(rounds):  # perfect shuffles
                        for p in range(half):
                            woven[2 * p], woven[2 * p + 1] = interleave(
                                parts[p], parts[half + p], lanes
                            )
                        for p in range(phases):
                            parts[p] = woven[p]
                    for p in range(phases):
                        element = first + p * lanes
                        if element < run.length:
                            write(
                                prepared, array + element * stride, parts[p], run.length - element
                            )
                        unroll()

    return weave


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
    weave: int = 1,
    activation: str | None = None,
) -> Kernel:
    transposes, step = (False, 1) if weave > 1 else array.way(is_pixels)
    if step is None or (step == 0 and action is not Action.LOAD):  # such an axis has one element
        form = Form(action, array.dtype, dtype, 1, 1, activation)
    else:
        form = Form(action, array.dtype, dtype, machine.current.lanes(dtype), step, activation)
    if weave > 1:
        return _weave(form, weave)
    return (_copy_across if transposes else _copy_along)(form, is_pixels)


def copy_cycles(array: Strides, dtype: DType, is_pixels: bool, channels: int, length: int) -> float:
    """Estimate copying one run of `length` elements of some channels."""
    costs, passes = machine.current.costs, machine.current.passes
    lanes = machine.current.lanes(dtype)
    transposes, step = array.way(is_pixels)
    if step is None:
        return costs.run + channels * length * costs.element * (1 + transposes)
    if transposes:
        squares = ceil_div(channels, lanes) * ceil_div(length, lanes)
        return costs.run + squares * lanes * step * costs.transposition * passes
    lines, length = (length, channels) if is_pixels else (channels, length)
    if is_pixels and array.element == channels * array.channel:
        lines, length = 1, lines * length
    return lines * (costs.run + ceil_div(length, lanes) * max(step, 1) * costs.copy * passes)


class Matrix(NamedTuple):
    address: int
    pitch: int  # in bytes; the elements of a row are contiguous


def transposer(dtype: DType) -> Kernel:
    return copy_kernel(Action.LOAD, Strides(dtype, -1, dtype.itemsize), dtype, is_pixels=True)


@helper
def transpose_matrix(
    kernel: Kernel, source: Matrix, rows: int, columns: int, size: int, result: Matrix
) -> None:
    """The source's rows are taken for channels, and the result's for pixels."""
    row, run = table_address(local_table(2)), table_address(local_table(3))
    records(Row, row)[0], records(Run, run)[0] = Row(0, 0), Run(0, 0, columns)
    array = Side(source.address, source.pitch, size)
    block = Side(result.address, size, result.pitch)
    call(kernel, Copy(CopyList(row, 1, run, 1, 0), rows, array, block, 0, UNFINISHED))
