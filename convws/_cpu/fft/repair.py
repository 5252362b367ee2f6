"""Adding the outliers to an inverse transform's outputs, and redoing those that are inaccurate.

    for term, outlier: add its products to the outputs that it reaches
    list the suspects: lines of outputs that are not well above the transforms' rounding errors
    transform again for the dim ones, without the bright inputs
    for term, suspect: drop it if a partial sum clears it
    for term, suspect: sum its products

A line is one cache line of outputs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.fft.direct_sums import direct_summer
from convws._cpu.fft.error_bound import Allowance, AxisWindows, Bound, error_of, threshold_of
from convws._cpu.fft.fourier import Fourier
from convws._cpu.fft.magnitudes import Measurer, magnitudes_of
from convws._cpu.fft.outliers import outlier_adder
from convws._cpu.fft.partial_sums import PICKED_WORDS, Partials, partial_sum_steps
from convws._cpu.fft.retry import Retry, retrier
from convws._cpu.fft.spectra import Spectra
from convws._cpu.fft.tiling import FftTask, FftTiling, load_taps, load_term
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
from convws._cpu.jit.structs import call, local_table, table_address, table_at
from convws._cpu.operands import ConvOperands
from convws._cpu.pack.window import clear

_NOISE_ROUNDINGS = 10  # of a typical output and of the largest; ordinary errors stay below that


class Repairer(NamedTuple):
    """`tolerance` is the error allowed, as a share of a window's sum of magnitudes; 0 for any."""

    kernel: Kernel
    tolerance: float
    flushes_noise: int  # if the magnitudes have no gap, skip the check and zero what is only noise
    windows: Sequence[AxisWindows]
    taps: int  # of one channel
    inputs: Measurer
    spectra: Spectra
    bound: Bound


class InverseResult(NamedTuple):
    """One output channel of a tile, back from its transform, and what its terms held."""

    row: int
    block: int
    error: float  # E, in units of u
    typical: float  # an output's size if all signs were random
    strongest: int  # a term with about the largest products, or -1
    mean_input: float  # both are that term's
    largest_tap: float
    largest_input: float  # of any term, outliers aside
    least: float  # the least magnitude in the block, among outputs or not
    largest: float
    overflows: int  # a spectrum may have overflowed, so the block holds nothing of use
    has_outliers: int
    has_gap: int
    held: int  # the terms' spectra, if they are kept
    taps: int  # a buffer
    suspects: int  # a table, with room for each line of outputs
    notes: int  # two values for each line of a block
    peaks: int  # one value for each line


@kernel
def repair(dtype: DType) -> Body:
    size = dtype.itemsize
    line, add_outliers = Vector(dtype, ALIGNMENT // size), outlier_adder(dtype)
    pick_first, list_suspects, take_partial_sums = partial_sum_steps(dtype)
    retry_dim, sum_directly = retrier(dtype), direct_summer(dtype)

    def repair(
        job: Repairer,
        tiling: FftTiling,
        fourier: Fourier,
        task: FftTask,
        operands: ConvOperands,
        sums: InverseResult,
    ) -> None:
        x, y = task.spare, sums.block
        error = least = 0.0
        if sums.overflows:
            error = math.inf
            clear(sums.block, 2 * fourier.plane_bytes)
        elif job.flushes_noise and sums.error and not sums.has_gap:
            flush(fourier, y, error_of(job.bound, _NOISE_ROUNDINGS * (sums.typical + sums.largest)))
        elif job.tolerance and sums.error:
            error, least = error_of(job.bound, sums.error), sums.least

        for term in range(tiling.terms.number if sums.has_outliers and not sums.overflows else 0):
            held = sums.held + fourier.block_bytes * term
            may_have_outliers = not sums.held or magnitudes_of(fourier, held).outliers > 0
            if may_have_outliers and load_term(tiling, fourier, task, term):
                call(job.inputs.kernel, job.inputs, fourier, task.spare, 0, task.halt)
                found = magnitudes_of(fourier, task.spare)
                if found.outliers:
                    taps = load_taps(tiling, task, sums.row, term, size, sums.taps)
                    add_outliers(tiling, fourier, x, found.limit, taps, y, task.halt)

        # The outliers' own additions may have used half of what their products allow.
        per_tap = (1 if sums.has_outliers else 2) * job.bound.unit * tiling.terms.taps[0].size
        allowance = Allowance(error, job.tolerance or 1.0, per_tap, job.windows)
        if least >= threshold_of(allowance, 0):
            return
        expected = threshold_of(allowance, job.taps) / max(
            sums.mean_input * sums.largest_tap, job.bound.least_error
        )
        picked, end = table_address(local_table(PICKED_WORDS)), x + 2 * fourier.plane_bytes
        partials, count = Partials(x, end, y, sums.notes, picked, sums.largest_tap, expected), 0
        first = -1 if sums.overflows else sums.strongest
        if first >= 0 and load_term(tiling, fourier, task, first):
            count = pick_first(partials, load_taps(tiling, task, sums.row, first, size, sums.taps))
        suspects = list_suspects(tiling, task, allowance, partials, count, sums.suspects)
        if count and sums.largest_tap:
            products = job.taps * tiling.terms.taps[0].size
            retry = Retry(
                tiling,
                fourier,
                job.spectra,
                job.bound,
                task,
                operands,
                sums.row,
                first,
                products,
                sums.peaks,
            )
            suspects = retry_dim(retry, partials, suspects, sums.largest_input, error)
        for i in range(tiling.terms.number if count else 0):
            term = (first + i) % tiling.terms.number
            if suspects.number and load_term(tiling, fourier, task, term):
                taps = load_taps(tiling, task, sums.row, term, size, sums.taps)
                suspects = take_partial_sums(partials, taps, suspects)

        for i in range(suspects.number):
            store(y + table_at(suspects.table)[i], zeros(line))
        for term in range(tiling.terms.number):
            if suspects.number and load_term(tiling, fourier, task, term):
                taps = load_taps(tiling, task, sums.row, term, size, sums.taps)
                skips_zeros = not sums.overflows  # or else a weight may be NaN
                sum_directly(fourier, x, taps, y, suspects, skips_zeros, task.halt)

    @helper
    def flush(fourier: Fourier, y: int, error: float) -> None:
        for at in range(y, y + 2 * fourier.plane_bytes, ALIGNMENT):
            value = load(line, at)
            store(at, where_less(absolute(value), splat(line, error), zeros(line), value))

    return repair
