"""Prepared Conv and Deconv layers."""

import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convws
from algorithms import assert_matches, assert_same_bits
from convws._core.prepared import PackedWeights
from problems import LARGE, MIB, NAMED, ORDINARY, conv, deconv


@pytest.mark.parametrize("name", NAMED)
def test_named_layer(name, algorithm, dtype):
    problem = NAMED[name]
    x, w, bias = problem.integers(dtype)
    assert_matches(problem.layer(w, bias, algorithm=algorithm)(x), problem.expected, algorithm)


def test_implicit_layer_gives_the_functions_bits(operation):
    problem = ORDINARY[operation]
    x, w, bias = problem.noise()
    layer = problem.layer(w, bias, algorithm="implicit")
    assert_same_bits(layer(x), problem.run(x, w, bias, algorithm="implicit"))


def test_settings_come_in_the_functions_order():
    problem = conv((1, 4, 17), (4, 1, 3), stride=2, padding=1, dilation=3, groups=4)
    x, w, bias = problem.integers()
    assert_matches(convws.Conv(w, bias, 2, 1, 3, 4)(x), problem.expected)

    problem = deconv(
        (1, 4, 17), (4, 1, 3), stride=5, padding=2, output_padding=1, groups=4, dilation=3
    )
    assert_matches(convws.Deconv(w, bias, 5, 2, 1, 4, 3)(x), problem.expected)


def test_one_layer_takes_any_batch_size_and_dtype(operation, algorithm):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    layer = problem.layer(w, bias, algorithm=algorithm)
    for part in (x, x[:2, :, :5, :4], x.astype("float64"), np.tile(x[:1], (1, 1, 5, 9)), x):
        y = layer(part)
        assert y.dtype == part.dtype
        assert_matches(y, problem.reference(part, w, bias).round(), algorithm)


def test_out_and_progress(operation):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    out, reports = np.full(problem.expected.shape, np.nan, "float32"), []
    assert problem.layer(w, bias)(x, out, lambda done, total: reports.append(done == total)) is out
    assert_matches(out, problem.expected)
    assert reports[-1]


def test_output_size_is_per_call():
    x, w = np.float32([[[1, 2, 3]]]), np.float32([[[5]]])
    layer = convws.Deconv(w, stride=2)
    assert_matches(layer(x, output_size=(6,)), [[[5, 0, 10, 0, 15, 0]]])
    assert_matches(layer(x), [[[5, 0, 10, 0, 15]]])


def test_weights_are_a_snapshot(operation, algorithm):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    layer = problem.layer(w, bias, algorithm=algorithm)
    w[...] = bias[...] = np.nan
    assert_matches(layer(x), problem.expected, algorithm)


def test_nbytes_counts_the_snapshot_unless_weights_are_borrowed(operation):
    problem = ORDINARY[operation]
    _, w, _ = problem.integers()
    assert problem.layer(w).nbytes >= w.nbytes
    assert problem.layer(w, copy=False).nbytes < problem.layer(w).nbytes


def test_borrowed_weights_may_be_a_read_only_memory_map(operation, algorithm, tmp_path):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    np.save(tmp_path / "w.npy", w)
    mapped = np.load(tmp_path / "w.npy", mmap_mode="r")
    layer = problem.layer(mapped, bias, copy=False, algorithm=algorithm)
    assert_matches(layer(x), problem.expected, algorithm)


def test_pickle_keeps_weights_and_settings(operation, algorithm):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    layer = problem.layer(w, bias, algorithm=algorithm, workspace_mb=0)
    restored = pickle.loads(pickle.dumps(layer))
    assert_matches(restored(x), problem.expected, algorithm)
    assert str(restored.plan(x)) == str(layer.plan(x))


def test_pickle_leaves_out_what_running_has_packed(operation, algorithm):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    layer = problem.layer(w, bias, algorithm=algorithm)
    fresh = pickle.dumps(layer)
    layer(x)
    assert pickle.dumps(layer) == fresh


