"""Which dtype a call computes in, and which it may read and write."""

import numpy as np

from convws._geometry import DType

INT64, FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_RESULTS = tuple(map(np.dtype, ("float16", "float32", "float64", "int64")))


def check_numeric(name: str, dtype: DType) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} must hold numbers (bool, integer or float), got dtype {dtype}")


def result_dtype(requested: DType | None, **operands: DType) -> DType:
    for name, dtype in operands.items():
        check_numeric(name, dtype)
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
        fitting = "int64 or a float" if result == INT64 else "a float"
        raise TypeError(f"out must be {fitting} to hold a {result} result, got dtype {out}")
