"""Add `partials[part, index]` over the parts, in order. With no parts, this writes zeros."""

from collections.abc import Callable

from convws._core.geometry import DType
from convws._cuda.arguments import Array
from convws._cuda.kernels.language import cuda, put, u32, widen


def build(dtype: DType) -> Callable[..., None]:
    zero = dtype.type(0)

    def total(
        partials: Array, result: Array, start: int, size: int, parts: int, accumulate: int
    ) -> None:
        for index in range(cuda.grid(1), size, cuda.gridsize(1)):
            value = zero
            for part in range(parts):
                value += widen(partials[u32(part * size + index)])
            at = u32(start + index)
            put(result, at, value + (widen(result[at]) if accumulate else zero))

    return total
