"""Running a schedule. Launches that follow one another are one native call, cut into parts.

Nothing is compiled until the first run.
"""

import _thread
import bisect
import contextlib
import ctypes
import functools
import itertools
import queue
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from convws._args.operands import Array, address, aligned_bytes
from convws._args.prepared import PackedWeights
from convws._core.progress import Report
from convws._cpu.jit import team
from convws._cpu.jit.compiler import Body, Kernel, kernel
from convws._cpu.jit.structs import Image, local_table, table_address, table_at
from convws._cpu.launch import PART_CYCLES, Launch
from convws._cpu.schedule import Packing, Place, Repeat, Schedule

_PART_SECONDS = 0.02
# Beside a busy Python thread, getting the GIL back takes 5 ms; a job this short keeps it.
_GIL_CYCLES = 300_000
_OPERANDS, _HALT = len(team.Operands._fields), team.Operands._fields.index("halt")


class _Binding(NamedTuple):
    slot: int  # among the addresses of a call, or -1 if the offset is the address
    offset: int


class _Entry(NamedTuple):
    task: Kernel
    job: Any
    operands: Sequence[_Binding]
    earlier: int  # the tasks of all the entries before it
    tasks: int
    wave: int
    threads: int
    first_task: int
    turn_tasks: int


class _Part(NamedTuple):
    """A range of all the entries' tasks. The call's addresses follow it in memory."""

    halt: int
    team: int
    start: int
    stop: int
    turn: int


@kernel
def _run_part() -> Body:
    header = 8 * len(_Part._fields)

    def run_part(entries: Sequence[_Entry], part: _Part, words: int) -> None:
        addresses, operands = table_at(words + header), local_table(_OPERANDS)
        for i in range(len(entries)):
            entry = entries[i]
            start = max(part.start - entry.earlier, 0)
            stop = min(part.stop - entry.earlier, entry.tasks)
            for o in range(_OPERANDS * (start < stop)):
                slot, offset = entry.operands[o].slot, entry.operands[o].offset
                operands[o] = offset if slot < 0 else addresses[slot] and addresses[slot] + offset
            operands[_HALT] = words
            first = entry.first_task + part.turn * entry.turn_tasks
            while start < stop:
                end = min(stop, start - start % entry.wave + entry.wave, start + team.MOST_TASKS)
                work = team.Work(entry.task, entry.job, table_address(operands))
                team.share(part.team, work, first + start, first + end, entry.threads)
                start = end

    return run_part


def _run_aside(run_part: Callable[[int, Any, Any], None], entries: int, part: bytes) -> None:
    """Leave a part to another thread, so that this one can answer Ctrl-C by halting it."""
    words, running = ctypes.create_string_buffer(part), threading.Lock()
    halt, ended = ctypes.c_int64.from_buffer(words), queue.SimpleQueue[None]()

    def work() -> None:
        with running:
            if not halt.value:
                run_part(entries, words, words)
        ended.put(None)

    try:
        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:  # no thread to be had
            work()
        ended.get()
    finally:
        halt.value = 1
        while True:  # the arrays must outlive the tasks, however often Ctrl-C comes
            with contextlib.suppress(KeyboardInterrupt), running:
                break


class _Tally:
    def __init__(self, report: Report, total: int) -> None:
        self.report, self.done, self.total = report, 0, total

    def __call__(self, tasks: int) -> None:
        self.done += tasks
        self.report(self.done, self.total)


