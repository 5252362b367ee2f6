"""Which tensors share memory: views, parts of a concatenation, and results written in place."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from convws._core.arrays import Spec
from convws._core.geometry import DType, Layout, Shape
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.operators.elementwise import Elementwise
from convws._network.operators.joining import Concat
from convws._network.operators.layers import Convolve
from convws._network.operators.norms import Moments
from convws._network.operators.views import Reshape, View, is_view

_MOST_GROWTH = 1.6  # of a result that takes the strides of a larger residual


@dataclass(eq=False)
class Allocation:
    """Memory that is in use from step `start` until before `stop`."""

    owner: Tensor
    nbytes: int  # 0 for what the caller provides
    start: int
    stop: int


class Location(NamedTuple):
    allocation: Allocation
    offset: int
    dtype: DType
    strides: Shape

    def spec(self, tensor: Tensor) -> Spec:
        return Spec(tensor.shape, self.dtype, self.strides)


def _parts_of_concatenations(graph: Graph) -> dict[Tensor, tuple[Tensor, int, int]]:
    """Return the whole, the axis and the start of each tensor that is written straight into one."""
    free = {
        step.result
        for step in graph.steps
        if not isinstance(step.operation, (View, Reshape, Moments))
    }.difference(graph.outputs)
    parts = {}
    for operation, inputs, result, _ in reversed(graph.steps):
        if isinstance(operation, Concat) and result not in graph.outputs:
            start = 0
            for tensor in inputs:
                if tensor in free and tensor not in parts and tensor.dtype == result.dtype:
                    parts[tensor] = result, operation.axis, start
                start += tensor.shape[operation.axis]
    return parts


class _Locator:
    def __init__(self, graph: Graph, given: Mapping[Tensor, Layout]) -> None:
        self.graph, self.given, self.parts = graph, given, _parts_of_concatenations(graph)
        self.locations: dict[Tensor, Location] = {}
        self.views = {step.result for step in graph.steps if is_view(step, graph.outputs)}
        self.stops = dict.fromkeys(graph.outputs, len(graph.steps))
        for i, step in reversed(list(enumerate(graph.steps))):
            stop = self.stops[step.result] if step.result in self.views else i + 1
            self.stops |= {t: max(stop, self.stops.get(t, 0)) for t in step.inputs}

    def assign(self, tensor: Tensor, location: Location) -> None:
        location.allocation.stop = max(location.allocation.stop, self.stops[tensor])
        self.locations[tensor] = location

    def new_location(self, tensor: Tensor, start: int) -> Location:
        """Return a location that no earlier tensor had, or a part of one."""
        if tensor in self.parts:
            whole, axis, first = self.parts[tensor]
            if whole not in self.locations:
                self.assign(whole, self.new_location(whole, start))
            location = self.locations[whole]
            return location._replace(offset=location.offset + first * location.strides[axis])
        is_given = tensor in self.given or tensor.constant is not None
        layout = self.given.get(tensor) or Layout(tensor.dtype, tensor.dense_strides())
        return Location(
            Allocation(tensor, 0 if is_given else tensor.nbytes, start, start), 0, *layout
        )

    def of_result(self, step: Step, index: int) -> Location:
        operation, inputs, result, _ = step
        if isinstance(operation, View) and result in self.views:
            location = self.locations[inputs[0]]
            offset, strides = operation.apply(location.strides)
            return location._replace(offset=location.offset + offset, strides=strides)
        if result in self.parts or result in self.graph.outputs:
            return self.new_location(result, index)
        if isinstance(operation, Elementwise):
            for tensor in inputs:
                if self._may_be_overwritten(tensor, step, index):
                    return self.locations[tensor]
        own = self.new_location(result, index)
        if isinstance(operation, Convolve) and len(inputs) > 1:
            return self._with_residuals_strides(self.locations[inputs[1]], own, result)
        return own

    def _may_be_overwritten(self, tensor: Tensor, step: Step, index: int) -> bool:
        allocation, result = self.locations[tensor].allocation, step.result
        is_alike = (tensor.shape, tensor.dtype) == (result.shape, result.dtype)
        is_alone = all(
            t is tensor or self.locations[t].allocation is not allocation for t in step.inputs
        )
        is_dying = (
            allocation.nbytes > 0 and allocation.stop == index + 1 and tensor not in self.views
        )
        is_read_later = allocation.owner in self.graph.outputs
        return (
            is_alike
            and is_alone
            and is_dying
            and not is_read_later
            and tensor.inner_axis == result.inner_axis
        )

    @staticmethod
    def _with_residuals_strides(residual: Location, own: Location, result: Tensor) -> Location:
        """An epilogue finds the residual at a fixed distance, so take its strides if they suit."""
        size, reach = result.dtype.itemsize, result.dtype.itemsize
        for stride, length in sorted(zip(residual.strides, result.shape)):
            if length > 1 and (stride < reach or stride % size):
                return own
            reach += (length - 1) * stride
        if residual.strides[result.inner_axis] != size or reach > _MOST_GROWTH * result.nbytes:
            return own
        own.allocation.nbytes = reach
        return own._replace(strides=residual.strides)


def locate_tensors(graph: Graph, given: Mapping[Tensor, Layout]) -> dict[Tensor, Location]:
    """Return where each tensor lies. Constants and `given` tensors take no room in the arena."""
    found = _Locator(graph, given)
    for source in graph.sources():
        found.assign(source, found.new_location(source, 0))
    for index, step in enumerate(graph.steps):
        if step.result not in found.locations:
            found.assign(step.result, found.of_result(step, index))
    return found.locations


def allocations_of(locations: Mapping[Tensor, Location]) -> list[Allocation]:
    return list(
        dict.fromkeys(
            location.allocation for location in locations.values() if location.allocation.nbytes
        )
    )
