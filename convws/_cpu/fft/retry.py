"""Transforming a block again, without its bright inputs, for the suspects that hold none of them.

Where a block is bright in one part and dim in another, all of the dim part is suspect. Inputs from
some limit up can be set to zero, which lowers E and changes no sum whose peak is below that limit.
So data that fades costs a few transforms, and not direct sums. The limit falls in steps, and there
is a retry whenever the suspects that it has passed would cost about as much as one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.accuracy import CLEARED, Suspects, compacted
from convws._cpu.fft.error_bound import Bound, error_of, norm_product
from convws._cpu.fft.fourier import Fourier, from_spectrum, multiply_spectra, to_spectrum
from convws._cpu.fft.magnitudes import Measurer, magnitudes_of
from convws._cpu.fft.partial_sums import TAP_COST, Partials
from convws._cpu.fft.peaks import peak_finder
from convws._cpu.fft.spectra import Spectra, measured_weights
from convws._cpu.fft.tiling import FftTask, FftTiling, load_term
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    any_less,
    broadcast,
    lane_total,
    largest_lane,
    load,
    splat,
    store,
    zeros,
)
from convws._cpu.jit.structs import call, table_at
from convws._cpu.operands import ConvOperands

# In taps of a direct sum, for each line of a block and each term.
_RETRY_COST, _PEAKS_COST = 300, 24
_STEP = 4  # of the limit
_DIM = 16  # peaks are sought only if many suspects have inputs this far below the largest
_PRODUCT_SHARE = 0.1  # a partial sum's usual product, over the largest tap times the largest input


class Retry(NamedTuple):
    """What the retries of one output channel of a tile use."""

    tiling: FftTiling
    fourier: Fourier
    spectra: Spectra
    bound: Bound
    task: FftTask
    operands: ConvOperands
    row: int
    sampled: int  # the term whose taps were picked
    taps: int  # of one output
    peaks: int  # a value for each line of a block


class Band(NamedTuple):
    """The suspects whose peaks are below a limit."""

    dim: Suspects
    cost: float  # of clearing or summing them with no retry
    own_cost: float  # of those within a step of the limit
    next_peak: float  # the largest among those further below that are still in doubt


@helper
def _sample(line: Vector, partials: Partials, at: int) -> Lanes:
    """Return the magnitudes of the inputs that a line multiplies by one large tap."""
    return absolute(load(line, min(table_at(partials.picked)[0] + at, partials.end)))


def retrier(dtype: DType) -> Callable[..., Suspects]:
    lanes, find_peaks = ALIGNMENT // dtype.itemsize, peak_finder(dtype)
    line, pair, scalar = Vector(dtype, lanes), Vector(dtype, 2), Vector(dtype, 1)

    @helper
    def count_dim(partials: Partials, suspects: Suspects, level: float) -> int:
        bright = 0
        for i in range(suspects.number):
            sizes = _sample(line, partials, table_at(suspects.table)[i])
            bright += any_less(splat(line, level), sizes)
        return suspects.number - bright

    @helper
    def without_zero_windows(peaks: int, y: int, suspects: Suspects) -> Suspects:
        words = table_at(suspects.table)
        for i in range(suspects.number):
            if not any_less(zeros(scalar), load(scalar, peaks + words[i] // lanes)):
                store(y + words[i], zeros(line))
                words[i] = CLEARED
        return compacted(suspects)

    @helper
    def band_below(retry: Retry, partials: Partials, suspects: Suspects, limit: float) -> Band:
        """Move its suspects to the front."""
        words, number, cost, own_cost, next_peak = table_at(suspects.table), 0, 0.0, 0.0, 0.0
        product_factor = _PRODUCT_SHARE * partials.largest_tap
        for i in range(suspects.number):
            at = words[i]
            peak, note = load(scalar, retry.peaks + at // lanes), partials.notes + 2 * at // lanes
            if not any_less(peak, splat(scalar, limit)):
                continue
            words[number], words[i], number = at, words[number], number + 1
            if any_less(absolute(load(line, partials.y + at)), broadcast(line, note)):
                level, sampled = lane_total(peak), largest_lane(_sample(line, partials, at))
                products = lane_total(load(scalar, note)) / (product_factor * sampled)
                own = min(TAP_COST * products, retry.taps)
                cost += own
                if _STEP * level >= limit:
                    own_cost += own
                else:
                    next_peak = max(next_peak, level)
        return Band(Suspects(suspects.table, number), cost, own_cost, next_peak)

    @helper
    def transform_again(retry: Retry, y: int, dim: Suspects, limit: float) -> float:
        """Replace these outputs, and return their E, which is infinite if they are left unfinished.

        Each term goes back by itself, in place, so this needs no block of its own.
        """
        fourier, operands, task, bound = retry.fourier, retry.operands, retry.task, retry.bound
        x, terms, words = task.spare, retry.tiling.terms.number, table_at(dim.table)
        measurer = Measurer(retry.spectra.job.measurer.kernel, limit, 0, 0)
        for i in range(dim.number):
            store(y + words[i], zeros(line))
        norms = roundings = reach = 0.0
        for term in range(terms):
            if not load_term(retry.tiling, fourier, task, term):
                continue
            table_at(task.loaded)[0], index = -1, retry.row * terms + term
            call(measurer.kernel, measurer, fourier, x, x, task.halt)
            w = measured_weights(retry.spectra, operands, task.slot, index)
            inputs, weights = magnitudes_of(fourier, x), magnitudes_of(fourier, w)
            reach += inputs.total * weights.total
            # Spikes that the first transform left out may be below the limit.
            if reach > bound.most:
                return math.inf
            if index >= retry.spectra.stored:
                to_spectrum(fourier, operands, w)
            to_spectrum(fourier, operands, x)
            multiply_spectra(fourier, operands, x, w, x, 0)
            own = norm_product(bound, inputs, weights)
            largest, norms = from_spectrum(fourier, operands, x, True).largest, norms + own
            roundings += bound.roundings * (own + largest) + norms
            for i in range(dim.number):
                store(y + words[i], load(line, y + words[i]) + load(line, x + words[i]))
        return error_of(bound, roundings)

    @helper
    def retry_dim(
        retry: Retry, partials: Partials, suspects: Suspects, largest: float, error: float
    ) -> Suspects:
        """Return the suspects that remain, with their thresholds lowered. `error` is their E."""
        lines = 2 * retry.fourier.plane_bytes // ALIGNMENT * retry.tiling.terms.number
        if count_dim(partials, suspects, largest / _DIM) * retry.taps < _PEAKS_COST * lines:
            return suspects
        find_peaks(retry.tiling, retry.fourier, retry.task, retry.peaks)
        dim = suspects = without_zero_windows(retry.peaks, partials.y, suspects)
        limit, passed_cost = largest / _STEP, 0.0
        while error < math.inf:
            load_term(retry.tiling, retry.fourier, retry.task, retry.sampled)
            band = band_below(retry, partials, dim, limit)
            if band.cost < _RETRY_COST * lines:
                break
            dim, passed_cost = band.dim, passed_cost + band.own_cost
            if 2 * passed_cost > _RETRY_COST * lines:
                before, passed_cost = error, 0.0
                error = transform_again(retry, partials.y, dim, limit)
                for i in range(dim.number):
                    note = partials.notes + 2 * table_at(dim.table)[i] // lanes
                    store(note, splat(pair, lane_total(load(scalar, note)) / before * error))
            limit = min(limit / _STEP, 2 * band.next_peak)
        return suspects

    return retry_dim
