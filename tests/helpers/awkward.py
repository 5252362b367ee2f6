"""Data and kernels of the kinds that spoil a fast transform, and the bound that they must meet."""

import numpy as np

EXACT = {"algorithm": "implicit", "dtype": "float64"}
TOLERANCE = {"float32": 1e-3, "float64": 1e-10}


def _distance(rng, shape):
    """Return the distance from a random point of space, where a whole axis counts as 1."""
    axes = np.ogrid[tuple(slice(n) for n in shape[2:])]
    return np.sqrt(sum(((a - rng.integers(n)) / n) ** 2 for a, n in zip(axes, shape[2:])))


def _with(rng, x, share, value):
    """Set a share of the pixels, in one channel or in all."""
    shape = x.shape if rng.random() < 0.5 else (len(x), 1, *x.shape[2:])
    return np.where(rng.random(shape) < share, value, x)


def _fill(rng):
    return rng.choice([-9999.0, 1e9, 1e20, 9.96921e36])


DATA = {
    "noise": lambda rng, x: x,
    "offset": lambda rng, x: x + 100,
    "relu": lambda rng, x: np.maximum(x, 0),
    "tone": lambda rng, x: np.sin(np.arange(x.size) * rng.random()).reshape(x.shape),
    "sparse fill": lambda rng, x: _with(rng, x, 0.001, _fill(rng)),
    "dense fill": lambda rng, x: _with(rng, x, rng.choice([0.05, 0.5]), _fill(rng)),
    "masked region": lambda rng, x: np.where(_distance(rng, x.shape) < 0.3, _fill(rng), x),
    "stars": lambda rng, x: _with(rng, np.abs(x) * 1e-3, 0.002, 10 ** rng.uniform(-2, 6, x.shape)),
    "beads": lambda rng, x: _with(rng, 0 * x, 0.004, np.abs(x)),
    "decay": lambda rng, x: x * 10 ** (-rng.uniform(5, 25) * _distance(rng, x.shape)),
    "step": lambda rng, x: x * 10 ** (rng.uniform(1, 6) * (_distance(rng, x.shape) > 0.4)),
    "black background": lambda rng, x: np.abs(x) * (_distance(rng, x.shape) < 0.25),
    "heavy tails": lambda rng, x: np.exp(3 * x),
    "uneven channels": lambda rng, x: (x.T * 10 ** rng.uniform(-4, 4, x.T.shape[-2:])).T,
    "tiny": lambda rng, x: x * 1e-24,
    "nan": lambda rng, x: _with(rng, x, rng.choice([0.0005, 0.02]), np.nan),
    "nan region": lambda rng, x: np.where(_distance(rng, x.shape) < 0.2, np.nan, x),
    "infinity": lambda rng, x: _with(rng, x, 0.001, np.copysign(np.inf, x)),
}


def _bell(w, width):
    axes = np.ogrid[tuple(slice(n) for n in w.shape[2:])]
    return np.exp(-sum(((a - n // 2) / (width * n)) ** 2 for a, n in zip(axes, w.shape[2:])))


def _identity(rng, w):
    chosen = np.zeros((len(w), w[0].size))
    chosen[np.arange(len(w)), rng.integers(w[0].size, size=len(w))] = 1
    return chosen.reshape(w.shape)


KERNELS = {
    "noise": lambda rng, w: w,
    "mean": lambda rng, w: np.ones_like(w) / w[0].size,
    "positive": lambda rng, w: np.abs(w),
    "tiny tails": lambda rng, w: np.abs(w) * _bell(w, rng.uniform(0.1, 0.3)),
    "pruned": lambda rng, w: w * (rng.random(w.shape) < rng.choice([0.1, 0.5, 0.8])),
    "missing taps": lambda rng, w: np.abs(w) * (rng.random(w.shape[2:]) < 0.6),
    "shift": _identity,
}


def draw(kinds, name, rng, shape, dtype):
    return np.broadcast_to(kinds[name](rng, rng.normal(size=shape)), shape).astype(dtype)


def excess(found, exact, sizes, terms):
    """Return the largest error over what the manual allows.

    `sizes` are the outputs' sums of |w * x|, and `terms` the numbers of their products.
    """
    info, is_finite = np.finfo(found.dtype), np.isfinite(sizes)
    np.testing.assert_array_equal(found[~is_finite], exact[~is_finite])
    is_checked = is_finite & (sizes < info.max / 2)
    errors, sizes = np.abs(found[is_checked] - exact[is_checked]), sizes[is_checked]
    terms = np.broadcast_to(terms, found.shape)[is_checked]
    allowed = (TOLERANCE[found.dtype.name] + terms * info.eps) * sizes
    allowed += terms * float(info.smallest_subnormal) * (sizes > 0)
    with np.errstate(all="ignore"):
        return np.where(errors == 0, 0, errors / allowed).max(initial=0)
