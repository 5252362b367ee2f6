"""The operations between layers, against NumPy."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convws import nn
from layouts import LAYOUTS

X = np.random.default_rng(0).standard_normal((2, 5, 37, 41), "f")


def pool(x, kernel, stride, padding, ceil_mode, reduce):
    """`reduce(window's real elements, its elements with padding)`, window by window."""
    starts = []
    for size, k, s, p in zip(x.shape[2:], kernel, stride, padding):
        stop = size + p - k + 1 + (s - 1) * ceil_mode
        starts.append(range(-p, min(stop, size), s))
    results = []
    for corner in itertools.product(*starts):
        window = x[(..., *(slice(max(at, 0), at + k) for at, k in zip(corner, kernel)))]
        sides = [min(k, n + p - at) for at, k, n, p in zip(corner, kernel, x.shape[2:], padding)]
        results.append(reduce(window.reshape(*x.shape[:2], -1), np.prod(sides)))
    return np.stack(results, -1).reshape(*x.shape[:2], *map(len, starts))


@st.composite
def poolings(draw):
    rank = draw(st.integers(1, 3))
    kernel, stride = (draw(st.tuples(*[st.integers(1, 4)] * rank)) for _ in range(2))
    padding = tuple(draw(st.integers(0, k // 2)) for k in kernel)
    sizes = [k + draw(st.integers(0, 80 // rank**3 + 3)) for k in kernel]
    x = np.random.default_rng(0).standard_normal((2, draw(st.integers(1, 9)), *sizes), "f") - 2
    return x, kernel, stride, padding, draw(st.booleans())


@given(poolings())
def test_max_pool(case):
    case[0].flat[::29] = np.nan
    expected = pool(*case, lambda elements, _: elements.max(-1))
    np.testing.assert_array_equal(nn.max_pool(*case[:4], ceil_mode=case[4]), expected, strict=True)


@given(poolings(), st.booleans())
def test_avg_pool(case, include):
    expected = pool(
        *case, lambda elements, padded: elements.sum(-1) / padded if include else elements.mean(-1)
    )
    found = nn.avg_pool(*case[:4], ceil_mode=case[4], count_include_pad=include)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_activations(dtype):
    x = np.append(np.linspace(-80, 80, 4001), [np.nan, np.inf, -np.inf, -1e30]).astype(dtype)
    np.testing.assert_array_equal(nn.relu(x), np.maximum(x, 0), strict=True)
    np.testing.assert_array_equal(nn.leaky_relu(x, 0.25), np.where(x < 0, x / 4, x), strict=True)
    with np.errstate(over="ignore"):
        expected = 1 / (1 + np.exp(-x.astype("float64")))
    np.testing.assert_allclose(nn.sigmoid(x), expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    x = LAYOUTS[layout](X)
    np.testing.assert_array_equal(nn.relu(x), np.maximum(X, 0))
    np.testing.assert_array_equal(nn.upsample(x, (3, 2)), X.repeat(3, 2).repeat(2, 3))
    np.testing.assert_allclose(nn.global_avg_pool(x), X.mean((2, 3), keepdims=True), atol=1e-6)
    for axis in (0, 1, -1):
        np.testing.assert_array_equal(nn.concat([x, -X], axis), np.concatenate([X, -X], axis))


def test_the_mean_of_planes_larger_than_a_block():
    x = np.random.default_rng(0).random((2, 3, 131, 67))
    np.testing.assert_allclose(nn.global_avg_pool(x), x.mean((2, 3), keepdims=True))


def test_integers_keep_their_dtype():
    x = np.array([[[-3, 100, -128, 7]]], np.int8)
    np.testing.assert_array_equal(nn.relu(x), np.maximum(x, 0), strict=True)
    np.testing.assert_array_equal(nn.max_pool(x, 2), x[..., 1::2], strict=True)


def test_an_empty_batch():
    assert nn.max_pool(nn.relu(X[:0]), 2).shape == (0, 5, 18, 20)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.max_pool(X, 3, padding=2), ValueError, "at most half"),
        (lambda: nn.avg_pool(X, 99), ValueError, "does not fit"),
        (lambda: nn.max_pool(X[0, 0], 2), ValueError, r"\(N, C"),
        (lambda: nn.upsample(X, 1.5), TypeError, "scale"),
        (lambda: nn.concat([X, X[..., 1:]]), ValueError, "must match"),
        (lambda: nn.concat([X], 4), ValueError, "axis"),
        (lambda: nn.concat([1.0, 2.0], 0), ValueError, "scalars"),
        (lambda: nn.concat([X, X * 1j]), TypeError, "arrays"),
        (lambda: nn.relu(X * 1j), TypeError, "real numbers"),
        (lambda: nn.group_norm(X, 2), ValueError, "groups"),
        (lambda: nn.prelu(X, [1, 2]), ValueError, "weight"),
        (lambda: nn.batch_norm(X, [0], [1]), ValueError, "mean"),
        (lambda: nn.linear(X, np.ones((3, 3))), ValueError, "weight"),
        (lambda: nn.pixel_shuffle(X, 2), ValueError, "channels"),
        (lambda: nn.softmax(X, 4), ValueError, "axis"),
        (lambda: nn.pad(X, -1), ValueError, "padding"),
        (lambda: nn.upsample(X, 2, align_corners=True), ValueError, "linear"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_mean_of_a_large_plane_does_not_drift():
    plane = np.broadcast_to(np.float32(0.1), (1, 1, 4000, 4000))
    np.testing.assert_allclose(nn.global_avg_pool(plane), 0.1, rtol=5e-6)


def erf(x):
    return np.vectorize(math.erf)(x)


FORMULAS = {
    "clip": (lambda x: nn.clip(x, -1, 6), lambda x: np.clip(x, -1, 6)),
    "clip above": (lambda x: nn.clip(x, max=2), lambda x: np.minimum(x, 2)),
    "elu": (lambda x: nn.elu(x, 0.5), lambda x: np.where(x < 0, np.expm1(x) / 2, x)),
    "gelu": (nn.gelu, lambda x: x * (1 + erf(x / 2**0.5)) / 2),
    "silu": (nn.silu, lambda x: x / (1 + np.exp(-x))),
    "tanh": (nn.tanh, np.tanh),
    "hardsigmoid": (nn.hardsigmoid, lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    "hardswish": (nn.hardswish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_an_activation_follows_its_formula(name, dtype):
    ours, formula = FORMULAS[name]
    small = np.geomspace(1e-20, 1, 99)
    x = np.concatenate([np.linspace(-40, 40, 4001), small, -small, [np.nan]]).astype(dtype)
    found, eps = ours(x), np.finfo(dtype).eps
    assert found.dtype == dtype
    errors = np.abs(found - formula(x.astype("float64")))
    assert np.isnan(found[-1])
    scale = np.maximum(np.abs(found), 1 if name == "hardsigmoid" else np.minimum(np.abs(x), 4))
    assert (errors <= 8 * eps * scale)[:-1].all()


A, B = X[0, :, 0, 0], X[0, :, 0, 1] ** 2
LIKE_TORCH = {
    "prelu": (lambda x: nn.prelu(x, A), lambda f, x, t: f.prelu(x, t(A))),
    "softmax": (nn.softmax, lambda f, x, t: f.softmax(x, 1)),
    "softmax of rows": (lambda x: nn.softmax(99 * x, -1), lambda f, x, t: f.softmax(99 * x, -1)),
    "linear": (
        lambda x: nn.linear(x, X[0, :, 0], A),
        lambda f, x, t: f.linear(x, t(X[0, :, 0]), t(A)),
    ),
    "batch_norm": (
        lambda x: nn.batch_norm(x, A, B, B, A, 0.1),
        lambda f, x, t: f.batch_norm(x, t(A), t(B), t(B), t(A), eps=0.1),
    ),
    "group_norm": (
        lambda x: nn.group_norm(x, 1, A, B),
        lambda f, x, t: f.group_norm(x, 1, t(A), t(B)),
    ),
    "instance_norm": (lambda x: nn.group_norm(x, 5), lambda f, x, t: f.instance_norm(x)),
    "pad": (
        lambda x: nn.pad(x, [(1, 2), (3, 0)], "reflect"),
        lambda f, x, t: f.pad(x, (3, 0, 1, 2), "reflect"),
    ),
    "cubic upsampling": (
        lambda x: nn.upsample(x, (2, 3), mode="cubic"),
        lambda f, x, t: f.interpolate(x, scale_factor=(2, 3), mode="bicubic"),
    ),
    "layer_norm": (
        lambda x: nn.layer_norm(x, axis=-1),
        lambda f, x, t: f.layer_norm(x, x.shape[-1:]),
    ),
    "linear upsampling": (
        lambda x: nn.upsample(x, (2, 3), mode="linear"),
        lambda f, x, t: f.interpolate(x, scale_factor=(2, 3), mode="bilinear"),
    ),
    "aligned corners in 3-D": (
        lambda x: nn.upsample(x[None], 2, mode="linear", align_corners=True),
        lambda f, x, t: f.interpolate(
            x[None], scale_factor=2, mode="trilinear", align_corners=True
        ),
    ),
    "pixel_shuffle": (
        lambda x: nn.pixel_shuffle(x[:, 1:], 2),
        lambda f, x, t: f.pixel_shuffle(x[:, 1:], 2),
    ),
}


@pytest.mark.parametrize("name", LIKE_TORCH)
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_meanings_are_torchs(name, is_channels_last):
    torch, (ours, theirs) = pytest.importorskip("torch"), LIKE_TORCH[name]
    x = np.moveaxis(np.moveaxis(X, 1, -1).copy(), -1, 1) if is_channels_last else X
    expected = theirs(torch.nn.functional, torch.tensor(X), torch.tensor).numpy()
    np.testing.assert_allclose(ours(x), expected, atol=5e-5, strict=True)


def test_a_norm_survives_a_large_mean():
    x = X + np.float32(10_000)
    centred = (exact := x.astype("float64")) - exact.mean((2, 3), keepdims=True)
    expected = centred / centred.std((2, 3), keepdims=True)
    np.testing.assert_allclose(nn.group_norm(x, 5, eps=0), expected, atol=3e-3)
