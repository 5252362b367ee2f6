"""The Fourier transform of a block: two planes, real and imaginary, of `rows x columns`.

Butterflies always run down the columns, a vector of columns at a time. The last axis is reached by
transposing, and the spectrum is left transposed. A long signal is folded into rows, and multiplied
by twiddle factors between the two directions (the four-step transform).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import DType, Shape, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    broadcast,
    load,
    multiply_add,
    negative,
    splat,
    store,
)
from convws._cpu.jit.structs import call, opaque
from convws._cpu.jit.team import Operands
from convws._cpu.pack.copies import Matrix, transpose_matrix, transposer
from convws._cpu.scratch import spread

_STRIP_BYTES = 16 * 1024  # columns that go through all their stages together, in L1
SLACK_BYTES = 1024  # after each plane: the widest microkernel may read this far past it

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
    column_pitch: int  # once transposed
    plane_bytes: int  # from the real plane to the imaginary
    item_size: int
    roots: int  # how many roots of unity the table holds; the twiddle planes follow it
    twiddle_offset: int  # 0 unless the block is a folded signal

    @property
    def table_bytes(self) -> int:
        roots = round_up(2 * self.roots * self.item_size, ALIGNMENT)
        return roots + 2 * self.plane_bytes * bool(self.twiddle_offset)


class Columns(NamedTuple):
    address: int
    plane_bytes: int
    length: int
    pitch: int
    width_bytes: int
    roots: int
    root_count: int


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
    def radix_4(job: Columns, strip: int, width: int, span: int) -> None:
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
                    _write(at, plane, a)
                    _write(at + gap, plane, b)
                    _write(at + 2 * gap, plane, c)
                    _write(at + 3 * gap, plane, d)
                    at = opaque(at + vector_bytes)

    @helper
    def radix_2(job: Columns, strip: int, width: int) -> None:
        gap, plane = job.pitch, job.plane_bytes
        for row in range(0, job.length, 2):
            at = strip + row * gap
            stop = at + width
            while at < stop:
                a, b = _sum_and_difference(_read(kind, at, plane), _read(kind, at + gap, plane))
                _write(at, plane, a)
                _write(at + gap, plane, b)
                at = opaque(at + vector_bytes)

    def butterflies(job: Columns) -> None:
        stages = 0
        while job.length >> 2 * stages > 1:
            stages += 1
        width = max(2 * ALIGNMENT, _STRIP_BYTES // (2 * job.length))
        for first in range(0, job.width_bytes, width):
            strip, strip_bytes = job.address + first, min(width, job.width_bytes - first)
            for stage in range(stages):
                span = job.length >> 2 * (stage if is_forward else stages - 1 - stage)
                if span == 2:
                    radix_2(job, strip, strip_bytes)
                else:
                    radix_4(job, strip, strip_bytes, span)

    return butterflies


class Pointwise(NamedTuple):
    """result (+)= first * second / divisor, over spectra; the second may be conjugated."""

    first: int
    second: int
    result: int
    conjugates: int
    adds: int
    divisor: int


@kernel
def _multiply(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize

    def multiply(fourier: Fourier, job: Pointwise) -> None:
        plane, row_bytes = fourier.plane_bytes, fourier.rows * fourier.item_size
        scale = splat(kind, 1 / job.divisor)
        signed = negative(scale) if job.conjugates else scale
        first, second, result, adds = job.first, job.second, job.result, job.adds
        for column in range(fourier.columns):
            at = column * fourier.column_pitch
            stop = at + row_bytes
            while at < stop:
                real, imaginary = _read(kind, second + at, plane)
                value = _times(_read(kind, first + at, plane), (real * scale, imaginary * signed))
                if adds:
                    value, _ = _sum_and_difference(value, _read(kind, result + at, plane))
                _write(result + at, plane, value)
                at = opaque(at + vector_bytes)

    return multiply


@kernel
def fill_tables(dtype: DType) -> Body:
    scalar, size = Vector(dtype, 1), dtype.itemsize

    @helper
    def unit(turns: float) -> Complex:
        angle = -2 * math.pi * turns
        return splat(scalar, math.cos(angle)), splat(scalar, math.sin(angle))

    def fill_tables(fourier: Fourier, operands: Operands, index: int, slot: int) -> None:
        """The roots of unity, at operand `packed`, and a folded signal's twiddle factors."""
        roots, rows, columns = operands.packed, fourier.rows, fourier.columns
        for power in range(fourier.roots):
            _write(roots + 2 * size * power, size, unit(power / fourier.roots))
        if fourier.twiddle_offset == 0:
            return
        twiddles, plane, frequency = roots + fourier.twiddle_offset, fourier.plane_bytes, 0
        for row in range(rows):
            # Exact factors for one column in eight, and a product for the others.
            value = step = unit(frequency / (rows * columns))
            for column in range(columns):
                if column % 8 == 0:
                    value = unit(frequency * column / (rows * columns))
                else:
                    value = _times(value, step)
                _write(twiddles + column * fourier.column_pitch + row * size, plane, value)
            bit = rows >> 1  # rows come out of their transform in bit-reversed order
            while frequency & bit:
                frequency, bit = frequency ^ bit, bit >> 1
            frequency |= bit

    return fill_tables


