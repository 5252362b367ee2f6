"""SciPy's conventions for resampling: lengths, dtypes, the filter's design, and errors."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from convws._args.settings import read_megabytes
from convws._core.arrays import Array
from convws._core.geometry import ceil_div
from convws._core.loading import load
from convws.compat._scipy.extension import MODES, read_extended
from convws.compat._scipy.handover import hand_to_scipy, is_ours
from convws.compat._scipy.polyphase import Rate, resample

_BACKGROUNDS: dict[str, Any] = {
    "maximum": np.max,
    "mean": np.mean,
    "median": np.median,
    "minimum": np.min,
}


def upfirdn(
    h: ArrayLike,
    x: ArrayLike,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: complex = 0,
    *,
    workspace_mb: float = 1024,
) -> Array:
    """Insert zeros, filter, and drop samples, as `scipy.signal.upfirdn` does.

    Parameters
    ----------
    h, x
        The filter and the signal. The result has their common dtype, and at least float32.
    up, down
        The rate is multiplied by `up` before filtering, and divided by `down` after.
    mode
        What lies beyond the ends of `axis`: "constant" (`cval`), "wrap", "edge", "smooth", "line",
        "symmetric", "reflect", "antisymmetric" or "antireflect".
    workspace_mb
        The ceiling on scratch memory, in MiB. A few copies of `h` are outside it.

    Examples
    --------
    >>> from convws.compat.scipy import upfirdn
    >>> upfirdn([0.5, 1, 0.5], [2, 4], up=2)
    array([1., 2., 3., 4., 2.])
    """
    h, x, up, down = np.asarray(h), np.asarray(x), int(up), int(down)
    if h.ndim != 1 or not h.size:
        raise ValueError(f"h must be 1-D with non-zero length; got shape {h.shape}")
    if up < 1 or down < 1:
        raise ValueError(f"Both up and down must be >= 1; got {up} and {down}")
    if (mode := mode.lower()) not in MODES:
        raise ValueError(f"Unknown mode: {mode!r} is none of {', '.join(MODES)}")
    if not _can_resample(h, x):
        return hand_to_scipy("upfirdn", h, x, up, down, axis, mode, cval)
    length = ceil_div((x.shape[normalize_axis_index(axis, x.ndim)] - 1) * up + len(h), down)
    return _resampled(h, x, Rate(up, down, 0), axis, max(length, 0), mode, cval, workspace_mb)


def resample_poly(
    x: ArrayLike,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: complex | None = None,
    *,
    workspace_mb: float = 1024,
) -> Array:
    """Change a signal's rate by `up / down`, as `scipy.signal.resample_poly` does.

    Parameters
    ----------
    window
        The low-pass filter's taps, or the window to design it with. Any but Kaiser's needs SciPy.
    padtype
        One of `upfirdn`'s modes, or the "mean", "median", "minimum" or "maximum" of each line.

    The others are as for `upfirdn`.

    Examples
    --------
    >>> from convws.compat.scipy import resample_poly
    >>> resample_poly(np.ones(44100, np.float32), 160, 147).shape
    (48000,)
    """
    x = np.asarray(x)
    for name, factor in (("up", up), ("down", down)):
        if factor != int(factor):
            raise ValueError(f"{name} must be an integer; got {factor!r}")
    if up < 1 or down < 1:
        raise ValueError(f"up and down must be >= 1; got {up} and {down}")
    if padtype not in (*_BACKGROUNDS, *MODES):
        raise ValueError(f"padtype must be one of: {', '.join((*_BACKGROUNDS, *MODES))}")
    if cval is not None and padtype != "constant":
        raise ValueError(f"cval has no effect when padtype is {padtype!r}")
    common = math.gcd(int(up), int(down))
    up, down = int(up) // common, int(down) // common
    if up == down:
        return x.copy()

    if isinstance(window, list) or (hasattr(window, "__array__") and not np.isscalar(window)):
        if (h := np.array(window)).ndim != 1 or not h.size:
            raise ValueError(f"window must be 1-D with non-zero length; got shape {h.shape}")
    else:
        h = _low_pass(max(up, down), window).astype(x.dtype if x.dtype.kind in "fc" else float)
    if not _can_resample(h, x):
        theirs = load("scipy.signal").resample_poly
        return np.asarray(theirs(x, up, down, axis, window, padtype, cval))
    length = ceil_div(x.shape[normalize_axis_index(axis, x.ndim)] * up, down)
    rate = Rate(up, down, offset=(len(h) - 1) // 2)
    return _resampled(h * up, x, rate, axis, length, padtype, cval or 0, workspace_mb)


def _can_resample(h: Array, x: Array) -> bool:
    """A tap that is not finite must not meet the padding."""
    return is_ours(h, x) and bool(np.isfinite(h).all())


_kaiser = functools.lru_cache(maxsize=8)(np.kaiser)  # which takes longer than a second of audio


def _low_pass(slower: int, window: Any) -> Array:
    """Return ten zero crossings either way of a windowed sinc, with a gain of 1."""
    taps = 20 * slower + 1
    if isinstance(window, tuple) and len(window) == 2 and window[0] == "kaiser":
        taper = _kaiser(taps, float(window[1]))
    else:
        taper = load("scipy.signal").get_window(window, taps, fftbins=False)
    h: Array = np.sinc((np.arange(taps) - taps // 2) / slower) * taper
    h /= h.sum()
    return h


def _resampled(
    h: Array, x: Array, rate: Rate, axis: int, length: int, mode: str, cval: Any, megabytes: float
) -> Array:
    megabytes = read_megabytes("workspace_mb", megabytes)
    background = None
    if mode in _BACKGROUNDS and x.size:
        background = np.moveaxis(_BACKGROUNDS[mode](x, axis, keepdims=True), axis, -1)
    dtype = np.result_type(h, x if background is None else background, np.float32)
    mode = "constant" if mode in _BACKGROUNDS or not x.size else mode
    if np.asarray(cval).dtype.kind not in "biufc":
        raise TypeError(f"cval must be a number, got {cval!r}")
    if np.iscomplexobj(cval) and dtype.kind != "c":
        raise TypeError(f"cval must be real, as the signal is; got {cval!r}")
    shape, lines = list(x.shape), np.moveaxis(x, axis, -1)
    shape[axis] = length

    def read(some: tuple[slice, ...], start: int, window: Array) -> None:
        read_extended(lines[some], start, window, mode, cval)
        if background is not None:
            window[..., max(-start, 0) : max(lines.shape[-1] - start, 0)] -= background[some]

    h = h.astype(dtype)
    results = np.moveaxis(y := np.empty(shape, dtype), axis, -1)
    resample(h if h.imag.any() else h.real, rate, read, results, megabytes)
    if background is not None:
        results += background
    return y
