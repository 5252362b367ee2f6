"""What the accuracy check (see `suspects`) needs to know of a patch of the input.

Each output has some measures of its window. Each tile has the worst of those, and the norms of its
pixels. Then come the norms of its groups of points, as `[tile][group]`, for the error bound.

For partial sums, a pixel's sampled channels are dealt into sets of about 16, and each set gives its
largest magnitude. The largest of those *candidates* are kept in falling order, as maps
`[replica][rank][row][column]`. The low bits of a magnitude hold its channel.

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
    SHUFFLE_BYTES,
    Lanes,
    Vector,
    both_bits,
    broadcast,
    either_bits,
    from_bits,
    interleave,
    lane_numbers,
    lane_sums,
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
    transpose_blocks,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import Table, local_table, opaque, table_address, table_at
from convws._cpu.pack import grid
from convws._cpu.precision import least_square, tolerance
from convws._cpu.winograd.filter_statistics import MOST_SAMPLED, Sample
from convws._cpu.winograd.groups import count_groups
from convws._cpu.winograd.patches import Patches, Plane, TileAxis

# The largest 2-norm and 1-norm of a pixel; a window's least |x|_1, and its largest |x|_2 / |x|_1.
TILE_VALUES = 4
# 1 / |x|_1, |x|_2 / |x|_1, t / (t + n * eps) and |x|_1. They lie just before the magnitudes' maps.
WINDOW_MAPS = 4
_SAFETY = 0.99  # a factor on a window's 1-norm, which covers its tags and rounding
_MOST_RANKS = 32
_TOGETHER = 4  # vectors whose lanes are added up at once
_SECTION = 4  # the most vectors of a pixel that are reduced lane by lane, before any shuffle
_SET_CHANNELS, _FEW_RANKS = 16, 4  # sets are half as large where they would be no more than a few


class InputStatistics(NamedTuple):
    measure: Kernel
    add_lanes: Kernel
    find_norms: Kernel
    sampled: int  # channels
    ranks: int
    section: int  # channels
    candidates: int  # from each section
    chunk: int  # channels
    allowance: float  # n * eps / t, for the n products that each pixel of a window has at least
    groups: int
    square_bytes: int  # of a vector for each tile and group
    groups_offset: int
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


class _Section(NamedTuple):
    """Every so many vectors of a chunk, so that a run of bright channels is in many sets."""

    replica: int
    first: int  # channel
    step: int  # channels from one of its vectors to the next
    vectors: int
    earlier: int  # candidates that the sections before it gave


def _folder(kind: Vector) -> tuple[Callable[[Any, bool], Lanes], int]:
    """Return a function that reduces some registers to one, and their number.

    In each block of 16 bytes, lane i then has the sum or the largest of register i's block.
    """
    group = SHUFFLE_BYTES // kind.element.itemsize
    turns = group.bit_length() - 1

    @helper
    def fold(values: Any, takes_larger: bool) -> Lanes:
        for turn in range(turns):
            for i in range(group // 2):
                if i < group >> turn + 1:
                    low, high = interleave(values[i], values[i + (group >> turn + 1)], group)
                    values[i] = larger_magnitude(low, high) if takes_larger else low + high
                unroll()
            unroll()
        return values[0]

    return fold, group


@helper
def _total_of_blocks(square: Any, blocks: int) -> Lanes:
    """Finish the sums of some folded registers."""
    transpose_blocks(square)
    total = square[0]
    for i in range(1, blocks):
        total = total + square[i]
    return total


@kernel
def _measure(dtype: DType, lanes: int) -> Body:
    kind, size, vector_bytes = Vector(dtype, lanes), dtype.itemsize, lanes * dtype.itemsize
    (fold, group), blocks = _folder(kind), vector_bytes // SHUFFLE_BYTES
    tiny, numbers = float(np.finfo(dtype).tiny), lane_numbers(kind)
    lane_tags = from_bits(kind, range(lanes))
    untagged = from_bits(kind, [2 ** (8 * size - 1) - MOST_SAMPLED] * lanes)

    @helper
    def fold_pixels(at: int, offsets: Table, part: _Section, tags: Any, found: Any) -> None:
        """Put some pixels' folded largest magnitudes, sums and squares in `found`."""
        largest, sums = registers(kind, group), registers(kind, group)
        squares = registers(kind, group)
        for i in range(group):
            value = load(kind, at + offsets[i])
            squares[i] = value * value
            largest[i] = sums[i] = either_bits(both_bits(value, untagged()), tags[0])
            unroll()
        v = 1
        while v < part.vectors:
            at = opaque(at + part.step * size)
            for i in range(group):
                value = load(kind, at + offsets[i])
                squares[i] = multiply_add(value, value, squares[i])
                value = either_bits(both_bits(value, untagged()), tags[v])
                largest[i], sums[i] = larger_magnitude(largest[i], value), sums[i] + value
                unroll()
            v = opaque(v + 1)
        found[0], found[1], found[2] = fold(largest, True), fold(sums, False), fold(squares, False)

    @helper
    def insert(job: InputStatistics, candidates: Any, place: int, earlier: int) -> None:
        """Each rank keeps the largest of itself and the candidates, and the rest move on."""
        pitch = job.map_bytes
        for first in range(0, min(earlier + job.candidates, job.ranks), blocks):
            for _ in range(blocks):
                kept = load(kind, place) if first < earlier else zeros(kind)
                for i in range(blocks):
                    new = candidates[i]
                    kept, candidates[i] = larger_magnitude(kept, new), smaller(kept, new)
                    unroll()
                store(place, kept)
                place = opaque(place + pitch)
                unroll()

    @helper
    def choose_candidates(job: InputStatistics, largest: Any, inside: Lanes) -> Lanes:
        """Leave a section's candidates in the first registers, and return the largest."""
        transpose_blocks(largest)
        overall = zero = zeros(kind)
        for i in range(blocks - 1, -1, -1):
            own = largest[i]
            if i >= job.candidates:
                largest[max(0, i - 2)], own = larger_magnitude(largest[max(0, i - 2)], own), zero
            own = where_less(zero, inside, where_less(own, splat(kind, tiny), zero, own), zero)
            largest[i], overall = own, larger_magnitude(overall, own)
            unroll()
        return overall

    @helper
    def measure_section(
        job: InputStatistics, plane: Plane, part: _Section, pixels: PatchPixels
    ) -> None:
        tags, found, offsets = registers(kind, _SECTION), registers(kind, 3), local_table(lanes)
        for v in range(_SECTION):
            offsets[0] = part.first + v * part.step & MOST_SAMPLED - 1
            tags[v] = either_bits(lane_tags(), broadcast(kind, table_address(offsets)))
        largest, sums = registers(kind, blocks), registers(kind, blocks)
        squares = registers(kind, blocks)
        map_bytes, zero = job.map_bytes, zeros(kind)
        maps = pixels.statistics + job.maps_offset + part.replica * job.replica_pitch
        first, stop = plane.first, min(plane.stop, pixels.width)
        for left in range(0, pixels.width, lanes):
            for i in range(lanes):  # padding repeats a pixel, whose measures are dropped
                offsets[i] = max(first, min(left + i, stop - 1)) * plane.pixel_pitch
            inside = where_less(numbers(), splat(kind, first - left), zero, splat(kind, 1.0))
            inside = where_less(numbers(), splat(kind, stop - left), inside, zero)
            for row in range(pixels.height):
                at, place = plane.address + row * plane.row_pitch, row * job.row_pitch + left * size
                for b in range(blocks):
                    own = table_at(table_address(offsets) + 8 * group * b)
                    fold_pixels(at, own, part, tags, found)
                    largest[b], sums[b], squares[b] = found[0], found[1], found[2]
                    unroll()
                overall = choose_candidates(job, largest, inside)
                if part.first < job.sampled:
                    insert(job, largest, maps + place, part.earlier)
                place += pixels.sums
                # A sum of tags alone is no sum.
                total = where_less(overall, splat(kind, tiny), zero, _total_of_blocks(sums, blocks))
                square = where_less(zero, inside, _total_of_blocks(squares, blocks), zero)
                if part.first + part.replica:
                    square = square + load(kind, place)
                    total = total + load(kind, place + map_bytes)
                store(place, square)
                store(place + map_bytes, total)

    def measure(job: InputStatistics, plane: Plane, chunk: Chunk, pixels: PatchPixels) -> None:
        first, stop = chunk.first, chunk.first + chunk.channels
        before = first // job.chunk * grid.blocks(job.chunk, job.section)
        while first < stop:  # the sampled channels, and then the rest
            count = (min(stop, job.sampled) if first < job.sampled else stop) - first
            sections = grid.blocks(count, job.section)
            for i in range(sections):
                own, step = first + i * lanes, sections * lanes
                vectors, earlier = grid.blocks(count - i * lanes, step), before + i
                part = _Section(chunk.replica, own, step, vectors, earlier * job.candidates)
                at = plane.address + (own - chunk.first) * size
                source = Plane(at, plane.row_pitch, plane.pixel_pitch, plane.first, plane.stop)
                measure_section(job, source, part, pixels)
            first += count

    return measure


