"""What the accuracy check (see `suspects`) needs to know of a panel of filters.

For each vector of filters, that is `SUMMARY_VECTORS` for the error bound, and then the sampled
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

ROUND = 4  # products that a partial sum takes at a time
# The 2-norm of the weights; that of each tap's largest prefix sum over the channels; and in any
# tap, the most weights that repeat the magnitude of the last one that was not zero.
SUMMARY_VECTORS = 3
_TAP_VECTORS = 4  # of a tap's tally: sum, largest prefix sum, last magnitude and repeats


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
        """One for each tap and group. Those that fill the last round have weights of zero."""
        return round_up(self.taps * self.groups, ROUND)

    def vector_pitch(self, dtype: DType) -> int:
        current = machine.current
        return (SUMMARY_VECTORS + self.products * current.lanes(dtype)) * current.vector_bytes

    def panel_bytes(self, dtype: DType, width: int) -> int:
        vectors = width // machine.current.lanes(dtype)
        return round_up(vectors * self.vector_pitch(dtype), ALIGNMENT)


class FilterStatistics(NamedTuple):
    tally: Kernel
    taps: Sequence[int]  # their offsets among a channel's gathered weights
    channels: int
    sampled: int  # channels, in whole groups
    chunk: int
    channel_pitch: int
    vectors: int
    vector_pitch: int
    tally_pitch: int  # a vector's sum of squares and largest weight, then its taps' tallies
    nbytes: int


@kernel
def _tally(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    least, tiny = least_square(dtype), float(np.finfo(dtype).tiny)

    @helper
    def tap_tally(tallies: int, tap: int) -> int:
        return tallies + (2 + _TAP_VECTORS * tap) * vector_bytes

    @helper
    def add_tap(
        at: int, pitch: int, channels: int, own: int, magnitudes: int, sampled: int
    ) -> tuple[Lanes, Lanes]:
        """Return the sum of squares and the largest magnitude."""
        total, prefix = load(kind, own), load(kind, own + vector_bytes)
        last, repeats = load(kind, own + 2 * vector_bytes), load(kind, own + 3 * vector_bytes)
        squares = largest = zero = zeros(kind)
        for channel in range(channels):
            weight, at = load(kind, at), opaque(at + pitch)
            total, squares = total + weight, multiply_add(weight, weight, squares)
            prefix, size = larger_magnitude(prefix, absolute(total)), absolute(weight)
            largest = larger_magnitude(largest, size)
            repeats = where_equal(size, last, repeats + splat(kind, 1.0), repeats)
            last = where_less(zero, size, size, last)
            if channel < sampled:
                store(magnitudes + channel * vector_bytes, size)
        store(own, total)
        store(own + vector_bytes, prefix)
        store(own + 2 * vector_bytes, last)
        store(own + 3 * vector_bytes, repeats)
        return squares, largest

    @helper
    def summarise(job: FilterStatistics, tallies: int, summary: int) -> None:
        squares, largest = load(kind, tallies), load(kind, tallies + vector_bytes)
        unit = largest + splat(kind, tiny)  # in which the squares that matter do not underflow
        prefixes = repeats = zero = zeros(kind)
        for tap in range(len(job.taps)):
            prefix = load(kind, tap_tally(tallies, tap) + vector_bytes) / unit
            prefixes = multiply_add(prefix, prefix, prefixes)
            repeats = larger(repeats, load(kind, tap_tally(tallies, tap) + 3 * vector_bytes))
        at_most = unit * splat(kind, math.sqrt(len(job.taps) * job.channels))
        norm = where_less(squares, splat(kind, least), at_most, square_root(squares))
        store(summary, where_less(zero, largest, norm, zero))
        store(summary + vector_bytes, square_root(prefixes) * unit)
        store(summary + 2 * vector_bytes, repeats)

    def tally(job: FilterStatistics, gathered: int, chunk: int, scratch: int, result: int) -> None:
        """Take in one chunk of input channels. Chunks come in order."""
        first = chunk * job.chunk
        channels, sampled = min(job.chunk, job.channels - first), job.sampled - first
        for v in range(job.vectors):
            tallies, summary = scratch + v * job.tally_pitch, result + v * job.vector_pitch
            magnitudes = summary + SUMMARY_VECTORS * vector_bytes
            if chunk == 0:
                clear(tallies, job.tally_pitch)
                for tap in range(len(job.taps)):
                    store(tap_tally(tallies, tap) + 2 * vector_bytes, splat(kind, -1.0))
                whole = 0 if job.channels < job.sampled else len(job.taps) * job.sampled
                unused = magnitudes + whole * vector_bytes
                clear(unused, summary + job.vector_pitch - unused)
            squares, largest = load(kind, tallies), load(kind, tallies + vector_bytes)
            for tap in range(len(job.taps)):
                at, own = gathered + job.taps[tap] + v * vector_bytes, tap_tally(tallies, tap)
                place = magnitudes + (tap * job.sampled + first) * vector_bytes
                more, size = add_tap(at, job.channel_pitch, channels, own, place, sampled)
                squares, largest = squares + more, larger_magnitude(largest, size)
            store(tallies, squares)
            store(tallies + vector_bytes, largest)
            if first + channels == job.channels:
                summarise(job, tallies, summary)

    return tally


def filter_statistics(
    problem: Problem, sample: Sample, taps: Sequence[int], chunk: int, pitch: int, width: int
) -> FilterStatistics:
    dtype, lanes = problem.dtype, machine.current.lanes(problem.dtype)
    return FilterStatistics(
        tally=_tally(dtype, lanes),
        taps=tuple(taps),
        channels=problem.geometry.group_inputs,
        sampled=sample.groups * lanes,
        chunk=chunk,
        channel_pitch=pitch,
        vectors=width // lanes,
        vector_pitch=sample.vector_pitch(dtype),
        tally_pitch=(2 + _TAP_VECTORS * len(taps)) * machine.current.vector_bytes,
        nbytes=sample.panel_bytes(dtype, width),
    )
