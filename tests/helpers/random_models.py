"""Run random models under random budgets, and compare them with their steps on whole arrays."""

import argparse
import contextlib
import functools
import math
import random
import sys
import traceback
from unittest import mock

import numpy as np

import convws
import reference
from convws import nn
from convws._network.planning.stage_costs import StageCosts
from fuzz import junk_pool
from problems import MIB
from targets import forced_target

CHANNELS = (1, 2, 3, 8, 16, 17, 24)


def draw_layer(rng, shape):
    numbers, (_, inputs, *sizes) = np.random.default_rng(rng.randrange(2**32)), shape
    rank, groups = len(sizes), rng.choice([1, 1, 1, inputs])
    outputs = inputs if groups > 1 or rng.random() < 0.4 else rng.choice(CHANNELS)
    kernel = [rng.choice([1, 2, 3, 3, 3, 5]) for _ in sizes]
    stride = [rng.choice([1, 1, 1, 1, 2, 3]) for _ in sizes]
    settings = {"stride": stride, "dilation": rng.choice([1, 1, 1, 2, 7]), "groups": groups}
    is_transposed = rng.random() < 0.2 and math.prod(sizes) * math.prod(stride) < 20_000
    channels = (inputs, outputs // groups) if is_transposed else (outputs, inputs // groups)
    w = numbers.standard_normal((*channels, *kernel), "f") / math.sqrt(
        inputs / groups * math.prod(kernel)
    )
    pairs = [(rng.randint(0, 3), rng.randint(0, 3)) for _ in range(rank)]
    settings["padding"] = rng.choice(["same", "same", "same", "valid", pairs])
    bias = rng.choice([None, numbers.standard_normal(outputs, "f")])
    if not is_transposed:
        settings["padding_mode"] = reference.draw_modes(rng, rank, 3)
    kind = convws.Deconv if is_transposed else convws.Conv
    return kind(w, bias, copy=rng.random() < 0.9, **settings)


def joined(rng):
    """Return a function of two tensors that crops them to one size, as a U-Net does."""
    how = rng.choice(["concat", "concat", "add", "add", "multiply", "along"])

    def join(a, b):
        sizes = list(map(min, a.shape[1:], b.shape[1:]))
        keeps = {"concat": 0, "along": len(sizes) - 1}.get(how)
        index = (slice(None), *(slice(None if i == keeps else n) for i, n in enumerate(sizes)))
        a, b = (x if x[index].shape == x.shape else x[index] for x in (a, b))
        if keeps is not None:
            return nn.concat([a, b], keeps + 1)
        return a + b if how == "add" else a * nn.sigmoid(b)

    return join


def draw_tied_layers(rng, shape):
    """Return a sum of layers that share one weight and one scale, and differ in all else."""
    numbers, (_, channels, *sizes) = np.random.default_rng(rng.randrange(2**32)), shape
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    most_groups = rng.choice([1, 1, *divisors])
    kernel = [rng.choice([1, 2, 3, 3, 5, 7])] * len(sizes)
    w = numbers.standard_normal((channels, channels // most_groups, *kernel), "f")
    w /= math.sqrt(w[0].size)
    scale = numbers.standard_normal((channels, *[1] * len(sizes)), "f")
    algorithm = rng.choice(["auto", "auto", "implicit", "im2col", "winograd", "fft"])

    def draw_branch():
        stride, is_scaled = rng.choice([1, 1, 2, 3]), rng.random() < 0.7
        settings = {"stride": stride, "dilation": rng.choice([1, 1, 2]) if stride == 1 else 1}
        function, groups = convws.conv, rng.choice([n for n in divisors if n <= most_groups])
        if rng.random() < 0.4 and math.prod(sizes) * stride ** len(sizes) < 50_000:
            function, groups = convws.deconv, most_groups
        settings |= {"padding": "same", "groups": groups, "algorithm": algorithm}

        def branch(x):
            y = function(x[:, : w.shape[1] * groups], w, **settings)
            return y * scale if is_scaled else y

        return branch

    branches = [draw_branch() for _ in range(rng.randint(2, 3))]

    def tied_layers(x):
        results = [branch(x) for branch in branches]
        common = tuple(slice(min(each)) for each in zip(*(y.shape[1:] for y in results)))
        return sum(y[:, *common] for y in results)

    return tied_layers


def draw_step(rng, shape, is_local):
    """Return a function of one tensor."""
    (_, channels, *sizes), n = shape, rng.randint(2, 3)
    numbers = np.random.default_rng(rng.randrange(2**32))
    a, b = numbers.standard_normal((2, channels), "f")
    along = numbers.standard_normal(sizes[-1], "f")
    mode, flag = rng.choice(["zeros", *reference.NUMPY_PAD_MODES]), rng.random() < 0.5
    pairs = [(rng.randint(0, 4), rng.randint(0, 4)) for _ in sizes]
    layer, stride = draw_layer(rng, shape), rng.randint(1, 2)
    steps = [layer] * 10 + [
        *[draw_tied_layers(rng, shape)] * 4,
        *(nn.relu, nn.silu, nn.gelu, nn.tanh, nn.hardswish, nn.softmax),
        lambda x: nn.relu(layer(x)),
        lambda x: nn.batch_norm(
            layer(x), *(np.resize(c, layer(x).shape[1]) for c in (a, b * b + 1))
        ),
        lambda x: 1 - x * 0.5,
        lambda x: x * nn.clip(x + 3, 0, 6) / 6,
        lambda x: nn.prelu(x, a),
        lambda x: x + along,
        lambda x: nn.max_pool(x, n, stride, n // 2, ceil_mode=flag),
        lambda x: nn.avg_pool(x, n, stride, 1, ceil_mode=flag, count_include_pad=n == 2),
        lambda x: nn.pad(x, pairs, mode),
        lambda x: x[..., ::-1] if flag else x[:, :, 1::2],
        lambda x: x.reshape(x.shape[0], 1, *x.shape[1:]).reshape(x.shape),
    ]
    if math.prod(sizes) * n ** len(sizes) < 30_000:
        steps += [
            lambda x: nn.upsample(x, n),
            lambda x: nn.upsample(x, n, mode="linear", align_corners=flag),
            lambda x: nn.pixel_shuffle(x, 2) if x.ndim == 4 else x,
        ]
    if not is_local:
        steps += [
            lambda x: x * nn.sigmoid(nn.global_avg_pool(x)),
            lambda x: nn.group_norm(x, channels if flag else 1, a, b, eps=0.1),
            lambda x: nn.softmax(x, -1) * 9,
        ]
    return rng.choice(steps)


def draw_model(seed):
    """Return a model and its input."""
    rng = random.Random(seed)
    rank, is_local = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.6
    sizes = [rng.randint(*[(500, 5000), (30, 110), (12, 28)][rank - 1]) for _ in range(rank)]
    shape = (rng.choice([1, 1, 2, 3]), rng.choice(CHANNELS), *sizes)
    x = np.random.default_rng(seed).standard_normal(shape, "f")
    values, steps = [x], []
    for _ in range(rng.randint(1, 10)):
        step = draw_step(rng, values[-1].shape, is_local), [-1]
        if len(values) > 1 and rng.random() < 0.25:
            step = joined(rng), rng.sample([-1, rng.randrange(len(values))], 2)
        try:
            value = step[0](*(values[i] for i in step[1]))
        except ValueError:  # it does not suit this shape
            continue
        if value.size:
            values.append(value)
            steps.append(step)
    second = rng.randrange(len(values)) if rng.random() < 0.25 else None

    def model(x):
        values = [x]
        for function, inputs in steps:
            values.append(function(*(values[i] for i in inputs)))
        return (values[-1],) if second is None else (values[-1], values[second])

    return model, x


class InFile:
    """An out-of-core array."""

    def __init__(self, array, chunks=None):
        self._array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.writes = np.zeros(array.shape, int)

    def __getitem__(self, index):
        return self._array[index].copy()

    def __setitem__(self, index, values):
        self._array[index] = values
        self.writes[index] += 1


def assert_close(found, expected):
    for result, wanted in zip(found, expected, strict=True):
        tolerance = 2e-4 * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(result, wanted, atol=tolerance, rtol=0, strict=True)


def rolling_at_random(seed):
    """Have every stage that can roll do so, along any axis and in turns of any length that fits."""
    usual = StageCosts.options

    def options(costs, room):
        rolled = [
            each for axis in range(len(costs._sizes)) for each in costs.rolled_options(axis, room)
        ]
        drawn = (
            o._replace(cycles=random.Random(f"{seed} {o.extents} {o.rolling}").random())
            for o in rolled
        )
        return [*usual(costs, room), *drawn]

    return mock.patch.object(StageCosts, "options", options)


def check(seed, rolls=False):
    """Compare a network in tiles with its model on whole arrays. Return the call's plan."""
    (model, x), rng = draw_model(seed), random.Random(-seed)
    expected = model(x)
    convws.set_num_threads(rng.choice([1, 2, 3]))
    choosing = rolling_at_random(seed) if rolls else contextlib.nullcontext()
    with forced_target(l2_bytes=rng.choice([2**14, 2**20])), choosing:
        whole = convws.Network(model, x.shape).arena_bytes
        budget = rng.choice(
            [math.inf, 0, *(whole / MIB * rng.uniform(0.05, 0.7) for _ in range(6))]
        )
        settings = {"workspace_mb": budget, "pool": junk_pool(seed)}
        if rng.random() < 0.2:
            settings |= {"spill_pool": junk_pool(seed), "arena_mb": rng.choice([None, budget / 2])}
        net = convws.Network(model, (x.shape[0], *[None] * (x.ndim - 1)), **settings)
        outs = [np.full_like(each, np.nan, order=rng.choice("CCF")) for each in expected]
        given, targets = x, outs
        if seed % 4 == 0:
            given, *targets = (
                InFile(a, tuple(rng.randint(1, 1 + n // 2) for n in a.shape)) for a in (x, *outs)
            )
        counts = []
        net(given, out=targets, progress=lambda *count: counts.append(count))
        plan = net.plan(given, out=targets)
    assert_close(outs, expected)
    assert counts == sorted(set(counts))
    assert counts[-1][0] == counts[-1][1]
    assert plan.enlarged or plan.arena_bytes <= budget * MIB
    assert plan.work <= 8
    assert seed % 4 or all((each.writes == 1).all() for each in targets)
    return plan


def draw_signal_model(seed):
    """Return a model of strides, crops, padding and skips that can be streamed, and its input."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)

    def layer(kind, stride):
        taps, pair = rng.randint(1, 7), (rng.randint(0, 5), rng.randint(0, 5))
        settings = {"stride": stride, "dilation": rng.choice([1, 1, 2, 9]), "padding": [pair]}
        if kind is convws.Conv:
            settings["padding_mode"] = rng.choice(["zeros", "zeros", "reflect", "replicate"])
        w, bias = numbers.standard_normal((3, 3, taps), "f"), numbers.standard_normal(3, "f")
        return kind(w / math.sqrt(3 * taps), bias, **settings)

    def skip(depth):
        n = rng.choice([1, 2, 3, 4])
        inner = layer(convws.Conv, n), chain(depth + 1, False), layer(convws.Deconv, n)

        def block(x):
            y = inner[2](inner[1](inner[0](x)))
            return x + nn.pad(y, [(0, 400)])[..., : x.shape[-1]]

        return block

    def step(depth, changes_rate):
        a, b, n = rng.randint(0, 6), rng.randint(0, 6), rng.randint(2, 3)
        mode = rng.choice(["zeros", "reflect", "symmetric", "replicate"])
        steps = [
            *(nn.tanh, layer(convws.Conv, 1), layer(convws.Conv, 1), layer(convws.Deconv, 1)),
            *([skip(depth)] * 2 if depth < 2 and rng.random() < 0.4 else []),
            lambda x: x[..., a : x.shape[-1] - b],
            lambda x: nn.pad(x, [(a, b)], mode),
            lambda x: nn.max_pool(x, n, 1, n // 2),
        ]
        others = [
            *(layer(convws.Conv, n), layer(convws.Deconv, n)),
            lambda x: nn.avg_pool(x, n + 1, n, 1, ceil_mode=a > 2),
            lambda x: nn.upsample(x, n, mode="linear" if a > 2 else "nearest"),
            lambda x: x[..., a : x.shape[-1] - b : n],
        ]
        return rng.choice(steps + others * changes_rate)

    def chain(depth, changes_rate):
        steps = [step(depth, changes_rate) for _ in range(rng.randint(1, 3 if depth else 5))]
        return lambda x: functools.reduce(lambda y, each: each(y), steps, x)

    body = chain(0, True)
    return lambda x: (body(x),), numbers.standard_normal((2, 3, rng.randint(3000, 4000)), "f")


def streamed(stream, blocks, axis=-1):
    """Return each result, joined."""
    pieces = [*map(stream.push, blocks), stream.finish()]
    by_result = zip(*pieces) if isinstance(pieces[0], tuple) else [pieces]
    return [np.concatenate(each, axis) for each in by_result]


def check_stream(seed, draw=draw_model):
    """Compare a stream with its model on the whole input. Return whether it could be streamed."""
    (model, x), rng = draw(seed), random.Random(-seed)
    axis, settings = rng.randrange(2, x.ndim), {"workspace_mb": rng.choice([0, 1024])}
    stream = convws.Network(model, pool=junk_pool(seed), **settings).stream(axis)
    length, count = x.shape[axis], rng.choice([0, 3, 20])
    places = range(min(length, 30)), range(length), range(length)[-30:]
    blocks = np.split(x, sorted(n for each in places for n in rng.choices(each, k=count)), axis)
    try:
        stream.push(blocks[0])
    except ValueError as error:
        if "cannot be streamed" in str(error):
            return False
        raise
    with contextlib.suppress(ValueError):  # the model may refuse so short an input
        stream.finish()
    assert_close(streamed(stream, blocks, axis), model(x))
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--rolling", action="store_true", help="roll wherever that is possible")
    parser.add_argument("--streams", action="store_true", help="feed the input in blocks")
    options, failures, rolled = parser.parse_args(), 0, 0
    for seed in range(options.seed, options.seed + options.cases):
        try:
            if options.streams:
                rolled += check_stream(seed, draw_signal_model if seed % 2 else draw_model)
            else:
                rolled += "rolling" in str(check(seed, options.rolling))
        except Exception:
            failures += 1
            print(
                f"FAILED: python tests/helpers/random_models.py --cases 1 --seed {seed}",
                "--rolling" * options.rolling + "--streams" * options.streams,
            )
            print(traceback.format_exc(), flush=True)
    print(f"{options.cases} cases, {rolled} rolled, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
