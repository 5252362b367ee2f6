"""The Fourier transform of a block of real values, in place.

The block's first half is taken for the real plane and its second half for the imaginary one, each
of `rows x columns`. Along the axis that this halves, to length n, a sequence is a polynomial modulo
`t**n - i` (the right-angle convolution), and along the others modulo `t**n - 1`. So a product of
spectra is a circular correlation, except that what wraps around the first axis changes its sign.

A stage of radix r splits each remainder modulo `t**n - c` into r remainders, modulo
`t**(n / r) - d` for each r-th root d of c. The spectrum stays in the order that this leaves.

Butterflies always run down the columns, a vector of columns at a time. The last axis is reached by
transposing a strip of rows, and the spectrum is left in transposed strips. A long signal is folded
into rows, and multiplied by twiddle factors between the two directions (the four-step transform).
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
    larger,
    largest_lane,
    least_lane,
    linear_map,
    load,
    multiply_add,
    negative,
    registers,
    smaller,
    splat,
    store,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import call, local_table, opaque, records, table_address
from convws._cpu.jit.team import is_halted
from convws._cpu.operands import ConvOperands
from convws._cpu.pack.copies import Matrix, transpose_matrix, transposer
from convws._cpu.scratch import spread

RADICES = (4, 2, 3, 5)  # in the order of their stages
_STRIP_BYTES = 16 * 1024  # of the rows that are transposed together, to stay in L1
# Columns this wide go through all their stages together. Narrower ones would crowd into a few cache
# sets where the pitch is a power of two.
_COLUMN_BYTES = 1024
_LINE = Vector(np.dtype(np.uint8), ALIGNMENT)

Complex = tuple[Lanes, Lanes]


class RadixStage(NamedTuple):
    forward: Kernel
    inverse: Kernel
    radix: int
    groups: int  # the remainders that it splits
    roots: int  # the offset of its table, which has `radix - 1` roots for each group


class AxisTransform(NamedTuple):
    length: int
    stages: Sequence[RadixStage]


class Fourier(NamedTuple):
    """A block is its two planes, then two planes for one transposed strip, then a spare line."""

    outer: Sequence[AxisTransform]  # the axes that make up the rows
    last: AxisTransform
    transform: Kernel
    multiply: Kernel
    transposer: Kernel
    rows: int  # of one plane
    columns: int
    row_pitch: int
    strip_rows: int
    plane_bytes: int
    strip_bytes: int  # of one plane
    block_bytes: int
    item_size: int
    twiddle_offset: int  # in the tables; 0 unless the block is a folded signal


class Extremes(NamedTuple):
    """The least and the largest magnitude in a block."""

    least: float
    largest: float


class ColumnStrip(NamedTuple):
    address: int
    plane_bytes: int
    pitch: int
    width_bytes: int


class Butterflies(NamedTuple):
    columns: ColumnStrip
    groups: int
    gap: int  # in bytes, between the rows of one butterfly
    roots: int
    extremes: int  # the address of the `Extremes` that an inverse stage updates, or 0


@helper
def _times(a: Complex, b: Complex) -> Complex:
    return multiply_add(a[0], b[0], negative(a[1] * b[1])), multiply_add(a[0], b[1], a[1] * b[0])


@helper
def _read(kind: Vector, address: int, plane_bytes: int) -> Complex:
    return load(kind, address), load(kind, address + plane_bytes)


@helper
def _write(address: int, plane_bytes: int, value: Complex) -> None:
    store(address, value[0])
    store(address + plane_bytes, value[1])


def _small_transform(radix: int, sign: int) -> Any:
    """Return the DFT of `radix` values, in registers that alternate real and imaginary parts."""
    steps: list[list[tuple[float, int]]] = []

    def combine(*terms: tuple[float, int]) -> int:
        """Append a sum of complex values with real factors, and return its real register."""
        steps.extend([(f, at + part) for f, at in terms if abs(f) > 1e-9] for part in (0, 1))
        return 2 * radix + len(steps) - 2

    pairs, outputs = range(1, (radix + 1) // 2), []
    sums = [(j, combine((1, 2 * j), (1, 2 * (radix - j)))) for j in pairs]
    differences = [(j, combine((1, 2 * j), (-1, 2 * (radix - j)))) for j in pairs]
    for k in range(radix):  # the compiler merges the sums that outputs k and -k share
        angle, way = 2 * math.pi * min(k, radix - k) / radix, sign if 2 * k < radix else -sign
        ends = combine((1, 0), ((-1) ** k if radix % 2 == 0 else 0, radix))
        even = combine((1, ends), *((math.cos(j * angle), at) for j, at in sums))
        odd = combine(*((math.sin(j * angle), at) for j, at in differences))
        turn = way if 2 * k % radix else 0
        outputs += [[(1.0, even), (-turn, odd + 1)], [(1.0, even + 1), (turn, odd)]]
    steps += ([term for term in terms if term[0]] for terms in outputs)
    return linear_map(steps, 2 * radix, 2 * radix)


@kernel
def butterflies(dtype: DType, lanes: int, radix: int, is_forward: bool) -> Body:
    """One stage. The inverse undoes the forward one, but for a factor of `radix`."""
    kind, size, vector_bytes = Vector(dtype, lanes), dtype.itemsize, lanes * dtype.itemsize
    transform, parts = _small_transform(radix, 1 if is_forward else -1), 2 * radix

    @helper
    def butterfly(at: int, gap: int, plane: int, roots: Any, ends: Any, measures: bool) -> None:
        values = registers(kind, parts)
        for m in range(radix):
            value = _read(kind, at + m * gap, plane)
            if is_forward and m:
                value = _times(value, (roots[2 * m], roots[2 * m + 1]))
            values[2 * m], values[2 * m + 1] = value
            unroll()
        transform(values)
        for m in range(radix):
            value = values[2 * m], values[2 * m + 1]
            if not is_forward and m:
                value = _times(value, (roots[2 * m], negative(roots[2 * m + 1])))
            _write(at + m * gap, plane, value)
            if measures:
                real, imaginary = absolute(value[0]), absolute(value[1])
                ends[0] = smaller(ends[0], smaller(real, imaginary))
                ends[1] = larger(ends[1], larger(real, imaginary))
            unroll()

    @helper
    def run(job: Butterflies, ends: Any, measures: bool) -> None:
        columns, gap, roots = job.columns, job.gap, registers(kind, parts)
        row, table, plane = columns.address, job.roots, columns.plane_bytes
        pitch, width = columns.pitch, columns.width_bytes
        if pitch == width:  # the rows join up
            pitch = width = gap
        for _ in range(job.groups):
            for i in range(2, parts):
                roots[i] = broadcast(kind, table + (i - 2) * size)
                unroll()
            last = row + gap
            while row < last:
                at = row
                while at < row + width:
                    butterfly(at, gap, plane, roots, ends, measures)
                    at = opaque(at + vector_bytes)
                row = opaque(row + pitch)
            row, table = row + (radix - 1) * gap, table + 2 * (radix - 1) * size

    def butterflies(job: Butterflies) -> None:
        ends = registers(kind, 2)
        if is_forward or not job.extremes:
            run(job, ends, False)
            return
        found = records(Extremes, job.extremes)
        ends[0], ends[1] = splat(kind, found[0].least), splat(kind, found[0].largest)
        run(job, ends, True)
        found[0] = Extremes(least_lane(ends[0]), largest_lane(ends[1]))

    return butterflies


class SpectrumProduct(NamedTuple):
    """result (+)= first * second / divisor, over spectra; the second may be conjugated."""

    first: int
    second: int
    result: int
    conjugates: int
    adds: int
    divisor: int
    nbytes: int  # of each plane
    plane_bytes: int


@kernel
def _multiply(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize

    def multiply(job: SpectrumProduct) -> None:
        plane, scale = job.plane_bytes, splat(kind, 1 / job.divisor)
        sign = splat(kind, -1.0 if job.conjugates else 1.0)
        first, second, result, adds = job.first, job.second, job.result, job.adds
        at, stop = 0, job.nbytes
        while at < stop:
            real, imaginary = _read(kind, second + at, plane)
            real, imaginary = _times(_read(kind, first + at, plane), (real, imaginary * sign))
            old = _read(kind, result + at, plane) if adds else (zeros(kind), zeros(kind))
            value = multiply_add(real, scale, old[0]), multiply_add(imaginary, scale, old[1])
            _write(result + at, plane, value)
            at = opaque(at + vector_bytes)

    return multiply


@helper
def _frequency(axis: AxisTransform, stages: int, group: int) -> int:
    """Return a group's number with its digits reversed, after this many stages."""
    frequency = 0
    for s in range(stages - 1, -1, -1):
        group, digit = divmod(group, axis.stages[s].radix)
        frequency += digit * axis.stages[s].groups
    return frequency


