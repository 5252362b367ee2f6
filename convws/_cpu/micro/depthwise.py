"""The microkernel of depthwise and narrowly grouped layers, whose lanes are channels.

    y[pixel, channel] = bias[channel] + sum over c, tap of w[c, tap, channel] * x[pixel + tap, c']

Here c' is input c of the channel's own group. Pixels are reached through tables of addresses, in
which padding points at zeros, so channels-last arrays can be read and written where they lie.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

from convws._core.geometry import DType
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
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
from convws._cpu.micro.epilogue import USUAL, Finish, finisher
from convws._cpu.micro.gemm import KOffsets
from convws._cpu.micro.lookahead import fetch


class TapRun(NamedTuple):
    """All the taps of a kernel's row, which share their loads; or else a single tap."""

    taps: int = 1
    stride: int = 1


SLIDING = 0  # taps: any number, whose pixels pass through a ring of registers
RUNS = {  # by the group's size
    1: (TapRun(), *map(TapRun._make, product((3, 5, 7, SLIDING), (1, 2)))),
    **dict.fromkeys((2, 4, 8), (TapRun(), TapRun(3))),
}


def fuses(run: TapRun, group: int, activation: str | None) -> bool:
    """Whether there is such a microkernel. The rarer ones are not compiled for every activation."""
    is_common = group == 1 and run.taps != SLIDING and run != TapRun(7, 2)
    return is_common or activation in USUAL


class Patch(NamedTuple):
    """The pixels of y that a microkernel makes at once. Its rows lie along the outermost axis."""

    rows: int
    width: int


def patches(run: TapRun, group: int) -> tuple[Patch, ...]:
    """Larger ones pay where neighbours share most of their loads."""
    has_room = machine.current.registers > 16
    if run.taps == SLIDING:  # a pixel takes a sum, and `stride` places in the ring
        widths = ((8, 14), (8,)) if has_room else ((7,), (5,))
        return tuple(Patch(1, width) for width in widths[run.stride - 1])
    if group > 1 or run.taps < 2 * run.stride or not has_room:
        return Patch(1, 8), Patch(1, 7)
    if run.stride > 1:
        return Patch(1, 8), Patch(2, 7)
    return Patch(1, 12), Patch(2, 8), Patch(2, 7)


def paired_patches() -> dict[TapRun, Patch]:
    """Return those of the microkernels that take two vectors of channels at a time.

    Those look up half as many addresses, and use more of each line that a vector straddles.
    """
    if machine.current.name == "avx512":
        return {TapRun(3): Patch(1, 8), TapRun(5): Patch(1, 8), TapRun(3, 2): Patch(1, 4)}
    return {TapRun(3, 2): Patch(1, 4)} if machine.current.name == "avx2" else {}


class ComingRows(NamedTuple):
    """What is prefetched of an array while a microkernel runs, each row in the order of memory."""

    offsets: Sequence[int] = ()  # from a patch's first pixel of y, or from that pixel's last tap
    nbytes: int = 0  # of each, for one vector of channels


class PixelTable(NamedTuple):
    """Pixel i lies at `table[i] + shift`."""

    table: int
    shift: int
    coming: ComingRows


class TileRows(NamedTuple):
    """A tile's rows, in entries of the tables."""

    stop: int
    pitch: int
    outer_pitch: int  # between the rows of a patch
    width: int


class Stencil(NamedTuple):
    rows: TileRows
    channels: int
    x: PixelTable
    y: PixelTable  # an address of 0 marks a pixel that is not stored
    steps: int  # a table of `KOffsets`: each tap's offset in the table of x, and in the weights
    taps: int
    row_taps: int
    lag: int  # taps: a patch's second row meets each row of x so much earlier than its first
    w: int
    input_pitch: int  # bytes between the weights of two input channels
    bias: int
    finish: Finish
    last_tap: int  # its offset in the table of x
    probe: int  # bytes into a row of the table of x; that entry is padding only if all are
    padding: int  # the address that such an entry holds


def _combiner(takes_maximum: bool) -> Any:
    return helper(lambda _, x, total: maximum(total, x)) if takes_maximum else multiply_add


