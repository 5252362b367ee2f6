"""Two large operands, by one transform of each, on NumPy's FFT.

The back end's transforms are powers of two, and real. Where the kernel is nearly as large as the
image, or complex, that wastes more than its faster butterflies gain.

    for tile of the image and tile of the kernel:       one of each, if the budget allows
        for block of either's rows: transform its inner axes
        for block of columns: transform both down the first axis, multiply, and transform back
        for block of the result's rows: transform its inner axes back

Rows of padding are never stored, and rows that are not wanted are never transformed back. Threads
share the blocks, and Ctrl-C waits for one of them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from convws._args.dtypes import compute_dtype, real_dtype
from convws._core.arrays import Array
from convws._core.geometry import DType, Shape, ceil_div, even_block
from convws._core.loading import load
from convws._core.plan import MIB
from convws._core.regions import (
    Region,
    overlap,
    runs_of,
    shape_of,
    shifted,
    slices,
    tiles_of,
    whole,
)
from convws._core.threads import get_num_threads
from convws._cpu.precision import GOLDEN, ROUNDINGS
from convws._memory.pool import default_pool
from convws.compat._scipy.sliding import Method, extremes

# The fewest taps for which this is the faster way, by the number of axes. The back end's
# transforms waste more with each axis, and nothing on a real signal.
_COMPLEX_TAPS, _REAL_TAPS = 2**9, {1: math.inf, 2: 2**17, 3: 2**13}
_LEAST_SHARE = 1 / 16  # of a real image, that its kernel must be
_BLOCK_BYTES = MIB  # unless one row is larger
_BLOCKS = 4  # that a thread holds at once
_LEAST_BYTES = MIB // 2
_LONGEST_ROW = 2**21  # elements; Ctrl-C would wait too long for more
_SAMPLES = 1024
_RANGE = 2**12  # from the smallest tenth of the values to the largest


class _Tiling(NamedTuple):
    image: Shape
    kernel: Shape
    block_bytes: int
    spectra_bytes: int


class _Sizes(NamedTuple):
    largest: float
    is_even: bool  # no fill value or star dwarfs the rest
    may_be_blank: bool  # it has zeros, or no negative value


class _Work(NamedTuple):
    dtype: DType  # of the arithmetic
    conjugates: tuple[bool, bool]
    buffer: Array
    share: Callable[[Iterable[Callable[[], None]]], Any]


@functools.cache
def _smooth(least: int) -> int:
    """Return the next length that has no prime factor above 5."""
    odd: Iterable[int] = (3**a * 5**b for a, b in itertools.product(range(8), range(6)))
    return min(n << (ceil_div(least, n) - 1).bit_length() for n in odd)


def _lengths(image: Shape, kernel: Shape, region: Region) -> Shape:
    """Return the transforms' lengths, at which only unwanted outputs wrap around."""
    sizes = zip(image, kernel, region, strict=True)
    return tuple(_smooth(max(n, k, r.stop, n + k - 1 - r.start)) for n, k, r in sizes)


