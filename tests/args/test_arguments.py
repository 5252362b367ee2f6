"""Every accepted way to spell a call means the same thing."""

import inspect

import numpy as np
import pytest

import convws
import reference
from algorithms import assert_matches
from layouts import WRITABLE_LAYOUTS, stepped
from problems import ORDINARY, Problem, conv, deconv

COMMON_KEYWORDS = {"workspace_mb", "channels_last", "dtype", "algorithm", "out", "pool", "progress"}
RANKED_FORMS = [("conv", "conv"), ("deconv", "deconv"), ("conv_transpose", "deconv")]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("prefix", "operation"), RANKED_FORMS)
def test_ranked_form(prefix, operation, rank):
    problem = Problem(operation, (2, 3) + (5,) * rank, (3, 3) + (2,) * rank, {"stride": 2})
    function = getattr(convws, f"{prefix}{rank}d")
    assert_matches(function(*problem.integers(), stride=2), problem.expected)
    assert set(inspect.signature(function).parameters) >= COMMON_KEYWORDS


def test_positional_order_of_conv():
    problem = conv((1, 4, 17), (4, 1, 3), stride=2, padding=1, dilation=3, groups=4)
    assert_matches(convws.conv(*problem.integers(), 2, 1, 3, 4), problem.expected)


def test_positional_order_of_deconv():
    problem = deconv(
        (1, 4, 9), (4, 1, 3), stride=5, padding=2, output_padding=1, groups=4, dilation=3
    )
    assert_matches(convws.deconv(*problem.integers(), 5, 2, 1, 4, 3), problem.expected)


@pytest.mark.parametrize("name", ["stride", "dilation"])
@pytest.mark.parametrize("two", [2, np.int32(2), (2,), [2, 2], (np.int64(2), 2)], ids=repr)
def test_spellings_of_a_step(operation, name, two):
    problem = Problem(operation, (1, 2, 7, 8), (2, 2, 3, 2), {name: 2})
    assert_matches(getattr(convws, operation)(*problem.integers(), **{name: two}), problem.expected)


def test_unbatched_input(operation, algorithm):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    assert_matches(problem.run(x[3], w, bias, algorithm=algorithm), problem.expected[3], algorithm)


@pytest.mark.parametrize("samples", [slice(None), 3], ids=["batched", "unbatched"])
def test_channels_last(operation, algorithm, samples):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    x = np.moveaxis(x, 1, -1)[samples].copy()
    y = problem.run(x, w, bias, channels_last=True, algorithm=algorithm)
    assert_matches(y, np.moveaxis(problem.expected, 1, -1)[samples], algorithm)


def test_empty_batch(operation, algorithm):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    y = problem.run(x[:0], w, bias, algorithm=algorithm)
    assert (y.shape, y.dtype) == ((0, *problem.expected.shape[1:]), x.dtype)


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_out_of_any_strides_is_filled_and_returned(operation, algorithm, layout):
    problem = ORDINARY[operation]
    out = WRITABLE_LAYOUTS[layout](np.full(problem.expected.shape, np.nan, "float32"))
    assert problem.run(*problem.integers(), out=out, algorithm=algorithm) is out
    assert_matches(out, problem.expected, algorithm)


def test_gaps_in_out_are_not_written(operation, algorithm):
    problem = ORDINARY[operation]
    out = stepped(np.zeros(problem.expected.shape, "float32"))
    problem.run(*problem.integers(), out=out, algorithm=algorithm)
    assert np.count_nonzero(~np.isnan(out.base)) == out.size


def test_inputs_are_not_written(operation, algorithm):
    problem = ORDINARY[operation]
    arrays = problem.integers()
    problem.run(*arrays, algorithm=algorithm)
    for array, original in zip(arrays, problem.integers()):
        np.testing.assert_array_equal(array, original)


def test_result_survives_later_calls(operation, algorithm):
    problem = ORDINARY[operation]
    y = problem.run(*problem.integers(), algorithm=algorithm)
    problem.run(*problem.noise(), algorithm=algorithm)
    assert_matches(y, problem.expected, algorithm)


@pytest.mark.parametrize("name", ["same", "same_lower"])
@pytest.mark.parametrize("size", range(8, 14))
def test_same_deconv_crops_or_extends_to_output_size(name, size):
    x, w, bias = deconv((1, 2, 3), (2, 3, 5)).integers("int64")
    geometry = {"stride": 3, "padding": name, "output_size": [size]}
    y = convws.deconv(x.astype("float32"), w.astype("float32"), bias, **geometry)
    assert_matches(y, reference.deconv(x, w, bias, **geometry))
