"""Edge filters, and those that combine a derivative along each axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convws._core.filters import Passes, Terms
from convws._core.progress import Progress
from convws.compat._ndimage.arrays import apply, read_input
from convws.compat._ndimage.passes import Axes, for_each, gaussian_passes, line_pass, read_axes


def sobel(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Take differences along `axis` and smooth along the others, as `scipy.ndimage.sobel` does.

    `mode` takes a value for each axis. The others are as for `correlate`.

    >>> from convws.compat.ndimage import sobel
    >>> sobel([[0, 0, 1, 1]])
    array([[0, 4, 4, 0]])
    """
    x = read_input(input)
    return apply(_edges(x, axis, [1, 2, 1], mode, cval), x, output, workspace_mb, progress)


def prewitt(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Take differences along `axis` and smooth along the others, as `scipy.ndimage.prewitt` does.

    `mode` takes a value for each axis. The others are as for `correlate`.

    >>> from convws.compat.ndimage import prewitt
    >>> prewitt([[0, 0, 1, 1]])
    array([[0, 3, 3, 0]])
    """
    x = read_input(input)
    return apply(_edges(x, axis, [1, 1, 1], mode, cval), x, output, workspace_mb, progress)


def laplace(
    input: Any,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Add up the second differences along `axes`, as `scipy.ndimage.laplace` does.

    `mode` takes a value for each of `axes`. The others are as for `correlate`.

    >>> from convws.compat.ndimage import laplace
    >>> laplace([[0, 0, 0], [0, 1, 0]], mode="constant")
    array([[ 0,  1,  0],
           [ 1, -4,  1]])
    """
    x = read_input(input)
    modes = for_each(read_axes(axes, len(x.shape)), mode)
    each = tuple((line_pass(x, np.array([1, -2, 1]), a, edge, cval, 0),) for a, edge in modes)
    return apply(Terms(each), x, output, workspace_mb, progress)


def gaussian_laplace(
    input: Any,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: int | Sequence[int | None] | None = None,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Add up a Gaussian's second derivatives, as `scipy.ndimage.gaussian_laplace` does.

    See `gaussian_filter`. Each derivative uses its own axis's `mode` on all axes.

    >>> from convws.compat.ndimage import gaussian_laplace
    >>> gaussian_laplace([0, 0, 100, 0, 0], sigma=1)
    array([ 19,   0, -39,   0,  19])
    """
    x = read_input(input)
    axes = read_axes(axes, rank := len(x.shape))
    if len(axes) < rank:
        widths = dict(for_each(axes, sigma))
        sigma = [widths.get(axis, 0) for axis in range(rank)]
    terms = Terms(_derivatives(x, axes, 2, sigma, mode, cval, truncate, radius))
    return apply(terms, x, output, workspace_mb, progress)


def gaussian_gradient_magnitude(
    input: Any,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: int | Sequence[int | None] | None = None,
    workspace_mb: float = 1024,
    progress: Progress = None,
) -> Any:
    """Return the length of the smoothed gradient, as the function in `scipy.ndimage` does.

    See `gaussian_laplace`. Give integers a float `output`, or their squares may wrap, as in SciPy.

    >>> from convws.compat.ndimage import gaussian_gradient_magnitude
    >>> gaussian_gradient_magnitude([0, 0, 100, 0, 0], sigma=1, output=float).round()
    array([ 9., 24.,  0., 24.,  9.])
    """
    x = read_input(input)
    axes = read_axes(axes, len(x.shape))  # unlike in `gaussian_laplace`, all others are smoothed
    terms = Terms(_derivatives(x, axes, 1, sigma, mode, cval, truncate, radius), bool(axes))
    return apply(terms, x, output, workspace_mb, progress)


def _edges(x: Any, axis: int, smoothing: list[int], mode: Any, cval: Any) -> Terms:
    axis = normalize_axis_index(axis, rank := len(x.shape))
    modes = dict(for_each(range(rank), mode))
    first = line_pass(x, np.array([-1, 0, 1]), axis, modes.pop(axis), cval, 0)
    others = (line_pass(x, np.array(smoothing), a, edge, cval, 0) for a, edge in modes.items())
    return Terms(((first, *others),))


def _derivatives(
    x: Any, axes: Sequence[int], order: int, sigma: Any, mode: Any, cval: Any, *reach: Any
) -> tuple[Passes, ...]:
    every = range(len(x.shape))
    return tuple(
        gaussian_passes(x, every, sigma, [order * (a == axis) for a in every], edge, cval, *reach)
        or (line_pass(x, np.ones(1), axis, edge, cval, 0),)  # a sigma of 0 leaves the input
        for axis, edge in for_each(axes, mode)
    )
