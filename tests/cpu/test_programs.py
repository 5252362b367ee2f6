"""Programs nest: loops, tasks made of several launches, and parts that stop anywhere."""

from typing import NamedTuple

import numpy as np
import pytest

from convws._core.arrays import address, aligned_bytes
from convws._core.chain import MOST_VALUES, Instruction
from convws._core.geometry import Layout
from convws._core.plan import Buffer, PlanningError
from convws._cpu import program as programs
from convws._cpu.jit.compiler import kernel
from convws._cpu.jit.structs import table_at
from convws._cpu.launch import Launch
from convws._cpu.ops import elementwise
from convws._cpu.program import Program
from convws._cpu.schedule import Place, in_turn, single
from convws._cpu.scratch import Scratch


class SumJob(NamedTuple):
    terms: int


@kernel
def add_terms():
    def add_terms(job: SumJob, operands: int, index: int, slot: int) -> None:
        addresses = table_at(operands)
        for term in range(job.terms):
            table_at(addresses[1])[index] += table_at(addresses[2 + term])[index]

    return add_terms


def adding(result, *terms, tasks=4, **options):
    """`result[i] += term[i]` for each term, a task for each `i`."""
    job, operands = SumJob(len(terms)), (result, *terms)
    return single(Launch(add_terms(), job, operands, tasks, Scratch(2), 1e5 * tasks, **options))


def run(schedule, report=None, **arrays):
    Program(schedule).run({name: address(array) for name, array in arrays.items()}, report)


def test_a_launch_takes_any_number_of_operands():
    terms = {f"term {i}": np.arange(4) * i for i in range(40)}
    run(adding("y", *terms), y=(y := np.zeros(4, int)), **terms)
    assert y.tolist() == sum(terms.values()).tolist()


@pytest.mark.parametrize("part_cycles", [1, 1e5, 3e5, 1e6, 1e12])
def test_nested_loops_run_every_task_once_wherever_they_stop(part_cycles, monkeypatch):
    monkeypatch.setattr(programs, "PART_CYCLES", part_cycles)
    x, y, sums = np.arange(60).reshape(5, 3, 4), np.zeros((5, 3, 4), int), np.zeros((5, 4), int)
    row = in_turn(adding("y", "x"), adding("sums", "y", "x")).repeated(3, x=32, y=32)
    whole, reports = in_turn(row, adding("sums", "sums")).repeated(5, x=96, y=96, sums=32), []
    run(whole, lambda *report: reports.append(report), x=x, y=y, sums=sums)
    assert (y.tolist(), sums.tolist()) == (x.tolist(), (4 * x.sum(1)).tolist())
    assert reports == sorted(set(reports))
    assert reports[-1] == (140, 140)
    assert len(reports) >= (70 if part_cycles == 1 else 5)


@pytest.mark.parametrize("turns", [1, 3])
def test_only_a_loop_that_continues_moves_its_launchs_tasks_on(turns):
    x, y = np.arange(32).reshape(2, 16), np.zeros((2, 16), int)
    row = adding("y", "x", first_task=4).repeated(turns, continues=True)
    run(row.repeated(2, x=128, y=128), x=x, y=y)
    assert y.tolist() == (x * np.isin(range(16), range(4, 4 + 4 * turns))).tolist()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_chain_of_launches_is_one_threads_task(threads):
    """Each chain goes through its thread's own memory, and leaves that as it found it."""
    x, y, own = np.arange(4000), np.zeros(4000, int), np.zeros((threads, 4), int)
    chain = in_turn(adding("own", "x"), adding("y", "own", "own"), adding("own", "minus"))
    tiles = chain.as_step(is_task=True).repeated(1000, x=32, y=32, minus=32)
    reports = []
    run(tiles.shared(threads, own=32), lambda *at: reports.append(at), x=x, y=y, own=own, minus=-x)
    assert y.tolist() == (2 * x).tolist()
    assert not own.any()
    assert reports[-1] == (1000, 1000)


def test_every_threads_workspace_must_lie_in_the_buffers():
    scratch = Scratch(1)
    scratch.per_thread("block", 64, np.dtype("u1"))
    task = single(Launch(add_terms(), SumJob(0), ["y"], 1, scratch, 0)).as_step(is_task=True)
    task.repeated(4).shared(2).check(["y"], 64)
    with pytest.raises(PlanningError, match="workspace"):
        task.repeated(4).shared(2, workspace=64).check(["y"], 64)
    with pytest.raises(PlanningError, match="lacks"):
        task.bound(y=Place("z")).check(["y"], 64)


def test_a_chain_that_is_too_long_is_refused():
    x, steps = Layout(np.dtype("f"), (4,)), [Instruction("tanh")] * MOST_VALUES
    with pytest.raises(PlanningError, match="at most"):
        elementwise.schedule((9,), [x], steps, x, x.dtype, 2**20, 1)


@kernel
def note_slot():
    def note_slot(job: SumJob, operands: int, index: int, slot: int) -> None:
        table_at(table_at(operands)[1])[index] = slot

    return note_slot


@pytest.mark.parametrize(
    ("room", "pitch"), [(None, 64), (448, 64), (1024, 256), (1152, 256), (4352, 1344)]
)
def test_slots_spread_over_the_room_that_is_left(room, pitch):
    """The workspace begins with a held buffer and a shared one, of 128 bytes each."""
    held = Buffer("held", (128,), np.dtype("u1"))
    scratch, slots = Scratch(3, shared=held), np.zeros(10**6, int)
    scratch.per_thread("block", 64, held.dtype)
    launch = Launch(note_slot(), SumJob(0), ["y"], len(slots), scratch, 1e6)
    schedule = single(launch).holding(other=held)
    schedule = (
        schedule._replace(buffers=(Buffer("all", (room,), held.dtype),)).spread_out()
        if room
        else schedule
    )
    for _ in range(500):  # the caller takes the tasks of a thread that is late
        run(schedule, y=slots, workspace=aligned_bytes(4352))
        if slots.any():
            break
    assert set(np.unique(slots)) - {0} in ({pitch}, {2 * pitch}, {pitch, 2 * pitch})
