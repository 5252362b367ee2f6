"""From settings and the operands' descriptions to a plan that is ready to run."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from convws._args.dtypes import check_cast, check_out, compute_dtype, kernels_take, result_dtype
from convws._args.operands import Spec
from convws._args.prepared import prepared_limit
from convws._args.resolving import make_geometry
from convws._args.settings import ALGORITHMS, Settings, callers_shape, channels_first
from convws._args.stored import Chunks
from convws._core.geometry import DType, Geometry, Layout, Problem, Shape
from convws._core.loading import load
from convws._core.plan import MIB, Buffer, Plan, PlanningError, Selection, format_bytes, total_bytes
from convws._cpu.tuning import HOPELESS, UntunedError, winners
from convws._memory import WorkspaceError

_MAX_BYTES = 2**62


class Call(NamedTuple):
    plan: Plan
    schedule: Any
    geometry: Geometry
    dtype: DType  # of the result
    compute_dtype: DType
    in_blocks: bool = False  # if so, the schedule is a `Blockwise`, and takes arrays
    prepared_limit: int = 0


def layout(settings: Settings, spec: Spec, geometry: Geometry) -> Layout:
    _, dtype, strides = spec
    return Layout(dtype, channels_first(settings, strides, len(geometry.axes), missing=0))


def fresh_spec(shape: Shape, dtype: DType) -> Spec:
    if math.prod(shape) * dtype.itemsize > _MAX_BYTES:
        raise ValueError(f"the output would have shape {shape}, too large for any array")
    return shape, *Layout.contiguous(dtype, shape)


def check_bias(shape: Shape, channels: int) -> None:
    if shape != (channels,):
        raise ValueError(f"bias must have shape {(channels,)}, one per output channel; got {shape}")


def make_plan(
    output_shape: Shape,
    selection: Selection,
    budget: float,
    limit: float,
    measure: Callable[[Iterable[Buffer]], int] = total_bytes,
) -> Plan:
    algorithm, batch_tile, buffers, minimum, _, prepared_bytes = selection
    if minimum > limit:
        raise WorkspaceError(
            f"this call needs a workspace of at least {format_bytes(minimum)} ({minimum} bytes), "
            f"above the pool's limit_mb of {limit / MIB:g}; raise the limit"
            + (", or use algorithm='auto'" if algorithm != "implicit" else "")
        )
    if (spare := minimum - measure(buffers)) > 0:
        # A minimum holds for inputs of every size, so a small one may leave some of it unused.
        buffers += (Buffer("spare", (spare,), np.dtype(np.uint8)),)
    if (nbytes := measure(buffers)) > max(budget, minimum):
        raise PlanningError(
            f"{algorithm} takes {nbytes} bytes of a budget of {max(budget, minimum)}"
        )
    return Plan(
        output_shape,
        algorithm,
        batch_tile,
        buffers,
        nbytes,
        minimum,
        minimum > budget,
        prepared_bytes,
    )


def forward_problem(
    settings: Settings,
    x: Spec,
    w: Spec,
    bias: tuple[Shape, DType] | None,
    out: Spec | None,
    prepared: bool = False,
) -> tuple[Problem, Shape, DType]:
    """Check everything that descriptions can tell. The shape and dtype are the result's."""
    dtype = result_dtype(settings.dtype, x=x[1], w=w[1])
    geometry = make_geometry(settings, x[0], w[0])
    shape = callers_shape(settings, geometry.output_shape, len(x[0]))
    if bias is not None:
        check_cast("bias", bias[1], dtype)
        check_bias(bias[0], geometry.out_channels)
    if out is None:
        out = fresh_spec(shape, dtype)
    elif out[0] != shape:
        raise ValueError(f"out must have the result's shape {shape}, got {out[0]}")
    if not settings.casts_out:
        check_out(out[1], dtype)

    bias_bytes = 0 if bias is None else geometry.out_channels * bias[1].itemsize
    problem = Problem(
        geometry,
        compute_dtype(dtype),
        layout(settings, x, geometry),
        Layout(*w[1:]),
        layout(settings, out, geometry),
        prepared_limit(w, bias_bytes, compute_dtype(dtype)) if prepared else 0,
        guards_outliers=settings.guards_outliers,
    )
    return problem, shape, dtype


