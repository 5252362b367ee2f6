"""Scaling packed panels in place, and finding their corrections.

The packed form is all the panels `[k][output channel]`, then two lines of *terms* for each, and
then the demand of each. A stride phase has panels of its own.
"""

import math
from typing import NamedTuple

import numpy as np

from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    absolute,
    both_bits,
    cast,
    every_lane,
    larger,
    load,
    maximum,
    multiply_add,
    smaller,
    splat,
    store,
    store_some,
    where_equal,
    where_less,
    zeros,
)
from convws._cpu.operands import ConvOperands
from convws._cpu.paired.error_bound import LEVEL, MAGNITUDE, Roundings, demand

VECTORS = 2  # in a panel's width


class Panels(NamedTuple):
    number: int
    depth: int
    line_bytes: int
    terms: int  # the offset of the first panel's inverse scales, which its corrections follow
    demands: int  # the offset of the first demand
    errors: Roundings


@kernel
def scale_panel(kind: Vector) -> Body:
    dtype, lanes, wide = kind.element, kind.lanes, Vector(np.dtype(np.float64), kind.lanes)
    largest, most_scale = every_lane(adds=False), 1 / float(np.finfo(dtype).tiny)
    size, line = dtype.itemsize, VECTORS * lanes * dtype.itemsize

    @helper
    def scale_filters(panels: Panels, first: int, terms: int) -> Lanes:
        """Scale a vector of filters, and return their demands. A huge one's is infinite."""
        zero, one, infinity = zeros(kind), splat(kind, 1), splat(kind, math.inf)
        stop, total = first + panels.depth * line, zero
        for at in range(first, stop, line):
            total = total + absolute(load(kind, at))
        mean, magnitude = total / splat(kind, panels.depth), splat(kind, MAGNITUDE)
        scale = smaller(splat(kind, MAGNITUDE * math.sqrt(2)) / mean, splat(kind, most_scale))
        scale = where_less(mean, magnitude, both_bits(scale, infinity), one)  # its exponent

        deficits = zero
        for at in range(first, stop, line):
            w = scale * load(kind, at)
            deficits = deficits + larger(splat(kind, LEVEL) - absolute(w), zero)
            store(at, w)
        pairs, correction = zero, zeros(wide)
        for at in range(first, stop - 2 * line, 3 * line):
            w0, w1 = load(kind, at), load(kind, at + line)
            pairs = pairs + absolute(w0 * w1)
            correction = multiply_add(cast(wide, w0), cast(wide, w1), correction)

        # A filter of zeros demands nothing, since its sums are multiplied by zero.
        store(terms, where_equal(total, zero, zero, one / scale))
        store(terms + line, cast(kind, correction))
        own = demand(kind, panels.errors, deficits, pairs)
        return where_equal(total, zero, zero, where_less(mean, magnitude, own, infinity))

    def scale_panel(panels: Panels, operands: ConvOperands, index: int, slot: int) -> None:
        first, most = operands.packed + index * panels.depth * line, zeros(kind)
        terms = operands.packed + panels.terms + 2 * index * line
        for column in range(0, line, lanes * size):
            most = maximum(most, scale_filters(panels, first + column, terms + column))
        store_some(operands.packed + panels.demands + index * size, largest(most), 1, 1)

    return scale_panel
