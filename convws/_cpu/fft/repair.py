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
from convws._cpu.fft.fourier import Fourier
from convws._cpu.fft.magnitudes import Measurer, magnitudes_of
from convws._cpu.fft.outliers import outlier_adder
from convws._cpu.fft.suspects import (
    direct_summer,
    partial_summer,
    suspect_lister,
    zero_window_finder,
)
from convws._cpu.fft.tiling import FftTask, FftTiling, load_taps, reads_only_zeros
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

_FEW_SUSPECTS = 8  # so few are not worth a search for windows of zeros


class Repairer(NamedTuple):
    """`tolerance` is the error allowed, as a share of a window's sum of magnitudes; 0 for any."""

    kernel: Kernel
    tolerance: float
    flushes_noise: int  # if the magnitudes have no gap, skip the check and zero what is only noise
    run_taps: int  # the length of each partial sum
    inputs: Measurer


class InverseResult(NamedTuple):
    """One output channel of a tile, back from its transform, and what its terms held."""

    row: int
    block: int
    norm: float  # what the outputs' norm would be if all signs were random
    cancelled: float  # how large an output would have the errors that the sum of terms has left
    least: float  # the least magnitude in the block, among outputs or not
    largest: float
    overflows: int  # a spectrum may have overflowed, so the block holds nothing of use
    has_outliers: int
    has_gap: int
    held: int  # the terms' spectra, if they are kept
    taps: int  # a buffer
    suspects: int  # a table, with room for each line of outputs
    flags: int  # a byte for each line of a block


@helper
def _load_term(tiling: FftTiling, fourier: Fourier, task: FftTask, term: int) -> bool:
    """Load a term's inputs into the spare block, or return False if it is to be skipped."""
    if is_halted(task.halt) or reads_only_zeros(tiling, task, term):
        return False
    call(tiling.loader, tiling, fourier, task, term)
    return True


@kernel
def repair(dtype: DType) -> Body:
    size, info = dtype.itemsize, np.finfo(dtype)
    line, add_outliers = Vector(dtype, ALIGNMENT // size), outlier_adder(dtype)
    list_suspects, take_partial_sums = suspect_lister(dtype), partial_summer(dtype)
    without_zero_windows, sum_directly = zero_window_finder(dtype), direct_summer(dtype)
    rounding, underflow = ROUNDINGS * float(info.eps), float(info.tiny / info.eps)

    def repair(
        job: Repairer, tiling: FftTiling, fourier: Fourier, task: FftTask, sums: InverseResult
    ) -> None:
        x, y = task.spare, sums.block
        error = least = 0.0
        if sums.overflows:
            error = math.inf
            clear(sums.block, 2 * fourier.plane_bytes)
        elif job.tolerance and sums.norm:
            typical = sums.norm / math.sqrt(fourier.rows * fourier.columns)
            least = sums.least
            error = rounding * (typical + sums.largest + sums.cancelled) + underflow
            if job.flushes_noise and not sums.has_gap:
                flush(fourier, y, error)
                error = 0.0

        for term in range(tiling.terms.number if sums.has_outliers and not sums.overflows else 0):
            held = sums.held + fourier.block_bytes * term
            may_have_outliers = not sums.held or magnitudes_of(fourier, held).outliers > 0
            if may_have_outliers and _load_term(tiling, fourier, task, term):
                call(job.inputs.kernel, job.inputs, fourier, task.spare, 0, task.halt)
                found = magnitudes_of(fourier, task.spare)
                if found.outliers:
                    taps = load_taps(tiling, task, sums.row, term, size, sums.taps)
                    add_outliers(tiling, fourier, x, found.limit, taps, y, task.halt)

        threshold = error / job.tolerance if job.tolerance else error
        if least >= threshold:
            return
        suspects = list_suspects(tiling, task, y, threshold, sums.suspects)
        last = -1 if sums.overflows else tiling.terms.number - 1
        for term in range(last, -1, -1):  # the last may still be loaded
            if suspects.number and _load_term(tiling, fourier, task, term):
                taps = load_taps(tiling, task, sums.row, term, size, sums.taps)
                suspects = take_partial_sums(fourier, x, taps, job.run_taps, y, threshold, suspects)

        for i in range(suspects.number):
            store(y + table_at(suspects.table)[i], zeros(line))
        for term in range(tiling.terms.number):
            if suspects.number and _load_term(tiling, fourier, task, term):
                taps = load_taps(tiling, task, sums.row, term, size, sums.taps)
                live, skips_zeros = suspects, not sums.overflows  # or else a weight may be NaN
                if skips_zeros and suspects.number > _FEW_SUSPECTS:
                    live = without_zero_windows(tiling, fourier, x, suspects, sums.flags)
                sum_directly(fourier, x, taps, y, live, skips_zeros, task.halt)

    @helper
    def flush(fourier: Fourier, y: int, error: float) -> None:
        for at in range(y, y + 2 * fourier.plane_bytes, ALIGNMENT):
            value = load(line, at)
            store(at, where_less(absolute(value), splat(line, error), zeros(line), value))

    return repair
