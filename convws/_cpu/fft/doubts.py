"""Outputs that are not well above a transform's rounding errors, a cache line of them at a time.

An output near zero is most often one whose products cancel. Its error is still small beside their
sizes, and a few of those, the *witnesses*, prove it. The rest lie where the data fades or is zero,
and are summed directly.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.fft.fourier import Fourier
from convws._cpu.fft.pieces import Pair, Pieces, Taps, list_outputs, tiles_of
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    any_less,
    broadcast,
    larger,
    largest_lane,
    load,
    load_some,
    multiply_add,
    registers,
    splat,
    store,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, records, table_address, table_at
from convws._cpu.jit.team import is_halted
from convws._cpu.pack.copies import Row, Run
from convws._cpu.pack.grid import blocks
from convws._cpu.pack.window import clear
from convws._cpu.precision import GOLDEN

_LINES, _CHAIN = 4, 64  # summed side by side; taps in one chain of multiply-adds
_FLAG, _FLAGS = Vector(np.dtype(np.int8), 1), Vector(np.dtype(np.int8), ALIGNMENT)
_HOPELESS = 32  # doubts, if a hearing clears none of them
_LINE_WORDS = ALIGNMENT // 8
_HEARINGS = 12


class Doubts(NamedTuple):
    table: int  # of the lines' offsets in the block
    number: int


@helper
def _has_values(line: Vector, address: int) -> bool:
    """Whether any is not zero, NaN included."""
    sizes, one = absolute(load(line, address)), splat(line, 1.0)
    return bool(any_less(zeros(line), where_less(sizes, one, sizes, one)))


def doubt_lister(dtype: DType) -> Callable[..., Doubts]:
    size = dtype.itemsize
    lanes = ALIGNMENT // size
    line = Vector(dtype, lanes)

    @helper
    def list_doubts(
        pieces: Pieces, fourier: Fourier, pair: Pair, y: int, enough: float, table: int
    ) -> Doubts:
        doubts, count, bound = table_at(table), 0, splat(line, enough)
        bounds = table_address(local_table(_LINE_WORDS))
        store(bounds, bound)
        for part in range(tiles_of(pieces, pair)):
            where = list_outputs(pieces, pair, part)
            whole, last = divmod(records(Run, where.runs)[0].length - 1, lanes)
            last_bound = load_some(line, bounds, last + 1, 1)
            for i in range(where.row_count * where.run_count):
                at = part * fourier.plane_bytes + records(Row, where.rows)[i].block
                stop = at + whole * ALIGNMENT
                while at < stop:  # with no branch, since doubts come at random
                    doubts[count] = at
                    count += any_less(absolute(load(line, y + at)), bound)
                    at = opaque(at + ALIGNMENT)
                values = load(line, y + at)
                if any_less(absolute(values), last_bound):  # what is no output must raise no doubt
                    store(y + at, where_less(zeros(line), last_bound, values, bound))
                    doubts[count], count = at, count + 1
        return Doubts(table, count)

    return list_doubts


def witness_hearer(dtype: DType) -> Callable[..., Doubts]:
    size = dtype.itemsize
    lanes = ALIGNMENT // size
    line = Vector(dtype, lanes)

    @helper
    def strongest(taps: Taps) -> int:
        count, best, largest = taps.rows * taps.row_taps, 0, zeros(line)
        for first in range(0, count, lanes):
            sizes = absolute(load_some(line, taps.values + first * size, count - first, 1))
            if any_less(largest, sizes):
                best, largest = first, splat(line, largest_lane(sizes))
        while any_less(absolute(broadcast(line, taps.values + best * size)), largest):
            best += 1
        return best

    @helper
    def hear_witnesses(
        x: int, taps: Taps, witnesses: int, y: int, enough: float, listed: Doubts
    ) -> Doubts:
        """Return the doubts that remain. After the strongest taps come some from all over."""
        doubts, count = table_at(listed.table), listed.number
        bound, total = splat(line, enough), taps.rows * taps.row_taps
        length, index = min(witnesses, taps.row_taps), strongest(taps) if total else 0
        for _ in range(min(_HEARINGS, total)):
            row, tap = divmod(index, taps.row_taps)
            tap, remaining = min(tap, taps.row_taps - length), 0
            weights = taps.values + (row * taps.row_taps + tap) * size
            inputs = x + table_at(taps.offsets)[row] + tap * size
            for i in range(count):
                at, t = doubts[i], 0
                sizes = where_less(absolute(load(line, y + at)), bound, zeros(line), bound)
                while t < length * size:
                    product = broadcast(line, weights + t) * load(line, inputs + at + t)
                    sizes, t = sizes + absolute(product), opaque(t + size)
                doubts[remaining] = at
                remaining += any_less(sizes, bound)
            if remaining == count > _HOPELESS:
                break
            count, index = remaining, (index + int(total * GOLDEN)) % total
        return Doubts(listed.table, count)

    return hear_witnesses


def blank_finder(dtype: DType) -> Callable[..., Doubts]:
    size = dtype.itemsize
    line = Vector(dtype, ALIGNMENT // size)

    @helper
    def spread_back(flags: int, count: int, extent: int, pitch: int) -> None:
        """Raise each flag if any of `extent`, this far apart, is raised."""
        reach = 1
        while reach < extent:
            shift = min(reach, extent - reach)
            for at in range(flags, flags + count - shift * pitch, ALIGNMENT):
                store(at, larger(load(_FLAGS, at), load(_FLAGS, at + shift * pitch)))
            reach += shift

    @helper
    def without_blanks(
        pieces: Pieces, fourier: Fourier, x: int, doubts: Doubts, flags: int
    ) -> Doubts:
        """Move to the front the lines whose windows may hold more than zeros, and return those."""
        count = (fourier.plane_bytes + fourier.rows * fourier.row_pitch) // ALIGNMENT
        clear(flags, count + ALIGNMENT)
        for i in range(count):
            if _has_values(line, x + i * ALIGNMENT):
                store(flags + i, splat(_FLAG, 1.0))
        last = len(pieces.terms.taps) - 1
        spread_back(
            flags, count, blocks((pieces.terms.taps[last].block - 1) * size, ALIGNMENT) + 1, 1
        )
        for axis in range(1, last):
            pitch = pieces.source.axes[axis].pitch // ALIGNMENT
            spread_back(flags, count, pieces.terms.taps[axis].block, pitch)
        lines, live = table_at(doubts.table), 0
        for i in range(doubts.number):
            if any_less(zeros(_FLAG), load(_FLAG, flags + lines[i] // ALIGNMENT)):
                lines[live], lines[i], live = lines[i], lines[live], live + 1
        return Doubts(doubts.table, live)

    return without_blanks


def direct_summer(dtype: DType) -> Callable[..., None]:
    size = dtype.itemsize
    line = Vector(dtype, ALIGNMENT // size)

    @helper
    def is_zero(start: int, nbytes: int) -> bool:
        """Whether this many bytes are, and a line more."""
        for at in range(start, start + nbytes + ALIGNMENT - size, ALIGNMENT):
            if _has_values(line, min(at, start + nbytes - size)):
                return False
        return True

    @helper
    def sum_directly(
        x: int, taps: Taps, y: int, doubts: Doubts, skips_zeros: bool, halt: int
    ) -> None:
        totals, chains = registers(line, _LINES), registers(line, _LINES)
        places = local_table(_LINES)
        row_bytes, count = taps.row_taps * size, doubts.number
        for first in range(0, count, _LINES):
            if is_halted(halt):
                return
            for i in range(_LINES):  # the last few repeat the last line
                places[i] = table_at(doubts.table)[min(first + i, count - 1)]
                totals[i] = load(line, y + places[i])
            for row in range(taps.rows):
                weights, inputs = taps.values + row * row_bytes, x + table_at(taps.offsets)[row]
                for start in range(0, row_bytes, _CHAIN * size):
                    stop = min(start + _CHAIN * size, row_bytes)
                    is_blank = skips_zeros
                    for i in range(_LINES):
                        is_blank = is_blank and is_zero(inputs + places[i] + start, stop - start)
                        chains[i] = zeros(line)
                        unroll()
                    at = stop if is_blank else start
                    while at < stop:
                        weight = broadcast(line, weights + at)
                        for i in range(_LINES):
                            value = load(line, inputs + places[i] + at)
                            chains[i] = multiply_add(weight, value, chains[i])
                        at = opaque(at + size)
                    for i in range(_LINES):
                        totals[i] = totals[i] + chains[i]
            for i in range(_LINES):
                store(y + places[i], totals[i])

    return sum_directly
