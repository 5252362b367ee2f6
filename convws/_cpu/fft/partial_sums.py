"""Listing the FFT's suspects, and clearing them by partial sums of large taps (see `accuracy`).

A suspect is a cache line of outputs, and its word is the line's offset in the block. Its two
*notes* are its threshold, and the most that any of its lanes still lacks.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.accuracy import Suspects, suspect_filter
from convws._cpu.fft.error_bound import Allowance, fewest_taps, threshold_of
from convws._cpu.fft.tiling import FftTask, FftTiling, TermTaps, find_part
from convws._cpu.jit.compiler import helper, subroutine
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    any_less,
    broadcast,
    lane_numbers,
    larger,
    largest_lane,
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
from convws._cpu.jit.structs import local_table, opaque, records, table_at
from convws._cpu.pack.copies import Row
from convws._cpu.pack.grid import MAX_AXES, TaskTile, blocks
from convws._cpu.pack.window import list_copies

_LINES = 4  # that are listed together
_MOST_PICKED = 256  # taps in one round
PICKED_WORDS = 2 * _MOST_PICKED
_NEAR = 16  # taps around the largest, for each one that listing picks; their inputs share L1
TAP_COST = 4  # of a tap in a partial sum, over that of one in a direct sum
_WEAK = 4  # the largest tap of a round over its least
_SURE_SHARE = 32  # all taps, over those that are tried even if they clear nothing


class Partials(NamedTuple):
    """What the partial sums of one block use."""

    x: int
    end: int  # the address of the zeros that follow the inputs
    y: int
    notes: int
    picked: int  # for each tap, a word with its first input's address, and one with its magnitude
    largest_tap: float
    expected: float  # about how many large taps reach a threshold


@helper
def _enough(partials: Partials, taps: TermTaps) -> int:
    """Return how many taps clear nearly all outputs that merely cancel, unless that is dear."""
    return int(min(3 + 2.5 * partials.expected, blocks(taps.rows * taps.row_taps, TAP_COST)))


def _tap_pickers(line: Vector) -> tuple[Callable[..., int], Callable[..., int]]:
    size, scalar = line.element.itemsize, Vector(line.element, 1)
    lanes, numbers = line.lanes, lane_numbers(line)

    @helper
    def largest_tap(values: int, first: int, stop: int) -> int:
        """It has no branch on the values, which would be mispredicted."""
        at, last = values + first * size, first + (stop - first - 1) // lanes * lanes
        largest, best = absolute(load_some(line, values + last * size, stop - last, 1)), numbers()
        places, best = best, best + splat(line, last - first)
        while at < values + last * size:
            sizes = absolute(load(line, at))
            largest, best = larger(sizes, largest), where_less(largest, sizes, places, best)
            at, places = opaque(at + ALIGNMENT), places + splat(line, lanes)
        best = where_less(largest, splat(line, largest_lane(largest)), zeros(line), best)
        return min(first + int(largest_lane(best)), stop - 1)

    @subroutine
    def pick(partials: Partials, taps: TermTaps, first: int, width: int, sections: int) -> int:
        """Take out the largest tap of each section, so that no later round has it, and count them.

        Those far below the largest of all are left for later, such as the tail of a decay.
        """
        words, largest, count = table_at(partials.picked), zeros(scalar), 0
        for i in range(sections):
            start, stop = first + i * width // sections, first + (i + 1) * width // sections
            words[2 * i] = index = largest_tap(taps.values, start, stop)
            largest = larger(largest, absolute(load(scalar, taps.values + index * size)))
        for i in range(sections):
            index = words[2 * i]
            own = absolute(load(scalar, taps.values + index * size))
            if not any_less(own * splat(scalar, _WEAK), largest):
                row, tap = divmod(index, taps.row_taps)
                words[2 * count] = partials.x + table_at(taps.offsets)[row] + tap * size
                store(partials.picked + 16 * count + 8, own)
                store(taps.values + index * size, zeros(scalar))
                count += 1
        return count

    return largest_tap, pick


def partial_sum_steps(dtype: DType) -> tuple[Callable[..., Any], ...]:
    """Return the three steps: picking the first taps, listing with those, and further rounds."""
    size = dtype.itemsize
    lanes = ALIGNMENT // size
    line, pair, scalar = Vector(dtype, lanes), Vector(dtype, 2), Vector(dtype, 1)
    numbers, (largest_tap, pick) = lane_numbers(line), _tap_pickers(line)

    @helper
    def pick_first(partials: Partials, taps: TermTaps) -> int:
        total, count = taps.rows * taps.row_taps, min(_enough(partials, taps), _MOST_PICKED)
        width = min(_NEAR * count, total)
        first = (total - width) // 2  # the middle taps seldom meet padding
        middle = load(scalar, taps.values + largest_tap(taps.values, first, first + width) * size)
        if any_less(absolute(middle), splat(scalar, partials.largest_tap / 3)):
            first = max(0, min(largest_tap(taps.values, 0, total) - width // 2, total - width))
        return pick(partials, taps, first, width, count)

    @helper
    def list_lines(
        partials: Partials, count: int, at: int, outputs: int, threshold: float, suspects: Suspects
    ) -> Suspects:
        totals, bound, y = registers(line, _LINES), splat(line, threshold), partials.y + at
        if outputs < _LINES * lanes and outputs % lanes:
            # Lanes past the row's end must not keep their line listed.
            last, rest = y + outputs // lanes * ALIGNMENT, splat(line, outputs % lanes)
            store(last, where_less(numbers(), rest, load(line, last), bound))
        sizes, least = registers(line, _LINES), bound
        for i in range(_LINES):
            sizes[i] = absolute(load(line, y + i * ALIGNMENT)) if i * lanes < outputs else bound
            totals[i], least = zeros(line), smaller(sizes[i], least)
            unroll()
        if not any_less(least, bound):
            return suspects
        for tap in range(partials.picked, partials.picked + 16 * count, 16):
            inputs, weight = min(table_at(tap)[0] + at, partials.end), broadcast(line, tap + 8)
            for i in range(_LINES):
                values = absolute(load(line, inputs + i * ALIGNMENT))
                totals[i] = multiply_add(weight, values, totals[i])
                unroll()
        least = bound
        for i in range(_LINES):
            sizes[i] = larger(totals[i], sizes[i])
            least = smaller(sizes[i], least)
            unroll()
        if any_less(least, bound):
            for i in range(_LINES):
                if any_less(sizes[i], bound):
                    own = table_at(suspects.table)[suspects.number] = at + i * ALIGNMENT
                    store(partials.notes + 2 * own // lanes, splat(pair, threshold))
                    suspects = Suspects(suspects.table, suspects.number + 1)
                unroll()
        return suspects

    @helper
    def list_suspects(
        tiling: FftTiling,
        task: FftTask,
        allowance: Allowance,
        partials: Partials,
        count: int,
        table: int,
    ) -> Suspects:
        """Leave out the lines that the `count` picked taps clear. They may be most of a block."""
        tile, last = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES)), len(tiling.outputs) - 1
        find_part(tiling.outputs, task.number, tile)
        where, suspects = list_copies(tiling.result, tile, task.table), Suspects(table, 0)
        across, step = allowance.windows[last], tiling.outputs[last].step
        known, threshold = -1, 0.0
        for i in range(where.row_count * where.run_count):
            rest, row_taps = i, 1
            for a in range(last - 1, 0, -1):
                rest, place = divmod(rest, tile.extents[a])
                place = tile.starts[a] + place * tiling.outputs[a].step
                row_taps *= fewest_taps(allowance.windows[a], place, place)
            at, first = records(Row, where.rows)[i].block, tile.starts[last]
            for left in range(tile.extents[last], 0, -_LINES * lanes):
                taps = row_taps * fewest_taps(across, first, first + (_LINES * lanes - 1) * step)
                if taps != known:
                    known, threshold = taps, threshold_of(allowance, taps)
                suspects = list_lines(partials, count, at, left, threshold, suspects)
                at, first = opaque(at + _LINES * ALIGNMENT), first + _LINES * lanes * step
        return suspects

    @helper
    def remaining(products: tuple[Partials, int], at: int) -> Lanes:
        (partials, count), total = products, zeros(line)
        for tap in range(partials.picked, partials.picked + 16 * count, 16):
            sizes = absolute(load(line, min(table_at(tap)[0] + at, partials.end)))
            total = multiply_add(broadcast(line, tap + 8), sizes, total)
        note = partials.notes + 2 * at // lanes
        sizes, left = absolute(load(line, partials.y + at)), broadcast(line, note + size)
        left = where_less(left, splat(line, math.inf), left - total, left)  # inf - inf would clear
        left = where_less(sizes, broadcast(line, note), left, zeros(line))
        store(note + size, splat(scalar, largest_lane(left)))
        return left

    without_cleared = suspect_filter(line, remaining)

    @helper
    def take_partial_sums(partials: Partials, taps: TermTaps, suspects: Suspects) -> Suspects:
        """Return the suspects that remain. Rounds go on while they cost less than they save."""
        total, enough, used, tried = taps.rows * taps.row_taps, _enough(partials, taps), 0, 0
        patience = max(min(2 * enough, total // TAP_COST), total // _SURE_SHARE)
        while suspects.number and used < total:
            before, sections = suspects.number, min(max(enough, tried), _MOST_PICKED, total - used)
            count, tried = pick(partials, taps, 0, total, sections), tried + sections
            suspects, used = without_cleared(suspects, (partials, count)), used + count
            saved = (before - suspects.number) * total
            if used >= patience and saved < TAP_COST * count * before:
                break
        return suspects

    return pick_first, list_suspects, take_partial_sums
