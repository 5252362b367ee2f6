"""Keeping Numba's compiled functions in the disk cache."""

import contextlib
import pickle
import sys
from typing import Any

import llvmlite
import numba
import numpy as np

from convws._core import disk

_CODE_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")


class KernelCache:
    """Stands in for the `_cache` of one Numba function. Any failure is a miss."""

    def __init__(self, name: str, fingerprint: str) -> None:
        self._name, self._fingerprint = name, fingerprint

    def _key(self, context: Any) -> object:
        return (
            self._name,
            self._fingerprint,
            context.codegen().magic_tuple(),
            (numba.__version__, llvmlite.__version__, np.__version__),
            (sys.implementation.cache_tag, getattr(sys, "abiflags", "")),
            [repr(getattr(numba.config, setting, None)) for setting in _CODE_SETTINGS],
        )

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(Exception):
            from numba.core.compiler import CompileResult

            if entry := disk.read(self._key(context)):
                context.refresh()
                return CompileResult._rebuild(context, *pickle.loads(entry))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            from numba.core.serialize import dumps

            if not compiled.library.has_dynamic_globals:  # addresses that only this process knows
                disk.write(self._key(compiled.target_context), dumps(compiled._reduce()))
