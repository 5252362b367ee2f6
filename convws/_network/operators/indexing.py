"""Repeating, gathering and assigning by constant indices, as views and their concatenations."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from convws._core.arrays import Array
from convws._core.geometry import Shape
from convws._network.building.graph import Tensor
from convws._network.building.recording import Symbol, UnsupportedError, Value
from convws._network.operators.elementwise import alike
from convws._network.operators.joining import Concat, concat
from convws._network.operators.onnx_nodes import Computed, integers, onnx_node, read_axis
from convws._network.operators.views import View, reshape, sliced_along, view

_MOST_PARTS = 4096  # of one concatenation


def broadcast_to(x: Value, shape: Shape) -> Value:
    added = len(shape) - x.ndim
    own = ((a, 1) if size == shape[added + a] else (None, 0) for a, size in enumerate(x.shape))
    return view(x, View((*[(None, 0)] * added, *own), (0,) * x.ndim), shape)


def _runs(indices: Array) -> Iterator[tuple[int, int, int]]:
    """Yield the start, the step and the length of runs of evenly spaced indices."""
    steps, first = np.diff(indices), 0
    bends = np.append(np.flatnonzero(np.diff(steps)) + 1, len(steps))
    while first < len(indices):
        last = int(bends[np.searchsorted(bends, first, "right")]) if first < len(steps) else first
        yield int(indices[first]), int(steps[first]) if last > first else 1, last + 1 - first
        first = last + 1


def _within(indices: Array, sizes: Any) -> Array:
    if ((indices < -np.array(sizes)) | (indices >= sizes)).any():
        raise ValueError(f"an index is not among {sizes} elements")
    wrapped: Array = indices.astype(np.int64) % np.maximum(sizes, 1)
    return wrapped


def take(x: Value, indices: Array, axis: int) -> Value:
    """The indices lie along one axis, and none is negative."""
    parts: list[Value] = []
    for run in _runs(indices) if len(indices) else [(0, 1, 0)]:
        if len(parts) == _MOST_PARTS:
            raise ValueError(f"its indices may have at most {_MOST_PARTS} evenly spaced runs")
        parts.append(sliced_along(x, axis, *run))
    return parts[0] if len(parts) == 1 else concat(parts, axis)


def _factors(indices: Array) -> list[Array] | None:
    """Return the indices on each axis, if these tuples are all their combinations, in order."""
    tuples = indices.reshape(-1, indices.shape[-1])
    factors, count = list[Array](), len(tuples)
    for column in tuples.T:
        if indices.ndim - 1 == tuples.shape[1]:
            length = indices.shape[len(factors)]
        else:
            length = len(np.unique(column))
        if not length or count % length:
            return None
        count //= length
        factors.append(column[: count * length : count])
    grid = np.stack(np.meshgrid(*factors, indexing="ij"), -1).reshape(-1, len(factors))
    return factors if np.array_equal(grid, tuples) else None


def _grid(indices: Symbol, sizes: Shape) -> list[Array] | None:
    """As `_factors`, for indices that were too many to fold: a stack of constants, broadcast."""
    writers = indices._recording.writers

    def viewed(tensor: Tensor) -> Any:
        if (step := writers.get(tensor)) is None or not isinstance(step.operation, View):
            return tensor.constant
        source = viewed(step.inputs[0])
        return None if source is None else view(source, step.operation, tensor.shape)

    step, rank = writers.get(indices._tensor), indices.ndim - 1
    if step is None or step.operation != Concat(rank) or len(step.inputs) != rank:
        return None
    factors = []
    for axis, column in enumerate(map(viewed, step.inputs)):
        if column is None or column.shape[-1] != 1:
            return None
        stored = column[tuple(slice(None if stride else 1) for stride in column.strides)]
        line = column[tuple(slice(None if a == axis else 1) for a in range(rank))]
        if (stored != line).any():
            return None
        factors.append(_within(line.ravel(), sizes[axis]))
    return factors


@onnx_node("Expand")
def _read_expand(x: Computed, shape: Array) -> Any:
    return broadcast_to(x, np.broadcast_shapes(x.shape, integers(shape)))


@onnx_node("Tile")
def _read_tile(x: Computed, repeats: Array) -> Any:
    if len(counts := integers(repeats)) != x.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeats must be {x.ndim} numbers, none negative; got {counts}")
    for axis, (size, count) in enumerate(zip(x.shape, counts)):
        if count != 1 and (size == 1 or count == 0):
            x = sliced_along(x, axis, 0, 0, size * count)
        elif count > _MOST_PARTS:
            raise ValueError(f"it may repeat an axis at most {_MOST_PARTS} times")
        elif count > 1:
            x = concat([x] * count, axis)
    return x


@onnx_node("Gather")
def _read_gather(x: Computed, indices: Array, *, axis: int = 0) -> Any:
    size = x.shape[axis := read_axis(axis, x.ndim)]
    y = take(x, _within(indices, size).ravel(), axis)
    return reshape(y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@onnx_node("GatherND")
def _read_gather_nd(x: Computed, indices: Array, *, batch_dims: int = 0) -> Any:
    rank = batch_dims + indices.shape[-1]
    if not 0 <= batch_dims < min(indices.ndim, rank) or rank > x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not suit {x.ndim} axes")
    samples = np.indices(indices.shape[:-1])[:batch_dims]
    indices = np.concatenate([np.moveaxis(samples, 0, -1), indices], -1, dtype=np.int64)
    indices, shape = _within(indices, x.shape[:rank]), (*indices.shape[:-1], *x.shape[rank:])
    if factors := _factors(indices):
        for axis, own in enumerate(factors):
            x = take(x, own, axis)
        return reshape(x, shape)
    flat = np.ravel_multi_index(tuple(indices.reshape(-1, rank).T), x.shape[:rank])
    rows = reshape(x, (math.prod(x.shape[:rank]), *x.shape[rank:]))
    return reshape(take(rows, np.asarray(flat), 0), shape)


def _assigned(x: Value, factors: list[Array], axis: int, part: Value) -> Value:
    """Return `x` with the elements that these indices choose, from `axis` on, replaced."""
    if axis == len(factors):
        return part
    chosen, size = factors[axis], x.shape[axis]
    part = _assigned(take(x, chosen, axis), factors, axis + 1, part)
    places = np.arange(size, dtype=int)
    places[chosen] = np.arange(len(chosen)) + 2 * size  # so far off that no run joins the two
    pieces = []
    runs: list[Array] = np.split(places, np.flatnonzero(np.diff(places >= size)) + 1)
    for run in runs:
        is_new = run[0] >= size
        pieces.append(take(part, run - 2 * size, axis) if is_new else take(x, run, axis))
    return pieces[0] if len(pieces) == 1 else concat(pieces, axis)


@onnx_node("ScatterND")
def _read_scatter_nd(
    x: Computed, indices: Computed, updates: Computed, *, reduction: Literal["none"] = "none"
) -> Any:
    x = indices._constant(x) if isinstance(indices, Symbol) and not isinstance(x, Symbol) else x
    (x, updates), rank = alike(x, updates), indices.shape[-1]
    if updates.shape != (*indices.shape[:-1], *x.shape[rank:]):
        raise ValueError(f"updates of shape {updates.shape} do not suit indices of {indices.shape}")
    if 0 in indices.shape:
        return x
    is_large = isinstance(indices, Symbol)
    factors = _grid(indices, x.shape) if is_large else _factors(_within(indices, x.shape[:rank]))
    if factors is None or any(np.count_nonzero(np.diff(f) != 1) > _MOST_PARTS for f in factors):
        raise UnsupportedError("indices that are not those of a slice")
    return _assigned(x, factors, 0, reshape(updates, (*map(len, factors), *x.shape[rank:])))
