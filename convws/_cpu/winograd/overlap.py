"""Checking a weight gradient, whose window is all the products of an input and an output channel.

Its errors scale with the norms of the two channels, even where their large values never meet, as
under a mask. That shows in one of two ways. Either the channels are too sparse to be sure of
meeting, or a whole group of results is far smaller than their norms would suggest. Then the result
is made NaN, so that all of it is summed again directly.
"""

import math
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    any_less,
    broadcast,
    is_nan,
    lane_total,
    largest_lane,
    load,
    load_some,
    multiply_add,
    splat,
    square_root,
    store,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque
from convws._cpu.precision import least_square
from convws._cpu.winograd.filters import Filters
from convws._cpu.winograd.patches import Transformer

_MEETINGS = 20  # that two channels should have, if their values lay at random
_SMALL = 0.02  # of a typical result; one in sixty is that small by chance
_GROUP = 5  # so many together are not
_CLEARS = -1e6  # a group's score: each small result adds one, and any other adds this
_SINGLE, _DOUBLE = Vector(np.dtype(np.float32), 1), Vector(np.dtype(np.float64), 1)


class Overlap(NamedTuple):
    is_strict: int  # or else nothing is checked
    measure: Kernel
    settle: Kernel
    check: Kernel
    taps: int
    channels: int  # of a group, on each side
    rows: int
    channel_pitch: int  # of the results
    pixel_bytes: int
    item_size: int


class Moments(NamedTuple):
    """Each channel's sum of magnitudes, and of squares, over a span of patches.

    Once settled, they are how many equal values would have the same two sums, and the norm.
    """

    sizes: int
    squares: int


class Results(NamedTuple):
    """A block of the gradient, `[input channel][tap][output channel]`, with its moments."""

    address: int
    channels: int
    rows: int
    x: Moments
    gradient: Moments
    pixels: int  # of an input channel, that its moments are over


@kernel
def _measure(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize

    def measure(x: Transformer, block: int, height: int, width: int, moments: Moments) -> None:
        """Add a chunk of channels."""
        pixel_bytes = x.pixel_bytes
        for lane in range(0, pixel_bytes, vector_bytes):
            sizes, squares = load(kind, moments.sizes + lane), load(kind, moments.squares + lane)
            for replica in range(x.replicas):
                for row in range(height):
                    at = block + replica * x.plane_bytes + row * x.row_pitch + lane
                    stop, size, square = at + width * pixel_bytes, zeros(kind), zeros(kind)
                    while at < stop:
                        value, at = load(kind, at), opaque(at + pixel_bytes)
                        size, square = size + absolute(value), multiply_add(value, value, square)
                    sizes, squares = sizes + size, squares + square
            store(moments.sizes + lane, sizes)
            store(moments.squares + lane, squares)

    return measure


@kernel
def _settle(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes, least = Vector(dtype, lanes), lanes * dtype.itemsize, least_square(dtype)

    def settle(moments: Moments, nbytes: int) -> None:
        for at in range(0, nbytes, vector_bytes):
            sizes, zero = load(kind, moments.sizes + at), zeros(kind)
            squares = load(kind, moments.squares + at) + splat(kind, least)
            store(moments.sizes + at, sizes / squares * sizes)
            store(moments.squares + at, where_less(zero, sizes, square_root(squares), zero))

    return settle


@kernel
def _check(dtype: DType) -> Body:
    size = dtype.itemsize
    lanes = ALIGNMENT // size
    line, scalar = Vector(dtype, lanes), Vector(dtype, 1)

    @helper
    def score(
        job: Overlap, results: Results, row: int, channel: int, tap: int, limit: Lanes
    ) -> Lanes:
        place = results.address + channel * job.channel_pitch + tap * job.pixel_bytes + row * size
        sizes, zero = absolute(load_some(line, place, results.rows - row, 1)), zeros(line)
        scores = where_less(sizes, limit, splat(line, 1.0), splat(line, _CLEARS))
        return where_less(zero, limit, scores, zero)

    @helper
    def is_doubtful(job: Overlap, results: Results, row: int) -> bool:
        x, g, left, zero = results.x, results.gradient, results.rows - row, zeros(line)
        crowds = load_some(line, g.sizes + row * size, left, 1) * splat(line, 1 / results.pixels)
        norms = load_some(line, g.squares + row * size, left, 1)
        norms = norms * splat(line, _SMALL / math.sqrt(results.pixels))
        enough, found = splat(line, _MEETINGS), False
        for c in range(results.channels):
            limit, total = norms * broadcast(line, x.squares + c * size), zero
            meetings = crowds * broadcast(line, x.sizes + c * size)
            found |= any_less(where_less(zero, limit, meetings, enough), enough)
            for tap in range(job.taps):
                scores = score(job, results, row, c, tap, limit)
                total = total + scores
                if not any_less(scores, zero):
                    found |= lane_total(scores) >= min(_GROUP, job.rows)
            found |= largest_lane(total) >= _GROUP
        for tap in range(job.taps):
            total = zero
            for c in range(results.channels):
                limit = norms * broadcast(line, x.squares + c * size)
                total = total + score(job, results, row, c, tap, limit)
                if largest_lane(total) < 0:
                    break
            found |= largest_lane(total) >= min(_GROUP, job.channels)
        return found

    def check(job: Overlap, results: Results, whole: int) -> None:
        for row in range(0, results.rows, lanes):
            if is_doubtful(job, results, row):
                store(results.address, splat(scalar, math.nan))
                store(whole, splat(scalar, math.nan))

    return check


@helper
def is_lost(job: Overlap, whole: int) -> bool:
    """Whether some task has spoilt the result, and told the others through its first element."""
    if job.item_size == 4:
        return bool(is_nan(load(_SINGLE, whole)))
    return bool(is_nan(load(_DOUBLE, whole)))


def is_likely_passed(problem: Problem) -> bool:
    """Whether channels that are half zeros would meet often enough."""
    geometry = problem.geometry
    return problem.precision == "fast" or geometry.batch * geometry.positions >= 16 * _MEETINGS


def make_overlap(problem: Problem, filters: Filters) -> Overlap:
    geometry, dtype = problem.geometry, problem.dtype
    return Overlap(
        is_strict=problem.precision != "fast",
        measure=_measure(dtype, machine.current.lanes(dtype)),
        settle=_settle(dtype, machine.current.lanes(dtype)),
        check=_check(dtype),
        taps=geometry.taps,
        channels=geometry.group_inputs,
        rows=geometry.group_outputs,
        channel_pitch=filters.channel_pitch,
        pixel_bytes=filters.pixel_bytes,
        item_size=dtype.itemsize,
    )
