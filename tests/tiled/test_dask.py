"""A Dask array in gives a lazy one out, with the values of the NumPy call."""

import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import convws
import strategies
from pages import ROOT
from problems import MIB, ORDINARY, SMALL, conv, deconv
from reference import NUMPY_PAD_MODES

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

ONES = np.ones((2, 2, 3), np.float32)


@pytest.fixture(autouse=True, scope="module")
def synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_same(lazy, expected):
    """Chunk by chunk, since a whole result would hide chunks of the wrong shape or dtype."""
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    chunks = dask.compute(*lazy.to_delayed().flat)
    for chunk, where in zip(chunks, da.core.slices_from_chunks(lazy.chunks), strict=True):
        np.testing.assert_array_equal(chunk, expected[where], strict=True)


def check(problem, chunks, dtype="float32", **keywords):
    x, w, bias = problem.integers(dtype)
    lazy = problem.run(da.from_array(x, chunks), w, bias, **keywords)
    assert_same(lazy, problem.run(x, w, bias, **keywords))


def chunkings(size, most):
    """Ragged, and with zero-length chunks wherever edges meet."""
    edges = st.lists(st.integers(0, size), max_size=most)
    return edges.map(lambda inner: tuple(np.diff([0, *sorted(inner), size]).tolist()))


def never_computed(shape=(2, 2, 12), chunks=4, dtype="float32"):
    def fail(chunk):
        raise AssertionError("a chunk was computed")

    meta = np.empty((0,) * len(shape), dtype)
    return da.zeros(shape, chunks=chunks).map_blocks(fail, meta=meta)


def chunks_read(lazy, x, index):
    needed = dask.core.get_dependencies(dict(lazy.dask), (lazy.name, *index))
    return sorted(key[-1] for key in needed if key[0] == x.name)


@settings(max_examples=3 * settings.default.max_examples)
@given(data=st.data(), channels_last=st.booleans(), batched=st.booleans())
def test_any_geometry_and_chunking(operation, data, channels_last, batched):
    problem = data.draw(strategies.problems(operation, st.sampled_from([1, 1, 2, 2, 3])))
    x, w, bias = problem.integers()
    x = np.moveaxis(x, 1, -1) if channels_last else x
    x = x if batched else x[0]
    chunks = tuple(data.draw(chunkings(size, 7 - x.ndim)) for size in x.shape)
    keywords = {"channels_last": channels_last, "algorithm": "implicit"}
    lazy = problem.run(da.from_array(x, chunks), w, bias, **keywords)
    assert_same(lazy, problem.run(x, w, bias, **keywords))


@pytest.mark.parametrize("mode", [*NUMPY_PAD_MODES, ("circular", "zeros")])
@pytest.mark.parametrize("chunk", [1, 2, 4])
def test_padding_wider_than_the_array(mode, chunk):
    padding = [(13, 2), (1, 17)]
    problem = conv((1, 2, 5, 6), (2, 2, 4, 3), padding=padding, dilation=(1, 4), padding_mode=mode)
    check(problem, (1, 2, chunk, chunk))


@pytest.mark.parametrize("mode", NUMPY_PAD_MODES)
def test_a_dilation_wider_than_the_array(mode):
    problem = conv((1, 1, 3, 4), (1, 1, 3, 2), padding="same", dilation=(11, 1), padding_mode=mode)
    check(problem, (1, 1, 2, 2))


def test_chunks_of_one_element():
    for stride, dilation, kernel, padding in itertools.product([1, 2, 5], [1, 3], [1, 3], [0, 2]):
        geometry = {"stride": stride, "dilation": dilation, "padding": padding}
        check(conv((1, 1, 9), (1, 1, kernel), **geometry), 1)
        extra = max(stride, dilation) - 1
        check(deconv((1, 1, 9), (1, 1, kernel), output_padding=extra, **geometry), 1)


def test_longest_shortfall_of_same_padding():
    sizing = {"padding": "same", "output_padding": 2, "output_size": 15}
    for chunk in (1, 4):
        check(deconv((1, 1, 4), (1, 1, 2), stride=3, **sizing), chunk)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_channel_chunks_round_once(operation, dtype):
    problem = ORDINARY[operation]
    x, w, bias = problem.noise(dtype)
    lazy = problem.run(da.from_array(x, (4, 2, 5, 6)), w, bias, algorithm="implicit")
    assert lazy.chunks[1] == (5, 5)
    assert_same(lazy, problem.run(x, w, bias, algorithm="implicit"))


