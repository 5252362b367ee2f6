"""Max pooling, as a depthwise layer whose microkernel takes the maximum."""

from convws._core.geometry import DType, Problem
from convws._cpu import machine
from convws._cpu.implicit import depthwise_planning as depthwise
from convws._cpu.implicit import planar_planning
from convws._cpu.jit.compiler import Body, kernel
from convws._cpu.jit.simd import Vector, load, maximum, registers, store_some
from convws._cpu.jit.structs import records
from convws._cpu.micro.gemm import KOffsets, Microkernels, Product
from convws._cpu.pack.blocks import is_channels_last
from convws._cpu.schedule import Schedule

_VECTORS = 4


@kernel
def _maximum_strips(dtype: DType, lanes: int) -> Body:
    kind, size, vector_bytes = Vector(dtype, lanes), dtype.itemsize, lanes * dtype.itemsize

    def maximum_strips(product: Product, first_row: int, stop_row: int) -> None:
        steps, largest = records(KOffsets, product.steps), registers(kind, _VECTORS)
        for column in range(0, product.n, _VECTORS * lanes):
            for k in range(product.k):
                for v in range(_VECTORS):
                    vector = load(kind, product.b + steps[k].b + column * size + v * vector_bytes)
                    largest[v] = maximum(largest[v], vector) if k else vector
            for v in range(_VECTORS):
                place = product.c.address + column * size + v * vector_bytes
                store_some(place, largest[v], product.n - column - v * lanes, 1)

    return maximum_strips


def maxima(problem: Problem, budget: float, threads: int) -> Schedule:
    """Run a depthwise layer that takes its taps' maximum. Replicated padding never changes one."""
    is_pixels = is_channels_last(problem.x) and problem.dtype.kind == "f"
    if is_pixels and (across := depthwise.launch(problem, budget, threads, takes_maximum=True)):
        return across
    strips = _maximum_strips(problem.dtype, lanes := machine.current.lanes(problem.dtype))
    return planar_planning.launch(
        problem, budget, threads, kernels=Microkernels(strips, strips, 1, _VECTORS * lanes)
    )
