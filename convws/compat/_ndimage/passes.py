"""SciPy's conventions for axes, modes, origins and kernels, which turn a call into passes."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convws._core.arrays import Array, real_parts
from convws._core.filters import Pass, Passes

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


def gaussian_weights(sigma: float, order: int, truncate: float, radius: Any) -> Array:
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


def gaussian_passes(
    x: Any,
    axes: Sequence[int],
    sigma: Any,
    order: Any,
    mode: Any,
    cval: Any,
    truncate: float,
    radius: Any,
) -> Passes:
    return tuple(
        line_pass(x, gaussian_weights(width, derivative, truncate, reach), axis, edge, cval, 0)
        for axis, width, derivative, edge, reach in for_each(axes, sigma, order, mode, radius)
        if width > _LEAST_SIGMA
    )


def mean_pass(x: Any, size: Any, axis: int, mode: Any, cval: Any, origin: Any) -> Pass:
    spans = {normalize_axis_index(axis, len(x.shape)): (int(size), _before(int(size), origin))}
    return _pass(x, spans, mode, _fill(x, cval), None)


def line_pass(
    x: Any, weights: Array, axis: int, mode: Any, cval: Any, origin: Any, flips: bool = False
) -> Pass:
    fill = _fill(x, cval, weights)
    if weights.ndim != 1 or not weights.size:
        raise RuntimeError(f"no filter weights given: they must be 1-D, got shape {weights.shape}")
    taps = len(weights), _before(len(weights), origin, flips)
    spans = {normalize_axis_index(axis, len(x.shape)): taps}
    return _pass(x, spans, mode, fill, weights[::-1] if flips else weights)


def kernel_pass(
    x: Any, weights: Array, axes: Axes, mode: Any, cval: Any, origin: Any, flips: bool
) -> Pass:
    axes, fill = read_axes(axes, rank := len(x.shape)), _fill(x, cval, weights)
    if weights.ndim != len(axes) or not weights.size:
        raise RuntimeError(
            f"weights.ndim ({np.count_nonzero(weights.shape)}) must match len(axes) ({len(axes)}); "
            f"got weights of shape {weights.shape}"
        )
    if not isinstance(mode, str) and np.iterable(mode):
        raise RuntimeError("A sequence of modes is not supported")
    # SciPy lays the kernel out in the array's order, and its origins too if all axes are named.
    origins = dict(for_each(axes if len(axes) < rank else range(rank), origin))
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


def read_axes(axes: Any, rank: int) -> Sequence[int]:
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


def for_each(axes: Sequence[int], *arguments: Any) -> list[Any]:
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
