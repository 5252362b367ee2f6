"""What a CPU algorithm hands back: its buffers, its cost, and the steps that run it.

A schedule is data. Each step is an action, and a binding of the action's operands to places in the
schedule's own. So a schedule can be checked against its buffers and counted before anything runs,
and larger ones are made by renaming operands, joining and repeating.
"""

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from convws._core.arrays import Array
from convws._core.geometry import Problem, ceil_div, round_up
from convws._core.plan import ALIGNMENT, Buffer, PlanningError, total_bytes
from convws._cpu import machine
from convws._cpu.launch import Launch

_TURN_CYCLES = 300  # to bind a loop's operands and start its launches
_OPTIONAL = {None, "bias", "halt", "phase", "workspace end"}  # operands that may be absent


class Place(NamedTuple):
    """`offset` bytes into a named operand, or into a constant array that the schedule owns."""

    base: str | Array
    offset: int = 0


class Step(NamedTuple):
    action: "Launch | Loop"
    bindings: Mapping[str, Place]  # a bias that is not bound, or not given, stands for zeros
    turns: range | None = None  # those of its loop in which it runs, if not all


@dataclass(eq=False)
class Loop:
    """Steps that run in order, `turns` times. Each turn moves operands on by their `turn_pitches`.

    If it `is_task`, a whole turn is one task, which runs on one thread. With several `threads`, its
    tasks must be independent: they are shared out, and each thread finds operands moved on by their
    `thread_pitches`. If it `continues`, its first launch's tasks go on from those of the last turn.
    An operand in `rings` wraps around: it has a number of slots, and the slot of the first turn.
    """

    steps: Sequence[Step]
    turns: int = 1
    turn_pitches: Mapping[str, int] = field(default_factory=dict)
    continues: bool = False
    is_task: bool = False
    threads: int = 1
    thread_pitches: Mapping[str, int] = field(default_factory=dict)
    rings: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        actions = [step.action for step in self.steps]
        bases = (place.base for step in self.steps for place in step.bindings.values())
        self.operands = tuple(dict.fromkeys(base for base in bases if isinstance(base, str)))
        self.earlier_tasks = [0, *itertools.accumulate(action.tasks for action in actions)]
        self.earlier_waits = [0, *itertools.accumulate(action.wait for action in actions)]
        self.tasks: int = self.turns * (1 if self.is_task else self.earlier_tasks[-1])
        self.wait: float = self.turns * self.earlier_waits[-1] / self.threads
        self.most_threads: int = max([self.threads, *(action.most_threads for action in actions)])


@dataclass(frozen=True, eq=False)
class Packing:
    """How to prepare weights: the launches read operand "w" and write operand "packed"."""

    buffer: Buffer
    schedule: "Schedule"
    choices: Hashable = None  # what its algorithm needs to arrive at this form for another size

    @functools.cached_property
    def form(self) -> str:
        """A key for the packed bytes: equal forms of one array of weights are interchangeable.

        It spells out all that the kernels are told, so no setting can be left out of it. A string
        keeps its hash, which a layer needs on every call.
        """
        launches = [
            (launch.task, launch.job, launch.tasks, bindings)
            for launch, bindings, _ in cast(Sequence[tuple[Launch, Any, Any]], self.schedule.steps)
        ]
        return repr((self.buffer.nbytes, launches))


