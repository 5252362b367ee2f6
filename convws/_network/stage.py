"""A stage: the steps that lead from some whole tensors to others, and its grid of tiles."""

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from convws._core.regions import Region, whole
from convws._network.crop import Choice, Cropped, Part, Walk, crop, signature, walk
from convws._network.graph import Graph, Step, Tensor
from convws._network.operations import Moments, Span

# An axis with more bands than this is refused if so many walks find no pattern in them.
_MOST_UNEVEN_BANDS, _MOST_WALKS = 2**20, 2000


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


class _GridAxis:
    """The bands of one axis. Their kinds are found without walking through every one."""

    def __init__(self, stage: Stage, axis: int, edges: Sequence[int]) -> None:
        self._stage, self._axis, self._edges, self.length = stage, axis, edges, len(edges) - 1
        self.examples: list[tuple[int, range]] = []  # of each kind
        self._kinds: dict[Hashable, int] = {}
        walked = functools.cache(self._walk)
        pending = [range(self.length)]
        while pending:
            indices = pending.pop()
            if self.length > _MOST_UNEVEN_BANDS and walked.cache_info().currsize > _MOST_WALKS:
                raise ValueError(
                    f"a result of shape {stage.largest.shape} needs {self.length} tiles along axis "
                    f"{axis}, which do not repeat; at most 2**20 such tiles can be planned"
                )
            # A start is a line, rounded. If its first step is also its mean step, all are equal.
            samples = [walked(i) for i in (*indices[:2], indices[-1])]
            is_even = len({band.kind for band, _ in samples}) == 1 and all(
                starts[-1] - starts[0] == (len(indices) - 1) * (starts[1] - starts[0])
                for starts in zip(*(starts for _, starts in samples))
            )
            if len(indices) > 1 and not (is_even and isinstance(edges, range)):
                pending += indices[len(indices) // 2 :], indices[: len(indices) // 2]
        self.middle_kind = walked((self.length - 1) // 2)[0].kind

    @functools.cached_property
    def bands(self) -> list[Band]:
        planned = len(self.examples)
        bands = [self._walk(index)[0] for index in range(self.length)]
        assert len(self.examples) == planned, "the arena was not sized for every kind of tile"
        return bands

    def _walk(self, index: int) -> tuple[Band, list[int]]:
        """Return a band, and where each part of each tensor starts in it."""
        stage, axis = self._stage, self._axis
        elements = range(stage.largest.shape[axis])[self._edges[index] : self._edges[index + 1]]
        way = stage.walk(axis, elements)
        kind = self._kinds.setdefault(signature(stage.graph, way), len(self._kinds))
        if kind == len(self.examples):
            self.examples.append((axis, elements))
        parts = {t: held for t, held in way.held.items() if t not in way.cuts}
        if stage.reduction:
            parts[stage.reduction.result] = [None if axis else Span(0, elements)]
        else:
            parts |= {tensor: [part] for tensor, part in way.wanted.items()}
        starts = [part.elements.start for held in way.held.values() for part in held if part]
        # A smaller output moves on even through bands that have none of it.
        lengths = (t.shape[axis] for t in stage.graph.outputs if axis < len(t.shape))
        starts += (elements.start * length // stage.largest.shape[axis] for length in lengths)
        return Band(kind, parts), starts


class Grid:
    def __init__(self, stage: Stage, edges: Mapping[int, Sequence[int]]) -> None:
        """`edges` are those of the tiles, on each axis that is cut. The last may overshoot."""
        self.stage = stage
        self._axes = [_GridAxis(stage, axis, ends) for axis, ends in edges.items()]

    @property
    def bands(self) -> list[list[Band]]:
        return [axis.bands for axis in self._axes]

    @property
    def total(self) -> int:
        return math.prod(axis.length for axis in self._axes)

    def tiles(self) -> Iterator[tuple[Band, ...]]:
        return itertools.product(*self.bands)

    def kinds(self) -> list[Choice]:
        """Return every kind of tile, that of the one in the middle first."""
        middle = tuple(axis.middle_kind for axis in self._axes)
        every = itertools.product(*(range(len(axis.examples)) for axis in self._axes))
        return list(dict.fromkeys([middle, *every]))

    def cropped(self, kind: Choice, adds: bool = True) -> Cropped:
        stage = self.stage
        walks = [stage.walk(*axis.examples[i]) for axis, i in zip(self._axes, kind)]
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
