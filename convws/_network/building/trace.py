"""Tracing a model: calling it on stand-ins, and taking the graph that they record."""

from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from convws._core.arrays import Array
from convws._core.geometry import DType, Shape
from convws._core.regions import Region
from convws._network.building.graph import Graph, Tensor
from convws._network.building.recording import Recording
from convws._network.building.simplify import simplify
from convws._network.building.stand_in import Traced
from convws._network.operators import layers


@dataclass(frozen=True, eq=False)
class Trace:
    sources: tuple[Tensor, ...]
    graph: Graph
    returns_tuple: bool
    keeps_batch: bool  # so that it serves for any number of samples, a few at a time
    windows: tuple[tuple[int, Region], ...] = ()  # a region's sources: each an input, in part

    def at_batch(self, samples: int) -> "Trace":
        """Return the trace of a whole call."""
        if not self.keeps_batch:
            return self
        graph, new = self.graph.with_batch(samples, self.sources)
        return Trace(tuple(map(new.__getitem__, self.sources)), graph, self.returns_tuple, False)

    def borrowed_arrays(self) -> dict[str, Array]:
        """Return the caller's own weights and biases, by the names that errors give them."""
        arrays = {}
        for layer, _, _, number in self.graph.steps:
            if isinstance(layer, layers.Convolve) and layer.weights.is_borrowed:
                arrays[f"the w of step {number}"] = layer.weights.w
                if layer.weights.bias is not None:
                    arrays[f"the bias of step {number}"] = layer.weights.bias
        return arrays


def trace(
    model: Callable[..., Any],
    shapes: Sequence[Shape],
    dtypes: Sequence[DType],
    snapshots: MutableMapping[Hashable, Array],
) -> Trace:
    recording, sources = Recording(snapshots), tuple(map(Tensor, shapes, dtypes))
    try:
        returned = model(*(Traced(recording, source) for source in sources))
    finally:
        recording.is_open = False
    is_tuple = isinstance(returned, (tuple, list))
    results = returned if is_tuple else [returned]
    if not results or not all(isinstance(r, Traced) and r._recording is recording for r in results):
        raise TypeError(
            f"{recording.place('return')}: model must return arrays made from its input, "
            f"one or a tuple; got {returned!r}"
        )
    graph = Graph(tuple(recording.writers.values()), tuple(r._tensor for r in results))
    has_batch = all(shapes) and len({shape[0] for shape in shapes}) == 1
    return Trace(sources, simplify(graph), is_tuple, recording.keeps_batch and has_batch)
