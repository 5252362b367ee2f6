"""Winograd's microkernel. M is the tiles, N the output channels, and K each replica's channels.

    for some rows, and for each *run* of channels:
        for segment (a replica, or a tap), and for each channel of the run:
            sums += A[row, segment, channel] * B[segment, channel]
        C += sums

Each run starts from zero. So a product is rounded at most `run + k / run` times instead of k times,
which is what makes the accuracy check affordable. Unlike `gemm`'s, a segment's channels lie side by
side in A, so no step reads a table.

With one vector to a row, every multiply-add would need a load of its own. So where registers allow,
one load takes two channels, and each output has two *chains* of sums, in neighbouring lanes.
"""

from typing import Any, NamedTuple

from convws._core.geometry import DType, Problem
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    SHUFFLE_BYTES,
    Lanes,
    Vector,
    broadcast,
    broadcast_pair,
    interleave,
    load,
    multiply_add,
    prefetch_early,
    registers,
    store,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import Table, local_table, opaque, records, table_at
from convws._cpu.micro import lookahead
from convws._cpu.micro.gemm import KOffsets, Microkernels, Prefetch, Rows, tallest

RUN = 32  # products in a chain; adding shorter runs to C would cost more than it saves the check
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
def _microkernel(dtype: DType, lanes: int, mr: int, vectors: int, chains: int) -> Body:
    kind, count, size = Vector(dtype, lanes), mr * vectors * chains, dtype.itemsize
    vector_bytes, group = lanes * size, SHUFFLE_BYTES // size
    turn = 1 << min(_MOST_STEPS, _TURN_PRODUCTS * chains // count).bit_length() - 1
    shuffles = group.bit_length() - 1
    turn = turn if vector_bytes > 16 else chains  # SSE2 would spill

    @helper
    def add_one(sums: Any, a: Table, at: int, b: int, pitch: int, has_two: bool) -> None:
        for i in range(count):  # the shorter side is the inner loop, and stays in registers
            m, v = (i // vectors, i % vectors) if mr >= vectors else (i % mr, i // mr)
            element, vector = broadcast(kind, a[m] + at), load(kind, b + v * vector_bytes)
            sums[m * vectors + v] = multiply_add(element, vector, sums[m * vectors + v])
            unroll()

    @helper
    def add_pair(sums: Any, a: Table, at: int, b: int, pitch: int, has_two: bool) -> None:
        second = load(kind, b + pitch) if has_two else zeros(kind)
        low, high = interleave(load(kind, b), second, group)
        for m in range(mr):
            if has_two:
                pair = broadcast_pair(kind, a[m] + at)
            else:  # the other chain must not meet it, since it may be infinite
                pair, _ = interleave(broadcast(kind, a[m] + at), zeros(kind), group)
            sums[2 * m] = multiply_add(pair, low, sums[2 * m])
            sums[2 * m + 1] = multiply_add(pair, high, sums[2 * m + 1])
            unroll()

    @helper
    def both_chains(sums: Any, m: int) -> Lanes:
        first, second = sums[2 * m], sums[2 * m + 1]
        for _ in range(shuffles):  # so many more undo the first
            first, second = interleave(first, second, group)
        return first + second

    accumulate = add_one if chains == 1 else add_pair
    total_of = helper(lambda sums, i: sums[i]) if chains == 1 else both_chains

    @helper
    def add_segment(
        sums: Any, a: Table, at: int, stop: int, b: int, pitch: int, ahead: Table
    ) -> None:
        """Until they run out, each step prefetches a line of the next B, or of the queue."""
        while at + turn * size <= stop:
            if ahead[0] < ahead[1]:
                for i in range(turn):
                    prefetch_early(ahead[0] + i * ALIGNMENT)
                ahead[0] += turn * ALIGNMENT
            if ahead[2] < ahead[3]:
                for i in range(turn):
                    prefetch_early(table_at(ahead[2])[i])
                ahead[2] += 8 * turn
            for i in range(turn // chains):
                accumulate(sums, a, at + i * chains * size, b, pitch, True)
                b = opaque(b + chains * pitch)
                unroll()
            at = opaque(at + turn * size)
        while at + chains * size <= stop:
            accumulate(sums, a, at, b, pitch, True)
            at, b = opaque(at + chains * size), b + chains * pitch
        if chains > 1 and at < stop:
            accumulate(sums, a, at, b, pitch, False)

    @helper
    def flush(sums: Any, c: int, pitch: int, height: int, adds: bool) -> None:
        for m in range(mr):
            for v in range(vectors):
                if m < height:
                    at, total = c + v * vector_bytes, total_of(sums, m * vectors + v)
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


def most_chains() -> int:
    return 2 if machine.current.registers > 16 else 1


def count_chains(problem: Problem) -> int:
    """They decide the bits, so a narrow panel of a wider layer has just one."""
    lanes = machine.for_outputs(problem).lanes(problem.dtype)
    return most_chains() if problem.geometry.group_outputs <= lanes else 1


def one_vector_kernel(dtype: DType, lanes: int) -> Kernel:
    """Return the microkernel of the direct sums."""
    return _microkernel(dtype, lanes, tallest(1).rows, 1, most_chains())


def microkernels(dtype: DType, lanes: int, shape: machine.Shape, chains: int) -> Microkernels:
    rows, vectors = shape
    tall, short = (_microkernel(dtype, lanes, rows - n, vectors, chains) for n in (0, 1))
    return Microkernels(tall, short, rows, vectors * lanes)
