"""Running a schedule, in native calls that are short enough for Ctrl-C and progress.

Nothing is compiled until the first run.
"""

import _thread
import bisect
import contextlib
import ctypes
import functools
import itertools
import math
import queue
import struct
import threading
from collections.abc import Callable, Mapping
from time import perf_counter

from convws._core.arrays import Array, address, aligned_bytes
from convws._core.geometry import round_up
from convws._core.prepared import PackedWeights
from convws._core.progress import Report
from convws._cpu.interpreter import Binding, NativeLoop, NativeStep, run_loop, run_loop_task
from convws._cpu.jit import team
from convws._cpu.jit.compiler import Kernel, load_kernels
from convws._cpu.jit.structs import Image
from convws._cpu.launch import PART_CYCLES, Launch
from convws._cpu.schedule import Loop, Packing, Place, Schedule

_PART_SECONDS = 0.02
# Beside a busy Python thread, getting the GIL back takes 5 ms; a job this short keeps it.
_GIL_CYCLES = 300_000
_LEAST_REPORTS = 8  # of progress, unless the job is brief
_ABSENT = itertools.repeat(0)
_pack_range = struct.Struct("4q").pack


def _is_nested(action: Launch | Loop) -> bool:
    """Whether its steps run in turn on the caller's thread. Any other action is a set of tasks."""
    return isinstance(action, Loop) and action.threads == 1


def _native(loop: Loop, known: dict[Loop, NativeLoop]) -> NativeLoop:
    """A loop that is a step of several others is translated once."""

    def bind(place: Place | None) -> Binding:
        if place is None:
            return Binding(-1, 0)
        if not isinstance(base := place.base, str):
            return Binding(-1, address(base) + place.offset)
        pitches = loop.turn_pitches.get(base, 0), loop.thread_pitches.get(base, 0)
        return Binding(numbers[base], place.offset, *pitches, *loop.rings.get(base, (0, 0)))

    if loop not in known:
        steps: list[NativeStep] = []
        numbers = {name: number for number, name in enumerate(loop.operands)}
        for (action, bindings, only), earlier in zip(loop.steps, loop.earlier_tasks):
            operands = tuple(bind(bindings.get(name or "")) for name in action.operands)
            active = (0, loop.turns) if only is None else (only.start, only.stop)
            shared = operands, earlier, action.tasks, _is_nested(action), action.threads, *active
            if isinstance(action, Launch):
                turns = action.first_task, action.tasks if loop.continues and not steps else 0
                slots = (
                    action.scratch.slot_bytes,
                    action.scratch.threads,
                    action.scratch.shared_bytes,
                )
                steps.append(NativeStep(action.task, action.job, *shared, *turns, *slots))
            else:
                task = run_loop() if _is_nested(action) else run_loop_task()
                steps.append(NativeStep(task, _native(action, known), *shared))
        most = max((len(step.operands) for step in steps), default=0)
        turn_tasks = 0 if loop.is_task else loop.earlier_tasks[-1]
        known[loop] = NativeLoop(run_loop(), tuple(steps), most, turn_tasks)
    return known[loop]


def _end_of_part(action: Launch | Loop, start: int, cycles: float) -> int:
    """Return where to stop after about this long. Every thread gets the same number of tasks."""
    if isinstance(action, Launch) or action.is_task or action.threads > 1:
        count = max(1, int(action.tasks * cycles / action.wait))
        return min(start + round_up(count, action.threads), action.tasks)
    tasks, times = action.earlier_tasks, action.earlier_waits
    at, turns = start % tasks[-1], int(cycles / times[-1])
    if at == 0 and turns:  # whole turns
        return min(start + turns * tasks[-1], action.tasks)
    step = bisect.bisect(tasks, at) - 1
    stop = tasks[bisect.bisect(times, times[step] + cycles) - 1]
    if at > tasks[step] or stop == at:  # it is inside a step, or not even one whole step fits
        stop = tasks[step] + _end_of_part(action.steps[step].action, at - tasks[step], cycles)
    return start - at + stop


