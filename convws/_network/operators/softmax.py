"""The softmax along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convws._args.dtypes import floating_dtype
from convws._core.geometry import Shape
from convws._cpu.ops import softmax as kernels
from convws._cpu.schedule import Schedule
from convws._network.building.operation import Cut, Operation, Site, layout_of
from convws._network.building.recording import Value
from convws._network.operators.onnx_nodes import Computed, onnx_node, read_axis
from convws._network.operators.views import reshape
from convws._network.running.eager import apply
from convws._tiler.grid import Span


@dataclass(frozen=True)
class Softmax(Operation):
    axis: int

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        return None if part.axis == self.axis else self.same_part(part, inputs)

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return self.axis > 0

    def lower(self, site: Site) -> Schedule:
        x, y = layout_of(site.inputs[0]), layout_of(site.result)
        return kernels.schedule(
            site.result.shape, self.axis, x, y, site.dtype, site.budget, site.threads
        ).bound(x="0")


def softmax(x: Value, axis: int) -> Value:
    return apply(Softmax(axis), [x], x.shape, floating_dtype(x.dtype))


@onnx_node("Softmax")
def _read_softmax(x: Computed, *, axis: int | None = None, opset: int) -> Any:
    """Before opset 13 it takes all the axes from `axis` on as one."""
    axis = read_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    flat = x if opset >= 13 else reshape(x, (*x.shape[:axis], -1))
    return reshape(softmax(flat, axis), x.shape)
