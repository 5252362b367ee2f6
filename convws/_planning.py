"""From settings and the operands' descriptions to a plan that is ready to run."""

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from convws._dtypes import check_cast, check_out, compute_dtype, result_dtype
from convws._geometry import DType, Geometry, Layout, Problem, Shape
from convws._loading import load
from convws._memory import WorkspaceError
from convws._operands import Spec
from convws._plan import MIB, Buffer, Plan, format_bytes, total_bytes
from convws._settings import Settings, callers_shape, channels_first, make_geometry

if TYPE_CHECKING:
    from convws._cpu.schedule import Schedule

_MAX_BYTES = 2**62


class Call(NamedTuple):
    plan: Plan
    schedule: "Schedule"
    dtype: DType  # of the result
    compute_dtype: DType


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
    algorithm: str,
    batch_tile: int,
    buffers: tuple[Buffer, ...],
    minimum: int,
    budget: float,
    limit: float,
) -> Plan:
    if minimum > limit:
        raise WorkspaceError(
            f"this call needs a workspace of at least {format_bytes(minimum)} ({minimum} bytes), "
            f"above the pool's limit_mb of {limit / MIB:g}; raise the limit"
            + (", or use algorithm='auto'" if algorithm != "implicit" else "")
        )
    if (spare := minimum - total_bytes(buffers)) > 0:
        # A minimum holds for inputs of every size, so a small one may leave some of it unused.
        buffers += (Buffer("spare", (spare,), np.dtype(np.uint8)),)
    nbytes = total_bytes(buffers)
    return Plan(output_shape, algorithm, batch_tile, buffers, nbytes, minimum, minimum > budget)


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
    """Check everything that descriptions can tell, and choose how to run."""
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
    check_out(out[1], dtype)

    problem = Problem(
        geometry,
        compute_dtype(dtype),
        layout(settings, x, geometry),
        Layout(*w[1:]),
        layout(settings, out, geometry),
        prepared,
    )
    budget = min(settings.workspace_mb * MIB, limit)
    name, schedule, minimum = load("convws._select").select(
        problem, settings.algorithm, budget, threads
    )
    plan = make_plan(shape, name, schedule.batch_tile, schedule.buffers, minimum, budget, limit)
    return Call(plan, schedule, dtype, problem.dtype)
