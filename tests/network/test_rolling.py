"""A network rolls through its input: exactly, in its budget, and with next to nothing repeated."""

from collections import Counter

import dask.array as da
import numpy as np
import pytest

import convws
from convws import nn
from convws._network.planning import arena_plan, rolling
from convws._network.planning.lowering import Lowerer
from convws._network.running import stages
from fuzz import junk_pool
from models import conv, unet
from problems import MIB
from random_models import InFile, assert_close, check, rolling_at_random
from targets import forced_target

RNG = np.random.default_rng(0)
X = RNG.standard_normal((1, 3, 150, 40), "f")
WIDEN, MIX, NARROW, HALVE = conv(3, 16, 3), conv(16, 16, 3), conv(16, 1, 3), conv(16, 16, 3, 2)


def repeated(layer, count, x):
    for _ in range(count):
        x = nn.relu(layer(x))
    return x


def dense_blocks(x, count=4):
    """As in ESRGAN: each layer reads all before it, and the whole has a skip around it."""
    first = x = WIDEN(x)
    for _ in range(count):
        features = [x]
        for width in (16, 24, 32):
            features.append(nn.leaky_relu(conv(width, 8, 3)(nn.concat(features))))
        x = x + 0.2 * conv(40, 16, 3)(nn.concat(features))
    return NARROW(nn.upsample(first + x, 2))


def causal(dilations, channels=8):
    weights = RNG.standard_normal((len(dilations), channels, channels, 2), "f") / channels
    layers = [convws.Conv(w, padding=[(d, 0)], dilation=d) for w, d in zip(weights, dilations)]

    def model(x):
        for layer in layers:
            x = x + nn.tanh(layer(x))
        return x

    return model


def counted(monkeypatch, owner, name):
    """Return a list that grows with each call of a function."""
    function, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.mark.parametrize("first", range(100, 140, 20))
def test_random_models_in_random_turns(first):
    plans = [str(check(seed, rolls=True)) for seed in range(first, first + 20)]
    assert sum("rolling along" in plan for plan in plans) >= 8


def with_prelus(x, count=4):
    """PReLU is a step of its own, which lies in its input's place, beside its history."""
    slopes = np.linspace(-1, 1, 16, dtype="f")
    first = x = nn.prelu(WIDEN(x), slopes)
    for _ in range(count):
        x = nn.prelu(MIX(x), slopes)
    return NARROW(MIX(x) * first)


