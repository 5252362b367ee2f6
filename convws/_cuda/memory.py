"""The pool's blocks and leases on a GPU.

A lease ends when its last kernel is queued, not when that has run. So each block has one event,
which follows all the work of its past leases, and which a new lease's stream waits for. Waiting
even on the same stream costs little, and is right when a handle is recycled or per-thread.

A block also remembers which program used it last, so that a repeat may find its tables there.
"""

import contextlib
import os
import threading
import weakref
from typing import Any, Self

import numpy as np

from convws._core.geometry import DType, Layout, Shape, round_up
from convws._cuda import devices, graphs
from convws._cuda.arrays import GpuArray, read_array
from convws._cuda.ordering import stream_users
from convws._cuda.results import as_result
from convws._cuda.runtime import LEGACY_STREAM, Gpu
from convws._cuda.schedule import ALIGNMENT
from convws._memory.blocks import Allocator, Block, is_on_gpu
from convws._memory.leases import Lease
from convws._memory.ledger import PoolLedger, Ticket
from convws._memory.segments import align_down

_BYTE = np.dtype(np.uint8)


class _Fence:
    """A buffer, and the event that follows all the work that leases have queued on it."""

    def __init__(self, gpu: Gpu, buffer: GpuArray, is_private: bool) -> None:
        self.gpu = gpu
        self._is_private = is_private  # whether only leases write to the buffer
        self._last_use: object = None
        self._buffer: Any = buffer.owner
        self._event = gpu.new_event()
        self._open: dict[Ticket, int] = {}  # each open lease's stream
        self._lock = threading.RLock()
        self._process = os.getpid()
        if buffer.stream is not None and not gpu.is_capturing(buffer.stream):
            gpu.record(self._event, buffer.stream)

    def enter(self, ticket: Ticket, stream: int) -> object:
        """Return the `use` of the lease that left last, if no other has entered since."""
        with self._lock:
            last_use = self._catch_up()
            self.gpu.wait(self._event, stream)
            self._open[ticket] = stream
        return last_use if self._is_private else None

    def drain(self) -> None:
        """Wait on the host for the work of past leases, and forget what they left."""
        with self._lock:
            self._catch_up()
            self.gpu.wait_on_host(self._event)

    def _catch_up(self) -> object:
        """Make the event follow abandoned leases too. Return the last use, and forget it."""
        last_use, self._last_use = self._last_use, None
        for abandoned in [other for other in self._open if other() is None]:
            self.leave(abandoned)
        return last_use

    def leave(self, ticket: Ticket, use: object = None) -> None:
        with self._lock:
            if (stream := self._open.get(ticket)) is not None:
                self.gpu.wait(self._event, stream)  # another lease may have left meanwhile
                self.gpu.record(self._event, stream)
                del self._open[ticket]
                self._last_use = use

    def free(self) -> None:
        if os.getpid() != self._process:  # CUDA does not survive a fork
            return
        with self.gpu:
            for ticket in list(self._open):
                self.leave(ticket)
            # A caching allocator could hand the memory on at once.
            self.gpu.wait_on_host(self._event)
            self._buffer = None
            self.gpu.free_dropped()


class _Memory:
    """What a block and its arrays share. When the last of them goes, the buffer is freed."""

    def __init__(self, fence: _Fence) -> None:
        self.fence = fence
        weakref.finalize(self, fence.free).atexit = False


class DeviceLease(Lease):
    """A lease whose memory is ready for work on `stream`, and on no other. Its GPU is current."""

    __slots__ = ("_fences", "_stream", "_use")

    def __init__(self, ledger: PoolLedger, stream: int) -> None:
        super().__init__(ledger)
        self._stream = stream
        self._fences: list[_Fence] = []
        self._use: object = None

    def __enter__(self) -> Self:
        graphs.release_destroyed()
        return super().__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # If this fails the lease stays open, and the fence catches up once it is collected.
        for fence in self._fences:
            fence.leave(self._ticket, None if kind else self._use)
        self._fences = []
        super().__exit__(kind, error, traceback)

    def workspace(self, nbytes: int, program: object = None) -> tuple[int, bool]:
        """Take `nbytes`. Return their address, and whether they hold what `program` left there."""
        _, address, last_use = self._take(nbytes)
        self._use = program, address
        return address, last_use == self._use

    def _take(self, nbytes: int) -> tuple[_Memory | None, int, object]:
        if not nbytes:
            return None, 0, None
        block, start, _ = self._ledger.take(self._ticket, round_up(nbytes, ALIGNMENT))
        fence = block.memory.fence
        self._fences.append(fence)
        return block.memory, block.address + start, fence.enter(self._ticket, self._stream)


