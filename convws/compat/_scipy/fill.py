"""What a fill value adds to a convolution, from running sums of a kernel that dwarfs the image."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from convws._args.dtypes import INT64
from convws._core.arrays import Array
from convws._core.geometry import Shape
from convws._core.regions import Region, whole
from convws.compat._scipy.parts import convolve_finite
from convws.compat._scipy.sliding import Method


@np.errstate(all="ignore")
def add_fill(
    out: Array, image: Shape, kernel: Array, region: Region, how: Method, fill: Any
) -> None:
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
