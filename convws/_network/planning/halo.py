"""Approximate tiling: each tile runs as an image of its own, with a halo of the input around it."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from convws._core.arrays import Spec
from convws._core.geometry import Shape, round_up
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.trace import Trace
from convws._network.limits import Limits
from convws._network.operators.layers import Convolve
from convws._network.operators.views import View
from convws._network.planning.arena_plan import partitioner_for, room_for_tensors
from convws._network.planning.rolling import rates_behind
from convws._network.planning.stage_costs import MOST_WORK
from convws._tiler.grid import Span
from convws._tiler.sizing import TileEstimate, ever_smaller

Spans = tuple[Span, ...]  # along one axis: the input's window, and then each output's part


class _SpatialAxis(NamedTuple):
    axis: int  # the input's
    size: int
    stride: int  # the model's total, to which windows keep
    outputs: Sequence[tuple[int, Fraction, int]]  # each one's axis, scale and size
    halo: int = 0

    def band(self, extent: int, index: int) -> Spans:
        start, stop = index * extent, (index + 1) * extent
        halo = round_up(self.halo, self.stride)
        window = range(max(start - halo, 0), min(stop + halo, self.size))
        parts = (
            Span(axis, range(int(start * scale), int(stop * scale) if stop < self.size else size))
            for axis, scale, size in self.outputs
        )
        return Span(self.axis, window), *parts

    def bands(self, extent: int) -> list[Spans]:
        return [self.band(extent, index) for index in range(math.ceil(self.size / extent))]


def _not_a_map(reason: str) -> ValueError:
    return ValueError(f"with halo, each result must be a map of the input at some scale; {reason}")


def _spatial_axes(traced: Trace, halo: Shape) -> list[_SpatialAxis]:
    """Return the input's axes that the outputs follow, but for the batch and the channels."""
    graph, source = traced.graph, traced.source
    if not traced.keeps_batch and source.shape[0] > 1:
        raise ValueError("with halo, x must have one sample, since this model mixes them")
    layers = [step.result for step in graph.steps if isinstance(step.operation, Convolve)]
    outputs, strides = defaultdict(list), defaultdict[int, int](lambda: 1)
    for output in graph.outputs:
        for axis in range(1, len(output.shape)):
            rates, _ = rates_behind(graph, output, axis)
            is_channels = any(rates[t].axis == 1 for t in layers if t in rates)
            if source in rates and not is_channels and (layers or axis > 1):
                own, rows = rates[source]
                outputs[own].append((axis, 1 / rows, output.shape[axis]))
                scales = (r.rows / rows for t, r in rates.items() if t.shape[r.axis] > 1)
                strides[own] = math.lcm(strides[own], *(scale.denominator for scale in scales))
    if len(outputs) != len(halo) or any(
        len(each) != len(graph.outputs) for each in outputs.values()
    ):
        shapes = ", ".join(str(tensor.shape) for tensor in graph.outputs)
        raise _not_a_map(f"this model takes {source.shape} to {shapes}")
    for axis, each in outputs.items():
        for _, scale, size in each:
            if abs(size - scale * source.shape[axis]) >= max(Fraction(1), scale * strides[axis]):
                raise _not_a_map(f"this model takes {source.shape[axis]} elements to {size}")
    return [
        _SpatialAxis(axis, source.shape[axis], strides[axis], outputs[axis], own)
        for axis, own in zip(sorted(outputs), halo, strict=True)
    ]


class HaloTiles(NamedTuple):
    """Tiles that run one graph, which writes only their own parts of the outputs."""

    graph: Graph
    source: Tensor
    bands: Sequence[Sequence[Spans]]  # by axis

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.source, *self.graph.outputs


