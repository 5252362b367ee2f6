"""The back end for arrays that the CPU's kernels can address: it plans, leases and runs."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from convws._args.call import Call, Context, Planned, Request, check_request, make_plan
from convws._args.dtypes import compute_bias
from convws._args.settings import ALGORITHMS
from convws._core.arrays import Array, address
from convws._core.plan import Selection
from convws._core.prepared import PackedWeights
from convws._core.progress import Report, reporter
from convws._core.threads import get_num_threads
from convws._cpu import tuning
from convws._cpu.program import Program, packed_weights
from convws._cpu.select import select_backward, select_forward
from convws._memory.pool import WorkspacePool, host_pool


class Cpu:
    def __init__(self, context: Context) -> None:
        self._context, self._pool = context, host_pool(context.pool, context.stream)

    def plan(self, request: Request) -> Planned:
        return _plan(request, self._pool._limit_bytes, get_num_threads())

    @staticmethod
    def _is_written(name: str, call: Call) -> bool:
        """Whether kernels overwrite all of a result, so that it need not start as zeros.

        They add to the gradients of w and the bias, and none runs if the output is empty.
        """
        return name == "y" or (name == "dx" and 0 not in call.output_shape)

    def allocate(self, name: str, call: Call) -> Array:
        is_written = self._is_written(name, call)
        if self._context.new_result is None:
            return (np.empty if is_written else np.zeros)(call.results[name], call.dtype)
        result: Array = self._context.new_result(call.results[name])
        if not is_written:
            result[...] = 0
        return result

    def run(self, planned: Planned, arrays: Mapping[str, Any]) -> None:
        if (progress := self._context.progress) is None:
            _run(planned, arrays, self._pool, self._context.packed, None)
        else:
            with reporter(progress) as report:
                _run(planned, arrays, self._pool, self._context.packed, report)

    @staticmethod
    def again(
        planned: Planned, arrays: dict[str, Any], pool: WorkspacePool, packed: PackedWeights | None
    ) -> Array:
        """Repeat a convolution that has run before, with as little Python as can be."""
        arrays["y"] = y = np.empty(planned.call.output_shape, planned.call.dtype)
        _run(planned, arrays, pool, packed, None)
        return y

    @staticmethod
    def run_at(planned: Planned, addresses: dict[str, int], pool: WorkspacePool) -> None:
        """Repeat any call on like operands. A bias is contiguous, and of the compute dtype."""
        with pool._workspace(planned.plan.workspace_bytes) as workspace:
            addresses["workspace"] = workspace.address
            planned.schedule.run(addresses)


def _run(
    planned: Planned,
    arrays: Mapping[str, Any],
    pool: WorkspacePool,
    packed: PackedWeights | None,
    report: Report | None,
) -> None:
    (call, plan, program), addresses = planned, dict(zip(arrays, map(address, arrays.values())))
    if "bias" in arrays:
        addresses["bias"] = address(_bias := compute_bias(arrays["bias"], call.dtype))
    if packed and (packing := program.schedule.packing):
        held = packed_weights(packing, packed, arrays["w"], call.problem.prepared_limit)
        addresses["packed"] = address(held)
    with pool._workspace(plan.workspace_bytes) as workspace:
        addresses["workspace"] = workspace.address
        program.run(addresses, report)


@functools.lru_cache(maxsize=128)
def _plan(request: Request, limit: float, threads: int) -> Planned:
    call, budget = check_request(request), request.budget(limit)

    def select(algorithm: str, budget: float) -> Selection:
        if request.needs is None:
            return select_forward(call.problem, algorithm, budget, threads)
        return select_backward(call.problem, call.dx, request.needs, algorithm, budget, threads)

    def planned(selection: Selection) -> Planned:
        return make_plan(
            call, selection._replace(schedule=Program(selection.schedule)), budget, limit
        )

    if request.settings.algorithm != "tune":
        return planned(select(request.settings.algorithm, budget))

    auto = select("auto", budget)
    room, key = max(budget, auto.minimum), (call.problem, call.dx, request.needs, budget)
    if winner := tuning.winners.get(key):
        return planned(select(winner, room)._replace(minimum=auto.minimum))
    candidates, max_cycles = {"auto": planned(auto)}, tuning.MAX_SLOWDOWN * auto.schedule.cycles
    for name in set(ALGORITHMS) - {"auto", "tune", auto.algorithm}:
        with contextlib.suppress(ValueError):  # it does not cover this case
            rival = select(name, room)
            if rival.minimum <= room and rival.schedule.cycles < max_cycles:
                candidates[name] = planned(rival._replace(minimum=auto.minimum))
    raise tuning.UntunedError(key, candidates)
