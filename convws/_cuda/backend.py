"""Calls on CUDA: settle where a call runs, lease its workspace, and run it.

The front end loads this only for a call that names a GPU or has a device array.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from convws._args.call import Call
from convws._args.dtypes import FLOAT32
from convws._args.operands import (
    Array,
    as_array,
    as_target,
    check_writable,
    describe,
    describe_or_imagine,
    different_devices,
    is_shape,
)
from convws._args.settings import Settings
from convws._args.stored import refuse_on_gpu
from convws._core.geometry import DType, Shape
from convws._core.plan import Plan
from convws._core.progress import Progress, reporter
from convws._cpu.execute import log_enlargement
from convws._cuda import runtime
from convws._cuda.arrays import GpuArray, read_array
from convws._cuda.memory import DeviceLease
from convws._cuda.ordering import choose_stream, traffic
from convws._cuda.planning import GRADIENT_OPERANDS, check_dtypes, plan_backward, plan_call
from convws._cuda.resident import contiguous_copy, run_resident
from convws._cuda.select import check_algorithm
from convws._memory import is_on_gpu
from convws._memory.pool import (
    WorkspacePool,
    check_pool,
    default_pool,
    read_device,
    some_default_gpu_pool_is_limited,
)
from convws._tiled.gpu import run_streamed

_REQUIRED = ("grad_output", "x", "w")


class _Site:
    """A call's arrays, all on the host or all on one GPU, and the pool and stream that it uses."""

    def __init__(self, pool: Any, device: Any, stream: Any, /, **values: Any) -> None:
        values = {
            name: value for name, value in values.items() if value is not None or name in _REQUIRED
        }
        on_gpu = [name for name, value in values.items() if is_on_gpu(value)]
        if on_gpu and len(on_gpu) < len(values):
            raise different_devices(on_gpu[0])
        self.resident = bool(on_gpu)
        self.arrays = {name: self.read(name, value) for name, value in values.items()}
        self.stream, self._stream_owner = choose_stream(
            stream, [self.arrays[name] for name in on_gpu]
        )

        self._pool = None if pool is None else check_pool(pool)
        self._claims: dict[str, int] = {}  # who says which GPU it is
        if device is not None and device != "cuda":
            if (ordinal := read_device(device)) is None:
                raise ValueError(
                    f"device is 'cpu', but {on_gpu[0]} is on a GPU; copy it to the host yourself, "
                    "or leave out device"
                )
            self._claims["device"] = ordinal
        if self._pool is not None:
            if (ordinal := read_device(self._pool._device)) is None:
                raise ValueError(
                    "pool holds host memory, but this call runs on a GPU; "
                    "pass WorkspacePool(device='cuda'), or None"
                )
            self._claims["pool"] = ordinal
        self._agreed_ordinal()

    def read(self, name: str, value: Any) -> Any:
        return read_array(name, value) if self.resident else as_array(name, value)

    def locate(self) -> int:
        """The GPU's ordinal. For device arrays, only the driver knows."""
        for name, array in self.arrays.items():
            if self.resident and array.size and name not in self._claims:
                self._claims[name] = runtime.locate(array.address)
        return self._agreed_ordinal()

    def _agreed_ordinal(self) -> int:
        if len(set(self._claims.values())) > 1:
            claims = ", ".join(f"{name} is cuda:{at}" for name, at in self._claims.items())
            raise ValueError(f"a call must stay on one GPU, but {claims}")
        return next(iter(self._claims.values()), 0)

    def pool(self) -> WorkspacePool:
        return self._pool or default_pool(f"cuda:{self.locate()}")

    def limit(self) -> float:
        """The pool's limit, without asking the driver unless the answer matters."""
        if self._pool is None and not some_default_gpu_pool_is_limited():
            return math.inf
        return self.pool()._limit_bytes

    def spec(self, name: str, value: Any, dtype: DType) -> Any:
        """`value` counts only if it is a shape, or None."""
        if name in self.arrays:
            return describe(self.arrays[name])
        return None if value is None else describe_or_imagine(name, value, dtype)

    def new_result(self, shape: Shape, dtype: DType) -> Any:
        if not self.resident:
            return np.zeros(shape, dtype)
        gpu = runtime.get_gpu(self.locate())
        with gpu.active():
            try:
                return gpu.allocate(shape, dtype, self.stream, self._stream_owner)
            except MemoryError:
                self.pool().trim()
                return gpu.allocate(shape, dtype, self.stream, self._stream_owner)

    def run(self, call: Call, operands: Mapping[str, Any], progress: Progress) -> None:
        gpu, plan, stream = runtime.get_gpu(self.locate()), call.plan, self.stream
        if plan.enlarged:
            log_enlargement(plan)
        with (
            reporter(progress) as report,
            gpu.active(),
            DeviceLease(self.pool()._ledger, stream) as lease,
        ):
            if self.resident:
                workspace = lease.workspace(plan.workspace_bytes)
                with traffic(gpu).using(list(operands.values()), stream):
                    wanted = None if progress is None else report
                    run_resident(call.schedule, operands, gpu, stream, workspace, wanted)
            elif call.schedule is None:
                report(1, 1)
            else:
                workspace = lease.workspace(call.schedule.device_bytes)
                run_streamed(call.schedule, operands, gpu, stream, workspace, report)


