"""The pool's blocks and leases on a GPU.

A lease ends when its last kernel is queued, not when that has run. So each block has one event,
which follows all the work of its past leases, and which a new lease's stream waits for. Waiting
even on the same stream costs little, and is right when a handle is recycled or per-thread.
"""

import math
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from convws._core.geometry import DType, Layout, Shape
from convws._core.plan import Buffer
from convws._cuda import runtime
from convws._cuda.arrays import GpuArray, read_array
from convws._cuda.ordering import traffic
from convws._cuda.runtime import LEGACY_STREAM, Gpu
from convws._cuda.schedule import ALIGNMENT, DeviceArray, scratch_bytes
from convws._memory.blocks import Allocator, Block, is_on_gpu
from convws._memory.leases import Lease
from convws._memory.ledger import PoolLedger, Ticket
from convws._memory.segments import align_down, align_up

_BYTE = np.dtype(np.uint8)


class _Fence:
    """A buffer, and the event that follows all the work that leases have queued on it."""

    def __init__(self, gpu: Gpu, buffer: GpuArray) -> None:
        self.gpu = gpu
        self._buffer: Any = buffer.owner
        self._event = gpu.new_event()
        self._open: dict[Ticket, int] = {}  # with each lease's stream
        self._lock = threading.RLock()
        self._process = os.getpid()
        if buffer.stream is not None:
            gpu.record(self._event, buffer.stream)

    def enter(self, ticket: Ticket, stream: int) -> None:
        with self._lock:
            for abandoned in [other for other in self._open if other() is None]:
                self.leave(abandoned)
            self.gpu.wait(self._event, stream)
            self._open[ticket] = stream

    def leave(self, ticket: Ticket) -> None:
        with self._lock:
            if (stream := self._open.get(ticket)) is not None:
                self.gpu.wait(self._event, stream)  # another lease may have left meanwhile
                self.gpu.record(self._event, stream)
                del self._open[ticket]

    def free(self) -> None:
        if os.getpid() != self._process:  # CUDA does not survive a fork
            return
        with self.gpu.active():
            for ticket in list(self._open):
                self.leave(ticket)
            self._event.synchronize()  # a caching allocator could hand the memory on at once
            self._buffer = None
            self.gpu.free_dropped()


class _Memory:
    """What a block and its arrays share. When the last of them goes, the buffer is freed."""

    def __init__(self, fence: _Fence) -> None:
        self.fence = fence
        weakref.finalize(self, fence.free).atexit = False


class DeviceLease(Lease):
    """A lease whose memory is ready for work on `stream`, and on no other."""

    __slots__ = ("_blocks", "_stream")

    def __init__(self, ledger: PoolLedger, stream: int) -> None:
        super().__init__(ledger)
        self._stream = stream
        self._blocks: list[Block] = []

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # If this fails the lease stays open, and the fence catches up once it is collected.
        for block in self._blocks:
            with block.memory.fence.gpu.active():
                block.memory.fence.leave(self._ticket)
        self._blocks = []
        super().__exit__(kind, error, traceback)

    def workspace(self, nbytes: int) -> int:
        """Take `nbytes`, and return their address."""
        return self._take(nbytes)[1]

    def _take(self, nbytes: int) -> tuple[_Memory | None, int]:
        if not nbytes:
            return None, 0
        block, start, _ = self._ledger.take(self._ticket, align_up(nbytes, ALIGNMENT))
        self._blocks.append(block)
        with block.memory.fence.gpu.active():
            block.memory.fence.enter(self._ticket, self._stream)
        return block.memory, block.address + start


class _UserLease(DeviceLease):
    __slots__ = ("_ordinal",)

    def __init__(self, ledger: PoolLedger, ordinal: int) -> None:
        super().__init__(ledger, LEGACY_STREAM)
        self._ordinal = ordinal

    def _new_array(self, shape: Shape, dtype: DType, nbytes: int) -> Any:
        gpu = runtime.get_gpu(self._ordinal)
        memory, address = self._take(nbytes)
        with gpu.active():
            return gpu.view(address, shape, dtype, memory, self._stream)


class DeviceSource:
    """Where a pool on one GPU gets its blocks. Making one does not touch the GPU."""

    alignment = ALIGNMENT

    def __init__(self, ordinal: int, allocator: Allocator | None) -> None:
        self.device = f"cuda:{ordinal}"
        self._ordinal, self._allocator = ordinal, allocator
        self._gpu: Gpu | None = None

    def allocate(self, nbytes: int) -> Block:
        gpu = self._gpu = runtime.get_gpu(self._ordinal)
        requested = nbytes + ALIGNMENT
        name = f"the result of allocator({requested})"
        with gpu.active():
            traffic(gpu).release_finished()
            if self._allocator is None:
                buffer = _read_buffer(name, gpu.allocate((requested,), _BYTE))
            else:
                buffer = _read_buffer(name, self._allocator(requested))
            if (size := buffer.size * buffer.dtype.itemsize) < requested:
                raise ValueError(f"{name} must have at least {requested} bytes, got {size}")
            if (found := gpu.locate(buffer.address)) != self._ordinal:
                raise ValueError(f"{name} must be on {self.device}, got memory on cuda:{found}")
            return _aligned_block(gpu, buffer, nbytes)

    @staticmethod
    def borrow_block(buffer: Any) -> tuple[str, Block]:
        """Return the device of a caller's array, and a block of its aligned part."""
        buffer = _read_buffer("buffer", buffer)
        gpu = runtime.get_gpu(runtime.locate(buffer.address) if buffer.size else 0)
        with gpu.active():
            block = _aligned_block(gpu, buffer, buffer.size * buffer.dtype.itemsize)
        return f"cuda:{gpu.ordinal}", block

    def lease(self, ledger: PoolLedger) -> Lease:
        return _UserLease(ledger, self._ordinal)

    def after_trim(self) -> None:
        if self._gpu is not None:
            with self._gpu.active():
                traffic(self._gpu).release_finished()
                self._gpu.free_dropped()


def place(buffers: Sequence[Buffer], workspace: int) -> list[int]:
    """The addresses of `buffers`, end to end from `workspace`."""
    return [workspace + scratch_bytes(buffers[:index]) for index in range(len(buffers))]


def carve(gpu: Gpu, buffers: Sequence[Buffer], workspace: int) -> list[DeviceArray]:
    """A flat array for each of `buffers`, valid while the workspace is leased."""
    return [
        gpu.view(address, (math.prod(buffer.shape),), buffer.dtype)
        for buffer, address in zip(buffers, place(buffers, workspace))
    ]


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


def _aligned_block(gpu: Gpu, buffer: GpuArray, most_bytes: int) -> Block:
    address = align_up(buffer.address, ALIGNMENT)
    room = max(0, buffer.address + buffer.size * buffer.dtype.itemsize - address)
    nbytes = align_down(min(room, most_bytes), ALIGNMENT)
    return Block(_Memory(_Fence(gpu, buffer)), address, nbytes, copied_by_fork=False)
