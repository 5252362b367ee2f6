"""Kernels, which are compiled lazily and once per variant, and the functions that they call."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, cast

from convws._core import disk
from convws._core.loading import LateModule, shielded
from convws._core.threads import get_num_threads, memory_limits
from convws._cpu.jit import loader
from convws._cpu.jit.fingerprint import fingerprint

Variant = ParamSpec("Variant")
Function = TypeVar("Function", bound=Callable[..., Any])
Body = Callable[..., None]

_codegen, _workers = LateModule("convws._cpu.jit.codegen"), LateModule("convws._cpu.jit.workers")
# A process takes a second to start and 250 MiB, and should leave half of a container to others.
_KERNELS_PER_PROCESS, _BYTES_PER_PROCESS, _MOST_PROCESSES = 4, 2**29, 16
_has_workers = threading.Lock()


class _Callee:
    """A function that kernels call. Numba hears of it when it first meets one that does."""

    def __init__(self, declare: str, *arguments: Any) -> None:
        self.definition = declare, *arguments

    @functools.cached_property
    def _numba_type_(self) -> Any:
        declare, *arguments = self.definition
        self._declared, numba_type = getattr(_codegen, declare)(*arguments)
        return numba_type


def helper(function: Function) -> Function:
    """Mark a function that kernels call. It is compiled into them, and has no cache of its own."""
    return cast(Function, _Callee("declare_helper", function, True))


def subroutine(function: Function) -> Function:
    """Mark a long helper that one kernel calls in several places. One copy compiles sooner."""
    return cast(Function, _Callee("declare_helper", function, False))


def intrinsic(typing: Any = None, *, prefer_literal: bool = False) -> Any:
    """As Numba's decorator of that name."""
    if typing is None:
        return functools.partial(intrinsic, prefer_literal=prefer_literal)
    return _Callee("declare_intrinsic", typing, prefer_literal)


class Kernel:
    """One variant of a native function. Asking for its address loads it, or compiles it."""

    def __init__(self, factory: Callable[..., Body], constants: tuple[Any, ...]) -> None:
        self.name = f"{factory.__module__}.{factory.__name__}{constants}"
        self.factory, self.constants = factory, constants
        self.address = 0
        self._symbol = ""

    def __repr__(self) -> str:
        return self.name

    def __index__(self) -> int:
        if not self.address:
            load_kernels([self])
        return self.address

    def body(self) -> Body:
        return self.factory(*self.constants)

    @property
    def symbol(self) -> str:
        self._symbol = self._symbol or loader.symbol_of(self.name, fingerprint(self.body()))
        return self._symbol

    def compile(self) -> bytes:
        return cast(bytes, _codegen.object_code(self.body(), self.symbol))

    def load_if_cached(self) -> bool:
        if not self.address and (code := disk.read(self.symbol)):
            self.address = loader.load_code(self.symbol, code)
        return bool(self.address)

    def install(self, code: bytes | None = None) -> None:
        """Compile it unless given its code, or unless another process has done so meanwhile."""
        if not self.load_if_cached():
            disk.write(self.symbol, code := code or self.compile())
            self.address = loader.load_code(self.symbol, code)


def load_kernels(kernels: Iterable[Kernel]) -> None:
    """Give each its address. Those that the cache lacks are compiled on several cores."""
    if not (wanted := [each for each in dict.fromkeys(kernels) if not each.address]):
        return
    missing = shielded(lambda: [each for each in wanted if not each.load_if_cached()])
    processes = min(get_num_threads(), len(missing) // _KERNELS_PER_PROCESS, _MOST_PROCESSES)
    # One set of workers is enough. Waiting for it could deadlock, since `shielded` has a lock too.
    if processes > 1 and _has_workers.acquire(blocking=False):
        try:
            fitting = (limit // _BYTES_PER_PROCESS for limit in memory_limits())
            _workers.compile_together(missing, min([processes, *fitting]) - 1)
        finally:
            _has_workers.release()
    for each in missing:
        shielded(each.install)


factories: list[Callable[..., Kernel]] = []  # one for each kernel imported so far


def kernel(factory: Callable[Variant, Body]) -> Callable[Variant, Kernel]:
    """Mark a function that returns a kernel's body. Its arguments are the compile-time constants.

    The body's annotations give its signature: integers and structs.
    """

    @functools.cache
    def variant(*constants: Any) -> Kernel:
        return Kernel(factory, constants)

    factories.append(functools.wraps(factory)(variant))
    return cast(Callable[Variant, Kernel], variant)
