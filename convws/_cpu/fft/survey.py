"""Measuring a block before its transform, and taking out the values that would spoil it.

A transform mixes all of a block. It would smear a NaN over every output, and its rounding errors
scale with the largest value. So *outliers* are left out, and their products are added directly:
always what is not finite, or nearly so, and unless speed is all, a few values that dwarf the rest.
"""

import math
from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu.fft.fourier import Fourier, note_of, values_of
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    lane_total,
    larger,
    largest_lane,
    load,
    splat,
    store,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import opaque, records
from convws._cpu.precision import huge

_SPIKY = 32  # the largest magnitude over the mean; noise has about 6
_LOWERING, _WORTHWHILE = 16, 256  # each trial lowers the limit; it stands if the rest fall so far
_GAP, _GAP_STEPS, _SEVERAL = 64, 4, 4


class Surveyor(NamedTuple):
    kernel: Kernel
    most_spikes: int  # finite outliers that cost about as much to add as the transforms do
    finds_gaps: int


class Survey(NamedTuple):
    """The magnitudes in both planes of a block. It is kept in the block, at `note_of`."""

    limit: float  # what is not below this in magnitude is an outlier
    outliers: float
    largest: float  # of the other magnitudes
    total: float
    has_gap: float  # some of those lie far below the largest, with none between


@helper
def survey_of(fourier: Fourier, block: int) -> Survey:
    return records(Survey, note_of(fourier, block))[0]  # type: ignore[no-any-return]


@helper
def norm(survey: Survey) -> float:
    """Return a bound on the root of the sum of squares, which itself could overflow."""
    return math.sqrt(survey.total) * math.sqrt(survey.largest)


@kernel
def survey(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    highest = huge(dtype)

    @helper
    def measure(fourier: Fourier, block: int, limit: float, target: int) -> Survey:
        """Also copy the block to `target`, if there is one, with zeros for the outliers."""
        zero, one, bound = zeros(kind), splat(kind, 1.0), splat(kind, limit)
        outliers, largest, total = zero, zero, zero
        for plane in (0, fourier.plane_bytes):
            for row in range(fourier.rows):
                at = values_of(fourier, block) + plane + row * fourier.row_pitch
                stop = at + fourier.columns * fourier.item_size
                count, most, part = zero, zero, zero  # so that rows need not wait for each other
                while at < stop:
                    value = load(kind, at)
                    size = absolute(value)
                    if target:
                        store(at - block + target, where_less(size, bound, value, zero))
                    count = where_less(size, bound, count, count + one)
                    size = where_less(size, bound, size, zero)
                    most, part, at = larger(most, size), part + size, opaque(at + vector_bytes)
                outliers, largest, total = outliers + count, larger(largest, most), total + part
        return Survey(limit, lane_total(outliers), largest_lane(largest), lane_total(total), 0.0)

    @helper
    def without_spikes(fourier: Fourier, block: int, found: Survey, most_spikes: int) -> Survey:
        trial, most = found, found.outliers + most_spikes
        while trial.largest * 2 * fourier.rows * fourier.columns > _SPIKY * trial.total:
            trial = measure(fourier, block, trial.largest / _LOWERING, 0)
            if trial.outliers > most:
                break
            if trial.largest * _WORTHWHILE <= found.largest:
                found = trial
        return found

    @helper
    def has_gap(fourier: Fourier, block: int, level: float) -> bool:
        for _ in range(_GAP_STEPS):
            level /= _GAP
            below = measure(fourier, block, level, 0)
            if below.largest < level / _GAP:  # among a few values, that is chance
                return bool(below.total > _SEVERAL * below.largest)
        return False

    def survey(job: Surveyor, fourier: Fourier, block: int, target: int) -> None:
        """Give `target`, which may be the block, all but the outliers. With none, only measure."""
        found = measure(fourier, block, highest, 0 if target == block else target)
        if job.most_spikes:
            found = without_spikes(fourier, block, found, job.most_spikes)
        if found.outliers and target:
            measure(fourier, block, found.limit, target)
        gap = job.finds_gaps and target and has_gap(fourier, target, found.largest)
        note = Survey(found.limit, found.outliers, found.largest, found.total, 1.0 if gap else 0.0)
        records(Survey, note_of(fourier, target or block))[0] = note

    return survey
