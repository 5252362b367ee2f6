"""SciPy's conventions for axes, modes, origins and kernels, which turn a call into passes."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from convws._core.arrays import Array, real_parts
from convws._core.filters import Pass
from convws.compat._ndimage.arrays import apply, read_input

Axes = int | Sequence[int] | None

_MODES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "replicate",
    "wrap": "circular",
    "grid-wrap": "circular",
    "constant": "zeros",
    "grid-constant": "zeros",
}
_LEAST_SIGMA = 1e-15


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

    Examples
    --------
    >>> from convws.compat.ndimage import correlate
    >>> correlate([[1, 2, 3], [4, 5, 6]], [[1, 10]], mode="constant")
    array([[10, 21, 32],
           [40, 54, 65]])
    """
    x = read_input(input)
    each = _kernel_pass(x, np.conj(weights), axes, mode, cval, origin, flips=False)
    return apply((each,), x, output, workspace_mb)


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
) -> Any:
    """Convolve an array with a kernel, as `scipy.ndimage.convolve` does. See `correlate`.

    >>> from convws.compat.ndimage import convolve
    >>> convolve([[1, 2, 3]], [[1, 10]], mode="wrap")
    array([[12, 23, 31]])
    """
    x = read_input(input)
    each = _kernel_pass(x, np.asarray(weights), axes, mode, cval, origin, flips=True)
    return apply((each,), x, output, workspace_mb)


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
) -> Any:
    """Correlate along one axis, as `scipy.ndimage.correlate1d` does. See `correlate`.

    >>> from convws.compat.ndimage import correlate1d
    >>> correlate1d([1, 4, 9, 16], [-1, 0, 1], mode="nearest")
    array([ 3,  8, 12,  7])
    """
    x = read_input(input)
    each = _line_pass(x, np.conj(weights), axis, mode, cval, origin)
    return apply((each,), x, output, workspace_mb)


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
) -> Any:
    """Convolve along one axis, as `scipy.ndimage.convolve1d` does. See `correlate`.

    >>> from convws.compat.ndimage import convolve1d
    >>> convolve1d([1, 4, 9, 16], [-1, 0, 1], mode="nearest")
    array([ -3,  -8, -12,  -7])
    """
    x = read_input(input)
    each = _line_pass(x, np.asarray(weights), axis, mode, cval, origin, flips=True)
    return apply((each,), x, output, workspace_mb)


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
    axes = _read_axes(axes, len(x.shape))
    passes = tuple(
        _line_pass(x, _gaussian(width, derivative, truncate, reach), axis, edge, cval, 0)
        for axis, width, derivative, edge, reach in _for_each(axes, sigma, order, mode, radius)
        if width > _LEAST_SIGMA
    )
    return apply(passes, x, output, workspace_mb)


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
) -> Any:
    """Filter one axis, as `scipy.ndimage.gaussian_filter1d` does. See `gaussian_filter`.

    >>> from convws.compat.ndimage import gaussian_filter1d
    >>> gaussian_filter1d([0, 0, 100, 0, 0], sigma=1, order=1)
    array([  9,  24,   0, -24,  -9])
    """
    x = read_input(input)
    each = _line_pass(x, _gaussian(sigma, order, truncate, radius), axis, mode, cval, 0)
    return apply((each,), x, output, workspace_mb)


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
) -> Any:
    """Take the mean over boxes of `size`, as `scipy.ndimage.uniform_filter` does.

    `size`, `mode` and `origin` take a value for each of `axes`. The others are as for `correlate`.
    Unlike in SciPy, a NaN reaches only the boxes that it is in.

    >>> from convws.compat.ndimage import uniform_filter
    >>> uniform_filter([np.nan, 2.0, 4.0, 6.0], size=2)
    array([nan, nan,  3.,  5.])
    """
    x = read_input(input)
    axes = _read_axes(axes, len(x.shape))
    passes = tuple(
        _pass(x, {axis: (int(length), _before(int(length), shift))}, edge, _fill(x, cval), None)
        for axis, length, shift, edge in _for_each(axes, size, origin, mode)
        if length > 1
    )
    return apply(passes, x, output, workspace_mb)


