"""The outlier check: when a block's values span too much for a fast transform.

A transform mixes all the values of a block. It would smear a NaN or an infinity over the block, and
its rounding errors, which scale with the largest value, would swamp outputs whose own windows hold
only small ones. Such a block takes the direct fallback. Magnitudes are compared as the integers
that `simd.magnitude` gives, in which adding to the exponent multiplies.
"""

from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._cpu.jit.compiler import helper

# Exact zeros say nothing of the data's scale. Padding, silence and black backgrounds must not force
# the fallback, yet a fill value beside them must; so they count as this magnitude.
_ZERO_EXPONENT = 20
_HEADROOM = 28  # binary digits that a transform's sums may grow by


class Limits(NamedTuple):
    largest: int
    ratio: int
    zero: int


def make_limits(dtype: DType, lost_digits: int, guards: bool = True) -> Limits:
    """Return those of a transform whose errors reach `lost_digits` bits above one rounding."""
    info = np.finfo(dtype)
    bias, kept_digits = info.maxexp - 1, info.nmant * 2 // 5
    largest = (2 * bias - _HEADROOM) << info.nmant
    ratio = (info.nmant - lost_digits - kept_digits) << info.nmant
    return Limits(largest, ratio if guards else largest, (bias + _ZERO_EXPONENT) << info.nmant)


@helper
def has_outlier(limits: Limits, local: int, largest: int) -> bool:
    """Whether outputs that see nothing above `local` are spoilt in a block that holds `largest`."""
    return largest > limits.largest or largest - limits.ratio > (local if local else limits.zero)
