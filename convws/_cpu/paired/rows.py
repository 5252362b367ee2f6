"""Gathering and scaling a tile's rows, and sorting out those that a panel may pair."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    any_less,
    both_bits,
    broadcast,
    either_bits,
    every_lane,
    from_bits,
    larger,
    load_some,
    multiply_add,
    negative,
    registers,
    smaller,
    splat,
    square_root,
    store,
    store_some,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, table_at
from convws._cpu.paired.error_bound import CLIP, MAGNITUDE, Roundings, allowance

# A row's header has the offset of its result in a word, and then these floats.
CORRECTION, INVERSE, _ALLOWANCE, HEADER_BYTES = 8, 12, 16, 24
_TOGETHER = 4  # rows, so that no sum waits for its last addition
_MOST_SCALE = 2.0**80  # for a row whose squares underflow; it stays finite


class Source(NamedTuple):
    """Row m is runs of one `length`, at `address + starts[m] + runs[i]`."""

    rows: int
    address: int
    starts: int
    runs: Sequence[int]
    length: int
    results: int  # a table of the offsets of the rows' results


class Matrix(NamedTuple):
    address: int
    pitch: int  # with room for a vector after each row
    headers: int


def _pair_sums(kind: Vector) -> Callable[[int, int], tuple[Lanes, Lanes]]:
    """Return a function that gives a row's sums of x0 * x1 and of |x0 * x1|.

    It multiplies each element by the next. Three vectors on, the pairs have the same lanes again.
    """
    lanes, size, lane_sum = kind.lanes, kind.element.itemsize, every_lane(adds=True)
    firsts0, firsts1, firsts2 = (
        from_bits(kind, [0 if (v * lanes + lane) % 3 else -1 for lane in range(lanes)])
        for v in range(3)
    )

    @helper
    def product(at: int, count: int) -> Lanes:
        return load_some(kind, at, count, 1) * load_some(kind, at + size, count - 1, 1)

    @helper
    def pairs(at: int, count: int) -> Lanes:
        """No two of the three vectors have a pair in the same lane."""
        first = both_bits(product(at, count), firsts0())
        second = both_bits(product(at + lanes * size, count - lanes), firsts1())
        third = both_bits(product(at + 2 * lanes * size, count - 2 * lanes), firsts2())
        return either_bits(either_bits(first, second), third)

    def pair_sums(row: int, depth: int) -> tuple[Lanes, Lanes]:
        signed, unsigned, left = zeros(kind), zeros(kind), depth // 3 * 3
        while left > 3 * lanes:
            products = pairs(row, 3 * lanes + 1)  # a constant, so that it needs no masks
            signed, unsigned = signed + products, unsigned + absolute(products)
            row, left = opaque(row + 3 * lanes * size), left - 3 * lanes
        products = pairs(row, left)
        return lane_sum(signed + products), lane_sum(unsigned + absolute(products))

    return helper(pair_sums)


@functools.cache
def gatherer(kind: Vector) -> Callable[..., Lanes]:
    """Return a function that fills a matrix, and returns the least allowance of its rows.

    That of a *huge* row, whose squares overflow or hold a NaN, is minus infinity.
    """
    lanes, size, lane_sum = kind.lanes, kind.element.itemsize, every_lane(adds=True)
    pair_sums = _pair_sums(kind)

    @helper
    def add_squares(x: Source, starts: Any, squares: Any) -> None:
        for run in range(len(x.runs)):
            i = 0
            while i < x.length:
                for m in range(_TOGETHER):
                    value = load_some(kind, starts[m] + x.runs[run] + i * size, x.length - i, 1)
                    squares[m] = multiply_add(value, value, squares[m])
                    unroll()
                i = opaque(i + lanes)

    @helper
    def copy_scaled(x: Source, starts: Any, scales: Any, rows: Any, clipped: Any) -> None:
        for run in range(len(x.runs)):
            i = 0
            while i < x.length:
                for m in range(_TOGETHER):
                    value = load_some(kind, starts[m] + x.runs[run] + i * size, x.length - i, 1)
                    value = scales[m] * value
                    clipped[m] = clipped[m] + smaller(absolute(value), splat(kind, CLIP))
                    store(rows[m] + (run * x.length + i) * size, value)
                    unroll()
                i = opaque(i + lanes)

    def gather(x: Source, to: Matrix, errors: Roundings, may_scale: bool) -> Lanes:
        squares, clipped = registers(kind, _TOGETHER), registers(kind, _TOGETHER)
        scales, starts, rows = (
            registers(kind, _TOGETHER),
            local_table(_TOGETHER),
            local_table(_TOGETHER),
        )
        one, infinity, depth = splat(kind, 1), splat(kind, math.inf), len(x.runs) * x.length
        norm = splat(kind, 2 * MAGNITUDE) * square_root(splat(kind, depth))
        most_scale = splat(kind, _MOST_SCALE if may_scale else 1)
        for first in range(0, x.rows, _TOGETHER):
            for m in range(_TOGETHER):
                row = min(first + m, x.rows - 1)  # those past the end repeat the last one
                starts[m], rows[m] = (
                    x.address + table_at(x.starts)[row],
                    to.address + row * to.pitch,
                )
                squares[m] = clipped[m] = zeros(kind)
            add_squares(x, starts, squares)
            for m in range(_TOGETHER):
                squares[m] = lane_sum(squares[m])
                scale = smaller(larger(norm / square_root(squares[m]), one), most_scale)
                scales[m] = both_bits(scale, infinity)  # its exponent
                unroll()
            copy_scaled(x, starts, scales, rows, clipped)
            for m in range(_TOGETHER):
                header = to.headers + min(first + m, x.rows - 1) * HEADER_BYTES
                total = where_less(squares[m], infinity, lane_sum(clipped[m]), negative(infinity))
                store_some(header + INVERSE, one / scales[m], 1, 1)
                store_some(header + _ALLOWANCE, total, 1, 1)  # until the pairs are summed
                unroll()

        least = infinity
        for row in range(x.rows):
            header = to.headers + row * HEADER_BYTES
            correction, pairs = pair_sums(to.address + row * to.pitch, depth)
            own = allowance(kind, errors, broadcast(kind, header + _ALLOWANCE), pairs)
            own = larger(own, negative(infinity))  # and not NaN
            table_at(header)[0], least = table_at(x.results)[row], smaller(least, own)
            store_some(header + CORRECTION, correction, 1, 1)
            store_some(header + _ALLOWANCE, own, 1, 1)
        return least

    return helper(gather)


@helper
def sort_rows(kind: Vector, headers: int, demand: Lanes, rows: int, count: int, order: int) -> int:
    """Copy a table of rows, with those that exceed a demand first. Return how many those are."""
    passed, table = 0, table_at(order)
    for i in range(count):
        row = table[passed] = table[count - 1 - i + passed] = table_at(rows)[i]
        passed += any_less(demand, broadcast(kind, headers + row * HEADER_BYTES + _ALLOWANCE))
    return passed
