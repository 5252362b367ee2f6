"""A stream's outputs, joined, are the whole input's; and each comes as soon as it is final."""

import random

import numpy as np
import pytest
from onnx import parser

import convws
import random_models
from allocation import PYTHON_OBJECT_BYTES, peak_bytes
from convws import nn
from convws._cpu.jit.compiler import Kernel
from convws._network.building import recording
from convws._network.planning.lowering import Lowerer
from random_models import assert_close, check_stream, draw_signal_model, streamed

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 4, 3000), "f")


def conv(taps, kind=convws.Conv, channels=4, **settings):
    w = RNG.standard_normal((channels, channels, taps), "f") / (channels * taps) ** 0.5
    return kind(w, RNG.standard_normal(channels, "f"), **settings)


CAUSAL = [conv(3, dilation=2**n, padding=[(2 * 2**n, 0)]) for n in range(6)]
SAME, CHOMPED, MIRRORED = conv(5, padding=2), conv(3, padding=2), conv(4)
DOWN, UP = conv(3, stride=2, padding=[(2, 0)]), conv(4, convws.Deconv, stride=2)


def causal(x):
    for layer in CAUSAL:
        x = x + nn.tanh(layer(x))
    return x


CAUSAL_MODELS = {
    "dilated": causal,
    "chomped": lambda x: CHOMPED(CHOMPED(x)[..., :-2])[..., :-2],
    "down and up": lambda x: UP(causal(DOWN(x)))[..., : x.shape[-1]],
    "pointwise": lambda x: 2 * x,
}
MODELS = CAUSAL_MODELS | {
    "looks ahead": lambda x: SAME(SAME(x)),
    "mirrors its start": lambda x: MIRRORED(nn.pad(x, [(3, 0)], "reflect")),
    "mirrors its end": lambda x: MIRRORED(nn.pad(x, [(0, 30)], "reflect")),
    "pads what it has mirrored": lambda x: nn.pad(nn.pad(x, [(20, 90)], "reflect"), [(5, 5)]),
    "crops, then pads": lambda x: SAME(SAME(x)[..., 3:-7]),
    "crops to its input, then pads": lambda x: SAME(UP(DOWN(x))[..., : x.shape[-1]]),
    "starts with padding": lambda x: nn.pad(x, [(9, 9)]),
    "two rates": lambda x: (y := DOWN(x), UP(UP(y)), y.argmax(1)),
    "resizes": lambda x: nn.upsample(nn.max_pool(x, 3, 3), 2, mode="linear"),
}


def blocks_of(x, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 1, 2, 7, 64, 481]) for _ in range(40)]
    return np.split(x[..., : sum(lengths)], np.cumsum(lengths)[:-1], axis=-1)


@pytest.mark.parametrize("name", MODELS)
def test_joined_outputs_are_the_whole_inputs(name):
    stream = convws.Network(MODELS[name]).stream()
    for seed in range(4):  # each starts afresh
        blocks = blocks_of(X, seed)
        expected = MODELS[name](np.concatenate(blocks, -1))
        assert_close(streamed(stream, blocks), expected if name == "two rates" else [expected])


@pytest.mark.parametrize("name", CAUSAL_MODELS)
def test_a_causal_model_returns_as_much_as_it_is_given(name):
    stream = convws.Network(MODELS[name]).stream()
    for block in blocks_of(X, 1):
        assert stream.push(block).shape == block.shape
    assert stream.finish().shape == (2, 4, 0)


@pytest.mark.parametrize(("layer", "held"), [(SAME, 2), (conv(3, stride=2), 0), (UP, 2)])
def test_outputs_come_as_soon_as_they_are_final(layer, held):
    stream, count = convws.Network(layer).stream(), 0
    for length in range(1, 40):
        count += stream.push(X[..., length - 1 : length]).shape[-1]
        assert length < 3 or count == layer(X[..., :length]).shape[-1] - held


@pytest.mark.parametrize("first", range(0, 60, 30))
def test_random_signal_models_and_blocks(first):
    assert all(check_stream(seed, draw_signal_model) for seed in range(first, first + 30))


def test_random_models_of_any_rank_stream_or_are_refused():
    assert 5 < sum(map(check_stream, range(40))) < 40


def test_later_pushes_neither_plan_nor_compile(monkeypatch):
    stream = convws.Network(MODELS["crops to its input, then pads"]).stream()
    results = [stream.push(X[..., :480])]
    for owner, name in ((Lowerer, "lower"), (Kernel, "body"), (recording.Recording, "__init__")):
        monkeypatch.setattr(owner, name, None)
    results += map(stream.push, np.split(X[..., 480:], [480, 481, 500], -1))
    monkeypatch.undo()
    joined = np.concatenate([*results, stream.finish()], -1)
    assert_close([joined], [MODELS["crops to its input, then pads"](X)])


def test_a_long_block_and_a_long_stream_keep_to_the_budget():
    pool, x = convws.WorkspacePool(limit_mb=1), np.tile(X, 100)
    stream = convws.Network(causal, workspace_mb=1, pool=pool).stream()
    assert_close([stream.push(x)], [causal(x)])
    assert peak_bytes(lambda: stream.push(x)) < x.nbytes + 2**20 + PYTHON_OBJECT_BYTES


@pytest.mark.parametrize("name", ["dilated", "two rates", "mirrors its end"])
def test_a_stream_outlasts_its_graph(name):
    x = RNG.standard_normal((1, 4, 1_000_003), "f")
    blocks = np.split(x, [17, 500_000, 500_100], -1)
    expected = MODELS[name](x)
    found = streamed(convws.Network(MODELS[name]).stream(), blocks)
    assert_close(found, expected if name == "two rates" else [expected])


