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
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem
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
from convws._cpu.winograd.filter_statistics import ROUND, SUMMARY_VECTORS, Sample
from convws._cpu.winograd.filters import Filters, window_taps
from convws._cpu.winograd.input_statistics import InputStatistics, tag_mask
from convws._cpu.winograd.patches import Patches, Transformer
from convws._cpu.winograd.transforms import error_growth

_INDEPENDENT, _PEAK = 4.0, 1.3
_BATCH = 128  # suspects that are listed before their partial sums are taken, in L1
_MOST_OUTPUTS = 64  # of a tile
_SLOT_BITS = 16  # a suspect's word has its pixel's offset in a map, above its shortfall's offset


class Check(NamedTuple):
    kernel: Kernel
    rounding: float  # u over the tolerance; 0 if outputs only have to be finite
    depth: int
    channels: int
    underflow: float  # the least threshold
    growth: Sequence[float]  # at each output of a tile
    pixels: Sequence[int]  # for each sampled product, its input's offset from the window's first
    inputs: InputStatistics
    vector_pitch: int  # of the filters' magnitudes
    capacity: int  # in suspects

    @property
    def scratch_bytes(self) -> int:
        return self.capacity * (machine.current.vector_bytes + 8)


class Outputs(NamedTuple):
    """One patch of one panel, back from its transform."""

    plane: int
    height: int
    width: int
    vectors: int
    bias: int
    peaks: int
    inputs: int  # their statistics
    filters: int  # likewise
    scratch: int
    marks: int  # whether any is set, and then for each pixel, a bit for each vector to sum directly


class _Round(NamedTuple):
    shortfalls: int
    pixels: int  # a table of the address of each product's input, in the patch's first window
    weights: int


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
        repeats = load(kind, summary + 2 * vector_bytes)
        roundings = repeats * repeats * splat(kind, job.depth / job.channels**2)
        roundings = roundings + splat(kind, _INDEPENDENT)
        return roundings * load(kind, summary), load(kind, summary + vector_bytes)

    @helper
    def threshold(job: Check, factors: tuple[Lanes, Lanes], norms: int, peak: Lanes) -> Lanes:
        """Return it for a growth of 1, or `most` if the tile is of no use."""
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
            w = products.weights + i * lanes * vector_bytes + (table_at(x)[0] & mask)
            total = multiply_add(broadcast(kind, x), load(kind, w), total)
            unroll()
        left = load(kind, place) - total
        store(place, left)
        return left

    without_cleared = suspect_filter(kind, remaining)

    @helper
    def take_partial_sums(
        job: Check, outputs: Outputs, vector: int, weights: int, suspects: Suspects
    ) -> None:
        pixels = local_table(ROUND)
        for first in range(0, len(job.pixels), ROUND):
            if suspects.number == 0:
                return
            for i in range(ROUND):
                pixels[i] = outputs.inputs + job.pixels[first + i]
            own = weights + first * lanes * vector_bytes
            suspects = without_cleared(
                suspects, _Round(outputs.scratch, table_address(pixels), own)
            )
        for i in range(suspects.number):
            row, rest = divmod(table_at(suspects.table)[i] >> _SLOT_BITS, job.inputs.row_pitch)
            _mark(outputs, row, rest // size, vector)

    def check(job: Check, y: Transformer, outputs: Outputs) -> None:
        growth = table_address(local_table(_MOST_OUTPUTS))
        for i in range(len(job.growth)):
            store_some(growth + i * size, splat(kind, job.growth[i]), 1, 1)
        table_at(outputs.marks)[0] = 0
        shortfalls, pixel_bytes = outputs.scratch, y.pixel_bytes
        none = Suspects(shortfalls + job.capacity * vector_bytes, 0)
        for v in range(outputs.vectors):
            at, tile, suspects = v * vector_bytes, 0, none
            bias = load(kind, outputs.bias + at) if outputs.bias else zeros(kind)
            summary = outputs.filters + v * job.vector_pitch
            factors, weights = (
                filter_factors(job, summary),
                summary + SUMMARY_VECTORS * vector_bytes,
            )
            for top in range(0, outputs.height, y.rows.outputs):
                rows = min(y.rows.outputs, outputs.height - top)
                for left in range(0, outputs.width, y.columns.outputs):
                    columns = min(y.columns.outputs, outputs.width - left)
                    peak = load(kind, outputs.peaks + tile * pixel_bytes + at)
                    bound = threshold(job, factors, outputs.inputs + 2 * tile * size, peak)
                    tile += 1
                    if any_less(splat(kind, most / 2), bound):
                        for i in range(rows * columns):
                            _mark(outputs, top + i // columns, left + i % columns, v)
                        continue
                    if not any_less(zeros(kind), bound):
                        continue
                    if suspects.number + rows * columns > job.capacity:
                        take_partial_sums(job, outputs, v, weights, suspects)
                        suspects = none
                    for i in range(rows):
                        place = outputs.plane + (top + i) * y.row_pitch + left * pixel_bytes + at
                        pixel = ((top + i) * job.inputs.row_pitch + left * size) << _SLOT_BITS
                        scale = growth + i * y.columns.outputs * size
                        stop = scale + columns * size
                        while scale < stop:
                            value, own = load(kind, place) - bias, bound * broadcast(kind, scale)
                            slot = suspects.number * vector_bytes
                            store(shortfalls + slot, shortfall(kind, value, own))
                            suspects = list_if_suspect(suspects, pixel + slot, value, own)
                            place, pixel = place + pixel_bytes, pixel + (size << _SLOT_BITS)
                            scale = opaque(scale + size)
            take_partial_sums(job, outputs, v, weights, suspects)

    return check


def make_check(
    problem: Problem, patches: Patches, filters: Filters, inputs: InputStatistics, sample: Sample
) -> Check:
    dtype, allowed, channels = problem.dtype, tolerance(problem), problem.geometry.group_inputs
    info, depth = np.finfo(dtype), channels * len(filters.replicas)
    rounding = float(info.eps) / 2 / allowed if allowed else 0.0
    down, across = (error_growth(side.points, side.taps) for side in patches[-2:])
    pixels = [
        inputs.maps_offset
        + (replica * sample.groups + group) * inputs.map_bytes
        + row * inputs.row_pitch
        + column * dtype.itemsize
        for replica, row, column in window_taps(filters.replicas)
        for group in range(sample.groups)
    ]
    outputs = len(down) * len(across)
    return Check(
        kernel=_check(dtype, machine.current.lanes(dtype)),
        rounding=rounding,
        depth=depth,
        channels=channels,
        underflow=float(info.tiny) * (1 + 2 * rounding * depth),
        growth=tuple(i * j for i in down for j in across),
        pixels=(*pixels, *pixels[:1] * (sample.products - len(pixels))),
        inputs=inputs,
        vector_pitch=filters.statistics.vector_pitch,
        capacity=min(_BATCH, patches.height * patches.width * outputs),
    )
