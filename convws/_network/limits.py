"""The memory that a network may use, and leasing it for a call."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from convws._args.settings import read_megabytes
from convws._core.plan import ALIGNMENT, MIB, format_bytes
from convws._memory import Workspace, WorkspaceError
from convws._memory.pool import WorkspacePool, host_pool
from convws._memory.segments import align_down


class WorkspaceWarning(RuntimeWarning):
    """A network's plan takes more than 64 MiB above its budget. Each such plan warns once.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", convws.WorkspaceWarning)  # to refuse such plans
    """


class Limits(NamedTuple):
    budget: float
    capacity: int | None  # the arena's hard size
    pool_limit: float
    spill_limit: float
    has_spill_pool: bool  # apart from the arena's

    def check(self, arena_bytes: int, spill_bytes: int) -> None:
        own = arena_bytes + (0 if self.has_spill_pool else spill_bytes)
        for needed, limit in ((own, self.pool_limit), (spill_bytes, self.spill_limit)):
            if needed > limit:
                raise WorkspaceError(
                    f"this network needs {format_bytes(needed)} at batch size 1, above the pools' "
                    f"limit of {format_bytes(int(limit))}; raise limit_mb, or pass a spill_pool of "
                    "its own, such as WorkspacePool.on_disk() (without one, spills go to pool)"
                )


class MemorySettings(NamedTuple):
    """A network's keywords, as the caller gave them."""

    workspace_mb: Any
    arena_mb: Any
    pool: Any
    spill_pool: Any

    def pools(self) -> tuple[WorkspacePool, WorkspacePool]:
        pool = host_pool(self.pool)
        if self.spill_pool is None:
            return pool, pool
        return pool, host_pool(self.spill_pool, name="spill_pool")

    def limits(self) -> Limits:
        pool, spill_pool = self.pools()
        most, is_apart, capacity = pool._limit_bytes, spill_pool is not pool, math.inf
        if self.arena_mb is not None:
            capacity = min(read_megabytes("arena_mb", self.arena_mb) * MIB, most)
            most = capacity + spill_pool._limit_bytes if is_apart else most
        return Limits(
            budget=min(read_megabytes("workspace_mb", self.workspace_mb) * MIB, most),
            capacity=None if capacity == math.inf else align_down(int(capacity), ALIGNMENT),
            pool_limit=pool._limit_bytes,
            spill_limit=spill_pool._limit_bytes,
            has_spill_pool=is_apart,
        )

    def page_releaser(self) -> Callable[[], None] | None:
        """Return what keeps a spill on disk out of resident memory, if it is called often."""
        disk = self.pools()[1]._disk
        return disk.release_pages if disk else None

    @contextlib.contextmanager
    def lease(
        self, arena_bytes: int, spill_bytes: int
    ) -> Iterator[Mapping[str, tuple[Workspace, int]]]:
        """Lease the arena and the spill before anything runs. From one pool they are one lease."""
        pool, spill_pool = self.pools()
        if spill_pool is pool or not spill_bytes:
            with pool._workspace(arena_bytes + spill_bytes) as both:
                yield {"arena": (both, 0), "spill": (both, arena_bytes)}
        else:
            with pool._workspace(arena_bytes) as arena, spill_pool._workspace(spill_bytes) as spill:
                yield {"arena": (arena, 0), "spill": (spill, 0)}
