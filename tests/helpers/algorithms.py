"""The algorithms under test, and how close each must come to the reference."""

import numpy as np

# These only multiply and add the given values, so on small integers they make no rounding error.
EXACT_ALGORITHMS = ("im2col", "implicit")
ALGORITHMS = (*EXACT_ALGORITHMS, "auto")

# The error that fast transforms promise to stay under, as a share of the largest output.
TRANSFORM_TOLERANCES = {"float32": 5e-5, "float64": 1e-12}


def transform_tolerance(dtype):
    """Complex numbers go by their parts; float16 is computed in float32 and rounded once."""
    info = np.finfo(dtype)
    return max(TRANSFORM_TOLERANCES["float64" if info.bits > 32 else "float32"], float(info.eps))


def assert_matches(result, expected, algorithm="auto"):
    """Compare a result computed from small integers with its exact value. NaN never matches."""
    expected = np.asarray(expected)
    assert result.shape == expected.shape
    if algorithm in EXACT_ALGORITHMS:
        np.testing.assert_array_equal(result, expected)
    else:
        tolerance = transform_tolerance(result.dtype) * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, equal_nan=False)


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    bits = f"u{result.itemsize}"
    np.testing.assert_array_equal(result.view(bits), expected.view(bits))
