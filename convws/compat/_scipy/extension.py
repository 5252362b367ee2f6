"""A signal's samples beyond its ends, in each of `upfirdn`'s modes."""

from typing import Any

import numpy as np

from convws._core.arrays import Array

MODES = (
    *("constant", "wrap", "edge", "smooth", "symmetric"),
    *("reflect", "antisymmetric", "antireflect", "line"),
)


def read_extended(x: Array, start: int, window: Array, mode: str, cval: Any) -> None:
    """Fill `window` with the samples of the last axis from `start` on, which may be negative."""
    size, length = x.shape[-1], window.shape[-1]
    first, stop = (min(max(edge - start, 0), length) for edge in (0, size))
    window[..., first:stop] = x[..., start + first : start + stop]
    for a, b in ((0, first), (stop, length)):
        if a < b and mode == "constant":
            window[..., a:b] = cval
        elif a < b:
            window[..., a:b] = _beyond(x, np.arange(start + a, start + b), mode, window.dtype)


def _beyond(x: Array, places: Array, mode: str, dtype: Any) -> Any:
    """All the places lie on one side."""

    def at(indices: Any) -> Any:
        return x[..., indices].astype(dtype)

    last = x.shape[-1] - 1
    if mode == "wrap":
        return at(places % (last + 1))
    if mode.endswith("symmetric"):
        turns, rest = np.divmod(places, last + 1)
        values = at(np.where(turns % 2, last - rest, rest))
        return values if mode == "symmetric" else np.where(turns % 2, -values, values)
    end = 0 if places[0] < 0 else last
    if mode == "edge" or not last:
        return at([end])
    if mode == "line":
        return at([end]) + (places - end) * ((at([last]) - at([0])) / last)
    if mode == "smooth":
        return at([end]) + abs(places - end) * (at([end]) - at([last - 1 if end else 1]))
    turns, rest = np.divmod(places, last)
    values = at(np.where(turns % 2, last - rest, rest))
    if mode == "reflect":
        return values
    # Each reflection through an end rises by the difference of the ends.
    values = np.where(turns % 2, 2 * at([last]) - values, values)
    return values + turns // 2 * 2 * (at([last]) - at([0]))
