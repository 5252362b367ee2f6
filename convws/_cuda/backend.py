"""The route of arrays that are on a GPU: decide where the call runs, lease, and run."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

from convws._args.call import Call, Context, Planned, Request, check_request, make_plan
from convws._args.settings import Settings
from convws._arrays.overlap import check_writable
from convws._core.arrays import Array, Spec
from convws._core.geometry import DType, Layout, Shape
from convws._core.progress import Report, reporter
from convws._cuda import devices, graphs, launches, runtime, select
from convws._cuda.arrays import GpuArray, address_of, read_array
from convws._cuda.memory import DeviceLease
from convws._cuda.ordering import choose_stream, stream_users
from convws._cuda.program import Program
from convws._cuda.results import as_result
from convws._cuda.schedule import Span, scratch_bytes
from convws._memory import pool as pools


class GpuChoice:
    """The GPU, pool and stream of a call. `arrays` are those of its operands that are on a GPU."""

    MOST_PLANS = 1024  # they are small, and a training step has up to four for each layer

    def __init__(self, context: Context, arrays: Mapping[str, GpuArray]) -> None:
        self._arrays, self._context = arrays, context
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
        self._ordinal: int | None = None

    def check_layer(self, settings: Settings, w: Spec) -> None:
        select.check_algorithm(settings.algorithm)
        if self._arrays or settings.dtype is not None:  # otherwise x has a say
            dtype = w.dtype if settings.dtype is None else settings.dtype
            _check_dtypes(dtype, bool(self._arrays), w=w)
        self._locate()

    def _locate(self) -> int:
        """Return the GPU's ordinal. For device arrays, only the driver knows."""
        if self._ordinal is None:
            for name, array in self._arrays.items():
                if 0 not in array.shape:
                    self._claims[name] = devices.locate(array.address)
            self._ordinal = self._agreed_ordinal()
        return self._ordinal

    def _agreed_ordinal(self) -> int:
        if len(set(self._claims.values())) > 1:
            claims = ", ".join(f"{name} is cuda:{at}" for name, at in self._claims.items())
            raise ValueError(f"a call must stay on one GPU, but {claims}")
        return next(iter(self._claims.values()), 0)

    def _chosen_pool(self) -> pools.WorkspacePool:
        return self._pool or pools.default_pool(f"cuda:{self._locate()}")

    def limits(self) -> tuple[float, int]:
        """The driver is not asked which GPU it is, unless the answer matters."""
        if self._pool is None and not pools.some_default_gpu_pool_is_limited():
            return math.inf, 1
        return self._chosen_pool()._limit_bytes, 1

    def _gpu(self) -> runtime.Gpu:
        return devices.get_gpu(self._locate())


