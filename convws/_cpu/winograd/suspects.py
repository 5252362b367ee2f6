"""Winograd's side of the accuracy check (see `accuracy`): which outputs fail it.

Norms give a lower bound on S that clears most tiles of dense data without a look at their outputs.
For any level m, |w| = m - d + e, with deficits d and excesses e of at least 0. So

    S >= m * |x|_1 - |d|_2 * |x|_2 + any partial sum of e * |x|,    with the whole window's norms.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem
from convws._cpu import machine
from convws._cpu.accuracy import Suspects, compacted, shortfall, suspect_filter
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    any_less,
    broadcast,
    larger,
    load,
    multiply_add,
    prefetch_early,
    registers,
    splat,
    store,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque, table_at
from convws._cpu.micro.lookahead import fetch
from convws._cpu.pack.window import clear
from convws._cpu.winograd.error_bound import MOST_TERMS, ErrorBound, bound_steps
from convws._cpu.winograd.filter_statistics import (
    LEVELS,
    MOST_SAMPLED,
    NORM,
    SUMMARY_VECTORS,
)
from convws._cpu.winograd.filters import Filters, window_taps
from convws._cpu.winograd.input_statistics import TILE_VALUES, WINDOW_MAPS, InputStatistics
from convws._cpu.winograd.patches import Patches, Transformer

_BATCH = 128  # suspects that are listed before their partial sums are taken, in L1
_GIVE_UP_AFTER = 4  # ranks after which a suspect may be given up; fewer if there are few
_LEAST_PROGRESS = 1 / 16  # the share of its shortfall that a partial sum must have reached by then
# With fewer sampled channels than this to a suspect, most are read, and arrive sooner in order.
_CHANNELS_PER_SUSPECT = 16
_SLOT_BITS = 16  # a suspect's word has its pixel's offset in a map, above its shortfall's offset


class Check(NamedTuple):
    kernel: Kernel
    bound: ErrorBound
    pixels: Sequence[int]  # for each tap, its first rank's offset from the window's first pixel
    inputs: InputStatistics
    sample: int  # its offset among a vector's statistics
    vector_pitch: int  # bytes between the statistics of two vectors of filters
    capacity: int  # the most suspects that are listed at a time

    def scratch_bytes(self, vector_bytes: int) -> int:
        return 3 * self.capacity * vector_bytes + 8 * (self.capacity + len(self.pixels))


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
    measure_tile, threshold = bound_steps(kind)
    highest = float(np.finfo(dtype).max) / 2**16  # with a peak below this, no output overflows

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
    def remaining(products: _Round, word: int) -> Lanes:
        place, total = products.slots + (word & (1 << _SLOT_BITS) - 1), zeros(kind)
        level, pitch = load(kind, place + vector_bytes), products.taps * vector_bytes
        inputs, weights, tap = products.inputs + (word >> _SLOT_BITS), products.weights, 0
        while tap < products.taps:
            x = inputs + table_at(products.pixels)[tap]
            w = absolute(load(kind, weights + (table_at(x)[0] & MOST_SAMPLED - 1) * pitch))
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
        job: Check, outputs: Outputs, vector: int, weights: int, suspects: Suspects
    ) -> None:
        suspects, ranks = compacted(suspects), job.inputs.ranks
        pixels = suspects.table + 8 * job.capacity
        for rank in range(ranks):
            if rank == min(_GIVE_UP_AFTER, ranks // 4 + 1):
                suspects = without_slow(job, outputs, vector, suspects)
            if suspects.number == 0:
                return
            if rank == 1 and suspects.number * _CHANNELS_PER_SUSPECT > job.inputs.sampled:
                fetch(prefetch_early, weights, job.inputs.sampled * len(job.pixels) * vector_bytes)
            inputs = outputs.inputs + rank * job.inputs.map_bytes
            products = _Round(len(job.pixels), pixels, outputs.scratch, inputs, weights)
            suspects = without_cleared(suspects, products)
        for i in range(suspects.number):
            give_up(job, outputs, vector, table_at(suspects.table)[i])

    @helper
    def is_too_large(value: Lanes) -> Any:
        """Also true of a NaN."""
        limit = splat(kind, highest)
        return any_less(splat(kind, highest / 2), where_less(value, limit, value, limit))

    @helper
    def fill_slot(slot: int, y: Lanes, bound: Lanes, levels: int, window: int, pitch: int) -> Any:
        """Return whether an output is a suspect. Its window's maps are `pitch` apart."""
        share, level = norm_bound(levels, window + pitch)
        own = shortfall(kind, y, bound * broadcast(kind, window + 2 * pitch))
        own = own - share * broadcast(kind, window + 3 * pitch)
        store(slot, own)
        store(slot + vector_bytes, level)
        store(slot + 2 * vector_bytes, own)
        return any_less(zeros(kind), own)

    @helper
    def at_corners(
        factors: int, down: int, across: int, measures: Any, groups: int
    ) -> tuple[Lanes, Lanes]:
        """Return the largest threshold, since E is convex; and their sum, which shows a NaN."""
        most = total = zeros(kind)
        for at in (0, across, down, down + across):
            own = threshold(factors + at, measures, groups)
            most, total = larger(most, own), total + own
            unroll()
        return most, total

    def check(job: Check, y: Transformer, outputs: Outputs) -> None:
        table_at(outputs.marks)[0] = 0
        slots, pixel_bytes, map_bytes = outputs.scratch, y.pixel_bytes, job.inputs.map_bytes
        windows = outputs.inputs + job.inputs.maps_offset - WINDOW_MAPS * map_bytes
        words, groups = slots + 3 * job.capacity * vector_bytes, job.inputs.groups
        for i in range(len(job.pixels)):
            table_at(words)[job.capacity + i] = job.pixels[i]
        row_pitch, step = job.inputs.row_pitch, (1 + groups) * vector_bytes
        pitch, measures = y.columns.outputs * step, registers(kind, MOST_TERMS)
        for v in range(outputs.vectors):
            at, plane, tile, count = v * vector_bytes, outputs.plane + v * vector_bytes, -1, 0
            bias = load(kind, outputs.bias + at) if outputs.bias else zeros(kind)
            summary = outputs.filters + v * job.vector_pitch
            levels, weights = summary + LEVELS * vector_bytes, summary + job.sample
            factors = summary + SUMMARY_VECTORS * vector_bytes
            for top in range(0, outputs.height, y.rows.outputs):
                rows = min(y.rows.outputs, outputs.height - top)
                for left in range(0, outputs.width, y.columns.outputs):
                    columns, tile = min(y.columns.outputs, outputs.width - left), tile + 1
                    peak = load(kind, outputs.peaks + tile * pixel_bytes + at)
                    values = outputs.inputs + tile * TILE_VALUES * size
                    known = most = total = zeros(kind)
                    if job.bound.rounding:
                        norms = outputs.inputs + job.inputs.groups_offset + tile * groups * size
                        norm = load(kind, summary + NORM * vector_bytes)
                        measure_tile(job.bound, norm, values, norms, peak, measures)
                        down, across = (rows - 1) * pitch, (columns - 1) * step
                        most, total = at_corners(factors, down, across, measures, groups)
                        share = norm_bound(levels, values + 3 * size)[0]
                        known = share * broadcast(kind, values + 2 * size)
                    if is_too_large(peak + total):
                        for i in range(rows * columns):
                            _mark(outputs, top + i // columns, left + i % columns, v)
                        continue
                    if not any_less(known, most):
                        continue
                    if count + rows * columns > job.capacity:
                        take_partial_sums(job, outputs, v, weights, Suspects(words, count))
                        count = 0
                    for row in range(top, top + rows):
                        own = factors + (row - top) * pitch
                        for column in range(left, left + columns):
                            bound, own = threshold(own, measures, groups), own + step
                            if not any_less(known, bound):
                                continue
                            pixel, slot = row * row_pitch + column * size, 3 * count * vector_bytes
                            value = load(kind, plane + row * y.row_pitch + column * pixel_bytes)
                            value, window = value - bias, windows + pixel
                            kept = fill_slot(slots + slot, value, bound, levels, window, map_bytes)
                            table_at(words)[count] = (pixel << _SLOT_BITS) + slot | kept - 1
                            count += 1
            take_partial_sums(job, outputs, v, weights, Suspects(words, count))

    return check


def make_check(
    problem: Problem, patches: Patches, filters: Filters, inputs: InputStatistics
) -> Check:
    dtype = problem.dtype
    pixels = tuple(
        inputs.maps_offset
        + replica * inputs.replica_pitch
        + row * inputs.row_pitch
        + column * dtype.itemsize
        for replica, row, column in window_taps(filters.replicas)
    )
    return Check(
        kernel=_check(dtype, machine.for_outputs(problem).lanes(dtype)),
        bound=filters.statistics.bound,
        pixels=pixels,
        inputs=inputs,
        sample=filters.statistics.sample,
        vector_pitch=filters.statistics.vector_pitch,
        capacity=min(_BATCH, math.prod(patches.grid.extents)),
    )
