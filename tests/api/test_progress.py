"""Progress reports, and stopping a call from one."""

import numpy as np
import pytest

import convws
from algorithms import assert_matches
from problems import ORDINARY, Problem


@pytest.fixture(scope="module")
def long_job(operation):
    """About 30 GFLOP: too much for one part, if Ctrl-C is to be prompt."""
    problem = Problem(operation, (16, 128, 80, 80), (128, 128, 3, 3), {"padding": 1})
    return problem, np.ones(problem.x_shape, "float32"), np.ones(problem.w_shape, "float32")


def collect_reports(problem, *arrays, **settings):
    reports = []
    y = problem.run(*arrays, progress=lambda done, total: reports.append((done, total)), **settings)
    done, totals = map(list, zip(*reports))
    assert done == sorted(set(done))
    assert set(totals) == {done[-1]}
    return y, done


@pytest.mark.parametrize("budget", [0, 1024])
def test_reports_rise_to_the_total(operation, algorithm, budget):
    problem = ORDINARY[operation]
    y, _ = collect_reports(problem, *problem.integers(), algorithm=algorithm, workspace_mb=budget)
    assert_matches(y, problem.expected, algorithm)


def test_long_job_reports_more_than_once(long_job, algorithm):
    _, done = collect_reports(*long_job, algorithm=algorithm, workspace_mb=64)
    assert len(done) > 1


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_exception_stops_the_job_and_frees_the_pool(long_job, algorithm, error):
    problem, x, w = long_job
    pool, out = convws.WorkspacePool(), np.full(x.shape, np.nan, "float32")

    def stop(done, total):
        if done:
            raise error("stop")

    with pytest.raises(error, match="stop"):
        problem.run(x, w, out=out, pool=pool, progress=stop, algorithm=algorithm, workspace_mb=64)
    unwritten = np.isnan(out).sum()
    assert unwritten > 0
    assert pool.stats().in_use_bytes == 0

    later = ORDINARY["conv"]
    assert_matches(later.run(*later.integers(), pool=pool), later.expected)
    assert np.isnan(out).sum() == unwritten


def test_callback_may_convolve(operation, algorithm):
    outer, inner = ORDINARY[operation], ORDINARY["conv"]
    results = []

    def convolve(done, total):
        results.append(inner.run(*inner.integers()))

    y = outer.run(*outer.integers(), progress=convolve, algorithm=algorithm, workspace_mb=0)
    assert_matches(y, outer.expected, algorithm)
    assert_matches(results[0], inner.expected)


def test_true_draws_a_bar(operation, capsys):
    problem = ORDINARY[operation]
    problem.run(*problem.integers(), progress=True)
    assert "%|" in capsys.readouterr().err
