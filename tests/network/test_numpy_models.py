"""NumPy's operations and the ndimage filters on a stand-in, against themselves on arrays."""

import numpy as np
import pytest
from scipy import ndimage as scipy_ndimage

import convws
from convws import nn
from convws.compat import ndimage

SHAPE = (6, 37, 50)
MODELS = {
    "powers": lambda x: x**2 + abs(x) ** 0.5 + 2**x + abs(x) ** 1.7 + np.square(x) + x**-2,
    "logs": lambda x: np.exp(x) + np.log(abs(x)) + np.log1p(x * x) + np.sqrt(np.abs(x)),
    "waves": lambda x: np.sin(x * 9) + np.cos(x * 7) * np.tanh(x),
    "extremes": lambda x: np.hypot(x, x[::-1]) + np.maximum(x, 0.1) + np.minimum(x[0], x),
    "roundings": lambda x: np.floor(x * 4) + np.rint(x * 8),
    "logic": lambda x: (x > 0) & ~(x >= 1) | (x <= -1) ^ (x < x[0]) | (x == x[1]) & (x != 0),
    "where": lambda x: np.where(np.isnan(np.where(x > 1, np.nan, x)), -1, x),
    "where of numbers": lambda x: np.where(x > 0, 1, 2),
    "bytes": lambda x: np.rint(np.clip(x * 64, 0, 255)).astype("uint8"),
    "truncation": lambda x: (x * 16).astype("int16"),
    "bytes wrap": lambda x: (abs(x) * 32).astype("uint8") * 5 + 200 > 100,
    "integer division": lambda x: (x * 16).astype("int32") / 3,
    "truth": lambda x: np.floor(x).astype(bool).astype("float32"),
    "float64": lambda x: x.astype("float64").sum(1),
    "standardise": lambda x: (x - x.mean()) / x.std(),
    "by plane": lambda x: (x - x.mean((1, 2), keepdims=True)) / x.std(axis=(1, 2), keepdims=True),
    "by line": lambda x: x.std(0) + np.mean(x, 0) + x.sum(-1, keepdims=True)[0],
    "range": lambda x: (x - x.min()) / (x.max() - x.min()),
    "projections": lambda x: x.max(0) + np.min(x, axis=(0, 1)),
    "scalar": lambda x: (x * x).sum(),
    "count": lambda x: (x > 0).sum((1, 2)) + (x > 1).sum(),
    "labels": lambda x: x.argmax(0).astype("uint8"),
    "ties": lambda x: np.floor(x).argmax(-1) + np.floor(x).argmin(1, keepdims=True)[..., 0],
    "flat place": lambda x: x.argmax(),
    "one label": lambda x: x.argmax(0) == 2,
    "axes": lambda x: np.moveaxis(x.transpose(2, 0, 1), 0, 1)[None, ..., 3].T,
    "joins": lambda x: np.stack([x[0], x[1] > 0], -1).sum(-1) + np.concatenate([x[2], x[3]])[::2],
    "computed bounds": lambda x: nn.clip(x, x.mean()) + np.clip(np.ones(50, "f"), x, None),
    "no copy": lambda x: add_one_unless_copied(x * 2),
    "no axes": lambda x: ndimage.laplace(x, axes=()),
    "batch": lambda x: x[1:] - x[:-1],
    "layer norm": lambda x: nn.layer_norm(x, np.arange(37), np.ones(37)) + nn.layer_norm(x, axis=2),
}


def add_one_unless_copied(x):
    same, other = x.astype(x.dtype, copy=False), x.astype(x.dtype)
    same += 1
    other += 10
    return x


def noise(shape=SHAPE):
    return np.random.default_rng(0).standard_normal(shape, "f")


def assert_alike(found, wanted):
    wanted = np.asarray(wanted)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=2e-5, strict=True)
    else:
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_means_what_numpy_does(name):
    model, x = MODELS[name], noise()
    for workspace_mb in (1024, 0.02):
        assert_alike(convws.Network(model, workspace_mb=workspace_mb)(x), model(x))


SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -2.5,
    3,
    1e-40,
    1e-20,
    88.7,
    -103,
    5e3,
    1e7,
    3e38,
    np.inf,
    -np.inf,
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", [np.exp, np.log, np.log1p, np.sin, np.cos, np.sqrt, np.rint])
def test_elementary_functions_at_every_scale(function, dtype):
    rng, most = np.random.default_rng(0), np.finfo(dtype).maxexp - 3
    spread = noise(4000) * 2.0 ** rng.integers(-most - 20, most, 4000)
    x = np.concatenate([spread, noise(4000) * 30, SPECIAL, [np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        wanted = function(x.astype(float)).astype(dtype)
    eps, found = np.finfo(dtype).eps, convws.Network(lambda x: function(x), dtype=dtype)(x)
    floor = eps if function in (np.sin, np.cos) else 2 * np.finfo(dtype).smallest_subnormal
    np.testing.assert_allclose(found, wanted, rtol=4 * eps, atol=floor)


@pytest.mark.parametrize("function", [np.power, np.hypot, np.maximum, np.less_equal, np.not_equal])
def test_special_values_of_two_operands(function):
    a = np.array([*SPECIAL, np.nan], "f")
    a, b = a[:, None], a[None]
    with np.errstate(all="ignore"):
        wanted = function(a, b)
    found = convws.Network(lambda a, b: function(a, b))((a, b))
    np.testing.assert_allclose(found, wanted, rtol=3e-7, atol=3e-45, strict=True)


def test_a_quotient_that_is_rounded_is_exact():
    x = np.arange(1, 200, dtype="f")
    for divisor in (41, 47, 55, 61):
        assert_alike(convws.Network(lambda x: np.floor(x / divisor))(x), np.floor(x / divisor))  # noqa: B023


def test_a_nan_is_every_extreme():
    x = noise((5, 9000))
    x[1, 7], x[1, 8000], x[3, 8999] = np.nan, np.nan, np.nan
    for axis in (0, 1):

        def model(x, axis=axis):
            return x.max(axis), x.min(axis), x.argmax(axis), x.argmin(axis)

        for found, wanted in zip(convws.Network(model)(x), model(x), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_the_input_is_converted_to_the_networks_dtype():
    x = np.arange(250, dtype="uint8").reshape(10, 25)
    assert_alike(convws.Network(lambda x: x * 2 - x.max())(x), x.astype("f") * 2 - 249)


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
def test_filters(mode):
    kernel = noise((3, 4, 5))

    def model(x, filters=ndimage):
        y = filters.gaussian_filter(x, (0, 1.5, 2), mode=mode, cval=2)
        y = y + filters.uniform_filter(x, 3, mode=mode) + filters.convolve(x, kernel, mode=mode)
        return y + filters.correlate1d(x, [1, 2, -3, 1], 1, mode=mode, origin=1)

    for workspace_mb in (1024, 0.05):
        found = convws.Network(model, workspace_mb=workspace_mb)(noise())
        assert_alike(found, model(noise(), scipy_ndimage))


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_means_and_edges_of_integers_are_exact(dtype):
    def model(x, filters=ndimage):
        x = x.astype(dtype)
        return filters.uniform_filter(x, 7), filters.sobel(x, output="int16")

    x = np.random.default_rng(0).integers(0, 256, (40, 50)).astype(dtype)
    x[:20] = 255
    for found, wanted in zip(convws.Network(model)(x), model(x, scipy_ndimage)):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_bits_of_integers(dtype):
    def model(x):
        flags = x.astype(dtype)
        return flags & 12, ~flags, (flags | 3) ^ flags[::-1], (flags & 8) != 0

    x = np.arange(200, dtype="float32").reshape(8, 25)
    for found, wanted in zip(convws.Network(model)(x), model(x)):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("mode", ["reflect", "constant"])
@pytest.mark.parametrize("share", [0, 0.5, 0.9])
def test_nodata_stays_out_of_a_filters_zero_weights(share, mode):
    rng, x = np.random.default_rng(0), noise()
    kernel = (rng.random((2, 3, 5)) < share) * noise((2, 3, 5))
    x[2, 10, 10], x[0, 0, 30] = np.nan, np.inf
    found = convws.Network(lambda x: ndimage.convolve(x, kernel, mode=mode))(x)
    wanted = scipy_ndimage.convolve(x, kernel, mode=mode)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: np.median(x), "np.median.*nearest that is: mean"),
        (lambda x: np.log2(x), "np.log2.*nearest that is: np.log"),
        (lambda x: x[x > 0], "indexing with an array.*np.where"),
        (lambda x: x if x.max() > 0 else -x, "reading the values.*np.where"),
        (lambda x: x.cumsum(), r"\.cumsum.*np.sum"),
        (lambda x: np.left_shift(x.astype(int), 3), "np.left_shift.*nearest that is"),
    ],
)
def test_what_cannot_be_traced_is_named_with_the_nearest_that_can(model, words):
    with pytest.raises(TypeError, match=words):
        convws.Network(model)(noise())
