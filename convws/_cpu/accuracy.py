"""The check that keeps the bound of `precision="high"`, for Winograd and the FFT alike.

An output y may be wrong by `tolerance * S`, where S is the sum of |w * x| over its own window. Each
transform has a bound E on its rounding errors, which grows with every value that it mixes. So y is
accurate if S reaches the *threshold* `E / tolerance`. Finding S would cost a convolution, but it
has cheap lower bounds, which hold whatever the data is:

1. S >= |y| - E, by the triangle inequality. E is a thousandth of the threshold at most, which the
   margin in E covers. Outputs with |y| below the threshold are *suspects*.
2. S >= the sum of |w * x| over any of the window's own products. Most suspects merely cancel, and
   such a *partial sum* of a few products clears them.
3. Where both operands are dense, their norms bound S from below. Winograd has those at hand.

What remains is summed directly. The choice of products decides only how much remains. An output
whose window is all zeros passes no test. One that passes is within S of the truth, so it has the
right sign if no product is negative.

Suspects are listed a vector at a time, and a vector stays listed until all its lanes are cleared.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import Lanes, Vector, absolute, any_less, where_less, zeros
from convws._cpu.jit.structs import table_at

CLEARED = -1


class Suspects(NamedTuple):
    table: int  # one word for each vector; the algorithm says what it means
    number: int


@helper
def shortfall(kind: Vector, y: Lanes, threshold: Lanes) -> Lanes:
    """Return what a partial sum must reach in each lane. `y` has no bias."""
    return where_less(absolute(y), threshold, threshold, zeros(kind))


@helper
def compacted(suspects: Suspects) -> Suspects:
    """Drop the `CLEARED` words.

    That takes a pass of its own, since loads may wait for the address of every earlier store.
    """
    words, kept = table_at(suspects.table), 0
    for i in range(suspects.number):
        word = words[kept] = words[i]
        kept += word != CLEARED
    return Suspects(suspects.table, kept)


def suspect_filter(kind: Vector, remaining: Callable[[Any, int], Lanes]) -> Callable[..., Suspects]:
    """Return a function that drops the suspects that a partial sum clears.

    `remaining(products, word)` is a suspect's shortfall, less its sum of those products.
    """

    @helper
    def without_cleared(suspects: Suspects, products: Any) -> Suspects:
        words = table_at(suspects.table)
        for i in range(suspects.number):
            words[i] |= any_less(zeros(kind), remaining(products, words[i])) - 1
        return compacted(suspects)

    return without_cleared
