"""SciPy's conventions: modes, centring, swapping, conjugation, dtypes and errors.

Every result is a region of the full convolution of two arrays.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convws._args.settings import read_megabytes
from convws._core.arrays import Array
from convws._core.geometry import DType, Shape
from convws._core.regions import Region, shape_of, slices
from convws.compat._scipy.axes import convolve_along
from convws.compat._scipy.boundaries import convolve_extended
from convws.compat._scipy.handover import hand_to_scipy, is_ours
from convws.compat._scipy.parts import convolve_finite
from convws.compat._scipy.sliding import Method

_BOUNDARIES = {
    "fill": "zeros",
    "pad": "zeros",
    "wrap": "circular",
    "circular": "circular",
    "symm": "symmetric",
    "symmetric": "symmetric",
}
# SciPy's "auto" never sums more products directly than `a + b * n * log(n)`, for n full outputs.
_DIRECT_IN_SIGNALS, _DIRECT_IN_IMAGES = (5e6, 35), (7e3, 0.4)


def convolve(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    *,
    workspace_mb: float = 1024,
) -> Array:
    """Convolve two arrays of any one rank, as `scipy.signal.convolve` does.

    Parameters
    ----------
    in1, in2
        The result has their common dtype. Object and long double arrays are handed to SciPy.
    mode
        "full", "valid", or "same", which has the shape of `in1`.
    method
        "direct" sums each output's own products. "auto" and "fft" also allow a fast transform,
        where that is quicker. Under all three, a NaN reaches only the outputs that it is part of.
    workspace_mb
        The ceiling on scratch memory, in MiB. One that is too small for any block is enlarged.

    Examples
    --------
    >>> from convws.compat.scipy import convolve
    >>> convolve([1.0, np.nan, 3.0, 4.0, 5.0], [1.0, 10.0], "same", method="fft")
    array([ 1., nan, nan, 34., 45.])
    """
    return _any_rank("convolve", np.asarray(in1), np.asarray(in2), mode, method, workspace_mb)


def correlate(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    *,
    workspace_mb: float = 1024,
) -> Array:
    """Cross-correlate two arrays, as `scipy.signal.correlate` does: `in2` is conjugated.

    The parameters are those of `convolve`.

    >>> from convws.compat.scipy import correlate
    >>> correlate([1, 2, 3, 4], [1, 10], "same")
    array([10, 21, 32, 43])
    """
    return _any_rank("correlate", np.asarray(in1), np.asarray(in2), mode, method, workspace_mb)


def fftconvolve(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    axes: int | Iterable[int] | None = None,
    *,
    workspace_mb: float = 1024,
) -> Array:
    """Convolve two arrays at `precision="fast"`, as `scipy.signal.fftconvolve` does.

    Parameters
    ----------
    in1, in2
        Integers count as float64, and the result is at least float32.
    axes
        Those to convolve along; by default, all. Along the others the arrays are broadcast, in
        every mode.

    The others are as for `convolve`.

    Examples
    --------
    >>> from convws.compat.scipy import fftconvolve
    >>> fftconvolve([[1, 2, 3]], [[1, 10], [0, 1]], axes=1)
    array([[ 1., 12., 23., 30.],
           [ 0.,  1.,  2.,  3.]])
    """
    return _some_axes("fftconvolve", np.asarray(in1), np.asarray(in2), mode, axes, workspace_mb)


def oaconvolve(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    axes: int | Iterable[int] | None = None,
    *,
    workspace_mb: float = 1024,
) -> Array:
    """The same as `fftconvolve`, which already works in blocks wherever that is faster.

    >>> from convws.compat.scipy import oaconvolve
    >>> oaconvolve([1, 2, 3], [1, 10], "same")
    array([ 1., 12., 23.])
    """
    return _some_axes("oaconvolve", np.asarray(in1), np.asarray(in2), mode, axes, workspace_mb)


def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
    *,
    workspace_mb: float = 1024,
) -> Array:
    """Convolve two 2-D arrays, as `scipy.signal.convolve2d` does.

    Parameters
    ----------
    boundary
        What lies beyond `in1`: "fill", "wrap" or "symm".
    fillvalue
        The value for "fill".

    The others are as for `convolve`, with `method="direct"`.

    Examples
    --------
    >>> from convws.compat.scipy import convolve2d
    >>> convolve2d([[1, 2, 3]], [[1, 10]], boundary="wrap")
    array([[31, 12, 23, 31]])
    """
    arrays = np.asarray(in1), np.asarray(in2)
    return _two_axes("convolve2d", *arrays, mode, boundary, fillvalue, workspace_mb)


def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
    *,
    workspace_mb: float = 1024,
) -> Array:
    """Cross-correlate two 2-D arrays, as `scipy.signal.correlate2d` does.

    The parameters are those of `convolve2d`. Like SciPy's, it centres an even kernel one element
    further on than `correlate` does.

    >>> from convws.compat.scipy import correlate2d
    >>> correlate2d([[1, 2, 3, 4]], [[1, 10]], "same")
    array([[21, 32, 43,  4]])
    """
    arrays = np.asarray(in1), np.asarray(in2)
    return _two_axes("correlate2d", *arrays, mode, boundary, fillvalue, workspace_mb)


def _any_rank(
    name: str, in1: Array, in2: Array, mode: str, method: str, workspace_mb: float
) -> Array:
    workspace_mb, correlates = read_megabytes("workspace_mb", workspace_mb), name == "correlate"
    if not is_ours(in1, in2):
        return hand_to_scipy(name, in1, in2, mode, method)
    _check_ranks(in1, in2)
    if in1.ndim == 0:
        return in1 * (_conjugate(in2) if correlates else in2)
    region = _region(mode, in1.shape, in2.shape)
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f"Acceptable method flags are 'auto', 'direct', or 'fft'; got {method!r}")
    dtype = np.result_type(in1, in2).newbyteorder("=")
    if in1.size == 0 and mode == "same":
        return np.zeros(in1.shape, dtype)
    if in1.size == 0 or in2.size == 0:
        raise ValueError(f"in1 and in2 cannot be empty; got shapes {in1.shape} and {in2.shape}")

    how = Method(dtype, method == "direct", workspace_mb)
    if method == "auto" and dtype.kind == "f" and _may_be_direct(in1, in2, region):
        how = how.as_good_as_direct(min(in1.size, in2.size))
    in2 = np.flip(in2) if correlates else in2
    conjugates = correlates and in2.dtype.kind == "c"
    if in1.size >= in2.size:
        return convolve_finite(in1, in2, region, how, (False, conjugates))
    return convolve_finite(in2, in1, region, how, (conjugates, False))


def _may_be_direct(in1: Array, in2: Array, region: Region) -> bool:
    """Whether SciPy's "auto" may sum directly, so that its users see flat data stay flat."""
    smaller, larger = sorted((in1.size, in2.size))
    full = math.prod(n + k - 1 for n, k in zip(in1.shape, in2.shape))
    fixed, factor = _DIRECT_IN_SIGNALS if in1.ndim == 1 else _DIRECT_IN_IMAGES
    products = smaller * min(larger, math.prod(shape_of(region)))
    return products <= fixed + factor * full * math.log(full)


