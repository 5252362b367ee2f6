"""Running the CPU's kernels on torch's threads, which would otherwise spin against ours."""

import ctypes
import os

import torch

from convws._core import threads

# The entry point of GCC's OpenMP, which LLVM's and Intel's have too. A build may have none.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_PARALLEL = ctypes.cast(_parallel, ctypes.c_void_p).value if _parallel else None
_PROCESS = os.getpid()  # OpenMP hangs after a fork


def torchs_threads() -> threads.OpenMp | None:
    count = torch.get_num_threads()
    if _PARALLEL and threads.get_num_threads() <= count and os.getpid() == _PROCESS:
        return threads.OpenMp(_PARALLEL, count)
    return None
