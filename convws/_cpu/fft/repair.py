"""Adding the outliers to an inverse transform's outputs, and redoing those that are inaccurate.

    for term, outlier: add its products to the outputs that it reaches
    list the suspects: lines of outputs that are not well above the transforms' rounding errors
    for term, suspect: drop it if a partial sum clears it
    for term, suspect: sum its products

A line is one cache line of outputs.
"""

import math
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.fft.fourier import Fourier, values_of
from convws._cpu.fft.outliers import outlier_adder
from convws._cpu.fft.pieces import Pair, Pieces, load_taps
from convws._cpu.fft.survey import Surveyor, survey_of
from convws._cpu.fft.suspects import blank_finder, direct_summer, partial_summer, suspect_lister
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    load,
    splat,
    store,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import call, table_at
from convws._cpu.jit.team import is_halted
from convws._cpu.pack.window import clear
from convws._cpu.precision import ROUNDINGS

_FEW_SUSPECTS = 8  # which are not worth a search for windows of zeros


class Repairer(NamedTuple):
    """`tolerance` is the error allowed, as a share of a window's sum of magnitudes; 0 for any."""

    kernel: Kernel
    tolerance: float
    lets_fade: int  # data with no gap in its sizes only has its rounding errors set to zero
    run_taps: int  # in each partial sum
    inputs: Surveyor


class Outcome(NamedTuple):
    """One output channel of a pair, back from its transform, and what its terms held."""

    row: int
    block: int
    norm: float  # of the outputs, if all signs were random
    cancelled: float  # how large an output would have the errors that the sum of terms has left
    least: float  # magnitude in the block, outputs or not
    largest: float
    overflows: int  # or might have; the block then holds nothing of use
    has_outliers: int
    has_gap: int
    held: int  # the terms' spectra, if they are kept
    taps: int  # a buffer
    suspects: int  # a table, with room for each line of outputs
    flags: int  # a byte for each line of a block
    halt: int


@kernel
def repair(dtype: DType) -> Body:
    size, info = dtype.itemsize, np.finfo(dtype)
    line, add_outliers = Vector(dtype, ALIGNMENT // size), outlier_adder(dtype)
    list_suspects, take_partial_sums = suspect_lister(dtype), partial_summer(dtype)
    without_blanks, sum_directly = blank_finder(dtype), direct_summer(dtype)
    rounding, underflow = ROUNDINGS * float(info.eps), float(info.tiny / info.eps)

    def repair(job: Repairer, pieces: Pieces, fourier: Fourier, pair: Pair, sums: Outcome) -> None:
        x, y = values_of(fourier, pair.spare), values_of(fourier, sums.block)
        error = least = 0.0
        if sums.overflows:
            error = math.inf
            clear(sums.block, 2 * fourier.plane_bytes)
        elif job.tolerance and sums.norm:
            typical = sums.norm / math.sqrt(fourier.rows * fourier.columns)
            least = sums.least
            error = rounding * (typical + sums.largest + sums.cancelled) + underflow
            if job.lets_fade and not sums.has_gap:
                flush(fourier, y, error)
                error = 0.0

        for term in range(pieces.terms.number if sums.has_outliers and not sums.overflows else 0):
            held = sums.held + 2 * fourier.plane_bytes * term
            if not is_halted(sums.halt) and (not sums.held or survey_of(fourier, held).outliers):
                call(pieces.loader, pieces, fourier, pair, term)
                call(job.inputs.kernel, job.inputs, fourier, pair.spare, 0)
                found = survey_of(fourier, pair.spare)
                if found.outliers:
                    taps = load_taps(pieces, pair, sums.row, term, size, sums.taps)
                    add_outliers(pieces, fourier, x, found.limit, taps, y, sums.halt)

        threshold = error / job.tolerance if job.tolerance else error
        if least >= threshold:
            return
        suspects = list_suspects(pieces, fourier, pair, y, threshold, sums.suspects)
        for term in range(pieces.terms.number - 1, -1, -1):  # the last may still be loaded
            if suspects.number and not sums.overflows and not is_halted(sums.halt):
                call(pieces.loader, pieces, fourier, pair, term)
                taps = load_taps(pieces, pair, sums.row, term, size, sums.taps)
                suspects = take_partial_sums(x, taps, job.run_taps, y, threshold, suspects)

        for i in range(suspects.number):
            store(y + table_at(suspects.table)[i], zeros(line))
        for term in range(pieces.terms.number):
            if suspects.number and not is_halted(sums.halt):
                call(pieces.loader, pieces, fourier, pair, term)
                taps = load_taps(pieces, pair, sums.row, term, size, sums.taps)
                live, skips_zeros = suspects, not sums.overflows  # or else a weight may be NaN
                if skips_zeros and suspects.number > _FEW_SUSPECTS:
                    live = without_blanks(pieces, fourier, x, suspects, sums.flags)
                sum_directly(x, taps, y, live, skips_zeros, sums.halt)

    @helper
    def flush(fourier: Fourier, y: int, error: float) -> None:
        for plane in (y, y + fourier.plane_bytes):
            for at in range(plane, plane + fourier.rows * fourier.row_pitch, ALIGNMENT):
                value = load(line, at)
                store(at, where_less(absolute(value), splat(line, error), zeros(line), value))

    return repair