class _UserLease(DeviceLease):
    __slots__ = ("_ordinal",)

    def __init__(self, ledger: PoolLedger, ordinal: int) -> None:
        super().__init__(ledger, LEGACY_STREAM)
        self._ordinal = ordinal

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with self._fences[0].gpu if self._fences else contextlib.nullcontext():
            super().__exit__(kind, error, traceback)

    def _new_array(self, shape: Shape, dtype: DType, nbytes: int) -> Any:
        gpu = devices.get_gpu(self._ordinal)
        with gpu:
            memory, address, _ = self._take(nbytes)
            return as_result(gpu, gpu.view(address, shape, dtype, memory, self._stream))


class DeviceSource:
    """Where a pool on one GPU gets its blocks. Making one does not touch the GPU."""

    alignment = ALIGNMENT

    def __init__(self, ordinal: int, allocator: Allocator | None) -> None:
        self.device = f"cuda:{ordinal}"
        self._ordinal, self._allocator = ordinal, allocator
        self._gpu: Gpu | None = None

    def allocate(self, nbytes: int) -> Block:
        gpu = self._gpu = devices.get_gpu(self._ordinal)
        requested = nbytes + ALIGNMENT
        name = f"the result of allocator({requested})"
        with gpu:
            stream_users(gpu).release_finished()
            if self._allocator is None:
                buffer = _read_buffer(name, gpu.allocate((requested,), _BYTE))
            else:
                buffer = _read_buffer(name, self._allocator(requested))
            if (size := buffer.nbytes) < requested:
                raise ValueError(f"{name} must have at least {requested} bytes, got {size}")
            if (found := gpu.locate(buffer.address)) != self._ordinal:
                raise ValueError(f"{name} must be on {self.device}, got memory on cuda:{found}")
            return _aligned_block(gpu, buffer, nbytes, is_private=True)

    @staticmethod
    def borrow_block(buffer: Any) -> tuple[str, Block]:
        """Return the device of a caller's array, and a block of its aligned part."""
        buffer = _read_buffer("buffer", buffer)
        gpu = devices.gpu_of(buffer)
        with gpu:
            block = _aligned_block(gpu, buffer, buffer.nbytes, is_private=False)
        return f"cuda:{gpu.ordinal}", block

    def lease(self, ledger: PoolLedger) -> Lease:
        return _UserLease(ledger, self._ordinal)

    def trim(self, ledger: PoolLedger) -> None:
        graphs.release_destroyed()
        ledger.trim()
        if self._gpu is not None:
            with self._gpu:
                stream_users(self._gpu).release_finished()
                self._gpu.free_dropped()


def _read_buffer(name: str, value: Any) -> GpuArray:
    if not is_on_gpu(value):
        raise TypeError(f"{name} must be a device array, got {type(value).__name__}")
    buffer = read_array(name, value)
    if buffer.readonly:
        raise ValueError(f"{name} must be writable, got a read-only {type(value).__name__}")
    if not any(
        Layout(buffer.dtype, buffer.strides[::order]).flattens(buffer.shape[::order], 0)
        for order in (1, -1)
    ):
        raise ValueError(
            f"{name} must be contiguous, got shape {buffer.shape} with strides {buffer.strides}"
        )
    return buffer


def _aligned_block(gpu: Gpu, buffer: GpuArray, most_bytes: int, is_private: bool) -> Block:
    address = round_up(buffer.address, ALIGNMENT)
    room = max(0, buffer.address + buffer.nbytes - address)
    nbytes = align_down(min(room, most_bytes), ALIGNMENT)
    return Block(_Memory(_Fence(gpu, buffer, is_private)), address, nbytes, copied_by_fork=False)
