"""The algorithms under test, and how close each must come to the reference."""

import numpy as np

# These only multiply and add the given values, so on small integers they make no rounding error.
EXACT_ALGORITHMS = ("im2col", "implicit")
ALGORITHMS = (*EXACT_ALGORITHMS, "auto")

# Fast transforms err in proportion to the largest value, by some tens of roundings.
TRANSFORM_ROUNDINGS = 200


def assert_matches(result, expected, algorithm="auto"):
    """Compare a result computed from small integers with its exact value. NaN never matches."""
    expected = np.asarray(expected)
    assert result.shape == expected.shape
    if algorithm in EXACT_ALGORITHMS:
        np.testing.assert_array_equal(result, expected)
    else:
        rounding = float(np.finfo(result.dtype).eps) * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(
            result, expected, rtol=0, atol=TRANSFORM_ROUNDINGS * rounding, equal_nan=False
        )


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    bits = f"u{result.itemsize}"
    np.testing.assert_array_equal(result.view(bits), expected.view(bits))
