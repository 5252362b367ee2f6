"""Random calls to the ndimage drop-ins, against SciPy: `python fuzz_filters.py SEED COUNT`."""

import sys

import numpy as np
import scipy.ndimage

from convws.compat import ndimage

MODES = ("reflect", "mirror", "nearest", "wrap", "constant")
DTYPES = ("f4", "f8", "u2")
MORE_DTYPES = (*DTYPES, "u1", "i2", ">i4", "u8", ">f4", "c8", "c16")
PLAIN = "convolve convolve1d correlate correlate1d gaussian_filter gaussian_filter1d uniform_filter"
OTHERS = " ".join(sorted({*ndimage.__all__} - {*PLAIN.split()}))


class Sliced:
    """An array that can only be sliced, as if it were in a file."""

    def __init__(self, array, chunks):
        self.array, self.chunks, self.shape, self.dtype = array, chunks, array.shape, array.dtype

    def __getitem__(self, index):
        return self.array[index].copy()

    def __setitem__(self, index, values):
        self.array[index] = values


def draw_array(rng, dtypes):
    rank = rng.integers(1, 5)
    most = int(rng.choice([300, 20_000, 200_000]) ** (1 / rank))
    shape = [int(rng.choice([1, 3, most // 2 + 1, most, 2 * most])) for _ in range(rank)]
    dtype, order = np.dtype(rng.choice(dtypes)), rng.permutation(rank)
    values = rng.uniform(0, 200, shape) + (
        1j * rng.uniform(0, 9, shape) if dtype.kind == "c" else 0
    )
    if rng.random() < 0.3:  # flat regions, where the last bit of a sum shows
        values = np.where(np.indices(shape)[0] < shape[0] // 2, 100, values.flat[0])
    x = values.astype(dtype)
    return [x, x, x.transpose(order), x[..., ::-1], x[::2]][rng.integers(5)]


def draw_call(rng, x, names):
    """SciPy's N-D kernels go wrong where they are much wider than the array, so those are not."""
    name = rng.choice(names.split())
    axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist()
    modes, cval = rng.choice(MODES, len(axes)).tolist(), rng.choice([0, 7.5])

    def origins(sizes):
        return [int(rng.integers(n)) - n // 2 for n in sizes]

    def weights(shape):
        w = rng.uniform(rng.choice([-1, 0]), 1, shape) / np.prod(shape)
        w = [w, w + np.flip(w), w - np.flip(w), w * (rng.random(shape) < 0.5)][rng.integers(4)]
        return w * (1 + 2j) if x.dtype.kind == "c" and rng.random() < 0.5 else w

    if name == "gaussian_filter":
        sigma = rng.choice([0, 0.6, 2, 7], len(axes)).tolist()
        order = rng.choice([0, 0, 1, 2], len(axes)).tolist() if x.dtype.kind != "u" else 0
        return name, {"sigma": sigma, "order": order, "axes": axes, "mode": modes, "cval": cval}
    if name == "uniform_filter":
        size = rng.choice([1, 2, 5, 17, 50, 211], len(axes)).tolist()
        keywords = {"size": size, "origin": origins(size), "axes": axes, "mode": modes}
        return name, keywords | {"cval": cval}
    if name == "laplace":
        return name, {"axes": axes, "mode": modes, "cval": cval}
    if name in ("gaussian_laplace", "gaussian_gradient_magnitude"):
        sigma = rng.choice([0, 0.6, 2], len(axes) if "laplace" in name else x.ndim).tolist()
        reach = [{}, {"truncate": 2}, {"radius": 5}][rng.integers(3)]
        return name, {"sigma": sigma, "axes": axes, "mode": modes, "cval": cval, **reach}
    if name in ("sobel", "prewitt"):
        return name, {"axis": axes[0], "mode": rng.choice(MODES, x.ndim).tolist(), "cval": cval}
    keywords = {"mode": modes[0], "cval": cval}
    if name == "uniform_filter1d":
        size = int(rng.choice([1, 2, 5, 50]))
        return name, keywords | {"size": size, "origin": origins([size])[0], "axis": axes[0]}
    if name == "gaussian_filter1d":
        return name, keywords | {"sigma": rng.uniform(0.3, 9), "axis": axes[0]}
    if name.endswith("1d"):
        size = int(rng.choice([1, 2, 3, 8, 41]))
        line = {"weights": weights(size), "origin": origins([size])[0], "axis": axes[0]}
        return name, keywords | line
    size = [min(int(rng.integers(1, 6)), x.shape[axis]) for axis in sorted(axes)]
    return name, keywords | {
        "weights": weights(size),
        "origin": origins(size),
        "axes": sorted(axes),
    }


def check(seed, dtypes=DTYPES, names=PLAIN):
    rng = np.random.default_rng(seed)
    x = draw_array(rng, dtypes)
    name, keywords = draw_call(rng, x, names)
    expected = getattr(scipy.ndimage, name)(x.copy(), **keywords)

    is_in_place, is_in_file = rng.random(2) < 0.4
    source, y = x, x if is_in_place else np.full_like(expected, 99, order=rng.choice(["C", "F"]))
    target = y
    if is_in_file:
        source = Sliced(x, tuple(int(rng.integers(1, 20)) for _ in x.shape))
        target = source if is_in_place else Sliced(y, None) if rng.random() < 0.5 else y
    budget = rng.choice([0, 0.2, 1024])
    getattr(ndimage, name)(source, output=target, workspace_mb=budget, **keywords)

    message = f"seed {seed}: {name} of {x.shape} {x.dtype}, {keywords}"
    is_exact = x.dtype.kind in "iu" or "uniform" not in name  # SciPy's is a running sum
    tolerance = 0 if is_exact else np.finfo(x.dtype).eps * (102_000 if x.real.itemsize > 4 else 400)
    np.testing.assert_allclose(y, expected, rtol=0, atol=tolerance, err_msg=message)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        check(seed, MORE_DTYPES, f"{PLAIN} {OTHERS}")