def _matrix(size: int, lengths: Shape) -> tuple[Shape, int, int]:
    """Return a block's lengths, with a signal's folded in two, and its row and column pitches."""
    if len(lengths) == 1:
        rows = 1 << lengths[0].bit_length() // 2
        return (rows, lengths[0] // rows), lengths[0] // rows * size, spread(rows * size)
    return lengths, spread(lengths[-1] * size), spread(math.prod(lengths[:-1]) * size)


def plane_bytes(dtype: DType, lengths: Shape) -> int:
    (*outer, columns), row_pitch, column_pitch = _matrix(dtype.itemsize, lengths)
    return spread(max(math.prod(outer) * row_pitch, columns * column_pitch) + SLACK_BYTES)


def make_fourier(dtype: DType, lengths: Shape) -> Fourier:
    """`lengths` are powers of two; the last, and the product of the others, fill a vector."""
    size, lanes, is_signal = dtype.itemsize, machine.current.lanes(dtype), len(lengths) == 1
    plane = plane_bytes(dtype, lengths)
    lengths, row_pitch, column_pitch = _matrix(size, lengths)
    rows, columns = math.prod(lengths[:-1]), lengths[-1]
    return Fourier(
        forward=_butterflies(dtype, lanes, True),
        inverse=_butterflies(dtype, lanes, False),
        multiply=_multiply(dtype, lanes),
        transposer=transposer(dtype),
        lengths=lengths[:-1],
        rows=rows,
        columns=columns,
        row_pitch=row_pitch,
        column_pitch=column_pitch,
        plane_bytes=plane,
        item_size=size,
        roots=max(lengths),
        twiddle_offset=round_up(2 * max(lengths) * size, ALIGNMENT) * is_signal,
    )


@helper
def _down_rows(fourier: Fourier, kernel: Kernel, tables: int, block: int) -> None:
    """Transform along every axis but the last."""
    inner = fourier.rows
    for axis in range(len(fourier.lengths)):
        length, width = fourier.lengths[axis], fourier.columns * fourier.item_size
        inner //= length
        for line in range(fourier.rows // length):
            start = block + (line // inner * length * inner + line % inner) * fourier.row_pitch
            pitch = inner * fourier.row_pitch
            call(
                kernel,
                Columns(start, fourier.plane_bytes, length, pitch, width, tables, fourier.roots),
            )


@helper
def _along_last(fourier: Fourier, kernel: Kernel, tables: int, spectrum: int) -> None:
    length, width = fourier.columns, fourier.rows * fourier.item_size
    pitch = fourier.column_pitch
    call(
        kernel, Columns(spectrum, fourier.plane_bytes, length, pitch, width, tables, fourier.roots)
    )


@helper
def _transpose(
    fourier: Fourier, source: int, source_pitch: int, rows: int, result: int, result_pitch: int
) -> None:
    columns = fourier.rows * fourier.columns // rows
    for plane in (0, fourier.plane_bytes):
        before, after = Matrix(source + plane, source_pitch), Matrix(result + plane, result_pitch)
        transpose_matrix(fourier.transposer, before, rows, columns, fourier.item_size, after)


@helper
def to_spectrum(fourier: Fourier, tables: int, block: int, spectrum: int) -> None:
    """The block is used up."""
    _down_rows(fourier, fourier.forward, tables, block)
    _transpose(fourier, block, fourier.row_pitch, fourier.rows, spectrum, fourier.column_pitch)
    if fourier.twiddle_offset:
        twiddles = tables + fourier.twiddle_offset
        call(fourier.multiply, fourier, Pointwise(spectrum, twiddles, spectrum, 0, 0, 1))
    _along_last(fourier, fourier.forward, tables, spectrum)


@helper
def from_spectrum(fourier: Fourier, tables: int, spectrum: int, block: int) -> None:
    """Undoes `to_spectrum`, but for a factor of the block's size."""
    _along_last(fourier, fourier.inverse, tables, spectrum)
    if fourier.twiddle_offset:
        twiddles = tables + fourier.twiddle_offset
        call(fourier.multiply, fourier, Pointwise(spectrum, twiddles, spectrum, 1, 0, 1))
    _transpose(fourier, spectrum, fourier.column_pitch, fourier.columns, block, fourier.row_pitch)
    _down_rows(fourier, fourier.inverse, tables, block)
