"""Approximate tiling: each tile runs as an image of its own, with a halo of the input around it."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from convws._core.geometry import Shape, round_up
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.strides import flattens
from convws._network.building.trace import Trace
from convws._network.limits import Limits
from convws._network.operators.layers import Convolve
from convws._network.operators.views import View
from convws._network.planning.arena_plan import partitioner_for, room_for_tensors
from convws._network.planning.rolling import Rate, rates_behind
from convws._network.planning.stage_costs import MOST_WORK
from convws._tiler.grid import Span
from convws._tiler.sizing import TileEstimate, ever_smaller

_ROOM_SHARE = 0.9  # the rest is for copies from files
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

    def check_scale(self, output: int, length: int, found: int) -> None:
        """Strides may round a size, but nothing else may change it."""
        scale = self.outputs[output][1]
        if abs(found - scale * length) >= max(Fraction(1), scale * self.stride):
            raise _not_a_map(
                f"this model takes {length} elements to {found}, not {scale} times as many"
            )

    def bands(self, extent: int) -> list[Spans]:
        return [self.band(extent, index) for index in range(math.ceil(self.size / extent))]


def _not_a_map(reason: str) -> ValueError:
    return ValueError(f"with halo, each result must be a map of the input at some scale; {reason}")


def _is_reversed(traced: Trace, rates: Mapping[Tensor, Rate], output: Tensor) -> bool:
    """Whether an output reads the input backwards. A short reversed view is only padding."""
    directions = defaultdict(set, {output: {1}})
    for operation, inputs, result, _ in reversed(traced.graph.steps):
        turn = 1
        if isinstance(operation, View) and result in rates:
            origin, step = operation.axes[axis := rates[result].axis]
            if origin is not None and 2 * result.shape[axis] > inputs[0].shape[origin]:
                turn = -1 if step < 0 else 1
        for tensor in filter(rates.__contains__, inputs):
            directions[tensor] |= {turn * each for each in directions[result]}
    return -1 in directions[traced.sources[0]]


def _spatial_axes(traced: Trace, halo: Shape) -> list[_SpatialAxis]:
    """Return the input's axes that the outputs follow, but for the batch and the channels."""
    graph, source = traced.graph, traced.sources[0]
    if len(traced.sources) > 1:
        raise ValueError("halo is for models of one input")
    first = 1 if traced.keeps_batch or source.shape[0] == 1 else 0
    layers = [step.result for step in graph.steps if isinstance(step.operation, Convolve)]
    followed = {
        (output, axis): rates
        for output in graph.outputs
        for axis in range(first, len(output.shape))
        if source in (rates := rates_behind(graph, output, axis)[0])
    }
    spatial = {
        rates[source].axis
        for rates in followed.values()
        if any(rates[t].axis > 1 for t in layers if t in rates)
    }
    if not spatial or len(halo) not in (1, len(spatial)):
        spatial = set(range(2 * first, len(source.shape)))
    if len(halo := halo * len(spatial) if len(halo) == 1 else halo) != len(spatial):
        raise ValueError(f"halo must have one integer for each of {len(spatial)} axes, got {halo}")
    axes = []
    for own, width in zip(sorted(spatial), halo, strict=True):
        found = {at: rates for at, rates in followed.items() if rates[source].axis == own}
        if [output for output, _ in found] != list(graph.outputs):
            raise _not_a_map(f"a step, such as a reshape or a global pool, takes axis {own} whole")
        outputs, stride = [], 1
        for (output, axis), rates in found.items():
            if _is_reversed(traced, rates, output):
                raise _not_a_map(f"this model reverses axis {own}")
            outputs.append((axis, 1 / (rows := rates[source].rows), output.shape[axis]))
            scales = (rate.rows / rows for t, rate in rates.items() if t.shape[rate.axis] > 1)
            stride = math.lcm(stride, *(scale.denominator for scale in scales))
        axes.append(_SpatialAxis(own, source.shape[own], stride, outputs, width))
        for index, (_, _, size) in enumerate(outputs):
            axes[-1].check_scale(index, source.shape[own], size)
    common = math.lcm(*(axis.stride for axis in axes))
    return [axis._replace(stride=common) for axis in axes] if flattens(graph) else axes


class HaloTiles(NamedTuple):
    """Tiles that run one graph, which writes only their own parts of the outputs."""

    graph: Graph
    source: Tensor
    bands: Sequence[Sequence[Spans]]  # by axis
    most_work: float = MOST_WORK  # of its plan, so that all tiles together keep to the limit

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.source, *self.graph.outputs


