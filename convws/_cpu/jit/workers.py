"""Other processes that compile some of the kernels, since Numba uses only one core.

A worker is sent the name of a kernel, and sends back its object code. Whatever one fails to
deliver is left to the caller, which then meets any error itself.
"""

import _thread
import contextlib
import functools
import importlib
import os
import pickle
import queue
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from convws._core.loading import shielded

Result = tuple[Any, bytes | None]  # a kernel, and its code unless it has yet to be compiled
# In a frozen or embedding program, the executable is that program.
_IS_PYTHON = os.path.basename(sys.executable or "").lower().startswith("python")
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def _send(file: Any, message: object) -> None:
    pickle.dump(message, file)
    file.flush()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that is printed can pass for an answer
    importlib.import_module("convws._cpu.jit.codegen")
    _send(answers, None)
    while True:  # until the pipe is closed
        module, name, constants = pickle.load(sys.stdin.buffer)
        kernel = getattr(importlib.import_module(module), name)(*constants)
        _send(answers, (kernel.symbol, kernel.compile()))


class _Workers:
    def __init__(self) -> None:
        self._processes: list[Any] = []
        self._claimed: set[Any] = set()
        self._done: queue.SimpleQueue[Result] = queue.SimpleQueue()

    def start(self, take: Callable[[], Any]) -> None:
        command = [sys.executable, "-BP", "-c", _START, *map(str, sys.path)]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._processes.append(subprocess.Popen(command, **pipes, stderr=subprocess.DEVNULL))
        _thread.start_new_thread(self._feed, (self._processes[-1], take))

    def _feed(self, process: Any, take: Callable[[], Any]) -> None:
        with contextlib.suppress(Exception):  # it failed or was ended, or no kernel is left
            pickle.load(process.stdout)
            while True:
                kernel, code = take(), None
                self._claimed.add(kernel)
                try:
                    factory = kernel.factory
                    _send(process.stdin, (factory.__module__, factory.__name__, kernel.constants))
                    symbol, answer = pickle.load(process.stdout)
                    code = answer if symbol == kernel.symbol else None  # else its source changed
                finally:
                    self._done.put((kernel, code))

    def result(self, wait: bool) -> Result | None:
        if not self._claimed or (self._done.empty() and not wait):
            return None
        kernel, code = self._done.get()
        self._claimed.remove(kernel)
        return kernel, code

    def stop(self) -> None:
        for process in self._processes:
            with contextlib.suppress(OSError), process:
                process.kill()


def _next(pending: deque[Any]) -> Result | None:
    with contextlib.suppress(IndexError):  # a worker may take the last at any moment
        return pending.popleft(), None
    return None


def compile_together(kernels: Sequence[Any], count: int) -> None:
    """Install kernels, with the help of so many workers."""
    # The largest have the fewest constants. Neighbours share helpers, so take from both ends.
    own = (each for each in kernels if each.factory.__module__.startswith("convws."))
    pending = deque(sorted(own, key=lambda each: (len(each.constants), each.name)))
    workers = _Workers()
    try:
        with contextlib.suppress(OSError, RuntimeError):  # no process or thread to be had
            for i in range(count if _IS_PYTHON else 0):
                take = pending.popleft if i % 2 else pending.pop
                shielded(functools.partial(workers.start, take))
        while taken := workers.result(wait=False) or _next(pending) or workers.result(wait=True):
            kernel, code = taken
            shielded(functools.partial(kernel.install, code))
    finally:
        shielded(workers.stop)
