"""`_planning` for CUDA. Operands are `resident` on the card, or else streamed from the host."""

import functools

import numpy as np

from convws._args.call import Call, backward_problem, forward_problem, make_plan
from convws._args.operands import Spec
from convws._args.settings import Settings
from convws._core.geometry import DType, Layout, Problem
from convws._core.plan import MIB, Buffer, Selection
from convws._cuda import select
from convws._cuda.resident import with_converted_bias
from convws._cuda.schedule import scratch_bytes
from convws._tiled.gpu import Job, select_streamed

_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
GRADIENT_OPERANDS = {"x": "dx", "w": "dw", "bias": "dbias"}


def check_dtypes(result: DType, resident: bool, **operands: Spec | None) -> None:
    for name, spec in operands.items():
        if spec is not None and spec[1].kind == "c":
            raise TypeError(
                f"{name} has dtype {spec[1]}, but CUDA takes float32 or float64; "
                "complex numbers run on the CPU only"
            )
    if result not in _DTYPES:
        hint = "convert the arrays" if resident else "pass dtype='float32', or run on the CPU"
        raise TypeError(
            f"dtype must be float32 or float64 on CUDA, but this call's is {result}; {hint}"
        )
    for name, spec in operands.items():
        if resident and spec is not None and spec[1] != result:
            raise TypeError(
                f"{name} must have the result's dtype {result}, got {spec[1]}; "
                "device arrays are used as they are, so convert it first"
            )


@functools.lru_cache(maxsize=128)
def plan_call(
    settings: Settings,
    x: Spec,
    w: Spec,
    bias: Spec | None,
    out: Spec | None,
    limit: float,
    resident: bool,
) -> Call:
    algorithm, budget = settings.algorithm, min(settings.workspace_mb * MIB, limit)
    select.check_algorithm(algorithm)
    problem, shape, dtype = forward_problem(settings, x, w, bias and bias[:2], out)
    check_dtypes(dtype, resident, x=x, w=w, out=out)

    def choose(problem: Problem, budget: float) -> Selection:
        return select.select_forward(problem, algorithm, budget)

    if not resident:
        reads = ("x", "w") if bias is None else ("x", "w", "bias")
        job = Job(problem.geometry, dtype, settings.channels_last, reads, ("y",))
        choice = select_streamed(job, algorithm, budget, choose)
    elif bias is None or 0 in shape or bias[1:] == (dtype, (dtype.itemsize,)):
        choice = choose(problem, budget)
    else:
        converted = Buffer("bias", bias[0], dtype)
        reserved = scratch_bytes([converted])
        name, batch_tile, _, minimum, schedule, _ = choose(problem, max(0, budget - reserved))
        schedule = with_converted_bias(schedule, Layout(*bias[1:]), converted)
        choice = Selection(name, batch_tile, schedule.buffers, reserved + minimum, schedule)
    plan = make_plan(shape, choice, budget, limit, scratch_bytes)
    return Call(plan, choice.schedule, problem.geometry, dtype, dtype)


@functools.lru_cache(maxsize=128)
def plan_backward(
    settings: Settings,
    gradient: Spec | None,
    x: Spec,
    w: Spec,
    needs: frozenset[str],
    limit: float,
    resident: bool,
) -> Call:
    algorithm, budget = settings.algorithm, min(settings.workspace_mb * MIB, limit)
    select.check_algorithm(algorithm)
    forward, shape, x_result = backward_problem(settings, gradient, x, w)
    dtype = x_result.dtype
    check_dtypes(dtype, resident, grad_output=gradient, x=x if "w" in needs else None, w=w)

    def choose_for_box(problem: Problem, budget: float) -> Selection:
        return select.select_backward(problem, problem.x, needs, algorithm, budget, accumulate=True)

    if resident:
        if "w" not in needs:
            forward = forward._replace(x=x_result)  # x is not read, so its dtype may be any
        choice = select.select_backward(forward, x_result, needs, algorithm, budget)
    else:
        reads = ("x", "w", "y") if "w" in needs else ("w", "y")
        writes = tuple(name for need, name in GRADIENT_OPERANDS.items() if need in needs)
        job = Job(forward.geometry, dtype, settings.channels_last, reads, writes)
        choice = select_streamed(job, algorithm, budget, choose_for_box)
    plan = make_plan(shape, choice, budget, limit, scratch_bytes)
    return Call(plan, choice.schedule, forward.geometry, dtype, dtype)
