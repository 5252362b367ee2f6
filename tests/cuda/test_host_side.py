"""The CUDA host side. The simulator and the stub driver each take over a process of their own."""

import math
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import convws
from offline import needs_toolkit
from problems import MIB, NAMED

ROOT = Path(__file__).resolve().parents[2]
needs_numba_cuda = pytest.mark.skipif(
    find_spec("numba_cuda") is None and os.environ.get("CI") != "true", reason="needs numba-cuda"
)


def run_python(*arguments, **environment):
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "0"} | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_suite(*arguments, **environment):
    """pytest exits cleanly when every test skips, so read its count."""
    summary = run_python("-m", "pytest", "-q", *arguments, **environment).splitlines()[-1]
    assert re.fullmatch(r"\d+ passed in .*", summary), summary


@pytest.mark.slow
@needs_numba_cuda
def test_under_the_simulator():
    run_suite("tests/cuda/simulated.py", NUMBA_ENABLE_CUDASIM="1")


@pytest.mark.slow
@needs_toolkit
def test_over_a_stub_driver():
    run_suite(*sorted(ROOT.glob("tests/cuda/stubbed*.py")))


RUN_GPU_TESTS = """
import sys
sys.path.insert(0, "tests/helpers")
from importlib.machinery import PathFinder
missing = (
    "dask distributed zarr h5py netCDF4 nibabel xarray onnx onnxruntime joblib threadpoolctl tqdm "
    "torch cupy hypothesis xdist pytest_benchmark"
).split()
def find_spec(_, name, *arguments, real=PathFinder.find_spec):
    return None if name in missing else real(name, *arguments)
PathFinder.find_spec = classmethod(find_spec)
{}
import pytest
print(repr(pytest.main(["-q", "--tb=line", "-m", "gpu", *sys.argv[1:]])))
"""
STUB = "from stub_driver import StubDriver; driver = StubDriver().install({})\n"
WITHOUT_LIBRARY = """
import cuda.pathfinder
def load(name, real=cuda.pathfinder.load_nvidia_dynamic_lib):
    if name == {!r}:
        raise cuda.pathfinder.DynamicLibNotFoundError(name)
    return real(name)
cuda.pathfinder.load_nvidia_dynamic_lib = load
"""


def run_gpu_tests(setup, *arguments, **environment):
    """Run `pytest -m gpu` with no optional package. Return its report, counts and exit code."""
    script = RUN_GPU_TESTS.format(setup)
    printed = run_python(
        "-c", script, *arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **environment
    )
    *_, summary, code = printed.splitlines()
    return printed, {kind: int(n) for n, kind in re.findall(r"(\d+) ([a-z]+)", summary)}, code


@pytest.mark.slow
@needs_toolkit
def test_the_gpu_tests_pass_on_an_emulated_gpu_without_optional_packages():
    """Each dtype, algorithm and large problem costs seconds, so this runs a sample of them."""
    sample = (
        "not (cupy or torch or of_device_arrays or test_device_arrays or float32 or float64 or auto"
        " or deconv or upsampling or (float16 and im2col))"
    )
    printed, counts, code = run_gpu_tests("", "-p", "emulated_gpu", "-k", sample)
    assert (set(counts), code) == ({"passed", "deselected"}, "<ExitCode.OK: 0>"), printed


@pytest.mark.slow
@needs_toolkit
@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        (STUB.format(0) + WITHOUT_LIBRARY.format("nvvm"), "there is a GPU, but NVVM"),
        (STUB.format(0) + WITHOUT_LIBRARY.format("nvJitLink"), "there is a GPU, but nvJitLink"),
        (STUB.format(0) + "sys.modules['numba_cuda'] = None", "needs numba-cuda"),
        (STUB.format(803), "cuInit answered 803"),
        (STUB.format(0) + "import os; os.environ['NUMBA_ENABLE_CUDASIM'] = '1'", "hides the GPU"),
    ],
    ids=["no-nvvm", "no-nvjitlink", "no-numba-cuda", "mismatched-driver", "simulator"],
)
def test_the_gpu_tests_fail_on_a_gpu_that_cannot_be_used(setup, cause):
    printed, _, code = run_gpu_tests(setup, "-x")
    assert code == "<ExitCode.TESTS_FAILED: 1>"
    assert cause in printed


@pytest.mark.slow
@needs_toolkit
def test_the_gpu_tests_skip_where_the_driver_finds_no_gpu():
    printed, counts, code = run_gpu_tests(STUB.format(100))
    assert (set(counts), code) == ({"skipped"}, "<ExitCode.OK: 0>"), printed