def test_a_history_longer_than_the_first_graph():
    layer, x = conv(2, dilation=600_000, padding=[(600_000, 0)]), np.tile(X[:1], 300)
    assert_close(streamed(convws.Network(layer).stream(), np.split(x, 3, -1)), [layer(x)])


def test_other_axes_dtypes_and_inputs():
    def model(x, gain):
        return (SAME(x.T[None] / 100)[0].T * gain).astype("int16")

    x, gain = RNG.integers(-999, 999, (500, 4), "int16"), RNG.uniform(0, 9, (500, 1))
    net = convws.Network(model, dtype="float64")
    stream = net.stream(axis=0)
    pieces = [stream.push((x[i : i + 70], gain[i : i + 70])) for i in range(0, 500, 70)]
    np.testing.assert_array_equal(np.concatenate([*pieces, stream.finish()]), net((x, gain)))


def test_a_padded_network():
    net = convws.Network(lambda x: UP(DOWN(x))[..., :-2] + x, (2, 4, None), pad="replicate")
    blocks = np.split(X[..., :301], [1, 100, 203], -1)
    assert_close(streamed(net.stream(), blocks), [net(X[..., :301])])


def test_a_file_that_was_written_for_one_length():
    text = """<ir_version: 8, opset_import: ["": 17]>
    sums (float[1, 1, 8] x) => (float[1, 1, 8] y) <float[1, 1, 2] w = {1, 1}> {
        y = Conv <pads = [1, 0]> (x, w)
    }"""
    stream = convws.Network.from_onnx(parser.parse_model(text)).stream()
    assert stream.finish().shape == (1, 1, 0)
    assert [stream.push([[[n]]]).item() for n in (1, 2, 5)] == [1, 3, 7]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: SAME(x) * nn.global_avg_pool(x), r"step 1 \(.*needs the whole axis"),
        (lambda x: nn.group_norm(SAME(x), 2), r"step 1 \(.*needs the whole axis"),
        (lambda x: nn.softmax(x, -1), r"step 0 \(softmax.*needs the whole axis"),
        (lambda x: x.sum(-1), "needs the whole axis"),
        (lambda x: SAME(x[..., ::-1]), "needs the whole axis"),
        (conv(3, padding=1, padding_mode="circular"), "needs the whole axis"),
        (conv(3, stride=2, padding="same"), r"step 0 \(conv 3\) reads rows that are padded"),
        (lambda x: x[..., -(y := nn.upsample(nn.max_pool(x, 4), 4)).shape[-1] :] + y, "cropped"),
        (lambda x: SAME(nn.pad(x, [(x.shape[-1] % 2, 0)])[..., ::2]), "depends on the length"),
        (lambda x: nn.pad(x, [(0, 2)], "circular"), "needs the whole axis"),
        (lambda x: nn.pad(nn.pad(x, [(2, 0)], "circular"), [(9, 9)]), "needs the whole axis"),
        (lambda x: x / x.shape[-1], "depends on the length"),
        (lambda x: nn.upsample(x, 2, mode="linear", align_corners=True), "depends on the length"),
        (lambda x: x + np.arange(x.shape[-1], dtype="f"), "constant as long as"),
        (lambda x: nn.concat([x, x], 2), "keep pace"),
        (lambda x: x[..., :10], "whole axis|keep pace"),
    ],
)
def test_a_step_that_needs_the_whole_axis_is_named(model, message):
    with pytest.raises(ValueError, match=f"cannot be streamed.*({message})"):
        convws.Network(model).stream().push(X[..., :100])


def test_a_resize_to_a_skips_length_needs_a_pad():
    text = """<ir_version: 8, opset_import: ["": 17]>
    skip (float[2, 4, n] x) => (float[2, 4, n] y) {
        low = MaxPool <kernel_shape = [2], strides = [2]> (x)
        size = Shape(x)
        high = Resize <mode = "linear"> (low, "", "", size)
        y = Add(x, high)
    }"""
    with pytest.raises(ValueError, match=r"resized.*give the network a pad"):
        convws.Network.from_onnx(parser.parse_model(text)).stream().push(X)
    net, x = convws.Network.from_onnx(parser.parse_model(text), pad="reflect"), X[..., :301]
    assert_close(streamed(net.stream(), np.split(x, [100, 203], -1)), [net(x)])


def test_a_bad_block_changes_nothing():
    stream = convws.Network(causal, (None, 4, None)).stream()
    with pytest.raises(ValueError, match="must have shape"):
        stream.push(X[:, :3])
    first = stream.push(X[..., :100])
    with pytest.raises(ValueError, match="only along axis 2"):
        stream.push(X[:1, :, 100:])
    with pytest.raises(TypeError, match="block"):
        stream.push(X * 1j)
    assert_close([np.concatenate([first, stream.push(X[..., 100:])], -1)], [causal(X)])
    stream.finish()
    assert_close([stream.push(X[:1])], [causal(X[:1])])


def test_an_interrupted_push_is_not_passed_over():
    class Failing(random_models.InFile):
        def __getitem__(self, index):
            if (part := super().__getitem__(index)).size > 1:
                raise KeyboardInterrupt
            return part

    stream = convws.Network(causal).stream()
    with pytest.raises(KeyboardInterrupt):
        stream.push(Failing(X))
    for call in (lambda: stream.push(X), stream.finish):
        with pytest.raises(RuntimeError, match="interrupted"):
            call()
    assert_close([stream.push(X)], [causal(X)])
