"""What a CPU algorithm hands back: its buffers, its cost, and the steps that run it.

A schedule is data. Each step is an action, and a binding of the action's operands to places in the
schedule's own. So a schedule can be checked against its buffers and counted before anything runs,
and larger ones are made by renaming operands, joining and repeating.
"""

import ctypes
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convws._args.operands import Array, address, aligned_bytes
from convws._args.prepared import PackedWeights
from convws._core.geometry import DType, Problem, ceil_div
from convws._core.plan import ALIGNMENT, Buffer, PlanningError, total_bytes
from convws._core.progress import Report
from convws._cpu import machine as target
from convws._cpu.launch import Launch

# Choices that decide a result's bits must not depend on the thread count, so they assume this one.
NOMINAL_THREADS = 2
LAUNCH_CYCLES = 15_000  # Python's time for each step


class Place(NamedTuple):
    """`offset` bytes into a named operand, or into a constant array that the schedule owns."""

    base: str | Array
    offset: int = 0


class Repeat(NamedTuple):
    """Run the steps several times, moving some operands on by their `strides` after each turn."""

    steps: Sequence["Step"]
    times: int
    strides: Mapping[str, int]


class Redo(NamedTuple):
    """If any of the first `size` elements of operand "w" is not finite, zero them and run these."""

    steps: Sequence["Step"]
    size: int
    dtype: DType


class Step(NamedTuple):
    action: Launch | Repeat | Redo
    bindings: Mapping[str, Place]  # a bias that is not bound, or not given, stands for zeros


class Packing(NamedTuple):
    """How to prepare weights: the schedule reads operand "w" and writes operand "packed"."""

    form: Any  # equal forms hold equal bytes
    buffer: Buffer
    schedule: "Schedule"

    def kept_in(self, kept: PackedWeights, w: Array, limit: int) -> Array:
        """Return the packed weights that a layer keeps, packing them if it has none."""

        def pack(packed: Array) -> None:
            arrays = {"w": w, "packed": packed, "workspace": aligned_bytes(self.schedule.nbytes)}
            self.schedule.run({name: address(array) for name, array in arrays.items()})

        return kept.get(self.form, self.buffer.nbytes, limit, pack)


