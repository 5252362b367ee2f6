"""Which stream a call runs on, and who waits for whom. The host waits only for JAX."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from convws._cuda.arrays import GpuArray
from convws._cuda.runtime import LEGACY_STREAM, Gpu
from convws._cuda.tiles import SIMULATED


def read_stream(stream: Any) -> int | None:
    """The handle of a caller's stream."""
    if stream is None:
        return None
    if type(stream).__module__.endswith("cuda.simulator.api"):
        return LEGACY_STREAM
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        _, handle = protocol() if callable(protocol) else protocol
        return int(handle) or LEGACY_STREAM
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))  # PyTorch, CuPy
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(
            f"stream must be a Numba, CuPy or PyTorch stream, or an integer handle; got {stream!r}"
        )
    if handle < 0:
        raise ValueError(f"stream must be a handle >= 0, got {handle}")
    return operator.index(handle) or LEGACY_STREAM


def choose_stream(stream: Any, arrays: Sequence[GpuArray]) -> tuple[int, Any]:
    """The handle to run on, and an object that keeps it valid."""
    if (handle := read_stream(stream)) is not None:
        return handle, stream
    for array in arrays:
        if array.stream is not None:
            return array.stream, _stream_object(array.owner)
    return LEGACY_STREAM, None


def _stream_object(value: Any) -> Any:
    """What owns the stream that an array names. PyTorch never destroys its streams."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(value, cupy.ndarray):
        return cupy.cuda.get_current_stream()
    return getattr(value, "stream", None)  # Numba's arrays have one


def _await_producer(value: Any, stream: int) -> None:
    """Make an array ready for use on `stream`.

    An array that names no stream may still have work pending, which only its library knows.
    """
    if hasattr(value, "block_until_ready"):
        value.block_until_ready()
    elif hasattr(value, "__dlpack__") and not SIMULATED:
        value.__dlpack__(stream=stream)  # the protocol makes it ready for that stream


class StreamUsers:
    """One GPU's events, which are reused, and the arrays that its queued work still needs."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._lock = threading.RLock()
        self._spare_events: list[Any] = []
        self._held: list[tuple[Any, list[Any]]] = []

    @contextlib.contextmanager
    def using(
        self, arrays: Sequence[GpuArray], stream: int, is_captured: bool = False
    ) -> Iterator[None]:
        """Work queued on `stream` in this block may read and write `arrays`.

        It follows the work of every stream that they name, and those streams then follow it.
        So such an array is as safe to drop as after its own library's kernels. Others are held.

        A graph that is being captured may not meet anything outside it: that is left to the caller.
        """
        others = {array.stream for array in arrays if array.stream is not None} - {stream}
        unprotected = [array.owner for array in arrays if array.stream is None]
        if is_captured:
            others, unprotected = set(filter(self._gpu.is_capturing, others)), []
        elif self._held:
            self.release_finished()
        for owner in unprotected:
            _await_producer(owner, stream)
        for other in others:
            self.order(other, stream)
        try:
            yield
        finally:
            for other in others:
                self.order(stream, other)
            if unprotected:
                with self._lock:
                    self._held.append((self._mark(stream), unprotected))

    def release_finished(self) -> None:
        with self._lock:
            held, self._held = self._held, []
            for index, (event, _) in enumerate(held):
                # Asking only until the first no keeps a long queue cheap.
                if not self._gpu.has_happened(event):
                    self._held += held[index:]
                    break
                self._spare_events.append(event)

    def _mark(self, stream: int) -> Any:
        event = self._spare_events.pop() if self._spare_events else self._gpu.new_event()
        self._gpu.record(event, stream)
        return event

    def order(self, first: int, second: int) -> None:
        """Make later work on `second` follow all that is now queued on `first`."""
        with self._lock:
            event = self._mark(first)
            self._gpu.wait(event, second)
            self._spare_events.append(event)  # a wait is not affected by later records


stream_users = functools.cache(StreamUsers)
