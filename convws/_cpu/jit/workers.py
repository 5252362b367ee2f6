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
from collections.abc import Sequence
from typing import Any

from convws._core.loading import shielded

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


def _feed(
    worker: Any, pending: deque[Any], claimed: set[Any], done: queue.SimpleQueue[Any]
) -> None:
    with contextlib.suppress(Exception):  # it failed or was ended, or no kernel is left
        pickle.load(worker.stdout)
        while True:
            kernel, code = pending.popleft(), None
            claimed.add(kernel)
            try:
                factory = kernel.factory
                _send(worker.stdin, (factory.__module__, factory.__name__, kernel.constants))
                symbol, answer = pickle.load(worker.stdout)
                code = answer if symbol == kernel.symbol else None  # the source may have changed
            finally:
                done.put((kernel, code))


def _stop(workers: Sequence[Any]) -> None:
    for worker in workers:
        with contextlib.suppress(OSError), worker:
            worker.kill()


def compile_together(kernels: Sequence[Any], count: int) -> None:
    """Install kernels, with the help of so many workers."""
    # Those with the fewest constants are the largest, so they go first.
    own = (each for each in kernels if each.factory.__module__.startswith("convws."))
    pending = deque(sorted(own, key=lambda each: (len(each.constants), each.name)))
    claimed, done, workers = set[Any](), queue.SimpleQueue[Any](), list[Any]()

    def start() -> None:
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers.append(subprocess.Popen(command, **pipes, stderr=subprocess.DEVNULL))
        _thread.start_new_thread(_feed, (workers[-1], pending, claimed, done))

    try:
        with contextlib.suppress(OSError, RuntimeError):  # no process or thread to be had
            # A frozen program's executable is that program, and not Python.
            for _ in range(count if sys.executable and not hasattr(sys, "frozen") else 0):
                shielded(start)
        while pending or claimed:
            try:
                kernel, code = pending.popleft(), None
            except IndexError:
                kernel, code = done.get() if claimed else (kernels[0], None)
                claimed.discard(kernel)
            shielded(functools.partial(kernel.install, code))
    finally:
        shielded(lambda: _stop(workers))
