"""Inputs that have gone wrong in other convolution libraries. asv_bench times the slow ones."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba.core import event

import convws
from algorithms import assert_matches, assert_same_bits
from allocation import PYTHON_OBJECT_BYTES, run_measured, tracing
from layouts import LAYOUTS
from problems import MIB, ORDINARY, conv, deconv


def signal(values, dtype="float32"):
    return np.array([[values]], dtype)


def ones(problem, dtype="float32"):
    return np.ones(problem.x_shape, dtype), np.ones(problem.w_shape, dtype)


def run_within_budget(problem, arrays, budget):
    y, peak = run_measured(problem, *arrays, workspace_mb=budget)
    assert peak <= budget * MIB + PYTHON_OBJECT_BYTES
    return y


def box_sums(problem):
    """The result for ones: the number of taps that fall inside x, for odd, size-keeping kernels."""
    counts = np.array(problem.w_shape[1])
    for size, taps in zip(problem.x_shape[2:], problem.w_shape[2:]):
        counts = np.multiply.outer(counts, np.convolve(np.ones(size), np.ones(taps), "same"))
    return np.broadcast_to(counts, (problem.x_shape[0], problem.w_shape[0], *counts.shape))


def test_one_volume_with_huge_columns():
    problem = conv((1, 1, 48, 64, 64), (1, 1, 9, 9, 9))
    assert_matches(run_within_budget(problem, ones(problem), 8), np.full((1, 1, 40, 56, 56), 729))


def test_big_blur_in_float64():
    problem = conv((1, 1, 256, 256), (1, 1, 31, 31), padding=15)
    assert_matches(run_within_budget(problem, problem.integers("float64"), 4), problem.expected)


def test_small_budget_is_not_refused():
    problem = conv((1, 64, 128, 256), (64, 64, 3, 3), padding=1)
    assert_matches(run_within_budget(problem, ones(problem), 1), box_sums(problem))

    settings = {"algorithm": "im2col", "workspace_mb": 1}
    assert problem.plan(**settings).enlarged
    assert_matches(problem.run(*ones(problem), **settings), box_sums(problem), "im2col")


def test_columns_are_not_built_for_the_whole_batch():
    problem = conv((16, 64, 32, 32), (3, 64, 9, 9), padding=4)
    assert problem.plan(algorithm="im2col", workspace_mb=64).batch_tile == 3
    for budget in (0, 64, 128):
        y = problem.run(*problem.integers(), algorithm="im2col", workspace_mb=budget)
        assert_matches(y, problem.expected, "im2col")


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_budget_covers_all_threads(threads):
    convws.set_num_threads(threads)
    problem = conv((1, 32, 32, 64, 64), (32, 32, 3, 3, 3), padding=1)
    assert_matches(run_within_budget(problem, ones(problem), 16), box_sums(problem))


@pytest.mark.slow
def test_new_shapes_neither_compile_nor_pile_up():
    heights = np.random.default_rng(0).integers(16, 513, 1000)
    x, w = ones(conv((1, 3, 512, 32), (8, 3, 3, 3)))
    pool = convws.WorkspacePool()

    def run(heights):
        for height in heights:
            convws.conv(x[:, :, :height].copy(), w, pool=pool)

    def bytes_outside_the_pool():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] - pool.stats().held_bytes

    run(heights[:200])
    pool.trim()  # so that tracemalloc sees every block that the pool holds
    # Numba takes this lock both to compile and to load from a cache.
    with tracing(), event.install_recorder("numba:compiler_lock") as compiler:
        run(heights[200:600])
        halfway = bytes_outside_the_pool()
        run(heights[600:])
        growth = bytes_outside_the_pool() - halfway

    assert not compiler.buffer
    assert growth < MIB
    assert pool.stats().held_bytes <= 2 * pool.stats().peak_bytes


def test_alternating_shapes_share_scratch(algorithm):
    pool = convws.WorkspacePool()
    pair = [conv((1, 16, 64, 64), (16, 16, 3, 3)), conv((1, 32, 32, 32), (32, 32, 3, 3))]

    def allocations_after_a_round():
        for problem in pair:
            problem.run(*ones(problem), pool=pool, algorithm=algorithm)
        return pool.stats().allocations

    warm = allocations_after_a_round()
    assert [allocations_after_a_round() for _ in range(3)] == [warm] * 3


def test_many_long_channels():
    problem = conv((1, 20, 50000), (160, 1, 100), groups=20)
    x, w, bias = problem.integers()
    y = run_within_budget(problem, (x, w, bias), 4)
    assert y.shape == (1, 160, 49901)
    assert_matches(y[..., -200:], problem.reference(x[..., -299:], w, bias).round())


def test_index_tables_stay_small():
    problem = conv((1, 1, 200, 200), (1, 1, 125, 125), padding="same")
    assert_matches(run_within_budget(problem, ones(problem, "float64"), 4), box_sums(problem))


CONV_SIGNALS = {
    "same-strided": ([1, 2, 3, 4, 5, 6], [1, 1, 1], {"stride": 2, "padding": "same"}, [6, 12, 11]),
    "same-lower-strided": (
        [1, 2, 3, 4, 5, 6], [1, 1, 1], {"stride": 2, "padding": "same_lower"}, [3, 9, 15]
    ),
    "even-kernel": ([1, 2, 3, 4], [1, 10], {"padding": "same"}, [21, 32, 43, 4]),
    "causal": ([1, 2, 3, 4, 5], [1, 1], {"dilation": 2, "padding": "causal"}, [1, 2, 4, 6, 8]),
    "wrap-around": (
        [1, 2, 3, 4], [1, 10, 100], {"padding": 1, "padding_mode": "circular"}, [214, 321, 432, 143]
    ),
}  # fmt: skip

# Each upsamples [1, 2, 3] with stride 2.
DECONV_SIGNALS = {
    "output-padding-is-computed": (
        [1, 10, 100], {"padding": 1, "output_padding": 1}, [10, 102, 20, 203, 30, 300]
    ),
    "same-crops-the-end": ([1, 10, 100], {"padding": "same"}, [1, 10, 102, 20, 203, 30]),
    "same-lower-crops-the-start": (
        [1, 10, 100], {"padding": "same_lower"}, [10, 102, 20, 203, 30, 300]
    ),
    "exact-size": ([5], {"output_size": 6}, [5, 0, 10, 0, 15, 0]),
    "exact-size-with-bias": (
        [5], {"output_size": 6, "bias": np.float32([7])}, [12, 7, 17, 7, 22, 7]
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CONV_SIGNALS)
def test_conv_of_a_short_signal(name, algorithm):
    x, w, settings, expected = CONV_SIGNALS[name]
    y = convws.conv(signal(x), signal(w), algorithm=algorithm, **settings)
    assert_matches(y, signal(expected), algorithm)


@pytest.mark.parametrize("name", DECONV_SIGNALS)
def test_deconv_of_a_short_signal(name, algorithm):
    w, settings, expected = DECONV_SIGNALS[name]
    y = convws.deconv(signal([1, 2, 3]), signal(w), stride=2, algorithm=algorithm, **settings)
    assert_matches(y, signal(expected), algorithm)


def test_dilation_with_groups(algorithm):
    x = np.ones((1, 4, 8, 8), "float32") * np.float32([1, 2, 3, 4])[:, None, None]
    y = convws.conv(x, np.ones((4, 2, 3, 3), "float32"), groups=2, dilation=2, algorithm=algorithm)
    assert_matches(y, np.repeat([27, 27, 63, 63], 16).reshape(1, 4, 4, 4), algorithm)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views(operation, algorithm, layout):
    problem, view = ORDINARY[operation], LAYOUTS[layout]
    x, w, bias = problem.integers()
    for arrays in [(view(x), w, bias), (x, view(w), bias), (x, w, view(bias))]:
        assert_matches(problem.run(*arrays, algorithm=algorithm), problem.expected, algorithm)


@pytest.mark.parametrize("axis", range(4))
def test_broadcast_views(operation, algorithm, axis):
    problem = ORDINARY[operation]
    x, w = (np.broadcast_to(a.take([0], axis), a.shape) for a in problem.integers()[:2])
    y = problem.run(x, w, algorithm=algorithm)
    assert_matches(y, problem.reference(x, w).round(), algorithm)


def test_one_nan_spoils_only_its_window(algorithm):
    x, w = ones(conv((1, 1, 1000), (1, 1, 200)))
    x[..., 100] = np.nan
    y = convws.conv(x, w, padding="same", algorithm=algorithm)
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(y)), np.arange(200))


def test_batch_does_not_change_a_sample():
    x, w, _ = conv((2, 4, 8, 6), (3, 4, 3, 3)).noise()
    alone = [convws.conv(sample[None], w, algorithm="implicit") for sample in x]
    assert_same_bits(np.concatenate(alone), convws.conv(x, w, algorithm="implicit"))


def test_scratch_full_of_nan_does_not_leak_between_threads(operation, algorithm):
    problem, pool = ORDINARY[operation], convws.WorkspacePool()
    clean = problem.integers()
    spoiled = [np.full_like(array, np.nan) for array in clean]

    def clean_after_spoiled(_):
        problem.run(*spoiled, pool=pool, algorithm=algorithm)
        return problem.run(*clean, pool=pool, algorithm=algorithm)

    with ThreadPoolExecutor(8) as executor:
        for y in executor.map(clean_after_spoiled, range(32)):
            assert_matches(y, problem.expected, algorithm)


def test_depthwise_deconv(algorithm):
    problem = deconv((16, 512, 32), (512, 1, 6), stride=3, padding=2, output_padding=1, groups=512)
    y = problem.run(*problem.integers(), algorithm=algorithm)
    assert_matches(y, problem.expected, algorithm)


def test_four_spatial_axes(algorithm):
    y = convws.conv(*ones(conv((1, 2, 5, 5, 5, 5), (3, 2, 3, 3, 3, 3))), algorithm=algorithm)
    assert_matches(y, np.full((1, 3, 3, 3, 3, 3), 162), algorithm)


def test_integers_do_not_wrap(algorithm):
    x = signal([200, 200], "int16")
    y = convws.conv(x, x, algorithm=algorithm)
    np.testing.assert_array_equal(y, signal([80000], "int64"), strict=True)


def test_out_is_the_input(operation):
    x, w, _ = conv((1, 2, 9), (2, 2, 3)).integers()
    original = x.copy()
    with pytest.raises(ValueError, match=r"\bout\b"):
        getattr(convws, operation)(x, w, padding=1, out=x)
    np.testing.assert_array_equal(x, original)


@pytest.mark.parametrize("taps", [16, 32, 64])
def test_a_long_kernel_on_pixels_shrinks_to_its_budget(taps):
    x, w = np.ones((1, 20_000, 64), "float32"), np.ones((2, 64, taps), "float32")
    settings = {"channels_last": True, "workspace_mb": 0.2, "algorithm": "implicit"}
    assert convws.plan_conv(x, w, **settings).workspace_bytes <= 0.2 * 2**20
    assert (convws.conv(x, w, **settings) == 64 * taps).all()
