"""Products of stacks of matrices. One with a constant matrix on the right is a layer instead."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convws._core.arrays import Spec
from convws._core.geometry import Shape
from convws._cpu import machine
from convws._cpu.ops import products
from convws._cpu.schedule import Schedule
from convws._network.building.operation import Cut, Operation, Site, layout_of
from convws._network.building.recording import Value
from convws._network.operators.elementwise import alike
from convws._network.operators.layers import dense
from convws._network.operators.onnx_nodes import Computed, check_rank, onnx_node
from convws._network.operators.views import transpose, without_axes
from convws._network.running.eager import apply
from convws._tiler.grid import Span


@dataclass(frozen=True)
class MatMul(Operation):
    """Both operands have the result's rank. A tile of its rows needs only those of the first.

    So attention is cut along its queries, and holds the scores of a few at a time.
    """

    depth: int

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut:
        depth_axes = len(result) - 1, len(result) - 2
        windows = {
            i: part if part.axis != depth_axis and shape[part.axis] > 1 else None
            for i, (shape, depth_axis) in enumerate(zip(inputs, depth_axes))
        }
        return Cut(self, windows, part.elements)

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return len(result) > 2 and all(shape[0] == result[0] for shape in inputs)

    def shares_constant(self, constant: Shape, result: Shape) -> bool:
        return len(result) > 2 and constant[0] == 1

    def multiplications(self, result: Shape) -> float:
        return math.prod(result) * self.depth

    def cycles(self, inputs: Sequence[Spec], result: Spec) -> float:
        vectors = self.multiplications(result.shape) / machine.current.lanes(result.dtype)
        return super().cycles(inputs, result) + vectors * machine.current.costs.fma

    def channel_axis(self, known: Sequence[int | None], ranks: Sequence[int]) -> int | None:
        return None

    def lower(self, site: Site) -> Schedule:
        shape = site.result.shape
        layouts = (layout_of(spec, len(shape)) for spec in site.inputs)
        a, b, limits = *layouts, (site.dtype, site.budget, site.threads)
        schedule = products.schedule(shape, self.depth, a, b, layout_of(site.result), *limits)
        return schedule.bound(a="0", b="1")


def matmul(a: Value, b: Value) -> Value:
    """NumPy's, for floats of one dtype."""
    dtype, rank, ranks = a.dtype, max(a.ndim, b.ndim, 2), (a.ndim, b.ndim)
    a = transpose(a, [*[None] * (rank - a.ndim), *range(a.ndim)])
    b = transpose(b, [0, None]) if b.ndim == 1 else b
    b = transpose(b, [*[None] * (rank - b.ndim), *range(b.ndim)])
    if a.shape[-1] != b.shape[-2] or not a.shape[-1]:
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    y = apply(MatMul(a.shape[-1]), [a, b], shape, dtype)
    dropped = [axis for axis, own in zip((rank - 2, rank - 1), ranks) if own == 1]
    return without_axes(y, dropped)


@onnx_node("MatMul")
def _read_mat_mul(a: Computed, b: Computed) -> Any:
    for operand in (a, b):
        check_rank(operand, 1)
    if isinstance(b, np.ndarray) and b.ndim == 2:
        return dense(a, b.T)
    if (operands := alike(a, b))[0].dtype.kind != "f":
        raise ValueError("it multiplies integers")
    return matmul(*operands)
