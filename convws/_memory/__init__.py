"""The machinery behind `WorkspacePool`. It knows no convolution, and imports no Numba or CUDA.

pool.py      the public class, and the default pool of each device
leases.py    the two kinds of `with` block, which turn segments into arrays
ledger.py    who holds what: growth, the limit, waiting, fork
blocks.py    aligned host memory, from an allocator or from the caller
disk.py      host memory in temporary files
segments.py  where a segment goes, on bare integers
arena.py     apart from the pool: placing buffers whose lifetimes are known in advance
"""

from convws._memory.blocks import is_on_gpu
from convws._memory.leases import Workspace
from convws._memory.ledger import WorkspaceError, holds_limited_memory

__all__ = ["Workspace", "WorkspaceError", "holds_limited_memory", "is_on_gpu"]
