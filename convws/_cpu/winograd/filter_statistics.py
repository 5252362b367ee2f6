"""What the accuracy check (see `suspects`) needs to know of a panel of filters.

For each vector of filters, that is `SUMMARY_VECTORS` for the two bounds, and then the sampled
weights' magnitudes, as `[tap][group][channel of the group]`, for partial sums.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem, ceil_div, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    larger,
    larger_magnitude,
    load,
    multiply_add,
    splat,
    square_root,
    store,
    where_equal,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque
from convws._cpu.pack.window import clear
from convws._cpu.precision import least_square

ROUND = 8  # products that a partial sum takes at a time
# A summary's vectors. "Repeats" are weights of one tap with the magnitude of the last nonzero one.
NORM = 0  # the 2-norm of the weights
PREFIX = 1  # the 2-norm of each tap's largest prefix sum over the channels
REPEATS = 2  # the largest count of repeats in any tap
LEVELS = 3  # for each of two levels: the level, and the 2-norm of the deficits max(level - |w|, 0)
SUMMARY_VECTORS = 7
# The levels, as shares of the first chunk's mean magnitude. The lower one suits sparse inputs.
_HIGH_LEVEL, _LOW_LEVEL = 0.5, 0.125
_FILTER_VECTORS = 5  # running state for a vector of filters: `_Totals`, and the mean magnitude
_TAP_VECTORS = 4  # running state for a tap: sum, largest prefix sum, last magnitude and repeats


class Sample(NamedTuple):
    """The part of a window that partial sums use: all taps of the first vectors of channels."""

    taps: int
    groups: int

    @classmethod
    def of(cls, problem: Problem, taps: int, most_weights: int) -> "Sample":
        lanes = machine.current.lanes(problem.dtype)
        groups = ceil_div(problem.geometry.group_inputs, lanes)
        return cls(taps, min(groups, most_weights // (taps * lanes)))

    @property
    def products(self) -> int:
        """Count one for each tap and group, padded to whole rounds with weights of zero."""
        return round_up(self.taps * self.groups, ROUND)

    def vector_pitch(self, dtype: DType) -> int:
        current = machine.current
        return (SUMMARY_VECTORS + self.products * current.lanes(dtype)) * current.vector_bytes

    def panel_bytes(self, dtype: DType, width: int) -> int:
        vectors = width // machine.current.lanes(dtype)
        return round_up(vectors * self.vector_pitch(dtype), ALIGNMENT)


class FilterStatistics(NamedTuple):
    accumulate: Kernel
    taps: Sequence[int]  # each tap's offset among a channel's gathered weights
    channels: int
    sampled: int  # sampled channels, in whole groups
    chunk: int
    channel_pitch: int
    vectors: int
    vector_pitch: int
    state_pitch: int  # bytes of running state for a vector of filters and its taps
    absent: int  # weights of zero that fill up the shorter stride phases
    nbytes: int


class _Tap(NamedTuple):
    """One tap of a chunk of channels."""

    weights: int
    pitch: int
    channels: int
    magnitudes: int
    sampled: int  # how many of the channels are sampled


class _Totals(NamedTuple):
    squares: Lanes
    largest: Lanes
    high_deficit: Lanes  # the sum of squared deficits, each relative to the level
    low_deficit: Lanes


@kernel
def _accumulate(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    least, tiny = least_square(dtype), float(np.finfo(dtype).tiny)

    @helper
    def tap_state(state: int, tap: int) -> int:
        return state + (_FILTER_VECTORS + _TAP_VECTORS * tap) * vector_bytes

    @helper
    def mean_magnitude(job: FilterStatistics, gathered: int, channels: int) -> Lanes:
        total = zeros(kind)
        for tap in range(len(job.taps)):
            own, at = zeros(kind), gathered + job.taps[tap]
            for channel in range(channels):
                own = own + absolute(load(kind, at + channel * job.channel_pitch))
            total = total + own
        return multiply_add(total, splat(kind, 1 / (len(job.taps) * channels)), splat(kind, least))

    @helper
    def add_deficit(total: Lanes, size: Lanes, minus_inverse: Lanes) -> Lanes:
        deficit = larger(multiply_add(size, minus_inverse, splat(kind, 1.0)), zeros(kind))
        return multiply_add(deficit, deficit, total)

    @helper
    def add_tap(tap: _Tap, own: int, totals: _Totals, minus_inverse: Lanes) -> _Totals:
        total, prefix = load(kind, own), load(kind, own + vector_bytes)
        last, repeats = load(kind, own + 2 * vector_bytes), load(kind, own + 3 * vector_bytes)
        (squares, largest, high_deficit, low_deficit), at = totals, tap.weights
        high = minus_inverse * splat(kind, 1 / _HIGH_LEVEL)
        low = minus_inverse * splat(kind, 1 / _LOW_LEVEL)
        for channel in range(tap.channels):
            weight, at = load(kind, at), opaque(at + tap.pitch)
            total, squares = total + weight, multiply_add(weight, weight, squares)
            prefix, size = larger_magnitude(prefix, absolute(total)), absolute(weight)
            largest = larger_magnitude(largest, size)
            repeats = where_equal(size, last, repeats + splat(kind, 1.0), repeats)
            last = where_less(zeros(kind), size, size, last)
            high_deficit = add_deficit(high_deficit, size, high)
            low_deficit = add_deficit(low_deficit, size, low)
            if channel < tap.sampled:
                store(tap.magnitudes + channel * vector_bytes, size)
        store(own, total)
        store(own + vector_bytes, prefix)
        store(own + 2 * vector_bytes, last)
        store(own + 3 * vector_bytes, repeats)
        return _Totals(squares, largest, high_deficit, low_deficit)

    @helper
    def summarise(job: FilterStatistics, state: int, totals: _Totals, summary: int) -> None:
        unit = totals.largest + splat(kind, tiny)  # a scale that keeps the squares from underflow
        prefixes = repeats = zero = zeros(kind)
        for tap in range(len(job.taps)):
            prefix = load(kind, tap_state(state, tap) + vector_bytes) / unit
            prefixes = multiply_add(prefix, prefix, prefixes)
            repeats = larger(repeats, load(kind, tap_state(state, tap) + 3 * vector_bytes))
        at_most = unit * splat(kind, math.sqrt(len(job.taps) * job.channels))
        norm = where_less(totals.squares, splat(kind, least), at_most, square_root(totals.squares))
        store(summary + NORM * vector_bytes, where_less(zero, totals.largest, norm, zero))
        store(summary + PREFIX * vector_bytes, square_root(prefixes) * unit)
        store(summary + REPEATS * vector_bytes, repeats)
        mean, place = load(kind, state + 4 * vector_bytes), summary + LEVELS * vector_bytes
        levels = (_HIGH_LEVEL, totals.high_deficit), (_LOW_LEVEL, totals.low_deficit)
        for share, deficit in levels:
            level = mean * splat(kind, share)
            store(place, level)
            store(place + vector_bytes, level * square_root(deficit + splat(kind, job.absent)))
            place += 2 * vector_bytes

    def accumulate(
        job: FilterStatistics, gathered: int, chunk: int, scratch: int, result: int
    ) -> None:
        """Take in one chunk of input channels. Chunks come in order."""
        first = chunk * job.chunk
        channels, sampled = min(job.chunk, job.channels - first), job.sampled - first
        for v in range(job.vectors):
            state, summary = scratch + v * job.state_pitch, result + v * job.vector_pitch
            weights = gathered + v * vector_bytes
            magnitudes = summary + SUMMARY_VECTORS * vector_bytes
            if chunk == 0:
                clear(state, job.state_pitch)
                store(state + 4 * vector_bytes, mean_magnitude(job, weights, channels))
                for i in range(len(job.taps)):
                    store(tap_state(state, i) + 2 * vector_bytes, splat(kind, -1.0))
                whole = 0 if job.channels < job.sampled else len(job.taps) * job.sampled
                unused = magnitudes + whole * vector_bytes
                clear(unused, summary + job.vector_pitch - unused)
            totals = _Totals(
                load(kind, state),
                load(kind, state + vector_bytes),
                load(kind, state + 2 * vector_bytes),
                load(kind, state + 3 * vector_bytes),
            )
            minus_inverse = splat(kind, -1.0) / load(kind, state + 4 * vector_bytes)
            for i in range(len(job.taps)):
                place = magnitudes + (i * job.sampled + first) * vector_bytes
                tap = _Tap(weights + job.taps[i], job.channel_pitch, channels, place, sampled)
                totals = add_tap(tap, tap_state(state, i), totals, minus_inverse)
            for i in range(len(totals)):
                store(state + i * vector_bytes, totals[i])
            if first + channels == job.channels:
                summarise(job, state, totals, summary)

    return accumulate


def filter_statistics(
    problem: Problem,
    sample: Sample,
    taps: Sequence[int],
    window: int,
    chunk: int,
    pitch: int,
    width: int,
) -> FilterStatistics:
    """`window` counts the pixels that an output's window has in all replicas."""
    dtype, lanes = problem.dtype, machine.current.lanes(problem.dtype)
    return FilterStatistics(
        accumulate=_accumulate(dtype, lanes),
        taps=tuple(taps),
        channels=problem.geometry.group_inputs,
        sampled=sample.groups * lanes,
        chunk=chunk,
        channel_pitch=pitch,
        vectors=width // lanes,
        vector_pitch=sample.vector_pitch(dtype),
        state_pitch=(_FILTER_VECTORS + _TAP_VECTORS * len(taps)) * machine.current.vector_bytes,
        absent=(window - len(taps)) * problem.geometry.group_inputs,
        nbytes=sample.panel_bytes(dtype, width),
    )
