"""The public API on a real GPU: `pytest -m gpu`.

Without a GPU, every test here is skipped. With one that cannot be used, every test fails.
`emulated_gpu` runs them on the CPU, but for those that need CuPy or PyTorch.
"""

import ctypes
import gc
import itertools
import os
import pickle
import time

import numpy as np
import pytest

import convws
from convws._cuda import devices, tiles
from cuda_graphs import CapturedGraph, call
from problems import MIB, NAMED, ORDINARY, conv, deconv

pytestmark = pytest.mark.gpu

# Long enough on the GPU that work queued after it, but not ordered after it, overtakes it.
SLOW_LAYER = conv((1, 32, 56, 56), (64, 32, 3, 3), padding=1)
SLOW_BATCH = 256
# A new result may lie where an earlier one did, so no two tests of timing expect the same values.
SCALES = itertools.count(2)

STUB_LIBRARY, NO_DEVICE = 34, 100  # what cuInit answers where there is no GPU
NON_BLOCKING = 1


def start_driver():
    """Return the status of cuInit. It asks no package, since a package may be what is broken."""
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuInit(0)
    except OSError:
        return NO_DEVICE


@pytest.fixture(scope="module", autouse=True)
def cuda():
    if (status := start_driver()) in (STUB_LIBRARY, NO_DEVICE):
        pytest.skip("needs an NVIDIA GPU")
    assert not status, f"the CUDA driver does not start: cuInit answered {status}"
    assert not tiles.SIMULATED, "NUMBA_ENABLE_CUDASIM hides the GPU"
    devices.all_gpus()  # which names whatever is missing
    from numba import cuda

    return cuda


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture(params=["implicit", "im2col", "auto"])
def algorithm(request):
    return request.param


