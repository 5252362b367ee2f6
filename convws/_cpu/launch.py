"""A launch: one kernel over a range of tasks."""

from collections.abc import Sequence
from typing import Any

from convws._cpu.jit.compiler import Kernel
from convws._cpu.scratch import Scratch

# Python answers Ctrl-C only between native calls, so each is kept to about 20 ms.
PART_CYCLES = 60_000_000
# Below about 5 microseconds, a task costs more to hand to another core than to run.
TASK_CYCLES = 15_000


def worth_waking(cycles: float, threads: int) -> int:
    """Return how many of some threads this much work repays."""
    return min(threads, max(1, int(cycles / TASK_CYCLES)))


class Launch:
    """`task(job, operands, index, slot)` for every index, on up to `scratch.threads` threads.

    `operands` is the address of the workspace, followed by those of the operands named here, with 0
    for each None. Indices start at `first_task`, and `slot` is an offset in bytes (see `Scratch`).
    Given the operand "workspace end", the slots are spread over all the room up to it.
    Tasks that may run for too long to wait for take the operand "halt", for `team.is_halted`.
    """

    def __init__(
        self,
        task: Kernel,
        job: Any,
        operands: Sequence[str | None],
        tasks: int,
        scratch: Scratch,
        cycles: float,
        *,
        first_task: int = 0,
    ) -> None:
        self.task, self.job, self.operands = task, job, ("workspace", *operands, "workspace end")
        self.tasks, self.scratch, self.cycles = tasks, scratch, cycles
        self.first_task = first_task
        self.threads = worth_waking(cycles, min(scratch.threads, max(tasks, 1)))
        self.most_threads = self.threads
        self.wait = (cycles + 1) / self.threads  # in cycles, until all its tasks are done
