"""Calls on the CPU: take the arrays in, get the plan, make the results, and run."""

from typing import Any

import numpy as np

from convws._args.call import Call, plan_backward, plan_call
from convws._args.dtypes import FLOAT32
from convws._args.operands import (
    Array,
    address,
    as_array,
    as_source,
    as_target,
    describe,
    describe_or_imagine,
    is_shape,
)
from convws._args.prepared import PackedWeights
from convws._args.settings import Settings
from convws._core.plan import Plan
from convws._core.progress import Progress
from convws._core.threads import get_num_threads
from convws._cpu.execute import native_bias, run, run_in_blocks
from convws._cpu.tuning import UntunedError
from convws._memory.pool import WorkspacePool, host_pool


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
    packed: PackedWeights | None = None,
) -> Array:
    """A layer passes the `packed` weights that it keeps."""
    pool = host_pool(pool, stream)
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
        trial = PackedWeights()  # so that a layer does not keep the losers' packed weights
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
    packed: PackedWeights | None,
) -> Array:
    if bias is not None:
        bias = native_bias(bias, call.dtype, call.compute_dtype)
    y: Array = np.empty(call.plan.output_shape, call.dtype) if out is None else out
    if call.in_blocks:
        run_in_blocks(call.plan, call.schedule.forward, (x, w, bias, y), pool, progress)
        return y
    operands = {"x": address(x), "w": address(w), "y": address(y)}
    if bias is not None:
        operands["bias"] = address(bias)
    if packed and (packing := call.schedule.packing):
        operands["packed"] = address(_held := packed.get(packing, w, call.prepared_limit))
    run(call.plan, call.schedule, operands, pool, progress)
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
) -> list[Array | None]:
    """The gradients of x, w and the bias, or None."""
    pool, x_is_shape = host_pool(pool, stream), is_shape(x)
    gradient, w = as_source("grad_output", gradient), as_array("w", w)
    if not x_is_shape:
        x = as_source("x", x)
    x_spec = describe_or_imagine("x", x, w.dtype) if x_is_shape else describe(x)

    def attempt(call: Call, progress: Progress = None) -> list[Array | None]:
        new_input = np.zeros if call.in_blocks or not gradient.size else np.empty
        results = {
            "x": new_input(x_spec[0], call.dtype) if "x" in needs else None,
            "w": np.zeros(w.shape, call.dtype) if "w" in needs else None,
            "bias": np.zeros(call.geometry.out_channels, call.dtype) if "bias" in needs else None,
        }
        if call.in_blocks:
            needed = {need: array for need, array in results.items() if need in needs}
            job = call.schedule.backward
            run_in_blocks(call.plan, job, (gradient, x, w, needed), pool, progress)
        else:
            arrays = {"y": gradient, "w": w, "x": x if "w" in needs else None}
            arrays |= {f"d{need}": result for need, result in results.items()}
            operands = {name: address(each) for name, each in arrays.items() if each is not None}
            run(call.plan, call.schedule, operands, pool, progress)
        return list(results.values())

    specs = describe(gradient), x_spec, describe(w)
    try:
        call = plan_backward(settings, *specs, needs, pool._limit_bytes, get_num_threads())
    except UntunedError as untuned:
        call = untuned.race(attempt)
    return attempt(call, progress)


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
    pool = host_pool(pool, stream)
    dtype = FLOAT32 if settings.dtype is None else settings.dtype
    if bias is not None:
        bias = as_source("bias", bias)
    return plan_call(
        settings,
        describe_or_imagine("x", x, dtype),
        describe_or_imagine("w", w, dtype),
        None if bias is None else (bias.shape, bias.dtype),
        None if out is None else describe_or_imagine("out", out, dtype),
        pool._limit_bytes,
        get_num_threads(),
        prepared,
    ).plan


def explain_backward(
    settings: Settings, x: Any, w: Any, needs: frozenset[str], pool: Any, device: Any, stream: Any
) -> Plan:
    limit = host_pool(pool, stream)._limit_bytes
    dtype = FLOAT32 if settings.dtype is None else settings.dtype
    specs = describe_or_imagine("x", x, dtype), describe_or_imagine("w", w, dtype)
    return plan_backward(settings, None, *specs, needs, limit, get_num_threads()).plan


def read_weights(
    settings: Settings, w: Any, bias: Any, pool: Any, device: Any, stream: Any
) -> tuple[Array, Array | None]:
    """A layer's weights and bias, once its pool and stream are known to suit them."""
    host_pool(pool, stream)
    return as_array("w", w), None if bias is None else as_array("bias", bias)
