"""Winograd's microkernel. M is the tiles, N the output channels, and K each replica's channels.

    for some rows, and for each *run* of channels:
        for segment (a replica, or a tap), and for each channel of the run:
            sums += A[row, segment, channel] * B[segment, channel]
        C += sums

Each run starts from zero. So a product is rounded at most `run + k / run` times instead of k times,
which is what makes the accuracy check affordable. Unlike `gemm`'s, a segment's channels lie side by
side in A, so no step reads a table. With one vector to a row, loads are what bounds it.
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
from convws._cpu.jit.structs import Table, local_table, opaque, records, table_at
from convws._cpu.micro import lookahead
from convws._cpu.micro.gemm import KOffsets, Microkernels, Prefetch, Rows

RUN = 32  # products; adding shorter runs to C would cost more than it saves the check
_TURN_PRODUCTS, _MOST_STEPS = 96, 8  # of one turn of the loop over channels


class Product(NamedTuple):
    """N is the microkernel's width, and the rows of C are evenly spaced."""

    m: int
    channels: int
    run: int  # in channels
    segments: int
    starts: int  # a table of `KOffsets`, for each segment's first channel
    a: Rows
    b: int
    b_pitch: int  # from one channel to the next
    c: int
    c_pitch: int
    adds: int  # whether C already holds earlier runs
    fetch: Prefetch


@kernel
def _microkernel(dtype: DType, lanes: int, mr: int, vectors: int) -> Body:
    kind, count, size = Vector(dtype, lanes), mr * vectors, dtype.itemsize
    vector_bytes = lanes * size
    turn = 1 << min(_MOST_STEPS, _TURN_PRODUCTS // count).bit_length() - 1
    turn = turn if vector_bytes > 16 else 1  # SSE2 would spill

    @helper
    def accumulate(sums: Any, a: Table, at: int, b: int) -> None:
        for i in range(count):  # the shorter side is the inner loop, and stays in registers
            m, v = (i // vectors, i % vectors) if mr >= vectors else (i % mr, i // mr)
            element, vector = broadcast(kind, a[m] + at), load(kind, b + v * vector_bytes)
            sums[m * vectors + v] = multiply_add(element, vector, sums[m * vectors + v])
            unroll()

    @helper
    def add_segment(
        sums: Any, a: Table, at: int, stop: int, b: int, pitch: int, ahead: Table
    ) -> None:
        """Until they run out, each step prefetches a line of the next B, or of the queue."""
        while at + turn * size <= stop:
            if ahead[0] < ahead[1]:
                for i in range(turn):
                    prefetch(ahead[0] + i * ALIGNMENT)
                ahead[0] += turn * ALIGNMENT
            if ahead[2] < ahead[3]:
                for i in range(turn):
                    prefetch(table_at(ahead[2])[i])
                ahead[2] += 8 * turn
            for i in range(turn):
                accumulate(sums, a, at + i * size, b)
                b = opaque(b + pitch)
                unroll()
            at = opaque(at + turn * size)
        while at < stop:
            accumulate(sums, a, at, b)
            at, b = opaque(at + size), b + pitch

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
        sums, a, ahead = registers(kind, count), local_table(mr), local_table(4)
        starts, channels, run = records(KOffsets, product.starts), product.channels, product.run
        pitch, corner, offsets = product.b_pitch, product.a.address, table_at(product.a.table)
        steps = (stop_row - first_row + mr - 1) // mr * product.segments * channels
        entry, lines = lookahead.take(product.fetch.queue, steps)
        ahead[0], ahead[1] = product.fetch.address, product.fetch.address + product.fetch.nbytes
        ahead[2], ahead[3] = entry, entry + 8 * lines
        for row in range(first_row, stop_row, mr):
            height, c = min(mr, stop_row - row), product.c + row * product.c_pitch
            for m in range(mr):  # spare rows repeat the last one
                a[m] = opaque(corner + offsets[min(row + m, stop_row - 1)])
            first = 0
            while first < channels:
                stop = min(first + run, channels)
                for i in range(count):
                    sums[i] = zeros(kind)
                for segment in range(product.segments):
                    at, b = starts[segment].a, product.b + starts[segment].b + first * pitch
                    add_segment(sums, a, at + first * size, at + stop * size, b, pitch, ahead)
                if first or product.adds:  # so that the branch is outside the unrolled loops
                    flush(sums, c, product.c_pitch, height, True)
                else:
                    flush(sums, c, product.c_pitch, height, False)
                first = stop

    return microkernel


def microkernels(dtype: DType, lanes: int, shape: machine.Shape) -> Microkernels:
    tall, short = (_microkernel(dtype, lanes, shape.rows - n, shape.vectors) for n in (0, 1))
    return Microkernels(tall, short, shape.rows, shape.vectors * lanes)
