"""A complex product as up to four real ones, over the real and imaginary parts where they lie."""

from collections.abc import Callable, Sequence

import numpy as np

from convws._core.arrays import Array, real_parts

# `product(left, right, result, bias)` on real arrays. `right` and `bias` may be None.
RealProduct = Callable[[Array, Array | None, Array, Array | None], None]


def multiply(
    product: RealProduct,
    left: Array,
    right: Array | None,
    result: Array,
    spare: Callable[[], Array],
    *,
    bias: Sequence[Array] = (),
    conjugates: bool = False,
    adds: bool = False,
) -> None:
    """Set `result` to the product, or add that to it. The `right` operand may be conjugated.

    A real operand has one part, so nothing is multiplied by zeros. `bias` has a part for each of
    the result's, shaped to broadcast against it, and `spare()` is real and of the result's shape.
    """
    rights = (None,) if right is None else real_parts(right)
    for index, part in enumerate(real_parts(result)):
        is_empty, start = not adds, bias[index] if bias else None
        for a, first in enumerate(real_parts(left)):
            if (b := a ^ index) >= len(rights):
                continue
            term = part if is_empty and part is result else spare()
            product(first, rights[b], term, start if is_empty else None)
            if b and a != conjugates:
                np.negative(term, out=term)
            if not is_empty:
                part += term
            elif term is not part:
                part[...] = term
            is_empty = False
        if is_empty:
            part[...] = 0 if start is None else start
