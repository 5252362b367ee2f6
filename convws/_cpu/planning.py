"""Planning a call on arrays that the CPU's kernels can address."""

import contextlib

from convws._args.call import Planned, Request, check_request, make_plan
from convws._args.settings import ALGORITHMS
from convws._core.plan import Selection
from convws._cpu import tuning
from convws._cpu.program import Program
from convws._cpu.select import select_backward, select_forward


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
            other = select(name, room)
            if other.minimum <= room and other.schedule.cycles < max_cycles:
                candidates[name] = planned(other._replace(minimum=auto.minimum))
    raise tuning.UntunedError(key, candidates)