class Schedule(NamedTuple):
    steps: tuple[Step, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    cycles: float = 0  # estimated, of the busiest thread
    batch_tile: int = 1
    packing: Packing | None = None  # a layer's, whose result is operand "packed"

    @property
    def nbytes(self) -> int:
        return total_bytes(self.buffers)

    def bound(self, **places: Place | str | None) -> "Schedule":
        """Return the schedule with these of its operands found elsewhere, or left out if None."""
        moved = {old: Place(new) if isinstance(new, str) else new for old, new in places.items()}

        def rebind(bindings: Mapping[str, Place]) -> Iterator[tuple[str, Place]]:
            for name, (base, offset) in bindings.items():
                if not isinstance(base, str) or base not in moved:
                    yield name, Place(base, offset)
                elif new := moved[base]:
                    yield name, Place(new.base, new.offset + offset)

        steps = tuple(Step(action, dict(rebind(bindings))) for action, bindings in self.steps)
        packing = self.packing
        if packing and (w := moved.get("w")):
            packing = packing._replace(
                form=(packing.form, w.offset), schedule=packing.schedule.bound(w=w)
            )
        return self._replace(steps=steps, packing=packing)

    def holding(self, **buffers: Buffer) -> "Schedule":
        """Return the schedule with these of its operands at the start of its own workspace."""
        held, places = tuple(buffers.values()), {}
        for index, name in enumerate([*buffers, "workspace"]):
            places[name] = Place("workspace", total_bytes(held[:index]))
        held = tuple(buffer for buffer in held if buffer.nbytes)
        return self.bound(**places)._replace(buffers=held + self.buffers)

    def repeated(self, times: int, **strides: int) -> "Schedule":
        if times == 1:
            return self
        step = _enclosing(Repeat(self.steps, times, strides))
        return self._replace(steps=(step,), cycles=times * self.cycles)

    def where_not_finite(self, size: int, dtype: DType) -> "Schedule":
        """Return the schedule as a `Redo`, which is expected to cost nothing."""
        return self._replace(steps=(_enclosing(Redo(self.steps, size, dtype)),), cycles=0)

    def check(self, operands: Collection[str], budget: float, prepared_limit: int = 0) -> None:
        """Raise unless it can run on these operands, in the budget and in its own buffers."""
        if self.nbytes > budget:
            raise PlanningError(f"a schedule takes {self.nbytes} bytes of a budget of {budget}")
        given = dict.fromkeys(operands, math.inf) | {"workspace": self.nbytes}
        if packing := self.packing:
            if packing.buffer.nbytes > prepared_limit:
                raise PlanningError(
                    f"a layer may keep {prepared_limit} bytes, not {packing.buffer}"
                )
            packing.schedule.check(("w", "packed"), math.inf)
            given["packed"] = packing.buffer.nbytes
        _check(self.steps, given)

    def run(self, addresses: dict[str, int], report: Report | None = None) -> None:
        """Run over the operands at these addresses, "workspace" among them."""
        if report is None:
            _run(self.steps, addresses, 0, None)
        else:
            tally = _Tally(report, count_tasks(self.steps))
            _run(self.steps, addresses, 0, tally)
            if tally.total == 0:
                report(1, 1)


def _enclosing(action: Repeat | Redo) -> Step:
    bases = (place.base for step in action.steps for place in step.bindings.values())
    return Step(action, {base: Place(base) for base in bases if isinstance(base, str)})


def _check(steps: Sequence[Step], room: Mapping[str, float]) -> None:
    """`room` has the bytes from each operand's address to its end, where that is known."""
    for action, bindings in steps:
        inner = {
            name: (room[base] if isinstance(base, str) else base.nbytes) - offset
            for name, (base, offset) in bindings.items()
            if not isinstance(base, str) or base in room
        }
        if not isinstance(action, Launch):
            _check(action.steps, inner)
            continue
        name, nbytes = action.task.name, action.scratch.nbytes
        if missing := set(action.operands) - {"bias", *inner}:
            raise PlanningError(f"{name} reads {sorted(missing)}, which its schedule lacks")
        if action.threads < 1:
            raise PlanningError(f"{name} has no thread")
        if nbytes > inner["workspace"] or bindings["workspace"].offset % ALIGNMENT:
            raise PlanningError(f"the {nbytes} bytes of {name} do not lie in its workspace")


def count_tasks(steps: Sequence[Step]) -> int:
    """Return the units of progress. A `Redo` counts as one, for the look that decides on it."""
    total = 0
    for action, _ in steps:
        if isinstance(action, Repeat):
            total += action.times * count_tasks(action.steps)
        else:
            total += action.tasks if isinstance(action, Launch) else 1
    return total


class _Tally:
    def __init__(self, report: Report, total: int) -> None:
        self.report, self.done, self.total = report, 0, total

    def __call__(self, tasks: int) -> None:
        self.done += tasks
        self.report(self.done, self.total)


def _run(steps: Sequence[Step], given: dict[str, int], turn: int, tally: _Tally | None) -> None:
    for action, bindings in steps:
        addresses = {}
        for name, (base, offset) in bindings.items():
            if not isinstance(base, str):
                addresses[name] = address(base) + offset
            elif base in given:
                addresses[name] = given[base] + offset
        if isinstance(action, Launch):
            action.run(addresses, turn, tally)
        elif isinstance(action, Repeat):
            for index in range(action.times):
                _run(action.steps, addresses, index, tally)
                for name in action.strides.keys() & addresses.keys():
                    addresses[name] += action.strides[name]
        else:
            _redo(action, addresses, tally)


def _redo(redo: Redo, addresses: dict[str, int], tally: _Tally | None) -> None:
    memory = (ctypes.c_char * (redo.size * redo.dtype.itemsize)).from_address(addresses["w"])
    values = np.frombuffer(memoryview(memory), redo.dtype)
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        values[:] = 0
        if tally:
            tally.total += count_tasks(redo.steps)
        _run(redo.steps, addresses, 0, tally)
    if tally:
        tally(1)


def busiest(cycles: float, tasks: int, threads: int) -> float:
    """The share of equal tasks that falls to the thread that gets the most."""
    return cycles * ceil_div(tasks, threads) / max(tasks, 1)


def single(launch: Launch, batch_tile: int = 1) -> Schedule:
    """Return the schedule of one launch, whose operands are the schedule's own."""
    step = Step(launch, {name: Place(name) for name in launch.operands})
    cycles = busiest(launch.cycles, launch.tasks, max(launch.scratch.threads, 1))
    return Schedule((step,), launch.scratch.buffers, cycles, batch_tile)


def in_turn(*schedules: Schedule) -> Schedule:
    """One after another, in the same scratch. The last gives the batch tile."""
    if len(schedules) == 1:
        return schedules[0]
    packings = {each.packing.form: each.packing for each in schedules if each.packing}
    if len(packings) > 1:
        raise PlanningError(f"one schedule wants its weights in {len(packings)} forms")
    return Schedule(
        steps=tuple(step for each in schedules for step in each.steps),
        buffers=max((each.buffers for each in schedules), key=total_bytes, default=()),
        cycles=sum(each.cycles for each in schedules),
        batch_tile=schedules[-1].batch_tile if schedules else 1,
        packing=next(iter(packings.values()), None),
    )


def with_packing(packing: Packing, product: Schedule, is_kept: bool) -> Schedule:
    """A layer keeps the packed weights if it may; any other call packs them into its workspace."""
    if is_kept:
        return product._replace(packing=packing)
    return in_turn(packing.schedule, product).holding(packed=packing.buffer)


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
