"""What the accuracy check (see `suspects`) needs to know of a patch of the input.

For the error bound, each tile has a 2-norm and a 1-norm. For partial sums, each pixel gives its
largest magnitude in each sampled group of channels, as maps `[replica][group][row][column]`. The
low bits of a magnitude hold the offset of its channel among the group's weights.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    interleave,
    larger,
    largest_lane,
    load,
    load_some,
    multiply_add,
    registers,
    smaller,
    splat,
    store,
    store_some,
    tagged_magnitudes,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque
from convws._cpu.pack.grid import blocks
from convws._cpu.winograd.filter_statistics import Sample
from convws._cpu.winograd.patches import Patches, Transformer


def tag_mask(dtype: DType, lanes: int) -> int:
    return (lanes - 1) * lanes * dtype.itemsize


class InputStatistics(NamedTuple):
    measure: Kernel
    find_norms: Kernel
    groups: int  # that are sampled
    row_pitch: int  # of a map, which has a value for each pixel
    map_bytes: int
    maps_offset: int
    nbytes: int


class Pixels(NamedTuple):
    """The input pixels of a patch's outputs, and where their statistics go."""

    height: int
    width: int
    sums: int  # a map of each pixel's sum of squares, and then one of its magnitudes
    statistics: int


class Chunk(NamedTuple):
    """Some channels of one replica."""

    plane: int
    replica: int
    first: int
    channels: int


@kernel
def _measure(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    half, rounds = lanes // 2, lanes.bit_length() - 1
    tiny = float(np.finfo(dtype).tiny)
    tag_low, tag_high = (
        tagged_magnitudes(
            [(first + lane // 2) * vector_bytes for lane in range(lanes)], tag_mask(dtype, lanes)
        )
        for first in (0, half)
    )

    @helper
    def across_channels(at: int, pixel_bytes: int, last: int) -> tuple[Lanes, Lanes]:
        """Return the largest magnitude and the sum of all, with a lane for each pixel."""
        largest, sums, other = registers(kind, half), registers(kind, half), half * pixel_bytes
        for i in range(half):
            near, far = load(kind, min(at, last)), load(kind, min(at + other, last))
            low, high = interleave(near, far, lanes)
            largest[i] = larger(tag_low(low), tag_high(high))
            sums[i] = tag_low(low) + tag_high(high)
            at = opaque(at + pixel_bytes)
            unroll()
        return fold(largest, True), fold(sums, False)

    @helper
    def fold(values: Any, takes_larger: bool) -> Lanes:
        for turn in range(1, rounds):
            for i in range(half // 2):
                if i < half >> turn:
                    low, high = interleave(values[i], values[i + (half >> turn)], lanes)
                    values[i] = larger(low, high) if takes_larger else low + high
                unroll()
            unroll()
        return values[0]

    def measure(job: InputStatistics, x: Transformer, chunk: Chunk, pixels: Pixels) -> None:
        zero, pixel_bytes, is_first = zeros(kind), x.pixel_bytes, chunk.first + chunk.replica == 0
        first_group, groups = chunk.first // lanes, blocks(chunk.channels, lanes)
        maps = pixels.statistics + job.maps_offset
        maps += (chunk.replica * job.groups + first_group) * job.map_bytes
        for row in range(pixels.height):
            for column in range(0, pixels.width, lanes):
                place = row * job.row_pitch + column * x.item_size
                squares = zero if is_first else load(kind, pixels.sums + place)
                sums = zero if is_first else load(kind, pixels.sums + job.map_bytes + place)
                first = chunk.plane + row * x.row_pitch + column * pixel_bytes
                rest = (pixels.width - column - 1) * pixel_bytes
                for group in range(groups):
                    at = first + group * vector_bytes
                    largest, total = across_channels(at, pixel_bytes, at + rest)
                    total = where_less(largest, splat(kind, tiny), zero, total)  # tags alone
                    largest = smaller(largest, total)
                    # The product is at least the sum of squares, and saves a third reduction.
                    squares, sums = multiply_add(largest, total, squares), sums + total
                    if first_group + group < job.groups:
                        store(maps + group * job.map_bytes + place, largest)
                store(pixels.sums + place, squares)
                store(pixels.sums + job.map_bytes + place, sums)

    return measure


@kernel
def _find_norms(dtype: DType, lanes: int) -> Body:
    kind, size = Vector(dtype, lanes), dtype.itemsize

    def find_norms(job: InputStatistics, patches: Patches, pixels: Pixels) -> None:
        """A tile's norms are the largest of its pixels' norms over the channels."""
        down, across, place = patches.rows, patches.columns, pixels.statistics
        for top in range(0, pixels.height - down.taps + 1, down.outputs):
            for left in range(0, pixels.width - across.taps + 1, across.outputs):
                squares = sums = zeros(kind)
                stop = min(left + across.points, pixels.width)
                for column in range(left, stop, lanes):
                    for row in range(top, min(top + down.points, pixels.height)):
                        at = pixels.sums + row * job.row_pitch + column * size
                        squares = larger(squares, load_some(kind, at, stop - column, 1))
                        sums = larger(sums, load_some(kind, at + job.map_bytes, stop - column, 1))
                store_some(place, splat(kind, math.sqrt(largest_lane(squares))), 1, 1)
                store_some(place + size, splat(kind, largest_lane(sums)), 1, 1)
                place += 2 * size

    return find_norms


def input_statistics(
    problem: Problem, patches: Patches, replicas: int, sample: Sample
) -> InputStatistics:
    dtype, (*_, height, _, width) = problem.dtype, patches.grid.extents
    lanes = machine.current.lanes(dtype)
    row_pitch = round_up(width + patches.columns.taps - 1, lanes) * dtype.itemsize
    map_bytes = (height + patches.rows.taps - 1) * row_pitch
    maps_offset = round_up(2 * patches.height * patches.width * dtype.itemsize, ALIGNMENT)
    return InputStatistics(
        measure=_measure(dtype, lanes),
        find_norms=_find_norms(dtype, lanes),
        groups=sample.groups,
        row_pitch=row_pitch,
        map_bytes=map_bytes,
        maps_offset=maps_offset,
        nbytes=round_up(maps_offset + replicas * sample.groups * map_bytes, ALIGNMENT),
    )
