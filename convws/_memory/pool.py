"""`WorkspacePool`, and the default pool of each device."""

import math
import numbers
import os
import re
from collections.abc import Callable
from typing import Any, Protocol, Self

from convws._core.geometry import round_up
from convws._core.plan import ALIGNMENT, MIB
from convws._memory.blocks import (
    Allocator,
    Block,
    allocate_block,
    borrow_block,
    is_on_gpu,
    numpy_allocator,
)
from convws._memory.disk import DiskAllocator
from convws._memory.leases import Lease, Workspace
from convws._memory.ledger import PoolLedger, PoolStats
from convws._memory.segments import align_down

_DEVICE = re.compile(r"cpu|cuda(?::([0-9]+))?")


class _HasWorkspace(Protocol):
    @property
    def workspace_bytes(self) -> int: ...


class _BlockSource(Protocol):
    """Where a pool gets its blocks and its leases."""

    device: str
    alignment: int

    def allocate(self, nbytes: int) -> Block: ...
    def lease(self, ledger: PoolLedger) -> Lease: ...
    def trim(self, ledger: PoolLedger) -> None: ...


class GpuSource(Protocol):
    def __call__(self, ordinal: int, allocator: Allocator | None) -> _BlockSource: ...
    def borrow_block(self, buffer: Any) -> tuple[str, Block]: ...


# By kind of device, how to import its source. Back ends lie above pools, so the front end adds it.
sources: dict[str, Callable[[], GpuSource]] = {}


class _HostSource:
    device, alignment = "cpu", ALIGNMENT

    def __init__(self, allocator: Allocator | None) -> None:
        self._allocator = numpy_allocator if allocator is None else allocator

    def allocate(self, nbytes: int) -> Block:
        return allocate_block(self._allocator, nbytes)

    def lease(self, ledger: PoolLedger) -> Lease:
        return Lease(ledger)

    def trim(self, ledger: PoolLedger) -> None:
        ledger.trim()


