"""The native code that runs a schedule's steps, loops included, with no return to Python.

A schedule's tasks are numbered in the order in which one thread would run them, through every turn
of every loop. A call runs any range of those numbers, so Python can stop between any two tasks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from convws._core.plan import ALIGNMENT
from convws._cpu.jit import team
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.structs import call, stack_table, table_address, table_at


class Binding(NamedTuple):
    """Where an operand of a step lies, among the operands of the loop around it."""

    base: int  # the outer operand's index, or -1 if the offset is the address
    offset: int
    turn_pitch: int = 0
    thread_pitch: int = 0
    slots: int = 0  # of a ring, which wraps around after so many turns
    first_slot: int = 0


class NativeStep(NamedTuple):
    task: Kernel
    job: Any
    operands: Sequence[Binding]
    earlier: int  # the tasks of the steps before it, in one turn
    tasks: int
    is_loop: int  # so `task` is `run_loop`, and `job` is a `NativeLoop`
    threads: int
    first_turn: int  # in any turn outside these, its tasks are skipped
    stop_turn: int
    first_task: int = 0
    turn_tasks: int = 0  # how far `first_task` moves on with each turn
    slot_pitch: int = 1
    thread_slots: int = 0  # none in a loop, whose tasks are told the thread's number
    shared_bytes: int = 0  # before the first slot


class NativeLoop(NamedTuple):
    run: Kernel  # `run_loop`, which cannot name itself
    steps: Sequence[NativeStep]
    most_operands: int
    turn_tasks: int  # 0 if each turn is one task


class TaskRange(NamedTuple):
    team: int  # 0 to stay on this thread
    slot: int  # this thread's
    start: int
    stop: int


@helper
def _bind(step: NativeStep, outer: int, turn: int, slot: int, operands: int) -> None:
    for i in range(len(step.operands)):
        binding, address = step.operands[i], 0
        if binding.base < 0:
            address = binding.offset
        elif table_at(outer)[binding.base]:  # an operand that is absent stays so
            address = table_at(outer)[binding.base] + binding.offset
            moves = (turn + binding.first_slot) % binding.slots if binding.slots else turn
            address += moves * binding.turn_pitch + slot * binding.thread_pitch
        table_at(operands)[i] = address


@helper
def _launch(step: NativeStep, operands: int, first: int, part: TaskRange) -> None:
    """A launch's first operand is the workspace, and its last is the end of that, if known."""
    threads, pitch = step.threads if part.team else 1, step.slot_pitch
    workspace, end = table_at(operands)[0], table_at(operands)[len(step.operands) - 1]
    if step.thread_slots > 1 and end:
        pitch = (end - workspace - step.shared_bytes) // step.thread_slots & -ALIGNMENT
    work = team.Work(step.task, step.job, operands, pitch)
    for start in range(part.start, part.stop, team.MOST_TASKS):
        stop = min(part.stop, start + team.MOST_TASKS)
        team.share(part.team, work, first + start, first + stop, threads)


@kernel
def run_loop() -> Body:
    def run_loop(loop: NativeLoop, outer: int, part: TaskRange) -> None:
        operands, each = table_address(stack_table(loop.most_operands)), max(loop.turn_tasks, 1)
        for turn in range(part.start // each, (part.stop + each - 1) // each):
            for i in range(len(loop.steps)):
                step = loop.steps[i]
                start, stop = 0, step.tasks
                if loop.turn_tasks:
                    earlier = turn * loop.turn_tasks + step.earlier
                    start, stop = max(part.start - earlier, 0), min(part.stop - earlier, stop)
                if start >= stop or not step.first_turn <= turn < step.stop_turn:
                    continue
                _bind(step, outer, turn, part.slot, operands)
                own = TaskRange(part.team, 0, start, stop)
                if step.is_loop:
                    call(step.task, step.job, operands, own)
                else:
                    _launch(step, operands, step.first_task + turn * step.turn_tasks, own)

    return run_loop


@kernel
def run_loop_task() -> Body:
    """A loop whose tasks are shared among threads is a launch of this kernel."""

    def run_loop_task(loop: NativeLoop, operands: int, index: int, slot: int) -> None:
        call(loop.run, loop, operands, TaskRange(0, slot, index, index + 1))

    return run_loop_task
