"""What a CPU algorithm hands back: its buffers, its cost and the launches that run it."""

import copy
import ctypes
import math
import struct
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from convws._cpu.native import target, team
from convws._cpu.native.jit import Kernel, helper
from convws._cpu.native.structs import Image
from convws._cpu.native.team import Operands
from convws._geometry import DType, Problem, Shape, round_up
from convws._plan import ALIGNMENT, Buffer, total_bytes
from convws._progress import Report

INDEX = np.dtype(np.int64)

# Python answers Ctrl-C only between native calls, so each is kept to about 20 ms.
PART_CYCLES, _PART_SECONDS = 60_000_000, 0.02
# Below about 5 microseconds, a task costs more to hand to another core than to run.
TASK_CYCLES = 15_000
# Beside a busy Python thread, getting the GIL back takes 5 ms; a job this short keeps it.
_GIL_CYCLES = 300_000

# Choices that decide a result's bits must not depend on the thread count, so they assume this one.
NOMINAL_THREADS = 2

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
        self.first, self.tasks, self.cycles = 0, tasks, cycles
        self._threads = max(1, min(threads, wave or tasks, int(cycles / TASK_CYCLES)))
        part = self._threads * max(1, int(PART_CYCLES * tasks / max(cycles, 1)))
        self._wave = wave or max(tasks, 1)
        self._part = self._longest_part = min(part, self._wave)
        self._native: tuple[Callable[[bytes, bytes], None], int, Image] | None = None

    def _compile(self) -> tuple[Callable[[bytes, bytes], None], int, Image]:
        prototype = ctypes.PYFUNCTYPE if self.cycles < _GIL_CYCLES else ctypes.CFUNCTYPE
        entry = prototype(None, ctypes.c_char_p, ctypes.c_char_p)(int(team.launch()))
        return entry, int(self._task), Image(self._job)

    def __call__(self, operands: Operands) -> tuple["Step"]:
        """A launch can stand for the steps of a schedule."""
        return ((self, operands),)

    def only(self, first: int, stop: int) -> "Launch":
        """Some of its tasks, so that another launch can come between them and the rest."""
        self._native = self._native or self._compile()
        some = copy.copy(self)
        some.first, some.tasks = first, stop - first
        return some

    def run_from(self, start: int, operands: Iterable[int]) -> int:
        """Run some tasks from `start` on, and return the first that is left."""
        entry, task, job = self._native = self._native or self._compile()  # keeps `job` alive
        stop = min(start + self._part, start - start % self._wave + self._wave, self.tasks)
        control = team.team_of(self._threads) if self._threads > 1 else 0
        first = self.first
        request = _pack_request(
            control, task, job.address, first + start, first + stop, self._threads
        )
        began = perf_counter()
        entry(request, _pack_operands(*operands))
        # Estimates know nothing of a memory map's disk, so the length of a part follows the clock.
        if (seconds := perf_counter() - began) > 2 * _PART_SECONDS:
            self._part = max(self._threads, int((stop - start) * _PART_SECONDS / seconds))
        elif self._part < self._longest_part and seconds < _PART_SECONDS / 2:
            self._part = min(2 * self._part, self._longest_part)
        return stop


Step = tuple[Launch, Operands]


class Packing(NamedTuple):
    """How to prepare weights: the schedule reads operand `w` and writes operand `packed`."""

    form: Any  # equal forms hold equal bytes
    buffer: Buffer
    schedule: "Schedule"


class Schedule(NamedTuple):
    batch_tile: int
    buffers: tuple[Buffer, ...]
    cycles: float  # estimated, of the busiest thread
    steps: Callable[[Operands], Iterable[Step]]
    packing: Packing | None = None  # a layer's, whose result is operand `packed`

    @property
    def nbytes(self) -> int:
        return total_bytes(self.buffers)

    def run(self, addresses: tuple[int, ...], report: Report | None = None) -> None:
        """Run over these `Operands`."""
        launch = self.steps
        if isinstance(launch, Launch) and not report:  # the short way, for the sake of tiny calls
            start = 0
            while start < launch.tasks:
                start = launch.run_from(start, addresses)
        else:
            run_steps(lambda: self.steps(Operands(*addresses)), report)


def run_steps(steps: Callable[[], Iterable[Step]], report: Report | None = None) -> None:
    """Run every launch, in parts short enough for Ctrl-C."""
    done, total = 0, sum(launch.tasks for launch, _ in steps()) if report else 0
    for launch, operands in steps():
        start = 0
        while start < launch.tasks:
            start = launch.run_from(start, operands)
            if report:
                report(done + start, max(total, done + launch.tasks))  # a redo lengthens it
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
        self.nbytes = 0
        self._declared: list[tuple[str, Shape, DType]] = []

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(Buffer(*declared) for declared in self._declared)

    def shared(self, name: str, shape: Shape, dtype: DType) -> int:
        offset = self.nbytes
        if nbytes := math.prod(shape) * dtype.itemsize:
            self._declared.append((name, shape, dtype))
            self.nbytes += round_up(nbytes, ALIGNMENT)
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
    if len(schedules) == 1:
        return schedules[0]
    return schedules[-1]._replace(
        buffers=max(schedules, key=lambda schedule: schedule.nbytes).buffers,
        cycles=sum(schedule.cycles for schedule in schedules),
        steps=lambda operands: (step for each in schedules for step in each.steps(operands)),
    )


def single(launch: Launch, scratch: Scratch, batch_tile: int = 1) -> Schedule:
    cycles = busiest(launch.cycles, launch.tasks, scratch.threads)
    return Schedule(batch_tile, scratch.buffers, cycles, launch)


def with_packing(packing: Packing, product: Schedule, prepared: bool) -> Schedule:
    """A layer keeps the packed weights; any other call packs them into its workspace first."""
    if prepared:
        return product._replace(packing=packing)
    both, nbytes = in_turn(packing.schedule, product), total_bytes([packing.buffer])

    def steps(operands: Operands) -> Iterable[Step]:
        start = operands.workspace
        return both.steps(operands._replace(packed=start, workspace=start + nbytes))

    return both._replace(buffers=(packing.buffer, *both.buffers), steps=steps)


def covers_all(problem: Problem) -> None:
    """The `refusal` of a general algorithm."""


def no_floors(problem: Problem) -> tuple[float, float]:
    """The `floors` of an algorithm that is always worth planning."""
    return 0, 0


def product_cycles(problem: Problem) -> float:
    """The plain multiply-adds of a problem, at two vectors a cycle."""
    geometry = problem.geometry
    products = geometry.batch * geometry.positions * math.prod(geometry.weight_shape)
    return products / (2 * target.current.lanes(problem.dtype))
