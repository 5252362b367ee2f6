"""From a kernel's source to machine code for one kind of GPU, by way of the disk cache."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convws._core import disk, geometry
from convws._core.loading import late, load
from convws._cuda.schedule import Kernel, Launch, Span

Capability = tuple[int, int]

# Taken at import, so that an upgrade under a running process cannot file old code under new names.
_SOURCES = [
    hashlib.sha256(path.read_bytes()).hexdigest()
    for path in (*sorted(Path(__file__).parent.rglob("*.py")), Path(geometry.__file__))
]
_TOOLS = ("numba", "numba_cuda", "llvmlite")


class Variant(NamedTuple):
    """A kernel for some arguments, in which a dtype stands for a span and a type for an integer."""

    kernel: Kernel
    types: tuple[Any, ...]

    @classmethod
    def of(cls, launch: Launch) -> "Variant":
        return cls(launch.kernel, tuple(map(_describe, launch.args)))


class Binary(NamedTuple):
    entry: bytes  # the kernel's name
    cubin: bytes


def _describe(arg: Any) -> Any:
    if isinstance(arg, Span):
        return arg.dtype
    return (type(arg), len(arg), _describe(arg[0])) if isinstance(arg, tuple) else type(arg)


def _numba_type(described: Any) -> Any:
    types, from_dtype = load("numba.cuda").types, load("numba.cuda.np.numpy_support").from_dtype
    if isinstance(described, tuple):
        kind, count, item = described
        return types.BaseTuple.from_types([_numba_type(item)] * count, kind)
    scalar = from_dtype(described)
    return scalar if isinstance(described, type) else types.CPointer(scalar)


@functools.cache
def function_of(kernel: Kernel) -> Callable[..., None]:
    module = load(f"convws._cuda.kernels.{kernel.module}")
    function: Callable[..., None] = module.build(*kernel.options)
    return function


@late
def _import_array_functions() -> None:
    """numba-cuda names `np.row_stack` as it imports them, and NumPy 2.5 has removed that."""
    if not hasattr(np, "row_stack"):
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            load("numba.cuda.np.arrayobj")
        finally:
            del vars(np)["row_stack"]


def ptx_of(variant: Variant, capability: Capability) -> str:
    """Compile a variant to PTX.

    Numba wants a GPU to be current, though it compiles for the one that it is told of.
    """
    _import_array_functions()
    function, signature = function_of(variant.kernel), tuple(map(_numba_type, variant.types))
    return str(load("numba.cuda").compile_ptx(function, signature, cc=capability)[0])


def assemble(ptx: str, capability: Capability) -> Binary:
    core = load("cuda.core")
    options = core.LinkerOptions(arch="sm_{}{}".format(*capability))
    code = core.Linker(core.ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code
    (entry,) = re.findall(r"\.entry (\w+)", ptx)
    return Binary(entry.encode(), bytes(code))


def binary_of(variant: Variant, capability: Capability) -> Binary:
    versions = [load(tool).__version__ for tool in _TOOLS]
    key = variant, capability, _SOURCES, versions, load("cuda.bindings.nvjitlink").version()
    if stored := disk.read(key):
        return Binary(*stored.split(b"\0", 1))
    binary = assemble(ptx_of(variant, capability), capability)
    disk.write(key, b"\0".join(binary))
    return binary
