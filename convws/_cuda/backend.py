"""The route of arrays that are on a GPU: settle where the call runs, lease, and run."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from convws._args.call import Call, Context, Planned, Request, check_request, make_plan
from convws._args.operands import Array, Spec, check_writable
from convws._args.settings import Settings
from convws._core.geometry import DType, Layout
from convws._core.plan import Buffer
from convws._core.progress import Report, reporter
from convws._cuda import runtime, select
from convws._cuda.arrays import GpuArray, read_array
from convws._cuda.memory import DeviceLease
from convws._cuda.ordering import choose_stream, traffic
from convws._cuda.resident import contiguous_copy, run_resident, with_converted_bias
from convws._cuda.schedule import scratch_bytes
from convws._memory import pool as pools

_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


class Placement:
    """The GPU, pool and stream of a call. `arrays` are those of its operands that are on a GPU."""

    def __init__(self, context: Context, arrays: Mapping[str, GpuArray]) -> None:
        self._arrays, self._progress = arrays, context.progress
        self.stream, self._stream_owner = choose_stream(context.stream, list(arrays.values()))
        self._pool = None if context.pool is None else pools.check_pool(context.pool)
        self._claims: dict[str, int] = {}  # who says which GPU it is
        if context.device is not None and context.device != "cuda":
            if (ordinal := pools.read_device(context.device)) is None:
                raise ValueError(
                    f"device is 'cpu', but {next(iter(arrays))} is on a GPU; copy it to the host "
                    "yourself, or leave out device"
                )
            self._claims["device"] = ordinal
        if self._pool is not None:
            if (ordinal := pools.read_device(self._pool._device)) is None:
                raise ValueError(
                    "pool holds host memory, but this call runs on a GPU; "
                    "pass WorkspacePool(device='cuda'), or None"
                )
            self._claims["pool"] = ordinal
        self._agreed_ordinal()

    def check_layer(self, settings: Settings, w: Spec) -> None:
        select.check_algorithm(settings.algorithm)
        if self._arrays or settings.dtype is not None:  # otherwise x has a say
            dtype = w.dtype if settings.dtype is None else settings.dtype
            _check_dtypes(dtype, bool(self._arrays), w=w)
        self._locate()

    def _locate(self) -> int:
        """Return the GPU's ordinal. For device arrays, only the driver knows."""
        for name, array in self._arrays.items():
            if array.size and name not in self._claims:
                self._claims[name] = runtime.locate(array.address)
        return self._agreed_ordinal()

    def _agreed_ordinal(self) -> int:
        if len(set(self._claims.values())) > 1:
            claims = ", ".join(f"{name} is cuda:{at}" for name, at in self._claims.items())
            raise ValueError(f"a call must stay on one GPU, but {claims}")
        return next(iter(self._claims.values()), 0)

    def _chosen_pool(self) -> pools.WorkspacePool:
        return self._pool or pools.default_pool(f"cuda:{self._locate()}")

    def _limit(self) -> float:
        """Return the pool's limit, without asking the driver unless the answer matters."""
        if self._pool is None and not pools.some_default_gpu_pool_is_limited():
            return math.inf
        return self._chosen_pool()._limit_bytes

    @contextlib.contextmanager
    def _leased(self, nbytes: int) -> Iterator[tuple[runtime.Gpu, int, Report]]:
        gpu = runtime.get_gpu(self._locate())
        with (
            reporter(self._progress) as report,
            gpu.active(),
            DeviceLease(self._chosen_pool()._ledger, self.stream) as lease,
        ):
            yield gpu, lease.workspace(nbytes), report


