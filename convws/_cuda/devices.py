"""The GPUs that this process can use."""

import functools
import importlib.util

from convws._core.loading import load
from convws._cuda.arrays import GpuArray
from convws._cuda.runtime import Gpu
from convws._cuda.simulator import SimulatedGpu
from convws._cuda.tiles import SIMULATED


@functools.cache
def all_gpus() -> tuple[Gpu, ...]:
    # Without numba-cuda, `numba.cuda` is missing or is Numba's own deprecated copy.
    if importlib.util.find_spec("numba_cuda") is None:
        raise ImportError(
            "this call runs on CUDA, which needs numba-cuda: install convws[cuda13] or "
            "convws[cuda12], whichever your driver supports"
        )
    cuda = load("numba.cuda")
    if SIMULATED:
        return (SimulatedGpu(0),)
    if not cuda.is_available():
        reason = str(cuda.cuda_error() or "its compiler library, NVVM, was not found").strip()
        raise RuntimeError(
            "this call needs an NVIDIA GPU and its driver, but numba-cuda cannot use one; to run "
            f"on the CPU, pass NumPy arrays and leave out device. numba-cuda says: {reason}"
        )
    return tuple(map(Gpu, range(len(cuda.gpus))))


def get_gpu(ordinal: int) -> Gpu:
    gpus = all_gpus()
    if ordinal >= len(gpus):
        raise ValueError(
            f"device must be one of the {len(gpus)} visible GPUs, got 'cuda:{ordinal}'"
        )
    return gpus[ordinal]


def locate(address: int) -> int:
    return all_gpus()[0].locate(address)


def gpu_of(array: GpuArray) -> Gpu:
    """Return the GPU that holds `array`. An empty array counts as being on the first."""
    return get_gpu(locate(array.address) if array.size else 0)
