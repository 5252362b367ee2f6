"""A stage: the steps that lead from some whole tensors to others. The tiler cuts it."""

import math
from dataclasses import replace
from typing import NamedTuple

from convws._core.geometry import Shape
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.operators.norms import Moments
from convws._network.planning.crop import Cropped, Part, Walk, crop, signature, walk
from convws._tiler.grid import Band, Span, Tile


class Stage(NamedTuple):
    """With a `reduction`, the tiles are those of its input, and each adds to its result."""

    graph: Graph
    reduction: Step | None = None

    @classmethod
    def of(cls, own: Graph) -> "Stage":
        if not isinstance((last := own.steps[-1]).operation, Moments):
            return cls(own)
        return cls(Graph(own.steps[:-1], last.inputs), last)

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.graph.steps, *filter(None, [self.reduction]))

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return (self.reduction.result,) if self.reduction else self.graph.outputs

    @property
    def largest(self) -> Tensor:
        """The output that the grid is laid over. The others are cut in proportion."""
        return max(self.graph.outputs, key=lambda tensor: math.prod(tensor.shape))

    @property
    def shape(self) -> Shape:
        return self.largest.shape

    @property
    def whole(self) -> Graph:
        return Graph(self.steps, self.targets)

    def walk(self, outputs: Span) -> Walk:
        (axis, elements), size = outputs, self.shape[outputs.axis]
        wanted: dict[Tensor, Part] = {}
        for tensor in self.graph.outputs:
            if axis >= len(tensor.shape):
                wanted |= {tensor: None} if elements.start == 0 else {}
                continue
            start, stop = (
                end * tensor.shape[axis] // size for end in (elements.start, elements.stop)
            )
            wanted |= {tensor: Span(axis, range(start, stop))} if start < stop else {}
        return walk(self.graph, wanted)

    def band(self, outputs: Span) -> Band:
        found, (axis, elements) = self.walk(outputs), outputs
        spans = {t: held for t, held in found.held.items() if t not in found.cuts}
        if self.reduction:
            spans[self.reduction.result] = [None if axis else outputs]
        else:
            spans |= {tensor: [part] for tensor, part in found.wanted.items()}
        starts = [part.elements.start for held in found.held.values() for part in held if part]
        # A smaller output moves on even through bands that have none of it.
        lengths = (t.shape[axis] for t in self.graph.outputs if axis < len(t.shape))
        starts += (elements.start * length // self.shape[axis] for length in lengths)
        return Band(outputs, signature(self.graph, found), spans, starts)

    def cropped(self, tile: Tile, adds: bool = True) -> Cropped:
        graph, origins = crop(self.graph, [self.walk(band.outputs) for band in tile.bands])
        if self.reduction is None:
            return Cropped(graph, origins)
        (operation, _, moments, number), (x,) = self.reduction, graph.outputs
        assert isinstance(operation, Moments)
        result = replace(moments, shape=(x.shape[0], *moments.shape[1:]))
        last = Step(replace(operation, adds=adds), (x,), result, number)
        graph = Graph((*graph.steps, last), (result,))
        sources = {tensor: origins[tensor] for tensor in graph.sources() if tensor in origins}
        return Cropped(graph, {**sources, result: (moments, (0,) * len(tile.bands))})
