"""Planning and running a call on arrays that the CPU's kernels can address."""

import contextlib
from collections.abc import Mapping
from typing import Any

from convws._args.call import Planned, Request, check_request, make_plan
from convws._args.dtypes import compute_bias
from convws._args.settings import ALGORITHMS
from convws._core.arrays import address
from convws._core.plan import Selection
from convws._core.prepared import PackedWeights
from convws._core.progress import Report
from convws._cpu import tuning
from convws._cpu.program import Program, packed_weights
from convws._cpu.select import select_backward, select_forward
from convws._memory.pool import WorkspacePool


def run(
    planned: Planned,
    arrays: Mapping[str, Any],
    pool: WorkspacePool,
    packed: PackedWeights | None,
    report: Report | None,
) -> None:
    (call, _, program), addresses = planned, dict(zip(arrays, map(address, arrays.values())))
    if "bias" in arrays:
        addresses["bias"] = address(_bias := compute_bias(arrays["bias"], call.dtype))
    if packed and (packing := program.schedule.packing):
        held = packed_weights(packing, packed, arrays["w"], call.problem.prepared_limit)
        addresses["packed"] = address(held)
    run_at(planned, addresses, pool, report)


def run_at(
    planned: Planned, addresses: dict[str, int], pool: WorkspacePool, report: Report | None = None
) -> None:
    """A bias must be contiguous, and of the compute dtype."""
    with pool._workspace(planned.plan.workspace_bytes) as workspace:
        addresses["workspace"] = workspace.address
        planned.schedule.run(addresses, report)


def plan(request: Request, limit: float, threads: int) -> Planned:
    call, budget = check_request(request), request.budget(limit)
    call = call._replace(overwrites_dx=0 not in call.output_shape)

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
