"""Convolving a 2-D image that goes on beyond its edges: with a fill value, or with itself."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from convws._args.dtypes import INT64
from convws._core.arrays import Array
from convws._core.geometry import Shape
from convws._core.plan import MIB
from convws._core.regions import Region, overlap, shape_of, shifted, slices, tiles_of, whole
from convws._tiler.sizing import largest_tile
from convws.compat._scipy.parts import convolve_finite, is_finite
from convws.compat._scipy.sliding import Method, exact_taps, prepare, slide

_WINDOW_SHARE = 1 / 4  # of the budget
_LEAST_WINDOW_BYTES = 64 * 1024
# If a smaller share of the taps can meet the image, windows are nearly all fill.
_LEAST_MEETING_SHARE = 1 / 16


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
        _add_fill(out, image.shape, kernel, region, how, fill)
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


@np.errstate(all="ignore")
def _add_fill(
    out: Array, image: Shape, kernel: Array, region: Region, how: Method, fill: Any
) -> None:
    """Add what the fill value gives, from running sums of a kernel that dwarfs the image."""
    wide = INT64 if how.dtype.kind in "iu" else how.float_dtype
    products = kernel.astype(wide) * np.asarray(fill).astype(wide)
    if not all(image):
        out += products.sum().astype(how.dtype)
        return
    # Away from the edges nothing changes, so an image of the kernel's size stands for all.
    shape = tuple(map(min, image, kernel.shape))
    sums = _sums_beyond(products, shape, how._replace(dtype=wide)).astype(how.dtype)
    for parts in itertools.product(*map(_bands, region, image, kernel.shape)):
        here, there = zip(*parts)
        out[here] += sums[there]


def _sums_beyond(products: Array, image: Shape, how: Method) -> Array:
    """Return, for each output of the full convolution, the sum of the taps that miss the image.

    Nothing is subtracted, which would lose small sums and spread infinities.
    """
    beside = _sums_beyond_row(products, image[1])
    shape = (image[0] + len(products) - 1, beside.shape[1])
    sums = convolve_finite(beside, np.ones((image[0], 1), bool), whole(shape), how)
    return sums + _sums_beyond_row(products.sum(1), image[0])[:, None]


def _sums_beyond_row(products: Array, size: int) -> Array:
    taps = products.shape[-1]
    sums = np.zeros((*products.shape[:-1], size + taps - 1), products.dtype)
    sums[..., size:] = products[..., :-1].cumsum(-1)
    sums[..., : taps - 1] += products[..., :0:-1].cumsum(-1)[..., ::-1]
    return sums


def _bands(outputs: range, size: int, taps: int) -> Iterator[tuple[slice, slice]]:
    """Pair slices of `outputs` with those for an image no larger than the kernel."""
    surplus = max(0, size - taps)
    for start, stop, shift in (
        (0, taps - 1, 0),
        (taps - 1, taps - 1 + surplus, None),  # all of these are alike
        (taps - 1 + surplus, size + taps - 1, surplus),
    ):
        start, stop = max(start, outputs.start), min(stop, outputs.stop)
        if start < stop:
            there = slice(taps - 1, taps) if shift is None else slice(start - shift, stop - shift)
            yield slice(start - outputs.start, stop - outputs.start), there
