"""The FFT's bound E on the rounding error of an output, for the check (see `accuracy`).

Each stage of a transform is a scaled rotation, so one rounding of all its values errs by at most
u (half of eps) times their 2-norm. By Cauchy-Schwarz, that moves no output by more than
u * |x|_2 * |w|_2, however the data is concentrated in space or in frequency. Adding a term to the
earlier ones does as much, with the sum N of those norms' products so far. So

    E = u * (sqrt(r) * (N + the largest output) + the sum of N after each term)

The three transforms round about r times in turn. Each counts at its worst, but they add as squares,
except that those of a large output may all fall on one other. That is the only assumption. With
none, E is sqrt(r) times as large, about ten, so signs and zeros do not depend on it.

That larger E is not used, since each way tried of meeting it slows ordinary float32 data: partial
sums by up to 4 times; a second transform, of the magnitudes, by 1.3 on average and 3.7 on a dark
photo; transforms in float64 by 2.4; and float64 within each stage by 1.5, or 2 without AVX-512.

An output of n products may err by (tolerance + n * eps) * S, which counts for large kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import Axis
from convws._cpu.jit.compiler import helper

_ROUNDINGS_PER_HALVING = 2.5  # a stage of radix 4 rounds a root, a product twice, and two sums


def transform_roundings(elements: int) -> float:
    """Return sqrt(r), for a block of this size."""
    return math.sqrt(3 * _ROUNDINGS_PER_HALVING * math.log2(elements))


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
