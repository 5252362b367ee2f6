"""Running a plan: one lease from the pool, then its launches in turn."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from convws._loading import load
from convws._memory import WorkspacePool, default_pool, is_on_gpu, read_device
from convws._operands import (
    Array,
    address,
    aligned_bytes,
    as_array,
    as_source,
    as_target,
    describe,
)
from convws._plan import Plan, format_bytes
from convws._planning import Call, plan_call
from convws._progress import Progress, reporter
from convws._settings import Settings
from convws._stored import is_dask, refuse_on_gpu
from convws._threads import get_num_threads
from convws._tuning import UntunedError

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
    packed: dict[Any, Array] | None = None,
) -> Array:
    """A forward call. A layer passes the dictionary in which it keeps its `packed` weights."""
    if type(x) is not np.ndarray or device is not None:
        arguments = settings, x, w, bias, out, pool, device, stream, progress
        if is_dask(x):
            return load("convws._dask").convolve_lazily(*arguments)  # type: ignore[no-any-return]
        if runs_on_gpu(device, x):
            refuse_on_gpu(x=x, out=out)
            return gpu_calls().convolve(*arguments)  # type: ignore[no-any-return]
    pool = choose_pool(pool, stream)
    x, w = as_source("x", x), as_array("w", w)
    if bias is not None:
        bias = as_array("bias", bias)
    target = None if out is None else as_target(out, x, w, bias)
    try:
        call = plan_call(
            settings,
            (x.shape, x.dtype, x.strides),
            (w.shape, w.dtype, w.strides),
            None if bias is None else (bias.shape, bias.dtype),
            None if target is None else describe(target),
            pool._limit_bytes,
            get_num_threads(),
            packed is not None,
        )
    except UntunedError as untuned:
        trial: dict[Any, Array] = {}  # so that a layer does not keep the losers' packed weights
        call = untuned.race(lambda call: _forward(call, x, w, bias, target, pool, None, trial))
    y = _forward(call, x, w, bias, target, pool, progress, packed)
    return y if out is None else out


def _forward(
    call: Call,
    x: Any,
    w: Array,
    bias: Array | None,
    out: Any,
    pool: WorkspacePool,
    progress: Progress,
    packed: dict[Any, Array] | None,
) -> Array:
    if bias is not None:
        bias = native_bias(bias, call)
    y: Array = np.empty(call.plan.output_shape, call.dtype) if out is None else out
    if call.in_blocks:
        run_in_blocks(call.plan, call.schedule.forward, (x, w, bias, y), pool, progress)
        return y
    packing = call.schedule.packing
    weights = address(packed_weights(packing, w, packed)) if packing and packed is not None else 0
    operands = (address(x), address(w), 0 if bias is None else address(bias), address(y), weights)
    run(call.plan, call.schedule, operands, pool, progress)
    return y


def native_bias(bias: Array, call: Call) -> Array:
    return np.ascontiguousarray(bias.astype(call.dtype, copy=False), call.compute_dtype)


def packed_weights(packing: "Packing", w: Array, kept: dict[Any, Array]) -> Array:
    """Threads that race here each pack the same bytes, and keep the first to finish."""
    if (packed := kept.get(packing.form)) is None:
        packed, scratch = map(aligned_bytes, (packing.buffer.nbytes, packing.schedule.nbytes))
        packing.schedule.run((0, address(w), 0, 0, address(packed), address(scratch)))
        packed = kept.setdefault(packing.form, packed)
    return packed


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
            schedule.run((*operands, workspace.address))
    else:
        with reporter(progress) as report, pool._workspace(plan.workspace_bytes) as workspace:
            schedule.run((*operands, workspace.address), report)


def run_in_blocks(
    plan: Plan,
    job: Callable[..., None],
    operands: tuple[Any, ...],
    pool: WorkspacePool,
    progress: Progress,
) -> None:
    if plan.enlarged:
        log_enlargement(plan)
    with reporter(progress) as report, pool._workspace(plan.workspace_bytes) as workspace:
        job(workspace, report, *operands)
