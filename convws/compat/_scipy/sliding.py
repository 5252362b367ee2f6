"""A region of the full convolution of an image with a kernel, as a call to the CPU back end.

On each axis, `full[i] = sum of image[i - j] * kernel[j]` for `i` in `range(n + k - 1)`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convws._api import dispatch
from convws._args.call import Context
from convws._args.dtypes import FLOAT64, INT64, compute_dtype, real_dtype
from convws._args.settings import Settings
from convws._core.arrays import Array
from convws._core.geometry import DType
from convws._core.plan import MIB
from convws._core.regions import Region, overlap, runs_of, slices, whole

# Sums of integers below this come out of a float64 FFT within a small fraction of one.
_EXACT_IN_FLOATS = 2**44
# A job this small takes about 0.1 ms, and its exact sums are worth more than a transform's speed.
_FEW_PRODUCTS = 2**21
_SHORT_ROW = 16
_COPIED_TAPS = 2**13  # a larger kernel is read where it lies
_LONGEST_DIRECT = 128  # taps; with more, a float64 transform is much faster
# Far above a float64 transform's errors and far below float32's. Without it, those errors would
# round a sum that lies halfway between two float32 values now up and now down.
_TIE_BREAKER = 1 + 2**-36


class Method(NamedTuple):
    dtype: DType  # of the result
    is_direct: bool
    workspace_mb: float
    padding_mode: str = "zeros"
    precision: str = "high"
    is_wide: bool = False  # even a transform is computed in double precision
    conjugates: bool = False  # the taps are to be conjugated

    @property
    def float_dtype(self) -> DType:
        """Of the arithmetic. Sums in float32 would move a flat image off its value."""
        if self.is_direct or self.is_wide:
            return np.promote_types(self.dtype, FLOAT64)
        return compute_dtype(self.dtype)

    def as_good_as_direct(self, taps: int) -> "Method":
        """Return the fastest method whose results are flat where the data is."""
        if _LONGEST_DIRECT < taps <= _COPIED_TAPS and self.dtype != FLOAT64:
            return self._replace(is_wide=True)
        return self._replace(is_direct=True)

    def settings(self, padding: Any, dtype: DType, algorithm: str) -> Settings:
        return Settings(
            transposed=False,
            stride=1,
            padding=padding,
            dilation=1,
            groups=1,
            output_padding=0,
            output_size=None,
            padding_mode=self.padding_mode,
            workspace_mb=self.workspace_mb,
            channels_last=False,
            dtype=dtype,
            algorithm=algorithm,
            precision=self.precision,
            casts_out=True,
        )


def exact_taps(image: Array, kernel: Array, dtype: DType) -> float:
    """How many of their products float64 can be trusted to sum, if the result is of integers."""
    if dtype.kind in "fc":
        return math.inf
    largest = math.prod(max(1, -int(array.min()), int(array.max())) for array in (image, kernel))
    return _EXACT_IN_FLOATS // largest


def prepare(kernel: Array, outputs: int, how: Method, in_floats: bool) -> tuple[Array, Method]:
    """Choose the arithmetic, and whether it has to be direct. A small kernel is converted to it."""
    is_small = outputs * kernel.size < _FEW_PRODUCTS
    if how.dtype.kind in "fc":
        how = how._replace(is_direct=how.is_direct or is_small)
        dtype = how.float_dtype
    else:  # floats multiply faster, and rounding the result makes even a transform exact
        how = how._replace(is_direct=is_small or not in_floats)
        dtype = FLOAT64 if in_floats else INT64
    if kernel.size <= _COPIED_TAPS or (how.is_direct and kernel.dtype.kind not in "fc"):
        own = dtype if kernel.dtype.kind == "c" else real_dtype(dtype)
        kernel = kernel.astype(own, copy=False)
    return kernel * _TIE_BREAKER if how.is_wide and not how.is_direct else kernel, how


def _as_channels(array: Array) -> Array:
    """View the real and imaginary parts of an array of one channel as two."""
    if array.dtype.kind != "c":
        return array
    strides = (array.strides[0], array.itemsize // 2, *array.strides[2:])
    return as_strided(array.real, (len(array), 2, *array.shape[2:]), strides)


def _convolve_complex(x: Array, w: Array, y: Array, padding: Any, how: Method) -> None:
    """Take real and imaginary parts for channels, so that products share their transforms."""
    x, w, y = map(_as_channels, (x, w, y))

    def convolve(w: Array, y: Array, held_bytes: int = 0) -> None:
        left = how._replace(workspace_mb=max(0, how.workspace_mb - held_bytes / MIB))
        settings = left.settings(padding, real_dtype(how.float_dtype), "auto")
        settings = settings._replace(groups=x.shape[1] // w.shape[1])
        dispatch.convolve(settings, x, w, None, y, Context())

    if w.shape[1] == 1:
        convolve(np.broadcast_to(w, (2, *w.shape[1:])), y)
    elif x.shape[1] == 1:
        convolve(w.swapaxes(0, 1), y)
        if how.conjugates:
            np.negative(y[:, 1], out=y[:, 1])
    elif w.size <= 2 * _COPIED_TAPS or 2 * w.nbytes <= how.workspace_mb * MIB / 4:
        matrix = np.concatenate([w, w[:, ::-1]])
        matrix[(1, 0) if how.conjugates else (0, 1)] *= -1
        convolve(matrix, y, matrix.nbytes)
    else:  # One part of the result is a difference. The other lends it room, and is then summed.
        if how.conjugates:
            x, y = x[:, ::-1], y[:, ::-1]
        convolve(w.swapaxes(0, 1), y)
        for run in runs_of(whole(y[:, 0].shape), _COPIED_TAPS):  # NumPy may copy what it reads
            with np.errstate(all="ignore"):
                y[:, 0][slices(run)] -= y[:, 1][slices(run)]
        convolve(w[:, ::-1], y[:, 1:])


def slide(
    image: Array, taps: Array, region: Region, out: Array, how: Method, paired: int | None = None
) -> None:
    """Fill `out`. Every output of `region` must meet some element of the image.

    Along the `paired` axis, each slice of the image has its own taps.
    """
    spans = [1 if a == paired else k for a, k in enumerate(taps.shape)]
    inputs = tuple(range(axis.start - k + 1, axis.stop) for axis, k in zip(region, spans))
    padding = [(max(0, -c.start), max(0, c.stop - n)) for c, n in zip(inputs, image.shape)]
    if how.padding_mode == "zeros":
        image = image[slices(overlap(inputs, whole(image.shape)))]
    channel = [] if paired is None else [paired]
    others = [a for a in range(out.ndim) if a != paired]
    axes = [a for a in others if image.shape[a] * spans[a] > 1] or [others[0]]
    # An axis that the kernel does not span is a batch, unless it makes for good rows.
    batch = [a for a in axes if spans[a] == 1 and (a < axes[-1] or out.shape[a] < _SHORT_ROW)]
    batch = batch[-1:] if len(axes) > 1 else []
    axes = [a for a in axes if a not in batch]

    def arrange(array: Array) -> Array:
        """As (batch, channel, *spatial)."""
        unit = [a for a in others if a not in batch + axes]
        sizes = [math.prod(array.shape[a] for a in some) for some in (batch, channel)]
        ordered = array.transpose(batch + channel + unit + axes)
        return ordered.reshape(*sizes, *(array.shape[a] for a in axes))

    w = np.flip(arrange(taps), tuple(range(2, 2 + len(axes)))).swapaxes(0, 1)
    w = np.ascontiguousarray(w) if w.size <= _COPIED_TAPS else w
    x, y, pads = arrange(image), arrange(out), tuple(padding[a] for a in axes)
    if how.dtype.kind == "c" and paired is None and not how.is_direct:
        _convolve_complex(x, w, y, pads, how)
        return
    dtype = how.float_dtype
    if how.dtype.kind not in "fc":
        dtype = w.dtype if how.is_direct else FLOAT64
    algorithm = "implicit" if how.is_direct else "auto"
    settings = how.settings(pads, dtype, algorithm)._replace(groups=len(w))
    dispatch.convolve(settings, x, w.conj() if how.conjugates else w, None, y, Context())
