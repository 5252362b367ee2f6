"""Cutting a nest into tiles that fit 32-bit indices, the grid, and the offset tables."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from convws._cuda.nests import AxisWalk, Nest, runs

# The most elements that a launch may span or visit in one operand. Kernels count in int32, and a
# little past the end. A grid is 1-D, with no more blocks than results, so this bounds it as well.
MAX_ELEMENTS = 2**30

OPERANDS = ("source", "weight", "target")


class Extent(NamedTuple):
    """The offsets that a nest reaches in one operand."""

    start: int  # the offset at every loop's first turn and, in the source, each lowest element
    low: int
    high: int


def first_element(walk: AxisWalk) -> int:
    positions, taps, elements = walk
    return elements.origin + positions.start * positions.element + taps.start * taps.element


def element_bounds(walk: AxisWalk) -> tuple[int, int]:
    """The lowest and the highest element of the source that a walk may read."""
    size, mode = walk.elements.size, walk.elements.mode
    reaches = [(loop.size - 1) * loop.element for loop in (walk.positions, walk.taps)]
    low = first_element(walk) + sum(min(reach, 0) for reach in reaches)
    high = first_element(walk) + sum(max(reach, 0) for reach in reaches)
    if mode in ("zeros", "replicate"):
        return min(max(low, 0), size - 1), min(max(high, 0), size - 1)
    if high - low >= 2 * size:
        return 0, size - 1
    ends = [
        end
        for run in runs(mode, size, low, high + 1)
        for end in (run.first, run.first + run.direction * (run.size - 1))
    ]
    return min(ends), max(ends)


def extent(nest: Nest, operand: str) -> Extent:
    start, reaches = getattr(nest, operand), []
    for loop in nest.loops:
        start += loop.start * getattr(loop, operand)
        reaches.append(max(loop.size - 1, 0) * getattr(loop, operand))
    if operand == "source":
        for walk in nest.walks:
            low, high = element_bounds(walk)
            start += low * walk.elements.stride
            reaches.append((high - low) * walk.elements.stride)
    below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return Extent(start, start + below, start + above)


def _reaches(nest: Nest, operand: str) -> list[int]:
    """How much of an operand's extent is due to each loop."""
    reaches = [abs(max(loop.size - 1, 0) * getattr(loop, operand)) for loop in nest.loops]
    if operand == "source":
        for a, walk in enumerate(nest.walks, -len(nest.walks)):
            low, high = element_bounds(walk)
            positions, taps = ((loop.size - 1) * abs(loop.element) for loop in walk[:2])
            longer = 2 * a + 1 if taps > positions else 2 * a
            reaches[longer] += (high - low) * abs(walk.elements.stride)
    return reaches


def _loop_to_cut(nest: Nest, most_taps: int, most_positions: int) -> int | None:
    """Return the index in `nest.loops` of the loop to halve, or None if the nest fits."""
    sizes = [loop.size for loop in nest.loops]
    spatial = range(len(sizes) - 2 * len(nest.walks), len(sizes))
    if nest.taps > most_taps:
        return next(index for index in spatial[1::2] if sizes[index] > 1)
    if nest.positions > most_positions:
        return next(index for index in spatial[::2] if sizes[index] > 1)
    for operand in OPERANDS:
        _, low, high = extent(nest, operand)
        if high - low >= MAX_ELEMENTS:
            reaches = _reaches(nest, operand)
            return reaches.index(max(reaches))
    # Broadcast operands have more elements than they span.
    samples, groups, outputs, inputs = range(spatial.start)
    for loops in (
        (samples, groups, outputs, *spatial[::2]),
        (groups, outputs, inputs, *spatial[1::2]),
        spatial,
    ):
        if math.prod(sizes[index] for index in loops) > MAX_ELEMENTS:
            return max(loops, key=sizes.__getitem__)
    return None


def fits(nest: Nest) -> bool:
    """Whether a kernel that has no tables can take it whole."""
    return _loop_to_cut(nest, MAX_ELEMENTS, MAX_ELEMENTS) is None


def tiles(nest: Nest, most_taps: int, most_positions: int) -> Iterator[Nest]:
    """Halve the nest until it fits. Of the tiles of one sum, that at turn 0 comes first."""
    index = _loop_to_cut(nest, most_taps, most_positions)
    if index is None:
        yield nest
        return
    loops = list(nest.loops)
    whole = loops[index]
    half = whole.size // 2
    for start, size in ((whole.start, half), (whole.start + half, whole.size - half)):
        loops[index] = whole._replace(start=start, size=size)
        yield from tiles(nest.with_loops(loops), most_taps, most_positions)
