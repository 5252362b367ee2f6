"""What the accuracy check (see `suspects`) needs to know of a patch of the input.

Each output has some measures of its window. Each tile has the worst of those, and the norms of its
pixels. Then come the norms of its groups of points, as `[group][tile]`, for the error bound.

For partial sums, each vector of sampled channels gives a pixel's largest magnitude in it. The
largest of those are kept in falling order, as maps `[replica][rank][row][column]`. The low bits of
a magnitude hold its channel.

In a stack, a patch's statistics are at first those of its first plane alone, and the ranks are
followed by two maps of sums. So its other replicas are the next patches', each measured once.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from convws._core.geometry import DType, Problem, ceil_div, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    interleave,
    lane_numbers,
    larger,
    larger_magnitude,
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
from convws._cpu.jit.structs import Table, local_table, opaque, table_address
from convws._cpu.precision import least_square, tolerance
from convws._cpu.winograd.filter_statistics import MOST_SAMPLED, Sample
from convws._cpu.winograd.patches import Patches, Plane, PointGroups, TileAxis, Transformed

TILE_VALUES = 4  # the largest 2-norm and 1-norm of a pixel, and the largest of two window maps
# 1 / |x|_1, |x|_2 / |x|_1 and t / (t + n * eps), which lie just before the maps of magnitudes.
WINDOW_MAPS = 3
_SAFETY = 0.99  # a factor on a window's 1-norm, which covers its tags and rounding
_MOST_RANKS = 32
# With so few ranks, wide vectors would hide all but one of their channels.
_FEW_RANKS, _WIDE_LANES = 4, 16


class InputStatistics(NamedTuple):
    measure: Kernel
    find_norms: Kernel
    sampled: int  # channels
    ranks: int
    halves_vectors: int  # whether each half of a vector gives a largest magnitude
    allowance: float  # n * eps / t, for the n products that each pixel of a window has at least
    depth_bytes: int  # of a transformed point, in one plane of a stack or else in all replicas
    groups: PointGroups
    groups_offset: int
    group_pitch: int
    row_pitch: int  # bytes in a row of a map, which has a value for each pixel
    map_bytes: int
    maps_offset: int
    replica_pitch: int
    nbytes: int


class PatchPixels(NamedTuple):
    """The input pixels of a patch's outputs, and where their statistics go."""

    height: int
    width: int
    sums: int  # a map of each pixel's sum of squares, and then one of its magnitudes
    statistics: int


class Chunk(NamedTuple):
    """Some channels of one replica."""

    replica: int
    first: int
    channels: int


