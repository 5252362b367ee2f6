"""A region of the full convolution of an image with a kernel, as a call to the CPU back end.

On each axis, `full[i] = sum of image[i - j] * kernel[j]` for `i` in `range(n + k - 1)`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from convws import _cpu_calls
from convws._blocks import Region, slices
from convws._dtypes import INT64, compute_dtype, real_dtype
from convws._geometry import DType, Shape
from convws._operands import Array
from convws._settings import Settings
from convws.compat._scipy.regions import around, inputs_of, overlap, shape_of, shifted, whole

# Sums of integers below this come out of a float64 FFT within a small fraction of one.
_EXACT_IN_FLOATS = 2**44
# A job this small takes about 0.1 ms, and its exact sums are worth more than a transform's speed.
_FEW_PRODUCTS = 2**21
_SHORT_ROW = 16


class Method(NamedTuple):
    dtype: DType  # of the result
    is_direct: bool
    workspace_mb: float
    padding_mode: str = "zeros"
    guards_outliers: bool = True

    def settings(self, padding: Any, dtype: DType, algorithm: str) -> Settings:
        return Settings(
            False, 1, padding, 1, 1, 0, None, self.padding_mode, self.workspace_mb, False,
            dtype, algorithm, casts_out=True, guards_outliers=self.guards_outliers,
        )  # fmt: skip


def exact_taps(image: Array, kernel: Array, dtype: DType) -> float:
    """How many of their products float64 can be trusted to sum, if the result is of integers."""
    if dtype.kind in "fc":
        return math.inf
    largest = math.prod(max(1, -int(array.min()), int(array.max())) for array in (image, kernel))
    return _EXACT_IN_FLOATS // largest


def prepare(kernel: Array, outputs: int, how: Method, in_floats: bool) -> tuple[Array, Method]:
    """The kernel in the dtype of the arithmetic, and whether that has to be direct."""
    if how.dtype.kind in "fc":
        dtype, is_direct = compute_dtype(how.dtype), how.is_direct
    else:  # floats multiply faster, and rounding the result makes even a transform exact
        dtype, is_direct = np.dtype(float) if in_floats else INT64, not in_floats
    taps = kernel.astype(dtype if kernel.dtype.kind == "c" else real_dtype(dtype), copy=False)
    return taps, how._replace(is_direct=is_direct or outputs * kernel.size < _FEW_PRODUCTS)


def slide(image: Array, taps: Array, region: Region, out: Array, how: Method) -> None:
    """Fill `out`. Every output of `region` must meet some cell of the image."""
    inputs = inputs_of(region, taps.shape)
    padding = [(max(0, -c.start), max(0, c.stop - n)) for c, n in zip(inputs, image.shape)]
    if how.padding_mode == "zeros":
        image = image[slices(overlap(inputs, whole(image.shape)))]
    axes = [a for a in range(out.ndim) if image.shape[a] * taps.shape[a] > 1] or [0]
    # An axis that the kernel does not span is a batch, unless it makes for good rows.
    batch = [a for a in axes if taps.shape[a] == 1 and (a < axes[-1] or out.shape[a] < _SHORT_ROW)]
    batch = batch[-1:] if len(axes) > 1 else []
    axes = [a for a in axes if a not in batch]

    def arrange(array: Array) -> Array:
        """As (batch, channel, *spatial)."""
        unit = [a for a in range(array.ndim) if a not in batch + axes]
        shape = [array.shape[batch[0]] if batch else 1, 1, *(array.shape[a] for a in axes)]
        return array.transpose(batch + unit + axes).reshape(shape)

    w = np.ascontiguousarray(arrange(np.flip(taps)))
    _call(arrange(image), w, arrange(out), tuple(padding[a] for a in axes), how)


def _call(x: Any, w: Array, out: Array, padding: tuple[Shape, ...], how: Method) -> None:
    dtype = how.dtype if how.dtype.kind in "fc" else w.dtype
    settings = how.settings(padding, dtype, "implicit" if how.is_direct else "auto")
    _cpu_calls.convolve(settings, x, w, None, out, None, None, None, None)


def convolve_extended(image: Array, kernel: Array, region: Region, how: Method, fill: Any) -> Array:
    """The image goes on by `how.padding_mode`, with `fill` in the place of zeros."""
    if not all(region) or kernel.size == 0 or (image.size == 0 and not fill):
        return np.zeros(shape_of(region), how.dtype)
    out = np.empty(shape_of(region), how.dtype)
    if image.size:
        in_floats = exact_taps(image, kernel, how.dtype) >= kernel.size
        taps, fast = prepare(kernel, out.size, how, in_floats)
        slide(image, taps, region, out, fast)
    if fill:
        taps = kernel.astype(INT64 if how.dtype.kind in "iu" else how.dtype)
        inside = tuple(range(k - 1, n) for n, k in zip(image.shape, kernel.shape))
        for edge in around(inside, region):
            window = _Filled(image, inputs_of(edge, taps.shape), fill)
            edge_out = out[slices(shifted(edge, region))]
            _call(window, np.flip(taps)[None, None], edge_out[None], ((0, 0),), how)
    return out


class _Filled:
    """A window on an image, with `fill` beyond it: one channel, to be read in blocks."""

    def __init__(self, image: Array, window: Region, fill: Array) -> None:
        self._image, self._window, self._fill = image, window, fill
        self.shape, self.dtype = (1, *map(len, window)), fill.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        wanted = tuple(cells[at] for cells, at in zip(self._window, index[1:]))
        block = np.full(shape_of(wanted), self._fill)
        real = overlap(wanted, whole(self._image.shape))
        block[slices(shifted(real, wanted))] = self._image[slices(real)]
        return block[None]
