"""The microkernel of depthwise and narrowly grouped layers, whose lanes are channels.

    y[pixel, channel] = bias[channel] + sum over c, tap of w[c, tap, channel] * x[pixel + tap, c']

Here c' is input c of the channel's own group. Pixels are reached through tables of addresses, in
which padding points at zeros, so channels-last arrays are read and written where they lie.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    load,
    load_some,
    maximum,
    multiply_add,
    permutation,
    registers,
    splat,
    store,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import opaque, records, table_at
from convws._cpu.micro.epilogue import Finish, finisher
from convws._cpu.micro.gemm import KOffsets
from convws._cpu.micro.lookahead import fetch

PIXELS = (8, 7)  # pixels in a microkernel; either keeps the FMA units as busy as the loads allow
RUNS = {1: (1, 3, 5, 7), 2: (1, 3), 4: (1, 3), 8: (1, 3)}  # run lengths, by the group's size


class PixelTable(NamedTuple):
    """Pixel i lies at `table[i] + shift`."""

    table: int
    shift: int


class Stencil(NamedTuple):
    width: int  # pixels of one row
    channels: int
    x: PixelTable
    y: PixelTable  # an address of 0 marks a pixel that is not stored
    steps: int  # a table of `KOffsets`: each tap's offset in the table of x, and in the weights
    taps: int
    w: int
    input_pitch: int  # bytes between the weights of two input channels
    bias: int
    finish: Finish
    ahead: int  # where to start fetching x, in the order of memory
    lines: int  # cache lines that each microkernel prefetches


def _accumulator(
    kind: Vector, pixels: int, run: int, group: int, c: int, takes_maximum: bool
) -> Callable[..., None]:
    """Return a function that adds the products of inputs up to `c` of each group.

    Taps come in runs of `run` neighbouring pixels, which then share their loads.
    """
    earlier = (
        _accumulator(kind, pixels, run, group, c - 1, takes_maximum)
        if c
        else helper(lambda sums, stencil, x, channel: None)
    )
    own_input = permutation([lane - lane % group + c for lane in range(kind.lanes)])

    combine = (
        helper(lambda _, vector, total: maximum(total, vector)) if takes_maximum else multiply_add
    )

    def accumulate(sums: Any, stencil: Stencil, x: int, channel: int) -> None:
        earlier(sums, stencil, x, channel)
        weights, shift = registers(kind, run), opaque(stencil.x.shift + channel)
        steps, w = records(KOffsets, stencil.steps), stencil.w + c * stencil.input_pitch + channel
        tap = 0
        while tap < stencil.taps:
            addresses = table_at(x + steps[tap].a)
            for t in range(run):  # a maximum has no weights, and leaves out their loads
                weights[t] = load(kind, w + steps[tap + t].b)
            for i in range(pixels + run - 1):
                vector = own_input(load(kind, addresses[i] + shift))
                for t in range(run):
                    if t <= i and i - t < pixels:
                        sums[i - t] = combine(weights[t], vector, sums[i - t])
                unroll()
            tap = opaque(tap + run)

    return helper(accumulate)


@kernel
def microkernel(
    dtype: DType,
    lanes: int,
    pixels: int,
    run: int,
    group: int,
    activation: str | None,
    takes_maximum: bool,
) -> Body:
    kind, size = Vector(dtype, lanes), dtype.itemsize
    accumulate = _accumulator(kind, pixels, run, group, group - 1, takes_maximum)
    prepare, finished = finisher(kind, activation)

    def microkernel(stencil: Stencil) -> None:
        sums, last = registers(kind, pixels), max(0, stencil.channels - lanes)
        ahead = stencil.ahead
        for first in range(0, stencil.width, pixels):
            for c in range(0, stencil.channels, lanes):
                ahead = fetch(ahead, stencil.lines * ALIGNMENT)
                channel = min(c, last) * size  # the last vector steps back rather than overrun
                start = splat(kind, -math.inf) if takes_maximum else zeros(kind)
                if stencil.bias:
                    start = load_some(kind, stencil.bias + channel, stencil.channels, 1)
                for i in range(pixels):
                    sums[i] = start
                accumulate(sums, stencil, stencil.x.table + 8 * first, channel)
                addresses, shift = table_at(stencil.y.table + 8 * first), stencil.y.shift + channel
                prepared = prepare(stencil.finish)
                for i in range(pixels):
                    if addresses[i]:
                        place = addresses[i] + shift
                        store(place, finished(prepared, sums[i], place, lanes))
                    unroll()

    return microkernel
