"""Absurd input gets a clear refusal or the right answer, and huge input works."""

import numpy as np
import pytest

import convws
from allocation import peak_bytes

X, W = np.arange(1.0, 5.0).reshape(1, 1, 4), np.array([[[1.0, 10.0]]])
FAR = 2**39


@pytest.mark.parametrize("name", ["stride", "padding", "dilation"])
@pytest.mark.parametrize("value", [2**62, 2**70])
def test_settings_past_the_limit_are_refused(operation, name, value):
    with pytest.raises(ValueError, match=rf"{name} must be .* at most 2\*\*40"):
        getattr(convws, operation)(X, W, **{name: value})


def test_output_padding_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="output_padding"):
        convws.deconv(X, W, stride=2, output_padding=2**62)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"stride": FAR}, [21]),
        ({"stride": FAR, "padding": FAR}, [0, 21, 0]),
        ({"stride": FAR, "padding": FAR, "padding_mode": "circular"}, [21, 21, 21]),
        ({"dilation": FAR, "padding": "causal"}, [10, 20, 30, 40]),
    ],
)
def test_huge_settings_give_the_right_answer(algorithm, settings, expected):
    assert convws.conv(X, W, algorithm=algorithm, **settings).ravel().tolist() == expected


def test_a_huge_deconv_stride_cropped_to_one_window(algorithm):
    y = convws.deconv(X, W, stride=FAR, padding=[(FAR - 1, 2 * FAR)], algorithm=algorithm)
    assert y.ravel().tolist() == [0, 2, 20]


def test_a_deconv_stride_of_a_million(algorithm):
    y = convws.deconv(X, W, stride=10**6, algorithm=algorithm).ravel()
    assert y[np.flatnonzero(y)].tolist() == [1, 10, 2, 20, 3, 30, 4, 40]
    assert y[2 * 10**6 + 1] == 30


def test_an_output_of_petabytes_is_refused(algorithm):
    image, kernel = np.ones((1, 1, 4, 4)), np.ones((1, 1, 3, 3))
    with pytest.raises(MemoryError):
        convws.conv(image, kernel, padding=2**23, algorithm=algorithm)
    with pytest.raises(ValueError, match="too large for any array"):
        convws.conv(image, kernel, padding=FAR, algorithm=algorithm)


@pytest.mark.parametrize("backward", [False, True])
def test_planning_a_giant_builds_no_giant_table(algorithm, backward):
    def plan(side):
        shapes = (1, 2, side, side), (2, 2, 3, 3)
        convws.plan_conv(*shapes, padding=1, algorithm=algorithm, backward=backward)

    plan(8)  # imports
    assert peak_bytes(lambda: plan(2**22)) < 2**20


def test_rank():
    x, w = np.ones((1, 1, 3, *[1] * 28, 3)), np.ones((1, 1, 2, *[1] * 28, 2))
    assert convws.conv(x, w).ravel().tolist() == [4] * 4
    with pytest.raises(ValueError, match="1 to 30 kernel axes"):
        convws.conv(x[..., None], w[..., None])


def test_a_million_taps():
    x, w = np.ones((1, 1, 10**6 + 9)), np.ones((1, 1, 10**6))
    np.testing.assert_allclose(convws.conv(x, w), np.full((1, 1, 10), 1e6), rtol=1e-9)


def test_elements_past_32_bits(algorithm, tmp_path):
    step = 2**30
    x = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(1, 1, 5 * step + 2))
    x[..., ::step], x[..., 1::step] = range(6), 1
    y = convws.conv(x, W.astype("float32"), stride=step, algorithm=algorithm)
    assert y.ravel().tolist() == [10, 11, 12, 13, 14, 15]


def test_more_than_32_bits_of_positions():
    """The gradient of a broadcast array visits every position, and needs no memory for them."""
    shape = (2**11 + 1, 1, 2**20)
    ones = np.broadcast_to(np.ones(shape[1:], np.float32), shape)
    w = np.ones((1, 1, 1), np.float32)
    found = convws.conv_backward(ones, shape, w, needs=("bias",)).bias
    np.testing.assert_allclose(found, [2**31 + 2**20], rtol=1e-5)
