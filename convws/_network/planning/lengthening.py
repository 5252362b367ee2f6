"""One plan for many lengths of a short signal, which would take longer to plan than to run.

The graph is *lengthened* to a round size, so that nearby lengths give equal graphs. Each tensor
then has its true values, and after them a tail that means nothing. A layer that would have met
padding there reads its input through a *mask*, which each call sets to its own length.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convws._core.arrays import Array, Chunks, Spec, address
from convws._core.chain import Instruction
from convws._core.geometry import Shape
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.operation import replaced
from convws._network.building.simplify import into_chain
from convws._network.building.trace import Trace
from convws._network.building.weights import Weights
from convws._network.operators.elementwise import Elementwise
from convws._network.operators.layers import Convolve
from convws._network.planning.rolling import Rate, find_rates

_ROUND_BITS = 4  # that a round size keeps, so the tail is at most an eighth
# For each layer: products, and bytes of input and results. With more, planning is the lesser cost.
_MOST_PRODUCTS, _MOST_BYTES = 1e9, 256 * 1024
_MASK = Elementwise((Instruction("mask", (0, 1)),))


class _Extended:
    """An array as a longer file, whose tail reads as zeros and drops what is written."""

    def __init__(self, array: Array, shape: Shape) -> None:
        self._array, self.shape = array, shape

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        known = self._array[index]
        part = np.zeros([at.stop - at.start for at in index], known.dtype)
        part[tuple(map(slice, known.shape))] = known
        return part

    def __setitem__(self, index: tuple[slice, ...], values: Array) -> None:
        known = self._array[index]
        known[...] = values[tuple(map(slice, known.shape))]


class Lengthened(NamedTuple):
    graph: Graph
    operands: dict[Tensor, Spec]  # the input, the outputs, and then the masks
    masks: Sequence[Shape]  # of their ones

    def arrays(self, given: Sequence[Array]) -> list[Any]:
        """Return what the plan runs on, in place of the input and the results."""
        ones = (np.broadcast_to(True, (len(given[0]), *shape[1:])) for shape in self.masks)
        arrays = zip((*given, *ones), self.operands)
        return [_Extended(array, (len(array), *tensor.shape[1:])) for array, tensor in arrays]

    def signature(self) -> Hashable:
        """Return a value that is equal for graphs that can share a plan."""
        numbers = {tensor: i for i, tensor in enumerate(self.operands)}

        def role(tensor: Tensor) -> Hashable:
            return numbers.get(tensor), None if tensor.constant is None else address(
                tensor.constant
            )

        return self.graph.structure(Weights.identity, role)


def _is_short(traced: Trace, samples: int) -> bool:
    graph, share = traced.graph, samples / traced.sources[0].shape[0]
    layers = sum(isinstance(step.operation, Convolve) for step in graph.steps)
    copied = sum(tensor.nbytes for tensor in (traced.sources[0], *graph.outputs))
    return share * max(graph.multiplications() / _MOST_PRODUCTS, copied / _MOST_BYTES) < layers


def _rates(traced: Trace, axis: int) -> dict[Tensor, Rate] | None:
    for own in reversed(range(1, len(traced.graph.outputs[0].shape))):
        rates = find_rates(traced.graph, own)
        if rates and traced.sources[0] in rates and rates[traced.sources[0]].axis == axis:
            return rates
    return None


def lengthen(traced: Trace, axis: int, samples: int) -> Lengthened | None:
    """Return the graph at the next round size of an axis of its input, if it can and should be."""
    graph, source, size = traced.graph, traced.sources[0], traced.sources[0].shape[axis]
    unit = 1 << max(size.bit_length() - _ROUND_BITS, 0)
    is_suited = unit > 1 and traced.keeps_batch and _is_short(traced, samples)
    if not (is_suited and (rates := _rates(traced, axis))):
        return None
    scales = {tensor: rate.rows / rates[source].rows for tensor, rate in rates.items()}
    period = math.lcm(*(scale.denominator for scale in scales.values()))
    tail = unit - size % unit
    tail += -tail % period
    if period > unit or any(tensor.constant is not None for tensor in rates):
        return None
    longer = {
        t: replace(t, shape=replaced(t.shape, own, t.shape[own] + int(tail * scales[t])))
        for t, (own, _) in rates.items()
    }
    masks: dict[tuple[Shape, Shape], Tensor] = {}
    steps: dict[Tensor, Step] = {}
    readers = Counter(tensor for step in graph.steps for tensor in step.inputs)

    @functools.cache
    def masked(x: Tensor) -> Tensor:
        own, full, single = rates[x].axis, longer[x], (x.shape[0], *[1] * (len(x.shape) - 1))
        shape, ones = (replaced(single, own, tensor.shape[own]) for tensor in (full, x))
        mask = masks.setdefault((shape, ones), Tensor(shape, x.dtype))
        step = Step(_MASK, (full, mask), replace(full))
        if readers[x] == 1 and (joined := into_chain(steps[full], step)):
            step = joined._replace(number=steps.pop(full).number)
        steps[step.result] = step
        return step.result

    for step in graph.steps:
        if step.result in rates:
            inputs, x = [longer.get(t, t) for t in step.inputs], step.inputs[0]
            result, shapes = longer[step.result], [tensor.shape for tensor in inputs]
            found = step.operation.lengthened(rates[step.result].axis, shapes, result.shape)
            if found is None:
                return None
            if found[1] and x is not source:
                inputs[0] = masked(x)
            step = Step(found[0], tuple(inputs), result, step.number)
        steps[step.result] = step

    outputs = tuple(longer[tensor] for tensor in graph.outputs)
    files = (longer[source], *outputs, *masks.values())
    operands = {t: Spec(t.shape, t.dtype, Chunks([1] * len(t.shape))) for t in files}
    return Lengthened(Graph(tuple(steps.values()), outputs), operands, [ones for _, ones in masks])