class WorkspacePool:
    """Scratch memory that is reused across calls and threads.

    Parameters
    ----------
    limit_mb
        The most that the pool may hold, in MiB, or None for no limit. A request that does not
        fit waits for other threads; it raises `WorkspaceError` if it can never fit, or if its
        thread already holds a lease.
    allocator
        `allocator(nbytes)` returns a new writable buffer of at least that size, which the pool
        frees by dropping it. The default takes memory from NumPy. On a GPU it returns a device
        array, and the default takes memory from Numba.
    device
        Where the memory lives: `"cpu"`, `"cuda:N"`, or `"cuda"`, which is `"cuda:0"`.

    Examples
    --------
    >>> pool = convws.WorkspacePool(limit_mb=16)
    >>> for _ in range(3):
    ...     with pool.lease() as space:
    ...         scratch = space.array((256, 256), "float32")
    >>> pool.stats().allocations, pool.stats().reuses
    (1, 2)
    """

    __slots__ = ("__weakref__", "_device", "_disk", "_ledger", "_limit_bytes", "_source")

    def __init__(
        self,
        limit_mb: float | None = None,
        *,
        allocator: Allocator | None = None,
        device: str = "cpu",
    ) -> None:
        if allocator is not None and not callable(allocator):
            raise TypeError(
                f"allocator must be a function from a size in bytes to a writable buffer, got "
                f"{type(allocator).__name__}; WorkspacePool.over(buffer) takes a buffer itself"
            )
        if (ordinal := read_device(device)) is None:
            source: _BlockSource = _HostSource(allocator)
        else:
            source = sources["cuda"]()(ordinal, allocator)
        self._source, self._device = source, source.device
        self._disk = allocator if isinstance(allocator, DiskAllocator) else None
        self._limit_bytes = _limit_in_bytes(limit_mb, source.alignment)
        self._ledger = PoolLedger(self._limit_bytes, source.allocate, (), source.alignment)

    @classmethod
    def over(cls, buffer: object) -> Self:
        """Return a pool that carves up one writable, contiguous buffer and never allocates.

        Its limit is the size of the buffer's 64-byte aligned part. A device array makes a pool on
        its GPU, aligned to 256 bytes.

        >>> pool = convws.WorkspacePool.over(bytearray(2**20))
        >>> with pool.lease() as space:
        ...     scratch = space.array((1000,), "float64")
        >>> pool.stats().allocations
        0
        """
        if is_on_gpu(buffer):
            device, block = sources["cuda"]().borrow_block(buffer)
        else:
            device, block = "cpu", borrow_block(buffer)
        pool = cls(device=device)
        pool._limit_bytes = block.nbytes
        pool._ledger = PoolLedger(block.nbytes, None, (block,), pool._source.alignment)
        return pool

    @classmethod
    def on_disk(
        cls, folder: str | os.PathLike[str] | None = None, limit_mb: float | None = None
    ) -> Self:
        """Return a pool for a network's `spill_pool`, whose blocks are nameless temporary files.

        They lie in `folder`, or else in the system's temporary folder, and vanish with the pool or
        the process. A full disk is a `WorkspaceError` before anything runs.

        >>> with convws.WorkspacePool.on_disk(limit_mb=8).lease() as space:
        ...     space.array((1000,), "float32").nbytes
        4000
        """
        if folder is not None and not isinstance(folder, (str, os.PathLike)):
            raise TypeError(f"folder must be a path or None, got {type(folder).__name__}")
        if folder is not None and not os.path.isdir(folder):
            raise ValueError(f"folder must be a folder that exists, got {os.fspath(folder)!r}")
        path = None if folder is None else os.path.abspath(folder)
        return cls(limit_mb, allocator=DiskAllocator(path))

    def lease(self) -> Lease:
        """Return a context manager whose `array(shape, dtype)` makes arrays that end with it.

        An array never moves, whatever is asked for after it. On a GPU the arrays are Numba device
        arrays, for use on the default stream.

        >>> with convws.WorkspacePool().lease() as space:
        ...     flags = space.array((4,), bool)
        ...     flags[:] = [True, False, True, True]
        ...     values = space.array((int(flags.sum()), 100), "float32")
        ...     values.shape, flags.tolist()
        ((3, 100), [True, False, True, True])
        """
        return self._source.lease(self._ledger)

    def reserve(self, *plans: _HasWorkspace) -> None:
        """Grow now, so that running these plans one at a time allocates nothing.

        >>> plan = convws.plan_conv((1, 3, 32, 32), (8, 3, 3, 3))
        >>> pool = convws.WorkspacePool()
        >>> pool.reserve(plan)
        >>> pool.stats().held_bytes >= plan.workspace_bytes
        True
        """
        nbytes = max(map(_workspace_bytes, plans), default=0)
        with self.lease() as place_in_queue:
            self._ledger.reserve(place_in_queue._ticket, round_up(nbytes, self._ledger.alignment))

    def stats(self) -> PoolStats:
        """Return the pool's figures, in which sizes are rounded up to 64 bytes (256 on a GPU).

        `held_bytes` is all the pool's memory, `in_use_bytes` the leased part, `peak_bytes` the
        most that was ever leased at once, and `largest_free_bytes` the largest request that fits
        without growth. `allocations` counts blocks taken from the allocator, and `reuses`
        requests served without it.

        >>> pool = convws.WorkspacePool()
        >>> with pool.lease() as space:
        ...     scratch = space.array((100,), "uint8")
        ...     pool.stats().in_use_bytes
        128
        """
        return self._ledger.stats()

    def trim(self) -> None:
        """Give back every block that no lease is using. A pool made by `over` keeps its buffer.

        >>> pool = convws.WorkspacePool()
        >>> with pool.lease() as space:
        ...     scratch = space.array((1000,), "float32")
        >>> pool.trim()
        >>> pool.stats().held_bytes
        0
        """
        self._source.trim(self._ledger)

    def __getstate__(self) -> dict[str, Any]:
        """A pool pickles as an empty one with its limit; the caller's allocator stays behind."""
        disk = {"folder": self._disk.folder} if self._disk else {}
        return {"limit_mb": self._limit_bytes / MIB, "device": self._device, **disk}

    def __setstate__(self, state: dict[str, Any]) -> None:
        disk = DiskAllocator(state["folder"]) if "folder" in state else None
        WorkspacePool.__init__(
            self, state["limit_mb"], allocator=disk, device=state.get("device", "cpu")
        )

    def __repr__(self) -> str:
        limit = "no limit" if self._limit_bytes == math.inf else f"limit {self._limit_bytes}"
        return f"<WorkspacePool on {self._device}: {self.stats().held_bytes} bytes held, {limit}>"

    def _workspace(self, nbytes: int) -> Workspace:
        return Workspace(self._ledger, nbytes)