def backward_problem(
    settings: Settings, gradient: Spec | None, x: Spec, w: Spec
) -> tuple[Problem, Shape, Layout]:
    """The forward problem, its result's shape, and the layout of x's gradient.

    With no `gradient`, it is taken to be laid out like the forward result.
    """
    given = {} if gradient is None else {"grad_output": gradient[1]}
    dtype = result_dtype(settings.dtype, x=x[1], w=w[1], **given)
    geometry = make_geometry(settings, x[0], w[0])
    shape = callers_shape(settings, geometry.output_shape, len(x[0]))
    if gradient is None:
        gradient = fresh_spec(shape, dtype)
    elif gradient[0] != shape:
        raise ValueError(
            f"grad_output must have the forward result's shape {shape}, got {gradient[0]}"
        )
    x_layout, y_layout, x_result = (
        layout(settings, spec, geometry) for spec in (x, gradient, fresh_spec(x[0], dtype))
    )
    forward = Problem(geometry, compute_dtype(dtype), x_layout, Layout(*w[1:]), y_layout)
    return forward, shape, x_result


def _choose(
    settings: Settings,
    key: Hashable,
    limit: float,
    select: Callable[[str, float], Any],
    finish: Callable[[Any, float], Call],
) -> Call:
    """`select(algorithm, budget)` gives a selection, which `finish` makes into a call."""
    budget = min(settings.workspace_mb * MIB, limit)
    if settings.algorithm != "tune":
        return finish(select(settings.algorithm, budget), budget)
    auto = select("auto", budget)
    room, key = max(budget, auto.minimum), (key, budget)
    if winner := winners.get(key):
        return finish(select(winner, room)._replace(minimum=auto.minimum), budget)
    candidates = {"auto": finish(auto, budget)}
    for name in set(ALGORITHMS) - {"auto", "tune", auto.algorithm}:
        with contextlib.suppress(ValueError):  # it does not cover this case
            rival = select(name, room)
            if rival.minimum <= room and rival.schedule.cycles < HOPELESS * auto.schedule.cycles:
                candidates[name] = finish(rival._replace(minimum=auto.minimum), budget)
    raise UntunedError(key, candidates)


def _kernels_reach(*operands: Spec) -> bool:
    return all(kernels_take(dtype) and not isinstance(at, Chunks) for _, dtype, at in operands)


def _plan_in_blocks(
    settings: Settings,
    whole: Problem,
    dtype: DType,
    x: Spec,
    y: Spec,
    needs: frozenset[str] | None,
    limit: float,
    threads: int,
) -> Call:
    job = load("convws._tiled.plan").BlockJob(settings, whole, dtype, x, y, needs)
    budget = min(settings.workspace_mb * MIB, limit)
    # A race would read and write a whole file several times over.
    algorithm = "auto" if settings.algorithm == "tune" else settings.algorithm
    selection = job.select(algorithm, budget, threads)
    plan = make_plan(y[0], selection, budget, limit)
    return Call(plan, selection.schedule, whole.geometry, dtype, whole.dtype, in_blocks=True)


@functools.lru_cache(maxsize=128)
def plan_call(
    settings: Settings,
    x: Spec,
    w: Spec,
    bias: tuple[Shape, DType] | None,
    out: Spec | None,
    limit: float,
    threads: int,
    prepared: bool,
) -> Call:
    problem, shape, dtype = forward_problem(settings, x, w, bias, out, prepared)
    y = out or fresh_spec(shape, dtype)
    if not _kernels_reach(x, y):  # a complex result has a complex `y`
        return _plan_in_blocks(settings, problem, dtype, x, y, None, limit, threads)

    def finish(selection: Any, budget: float) -> Call:
        plan = make_plan(shape, selection, budget, limit)
        return Call(
            plan,
            selection.schedule,
            problem.geometry,
            dtype,
            problem.dtype,
            prepared_limit=problem.prepared_limit,
        )

    select = functools.partial(load("convws._cpu.select").select_forward, problem, threads=threads)
    return _choose(settings, problem, limit, select, finish)


@functools.lru_cache(maxsize=128)
def plan_backward(
    settings: Settings,
    gradient: Spec | None,
    x: Spec,
    w: Spec,
    needs: frozenset[str],
    limit: float,
    threads: int,
) -> Call:
    forward, shape, x_result = backward_problem(settings, gradient, x, w)
    dtype = x_result.dtype
    gradient = gradient or fresh_spec(shape, dtype)
    if "w" not in needs:
        x = fresh_spec(x[0], dtype)  # it is not read, so it does not matter where it is
    if not (kernels_take(dtype) and _kernels_reach(x, gradient)):
        return _plan_in_blocks(settings, forward, dtype, x, gradient, needs, limit, threads)

    def finish(selection: Any, budget: float) -> Call:
        plan = make_plan(shape, selection, budget, limit)
        return Call(plan, selection.schedule, forward.geometry, x_result.dtype, forward.dtype)

    select = load("convws._cpu.select").select_backward
    select = functools.partial(select, forward, x_result, needs, threads=threads)
    return _choose(settings, (forward, x_result, needs), limit, select, finish)
