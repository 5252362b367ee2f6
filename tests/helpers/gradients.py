"""Operands for a backward call, and checks of its results."""

import convws
from algorithms import assert_matches
from guard_pages import guarded_bytes, guarded_copy
from problems import MIB


def operands(problem, dtype="float32"):
    return problem.gradient(dtype), *problem.integers(dtype)[:2]


def noisy_operands(problem, dtype="float32"):
    return problem.gradient(dtype, noise=True), *problem.noise(dtype)[:2]


def assert_right(gradients, problem, algorithm="auto"):
    for gradient, expected in zip(gradients, problem.expected_gradients, strict=True):
        assert_matches(gradient, expected, algorithm)


def check_gradients_on_declared_scratch(problem, dtype, **settings):
    plan = problem.plan(backward=True, dtype=dtype, **settings)
    assert plan.enlarged or plan.workspace_bytes <= settings["workspace_mb"] * MIB
    for side in ("after", "before"):
        scratch = guarded_bytes(plan.workspace_bytes, side, 64)
        scratch[:] = 0xFF
        arrays = [guarded_copy(array, side) for array in operands(problem, dtype)]
        gradients = problem.backward(*arrays, pool=convws.WorkspacePool.over(scratch), **settings)
        assert_right(gradients, problem, settings["algorithm"])
