"""Checking which outputs of a patch Winograd may be trusted with.

An output's error scales with the largest pixels of its tile, and with the norm of its filter. It
must be small beside its own window's sum of |w * x|. Finding that sum would cost a convolution, so
it is estimated from what the patch *offers*, pixel by pixel, and what the filters *ask*, tap by tap
(see `demands`). The estimate holds if a window's values are many, and its weights are not
mostly zeros, so that is asked too.
"""

import math
from typing import Any, NamedTuple

from convws._core.geometry import DType, Problem, round_up
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    interleave,
    lane_total,
    larger,
    largest_lane,
    least_lane,
    load,
    load_some,
    multiply_add,
    registers,
    smaller,
    splat,
    store,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, records, table_address
from convws._cpu.pack.grid import blocks
from convws._cpu.precision import huge, least_square
from convws._cpu.winograd.patches import Patches, Transformer


class Grade(NamedTuple):
    """What a patch's worst windows offer, or what the worst of some filters ask."""

    level: float  # a window's sum of magnitudes, over the largest norm of a pixel in its tile
    crowd: float  # how many equal values would have a window's sum and norm


GRADE_BYTES = 8 * len(Grade._fields)
_VECTOR_WORDS = 8


@helper
def meets(offered: int, asked: int) -> bool:
    """Compare the grades at two addresses."""
    offer, demand = records(Grade, offered)[0], records(Grade, asked)[0]
    return bool(offer.level >= demand.level and offer.crowd >= demand.crowd)


class Screen(NamedTuple):
    measure: Kernel
    grade: Kernel
    is_strict: int  # or else a patch only has to be finite
    rows: int  # of the taps that every replica has
    columns: int
    map_bytes: int  # two maps hold each pixel's sum of magnitudes, and of squares


class Pixels(NamedTuple):
    """The input pixels of a patch's outputs. A map repeats a row's last to fill a vector."""

    height: int
    width: int
    maps: int


@kernel
def _measure(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    half, rounds = lanes // 2, lanes.bit_length() - 1

    @helper
    def totals(at: int, pixel_bytes: int, last: int) -> tuple[Lanes, Lanes]:
        """Return the sums over one vector of channels, with a lane for each pixel."""
        sizes, squares, other = registers(kind, half), registers(kind, half), half * pixel_bytes
        for i in range(half):
            near, far = load(kind, min(at, last)), load(kind, min(at + other, last))
            low, high = interleave(near, far, lanes)
            sizes[i] = absolute(low) + absolute(high)
            squares[i] = multiply_add(low, low, high * high)
            at = opaque(at + pixel_bytes)
            unroll()
        return fold(sizes), fold(squares)

    @helper
    def fold(sums: Any) -> Lanes:
        for turn in range(1, rounds):
            for i in range(half // 2):
                if i < half >> turn:
                    low, high = interleave(sums[i], sums[i + (half >> turn)], lanes)
                    sums[i] = low + high
                unroll()
            unroll()
        return sums[0]

    def measure(screen: Screen, x: Transformer, plane: int, pixels: Pixels, is_first: int) -> None:
        """Add one more chunk of channels to the maps."""
        pixel_bytes, place, apart = x.pixel_bytes, pixels.maps, screen.map_bytes
        for row in range(pixels.height):
            for column in range(0, pixels.width, lanes):
                size_sum = zeros(kind) if is_first else load(kind, place)
                square_sum = zeros(kind) if is_first else load(kind, place + apart)
                first = plane + row * x.row_pitch + column * pixel_bytes
                rest = (pixels.width - column - 1) * pixel_bytes
                for at in range(first, first + pixel_bytes, vector_bytes):
                    sizes, squares = totals(at, pixel_bytes, at + rest)
                    size_sum, square_sum = size_sum + sizes, square_sum + squares
                store(place, size_sum)
                store(place + apart, square_sum)
                place += vector_bytes

    return measure


@kernel
def _grade(dtype: DType, lanes: int) -> Body:
    kind, size = Vector(dtype, lanes), dtype.itemsize
    most, least = huge(dtype), least_square(dtype)

    @helper
    def offset(pixels: Pixels, row: int, column: int) -> int:
        return (row * blocks(pixels.width, lanes) * lanes + column) * size

    @helper
    def peak(squares: int, pixels: Pixels, rows: range, first: int, stop: int) -> float:
        largest = zeros(kind)
        for row in rows:
            for column in range(first, stop, lanes):
                place = squares + offset(pixels, row, column)
                largest = larger(largest, load_some(kind, place, stop - column, 1))
        return float(largest_lane(largest))

    @helper
    def windows(screen: Screen, pixels: Pixels, corner: int) -> Lanes:
        total = zeros(kind)
        for row in range(screen.rows):
            for column in range(screen.columns):
                total = total + load(kind, corner + offset(pixels, row, column))
        return total

    def grade(screen: Screen, patches: Patches, pixels: Pixels, result: int) -> None:
        zero, squares, total = zeros(kind), pixels.maps + screen.map_bytes, zeros(kind)
        for at in range(0, offset(pixels, pixels.height, 0), lanes * size):
            sizes = load(kind, pixels.maps + at)
            floor = where_less(zero, sizes, splat(kind, least), zero)
            store(squares + at, load(kind, squares + at) + floor)
            total = total + sizes
        is_finite = lane_total(total) < most

        down, across = patches.rows, patches.columns
        height, width = pixels.height - down.taps + 1, pixels.width - across.taps + 1
        level = crowd = splat(kind, math.inf)
        ones = table_address(local_table(_VECTOR_WORDS))
        store(ones, splat(kind, 1.0))
        for top in range(0, height if is_finite and screen.is_strict else 0, down.outputs):
            rows = range(top, min(top + down.points, pixels.height))
            for left in range(0, width, lanes):
                first, last = left - left % across.outputs, min(left + lanes, width) - 1
                stop = min(last - last % across.outputs + across.points, pixels.width)
                largest = peak(squares, pixels, rows, first, stop)
                scale = splat(kind, 1 / math.sqrt(largest))
                is_output = load_some(kind, ones, width - left, 1)
                for row in range(top, min(top + down.outputs, height) if largest else 0):
                    corner = offset(pixels, row, left)
                    sizes = windows(screen, pixels, pixels.maps + corner)
                    many = sizes / windows(screen, pixels, squares + corner) * sizes
                    level = where_less(zero, is_output, smaller(sizes * scale, level), level)
                    crowd = where_less(zero, is_output, smaller(many, crowd), crowd)
        offered = Grade(least_lane(level), least_lane(crowd))
        records(Grade, result)[0] = offered if is_finite else Grade(-1.0, -1.0)

    return grade


def make_screen(problem: Problem, patches: Patches, rows: int, columns: int) -> Screen:
    dtype, (*_, height, _, width) = problem.dtype, patches.grid.extents
    lanes = machine.current.lanes(dtype)
    pixels = (height + patches.rows.taps - 1) * round_up(width + patches.columns.taps - 1, lanes)
    return Screen(
        measure=_measure(dtype, lanes),
        grade=_grade(dtype, lanes),
        is_strict=problem.precision != "fast",
        rows=rows,
        columns=columns,
        map_bytes=(pixels + lanes) * dtype.itemsize,
    )