@kernel
def _add_lanes(dtype: DType, lanes: int) -> Body:
    kind, scalar, size = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize
    add_together = lane_sums(_TOGETHER)

    def add_lanes(vectors: int, count: int, result: int) -> None:
        some, sums = registers(kind, _TOGETHER), registers(scalar, _TOGETHER)
        for first in range(0, count, _TOGETHER):
            for i in range(_TOGETHER):  # spare ones repeat the last
                some[i] = load(kind, vectors + min(first + i, count - 1) * lanes * size)
            add_together(some, sums)
            for i in range(_TOGETHER):
                store(result + (first + i) * size, sums[i])

    return add_lanes


@kernel
def _find_norms(dtype: DType, lanes: int) -> Body:
    kind, scalar, size = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize
    least = least_square(dtype)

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
                sums = sums * splat(kind, _SAFETY)
                inverse = one / sums
                store(maps + place, inverse)
                store(maps + job.map_bytes + place, square_root(squares) * inverse)
                store(maps + 2 * job.map_bytes + place, one / allowed)
                store(maps + 3 * job.map_bytes + place, sums)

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
    def over_planes(job: InputStatistics, planes: int, at: int) -> Lanes:
        total = load(kind, at)
        for _ in range(planes - 1):
            at = opaque(at + job.nbytes)
            total = total + load(kind, at)
        return total

    def find_norms(job: InputStatistics, patches: Patches, pixels: PatchPixels) -> None:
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
                for i, value in enumerate((math.sqrt(squares + least), total, 1 / inverse, ratio)):
                    store(place + i * size, splat(scalar, value))
                place += TILE_VALUES * size
        tiles = (place - pixels.statistics) // (TILE_VALUES * size)
        groups = pixels.statistics + job.groups_offset
        for at in range(groups, groups + tiles * job.groups * size, lanes * size):
            store(at, square_root(over_planes(job, planes, at)))

    return find_norms


