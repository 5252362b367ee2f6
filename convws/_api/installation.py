"""`precompile` and `show_config`: setting up an installation, and describing one."""

import platform
import warnings

import numpy as np

from convws._core.loading import load
from convws._core.threads import get_num_threads
from convws._version import __version__

_PACKAGES = ("numpy", "numba", "llvmlite", "numba-cuda", "scipy", "torch", "dask", "threadpoolctl")


def precompile() -> None:
    """Compile the CPU's kernels now, and save them in the kernel cache for later processes.

    This takes a minute or two, and is meant for building a container image. It covers every
    algorithm, gradient, shape and layout, for operands that are all float32, all float64 or all of
    one complex dtype. Integers, float16 and mixed dtypes compile a few more kernels on first use.
    Kernels suit one model of CPU, which `show_config` names.

    >>> convws.precompile()
    """
    if not load("convws._cpu.jit.cache").is_writable():
        warnings.warn(
            "the kernel cache cannot be written, so only this process will have the kernels; "
            "set CONVWS_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=2,
        )
    load("convws._cpu.select")
    for dtype in (np.float32, np.float64):
        for kernel in load("convws._cpu.inventory").list_kernels(np.dtype(dtype)):
            int(kernel)  # asking for its address compiles it


def show_config() -> None:
    """Print the versions, the CPU, the threads and the kernel cache: what a bug report needs.

    It compiles nothing, and does not touch a GPU.

    >>> convws.show_config()  # doctest: +ELLIPSIS
    convws ...
    """
    cache, target = load("convws._cpu.jit.cache"), load("convws._cpu.machine")
    tiles = ", ".join(f"{rows}x{vectors}" for rows, vectors in target.current.tiles)
    facts = {
        "convws": __version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{name: _installed_version(name) for name in _PACKAGES},
        "cpu": target.cpu_name(),
        "vectors": f"{target.current.name}, in tiles of {tiles}",
        "threads": get_num_threads(),
        "kernel cache": f"{cache.cache_folder()}{'' if cache.is_writable() else ' (not writable)'}",
    }
    for name, value in facts.items():
        print(f"{name:14} {value}")


def _installed_version(package: str) -> str:
    metadata = load("importlib.metadata")  # slow to import
    try:
        return str(metadata.version(package))
    except metadata.PackageNotFoundError:
        return "not installed"
