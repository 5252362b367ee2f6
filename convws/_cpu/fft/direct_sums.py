"""Direct sums, for the lines of outputs that fail the FFT's accuracy check."""

from collections.abc import Callable

import numpy as np

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.accuracy import Suspects
from convws._cpu.fft.fourier import Fourier
from convws._cpu.fft.tiling import FftTiling, TermTaps
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    any_less,
    broadcast,
    larger,
    load,
    multiply_add,
    registers,
    splat,
    store,
    unroll,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, table_at
from convws._cpu.jit.team import is_halted
from convws._cpu.pack.grid import blocks
from convws._cpu.pack.window import clear

_LINES, _CHAIN = 4, 64  # summed side by side; taps in one chain of multiply-adds
_FLAG, _FLAGS = Vector(np.dtype(np.int8), 1), Vector(np.dtype(np.int8), ALIGNMENT)


@helper
def _has_values(line: Vector, address: int) -> bool:
    """Whether any is not zero, NaN included."""
    sizes, one = absolute(load(line, address)), splat(line, 1.0)
    return bool(any_less(zeros(line), where_less(sizes, one, sizes, one)))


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
