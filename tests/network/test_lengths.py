"""Short signals of nearby lengths share one plan, and each gives its own result."""

import random

import numpy as np
import pytest

import convws
from convws import nn
from convws._network.planning import arena_plan
from random_models import assert_close, draw_layer, joined


@pytest.fixture
def plans(monkeypatch):
    made, usual = [], arena_plan.fit
    monkeypatch.setattr(arena_plan, "fit", lambda *how: made.append(usual(*how)) or made[-1])
    return made


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f")


def vocoder(padding):
    up = convws.Deconv(noise(8, 16, 8) / 4, noise(16), stride=4, padding=2)
    layers = [
        convws.Conv(noise(16, 16, 3) / 8, noise(16), dilation=n, padding=padding(n))
        for n in (1, 3, 9)
    ]

    def model(x):
        x = up(x + 1)
        for layer in layers:
            x = x + layer(nn.leaky_relu(x, 0.1))
        return (nn.tanh(nn.upsample(x, 2)),)

    return model


@pytest.mark.parametrize("padding", [lambda n: n, lambda n: [(2 * n, 0)]], ids=["same", "causal"])
@pytest.mark.parametrize("batch", [1, 3])
def test_nearby_lengths_share_a_plan(padding, batch, plans):
    model = vocoder(padding)
    net = convws.Network(model, (batch, 8, None))
    for length in range(480, 490):
        x = noise(batch, 8, length)
        assert_close(net(x), model(x))
        assert net.plan(x).tile_shape == net.plan(x).output_shape
        assert 1 < net.plan(x).work <= 1.125
    assert len(plans) == 1


def test_a_model_that_looks_at_its_length_shares_only_what_is_equal(plans):
    layer = convws.Conv(noise(4, 4, 3), padding=1)

    def model(x):
        return (layer(layer(x) * (1 + x.shape[-1] % 2)),)

    net = convws.Network(model, (1, 4, None))
    for length in range(480, 486):
        assert_close(net(x := noise(1, 4, length)), model(x))
    assert len(plans) == 2


def test_an_infinity_in_the_tail_stays_there():
    layer = convws.Conv(np.ones((4, 4, 3), "f"), padding=1)
    x = np.abs(noise(1, 4, 100)) + 1

    def model(x):
        return (layer(1 / x),)

    assert_close(convws.Network(model, (1, 4, None))(x), model(x))


def test_the_result_does_not_depend_on_earlier_lengths():
    first, second = (convws.Network(vocoder(lambda n: n), (1, 8, None)) for _ in range(2))
    first(noise(1, 8, 500) * 1e6)
    np.testing.assert_array_equal(first(x := noise(1, 8, 490)), second(x))


@pytest.mark.parametrize("seed", range(40))
def test_random_models_at_several_lengths(seed):
    rng, steps = random.Random(seed), []
    shape = (rng.choice([1, 2]), rng.choice([1, 8, 17]), rng.randint(200, 900))
    values = [noise(*shape)]
    for _ in range(rng.randint(2, 5)):
        layer = draw_layer(rng, values[-1].shape)
        others = nn.silu, lambda x: x[..., 3:-2], lambda x: x[..., -150::2], lambda x: x[..., ::-1]
        step = rng.choice([layer, layer, layer, layer, *others]), [-1]
        if len(values) > 1 and rng.random() < 0.2:
            step = joined(rng), [-1, rng.randrange(len(values))]
        values.append(step[0](*(values[i] for i in step[1])))
        steps.append(step)

    def model(x):
        values = [x]
        for function, inputs in steps:
            values.append(function(*(values[i] for i in inputs)))
        return (values[-1],)

    net = convws.Network(model, (*shape[:2], None), workspace_mb=rng.choice([0.2, 64]))
    for length in range(shape[2], shape[2] + 4):
        assert_close(net(x := noise(*shape[:2], length)), model(x))
