"""Running all the jobs of one call, in one lease."""

import itertools
from collections.abc import Sequence
from typing import Any

from convws._core.progress import Progress, reporter
from convws._network.limits import MemorySettings
from convws._network.planning.jobs import Job
from convws._network.planning.report import tell_of_excess
from convws._network.running import stages
from convws._network.running.profile import Times


def run_jobs(
    jobs: Sequence[Job],
    arrays: list[Any],
    memory: MemorySettings,
    progress: Progress,
    stacklevel: int,
    times: Sequence[Times] = (),
) -> None:
    """`arrays` are the inputs and then the results. A profile passes `times` for each job.

    `stacklevel` is what the caller would give a warning of its own.
    """
    arena = spill = done = total = 0
    for job in jobs:
        arena = max(arena, job.plan.tiers.arena_bytes)
        spill = max(spill, job.plan.tiers.spill_bytes)
        total += job.plan.total_steps * job.runs
    if any(job.plan.is_enlarged for job in jobs):
        largest = max((job.plan for job in jobs), key=lambda plan: plan.nbytes)
        tell_of_excess(largest, stacklevel + 2)
    release = memory.page_releaser() if spill else None

    def advance(steps: int) -> None:
        nonlocal done
        if release:
            release()
        tell(done := done + steps, total)

    with reporter(progress) as tell, memory.lease(arena, spill) as leases:
        told = None if progress is None and release is None else advance
        for job, timed in itertools.zip_longest(jobs, times):
            own = job.lengthened.arrays(arrays) if job.lengthened else arrays
            for corners in job.corners():
                stages.run(job.plan, own, corners, leases, told, timed)
        if total == 0:
            tell(1, 1)
