"""The Fourier transform of a block: two planes, real and imaginary, of `rows x columns`.

Butterflies always run down the columns, a vector of columns at a time. The last axis is reached by
transposing, and the spectrum is left transposed. A long signal is folded into rows, and multiplied
by twiddle factors between the two directions (the four-step transform).

The transform works in place. The values lie one strip of rows into their plane, and each strip is
transposed into the room that the one before it has left, so the spectrum is dense.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convws._core.geometry import DType, Shape, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    broadcast,
    lane_total,
    larger,
    largest_lane,
    least_lane,
    load,
    multiply_add,
    negative,
    registers,
    smaller,
    splat,
    store,
    zeros,
)
from convws._cpu.jit.structs import call, local_table, opaque, records, table_address
from convws._cpu.operands import (
    ConvOperands,
)
from convws._cpu.pack.copies import Matrix, transpose_matrix, transposer
from convws._cpu.scratch import spread

_STRIP_BYTES = 16 * 1024  # columns that go through all their stages together, in L1
_SLACK_BYTES = 2 * ALIGNMENT  # after each plane, for vectors that overhang it, and for a note

Complex = tuple[Lanes, Lanes]


class Fourier(NamedTuple):
    forward: Kernel
    inverse: Kernel
    multiply: Kernel
    transposer: Kernel
    lengths: Sequence[int]  # of the axes that make up the rows
    rows: int
    columns: int
    row_pitch: int
    strip_rows: int
    plane_bytes: int  # from the real plane to the imaginary
    item_size: int
    roots: int  # how many roots of unity the table holds; the twiddle planes follow it
    twiddle_offset: int  # 0 unless the block is a folded signal


class Extremes(NamedTuple):
    """The least and the largest magnitude in a block."""

    least: float
    largest: float


class Columns(NamedTuple):
    address: int
    plane_bytes: int
    length: int
    pitch: int
    width_bytes: int
    roots: int
    root_count: int
    extremes: int  # the address of those that take in an inverse's results, or 0


@helper
def _times(a: Complex, b: Complex) -> Complex:
    return multiply_add(a[0], b[0], negative(a[1] * b[1])), multiply_add(a[0], b[1], a[1] * b[0])


@helper
def _sum_and_difference(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


@helper
def _read(kind: Vector, address: int, plane_bytes: int) -> Complex:
    return load(kind, address), load(kind, address + plane_bytes)


@helper
def _write(address: int, plane_bytes: int, value: Complex) -> None:
    store(address, value[0])
    store(address + plane_bytes, value[1])


@helper
def _split(
    a: Complex, b: Complex, c: Complex, d: Complex, roots: Sequence[Complex]
) -> Sequence[Complex]:
    """Decimation in frequency: two radix-2 stages in one."""
    even, odd = _sum_and_difference(a, c)
    other_even, other_odd = _sum_and_difference(b, d)
    a, b = _sum_and_difference(even, other_even)
    c, d = _sum_and_difference(odd, (other_odd[1], negative(other_odd[0])))
    return a, _times(b, roots[1]), _times(c, roots[0]), _times(d, roots[2])


@helper
def _join(
    a: Complex, b: Complex, c: Complex, d: Complex, roots: Sequence[Complex]
) -> Sequence[Complex]:
    """Undoes `_split`, given the conjugate roots, but for a factor of 4."""
    even, other_even = _sum_and_difference(a, _times(b, roots[1]))
    odd, other_odd = _sum_and_difference(_times(c, roots[0]), _times(d, roots[2]))
    a, c = _sum_and_difference(even, odd)
    b, d = _sum_and_difference(other_even, (negative(other_odd[1]), other_odd[0]))
    return a, b, c, d


@kernel
def _butterflies(dtype: DType, lanes: int, is_forward: bool) -> Body:
    kind, size, vector_bytes = Vector(dtype, lanes), dtype.itemsize, lanes * dtype.itemsize
    butterfly = _split if is_forward else _join

    @helper
    def root(job: Columns, power: int) -> Complex:
        address = job.roots + 2 * size * power
        sine = broadcast(kind, address + size)
        return broadcast(kind, address), sine if is_forward else negative(sine)

    @helper
    def write(at: int, plane: int, value: Complex, ends: Any, measures: bool) -> None:
        _write(at, plane, value)
        if measures:
            real, imaginary = absolute(value[0]), absolute(value[1])
            ends[0] = smaller(ends[0], smaller(real, imaginary))
            ends[1] = larger(ends[1], larger(real, imaginary))

    @helper
    def radix_4(job: Columns, strip: int, width: int, span: int, ends: Any, measures: bool) -> None:
        gap, plane, step = span // 4 * job.pitch, job.plane_bytes, job.root_count // span
        for j in range(span // 4):
            roots = root(job, j * step), root(job, 2 * j * step), root(job, 3 * j * step)
            for row in range(j, job.length, span):
                at = strip + row * job.pitch
                stop = at + width
                while at < stop:
                    a, b = _read(kind, at, plane), _read(kind, at + gap, plane)
                    c, d = _read(kind, at + 2 * gap, plane), _read(kind, at + 3 * gap, plane)
                    a, b, c, d = butterfly(a, b, c, d, roots)
                    write(at, plane, a, ends, measures)
                    write(at + gap, plane, b, ends, measures)
                    write(at + 2 * gap, plane, c, ends, measures)
                    write(at + 3 * gap, plane, d, ends, measures)
                    at = opaque(at + vector_bytes)

    @helper
    def radix_2(job: Columns, strip: int, width: int, ends: Any, measures: bool) -> None:
        gap, plane = job.pitch, job.plane_bytes
        for row in range(0, job.length, 2):
            at = strip + row * gap
            stop = at + width
            while at < stop:
                a, b = _sum_and_difference(_read(kind, at, plane), _read(kind, at + gap, plane))
                write(at, plane, a, ends, measures)
                write(at + gap, plane, b, ends, measures)
                at = opaque(at + vector_bytes)

    @helper
    def run_stage(job: Columns, at: int, width: int, span: int, ends: Any, measures: bool) -> None:
        if span == 2:
            radix_2(job, at, width, ends, measures)
        else:
            radix_4(job, at, width, span, ends, measures)

    def butterflies(job: Columns) -> None:
        stages, ends = 0, registers(kind, 2)
        ends[0], ends[1] = splat(kind, math.inf), zeros(kind)
        while job.length >> 2 * stages > 1:
            stages += 1
        width = max(2 * ALIGNMENT, _STRIP_BYTES // (2 * job.length))
        for first in range(0, job.width_bytes, width):
            strip, strip_bytes = job.address + first, min(width, job.width_bytes - first)
            for stage in range(stages):
                span = job.length >> 2 * (stage if is_forward else stages - 1 - stage)
                if not is_forward and job.extremes and span == job.length:
                    run_stage(job, strip, strip_bytes, span, ends, True)
                else:
                    run_stage(job, strip, strip_bytes, span, ends, False)
        if not is_forward and job.extremes:
            found = records(Extremes, job.extremes)
            least, largest = least_lane(ends[0]), largest_lane(ends[1])
            found[0] = Extremes(min(found[0].least, least), max(found[0].largest, largest))

    return butterflies


class Pointwise(NamedTuple):
    """result (+)= first * second / divisor, over spectra; the second may be conjugated."""

    first: int
    second: int
    result: int
    conjugates: int
    addend: int  # the address of an `Addend`, or 0 to overwrite the result
    divisor: int
    nbytes: int  # of each plane


class Addend(NamedTuple):
    """The norm of what a product was added to, measured in a unit in which no square overflows."""

    unit: float
    norm: float


@kernel
def _multiply(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    tiny = float(np.finfo(dtype).tiny)

    def multiply(fourier: Fourier, job: Pointwise) -> None:
        plane, scale = fourier.plane_bytes, splat(kind, 1 / job.divisor)
        sign = splat(kind, -1.0 if job.conjugates else 1.0)
        first, second, result, addend = job.first, job.second, job.result, job.addend
        unit = max(records(Addend, addend)[0].unit, tiny) if addend else 1.0
        at, stop, squares, to_unit = 0, job.nbytes, zeros(kind), splat(kind, 1 / unit)
        while at < stop:
            real, imaginary = _read(kind, second + at, plane)
            real, imaginary = _times(_read(kind, first + at, plane), (real, imaginary * sign))
            old = zeros(kind), zeros(kind)
            if addend:
                old = _read(kind, result + at, plane)
                one, other = old[0] * to_unit, old[1] * to_unit
                squares = squares + multiply_add(one, one, other * other)
            value = multiply_add(real, scale, old[0]), multiply_add(imaginary, scale, old[1])
            _write(result + at, plane, value)
            at = opaque(at + vector_bytes)
        if addend:
            records(Addend, addend)[0] = Addend(unit, unit * math.sqrt(lane_total(squares)))

    return multiply


@kernel
def fill_tables(dtype: DType) -> Body:
    scalar, size = Vector(dtype, 1), dtype.itemsize

    @helper
    def list_roots(table: int, count: int, order: int) -> None:
        for power in range(count):
            angle = -2 * math.pi * power / order
            root = splat(scalar, math.cos(angle)), splat(scalar, math.sin(angle))
            _write(table + 2 * size * power, size, root)

    def fill_tables(fourier: Fourier, operands: ConvOperands, index: int, slot: int) -> None:
        """The roots of unity, at operand `packed`, and a folded signal's twiddle factors."""
        coarse, rows, columns = operands.packed, fourier.rows, fourier.columns
        list_roots(coarse, fourier.roots, fourier.roots)
        if fourier.twiddle_offset == 0:
            return
        fine, height = coarse + 2 * size * rows, fourier.strip_rows
        list_roots(fine, columns, rows * columns)
        frequency = 0
        for row in range(rows):
            corner = (row - row % height) * columns + row % height
            place, whole, rest = coarse + fourier.twiddle_offset + corner * size, 0, 0
            turns, shift = divmod(frequency, columns)
            for _ in range(columns):  # the root to the power `whole * columns + rest`
                first = _read(scalar, coarse + 2 * size * whole, size)
                second = _read(scalar, fine + 2 * size * rest, size)
                _write(place, fourier.plane_bytes, _times(first, second))
                carry = int(rest + shift >= columns)
                whole, rest = whole + turns + carry, rest + shift - carry * columns
                place += height * size
            bit = rows >> 1  # rows come out of their transform in bit-reversed order
            while frequency & bit:
                frequency, bit = frequency ^ bit, bit >> 1
            frequency |= bit

    return fill_tables


