"""The public API under NUMBA_ENABLE_CUDASIM=1, against SciPy. `test_host_side.py` runs this."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

import convws
from convws._cuda.schedule import scratch_bytes
from convws._routes import gpu as streaming
from pages import ROOT, python_blocks
from problems import MIB, conv, deconv

TINY = {
    "conv": conv((3, 2, 4, 3), (4, 1, 2, 2), stride=(2, 1), padding=1, groups=2),
    "deconv": deconv((3, 2, 2, 3), (2, 2, 3, 2), stride=2, padding=1, output_padding=(1, 0)),
}
# Long enough that parts of a sample take less room than the whole, even in 256-byte steps.
LONG = {
    mode: conv((1, 2, 70), (2, 2, 3), padding=[(5, 2)], dilation=2, padding_mode=mode)
    for mode in ("zeros", "reflect", "replicate", "circular", "symmetric")
} | {
    "image": conv((1, 1, 11, 10), (2, 1, 3, 2), padding=1, padding_mode="reflect"),
    "deconv": deconv((1, 2, 25), (2, 2, 4), stride=3, padding=1, output_padding=2),
}


class Foreign:
    """Another library's array: a NumPy view, with any strides, posing as device memory."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape
        self.__cuda_array_interface__ = array.__array_interface__


def assert_exact(result, expected, dtype="float32"):
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, expected)


def scattered(array):
    """The same values, backwards and with gaps of NaN."""
    view = np.full([2 * size for size in array.shape], np.nan, array.dtype)
    view = view[(slice(None, None, -2),) * array.ndim]
    view[...] = array
    return view


def device_bytes(plan):
    (staging,) = (buffer for buffer in plan.buffers if buffer.name == "host staging")
    return plan.workspace_bytes - scratch_bytes([staging])


def exact_pool(plan):
    """Just the plan's bytes, holding NaN."""
    buffer = np.full(plan.workspace_bytes + 256, 255, np.uint8)
    start = -buffer.ctypes.data % 256
    return convws.WorkspacePool.over(Foreign(buffer[start : start + plan.workspace_bytes]))


@pytest.fixture(params=["implicit", "im2col"])
def algorithm(request):
    return request.param


@pytest.fixture
def small_boxes(monkeypatch):
    monkeypatch.setattr(streaming, "LEAST_OUTPUTS", 40)
    monkeypatch.setattr(streaming, "STAGING_BYTES", 64)


def test_device_arrays(operation, algorithm):
    problem = TINY[operation]
    x, w, bias = map(cuda.to_device, problem.integers())
    planner = getattr(convws, f"plan_{operation}")
    plan = planner(x, w, bias=bias, algorithm=algorithm, **problem.geometry)
    pool = convws.WorkspacePool(device="cuda")
    y = problem.run(x, w, bias, algorithm=algorithm, pool=pool, stream=cuda.stream())
    assert_exact(y.copy_to_host(), problem.expected)
    assert pool.stats().peak_bytes == plan.workspace_bytes

    grads = problem.backward(cuda.to_device(problem.gradient()), x, w, algorithm=algorithm)
    for result, expected in zip(grads, problem.expected_gradients):
        assert_exact(result.copy_to_host(), expected)


def test_strided_device_arrays_and_a_bias_of_another_dtype(operation):
    problem = TINY[operation]
    x, w, bias = problem.integers("float64")
    out = Foreign(scattered(np.zeros(problem.expected.shape)))
    arrays = (Foreign(scattered(array)) for array in (x, w, bias.astype("float32")))
    assert problem.run(*arrays, out=out, workspace_mb=0) is out
    assert_exact(out.array, problem.expected, "float64")
    assert np.isfinite(out.array.base).sum() == out.array.size


