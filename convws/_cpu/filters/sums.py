"""The arithmetic of a pass: one or more weighted sums of shifted copies of a block.

Sums are float64, unfused and in SciPy's order. Their last bit decides whether a flat region keeps
its value, and which way an integer result is truncated.
"""

import math
from typing import NamedTuple

import numpy as np

from convws._core.arrays import Array
from convws._core.filters import NEGLIGIBLE, Pass

_TINY_WEIGHT = 1e-6
_RADICES, _LONGEST_RUN = range(3, 13), 24


class Sum(NamedTuple):
    """Taps are added in order. After the `singles`, a pair weighted u, v adds `(a + v*b) * u`."""

    places: Array  # each tap's index in the kernel, in C order
    weights: Array
    singles: int
    levels: Array | int = 0  # what each tap reads: the input of the pass, or its n-th sum
    halo: int = 0  # extra elements that later sums of the pass need
    divisor: int = 1


def sums_of(each: Pass) -> list[Sum]:
    if not each.weights:
        return _mean(math.prod(each.kernel))
    weights = np.frombuffer(each.weights[0])
    if each.is_line:
        return [_line(weights)]
    places = np.flatnonzero(abs(weights) > NEGLIGIBLE)
    return [Sum(places, weights[places], len(places))]


def _line(weights: Array) -> Sum:
    """A kernel that is symmetric but for rounding is summed in pairs, by its first half."""
    taps, middle = len(weights), len(weights) // 2
    # SciPy's tolerance is absolute, so it takes any kernel of tiny weights for symmetric.
    tolerance = NEGLIGIBLE * min(1, float(abs(weights).max()) / _TINY_WEIGHT)
    for sign in (1, -1) if taps % 2 else ():
        if np.allclose(weights[:middle], sign * weights[:middle:-1], rtol=0, atol=tolerance):
            places = np.column_stack([np.arange(middle), taps - 1 - np.arange(middle)])
            pairs = np.column_stack([weights[:middle], np.full(middle, sign)])
            return Sum(np.append(middle, places), np.append(weights[middle], pairs), 1)
    places = np.roll(np.arange(taps), 1)
    return Sum(places, weights[places], taps)


def _mean(size: int) -> list[Sum]:
    """Add a few far-apart elements, and then a shorter run of those sums, in the same way.

    The time grows as the logarithm of `size`. A running sum would be quicker still, but by
    subtracting it carries NaNs and the errors of outliers to the end of the line.
    """
    sums: list[Sum] = []
    run, remainders = size, []
    while run > _LONGEST_RUN:
        radix = min(_RADICES, key=lambda radix: (radix + run % radix + 8) / math.log(radix))
        remainders.append(np.arange(run - run % radix, run))
        run //= radix
        sums.append(Sum(run * np.arange(radix), np.ones(radix), radix, len(sums), run - 1))
    parts = [*remainders, np.arange(run)]
    places, levels = np.concatenate(parts), np.repeat(range(len(parts)), list(map(len, parts)))
    return [*sums, Sum(places, np.ones(len(places)), len(places), levels, divisor=size)]