def _some_axes(
    name: str, in1: Array, in2: Array, mode: str, axes: Any, workspace_mb: float
) -> Array:
    workspace_mb = read_megabytes("workspace_mb", workspace_mb)
    _check_ranks(in1, in2)
    if in1.ndim == 0:
        return in1 * in2
    if in1.size == 0 or in2.size == 0:
        return np.array([])
    sizes, named = list(zip(in1.shape, in2.shape)), _read_axes(axes, in1.ndim)
    axes = [a for a in named if min(sizes[a]) > 1]
    if any(n != k and min(n, k) > 1 for a, (n, k) in enumerate(sizes) if a not in axes):
        raise ValueError(f"incompatible shapes for in1 and in2: {in1.shape} and {in2.shape}")

    if mode not in ("full", "same", "valid"):  # SciPy spells this one without a capital
        raise ValueError(f"acceptable mode flags are 'valid', 'same', or 'full'; got {mode!r}")
    first, second = (tuple(array.shape[a] for a in axes) for array in (in1, in2))
    spans = _region(mode, first, second)
    # SciPy's "same" crops even the axes that are only broadcast, which drops whole filters.
    same = tuple(n if a in named else max(n, k) for a, (n, k) in enumerate(sizes))
    if not is_ours(in1, in2):
        return hand_to_scipy(name, np.broadcast_to(in1, same), in2, mode, named)
    others = (
        range((k - 1) // 2, (k + 1) // 2) if mode == "same" and n == 1 else range(max(n, k))
        for n, k in zip(same, in2.shape)
    )
    region = tuple(dict(zip(axes, spans)).get(a, other) for a, other in enumerate(others))
    if not axes:
        return np.ascontiguousarray((in1 * in2)[slices(region)])
    dtypes = (x.dtype if x.dtype.kind in "fc" else float for x in (in1, in2))
    how = Method(np.result_type(*dtypes, np.float32), False, workspace_mb, precision="fast")
    return convolve_along(in1, in2, region, axes, how)


def _check_ranks(in1: Array, in2: Array) -> None:
    if in1.ndim != in2.ndim:
        raise ValueError(
            f"in1 and in2 should have the same dimensionality; got {in1.shape} and {in2.shape}"
        )


def _read_axes(axes: Any, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    try:
        given = [operator.index(axis) for axis in (axes if np.iterable(axes) else [axes])]
    except TypeError:
        raise ValueError(f"axes must be a scalar or iterable of integers; got {axes!r}") from None
    if not given:
        raise ValueError("when provided, axes cannot be empty")
    if not all(-rank <= axis < rank for axis in given):
        raise ValueError(f"axes exceeds dimensionality of input; got {axes!r} for {rank} axes")
    if len({axis % rank for axis in given}) < len(given):
        raise ValueError(f"all axes must be unique; got {axes!r}")
    return sorted(axis % rank for axis in given)


def _two_axes(
    name: str,
    in1: Array,
    in2: Array,
    mode: str,
    boundary: str,
    fillvalue: Any,
    workspace_mb: float,
) -> Array:
    workspace_mb, correlates = read_megabytes("workspace_mb", workspace_mb), name == "correlate2d"
    if not is_ours(in1, in2):
        return hand_to_scipy(name, in1, in2, mode, boundary, fillvalue)
    if not in1.ndim == in2.ndim == 2:
        raise ValueError(f"{name} inputs must both be 2-D arrays; got {in1.shape} and {in2.shape}")
    region = _region(mode, in1.shape, in2.shape, rounds_up=correlates)
    if not isinstance(boundary, str) or boundary not in _BOUNDARIES:
        raise ValueError(
            "Acceptable boundary flags are 'fill', 'circular' (or 'wrap'), and 'symmetric' "
            f"(or 'symm'); got {boundary!r}"
        )
    dtype, padding_mode = np.result_type(in1, in2).newbyteorder("="), _BOUNDARIES[boundary]
    if dtype in (np.bool_, np.float16):
        raise ValueError(f"convolve2d not available for this type ({dtype}); use convolve")
    fill = _read_fill(fillvalue, dtype) if padding_mode == "zeros" else 0

    # SciPy conjugates after it swaps: so always the kernel, even where that is `in1`.
    swaps = mode == "valid" and not all(map(operator.ge, in1.shape, in2.shape))
    in2 = np.flip(in2) if correlates else in2
    image, kernel = (in2, in1) if swaps else (in1, in2)
    kernel = _conjugate(kernel) if correlates else kernel
    how = Method(dtype, True, workspace_mb, padding_mode)
    return convolve_extended(image, kernel, region, how, fill)


def _region(mode: str, first: Shape, second: Shape, rounds_up: bool = False) -> Region:
    """The part of the full result that `mode` names."""
    sizes = list(zip(first, second))
    if mode == "full":
        return tuple(range(n + k - 1) for n, k in sizes)
    if mode == "same":
        return tuple(range(start := (k - 1 + rounds_up) // 2, start + n) for n, k in sizes)
    if mode != "valid":
        raise ValueError(f"Acceptable mode flags are 'valid', 'same', or 'full'; got {mode!r}")
    if any(n < k for n, k in sizes) and any(n > k for n, k in sizes):
        raise ValueError(
            "For 'valid' mode, one must be at least as large as the other in every dimension; "
            f"got shapes {first} and {second}"
        )
    return tuple(range(min(pair) - 1, max(pair)) for pair in sizes)


def _read_fill(fillvalue: Any, dtype: DType) -> Any:
    try:
        fill = np.asarray(fillvalue, dtype)
    except (OverflowError, TypeError, ValueError):
        raise ValueError(
            f"could not cast `fillvalue` directly to the output type {dtype}; got {fillvalue!r}"
        ) from None
    if fill.size != 1:
        raise ValueError(
            f"`fillvalue` must be scalar or an array with one element; got shape {fill.shape}"
        )
    return fill.reshape(())


def _conjugate(array: Array) -> Array:
    return array.conj() if array.dtype.kind == "c" else array