@pytest.fixture(params=["float16", "float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def streams(cuda):
    """Two handles. Unlike Numba's streams, the default stream is not ordered with them."""
    cuda.current_context()
    handles = [int(call("cuStreamCreate", NON_BLOCKING)) for _ in range(2)]
    yield handles
    cuda.synchronize()
    for handle in handles:
        call("cuStreamDestroy", handle)


def to_device(cuda, *arrays):
    """Return copies that are complete, and so ready on every stream."""
    copies = [cuda.to_device(array) for array in arrays]
    cuda.synchronize()
    return copies


def to_host(cuda, array):
    return cuda.as_cuda_array(array).copy_to_host()


def slow_batch():
    """Return x, w and their result."""
    x, w, bias = SLOW_LAYER.integers()
    y = SLOW_LAYER.expected - bias[:, None, None]
    return x.repeat(SLOW_BATCH, 0), w, y.astype("float32").repeat(SLOW_BATCH, 0)


def nan_like(array):
    return np.full(array.shape, np.nan, "float32")


def assert_exact(result, expected, dtype="float32"):
    np.testing.assert_array_equal(result, expected.astype(dtype), strict=True)


@pytest.mark.parametrize("name", NAMED)
def test_device_arrays(cuda, name, algorithm, dtype):
    problem = NAMED[name]
    y = problem.run(*map(cuda.to_device, problem.integers(dtype)), algorithm=algorithm)
    assert_exact(to_host(cuda, y), problem.expected, dtype)


@pytest.mark.parametrize("name", NAMED)
def test_gradients_of_device_arrays(cuda, name, algorithm, dtype):
    problem = NAMED[name]
    arrays = problem.gradient(dtype), *problem.integers(dtype)[:2]
    gradients = problem.backward(*map(cuda.to_device, arrays), algorithm=algorithm)
    for gradient, expected in zip(gradients, problem.expected_gradients, strict=True):
        assert_exact(to_host(cuda, gradient), expected, dtype)


def test_rounding_is_that_of_the_dtype(cuda, operation, algorithm, dtype):
    """Small integers would be exact in a narrower type too."""
    problem = ORDINARY[operation]
    arrays = problem.noise(dtype)
    y = problem.run(*map(cuda.to_device, arrays), algorithm=algorithm)
    expected = problem.reference(*arrays)
    roundings = 1 if dtype == "float16" else 32  # float16 is summed in float32
    bound = roundings * float(np.finfo(dtype).eps) * expected.max()
    assert np.abs(to_host(cuda, y) - expected).max() < bound


@pytest.mark.parametrize("workspace_mb", [0, 64])
def test_host_arrays_go_through_the_card(operation, algorithm, dtype, workspace_mb):
    problem, pool = ORDINARY[operation], convws.WorkspacePool(device="cuda")
    settings = {"algorithm": algorithm, "workspace_mb": workspace_mb, "device": "cuda"}
    y = problem.run(*problem.integers(dtype), pool=pool, **settings)
    assert isinstance(y, np.ndarray)
    assert_exact(y, problem.expected, dtype)
    assert pool.stats().peak_bytes > 0

    gradients = problem.backward(problem.gradient(dtype), *problem.integers(dtype)[:2], **settings)
    for gradient, expected in zip(gradients, problem.expected_gradients, strict=True):
        assert_exact(gradient, expected, dtype)


STREAMED = {
    "samples": conv((61, 5, 23, 29), (7, 5, 3, 3), padding=1),
    "one-image": conv((1, 3, 211, 223), (4, 3, 3, 3), padding=2, padding_mode="reflect"),
    "upsampling": deconv((1, 3, 101, 103), (3, 4, 4, 4), stride=2, padding=1),
}


@pytest.mark.parametrize("name", STREAMED)
def test_copies_of_host_arrays_overlap_the_kernels(name, dtype, streams):
    problem, totals = STREAMED[name], []
    x, w, bias = problem.integers(dtype)
    settings = {"device": "cuda", "workspace_mb": 0.5, "dtype": dtype}
    for backward, second_copy in [(False, "other x"), (True, "other dx")]:
        plan = problem.plan(backward=backward, **settings)
        assert second_copy in [buffer.name for buffer in plan.buffers]

    settings |= {"stream": streams[0], "progress": lambda _, total: totals.append(total)}
    assert_exact(problem.run(x, w, bias, **settings), problem.expected, dtype)
    gradients = problem.backward(problem.gradient(dtype), x, w, **settings)
    for gradient, expected in zip(gradients, problem.expected_gradients, strict=True):
        assert_exact(gradient, expected, dtype)
    assert min(totals) > 2  # so each set of buffers was used again


def test_a_layer_keeps_a_snapshot_of_device_weights_and_pickles(cuda, operation, dtype, streams):
    problem = ORDINARY[operation]
    x, w, bias = to_device(cuda, *problem.integers(dtype))
    layer = problem.layer(w, bias, stream=streams[0])
    borrowing = problem.layer(w, bias, copy=False)
    revived = pickle.loads(pickle.dumps(borrowing))
    for array in (w, bias):
        array.copy_to_device(np.zeros(array.shape, dtype))
    for each in (layer, layer, revived):  # a repeat finds its tables in the workspace
        assert_exact(each(x).copy_to_host(), problem.expected, dtype)
    assert_exact(borrowing(x).copy_to_host(), 0 * problem.expected, dtype)


def test_a_layer_streams_host_arrays(operation, dtype):
    problem, pool = ORDINARY[operation], convws.WorkspacePool(1, device="cuda")
    x, w, bias = problem.integers(dtype)
    assert_exact(problem.layer(w, bias, device="cuda", pool=pool)(x), problem.expected, dtype)
    assert 0 < pool.stats().peak_bytes <= MIB


def test_a_call_runs_on_the_gpu_of_its_arrays(cuda):
    if len(cuda.gpus) < 2:
        pytest.skip("needs two GPUs")
    problem = ORDINARY["conv"]
    with cuda.gpus[1]:
        x, w, bias = to_device(cuda, *problem.integers())
    assert_exact(problem.run(x, w, bias).copy_to_host(), problem.expected)
    assert convws.default_pool("cuda:1").stats().peak_bytes > 0
    with pytest.raises(ValueError, match="x is cuda:1, w is cuda:0"):
        problem.run(x, cuda.to_device(problem.integers()[1]))


@pytest.mark.parametrize(
    "read",
    [
        lambda y, _: y.reshape(-1, 56).copy_to_host()[-1, -1],
        lambda y, _: y.reshape(y.size)[y.size - 1],
        lambda y, other: y.ravel().bind(other).copy_to_host()[-1],
    ],
    ids=["copy", "element", "another-stream"],
)
def test_a_view_of_a_result_waits_for_it(cuda, streams, read):
    x, w, expected = slow_batch()
    scale = next(SCALES)
    y = SLOW_LAYER.run(*to_device(cuda, scale * x, w), stream=streams[0])
    assert read(y, cuda.external_stream(streams[1])) == scale * expected.flat[-1] != 0


def run_behind_other_work(library, problem, algorithm, x, w, bias):
    """Convolve an input that is still being made on the current stream, and read the result there.

    A call on any other stream would see zeros, or finish after its result was read.
    """
    late, busy = library.zeros_like(x), library.tile(x.ravel()[:1], (4096, 4096))
    problem.run(late, w, bias, algorithm=algorithm)  # compiling would outlast the other work
    for _ in range(20):
        busy = busy @ busy
    late += x
    return problem.run(late, w, bias, algorithm=algorithm)


def test_cupy_on_a_side_stream(operation, algorithm):
    cupy = pytest.importorskip("cupy")
    problem = ORDINARY[operation]
    with cupy.cuda.Stream(non_blocking=True):
        arrays = map(cupy.asarray, problem.integers())
        y = run_behind_other_work(cupy, problem, algorithm, *arrays)
        assert_exact(cupy.asarray(y).get(), problem.expected)


def test_torch_on_a_side_stream(torch, operation, algorithm):
    problem = ORDINARY[operation]
    with torch.cuda.stream(torch.cuda.Stream()):
        arrays = (torch.as_tensor(array, device="cuda") for array in problem.integers())
        y = run_behind_other_work(torch, problem, algorithm, *arrays)
        assert_exact(torch.as_tensor(y, device="cuda").cpu().numpy(), problem.expected)


def test_torch_takes_a_result_of_another_stream(cuda, torch, streams):
    (x, w, expected), scale = slow_batch(), next(SCALES)
    operands = to_device(cuda, scale * x, w)
    with torch.cuda.stream(torch.cuda.Stream()):
        y = SLOW_LAYER.run(*operands, stream=streams[0])
        last = torch.as_tensor(y.reshape(y.size), device="cuda")[-100:].cpu()
    assert_exact(last.numpy(), scale * expected.ravel()[-100:])


def test_torchs_drop_ins_and_their_gradients(torch, operation, dtype):
    from convws.compat.torch import conv2d, conv_transpose2d

    problem, function = ORDINARY[operation], conv2d if operation == "conv" else conv_transpose2d
    arrays = problem.gradient(dtype), *problem.integers(dtype)
    gradient, *operands = (torch.as_tensor(array, device="cuda") for array in arrays)
    y = function(*(each.requires_grad_() for each in operands), **problem.geometry)
    results = y, *torch.autograd.grad(y, operands, gradient)
    expected = problem.expected, *problem.expected_gradients
    for result, values in zip(results, expected, strict=True):
        assert_exact(result.detach().cpu().numpy(), values, dtype)


def test_torch_captures_a_call(torch, operation):
    problem, graph = ORDINARY[operation], torch.cuda.CUDAGraph()
    x, w, bias = (torch.as_tensor(array, device="cuda") for array in problem.integers())
    out = torch.zeros(problem.expected.shape, device="cuda")
    problem.run(x, w, bias, out=out)
    with torch.cuda.graph(graph):
        problem.run(x, w, bias, out=out)
    convws.default_pool("cuda").trim()
    w.neg_()
    bias.neg_()
    graph.replay()
    assert_exact(out.cpu().numpy(), -problem.expected)


def test_a_graph_replays_a_layer_and_gradients_on_new_values(cuda, operation, algorithm, streams):
    problem, pool = ORDINARY[operation], convws.WorkspacePool(device="cuda")
    arrays = problem.gradient(), *problem.integers()
    gradient, x, w, bias = to_device(cuda, nan_like(arrays[0]), nan_like(arrays[1]), *arrays[2:])
    settings = {"algorithm": algorithm, "pool": pool, "stream": streams[0]}
    layer = problem.layer(w, bias, **settings)
    layer(x), problem.backward(gradient, x, w, **settings)
    with CapturedGraph(streams[0]) as graph:
        results = layer(x), *problem.backward(gradient, x, w, **settings)

    cuda.synchronize()
    gradient.copy_to_device(arrays[0])
    x.copy_to_device(arrays[1])
    del layer, settings, pool, gradient, x, w, bias
    gc.collect()
    convws.default_pool("cuda").trim()
    cuda.current_context().memory_manager.deallocations.clear()
    cuda.synchronize()
    graph.replay()
    expected = problem.expected, *problem.expected_gradients
    for result, values in zip(results, expected, strict=True):
        assert_exact(result.copy_to_host(), values)
    graph.destroy()


@pytest.mark.parametrize("trims", [False, True], ids=["lent-again", "trimmed"])
def test_a_graph_owns_its_workspace_until_it_is_destroyed(cuda, streams, trims):
    problem, pool = ORDINARY["conv"], convws.WorkspacePool(device="cuda")
    arrays = to_device(cuda, *problem.integers())
    settings = {"algorithm": "im2col", "pool": pool, "stream": streams[0]}
    problem.run(*arrays, **settings)
    with CapturedGraph(streams[0]) as graph:
        y = problem.run(*arrays, **settings)
    if trims:
        pool.trim()

    pattern = np.full(pool.stats().peak_bytes, 7, "uint8")
    with pool.lease() as space:
        scratch = space.array(pattern.shape, pattern.dtype)
        scratch.copy_to_device(pattern)
        cuda.synchronize()
        graph.replay()
        assert_exact(y.copy_to_host(), problem.expected)
        assert_exact(scratch.copy_to_host(), pattern, "uint8")

    graph.destroy()
    deadline = time.monotonic() + 30  # a thread of the driver reports the graph's end
    while pool.stats().held_bytes and time.monotonic() < deadline:
        pool.trim()
    assert pool.stats().held_bytes == 0


def test_two_streams_share_one_workspace(cuda, streams):
    x, w, expected = slow_batch()
    # The signs differ, so that columns written by the other stream spoil the result.
    w, *inputs = to_device(cuda, w, x, -x)
    outputs = to_device(cuda, nan_like(expected), nan_like(expected))
    plan = convws.plan_conv(inputs[0], w, padding=1, algorithm="im2col", workspace_mb=256)
    pool = convws.WorkspacePool(plan.workspace_bytes / MIB, device="cuda")  # room for one call

    for _ in range(3):
        for batch, out, stream in zip(inputs, outputs, streams):
            SLOW_LAYER.run(batch, w, algorithm="im2col", out=out, pool=pool, stream=stream)
    cuda.synchronize()

    assert pool.stats().allocations == 1
    assert_exact(outputs[0].copy_to_host(), expected)
    assert_exact(outputs[1].copy_to_host(), -expected)


def test_trim_returns_memory_to_the_driver(cuda):
    def free_bytes():
        cuda.synchronize()
        return cuda.current_context().get_memory_info().free

    x, w, out = to_device(cuda, *slow_batch())
    pool = convws.WorkspacePool(device="cuda")
    SLOW_LAYER.run(x, w, algorithm="im2col", workspace_mb=256, out=out, pool=pool)
    # Numba only queues frees, and those of earlier tests must not count as the pool's.
    cuda.current_context().memory_manager.deallocations.clear()
    held, before = pool.stats().held_bytes, free_bytes()
    assert held > SLOW_BATCH * MIB / 2

    pool.trim()
    assert pool.stats().held_bytes == 0
    assert free_bytes() - before > 0.9 * held
