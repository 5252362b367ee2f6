"""A stage: the steps that lead from some whole tensors to others, and its grid of tiles."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from convws._core.regions import Region, whole
from convws._network.crop import Choice, Cropped, Part, Walk, crop, signature, walk
from convws._network.graph import Graph, Step, Tensor
from convws._network.operations import Moments, Span


class Stage(NamedTuple):
    """With a `reduction`, the tiles are those of its input, and each adds to its result."""

    graph: Graph
    reduction: Step | None = None

    @classmethod
    def leading_to(
        cls, graph: Graph, targets: Sequence[Tensor], kept: Collection[Tensor]
    ) -> "Stage":
        own = graph.leading_to(targets, kept)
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

    def walk(self, axis: int, elements: range) -> Walk:
        wanted: dict[Tensor, Part] = {}
        size = self.largest.shape[axis]
        for tensor in self.graph.outputs:
            if axis >= len(tensor.shape):
                wanted |= {tensor: None} if elements.start == 0 else {}
                continue
            start, stop = (
                end * tensor.shape[axis] // size for end in (elements.start, elements.stop)
            )
            wanted |= {tensor: Span(axis, range(start, stop))} if start < stop else {}
        return walk(self.graph, wanted)


class Band(NamedTuple):
    """One range of one axis of a grid. A tile is where a band of each axis meets the others."""

    kind: int  # tiles whose bands are of the same kinds have the same graph
    parts: Mapping[Tensor, Sequence[Part]]  # of the stage's sources and targets


class Grid:
    def __init__(self, stage: Stage, edges: Mapping[int, Sequence[int]]) -> None:
        """`edges` are those of the tiles, on each axis that is cut."""
        self.stage = stage
        self.bands: list[list[Band]] = []
        self._examples: list[list[tuple[int, range]]] = []  # of each kind
        for axis, ends in edges.items():
            self._add_axis(axis, list(itertools.starmap(range, itertools.pairwise(ends))))

    def _add_axis(self, axis: int, ranges: Sequence[range]) -> None:
        stage, bands = self.stage, []
        examples: list[tuple[int, range]] = []
        kinds: dict[Hashable, int] = {}
        for elements in ranges:
            way = stage.walk(axis, elements)
            kind = kinds.setdefault(signature(stage.graph, way), len(kinds))
            examples += [(axis, elements)] * (kind == len(examples))
            parts = {t: held for t, held in way.held.items() if t not in way.cuts}
            if stage.reduction:
                parts[stage.reduction.result] = [None if axis else Span(0, elements)]
            else:
                parts |= {tensor: [part] for tensor, part in way.wanted.items()}
            bands.append(Band(kind, parts))
        self.bands.append(bands)
        self._examples.append(examples)

    @property
    def total(self) -> int:
        return math.prod(map(len, self.bands))

    def tiles(self) -> Iterator[tuple[Band, ...]]:
        return itertools.product(*self.bands)

    def kinds(self) -> list[Choice]:
        """Return every kind of tile, that of the one in the middle first."""
        middle = tuple(bands[(len(bands) - 1) // 2].kind for bands in self.bands)
        every = itertools.product(*(range(len(examples)) for examples in self._examples))
        return list(dict.fromkeys([middle, *every]))

    def cropped(self, kind: Choice, adds: bool = True) -> Cropped:
        stage = self.stage
        walks = [stage.walk(*examples[i]) for examples, i in zip(self._examples, kind)]
        graph, ends = crop(stage.graph, walks)
        if stage.reduction is None:
            return Cropped(graph, ends)
        (operation, _, moments, number), (x,) = stage.reduction, graph.outputs
        assert isinstance(operation, Moments)
        result = replace(moments, shape=(x.shape[0], *moments.shape[1:]))
        last = Step(replace(operation, adds=adds), (x,), result, number)
        graph = Graph((*graph.steps, last), (result,))
        sources = {tensor: ends[tensor] for tensor in graph.sources() if tensor in ends}
        return Cropped(graph, {**sources, result: (moments, (0,) * len(walks))})


def region_of(tensor: Tensor, choice: Choice, tile: Sequence[Band]) -> Region:
    region = list(whole(tensor.shape))
    for band, index in zip(tile, choice):
        if part := band.parts[tensor][index]:
            region[part.axis] = part.elements
    return tuple(region)