FIRST_CALL = """
import sys
sys.path.insert(0, "tests/helpers")
from types import SimpleNamespace
from stub_driver import GPU_BYTES, StubDriver
driver = StubDriver().install()
import numpy, convws
if vars(numpy).pop("row_stack", None):  # as NumPy 2.5 does
    numpy.__all__.remove("row_stack")
driver.contexts.append(1)
x = dict(version=3, shape=(1, 1, 4), typestr="<f4", data=(GPU_BYTES + 256, False))
convws.conv(*[SimpleNamespace(__cuda_array_interface__=x)] * 2)
assert not hasattr(numpy, "row_stack")
print(driver.contexts, driver.work[-1].gpu, "convws._cuda.kernels" in sys.modules)
"""


@pytest.mark.slow
@needs_toolkit
def test_a_first_call_keeps_the_callers_context_and_a_second_process_compiles_nothing(tmp_path):
    for compiles in (True, False):
        printed = run_python("-c", FIRST_CALL, CONVWS_CACHE_DIR=str(tmp_path))
        assert printed.strip() == f"[1] 1 {compiles}"


TRY_A_CALL = """
import sys, numpy as np, convws
{}
x = np.ones((1, 1, 4), "float32")
convws.plan_conv(x, x, device="cuda", pool=convws.WorkspacePool(1, device="cuda:3"))
assert "numba.cuda" not in sys.modules
try:
    convws.conv(x, x, device="cuda")
except Exception as error:
    print(type(error).__name__, error)
"""


def test_without_numba_cuda_plans_work_and_calls_name_the_extra():
    printed = run_python("-c", TRY_A_CALL.format("sys.modules['numba_cuda'] = None"))
    assert printed.startswith("ImportError")
    assert "convws[cuda13]" in printed


@needs_numba_cuda
def test_without_a_driver_nothing_falls_back():
    printed = run_python("-c", TRY_A_CALL.format(""), NUMBA_DISABLE_CUDA="1")
    assert printed.startswith("RuntimeError this call needs an NVIDIA GPU")


def test_cpu_users_import_no_cuda():
    script = """
import sys, numpy as np, convws
x = np.ones((1, 1, 4), "float32")
convws.Conv(x, device="cpu")(x.tolist()), convws.plan_conv(x, x), convws.default_pool().trim()
print([name for name in sys.modules if name.startswith(("numba.cuda", "convws._cuda"))])
"""
    assert run_python("-c", script).strip() == "[]"


class TestStreamedPlans:
    @pytest.mark.parametrize("name", NAMED)
    @pytest.mark.parametrize("algorithm", ["auto", "im2col"])
    @pytest.mark.parametrize("backward", [False, True])
    def test_the_budget_holds_or_is_enlarged_to_the_minimum(self, name, algorithm, backward):
        settings = {"device": "cuda", "algorithm": algorithm, "backward": backward}
        minimum = NAMED[name].plan(workspace_mb=0, **settings).minimum_bytes
        for budget in (0, minimum - 1, minimum, 1.5 * minimum, 7 * minimum, math.inf):
            plan = NAMED[name].plan(workspace_mb=budget / MIB, **settings)
            assert (plan.minimum_bytes, plan.enlarged) == (minimum, budget < minimum)
            assert sum(buffer.nbytes for buffer in plan.buffers) <= plan.workspace_bytes
            assert plan.workspace_bytes <= max(budget, minimum)
        assert plan.batch_tile == NAMED[name].x_shape[0]

    def test_device_copies_are_counted(self):
        plan = convws.plan_conv((100, 4, 256, 256), (8, 4, 1, 1), device="cuda", workspace_mb=32)
        assert 4 <= plan.batch_tile <= 5  # two samples and their results take 6 MiB
        assert plan.workspace_bytes >= plan.batch_tile * 6 * MIB

    def test_a_sample_larger_than_any_card_needs_a_small_workspace(self):
        plan = convws.plan_conv((1, 3, 10**6, 10**6), (8, 3, 3, 3), device="cuda", workspace_mb=8)
        assert plan.minimum_bytes < MIB < plan.workspace_bytes <= 8 * MIB

    def test_the_pools_limit_is_hard(self):
        pool = convws.WorkspacePool(1, device="cuda")
        with pytest.raises(convws.WorkspaceError, match="limit_mb"):
            convws.plan_conv((1, 512, 8, 8), (512, 512, 3, 3), device="cuda", pool=pool)


class OnGpu:
    """Has a device array's interface, and no memory behind it."""

    def __init__(self, shape, dtype="float32", address=2**40, readonly=False, **more):
        self.shape, self.__cuda_array_interface__ = shape, {
            "version": 3, "shape": shape, "typestr": np.dtype(dtype).str,
            "data": (address, readonly), **more,
        }  # fmt: skip


