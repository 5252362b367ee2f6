"""What the accuracy check (see `suspects`) needs to know of a patch of the input.

Each output has two measures of its window, for the lower bound from norms. Each tile has the worst
of those, and a 2-norm and a 1-norm for the error bound. For partial sums, each pixel gives its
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
    square_root,
    store,
    tagged_magnitudes,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque
from convws._cpu.pack.grid import blocks
from convws._cpu.precision import least_square
from convws._cpu.winograd.filter_statistics import Sample
from convws._cpu.winograd.patches import Patches, TileAxis, Transformer

TILE_VALUES = 4  # the largest 2-norm and 1-norm of a pixel, and the largest of each window map
WINDOW_MAPS = 2  # 1 / |x|_1 and |x|_2 / |x|_1, which lie just before the maps of magnitudes
_SAFETY = 0.99  # a factor on a window's 1-norm, which covers its tags and rounding


def tag_mask(dtype: DType, lanes: int) -> int:
    return (lanes - 1) * lanes * dtype.itemsize


class InputStatistics(NamedTuple):
    measure: Kernel
    find_norms: Kernel
    groups: int  # sampled groups of channels
    row_pitch: int  # bytes in a row of a map, which has a value for each pixel
    map_bytes: int
    maps_offset: int
    nbytes: int


class PatchPixels(NamedTuple):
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

    def measure(job: InputStatistics, x: Transformer, chunk: Chunk, pixels: PatchPixels) -> None:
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
    kind, scalar, size = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize
    least = least_square(dtype)

    @helper
    def measure_windows(
        job: InputStatistics, down: TileAxis, across: TileAxis, pixels: PatchPixels
    ) -> None:
        maps = pixels.statistics + job.maps_offset - WINDOW_MAPS * job.map_bytes
        for top in range(pixels.height - down.taps + 1):
            for left in range(0, pixels.width - across.taps + 1, lanes):
                place = top * job.row_pitch + left * size
                squares, sums = splat(kind, least), zeros(kind)
                for row in range(down.taps):
                    at = pixels.sums + place + row * job.row_pitch
                    stop = at + across.taps * size
                    while at < stop:
                        squares = squares + load(kind, at)
                        sums, at = sums + load(kind, at + job.map_bytes), opaque(at + size)
                inverse = splat(kind, 1 / _SAFETY) / sums
                store(maps + place, inverse)
                store(maps + job.map_bytes + place, square_root(squares) * inverse)

    @helper
    def largest_of_two(
        job: InputStatistics, at: int, rows: int, columns: int
    ) -> tuple[float, float]:
        """Return the largest value of a rectangle in one map, and in the next."""
        first = second = zeros(kind)
        for column in range(0, columns, lanes):
            place = at + column * size
            for _ in range(rows):
                first = larger(first, load_some(kind, place, columns - column, 1))
                second = larger(second, load_some(kind, place + job.map_bytes, columns - column, 1))
                place = opaque(place + job.row_pitch)
        return largest_lane(first), largest_lane(second)

    def find_norms(job: InputStatistics, patches: Patches, pixels: PatchPixels) -> None:
        down, across, place = patches.rows, patches.columns, pixels.statistics
        measure_windows(job, down, across, pixels)
        windows = pixels.statistics + job.maps_offset - WINDOW_MAPS * job.map_bytes
        height, width = pixels.height - down.taps + 1, pixels.width - across.taps + 1
        for top in range(0, height, down.outputs):
            for left in range(0, width, across.outputs):
                rows, columns = min(down.outputs, height - top), min(across.outputs, width - left)
                at = top * job.row_pitch + left * size
                squares, sums = largest_of_two(
                    job, pixels.sums + at, rows + down.taps - 1, columns + across.taps - 1
                )
                inverse, ratio = largest_of_two(job, windows + at, rows, columns)
                for value in (math.sqrt(squares), sums, inverse, ratio):
                    store(place, splat(scalar, value))
                    place += size

    return find_norms


def input_statistics(
    problem: Problem, patches: Patches, replicas: int, sample: Sample
) -> InputStatistics:
    dtype, (*_, height, _, width) = problem.dtype, patches.grid.extents
    lanes = machine.current.lanes(dtype)
    row_pitch = round_up(width + patches.columns.taps - 1, lanes) * dtype.itemsize
    map_bytes = (height + patches.rows.taps - 1) * row_pitch
    maps_offset = round_up(TILE_VALUES * patches.height * patches.width * dtype.itemsize, ALIGNMENT)
    maps_offset += WINDOW_MAPS * map_bytes
    return InputStatistics(
        measure=_measure(dtype, lanes),
        find_norms=_find_norms(dtype, lanes),
        groups=sample.groups,
        row_pitch=row_pitch,
        map_bytes=map_bytes,
        maps_offset=maps_offset,
        nbytes=round_up(maps_offset + replicas * sample.groups * map_bytes, ALIGNMENT),
    )
