"""Filters by given weights, by Gaussians and by boxes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convws._core.filters import Terms
from convws._core.progress import Progress
from convws.compat._ndimage.arrays import apply, read_input
from convws.compat._ndimage.passes import (
    Axes,
    for_each,
    gaussian_passes,
    gaussian_weights,
    kernel_pass,
    line_pass,
    mean_pass,
    read_axes,
)


def correlate(
    input: Any,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Correlate an array with a kernel, as `scipy.ndimage.correlate` does.

    Parameters
    ----------
    input
        An array in memory or in a file. A Dask array gives a lazy result.
    weights
        With an axis for each of `axes`. Complex ones are conjugated.
    output
        A dtype, or an array in memory or in a file, which may be `input`. By default the result has
        the dtype of `input`; to an integer dtype it is truncated.
    mode
        What lies beyond the edges: "reflect", "mirror", "nearest", "wrap", or "constant" (`cval`).
    origin
        How far the kernel is moved from its centre, on each axis.
    axes
        Those to filter; by default, all.
    workspace_mb
        The ceiling on scratch memory, in MiB. One that is too small for any tile is enlarged.
    progress
        A function of `(done, total)` to call as the work goes on, or True for a bar.

    Examples
    --------
    >>> from convws.compat.ndimage import correlate
    >>> correlate([[1, 2, 3], [4, 5, 6]], [[1, 10]], mode="constant")
    array([[10, 21, 32],
           [40, 54, 65]])
    """
    x = read_input(input)
    each = kernel_pass(x, np.conj(weights), axes, mode, cval, origin, flips=False)
    return apply(Terms(((each,),)), x, output, workspace_mb, progress)


def convolve(
    input: Any,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Convolve an array with a kernel, as `scipy.ndimage.convolve` does. See `correlate`.

    >>> from convws.compat.ndimage import convolve
    >>> convolve([[1, 2, 3]], [[1, 10]], mode="wrap")
    array([[12, 23, 31]])
    """
    x = read_input(input)
    each = kernel_pass(x, np.asarray(weights), axes, mode, cval, origin, flips=True)
    return apply(Terms(((each,),)), x, output, workspace_mb, progress)


def correlate1d(
    input: Any,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Correlate along one axis, as `scipy.ndimage.correlate1d` does. See `correlate`.

    >>> from convws.compat.ndimage import correlate1d
    >>> correlate1d([1, 4, 9, 16], [-1, 0, 1], mode="nearest")
    array([ 3,  8, 12,  7])
    """
    x = read_input(input)
    each = line_pass(x, np.conj(weights), axis, mode, cval, origin)
    return apply(Terms(((each,),)), x, output, workspace_mb, progress)


def convolve1d(
    input: Any,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Convolve along one axis, as `scipy.ndimage.convolve1d` does. See `correlate`.

    >>> from convws.compat.ndimage import convolve1d
    >>> convolve1d([1, 4, 9, 16], [-1, 0, 1], mode="nearest")
    array([ -3,  -8, -12,  -7])
    """
    x = read_input(input)
    each = line_pass(x, np.asarray(weights), axis, mode, cval, origin, flips=True)
    return apply(Terms(((each,),)), x, output, workspace_mb, progress)


def gaussian_filter(
    input: Any,
    sigma: float | Sequence[float],
    order: int | Sequence[int] = 0,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: Axes = None,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Filter with a Gaussian or its derivatives, as `scipy.ndimage.gaussian_filter` does.

    Parameters
    ----------
    sigma, order
        The standard deviation, and which derivative to take.
    truncate, radius
        The kernel reaches `radius` elements either way, or else `truncate` standard deviations.

    These, but for `truncate`, and `mode` take a value for each of `axes`. The others are as for
    `correlate`.

    Examples
    --------
    >>> from convws.compat.ndimage import gaussian_filter
    >>> gaussian_filter([[0, 0, 100, 0, 0]], sigma=(0, 1))
    array([[ 5, 24, 39, 24,  5]])
    """
    x = read_input(input)
    axes = read_axes(axes, len(x.shape))
    passes = gaussian_passes(x, axes, sigma, order, mode, cval, truncate, radius)
    return apply(Terms((passes,)), x, output, workspace_mb, progress)


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Filter one axis, as `scipy.ndimage.gaussian_filter1d` does. See `gaussian_filter`.

    >>> from convws.compat.ndimage import gaussian_filter1d
    >>> gaussian_filter1d([0, 0, 100, 0, 0], sigma=1, order=1)
    array([  9,  24,   0, -24,  -9])
    """
    x = read_input(input)
    each = line_pass(x, gaussian_weights(sigma, order, truncate, radius), axis, mode, cval, 0)
    return apply(Terms(((each,),)), x, output, workspace_mb, progress)


def uniform_filter(
    input: Any,
    size: int | Sequence[int] = 3,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Take the mean over boxes of `size`, as `scipy.ndimage.uniform_filter` does.

    `size`, `mode` and `origin` take a value for each of `axes`. The others are as for `correlate`.
    Unlike in SciPy, a NaN reaches only the boxes that it is in.

    >>> from convws.compat.ndimage import uniform_filter
    >>> uniform_filter([np.nan, 2.0, 4.0, 6.0], size=2)
    array([nan, nan,  3.,  5.])
    """
    x = read_input(input)
    axes = read_axes(axes, len(x.shape))
    passes = tuple(
        mean_pass(x, length, axis, edge, cval, shift)
        for axis, length, shift, edge in for_each(axes, size, origin, mode)
        if length > 1
    )
    return apply(Terms((passes,)), x, output, workspace_mb, progress)


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Take means along one axis, as `scipy.ndimage.uniform_filter1d` does. See `uniform_filter`.

    >>> from convws.compat.ndimage import uniform_filter1d
    >>> uniform_filter1d([2, 8, 0, 4, 1], size=3)
    array([4, 3, 4, 1, 2])
    """
    x = read_input(input)
    if operator.index(size) < 1:
        raise RuntimeError(f"incorrect filter size: it must be at least 1, got {size}")
    each = mean_pass(x, size, axis, mode, cval, origin)
    return apply(Terms(((each,),)), x, output, workspace_mb, progress)