class HaloTiler:
    def __init__(self, traced: Trace, trace: Callable[[Shape], Trace], halo: Shape) -> None:
        self._traced, self._trace, self._axes = traced, trace, _spatial_axes(traced, halo)

    def _geometry(self, axis: _SpatialAxis, spans: Spans) -> tuple[int, tuple[range, ...]]:
        """Return a window's length, and where each output's part lies in the window's own."""
        (_, window), *parts = spans
        corners = (int(window.start * scale) for _, scale, _ in axis.outputs)
        own = (range(p.start - at, p.stop - at) for (_, p), at in zip(parts, corners))
        return len(window), tuple(own)

    def _tiles(self, bands: Sequence[Sequence[Spans]]) -> HaloTiles:
        geometry = [self._geometry(axis, each[0]) for axis, each in zip(self._axes, bands)]
        lengths = {axis.axis: length for axis, (length, _) in zip(self._axes, geometry)}
        shape = self._traced.source.shape
        traced = self._trace(tuple(lengths.get(axis, size) for axis, size in enumerate(shape)))
        graph, source = traced.graph, traced.source
        if traced.keeps_batch:
            graph, new = graph.with_batch(1)
            source = new[source]
        crops = []
        for i, whole in enumerate(graph.outputs):
            region = list(map(range, whole.shape))
            for axis, (length, parts) in zip(self._axes, geometry):
                if parts[i].stop > whole.shape[own := axis.outputs[i][0]]:
                    raise _not_a_map(f"this model takes {length} elements to {whole.shape[own]}")
                region[own] = parts[i]
            view = View.at(tuple(each.start for each in region))
            part = Tensor(tuple(map(len, region)), whole.dtype)
            crops.append(Step(view, (whole,), part, len(graph.steps) + i))
        graph = Graph((*graph.steps, *crops), tuple(step.result for step in crops))
        return HaloTiles(graph, source, bands)

    def cut(self, extents: Shape) -> list[HaloTiles]:
        """Return the tiles of each shape, beginning with the most common."""
        groups = []
        for axis, extent in zip(self._axes, extents):
            alike = defaultdict(list)
            for spans in axis.bands(extent):
                alike[self._geometry(axis, spans)].append(spans)
            groups.append(sorted(alike.values(), key=lambda each: -len(each)))
        return [self._tiles(bands) for bands in itertools.product(*groups)]

    def _sizes(self) -> Iterator[TileEstimate]:
        def estimate(extents: Shape) -> TileEstimate:
            halos = (round_up(axis.halo, axis.stride) for axis in self._axes)
            windows = [min(n + 2 * halo, a.size) for a, n, halo in zip(self._axes, extents, halos)]
            counts = (math.ceil(axis.size / n) for axis, n in zip(self._axes, extents))
            work = math.prod(counts) * math.prod(windows) / math.prod(sizes)
            return TileEstimate(extents, math.prod(windows), work if work < MOST_WORK else math.inf)

        sizes, strides = zip(*((axis.size, axis.stride) for axis in self._axes))
        return ever_smaller(sizes, estimate, [strides], factor=1.3)

    def choose(self, specs: Sequence[Spec], limits: Limits) -> Shape | None:
        """Return the tiles' extents, or None if the input fits with no work repeated."""
        sizes, room = list(self._sizes()), room_for_tensors(limits)

        @functools.cache
        def cycles(index: int) -> float:
            """Estimate the time of all tiles, which is infinite unless one fits."""
            extents = sizes[index].extents
            counts = [math.ceil(axis.size / n) for axis, n in zip(self._axes, extents)]
            middle = [[a.band(n, (c - 1) // 2)] for a, n, c in zip(self._axes, extents, counts)]
            tiles = self._tiles(middle)
            partitioner = partitioner_for(tiles.graph, dict(zip(tiles.operands, specs)), limits)
            found = partitioner.fastest(room, is_lean=True)
            return math.prod(counts) * found.cycles if found else math.inf

        if cycles(0) < math.inf or len(sizes) == 1:
            return None
        last = len(sizes) - 1
        best = bisect.bisect(range(last), False, lo=1, key=lambda i: cycles(i) < math.inf)
        while best < last and cycles(best + 1) < cycles(best):
            best += 1
        return sizes[best].extents
