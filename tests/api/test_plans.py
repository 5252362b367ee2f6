"""What a plan declares, and how the budget shapes it."""

import logging
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convws
from algorithms import ALGORITHMS, assert_matches
from allocation import peak_bytes
from problems import MIB, ORDINARY, Problem, conv
from strategies import budgets_mb, problems

# Columns dwarf every other buffer here, so they decide the batch tile.
COLUMN_HEAVY = {
    "conv": Problem("conv", (7, 8, 24, 24), (2, 8, 5, 5), {"padding": 2}),
    "deconv": Problem("deconv", (7, 2, 24, 24), (2, 8, 5, 5), {"padding": 2}),
}
COLUMN_ELEMENTS = 8 * 5 * 5 * 24 * 24


@given(data=st.data(), budget=budgets_mb)
def test_plan_is_consistent(operation, algorithm, dtype, data, budget):
    problem = data.draw(problems(operation))
    plan = problem.plan(dtype=dtype, algorithm=algorithm, workspace_mb=budget)

    assert plan.output_shape == problem.expected.shape
    assert plan.algorithm != "auto"
    assert algorithm in (plan.algorithm, "auto")
    assert 1 <= plan.batch_tile <= problem.x_shape[0]
    assert plan.enlarged == (plan.minimum_bytes > budget * MIB)
    if plan.enlarged:
        assert (plan.workspace_bytes, plan.batch_tile) == (plan.minimum_bytes, 1)
    else:
        assert plan.workspace_bytes <= budget * MIB
    assert sum(buffer.nbytes for buffer in plan.buffers) <= plan.workspace_bytes
    for buffer in plan.buffers:
        assert buffer.nbytes == math.prod(buffer.shape) * np.dtype(buffer.dtype).itemsize


def test_minimum_is_the_least_budget_that_is_not_enlarged(operation, algorithm):
    problem = ORDINARY[operation]
    minimum = problem.plan(algorithm=algorithm, workspace_mb=0).minimum_bytes
    assert not problem.plan(algorithm=algorithm, workspace_mb=minimum / MIB).enlarged
    assert problem.plan(algorithm=algorithm, workspace_mb=(minimum - 1) / MIB).enlarged


@given(data=st.data())
def test_auto_needs_no_more_than_any_algorithm(operation, data):
    problem = data.draw(problems(operation))
    minimums = {
        name: problem.plan(algorithm=name, workspace_mb=0).minimum_bytes for name in ALGORITHMS
    }
    assert minimums["auto"] == min(minimums.values())


@given(data=st.data(), budget=budgets_mb)
def test_threads_change_neither_the_choice_nor_the_minimum(operation, data, budget):
    problem = data.draw(problems(operation))
    outcomes = set()
    for threads in (1, 2, 8):
        convws.set_num_threads(threads)
        plan = problem.plan(workspace_mb=budget)
        outcomes.add((plan.algorithm, plan.minimum_bytes))
    assert len(outcomes) == 1


@pytest.mark.parametrize("samples", [1, 2, 3, 6, 7, 20])
def test_im2col_takes_the_most_samples_that_fit(operation, dtype, samples):
    problem = COLUMN_HEAVY[operation]
    columns = COLUMN_ELEMENTS * np.dtype(dtype).itemsize
    settings = {"algorithm": "im2col", "workspace_mb": (samples + 0.9) * columns / MIB}
    plan = problem.plan(dtype=dtype, **settings)
    assert plan.batch_tile == min(samples, 7)
    assert plan.minimum_bytes >= columns
    assert_matches(problem.run(*problem.integers(dtype), **settings), problem.expected, "im2col")


def test_col2im_adds_in_planes_only_where_there_is_room():
    x = np.random.default_rng(0).integers(-4, 5, (1, 64, 64, 8)).astype("f")
    w = np.random.default_rng(1).integers(-4, 5, (8, 3, 3, 3)).astype("f")
    how = {"stride": 2, "algorithm": "im2col", "channels_last": True}
    least, roomy = (convws.plan_deconv(x, w, workspace_mb=mb, **how) for mb in (0, 8))
    assert least.minimum_bytes < 1.1 * 27 * 64 * 64 * 4  # the columns
    assert ["sums" in {b.name for b in plan.buffers[:2]} for plan in (least, roomy)] == [
        False,
        True,
    ]
    np.testing.assert_array_equal(*(convws.deconv(x, w, workspace_mb=mb, **how) for mb in (0, 8)))


def test_implicit_minimum_does_not_grow_with_the_layer(operation):
    def minimum(batch, channels, size):
        problem = Problem(operation, (batch, channels, size, size), (channels, channels, 3, 3))
        return problem.plan(algorithm="implicit", workspace_mb=0).minimum_bytes

    assert minimum(64, 2048, 4096) == minimum(1, 256, 256) < MIB


def test_budget_is_a_ceiling_not_a_target(operation, algorithm):
    assert ORDINARY[operation].plan(algorithm=algorithm).workspace_bytes < 64 * MIB


@pytest.mark.parametrize(("budget", "levels"), [(0, [logging.INFO]), (64, [])])
def test_enlargement_is_logged_at_info(operation, algorithm, caplog, budget, levels):
    problem = ORDINARY[operation]
    arrays = problem.integers()
    problem.run(*arrays, algorithm=algorithm)  # compilation may log too
    caplog.clear()
    with caplog.at_level(logging.INFO, logger="convws"):
        problem.run(*arrays, algorithm=algorithm, workspace_mb=budget)
    assert [record.levelno for record in caplog.records] == levels


def test_shapes_stand_for_contiguous_arrays(operation, algorithm, dtype):
    problem = ORDINARY[operation]
    x, w, _ = problem.integers(dtype)
    planner = getattr(convws, f"plan_{operation}")
    from_arrays = planner(x, w, **problem.geometry, algorithm=algorithm)
    assert str(from_arrays) == str(problem.plan(dtype=dtype, algorithm=algorithm))


def test_planning_allocates_no_workspace():
    problem = conv((64, 512, 2048, 2048), (512, 512, 3, 3))
    ORDINARY["conv"].plan()  # the first plan may import modules
    assert problem.plan(algorithm="im2col").workspace_bytes > 2**32
    assert peak_bytes(lambda: problem.plan(algorithm="im2col", workspace_mb=3)) < MIB


def test_plan_is_frozen():
    plan = ORDINARY["conv"].plan()
    with pytest.raises(AttributeError):
        plan.batch_tile = 2


def test_printed_plan_names_the_algorithm_and_every_buffer(operation, algorithm):
    plan = ORDINARY[operation].plan(algorithm=algorithm)
    assert plan.buffers
    for word in (plan.algorithm, *(buffer.name for buffer in plan.buffers)):
        assert word in str(plan)
