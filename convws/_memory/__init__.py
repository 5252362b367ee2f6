"""Scratch memory. Nothing here knows about convolution or Numba.

pool.py      the public face: arguments, documentation, the default pools
leases.py    the two kinds of `with` block, which turn segments into arrays
ledger.py    who holds what: growth, the limit, waiting, fork
blocks.py    aligned host memory, from an allocator or from the caller
segments.py  where a segment goes, on bare integers

A pool on a GPU gets its blocks and leases from `convws._cuda.memory`, which is loaded only then.
"""

from convws._memory.blocks import ALIGNMENT, is_on_gpu
from convws._memory.leases import Lease, Workspace
from convws._memory.ledger import PoolStats, WorkspaceError
from convws._memory.pool import WorkspacePool, default_pool, read_device, set_default_pool

__all__ = [
    "ALIGNMENT",
    "Lease",
    "PoolStats",
    "Workspace",
    "WorkspaceError",
    "WorkspacePool",
    "default_pool",
    "is_on_gpu",
    "read_device",
    "set_default_pool",
]