def _shuffle_group(kind: Vector) -> int:
    return min(kind.lanes, 16 // kind.element.itemsize)  # shuffles are cheapest within 16 bytes


def _folder(kind: Vector) -> Callable[[Any, int, bool], tuple[Lanes, Lanes]]:
    """Return a function that reduces each half of each register to one lane of two vectors.

    Each turn halves the number of registers.
    """
    lanes, group, turns = kind.lanes, _shuffle_group(kind), kind.lanes.bit_length() - 1

    @helper
    def fold(values: Any, turns_done: int, takes_larger: bool) -> tuple[Lanes, Lanes]:
        low, high = values[0], zeros(kind)
        for turn in range(turns):
            for i in range(lanes // 2):
                if turn >= turns_done and i < lanes >> turn + 1:
                    a, b, is_near = values[i], values[i + (lanes >> turn + 1)], 1 << turn < group
                    low, high = interleave(a, b, group) if is_near else interleave(a, b, lanes)
                    values[i] = larger_magnitude(low, high) if takes_larger else low + high
                unroll()
            unroll()
        return low, high

    return fold


@kernel
def _measure(dtype: DType, lanes: int) -> Body:
    kind, size, vector_bytes = Vector(dtype, lanes), dtype.itemsize, lanes * dtype.itemsize
    half, group, fold = lanes // 2, _shuffle_group(kind), _folder(kind)
    tiny, numbers = float(np.finfo(dtype).tiny), lane_numbers(kind)
    bits = Vector(np.dtype(f"i{dtype.itemsize}"), lanes)
    tags = [lane - lane % group + lane % group // 2 for lane in range(lanes)]
    tag_low, tag_high = (
        tagged_magnitudes([first + tag for tag in tags], MOST_SAMPLED - 1)
        for first in (0, group // 2)
    )

    @helper
    def across_channels(at: int, offsets: Table) -> tuple[Lanes, Lanes, Lanes, Lanes]:
        """Return each half's largest magnitude, and the sums of all and of squares, by pixel."""
        largest, sums, squares = registers(kind, half), registers(kind, half), registers(kind, half)
        for i in range(half):
            near, far = load(kind, at + offsets[i]), load(kind, at + offsets[half + i])
            low, high = interleave(near, far, group)
            largest[i] = larger_magnitude(tag_low(low), tag_high(high))
            sums[i] = tag_low(low) + tag_high(high)
            squares[i] = multiply_add(low, low, high * high)
            unroll()
        first, second = fold(largest, 1, True)
        fold(sums, 1, False)
        fold(squares, 1, False)
        return first, second, sums[0], squares[0]

    @helper
    def insert(
        place: int, pitch: int, ranks: int, largest: Lanes, channel: int, earlier: int
    ) -> None:
        """Put magnitudes of the vector that begins with a channel among the `earlier` ones."""
        spare = table_address(local_table(8))  # where the floats are read as integers
        store(spare, largest)
        store(spare, load(bits, spare) + splat(bits, channel))
        largest = where_less(largest, splat(kind, tiny), zeros(kind), load(kind, spare))
        stop = place + min(earlier, ranks) * pitch
        while place < stop:
            old = load(kind, place)
            store(place, larger_magnitude(old, largest))
            largest, place = smaller(old, largest), opaque(place + pitch)
        if earlier < ranks:
            store(place, largest)

    def measure(job: InputStatistics, plane: Plane, chunk: Chunk, pixels: PatchPixels) -> None:
        map_bytes, ranks, sums, offsets = job.map_bytes, job.ranks, pixels.sums, local_table(lanes)
        maps = pixels.statistics + job.maps_offset + chunk.replica * job.replica_pitch
        first, stop, zero = plane.first, min(plane.stop, pixels.width), zeros(kind)
        for left in range(0, pixels.width, lanes):
            for i in range(lanes):  # padding repeats a pixel, whose measures are dropped
                offsets[i] = max(first, min(left + i, stop - 1)) * plane.pixel_pitch
            is_inside = where_less(numbers(), splat(kind, first - left), zero, splat(kind, 1.0))
            is_inside = where_less(numbers(), splat(kind, stop - left), is_inside, zero)
            for row in range(pixels.height):
                at, place = plane.address + row * plane.row_pitch, row * job.row_pitch + left * size
                total = squares = zero
                if chunk.first + chunk.replica:
                    squares, total = load(kind, sums + place), load(kind, sums + map_bytes + place)
                for channel in range(chunk.first, chunk.first + chunk.channels, lanes):
                    low, high, own_total, own_squares = across_channels(at, offsets)
                    low, high = (
                        where_less(zero, is_inside, low, zero),
                        where_less(zero, is_inside, high, zero),
                    )
                    largest, earlier = larger_magnitude(low, high), channel // lanes
                    total = where_less(largest, splat(kind, tiny), total, total + own_total)  # tags
                    squares, at = squares + own_squares, opaque(at + vector_bytes)
                    if channel < job.sampled and job.halves_vectors:
                        insert(maps + place, map_bytes, ranks, low, channel, 2 * earlier)
                        insert(maps + place, map_bytes, ranks, high, channel, 2 * earlier + 1)
                    elif channel < job.sampled:
                        insert(maps + place, map_bytes, ranks, largest, channel, earlier)
                store(sums + place, where_less(zero, is_inside, squares, zero))
                store(sums + map_bytes + place, total)

    return measure


@kernel
def _find_norms(dtype: DType, lanes: int) -> Body:
    kind, scalar, size = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize
    least, fold = least_square(dtype), _folder(kind)

    @helper
    def measure_windows(
        job: InputStatistics, down: TileAxis, across: TileAxis, pixels: PatchPixels
    ) -> None:
        maps = pixels.statistics + job.maps_offset - WINDOW_MAPS * job.map_bytes
        one, more = splat(kind, 1.0), splat(kind, job.allowance)
        for top in range(pixels.height - down.taps + 1):
            for left in range(0, pixels.width - across.taps + 1, lanes):
                place = top * job.row_pitch + left * size
                squares, sums, allowed = splat(kind, least), zeros(kind), one
                for row in range(down.taps):
                    at = pixels.sums + place + row * job.row_pitch
                    stop = at + across.taps * size
                    while at < stop:
                        squares, own = squares + load(kind, at), load(kind, at + job.map_bytes)
                        # A pixel of zeros may be padding, which has no products.
                        allowed = where_less(zeros(kind), own, allowed + more, allowed)
                        sums, at = sums + own, opaque(at + size)
                inverse = splat(kind, 1 / _SAFETY) / sums
                store(maps + place, inverse)
                store(maps + job.map_bytes + place, square_root(squares) * inverse)
                store(maps + 2 * job.map_bytes + place, one / allowed)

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

    @helper
    def measure_points(job: InputStatistics, values: Transformed, tiles: int, result: int) -> None:
        squares, offsets, groups = registers(kind, lanes), local_table(lanes), job.groups
        for first in range(0, tiles, lanes):
            for i in range(lanes):  # spare lanes repeat the last tile
                offsets[i] = min(first + i, tiles - 1) * values.tile_pitch
            for group in range(len(groups.starts) - 1):
                for i in range(lanes):
                    squares[i] = zeros(kind)
                for point in range(groups.starts[group], groups.starts[group + 1]):
                    at = values.address + groups.points[point] * values.point_pitch
                    stop = at + job.depth_bytes
                    while at < stop:
                        for i in range(lanes):
                            value = load(kind, at + offsets[i])
                            squares[i] = multiply_add(value, value, squares[i])
                            unroll()
                        at = opaque(at + lanes * size)
                fold(squares, 0, False)
                store(result + group * job.group_pitch + first * size, squares[0])

    @helper
    def over_planes(job: InputStatistics, planes: int, at: int) -> Lanes:
        total = load(kind, at)
        for _ in range(planes - 1):
            at = opaque(at + job.nbytes)
            total = total + load(kind, at)
        return total

    def find_norms(
        job: InputStatistics,
        patches: Patches,
        pixels: PatchPixels,
        values: Transformed,
        follows: int,
    ) -> None:
        """If it `follows` another patch, only the last plane is new."""
        planes, sums = patches.planes, job.maps_offset + job.ranks * job.map_bytes
        for at in range(0, 2 * job.map_bytes if planes > 1 else 0, lanes * size):
            store(pixels.sums + at, over_planes(job, planes, pixels.statistics + sums + at))
        down, across, place = patches.rows, patches.columns, pixels.statistics
        measure_windows(job, down, across, pixels)
        windows = pixels.statistics + job.maps_offset - WINDOW_MAPS * job.map_bytes
        height, width = pixels.height - down.taps + 1, pixels.width - across.taps + 1
        for top in range(0, height, down.outputs):
            for left in range(0, width, across.outputs):
                rows, columns = min(down.outputs, height - top), min(across.outputs, width - left)
                at = top * job.row_pitch + left * size
                squares, total = largest_of_two(
                    job, pixels.sums + at, rows + down.taps - 1, columns + across.taps - 1
                )
                inverse, ratio = largest_of_two(job, windows + at, rows, columns)
                for i, value in enumerate((math.sqrt(squares + least), total, inverse, ratio)):
                    store(place + i * size, splat(scalar, value))
                place += TILE_VALUES * size
        tiles = (place - pixels.statistics) // (TILE_VALUES * size)
        groups = pixels.statistics + job.groups_offset
        for plane in range(planes - 1 if follows else 0, planes):
            first = values.address + plane * job.depth_bytes
            own = Transformed(first, values.point_pitch, values.tile_pitch)
            measure_points(job, own, tiles, groups + plane * job.nbytes)
        for group in range(len(job.groups.starts) - 1):
            first = groups + group * job.group_pitch
            for at in range(first, first + tiles * size, lanes * size):
                store(at, square_root(over_planes(job, planes, at)))

    return find_norms


def input_statistics(
    problem: Problem, patches: Patches, replicas: int, sample: Sample
) -> InputStatistics:
    dtype, (*_, height, _, width, _) = problem.dtype, patches.grid.extents
    lanes = machine.for_outputs(problem).lanes(dtype)
    row_pitch = round_up(width + patches.columns.taps - 1, lanes) * dtype.itemsize
    map_bytes = (height + patches.rows.taps - 1) * row_pitch
    group_pitch = round_up(patches.height * patches.width, lanes) * dtype.itemsize
    maps_offset = round_up((TILE_VALUES + sample.groups) * group_pitch, ALIGNMENT)
    maps_offset += WINDOW_MAPS * map_bytes
    ranks = min(ceil_div(sample.channels, lanes), _MOST_RANKS)
    if halves_vectors := lanes >= _WIDE_LANES and ranks <= _FEW_RANKS:
        ranks = min(2 * ranks, _FEW_RANKS)
    maps = ranks + 2 if patches.planes > 1 else replicas * ranks
    nbytes = round_up(maps_offset + maps * map_bytes, ALIGNMENT)
    pixel_bytes = round_up(problem.geometry.group_inputs, lanes) * dtype.itemsize
    is_full = sample.taps == replicas * patches.rows.taps * patches.columns.taps
    products = problem.geometry.group_inputs if is_full else 0
    return InputStatistics(
        measure=_measure(dtype, lanes),
        find_norms=_find_norms(dtype, lanes),
        sampled=sample.channels,
        ranks=ranks,
        halves_vectors=halves_vectors,
        allowance=products * float(np.finfo(dtype).eps) / (tolerance(problem) or 1),
        depth_bytes=replicas // patches.planes * pixel_bytes,
        groups=PointGroups.of(patches.rows[:2], patches.columns[:2]),
        groups_offset=TILE_VALUES * group_pitch,
        group_pitch=group_pitch,
        row_pitch=row_pitch,
        map_bytes=map_bytes,
        maps_offset=maps_offset,
        replica_pitch=nbytes if patches.planes > 1 else ranks * map_bytes,
        nbytes=nbytes,
    )
