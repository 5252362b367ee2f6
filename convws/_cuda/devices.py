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
    try:
        count = len(cuda.gpus)
    except cuda.CudaSupportError as error:
        raise RuntimeError(
            "this call needs an NVIDIA GPU and its driver, but numba-cuda cannot use one; to run "
            "on the CPU, pass NumPy arrays and leave out device. numba-cuda says: "
            + str(cuda.cuda_error() or error).strip()
        ) from None
    for name in ("NVVM", "nvJitLink"):
        try:
            load(f"cuda.bindings.{name.lower()}").version()
        except (ImportError, RuntimeError) as error:
            raise RuntimeError(
                f"there is a GPU, but {name}, which compiles its kernels, cannot be loaded: "
                "install convws[cuda13] or convws[cuda12], whichever your driver supports"
            ) from error
    return tuple(map(Gpu, range(count)))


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
