"""What the front end and a back end say to each other about one call.

A `Request` describes the operands, and is all that planning may depend on. Checking it gives a
`Call`, and a back end makes that `Planned`. Operands go by the names "x", "w", "bias" and "y"; in a
backward call "y" is the output's gradient, and the results are "dx", "dw" and "dbias".
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from convws._args.dtypes import check_cast, check_out, compute_dtype, result_dtype
from convws._args.resolving import make_geometry
from convws._args.settings import Settings, callers_shape, channels_first
from convws._core.arrays import Chunks, Spec
from convws._core.geometry import DType, Layout, Problem, Shape
from convws._core.plan import MIB, Buffer, Plan, PlanningError, Selection, format_bytes, total_bytes
from convws._core.prepared import PackedWeights, prepared_limit
from convws._core.progress import Progress
from convws._memory import WorkspaceError

_MAX_BYTES = 2**62

logger = logging.getLogger("convws")


class Context(NamedTuple):
    """Where and how a call runs, as the caller gave it. None of it changes the result."""

    pool: Any = None
    device: Any = None
    stream: Any = None
    progress: Progress = None
    packed: PackedWeights | None = None  # what a layer keeps between its calls
    borrows_weights: bool = False  # a layer with copy=False
    new_result: Callable[[Shape], Any] | None = None  # from the caller's own allocator


class Request(NamedTuple):
    settings: Settings
    x: Spec
    w: Spec
    bias: Spec | None = None
    y: Spec | None = None  # None stands for a new C-contiguous array
    needs: frozenset[str] | None = None  # the gradients of a backward call
    is_prepared: bool = False

    @property
    def is_out_of_core(self) -> bool:
        return any(isinstance(spec.strides, Chunks) for spec in (self.x, self.y) if spec)

    def budget(self, limit: float) -> float:
        return min(self.settings.workspace_mb * MIB, limit)


class Call(NamedTuple):
    problem: Problem  # the forward one
    dtype: DType  # the results'
    output_shape: Shape  # in the caller's order of axes, as all shapes here are
    results: Mapping[str, Shape]  # the arrays to allocate
    dx: Layout
    overwrites_dx: bool = False  # or else the back end adds to it


class Planned(NamedTuple):
    call: Call
    plan: Plan
    schedule: Any  # in the back end's own form


class Backend(Protocol):
    """One route for a call. It is made for that call, from its `Context`."""

    def limits(self) -> tuple[float, int]:
        """Return its pool's limit in bytes, and the CPU's threads that it would use."""

    @staticmethod
    def plan(request: Request, limit: float, threads: int) -> Planned:
        """Check the request and plan it. The plan is cached, so nothing else may count."""

    def allocate(self, name: str, call: Call) -> Any:
        """Return a new array for one of the call's results."""

    def run(self, planned: Planned, arrays: Mapping[str, Any]) -> None:
        """Lease the workspace, and fill the results among `arrays`."""


def check_request(request: Request) -> Call:
    """Check everything that descriptions can tell."""
    settings, x, w, bias, y, needs, is_prepared = request
    gradient = {} if needs is None or y is None else {"grad_output": y.dtype}
    dtype = result_dtype(settings.dtype, x=x.dtype, w=w.dtype, **gradient)
    geometry, compute = make_geometry(settings, x.shape, w.shape), compute_dtype(dtype)
    shape = callers_shape(settings, geometry.output_shape, len(x.shape))
    if bias is not None:
        check_cast("bias", bias.dtype, dtype)
        check_bias(bias.shape, geometry.out_channels)
    if y is None:
        if math.prod(shape) * dtype.itemsize > _MAX_BYTES:
            raise ValueError(f"the output would have shape {shape}, too large for any array")
        y = Spec.contiguous(shape, dtype)
    elif y.shape != shape:
        name, whose = ("out", "the") if needs is None else ("grad_output", "the forward")
        raise ValueError(f"{name} must have {whose} result's shape {shape}, got {y.shape}")
    if needs is None and not settings.casts_out:
        check_out(y.dtype, dtype)

    def layout(spec: Spec) -> Layout:
        return Layout(spec.dtype, channels_first(settings, spec.strides, len(geometry.axes), 0))

    bias_bytes = 0 if bias is None else geometry.out_channels * bias.dtype.itemsize
    problem = Problem(
        geometry,
        compute,
        x=layout(x),
        w=Layout(w.dtype, w.strides),
        y=layout(y),
        prepared_limit=prepared_limit(w, bias_bytes, compute) if is_prepared else 0,
        precision=settings.precision,
    )
    if needs is None:
        results = {} if request.y else {"y": shape}
    else:
        shapes = {"x": x.shape, "w": w.shape, "bias": (geometry.out_channels,)}
        results = {f"d{need}": shapes[need] for need in shapes if need in needs}
    return Call(problem, dtype, shape, results, dx=layout(Spec.contiguous(x.shape, dtype)))


def check_bias(shape: Shape, channels: int) -> None:
    if shape != (channels,):
        raise ValueError(f"bias must have shape {(channels,)}, one per output channel; got {shape}")


def make_plan(
    call: Call,
    selection: Selection,
    budget: float,
    limit: float,
    measure: Callable[[Iterable[Buffer]], int] = total_bytes,
) -> Planned:
    """Hold a back end's selection to the budget and to the pool's limit."""
    algorithm, buffers, minimum = selection.algorithm, selection.buffers, selection.minimum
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
        raise PlanningError(f"{algorithm} takes {nbytes} bytes of {max(budget, minimum)}")
    plan = Plan(
        output_shape=call.output_shape,
        algorithm=algorithm,
        batch_tile=selection.batch_tile,
        buffers=buffers,
        workspace_bytes=nbytes,
        minimum_bytes=minimum,
        enlarged=minimum > budget,
        prepared_bytes=selection.prepared_bytes,
    )
    return Planned(call, plan, selection.schedule)