def _gaussian(sigma: float, order: int, truncate: float, radius: Any) -> Array:
    """Return weights to correlate with."""
    radius = int(truncate * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(radius, numbers.Integral) or radius < 0:
        raise ValueError(f"Radius must be a nonnegative integer; got {radius!r}")
    if order < 0:
        raise ValueError(f"order must be non-negative; got {order}")
    places = np.arange(-int(radius), int(radius) + 1)
    bell: Array = np.exp(-0.5 / (sigma * sigma) * places**2)
    bell /= bell.sum()
    # Each derivative is a polynomial p times the bell, and the next has p' - p * x / sigma**2.
    # Evaluating it by matrix products rounds as SciPy does, which shows where the weights cancel.
    step = np.diag(np.arange(1, order + 1), 1) - np.eye(order + 1, k=-1) / (sigma * sigma)
    polynomial = np.eye(order + 1)[0]
    for _ in range(order):
        polynomial = step @ polynomial
    weights: Array = np.vander(places.astype(float), order + 1, increasing=True) @ polynomial * bell
    return weights[::-1]


def _line_pass(
    x: Any, weights: Array, axis: int, mode: Any, cval: Any, origin: Any, flips: bool = False
) -> Pass:
    fill = _fill(x, cval, weights)
    if weights.ndim != 1 or not weights.size:
        raise RuntimeError(f"no filter weights given: they must be 1-D, got shape {weights.shape}")
    taps = len(weights), _before(len(weights), origin, flips)
    spans = {normalize_axis_index(axis, len(x.shape)): taps}
    return _pass(x, spans, mode, fill, weights[::-1] if flips else weights)


def _kernel_pass(
    x: Any, weights: Array, axes: Axes, mode: Any, cval: Any, origin: Any, flips: bool
) -> Pass:
    axes, fill = _read_axes(axes, rank := len(x.shape)), _fill(x, cval, weights)
    if weights.ndim != len(axes) or not weights.size:
        raise RuntimeError(
            f"weights.ndim ({np.count_nonzero(weights.shape)}) must match len(axes) ({len(axes)}); "
            f"got weights of shape {weights.shape}"
        )
    if not isinstance(mode, str) and np.iterable(mode):
        raise RuntimeError("A sequence of modes is not supported")
    # SciPy lays the kernel out in the array's order, and its origins too if all axes are named.
    origins = dict(_for_each(axes if len(axes) < rank else range(rank), origin))
    spans = {a: (n, _before(n, origins[a], flips)) for a, n in zip(sorted(axes), weights.shape)}
    each = _pass(x, spans, mode, fill, np.flip(weights) if flips else weights)
    return each._replace(is_line=False)


def _pass(
    x: Any, spans: dict[int, tuple[int, int]], mode: Any, fill: complex, weights: Array | None
) -> Pass:
    """`spans` has the taps of each filtered axis, and how many lie before the output."""
    if not isinstance(mode, str) or mode not in _MODES:
        raise RuntimeError(f"boundary mode not supported: {mode!r} is none of {', '.join(_MODES)}")
    axes = [spans.get(axis, (1, 0)) for axis in range(len(x.shape))]
    parts = () if weights is None else real_parts(np.asarray(weights))
    return Pass(
        kernel=tuple(taps for taps, _ in axes),
        before=tuple(before for _, before in axes),
        mode=_MODES[mode],
        fill=fill,
        weights=tuple(part.astype(float).tobytes() for part in parts),
    )


def _fill(x: Any, cval: Any, weights: Array | None = None) -> complex:
    if np.ndim(cval) or np.asarray(cval).dtype.kind not in "biufc":
        raise TypeError(f"cval must be a number, got {cval!r}")
    if np.iscomplexobj(cval) and x.dtype.kind != "c":
        error = ValueError if np.iscomplexobj(weights) else TypeError  # type: ignore[arg-type]
        raise error("Cannot provide a complex-valued cval when the input is real.")
    return complex(cval)


def _before(taps: int, origin: Any, flips: bool = False) -> int:
    before = taps // 2 + operator.index(origin)
    if not 0 <= before < taps:
        raise ValueError(
            f"Invalid origin; for {taps} taps it must satisfy "
            f"{-(taps // 2)} <= origin <= {(taps - 1) // 2}, got {origin}"
        )
    return taps - 1 - before if flips else before


def _read_axes(axes: Any, rank: int) -> Sequence[int]:
    if axes is None:
        return range(rank)
    listed: Any = [axes] if np.isscalar(axes) else axes
    if not np.iterable(listed):
        raise ValueError(f"axes must be an integer, iterable of integers, or None; got {axes!r}")
    given = [operator.index(axis) for axis in listed]
    for axis in given:
        if not -rank <= axis < rank:
            raise ValueError(f"specified axis: {axis} is out of range for {rank} axes")
    if len({axis % rank for axis in given}) < len(given):
        raise ValueError(f"axes must be unique; got {given}")
    return [axis % rank for axis in given]


def _for_each(axes: Sequence[int], *arguments: Any) -> list[Any]:
    """Return each axis with its value of each argument."""
    columns = [
        list(each) if np.iterable(each) and not isinstance(each, str) else [each] * len(axes)
        for each in arguments
    ]
    for column in columns:
        if len(column) != len(axes):
            raise RuntimeError(
                "sequence argument must have length equal to input rank; "
                f"got {column} for {len(axes)} axes"
            )
    return list(zip(axes, *columns))
