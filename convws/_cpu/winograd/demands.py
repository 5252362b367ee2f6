"""What a panel of filters asks of a patch (see `screen`), found as its weights are gathered."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem, ceil_div
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    lane_total,
    largest_lane,
    load,
    multiply_add,
    smaller,
    splat,
    square_root,
    store,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque, records
from convws._cpu.pack.phases import Phase
from convws._cpu.precision import least_square, tolerance
from convws._cpu.winograd.patches import Patches
from convws._cpu.winograd.screen import GRADE_BYTES, Grade
from convws._cpu.winograd.transforms import error_growth

_WEAK = 64  # a weight counts as a zero if it is this far below the mean of its neighbours
_MOST_ZEROS, _LEAST_DENSITY = 1 / 3, 1 / 32  # beyond these, zeros are likely to have a pattern
_LEAST_CROWD, _LOG_ODDS = 6.0, 16.0  # against a whole crowd meeting nothing but zeros


class Demands(NamedTuple):
    kernel: Kernel
    taps: Sequence[int]  # their offsets among a channel's gathered weights; none to ask nothing
    channels: int
    chunk: int
    channel_pitch: int
    pixel_bytes: int
    error: float  # over the tolerance

    @property
    def tally_bytes(self) -> int:
        """Each filter's squares, its weak weights, and for each tap its magnitudes and its sum."""
        return (2 + 2 * len(self.taps)) * self.pixel_bytes


@kernel
def _tally(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes, least = Vector(dtype, lanes), lanes * dtype.itemsize, least_square(dtype)

    @helper
    def grade(job: Demands, tallies: int) -> Grade:
        zero, pitch, weakest = zeros(kind), job.pixel_bytes, splat(kind, math.inf)
        total = signed = zero
        for tap in range(len(job.taps)):
            mass = load(kind, tallies + (2 + 2 * tap) * pitch)
            signed = signed + absolute(load(kind, tallies + (3 + 2 * tap) * pitch))
            weakest, total = smaller(weakest, mass), total + mass
        if lane_total(total) == 0:
            return Grade(0.0, 0.0)
        if not lane_total(total) < math.inf:
            return Grade(math.nan, math.nan)
        squares, count = load(kind, tallies), len(job.taps) * job.channels
        guess = total * splat(kind, 2 / math.sqrt(count))  # for filters that have withered away
        norm = where_less(squares, splat(kind, least), guess, square_root(squares))
        need, spread = multiply_add(splat(kind, 4.0), norm, signed) / weakest, norm / total
        need = largest_lane(where_less(zero, total, need, zero))  # a filter of zeros asks nothing
        spread = largest_lane(where_less(zero, total, spread, zero))
        weak = largest_lane(where_less(zero, total, load(kind, tallies + pitch), zero))
        sparsity, share = spread * spread * count, weak / job.channels
        if share >= _MOST_ZEROS or sparsity * _LEAST_DENSITY > 1:
            return Grade(math.inf, math.inf)  # which only a patch of zeros offers
        crowd = max(_LEAST_CROWD, 1.5 * sparsity, -_LOG_ODDS / math.log(share))
        return Grade(job.error * need, crowd)

    def tally(job: Demands, gathered: int, chunk: int, tallies: int, grades: int) -> None:
        """Take in a chunk of input channels. After the last, grade each vector of filters."""
        zero, one, pitch, step = zeros(kind), splat(kind, 1.0), job.pixel_bytes, job.channel_pitch
        channels = min(job.chunk, job.channels - chunk * job.chunk)
        for lane in range(0, pitch, vector_bytes):
            own = tallies + lane
            squares, weak = (load(kind, own), load(kind, own + pitch)) if chunk else (zero, zero)
            for tap in range(len(job.taps)):
                at = first = gathered + job.taps[tap] + lane
                stop, mass, signed, square = first + channels * step, zero, zero, zero
                while at < stop:
                    weight = load(kind, at)
                    mass, signed = mass + absolute(weight), signed + weight
                    square, at = multiply_add(weight, weight, square), opaque(at + step)
                if tap == chunk % len(job.taps):  # a sample of one tap from each channel
                    limit = mass * splat(kind, 1 / (_WEAK * channels))
                    for at in range(first, stop, step):
                        weak = where_less(limit, absolute(load(kind, at)), weak, weak + one)
                place, squares = own + (2 + 2 * tap) * pitch, squares + square
                store(place, mass + load(kind, place) if chunk else mass)
                store(place + pitch, signed + load(kind, place + pitch) if chunk else signed)
            store(own, squares)
            store(own + pitch, weak)
            if (chunk + 1) * job.chunk >= job.channels:
                records(Grade, grades + lane // vector_bytes * GRADE_BYTES)[0] = grade(job, own)

    return tally


def is_likely_met(problem: Problem, phase: Phase) -> bool:
    """Whether even a window in a corner holds enough values, of which half may be zeros."""
    values = problem.geometry.group_inputs
    for axis in phase.axes:
        missing = ceil_div(max(axis.before, axis.after, 0), axis.dilation) * (axis.mode == "zeros")
        values *= max(0, axis.kernel - max(missing, axis.kernel % axis.phases))
    return problem.precision == "fast" or values >= 8 * _LEAST_CROWD


def make_demands(
    problem: Problem, patches: Patches, taps: Sequence[int], chunk: int, pitches: tuple[int, int]
) -> Demands:
    dtype, channels, allowed = problem.dtype, problem.geometry.group_inputs, tolerance(problem)
    growth = math.prod(max(error_growth(s.points, s.taps)) for s in (patches.rows, patches.columns))
    channel_pitch, pixel_bytes = pitches
    return Demands(
        kernel=_tally(dtype, machine.current.lanes(dtype)),
        taps=tuple(taps) if allowed else (),
        channels=channels,
        chunk=chunk,
        channel_pitch=channel_pitch,
        pixel_bytes=pixel_bytes,
        error=allowed and float(np.finfo(dtype).eps) / 8 * growth * channels / allowed,
    )
