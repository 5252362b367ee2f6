"""Direct sums, for the lines of outputs that fail the FFT's accuracy check."""

from collections.abc import Callable

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.accuracy import Suspects
from convws._cpu.fft.fourier import Fourier
from convws._cpu.fft.tiling import TermTaps
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    any_less,
    broadcast,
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

_LINES, _CHAIN = 4, 64  # summed side by side; taps in one chain of multiply-adds


@helper
def _has_values(line: Vector, address: int) -> bool:
    """Whether any is not zero, NaN included."""
    sizes, one = absolute(load(line, address)), splat(line, 1.0)
    return bool(any_less(zeros(line), where_less(sizes, one, sizes, one)))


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
