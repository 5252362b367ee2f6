"""The FFT's bound E on the rounding error of an output, for the check (see `accuracy`).

Each stage of a transform is a scaled rotation, so one rounding of all its values errs by at most
u (half of eps) times their 2-norm. By Cauchy-Schwarz, that moves no output by more than
u * |x|_2 * |w|_2, however the data is concentrated in space or in frequency. Adding a term to the
earlier ones does as much, with the sum N of those norms' products so far. So

    E = u * (sqrt(r) * (N + the largest output) + the sum of N after each term)

The three transforms round about r times in turn. Each counts at its worst, but they add as squares,
except that those of a large output may all fall on one other. That is the only assumption. With
none, E is sqrt(r) times as large, about ten, so signs and zeros do not depend on it.

That larger E is not used, since no check can meet it at this speed. Even given each S for
nothing, photos with dark regions would take up to 4 times as long, for their direct sums and
retries. Transforms in float64 would take 2.4 times as long on any data.

An output of n products may err by (tolerance + n * eps) * S, which counts for large kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import Axis, DType
from convws._cpu.fft.magnitudes import Magnitudes
from convws._cpu.jit.compiler import helper

_ROUNDINGS_PER_HALVING = 2.5  # a stage of radix 4 rounds a root, a product twice, and two sums


def transform_roundings(elements: int) -> float:
    """Return sqrt(r), for a block of this size."""
    return math.sqrt(3 * _ROUNDINGS_PER_HALVING * math.log2(elements))


class Bound(NamedTuple):
    roundings: float  # what the three transforms add to E, in units of u |x| |w|
    unit: float  # u
    least_error: float
    least_norm: float  # these two are floors, since tiny values are rounded more coarsely
    most: float  # the largest value that a spectrum may reach

    @classmethod
    def of(cls, dtype: DType, elements: int) -> "Bound":
        info = np.finfo(dtype)
        tiny, eps, most = float(info.tiny), float(info.eps), float(info.max)
        return cls(
            transform_roundings(elements), eps / 2, tiny / eps, tiny * elements / 2, most / 4
        )


@helper
def error_of(bound: Bound, roundings: float) -> float:
    return bound.unit * roundings + bound.least_error


@helper
def norm_product(bound: Bound, x: Magnitudes, w: Magnitudes) -> float:
    return max(x.norm, bound.least_norm) * max(w.norm, bound.least_norm) if w.largest else 0.0


class AxisWindows(NamedTuple):
    """Windows that start before `first` or after `last` have fewer taps, for zero padding."""

    taps: int
    stride: int
    first: int
    last: int

    @classmethod
    def of(cls, axis: Axis) -> "AxisWindows":
        if axis.mode != "zeros":
            return cls(axis.kernel, 0, 0, 0)
        return cls(axis.kernel, axis.stride, axis.before, axis.before + axis.size - axis.span)


@helper
def fewest_taps(axis: AxisWindows, first: int, last: int) -> int:
    """Return a lower bound, for these two outputs and those between."""
    lost = max(0, axis.first - first * axis.stride) + max(0, last * axis.stride - axis.last)
    return max(0, axis.taps - lost)


class Allowance(NamedTuple):
    """An output of n taps is accurate if its S reaches `error / (tolerance + n * per_tap)`."""

    error: float
    tolerance: float
    per_tap: float
    windows: Sequence[AxisWindows]  # the batch, and then space


@helper
def threshold_of(allowance: Allowance, taps: int) -> float:
    """It includes E once more, since S >= |y| - E."""
    return allowance.error / (allowance.tolerance + taps * allowance.per_tap) + allowance.error