@functools.cache
def _sliding_accumulator(
    kind: Vector, width: int, stride: int, takes_maximum: bool
) -> Callable[..., None]:
    """Each tap loads one new pixel. The loop is unrolled for one turn of the ring."""
    combine, places, ahead = _combiner(takes_maximum), width * stride, (width - 1) * stride

    @helper
    def pixel(even: int, odd: int, i: int, shift: int) -> Lanes:
        return load(kind, table_at(odd if i % stride else even)[i // stride] + shift)

    def accumulate(sums: Any, stencil: Stencil, x: int, probe: int, channel: int) -> None:
        ring, shift = registers(kind, places), opaque(stencil.x.shift + channel)
        steps, w = records(KOffsets, stencil.steps), stencil.w + channel
        for first in range(0, stencil.taps, stencil.row_taps):
            if table_at(probe + steps[first].a)[0] == stencil.padding:
                continue
            even, odd = x + steps[first].a, x + steps[first + stride - 1].a
            for i in range(ahead):
                ring[i] = pixel(even, odd, i, shift)
                unroll()
            tap, stop = first, first + stencil.row_taps
            while tap < stop:
                for t in range(places):
                    if tap + t == stop:
                        break
                    ring[(t + ahead) % places] = pixel(even, odd, t + ahead, shift)
                    weight = load(kind, w + steps[tap + t].b)
                    for i in range(width):
                        sums[i] = combine(weight, ring[(t + i * stride) % places], sums[i])
                        unroll()
                    unroll()
                even, odd, tap = even + 8 * width, odd + 8 * width, opaque(tap + places)

    return helper(accumulate)


@functools.cache  # activations share it, and so compile it once
def _accumulator(
    kind: Vector, patch: Patch, run: TapRun, group: int, c: int, takes_maximum: bool
) -> Callable[..., None]:
    """Return a function that adds the products of inputs up to `c` of each group.

    With two rows it has three parts: the rows of x that only the first meets, those that both
    meet, and those that only the second meets. So each sum keeps the order of its taps.
    """
    (rows, width), (taps, stride), weight_count = patch, run, patch.rows * run.taps
    earlier = (
        _accumulator(kind, patch, run, group, c - 1, takes_maximum)
        if c
        else helper(lambda sums, stencil, x, probe, channel: None)
    )
    own_input = permutation([lane - lane % group + c for lane in range(kind.lanes)])
    combine = _combiner(takes_maximum)

    def accumulate(sums: Any, stencil: Stencil, x: int, probe: int, channel: int) -> None:
        earlier(sums, stencil, x, probe, channel)
        weights, shift = registers(kind, weight_count), opaque(stencil.x.shift + channel)
        steps, w = records(KOffsets, stencil.steps), stencil.w + c * stencil.input_pitch + channel
        for part in range(2 * rows - 1):
            top, count = part // 2, taps * (1 + part % 2)
            tap = stencil.taps - stencil.lag if top else part * stencil.lag
            while tap < (stencil.lag if part < rows - 1 else stencil.taps):
                down = 8 * top * stencil.rows.outer_pitch
                if taps == 1 or table_at(probe + down + steps[tap].a)[0] != stencil.padding:
                    even = table_at(x + down + steps[tap].a)
                    odd = table_at(x + down + steps[tap + stride - 1].a)
                    for t in range(weight_count):
                        if t < count:  # a maximum has no weights, and leaves out their loads
                            step = steps[tap + t % taps - t // taps * stencil.lag]
                            weights[t] = load(kind, w + step.b)
                        unroll()
                    for i in range((width - 1) * stride + taps):
                        address = odd[i // stride] if i % stride else even[i // stride]
                        vector = own_input(load(kind, address + shift))
                        for t in range(weight_count):
                            start = i - t % taps
                            if t < count and 0 <= start < width * stride and start % stride == 0:
                                pixel = (top + t // taps) * width + start // stride
                                sums[pixel] = combine(weights[t], vector, sums[pixel])
                            unroll()
                        unroll()
                tap = opaque(tap + taps)
            unroll()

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
    patch: Patch,
    run: TapRun,
    group: int,
    activation: str | None,
    takes_maximum: bool,
) -> Body:
    kind, size = Vector(dtype, lanes), dtype.itemsize
    (rows, width), pixels = patch, patch.rows * patch.width
    if run.taps == SLIDING:
        accumulate = _sliding_accumulator(kind, width, run.stride, takes_maximum)
    else:
        accumulate = _accumulator(kind, patch, run, group, group - 1, takes_maximum)
    prepare, finished = finisher(kind, activation)

    def microkernel(stencil: Stencil) -> None:
        sums, last = registers(kind, pixels), max(0, stencil.channels - lanes)
        outer_pitch, length = stencil.rows.outer_pitch, stencil.rows.width
        row, inner_stop = 0, outer_pitch
        while row < stencil.rows.stop:
            x, y = stencil.x.table + 8 * row, stencil.y.table + 8 * row
            x_ahead, y_ahead = table_at(x + stencil.last_tap)[0], table_at(y)[0]
            for first in range(0, length if y_ahead else 0, width):  # a halo has no outputs
                for c in range(0, stencil.channels, lanes):
                    x_ahead = _fetch_rows(stencil.x.coming, x_ahead)
                    if rows > 1:  # the hardware follows the stores of one row
                        y_ahead = _fetch_rows(stencil.y.coming, y_ahead)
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
                        address = addresses[i // width * outer_pitch + i % width]
                        # Past its end, a row's sums are wrong. A later row would replace them.
                        if address and (rows == 1 or first + i % width < length):
                            place = address + shift
                            store(place, finished(prepared, sums[i], place, lanes))
                        unroll()
            row += stencil.rows.pitch
            if row == inner_stop:
                row, inner_stop = row + (rows - 1) * outer_pitch, inner_stop + rows * outer_pitch

    return microkernel