@pytest.mark.parametrize("dtype", ["int8", "bool", ">f4"])
def test_dtypes(dtype):
    check(ORDINARY["conv"], 5, dtype)


@pytest.mark.parametrize("name", ["im2col", "winograd", "fft", "tune"])
def test_forced_algorithms(name):
    problem = SMALL["padded-3x3"]
    x, w, bias = problem.integers()
    lazy = problem.run(da.from_array(x, (3, 5, 6, 6)), w, bias, algorithm=name)
    np.testing.assert_allclose(lazy.compute(), problem.expected, atol=1e-3)


def test_layers(operation):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    lazy = problem.layer(w, bias)(da.from_array(x, 5))
    assert_same(lazy, problem.expected.astype("float32"))


@pytest.mark.parametrize(
    "problem",
    [
        conv((0, 2, 9), (4, 1, 3), groups=2),
        deconv((0, 2, 9), (2, 3, 3), stride=2),
        conv((2, 0, 9), (3, 0, 3)),
        conv((2, 2, 9), (0, 1, 3), groups=2),
    ],
)
def test_empty_axes(problem):
    check(problem, (1, 1, 4))


def test_chunks_follow_those_of_x():
    x = never_computed((3, 2, 12), ((1, 2), (2,), (2, 6, 4)))
    assert convws.conv(x, ONES, padding="same").chunks == x.chunks
    assert convws.conv(x, ONES, stride=2, padding=1).chunks[2] == (1, 3, 2)
    assert convws.deconv(x, ONES, stride=2, padding="same").chunks[2] == (4, 12, 8)


@pytest.mark.parametrize(
    ("keywords", "error", "match"),
    [
        ({"out": np.empty((2, 2, 10))}, ValueError, "out must be None"),
        ({"progress": True}, ValueError, "progress must be None"),
        ({"stream": 1}, ValueError, "stream"),
        ({"stride": 0}, ValueError, "stride"),
        ({"groups": 2}, ValueError, "channels"),
        ({"bias": np.ones(3)}, ValueError, "bias"),
        ({"bias": da.ones(2)}, TypeError, r"bias\.compute"),
        ({"dtype": "int64"}, TypeError, "cannot be cast"),
        ({"device": "tpu"}, ValueError, "device"),
        ({"pool": 3}, TypeError, "pool"),
        ({"algorithm": "winograd", "stride": 3}, ValueError, "(?i)winograd"),
        ({"pool": convws.WorkspacePool(0)}, convws.WorkspaceError, "limit"),
    ],
)
def test_errors_come_at_call_time(keywords, error, match):
    with pytest.raises(error, match=match):
        convws.conv(never_computed(), ONES, **keywords)


def test_progress_may_be_false():
    assert convws.conv(never_computed(), ONES, progress=False).shape == (2, 2, 10)


def test_chunks_are_read_as_the_declared_dtype():
    x = da.ones((2, 2, 12), chunks=(1, 2, 12)).map_blocks(np.abs, dtype="float32")
    assert_same(convws.conv(x, ONES), np.full((2, 2, 10), 6, "float32"))


def test_a_lazy_gradient_does_not_wait_for_the_call_that_reads_it():
    pool, x = convws.WorkspacePool(0.3), np.ones((1, 2, 20_000), "float32")
    lazy = convws.conv(da.from_array(x, (1, 2, 10_000)), ONES, pool=pool, algorithm="im2col")
    with dask.config.set(scheduler="threads"), pytest.raises(MemoryError, match="holds a lease"):
        convws.conv_backward(lazy, x, ONES, pool=pool, needs="x")


def test_refused_arrays():
    x = never_computed()
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        convws.conv(x[x[:, 0, 0] > 0], ONES)
    with pytest.raises(TypeError, match="masked"):
        convws.conv(da.ma.masked_equal(da.ones((2, 12)), 0), ONES)


def test_tasks_read_only_what_they_need():
    x = never_computed((1, 2, 100), (1, 2, 10))
    for lazy, index, expected in [
        (convws.conv(x, ONES[..., :1]), 4, [4]),
        (convws.conv(x, ONES, padding=1), 4, [3, 4, 5]),
        (convws.conv(x, ONES, padding="causal"), 4, [3, 4]),
        (convws.conv(x, ONES, padding=1, padding_mode="circular"), 0, [0, 1, 9]),
        (convws.conv(x, ONES, padding="same", dilation=30), 4, [1, 4, 7]),
        (convws.deconv(x, ONES, stride=3), 4, [4]),
        (convws.deconv(x, ONES, padding="same", dilation=30), 4, [1, 4, 7]),
    ]:
        assert chunks_read(lazy, x, (0, 0, index)) == expected


