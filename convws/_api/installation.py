"""`precompile` and `show_config`: setting up an installation, and describing one."""

import platform
import warnings

from convws._core import disk
from convws._core.loading import load
from convws._core.threads import get_num_threads
from convws._version import __version__

_PACKAGES = ("numpy", "numba", "llvmlite", "numba-cuda", "scipy", "torch", "dask", "threadpoolctl")


def precompile() -> None:
    """Compile the kernels now, and save them in the kernel cache for later processes.

    This takes a few minutes, and is meant for building a container image. It covers functions,
    layers and gradients whose operands are all float32, all float64 or all of one complex dtype.
    It also covers the fused activations of float32 and float16 networks. Other dtypes and some
    other steps of networks compile a few more kernels on first use.
    Kernels suit one model of CPU, which `show_config` names. If there are GPUs, their kernels
    are compiled too, for float16, float32 and float64.

    >>> convws.precompile()
    """
    if not disk.is_writable():
        warnings.warn(
            "the kernel cache cannot be written, so only this process will have the kernels; "
            "set CONVWS_CACHE_DIR to a folder that only you can write",
            RuntimeWarning,
            stacklevel=2,
        )
    load("convws._cpu.inventory").compile_all()
    load("convws._cuda.inventory").compile_all()


def show_config() -> None:
    """Print the versions, the CPU, the threads and the kernel cache: what a bug report needs.

    It compiles nothing, and does not touch a GPU.

    >>> convws.show_config()  # doctest: +ELLIPSIS
    convws ...
    """
    facts = {
        "convws": __version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{name: _installed_version(name) for name in _PACKAGES},
        **load("convws._cpu.inventory").describe_machine(),
        "threads": get_num_threads(),
    }
    for name, value in facts.items():
        print(f"{name:14} {value}")


def _installed_version(package: str) -> str:
    metadata = load("importlib.metadata")  # slow to import
    try:
        return str(metadata.version(package))
    except metadata.PackageNotFoundError:
        return "not installed"
