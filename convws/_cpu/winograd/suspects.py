"""Winograd's side of the accuracy check (see `accuracy`): its error bound, and its partial sums.

With u for half of eps, output (i, j) of a tile is taken to err by at most

    E = u * g_i * g_j * (  (4 + repeats**2 * D / C**2) * |w|_2 * |x|_2
                         + max(1.3 * D * peak, prefix * |x|_1))

g is the transforms' `error_growth`, D the depth of the products, and C the channels among that.
|x| is the largest norm of a pixel in the tile, and the rest is in `filter_statistics`. By
Cauchy-Schwarz, `|w|_2 * |x|_2` bounds the products of a point, and the 4 is for roundings that are
independent. But a sum that grows by equal steps can round the same way D times. The other terms are
the three ways to see that: the filter's magnitudes repeat; the sum ends large, which the output
transform measures as the tile's `peak`; or the filter's signs take the sum up and back down.

This is a model of rounding, as the FFT's bound is. The worst case of every rounding at once would
reject most tiles of real layers. `tests/helpers/fuzz_precision.py` searches for data that passes E.

The norms give one more lower bound on S, which clears most tiles of dense data without a look at
their outputs. Take any level m, and the deficits d = max(m - |w|, 0), so that |w| >= m - d. Then

    S >= m * |x|_1 - |d|_2 * |x|_2,     by Cauchy-Schwarz, with the norms of the whole window.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem, round_up
from convws._cpu import machine
from convws._cpu.accuracy import Suspects, list_if_suspect, shortfall, suspect_filter
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    any_less,
    broadcast,
    larger,
    load,
    multiply_add,
    prefetch,
    smaller,
    splat,
    store,
    store_some,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, table_address, table_at
from convws._cpu.pack.window import clear
from convws._cpu.precision import least_square, tolerance
from convws._cpu.winograd.filter_statistics import (
    LEVELS,
    NORM,
    PREFIX,
    REPEATS,
    ROUND,
    SUMMARY_VECTORS,
    Sample,
)
from convws._cpu.winograd.filters import Filters, window_taps
from convws._cpu.winograd.input_statistics import (
    TILE_VALUES,
    WINDOW_MAPS,
    InputStatistics,
    tag_mask,
)
from convws._cpu.winograd.patches import Patches, Transformer
from convws._cpu.winograd.transforms import error_growth

_INDEPENDENT, _PEAK = 4.0, 1.3
_BATCH = 128  # suspects that are listed before their partial sums are taken, in L1
_GIVE_UP_SHARE = 1 / 4  # the share of the sampled products after which a suspect may be given up
_LEAST_PROGRESS = 1 / 16  # the share of its threshold that a partial sum must have reached by then
_MOST_OUTPUTS = 64  # outputs in a tile
_SLOT_BITS = 16  # a suspect's word has its pixel's offset in a map, above its shortfall's offset


class Check(NamedTuple):
    kernel: Kernel
    rounding: float  # u over the tolerance; 0 if outputs only have to be finite
    depth: int
    channels: int
    underflow: float  # the least threshold
    growth: Sequence[float]  # `error_growth` at each output of a tile
    pixels: Sequence[int]  # for each sampled product, its input's offset from the window's first
    weights: Sequence[int]  # for each sampled product, the offset of its group's magnitudes
    give_up_after: int  # products after which slow partial sums are abandoned
    largest_growth: float
    inputs: InputStatistics
    vector_pitch: int  # bytes between the statistics of two vectors of filters
    capacity: int  # the most suspects that are listed at a time

    @property
    def scratch_bytes(self) -> int:
        return self.capacity * (2 * machine.current.vector_bytes + 8)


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
    shortfalls: int
    pixels: int  # a table of the address of each product's input, in the patch's first window
    weights: int  # a table of the address of each product's group of magnitudes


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
    mask, least_norm = tag_mask(dtype, lanes), math.sqrt(least_square(dtype))
    most = float(np.finfo(dtype).max) / 2**16  # with a peak below this, no output overflows

    @helper
    def filter_factors(job: Check, summary: int) -> tuple[Lanes, Lanes]:
        """Return the factors of a tile's 2-norm and of its 1-norm."""
        if not job.rounding:
            return zeros(kind), zeros(kind)
        repeats = load(kind, summary + REPEATS * vector_bytes)
        roundings = repeats * repeats * splat(kind, job.depth / job.channels**2)
        roundings = roundings + splat(kind, _INDEPENDENT)
        norm = load(kind, summary + NORM * vector_bytes)
        return roundings * norm, load(kind, summary + PREFIX * vector_bytes)

    @helper
    def unless_cleared(threshold: Lanes, levels: int, inverse: int, ratio: int) -> Lanes:
        """Return the threshold, or 0 where the lower bound from a window's norms reaches it."""
        share = zeros(kind)  # the bound, as a share of the window's 1-norm
        for at in (levels, levels + 2 * vector_bytes):
            own = load(kind, at) - load(kind, at + vector_bytes) * broadcast(kind, ratio)
            share = larger(own, share)
            unroll()
        return where_less(threshold * broadcast(kind, inverse), share, zeros(kind), threshold)

    @helper
    def threshold(job: Check, factors: tuple[Lanes, Lanes], norms: int, peak: Lanes) -> Lanes:
        """Return a tile's threshold at a growth of 1, or `most` if its values may overflow."""
        zero, limit, (by_squares, by_sums) = zeros(kind), splat(kind, most), factors
        bound = zero
        if job.rounding:
            squares, sums = broadcast(kind, norms), broadcast(kind, norms + size)
            growing = larger(by_sums * sums, splat(kind, _PEAK * job.depth) * peak)
            error = multiply_add(by_squares, larger(squares, splat(kind, least_norm)), growing)
            bound = multiply_add(error, splat(kind, job.rounding), splat(kind, job.underflow))
            # A tile or a filter of zeros gives exact zeros. The peak shows subnormal inputs.
            bound = where_less(zero, smaller(sums + peak, by_squares), bound, zero)
        return where_less(bound + peak, limit, bound, limit)

    @helper
    def remaining(products: _Round, word: int) -> Lanes:
        place, total = products.shortfalls + (word & (1 << _SLOT_BITS) - 1), zeros(kind)
        for i in range(ROUND):
            x = table_at(products.pixels)[i] + (word >> _SLOT_BITS)
            w = table_at(products.weights)[i] + (table_at(x)[0] & mask)
            total = multiply_add(broadcast(kind, x), load(kind, w), total)
            unroll()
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
            at_first = load(kind, place + job.capacity * vector_bytes)
            if any_less(at_first * splat(kind, 1 - _LEAST_PROGRESS), load(kind, place)):
                give_up(job, outputs, vector, word)
            else:
                kept += 1
        return Suspects(suspects.table, kept)

    @helper
    def fetch_round(job: Check, magnitudes: int, first: int) -> None:
        """Only deep layers need many rounds, and their weights are far away."""
        for i in range(first, min(first + ROUND, len(job.weights))):
            for channel in range(lanes):
                prefetch(magnitudes + job.weights[i] + channel * vector_bytes)

    @helper
    def take_partial_sums(
        job: Check, outputs: Outputs, vector: int, magnitudes: int, suspects: Suspects
    ) -> None:
        pixels, weights = local_table(ROUND), local_table(ROUND)
        products = _Round(outputs.scratch, table_address(pixels), table_address(weights))
        for i in range(suspects.number):
            place = outputs.scratch + i * vector_bytes
            store(place + job.capacity * vector_bytes, load(kind, place))
        for first in range(0, len(job.pixels), ROUND):
            if first == job.give_up_after:
                suspects = without_slow(job, outputs, vector, suspects)
            if suspects.number == 0:
                return
            for i in range(ROUND):
                pixels[i] = outputs.inputs + job.pixels[first + i]
                weights[i] = magnitudes + job.weights[first + i]
            if suspects.number > lanes:
                fetch_round(job, magnitudes, first + ROUND)
            suspects = without_cleared(suspects, products)
        for i in range(suspects.number):
            give_up(job, outputs, vector, table_at(suspects.table)[i])

    def check(job: Check, y: Transformer, outputs: Outputs) -> None:
        growth = table_address(local_table(_MOST_OUTPUTS))
        for i in range(len(job.growth)):
            store_some(growth + i * size, splat(kind, job.growth[i]), 1, 1)
        table_at(outputs.marks)[0] = 0
        shortfalls, pixel_bytes, map_bytes = outputs.scratch, y.pixel_bytes, job.inputs.map_bytes
        windows = outputs.inputs + job.inputs.maps_offset - WINDOW_MAPS * map_bytes
        none = Suspects(shortfalls + 2 * job.capacity * vector_bytes, 0)
        for v in range(outputs.vectors):
            at, tile, suspects = v * vector_bytes, 0, none
            bias = load(kind, outputs.bias + at) if outputs.bias else zeros(kind)
            summary = outputs.filters + v * job.vector_pitch
            factors, levels = filter_factors(job, summary), summary + LEVELS * vector_bytes
            magnitudes = summary + SUMMARY_VECTORS * vector_bytes
            for top in range(0, outputs.height, y.rows.outputs):
                rows = min(y.rows.outputs, outputs.height - top)
                for left in range(0, outputs.width, y.columns.outputs):
                    columns = min(y.columns.outputs, outputs.width - left)
                    peak = load(kind, outputs.peaks + tile * pixel_bytes + at)
                    norms = outputs.inputs + TILE_VALUES * tile * size
                    bound = threshold(job, factors, norms, peak)
                    tile += 1
                    if any_less(splat(kind, most / 2), bound):
                        for i in range(rows * columns):
                            _mark(outputs, top + i // columns, left + i % columns, v)
                        continue
                    worst = bound * splat(kind, job.largest_growth)
                    if job.rounding:
                        worst = unless_cleared(worst, levels, norms + 2 * size, norms + 3 * size)
                    if not any_less(zeros(kind), worst):
                        continue
                    if suspects.number + rows * columns > job.capacity:
                        take_partial_sums(job, outputs, v, magnitudes, suspects)
                        suspects = none
                    for i in range(rows):
                        place = outputs.plane + (top + i) * y.row_pitch + left * pixel_bytes + at
                        pixel = (top + i) * job.inputs.row_pitch + left * size
                        scale = growth + i * y.columns.outputs * size
                        stop = scale + columns * size
                        while scale < stop:
                            value, own = load(kind, place) - bias, bound * broadcast(kind, scale)
                            window = windows + pixel
                            own = unless_cleared(own, levels, window, window + map_bytes)
                            slot = suspects.number * vector_bytes
                            store(shortfalls + slot, shortfall(kind, value, own))
                            word = (pixel << _SLOT_BITS) + slot
                            suspects = list_if_suspect(suspects, word, value, own)
                            place, pixel = place + pixel_bytes, pixel + size
                            scale = opaque(scale + size)
            take_partial_sums(job, outputs, v, magnitudes, suspects)

    return check


def make_check(
    problem: Problem, patches: Patches, filters: Filters, inputs: InputStatistics, sample: Sample
) -> Check:
    dtype, allowed, channels = problem.dtype, tolerance(problem), problem.geometry.group_inputs
    info, depth = np.finfo(dtype), channels * len(filters.replicas)
    rounding = float(info.eps) / 2 / allowed if allowed else 0.0
    down, across = (error_growth(side.points, side.taps) for side in patches[-2:])
    taps, groups = list(window_taps(filters.replicas)), sample.groups
    # Each round meets several taps and groups, since padding and dead channels add nothing.
    order = [
        (tap, (turn + tap * groups // len(taps)) % groups)
        for turn in range(groups)
        for tap in range(len(taps))
    ]
    pixels = [
        inputs.maps_offset
        + (taps[tap][0] * groups + group) * inputs.map_bytes
        + taps[tap][1] * inputs.row_pitch
        + taps[tap][2] * dtype.itemsize
        for tap, group in order
    ]
    places = [*(tap * groups + group for tap, group in order), *range(len(order), sample.products)]
    group_bytes = machine.current.lanes(dtype) * machine.current.vector_bytes
    outputs = len(down) * len(across)
    return Check(
        kernel=_check(dtype, machine.current.lanes(dtype)),
        rounding=rounding,
        depth=depth,
        channels=channels,
        underflow=float(info.tiny) * (1 + 2 * rounding * depth),
        growth=tuple(i * j for i in down for j in across),
        pixels=(*pixels, *pixels[:1] * (sample.products - len(pixels))),
        weights=tuple(place * group_bytes for place in places),
        give_up_after=round_up(math.ceil(_GIVE_UP_SHARE * sample.products), ROUND),
        largest_growth=max(down) * max(across),
        inputs=inputs,
        vector_pitch=filters.statistics.vector_pitch,
        capacity=min(_BATCH, patches.height * patches.width * outputs),
    )
