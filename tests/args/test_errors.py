"""A bad argument is refused, by name, before anything is written."""

import math

import numpy as np
import pytest

import convws
from layouts import read_only


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def call(operation, **changes):
    """Spoil a call that is valid for either operation, and whose result is (2, 4, 8, 9)."""
    arguments = {"x": ones(2, 4, 8, 9), "w": ones(4, 4, 3, 3), "padding": 1}
    return getattr(convws, operation)(**arguments | changes)


def assert_refused(operation, changes, error, message):
    out = np.full((2, 4, 8, 9), np.nan, "float32")
    with pytest.raises(error, match=message):
        call(operation, **{"out": out} | changes)
    assert np.isnan(out).all()


def table(rows):
    return pytest.mark.parametrize(("changes", "message"), list(rows.values()), ids=list(rows))


BAD_VALUES = {
    "x-with-too-many-axes": ({"x": ones(1, 2, 4, 8, 9)}, r"\bx\b"),
    "bare-image": ({"x": ones(8, 9)}, r"\bx\b"),
    "w-without-a-kernel": ({"w": ones(4, 4)}, r"\bw\b"),
    "empty-kernel": ({"w": ones(4, 4, 0, 3)}, r"\bw\b|kernel"),
    "channels-differ": ({"x": ones(2, 5, 8, 9)}, r"(?s)(?=.*channel)(?=.*5)(?=.*4)"),
    "channels-last-by-mistake": ({"x": ones(2, 8, 9, 4)}, "channels_last"),
    "bias-too-short": ({"bias": ones(3)}, r"(?s)(?=.*bias)(?=.*3)(?=.*4)"),
    "bias-matrix": ({"bias": ones(4, 4)}, "bias"),
    "zero-groups": ({"groups": 0}, "groups"),
    "groups-do-not-divide": ({"groups": 3}, "groups"),
    "zero-stride": ({"stride": 0}, "stride"),
    "negative-stride": ({"stride": (1, -2)}, r"(?s)stride.*-2"),
    "three-strides": ({"stride": (1, 1, 1)}, "stride"),
    "zero-dilation": ({"dilation": 0}, "dilation"),
    "three-dilations": ({"dilation": (1, 1, 1)}, "dilation"),
    "negative-padding": ({"padding": -1}, r"(?s)padding.*-1"),
    "negative-padding-after": ({"padding": [1, (1, -1)]}, "padding"),
    "flat-padding-list": ({"padding": (1, 1, 1, 1)}, "padding"),
    "padding-triple": ({"padding": [1, (1, 1, 1)]}, "padding"),
    "unknown-padding": ({"padding": "half"}, r"(?s)(?=.*padding)(?=.*half)(?=.*same)"),
    "negative-budget": ({"workspace_mb": -1}, r"(?s)workspace_mb.*-1"),
    "nan-budget": ({"workspace_mb": math.nan}, r"(?s)workspace_mb.*nan"),
    "unknown-algorithm": ({"algorithm": "magic"}, r"(?s)(?=.*algorithm)(?=.*magic)(?=.*im2col)"),
    "out-of-wrong-shape": ({"out": ones(2, 4, 8, 8)}, r"(?s)(?=.*\bout\b)(?=.*\(2, 4, 8, 9\))"),
    "read-only-out": ({"out": read_only(ones(2, 4, 8, 9))}, r"\bout\b"),
}

BAD_TYPES = {
    "text-x": ({"x": np.full((2, 4, 8, 9), "a")}, r"\bx\b"),
    "object-w": ({"w": ones(4, 4, 3, 3, dtype=object)}, r"\bw\b"),
    "masked-x": ({"x": np.ma.masked_less(ones(2, 4, 8, 9), 2)}, "mask"),
    "complex-bias": ({"bias": ones(4, dtype="complex64")}, "bias"),
    "fractional-stride": ({"stride": 1.5}, "stride"),
    "fractional-dilation": ({"dilation": (1, 1.5)}, "dilation"),
    "fractional-padding": ({"padding": 0.5}, "padding"),
    "fractional-groups": ({"groups": 1.5}, "groups"),
    "text-budget": ({"workspace_mb": "64"}, "workspace_mb"),
    "list-out": ({"out": [0.0]}, r"\bout\b"),
    "integer-out-for-floats": ({"out": ones(2, 4, 8, 9, dtype="int64")}, r"\bout\b"),
    "pool-is-a-number": ({"pool": 64}, "pool"),
    "progress-is-text": ({"progress": "bar"}, "progress"),
}

