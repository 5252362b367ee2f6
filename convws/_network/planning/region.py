"""The graph that computes one region of a model's results, and no more than that needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convws._core.geometry import Shape
from convws._core.regions import Region, shape_of, slices
from convws._network.building.graph import Graph, Step
from convws._network.building.trace import Trace
from convws._network.operators.views import View
from convws._network.planning.crop import crop, walk
from convws._tiler.grid import Span


def _read_region(region: Any, shape: Shape) -> Region:
    items = region if isinstance(region, tuple) else (region,)
    if items.count(...) == 1:
        at = items.index(...)
        items = (*items[:at], *[slice(None)] * (len(shape) - len(items) + 1), *items[at + 1 :])
    if not all(isinstance(item, slice) for item in items):
        raise TypeError(f"region must be a tuple of slices of the result, got {region!r}")
    if len(items) > len(shape) or any(item.step not in (None, 1) for item in items):
        raise ValueError(f"region must have at most {len(shape)} slices, of step 1; got {region!r}")
    parts = (range(size)[item] for size, item in zip(shape, (*items, *[slice(None)] * len(shape))))
    return tuple(part or range(0) for part in parts)


def read_regions(region: Any, shapes: Sequence[Shape], is_tuple: bool) -> tuple[Region, ...]:
    """Several results take a region each, or all the same."""
    has_each = is_tuple and isinstance(region, tuple) and all(type(r) is tuple for r in region)
    if len(given := region if has_each and region else [region] * len(shapes)) != len(shapes):
        raise ValueError(f"region must be one for each of {len(shapes)} results, got {len(given)}")
    parts = tuple(map(_read_region, given, shapes))
    if len(set(map(all, parts))) > 1:
        raise ValueError("region must not be empty for only some of the results")
    return parts


def cropped_to(traced: Trace, regions: Sequence[Region]) -> Trace:
    """`traced` is that of the whole call. Each result has a region, and none is empty."""
    graph, walks = traced.graph, []
    for axis in range(max(map(len, regions))):
        parts = (Span(axis, region[axis]) if axis < len(region) else None for region in regions)
        walks.append(walk(graph, dict(zip(graph.outputs, parts))))
    part, origins = crop(graph, walks)
    views, windows = [], {}
    for tensor, (origin, choice) in origins.items():
        if tensor not in part.outputs:
            held = dict(filter(None, (each.held[origin][i] for each, i in zip(walks, choice))))
            region = tuple(held.get(axis, range(size)) for axis, size in enumerate(origin.shape))
            if origin.constant is None:
                windows[tensor] = traced.sources.index(origin), region
            else:
                views.append(Step(View.at(tuple(own.start for own in region)), (origin,), tensor))
    graph = Graph((*views, *part.steps), part.outputs)
    return Trace(tuple(windows), graph, traced.returns_tuple, False, tuple(windows.values()))


def part_of(target: Any, region: Region) -> Any:
    index: Any = (*slices(region), ...)
    return target[index] if isinstance(target, np.ndarray) else _Shifted(target, region)


class _Shifted:
    """A region of an out-of-core array, as an array."""

    def __init__(self, array: Any, region: Region) -> None:
        self._array, self._region = array, region
        self.shape, self.dtype, self.strides = shape_of(region), array.dtype, array.strides

    def _index(self, index: tuple[slice, ...]) -> tuple[slice, ...]:
        return slices(tuple(own[at] for own, at in zip(self._region, index)))

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        return self._array[self._index(index)]

    def __setitem__(self, index: tuple[slice, ...], values: Any) -> None:
        self._array[self._index(index)] = values
