"""Copy a strided array into a gapless one, converting it. It is for small arrays only."""

from collections.abc import Callable

from convws._core.geometry import Shape
from convws._cuda.arguments import Array
from convws._cuda.kernels.language import cuda, put, widen


def build() -> Callable[..., None]:
    def gather(
        source: Array, target: Array, start: int, count: int, sizes: Shape, steps: Shape
    ) -> None:
        """`sizes` and `steps` begin with the last axis."""
        for index in range(cuda.grid(1), count, cuda.gridsize(1)):
            at, rest = start, index
            for size, step in zip(sizes, steps):
                at += rest % size * step
                rest //= size
            put(target, index, widen(source[at]))

    return gather
