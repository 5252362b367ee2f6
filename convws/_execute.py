"""Running a plan: one lease from the pool, then its launches in turn."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from convws._loading import load
from convws._memory import WorkspacePool, default_pool, is_on_gpu, read_device
from convws._operands import Array, address, as_array, check_writable, describe
from convws._plan import Plan, format_bytes
from convws._planning import Call, plan_call
from convws._progress import Progress, reporter
from convws._settings import Settings
from convws._threads import get_num_threads

if TYPE_CHECKING:
    from convws._cpu.schedule import Packing

_logger = logging.getLogger("convws")


def runs_on_gpu(device: Any, *operands: Any) -> bool:
    return (device is not None and read_device(device) is not None) or any(map(is_on_gpu, operands))


def gpu_calls() -> Any:
    return load("convws._gpu_calls")


def check_pool(pool: Any) -> WorkspacePool:
    if not isinstance(pool, WorkspacePool):
        raise TypeError(f"pool must be a WorkspacePool or None, got {type(pool).__name__}")
    return pool


def choose_pool(pool: Any, stream: Any) -> WorkspacePool:
    """The pool of a call on the CPU."""
    if stream is not None:
        raise ValueError(f"stream is for CUDA only, but this call runs on the CPU; got {stream!r}")
    if pool is None:
        return default_pool()
    if check_pool(pool)._device != "cpu":
        raise ValueError(
            f"pool is on {pool._device}, but this call runs on the CPU; pass device='cuda'"
        )
    return pool  # type: ignore[no-any-return]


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
    packed_weights: "Callable[[Packing], Array] | None" = None,
) -> Array:
    """A forward call. A layer passes the function that keeps its `packed_weights`."""
    if (type(x) is not np.ndarray or device is not None) and runs_on_gpu(device, x):
        result: Array = gpu_calls().convolve(
            settings, x, w, bias, out, pool, device, stream, progress
        )
        return result
    pool = choose_pool(pool, stream)
    x, w = as_array("x", x), as_array("w", w)
    if bias is not None:
        bias = as_array("bias", bias)
    if out is not None:
        check_writable(out, x=x, w=w, bias=bias)
    call = plan_call(
        settings,
        describe(x),
        describe(w),
        None if bias is None else (bias.shape, bias.dtype),
        None if out is None else describe(out),
        pool._limit_bytes,
        get_num_threads(),
        packed_weights is not None,
    )
    if packed_weights and call.schedule.packing:
        w = packed_weights(call.schedule.packing)
    if bias is not None:
        bias = _native_bias(bias, call)
    y: Array = np.empty(call.plan.output_shape, call.dtype) if out is None else out
    operands = (address(x), address(w), 0 if bias is None else address(bias), address(y))
    run(call.plan, call.schedule, operands, pool, progress)
    return y


def _native_bias(bias: Array, call: Call) -> Array:
    return np.ascontiguousarray(bias.astype(call.dtype, copy=False), call.compute_dtype)


def log_enlargement(plan: Plan) -> None:
    _logger.info(
        "workspace enlarged to %s, the least that %s needs at batch size 1",
        format_bytes(plan.minimum_bytes),
        plan.algorithm,
    )


def run(
    plan: Plan,
    schedule: Any,
    operands: tuple[int, ...],
    pool: WorkspacePool,
    progress: Progress,
) -> None:
    """The caller keeps the arrays behind `operands` alive."""
    if plan.enlarged:
        log_enlargement(plan)
    if progress is None:
        with pool._workspace(plan.workspace_bytes) as workspace:
            schedule.run(*operands, workspace.address)
    else:
        with reporter(progress) as report, pool._workspace(plan.workspace_bytes) as workspace:
            schedule.run(*operands, workspace.address, report=report)
