"""A launch: one kernel over a range of tasks, run on the thread team in parts of about 20 ms."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from convws._cpu.jit import team
from convws._cpu.jit.compiler import Kernel
from convws._cpu.jit.structs import Image
from convws._cpu.scratch import Scratch

# Python answers Ctrl-C only between native calls, so each is kept to about 20 ms.
PART_CYCLES, _PART_SECONDS = 60_000_000, 0.02
# Below about 5 microseconds, a task costs more to hand to another core than to run.
TASK_CYCLES = 15_000
# Beside a busy Python thread, getting the GIL back takes 5 ms; a job this short keeps it.
_GIL_CYCLES = 300_000

_pack_request = struct.Struct(f"{len(team.Request._fields)}q").pack
_pack_operands = struct.Struct(f"{len(team.Operands._fields)}q").pack


class Launch:
    """`task(job, operands, index, slot)` for every index, on up to `scratch.threads` threads.

    The task is given the workspace and the `operands` named here, and null for all others. No task
    of one `wave` starts before the previous wave has ended. Indices start at `first_task`; inside a
    `Repeat`, a launch that `advances` goes on from where its last turn stopped. Nothing is compiled
    until the first run.
    """

    def __init__(
        self,
        task: Kernel,
        job: Any,
        *,
        operands: Sequence[str],
        tasks: int,
        scratch: Scratch,
        cycles: float,
        wave: int = 0,
        first_task: int = 0,
        advances: bool = False,
    ) -> None:
        self.task, self.job, self.operands = task, job, (*operands, "workspace")
        self.tasks, self.scratch, self.cycles = tasks, scratch, cycles
        self._first_task, self._turn_tasks = first_task, tasks * advances
        self.threads = min(scratch.threads, max(1, min(wave or tasks, int(cycles / TASK_CYCLES))))
        part = self.threads * max(1, int(PART_CYCLES * tasks / max(cycles, 1)))
        self._wave = wave or max(tasks, 1)
        self._part = self._longest_part = min(part, self._wave)
        self._native: tuple[Callable[[bytes, bytes], None], int, Image] | None = None

    def _compile(self) -> tuple[Callable[[bytes, bytes], None], int, Image]:
        prototype = ctypes.PYFUNCTYPE if self.cycles < _GIL_CYCLES else ctypes.CFUNCTYPE
        entry = prototype(None, ctypes.c_char_p, ctypes.c_char_p)(int(team.launch()))
        return entry, int(self.task), Image(self.job)

    def run(
        self, addresses: dict[str, int], turn: int, advance: Callable[[int], None] | None
    ) -> None:
        """Run every task, and tell `advance` how many each part has done."""
        entry, task, job = self._native = self._native or self._compile()  # keeps `job` alive
        control = team.team_of(self.threads) if self.threads > 1 else 0
        operands = _pack_operands(*[addresses.get(name, 0) for name in team.Operands._fields])
        first, start = self._first_task + turn * self._turn_tasks, 0
        while start < self.tasks:
            stop = min(start + self._part, start - start % self._wave + self._wave, self.tasks)
            request = _pack_request(
                control, task, job.address, first + start, first + stop, self.threads
            )
            began = perf_counter()
            entry(request, operands)
            # Estimates know nothing of a memory map's disk, so a part's length follows the clock.
            if (seconds := perf_counter() - began) > 2 * _PART_SECONDS:
                self._part = max(self.threads, int((stop - start) * _PART_SECONDS / seconds))
            elif self._part < self._longest_part and seconds < _PART_SECONDS / 2:
                self._part = min(2 * self._part, self._longest_part)
            if advance:
                advance(stop - start)
            start = stop
