"""Which tensors share memory: views, parts of a concatenation, and results written in place."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from convws._core.arrays import Spec
from convws._core.geometry import DType, Layout, Shape
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.operation import replaced
from convws._network.operators.elementwise import Elementwise
from convws._network.operators.joining import Concat
from convws._network.operators.layers import Convolve
from convws._network.operators.norms import Moments
from convws._network.operators.views import Reshape, View, is_view

_MOST_GROWTH = 1.6  # of a result that takes the strides of a larger tensor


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


class _Part(NamedTuple):
    """Where a tensor lies in another, which it may overhang."""

    whole: Tensor
    corner: Shape


def _moved(corner: Shape, by: Shape, sign: int = 1) -> Shape:
    return tuple(at + sign * step for at, step in zip(corner, by, strict=True))


class _Concatenations:
    """Places the inputs of concatenations so that they need no copy.

    If inputs are windows of a tensor, all of that tensor is placed, and may overhang the result.
    A concatenation whose inputs then already lie side by side, as in a dense block, takes no room.
    """

    def __init__(self, graph: Graph) -> None:
        self.parts: dict[Tensor, _Part] = {}
        self._windows: dict[Tensor, _Part] = {}
        self._movable: set[Tensor] = set()
        for operation, inputs, result, _ in graph.steps:
            if result in graph.outputs:
                continue
            if not isinstance(operation, (View, Reshape, Moments)):
                self._movable.add(result)
            elif isinstance(operation, View) and operation == View.at(operation.origin):
                self._windows[result] = _Part(inputs[0], operation.origin)
        for step in reversed(graph.steps):
            if isinstance(step.operation, Concat) and step.result in self._movable:
                self._place(step, step.operation.axis)
        readers = Counter(tensor for step in graph.steps for tensor in set(step.inputs))
        for first, second in itertools.pairwise(graph.steps):
            if readers[first.result] == 1 and self._works_in_place(first, second):
                self.parts[first.result] = self.parts[second.result]

    def _works_in_place(self, layer: Step, step: Step) -> bool:
        """Whether a layer may write into the concatenation in which the next step's result lies."""
        x, y = layer.result, step.result
        return (
            isinstance(layer.operation, Convolve)
            and isinstance(step.operation, Elementwise)
            and len(layer.inputs) == 1  # a residual wants its own strides
            and x in step.inputs
            and x in self._movable
            and y in self.parts
            and (x.shape, x.dtype, x.inner_axis) == (y.shape, y.dtype, y.inner_axis)
            and self._outermost(y).whole.nbytes <= _MOST_GROWTH * y.nbytes
        )

    def _outermost(self, tensor: Tensor) -> _Part:
        corner = (0,) * len(tensor.shape)
        while part := self._windows.get(tensor) or self.parts.get(tensor):
            tensor, corner = part.whole, _moved(corner, part.corner)
        return _Part(tensor, corner)

    def _place(self, step: Step, axis: int) -> None:
        result, origin = step.result, (0,) * len(step.result.shape)
        starts = itertools.accumulate((tensor.shape[axis] for tensor in step.inputs), initial=0)
        slots = [(t, replaced(origin, axis, start)) for t, start in zip(step.inputs, starts)]
        found = ((self._outermost(tensor), slot) for tensor, slot in slots)
        first, *others = {_Part(whole, _moved(at, slot, -1)) for (whole, at), slot in found}
        is_outermost = result not in self.parts
        if is_outermost and not others and first.whole.dtype == result.dtype and len(slots) > 1:
            self.parts[result] = first
            return
        covered = Counter[tuple[Tensor, Shape]]()  # by each tensor, and where it would lie
        for tensor, slot in slots:
            source, corner = self._windows.get(tensor, (tensor, origin))
            if source in self._movable and source.dtype == result.dtype:
                covered[source, _moved(slot, corner, -1)] += tensor.shape[axis]
        overhanging: dict[Tensor, _Part] = {}
        for (source, corner), length in covered.items():
            if length == source.shape[axis] and source not in self.parts:
                if replaced(source.shape, axis, 0) == replaced(result.shape, axis, 0):
                    self.parts[source] = _Part(result, corner)
                elif is_outermost:
                    overhanging.setdefault(source, _Part(result, corner))
        self._enclose(result, overhanging)

    def _enclose(self, result: Tensor, overhanging: Mapping[Tensor, _Part]) -> None:
        """Put a result in a tensor that holds its parts whole, unless that takes more memory."""
        boxes = [((0,) * len(result.shape), result.shape)]
        boxes += ((corner, _moved(corner, t.shape)) for t, (_, corner) in overhanging.items())
        low = tuple(map(min, zip(*(start for start, _ in boxes))))
        high = tuple(map(max, zip(*(stop for _, stop in boxes))))
        outer = Tensor(_moved(high, low, -1), result.dtype, None, result.inner_axis)
        if overhanging and outer.nbytes <= sum(t.nbytes for t in (result, *overhanging)):
            self.parts |= {**overhanging, result: _Part(outer, tuple(-at for at in low))}


class _Locator:
    def __init__(self, graph: Graph, given: Mapping[Tensor, Layout]) -> None:
        self.graph, self.given, self.parts = graph, given, _Concatenations(graph).parts
        self.locations: dict[Tensor, Location] = {}
        self.views = {step.result for step in graph.steps if is_view(step, graph.outputs)}
        self.stops = dict.fromkeys(graph.outputs, len(graph.steps))
        for i, step in reversed(list(enumerate(graph.steps))):
            stop = self.stops[step.result] if step.result in self.views else i + 1
            self.stops |= {t: max(stop, self.stops.get(t, 0)) for t in step.inputs}

    def assign(self, tensor: Tensor, location: Location) -> None:
        location.allocation.stop = max(location.allocation.stop, self.stops.get(tensor, 0))
        self.locations[tensor] = location

    def new_location(self, tensor: Tensor, start: int) -> Location:
        """Return a location that no earlier tensor had, or a part of one."""
        if tensor in self.parts:
            whole, corner = self.parts[tensor]
            if whole not in self.locations:
                self.assign(whole, self.new_location(whole, start))
            location = self.locations[whole]
            offset, _ = View.at(corner).apply(location.strides)
            return location._replace(offset=location.offset + offset)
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
        is_last_use = (
            allocation.nbytes > 0 and allocation.stop == index + 1 and tensor not in self.views
        )
        return is_alike and is_alone and is_last_use and tensor.inner_axis == result.inner_axis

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
    return {t: location for t, location in found.locations.items() if t in found.stops}


def allocations_of(locations: Mapping[Tensor, Location]) -> list[Allocation]:
    return list(
        dict.fromkeys(
            location.allocation for location in locations.values() if location.allocation.nbytes
        )
    )
