"""A disk cache for compiled kernels that cannot serve stale or torn code.

Numba's own cache hashes only a function's own file, shares an unlocked index between variants and
raises on a damaged or unwritable file. Here each variant is one checksummed file, named by a hash
of everything that shapes its code and written by atomic rename; any failure is a miss.
"""

import contextlib
import hashlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

_DIGEST_BYTES = hashlib.sha256().digest_size
_CODE_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")


def cache_folder() -> Path | None:
    """Where kernels are kept. Never a shared temporary folder, since entries are code."""
    if chosen := os.environ.get("CONVWS_CACHE_DIR"):
        return Path(chosen)
    for variable in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        if parent := os.environ.get(variable):
            return Path(parent, "convws")
    try:
        return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "convws"
    except RuntimeError:
        return None


def is_writable() -> bool:
    if (folder := cache_folder()) is None:
        return False
    folder = folder.absolute()
    nearest = next((path for path in (folder, *folder.parents) if os.path.exists(path)), folder)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


class KernelCache:
    """Stands in for the `_cache` of one Numba function."""

    def __init__(self, name: str, fingerprint: str) -> None:
        self._name, self._fingerprint = name, fingerprint

    def _path(self, context: Any) -> Path:
        folder = cache_folder()
        if folder is None:
            raise OSError("kernels are not cached")
        key = (
            self._name,
            self._fingerprint,
            context.codegen().magic_tuple(),
            (numba.__version__, llvmlite.__version__, np.__version__),
            (sys.implementation.cache_tag, getattr(sys, "abiflags", "")),
            [repr(getattr(numba.config, setting, None)) for setting in _CODE_SETTINGS],
        )
        return folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.bin"

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(Exception):
            from numba.core.compiler import CompileResult

            path = self._path(context)
            stored = path.read_bytes()
            entry = stored[_DIGEST_BYTES:]
            if stored[:_DIGEST_BYTES] == _checksum(path, entry):
                context.refresh()
                return CompileResult._rebuild(context, *pickle.loads(entry))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            from numba.core.serialize import dumps

            if compiled.library.has_dynamic_globals:  # addresses that only this process knows
                return
            path = self._path(compiled.target_context)
            entry = dumps(compiled._reduce())
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
            try:
                draft.write_bytes(_checksum(path, entry) + entry)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)


def _checksum(path: Path, entry: bytes) -> bytes:
    """Covers the name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + entry).digest()
