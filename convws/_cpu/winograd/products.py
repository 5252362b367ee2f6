"""Winograd's microkernel, which sums in *runs*. Otherwise it is a plain case of `gemm`'s.

M is the tiles, N the output channels, and K the input channels and their replicas.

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
    load,
    registers,
    store,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque
from convws._cpu.micro.gemm import STEP_BYTES, Microkernels, Prefetch, Rows, product_steps

RUN = 32  # steps of k; adding shorter runs to C would cost more than it saves the check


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
    begin, advance = product_steps(kind, mr, vectors, turn=min(8, 96 // count))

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
        stop_step = product.steps + STEP_BYTES * product.k
        for row in range(first_row, stop_row, mr):
            height, c = min(mr, stop_row - row), product.c + row * product.c_pitch
            ahead = begin(product, a, b, row, height, fetched)
            fetched += ALIGNMENT * product.k
            step, adds = product.steps, product.adds
            while step < stop_step:
                stop = min(step + STEP_BYTES * product.run, stop_step)
                for i in range(count):
                    sums[i] = zeros(kind)
                ahead = advance(sums, a, b, step, stop, ahead)
                if adds:  # so that the branch is outside the unrolled loops
                    flush(sums, c, product.c_pitch, height, True)
                else:
                    flush(sums, c, product.c_pitch, height, False)
                step, adds = stop, 1

    return microkernel


def microkernels(dtype: DType, lanes: int, shape: machine.Shape) -> Microkernels:
    tall, short = (_microkernel(dtype, lanes, shape.rows - n, shape.vectors) for n in (0, 1))
    return Microkernels(tall, short, shape.rows, shape.vectors * lanes)
