"""Cost follows the size of the result and the taps that meet data. Nothing here is timed."""

import functools
import math

import numpy as np
import pytest
import scipy.signal

import convws
from algorithms import assert_matches, assert_same_bits
from allocation import peak_bytes
from convws._cpu.program import Program
from convws.compat import scipy as signal
from problems import MIB, conv, deconv


@pytest.fixture
def cycles(monkeypatch):
    """The estimated cycles of each program that has run, over all its threads."""
    spent, run = [], Program.run

    def work(steps):
        return sum(
            action.turns * work(action.steps) if hasattr(action, "steps") else action.cycles
            for action, *_ in steps
        )

    def counted(program, *arguments):
        spent.append(work(program.schedule.steps))
        run(program, *arguments)

    monkeypatch.setattr(Program, "run", counted)
    return spent


MOSTLY_PADDING = {
    "dead taps": conv((4, 16, 2, 2, 2), (16, 1, 30, 30, 30), padding=14, groups=16),
    "dead outputs": conv((1, 8, 4, 4), (8, 8, 9, 9), padding=150),
    "small input": conv((1, 1, 3, 3), (1, 1, 150, 150), padding="full"),
    "small strided input": conv((1, 2, 5), (1, 2, 9000), stride=2, padding="full"),
    "small transposed input": deconv((1, 1, 3, 3), (1, 1, 150, 150), stride=2),
    "cropped": deconv((1, 8, 2, 2), (8, 8, 61, 61), padding=29),
}


def products(run, x, w):
    """Count them on a sample: an element that is NaN spoils one output for each of its products."""
    counts = []
    for array in (x, w):
        places = np.random.default_rng(0).permutation(array.size)[:40]
        spoiled = 0
        for place in places:
            kept, array.flat[place] = array.flat[place], np.nan
            spoiled += np.isnan(run(x, w)).sum()
            array.flat[place] = kept
        counts.append(spoiled * array.size / len(places))
    return max(counts)


def test_the_count_of_products_sees_those_with_padding():
    problem = conv((1, 2, 4, 4), (3, 2, 3, 3), padding=20)
    run = functools.partial(problem.run, algorithm="im2col")
    assert products(run, *problem.integers()[:2]) == 42 * 42 * 3 * 2 * 3 * 3


@pytest.mark.parametrize("problem", MOSTLY_PADDING.values(), ids=MOSTLY_PADDING)
def test_taps_that_meet_only_padding_are_skipped(problem):
    x, w, bias = problem.integers()
    assert_matches(problem.run(x, w, bias, algorithm="implicit"), problem.expected, "implicit")
    needed = problem.reference(np.ones_like(x), np.ones_like(w)).sum()
    # Around a small map, each of the 12 x 12 outputs that meet its 4 x 4 takes all its taps.
    allowed = 9 if problem is MOSTLY_PADDING["dead outputs"] else 1
    run = functools.partial(problem.run, algorithm="implicit")
    assert products(run, x, w) < 1.1 * allowed * needed  # a sample of 40 errs by a few percent
    gradients = problem.backward(problem.gradient(), x, w, algorithm="implicit")
    for gradient, expected in zip(gradients, problem.expected_gradients):
        assert_matches(gradient, expected, "implicit")


@pytest.mark.parametrize("problem", MOSTLY_PADDING.values(), ids=MOSTLY_PADDING)
def test_skipping_keeps_the_bits_under_any_budget(problem):
    results = [
        problem.run(*problem.noise(), algorithm="implicit", workspace_mb=mb) for mb in (0, 64)
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("mode", "period"),
    [("circular", 8), ("symmetric", 16), ("reflect", 14), ("zeros", 1), ("replicate", 1)],
)
def test_gradients_under_a_huge_dilation(mode, period, cycles):
    shapes, settings = ((1, 1, 8, 8), (1, 1, 3, 3)), {"padding": "same", "padding_mode": mode}
    near = conv(*shapes, dilation=30_001 % period + 2 * 8 * period, **settings)
    far = conv(*shapes, dilation=30_001, **settings)
    x, w, bias = near.integers()
    assert_matches(far.run(x, w, bias), near.expected)
    for gradient, expected in zip(far.backward(near.gradient(), x, w), near.expected_gradients):
        assert_matches(gradient, expected)
    assert sum(cycles) < 1e6


@pytest.mark.parametrize("stride", [None, 1])
def test_pooling_with_a_huge_window(stride):
    x, size = np.arange(128, dtype="float32").reshape(1, 2, 8, 8), 10**9
    largest = convws.nn.max_pool(x, size, stride, size // 2)
    assert largest.shape == ((1, 2, 1, 1) if stride is None else (1, 2, 9, 9))
    assert (largest == np.reshape([63, 127], (2, 1, 1))).all()
    mean = convws.nn.avg_pool(x, size, stride, size // 2, count_include_pad=False)
    assert np.allclose(mean, np.reshape([31.5, 95.5], (2, 1, 1)))
    assert peak_bytes(lambda: convws.nn.max_pool(x, size, stride, size // 2)) < MIB


@pytest.mark.parametrize("fill", [0, 2])
def test_convolve2d_costs_the_same_in_either_order(fill, cycles):
    y = signal.convolve2d(np.ones((3, 3)), np.ones((600, 600)), fillvalue=fill)
    inside = scipy.signal.convolve2d(np.ones((600, 600)), np.ones((3, 3)))
    np.testing.assert_array_equal(y, inside + fill * (600**2 - inside))
    assert sum(cycles) < 100 * y.size


@pytest.mark.parametrize("mode", ["full", "same"])
@pytest.mark.parametrize(
    "shapes",
    [((2, 1), (7, 9)), ((2, 9), (7, 3)), ((3, 2), (8, 9)), ((9, 11), (3, 4)), ((1, 9), (19, 2))],
)
@pytest.mark.parametrize(("fill", "tap"), [(0, math.nan), (0, math.inf), (3, 1), (math.inf, 0)])
def test_taps_beyond_the_image_meet_the_fill(mode, shapes, fill, tap):
    rng = np.random.default_rng(0)
    image, kernel = (rng.integers(1, 9, shape).astype(float) for shape in shapes)
    kernel[0, 1] = tap
    for name in ("convolve2d", "correlate2d"):
        ours, theirs = (
            getattr(m, name)(image, kernel, mode, "fill", fill) for m in (signal, scipy.signal)
        )
        np.testing.assert_array_equal(ours, theirs)
