"""How many threads a call may use."""

import contextlib
import math
import operator
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MAX_THREADS = 1024
_VARIABLES = ("CONVWS_NUM_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS")

_chosen = 0  # by set_num_threads
_detected = 0


class OpenMp(NamedTuple):
    """Another library's threads."""

    parallel: int  # the address of its `GOMP_parallel`
    threads: int


class _ThisThread(threading.local):
    alone = False
    lender: OpenMp | None = None


_this_thread = _ThisThread()


def set_num_threads(n: int) -> None:
    """Let each later call use up to `n` threads, the caller's included.

    The setting is process-wide, and never changes a result.

    >>> before = convws.get_num_threads()
    >>> convws.set_num_threads(1)
    >>> convws.get_num_threads()
    1
    >>> convws.set_num_threads(before)
    """
    global _chosen
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer number of threads, got {n!r}")
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"n must be between 1 and {MAX_THREADS} threads, got {n}")
    _chosen = operator.index(n)


def get_num_threads() -> int:
    """Return the most threads that a call uses.

    Unless `set_num_threads` was called, that is the first of `CONVWS_NUM_THREADS`,
    `NUMBA_NUM_THREADS` and `OMP_NUM_THREADS` to be set, or else the cores that this process may
    run on, within its container's CPU quota.

    >>> convws.get_num_threads() >= 1
    True
    """
    return 1 if _this_thread.alone else _chosen or _detected or _detect()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep this thread's calls from using any other thread."""
    before, _this_thread.alone = _this_thread.alone, True
    try:
        yield
    finally:
        _this_thread.alone = before


def sharing_cores() -> contextlib.AbstractContextManager[None]:
    """Keep a Dask task to one thread, if other tasks may be running beside it.

    Every Dask scheduler but the synchronous one runs its tasks in threads or child processes.
    """
    is_main = threading.current_thread() is threading.main_thread()
    processes = sys.modules.get("multiprocessing")  # which any such child has imported
    is_alone = is_main and not (processes and processes.parent_process())
    return contextlib.nullcontext() if is_alone else one_thread()


def borrow(lender: OpenMp | None) -> None:
    """Run this thread's calls on those threads in place of our own workers, or stop doing so."""
    _this_thread.lender = lender


def borrowed() -> OpenMp | None:
    return _this_thread.lender


def _detect() -> int:
    global _detected
    _detected = min(_from_environment() or min([_cores(), *cpu_quotas()]), MAX_THREADS)
    return _detected


def _from_environment() -> int:
    for variable in _VARIABLES:
        first = os.environ.get(variable, "").split(",")[0].strip()  # OpenMP allows "4,2"
        if first.isdecimal() and int(first) > 0:
            return int(first)
    return 0


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _control_groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the folder of each group that holds this process, and whether it is of version 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from ((top / folder, not controllers) for folder in (group, *group.parents))


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yield each control group's quota, in cores rounded up."""
    for folder, is_unified in _control_groups(root, "cpu"):
        names = ["cpu.max"] if is_unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = [word for name in names for word in _read(folder / name).split()]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            yield math.ceil(int(words[0]) / int(words[1]))


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield each control group's limit, in bytes."""
    for folder, is_unified in _control_groups(root, "memory"):
        limit = _read(folder / ("memory.max" if is_unified else "memory.limit_in_bytes"))
        if limit.isdecimal():
            yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""


def _forget_detected() -> None:
    global _detected
    _detected = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_detected)