def _row_shape(lengths: Shape, dtype: DType) -> Shape:
    return lengths[1:] if dtype.kind == "c" else (*lengths[1:-1], lengths[-1] // 2 + 1)


def _choose_tiling(
    image: Shape, kernel: Shape, region: Region, dtype: DType, budget: float
) -> _Tiling:
    """Cut the longest axis of either operand until the spectra fit beside one thread's blocks."""
    size = 2 * real_dtype(dtype).itemsize
    both = [*image, *kernel]
    while True:
        first, second = tuple(both[: len(image)]), tuple(both[len(image) :])
        full = whole(tuple(n + k - 1 for n, k in zip(first, second)))
        lengths = _lengths(first, second, region if (first, second) == (image, kernel) else full)
        row = math.prod(_row_shape(lengths, dtype))
        block = max(size * max(row, lengths[0]), int(min(_BLOCK_BYTES, budget / 5 / _BLOCKS)))
        tiling = _Tiling(first, second, block, (first[0] + second[0]) * row * size)
        fits = tiling.spectra_bytes + _BLOCKS * block <= budget and row <= _LONGEST_ROW
        if fits or max(both) == 1:
            return tiling
        axis = both.index(max(both))
        both[axis] = even_block((*image, *kernel)[axis], both[axis] * 7 // 8)


def _measure(array: Array) -> _Sizes:
    """Find the largest magnitude exactly, and estimate the other figures from a sample."""
    ends = extremes(array)
    places = (np.arange(_SAMPLES) * GOLDEN % 1 * array.size).astype(int)
    sample = np.abs(array[np.unravel_index(places, array.shape)].astype(complex))
    largest, live = float(np.abs(ends).max()), np.sort(sample[sample > 0])
    least, typical = map(float, live[[0, len(live) // 10]]) if len(live) else (0, 0)
    is_even = largest <= min(_RANGE * typical, _RANGE**2 * least)
    return _Sizes(largest, is_even, may_be_blank=ends[0] >= 0 or not sample.all())


class _Product:
    """One tile of each operand. Its scaling is orthonormal, which keeps float32 in float32."""

    def __init__(self, operands: list[Array], region: Region, dtype: DType, buffer: Array) -> None:
        self.operands, self.region, self.dtype = operands, region, dtype
        self.fft = load("numpy.fft")
        self.lengths = _lengths(operands[0].shape, operands[1].shape, region)
        shape = (sum(map(len, operands)), *_row_shape(self.lengths, dtype))
        self.rows = buffer[: math.prod(shape)].reshape(shape)
        self.spectra = np.split(self.rows, [len(operands[0])])

    def transform_rows(self, which: int, rows: slice, conjugates: bool) -> None:
        values, spectrum = self.operands[which][rows], self.spectra[which][rows]
        padded = np.zeros((*values.shape[:-1], self.lengths[-1]), self.dtype)
        padded[..., : values.shape[-1]] = values.conj() if conjugates else values
        spectrum[...] = 0
        live = slices(whole(values.shape[:-1]))
        transform = self.fft.fft if self.dtype.kind == "c" else self.fft.rfft
        transform(padded, norm="ortho", out=spectrum[live])
        for axis in range(values.ndim - 2, 0, -1):
            part = spectrum[live[:axis]]
            part[...] = self.fft.fft(part, axis=axis, norm="ortho")

    def multiply_columns(self, columns: slice) -> None:
        def transform(spectrum: Array) -> Array:
            part = spectrum.reshape(len(spectrum), -1)[:, columns]
            padded = np.zeros((self.lengths[0], part.shape[1]), part.dtype)
            padded[: len(part)] = part
            return self.fft.fft(padded, axis=0, norm="ortho") if len(padded) > 1 else padded

        product, wanted = transform(self.spectra[0]), self.region[0]
        product *= transform(self.spectra[1])
        if len(product) > 1:
            product = self.fft.ifft(product, axis=0, norm="ortho")
        result = self.rows.reshape(len(self.rows), -1)[: len(wanted), columns]
        np.multiply(product[wanted.start : wanted.stop], math.sqrt(math.prod(self.lengths)), result)

    def restore_rows(self, rows: slice, out: Array, adds: bool) -> None:
        values, wanted = self.rows[: len(out)][rows], slices(self.region)
        for axis in range(1, values.ndim - 1):
            values = self.fft.ifft(values, axis=axis, norm="ortho")
            values = values[(*[slice(None)] * axis, wanted[axis])]
        transform = self.fft.ifft if self.dtype.kind == "c" else self.fft.irfft
        values = transform(values, self.lengths[-1], norm="ortho")[..., wanted[-1]]
        if out.dtype.kind not in "fc":
            values = np.rint(values, out=values).astype(np.int64)
        if adds:
            out[rows] += values.astype(out.dtype, copy=False)
        else:
            out[rows] = values


def _blocks(count: int, each_bytes: int, block_bytes: int) -> list[slice]:
    step = block_bytes // each_bytes
    return [slice(start, start + step) for start in range(0, count, step)]


def _convolve(
    image: Array, kernel: Array, region: Region, out: Array, tiling: _Tiling, how: _Work
) -> None:
    is_tiled = (tiling.image, tiling.kernel) != (image.shape, kernel.shape)
    for here in tiles_of(whole(image.shape), tiling.image):
        for taps in tiles_of(whole(kernel.shape), tiling.kernel):
            full = tuple(range(a.start + b.start, a.stop + b.stop - 1) for a, b in zip(here, taps))
            if not all(reach := overlap(full, region)):
                continue
            operands = [image[slices(here)], kernel[slices(taps)]]
            product = _Product(operands, shifted(reach, full), how.dtype, how.buffer)
            row, part = product.rows[0], out[slices(shifted(reach, region))]
            how.share(
                functools.partial(product.transform_rows, which, rows, how.conjugates[which])
                for which in (0, 1)
                for rows in _blocks(len(operands[which]), row.nbytes, tiling.block_bytes)
            )
            how.share(
                functools.partial(product.multiply_columns, columns)
                for columns in _blocks(
                    row.size, product.lengths[0] * row.itemsize, tiling.block_bytes
                )
            )
            how.share(
                functools.partial(product.restore_rows, rows, part, is_tiled)
                for rows in _blocks(len(part), row.nbytes, tiling.block_bytes)
            )


def _flush_noise(out: Array, block_bytes: int, how: _Work) -> None:
    """Zero the outputs that are only rounding noise.

    Windows of zeros then give zeros, and operands with no negative value give none.
    """
    noise = ROUNDINGS * np.finfo(how.dtype).eps * max(-float(out.min()), float(out.max()))

    def flush(part: Array) -> None:
        np.copyto(part, 0, where=np.abs(part) < noise)

    runs = runs_of(whole(out.shape), block_bytes // 8)
    how.share(functools.partial(flush, out[slices(run)]) for run in runs)


def convolve_spectra(
    image: Array, kernel: Array, region: Region, how: Method, conjugates: tuple[bool, bool]
) -> Array | None:
    """Return None where the back end is faster, or where the data needs its care."""
    dtype: DType = compute_dtype(how.dtype) if how.dtype.kind in "fc" else np.dtype(float)
    axes = [a for a in range(image.ndim) if image.shape[a] * kernel.shape[a] > 1]
    if not axes or any(min(image.shape[a], kernel.shape[a]) == 1 for a in axes):
        return None
    least = _COMPLEX_TAPS if dtype.kind == "c" else _REAL_TAPS[min(len(axes), 3)]
    if kernel.size < max(least, image.size * _LEAST_SHARE * (dtype.kind != "c")):
        return None
    result_shape, lone = shape_of(region), (1,) * (len(axes) == 1)  # a signal is one row
    image, kernel = (x.reshape(*lone, *(x.shape[a] for a in axes)) for x in (image, kernel))
    region = (*whole(lone), *(region[a] for a in axes))
    budget = min(max(how.workspace_mb * MIB, _LEAST_BYTES), default_pool()._limit_bytes)
    tiling = _choose_tiling(image.shape, kernel.shape, region, dtype, budget)
    if math.prod(tiling.kernel) < _COMPLEX_TAPS:
        return None
    first, second = sizes = _measure(image), _measure(kernel)
    reach = (1 + first.largest) * (1 + second.largest) * image.size * kernel.size
    is_even = all(each.is_even for each in sizes)
    if not (reach < float(np.finfo(dtype).max) and (is_even or how.precision == "fast")):
        return None

    out, spectral = np.zeros(shape_of(region), how.dtype), np.result_type(dtype, np.complex64)
    room = budget - tiling.spectra_bytes
    threads = int(min(get_num_threads(), room / (_BLOCKS * tiling.block_bytes)))
    if tiling.block_bytes < _BLOCK_BYTES / 4:  # threads would only wait for the GIL
        threads = 1
    with default_pool().lease() as lease, ThreadPoolExecutor(threads) as executor:

        def share(tasks: Iterable[Callable[[], None]]) -> Any:
            return list((executor.map if threads > 1 else map)(lambda task: task(), tasks))

        buffer = lease.array(tiling.spectra_bytes // spectral.itemsize, spectral)
        work = _Work(dtype, conjugates, buffer, share)
        _convolve(image, kernel, region, out, tiling, work)
        if how.precision != "fast" and dtype.kind == "f" and any(s.may_be_blank for s in sizes):
            _flush_noise(out, tiling.block_bytes, work)
    return out.reshape(result_shape)
