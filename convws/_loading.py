"""Late imports and compilation, kept safe from `fork`.

A child forked while another thread imports or compiles would inherit that thread's locks, held for
ever. So both happen under one lock, which `fork` waits for.
"""

import importlib
import os
import sys
import threading
from typing import Any

loading = threading.RLock()
_held_over_fork: list[Any] = []


def load(module: str) -> Any:
    """Import a module that needs Numba, which `import convws` should not wait for."""
    with loading:
        return importlib.import_module(module)


def _before_fork() -> None:
    loading.acquire()
    _held_over_fork.append(loading)
    # The host program may be compiling something of its own.
    compiler = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    if compiler is not None:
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