class _Launches:
    def __init__(self, steps: Sequence[tuple[Launch, Mapping[str, Place]]]) -> None:
        self._steps, launches = steps, [launch for launch, _ in steps]
        bases = (base for _, bindings in steps for base, _ in bindings.values())
        self._names = list(dict.fromkeys(base for base in bases if isinstance(base, str)))
        self._pack = struct.Struct(f"{len(_Part._fields) + len(self._names)}q").pack
        self._earlier = [0, *itertools.accumulate(each.tasks for each in launches)]
        self._cycles = [0, *itertools.accumulate((a.cycles + 1) / a.threads for a in launches)]
        self.tasks, self._threads = self._earlier[-1], max(each.threads for each in launches)
        self._halts = any(each.halts for each in launches)
        self._is_brief = self._cycles[-1] < _GIL_CYCLES and not self._halts
        self._part_cycles: float = PART_CYCLES
        self._native: tuple[Callable[[int, bytes, bytes], None], Image] | None = None

    def _compile(self) -> tuple[Callable[[int, bytes, bytes], None], Image]:
        slots = {name: slot for slot, name in enumerate(self._names)}

        def bind(place: Place | None) -> _Binding:
            if place is None:
                return _Binding(-1, 0)
            if isinstance(place.base, str):
                return _Binding(slots[place.base], place.offset)
            return _Binding(-1, address(place.base) + place.offset)

        entries = tuple(
            _Entry(
                task=launch.task,
                job=launch.job,
                operands=tuple(bind(bindings.get(name)) for name in team.Operands._fields),
                earlier=earlier,
                tasks=launch.tasks,
                wave=launch.wave,
                threads=launch.threads,
                first_task=launch.first_task,
                turn_tasks=launch.tasks * launch.advances,
            )
            for (launch, bindings), earlier in zip(self._steps, self._earlier)
        )
        prototype = ctypes.PYFUNCTYPE if self._is_brief else ctypes.CFUNCTYPE
        entry = prototype(None, ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
        return entry(int(_run_part())), Image(entries)

    def _end_of_part(self, start: int) -> int:
        """Inside a launch, a part gives each thread the same number of tasks."""
        if self._cycles[-1] <= self._part_cycles:
            return self.tasks
        cycles = np.interp(start, self._earlier, self._cycles) + self._part_cycles
        stop = max(start + 1, int(np.interp(cycles, self._cycles, self._earlier)))
        last = bisect.bisect_left(self._earlier, stop) - 1
        stop += (max(start, self._earlier[last]) - stop) % self._steps[last][0].threads
        return min(stop, self._earlier[last + 1])

    def run(self, given: Mapping[str, int], turn: int, tally: _Tally | None) -> None:
        run_part, entries = self._native = self._native or self._compile()
        control = team.team_of(self._threads) if self._threads > 1 else 0
        addresses = [given.get(name, 0) for name in self._names]
        if self._is_brief and tally is None:  # too short to be worth a clock
            part = self._pack(0, control, 0, self.tasks, turn, *addresses)
            run_part(entries.address, part, part)
            return
        start = 0
        while start < self.tasks:
            stop, began = self._end_of_part(start), perf_counter()
            part = self._pack(0, control, start, stop, turn, *addresses)
            if self._halts and threading.current_thread() is threading.main_thread():
                _run_aside(run_part, entries.address, part)
            else:
                run_part(entries.address, part, part)
            # Estimates know nothing of a memory map's disk, so a part's length follows the clock.
            if (seconds := perf_counter() - began) > 2 * _PART_SECONDS:
                spent = min(self._part_cycles, self._cycles[-1])
                self._part_cycles = spent * _PART_SECONDS / seconds
            elif self._part_cycles < PART_CYCLES and seconds < _PART_SECONDS / 2:
                self._part_cycles = min(2 * self._part_cycles, PART_CYCLES)
            if tally:
                tally(stop - start)
            start = stop


class _Loop:
    def __init__(self, action: Repeat, bindings: Mapping[str, Place]) -> None:
        self._action, self._bindings, self._inner = action, bindings, _divide(action.steps)
        self.tasks: int = action.times * sum(stretch.tasks for stretch in self._inner)

    def run(self, given: Mapping[str, int], turn: int, tally: _Tally | None) -> None:
        action, addresses = self._action, {}
        for name, (base, offset) in self._bindings.items():
            if start := given.get(base) if isinstance(base, str) else address(base):
                addresses[name] = start + offset
        for turn in range(action.times):
            for stretch in self._inner:
                stretch.run(addresses, turn, tally)
            for name in action.strides.keys() & addresses.keys():
                addresses[name] += action.strides[name]


def _divide(steps: Sequence[Any]) -> list[_Launches | _Loop]:
    stretches: list[_Launches | _Loop] = []
    for are_launches, some in itertools.groupby(steps, lambda step: isinstance(step[0], Launch)):
        run = list(some)
        stretches += [_Launches(run)] if are_launches else itertools.starmap(_Loop, run)
    return stretches


class Program:
    """A schedule that is ready to run."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self._stretches = schedule, _divide(schedule.steps)

    def run(self, addresses: Mapping[str, int], report: Report | None = None) -> None:
        """Run over the operands at these addresses, "workspace" among them."""
        tally = None if report is None else _Tally(report, sum(p.tasks for p in self._stretches))
        for stretch in self._stretches:
            stretch.run(addresses, 0, tally)
        if tally and tally.total == 0:
            tally.report(1, 1)


def pack_weights(packing: Packing, w: Array, packed: Array) -> None:
    arrays = {"w": w, "packed": packed, "workspace": aligned_bytes(packing.schedule.nbytes)}
    Program(packing.schedule).run({name: address(array) for name, array in arrays.items()})


def packed_weights(packing: Packing, kept: PackedWeights, w: Array, limit: int) -> Array:
    """Return the packed weights that a layer keeps, packing them if it has none."""
    pack = functools.partial(pack_weights, packing, w)
    return kept.get(packing.form, packing.buffer.nbytes, limit, pack)