def read_device(device: object) -> int | None:
    """Return the ordinal of a GPU, or None for the CPU."""
    if not isinstance(device, str) or not (match := _DEVICE.fullmatch(device)):
        error = ValueError if isinstance(device, str) else TypeError
        raise error(f"device must be the string 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    return None if device == "cpu" else int(match[1] or 0)


def names_gpu(device: object) -> bool:
    return device is not None and read_device(device) is not None


def check_pool(pool: object, name: str = "pool") -> WorkspacePool:
    if not isinstance(pool, WorkspacePool):
        raise TypeError(f"{name} must be a WorkspacePool or None, got {type(pool).__name__}")
    return pool


def host_pool(pool: object, stream: object = None, name: str = "pool") -> WorkspacePool:
    """Return the pool of a call on the CPU."""
    if stream is not None:
        raise ValueError(f"stream is for CUDA only, but this call runs on the CPU; got {stream!r}")
    if pool is None:
        return default_pool()
    if (pool := check_pool(pool, name))._device != "cpu":
        raise ValueError(
            f"{name} is on {pool._device}, but this call runs on the CPU; pass device='cuda'"
        )
    return pool


def _limit_in_bytes(limit_mb: Any, alignment: int) -> float:
    if limit_mb is None:
        return math.inf
    if isinstance(limit_mb, bool) or not isinstance(limit_mb, numbers.Real):
        raise TypeError(f"limit_mb must be a number of MiB or None, got {limit_mb!r}")
    nbytes = float(limit_mb) * MIB
    if not nbytes >= 0:
        raise ValueError(f"limit_mb must be >= 0, or None for no limit, got {limit_mb!r}")
    return nbytes if nbytes == math.inf else align_down(int(nbytes), alignment)


def _workspace_bytes(plan: object) -> int:
    nbytes = getattr(plan, "workspace_bytes", None)
    if not isinstance(nbytes, numbers.Integral):
        raise TypeError(
            f"plans must each come from plan_conv, plan_deconv or layer.plan, got "
            f"{type(plan).__name__}; pass a list as reserve(*plans)"
        )
    if int(nbytes) < 0:
        raise ValueError(f"plans must have workspace_bytes >= 0, got {nbytes}")
    return int(nbytes)


_default_pools = {"cpu": WorkspacePool()}


def default_pool(device: str = "cpu") -> WorkspacePool:
    """Return the pool that calls with `pool=None` use. It starts empty and has no limit.

    Each GPU has one of its own.

    >>> convws.default_pool().trim()
    >>> convws.default_pool().stats().held_bytes
    0
    """
    try:
        return _default_pools[device]
    except (KeyError, TypeError):
        pass
    pool = WorkspacePool(device=device)
    return _default_pools.setdefault(pool._device, pool)


def some_default_gpu_pool_is_limited() -> bool:
    pools = list(_default_pools.values())
    return any(pool._device != "cpu" and pool._limit_bytes < math.inf for pool in pools)


def set_default_pool(pool: WorkspacePool) -> None:
    """Make `pool` the default for its device, in every thread. Running calls keep the old one.

    >>> previous, limited = convws.default_pool(), convws.WorkspacePool(limit_mb=64)
    >>> convws.set_default_pool(limited)
    >>> convws.default_pool() is limited
    True
    >>> convws.set_default_pool(previous)
    """
    if not isinstance(pool, WorkspacePool):
        raise TypeError(f"pool must be a WorkspacePool, got {type(pool).__name__}")
    _default_pools[pool._device] = pool