def _run_aside(run: Callable[[], None], halt: ctypes.c_int64) -> None:
    """Leave a part to another thread, so that this one can answer Ctrl-C by halting it."""
    running, ended = threading.Lock(), queue.SimpleQueue[None]()

    def work() -> None:
        with running:
            if not halt.value:
                run()
        ended.put(None)

    try:
        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:  # no thread to be had
            work()
        ended.get()
    except BaseException:
        halt.value = 1
        while True:  # the arrays must outlive the tasks, however often Ctrl-C comes
            with contextlib.suppress(KeyboardInterrupt), running:
                break
        raise


class Program:
    """A schedule that is ready to run."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self._loop = schedule, Loop(schedule.steps)
        self._names, self._threads = self._loop.operands, self._loop.most_threads
        self._pack = struct.Struct(f"{len(self._names)}q").pack
        self.tasks = self._loop.tasks
        self._halts = "halt" in self._names
        self._is_brief = self._loop.wait < _GIL_CYCLES and not self._halts
        self._part_cycles: float = PART_CYCLES
        self._native: tuple[Callable[[int, bytes, bytes], None], int, Image] | None = None

    @functools.cached_property
    def _image(self) -> Image:
        return Image(_native(self._loop, {}))

    def kernels(self) -> list[Kernel]:
        """Return all that a run loads, for a caller that loads those of many programs at once."""
        return [*self._image.kernels.values(), *([team.serve()] if self._threads > 1 else [])]

    def _link(self) -> tuple[Callable[[int, bytes, bytes], None], int, Image]:
        load_kernels(self.kernels())
        prototype = ctypes.PYFUNCTYPE if self._is_brief else ctypes.CFUNCTYPE
        entry = prototype(None, ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
        image = self._image  # which is kept with its address, in case another thread made one too
        return entry(int(run_loop())), image.link(), image

    def run(
        self, addresses: Mapping[str, int], report: Report | None = None, tasks: range | None = None
    ) -> None:
        """Run some tasks, or all, on the operands at these addresses, "workspace" among them."""
        if not (total := self.tasks):
            if report:
                report(1, 1)
            return
        run, loop, _ = self._native = self._native or self._link()
        control = team.team_of(self._threads) if self._threads > 1 else 0
        if is_aside := self._halts and threading.current_thread() is threading.main_thread():
            addresses = {**addresses, "halt": ctypes.addressof(halt := ctypes.c_int64())}
        operands = self._pack(*map(addresses.get, self._names, _ABSENT))
        start, end = (0, total) if tasks is None else (tasks.start, tasks.stop)
        if self._is_brief and report is None:  # too short to be worth a clock
            run(loop, operands, _pack_range(control, 0, start, end))
            return
        most = max(self._loop.wait / _LEAST_REPORTS, _GIL_CYCLES) if report else math.inf
        while start < end:
            stop = min(_end_of_part(self._loop, start, min(self._part_cycles, most)), end)
            part = loop, operands, _pack_range(control, 0, start, stop)
            began = perf_counter()
            if is_aside:
                _run_aside(functools.partial(run, *part), halt)
            else:
                run(*part)
            self._adapt(perf_counter() - began)
            if report:
                report(stop, total)
            start = stop

    def _adapt(self, seconds: float) -> None:
        """Estimates know nothing of a memory map's disk, so a part's length follows the clock."""
        if seconds > 2 * _PART_SECONDS:
            self._part_cycles = min(self._part_cycles, self._loop.wait) * _PART_SECONDS / seconds
        elif self._part_cycles < PART_CYCLES and seconds < _PART_SECONDS / 2:
            self._part_cycles = min(2 * self._part_cycles, PART_CYCLES)


def pack_weights(packing: Packing, w: Array, packed: Array) -> None:
    arrays = {"w": w, "packed": packed, "workspace": aligned_bytes(packing.schedule.nbytes)}
    Program(packing.schedule).run({name: address(array) for name, array in arrays.items()})


def packed_weights(packing: Packing, kept: PackedWeights, w: Array, limit: int) -> Array:
    """Return the packed weights that a layer keeps, packing them if it has none."""
    pack = functools.partial(pack_weights, packing, w)
    return kept.get(packing.form, packing.buffer.nbytes, limit, pack)
