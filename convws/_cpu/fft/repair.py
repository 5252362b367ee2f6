"""Making the outputs of an inverse transform right.

    for term, outlier: add its products to the outputs that it reaches
    list the lines of outputs that are not well above the transforms' rounding errors
    for term, listed line: strike it off if a few products show its window to be large enough
    for term, listed line: sum its products

An output near zero is most often one whose products cancel. Its error is still small beside their
sizes, and a few of those, the *witnesses*, prove it. The rest lie where the data fades or is zero.
"""

import math
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.fft.fourier import Fourier, values_of
from convws._cpu.fft.pieces import Pair, Pieces, Taps, list_outputs, load_taps, tiles_of
from convws._cpu.fft.survey import Surveyor, survey_of
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    any_less,
    broadcast,
    lane_total,
    larger,
    largest_lane,
    load,
    load_some,
    multiply_add,
    registers,
    splat,
    store,
    store_some,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import call, local_table, opaque, records, table_at
from convws._cpu.jit.team import is_halted
from convws._cpu.pack.copies import Row, Run
from convws._cpu.pack.grid import blocks
from convws._cpu.pack.window import clear

# Errors, in roundings of the largest output and of a typical one if all signs were random. These
# are about twice the most that `python -m compare.accuracy` finds.
_ROUNDINGS = 8
_LINES, _CHAIN = 4, 64  # summed side by side; taps in one chain of multiply-adds
_GOLDEN = (math.sqrt(5) - 1) / 2


class Repairer(NamedTuple):
    """`tolerance` is the error allowed, as a share of a window's sum of magnitudes; 0 for any."""

    kernel: Kernel
    tolerance: float
    lets_fade: int  # data with no gap in its sizes only has its rounding errors set to zero
    witnesses: int  # vectors of taps
    inputs: Surveyor


class Outcome(NamedTuple):
    """One output channel of a pair, back from its transform, and what its terms held."""

    row: int
    block: int
    norm: float  # of the outputs, if all signs were random
    overflows: int  # or might have; the block then holds nothing of use
    has_outliers: int
    has_gap: int
    held: int  # the terms' spectra, if they are kept
    taps: int  # a buffer
    doubts: int  # a table, with room for each line of outputs
    halt: int


