"""Leaving to SciPy the dtypes that have no kernels here."""

from typing import Any

from convws._args.dtypes import is_extended
from convws._core.arrays import Array
from convws._core.loading import load


def is_ours(*arrays: Array) -> bool:
    return all(array.dtype.kind in "biufc" and not is_extended(array.dtype) for array in arrays)


def hand_to_scipy(name: str, in1: Array, in2: Array, *options: Any) -> Array:
    try:
        signal = load("scipy.signal")
    except ImportError:
        raise TypeError(
            f"convws has no kernels for this {name} of {in1.dtype} with {in2.dtype}, and hands it "
            "to SciPy; install scipy, or convert the arrays to float64"
        ) from None
    return getattr(signal, name)(in1, in2, *options)  # type: ignore[no-any-return]
