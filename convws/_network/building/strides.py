"""A model's total stride on each axis, from its graph at a round size."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from convws._core.geometry import Shape
from convws._network.building.graph import Graph, Tensor
from convws._network.building.recording import UnsupportedError
from convws._network.building.trace import Trace
from convws._network.inputs import Sizes
from convws._network.operators.layers import Convolve
from convws._network.operators.pooling import Pool
from convws._network.operators.views import Reshape
from convws._tiler.grid import Span

_ROUND_SIZES = (256, 2**6 * 3**2, 2**9 * 3 * 5, 2**8 * 3**2 * 5**2 * 7)  # tried in turn
_MOST_ELEMENTS = 2**34  # a model may make constants as large as its input, or loop over a size

Tracer = Callable[[Sequence[Shape]], Trace]


class Scale(NamedTuple):
    """How an axis of a tensor follows one of an input."""

    source: tuple[int, int]  # the input's number, and its axis
    scale: Fraction


class Strides(NamedTuple):
    inputs: Sequence[Shape]  # 1 on the axes that no window slides along
    outputs: Sequence[Mapping[int, Scale]]  # by axis; empty unless it is a map of an input


def flattens(graph: Graph) -> bool:
    """Only the first of some joined axes can be followed. The others are taken to be like it."""
    reshapes = (step for step in graph.steps if isinstance(step.operation, Reshape))
    return any(len(step.result.shape) < len(step.inputs[0].shape) for step in reshapes)


def works(tracer: Tracer, shapes: Sequence[Shape]) -> Trace | None:
    try:
        return tracer(shapes)
    except UnsupportedError:
        raise
    except Exception:  # a model may refuse a size that it was not given by any error
        return None


def _round_shapes(shapes: Sequence[Shape], sizes: Sequence[Sizes | None]) -> Iterator[list[Shape]]:
    """The spatial axes are unknown, so try those of each usual layout in turn."""
    layouts = slice(2, None), slice(1, -1), slice(None), slice(-1), slice(1, None)
    for size in _ROUND_SIZES:
        for layout in layouts:
            rounded = []
            for shape, declared in zip(shapes, sizes):
                free = [a for a, n in enumerate(declared or ()) if a and n is None]
                spatial = [a for a in range(len(shape))[layout] if a in free or not free]
                rounded.append(tuple(size if a in spatial else n for a, n in enumerate(shape)))
            if max(map(math.prod, rounded)) <= _MOST_ELEMENTS:
                yield rounded


def _strides(traced: Trace, shapes: Sequence[Shape]) -> Strides | None:
    """Return None unless every axis that a window slides along had a round size."""
    scales: dict[Tensor, dict[int, Scale]] = {
        source: {axis: Scale((i, axis), Fraction(1)) for axis in range(len(source.shape))}
        for i, source in enumerate(traced.sources)
    }
    steps: dict[tuple[int, int], int] = {}
    for operation, inputs, result, _ in traced.graph.steps:
        own, sizes = scales.setdefault(result, {}), [tensor.shape for tensor in inputs]
        for axis, size in enumerate(result.shape):
            cut = size and operation.restricted(Span(axis, range(size)), sizes, result.shape)
            for i, window in cut.windows.items() if cut else ():
                if cut and window and (known := scales.get(inputs[i], {}).get(window.axis)):
                    own.setdefault(
                        axis, Scale(known.source, known.scale / cut.scaled(Fraction(1), i))
                    )
            slides = isinstance(operation, (Convolve, Pool)) and axis > 1
            if axis in own and (slides or own[axis].source in steps):
                source, scale = own[axis]
                steps[source] = math.lcm(steps.get(source, 1), scale.denominator)
    if flattens(traced.graph):
        steps = dict.fromkeys(steps, math.lcm(*steps.values()))
    if any(traced.sources[i].shape[axis] % step for (i, axis), step in steps.items()):
        return None
    outputs = []
    for output in traced.graph.outputs:
        own = {axis: each for axis, each in scales[output].items() if each.source in steps}
        follows = {each.source for each in own.values()}
        is_map = all(
            source in follows for source in steps if any(source[0] == i for i, _ in follows)
        )
        outputs.append(own if is_map else {})
    totals = [tuple(steps.get((i, a), 1) for a in range(len(s))) for i, s in enumerate(shapes)]
    return Strides(totals, outputs)


def find(tracer: Tracer, shapes: Sequence[Shape], sizes: Sequence[Sizes | None]) -> Strides | None:
    tried = []
    for rounded in _round_shapes(shapes, sizes):
        if rounded not in tried:
            tried.append(rounded)
            if (traced := works(tracer, rounded)) and (found := _strides(traced, shapes)):
                return found
    return None