class Resident(Placement):
    read = staticmethod(read_array)

    def plan(self, request: Request) -> Planned:
        return _plan(request, self._limit())

    def allocate(self, name: str, call: Call) -> Any:
        gpu, shape = runtime.get_gpu(self._locate()), call.results[name]
        with gpu.active():
            try:
                return gpu.allocate(shape, call.dtype, self.stream, self._stream_owner)
            except MemoryError:
                self._chosen_pool().trim()
                return gpu.allocate(shape, call.dtype, self.stream, self._stream_owner)

    def run(self, planned: Planned, arrays: Mapping[str, Any]) -> None:
        arrays = {
            **arrays,
            **{name: read_array(name, arrays[name]) for name in planned.call.results},
        }
        with (
            self._leased(planned.plan.workspace_bytes) as (gpu, workspace, report),
            traffic(gpu).using(list(arrays.values()), self.stream),
        ):
            wanted = None if self._progress is None else report
            run_resident(planned.schedule, arrays, gpu, self.stream, workspace, wanted)

    @staticmethod
    def as_target(out: GpuArray, **inputs: GpuArray) -> GpuArray:
        check_writable(out.outline(), **{name: array.outline() for name, array in inputs.items()})
        return out

    @staticmethod
    def snapshot(array: GpuArray, stream: Any = None) -> Any:
        gpu = _home(array)
        with gpu.active():
            return contiguous_copy(array, gpu, choose_stream(stream, [array])[0])

    @classmethod
    def to_host(cls, **arrays: Any) -> tuple[str, dict[str, Array]]:
        """Return the device that these arrays are on, and their values."""
        found = {name: read_array(name, each) for name, each in arrays.items() if each is not None}
        gpu = _home(found["w"])
        with gpu.active():
            values = {name: cls.snapshot(array).copy_to_host() for name, array in found.items()}
        return f"cuda:{gpu.ordinal}", values

    @staticmethod
    def to_device(device: str, **arrays: Array | None) -> dict[str, Any]:
        gpu, copies = runtime.get_gpu(pools.read_device(device) or 0), {}
        with gpu.active():
            for name, array in arrays.items():
                if array is not None:
                    copy = copies[name] = gpu.allocate(array.shape, array.dtype)
                    if array.size:
                        gpu.upload(array, read_array(name, copy).address, runtime.LEGACY_STREAM)
            gpu.synchronize(runtime.LEGACY_STREAM)
        return copies


def _home(array: GpuArray) -> runtime.Gpu:
    return runtime.get_gpu(runtime.locate(array.address) if array.size else 0)


def check_on_gpu(request: Request, is_resident: bool) -> Call:
    select.check_algorithm(request.settings.algorithm)
    call, is_forward = check_request(request), request.needs is None
    x = request.x if request.needs is None or "w" in request.needs else None
    y = {"out" if is_forward else "grad_output": request.y}
    _check_dtypes(call.dtype, is_resident, x=x, w=request.w, **y)
    return call


def _check_dtypes(result: DType, is_resident: bool, **operands: Spec | None) -> None:
    dtypes = {name: spec.dtype for name, spec in operands.items() if spec is not None}
    for name, dtype in dtypes.items():
        if dtype.kind == "c":
            raise TypeError(
                f"{name} has dtype {dtype}, but CUDA takes float32 or float64; "
                "complex numbers run on the CPU only"
            )
    if result not in _DTYPES:
        hint = "convert the arrays" if is_resident else "pass dtype='float32', or run on the CPU"
        raise TypeError(
            f"dtype must be float32 or float64 on CUDA, but this call's is {result}; {hint}"
        )
    for name, dtype in dtypes.items():
        if is_resident and dtype != result:
            raise TypeError(
                f"{name} must have the result's dtype {result}, got {dtype}; "
                "device arrays are used as they are, so convert it first"
            )


@functools.lru_cache(maxsize=128)
def _plan(request: Request, limit: float) -> Planned:
    call, bias, algorithm = check_on_gpu(request, True), request.bias, request.settings.algorithm
    problem, budget, dtype = call.problem, request.budget(limit), call.dtype
    if request.needs is not None:
        if "w" not in request.needs:
            problem = problem._replace(x=call.dx)  # x is not read, so its dtype may be any
        choice = select.select_backward(problem, call.dx, request.needs, algorithm, budget)
    elif bias is None or 0 in call.output_shape or bias == Spec.contiguous(bias.shape, dtype):
        choice = select.select_forward(problem, algorithm, budget)
    else:
        converted = Buffer("bias", bias.shape, dtype)
        reserved = scratch_bytes([converted])
        choice = select.select_forward(problem, algorithm, max(0, budget - reserved))
        schedule = with_converted_bias(choice.schedule, Layout(bias.dtype, bias.strides), converted)
        minimum = reserved + choice.minimum
        choice = choice._replace(buffers=schedule.buffers, minimum=minimum, schedule=schedule)
    return make_plan(call, choice, budget, limit, scratch_bytes)
