"""A region of the full convolution of an image with a kernel, as a call to the CPU back end.

On each axis, `full[i] = sum of image[i - j] * kernel[j]` for `i` in `range(n + k - 1)`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from convws._api import dispatch
from convws._args.call import Context
from convws._args.dtypes import INT64, compute_dtype, real_dtype
from convws._args.operands import Array
from convws._args.settings import Settings
from convws._core.geometry import DType
from convws._core.regions import Region, overlap, slices, whole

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
    precision: str = "high"

    def settings(self, padding: Any, dtype: DType, algorithm: str) -> Settings:
        return Settings(
            False, 1, padding, 1, 1, 0, None, self.padding_mode, self.workspace_mb, False,
            dtype, algorithm, self.precision, casts_out=True,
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
    """Fill `out`. Every output of `region` must meet some element of the image."""
    inputs = tuple(range(axis.start - k + 1, axis.stop) for axis, k in zip(region, taps.shape))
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
    dtype = how.dtype if how.dtype.kind in "fc" else w.dtype
    algorithm = "implicit" if how.is_direct else "auto"
    settings = how.settings(tuple(padding[a] for a in axes), dtype, algorithm)
    dispatch.convolve(settings, arrange(image), w, None, arrange(out), Context())
