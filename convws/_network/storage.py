"""Which tensors share memory: views, parts of a concatenation, and results written in place."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from convws._core.arrays import Spec
from convws._core.geometry import DType, Layout, Shape
from convws._network import operations as ops
from convws._network.graph import Graph, Step, Tensor

_MOST_GROWTH = 1.6  # of a result that takes the strides of a larger residual


@dataclass(eq=False)
class Buffer:
    """Memory that is in use from step `start` until before `stop`."""

    owner: Tensor
    nbytes: int  # 0 for what the caller provides
    start: int
    stop: int


class Home(NamedTuple):
    buffer: Buffer
    offset: int
    dtype: DType
    strides: Shape

    def spec(self, tensor: Tensor) -> Spec:
        return Spec(tensor.shape, self.dtype, self.strides)


def is_view(step: Step, graph: Graph) -> bool:
    return isinstance(step.operation, ops.View) and step.result not in graph.outputs


def _parts_of_concatenations(graph: Graph) -> dict[Tensor, tuple[Tensor, int, int]]:
    """Return the whole, the axis and the start of each tensor that is written straight into one."""
    free = {
        step.result
        for step in graph.steps
        if not isinstance(step.operation, (ops.View, ops.Reshape, ops.Moments))
    }.difference(graph.outputs)
    parts = {}
    for operation, inputs, result, _ in reversed(graph.steps):
        if isinstance(operation, ops.Concat) and result not in graph.outputs:
            start = 0
            for tensor in inputs:
                if tensor in free and tensor not in parts and tensor.dtype == result.dtype:
                    parts[tensor] = result, operation.axis, start
                start += tensor.shape[operation.axis]
    return parts


class _Homes:
    def __init__(self, graph: Graph, given: Mapping[Tensor, Layout]) -> None:
        self.graph, self.given, self.parts = graph, given, _parts_of_concatenations(graph)
        self.homes: dict[Tensor, Home] = {}
        self.views = {step.result for step in graph.steps if is_view(step, graph)}
        self.stops = dict.fromkeys(graph.outputs, len(graph.steps))
        for i, step in reversed(list(enumerate(graph.steps))):
            stop = self.stops[step.result] if step.result in self.views else i + 1
            self.stops |= {t: max(stop, self.stops.get(t, 0)) for t in step.inputs}

    def settle(self, tensor: Tensor, home: Home) -> None:
        home.buffer.stop = max(home.buffer.stop, self.stops[tensor])
        self.homes[tensor] = home

    def own(self, tensor: Tensor, start: int) -> Home:
        """Return a home that no earlier tensor had, or a part of one."""
        if tensor in self.parts:
            whole, axis, first = self.parts[tensor]
            if whole not in self.homes:
                self.settle(whole, self.own(whole, start))
            home = self.homes[whole]
            return home._replace(offset=home.offset + first * home.strides[axis])
        is_given = tensor in self.given or tensor.constant is not None
        layout = self.given.get(tensor) or Layout(tensor.dtype, tensor.dense_strides())
        return Home(Buffer(tensor, tensor.nbytes * (not is_given), start, start), 0, *layout)

    def of_result(self, step: Step, index: int) -> Home:
        operation, inputs, result, _ = step
        if isinstance(operation, ops.View) and result in self.views:
            home = self.homes[inputs[0]]
            offset, strides = operation.apply(home.strides)
            return home._replace(offset=home.offset + offset, strides=strides)
        if result in self.parts or result in self.graph.outputs:
            return self.own(result, index)
        if isinstance(operation, ops.Elementwise):
            for tensor in inputs:
                if self._may_be_overwritten(tensor, step, index):
                    return self.homes[tensor]
        own = self.own(result, index)
        if isinstance(operation, ops.Convolve) and len(inputs) > 1:
            return self._like(self.homes[inputs[1]], own, result)
        return own

    def _may_be_overwritten(self, tensor: Tensor, step: Step, index: int) -> bool:
        buffer, result = self.homes[tensor].buffer, step.result
        is_alike = (tensor.shape, tensor.dtype) == (result.shape, result.dtype)
        is_alone = all(t is tensor or self.homes[t].buffer is not buffer for t in step.inputs)
        is_dying = buffer.nbytes > 0 and buffer.stop == index + 1 and tensor not in self.views
        is_read_later = buffer.owner in self.graph.outputs
        return (
            is_alike
            and is_alone
            and is_dying
            and not is_read_later
            and tensor.inner_axis == result.inner_axis
        )

    @staticmethod
    def _like(residual: Home, own: Home, result: Tensor) -> Home:
        """An epilogue finds the residual at a fixed distance, so take its strides if they suit."""
        size, reach = result.dtype.itemsize, result.dtype.itemsize
        for stride, length in sorted(zip(residual.strides, result.shape)):
            if length > 1 and (stride < reach or stride % size):
                return own
            reach += (length - 1) * stride
        if residual.strides[result.inner_axis] != size or reach > _MOST_GROWTH * result.nbytes:
            return own
        own.buffer.nbytes = reach
        return own._replace(strides=residual.strides)


def find_homes(graph: Graph, given: Mapping[Tensor, Layout]) -> dict[Tensor, Home]:
    """Return where each tensor lies. Constants and `given` tensors take no room in the arena."""
    found = _Homes(graph, given)
    for source in graph.sources():
        found.settle(source, found.own(source, 0))
    for index, step in enumerate(graph.steps):
        if step.result not in found.homes:
            found.settle(step.result, found.of_result(step, index))
    return found.homes


def buffers_of(homes: Mapping[Tensor, Home]) -> list[Buffer]:
    return list(dict.fromkeys(home.buffer for home in homes.values() if home.buffer.nbytes))
