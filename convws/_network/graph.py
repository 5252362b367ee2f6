"""A traced model: tensors, the steps between them, and the simplifications that save memory."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convws._args.operands import Array, Spec, address
from convws._core.geometry import DType, Shape
from convws._network.operations import Elementwise, Operation


@dataclass(frozen=True, eq=False)
class Tensor:
    """One array of the model. Its `shape` leaves out the batch, which a `constant` lacks."""

    shape: Shape
    dtype: DType
    constant: Array | None = None

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def spec(self, samples: int) -> Spec:
        shape = self.shape if self.constant is not None else (samples, *self.shape)
        return Spec.contiguous(shape, self.dtype)


class View(NamedTuple):
    """A tensor through some basic slices, none of which touches the batch."""

    tensor: Tensor
    indices: tuple[Any, ...] = ()

    def within(self, spec: Spec) -> tuple[Spec, int]:
        """Its description and byte offset, given those of its tensor."""
        if not self.indices:
            return spec, 0
        # NumPy does the arithmetic, on an array whose memory is never touched.
        whole = part = np.lib.stride_tricks.as_strided(np.empty(1, spec[1]), spec[0], spec[2])
        for index in self.indices:
            part = part[index]
        return Spec(part.shape, part.dtype, part.strides), address(part) - address(whole)


class Step(NamedTuple):
    operation: Operation
    inputs: tuple[View, ...]
    result: Tensor


class Graph(NamedTuple):
    source: Tensor
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]  # each is written by one step, and read by none
    returns_tuple: bool


def simplify(
    source: Tensor, steps: Sequence[Step], returned: Sequence[View], returns_tuple: bool
) -> Graph:
    """Drop what no output needs, join sums to their activations, and give outputs their steps."""
    needed, kept = {view.tensor for view in returned}, []
    for step in reversed(steps):
        if step.result in needed:
            needed.update(view.tensor for view in step.inputs)
            kept.append(step)
    readers = Counter(
        view.tensor for views in (*(s.inputs for s in kept), returned) for view in views
    )

    writers: dict[Tensor, Step] = {}
    for step in reversed(kept):
        (tensor, indices), operation = step.inputs[0], step.operation
        before = writers.get(tensor)
        if (
            isinstance(operation, Elementwise)
            and not (operation.adds or indices or readers[tensor] > 1)
            and before is not None
            and isinstance(before.operation, Elementwise)
            and not before.operation.activation
        ):
            step = Step(before.operation.then(operation), writers.pop(tensor).inputs, step.result)
        writers[step.result] = step

    outputs = []
    for view in returned:
        tensor = view.tensor
        if view.indices or readers[tensor] > 1 or tensor is source:
            (shape, dtype, _), _ = view.within(tensor.spec(1))
            tensor = Tensor(shape[1:], dtype)
            writers[tensor] = Step(Elementwise(), (view,), tensor)
        outputs.append(tensor)
    return Graph(source, tuple(writers.values()), tuple(outputs), returns_tuple)


@dataclass(eq=False)
class Storage:
    """Memory that holds a tensor, and those that overwrite it in place, over some steps."""

    sample_bytes: int
    start: int
    stop: int


def find_storage(graph: Graph) -> dict[Tensor, Storage]:
    """For each intermediate tensor. The input, the constants and the outputs live elsewhere."""
    last_read = {view.tensor: i for i, step in enumerate(graph.steps) for view in step.inputs}
    homes: dict[Tensor, Storage] = {}
    for i, (operation, inputs, result) in enumerate(graph.steps):
        if result in graph.outputs:
            continue
        sliced = {view.tensor for view in inputs if view.indices}
        dying = (
            homes[tensor]
            for tensor, _ in inputs
            if isinstance(operation, Elementwise)
            and tensor in homes
            and tensor not in sliced
            and (last_read[tensor], tensor.shape, tensor.dtype) == (i, result.shape, result.dtype)
        )
        homes[result] = next(dying, Storage(result.sample_bytes, i, i))
        homes[result].stop = last_read[result] + 1
    return homes
