"""Planning a call on arrays that the CPU's kernels can address."""

import contextlib

import numpy as np

from convws._args.call import Planned, Request, check_request, make_plan
from convws._core.plan import Buffer, Selection
from convws._cpu import tuning
from convws._cpu.program import Program
from convws._cpu.schedule import Loop, Schedule
from convws._cpu.select import FORWARD_NAMES, select_backward, select_forward

# The hardware prefetches up to so far past the end of a thread's buffers. Where cores share no
# cache, taking the next thread's lines in that way can cost a small layer a third of its time.
_GAP_BYTES = 65536


def _with_gaps(schedule: Schedule, budget: float) -> Schedule:
    """Keep the threads' scratch apart, if the budget has room."""
    threads = Loop(schedule.steps).most_threads
    gaps = Buffer("gaps", (threads, _GAP_BYTES), np.dtype(np.uint8))
    if threads == 1 or not 0 < schedule.nbytes <= budget - gaps.nbytes:
        return schedule
    return schedule._replace(buffers=(*schedule.buffers, gaps)).spread_out()


def plan(request: Request, limit: float, threads: int) -> Planned:
    call, budget = check_request(request), request.budget(limit)
    call = call._replace(overwrites_dx=0 not in call.output_shape)

    def select(algorithm: str, budget: float) -> Selection:
        if request.needs is None:
            return select_forward(call.problem, algorithm, budget, threads)
        return select_backward(call.problem, call.dx, request.needs, algorithm, budget, threads)

    def planned(selection: Selection) -> Planned:
        schedule = _with_gaps(selection.schedule, budget)
        selection = selection._replace(buffers=schedule.buffers, schedule=Program(schedule))
        return make_plan(call, selection, budget, limit)

    if request.settings.algorithm != "tune":
        return planned(select(request.settings.algorithm, budget))

    auto = select("auto", budget)
    room, key = max(budget, auto.minimum), (call.problem, call.dx, request.needs, budget)
    if winner := tuning.winners.get(key):
        return planned(select(winner, room)._replace(minimum=auto.minimum))
    candidates, max_cycles = {"auto": planned(auto)}, tuning.MAX_SLOWDOWN * auto.schedule.cycles
    seen = {(auto.algorithm, auto.buffers)}
    for name in FORWARD_NAMES:
        with contextlib.suppress(ValueError):  # it does not cover this case
            other = select(name, room)
            is_new = (other.algorithm, other.buffers) not in seen
            if is_new and other.minimum <= room and other.schedule.cycles < max_cycles:
                seen.add((other.algorithm, other.buffers))
                candidates[name] = planned(other._replace(minimum=auto.minimum))
    raise tuning.UntunedError(key, candidates)