def _count_candidates(dtype: DType, lanes: int, sampled: int, chunk: int) -> tuple[int, int, int]:
    """Return the channels of a section, how many it gives, and how many ranks they fill."""
    is_few, blocks = sampled <= _FEW_RANKS * _SET_CHANNELS, lanes * dtype.itemsize // SHUFFLE_BYTES
    own = _SET_CHANNELS // (2 if is_few else 1)
    section = min(chunk, _SECTION * lanes, round_up(own * blocks, lanes))
    candidates = min(1 << (ceil_div(section, own) - 1).bit_length(), blocks)
    chunks, rest = divmod(sampled, chunk)
    sections = chunks * ceil_div(chunk, section) + ceil_div(rest, section)
    ranks = min(candidates * sections, _FEW_RANKS if is_few else _MOST_RANKS)
    return section, candidates, round_up(ranks, blocks)


def input_statistics(
    problem: Problem, patches: Patches, replicas: int, sample: Sample, chunk: int
) -> InputStatistics:
    dtype, (*_, height, _, width, _) = problem.dtype, patches.grid.extents
    lanes = machine.for_outputs(problem).lanes(dtype)
    row_pitch = round_up(width + patches.columns.taps - 1, lanes) * dtype.itemsize
    map_bytes = (height + patches.rows.taps - 1) * row_pitch
    tiles = patches.height * patches.width
    groups = count_groups(replicas * problem.geometry.group_inputs)
    values = TILE_VALUES * tiles + round_up(groups * tiles, max(lanes, _TOGETHER))
    maps_offset = round_up(values * dtype.itemsize, ALIGNMENT)
    maps_offset += WINDOW_MAPS * map_bytes
    section, candidates, ranks = _count_candidates(dtype, lanes, sample.channels, chunk)
    maps = ranks + 2 if patches.planes > 1 else replicas * ranks
    nbytes = round_up(maps_offset + maps * map_bytes, ALIGNMENT)
    is_full = sample.taps == replicas * patches.rows.taps * patches.columns.taps
    products = problem.geometry.group_inputs if is_full else 0
    return InputStatistics(
        measure=_measure(dtype, lanes),
        add_lanes=_add_lanes(dtype, lanes),
        find_norms=_find_norms(dtype, lanes),
        sampled=sample.channels,
        ranks=ranks,
        section=section,
        candidates=candidates,
        chunk=chunk,
        allowance=products * float(np.finfo(dtype).eps) / (tolerance(problem) or 1),
        groups=groups,
        square_bytes=tiles * groups * lanes * dtype.itemsize,
        groups_offset=TILE_VALUES * tiles * dtype.itemsize,
        row_pitch=row_pitch,
        map_bytes=map_bytes,
        maps_offset=maps_offset,
        replica_pitch=nbytes if patches.planes > 1 else ranks * map_bytes,
        nbytes=nbytes,
    )