MODELS = {
    "prelus": with_prelus,
    "dense blocks": dense_blocks,
    "a long skip": lambda x: repeated(MIX, 20, y := MIX(WIDEN(x))) + y,
    "a long skip from a cheap layer": lambda x: repeated(MIX, 20, y := WIDEN(x)) + y,
    "a unet": lambda x: unet()(x[:, :, :144]),
    "outputs of three scales": lambda x: (y := WIDEN(x), z := HALVE(y), HALVE(z)),
    "a norm": lambda x: NARROW(nn.group_norm(MIX(nn.group_norm(WIDEN(x), 4)), 16)),
    "drifting places": lambda x: NARROW(
        nn.upsample(MIX(WIDEN(x)), 3, mode="linear", align_corners=True)
    ),
    "explicit padding": lambda x: MIX(nn.max_pool(nn.pad(WIDEN(x), 5, "reflect"), 3, 1)),
    "a strided layer with a residual": lambda x: MIX(HALVE(y := WIDEN(x))) + conv(16, 16, 1, 2)(y),
    "a crop": lambda x: MIX(MIX(WIDEN(x))[:, :, 40:-70]),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", MODELS)
def test_shapes_of_model(name, seed):
    model = MODELS[name]
    with rolling_at_random(seed), forced_target(l2_bytes=2**14):
        net = convws.Network(model, X.shape, workspace_mb=0.4, pool=junk_pool(seed))
    found, expected = (y if isinstance(y, tuple) else [y] for y in (net(X), model(X)))
    assert_close(found, expected)
    assert "rolling along" in str(net)


@pytest.mark.parametrize("sizes", [(1500, 400), (400, 1500), (15_000, 400)])
def test_a_deep_model_repeats_nothing_where_its_rows_fit(sizes):
    layers = conv(3, 24, 3), conv(24, 24, 3)
    net = convws.Network(
        lambda x: repeated(layers[1], 59, layers[0](x)), (1, 3, None, None), workspace_mb=16
    )
    plan = net.plan((1, 3, *sizes))
    assert (plan.work, plan.enlarged) == (pytest.approx(1, abs=0.15), False)


def test_work_counts_what_tiles_repeat():
    def model(x):
        return repeated(MIX, 15, WIDEN(x))

    plans = [
        convws.Network(model, (1, 3, None, None), workspace_mb=n).plan((1, 3, 3000, 3000))
        for n in (0.5, 2, 64)
    ]
    assert 8 >= plans[0].work > plans[1].work > 1
    assert plans[2].work <= 1.15
    assert convws.Network(nn.relu, X.shape).plan(X).work == 1


def test_a_longer_input_takes_the_same_memory_and_planning(monkeypatch):
    model, costs = causal([2**n for n in range(10)] * 3), []
    samples, steps = (
        counted(monkeypatch, rolling, "_restricted"),
        counted(monkeypatch, Lowerer, "lower"),
    )
    for length in (48_000 * 60 + 1, 48_000 * 3600 + 1):
        before = len(samples) + len(steps)
        plan = convws.Network(model, (1, 8, None), workspace_mb=16).plan((1, 8, length))
        costs.append((len(samples) + len(steps) - before, plan.arena_bytes))
        assert plan.work <= 1.15
    assert costs[1] == pytest.approx(costs[0], rel=0.2)


def test_lengths_that_come_in_turn_are_planned_once(monkeypatch):
    net = convws.Network(causal([2**n for n in range(10)]), (1, 8, None))
    traces, plans = (
        counted(monkeypatch, net._plans, "_tracer"),
        counted(monkeypatch, arena_plan, "fit"),
    )
    for length in [*range(480, 490)] * 3:
        net.plan((1, 8, length))
    assert (len(traces), len(plans)) == (10, 1)


def test_circular_padding_keeps_to_the_budget():
    layer = convws.Conv(
        RNG.standard_normal((16, 16, 3, 3), "f") / 12, padding=1, padding_mode="circular"
    )

    def model(x):
        return repeated(layer, 3, x)

    plan = convws.Network(model, (1, 16, None, None), workspace_mb=16).plan((1, 16, 4096, 4096))
    assert plan.arena_bytes <= 16 * MIB
    x, net = WIDEN(X), convws.Network(model, (1, 16, None, None), workspace_mb=0.3)
    assert_close([net(x)], [model(x)])
    assert not net.enlarged


def test_aligned_corners_need_few_kernels(monkeypatch):
    steps = counted(monkeypatch, Lowerer, "lower")
    net = convws.Network(MODELS["drifting places"], (1, 3, None, None), workspace_mb=64)
    assert not net.plan((1, 3, 20_000, 20_000)).enlarged
    assert len(steps) < 400


def test_outputs_of_unrelated_sizes_need_few_kernels(monkeypatch):
    def model(x):
        return [nn.avg_pool(NARROW(WIDEN(x)), size, size) for size in (3, 5, 7, 13)]

    steps, x = counted(monkeypatch, Lowerer, "lower"), RNG.standard_normal((1, 3, 293, 299), "f")
    net = convws.Network(model, x.shape, workspace_mb=0.1)
    assert len(steps) < 1000
    assert_close(net(x), model(x))


def test_files_are_copied_in_whole_chunks():
    x = RNG.standard_normal((1, 3, 1000, 128), "f")
    expected, keys = dense_blocks(x), []

    class Watched(InFile):
        def __setitem__(self, index, values):
            keys.append(index)
            super().__setitem__(index, values)

    given, out = InFile(x, (1, 3, 64, 64)), Watched(np.empty_like(expected), (1, 1, 128, 128))
    net = convws.Network(dense_blocks, (1, 3, None, None), workspace_mb=4)
    plan = net.plan(given, out=out)
    assert "rolling along axis 2" in str(plan)
    assert plan.arena_bytes != net.plan(x).arena_bytes
    net(given, out=out)
    assert (net.arena_bytes, str(net)) == (plan.arena_bytes, str(plan))
    assert_close([out[...]], [expected])
    assert (out.writes == 1).all()
    assert all(part.start % 128 == 0 for key in keys for part in key)


def test_the_passes_of_norms_are_shared_by_the_chunks_of_a_dask_array(monkeypatch):
    model, x = MODELS["a norm"], RNG.standard_normal((1, 3, 256, 256), "f")
    whole = 256 * 256 * 9 * (3 * 16 + 16 * 16 + 16)
    runs, work = counted(monkeypatch, stages, "run"), Counter()
    for chunk in (128, 32):
        lazy = convws.Network(model, x.shape)(da.from_array(x, (1, 3, chunk, chunk)))
        runs.clear()
        found = lazy.compute(scheduler="synchronous")
        work[chunk] = sum(plan.multiplications for plan, *_ in runs) / whole
        assert_close([found], [model(x)])
    assert work[128] < work[32] < 1.25 * work[128] < 3


@pytest.mark.parametrize("megabytes", [0.05, 0.1, 0.25])
def test_a_statistic_and_a_result_of_the_same_steps_are_cut_apart(megabytes):
    weights = (RNG.standard_normal(shape, "f") for shape in [(16, 1, 3, 3), (4, 16, 3, 3)])
    first, second = (convws.Conv(w, padding=1, algorithm="implicit") for w in weights)

    def model(x):
        features = second(nn.relu(first(x)))
        return features - features.mean(axis=(2, 3), keepdims=True)

    x = RNG.standard_normal((1, 1, 170, 126), "f")
    net = convws.Network(model, x.shape, workspace_mb=megabytes)
    assert_close([net(da.from_array(x, (1, 1, 85, 126))).compute()], [model(x)])


def test_bits_do_not_depend_on_the_threads():
    results = []
    for count in (1, 2, 3):
        convws.set_num_threads(count)
        net = convws.Network(dense_blocks, X.shape, workspace_mb=0.7)
        results.append(net(X))
        assert "rolling along" in str(net)
    assert all(np.array_equal(each, results[0]) for each in results)


def test_spare_room_keeps_part_of_a_tensor_that_passes_would_compute_again():
    def model(x):
        y = MIX(MIX(WIDEN(x)))
        return NARROW(nn.group_norm(nn.tanh(nn.group_norm(y, 4)), 4))

    x = RNG.standard_normal((1, 3, 1024, 512), "f")  # each of its tensors takes 32 MiB
    small, nearly = (convws.Network(model, x.shape, workspace_mb=n) for n in (2, 30))
    assert nearly.plan(x).work < 0.7 * small.plan(x).work
    assert not nearly.enlarged
    assert_close([nearly(x)], [model(x)])


def test_an_elementwise_step_stays_in_place_beside_its_history():
    net = convws.Network(lambda x: with_prelus(x, 30), (1, 3, 2000, 100), workspace_mb=3)
    tile = net._plans._plans()[0].stages[0].typical
    steps = [step for step in tile.turn.graph.steps if step.operation.name == "prelu"]
    assert "rolling" in str(net)
    assert len(steps) == 31
    assert all(tile._locations[s.inputs[0]] == tile._locations[s.result] for s in steps[1:])
