"""A tensor that waits in the result's memory for its norm."""

import numpy as np
import pytest

import convws
from convws import nn
from convws._network.planning import arena_plan

rng = np.random.default_rng(0)


def conv(outputs, inputs, taps=3, **options):
    w = rng.standard_normal((outputs, inputs, taps, taps), "float32") / taps
    return convws.Conv(w, padding="same", **options)


WIDEN, NARROW, MIX, WIDE_MIX = conv(16, 1), conv(3, 16), conv(3, 3), conv(3, 3, 5, dilation=2)
WRAP = conv(3, 3, padding_mode="circular")

# What follows the tensor, and whether it can then be overwritten as it is read.
TAILS = {
    "a norm": (lambda t: nn.group_norm(t, 3), True),
    "its own mean and deviation": (lambda t: (t - t.mean()) / t.std(), True),
    "a residual unit": (lambda t: (u := nn.relu(nn.group_norm(t, 1))) + MIX(u), True),
    "two layers": (lambda t: WIDE_MIX(nn.relu(MIX(nn.group_norm(t, 3)))), True),
    "a layer of the tensor itself": (lambda t: MIX(t) * t.std(), False),
    "a skip around the norm": (lambda t: MIX(nn.group_norm(t, 3)) + t, False),
    "a mirror": (lambda t: nn.group_norm(t, 3)[..., ::-1, ::-1] + 1, False),
    "a transposition": (lambda t: nn.group_norm(t, 3).transpose(0, 1, 3, 2) + t, False),
    "circular padding": (lambda t: WRAP(nn.group_norm(t, 3)), False),
}


def model_with(tail):
    return lambda x: tail(NARROW(nn.relu(WIDEN(x))))


def assert_equals_eager(found, model, x):
    exact = model(x.astype(float))
    np.testing.assert_allclose(found, exact, atol=1e-4 * np.abs(exact).max())


@pytest.mark.parametrize("budget", [0.3, 0.7, 1.5])
@pytest.mark.parametrize("name", TAILS)
def test_results_are_those_of_the_whole(name, budget):
    (tail, is_held), x = TAILS[name], rng.standard_normal((1, 1, 256, 256), "float32")
    net = convws.Network(model_with(tail), workspace_mb=budget)
    assert_equals_eager(net(x), model_with(tail), x)
    if is_held:
        assert "in the result" in str(plan := net.plan(x))
        assert plan.work < 1.3
        assert not plan.enlarged


def test_it_saves_a_pass(monkeypatch):
    model, shape = model_with(TAILS["a norm"][0]), (1, 1, 512, 512)
    held = convws.Network(model, workspace_mb=1).plan(shape)
    monkeypatch.setattr(arena_plan, "find_held", lambda *_: None)
    assert convws.Network(model, workspace_mb=1).plan(shape).work > 1.6 * held.work


@pytest.mark.parametrize("dtype", ["float32", "float16", ">f4", "float64"])
def test_any_out_of_a_batch(dtype):
    model, x = model_with(TAILS["a residual unit"][0]), rng.standard_normal((3, 1, 300, 200), "f")
    around = np.full((3, 302, 200, 4), 7, dtype)
    out = around[:, 1:-1, ::-1, :3].transpose(0, 3, 1, 2)
    net = convws.Network(model, workspace_mb=0.5)
    exact = model(x.astype(float))
    np.testing.assert_allclose(net(x, out=out), exact, rtol=1e-3, atol=1e-3)
    assert ("in the result" in str(net.plan(x, out=out))) == (dtype == "float32")
    out[...] = 7
    assert (around == 7).all()


def test_a_model_that_reads_its_input_again_keeps_nothing_there():
    def model(x):
        return nn.group_norm(NARROW(WIDEN(x)), 3) + x

    net, x = convws.Network(model, workspace_mb=0.5), rng.standard_normal((1, 1, 256, 256), "f")
    assert_equals_eager(net(x), model, x)
    assert "in the result" not in str(net.plan(x))
