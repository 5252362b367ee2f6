"""Files that were exported at one size, and are run at another."""

import re

import numpy as np
import pytest

from convws import Network
from onnx_models import export, make_model

torch = pytest.importorskip("torch")
F = torch.nn.functional

OWN, FREE = (1, 4, 64, 64), (1, 4, None, None)
OTHERS = [(1, 4, 128, 192), (1, 4, 32, 128), (1, 4, 64, 128), (1, 4, 70, 50), (3, 4, 64, 64)]
W = torch.linspace(-1, 1, 4 * 4 * 9).reshape(4, 4, 3, 3)


def sizes(x):
    """As plain numbers, which is how both exporters see them at the latest."""
    return int(x.shape[2]), int(x.shape[3])


def shuffled(x):
    return F.pixel_shuffle(F.conv2d(F.pixel_unshuffle(x, 2), torch.ones(4, 16, 1, 1)), 2)


def padded_to_multiple(x, multiple):
    height, width = sizes(x)
    return F.pad(x, (0, -width % multiple, 0, -height % multiple))


HOLD_SIZES = {
    "pixel unshuffle": shuffled,
    "rows": lambda x: x.reshape(-1, sizes(x)[1]),
    "flat planes": lambda x: x.reshape(1, -1, sizes(x)[0] * sizes(x)[1]),
    "crop": lambda x: F.conv2d(x, W, padding=2)[..., : sizes(x)[0], : sizes(x)[1]],
    "lower half": lambda x: x[:, :, sizes(x)[0] // 2 :],
    "centre": lambda x: x[..., sizes(x)[1] // 8 : -(sizes(x)[1] // 8)],
    "last row": lambda x: x[:, :, sizes(x)[0] - 1],
    "resize": lambda x: F.interpolate(F.max_pool2d(x, 2), sizes(x), mode="bilinear"),
    "spread mean": lambda x: F.interpolate(x.mean((2, 3), keepdim=True), sizes(x)),
    "whole mean": lambda x: F.avg_pool2d(x, sizes(x)),
    "column maximum": lambda x: F.max_pool2d(x, (sizes(x)[0], 1)),
    "adaptive mean": torch.nn.AdaptiveAvgPool2d(32),
    "adaptive maximum": lambda x: F.adaptive_max_pool2d(x, 2),
    "pad to a multiple": lambda x: padded_to_multiple(x, 24),
    "area": lambda x: x / (sizes(x)[0] * sizes(x)[1]),
}
HOLD_NONE = {
    "layers": lambda x: F.avg_pool2d(F.max_pool2d(F.conv2d(x, W, padding=1), 2), 2) * 0.5,
    "head": lambda x: F.adaptive_avg_pool2d(x, 1).view(x.shape[0], -1),
    "scale factor": lambda x: F.interpolate(x, scale_factor=2),
    "margins": lambda x: x[:, 1:, 4:-4, 1::2].flip(2),
    "ends": lambda x: x[:, :, 0] + x[:, :, -1],
    "reflect": lambda x: F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), W),
    "circular": lambda x: F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), W),
    "causal": lambda x: F.conv2d(x, W, padding=(1, 32), dilation=(1, 16))[..., :-32],
}
EXPORTERS = pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])


def load(function, dynamo, tmp_path):
    if dynamo:
        pytest.importorskip("onnxscript")
    return Network.from_onnx(export(function, OWN, tmp_path / "model.onnx", dynamo=dynamo), FREE)


def assert_right(net, function, shape):
    x = np.random.default_rng(0).standard_normal(shape, "f")
    found = net(x)
    np.testing.assert_allclose(found, function(torch.tensor(x)).numpy(), atol=1e-4, strict=True)


@EXPORTERS
@pytest.mark.parametrize("name", HOLD_SIZES)
def test_a_written_size_is_right_or_refused(name, dynamo, tmp_path):
    net = load(function := HOLD_SIZES[name], dynamo, tmp_path)
    assert_right(net, function, OWN)
    for shape in OTHERS[:-1]:
        try:
            net.plan(shape)
        except ValueError as error:
            assert re.search(r"cannot run on an input of shape .*: [A-Z]\w+ '", str(error))  # noqa: PT017
        else:
            assert_right(net, function, shape)


@EXPORTERS
@pytest.mark.parametrize("name", HOLD_NONE)
def test_a_file_with_no_written_size_runs_at_any(name, dynamo, tmp_path):
    net = load(function := HOLD_NONE[name], dynamo, tmp_path)
    for shape in OTHERS:
        assert_right(net, function, shape)


@pytest.mark.parametrize(
    ("body", "opset", "constant"),
    [
        ("y = Upsample(x, k)", 9, [1, 1, 100 / 64, 100 / 64]),
        ("y = ConvTranspose<strides=[2,2], output_shape=[128,128]>(x, k)", 17, (4, 1, 3, 3)),
        ("y = Conv<strides=[2,2], pads=[0,0,1,1]>(x, k)", 17, (1, 4, 3, 3)),
        ("y = Pad(x, k)", 17, [0] * 8),
        ("p = Pad(x, k) y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(p)", 17, [0] * 6 + [1, 1]),
    ],
)
def test_sizes_that_other_exporters_write(body, opset, constant):
    shape = (1, 4, 65, 65)
    with pytest.raises(ValueError, match=r"'[yp]': it seems to hold sizes"):
        Network.from_onnx(make_model(body, OWN, opset, k=constant), shape)
    Network.from_onnx(make_model(body, (1, 4, "h", "w"), opset, k=constant), shape)


@pytest.mark.parametrize("target", [[1, 4, -1], [0, 2, -1], [1, 2, 2, -1]])
def test_a_reshape_that_writes_only_channels_runs_at_any_size(target):
    net = Network.from_onnx(make_model("y = Reshape(x, k)", OWN, k=target), FREE)
    for shape in OTHERS:
        assert_right(net, lambda x: x.reshape(len(x), *target[1:]), shape)
