"""The one door to `numba.cuda`, and all that differs under its simulator.

Importing this module does not import `numba.cuda`. Importing a module of `kernels` does, so those
are loaded only when a kernel is first needed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numba

from convws._core.loading import load

Function = TypeVar("Function", bound=Callable[..., Any])

SIMULATED = bool(numba.config.ENABLE_CUDASIM)

# Numba widens all integer arithmetic to 64 bits, and guards signed indices against being negative.
# Casting back saves a third of the product's instructions. The simulator's casts would raise.
i32: Callable[[Any], int] = int if SIMULATED else numba.int32
u32: Callable[[Any], int] = int if SIMULATED else numba.uint32

# Shared memory is read 16 bytes at a time. The simulator refuses to align.
SHARED_ALIGNMENT = None if SIMULATED else 16


def cuda_module() -> Any:
    return load("numba.cuda")


def device_function(function: Function) -> Function:
    """The simulator is much quicker with plain functions, as long as they do not use `cuda`."""
    return function if SIMULATED else cuda_module().jit(device=True)(function)


@dataclass(frozen=True)
class LazyKernel:
    """The kernel that `build(*options)` makes, in the module of `kernels` with this name."""

    module: str
    options: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return "-".join(map(str, (self.module, *self.options)))

    def function(self) -> Callable[..., None]:
        return _function(self)

    def dispatcher(self) -> Any:
        return _dispatcher(self)


@functools.cache
def _function(kernel: LazyKernel) -> Callable[..., None]:
    module = load(f"convws._cuda.kernels.{kernel.module}")
    function: Callable[..., None] = module.build(*kernel.options)
    return function


@functools.cache
def _dispatcher(kernel: LazyKernel) -> Any:
    return cuda_module().jit(kernel.function())