def test_graph_holds_one_snapshot_of_the_weights():
    x, w = da.ones((1, 128, 200), chunks=(1, 128, 2)), np.ones((128, 128, 3))
    lazy = convws.conv(x, w, padding=1)
    assert len(lazy.dask) == len(x.dask) + 100 + 1
    assert w.nbytes < len(pickle.dumps(dict(lazy.dask))) < 1.5 * w.nbytes
    w[...] = 0
    assert lazy[0, 0, 9].compute() == 128 * 3


def test_names_tell_calls_apart():
    x = da.ones((2, 2, 12), chunks=4)

    def names():
        changes = [
            {}, {"x": x + 1}, {"x": x.rechunk(3)}, {"w": 2 * ONES}, {"w": ONES.view("int32")},
            {"bias": [1, 2]}, {"bias": [2, 1]}, {"stride": 2}, {"padding": 1}, {"dilation": 2},
            {"padding": 1, "padding_mode": "reflect"}, {"dtype": "float32"}, {"workspace_mb": 1},
            {"algorithm": "im2col"}, {"pool": convws.WorkspacePool(8)},
            {"pool": convws.WorkspacePool(9)}, {"device": "cpu"},
        ]  # fmt: skip
        calls = [convws.conv(**{"x": x, "w": ONES.copy(), **change}) for change in changes]
        return [lazy.name for lazy in [*calls, convws.deconv(x, ONES)]]

    assert names() == names()
    assert len(set(names())) == len(names())


def test_budget_and_limit_are_per_task():
    problem = conv((8, 4, 64, 64), (4, 4, 3, 3), padding=1)
    assert problem.plan(algorithm="im2col").minimum_bytes > 0.5 * MIB
    x, w, bias = problem.integers()
    for limit, budget in [(0.25, 1024), (None, 0.25)]:
        pool = convws.WorkspacePool(limit)
        keywords = {"algorithm": "im2col", "pool": pool, "workspace_mb": budget}
        lazy = problem.run(da.from_array(x, (8, 4, 32, 32)), w, bias, **keywords)
        y = lazy.compute(scheduler="threads" if limit else "synchronous")
        np.testing.assert_array_equal(y, problem.expected)
        assert 0 < pool.stats().peak_bytes <= 0.25 * MIB


def test_limit_of_the_default_pool_travels():
    convws.set_default_pool(convws.WorkspacePool(2))
    lazy = pickle.loads(pickle.dumps(convws.conv(da.ones((2, 12), chunks=4), ONES)))
    convws.set_default_pool(unlimited := convws.WorkspacePool())
    lazy.compute()
    assert unlimited.stats().peak_bytes == 0


@pytest.mark.parametrize(("scheduler", "expected"), [("synchronous", 3), ("threads", 1)])
def test_tasks_side_by_side_use_one_thread(scheduler, expected):
    seen = set()

    def allocator(nbytes):
        seen.add(convws.get_num_threads())
        return bytearray(nbytes)

    convws.set_num_threads(3)
    pool = convws.WorkspacePool(allocator=allocator)
    lazy = convws.conv(da.ones((2, 12), chunks=4), ONES, pool=pool)
    after = lazy.map_blocks(lambda chunk: 0 * chunk + convws.get_num_threads(), dtype=float)
    assert (after.compute(scheduler=scheduler) == 3).all()
    assert seen == {expected}


@pytest.mark.slow
def test_cluster_of_two_processes(tmp_path):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # The scheduler serves HTTP even with no dashboard, and warns if port 8787 is taken.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        local_directory=str(tmp_path),
    )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        for problem, pool in zip(ORDINARY.values(), [None, convws.WorkspacePool(4)]):
            x, w, bias = problem.integers()
            lazy = problem.run(da.from_array(x, (4, 2, 5, 6)), w, bias, pool=pool)
            np.testing.assert_array_equal(client.compute(lazy).result(), problem.expected)


def test_numpy_calls_do_not_import_dask():
    code = "import sys, convws; convws.conv([[1.0]], [[[1.0]]]); sys.exit('dask' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
