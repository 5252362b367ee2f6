"""Convolving a 2-D image that goes on beyond its edges: with a fill value, or with itself."""

import math
import operator
from typing import Any

import numpy as np

from convws._core.arrays import Array
from convws._core.geometry import Shape
from convws._core.plan import MIB
from convws._core.regions import Region, overlap, shape_of, shifted, slices, tiles_of, whole
from convws._tiler.sizing import largest_tile
from convws.compat._scipy.fill import add_fill
from convws.compat._scipy.parts import convolve_finite, is_finite
from convws.compat._scipy.sliding import Method, exact_taps, prepare, slide

_WINDOW_SHARE = 1 / 4  # of the budget
_LEAST_WINDOW_BYTES = 64 * 1024
_LEAST_MEETING_SHARE = (
    1 / 16
)  # of the taps; if fewer can meet the image, windows are nearly all fill


def convolve_extended(image: Array, kernel: Array, region: Region, how: Method, fill: Any) -> Array:
    """Convolve an image that is extended by `how.padding_mode`, with `fill` in place of zeros."""
    if not all(region) or kernel.size == 0:
        return np.zeros(shape_of(region), how.dtype)
    if how.padding_mode != "zeros" and image.size:
        out = np.empty(shape_of(region), how.dtype)
        in_floats = exact_taps(image, kernel, how.dtype) >= kernel.size
        taps, how = prepare(kernel, out.size, how, in_floats)
        slide(image, taps, region, out, how)
        return out

    adds_nothing = not fill and is_finite(kernel)
    meeting = math.prod(map(min, image.shape, kernel.shape))
    if not adds_nothing and meeting > _LEAST_MEETING_SHARE * kernel.size:
        return _convolve_filled(image, kernel, region, how, fill)
    if image.size:
        smaller, larger = sorted((kernel, image), key=np.size)
        out = convolve_finite(larger, smaller, region, how)
    else:
        out = np.zeros(shape_of(region), how.dtype)
    if not adds_nothing:
        add_fill(out, image.shape, kernel, region, how, fill)
    return out


def _convolve_filled(image: Array, kernel: Array, region: Region, how: Method, fill: Any) -> Array:
    """Compute the border from padded windows, in the same way as the rest.

    Adding the fill's products afterwards would round otherwise, so a flat image would get a frame.
    """
    most = max(how.workspace_mb * MIB * _WINDOW_SHARE, _LEAST_WINDOW_BYTES) / how.dtype.itemsize
    how = how._replace(workspace_mb=how.workspace_mb * (1 - _WINDOW_SHARE))
    inner = overlap(region, tuple(range(k - 1, n) for n, k in zip(image.shape, kernel.shape)))
    if all(inner):
        out, bands = convolve_finite(image, kernel, region, how), _around(inner, region)
    else:
        out, bands = np.empty(shape_of(region), how.dtype), [region]

    def window_of(tile: Region) -> Region:
        return tuple(range(at.start - k + 1, at.stop) for at, k in zip(tile, kernel.shape))

    def fits(shape: Shape) -> bool:
        """A tile's window and its result. One of the kernel's size always does."""
        size = math.prod(shape_of(window_of(whole(shape)))) + math.prod(shape)
        return size <= most or all(map(operator.le, shape, kernel.shape))

    for band in filter(all, bands):
        for tile in tiles_of(band, largest_tile(shape_of(band), fits)):
            window = window_of(tile)
            padded = np.full(shape_of(window), fill, how.dtype)
            if all(inside := overlap(window, whole(image.shape))):
                padded[slices(shifted(inside, window))] = image[slices(inside)]
            sums = convolve_finite(padded, kernel, shifted(tile, window), how)
            out[slices(shifted(tile, region))] = sums
    return out


def _around(inner: Region, outer: Region) -> list[Region]:
    """Return the bands above, below, left and right of `inner`. Some may be empty."""
    rows, columns = ((range(a.start, b.start), range(b.stop, a.stop)) for a, b in zip(outer, inner))
    return [*((band, outer[1]) for band in rows), *((inner[0], band) for band in columns)]
