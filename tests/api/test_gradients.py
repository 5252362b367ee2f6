"""The backward pass: its values, its bits, and its workspace."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convws
from algorithms import assert_matches, assert_same_bits
from allocation import PYTHON_OBJECT_BYTES, peak_bytes
from gradients import assert_right, check_gradients_on_declared_scratch, noisy_operands, operands
from guard_pages import needs_mprotect
from layouts import LAYOUTS
from problems import LARGE, NAMED, ORDINARY, conv
from strategies import budgets_mb, problems

NEEDS = [needs for n in range(4) for needs in itertools.combinations(("x", "w", "bias"), n)]


@needs_mprotect
@given(data=st.data(), budget=budgets_mb, threads=st.sampled_from([1, 2, 5]))
def test_against_scipy(operation, algorithm, dtype, data, budget, threads):
    convws.set_num_threads(threads)
    problem = data.draw(problems(operation))
    check_gradients_on_declared_scratch(problem, dtype, algorithm=algorithm, workspace_mb=budget)


@needs_mprotect
@pytest.mark.parametrize("name", NAMED)
def test_named_layer(name, algorithm):
    for budget in (0, 0.3, 1024):
        check_gradients_on_declared_scratch(
            NAMED[name], "float32", algorithm=algorithm, workspace_mb=budget
        )


@given(data=st.data(), budget=budgets_mb)
def test_adjoint_identities(operation, algorithm, data, budget):
    problem = data.draw(problems(operation))
    gradient, x, w = noisy_operands(problem, "float64")
    grads = problem.backward(gradient, x, w, algorithm=algorithm, workspace_mb=budget)
    loss = pytest.approx(np.vdot(gradient, problem.run(x, w)), abs=1e-8)
    assert np.vdot(grads.x, x) == loss
    assert np.vdot(grads.w, w) == loss


@pytest.mark.parametrize("name", ["reflected-dilated", "up-with-gaps", "depthwise-doubling"])
def test_finite_differences(name):
    problem, step = NAMED[name], 1e-4
    arrays = problem.noise("float64")
    grads = problem.backward(np.cos(problem.run(*arrays)), *arrays[:2])
    for array, gradient in zip(arrays, grads):
        for index in list(np.ndindex(array.shape))[:: max(1, array.size // 20)]:
            losses = []
            for shift in (step, -2 * step):
                array[index] += shift
                losses.append(np.sin(problem.run(*arrays)).sum())
            array[index] += step
            assert gradient[index] == pytest.approx((losses[0] - losses[1]) / (2 * step), abs=1e-4)


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("budget", [0.2, 1024])
def test_same_bits_at_any_thread_count(name, algorithm, budget):
    problem, runs = LARGE[name], []
    arrays = noisy_operands(problem)
    for threads in (1, 2, 7):
        convws.set_num_threads(threads)
        runs.append(problem.backward(*arrays, algorithm=algorithm, workspace_mb=budget))
    for run in runs[1:]:
        for gradient, expected in zip(run, runs[0]):
            assert_same_bits(gradient, expected)


@pytest.mark.parametrize("needs", NEEDS)
def test_needs(operation, algorithm, needs):
    problem, pool = ORDINARY[operation], convws.WorkspacePool()
    grads = problem.backward(*operands(problem), needs=needs, algorithm=algorithm, pool=pool)
    for (name, gradient), expected in zip(grads._asdict().items(), problem.expected_gradients):
        if name in needs:
            assert_matches(gradient, expected, algorithm)
        else:
            assert gradient is None
    plan = problem.plan(backward=True, needs=needs, algorithm=algorithm)
    assert pool.stats().peak_bytes == plan.workspace_bytes


def test_a_shape_stands_for_x_unless_w_is_needed(operation):
    problem = ORDINARY[operation]
    gradient, x, w = operands(problem)
    grads = problem.backward(gradient, x.shape, w, needs=("x", "bias"))
    assert_matches(grads.x, problem.expected_gradients[0])
    with pytest.raises(ValueError, match="needs the values of x"):
        problem.backward(gradient, x.shape, w)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(operation, algorithm, layout):
    problem = ORDINARY[operation]
    arrays = map(LAYOUTS[layout], operands(problem))
    assert_right(problem.backward(*arrays, algorithm=algorithm), problem, algorithm)


def test_channels_last_and_unbatched():
    problem = conv((1, 5, 9, 8), (7, 5, 3, 3), padding=2, padding_mode="circular")
    gradient, x, w = operands(problem)
    gradient, x = (np.moveaxis(array[0], 0, -1).copy() for array in (gradient, x))
    grads = problem.backward(gradient, x, w, channels_last=True)
    assert_right(grads._replace(x=np.moveaxis(grads.x, -1, 0)[None]), problem)


@pytest.mark.parametrize(("stored", "result"), [("float16", "float16"), ("int8", "int64")])
def test_other_dtypes(operation, algorithm, stored, result):
    problem = ORDINARY[operation]
    grads = problem.backward(*operands(problem, stored), algorithm=algorithm)
    for gradient, expected in zip(grads, problem.expected_gradients):
        np.testing.assert_array_equal(gradient, expected.astype(result), strict=True)


@pytest.mark.parametrize("width", [9, 40, 700])
def test_infinity_reaches_only_the_taps_that_see_it(algorithm, width):
    x = np.ones((2, 2, 30, width), np.float32)
    x[1, 0, 7, 0] = np.inf  # where a row's junk columns meet the next row
    w = np.ones((1, 2, 3, 3), np.float32)
    gradient = np.ones((2, 1, 28, width - 2), np.float32)
    expected = np.full(w.shape, gradient.size, np.float32)
    expected[0, 0, :, 0] = np.inf
    found = convws.conv_backward(gradient, x, w, algorithm=algorithm).w
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_im2col_tiles_the_batch():
    problem = conv((16, 8, 32, 32), (3, 8, 9, 9), padding=4)
    plans = [
        problem.plan(backward=True, needs=("w",), algorithm="im2col", workspace_mb=budget)
        for budget in (0, 9, 64)
    ]
    assert [(p.batch_tile, p.enlarged) for p in plans] == [(1, True), (3, False), (16, False)]


def test_a_reserved_training_loop_allocates_only_its_results(operation, algorithm):
    problem, pool = ORDINARY[operation], convws.WorkspacePool()
    settings = {"algorithm": algorithm, "pool": pool}
    pool.reserve(problem.plan(**settings), problem.plan(backward=True, **settings))
    before, (gradient, x, w) = pool.stats().allocations, operands(problem)
    problem.run(x, w, **settings)
    results = sum(array.nbytes for array in problem.backward(gradient, x, w, **settings))
    peak = peak_bytes(lambda: problem.backward(gradient, x, w, **settings))
    assert pool.stats().allocations == before
    assert peak <= results + PYTHON_OBJECT_BYTES


def test_empty_batch_gives_zero_gradients(algorithm):
    x, w = np.ones((0, 3, 8)), np.ones((4, 3, 3))
    grads = convws.conv_backward(np.ones((0, 4, 6)), x, w, algorithm=algorithm)
    assert grads.x.shape == x.shape
    np.testing.assert_array_equal(grads.w, np.zeros_like(w), strict=True)
    np.testing.assert_array_equal(grads.bias, np.zeros(4), strict=True)


def test_errors():
    x, w = np.ones((2, 3, 8)), np.ones((4, 3, 3))
    with pytest.raises(ValueError, match=r"grad_output.*\(2, 4, 6\).*\(2, 4, 8\)"):
        convws.conv_backward(np.ones((2, 4, 8)), x, w)
    with pytest.raises(ValueError, match="take no out"):
        convws.plan_conv(x, w, backward=True, out=np.ones((2, 4, 6)))
    with pytest.raises(ValueError, match=r"needs.*'weight'"):
        convws.conv_backward(np.ones((2, 4, 6)), x, w, needs=("weight",))
