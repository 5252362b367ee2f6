"""Compiling kernels: lazily, once per variant, with no Python object and no allocation inside."""

import contextlib
import functools
import gc
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast, get_type_hints

import numba
from numba import types
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from convws._core.loading import shielded
from convws._cpu.jit.cache import KernelCache
from convws._cpu.jit.fingerprint import fingerprint
from convws._cpu.jit.structs import numba_type

Variant = ParamSpec("Variant")
Function = TypeVar("Function", bound=Callable[..., Any])
Body = Callable[..., None]

# Without Numba's runtime, a kernel that allocates does not compile.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "boundscheck": False}


class _HelperLibrary(JITCodeLibrary):
    """Holds IR for kernels to link. Optimising it alone too would take a third of the time."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _HelperCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def helper(function: Function) -> Function:
    """Mark a function that kernels call. It is compiled into them, and has no cache of its own."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(pipeline_class=_HelperCompiler, **options, **_OPTIONS)(function)
    # Numba would compile it again for every constant that it is called with.
    template = compiled.get_call_template
    compiled.get_call_template = lambda args, kws: template(tuple(map(types.unliteral, args)), kws)
    return cast(Function, compiled)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The compiler makes so many objects that collecting cycles takes a sixth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)  # here, since a finalizer on the main thread would swallow a Ctrl-C
        if was_enabled:
            gc.enable()


class Kernel:
    """One variant of a native function. Asking for its address compiles it, or loads it."""

    def __init__(self, name: str, make_body: Callable[[], Body]) -> None:
        self.name = name
        self._make_body = make_body
        self._compiled: Any = None

    def __repr__(self) -> str:
        return self.name

    def __index__(self) -> int:
        if self._compiled is None:
            shielded(self._compile_once)
        return int(self._compiled.address)

    def _compile_once(self) -> None:
        self._compiled = self._compiled or self.compile()

    def compile(self, cached: bool = True) -> Any:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("convws needs Numba's compiler: unset NUMBA_DISABLE_JIT")
        body = self._make_body()
        # Numba names symbols after this, and variants cached by different processes would collide.
        body.__qualname__ = re.sub(r"\W+", "_", self.name.replace(">", "swapped_"))
        parameters = [hint for name, hint in get_type_hints(body).items() if name != "return"]
        signature = tuple(map(numba_type, parameters)), types.void
        compiled = CFunc(body, signature, locals={}, options=dict(_OPTIONS))
        if cached:
            compiled._cache = KernelCache(self.name, fingerprint(body))
        with _collector_paused():
            compiled.compile()
        return compiled


factories: list[Callable[..., Kernel]] = []  # one for each kernel imported so far


def kernel(factory: Callable[Variant, Body]) -> Callable[Variant, Kernel]:
    """Mark a function that returns a kernel's body. Its arguments are the compile-time constants.

    The body's annotations give its signature: integers and structs.
    """

    @functools.cache
    def variant(*constants: Any) -> Kernel:
        name = f"{factory.__module__}.{factory.__name__}{constants}"
        return Kernel(name, functools.partial(factory, *constants))

    factories.append(functools.wraps(factory)(variant))
    return cast(Callable[Variant, Kernel], variant)
