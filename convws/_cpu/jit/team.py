"""The package's own thread team. Publishing a job, working on it and waiting are one native call.

Numba's `parallel=True` aborts under concurrent callers or hangs after a fork, depending on the
threading layer that it finds. Here the caller runs tasks too and waits only for tasks that were
claimed, so a missing or sleeping worker costs speed and nothing else. A caller that finds the team
busy runs its job alone. When the call returns no task is running, whatever signal arrived.

Each thread gets a range of neighbouring tasks, so a task can prefetch what the next one reads, and
finds in its cache what the last layer wrote. A thread that runs out steals from another's end.

Inside a library that has OpenMP threads of its own, those can stand in for the workers.
"""

import contextlib
import ctypes
import functools
import os
import platform
import threading
from typing import Any, NamedTuple

from llvmlite import ir

from convws._core.loading import shielded
from convws._core.threads import MAX_THREADS, OpenMp, borrowed
from convws._cpu.jit.compiler import Body, Kernel, helper, intrinsic, kernel
from convws._cpu.jit.simd import call_external, cgutils, emits, types
from convws._cpu.jit.structs import call, word_pointer

# Byte offsets in the control block; what different threads write has a cache line of its own.
_OWNED = 0
_UNFINISHED = 128
_TASK, _JOB, _OPERANDS, _START, _SLOT_PITCH = 256, 264, 272, 280, 288
_PARALLEL, _JOIN, _WIDTH, _JOINED = 296, 304, 312, 320  # only for a team on OpenMP's threads
_SLOTS, _SLOT_BYTES = 384, 128
_RANGE, _ASLEEP, _LOCK = 0, 64, 72  # within a slot

# A range is one word: the job's thread limit, the end of its tasks, and the first unclaimed one.
_BITS = 26
MOST_TASKS = (1 << _BITS) - 1
# Waking a thread can take a millisecond, and may put it on the waker's core. So threads spin for
# some milliseconds while a job runs, and then for 0.5 ms, to catch the next call of a loop.
_MOST_ROUNDS, _IDLE_ROUNDS, _SPINS_PER_YIELD = 4096, 320, 64


class Work(NamedTuple):
    """Each task is the call `task(job, operands, index, slot * slot_pitch)`."""

    task: Kernel
    job: int
    operands: int
    slot_pitch: int


@intrinsic
def _read(typing: Any, address: Any) -> Any:
    signature = types.int64(types.int64)
    return emits(signature, lambda b, at: b.load_atomic(word_pointer(b, at), "seq_cst", 8))


@intrinsic(prefer_literal=True)
def _atomic(typing: Any, operation: Any, address: Any, value: Any) -> Any:
    """Apply "xchg" or "add", and return what was there before."""
    signature, name = types.int64(operation, types.int64, types.int64), operation.literal_value
    return emits(
        signature, lambda b, _, at, n: b.atomic_rmw(name, word_pointer(b, at), n, "seq_cst")
    )


@intrinsic
def _replace(typing: Any, address: Any, old: Any, new: Any) -> Any:
    def emit(builder: Any, address: Any, old: Any, new: Any) -> Any:
        outcome = builder.cmpxchg(word_pointer(builder, address), old, new, "seq_cst", "seq_cst")
        return builder.extract_value(outcome, 1)

    return emits(types.boolean(types.int64, types.int64, types.int64), emit)


