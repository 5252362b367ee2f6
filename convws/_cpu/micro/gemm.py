"""The microkernel of the matrix products.

    C[m, n] = start + sum over k of A[m, k] * B[k, n]

Elements of A are broadcast and rows of B are vectors, and tables say where each lies. So one kernel
serves whichever way round an algorithm wants its operands:

                M                  N                  K
    planar      output channels    positions          input channels and taps
    pixel       positions          output channels    input channels and taps

Every shape continues one chain of multiply-adds in the order of k, so the way in which a product is
cut never changes its bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from convws._core.geometry import DType, Problem, ceil_div
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    broadcast,
    load,
    load_some,
    multiply_add,
    prefetch,
    prefetch_early,
    registers,
    store_some,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import Table, call, local_table, opaque, records, table_at
from convws._cpu.machine import Shape
from convws._cpu.micro import lookahead
from convws._cpu.micro.epilogue import Finish, finisher

STEP_BYTES = 16
_SCALE = ALIGNMENT // STEP_BYTES
_TURN_PRODUCTS = 48  # FMAs in one turn of the loop over k: enough to hide the loop's overhead
_FEW_PANELS = 12
# Fewer FMAs than this end before the lines of C arrive, which are then fetched this far ahead.
_MISS_PRODUCTS, _FAR_ROWS, _FAR_STRIPS = 1024, 24, 3
_LATENCY = 4  # cycles from one multiply-add to the next in the same accumulator


class Rows(NamedTuple):
    """Row m of a matrix begins at `address + table[m]`."""

    address: int
    table: int


class KOffsets(NamedTuple):
    """For one k, the offset of its element in a row of A, and of its row in B."""

    a: int
    b: int


class Start(NamedTuple):
    """What the accumulators begin with."""

    kind: int
    address: int
    pitch: int


class Prefetch(NamedTuple):
    """What to prefetch while multiplying."""

    result: int  # whether to prefetch the lines of C
    address: int  # the start of memory that the next product reads
    nbytes: int
    queue: int  # see `lookahead`


class PixelRun(NamedTuple):
    """For `channel_dots`: the elements of one step, and the bytes between the columns of B."""

    channels: int
    pitch: int


class Product(NamedTuple):
    m: int
    n: int  # B is read up to a whole microkernel's width, but C is not written past n
    k: int
    a: Rows
    b: int
    steps: int  # a table of `KOffsets`
    c: Rows
    start: Start
    finish: Finish
    fetch: Prefetch
    run: PixelRun = cast(PixelRun, 0)  # a null pointer, for the microkernels that never read it


class _Ahead(NamedTuple):
    fetches: int  # whether any of the next B is left
    next_b: int  # its line for a step, less `_SCALE` times the step's address
    entry: int  # of the queue
    stop_queue: int  # the first step that has no entry


_ROW_BIAS = 1  # one element for each row
_MATRIX = 2  # rows that are `pitch` apart; with a pitch of 0, one element for each column
ZERO, NO_PREFETCH = Start(0, 0, 0), Prefetch(0, 0, 0, 0)


@helper
def from_row_bias(bias: int, offset: int, item_size: int) -> Start:
    return Start(_ROW_BIAS, bias + offset, item_size) if bias else ZERO


@helper
def from_column_bias(bias: int, offset: int) -> Start:
    return Start(_MATRIX, bias + offset, 0) if bias else ZERO


@helper
def from_matrix(address: int, pitch: int) -> Start:
    return Start(_MATRIX, address, pitch)


@helper
def from_column(start: Start, offset: int) -> Start:
    address = start.address + offset if start.kind == _MATRIX else start.address
    return Start(start.kind, address, start.pitch)


@helper
def _padded(offsets: int, height: int, spare: Table, mr: int) -> Table:
    """Return the offsets of `mr` rows. Those past the `height` repeat the last one."""
    if height == mr:
        return table_at(offsets)
    for m in range(mr):
        spare[m] = table_at(offsets)[min(m, height - 1)]
    return spare


@functools.cache
def _product_steps(kind: Vector, mr: int, vectors: int) -> tuple[Callable[..., Any], ...]:
    """Return the parts of a microkernel that go through k."""
    count, vector_bytes = mr * vectors, kind.lanes * kind.element.itemsize
    turn = min(4, _TURN_PRODUCTS // count) if vector_bytes > 16 else 1  # SSE2 would spill

    @helper
    def accumulate(sums: Any, a: Table, b: int, step: int) -> None:
        offsets = records(KOffsets, step)[0]
        for i in range(count):  # the shorter side is the inner loop, and stays in registers
            m, v = (i // vectors, i % vectors) if mr >= vectors else (i % mr, i // mr)
            element = broadcast(kind, a[m] + offsets.a)
            vector = load(kind, b + offsets.b + v * vector_bytes)
            sums[m * vectors + v] = multiply_add(element, vector, sums[m * vectors + v])
            unroll()

    @helper
    def begin(product: Product, a: Table, b: int, offsets: Table, fetched: int) -> _Ahead:
        """Find the rows of A, and what to prefetch after the `fetched` bytes."""
        for m in range(mr):
            a[m] = opaque(product.a.address + offsets[m])
        fetches, first = int(fetched < product.fetch.nbytes), product.steps
        next_b = opaque((product.fetch.address + fetched if fetches else b) - first * _SCALE)
        entry, lines = lookahead.take(product.fetch.queue, product.k)
        return _Ahead(fetches, next_b, entry, first + STEP_BYTES * lines)

    @helper
    def advance(sums: Any, a: Table, b: int, step: int, stop: int, ahead: _Ahead) -> _Ahead:
        """Until they run out, each step prefetches a line of the next B and of the queue."""
        entry = ahead.entry
        while step < min(stop, ahead.stop_queue):
            accumulate(sums, a, b, step)
            prefetch_early(ahead.next_b + step * _SCALE)
            prefetch_early(table_at(entry)[0])
            step, entry = opaque(step + STEP_BYTES), entry + 8
        last_turn = 0 if ahead.fetches else stop - turn * STEP_BYTES
        near_b = opaque(b)  # or else it is reloaded from the stack at every step
        while step <= last_turn:
            for i in range(turn):
                accumulate(sums, a, near_b, step + i * STEP_BYTES)
                unroll()
            step = opaque(step + turn * STEP_BYTES)
        while step < stop:
            accumulate(sums, a, b, step)
            prefetch_early(ahead.next_b + step * _SCALE)
            step = opaque(step + STEP_BYTES)
        return _Ahead(ahead.fetches, ahead.next_b, entry, ahead.stop_queue)

    return begin, advance


@functools.cache
def _addends(kind: Vector, mr: int, vectors: int) -> tuple[Callable[..., Any], ...]:
    """Return the parts of a microkernel that add something other than products."""
    lanes, size, count = kind.lanes, kind.element.itemsize, mr * vectors
    vector_bytes = lanes * size

    @helper
    def start(sums: Any, product: Product, row: int, height: int, column: int) -> None:
        source, pitch = product.start.address + row * product.start.pitch, product.start.pitch
        if product.start.kind == _MATRIX and pitch == 0:
            for v in range(vectors):
                left = product.n - column - v * lanes
                bias = load_some(kind, source + column * size + v * vector_bytes, left, 1)
                for m in range(mr):
                    sums[m * vectors + v] = bias
                unroll()
        elif product.start.kind == _MATRIX:
            for m in range(mr):
                place = source + min(m, height - 1) * pitch + column * size
                for v in range(vectors):
                    left = product.n - column - v * lanes
                    sums[m * vectors + v] = load_some(kind, place + v * vector_bytes, left, 1)
                    unroll()
                unroll()
        elif product.start.kind == _ROW_BIAS:
            for i in range(count):
                sums[i] = broadcast(kind, source + min(i // vectors, height - 1) * pitch)
                unroll()
        else:
            for i in range(count):
                sums[i] = zeros(kind)

    @helper
    def add_residual(sums: Any, product: Product, offsets: Table, column: int) -> None:
        corner = product.c.address + column * size + product.finish.residual
        for m in range(mr):
            first = corner + offsets[m]
            for v in range(vectors):
                other = load_some(kind, first + v * vector_bytes, product.n - column - v * lanes, 1)
                sums[m * vectors + v] = sums[m * vectors + v] + other
                unroll()
            unroll()

    return start, add_residual


@kernel
def _microkernel(dtype: DType, lanes: int, mr: int, vectors: int, activation: str | None) -> Body:
    kind, size, count, nr = Vector(dtype, lanes), dtype.itemsize, mr * vectors, vectors * lanes
    vector_bytes, (prepare, finished) = lanes * size, finisher(kind, activation, adds=False)
    has_epilogue = activation is not None
    begin, advance = _product_steps(kind, mr, vectors)
    start, add_residual = _addends(kind, mr, vectors)

    def microkernel(product: Product, first_row: int, stop_row: int) -> None:
        sums, a, fetched = registers(kind, count), local_table(mr), 0
        spare, is_short = local_table(mr), product.k * count < _MISS_PRODUCTS
        for column in range(0, product.n, nr):
            b = product.b + column * size
            row = first_row
            while row < stop_row:
                height = min(mr, stop_row - row)
                offsets = _padded(product.a.table + 8 * row, height, spare, mr)
                ahead = begin(product, a, b, offsets, fetched)
                fetched += ALIGNMENT * product.k
                if product.fetch.result and is_short:
                    # Ahead is down the rows, or along them if there is only one band.
                    first, stop, shift = row + _FAR_ROWS, row + _FAR_ROWS + mr, 0
                    if row == first_row:
                        first, shift = row, _FAR_STRIPS * nr if stop_row <= row + mr else 0
                    fetch_result(
                        prefetch_early, product, first, min(stop, stop_row), column + shift
                    )
                elif product.fetch.result:
                    fetch_result(prefetch, product, row, row + height, column)
                start(sums, product, row, height, column)
                advance(sums, a, b, product.steps, product.steps + STEP_BYTES * product.k, ahead)
                offsets = _padded(product.c.table + 8 * row, height, spare, mr)
                if has_epilogue and product.finish.constants.adds_residual:
                    add_residual(sums, product, offsets, column)
                store(sums, product, offsets, column)
                row = opaque(row + mr)

    @helper
    def fetch_result(
        fetch: Any, product: Product, first_row: int, stop_row: int, column: int
    ) -> None:
        corner, rows = product.c.address + column * size, table_at(product.c.table)
        has_residual = has_epilogue and product.finish.constants.adds_residual
        row = first_row
        while row < stop_row:
            for line in range(0, nr * size, ALIGNMENT):
                fetch(corner + rows[row] + line)
                if has_residual:
                    fetch(corner + rows[row] + line + product.finish.residual)
            row = opaque(row + 1)

    @helper
    def store(sums: Any, product: Product, offsets: Table, column: int) -> None:
        corner = product.c.address + column * size
        columns, prepared = product.n - column, prepare(product.finish)
        for m in range(mr):
            first = corner + offsets[m]
            for v in range(vectors):
                place, left = first + v * vector_bytes, columns - v * lanes
                store_some(place, finished(prepared, sums[m * vectors + v], place, left), left, 1)
                unroll()
            unroll()

    return microkernel


class Microkernels(NamedTuple):
    """Two microkernels of one width and of heights one apart, which cover most M exactly."""

    tall: Kernel
    short: Kernel
    rows: int
    columns: int


def microkernels(dtype: DType, shape: Shape, activation: str | None = None) -> Microkernels:
    lanes = machine.current.lanes(dtype)
    tall, short = (
        _microkernel(dtype, lanes, max(rows, 1), shape.vectors, activation)
        for rows in (shape.rows, shape.rows - 1)
    )
    return Microkernels(tall, short, shape.rows, shape.vectors * lanes)


@helper
def tall_rows(kernels: Microkernels, m: int) -> int:
    """Return how many of the first rows the tall microkernel takes."""
    tiles = (m + kernels.rows - 1) // kernels.rows
    return max(0, m - tiles * (kernels.rows - 1)) * kernels.rows


@helper
def multiply(kernels: Microkernels, product: Any) -> None:
    border = tall_rows(kernels, product.m)
    if border:
        call(kernels.tall, product, 0, border)
    if border < product.m:
        call(kernels.short, product, border, product.m)


@helper
def list_rows(table: int, rows: int, pitch: int) -> int:
    """Fill a table for rows that are evenly spaced, and return its address."""
    for m in range(rows):
        table_at(table)[m] = m * pitch
    return table


def product_cycles(
    shape: Shape,
    m: int,
    vectors: int,
    k: float,
    split: float = 0,
    costs: machine.Costs | None = None,
) -> float:
    """Estimate a product whose N is this many vectors, of which a share are `split` loads."""
    costs, tiles = costs or machine.current.costs, ceil_div(m, shape.rows)
    rows = max(m / tiles, shape.rows - 1)
    fmas = rows * shape.vectors
    loads = costs.load * shape.vectors + costs.broadcast * (shape.vectors * split + rows + 2)
    step = max(costs.fma * fmas + 0.1 * loads, loads, _LATENCY)
    overhead = costs.accumulator * fmas + costs.call / 3
    return costs.call + tiles * ceil_div(vectors, shape.vectors) * (k * step + overhead)


def fetches_result(problem: Problem, shape: Shape, depth: int) -> bool:
    """Whether to prefetch C. For a short product, that pays only if C lies in main memory."""
    return depth * math.prod(shape) >= _MISS_PRODUCTS or misses_caches(problem)


def misses_caches(problem: Problem) -> bool:
    """Whether the result is too large for L3."""
    return machine.current.misses_l3(problem.geometry.output_shape, problem.y.dtype)


def tallest(vectors: int) -> Shape:
    """Return the tallest shape of this many vectors."""
    return max(shape for shape in machine.current.shapes if shape.vectors == vectors)


def panel_shape(dtype: DType, outputs: int) -> Shape:
    """Return the shape that cuts N output channels into few panels, all about as wide."""
    vectors, widest = ceil_div(outputs, machine.current.lanes(dtype)), machine.current.shapes[0]
    width = ceil_div(vectors, ceil_div(vectors, widest.vectors))
    # A panel of one vector loads as often as it multiplies. With few panels, avoid one.
    if 2 < width < vectors < _FEW_PANELS * width and vectors % width == 1 != vectors % (width - 1):
        width -= 1
    return tallest(width)


def last_shape(dtype: DType, shape: Shape, outputs: int) -> Shape:
    """Return the shape for the last of those panels, which may be narrower."""
    return tallest((ceil_div(outputs, machine.current.lanes(dtype)) - 1) % shape.vectors + 1)


@functools.lru_cache(maxsize=256)
def fastest_shape(m: int, vectors: int, k: int) -> Shape:
    """Each band of rows reads all of B again, so a flat shape serves only a few rows."""
    every = machine.current.shapes
    shapes = (shape for shape in every if shape.rows >= min(m / 2, every[0].rows))
    return min(shapes, key=functools.partial(product_cycles, m=m, vectors=vectors, k=k))
