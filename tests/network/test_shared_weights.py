"""Layers that share weights, or have a scale folded in, give what they give alone."""

import itertools

import numpy as np
import pytest

import convws
from convws._network.operators.layers import Convolve

RNG = np.random.default_rng(0)


def assert_as_alone(model, x, atol=0, rtol=1e-5):
    for found, expected in zip(convws.Network(model, x.shape)(x), model(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=atol, rtol=rtol)


@pytest.mark.parametrize("algorithm", ["auto", "implicit", "winograd", "fft"])
@pytest.mark.parametrize("strides", [(2, 1), (1, 2)])
def test_one_weight_at_two_strides(strides, algorithm):
    w, x = RNG.standard_normal((32, 32, 7, 7), "f"), RNG.standard_normal((1, 32, 56, 56), "f")

    def model(x):
        return [convws.conv(x, w, stride=stride, algorithm=algorithm) for stride in strides]

    assert_as_alone(model, x, atol=0.01)


def test_one_weight_and_scale_in_both_directions():
    w = np.array([[1, 2], [3, 4]], "f").reshape(2, 2, 1, 1)
    scale, x = np.array([1, 10], "f").reshape(2, 1, 1), np.ones((1, 2, 1, 1), "f")
    net = convws.Network(
        lambda x: (convws.conv(x, w) * scale, convws.deconv(x, w) * scale), x.shape
    )
    assert [y.ravel().tolist() for y in net(x)] == [[3, 70], [4, 60]]


@pytest.mark.parametrize("algorithm", ["implicit", "im2col", "winograd", "fft"])
def test_one_weight_and_scale_under_every_setting(algorithm):
    w, x = RNG.standard_normal((16, 8, 4, 4), "f"), RNG.standard_normal((1, 16, 20, 20), "f")
    scale = RNG.standard_normal((16, 1, 1), "f")
    layers = (convws.conv, 1), (convws.conv, 2), (convws.deconv, 2)
    steps = {}, {"stride": 2}, {"stride": (1, 2)}, {"dilation": 2}

    def model(x):
        return [
            function(x[:, : 8 * groups], w, groups=groups, algorithm=algorithm, **step) * scale
            for (function, groups), step in itertools.product(layers, steps)
        ]

    assert_as_alone(model, x, atol=0.01)


@pytest.mark.parametrize(
    ("algorithm", "shape"),
    [("implicit", (64, 64, 1, 1)), ("winograd", (16, 16, 5, 5)), ("fft", (2, 2, 31, 31))],
)
def test_sizes_that_are_planned_alike_share_one_form(algorithm, shape):
    w = RNG.standard_normal(shape, "f")
    layer = convws.Conv(w, algorithm=algorithm)
    net = convws.Network(lambda x: layer(layer(x)), (1, len(w), None, None))
    net.plan((1, len(w), 400, 400))
    before = net.weight_bytes
    net.plan((1, len(w), 399, 400))
    assert net.weight_bytes == before > w.nbytes


@pytest.mark.parametrize("layer", [convws.Conv, convws.Deconv])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2)])
def test_edge_tiles_use_the_weights_that_winograd_has_packed(layer, taps, stride, monkeypatch):
    chosen, select = [], Convolve._select
    monkeypatch.setattr(Convolve, "_select", lambda *a: chosen.append(select(*a)) or chosen[-1])
    weights = RNG.standard_normal((3, 32, 32, taps, taps), "f") / (6 * taps)
    first, *others = (
        layer(w, stride=step, padding=taps // 2, algorithm="winograd")
        for w, step in zip(weights, (stride, 1, 1))
    )
    x = RNG.standard_normal((1, 32, 301, 135 if layer is convws.Deconv else 535), "f")
    net = convws.Network(lambda x: others[1](others[0](first(x))), workspace_mb=6)
    np.testing.assert_allclose(net(x), others[1](others[0](first(x))), atol=1e-3)
    assert len(chosen) > 3
    assert all(each.schedule.packing for each in chosen)


@pytest.mark.parametrize(
    ("weight", "scales", "value"),
    [
        (1e-7, [1e-37], 1e20),
        (1e-30, [1e-11], 1e30),
        (1e30, [1e11], 1e-30),
        (1e30, [1e-25, 1e-25], 1e4),
    ],
)
def test_a_scale_is_not_folded_out_of_the_range_of_floats(weight, scales, value):
    layer = convws.Conv(np.full((2, 2, 1, 1), weight, "f"))
    by_channel = np.ones((2, 1, 1), "f")

    def scaled(x, each):
        for scale in scales:
            x = x * (scale * each)
        return x

    def model(x):
        results = [scaled(layer(x), 1), scaled(layer(x), by_channel)]
        return results + [layer(scaled(x, 1))] if len(scales) == 1 else results

    assert_as_alone(model, np.full((1, 2, 3, 3), value, "f"))
