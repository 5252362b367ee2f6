"""Which dtype a call computes in, and which it may read and write."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convws._core.geometry import DType

INT64, FLOAT32, FLOAT64 = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.float64)
_RESULTS = tuple(
    map(np.dtype, ("float16", "float32", "float64", "complex64", "complex128", "int64"))
)
_READ_IN_TILES = ("x", "grad_output")


def real_dtype(dtype: DType) -> DType:
    """The dtype of each part of a complex number, in the same byte order; or a real `dtype`."""
    return np.empty(0, dtype).real.dtype if dtype.kind == "c" else dtype


def is_extended(dtype: DType) -> bool:
    return dtype.kind in "fc" and real_dtype(dtype).itemsize > 8


def compute_bias(bias: NDArray[Any], result: DType) -> NDArray[Any]:
    """Round a bias as the result is rounded, and return it as the kernels read it."""
    return np.ascontiguousarray(bias.astype(result, copy=False), compute_dtype(result))


def check_numeric(name: str, dtype: DType) -> None:
    if dtype.kind not in "biufc":
        raise TypeError(
            f"{name} must hold numbers (bool, integer, float or complex), got dtype {dtype}"
        )
    if is_extended(dtype):
        double = "complex128" if dtype.kind == "c" else "float64"
        hint = f"pass dtype='{double}'" if name in _READ_IN_TILES else f"use {double}"
        raise TypeError(f"{name} has dtype {dtype}, but long double is not supported; {hint}")


def result_dtype(requested: DType | None, **operands: DType) -> DType:
    for name, dtype in operands.items():
        if requested is not None and name in _READ_IN_TILES and is_extended(dtype):
            operands[name] = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
        check_numeric(name, operands[name])
    if requested is None:
        if all(dtype.kind in "biu" for dtype in operands.values()):
            return INT64
        return np.result_type(*operands.values()).newbyteorder("=")
    if requested not in _RESULTS:
        raise TypeError(f"dtype must be one of {', '.join(map(str, _RESULTS))}; got {requested}")
    for name, dtype in operands.items():
        check_cast(name, dtype, requested)
    return requested


def compute_dtype(result: DType) -> DType:
    return FLOAT32 if result == np.float16 else result


def check_cast(name: str, dtype: DType, result: DType) -> None:
    check_numeric(name, dtype)
    if not np.can_cast(dtype, result, "same_kind"):
        raise TypeError(
            f"{name} of dtype {dtype} cannot be cast to the result's {result}; "
            f"pass dtype='{np.result_type(dtype, result)}'"
        )


def check_out(out: DType, result: DType) -> None:
    check_numeric("out", out)
    if not np.can_cast(result, out, "same_kind") or (out.kind == "i" and out.itemsize != 8):
        fitting = {"i": "int64 or a float", "f": "a float", "c": "complex"}[result.kind]
        raise TypeError(f"out must be {fitting} to hold a {result} result, got dtype {out}")


def is_real(dtype: DType) -> bool:
    """Whether it holds real numbers of up to 64 bits, as a network's tensors do."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def check_real(name: str, dtype: DType) -> None:
    if not is_real(dtype):
        raise TypeError(f"{name} must hold real numbers of up to 64 bits, got dtype {dtype}")


def floating_dtype(dtype: DType) -> DType:
    return np.result_type(dtype if dtype.kind == "f" else np.result_type(dtype, FLOAT32))
