"""What the accuracy check (see `suspects`) needs to know of a panel of filters.

For each vector of filters, that is `SUMMARY_VECTORS`; then each output's factors in the error
bound; and then the sampled weights, as `[channel][tap]`, for partial and direct sums.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem, round_up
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
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque
from convws._cpu.pack.grid import blocks
from convws._cpu.pack.phases import Phase
from convws._cpu.pack.window import clear
from convws._cpu.precision import least_square
from convws._cpu.winograd.error_bound import ErrorBound, error_bound, factor_lister
from convws._cpu.winograd.groups import count_groups
from convws._cpu.winograd.patches import Patches, TileAxis, replica_counts
from convws._cpu.winograd.products import count_chains

# A summary's vectors.
NORM = 0  # the 2-norm of the weights
LARGEST = 1  # the largest magnitude, which is the unit of the points so that none underflows
LEVELS = 2  # for each of two levels: the level, and the 2-norm of the deficits max(level - |w|, 0)
SUMMARY_VECTORS = 6
# The levels, as shares of the first chunk's mean magnitude. The lower one suits sparse inputs.
_HIGH_LEVEL, _LOW_LEVEL = 0.6, 0.18
MOST_SAMPLED = 1024  # channels; an index to them replaces the low bits of a magnitude


class Sample(NamedTuple):
    """The part of a window that partial sums use: all taps of the first channels."""

    taps: int
    channels: int
    factors: int  # vectors before it; until the last chunk, they hold a sum for each point
    vector_bytes: int

    @classmethod
    def of(
        cls, problem: Problem, phase: Phase, rows: TileAxis, columns: TileAxis, most_weights: int
    ) -> "Sample":
        current = machine.for_outputs(problem)
        lanes, taps = current.lanes(problem.dtype), math.prod(map(len, phase.taps))
        most = min(most_weights // taps, MOST_SAMPLED) // lanes * lanes
        terms = 1 + count_groups(
            math.prod(replica_counts(phase.axes)) * problem.geometry.group_inputs
        )
        factors = max(rows.points * columns.points, terms * rows.outputs * columns.outputs)
        return cls(taps, min(problem.geometry.group_inputs, most), factors, current.vector_bytes)

    @property
    def vector_pitch(self) -> int:
        vectors = SUMMARY_VECTORS + self.factors + self.taps * self.channels
        return vectors * self.vector_bytes

    def panel_bytes(self, vectors: int) -> int:
        return round_up(vectors * self.vector_pitch, ALIGNMENT)


class FilterStatistics(NamedTuple):
    accumulate: Kernel
    taps: Sequence[int]  # each tap's offset among a channel's gathered weights
    bound: ErrorBound
    sample: int  # its offset among a vector's statistics
    channels: int
    sampled: int
    run: int  # channels that are summed from zero, a power of two
    chains: int  # see `products`
    replicas: int
    chunk: int
    channel_pitch: int
    vectors: int
    vector_pitch: int
    absent: int  # weights of zero that fill up the shorter stride phases
    nbytes: int


class Points(NamedTuple):
    """Transformed weights, with their pitches in bytes."""

    address: int
    point: int
    channel: int
    replica: int


@kernel
def _accumulate(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    least, tiny = least_square(dtype), float(np.finfo(dtype).tiny)
    list_factors = factor_lister(kind)
    norm_at, largest_at, levels_at, factors_at = (
        place * vector_bytes for place in (NORM, LARGEST, LEVELS, SUMMARY_VECTORS)
    )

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
        """Deficits are relative to the level, so that their squares cannot underflow."""
        deficit = larger(multiply_add(size, minus_inverse, splat(kind, 1.0)), zeros(kind))
        return multiply_add(deficit, deficit, total)

    @helper
    def add_taps(job: FilterStatistics, weights: int, first: int, stop: int, summary: int) -> None:
        high, low, taps = summary + levels_at, summary + levels_at + 2 * vector_bytes, job.taps
        by_high, by_low = splat(kind, -1.0) / load(kind, high), splat(kind, -1.0) / load(kind, low)
        largest = load(kind, summary + largest_at)
        place = summary + job.sample + first * len(taps) * vector_bytes
        for channel in range(first, stop):
            squares = high_deficit = low_deficit = zeros(kind)  # so that channels overlap in time
            is_sampled = channel < job.sampled
            for tap in range(len(taps)):
                weight = load(kind, weights + taps[tap])
                size = absolute(weight)
                squares, largest = (
                    multiply_add(size, size, squares),
                    larger_magnitude(largest, size),
                )
                high_deficit = add_deficit(high_deficit, size, by_high)
                low_deficit = add_deficit(low_deficit, size, by_low)
                if is_sampled:
                    store(place, weight)
                place = opaque(place + vector_bytes)
            store(summary + norm_at, load(kind, summary + norm_at) + squares)
            store(high + vector_bytes, load(kind, high + vector_bytes) + high_deficit)
            store(low + vector_bytes, load(kind, low + vector_bytes) + low_deficit)
            weights += job.channel_pitch
        store(summary + largest_at, largest)

    @helper
    def roundings(job: FilterStatistics, channel: int, replica: int) -> float:
        """A product is rounded by the rest of its chain, and then once by each later run."""
        place = channel & job.run - 1
        left = job.channels - (channel - place)  # from the start of its run
        steps = blocks(min(job.run, left), job.chains)  # of a chain, in each replica
        chain = (job.replicas - replica) * steps - place // job.chains
        runs = blocks(left, job.run) - (channel == place)  # the first is stored, and not added
        return chain + (job.chains - 1) + runs + job.bound.other_roundings

    @helper
    def sum_squares(at: int, points: Points, scales: int, count: int) -> Lanes:
        total = zeros(kind)
        for scale in range(scales, scales + count * vector_bytes, vector_bytes):
            value = load(kind, at) * load(kind, scale)
            total, at = multiply_add(value, value, total), opaque(at + points.replica)
        return total

    @helper
    def summarise(job: FilterStatistics, summary: int) -> None:
        squares, largest = load(kind, summary + norm_at), load(kind, summary + largest_at)
        most = math.sqrt(len(job.taps) * job.channels)  # for squares that may have underflowed
        at_most = (largest + splat(kind, tiny)) * splat(kind, most)  # subnormals round coarsely
        norm = where_less(squares, splat(kind, least), at_most, square_root(squares))
        store(summary + norm_at, where_less(zeros(kind), largest, norm, zeros(kind)))
        for at in (summary + levels_at, summary + levels_at + 2 * vector_bytes):
            deficits = load(kind, at + vector_bytes) + splat(kind, job.absent)
            store(at + vector_bytes, load(kind, at) * square_root(deficits))
        list_factors(job.bound, summary + factors_at, larger(largest, splat(kind, least)))

    def accumulate(
        job: FilterStatistics, gathered: int, points: Points, chunk: int, scales: int, result: int
    ) -> None:
        """Take in the next chunk of input channels. Until the last, the norms are squared."""
        first, stop = chunk * job.chunk, min((chunk + 1) * job.chunk, job.channels)
        for v in range(job.vectors):
            weights, summary = gathered + v * vector_bytes, result + v * job.vector_pitch
            if chunk == 0:
                clear(summary, job.sample)
                mean = mean_magnitude(job, weights, stop)
                for i, share in enumerate((_HIGH_LEVEL, _LOW_LEVEL)):
                    store(summary + levels_at + 2 * i * vector_bytes, mean * splat(kind, share))
            before = larger(load(kind, summary + largest_at), splat(kind, least))
            add_taps(job, weights, first, stop, summary)
            inverse = splat(kind, 1.0) / larger(
                load(kind, summary + largest_at), splat(kind, least)
            )
            change, count = before * inverse, 0
            for channel in range(first, stop):
                for replica in range(job.replicas):
                    scale = inverse * splat(kind, roundings(job, channel, replica))
                    store(scales + count * vector_bytes, scale)
                    count += 1
            groups, place = job.bound.groups, summary + factors_at
            for k in range(len(groups.rows)):
                point = groups.rows[k] * groups.width + groups.columns[k]
                at = points.address + point * points.point + v * vector_bytes
                total = sum_squares(at, points, scales, count)
                store(place, multiply_add(load(kind, place) * change, change, total))
                place += vector_bytes
            if stop == job.channels:
                summarise(job, summary)

    return accumulate


def filter_statistics(
    problem: Problem,
    patches: Patches,
    sample: Sample,
    taps: Sequence[int],
    replicas: int,
    chunk: int,
    run: int,
    pitch: int,
    width: int,
) -> FilterStatistics:
    dtype, lanes = problem.dtype, machine.for_outputs(problem).lanes(problem.dtype)
    window = replicas * patches.rows.taps * patches.columns.taps
    return FilterStatistics(
        accumulate=_accumulate(dtype, lanes),
        taps=tuple(taps),
        bound=error_bound(problem, patches, replicas),
        sample=(SUMMARY_VECTORS + sample.factors) * sample.vector_bytes,
        channels=problem.geometry.group_inputs,
        sampled=sample.channels,
        run=run,
        chains=count_chains(problem),
        replicas=replicas,
        chunk=chunk,
        channel_pitch=pitch,
        vectors=width // lanes,
        vector_pitch=sample.vector_pitch,
        absent=(window - len(taps)) * problem.geometry.group_inputs,
        nbytes=sample.panel_bytes(width // lanes),
    )