class Schedule(NamedTuple):
    steps: tuple[Step, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    cycles: float = 0  # estimated, of the busiest thread
    batch_tile: int = 1
    packing: Packing | None = None  # a layer's, whose result is operand "packed"

    @property
    def nbytes(self) -> int:
        return total_bytes(self.buffers)

    def operands(self) -> set[str]:
        bases = (place.base for step in self.steps for place in step.bindings.values())
        return {base for base in bases if isinstance(base, str)}

    def bound(self, **places: Place | str | None) -> "Schedule":
        """Return the schedule with these of its operands found elsewhere, or left out if None."""
        moved = {old: Place(new) if isinstance(new, str) else new for old, new in places.items()}

        def rebind(bindings: Mapping[str, Place]) -> Iterator[tuple[str, Place]]:
            for name, place in bindings.items():
                if not isinstance(base := place.base, str) or base not in moved:
                    yield name, place
                elif new := moved[base]:
                    yield name, Place(new.base, new.offset + place.offset) if place.offset else new

        steps = tuple(Step(action, dict(rebind(old)), turns) for action, old, turns in self.steps)
        packing = self.packing
        if packing and (w := moved.get("w")):
            packing = Packing(packing.buffer, packing.schedule.bound(w=w), packing.choices)
        return self._replace(steps=steps, packing=packing)

    def at_output(self, offset: int) -> "Schedule":
        """Return the schedule for the part of the result, and of any residual, at this offset."""
        return self.bound(y=Place("y", offset), residual=Place("residual", offset))

    def holding(self, **buffers: Buffer) -> "Schedule":
        """Return the schedule with these of its operands at the start of its own workspace."""
        held, places = tuple(buffers.values()), {}
        for index, name in enumerate([*buffers, "workspace"]):
            places[name] = Place("workspace", total_bytes(held[:index]))
        held = tuple(buffer for buffer in held if buffer.nbytes)
        return self.bound(**places)._replace(buffers=held + self.buffers)

    def spread_out(self) -> "Schedule":
        """Return the schedule with the slots of each launch as far apart as its buffers allow."""
        return self.bound(**{"workspace end": Place("workspace", self.nbytes)})

    def _inside(self, loop: Loop, cycles: float) -> "Schedule":
        step = Step(loop, {name: Place(name) for name in loop.operands})
        return self._replace(steps=(step,), cycles=cycles)

    def repeated(self, turns: int, continues: Any = False, **pitches: int) -> "Schedule":
        """Return a loop, each turn of which moves these operands on by so many bytes."""
        if turns == 1:
            return self
        loop = Loop(self.steps, turns, pitches, continues)
        return self._inside(loop, turns * (self.cycles + _TURN_CYCLES))

    def only_in(self, turns: range) -> "Schedule":
        """Return steps that run in just these turns of the loop that they become part of."""
        return self._replace(steps=tuple(step._replace(turns=turns) for step in self.steps))

    def rolled(
        self, turns: int, pitches: Mapping[str, int], rings: Mapping[str, tuple[int, int]]
    ) -> "Schedule":
        """Return a loop in which some operands move on, and some go round in `rings`."""
        return self._inside(Loop(self.steps, turns, pitches, rings=rings), turns * self.cycles)

    def as_step(self, is_task: bool = False) -> "Schedule":
        """Return the schedule as one step, which is cheap to bind again. It may be one task too."""
        return self._inside(Loop(self.steps, is_task=is_task), self.cycles)

    def shared(self, threads: int, **pitches: int) -> "Schedule":
        """Give independent tasks to several threads, whose own operands lie so many bytes apart."""
        loop = Loop(self.steps, threads=threads, thread_pitches=pitches)
        return self._inside(loop, busiest(self.cycles, loop.tasks, threads))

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


def _check(steps: Sequence[Step], room: Mapping[str, float]) -> None:
    """`room` has the bytes from each operand's address to its end, where that is known."""
    for action, bindings, _ in steps:
        inner = {
            name: (room[base] if isinstance(base, str) else base.nbytes) - offset
            for name, (base, offset) in bindings.items()
            if not isinstance(base, str) or base in room
        }
        if not isinstance(action, Launch):
            own = {name: (action.threads - 1) * n for name, n in action.thread_pitches.items()}
            _check(action.steps, {name: n - own.get(name, 0) for name, n in inner.items()})
            continue
        name, nbytes = action.task.name, action.scratch.nbytes
        if missing := {*action.operands} - _OPTIONAL - inner.keys():
            raise PlanningError(f"{name} reads {missing}, which its schedule lacks")
        if action.threads < 1:
            raise PlanningError(f"{name} has no thread")
        if nbytes > inner["workspace"] or bindings["workspace"].offset % ALIGNMENT:
            raise PlanningError(f"the {nbytes} bytes of {name} do not lie in its workspace")


def busiest(cycles: float, tasks: int, threads: int, largest: float = 1) -> float:
    """Return the share of some tasks that falls to the thread that gets the most.

    Threads never run quite in step, so part of a task is lost at the end however they divide.
    Short last blocks make the other tasks larger than the mean, by the factor `largest`.
    """
    uneven = tasks / threads + largest - 1
    turns = max(ceil_div(tasks, threads), (tasks + 0.3 * (threads - 1)) / threads, uneven)
    return cycles * min(turns, tasks) / max(tasks, 1)


def single(launch: Launch, batch_tile: int = 1) -> Schedule:
    """Return the schedule of one launch, whose operands are the schedule's own."""
    step = Step(launch, {name: Place(name) for name in launch.operands if name})
    cycles = busiest(launch.cycles, launch.tasks, max(launch.threads, 1))
    return Schedule((step,), launch.scratch.buffers, cycles, batch_tile)


def in_turn(*schedules: Schedule) -> Schedule:
    """Join schedules to run one after another in one scratch. The last gives the batch tile."""
    if len(schedules) == 1:
        return schedules[0]
    packings = [each.packing for each in schedules if each.packing]
    if any(other.form != packings[0].form for other in packings[1:]):
        raise PlanningError("one schedule wants its weights in several forms")
    return Schedule(
        steps=tuple(step for each in schedules for step in each.steps),
        buffers=max((each.buffers for each in schedules), key=total_bytes, default=()),
        cycles=sum(each.cycles for each in schedules),
        batch_tile=schedules[-1].batch_tile if schedules else 1,
        packing=next(iter(packings), None),
    )


def beside_packed(problem: Problem, nbytes: int, budget: float) -> float:
    """Return what is left of a budget, perhaps nothing, beside packed weights of this size."""
    return budget if problem.keeps(nbytes) else max(budget - round_up(nbytes, ALIGNMENT), 0)


def with_packing(packing: Packing, product: Schedule, is_kept: bool) -> Schedule:
    """A layer keeps the packed weights if it may; any other call packs them into its workspace."""
    if is_kept:
        return product._replace(packing=packing)
    return in_turn(packing.schedule, product).holding(packed=packing.buffer)


def covers_all(problem: Problem) -> None:
    """The `unsupported_reason` of a general algorithm."""


def no_bounds(problem: Problem) -> tuple[float, float]:
    """The `lower_bounds` of an algorithm that is always worth planning."""
    return 0, 0


def direct_cycles(problem: Problem) -> float:
    """Return the least time for the plain multiply-adds of a problem."""
    geometry, current = problem.geometry, machine.current
    products = geometry.batch * geometry.positions * math.prod(geometry.weight_shape)
    return products / current.lanes(problem.dtype) * current.costs.fma


def array_cycles(problem: Problem, input_passes: float = 1, output_passes: float = 1) -> float:
    """Estimate the wait for the input and the output, whose lines may each be met several times."""
    geometry, current = problem.geometry, machine.current
    x_bytes = math.prod(geometry.input_shape) * problem.x.dtype.itemsize
    y_bytes = math.prod(geometry.output_shape) * problem.y.dtype.itemsize
    far = input_passes * x_bytes + output_passes * y_bytes
    return current.costs.array_byte * far * current.far_share((x_bytes + y_bytes) / 2)


def cold_cycles(problem: Problem, weight_bytes: float) -> float:
    """Estimate a thread's wait for weights that are in no cache when the call begins."""
    if not problem.is_cold:
        return 0
    current = machine.current
    return current.costs.cold_byte * weight_bytes / current.nominal_threads


def input_misses_l3(problem: Problem) -> bool:
    return machine.current.misses_l3(problem.geometry.input_shape, problem.x.dtype)


def is_far(problem: Problem) -> bool:
    """Whether the arrays are too large for the L2 of a few cores, and so worth fetching ahead."""
    geometry = problem.geometry
    elements = math.prod(geometry.input_shape) + math.prod(geometry.output_shape)
    return elements * problem.dtype.itemsize > 4 * machine.current.l2_bytes