def convolve(
    settings: Settings,
    x: Any,
    w: Any,
    bias: Any,
    out: Any,
    pool: Any,
    device: Any,
    stream: Any,
    progress: Progress,
    packed: object = None,
) -> Any:
    """The kernels read weights where they lie, so a layer has nothing `packed`."""
    refuse_on_gpu(x=x, out=out)
    site = _Site(pool, device, stream, x=x, w=w, bias=bias, out=out)
    inputs = {name: array for name, array in site.arrays.items() if name != "out"}
    if out is not None and site.resident:
        outlines = {name: array.outline() for name, array in site.arrays.items()}
        check_writable(**outlines)
    elif out is not None:
        as_target(out, inputs["x"], inputs["w"], inputs.get("bias"))
    specs = (site.spec(name, None, FLOAT32) for name in ("x", "w", "bias", "out"))
    call = plan_call(settings, *specs, site.limit(), site.resident)
    y = site.new_result(call.plan.output_shape, call.dtype) if out is None else out
    site.run(call, {**inputs, "y": site.read("out", y)}, progress)
    return y


def differentiate(
    settings: Settings,
    gradient: Any,
    x: Any,
    w: Any,
    needs: frozenset[str],
    pool: Any,
    device: Any,
    stream: Any,
    progress: Progress,
) -> list[Any]:
    """The gradients of x, w and the bias, or None."""
    refuse_on_gpu(grad_output=gradient, x=x)
    site = _Site(pool, device, stream, grad_output=gradient, **_without_shapes(x=x), w=w)
    gradient, w = site.arrays["grad_output"], site.arrays["w"]
    x_spec = site.spec("x", x, w.dtype)
    call = plan_backward(
        settings, describe(gradient), x_spec, describe(w), needs, site.limit(), site.resident
    )
    shapes = {"x": x_spec[0], "w": w.shape, "bias": (call.geometry.out_channels,)}
    results = {need: site.new_result(shapes[need], call.dtype) for need in shapes if need in needs}
    operands = {GRADIENT_OPERANDS[need]: site.read(need, results[need]) for need in results}
    operands.update(y=gradient, w=w, **({"x": site.arrays["x"]} if "w" in needs else {}))
    site.run(call, operands, progress)
    return [results.get(need) for need in shapes]


def explain(
    settings: Settings,
    x: Any,
    w: Any,
    bias: Any,
    out: Any,
    pool: Any,
    device: Any,
    stream: Any,
    prepared: bool = False,
) -> Plan:
    refuse_on_gpu(x=x, out=out)
    values = {"x": x, "w": w, "bias": bias, "out": out}
    site = _Site(pool, device, stream, **_without_shapes(x=x, w=w, out=out), bias=bias)
    dtype = FLOAT32 if settings.dtype is None else settings.dtype
    specs = (site.spec(name, value, dtype) for name, value in values.items())
    return plan_call(settings, *specs, site.limit(), site.resident).plan


def explain_backward(
    settings: Settings, x: Any, w: Any, needs: frozenset[str], pool: Any, device: Any, stream: Any
) -> Plan:
    refuse_on_gpu(x=x)
    site = _Site(pool, device, stream, **_without_shapes(x=x, w=w))
    dtype = FLOAT32 if settings.dtype is None else settings.dtype
    specs = site.spec("x", x, dtype), site.spec("w", w, dtype)
    return plan_backward(settings, None, *specs, needs, site.limit(), site.resident).plan


def _without_shapes(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not is_shape(value)}


# What layers need.


def read_weights(
    settings: Settings, w: Any, bias: Any, pool: Any, device: Any, stream: Any
) -> tuple[Any, Any]:
    check_algorithm(settings.algorithm)
    site = _Site(pool, device, stream, w=w, bias=bias)
    w = site.arrays["w"]
    if site.resident or settings.dtype is not None:  # otherwise x has a say
        dtype = w.dtype if settings.dtype is None else settings.dtype
        check_dtypes(dtype, site.resident, w=describe(w))
    site.locate()
    return w, site.arrays.get("bias")


def snapshot(array: GpuArray, stream: Any = None) -> Any:
    gpu = _home(array)
    with gpu.active():
        return contiguous_copy(array, gpu, choose_stream(stream, [array])[0])


def to_host(**arrays: Any) -> tuple[str, dict[str, Array]]:
    """The device that these arrays are on, and their values."""
    found = {name: read_array(name, array) for name, array in arrays.items() if array is not None}
    gpu = _home(found["w"])
    with gpu.active():
        values = {name: snapshot(array).copy_to_host() for name, array in found.items()}
    return f"cuda:{gpu.ordinal}", values


def to_device(device: str, **arrays: Array | None) -> dict[str, Any]:
    gpu, copies = runtime.get_gpu(read_device(device) or 0), {}
    with gpu.active():
        for name, array in arrays.items():
            if array is not None:
                copies[name] = gpu.allocate(array.shape, array.dtype)
                if array.size:
                    gpu.upload(array, read_array(name, copies[name]).address, runtime.LEGACY_STREAM)
        gpu.synchronize(runtime.LEGACY_STREAM)
    return copies


def _home(array: GpuArray) -> runtime.Gpu:
    return runtime.get_gpu(runtime.locate(array.address) if array.size else 0)