X, W, Y = (1, 2, 5), (3, 2, 2), (1, 3, 4)
HOST = {"x": np.ones(X, "float32"), "w": np.ones(W, "float32")}
ONLY_DLPACK = SimpleNamespace(__dlpack__=lambda **_: None, __dlpack_device__=lambda: (2, 0))
MISTAKES = [
    ({"x": HOST["x"]}, ValueError, "w is on a GPU, but other"),
    ({"w": HOST["w"]}, ValueError, "x is on a GPU, but other"),
    ({"x": HOST["x"], "device": "cuda"}, ValueError, "w is on a GPU, but other"),
    ({"bias": np.ones(3)}, ValueError, "x is on a GPU, but other"),
    ({"out": np.ones(Y, "float32")}, ValueError, "x is on a GPU, but other"),
    ({**HOST, "out": OnGpu(Y)}, ValueError, "out is on a GPU, but other"),
    ({"device": "cpu"}, ValueError, "device is 'cpu', but x is on a GPU"),
    ({**HOST, "device": "gpu"}, ValueError, "device must be.*'cuda:N'"),
    ({**HOST, "device": 0}, TypeError, "device must be"),
    ({"pool": convws.WorkspacePool()}, ValueError, "pool holds host memory"),
    ({"pool": 3}, TypeError, "pool must be"),
    ({**HOST, "pool": convws.WorkspacePool(device="cuda")}, ValueError, "pass device='cuda'"),
    (
        {**HOST, "device": "cuda:1", "pool": convws.WorkspacePool(device="cuda")},
        ValueError,
        "device is cuda:1, pool is cuda:0",
    ),
    ({**HOST, "stream": 5}, ValueError, "stream is for CUDA only"),
    ({"stream": "default"}, TypeError, "stream must be"),
    ({"stream": -1}, ValueError, "stream must be"),
    ({"algorithm": "winograd"}, ValueError, "algorithm must be one of"),
    ({"x": OnGpu(X, "int32"), "w": OnGpu(W, "int32")}, TypeError, "float32 or float64"),
    ({"x": OnGpu(X, "float16")}, TypeError, "x must have the result's dtype float32"),
    ({**HOST, "x": ONLY_DLPACK}, TypeError, "x is on a GPU, but has no __cuda_array_interface__"),
    ({"x": np.ones(X, int), "w": np.ones(W, int), "device": "cuda"}, TypeError, "pass dtype="),
    ({"w": OnGpu(W, "float64")}, TypeError, "x must have the result's dtype float64"),
    ({"out": OnGpu(Y, "float64", 2**41)}, TypeError, "out must have the result's dtype"),
    ({"out": OnGpu(X, address=2**41)}, ValueError, "out must have the result's shape"),
    ({"out": OnGpu(Y, address=2**40 + 36)}, ValueError, "out overlaps x"),
    ({"out": OnGpu(Y, address=2**41, readonly=True)}, ValueError, "out must be writable"),
    ({"out": OnGpu(Y, address=2**41, strides=(0, 4, 4))}, ValueError, "overlap one another"),
    ({"x": OnGpu(X, address=2**40 + 2)}, ValueError, "x must be aligned"),
    ({"bias": OnGpu((3,), ">f4")}, TypeError, "bias must have native byte order"),
    ({"x": OnGpu(X, mask=OnGpu(X))}, TypeError, "masked"),
]


@pytest.mark.parametrize(("changes", "error", "message"), MISTAKES)
def test_mistakes_are_refused_before_any_gpu_is_needed(changes, error, message):
    with pytest.raises(error, match=message):
        convws.conv1d(**{"x": OnGpu(X), "w": OnGpu(W), **changes})


def test_gradients_and_layers_refuse_mixed_devices():
    with pytest.raises(ValueError, match="w is on a GPU"):
        convws.conv_backward(np.ones(Y), X, OnGpu(W), needs=("x",))
    with pytest.raises(ValueError, match="grad_output is on a GPU"):
        convws.conv_backward(OnGpu(Y), HOST["x"], OnGpu(W))
    with pytest.raises(ValueError, match="x is on a GPU"):
        convws.Conv(HOST["w"])(OnGpu(X))
    with pytest.raises(ValueError, match="bias is on a GPU"):
        convws.Conv(HOST["w"], OnGpu((3,)))


def test_plans_on_device_arrays_have_no_copies():
    shape, w = (8, 2, 10**6), OnGpu(W)
    plan = convws.plan_conv(OnGpu(shape), w, workspace_mb=0)
    assert plan == convws.plan_conv(shape, w, workspace_mb=0)
    assert (plan.output_shape, plan.batch_tile) == ((8, 3, 10**6 - 1), 8)
    assert plan.workspace_bytes < MIB
