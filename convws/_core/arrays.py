"""NumPy arrays as planners and kernels see them: a description, and an address."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convws._core.geometry import DType, Layout, Shape
from convws._core.plan import ALIGNMENT

Array = NDArray[Any]


class Chunks(tuple[int, ...]):
    """An out-of-core array's chunk shape, which takes the place of strides in its description."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chunks) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return ~super().__hash__()


class Spec(NamedTuple):
    """All that planning may know of an array. An out-of-core one has `Chunks` for strides."""

    shape: Shape
    dtype: DType
    strides: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def contiguous(cls, shape: Shape, dtype: DType) -> "Spec":
        return cls(shape, dtype, Layout.contiguous(dtype, shape).strides)


def describe(array: Any) -> Spec:
    return tuple.__new__(Spec, (array.shape, array.dtype, array.strides))  # twice as fast


# An ndarray's first field is its data pointer. This reads that field of the object at any word.
_FIRST_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


def address(array: Array) -> int:
    """Return `array.ctypes.data`, at a small part of the cost."""
    pointer: int = _FIRST_FIELDS[id(array) >> 3]
    return pointer


def aligned_bytes(nbytes: int) -> Array:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block[-address(block) % ALIGNMENT :][:nbytes]


def real_parts(array: Array) -> tuple[Array, ...]:
    """Return views of the real and imaginary parts, or a real array itself."""
    return (array.real, array.imag) if array.dtype.kind == "c" else (array,)


def real_products(
    part: int, lefts: int, rights: int, conjugates: bool = False
) -> Iterator[tuple[int, int, bool]]:
    """Yield the terms of the real (0) or imaginary (1) part of a product of complex numbers.

    A term is a part of each operand, and whether it is negated. A real operand has one part, so
    nothing is multiplied by zeros. `conjugates` applies to the right operand.
    """
    for left in range(lefts):
        if (right := left ^ part) < rights:
            yield left, right, right == 1 and left != conjugates
