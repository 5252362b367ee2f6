"""Winograd's microkernel, which sums in *runs*. Otherwise it is a plain case of `gemm`'s.

Each run of k starts from zero and is then added to C. So a product is rounded at most
`run + k / run` times instead of k times, which is what makes the accuracy check affordable.
"""

from typing import Any, NamedTuple

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    broadcast,
    load,
    multiply_add,
    prefetch,
    registers,
    store,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import Table, call, local_table, opaque, records, table_at
from convws._cpu.micro import lookahead
from convws._cpu.micro.gemm import STEP_BYTES, KOffsets, Microkernels, Prefetch, Rows

RUN = 32  # steps of k; adding shorter runs to C would cost more than it saves the check
_SCALE = ALIGNMENT // STEP_BYTES


class Product(NamedTuple):
    """As `gemm`'s, but N is the microkernel's width, and the rows of C are evenly spaced."""

    m: int
    k: int
    run: int
    a: Rows
    b: int
    steps: int
    c: int
    c_pitch: int
    adds: int  # whether C already holds earlier runs
    fetch: Prefetch


@kernel
def _microkernel(dtype: DType, lanes: int, mr: int, vectors: int) -> Body:
    kind, count, vector_bytes = Vector(dtype, lanes), mr * vectors, lanes * dtype.itemsize
    turn = min(8, 96 // count) if vector_bytes > 16 else 1  # SSE2 would spill

    @helper
    def accumulate(sums: Any, a: Table, b: int, step: int) -> None:
        offsets = records(KOffsets, step)[0]
        for i in range(count):
            m, v = divmod(i, vectors)
            element = broadcast(kind, a[m] + offsets.a)
            sums[i] = multiply_add(element, load(kind, b + offsets.b + v * vector_bytes), sums[i])
            unroll()

    @helper
    def flush(sums: Any, c: int, pitch: int, height: int, adds: bool) -> None:
        for m in range(mr):
            for v in range(vectors):
                if m < height:
                    at, total = c + v * vector_bytes, sums[m * vectors + v]
                    store(at, total + load(kind, at) if adds else total)
                unroll()
            c = opaque(c + pitch)
            unroll()

    def microkernel(product: Product, first_row: int, stop_row: int) -> None:
        sums, a, b, fetched = registers(kind, count), local_table(mr), product.b, 0
        first_step, stop_step = product.steps, product.steps + STEP_BYTES * product.k
        for row in range(first_row, stop_row, mr):
            height, c = min(mr, stop_row - row), product.c + row * product.c_pitch
            offsets = table_at(product.a.table + 8 * row)
            for m in range(mr):  # spare rows repeat the last one
                a[m] = opaque(product.a.address + offsets[min(m, height - 1)])
            # Until they run out, each step prefetches a line of the next B and of the queue.
            fetches = fetched < product.fetch.nbytes
            ahead = product.fetch.address + fetched if fetches else b
            ahead = opaque(ahead - first_step * _SCALE)
            fetched += ALIGNMENT * product.k
            step, (entry, lines) = first_step, lookahead.take(product.fetch.queue, product.k)
            stop_queue, adds = first_step + STEP_BYTES * lines, product.adds
            while step < stop_step:
                stop = min(step + STEP_BYTES * product.run, stop_step)
                for i in range(count):
                    sums[i] = zeros(kind)
                while step < min(stop, stop_queue):
                    accumulate(sums, a, b, step)
                    prefetch(ahead + step * _SCALE)
                    prefetch(table_at(entry)[0])
                    step, entry = opaque(step + STEP_BYTES), entry + 8
                last_turn = 0 if fetches else stop - turn * STEP_BYTES
                while step <= last_turn:
                    for i in range(turn):
                        accumulate(sums, a, b, step + i * STEP_BYTES)
                        unroll()
                    step = opaque(step + turn * STEP_BYTES)
                while step < stop:
                    accumulate(sums, a, b, step)
                    prefetch(ahead + step * _SCALE)
                    step = opaque(step + STEP_BYTES)
                if adds:  # so that the branch is outside the unrolled loops
                    flush(sums, c, product.c_pitch, height, True)
                else:
                    flush(sums, c, product.c_pitch, height, False)
                adds = 1

    return microkernel


def microkernels(dtype: DType, shape: machine.Shape) -> Microkernels:
    lanes = machine.current.lanes(dtype)
    tall, short = (_microkernel(dtype, lanes, shape.rows - n, shape.vectors) for n in (0, 1))
    return Microkernels(tall, short, shape.rows, shape.vectors * lanes)


@helper
def multiply(kernels: Microkernels, product: Product) -> None:
    tiles = (product.m + kernels.rows - 1) // kernels.rows
    border = max(0, product.m - tiles * (kernels.rows - 1)) * kernels.rows
    if border:
        call(kernels.tall, product, 0, border)
    if border < product.m:
        call(kernels.short, product, border, product.m)