class Resident(GpuChoice):
    read = staticmethod(read_array)

    @staticmethod
    def plan(request: Request, limit: float, threads: int) -> Planned:
        call = check_on_gpu(request, is_resident=True)
        bias, algorithm = request.bias, request.settings.algorithm
        problem, budget = call.problem, request.budget(limit)
        if request.needs is None:
            layout = None if bias is None else Layout(bias.dtype, bias.strides)
            choice = select.select_forward(problem, algorithm, budget, layout)
        else:
            if "w" not in request.needs:
                problem = problem._replace(x=call.dx)  # x is not read, so its dtype may be any
            choice = select.select_backward(problem, call.dx, request.needs, algorithm, budget)
        choice = choice._replace(schedule=Program(choice.schedule))
        return make_plan(call, choice, budget, limit, scratch_bytes)

    def allocate(self, name: str, call: Call) -> Any:
        gpu, shape = self._gpu(), call.results[name]
        if self._context.new_result:
            return self._context.new_result(shape)
        allocate = functools.partial(
            gpu.allocate, shape, call.dtype, self.stream, self._stream_owner
        )
        with gpu:
            is_captured = gpu.is_capturing(self.stream)
            with gpu.relaxed_capture() if is_captured else contextlib.nullcontext():
                try:
                    return as_result(gpu, allocate())
                except MemoryError:
                    self._chosen_pool().trim()
                    return as_result(gpu, allocate())

    def run(self, planned: Planned, arrays: Mapping[str, Any]) -> None:
        if self._context.progress is None:
            self._queue(planned, arrays, None)
        else:
            with reporter(self._context.progress) as report:
                self._queue(planned, arrays, report)

    def _queue(self, planned: Planned, given: Mapping[str, Any], report: Report | None) -> None:
        (call, plan, program), gpu, stream = planned, self._gpu(), self.stream
        arrays = {name: array for name, array in given.items() if name not in call.results}
        addresses = {name: array.address for name, array in arrays.items()}
        addresses |= {name: address_of(given[name]) for name in call.results}  # on this stream
        ledger, operands = self._chosen_pool()._ledger, list(arrays.values())
        with gpu:
            if not gpu.is_capturing(stream):
                with (
                    DeviceLease(ledger, stream) as lease,
                    stream_users(gpu).using(operands, stream),
                ):
                    workspace = lease.workspace(plan.workspace_bytes, program)
                    program.run(gpu, stream, addresses, *workspace, report)
                return
            with gpu.relaxed_capture():
                graph = graphs.graph_of(gpu, stream)
                graph.keep(array.owner for array in operands)
                graph.keep(given[name] for name in call.results)
                with (
                    graph.workspace(ledger, plan.workspace_bytes, stream) as address,
                    stream_users(gpu).using(operands, stream, is_captured=True),
                ):
                    program.run(gpu, stream, addresses, address, report=report)

    @staticmethod
    def as_target(out: GpuArray, **inputs: GpuArray) -> GpuArray:
        near = {name: each.outline() for name, each in inputs.items() if out.may_overlap(each)}
        if near or out.readonly or not _is_one_to_one(out.shape, out.dtype, out.strides):
            check_writable(out.outline(), **near)
        return out

    @staticmethod
    def snapshot(array: GpuArray, stream: Any = None) -> Any:
        """Return a C-contiguous copy, complete on return, so that it is tied to no stream."""
        gpu, (stream, _) = devices.gpu_of(array), choose_stream(stream, [array])
        layout, target = Layout(array.dtype, array.strides), Span("copy", array.dtype, array.size)
        with gpu:
            advice = "make the layer before the capture, or pass copy=False"
            graphs.refuse_capture(gpu, stream, "copying a layer's weights", advice)
            copy = gpu.allocate(array.shape, array.dtype)
            addresses = {"array": array.address, "copy": address_of(copy)}
            with stream_users(gpu).using([array], stream):
                for launch in launches.gather("array", array.shape, layout, target):
                    gpu.prepare(launch)(addresses, stream)
            gpu.synchronize(stream)
            stream_users(gpu).release_finished()
        return copy

    @classmethod
    def to_host(cls, **arrays: Any) -> tuple[str, dict[str, Array]]:
        """Return the device that these arrays are on, and their values."""
        found = {name: read_array(name, each) for name, each in arrays.items() if each is not None}
        gpu = devices.gpu_of(found["w"])
        with gpu:
            values = {name: cls.snapshot(array).copy_to_host() for name, array in found.items()}
        return f"cuda:{gpu.ordinal}", values

    @staticmethod
    def to_device(device: str, **arrays: Array | None) -> dict[str, Any]:
        gpu, copies = devices.get_gpu(pools.read_device(device) or 0), {}
        with gpu:
            for name, array in arrays.items():
                if array is not None:
                    copy = copies[name] = gpu.allocate(array.shape, array.dtype)
                    if array.size:
                        gpu.upload(array, address_of(copy), runtime.LEGACY_STREAM)
            gpu.synchronize(runtime.LEGACY_STREAM)
        return copies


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
                f"{name} has dtype {dtype}, but CUDA takes float16, float32 or float64; "
                "complex numbers run on the CPU only"
            )
    if result not in select.DTYPES:
        hint = "convert the arrays" if is_resident else "pass dtype='float32', or run on the CPU"
        raise TypeError(f"dtype must be float16, float32 or float64 on CUDA, got {result}; {hint}")
    for name, dtype in dtypes.items():
        if is_resident and dtype != result:
            raise TypeError(
                f"{name} must have the result's dtype {result}, got {dtype}; "
                "device arrays are used as they are, so convert it first"
            )


@functools.lru_cache(maxsize=128)
def _is_one_to_one(shape: Shape, dtype: DType, strides: Shape) -> bool:
    """Whether it is plain that no two elements meet: each axis steps over all the shorter ones."""
    reach = dtype.itemsize
    for stride, size in sorted(zip(map(abs, strides), shape)):
        if size > 1 and stride < reach:
            return False
        reach += stride * max(size - 1, 0)
    return True
