"""The public API on a real GPU: `pytest -m gpu`. Without one, every test here is skipped."""

import numpy as np
import pytest

import convws
from problems import MIB, NAMED, ORDINARY, conv

pytestmark = pytest.mark.gpu

# Long enough on the GPU that work queued after it, but not ordered after it, overtakes it.
SLOW_LAYER = conv((1, 32, 56, 56), (64, 32, 3, 3), padding=1)
SLOW_BATCH = 256


@pytest.fixture(scope="module", autouse=True)
def cuda():
    pytest.importorskip("numba_cuda")
    from numba import config, cuda

    if config.ENABLE_CUDASIM or not cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return cuda


@pytest.fixture(params=["implicit", "im2col", "auto"])
def algorithm(request):
    return request.param


def to_host(cuda, array):
    return cuda.as_cuda_array(array).copy_to_host()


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
    assert np.abs(to_host(cuda, y) - expected).max() < 32 * np.finfo(dtype).eps * expected.max()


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


def test_torch_on_a_side_stream(operation, algorithm):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    problem = ORDINARY[operation]
    with torch.cuda.stream(torch.cuda.Stream()):
        arrays = (torch.as_tensor(array, device="cuda") for array in problem.integers())
        y = run_behind_other_work(torch, problem, algorithm, *arrays)
        assert_exact(torch.as_tensor(y, device="cuda").cpu().numpy(), problem.expected)


def test_two_streams_share_one_workspace(cuda):
    x, w, _ = SLOW_LAYER.integers()
    expected = SLOW_LAYER.reference(x.astype("int64"), w.astype("int64")).repeat(SLOW_BATCH, 0)
    w = cuda.to_device(w)
    # The signs differ, so that columns written by the other stream spoil the result.
    inputs = [cuda.to_device(sign * x.repeat(SLOW_BATCH, 0)) for sign in (1, -1)]
    outputs = [cuda.device_array(expected.shape, "float32") for _ in inputs]
    streams = [cuda.stream() for _ in inputs]
    pool = convws.WorkspacePool(limit_mb=256, device="cuda")  # room for one call's columns only
    cuda.synchronize()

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

    x, w, _ = SLOW_LAYER.integers()
    x, w = cuda.to_device(x.repeat(SLOW_BATCH, 0)), cuda.to_device(w)
    out = cuda.device_array((SLOW_BATCH, *SLOW_LAYER.plan().output_shape[1:]), "float32")
    pool = convws.WorkspacePool(device="cuda")
    SLOW_LAYER.run(x, w, algorithm="im2col", workspace_mb=256, out=out, pool=pool)
    # Numba only queues frees, and those of earlier tests must not count as the pool's.
    cuda.current_context().memory_manager.deallocations.clear()
    held, before = pool.stats().held_bytes, free_bytes()
    assert held > 128 * MIB

    pool.trim()
    assert pool.stats().held_bytes == 0
    assert free_bytes() - before > 0.9 * held
