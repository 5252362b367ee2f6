"""What saves memory traffic: concatenations with no copy, chains in registers, small weights."""

import random

import numpy as np
import pytest

import convws
from convws import nn
from convws._cpu.winograd import planning as winograd
from convws._cpu.winograd.filters import Form
from convws._network.operators.joining import Concat
from fuzz import junk_pool
from models import conv
from random_models import assert_close

RNG = np.random.default_rng(0)
X = RNG.standard_normal((1, 16, 20, 24), "f")


def dense_block(x):
    features = [y := conv(16, 16, 3)(x), conv(16, 8, 3)(y)]
    for width in (24, 32):
        features.append(nn.leaky_relu(conv(width, 8, 3)(nn.concat(features))))
    return conv(40, 16, 1)(nn.concat(features))


def split_block(x):
    """As in YOLO: the halves of one result, and then a layer of the second."""
    y = conv(16, 32, 1)(x)
    return conv(48, 16, 1)(nn.concat([y[:, :16], y[:, 16:], conv(16, 16, 3)(y[:, 16:])]))


@pytest.mark.parametrize("model", [dense_block, split_block])
def test_concatenations_copy_nothing(monkeypatch, model):
    copies, lower = [], Concat.lower

    def counted(operation, site):
        copies.append(len(site.inputs) - len(site.in_place))
        return lower(operation, site)

    expected = model(X)
    monkeypatch.setattr(Concat, "lower", counted)
    assert_close([convws.Network(model, X.shape, pool=junk_pool(0))(X)], [expected])
    assert set(copies) == {0}


@pytest.mark.parametrize("seed", range(20))
def test_concatenations_that_share_their_parts_in_any_order(seed):
    def model(x):
        rng, parts = random.Random(seed), [conv(16, 16, 1)(x)]
        for _ in range(5):
            some = [y[:, rng.choice([0, 0, 8]) :] for y in rng.choices(parts, k=rng.randint(1, 3))]
            joined = nn.concat(some)
            parts += [joined, nn.relu(conv(joined.shape[1], 16, 1)(joined))][rng.randrange(2) :]
        return 2 * nn.concat(parts[-3:])

    assert_close([convws.Network(model, X.shape, pool=junk_pool(seed))(X)], [model(X)])


@pytest.mark.parametrize("shape", [(1, 3, 5, 7), (2, 8, 9, 33), (1, 40, 3, 300), (1, 17, 1, 1)])
@pytest.mark.parametrize("is_last", [False, True])
def test_chains_of_cheap_steps(shape, is_last):
    x, other = RNG.standard_normal((2, *shape), "f")
    slopes, shifts = RNG.standard_normal((2, shape[1], 1, 1), "f")
    if is_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)

    def model(x, other):
        y = nn.prelu((x - shifts) * other + 0.5, slopes.ravel())
        return nn.clip(other - nn.leaky_relu(y + x, 0.1) * y, -1, 2)

    y = (x - shifts) * other + 0.5
    y = np.where(y < 0, y * slopes, y)
    expected = np.clip(other - np.where(y + x < 0, 0.1 * (y + x), y + x) * y, -1, 2)
    np.testing.assert_allclose(convws.Network(model)((x, other)), expected, atol=1e-5)


def test_winograd_runs_on_each_form_of_its_weights(monkeypatch):
    def kept_share(form):
        def biased(costs, own, budget):
            return cycles(costs, own, budget) * (1 if own is form else 1000)

        monkeypatch.setattr(winograd, "_rough_cycles", biased)
        channels = 100 + form  # so that no plan is remembered
        x = RNG.standard_normal((1, channels, 15, 17), "f")
        w = RNG.standard_normal((72, channels, 3, 3), "f") / 30
        x[0, 5, 7, 7] = 1e9  # so that some outputs are summed directly
        layer = convws.Conv(w, padding=1, algorithm="winograd")
        expected = convws.conv(x, w, padding=1, algorithm="implicit")
        np.testing.assert_allclose(layer(x), expected, rtol=1e-3, atol=1e-3)
        return layer.plan(x).prepared_bytes / w.nbytes

    cycles = winograd._rough_cycles
    raw, gathered, transformed = map(kept_share, Form)
    assert raw == 0 < gathered < 0.75 * transformed
