"""What a CPU algorithm hands back: its buffers, its cost and the launches that run it."""

import ctypes
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from convws._cpu.native import team
from convws._cpu.native.jit import Kernel, helper
from convws._cpu.native.structs import Image
from convws._cpu.native.team import Operands
from convws._geometry import DType, Shape, round_up
from convws._plan import ALIGNMENT, Buffer, total_bytes
from convws._progress import Report

INDEX = np.dtype(np.int64)

# Python answers Ctrl-C only between native calls, so each is kept to about 20 ms.
PART_CYCLES = 60_000_000
# Below about 5 microseconds, a task costs more to hand to another core than to run.
TASK_CYCLES = 15_000
# Beside a busy Python thread, getting the GIL back takes 5 ms; a job this short keeps it.
_GIL_CYCLES = 300_000

_pack_request = struct.Struct(f"{len(team.Request._fields)}q").pack
_pack_operands = struct.Struct(f"{len(Operands._fields)}q").pack


class Launch:
    """`task(job, operands, index, slot)` for every index, on up to `threads` threads.

    No task of one `wave` starts before the previous wave has ended. Nothing is compiled until
    the first run.
    """

    def __init__(
        self, task: Kernel, job: Any, tasks: int, threads: int, cycles: float, wave: int = 0
    ) -> None:
        self._task, self._job = task, job
        self.tasks, self.cycles = tasks, cycles
        self._threads = max(1, min(threads, wave or tasks, int(cycles / TASK_CYCLES)))
        part = self._threads * max(1, int(PART_CYCLES * tasks / max(cycles, 1)))
        self._wave = wave or max(tasks, 1)
        self._part = min(part, self._wave)
        self._native: tuple[Callable[[bytes, bytes], None], int, Image] | None = None

    def _compile(self) -> tuple[Callable[[bytes, bytes], None], int, Image]:
        prototype = ctypes.PYFUNCTYPE if self.cycles < _GIL_CYCLES else ctypes.CFUNCTYPE
        entry = prototype(None, ctypes.c_char_p, ctypes.c_char_p)(int(team.launch()))
        return entry, int(self._task), Image(self._job)

    def run_from(self, start: int, operands: Iterable[int]) -> int:
        """Run some tasks from `start` on, and return the first that is left."""
        entry, task, job = self._native = self._native or self._compile()  # keeps `job` alive
        stop = min(start + self._part, start - start % self._wave + self._wave, self.tasks)
        control = team.team_of(self._threads) if self._threads > 1 else 0
        request = _pack_request(control, task, job.address, start, stop, self._threads)
        entry(request, _pack_operands(*operands))
        return stop


Step = tuple[Launch, Operands]


class Packing(NamedTuple):
    """How a layer prepares its weights: the launch reads operand `w` and writes operand `y`."""

    form: Any  # equal forms hold equal bytes
    nbytes: int
    launch: Launch
    scratch_bytes: int

    def run(self, w: int, packed: int, workspace: int) -> None:
        run_steps(lambda: [(self.launch, Operands(0, w, 0, packed, workspace))])


class Schedule(NamedTuple):
    batch_tile: int
    buffers: tuple[Buffer, ...]
    cycles: float  # estimated, of the busiest thread
    steps: Callable[[Operands], Iterable[Step]]
    packing: Packing | None = None  # if given, operand `w` is its result

    @property
    def nbytes(self) -> int:
        return total_bytes(self.buffers)

    def run(self, *addresses: int, report: Report | None = None) -> None:
        """Run over these `Operands`."""
        run_steps(lambda: self.steps(Operands._make(addresses)), report)


def run_steps(steps: Callable[[], Iterable[Step]], report: Report | None = None) -> None:
    """Run every launch, in parts short enough for Ctrl-C."""
    done, total = 0, sum(launch.tasks for launch, _ in steps()) if report else 0
    for launch, operands in steps():
        start = 0
        while start < launch.tasks:
            start = launch.run_from(start, operands)
            if report:
                report(done + start, total)
        done += start
    if report and total == 0:
        report(1, 1)


class Slab(NamedTuple):
    """A buffer's place in the workspace; each thread has its own row of it."""

    offset: int
    pitch: int


@helper
def locate(slab: Slab, operands: Operands, slot: int) -> int:
    return operands.workspace + slab.offset + slot * slab.pitch


class Scratch:
    """Lays buffers end to end in a workspace, and remembers them for the plan."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.buffers: tuple[Buffer, ...] = ()
        self.nbytes = 0

    def shared(self, name: str, shape: Shape, dtype: DType) -> int:
        offset, buffer = self.nbytes, Buffer(name, shape, dtype)
        if buffer.nbytes:
            self.buffers += (buffer,)
            self.nbytes += round_up(buffer.nbytes, ALIGNMENT)
        return offset

    def per_thread(self, name: str, nbytes: int, dtype: DType) -> Slab:
        pitch = round_up(nbytes, ALIGNMENT)
        return Slab(self.shared(name, (self.threads, pitch // dtype.itemsize), dtype), pitch)


def spread(nbytes: int) -> int:
    """A pitch of an odd number of cache lines, so that rows fall in different cache sets."""
    return round_up(nbytes, ALIGNMENT) | ALIGNMENT


def busiest(cycles: float, tasks: int, threads: int) -> float:
    """The share of equal tasks that falls to the thread that gets the most."""
    return cycles * -(-tasks // threads) / max(tasks, 1)


def in_turn(*schedules: Schedule) -> Schedule:
    """One after another, in the same scratch. The last gives the batch tile and the packing."""
    return schedules[-1]._replace(
        buffers=max(schedules, key=lambda schedule: schedule.nbytes).buffers,
        cycles=sum(schedule.cycles for schedule in schedules),
        steps=lambda operands: (step for each in schedules for step in each.steps(operands)),
    )
