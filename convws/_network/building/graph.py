"""A model as data: tensors, and the steps between them."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from convws._core.arrays import Array, Spec
from convws._core.geometry import DType, Shape

if TYPE_CHECKING:
    from convws._network.building.operation import Operation
    from convws._network.building.weights import Weights


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: DType
    constant: Array | None = None
    inner_axis: int = -1  # contiguous in memory; the other axes keep their order
    name: str = ""  # of the file's node that makes it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def resized(self, axis: int, length: int) -> "Tensor":
        """Return a new tensor like this one, with another length on one axis."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return Tensor(shape, self.dtype, None, self.inner_axis)

    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, self.dense_strides())

    def dense_strides(self) -> Shape:
        strides, pitch = [0] * len(self.shape), self.dtype.itemsize
        inner = self.inner_axis % max(len(self.shape), 1)
        for axis in sorted(range(len(self.shape)), key=lambda axis: (axis != inner, -axis)):
            strides[axis], pitch = pitch, pitch * self.shape[axis]
        return tuple(strides)


class Step(NamedTuple):
    operation: "Operation"
    inputs: tuple[Tensor, ...]
    result: Tensor
    number: int | None = None  # as reports show it; a view has none


@dataclass(frozen=True)
class Graph:
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]

    @functools.cached_property
    def _numbers(self) -> dict[Tensor, int]:
        return {step.result: number for number, step in enumerate(self.steps)}

    def sources(self) -> list[Tensor]:
        """Return the tensors that steps read and none writes, constants among them."""
        written = {step.result for step in self.steps}
        return list(dict.fromkeys(t for s in self.steps for t in s.inputs if t not in written))

    def readers(self) -> dict[Tensor, list[Step]]:
        readers = defaultdict(list)
        for step in self.steps:
            for tensor in dict.fromkeys(step.inputs):
                readers[tensor].append(step)
        return readers

    def multiplications(self) -> float:
        return sum(step.operation.multiplications(step.result.shape) for step in self.steps)

    def leading_to(self, outputs: Sequence[Tensor], known: Collection[Tensor] = ()) -> "Graph":
        """Return the steps that make these tensors, given the `known` ones."""
        numbers, found = self._numbers, set[int]()
        pending = [numbers[tensor] for tensor in outputs if tensor in numbers]
        while pending:
            if (number := pending.pop()) not in found:
                found.add(number)
                inputs = self.steps[number].inputs
                pending += (numbers[t] for t in inputs if t in numbers and t not in known)
        return Graph(tuple(self.steps[number] for number in sorted(found)), tuple(outputs))

    def structure(
        self,
        of_weights: Callable[["Weights"], Hashable],
        of_tensor: Callable[[Tensor], Hashable],
    ) -> Hashable:
        """Return a value that is equal for graphs of like steps, as these functions see them."""
        numbers: dict[Tensor, int] = {}

        def described(tensor: Tensor) -> Hashable:
            if tensor in numbers:
                return numbers[tensor]
            numbers[tensor] = len(numbers)
            return tensor.shape, tensor.dtype, tensor.inner_axis, of_tensor(tensor)

        steps = [
            (s.operation.key(of_weights), *map(described, (*s.inputs, s.result)))
            for s in self.steps
        ]
        return *steps, *map(described, self.outputs)

    def with_batch(
        self, samples: int, inputs: Iterable[Tensor]
    ) -> tuple["Graph", dict[Tensor, Tensor]]:
        """Return a graph whose first axes are all the batch at another size, and its tensors."""
        new = {
            t: dataclasses.replace(t, shape=(samples, *t.shape[1:])) if t.constant is None else t
            for t in (*inputs, *self.sources(), *(step.result for step in self.steps))
        }
        steps = (
            step._replace(inputs=tuple(new[t] for t in step.inputs), result=new[step.result])
            for step in self.steps
        )
        return Graph(tuple(steps), tuple(new[tensor] for tensor in self.outputs)), new
