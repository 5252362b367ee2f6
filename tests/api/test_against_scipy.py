"""Values agree with scipy.signal for every algorithm, geometry and budget."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from algorithms import assert_matches
from problems import NAMED, conv
from reference import NUMPY_PAD_MODES
from strategies import RANKS, budgets_mb, problems


@pytest.mark.parametrize("rank", RANKS)
@given(data=st.data(), budget=budgets_mb, dtype=st.sampled_from(["float32", "float64"]))
def test_drawn_geometry(operation, algorithm, rank, data, budget, dtype):
    problem = data.draw(problems(operation, st.just(rank)))
    y = problem.run(*problem.integers(dtype), algorithm=algorithm, workspace_mb=budget)
    assert y.dtype == dtype
    assert_matches(y, problem.expected, algorithm)


@pytest.mark.parametrize("name", NAMED)
def test_named_layer_at_every_budget(name, algorithm, dtype):
    problem = NAMED[name]
    arrays = problem.integers(dtype)
    for budget in (0, 0.05, 0.5, 4, math.inf):
        # A fresh result might reuse the memory of the last, right one.
        out = np.full(problem.expected.shape, np.nan, dtype)
        problem.run(*arrays, out=out, algorithm=algorithm, workspace_mb=budget)
        assert_matches(out, problem.expected, algorithm)


@pytest.mark.parametrize("mode", [*NUMPY_PAD_MODES, ("zeros", "circular"), ["reflect", "zeros"]])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_padding_wider_than_the_input(mode, size, algorithm):
    problem = conv((2, 2, size, 3), (3, 2, 2, 3), padding=[(11, 7), (4, 13)], padding_mode=mode)
    y = problem.run(*problem.integers(), algorithm=algorithm)
    assert_matches(y, problem.expected, algorithm)


@given(data=st.data(), budget=budgets_mb)
def test_rounding_error_without_bias(operation, algorithm, dtype, data, budget):
    """Small integers would hide a detour through a narrower type; noise does not."""
    problem = data.draw(problems(operation))
    x, w, _ = problem.noise(dtype)
    y = problem.run(x, w, algorithm=algorithm, workspace_mb=budget)
    terms = w.size // problem.shapes[2][0]
    tolerance = 200 * float(np.finfo(dtype).eps) * math.sqrt(terms)
    np.testing.assert_allclose(y, problem.reference(x, w), rtol=0, atol=tolerance)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@given(data=st.data(), budget=budgets_mb)
def test_non_finite_value_reaches_only_its_windows(operation, algorithm, poison, data, budget):
    problem = data.draw(problems(operation))
    x, w, bias = problem.integers()
    element = data.draw(st.tuples(*[st.integers(0, size - 1) for size in x.shape]))
    marker = np.zeros(x.shape, int)
    marker[element] = 1
    reached = problem.reference(marker, np.ones(w.shape, int)) > 0

    x[element] = poison
    y = problem.run(x, w, bias, algorithm=algorithm, workspace_mb=budget)

    np.testing.assert_array_equal(~np.isfinite(y), reached)
    assert_matches(y[~reached], problem.expected[~reached], algorithm)
