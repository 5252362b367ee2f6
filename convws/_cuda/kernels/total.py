"""Add `partials[part, index]` over the parts, in order. With no parts, this writes zeros."""

from collections.abc import Callable

from convws._core.geometry import DType
from convws._cuda.compiler import cuda_module, u32
from convws._cuda.schedule import DeviceArray as Array

cuda = cuda_module()


def build(dtype: DType) -> Callable[..., None]:
    zero = dtype.type(0)

    def total(
        partials: Array, result: Array, start: int, size: int, parts: int, accumulate: int
    ) -> None:
        for index in range(cuda.grid(1), size, cuda.gridsize(1)):
            value = zero
            for part in range(parts):
                value += partials[u32(part * size + index)]
            at = u32(start + index)
            result[at] = value + (result[at] if accumulate else zero)

    return total
