"""A call uses the scratch that its plan declares, and no other."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convws
from algorithms import assert_matches
from allocation import PYTHON_OBJECT_BYTES, peak_bytes, run_measured
from guard_pages import JUNK_BYTES, POOL_ALIGNMENT, guarded_bytes, needs_mprotect
from layouts import LAYOUTS
from problems import LARGE, MIB, NAMED, ORDINARY, Problem
from strategies import budgets_mb, problems


def check_on_declared_scratch(problem, dtype, **settings):
    plan = problem.plan(dtype=dtype, **settings)
    arrays = problem.integers(dtype)
    for side, junk in zip(("after", "before"), JUNK_BYTES):
        scratch = guarded_bytes(plan.workspace_bytes, side, POOL_ALIGNMENT)
        pool = convws.WorkspacePool.over(scratch)
        scratch[:] = junk
        out = np.full(plan.output_shape, np.nan, dtype)
        problem.run(*arrays, out=out, pool=pool, **settings)
        assert_matches(out, problem.expected, settings["algorithm"])
        assert pool.stats().in_use_bytes == 0


@needs_mprotect
@given(data=st.data(), budget=budgets_mb, threads=st.sampled_from([1, 2, 5]))
def test_declared_scratch_is_enough(operation, algorithm, dtype, data, budget, threads):
    convws.set_num_threads(threads)
    problem = data.draw(problems(operation))
    check_on_declared_scratch(problem, dtype, algorithm=algorithm, workspace_mb=budget)


@needs_mprotect
@pytest.mark.parametrize("name", NAMED)
def test_declared_scratch_is_enough_for_named_layer(name, algorithm):
    for budget in (0, 0.3, 1024):
        check_on_declared_scratch(NAMED[name], "float32", algorithm=algorithm, workspace_mb=budget)


@given(data=st.data(), budget=budgets_mb)
def test_call_leases_what_its_plan_declares(operation, algorithm, data, budget):
    problem = data.draw(problems(operation))
    settings = {"algorithm": algorithm, "workspace_mb": budget}
    pool = convws.WorkspacePool()
    problem.run(*problem.integers(), pool=pool, **settings)
    assert pool.stats().peak_bytes == problem.plan(**settings).workspace_bytes


@pytest.mark.parametrize("budget", [0, 1])
@pytest.mark.parametrize("name", LARGE)
def test_measured_allocation_is_within_the_plan(name, algorithm, budget):
    problem = LARGE[name]
    settings = {"algorithm": algorithm, "workspace_mb": budget}
    _, peak = run_measured(problem, *problem.integers(), **settings)
    assert peak <= problem.plan(**settings).workspace_bytes + PYTHON_OBJECT_BYTES


def test_measurement_sees_the_workspace():
    """The control: an allocator that tracemalloc cannot see would pass every other measurement."""
    problem = LARGE["unet-block"]
    settings = {"algorithm": "im2col", "workspace_mb": math.inf}
    _, peak = run_measured(problem, *problem.integers(), **settings)
    assert peak >= problem.plan(**settings).workspace_bytes > 4 * MIB


@pytest.mark.parametrize("layout", ["reversed", "fortran", "unaligned", "byte-swapped"])
def test_neither_x_nor_out_is_copied_whole(operation, layout):
    problem = Problem(operation, (1, 4, 400, 400), (4, 4, 3, 3), {"padding": 1})
    x, w, bias = problem.integers("float32")
    x = LAYOUTS[layout](x)
    out = np.empty(x.shape, "float32", order="F")

    def call():
        pool = convws.WorkspacePool()
        problem.run(x, w, bias, dtype="float64", out=out, pool=pool, workspace_mb=1)

    call()
    assert peak_bytes(call) <= MIB + PYTHON_OBJECT_BYTES < x.nbytes


def test_warm_call_allocates_nothing(operation, algorithm):
    problem = LARGE[{"conv": "unet-block", "deconv": "pix2pix-up"}[operation]]
    arrays, pool = problem.integers(), convws.WorkspacePool()
    out = problem.run(*arrays, pool=pool, algorithm=algorithm)
    warm = pool.stats()

    peak = peak_bytes(lambda: problem.run(*arrays, out=out, pool=pool, algorithm=algorithm))

    assert peak <= PYTHON_OBJECT_BYTES
    assert pool.stats().allocations == warm.allocations > 0
    assert pool.stats().reuses > warm.reuses


def test_reserved_plans_run_without_allocating(algorithm):
    pool = convws.WorkspacePool()
    pool.reserve(*(problem.plan(algorithm=algorithm) for problem in NAMED.values()))
    reserved = pool.stats().allocations
    for problem in NAMED.values():
        problem.run(*problem.integers(), pool=pool, algorithm=algorithm)
    assert pool.stats().allocations == reserved


def test_default_pool_serves_calls_without_one(operation):
    pool = convws.WorkspacePool()
    convws.set_default_pool(pool)
    problem = ORDINARY[operation]
    problem.run(*problem.integers())
    assert pool.stats().peak_bytes > 0


def test_pool_limit_lowers_the_budget(algorithm):
    problem = LARGE["many-samples"]
    limit = 2 * problem.plan(algorithm=algorithm, workspace_mb=0).minimum_bytes
    pool = convws.WorkspacePool(limit_mb=limit / MIB)
    y = problem.run(*problem.integers(), pool=pool, algorithm=algorithm, workspace_mb=math.inf)
    assert_matches(y, problem.expected, algorithm)
    assert pool.stats().held_bytes <= limit


def test_enlargement_never_passes_the_pool_limit(operation, algorithm):
    problem = ORDINARY[operation]
    minimum = problem.plan(algorithm=algorithm, workspace_mb=0).minimum_bytes
    out = np.full(problem.expected.shape, np.nan, "float32")

    def run(limit):
        pool = convws.WorkspacePool(limit_mb=limit / MIB)
        problem.run(*problem.integers(), out=out, pool=pool, algorithm=algorithm, workspace_mb=0)

    with pytest.raises(convws.WorkspaceError) as caught:
        run(minimum - 1)
    assert isinstance(caught.value, MemoryError)
    assert np.isnan(out).all()

    run(minimum)
    assert_matches(out, problem.expected, algorithm)
