"""The arithmetic of a pass: one or more weighted sums of shifted copies of a block."""

import math
from typing import NamedTuple

import numpy as np

from convws._args.dtypes import FLOAT32, FLOAT64
from convws._args.operands import Array
from convws._core.filters import Pass, Passes
from convws._core.geometry import DType

_NEGLIGIBLE = np.finfo(float).eps  # SciPy leaves such weights out of an N-D kernel's footprint
_ORDINARY = 1e30  # magnitudes within this factor of one are far from float32's limits
_STEERED_TAPS = 32
_RADICES, _LONGEST_RUN = range(3, 13), 24


class Sum(NamedTuple):
    """Taps are added in order. After the `singles`, a pair weighted u, v adds `(a + v*b) * u`."""

    places: Array  # of each tap in the kernel, counted in C order
    weights: Array
    singles: int
    levels: Array | int = 0  # what each tap reads: the input of the pass, or its n-th sum
    halo: int = 0  # that later sums of the pass still need
    divisor: int = 1


def sum_dtype(passes: Passes, x: DType, y: DType) -> DType:
    """float32 is enough where no weights cancel. All else is summed as SciPy sums it."""

    def is_smoothing(each: Pass) -> bool:
        weights = np.frombuffer(b"".join(each.weights))
        weights = weights if each.is_line else weights[weights != 0]
        is_ordinary = (weights > 1 / _ORDINARY) & (weights < _ORDINARY)
        return bool(each.weights and is_ordinary.all()) and not abs(each.fill) > _ORDINARY

    is_single = y.newbyteorder("=") == FLOAT32 and np.can_cast(x, FLOAT32)
    return FLOAT32 if is_single and all(map(is_smoothing, passes)) else FLOAT64


def sums_of(each: Pass, dtype: DType) -> list[Sum]:
    if not each.weights:
        return _mean(math.prod(each.kernel))
    weights = np.frombuffer(each.weights[0])
    if each.is_line and dtype == FLOAT64:
        return [_line(weights)]
    places = np.flatnonzero((abs(weights) > _NEGLIGIBLE) | each.is_line)
    kept = _in_float32(weights[places]) if dtype == FLOAT32 else weights[places]
    return [Sum(places, kept, len(places))]


def _in_float32(weights: Array) -> Array:
    """Round the largest weights up or down so as to keep the total, and with it the brightness."""
    rounded = weights.astype(FLOAT32)
    missing = (weights - rounded).sum()
    for tap in np.argsort(-weights)[:_STEERED_TAPS]:
        step = np.copysign(np.spacing(rounded[tap]), missing)
        if abs(missing - step) < abs(missing):
            rounded[tap] += step
            missing -= step
    return rounded


def _line(weights: Array) -> Sum:
    """SciPy's order, since its last bit decides which way an integer result is truncated."""
    taps, middle = len(weights), len(weights) // 2
    for sign in (1, -1) if taps % 2 else ():
        if (weights[:middle] == sign * weights[:middle:-1]).all():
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
