"""The back end of calls on the CPU. Operands that its kernels cannot address are tiled."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from convws._args.call import Call, Context, Planned, Request
from convws._args.dtypes import compute_bias
from convws._core.arrays import Array, address
from convws._core.progress import Report, reporter
from convws._core.threads import get_num_threads
from convws._cpu import planning
from convws._cpu.program import Program, packed_weights
from convws._memory.pool import WorkspacePool, host_pool
from convws._routes import host_tiles

_BEYOND_KERNELS = "gFDG"  # the codes of long double and of the complex dtypes


class Host:
    MOST_PLANS = 128
    __slots__ = ("_context", "_pool")

    def __init__(self, context: Context) -> None:
        self._context, self._pool = context, host_pool(context.pool, context.stream)

    def limits(self) -> tuple[float, int]:
        return self._pool._limit_bytes, get_num_threads()

    @staticmethod
    def plan(request: Request, limit: float, threads: int) -> Planned:
        settings, x, w, _, y, *_ = request
        dtypes = (x.dtype, w.dtype, y and y.dtype, settings.dtype)
        is_beyond = any(dtype is not None and dtype.char in _BEYOND_KERNELS for dtype in dtypes)
        route = host_tiles if is_beyond or request.is_out_of_core else planning
        planned: Planned = route.plan(request, limit, threads)
        return planned

    def allocate(self, name: str, call: Call) -> Array:
        """Gradients start as zeros, unless the kernels are known to write all of one."""
        shape, new_result = call.results[name], self._context.new_result
        is_written = name == "y" or (name == "dx" and call.overwrites_dx)
        if new_result is None:
            return (np.empty if is_written else np.zeros)(shape, call.dtype)
        result: Array = new_result(shape)
        if not is_written:
            result[...] = 0
        return result

    def run(self, planned: Planned, arrays: Mapping[str, Any]) -> None:
        (call, _, program), context = planned, self._context
        if type(program) is not Program:
            with reporter(context.progress) as report:
                host_tiles.run(planned, arrays, self._pool, report)
            return
        addresses = {name: address(array) for name, array in arrays.items()}
        if "bias" in arrays:
            addresses["bias"] = address(_bias := compute_bias(arrays["bias"], call.dtype))
        if context.packed and (packing := program.schedule.packing):
            held = packed_weights(packing, context.packed, arrays["w"], call.problem.prepared_limit)
            addresses["packed"] = address(held)
        if context.progress is None:
            run_at(planned, addresses, self._pool)
        else:
            with reporter(context.progress) as report:
                run_at(planned, addresses, self._pool, report)


def run_at(
    planned: Planned, addresses: dict[str, int], pool: WorkspacePool, report: Report | None = None
) -> None:
    """A bias must be contiguous, and of the compute dtype."""
    with pool._workspace(planned.plan.workspace_bytes) as workspace:
        addresses["workspace"] = workspace.address
        planned.schedule.run(addresses, report)
