"""What kernels are written in, compiled or under numba-cuda's simulator."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir

from convws._core.loading import load
from convws._cuda.tiles import SIMULATED

Function = TypeVar("Function", bound=Callable[..., Any])

cuda = load("numba.cuda")

# Numba widens all integer arithmetic to 64 bits, and guards signed indices against being negative.
# Casting back saves a third of the product's instructions. The simulator's casts would raise.
i32: Callable[[Any], int] = int if SIMULATED else numba.int32
u32: Callable[[Any], int] = int if SIMULATED else numba.uint32

# Shared memory is read 16 bytes at a time. The simulator refuses to align.
SHARED_ALIGNMENT = None if SIMULATED else 16


def device_function(function: Function) -> Function:
    """The simulator is much quicker with plain functions, as long as they do not use `cuda`."""
    return function if SIMULATED else cuda.jit(device=True)(function)


# float16 is only ever stored. Numba's own conversions would link in a library of C++.


def _convert(builder: Any, value: Any, to_half: bool) -> Any:
    result, text = (
        (ir.IntType(16), "cvt.rn.f16.f32") if to_half else (ir.FloatType(), "cvt.f32.f16")
    )
    function, registers = ir.FunctionType(result, [value.type]), "=h,f" if to_half else "=f,h"
    return builder.asm(function, f"{text} $0, $1;", registers, [value], side_effect=False)


def _widen(typing: Any, stored: Any) -> Any:
    is_half = stored == cuda.types.float16

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _convert(builder, args[0], to_half=False) if is_half else args[0]

    return (cuda.types.float32 if is_half else stored)(stored), emit


def _put(typing: Any, pointer: Any, index: Any, value: Any) -> Any:
    is_half = pointer.dtype == cuda.types.float16

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = context.cast(
            builder, args[2], value, cuda.types.float32 if is_half else pointer.dtype
        )
        stored = _convert(builder, stored, to_half=True) if is_half else stored
        stored = context.get_value_as_data(builder, pointer.dtype, stored)
        builder.store(stored, builder.gep(args[0], [args[1]]))

    return cuda.types.void(pointer, cuda.types.int64, value), emit


widen: Callable[[Any], Any]  # a stored value, as float32 if it is float16
put: Callable[[Any, int, Any], None]  # `array[index] = value`, rounded to the array's dtype
if SIMULATED:
    widen = lambda value: np.float32(value) if value.dtype == np.float16 else value  # noqa: E731
    put = operator.setitem
else:
    widen, put = map(load("numba.cuda.extending").intrinsic, (_widen, _put))
