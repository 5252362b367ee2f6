"""Adding the products of the inputs that were left out of a transform."""

import math
from collections.abc import Callable

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.fft.fourier import Fourier
from convws._cpu.fft.tiling import FftTiling, TermTaps
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    any_less,
    broadcast,
    lane_total,
    load,
    load_some,
    multiply_add,
    splat,
    store,
    store_some,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque, table_at
from convws._cpu.jit.team import is_halted


def outlier_adder(dtype: DType) -> Callable[..., None]:
    size = dtype.itemsize
    line, scalar = Vector(dtype, ALIGNMENT // size), Vector(dtype, 1)

    @helper
    def scatter(x: int, place: int, taps: TermTaps, y: int, valid_bytes: int) -> None:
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
                weight = load_some(line, weights + at, left, 1)
                old = load_some(line, y + at, left, 1)
                store_some(y + at, multiply_add(weight, value, old), left, 1)
                at = opaque(at + ALIGNMENT)

    @helper
    def add_outliers(
        tiling: FftTiling, fourier: Fourier, x: int, limit: float, taps: TermTaps, y: int, halt: int
    ) -> None:
        count, bound = taps.rows * taps.row_taps, splat(line, limit)
        for i in range(count // 2):
            low, high = taps.values + i * size, taps.values + (count - 1 - i) * size
            first, second = load(scalar, low), load(scalar, high)
            store(low, second)
            store(high, first)
        # A NaN adds nothing if two others, within a row's length of each other, enclose it.
        covered, waiting = -fourier.plane_bytes, -1
        for row in range(0, 2 * fourier.plane_bytes, fourier.row_pitch):
            for first in range(row, row + fourier.columns * size, ALIGNMENT):
                sizes = absolute(load(line, x + first))
                if not any_less(zeros(line), where_less(sizes, bound, zeros(line), bound)):
                    continue
                if is_halted(halt):
                    return
                for place in range(first, first + ALIGNMENT, size):
                    value, due = lane_total(load(scalar, x + place)), -1
                    if math.isnan(value):
                        if place - covered > taps.row_taps * size and waiting >= 0:
                            covered = due = waiting
                        waiting = place
                    elif not any_less(splat(scalar, abs(value)), splat(scalar, limit)):
                        due = place
                    if due >= 0:
                        scatter(x, due, taps, y, tiling.valid_bytes)
        if waiting >= 0:
            scatter(x, waiting, taps, y, tiling.valid_bytes)

    return add_outliers
