"""A nearest upsampling that is folded into the layer after it."""

import numpy as np
import pytest

import convws
from convws import nn


def noise(rng, *shape):
    return rng.standard_normal(shape).astype("float32")


def decoder(rng, scale, kernel, padding, skips, up_first=True, residual=False, **options):
    """Return a model of a small map and a large one, and its inputs."""
    small, outputs = rng.integers(3, {1: 400, 2: 40, 3: 10}[len(scale)], len(scale)) + 2, 12
    x, skip = noise(rng, 2, 8, *small), noise(rng, 2, 3, *small * scale)
    w, bias = noise(rng, outputs, 8 + 3 * skips, *kernel), noise(rng, outputs)
    layer = convws.Conv(w, bias, padding=padding, **options)
    other = convws.Conv(noise(rng, outputs, 3, *kernel), padding=padding, **options)
    factors = noise(rng, outputs, *[1] * len(scale))

    def model(x, skip):
        parts = [nn.upsample(x, scale), *(skip * (i + 2) for i in range(skips))]
        joined = nn.concat(parts if up_first else parts[::-1], 1) if skips else parts[0]
        y = layer(joined) * factors
        return nn.leaky_relu(y + other(skip) if residual else y, 0.1)

    return model, (x, skip)


def operations(net, inputs):
    return [row.operation.split()[0] for row in net.profile(inputs)]


@pytest.mark.parametrize("seed", range(40))
def test_it_equals_the_steps_one_by_one(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    scale = (*rng.integers(1, 4, rank - 1).tolist(), int(rng.integers(2, 5)))
    kernel = (*rng.integers(1, 4, rank - 1).tolist(), int(rng.integers(2, 6)))
    padding = tuple(tuple(rng.integers(taps, size=2).tolist()) for taps in kernel)
    model, inputs = decoder(rng, scale, kernel, padding, *rng.integers([3, 2, 2]).tolist())
    net = convws.Network(model, workspace_mb=[64, 0.15][seed % 2])
    exact = model(*(x.astype(float) for x in inputs))
    np.testing.assert_allclose(net(inputs), exact, atol=2e-5 * np.abs(exact).max())
    assert "deconv" in operations(net, inputs)
    assert "upsample" not in operations(net, inputs)


@pytest.mark.parametrize("skips", [0, 1, 2])
def test_a_pointwise_layer_runs_on_the_small_map(skips):
    model, inputs = decoder(np.random.default_rng(skips), (2, 3), (1, 1), 0, skips, up_first=False)
    net = convws.Network(model)
    np.testing.assert_allclose(net(inputs), model(*inputs), atol=1e-4)
    lines = (line for line in str(net.plan(inputs)).splitlines() if "conv 1x1" in line)
    assert any(str((2, 12, *inputs[0].shape[2:])) in line for line in lines)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1, "padding_mode": "reflect"},
        {"padding": 1, "stride": 2},
        {"padding": 2, "dilation": 2},
        {"padding": 3},
        {"padding": 1, "algorithm": "im2col"},
    ],
)
def test_other_layers_keep_their_upsampling(options):
    model, inputs = decoder(np.random.default_rng(0), (2, 2), (3, 3), skips=1, **options)
    net = convws.Network(model)
    np.testing.assert_allclose(net(inputs), model(*inputs), atol=2e-4)
    assert "upsample" in operations(net, inputs)


def test_a_nan_keeps_to_its_windows():
    model, (x, skip) = decoder(np.random.default_rng(1), (2, 2), (3, 3), 1, skips=1)
    x[0, 3, 2, 2] = np.nan
    found = convws.Network(model)((x, skip))
    assert np.isnan(found).sum() == 12 * 4 * 4
    np.testing.assert_allclose(found, model(x, skip), atol=2e-4)


def test_the_added_weights_keep_to_the_bound():
    """Were every layer folded, their weights alone would pass it."""
    rng, channels = np.random.default_rng(0), 256
    weights = [noise(rng, channels, channels, 3, 3) / 48 for _ in range(3)]
    layers = [convws.Conv(w, padding=1) for w in weights]

    def model(x):
        for layer in layers:
            x = layer(nn.upsample(x, 3))
        return x

    net, x = convws.Network(model, workspace_mb=2), noise(rng, 1, channels, 1, 2)
    np.testing.assert_allclose(net(x), model(x), atol=1e-3)
    assert {"deconv", "upsample"} <= set(operations(net, x))
    assert net.weight_bytes <= 2 * sum(w.nbytes for w in weights) + (2 + 4) * 2**20
