"""A signal's samples beyond its ends, in each of `upfirdn`'s modes."""

from typing import Any

import numpy as np

from convws._core.arrays import Array
from convws._core.regions import padded_runs

MODES = {  # the padding that each one starts from
    "constant": "zeros",
    "wrap": "circular",
    **dict.fromkeys(("edge", "smooth", "line"), "replicate"),
    **dict.fromkeys(("symmetric", "antisymmetric"), "symmetric"),
    **dict.fromkeys(("reflect", "antireflect"), "reflect"),
}


def read_extended(x: Array, start: int, window: Array, mode: str, cval: Any) -> None:
    """Fill `window` with the samples of the last axis from `start` on, which may be negative."""
    size, stop = x.shape[-1], start + window.shape[-1]
    for here, there in padded_runs(range(start, stop), size, MODES[mode]):
        window[..., here] = x[..., there]

    def at(index: int) -> Array:
        return x[..., [index]].astype(window.dtype)

    last = size - 1
    for a, b, end in ((start, min(stop, 0), 0), (max(start, size), stop, last)):
        if a >= b:
            continue
        part, places = window[..., a - start : b - start], np.arange(a, b)
        if mode == "constant":
            part[...] = cval
        elif mode == "antisymmetric":
            np.negative(part, out=part, where=places // size % 2 == 1)
        elif mode == "line" and last:
            part += (places - end) * ((at(last) - at(0)) / last)
        elif mode == "smooth" and last:
            part += abs(places - end) * (at(end) - at(last - 1 if end else 1))
        elif mode == "antireflect" and last:  # each reflection rises by the difference of the ends
            values = np.where(places // last % 2, 2 * at(last) - part, part)
            part[...] = values + places // last // 2 * 2 * (at(last) - at(0))
