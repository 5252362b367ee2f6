"""Copy a strided array into a gapless one, converting it. This is for weights and biases only."""

from collections.abc import Callable

from convws._cuda.compiler import cuda_module
from convws._cuda.schedule import DeviceArray as Array

cuda = cuda_module()


def build() -> Callable[..., None]:
    def gather(
        source: Array, start: int, sizes: tuple[int, ...], steps: tuple[int, ...], target: Array
    ) -> None:
        """`sizes` and `steps` begin with the last axis."""
        for index in range(cuda.grid(1), target.size, cuda.gridsize(1)):
            at, rest = start, index
            for size, step in zip(sizes, steps):
                at += rest % size * step
                rest //= size
            target[index] = source[at]

    return gather