class Plane:
    """How a block of some `lengths` lies in memory. They are powers of two, and `is_whole`."""

    def __init__(self, dtype: DType, lengths: Shape) -> None:
        size, (*outer, columns) = dtype.itemsize, lengths
        is_signal = math.prod(outer) == 1
        row_pitch = spread(columns * size)
        self.pitches = (*(row_pitch * math.prod(outer[a + 1 :]) for a in range(len(outer))), size)
        if is_signal:
            outer = [1 << columns.bit_length() // 2]
            columns //= outer[0]
            row_pitch = columns * size
        self.lengths, self.rows = tuple(n for n in outer if n > 1), math.prod(outer)
        self.columns, self.row_pitch, self.roots = columns, row_pitch, max(*outer, columns)
        self.strip_rows = min(self.rows, max(2 * ALIGNMENT, _STRIP_BYTES // (2 * columns)) // size)
        self.nbytes = spread((self.strip_rows + self.rows) * row_pitch + _SLACK_BYTES)
        roots_bytes = round_up(2 * (self.roots + columns * is_signal) * size, ALIGNMENT)
        self.twiddle_offset = roots_bytes * is_signal
        self.table_bytes = roots_bytes + 2 * self.nbytes * is_signal

    @staticmethod
    def is_whole(dtype: DType, lengths: Shape) -> bool:
        """Whether its rows are whole cache lines, and so are its columns once transposed."""
        line, rows = ALIGNMENT // dtype.itemsize, math.prod(lengths[:-1])
        return lengths[-1] >= line * line if rows == 1 else min(rows, lengths[-1]) >= line


def make_fourier(dtype: DType, plane: Plane) -> Fourier:
    lanes = machine.current.lanes(dtype)
    return Fourier(
        forward=_butterflies(dtype, lanes, True),
        inverse=_butterflies(dtype, lanes, False),
        multiply=_multiply(dtype, lanes),
        transposer=transposer(dtype),
        lengths=plane.lengths,
        rows=plane.rows,
        columns=plane.columns,
        row_pitch=plane.row_pitch,
        strip_rows=plane.strip_rows,
        plane_bytes=plane.nbytes,
        item_size=dtype.itemsize,
        roots=plane.roots,
        twiddle_offset=plane.twiddle_offset,
    )


@helper
def values_of(fourier: Fourier, block: int) -> int:
    """Return the address of a block's first value, before the transform or after its inverse."""
    return block + fourier.strip_rows * fourier.row_pitch


@helper
def note_of(fourier: Fourier, block: int) -> int:
    """Return the address of a cache line in the block that no transform touches."""
    return block + 2 * fourier.plane_bytes - ALIGNMENT


@helper
def _down_rows(fourier: Fourier, kernel: Kernel, tables: int, values: int, extremes: int) -> None:
    """Transform along every axis but the last."""
    inner, plane, roots = fourier.rows, fourier.plane_bytes, fourier.roots
    for axis in range(len(fourier.lengths)):
        length, width = fourier.lengths[axis], fourier.columns * fourier.item_size
        inner //= length
        for line in range(fourier.rows // length):
            start = values + (line // inner * length * inner + line % inner) * fourier.row_pitch
            pitch = inner * fourier.row_pitch
            final = extremes if inner == 1 else 0
            call(kernel, Columns(start, plane, length, pitch, width, tables, roots, final))


@helper
def _along_last(fourier: Fourier, kernel: Kernel, tables: int, strip: Matrix) -> None:
    (address, pitch), plane = strip, fourier.plane_bytes
    call(kernel, Columns(address, plane, fourier.columns, pitch, pitch, tables, fourier.roots, 0))


@helper
def _strip(fourier: Fourier, block: int, row: int) -> tuple[Matrix, Matrix]:
    """Return where the strip that begins at a row lies among the values, and in the spectrum."""
    size, pitch = fourier.item_size, fourier.row_pitch
    values = Matrix(values_of(fourier, block) + row * pitch, pitch)
    return values, Matrix(block + row * fourier.columns * size, fourier.strip_rows * size)


@helper
def _transpose(fourier: Fourier, source: Matrix, rows: int, result: Matrix) -> None:
    columns = fourier.strip_rows * fourier.columns // rows
    for plane in (0, fourier.plane_bytes):
        before = Matrix(source.address + plane, source.pitch)
        after = Matrix(result.address + plane, result.pitch)
        transpose_matrix(fourier.transposer, before, rows, columns, fourier.item_size, after)


@helper
def _twiddle(fourier: Fourier, tables: int, block: int, strip: Matrix, conjugates: int) -> None:
    if fourier.twiddle_offset:
        at, nbytes = strip.address, fourier.columns * strip.pitch
        twiddles = tables + fourier.twiddle_offset + at - block
        call(fourier.multiply, fourier, Pointwise(at, twiddles, at, conjugates, 0, 1, nbytes))


@helper
def to_spectrum(fourier: Fourier, tables: int, block: int) -> None:
    _down_rows(fourier, fourier.forward, tables, values_of(fourier, block), 0)
    for row in range(0, fourier.rows, fourier.strip_rows):
        values, spectrum = _strip(fourier, block, row)
        _transpose(fourier, values, fourier.strip_rows, spectrum)
        _twiddle(fourier, tables, block, spectrum, 0)
        _along_last(fourier, fourier.forward, tables, spectrum)


@helper
def from_spectrum(fourier: Fourier, tables: int, block: int, measures: bool) -> Extremes:
    """Undoes `to_spectrum`, but for a factor of the block's size. The last stage may measure."""
    found = table_address(local_table(2))
    records(Extremes, found)[0] = Extremes(math.inf, 0.0)
    for row in range(fourier.rows - fourier.strip_rows, -1, -fourier.strip_rows):
        values, spectrum = _strip(fourier, block, row)
        _along_last(fourier, fourier.inverse, tables, spectrum)
        _twiddle(fourier, tables, block, spectrum, 1)
        _transpose(fourier, spectrum, fourier.columns, values)
    _down_rows(fourier, fourier.inverse, tables, values_of(fourier, block), found * measures)
    return records(Extremes, found)[0]  # type: ignore[no-any-return]
