"""What is computed in which dtype, and where it is rounded."""

import numpy as np
import pytest

import convws
from algorithms import assert_matches
from problems import ORDINARY


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "result_dtype"),
    [
        ("float32", "float64", "float64"),
        ("float64", "float32", "float64"),
        ("uint8", "float32", "float32"),
        ("int32", "float32", "float64"),
        ("float32", "int8", "float32"),
        ("float16", "float32", "float32"),
        ("int8", "uint16", "int64"),
        ("bool", "bool", "int64"),
    ],
)
def test_default_dtype(operation, algorithm, x_dtype, w_dtype, result_dtype):
    problem = ORDINARY[operation]
    x, w, _ = (np.abs(array) for array in problem.integers("int64"))
    x, w = x.astype(x_dtype), w.astype(w_dtype)
    y = problem.run(x, w, algorithm=algorithm)
    assert y.dtype == result_dtype
    np.testing.assert_allclose(y, problem.reference(x, w), rtol=0, atol=1e-2)


def test_bias_does_not_widen_the_result(operation):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers("float32")
    y = problem.run(x, w, bias.astype("float64"))
    assert y.dtype == "float32"
    assert_matches(y, problem.expected)


def test_dtype_argument_sets_the_precision(operation, algorithm):
    problem = ORDINARY[operation]
    arrays = problem.noise("float32")
    y = problem.run(*arrays, dtype="float64", algorithm=algorithm)
    assert y.dtype == "float64"
    np.testing.assert_allclose(y, problem.reference(*arrays), rtol=0, atol=1e-12)


def test_narrower_out_is_rounded_once(operation, algorithm):
    problem = ORDINARY[operation]
    arrays = problem.noise("float64")
    out = np.empty(problem.expected.shape, "float32")
    problem.run(*arrays, out=out, algorithm=algorithm)
    np.testing.assert_array_equal(out, problem.reference(*arrays).astype("float32"))


def test_float16_is_summed_in_float32(algorithm):
    # A float16 sum of ones stops growing at 2048.
    ones = np.ones((1, 1000, 3), "float16")
    y = convws.conv(ones, ones, algorithm=algorithm)
    assert (y.dtype, y.item()) == ("float16", 3000)


def test_integers_are_exact_beyond_float64(operation, algorithm):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers("int64")
    x = x * 2**53 + 1
    y = problem.run(x, w, bias, algorithm=algorithm)
    np.testing.assert_array_equal(y, problem.reference(x, w, bias), strict=True)


@pytest.mark.parametrize("real", ["x", "w", "neither"])
def test_complex_is_not_conjugated(operation, algorithm, dtype, real):
    problem = ORDINARY[operation]
    x, w, bias = (array + 1j * np.flip(array) for array in problem.integers(dtype))
    x, w = x.real if real == "x" else x, w.real if real == "w" else w
    y = problem.run(x, w, bias, algorithm=algorithm)
    assert y.dtype == bias.dtype
    assert_matches(y, problem.reference(x, w, bias).round(), algorithm)
