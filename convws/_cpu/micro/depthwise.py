"""The microkernel of depthwise and narrowly grouped layers, whose lanes are channels.

    y[pixel, channel] = bias[channel] + sum over c, tap of w[c, tap, channel] * x[pixel + tap, c']

Here c' is input c of the channel's own group. Pixels are reached through tables of addresses, in
which padding points at zeros, so channels-last arrays can be read and written where they lie.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

from convws._core.geometry import DType
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    load,
    load_some,
    maximum,
    multiply_add,
    permutation,
    prefetch,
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


class TapRun(NamedTuple):
    """All the taps of a kernel's row, which share their loads; or else a single tap."""

    taps: int = 1
    stride: int = 1


RUNS = {  # by the group's size
    1: (TapRun(), *map(TapRun._make, product((3, 5, 7), (1, 2)))),
    **dict.fromkeys((2, 4, 8), (TapRun(), TapRun(3))),
}


def widths(run: TapRun, group: int) -> tuple[int, ...]:
    """Return the pixels that a microkernel may have. More pay where neighbours share every load."""
    is_shared = group == 1 and run.taps > 1 == run.stride
    return (12, 8, 7) if is_shared and machine.current.registers > 16 else (8, 7)


def paired_widths() -> dict[TapRun, int]:
    """Return the pixels of the microkernels that take two vectors of channels at a time.

    Those look up half as many addresses, and use more of each line that a vector straddles.
    """
    if machine.current.name == "avx512":
        return {TapRun(taps, stride): 8 // stride for taps, stride in product((3, 5), (1, 2))}
    return {TapRun(3, 2): 4} if machine.current.name == "avx2" else {}


class PixelTable(NamedTuple):
    """Pixel i lies at `table[i] + shift`."""

    table: int
    shift: int


class ComingRows(NamedTuple):
    """The rows of x that are prefetched while one row of y is made, each in the order of memory."""

    offsets: Sequence[int] = ()  # from the last tap's row
    nbytes: int = 0  # of each, for one vector of channels of a microkernel


class TileRows(NamedTuple):
    """A tile's rows, in entries of the tables."""

    stop: int
    pitch: int
    width: int


class Stencil(NamedTuple):
    rows: TileRows
    channels: int
    x: PixelTable
    y: PixelTable  # an address of 0 marks a pixel that is not stored
    steps: int  # a table of `KOffsets`: each tap's offset in the table of x, and in the weights
    taps: int
    w: int
    input_pitch: int  # bytes between the weights of two input channels
    bias: int
    finish: Finish
    last_tap: int  # its offset in the table of x
    coming: ComingRows
    probe: int  # bytes into a row of the table of x; that entry is padding only if all are
    padding: int  # the address that such an entry holds


def _accumulator(
    kind: Vector, pixels: int, run: TapRun, group: int, c: int, takes_maximum: bool
) -> Callable[..., None]:
    """Return a function that adds the products of inputs up to `c` of each group."""
    taps, stride = run
    earlier = (
        _accumulator(kind, pixels, run, group, c - 1, takes_maximum)
        if c
        else helper(lambda sums, stencil, x, probe, channel: None)
    )
    own_input = permutation([lane - lane % group + c for lane in range(kind.lanes)])

    combine = (
        helper(lambda _, vector, total: maximum(total, vector)) if takes_maximum else multiply_add
    )

    def accumulate(sums: Any, stencil: Stencil, x: int, probe: int, channel: int) -> None:
        earlier(sums, stencil, x, probe, channel)
        weights, shift = registers(kind, taps), opaque(stencil.x.shift + channel)
        steps, w = records(KOffsets, stencil.steps), stencil.w + c * stencil.input_pitch + channel
        tap = 0
        while tap < stencil.taps:
            if taps == 1 or table_at(probe + steps[tap].a)[0] != stencil.padding:
                even, odd = table_at(x + steps[tap].a), table_at(x + steps[tap + stride - 1].a)
                for t in range(taps):  # a maximum has no weights, and leaves out their loads
                    weights[t] = load(kind, w + steps[tap + t].b)
                for i in range((pixels - 1) * stride + taps):
                    address = odd[i // stride] if i % stride else even[i // stride]
                    vector = own_input(load(kind, address + shift))
                    for t in range(taps):
                        if 0 <= i - t < pixels * stride and (i - t) % stride == 0:
                            pixel = (i - t) // stride
                            sums[pixel] = combine(weights[t], vector, sums[pixel])
                        unroll()
                    unroll()
            tap = opaque(tap + taps)

    return helper(accumulate)


@helper
def _fetch_rows(coming: ComingRows, ahead: int) -> int:
    for row in range(len(coming.offsets)):
        fetch(prefetch, ahead + coming.offsets[row], coming.nbytes)
    return ahead + coming.nbytes


@kernel
def microkernel(
    dtype: DType,
    lanes: int,
    pixels: int,
    run: TapRun,
    group: int,
    activation: str | None,
    takes_maximum: bool,
) -> Body:
    kind, size = Vector(dtype, lanes), dtype.itemsize
    accumulate = _accumulator(kind, pixels, run, group, group - 1, takes_maximum)
    prepare, finished = finisher(kind, activation)

    def microkernel(stencil: Stencil) -> None:
        sums, last = registers(kind, pixels), max(0, stencil.channels - lanes)
        for row in range(0, 8 * stencil.rows.stop, 8 * stencil.rows.pitch):
            x, y = stencil.x.table + row, stencil.y.table + row
            ahead = table_at(x + stencil.last_tap)[0]
            width = stencil.rows.width if table_at(y)[0] else 0  # a row of a halo has no outputs
            for first in range(0, width, pixels):
                for c in range(0, stencil.channels, lanes):
                    ahead = _fetch_rows(stencil.coming, ahead)
                    channel = min(c, last) * size  # the last vector steps back, not to overrun
                    start = splat(kind, -math.inf) if takes_maximum else zeros(kind)
                    if stencil.bias:
                        start = load_some(kind, stencil.bias + channel, stencil.channels, 1)
                    for i in range(pixels):
                        sums[i] = start
                    accumulate(sums, stencil, x + 8 * first, x + stencil.probe, channel)
                    addresses, shift = table_at(y + 8 * first), stencil.y.shift + channel
                    prepared = prepare(stencil.finish)
                    for i in range(pixels):
                        if addresses[i]:
                            place = addresses[i] + shift
                            store(place, finished(prepared, sums[i], place, lanes))
                        unroll()

    return microkernel
