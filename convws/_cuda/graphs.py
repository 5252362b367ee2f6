"""Keeping the memory of a captured CUDA graph until the driver has destroyed the graph.

The graph owns a "user object", whose destructor the driver calls when the graph, its copies and its
executables are all gone and their last launch has finished.
"""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Iterable, Iterator
from ctypes import PYFUNCTYPE, c_int, c_void_p
from typing import Any

from convws._core.geometry import round_up
from convws._cuda.arrays import is_tensor
from convws._cuda.runtime import Gpu
from convws._cuda.schedule import ALIGNMENT
from convws._memory.ledger import PoolLedger

# The destructor runs on a thread of the driver, perhaps while Python exits, so it must not need the
# GIL. It is the C function that releases a lock, and the host polls that lock.
_new_lock = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, c_void_p).value


class CapturedGraph:
    """What one capture's kernels read and write. Its pools take the memory back when this goes."""

    def __init__(self, gpu: Gpu, handle: Any) -> None:
        self._gpu, self._ticket = gpu, weakref.ref(self)
        self._kept: list[Any] = []
        self._calls = threading.RLock()
        # For each pool, the event that follows the last captured call that used it.
        self._events: weakref.WeakKeyDictionary[PoolLedger, Any] = weakref.WeakKeyDictionary()
        self._alive = _new_lock()
        _acquire(self._alive, False)
        gpu.call_when_destroyed(handle, _RELEASE, self._alive)

    def keep(self, arrays: Iterable[Any]) -> None:
        """Tensors are left to PyTorch, whose allocator reuses their memory within a graph."""
        self._kept += [array for array in arrays if not is_tensor(array)]

    @contextlib.contextmanager
    def workspace(self, ledger: PoolLedger, nbytes: int, stream: int) -> Iterator[int]:
        """Yield the address of scratch for one call. The graph's calls take turns in it."""
        if not nbytes:
            yield 0
            return
        with self._calls:
            block, start, _ = ledger.take_for_graph(self._ticket, round_up(nbytes, ALIGNMENT))
            self._kept.append(block)
            block.memory.fence.drain()  # a replay cannot wait for work outside its graph
            if (event := self._events.get(ledger)) is None:
                event = self._gpu.new_event()
            else:
                self._gpu.wait(event, stream)
            try:
                yield block.address + start
            finally:
                self._gpu.record(event, stream)
                self._events[ledger] = event


_graphs: dict[int, CapturedGraph] = {}  # by the id of the capture, which is never used again
_registering = threading.RLock()


def graph_of(gpu: Gpu, stream: int) -> CapturedGraph:
    """Return the graph that `stream` is being captured into."""
    release_destroyed()
    capture, handle = gpu.capture_of(stream)
    with _registering:
        if capture not in _graphs:
            _graphs[capture] = CapturedGraph(gpu, handle)
        return _graphs[capture]


def release_destroyed() -> None:
    for capture, graph in list(_graphs.items()):
        if _acquire(graph._alive, False):
            del _graphs[capture]
            # Another thread may be about to poll this lock, but then it holds the graph.
            weakref.finalize(graph, _free_lock, graph._alive).atexit = False


def refuse_capture(gpu: Gpu, stream: int, what: str, advice: str) -> None:
    if gpu.is_capturing(stream):
        raise ValueError(
            f"{what} waits for the GPU, so it cannot be captured in a CUDA graph; {advice}"
        )