def test_threads_share_a_layer_from_its_first_call(operation, algorithm):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    layer = problem.layer(w, bias, algorithm=algorithm)
    batches = [slice(start, stop) for stop in range(1, len(x) + 1) for start in range(stop)]
    with ThreadPoolExecutor(6) as executor:
        for batch, y in zip(batches, executor.map(lambda batch: layer(x[batch]), batches)):
            assert_matches(y, problem.expected[batch], algorithm)


@pytest.mark.parametrize("name", ["unet-block", "dcgan-up"])
def test_plan_is_the_one_that_runs(name, algorithm):
    problem, pool = LARGE[name], convws.WorkspacePool()
    x, w, bias = problem.integers()
    layer = problem.layer(w, bias, algorithm=algorithm, workspace_mb=4, pool=pool)
    plan = layer.plan(x)
    assert layer(x).shape == plan.output_shape
    assert pool.stats().peak_bytes == plan.workspace_bytes <= 4 * MIB


def test_input_with_other_channels_is_refused(operation):
    problem = ORDINARY[operation]
    x, w, _ = problem.integers()
    with pytest.raises(ValueError, match="channel"):
        problem.layer(w)(x[:, :4])


def test_one_layer_may_pack_its_weights_for_two_algorithms():
    rng = np.random.default_rng(0)
    w = rng.integers(-3, 4, (64, 64, 5)).astype("float32")
    layer, algorithms = convws.Deconv(w), set()
    for shape in [(1, 64, 1), (8, 64, 1000), (1, 64, 1)]:
        x = rng.integers(-3, 4, shape).astype("float32")
        algorithms.add(layer.plan(x).algorithm)
        np.testing.assert_array_equal(layer(x).round(), convws.deconv(x, w, algorithm="implicit"))
    assert algorithms == {"implicit", "winograd"}


@pytest.mark.parametrize("algorithm", ["auto", "fft"])
def test_spectra_that_dwarf_the_weights_are_not_kept(algorithm):
    w = np.ones((128, 128, 11, 11), "float32")
    plan = convws.Conv(w, algorithm=algorithm).plan((8, 128, 128, 128))
    assert w.nbytes + plan.prepared_bytes <= 8 * w.nbytes


@pytest.mark.parametrize("algorithm", ["auto", "winograd"])
def test_a_layer_stays_within_its_bound_over_many_sizes(algorithm):
    w = np.ones((256, 256, 3, 3), "float32")
    layer, forms = convws.Conv(w, padding=1, algorithm=algorithm), set()
    for shape in [
        (1, 7, 7),
        (8, 2, 30),
        (1, 14, 14),
        (8, 30, 2),
        (1, 28, 28),
        (32, 2, 2),
        (1, 7, 7),
    ]:
        x = np.ones((shape[0], 256, *shape[1:]), "float32")
        assert np.allclose(layer(x)[:, :, 0, 0], 4 * 256, rtol=1e-4)
        forms.add(prepared := layer.plan(x).prepared_bytes)
        assert w.nbytes + prepared <= layer.nbytes <= 8 * w.nbytes
    assert algorithm == "auto" or sum(forms) > 7 * w.nbytes  # so some form was dropped


def test_prepared_bytes_is_what_the_first_call_adds():
    problem = LARGE["dcgan-up"]
    x, w, _ = problem.integers()
    layer = problem.layer(w, algorithm="implicit")
    layer(x)
    assert layer.nbytes - w.nbytes == layer.plan(x).prepared_bytes > 0
    assert "prepared" in str(layer.plan(x))
    assert problem.plan().prepared_bytes == problem.layer(w, copy=False).plan(x).prepared_bytes == 0


def test_an_evicted_form_is_freed_before_the_next_is_packed():
    forms, alive = PackedWeights(), []
    first = weakref.ref(forms.get("first", 3 * MIB, 4 * MIB, lambda _: None))
    forms.get("second", 3 * MIB, 4 * MIB, lambda _: alive.append(first() is not None))
    assert alive == [False]