BAD_CONV_VALUES = {
    "kernel-larger-than-input": ({"w": ones(4, 4, 11, 3)}, "kernel"),
    "dilated-kernel-larger-than-input": ({"dilation": 5}, "kernel"),
    "modes-of-another-rank": ({"padding_mode": ("zeros",) * 5}, "padding_mode must have one item"),
    "unknown-mode": ({"padding_mode": "wrap"}, r"(?s)(?=.*padding_mode)(?=.*circular)"),
}

BAD_DECONV_VALUES = {
    "output-padding-of-a-whole-stride": ({"stride": 2, "output_padding": 2}, "output_padding"),
    "negative-output-padding": ({"output_padding": -1}, "output_padding"),
    "output-size-too-large": ({"stride": 2, "output_size": (17, 17)}, "output_size"),
    "output-size-too-small": ({"stride": 2, "output_size": (14, 17)}, "output_size"),
    "three-output-sizes": ({"output_size": (8, 9, 9)}, "output_size"),
    "same-short-by-a-stride": (
        {"stride": 2, "padding": "same", "output_size": (19, 18)},
        "output_size",
    ),
    "everything-cropped": ({"padding": 6}, "padding"),
    "conv-weights": ({"w": ones(6, 4, 3, 3)}, r"\bconv\b"),
}


def test_the_unspoiled_call_is_valid(operation):
    out = ones(2, 4, 8, 9)
    assert call(operation, out=out) is out


@table(BAD_VALUES)
def test_bad_value(operation, changes, message):
    assert_refused(operation, changes, ValueError, message)


@table(BAD_TYPES)
def test_bad_type(operation, changes, message):
    assert_refused(operation, changes, TypeError, message)


@table(BAD_CONV_VALUES)
def test_bad_value_for_conv(changes, message):
    assert_refused("conv", changes, ValueError, message)


@table(BAD_DECONV_VALUES)
def test_bad_value_for_deconv(changes, message):
    assert_refused("deconv", changes, ValueError, message)


@pytest.mark.parametrize("rank", [1, 3])
def test_ranked_form_checks_the_rank(operation, rank):
    assert_refused(f"{operation}{rank}d", {}, ValueError, r"\bw\b")


@pytest.mark.parametrize(
    ("name", "shape"), [("x", (2, 4, 8, 9)), ("w", (4, 4, 3, 3)), ("bias", (4,))]
)
def test_out_overlaps_an_input_by_one_element(operation, name, shape):
    size = math.prod(shape)
    memory = ones(size + 2 * 4 * 8 * 9 - 1)
    arrays = {name: memory[:size].reshape(shape), "out": memory[size - 1 :].reshape(2, 4, 8, 9)}
    with pytest.raises(ValueError, match=r"\bout\b"):
        call(operation, **arrays)
    assert (memory == 1).all()


@pytest.mark.parametrize(
    ("name", "value"), [("stride", 0), ("groups", 3), ("padding", -1), ("workspace_mb", math.nan)]
)
def test_plans_check_their_arguments_too(operation, name, value):
    with pytest.raises(ValueError, match=name):
        getattr(convws, f"plan_{operation}")((2, 4, 8, 9), (4, 4, 3, 3), **{name: value})


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_bad_thread_count_changes_nothing(count, error):
    convws.set_num_threads(3)
    with pytest.raises(error):
        convws.set_num_threads(count)
    assert convws.get_num_threads() == 3
