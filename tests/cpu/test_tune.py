"""`algorithm="tune"`: whichever candidate wins, the results and the budget hold."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import convws
from algorithms import assert_matches
from convws._cpu import tuning
from convws._routes.host import Host
from gradients import assert_right, operands
from problems import MIB, Problem

REAL_ALGORITHMS = ("im2col", "implicit", "winograd", "fft")
BUDGETS_MB = (0, 0.1, 64)

_widths = itertools.count(17)


@pytest.fixture
def problem(operation):
    """One that every algorithm covers. Winners are remembered, so no two tests share a shape."""
    return Problem(operation, (3, 7, 19, next(_widths)), (7, 7, 3, 3), {"padding": 1})


def assert_within_budget(pool, plan, budget):
    """The pool has served the trials too."""
    assert plan.algorithm in REAL_ALGORITHMS
    assert 0 < pool.stats().peak_bytes <= max(budget * MIB, plan.minimum_bytes)


@pytest.mark.parametrize("budget", BUDGETS_MB)
def test_function(problem, dtype, budget):
    settings = {"algorithm": "tune", "workspace_mb": budget}
    first, later = convws.WorkspacePool(), convws.WorkspacePool()
    for pool in (first, later):
        y = problem.run(*problem.integers(dtype), pool=pool, **settings)
        assert_matches(y, problem.expected)
    plan = problem.plan(dtype=dtype, **settings)
    assert_within_budget(first, plan, budget)
    assert later.stats().peak_bytes == plan.workspace_bytes


@pytest.mark.parametrize("budget", BUDGETS_MB)
def test_layer(problem, budget):
    (x, w, bias), pool = problem.integers(), convws.WorkspacePool()
    layer = problem.layer(w, bias, algorithm="tune", workspace_mb=budget, pool=pool)
    with pytest.raises(ValueError, match=r"tune.* run"):
        layer.plan(x)
    for _ in range(2):
        assert_matches(layer(x), problem.expected)
    assert_within_budget(pool, layer.plan(x), budget)


@pytest.mark.parametrize("budget", BUDGETS_MB)
def test_gradients(problem, budget):
    settings = {"algorithm": "tune", "workspace_mb": budget}
    first, later = convws.WorkspacePool(), convws.WorkspacePool()
    for pool in (first, later):
        assert_right(problem.backward(*operands(problem), pool=pool, **settings), problem)
    plan = problem.plan(backward=True, **settings)
    assert_within_budget(first, plan, budget)
    assert later.stats().peak_bytes == plan.workspace_bytes


@pytest.mark.parametrize("backward", [False, True])
def test_planning_before_running_is_an_error(problem, backward):
    with pytest.raises(ValueError, match=r"tune.* run"):
        problem.plan(backward=backward, algorithm="tune")


def test_out_is_right_after_the_trials(problem):
    for _ in range(2):
        out = np.full(problem.expected.shape, np.nan, "float32")
        assert problem.run(*problem.integers(), out=out, algorithm="tune") is out
        assert_matches(out, problem.expected)


def test_integers_stay_exact(problem):
    y = problem.run(*problem.integers("int32"), algorithm="tune")
    np.testing.assert_array_equal(y, problem.expected)


@pytest.mark.parametrize("fastest", ["implicit", "im2col", "winograd"])
def test_the_fastest_candidate_wins(monkeypatch, fastest):
    """The clock moves only when a trial runs, and least for one algorithm."""
    problem = Problem("conv", (3, 16, 19, next(_widths)), (16, 16, 3, 3), {"padding": 1})
    now, tried, run = 0.0, set(), Host.run

    def slowed(backend, planned, arrays):
        nonlocal now
        now += 0.001 if planned.plan.algorithm == fastest else 0.002
        tried.add(planned.plan.algorithm)
        run(backend, planned, arrays)

    monkeypatch.setattr(Host, "run", slowed)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: now))
    problem.run(*problem.integers(), algorithm="tune")
    assert len(tried) > 1
    assert problem.plan(algorithm="tune").algorithm == fastest
