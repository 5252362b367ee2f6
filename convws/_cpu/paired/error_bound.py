"""Which rows keep the bound of `precision="high"` when they are paired.

Let S be the sum of |w * x|, and X and W the sums of |x0 * x1| and |w0 * w1| over the pairs. The
paired products add up to at most S + X + W in magnitude. If no term meets more than r roundings of
u each, in its sum and its correction together, the error is at most

    r * u * (S + X + W).

That must not exceed `tolerance * S`. Its part in S is about a hundredth of this, which a margin
covers. Take any LEVEL and CLIP, and let a weight's *deficit* be max(LEVEL - |w|, 0). Then
|w * x| >= (LEVEL - deficit) * min(|x|, CLIP), and so

    S >= LEVEL * sum of min(|x|, CLIP) - CLIP * sum of deficits.

Every term belongs to either the row or the filter. So a row is paired if its *allowance* exceeds
the *demand* of all the filters in a panel, and no output needs a check. Sparse rows allow little,
and sparse filters demand much. Scaling only decides how many rows pass.
"""

import math
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._cpu import machine
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import Lanes, Vector, splat
from convws._cpu.precision import TOLERANCES

# A scaled filter's mean magnitude, and a scaled row's root mean square, are about this. It is so
# large that operands need only ever be scaled up, which is exact.
MAGNITUDE = 2.0**24
LEVEL, CLIP = MAGNITUDE / 8, 1.5 * MAGNITUDE  # these pass the most rows of trained ResNets
_MARGIN = 1.03  # for the part in S, and the roundings of these sums


class Roundings(NamedTuple):
    """Each is r * u / tolerance."""

    inputs: float
    weights: float


def roundings(dtype: DType, depth: int, chain: int) -> Roundings:
    """Sums start afresh after each `chain` of the `depth` products."""
    lanes = machine.current.lanes(dtype)
    # A pair and its product; two steps for every three products, and any two that are left over;
    # adding up the chains; and subtracting both corrections.
    in_sum = 3 + 2 * chain / 3 + 2 + math.ceil(depth / chain) + 2
    in_inputs = math.ceil(depth / 3 / lanes) + 3 + math.log2(lanes)
    in_weights = 2  # their correction is summed in float64
    unit = float(np.finfo(dtype).eps) / 2 / TOLERANCES[dtype.itemsize]
    return Roundings(unit * (in_sum + in_inputs), unit * (in_sum + in_weights))


@helper
def allowance(kind: Vector, errors: Roundings, clipped: Lanes, pairs: Lanes) -> Lanes:
    """`clipped` is a row's sum of min(|x|, CLIP), and `pairs` is its X."""
    return splat(kind, LEVEL / _MARGIN) * clipped - splat(kind, errors.inputs) * pairs


@helper
def demand(kind: Vector, errors: Roundings, deficits: Lanes, pairs: Lanes) -> Lanes:
    """`deficits` is a filter's sum of them, and `pairs` is its W."""
    return splat(kind, CLIP) * deficits + splat(kind, errors.weights) * pairs
