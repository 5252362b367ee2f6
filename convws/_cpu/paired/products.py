"""The microkernel: some rows by one panel, over one chain of their products."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    accumulate,
    broadcast,
    load,
    load_some,
    prefetch_early,
    registers,
    splat,
    store,
    store_some,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import Table, local_table, opaque, table_at
from convws._cpu.micro import lookahead
from convws._cpu.micro.epilogue import Finish, finisher
from convws._cpu.micro.gemm import Microkernels
from convws._cpu.paired.rows import CORRECTION, HEADER_BYTES, INVERSE, Matrix
from convws._cpu.paired.weights import VECTORS

# How rows are multiplied. Huge ones could overflow, so their weights go back to their own scale.
PAIRED, PLAIN, HUGE, WAYS = range(4)
_FETCHES = 2  # lines of the queue, for every three products


class Result(NamedTuple):
    address: int
    columns: int
    bias: int
    finish: Finish


class Product(NamedTuple):
    m: int
    k: int
    way: int
    a: Matrix
    order: int  # a table of the rows of A that it takes
    b: int
    terms: int
    partial_sums: int  # a line for each row
    is_first: int
    is_last: int
    result: Result
    queue: int


@functools.cache
def _chain(kind: Vector, mr: int) -> Callable[..., None]:
    """Return the part of a microkernel that goes through k."""
    size, step_vectors = kind.element.itemsize, 3 * VECTORS
    vector_bytes, line = kind.lanes * size, VECTORS * kind.lanes * size

    @helper
    def add_paired(sums: Any, a: Table, at: int, b: int) -> None:
        """Add three products. Each row's stay together, so that all the units always have work."""
        w = registers(kind, step_vectors)
        for i in range(step_vectors):
            w[i] = load(kind, b + i * vector_bytes)
        for m in range(mr):
            x0, x1 = broadcast(kind, a[m] + at), broadcast(kind, a[m] + at + size)
            for v in range(VECTORS):
                i = m * VECTORS + v
                sums[i] = accumulate(x0 + w[VECTORS + v], x1 + w[v], sums[i])
                unroll()
            x2 = broadcast(kind, a[m] + at + 2 * size)
            for v in range(VECTORS):
                i = m * VECTORS + v
                sums[i] = accumulate(x2, w[2 * VECTORS + v], sums[i])
                unroll()
            unroll()

    @helper
    def add_plain(sums: Any, a: Table, at: int, b: int, inverses: int) -> None:
        w = registers(kind, VECTORS)
        for v in range(VECTORS):
            w[v] = load(kind, b + v * vector_bytes)
            if inverses:
                w[v] = w[v] * load(kind, inverses + v * vector_bytes)
        for m in range(mr):
            x = broadcast(kind, a[m] + at)
            for v in range(VECTORS):
                sums[m * VECTORS + v] = accumulate(x, w[v], sums[m * VECTORS + v])
                unroll()
            unroll()

    def chain(sums: Any, product: Product, a: Table) -> None:
        b, at, stop = product.b, 0, product.k * size
        entry, lines = lookahead.take(product.queue, _FETCHES * (product.k // 3))
        entry = entry if lines else product.b  # any memory will do
        last_entry = entry + 8 * max(lines - 1, 0)
        paired = product.k // 3 * 3 * size if product.way == PAIRED else 0
        while at < paired:
            add_paired(sums, a, at, b)
            for i in range(_FETCHES):
                prefetch_early(table_at(entry)[i])
            entry = min(entry + 8 * _FETCHES, last_entry)
            b, at = opaque(b + 3 * line), opaque(at + 3 * size)
        while at < stop:
            add_plain(sums, a, at, b, product.terms if product.way == HUGE else 0)
            prefetch_early(table_at(entry)[0])
            entry = min(entry + 8, last_entry)
            b, at = opaque(b + line), opaque(at + size)

    return helper(chain)


@kernel
def _microkernel(dtype: DType, lanes: int, mr: int) -> Body:
    kind, count, vector_bytes = Vector(dtype, lanes), mr * VECTORS, lanes * dtype.itemsize
    chain, line = _chain(kind, mr), VECTORS * vector_bytes
    prepare, finished = finisher(kind, "clip", adds=False)

    def microkernel(product: Product, first_row: int, stop_row: int) -> None:
        sums, a, rows, row = registers(kind, count), local_table(mr), local_table(mr), first_row
        while row < stop_row:
            for m in range(mr):
                # Those past the end repeat the last one.
                rows[m] = table_at(product.order)[min(row + m, stop_row - 1)]
                a[m] = opaque(product.a.address + rows[m] * product.a.pitch)
            if product.is_last:
                fetch_result(product, row + mr if row else 0, min(row + 2 * mr, stop_row))
            for i in range(count):
                sums[i] = zeros(kind)
            chain(sums, product, a)
            if not product.is_first:
                for i in range(count):
                    sums[i] = sums[i] + load(kind, partial_sum(product, rows, i))
                    unroll()
            if product.is_last:
                unscale(sums, product, rows)
                finish(sums, product, rows)
            else:
                for i in range(count):
                    store(partial_sum(product, rows, i), sums[i])
                    unroll()
            row = opaque(row + mr)

    @helper
    def partial_sum(product: Product, rows: Table, i: int) -> int:
        return int(product.partial_sums + rows[i // VECTORS] * line + i % VECTORS * vector_bytes)

    @helper
    def result_of(product: Product, row: int) -> int:
        return int(product.result.address + table_at(product.a.headers + row * HEADER_BYTES)[0])

    @helper
    def fetch_result(product: Product, row: int, stop_row: int) -> None:
        """Only into L2, since rows that are a power of two apart would evict the panel from L1."""
        y = product.result
        while row < stop_row:
            for at in range(0, line + 1, ALIGNMENT):
                place = result_of(product, table_at(product.order)[row]) + min(at, line - 1)
                prefetch_early(place)
                if y.finish.constants.adds_residual:
                    prefetch_early(place + y.finish.residual)
            row = opaque(row + 1)

    @helper
    def unscale(sums: Any, product: Product, rows: Table) -> None:
        for v in range(VECTORS):
            terms = product.terms + v * vector_bytes
            correction = load(kind, terms + line)
            inverse = splat(kind, 1) if product.way == HUGE else load(kind, terms)
            for m in range(mr):
                i, header = m * VECTORS + v, product.a.headers + rows[m] * HEADER_BYTES
                if product.way == PAIRED:
                    sums[i] = sums[i] - broadcast(kind, header + CORRECTION) - correction
                sums[i] = sums[i] * inverse * broadcast(kind, header + INVERSE)
                unroll()
            unroll()

    @helper
    def finish(sums: Any, product: Product, rows: Table) -> None:
        y, places = product.result, local_table(count)
        for i in range(count):
            places[i] = result_of(product, rows[i // VECTORS]) + i % VECTORS * vector_bytes
            unroll()
        for v in range(VECTORS):  # adding zeros turns -0 into the +0 of a direct sum
            at, left = y.bias + v * vector_bytes, y.columns - v * lanes
            bias = load_some(kind, at, left, 1) if y.bias else zeros(kind)
            for m in range(mr):
                sums[m * VECTORS + v] = sums[m * VECTORS + v] + bias
                unroll()
            unroll()
        if y.finish.constants.adds_residual:  # before any store, since a row may be repeated
            for i in range(count):
                left = y.columns - i % VECTORS * lanes
                sums[i] = sums[i] + load_some(kind, places[i] + y.finish.residual, left, 1)
                unroll()
        prepared, columns = prepare(y.finish), y.columns
        for i in range(count):
            left = columns - i % VECTORS * lanes
            store_some(places[i], finished(prepared, sums[i], places[i], left), left, 1)
            unroll()

    return microkernel


def height() -> int:
    """Return the most rows that leave registers for three lines of a panel and a pair of sums."""
    return 8 if machine.current.registers > 16 else 3


def microkernels(dtype: DType) -> Microkernels:
    lanes, rows = machine.current.lanes(dtype), height()
    tall, short = (_microkernel(dtype, lanes, n) for n in (rows, rows - 1))
    return Microkernels(tall, short, rows, VECTORS * lanes)
