"""A region of the full convolution of an image with a kernel, as calls to the CPU back end.

On each axis, `full[i] = sum of image[i - j] * kernel[j]` for `i` in `range(n + k - 1)`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from convws import _cpu_calls
from convws._blocks import Region, slices
from convws._dtypes import INT64, compute_dtype, real_dtype
from convws._geometry import DType, Shape, ceil_div
from convws._memory import WorkspaceError
from convws._operands import Array
from convws._plan import MIB
from convws._settings import Settings

# Sums of integers below this come out of a float64 FFT within a small fraction of one.
_EXACT_IN_FLOATS = 2**44
# A job this small takes about 0.1 ms, and its exact sums are worth more than a transform's speed.
_FEW_PRODUCTS = 2**21
_MANY_TAPS = 4096  # with fewer, an FFT that does not fit is no great loss
_SHORT_ROW = 16
_LEAST_BOX_BYTES = 64 * 1024


class Method(NamedTuple):
    dtype: DType  # of the result
    is_direct: bool
    workspace_mb: float
    padding_mode: str = "zeros"


def convolve_finite(image: Array, kernel: Array, region: Region, how: Method) -> Array:
    """Nothing lies beyond the image, not even zeros that a NaN in the kernel would spoil."""
    out = np.empty(tuple(map(len, region)), how.dtype)
    taps, how = _prepare(image, kernel, out.size, how)
    is_finite = np.isfinite(taps)
    tame = taps if is_finite.all() else np.where(is_finite, taps, 0)
    if (part_shape := _part_for_fft(tame, how)) == tame.shape:
        _slide(image, tame, region, out, how)
    else:
        out[...] = 0
        for part in _tiles(tuple(map(range, taps.shape)), part_shape):
            _add_part(image, tame, part, region, out, how)
    for tap in np.argwhere(~is_finite).tolist() if tame is not taps else ():
        _add_part(image, taps, tuple(range(i, i + 1) for i in tap), region, out, how)
    return out


def convolve_extended(image: Array, kernel: Array, region: Region, how: Method, fill: Any) -> Array:
    """The image goes on by `how.padding_mode`, with `fill` in the place of zeros."""
    out = np.zeros(tuple(map(len, region)), how.dtype)
    if 0 in (out.size, kernel.size) or (image.size == 0 and not fill):
        return out
    if image.size:
        taps, fast = _prepare(image, kernel, out.size, how)
        _slide(image, taps, region, out, fast)
    if fill:
        taps = kernel.astype(INT64 if how.dtype.kind in "iu" else how.dtype)
        inside = tuple(range(k - 1, n) for n, k in zip(image.shape, kernel.shape))
        for edge in _around(inside, region):
            window = _Filled(image, _inputs_of(edge, taps.shape), fill)
            edge_out = out[slices(_shifted(edge, region))]
            _call(window, np.flip(taps)[None, None], edge_out[None], ((0, 0),), how)
    return out


def _prepare(image: Array, kernel: Array, outputs: int, how: Method) -> tuple[Array, Method]:
    """The kernel in the dtype of the arithmetic, and whether that has to be direct."""
    if how.dtype.kind in "fc":
        dtype, is_direct = compute_dtype(how.dtype), how.is_direct
    else:  # floats multiply faster, and rounding the result makes even a transform exact
        largest = max(-int(image.min()), int(image.max()))
        fits = largest * np.abs(kernel, dtype=float).sum() < _EXACT_IN_FLOATS
        dtype, is_direct = np.dtype(float) if fits else INT64, not fits
    taps = kernel.astype(dtype if kernel.dtype.kind == "c" else real_dtype(dtype), copy=False)
    return taps, how._replace(is_direct=is_direct or outputs * kernel.size < _FEW_PRODUCTS)


def _slide(image: Array, taps: Array, region: Region, out: Array, how: Method) -> None:
    """Fill `out`. Every output of `region` must meet some cell of the image."""
    inputs = _inputs_of(region, taps.shape)
    padding = [(max(0, -c.start), max(0, c.stop - n)) for c, n in zip(inputs, image.shape)]
    if how.padding_mode == "zeros":
        image = image[slices(_overlap(inputs, tuple(map(range, image.shape))))]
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
    settings = _settings(padding, dtype, "implicit" if how.is_direct else "auto", how)
    _cpu_calls.convolve(settings, x, w, None, out, None, None, None, None)


def _settings(padding: Any, dtype: DType, algorithm: str, how: Method) -> Settings:
    return Settings(
        False, 1, padding, 1, 1, 0, None, how.padding_mode,
        how.workspace_mb, False, dtype, algorithm, casts_out=True,
    )  # fmt: skip


def _part_for_fft(taps: Array, how: Method) -> Shape:
    """How much of the kernel to take at a time, so that an FFT fits beside a box of sums."""
    if how.is_direct or taps.size < _MANY_TAPS:
        return taps.shape
    dtype = real_dtype(taps.dtype)

    def fits(shape: Shape, workspace_mb: float) -> bool:
        settings = _settings(0, dtype, "fft", how._replace(workspace_mb=workspace_mb))
        w = (1, 1, *(size for size in shape if size > 1))
        try:
            return not _cpu_calls.explain(settings, w, w, None, None, None, None, None).enlarged
        except (ValueError, WorkspaceError):
            return False

    if fits(taps.shape, how.workspace_mb):
        return taps.shape
    shape = _halved(
        taps.shape, lambda s: math.prod(s) < _MANY_TAPS or fits(s, how.workspace_mb / 2)
    )
    return taps.shape if math.prod(shape) < _MANY_TAPS else shape


def _add_part(
    image: Array, taps: Array, part: Region, region: Region, out: Array, how: Method
) -> None:
    """Add the products of some taps to the outputs that they reach, a box at a time."""
    reach = tuple(range(p.start, p.stop + n - 1) for p, n in zip(part, image.shape))
    reach = _overlap(reach, region)
    most = max(how.workspace_mb * MIB / 4, _LEAST_BOX_BYTES) / out.itemsize
    shape = _halved(tuple(map(len, reach)), lambda shape: math.prod(shape) <= most)
    how = how._replace(workspace_mb=how.workspace_mb * 3 / 4)
    if 0 in shape:
        return
    scratch = np.empty(shape, out.dtype)
    for box in _tiles(reach, shape):
        sums = scratch[slices(_shifted(box, box))]
        _slide(image, taps[slices(part)], _shifted(box, part), sums, how)
        with np.errstate(all="ignore"):
            out[slices(_shifted(box, region))] += sums


class _Filled:
    """A window on an image, with `fill` beyond it: one channel, to be read in blocks."""

    def __init__(self, image: Array, window: Region, fill: Array) -> None:
        self._image, self._window, self._fill = image, window, fill
        self.shape, self.dtype = (1, *map(len, window)), fill.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        wanted = tuple(cells[at] for cells, at in zip(self._window, index[1:]))
        block = np.full(tuple(map(len, wanted)), self._fill)
        real = _overlap(wanted, tuple(map(range, self._image.shape)))
        block[slices(_shifted(real, wanted))] = self._image[slices(real)]
        return block[None]


def _inputs_of(region: Region, kernel: Shape) -> Region:
    return tuple(range(cells.start - k + 1, cells.stop) for cells, k in zip(region, kernel))


def _overlap(first: Region, second: Region) -> Region:
    starts = [max(a.start, b.start) for a, b in zip(first, second)]
    return tuple(range(s, max(s, min(a.stop, b.stop))) for s, a, b in zip(starts, first, second))


def _shifted(region: Region, origin: Region) -> Region:
    """Counted from the corner of `origin`."""
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(region, origin))


def _around(hole: Region, region: Region) -> Iterator[Region]:
    """Slabs that cover all of `region` but `hole`."""
    hole = _overlap(hole, region)
    if not all(hole):
        yield region
        return
    for axis, (inner, outer) in enumerate(zip(hole, region)):
        for cells in filter(None, (range(outer.start, inner.start), range(inner.stop, outer.stop))):
            yield (*hole[:axis], cells, *region[axis + 1 :])


def _tiles(region: Region, shape: Shape) -> Iterator[Region]:
    cuts = ([cells[i : i + n] for i in range(0, len(cells), n)] for cells, n in zip(region, shape))
    return itertools.product(*cuts)


def _halved(shape: Shape, is_small: Callable[[Shape], bool]) -> Shape:
    """Halve the longest axis until the shape is small."""
    while not is_small(shape):
        axis = shape.index(max(shape))
        shape = (*shape[:axis], ceil_div(shape[axis], 2), *shape[axis + 1 :])
    return shape
