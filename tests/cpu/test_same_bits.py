"""Results do not depend on threads; implicit's do not on batch, budget or layout either."""

import numpy as np
import pytest

import convws
from algorithms import assert_same_bits
from layouts import LAYOUTS, WRITABLE_LAYOUTS
from problems import LARGE, NAMED, SMALL


@pytest.mark.parametrize("budget", [0.5, 1024])
@pytest.mark.parametrize("name", LARGE)
def test_any_thread_count(name, algorithm, budget):
    problem = LARGE[name]
    arrays = problem.noise()

    def run(threads):
        convws.set_num_threads(threads)
        return problem.run(*arrays, algorithm=algorithm, workspace_mb=budget)

    serial = run(1)
    for threads in (2, 3, 8):
        assert_same_bits(run(threads), serial)


@pytest.mark.parametrize("name", NAMED)
def test_implicit_at_any_budget(name, dtype):
    problem = NAMED[name]
    arrays = problem.noise(dtype)
    roomy = problem.run(*arrays, algorithm="implicit")
    for budget in (0, 0.03, 0.2, 1):
        assert_same_bits(problem.run(*arrays, algorithm="implicit", workspace_mb=budget), roomy)


@pytest.mark.parametrize("name", [name for name in NAMED if NAMED[name].x_shape[0] > 1])
def test_implicit_in_any_batch(name, dtype):
    problem = NAMED[name]
    x, w, bias = problem.noise(dtype)
    alone = [problem.run(sample, w, bias, algorithm="implicit") for sample in x]
    assert_same_bits(np.stack(alone), problem.run(x, w, bias, algorithm="implicit"))


@pytest.mark.parametrize("name", [*SMALL, "many-inputs", "deep-pointwise", "dcgan-up"])
def test_implicit_in_any_layout(name):
    problem = NAMED[name]
    x, w, bias = problem.noise()
    contiguous = problem.run(x, w, bias, algorithm="implicit")

    for layout in LAYOUTS.values():
        y = problem.run(layout(x), layout(w), layout(bias), algorithm="implicit", dtype="float32")
        assert_same_bits(y, contiguous)
    for layout in WRITABLE_LAYOUTS.values():
        out = layout(np.full_like(contiguous, np.nan))
        assert_same_bits(problem.run(x, w, bias, out=out, algorithm="implicit"), contiguous)

    x = np.moveaxis(x, 1, -1).copy()
    y = problem.run(x, w, bias, channels_last=True, algorithm="implicit")
    assert_same_bits(np.moveaxis(y, -1, 1), contiguous)