class HaloTiler:
    def __init__(
        self, traced: Trace, trace: Callable[[Sequence[Shape]], Trace], halo: Shape
    ) -> None:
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
        shape = self._traced.sources[0].shape
        shape = tuple(lengths.get(axis, size) for axis, size in enumerate(shape))
        try:
            traced = self._trace([shape])
        except ValueError as error:
            raise ValueError(
                f"with halo, the model must run on a tile of {shape}: {error}"
            ) from error
        traced = traced.at_batch(1)
        graph, (source,) = traced.graph, traced.sources
        crops = []
        for i, whole in enumerate(graph.outputs):
            region = list(map(range, whole.shape))
            for axis, (length, parts) in zip(self._axes, geometry):
                axis.check_scale(i, length, whole.shape[own := axis.outputs[i][0]])
                if parts[i].stop > whole.shape[own]:
                    raise _not_a_map(f"this model takes {length} elements to {whole.shape[own]}")
                region[own] = parts[i]
            view = View.at(tuple(each.start for each in region))
            part = Tensor(tuple(map(len, region)), whole.dtype)
            crops.append(Step(view, (whole,), part, len(graph.steps) + i))
        graph = Graph((*graph.steps, *crops), tuple(step.result for step in crops))
        return HaloTiles(graph, source, bands)

    def _cut(self, extents: Shape) -> list[HaloTiles]:
        """Return the tiles of each shape, beginning with the most common, or else the largest."""
        groups = []
        for axis, extent in zip(self._axes, extents):
            alike = defaultdict(list)
            for spans in axis.bands(extent):
                alike[self._geometry(axis, spans)].append(spans)
            groups.append(
                sorted(alike.values(), key=lambda each: (-len(each), -len(each[0][0].elements)))
            )
        tiles = [self._tiles(bands) for bands in itertools.product(*groups)]
        most_work = max(1, MOST_WORK / self._work(tiles))
        return [each._replace(most_work=most_work) for each in tiles]

    def _work(self, groups: Sequence[HaloTiles]) -> float:
        """Return the multiplications of all tiles, each computed once, over those of one sample."""
        tiles = sum(
            math.prod(map(len, each.bands)) * each.graph.multiplications() for each in groups
        )
        whole = self._traced.at_batch(1).graph.multiplications()
        return tiles / whole if whole else 1

    def _sizes(self) -> Iterator[TileEstimate]:
        def estimate(extents: Shape) -> TileEstimate:
            halos = (round_up(axis.halo, axis.stride) for axis in self._axes)
            windows = [min(n + 2 * halo, a.size) for a, n, halo in zip(self._axes, extents, halos)]
            counts = (math.ceil(axis.size / n) for axis, n in zip(self._axes, extents))
            work = math.prod(counts) * math.prod(windows) / math.prod(sizes)
            return TileEstimate(extents, math.prod(windows), work if work < MOST_WORK else math.inf)

        sizes, strides = zip(*((axis.size, axis.stride) for axis in self._axes))
        return ever_smaller(sizes, estimate, [strides], factor=1.3)

    def choose(self, limits: Limits) -> list[HaloTiles]:
        """Return the tiles, or none if an exact plan fits and is no slower.

        They decide the values, so they do not depend on how the arrays are stored.
        """
        sizes, room = list(self._sizes()), _ROOM_SHARE * room_for_tensors(limits)

        @functools.cache
        def cycles(index: int, is_lean: bool = True) -> float:
            """Estimate the time of all tiles, which is infinite unless one fits."""
            extents = sizes[index].extents
            counts = [math.ceil(axis.size / n) for axis, n in zip(self._axes, extents)]
            middle = [[a.band(n, (c - 1) // 2)] for a, n, c in zip(self._axes, extents, counts)]
            found = partitioner_for(self._tiles(middle).graph, {}, limits).fastest(
                room, False, is_lean
            )
            return math.prod(counts) * found.cycles if found else math.inf

        if cycles(0) < math.inf or len(sizes) == 1:
            return []
        last = len(sizes) - 1
        best = bisect.bisect(range(last), False, lo=1, key=lambda i: cycles(i) < math.inf)
        while best < last and cycles(best + 1) < cycles(best):
            best += 1
        is_exact_better = cycles(0, False) < math.inf and cycles(0, False) <= cycles(best)
        return [] if is_exact_better else self._cut(sizes[best].extents)
