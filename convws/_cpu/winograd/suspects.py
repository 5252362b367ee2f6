"""Winograd's side of the accuracy check (see `accuracy`): its error bound, and its partial sums.

At point p of a tile, U_p and V_p are the transformed weights and inputs, over the channels. Let r
be how often each product is rounded (see `products`), and u half of eps. However those roundings
fall, their sum errs by at most u * |r * U_p|_2 * |V_p|_2, by Cauchy-Schwarz. Output (i, j) is taken
to err by at most

    E = u * g_i * g_j * (sqrt(sum over p of (s_p * |r * U_p|_2 * |V_p|_2)**2) + 4 * |w|_2 * |x|_2)

g is the transforms' `error_growth`, s their `point_shares`, and |x| the largest norm of a pixel.
Two things here are a model, as the FFT's bound is. The last term stands for the transforms' own
roundings. And in float32 the points' errors are added as if independent: if all agree, they can
reach 3.5 times that under a 3x3 kernel, and allowing for it would reject much of real layers.
`tests/helpers/fuzz_precision.py` searches for data that passes E.

The norms give one more lower bound on S, which clears most tiles of dense data without a look at
their outputs. For any level m, |w| = m - d + e, with deficits d and excesses e of at least 0. So

    S >= m * |x|_1 - |d|_2 * |x|_2 + any partial sum of e * |x|,    with the whole window's norms.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem
from convws._cpu import machine
from convws._cpu.accuracy import Suspects, compacted, shortfall, suspect_filter
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    any_less,
    broadcast,
    larger,
    load,
    multiply_add,
    registers,
    smaller,
    splat,
    square_root,
    store,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque, table_at
from convws._cpu.pack.window import clear
from convws._cpu.precision import least_square, tolerance
from convws._cpu.winograd.filter_statistics import (
    CHAINS,
    LARGEST,
    LEVELS,
    MOST_SAMPLED,
    NORM,
    SUMMARY_VECTORS,
)
from convws._cpu.winograd.filters import Filters, window_taps
from convws._cpu.winograd.input_statistics import TILE_VALUES, WINDOW_MAPS, InputStatistics
from convws._cpu.winograd.patches import Patches, Transformer
from convws._cpu.winograd.transforms import error_growth

_BATCH = 128  # suspects that are listed before their partial sums are taken, in L1
_GIVE_UP_AFTER = 4  # ranks after which a suspect may be given up; fewer if there are few
_LEAST_PROGRESS = 1 / 16  # the share of its shortfall that a partial sum must have reached by then
_TRANSFORM_ROUNDINGS = 4.0
_SLOT_BITS = 16  # a suspect's word has its pixel's offset in a map, above its shortfall's offset


class TileOutput(NamedTuple):
    growth: float
    row: int
    column: int


class Check(NamedTuple):
    kernel: Kernel
    rounding: float  # u over the tolerance; 0 if outputs only have to be finite
    underflow: float  # the least threshold
    points: int
    tile: Sequence[TileOutput]  # in falling order of growth
    pixels: Sequence[int]  # for each tap, its first rank's offset from the window's first pixel
    inputs: InputStatistics
    vector_pitch: int  # bytes between the statistics of two vectors of filters
    capacity: int  # the most suspects that are listed at a time

    @property
    def scratch_bytes(self) -> int:
        return self.capacity * (3 * machine.current.vector_bytes + 8) + 8 * len(self.pixels)


class Outputs(NamedTuple):
    """One patch of one panel, back from its transform."""

    plane: int
    height: int
    width: int
    vectors: int
    bias: int
    peaks: int
    inputs: int  # the address of the input statistics
    filters: int  # the address of the filter statistics
    scratch: int
    marks: int  # an "any" flag, then a word per pixel, with a bit for each vector to sum directly


class _Round(NamedTuple):
    """One rank of each tap."""

    taps: int
    pixels: int  # a copy of `Check.pixels`
    slots: int  # for each suspect: its shortfall, its level, and the shortfall that it began with
    inputs: int
    magnitudes: int


@helper
def _mark(outputs: Outputs, row: int, column: int, vector: int) -> None:
    marks = table_at(outputs.marks)
    if not marks[0]:
        clear(outputs.marks + 8, 8 * outputs.height * outputs.width)
        marks[0] = 1
    marks[1 + row * outputs.width + column] |= 1 << vector


@kernel
def _check(dtype: DType, lanes: int) -> Body:
    kind, size, vector_bytes = Vector(dtype, lanes), dtype.itemsize, lanes * dtype.itemsize
    least = least_square(dtype)
    most = float(np.finfo(dtype).max) / 2**16  # with a peak below this, no output overflows

    @helper
    def norm_bound(levels: int, ratio: int) -> tuple[Lanes, Lanes]:
        """Return the lower bound from a window's norms, as a share of its 1-norm, and its level."""
        share = best = zeros(kind)
        for at in (levels, levels + 2 * vector_bytes):
            level = load(kind, at)
            own = level - load(kind, at + vector_bytes) * broadcast(kind, ratio)
            share, best = larger(own, share), where_less(share, own, level, best)
            unroll()
        return share, best

    @helper
    def point_squares(job: Check, weights: int, inputs: int) -> Lanes:
        totals, stop = registers(kind, CHAINS), inputs + job.points * size
        for i in range(CHAINS):
            totals[i] = zeros(kind)
        while inputs < stop:
            for i in range(CHAINS):
                x, w = broadcast(kind, inputs + i * size), load(kind, weights + i * vector_bytes)
                totals[i] = multiply_add(x, w, totals[i])
            inputs, weights = opaque(inputs + CHAINS * size), weights + CHAINS * vector_bytes
        return (totals[0] + totals[1]) + (totals[2] + totals[3])

    @helper
    def threshold(job: Check, summary: int, norms: int, peak: Lanes) -> Lanes:
        """Return a tile's threshold at a growth of 1, or `most` if its values may overflow."""
        zero, limit = zeros(kind), splat(kind, most)
        bound = zero
        if job.rounding:
            norm = load(kind, summary + NORM * vector_bytes)
            error = norm * broadcast(kind, norms) * splat(kind, _TRANSFORM_ROUNDINGS)
            points = summary + SUMMARY_VECTORS * vector_bytes
            squares = point_squares(job, points, norms + TILE_VALUES * size)
            unit = larger(load(kind, summary + LARGEST * vector_bytes), splat(kind, least))
            error = multiply_add(unit, square_root(squares), error)
            bound = multiply_add(error, splat(kind, job.rounding), splat(kind, job.underflow))
            # A tile or a filter of zeros gives exact zeros. The peak shows subnormal inputs.
            both = smaller(broadcast(kind, norms + size) + peak, norm)
            bound = where_less(zero, both, bound, zero)
        return where_less(bound + peak, limit, bound, limit)

    @helper
    def remaining(products: _Round, word: int) -> Lanes:
        place, total = products.slots + (word & (1 << _SLOT_BITS) - 1), zeros(kind)
        level, pitch = load(kind, place + vector_bytes), products.taps * vector_bytes
        inputs, weights, tap = products.inputs + (word >> _SLOT_BITS), products.magnitudes, 0
        while tap < products.taps:
            x = inputs + table_at(products.pixels)[tap]
            w = load(kind, weights + (table_at(x)[0] & MOST_SAMPLED - 1) * pitch)
            total = multiply_add(broadcast(kind, x), larger(w - level, zeros(kind)), total)
            tap, weights = opaque(tap + 1), weights + vector_bytes
        left = load(kind, place) - total
        store(place, left)
        return left

    without_cleared = suspect_filter(kind, remaining)

    @helper
    def give_up(job: Check, outputs: Outputs, vector: int, word: int) -> None:
        row, rest = divmod(word >> _SLOT_BITS, job.inputs.row_pitch)
        _mark(outputs, row, rest // size, vector)

    @helper
    def without_slow(job: Check, outputs: Outputs, vector: int, suspects: Suspects) -> Suspects:
        """Give up those whose partial sums grow too slowly to be worth finishing."""
        words, kept = table_at(suspects.table), 0
        for i in range(suspects.number):
            word = words[kept] = words[i]
            place = outputs.scratch + (word & (1 << _SLOT_BITS) - 1)
            at_first = load(kind, place + 2 * vector_bytes)
            if any_less(at_first * splat(kind, 1 - _LEAST_PROGRESS), load(kind, place)):
                give_up(job, outputs, vector, word)
            else:
                kept += 1
        return Suspects(suspects.table, kept)

    @helper
    def take_partial_sums(
        job: Check, outputs: Outputs, vector: int, magnitudes: int, suspects: Suspects
    ) -> None:
        suspects, ranks = compacted(suspects), job.inputs.ranks
        pixels = suspects.table + 8 * job.capacity
        for rank in range(ranks):
            if rank == min(_GIVE_UP_AFTER, ranks // 4 + 1):
                suspects = without_slow(job, outputs, vector, suspects)
            if suspects.number == 0:
                return
            inputs = outputs.inputs + rank * job.inputs.map_bytes
            products = _Round(len(job.pixels), pixels, outputs.scratch, inputs, magnitudes)
            suspects = without_cleared(suspects, products)
        for i in range(suspects.number):
            give_up(job, outputs, vector, table_at(suspects.table)[i])

    def check(job: Check, y: Transformer, outputs: Outputs) -> None:
        table_at(outputs.marks)[0] = 0
        shortfalls, pixel_bytes, map_bytes = outputs.scratch, y.pixel_bytes, job.inputs.map_bytes
        windows = outputs.inputs + job.inputs.maps_offset - WINDOW_MAPS * map_bytes
        words, zero = shortfalls + 3 * job.capacity * vector_bytes, zeros(kind)
        for i in range(len(job.pixels)):
            table_at(words)[job.capacity + i] = job.pixels[i]
        row_pitch, plane_pitch = job.inputs.row_pitch, y.row_pitch
        for v in range(outputs.vectors):
            at, plane, tile, count = v * vector_bytes, outputs.plane + v * vector_bytes, 0, 0
            bias = load(kind, outputs.bias + at) if outputs.bias else zeros(kind)
            summary = outputs.filters + v * job.vector_pitch
            levels = summary + LEVELS * vector_bytes
            magnitudes = summary + (SUMMARY_VECTORS + job.points) * vector_bytes
            for top in range(0, outputs.height, y.rows.outputs):
                rows = min(y.rows.outputs, outputs.height - top)
                for left in range(0, outputs.width, y.columns.outputs):
                    columns = min(y.columns.outputs, outputs.width - left)
                    peak = load(kind, outputs.peaks + tile * pixel_bytes + at)
                    norms = outputs.inputs + tile * job.inputs.tile_pitch
                    bound = threshold(job, summary, norms, peak)
                    tile += 1
                    if any_less(splat(kind, most / 2), bound):
                        for i in range(rows * columns):
                            _mark(outputs, top + i // columns, left + i % columns, v)
                        continue
                    if not any_less(zero, bound):
                        continue
                    if count + rows * columns > job.capacity:
                        take_partial_sums(job, outputs, v, magnitudes, Suspects(words, count))
                        count = 0
                    needed = bound * broadcast(kind, norms + 2 * size)
                    known, _ = norm_bound(levels, norms + 3 * size)
                    for i in range(len(job.tile)):
                        output = job.tile[i]
                        growth = splat(kind, output.growth)
                        if not any_less(known, needed * growth):  # nor will the later ones
                            break
                        if output.row >= rows or output.column >= columns:
                            continue
                        row, column = top + output.row, left + output.column
                        pixel, slot = row * row_pitch + column * size, 3 * count * vector_bytes
                        own = bound * growth * broadcast(kind, windows + 2 * map_bytes + pixel)
                        value = load(kind, plane + row * plane_pitch + column * pixel_bytes) - bias
                        share, level = norm_bound(levels, windows + map_bytes + pixel)
                        own = shortfall(kind, value, own) - share / broadcast(kind, windows + pixel)
                        store(shortfalls + slot, own)
                        store(shortfalls + slot + vector_bytes, level)
                        store(shortfalls + slot + 2 * vector_bytes, own)
                        word = (pixel << _SLOT_BITS) + slot
                        table_at(words)[count], count = word | any_less(zero, own) - 1, count + 1
            take_partial_sums(job, outputs, v, magnitudes, Suspects(words, count))

    return check


def make_check(
    problem: Problem, patches: Patches, filters: Filters, inputs: InputStatistics
) -> Check:
    dtype, allowed, channels = problem.dtype, tolerance(problem), problem.geometry.group_inputs
    info, depth = np.finfo(dtype), channels * len(filters.replicas)
    rounding = float(info.eps) / 2 / allowed if allowed else 0.0
    down, across = (enumerate(error_growth(side.points, side.taps)) for side in patches[-2:])
    # In float64 there is room for all points to err the same way, again by Cauchy-Schwarz.
    agreement = math.sqrt(filters.statistics.points) if dtype.itemsize == 8 else 1
    tile = [
        TileOutput(agreement * g * h, i, j) for (i, g), (j, h) in itertools.product(down, across)
    ]
    pixels = tuple(
        inputs.maps_offset
        + replica * inputs.replica_pitch
        + row * inputs.row_pitch
        + column * dtype.itemsize
        for replica, row, column in window_taps(filters.replicas)
    )
    return Check(
        kernel=_check(dtype, machine.current.lanes(dtype)),
        rounding=rounding,
        underflow=float(info.tiny) * (1 + 2 * rounding * depth),
        points=filters.statistics.points,
        tile=tuple(sorted(tile, reverse=True)),
        pixels=pixels,
        inputs=inputs,
        vector_pitch=filters.statistics.vector_pitch,
        capacity=min(_BATCH, patches.height * patches.width * len(tile)),
    )