@pytest.mark.parametrize("place", [cuda.to_device, np.asarray], ids=["device", "host"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_depthwise_layer(place, dtype):
    problem = conv((1, 2, 9, 3), (2, 1, 3, 3), padding=1, groups=2)
    x, w, bias = map(place, problem.integers(dtype))
    assert_exact(np.asarray(problem.run(x, w, bias, device="cuda")), problem.expected, dtype)
    grads = problem.backward(place(problem.gradient(dtype)), x, w, device="cuda")
    for result, expected in zip(grads, problem.expected_gradients):
        assert_exact(np.asarray(result), expected, dtype)


def test_a_repeat_is_right_with_the_tables_that_it_finds(operation):
    problem, pool = TINY[operation], convws.WorkspacePool(device="cuda")
    x, w, bias = problem.integers()
    for sign in (1, -1):
        y = problem.run(*map(cuda.to_device, (sign * x, w, sign * bias)), pool=pool)
        assert_exact(y.copy_to_host(), sign * problem.expected)


def test_host_arrays_in_two_sets_of_buffers(small_boxes):
    problem = conv((1, 1, 900), (1, 1, 3), padding=1, padding_mode="reflect")
    settings, (x, w, bias) = {"device": "cuda", "workspace_mb": 0.006}, problem.integers()
    assert "other x" in [buffer.name for buffer in problem.plan(bias=bias, **settings).buffers]
    assert_exact(problem.run(x, w, bias, **settings), problem.expected)
    settings["workspace_mb"] = 0.008
    assert "other dx" in [buffer.name for buffer in problem.plan(backward=True, **settings).buffers]
    grads = problem.backward(problem.gradient(), x, w, **settings)
    for result, expected in zip(grads, problem.expected_gradients):
        assert_exact(result, expected)


def test_the_input_gradient_from_a_shape():
    problem = TINY["conv"]
    gradient, w = cuda.to_device(problem.gradient()), cuda.to_device(problem.integers()[1])
    grads = problem.backward(gradient, problem.x_shape, w, needs=("x",))
    assert_exact(grads.x.copy_to_host(), problem.expected_gradients[0])
    assert (grads.w, grads.bias) == (None, None)


@pytest.mark.parametrize("workspace_mb", [0, 1])
def test_host_arrays_by_samples(operation, algorithm, workspace_mb):
    problem, calls = TINY[operation], []
    x, w, bias = problem.integers()
    settings = {"device": "cuda", "algorithm": algorithm, "workspace_mb": workspace_mb}
    plan = problem.plan(bias=bias, **settings)
    pool = exact_pool(plan) if workspace_mb == 0 else convws.WorkspacePool(device="cuda")
    y = problem.run(x, w, bias, pool=pool, progress=lambda *at: calls.append(at), **settings)
    assert_exact(y, problem.expected)
    assert pool.stats().peak_bytes == device_bytes(plan)
    total = -(-3 // plan.batch_tile)
    assert calls == [(done + 1, total) for done in range(total)]


def test_gradients_of_host_arrays_accumulate_over_samples(operation, algorithm):
    problem = TINY[operation]
    settings = {"device": "cuda", "algorithm": algorithm, "workspace_mb": 0, "dtype": "float64"}
    plan = problem.plan(backward=True, **settings)
    assert plan.batch_tile < 3
    arrays = problem.gradient(), *problem.integers()[:2]
    grads = problem.backward(*arrays, pool=exact_pool(plan), **settings)
    for result, expected in zip(grads, problem.expected_gradients):
        assert_exact(result, expected, "float64")


@pytest.mark.parametrize("name", LONG)
def test_host_arrays_by_parts_of_a_sample(name, small_boxes):
    problem, totals = LONG[name], []
    x, w, bias = problem.integers()
    settings = {"device": "cuda", "workspace_mb": 0, "progress": lambda _, n: totals.append(n)}
    assert_exact(problem.run(x, w, bias, **settings), problem.expected)
    grads = problem.backward(problem.gradient(), x, w, **settings)
    for result, expected in zip(grads, problem.expected_gradients):
        assert_exact(result, expected)
    assert min(totals) > 1


def test_host_arrays_of_any_layout_and_dtype(small_boxes):
    problem = LONG["image"]
    x, w, bias = problem.integers()
    x, expected, gradient = (
        np.moveaxis(a[0], 0, -1) for a in (x, problem.expected, problem.gradient())
    )
    out = scattered(np.zeros(expected.shape, "float16"))
    settings = {"device": "cuda:0", "workspace_mb": 0, "channels_last": True, "dtype": "float32"}
    assert problem.run(x.astype(">i2"), scattered(w), bias.tolist(), out=out, **settings) is out
    assert_exact(out, expected, "float16")
    grads = problem.backward(gradient, x.shape, w, needs=("x", "bias"), **settings)
    assert_exact(grads.x, np.moveaxis(problem.expected_gradients[0][0], 0, -1))
    assert_exact(grads.bias, problem.expected_gradients[2])


def test_a_host_tensor_as_out():
    problem = TINY["conv"]
    values = np.zeros(problem.expected.shape, "float32")
    out = SimpleNamespace(__dlpack__=values.__dlpack__, __dlpack_device__=values.__dlpack_device__)
    assert problem.run(*problem.integers(), out=out, device="cuda") is out
    assert_exact(values, problem.expected)


@pytest.mark.parametrize("place", [cuda.to_device, np.asarray], ids=["device", "host"])
@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_operands(place, batch, inputs, outputs):
    x, w, bias = np.ones((batch, inputs, 4)), np.ones((outputs, inputs, 2)), np.ones(outputs)
    calls = []
    y = convws.conv(*map(place, (x, w, bias)), device="cuda", progress=lambda *at: calls.append(at))
    assert_exact(np.asarray(y), np.ones((batch, outputs, 3)), "float64")
    assert calls[-1][0] == calls[-1][1]
    grads = convws.conv_backward(y, place(x), place(w), device="cuda")
    for result, expected in zip(grads, (0 * x, 0 * w, 3 * batch * bias)):
        assert_exact(np.asarray(result), expected, "float64")


def test_an_exception_from_progress_leaves_the_pool_usable():
    problem, pool = TINY["conv"], convws.WorkspacePool(device="cuda")
    out = np.full(problem.expected.shape, np.nan)
    settings = {"device": "cuda", "workspace_mb": 0, "pool": pool, "out": out}
    with pytest.raises(ZeroDivisionError):
        problem.run(*problem.integers("float64"), progress=lambda *_: 1 / 0, **settings)
    assert np.isnan(out[-1]).all()
    assert pool.stats().in_use_bytes == 0
    assert_exact(problem.run(*problem.integers("float64"), **settings), problem.expected, "float64")


def test_a_layer_snapshots_device_weights_and_pickles(operation):
    problem = TINY[operation]
    x, w, bias = problem.integers()
    weights = Foreign(scattered(w)), Foreign(bias.copy())
    layer, borrowing = problem.layer(*weights), problem.layer(*weights, copy=False)
    revived = pickle.loads(pickle.dumps(borrowing))
    for array in weights:
        array.array[...] = 0
    x = cuda.to_device(x)
    for each in (layer, revived):
        assert_exact(each(x).copy_to_host(), problem.expected)
    assert not borrowing(x).copy_to_host().any()
    assert (layer.nbytes, borrowing.nbytes) == (w.nbytes + bias.nbytes, 0)
    assert layer.plan(problem.x_shape) == layer.plan(x)
    assert b"convws._" not in pickle.dumps(layer)


def test_a_layer_streams_host_arrays():
    problem, pool = TINY["conv"], convws.WorkspacePool(1, device="cuda")
    x, w, bias = problem.integers()
    layer = pickle.loads(pickle.dumps(problem.layer(w, bias, device="cuda", pool=pool)))
    assert_exact(layer(x), problem.expected)
    assert layer._context.pool.stats().peak_bytes == device_bytes(layer.plan(x)) <= MIB


def test_leases_give_device_arrays():
    pool = convws.WorkspacePool(limit_mb=1, device="cuda")
    with pool.lease() as space:
        first, second = space.array((3, 5), "float32"), space.array(7, "int64")
        first.copy_to_device(np.ones((3, 5), "float32"))
        second.copy_to_device(np.arange(7))
        assert first.copy_to_host().sum() == 15
        assert pool.stats().in_use_bytes == 512
        with pytest.raises(convws.WorkspaceError):
            space.array(MIB, "uint8")


def test_the_examples_in_the_docs():
    page, namespace = ROOT / "docs/cuda.md", {}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    assert "y_gpu" in namespace
