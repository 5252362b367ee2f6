"""Measuring a block before its transform, and taking out the values that would spoil it.

A transform mixes all of a block. It would smear a NaN over every output, and its rounding errors
scale with the largest value. So *outliers* are left out, and their products are added directly:
always what is not finite, or nearly so, and unless speed is all, a few values far above the rest.
"""

import math
from typing import Any, NamedTuple

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.fft.fourier import Fourier
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    any_less,
    lane_total,
    larger,
    largest_lane,
    load,
    multiply_add,
    splat,
    store,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque, records
from convws._cpu.jit.team import is_halted
from convws._cpu.precision import least_square

_SPIKY = 32  # the largest magnitude over the mean; noise has about 6
_LOWERING, _WORTHWHILE = 16, 256  # the step of the limit; how far the other values must lie below
_GAP, _GAP_STEPS = 64, 4  # the ratio that a gap spans; how many such bands are searched
_SEVERAL = 4  # values below a gap


class Measurer(NamedTuple):
    kernel: Kernel
    limit: float  # values from here up are always outliers
    most_spikes: int  # finite outliers that cost about as much to add as the transforms do
    finds_gaps: int


class Magnitudes(NamedTuple):
    """Statistics of a block's absolute values. They are kept in its last cache line."""

    limit: float  # what is not below this in magnitude is an outlier
    outliers: float
    largest: float  # outliers aside, as in the fields below
    total: float
    norm: float  # the root of the sum of squares, or a bound on it where that is out of range
    has_gap: float  # some values lie far below the largest, with none between


@helper
def _record(fourier: Fourier, block: int) -> Any:
    return records(Magnitudes, block + fourier.block_bytes - ALIGNMENT)


@helper
def magnitudes_of(fourier: Fourier, block: int) -> Magnitudes:
    return _record(fourier, block)[0]  # type: ignore[no-any-return]


@kernel
def measure_block(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    least = least_square(dtype)

    @helper
    def measure(
        fourier: Fourier, block: int, limit: float, target: int, enough: float, halt: int
    ) -> Magnitudes:
        """Also copy the block to `target`, if there is one, with zeros for the outliers.

        Stop early once the largest magnitude is more than `enough`.
        """
        zero, one, bound = zeros(kind), splat(kind, 1.0), splat(kind, limit)
        outliers = largest = total = squares = zero
        for row in range(2 * fourier.rows):
            at = block + row * fourier.row_pitch
            stop = at + fourier.columns * fourier.item_size
            count = most = part = own = zero  # so that rows need not wait for each other
            while at < stop:
                value = load(kind, at)
                size = absolute(value)
                if target:
                    store(at - block + target, where_less(size, bound, value, zero))
                count = where_less(size, bound, count, count + one)
                size = where_less(size, bound, size, zero)
                most, part, at = larger(most, size), part + size, opaque(at + vector_bytes)
                own = multiply_add(size, size, own)
            outliers, largest, total = outliers + count, larger(largest, most), total + part
            squares = squares + own
            if any_less(splat(kind, enough), most) or is_halted(halt):
                break
        peak, sizes, square = largest_lane(largest), lane_total(total), lane_total(squares)
        is_in_range = least * fourier.rows * fourier.columns < square < math.inf
        norm = math.sqrt(square) if is_in_range else math.sqrt(sizes) * math.sqrt(peak)
        return Magnitudes(limit, lane_total(outliers), peak, sizes, norm, 0.0)

    @helper
    def without_spikes(
        fourier: Fourier, block: int, found: Magnitudes, most_spikes: int
    ) -> Magnitudes:
        trial, most = found, found.outliers + most_spikes
        while trial.largest * 2 * fourier.rows * fourier.columns > _SPIKY * trial.total:
            trial = measure(fourier, block, trial.largest / _LOWERING, 0, math.inf, 0)
            if trial.outliers > most:
                break
            if trial.largest * _WORTHWHILE <= found.largest:
                found = trial
        return found

    @helper
    def has_gap(fourier: Fourier, block: int, level: float) -> bool:
        for _ in range(_GAP_STEPS):
            level /= _GAP
            below = measure(fourier, block, level, 0, level / _GAP, 0)
            if below.largest < level / _GAP:
                return bool(below.total > _SEVERAL * below.largest)  # a few could be chance
        return False

    def measure_block(job: Measurer, fourier: Fourier, block: int, target: int, halt: int) -> None:
        """Copy all but the outliers to `target`, which may be the block; if 0, only measure."""
        found = measure(fourier, block, job.limit, 0 if target == block else target, math.inf, halt)
        if is_halted(halt):
            return
        if job.most_spikes:
            found = without_spikes(fourier, block, found, job.most_spikes)
        if found.outliers and target:
            measure(fourier, block, found.limit, target, math.inf, 0)
        gap = 1.0 if job.finds_gaps and target and has_gap(fourier, target, found.largest) else 0.0
        found = Magnitudes(found.limit, found.outliers, found.largest, found.total, found.norm, gap)
        _record(fourier, target or block)[0] = found

    return measure_block
