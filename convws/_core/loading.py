"""Late imports and compilation, kept safe from Ctrl-C and from `fork`.

An import that Ctrl-C cuts short leaves NumPy or Numba broken for good, and the compiler swallows
interrupts in its finalizers. Only the main thread receives them, so it hands such work to another
thread and waits. That wait can be interrupted; the work then ends by itself.

A child forked while another thread imports or compiles would inherit that thread's locks, held for
ever. So both happen under one lock, which `fork` waits for.
"""

import _imp
import _thread
import atexit
import contextlib
import functools
import importlib
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")

_loading = threading.RLock()
_loaded: dict[str, Any] = {}
_held_over_fork: list[Any] = []


@contextlib.contextmanager
def _without_import_lock() -> Iterator[None]:
    """For any wait for `_loading`, whose holder may be importing.

    Ctrl-C during any import can leave Python's own import lock with the main thread. That thread
    never notices, since the lock is reentrant, but every other one's next import waits for ever.
    Only a caller inside an import hook holds it by right, and gets it back.
    """
    released = 0
    with contextlib.suppress(RuntimeError):  # this thread does not hold it
        while True:
            _imp.release_lock()
            released += 1
    try:
        yield
    finally:
        for frame, _ in traceback.walk_stack(None) if released else ():
            if released and frame.f_code.co_name == "_find_spec":
                _imp.acquire_lock()
                released -= 1


@_without_import_lock()
def shielded(work: Callable[[], Result]) -> Result:
    """Return `work()`, which neither an interrupt nor a fork can leave half done."""

    def locked() -> Result:
        with _loading:
            return work()

    def report() -> None:
        try:
            outcomes.put((locked(), None))
        except BaseException as error:
            outcomes.put((None, error))

    compiler = _compiler_lock()
    is_compiling = compiler is not None and compiler.is_locked()  # the other thread would need it
    if _thread.get_ident() != threading.main_thread().ident or is_compiling:
        return locked()
    # Both of these are one step in C, whereas `Thread.start` and `Event.wait` can be torn.
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    try:
        _thread.start_new_thread(report, ())
    except RuntimeError:  # the interpreter is exiting, or has no thread to give
        return locked()
    result, error = outcomes.get()
    if error:
        raise error
    return result  # type: ignore[no-any-return]


def late(importer: Callable[[], Result]) -> Callable[[], Result]:
    """Mark a function that imports what `import convws` should not wait for, such as Numba."""
    return functools.cache(lambda: shielded(importer))


class LateModule:
    """Stands for a module that is imported when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self._name, self._module = name, late(lambda: importlib.import_module(name))

    def __repr__(self) -> str:
        return self._name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # inspecting it is no reason to import
            raise AttributeError(name)
        setattr(self, name, value := getattr(self._module(), name))
        return value


def load(module: str) -> Any:
    """Import an optional package when it is first needed."""
    if module not in _loaded or sys.modules.get(module) is not _loaded[module]:
        _loaded[module] = shielded(lambda: importlib.import_module(module))
    return _loaded[module]


def _compiler_lock() -> Any:
    return getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)


@atexit.register
def _wait_for_abandoned_work() -> None:
    """LLVM must not be running while the interpreter takes it apart."""
    with _without_import_lock(), _loading:
        pass


@_without_import_lock()
def _before_fork() -> None:
    _loading.acquire()
    _held_over_fork.append(_loading)
    # The host program may be compiling something of its own.
    if (compiler := _compiler_lock()) is not None:
        compiler.acquire()
        _held_over_fork.append(compiler)


def _after_fork() -> None:
    held = _held_over_fork[::-1]
    _held_over_fork.clear()
    for lock in held:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

# The package imports this module first. NumPy imports `ma` only when it is first named.
load("numpy.ma")