@intrinsic
def _pause(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        machine = platform.machine().lower()
        if machine in ("x86_64", "amd64"):
            call_external(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif machine in ("aarch64", "arm64"):
            call_external(builder, "llvm.aarch64.hint", ir.VoidType(), ir.IntType(32)(1))

    return types.void(), generate


@intrinsic
def _yield_core(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        name = "SwitchToThread" if os.name == "nt" else "sched_yield"
        call_external(builder, name, ir.IntType(32))

    return types.void(), generate


@intrinsic(prefer_literal=True)
def _lock(typing: Any, action: Any, lock: Any) -> Any:
    """Acquire or release one of CPython's portable locks, which need no GIL."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, wait = builder.inttoptr(args[1], cgutils.voidptr_t), ir.IntType(32)(1)
        if action.literal_value == "acquire":
            call_external(builder, "PyThread_acquire_lock", wait.type, pointer, wait)
        else:
            call_external(builder, "PyThread_release_lock", ir.VoidType(), pointer)

    return types.void(action, types.int64), generate


@helper
def is_halted(halt: int) -> bool:
    """Whether the call was interrupted. A long task polls this, and if so returns early."""
    return bool(halt != 0 and _read(halt) != 0)


@helper
def _slot(team: int, slot: int) -> int:
    return team + _SLOTS + _SLOT_BYTES * slot


@helper
def _unpack(word: int) -> tuple[int, int, int]:
    return word >> 2 * _BITS, word >> _BITS & MOST_TASKS, word & MOST_TASKS


@helper
def _wake(team: int, slot: int) -> None:
    own = _slot(team, slot)
    if _read(own + _ASLEEP) and _atomic("xchg", own + _ASLEEP, 0):
        _lock("release", _read(own + _LOCK))


@helper
def _is_ready(team: int, slot: int) -> bool:
    """The caller, in slot 0, waits for the end of its job; a worker, for a task."""
    if slot == 0:
        return bool(_read(team + _UNFINISHED) == 0)
    _, stop, first = _unpack(_read(_slot(team, slot) + _RANGE))
    return first < stop


@helper
def _wait(team: int, slot: int) -> None:
    idle = 0
    for _ in range(_MOST_ROUNDS):
        for _ in range(_SPINS_PER_YIELD):
            if _is_ready(team, slot):
                return
            _pause()
        _yield_core()  # the thread that we wait for may need this core
        idle = 0 if _read(team + _UNFINISHED) else idle + 1
        if idle == _IDLE_ROUNDS:
            break
    own = _slot(team, slot)
    _atomic("xchg", own + _ASLEEP, 1)
    if not (_is_ready(team, slot) and _atomic("xchg", own + _ASLEEP, 0)):
        _lock("acquire", _read(own + _LOCK))


@helper
def _work(team: int, slot: int) -> None:
    owner, done = slot, 0
    while True:
        place = _slot(team, owner) + _RANGE
        word = _read(place)
        threads, stop, first = _unpack(word)
        if slot >= threads:  # this range belongs to a later job, which has no room for us
            break
        if first == stop:
            owner = (owner + 1) % threads
            if owner == slot:
                break
        # The job is read only after the claim: it cannot end before we count what we have done.
        elif _replace(place, word, word + 1 if owner == slot else word - (1 << _BITS)):
            index = _read(team + _START) + (first if owner == slot else stop - 1)
            own = slot * _read(team + _SLOT_PITCH)
            call(_read(team + _TASK), _read(team + _JOB), _read(team + _OPERANDS), index, own)
            done += 1
    if done and _atomic("add", team + _UNFINISHED, -done) == done and slot != 0:
        _wake(team, 0)


@kernel
def serve() -> Body:
    def serve(team: int, slot: int) -> None:
        while True:
            _wait(team, slot)
            _work(team, slot)

    return serve


@kernel
def _join() -> Body:
    def join(team: int) -> None:
        slot = _atomic("add", team + _JOINED, 1)
        if slot < MAX_THREADS:
            _work(team, slot)

    return join


@helper
def share(team: int, work: Work, start: int, stop: int, threads: int) -> None:
    """Run up to `MOST_TASKS` tasks, from `start` to `stop`, in slots below `threads`."""
    tasks = stop - start
    threads = min(threads, tasks)
    if threads < 2 or not _replace(team + _OWNED, 0, 1):
        for index in range(start, stop):
            call(work.task, work.job, work.operands, index, 0)
        return
    _atomic("xchg", team + _TASK, work.task)
    _atomic("xchg", team + _JOB, work.job)
    _atomic("xchg", team + _OPERANDS, work.operands)
    _atomic("xchg", team + _SLOT_PITCH, work.slot_pitch)
    _atomic("xchg", team + _START, start)
    _atomic("xchg", team + _UNFINISHED, tasks)
    for slot in range(threads):
        first, end = slot * tasks // threads, (slot + 1) * tasks // threads
        _atomic("xchg", _slot(team, slot) + _RANGE, (threads << _BITS | end) << _BITS | first)
    if _read(team + _PARALLEL):
        _atomic("xchg", team + _JOINED, 0)
        # Always all of its threads, since OpenMP would end those that a region leaves out.
        call(_read(team + _PARALLEL), _read(team + _JOIN), team, _read(team + _WIDTH), 0)
    else:
        for slot in range(1, threads):
            _wake(team, slot)
        _work(team, 0)
    while not _is_ready(team, 0):
        _wait(team, 0)
    _atomic("xchg", team + _OWNED, 0)


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_allocate = _python_api("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_new_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)


class _Team:
    """The control block and its workers. The block is never freed: they outlive this module."""

    def __init__(self) -> None:
        block = _allocate(1, _SLOTS + _SLOT_BYTES * (MAX_THREADS + 1))
        self.address: int = block + -block % _SLOT_BYTES
        self.size = 0

    def grow(self, threads: int) -> None:
        entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(int(serve()))
        for slot in range(self.size, threads):
            lock = _new_lock()
            _acquire(lock, 1)
            place = self.address + _SLOTS + _SLOT_BYTES * slot + _LOCK
            ctypes.c_int64.from_address(place).value = lock
            self.size = slot + 1
            if slot == 0:
                continue
            with contextlib.suppress(RuntimeError):  # no thread to be had: the caller does more
                threading.Thread(
                    target=entry, args=(self.address, slot), name=f"convws-{slot}", daemon=True
                ).start()


_team = _Team()


@functools.cache
def _openmp_team(openmp: OpenMp) -> _Team:
    team = _Team()
    for place, word in (
        (_PARALLEL, openmp.parallel),
        (_JOIN, int(_join())),
        (_WIDTH, openmp.threads),
    ):
        ctypes.c_int64.from_address(team.address + place).value = word
    return team


def team_of(threads: int) -> int:
    """The address of the control block, with workers started for `threads` slots."""
    if openmp := borrowed():
        return _openmp_team(openmp).address
    if threads > _team.size:
        shielded(lambda: _team.grow(threads))
    return _team.address


def _reset_in_child() -> None:
    global _team
    _team = _Team()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
