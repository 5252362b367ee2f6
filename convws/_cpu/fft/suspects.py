"""The FFT's side of the accuracy check (see `accuracy`): its partial sums, and its direct sums.

A suspect is a cache line of outputs, and its word is the line's offset in the block.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.accuracy import Suspects, list_if_suspect, shortfall, suspect_filter
from convws._cpu.fft.fourier import Fourier
from convws._cpu.fft.tiling import FftTask, FftTiling, TermTaps, list_outputs
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Lanes,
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
_GIVE_UP_AFTER = 32  # suspects, of which a partial sum cleared none
_LINE_WORDS = ALIGNMENT // 8
_MOST_ROUNDS = 12  # of partial sums


class _TapRun(NamedTuple):
    """The products of some consecutive taps, for the line at the start of a block."""

    y: int
    inputs: int
    weights: int
    nbytes: int
    end: int  # the address of the zeros that follow the inputs
    threshold: Lanes


@helper
def _has_values(line: Vector, address: int) -> bool:
    """Whether any is not zero, NaN included."""
    sizes, one = absolute(load(line, address)), splat(line, 1.0)
    return bool(any_less(zeros(line), where_less(sizes, one, sizes, one)))


def suspect_lister(dtype: DType) -> Callable[..., Suspects]:
    size = dtype.itemsize
    lanes = ALIGNMENT // size
    line = Vector(dtype, lanes)

    @helper
    def list_suspects(
        tiling: FftTiling, task: FftTask, y: int, threshold: float, table: int
    ) -> Suspects:
        suspects, bound = Suspects(table, 0), splat(line, threshold)
        bounds = table_address(local_table(_LINE_WORDS))
        store(bounds, bound)
        where = list_outputs(tiling, task)
        whole, last = divmod(records(Run, where.runs)[0].length - 1, lanes)
        is_output = load_some(line, bounds, last + 1, 1)
        for i in range(where.row_count * where.run_count):
            at = records(Row, where.rows)[i].block
            stop = at + whole * ALIGNMENT
            while at < stop:
                suspects = list_if_suspect(suspects, at, load(line, y + at), bound)
                at = opaque(at + ALIGNMENT)
            # Lanes past the row's end are no outputs, and must not keep their line listed.
            values = where_less(zeros(line), is_output, load(line, y + at), bound)
            store(y + at, values)
            suspects = list_if_suspect(suspects, at, values, bound)
        return suspects

    return list_suspects


def partial_summer(dtype: DType) -> Callable[..., Suspects]:
    size = dtype.itemsize
    lanes = ALIGNMENT // size
    line = Vector(dtype, lanes)

    @helper
    def largest_tap(taps: TermTaps) -> int:
        count, best, largest = taps.rows * taps.row_taps, 0, zeros(line)
        for first in range(0, count, lanes):
            sizes = absolute(load_some(line, taps.values + first * size, count - first, 1))
            if any_less(largest, sizes):
                best, largest = first, splat(line, largest_lane(sizes))
        while any_less(absolute(broadcast(line, taps.values + best * size)), largest):
            best += 1
        return best

    @helper
    def remaining(run: _TapRun, at: int) -> Lanes:
        left, tap = shortfall(line, load(line, run.y + at), run.threshold), 0
        inputs = min(run.inputs + at, run.end)
        while tap < run.nbytes:
            product = broadcast(line, run.weights + tap) * load(line, inputs + tap)
            left, tap = left - absolute(product), opaque(tap + size)
        return left

    without_cleared = suspect_filter(line, remaining)

    @helper
    def take_partial_sums(
        fourier: Fourier,
        x: int,
        taps: TermTaps,
        run_taps: int,
        y: int,
        threshold: float,
        suspects: Suspects,
    ) -> Suspects:
        """Return the suspects that remain. After the largest taps come some from all over."""
        total, length = taps.rows * taps.row_taps, min(run_taps, taps.row_taps, _CHAIN)
        index, end = largest_tap(taps) if total else 0, x + 2 * fourier.plane_bytes
        for _ in range(min(_MOST_ROUNDS, total)):
            row, tap = divmod(index, taps.row_taps)
            tap, before = min(tap, taps.row_taps - length), suspects.number
            weights = taps.values + (row * taps.row_taps + tap) * size
            inputs = x + table_at(taps.offsets)[row] + tap * size
            run = _TapRun(y, inputs, weights, length * size, end, splat(line, threshold))
            suspects = without_cleared(suspects, run)
            if suspects.number == before > _GIVE_UP_AFTER:
                break
            index = (index + int(total * GOLDEN)) % total
        return suspects

    return take_partial_sums


def zero_window_finder(dtype: DType) -> Callable[..., Suspects]:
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
    def without_zero_windows(
        tiling: FftTiling, fourier: Fourier, x: int, suspects: Suspects, flags: int
    ) -> Suspects:
        """Move to the front the lines whose windows may hold more than zeros, and return those."""
        count = 2 * fourier.plane_bytes // ALIGNMENT
        clear(flags, count + ALIGNMENT)
        for i in range(count):
            if _has_values(line, x + i * ALIGNMENT):
                store(flags + i, splat(_FLAG, 1.0))
        last = len(tiling.terms.taps) - 1
        spread_back(
            flags, count, blocks((tiling.terms.taps[last].block - 1) * size, ALIGNMENT) + 1, 1
        )
        for axis in range(1, last):
            pitch = tiling.source.axes[axis].pitch // ALIGNMENT
            spread_back(flags, count, tiling.terms.taps[axis].block, pitch)
        lines, live = table_at(suspects.table), 0
        for i in range(suspects.number):
            if any_less(zeros(_FLAG), load(_FLAG, flags + lines[i] // ALIGNMENT)):
                lines[live], lines[i], live = lines[i], lines[live], live + 1
        return Suspects(suspects.table, live)

    return without_zero_windows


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
        fourier: Fourier,
        x: int,
        taps: TermTaps,
        y: int,
        suspects: Suspects,
        skips_zeros: bool,
        halt: int,
    ) -> None:
        totals, chains = registers(line, _LINES), registers(line, _LINES)
        places, sources = local_table(_LINES), local_table(_LINES)
        row_bytes, count, end = taps.row_taps * size, suspects.number, x + 2 * fourier.plane_bytes
        for first in range(0, count, _LINES):
            if is_halted(halt):
                return
            for i in range(_LINES):  # the last few repeat the last line
                places[i] = table_at(suspects.table)[min(first + i, count - 1)]
                totals[i] = load(line, y + places[i])
            for row in range(taps.rows):
                weights, inputs = taps.values + row * row_bytes, x + table_at(taps.offsets)[row]
                for start in range(0, row_bytes, _CHAIN * size):
                    stop = min(start + _CHAIN * size, row_bytes)
                    is_all_zero = skips_zeros
                    for i in range(_LINES):
                        sources[i] = min(inputs + places[i], end - start)
                        is_all_zero = is_all_zero and is_zero(sources[i] + start, stop - start)
                        chains[i] = zeros(line)
                        unroll()
                    at = stop if is_all_zero else start
                    while at < stop:
                        weight = broadcast(line, weights + at)
                        for i in range(_LINES):
                            value = load(line, sources[i] + at)
                            chains[i] = multiply_add(weight, value, chains[i])
                        at = opaque(at + size)
                    for i in range(_LINES):
                        totals[i] = totals[i] + chains[i]
            for i in range(_LINES):
                store(y + places[i], totals[i])

    return sum_directly