@kernel
def repair(dtype: DType) -> Body:
    size, info = dtype.itemsize, np.finfo(dtype)
    lanes = ALIGNMENT // size
    line, scalar = Vector(dtype, lanes), Vector(dtype, 1)
    rounding, underflow = _ROUNDINGS * float(info.eps), float(info.tiny / info.eps)

    def repair(job: Repairer, pieces: Pieces, fourier: Fourier, pair: Pair, sums: Outcome) -> None:
        x, y = values_of(fourier, pair.spare), values_of(fourier, sums.block)
        error = 0.0
        if sums.overflows:
            error = math.inf
            clear(sums.block, 2 * fourier.plane_bytes)
        elif job.tolerance and sums.norm:
            typical = sums.norm / math.sqrt(fourier.rows * fourier.columns)
            error = rounding * (typical + largest_output(fourier, y)) + underflow
            if job.lets_fade and not sums.has_gap:
                flush(fourier, y, error)
                error = 0.0

        for term in range(pieces.terms if sums.has_outliers and not sums.overflows else 0):
            held = sums.held + 2 * fourier.plane_bytes * term
            if not is_halted(sums.halt) and (not sums.held or survey_of(fourier, held).outliers):
                call(pieces.loader, pieces, fourier, pair, term)
                call(job.inputs.kernel, job.inputs, fourier, pair.spare, 0)
                found = survey_of(fourier, pair.spare)
                if found.outliers:
                    taps = load_taps(pieces, pair, sums.row, term, size, sums.taps)
                    add_outliers(pieces, fourier, x, found.limit, taps, y, sums.halt)

        enough = error / job.tolerance if job.tolerance else error
        count = list_doubts(pieces, fourier, pair, y, enough, sums.doubts) if enough else 0
        for term in range(pieces.terms - 1, -1, -1):  # the last may still be loaded
            if count and not sums.overflows and not is_halted(sums.halt):
                call(pieces.loader, pieces, fourier, pair, term)
                taps = load_taps(pieces, pair, sums.row, term, size, sums.taps)
                count = hear_witnesses(x, taps, job.witnesses, y, enough, sums.doubts, count)

        for i in range(count):
            store(y + table_at(sums.doubts)[i], zeros(line))
        for term in range(pieces.terms if count else 0):
            if not is_halted(sums.halt):
                call(pieces.loader, pieces, fourier, pair, term)
                taps = load_taps(pieces, pair, sums.row, term, size, sums.taps)
                sum_directly(x, taps, y, sums, count)

    @helper
    def largest_output(fourier: Fourier, y: int) -> float:
        largest = zeros(line)
        for row in range(fourier.rows):
            at, most = y + row * fourier.row_pitch, zeros(line)
            stop = at + fourier.columns * size
            while at < stop:
                real, imaginary = load(line, at), load(line, at + fourier.plane_bytes)
                most = larger(most, larger(absolute(real), absolute(imaginary)))
                at = opaque(at + ALIGNMENT)
            largest = larger(largest, most)
        return float(largest_lane(largest))

    @helper
    def flush(fourier: Fourier, y: int, error: float) -> None:
        for plane in (y, y + fourier.plane_bytes):
            for at in range(plane, plane + fourier.rows * fourier.row_pitch, ALIGNMENT):
                value = load(line, at)
                store(at, where_less(absolute(value), splat(line, error), zeros(line), value))

    @helper
    def scatter(x: int, place: int, taps: Taps, y: int, valid_bytes: int) -> None:
        """Add the products of the input at `place`. The taps have been reversed.

        Those that fall before the start of a row land after the last output of an earlier one.
        """
        value, row_bytes = broadcast(line, x + place), taps.row_taps * size
        for row in range(taps.rows):
            stop = place - table_at(taps.offsets)[taps.rows - 1 - row] + size
            weights = taps.values + (row + 1) * row_bytes - stop
            at, stop = max(stop - row_bytes, 0), min(stop, valid_bytes)
            while at < stop:
                left = (stop - at) // size
                weight, old = (
                    load_some(line, weights + at, left, 1),
                    load_some(line, y + at, left, 1),
                )
                store_some(y + at, multiply_add(weight, value, old), left, 1)
                at = opaque(at + ALIGNMENT)

    @helper
    def add_outliers(
        pieces: Pieces, fourier: Fourier, x: int, limit: float, taps: Taps, y: int, halt: int
    ) -> None:
        count, bound = taps.rows * taps.row_taps, splat(line, limit)
        for i in range(count // 2):
            low, high = taps.values + i * size, taps.values + (count - 1 - i) * size
            first, second = load(scalar, low), load(scalar, high)
            store(low, second)
            store(high, first)
        for plane in (0, fourier.plane_bytes):
            # A NaN adds nothing if two others, within a row's length of each other, enclose it.
            covered, waiting = -fourier.plane_bytes, -1
            for row in range(0, fourier.rows * fourier.row_pitch, fourier.row_pitch):
                for first in range(row, row + fourier.columns * size, ALIGNMENT):
                    sizes = absolute(load(line, x + plane + first))
                    if not any_less(zeros(line), where_less(sizes, bound, zeros(line), bound)):
                        continue
                    if is_halted(halt):
                        return
                    for place in range(first, first + ALIGNMENT, size):
                        value, due = lane_total(load(scalar, x + plane + place)), -1
                        if math.isnan(value):
                            if place - covered > taps.row_taps * size and waiting >= 0:
                                covered = due = waiting
                            waiting = place
                        elif not any_less(splat(scalar, abs(value)), splat(scalar, limit)):
                            due = place
                        if due >= 0:
                            scatter(x + plane, due, taps, y + plane, pieces.valid_bytes)
            if waiting >= 0:
                scatter(x + plane, waiting, taps, y + plane, pieces.valid_bytes)

    @helper
    def list_doubts(
        pieces: Pieces, fourier: Fourier, pair: Pair, y: int, enough: float, table: int
    ) -> int:
        doubts, count, bound = table_at(table), 0, splat(line, enough)
        for part in range(tiles_of(pieces, pair)):
            where = list_outputs(pieces, pair, part)
            length = records(Run, where.runs)[0].length
            for i in range(where.row_count * where.run_count):
                at = part * fourier.plane_bytes + records(Row, where.rows)[i].block
                stop = at + length * size
                store_some(y + stop, bound, -length % lanes, 1)  # the rest of the last line
                while at < stop:
                    doubts[count] = at
                    count += any_less(absolute(load(line, y + at)), bound)
                    at = opaque(at + ALIGNMENT)
        return count

    @helper
    def strongest(taps: Taps) -> int:
        """Return which vector of taps holds the largest."""
        index, best, largest = 0, 0, zeros(line)
        for row in range(taps.rows):
            for tap in range(0, taps.row_taps, lanes):
                place = taps.values + (row * taps.row_taps + tap) * size
                sizes = absolute(load_some(line, place, taps.row_taps - tap, 1))
                if any_less(largest, sizes):
                    best, largest = index, splat(line, largest_lane(sizes))
                index += 1
        return best

    @helper
    def hear_witnesses(
        x: int, taps: Taps, witnesses: int, y: int, enough: float, table: int, count: int
    ) -> int:
        """Return how many doubts remain. After the strongest taps come some from all over."""
        across, doubts, bound = blocks(taps.row_taps, lanes), table_at(table), splat(line, enough)
        vectors, first, remaining = taps.rows * across, strongest(taps), 0
        step = int(vectors * _GOLDEN)
        while math.gcd(step, vectors) > 1:
            step += 1
        for i in range(count):
            at, index = doubts[i], first
            total = where_less(absolute(load(line, y + at)), bound, zeros(line), bound)
            for _ in range(min(witnesses, vectors)):
                row, tap = index // across, index % across * lanes
                weights = taps.values + row * taps.row_taps * size
                inputs = x + at + table_at(taps.offsets)[row]
                for t in range(tap * size, min(tap + lanes, taps.row_taps) * size, size):
                    total = total + absolute(broadcast(line, weights + t) * load(line, inputs + t))
                if not any_less(total, bound):
                    break
                index = (index + step) % vectors
            doubts[remaining] = at
            remaining += any_less(total, bound)
        return remaining

    @helper
    def is_zero(start: int, nbytes: int) -> bool:
        """Whether this many bytes are, and a line more. NaN is not."""
        one = splat(line, 1.0)
        for at in range(start, start + nbytes + ALIGNMENT - size, ALIGNMENT):
            sizes = absolute(load(line, min(at, start + nbytes - size)))
            if any_less(zeros(line), where_less(sizes, one, sizes, one)):
                return False
        return True

    @helper
    def sum_directly(x: int, taps: Taps, y: int, sums: Outcome, count: int) -> None:
        totals, chains, places = (
            registers(line, _LINES),
            registers(line, _LINES),
            local_table(_LINES),
        )
        row_bytes = taps.row_taps * size
        for first in range(0, count, _LINES):
            if is_halted(sums.halt):
                return
            for i in range(_LINES):  # the last few repeat the last line
                places[i] = table_at(sums.doubts)[min(first + i, count - 1)]
                totals[i] = load(line, y + places[i])
            for row in range(taps.rows):
                weights, inputs = taps.values + row * row_bytes, x + table_at(taps.offsets)[row]
                for start in range(0, row_bytes, _CHAIN * size):
                    stop = min(start + _CHAIN * size, row_bytes)
                    is_blank = not sums.overflows  # or else a weight may be NaN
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

    return repair
