"""Object code: its key in the kernel cache, and loading it with llvmlite alone."""

import functools
import hashlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from convws._cpu.jit import target


def _numba_version() -> str:
    """Importing Numba to ask would take longer than all the rest of a warm start."""
    spec = importlib.util.find_spec("numba")
    if spec is None or spec.origin is None:
        raise ImportError("convws needs the numba package")
    return Path(spec.origin).with_name("_version.py").read_text(encoding="utf-8")


_TOOLS = (
    (_numba_version(), llvmlite.__version__, llvm.llvm_version_info, np.__version__),
    (sys.implementation.cache_tag, getattr(sys, "abiflags", "")),
)


def symbol_of(name: str, fingerprint: str) -> str:
    """Return a kernel's key in the cache, which is also the name of its entry point."""
    facts = name, fingerprint, target.current, _TOOLS
    return f"convws_{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"


@functools.cache
def _engine() -> Any:
    """llvmlite frees nothing at exit, so the code outlives the team's threads."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.current.machine())


def load_code(symbol: str, code: bytes) -> int:
    """Return the address of the entry point."""
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))