@kernel
def fill_tables(dtype: DType, lanes: int) -> Body:
    kind, scalar, size = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize

    @helper
    def write_root(address: int, plane_bytes: int, power: int, order: int) -> None:
        """`order` is a multiple of 4. Small angles are rounded least, so quadrants are exact."""
        quadrant = (8 * power + order) // (2 * order)
        angle = 2 * math.pi * (power - quadrant * (order // 4)) / order
        real, imaginary = math.cos(angle), math.sin(angle)
        for _ in range(quadrant):
            real, imaginary = -imaginary, real
        _write(address, plane_bytes, (splat(scalar, real), splat(scalar, imaginary)))

    @helper
    def list_roots(axis: AxisTransform, tables: int, quarter_turns: int) -> None:
        for s in range(len(axis.stages)):
            stage = axis.stages[s]
            at, order = tables + stage.roots, 4 * stage.groups * stage.radix
            for group in range(stage.groups):
                power = 4 * _frequency(axis, s, group) + quarter_turns
                for m in range(1, stage.radix):
                    write_root(at, size, m * power, order)
                    at += 2 * size

    @helper
    def list_twiddles(fourier: Fourier, first_row: int, table: int) -> None:
        """Most columns of a strip are the product of two others, which spares their sines."""
        axis, plane, pitch = fourier.outer[0], fourier.strip_bytes, fourier.strip_rows * size
        step, order = int(math.sqrt(fourier.columns)), 4 * fourier.rows * fourier.columns
        for row in range(fourier.strip_rows):
            power = 4 * _frequency(axis, len(axis.stages), first_row + row) + 1
            for start, stop, by in ((0, step, 1), (step, fourier.columns, step)):
                for column in range(start, stop, by):
                    write_root(table + column * pitch + row * size, plane, power * column, order)
        for column in range(step, fourier.columns):
            fine = column % step * pitch
            for at in range(table, table + (pitch if fine else 0), lanes * size):
                coarse = _read(kind, at + column * pitch - fine, plane)
                _write(at + column * pitch, plane, _times(coarse, _read(kind, at + fine, plane)))

    def fill_tables(fourier: Fourier, operands: ConvOperands, index: int, slot: int) -> None:
        """Task 0 lists the roots, at operand `packed`. Each later one lists a strip's twiddles."""
        if index:
            table = operands.packed + fourier.twiddle_offset + 2 * fourier.strip_bytes * (index - 1)
            list_twiddles(fourier, (index - 1) * fourier.strip_rows, table)
            return
        for a in range(len(fourier.outer) + 1):
            axis = fourier.outer[a] if a < len(fourier.outer) else fourier.last
            list_roots(axis, operands.packed, 1 if a == 0 else 0)

    return fill_tables


def _largest_divisor(number: int, most: int) -> int:
    return next(d for d in range(min(number, most), 0, -1) if number % d == 0)


class FourierLayout:
    """How a block of some `lengths` lies in memory. They are products of `RADICES`, and `fit`."""

    def __init__(self, dtype: DType, lengths: Shape) -> None:
        size, line, (*outer, columns) = dtype.itemsize, ALIGNMENT // dtype.itemsize, lengths
        is_signal = math.prod(outer) == 1
        row_pitch = spread(columns * size)
        self.pitches = (*(row_pitch * math.prod(outer[a + 1 :]) for a in range(len(outer))), size)
        if is_signal:
            squares = columns // (2 * line * line)
            outer = [2 * line * _largest_divisor(squares, math.isqrt(squares))]
            columns //= outer[0]
            row_pitch = columns * size
        first, *others = (n for n in outer if n > 1)
        self.lengths, self.rows = (first // 2, *others, columns), math.prod(outer) // 2
        self.columns, self.row_pitch = columns, row_pitch
        # Strips of two lines are faster, but among few rows they would enlarge the block too much.
        least_lines = 2 if self.rows >= 16 * line else 1
        most_lines = max(least_lines, _STRIP_BYTES // (2 * columns * ALIGNMENT))
        self.strip_rows = line * _largest_divisor(self.rows // line, most_lines)
        self.strip_bytes = spread(self.strip_rows * columns * size)
        self.nbytes = 2 * (self.rows * row_pitch + self.strip_bytes) + ALIGNMENT
        roots_bytes = round_up(2 * sum(self.lengths) * size, ALIGNMENT)
        self.twiddle_offset = roots_bytes if is_signal else 0
        self.twiddle_strips = self.rows // self.strip_rows if is_signal else 0
        self.table_bytes = roots_bytes + 2 * self.strip_bytes * self.twiddle_strips

    @staticmethod
    def fit(dtype: DType, lengths: Shape) -> bool:
        """Whether a plane's rows are whole cache lines, and so are its columns once transposed."""
        line, rows = ALIGNMENT // dtype.itemsize, math.prod(lengths[:-1])
        if rows == 1:
            return lengths[-1] % (2 * line * line) == 0
        return rows % (2 * line) == 0 and lengths[-1] % line == 0


def make_fourier(dtype: DType, layout: FourierLayout) -> Fourier:
    lanes, axes, roots = machine.current.lanes(dtype), [], 0
    for length in layout.lengths:
        stages, groups = [], 1
        while groups < length:
            radix = next(r for r in RADICES if length // groups % r == 0)
            forward, inverse = (butterflies(dtype, lanes, radix, way) for way in (True, False))
            stages.append(RadixStage(forward, inverse, radix, groups, roots))
            roots, groups = roots + 2 * (radix - 1) * groups * dtype.itemsize, groups * radix
        axes.append(AxisTransform(length, tuple(stages)))
    return Fourier(
        outer=tuple(axes[:-1]),
        last=axes[-1],
        transform=transform_block(),
        multiply=_multiply(dtype, lanes),
        transposer=transposer(dtype),
        rows=layout.rows,
        columns=layout.columns,
        row_pitch=layout.row_pitch,
        strip_rows=layout.strip_rows,
        plane_bytes=layout.rows * layout.row_pitch,
        strip_bytes=layout.strip_bytes,
        block_bytes=layout.nbytes,
        item_size=dtype.itemsize,
        twiddle_offset=layout.twiddle_offset,
    )


@helper
def _run_stages(
    axis: AxisTransform, columns: ColumnStrip, tables: int, is_forward: bool, extremes: int
) -> None:
    count = len(axis.stages)
    for i in range(count):
        stage = axis.stages[i if is_forward else count - 1 - i]
        gap = axis.length // (stage.groups * stage.radix) * columns.pitch
        final = extremes if i == count - 1 else 0
        job = Butterflies(columns, stage.groups, gap, tables + stage.roots, final)
        call(stage.forward if is_forward else stage.inverse, job)


@helper
def _down_rows(
    fourier: Fourier, operands: ConvOperands, block: int, is_forward: bool, extremes: int
) -> None:
    """Transform along every axis but the last."""
    inner, row_bytes = fourier.rows, fourier.columns * fourier.item_size
    for a in range(len(fourier.outer)):
        axis = fourier.outer[a]
        inner //= axis.length
        pitch, final = inner * fourier.row_pitch, extremes if inner == 1 else 0
        slab = pitch - fourier.row_pitch + row_bytes  # all later axes, with the gaps between rows
        for start in range(block, block + fourier.plane_bytes, axis.length * pitch):
            for at in range(0, slab, _COLUMN_BYTES):
                if is_halted(operands.halt):
                    return
                width = min(_COLUMN_BYTES, slab - at)
                strip = ColumnStrip(start + at, fourier.plane_bytes, pitch, width)
                _run_stages(axis, strip, operands.packed, is_forward, final)


@helper
def _move(source: int, target: int, nbytes: int) -> None:
    at = 0
    while at < nbytes:
        store(target + at, load(_LINE, source + at))
        at = opaque(at + ALIGNMENT)


@helper
def _along_last(fourier: Fourier, tables: int, block: int, row: int, is_forward: bool) -> None:
    """Transform the strip that begins at a row. The strips of a spectrum have no gaps between."""
    size, height, columns = fourier.item_size, fourier.strip_rows, fourier.columns
    plane, pitch, nbytes = fourier.strip_bytes, height * size, height * columns * size
    at = block + 2 * fourier.plane_bytes
    twiddles = tables + fourier.twiddle_offset + 2 * plane * (row // height)
    twiddle = SpectrumProduct(at, twiddles, at, 0 if is_forward else 1, 0, 1, nbytes, plane)
    for part in range(2):
        own, strip = block + part * fourier.plane_bytes, Matrix(at + part * plane, pitch)
        if is_forward:
            values = Matrix(own + row * fourier.row_pitch, fourier.row_pitch)
            transpose_matrix(fourier.transposer, values, height, columns, size, strip)
        else:
            _move(own + row * columns * size, strip.address, nbytes)
    if fourier.twiddle_offset and is_forward:
        call(fourier.multiply, twiddle)
    _run_stages(fourier.last, ColumnStrip(at, plane, pitch, pitch), tables, is_forward, 0)
    if fourier.twiddle_offset and not is_forward:
        call(fourier.multiply, twiddle)
    for part in range(2):
        own, strip = block + part * fourier.plane_bytes, Matrix(at + part * plane, pitch)
        if is_forward:
            _move(strip.address, own + row * columns * size, nbytes)
        else:
            values = Matrix(own + row * fourier.row_pitch, fourier.row_pitch)
            transpose_matrix(fourier.transposer, strip, columns, height, size, values)


@kernel
def transform_block() -> Body:
    def transform_block(
        fourier: Fourier, operands: ConvOperands, block: int, is_forward: bool, extremes: int
    ) -> None:
        rows, height = fourier.rows, fourier.strip_rows
        if is_forward:
            _down_rows(fourier, operands, block, True, 0)
        for row in range(0, rows, height):
            if not is_halted(operands.halt):
                first = row if is_forward else rows - height - row
                _along_last(fourier, operands.packed, block, first, bool(is_forward))
        if not is_forward:
            _down_rows(fourier, operands, block, False, extremes)

    return transform_block


@helper
def to_spectrum(fourier: Fourier, operands: ConvOperands, block: int) -> None:
    call(fourier.transform, fourier, operands, block, 1, 0)


@helper
def multiply_spectra(
    fourier: Fourier, operands: ConvOperands, inputs: int, weights: int, total: int, adds: int
) -> None:
    """Give `total` the spectrum of their correlation, scaled for `from_spectrum`."""
    elements, plane = fourier.rows * fourier.columns, fourier.plane_bytes
    nbytes = elements * fourier.item_size
    product = SpectrumProduct(inputs, weights, total, 1, adds, elements, nbytes, plane)
    if not is_halted(operands.halt):
        call(fourier.multiply, product)


@helper
def from_spectrum(fourier: Fourier, operands: ConvOperands, block: int, measures: bool) -> Extremes:
    """Undoes `to_spectrum`, but for a factor of a plane's size. The last stage may measure."""
    found = table_address(local_table(2))
    records(Extremes, found)[0] = Extremes(math.inf, 0.0)
    call(fourier.transform, fourier, operands, block, 0, found if measures else 0)
    return records(Extremes, found)[0]  # type: ignore[no-any-return]
