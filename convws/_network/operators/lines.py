"""Functions of each line along one axis: the softmax, a layer norm, and the steps of reductions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convws._args.dtypes import FLOAT32, FLOAT64, floating_dtype
from convws._core.arrays import Spec
from convws._core.geometry import DType, Shape
from convws._cpu import machine
from convws._cpu.ops import lines
from convws._cpu.schedule import Schedule
from convws._network.building.operation import Cut, Operation, Site, layout_of, replaced
from convws._network.building.recording import Value
from convws._network.operators.elementwise import as_dtype, broadcast_onto, widened
from convws._network.operators.onnx_nodes import Computed, onnx_node, read_axis
from convws._network.operators.views import reshape
from convws._network.running.eager import apply
from convws._tiler.grid import Span


@dataclass(frozen=True)
class OverLines(Operation):
    """See `_cpu/ops/lines.py` for the functions, and for what the constant means to each."""

    function: str
    axis: int
    constant: float = 1.0

    ignores_tail = True

    @property
    def name(self) -> str:
        return self.function.replace("max", "min") if self.constant < 0 else self.function

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        return None if part.axis == self.axis else self.same_part(part, inputs)

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return self.axis > 0

    def arithmetic_dtype(self, inputs: Sequence[Spec], result: DType) -> DType:
        (x,) = inputs
        is_counted_exactly = self.function != "argmax" or x.shape[self.axis] <= 2**24
        is_exact = is_counted_exactly and (self.function != "sum" or result.kind == "f")
        least = result if result.kind == "f" else FLOAT32
        return np.result_type(x.dtype, least, FLOAT32) if is_exact else FLOAT64

    def cycles(self, inputs: Sequence[Spec], result: Spec) -> float:
        vectors = inputs[0].nbytes / machine.current.vector_bytes
        return vectors * lines.vector_cycles(self.function)

    def lower(self, site: Site) -> Schedule:
        (x,), limits = site.inputs, (site.dtype, site.budget, site.threads)
        where = x.shape, self.axis, layout_of(x), layout_of(site.result)
        return lines.schedule(self.function, self.constant, *where, *limits).bound(x="0")


def reduce_lines(function: str, x: Value, axis: int, constant: float, dtype: DType) -> Value:
    return apply(OverLines(function, axis, constant), [x], replaced(x.shape, axis, 1), dtype)


def softmax(x: Value, axis: int) -> Value:
    return apply(OverLines("softmax", axis), [x], x.shape, floating_dtype(x.dtype))


def layer_norm(x: Value, axis: int, epsilon: float) -> Value:
    return apply(OverLines("layer_norm", axis, epsilon), [x], x.shape, floating_dtype(x.dtype))


def _joined_from(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))


@onnx_node("Softmax")
def _read_softmax(x: Computed, *, axis: int | None = None, opset: int) -> Any:
    """Before opset 13 it takes all the axes from `axis` on as one."""
    axis = read_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    return reshape(softmax(x if opset >= 13 else _joined_from(x, axis), axis), x.shape)


@onnx_node("LayerNormalization")
def _read_layer_normalization(
    x: Computed,
    scale: Computed,
    b: Computed = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    """Its other outputs are the mean, and one over the deviation."""
    axis = read_axis(axis, x.ndim)
    joined = _joined_from(widened(x), axis)
    y = broadcast_onto("multiply", reshape(layer_norm(joined, axis, epsilon), x.shape), scale)
    y = as_dtype(y if b is None else broadcast_onto("add", y, b), x.dtype)
    if outputs == 1:
        return y
    mean = reduce_lines("sum", joined, axis, size := joined.shape[axis], joined.dtype)
    variance = reduce_lines("sum", (joined - mean) ** 2, axis, size, joined.dtype)
    shape = (*x.shape[:axis], *[1] * (x.ndim - axis))
    return [y, reshape(mean, shape), reshape(1 / np.sqrt(variance + epsilon), shape)]
