"""Regions of arrays: their arithmetic, and copying one that reaches into the padding."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from convws._core.geometry import Shape, even_block

Region = tuple[range, ...]  # a range for each axis; indices outside the array are padding


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in region)


def is_inside(region: Region, shape: Shape) -> bool:
    return all(axis.start >= 0 and axis.stop <= size for axis, size in zip(region, shape))


def overlap(first: Region, second: Region) -> Region:
    starts = [max(a.start, b.start) for a, b in zip(first, second)]
    return tuple(range(s, max(s, min(a.stop, b.stop))) for s, a, b in zip(starts, first, second))


def shifted(region: Region, origin: Region) -> Region:
    """Return `region`, counted from the corner of `origin`."""
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(region, origin))


def tiles_of(region: Sequence[range], extents: Sequence[int]) -> Iterator[Region]:
    """Yield tiles of up to `extents`, in C order. Unlike `itertools.product`, it builds no list."""
    if not region:
        yield ()
        return
    for start in range(0, len(region[0]), extents[0]):
        for rest in tiles_of(region[1:], extents[1:]):
            yield (region[0][start : start + extents[0]], *rest)


def runs_of(region: Region, most: int) -> Iterator[Region]:
    """Yield tiles of up to `most` elements, which follow one another in a C-contiguous copy."""
    shape = shape_of(region)
    if 0 in shape:
        return iter(())
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = even_block(shape[axis], most // math.prod(shape[axis + 1 :]))
    return tiles_of(region, (*[1] * axis, step, *shape[axis + 1 :]))


def gather(source: Any, region: Region, modes: Sequence[str], out: NDArray[Any]) -> None:
    """Fill `out` with `region` of `source`, padded as the whole of `source` would be.

    `source` needs only a `shape`, and slices with a step of one.
    """
    if "zeros" in modes and not is_inside(region, source.shape):
        out[...] = 0
    for here, there in _matches(region, source.shape, modes):
        out[here] = source[there]


def scatter_add(values: NDArray[Any], region: Region, modes: Sequence[str], target: Any) -> None:
    """The adjoint of `gather`: add each value to the element that it would have been read from."""
    for here, there in _matches(region, target.shape, modes):
        part = values[here]
        repeated = [axis for axis, at in enumerate(there) if at.stop - at.start < part.shape[axis]]
        target[there] += part.sum(tuple(repeated), keepdims=True) if repeated else part


def _matches(
    region: Region, shape: Shape, modes: Sequence[str]
) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """Pairs of an index into the region's copy and an index into the array."""
    for runs in itertools.product(*map(padded_runs, region, shape, modes)):
        yield tuple(here for here, _ in runs), tuple(there for _, there in runs)


def padded_runs(elements: range, size: int, mode: str) -> Iterator[tuple[slice, slice]]:
    """Pairs of a slice of the padded `elements`, and the slice of an axis of `size` that fills it.

    A mirrored run walks the elements backwards, since files cannot.
    """
    element = elements.start
    while element < elements.stop:
        here, left = element - elements.start, elements.stop - element
        source, direction, length = repeated_element(element, size, mode)
        length = min(length, left) if length else left
        if direction < 0:
            backwards = slice(here + length - 1, here - 1 if here else None, -1)
            yield backwards, slice(source - length + 1, source + 1)
        elif direction or mode != "zeros":
            yield slice(here, here + length), slice(source, source + (length if direction else 1))
        element += length


def repeated_element(element: int, size: int, mode: str) -> tuple[int, int, int | None]:
    """Return what `element` repeats, the step to the next one, and how long that step lasts."""
    if 0 <= element < size or mode == "circular":
        return element % size, 1, size - element % size
    if mode in ("zeros", "replicate") or size == 1:
        return (0, 0, -element) if element < 0 else (size - 1, 0, None)
    period = 2 * size if mode == "symmetric" else 2 * size - 2
    phase = element % period
    if phase < size:
        return phase, 1, size - phase
    return period - phase - (mode == "symmetric"), -1, period - phase
