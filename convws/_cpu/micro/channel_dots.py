"""The microkernel for few output channels: dot products along each pixel's input channels.

    C[m, n] = bias[n] + sum over k and channel of A[m, k, channel] * B[n, k, channel]

It takes the `Product` of `gemm`, in which a step is then a tap. Each lane has a sum of its own, and
the lanes are added up last. So its bits are not those of `gemm`, but no cut of M or N changes them.
"""

from typing import Any

from convws._core.geometry import DType, ceil_div
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    lane_sums,
    load,
    load_some,
    multiply_add,
    prefetch_early,
    registers,
    store,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import Table, local_table, opaque, records, table_at
from convws._cpu.machine import Shape
from convws._cpu.micro import gemm
from convws._cpu.micro.gemm import KOffsets, Product
from convws._cpu.micro.lookahead import fetch
from convws._cpu.pack.grid import blocks

_SUM_CYCLES = 3  # to add up an accumulator's lanes, and store the total
_TAP_CYCLES = 3


@kernel
def _microkernel(dtype: DType, lanes: int, mr: int, nr: int) -> Body:
    kind, scalar, size, count = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize, mr * nr
    add_up_lanes, vector_bytes = lane_sums(count), lanes * size

    def microkernel(product: Product, first_row: int, stop_row: int) -> None:
        sums, totals = registers(kind, count), registers(scalar, count)
        a, b, steps = local_table(mr), local_table(nr), records(KOffsets, product.steps)
        whole, rest = divmod(product.run.channels, lanes)
        coming, end = product.fetch.address, product.fetch.address + product.fetch.nbytes
        share = blocks(product.fetch.nbytes, blocks(product.m, mr) * blocks(product.n, nr))
        for row in range(first_row, stop_row, mr):
            for m in range(mr):  # spare rows repeat the last one, as spare columns do below
                offset = table_at(product.a.table)[min(row + m, stop_row - 1)]
                a[m] = opaque(product.a.address + offset)
            for column in range(0, product.n, nr):
                for n in range(nr):
                    b[n] = opaque(product.b + min(column + n, product.n - 1) * product.run.pitch)
                for i in range(count):
                    sums[i] = zeros(kind)
                coming = fetch(prefetch_early, coming, min(share, end - coming))
                for k in range(product.k):
                    in_a, in_b = steps[k]
                    stop = in_a + whole * vector_bytes
                    while in_a < stop:
                        accumulate(sums, a, b, in_a, in_b, lanes)
                        in_a, in_b = opaque(in_a + vector_bytes), opaque(in_b + vector_bytes)
                    if rest:
                        accumulate(sums, a, b, in_a, in_b, rest)
                add_up_lanes(sums, totals)
                store_totals(totals, product, row, stop_row, column)

    @helper
    def accumulate(sums: Any, a: Table, b: Table, in_a: int, in_b: int, channels: int) -> None:
        """The weights end in zeros, but whatever follows a pixel might be NaN."""
        for m in range(mr):
            pixel = load_some(kind, a[m] + in_a, channels, 1)
            for n in range(nr):
                sums[m * nr + n] = multiply_add(pixel, load(kind, b[n] + in_b), sums[m * nr + n])
            unroll()

    @helper
    def store_totals(totals: Any, product: Product, row: int, stop_row: int, column: int) -> None:
        for n in range(nr):
            place, bias = min(column + n, product.n - 1) * size, zeros(scalar)
            if product.start.kind:
                bias = load(scalar, product.start.address + place)
            for m in range(mr):
                offset = table_at(product.c.table)[min(row + m, stop_row - 1)]
                store(product.c.address + offset + place, totals[m * nr + n] + bias)
                unroll()
            unroll()

    return microkernel


def shapes() -> list[Shape]:
    """Return those of `gemm`, whose `vectors` are here output channels: each takes a register."""
    return [gemm.tallest(n + 1) for n in range(machine.current.shapes[0].vectors)]


def microkernel(dtype: DType, shape: Shape) -> Kernel:
    return _microkernel(dtype, machine.current.lanes(dtype), *shape)


def product_cycles(shape: Shape, m: int, n: int, taps: float, vectors: int) -> float:
    """Estimate a product whose pixels have this many vectors of channels."""
    costs, (mr, nr) = machine.current.costs, shape
    loads = costs.load * (2 * mr + nr)  # the pixels' may cross a line
    step = max(costs.fma * mr * nr + 0.1 * loads, loads)
    cycles = taps * (vectors * step + _TAP_CYCLES) + _SUM_CYCLES * mr * nr
    return costs.call + ceil_div(m, mr) * ceil_div(n, nr) * cycles
