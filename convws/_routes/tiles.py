"""The tiler: which input a tile of the output needs, and ever smaller tiles to choose from.

Nothing here knows where a tile runs, or what kind of array its window comes from.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convws._core.geometry import Axis, Geometry, Shape, ceil_div, round_up
from convws._core.regions import Region, tiles_of, whole


def window_of(axis: Axis, outputs: range, transposed: bool) -> tuple[range, Axis]:
    """Return the inputs that these outputs depend on, and the axis that joins the two."""
    if transposed:
        first = ceil_div(outputs.start + axis.before - axis.span + 1, axis.stride)
        last = max(first, (outputs[-1] + axis.before) // axis.stride)
        before = outputs.start + axis.before - first * axis.stride
    else:
        first = outputs.start * axis.stride - axis.before
        last = outputs[-1] * axis.stride - axis.before + axis.span - 1
        before = 0
    window = range(first, last + 1)
    return window, axis._replace(size=len(window), output=len(outputs), before=before, mode="zeros")


def clipped_window(axis: Axis, outputs: range, transposed: bool = False) -> tuple[range, Axis]:
    """Return a window inside the input, which the new axis pads just as the whole is padded.

    Circular padding has no such window.
    """
    window, local = window_of(axis, outputs, transposed)
    low, high = window.start, window.stop
    if axis.mode in ("reflect", "symmetric"):
        low, high = min(low, 2 * axis.size - high - 1), max(high, 1 - low)
    low = min(max(low, 0), axis.size - 1)
    inside, skipped = range(low, min(max(high, low + 1), axis.size)), low - window.start
    before = local.before + (-skipped * axis.stride if transposed else skipped)
    return inside, local._replace(size=len(inside), before=before, mode=axis.mode)


def halvings(sizes: Sequence[int], grids: Sequence[Shape] = ()) -> Iterator[Shape]:
    """Yield `sizes` and then ever smaller extents, which are multiples of each grid in turn.

    The first axis is the batch, and goes first since it has no halo. Then the longest is halved,
    which keeps the overlap between windows small.
    """
    extents = list(sizes)
    yield tuple(extents)
    for steps in grids or [(1,) * len(sizes)]:
        while divisible := [axis for axis, step in enumerate(steps) if extents[axis] > step]:
            axis = 0 if 0 in divisible else max(divisible, key=extents.__getitem__)
            extents[axis] = round_up(ceil_div(extents[axis], 2), steps[axis])
            yield tuple(extents)


class Tile(NamedTuple):
    """`geometry` takes the input's `window` to the `output` region. Both are channels first."""

    geometry: Geometry
    window: Region
    output: Region


class Tiling(NamedTuple):
    """Tiles of every channel, and of up to `extents` samples and outputs on each spatial axis.

    A window holds its own padding on each axis that is split, so tiles of one size share a
    geometry. For that, a transposed geometry is split at multiples of its strides.
    """

    geometry: Geometry
    extents: Shape

    @property
    def sizes(self) -> Shape:
        return (self.geometry.batch, *self.geometry.output_shape[2:])

    @property
    def splits_samples(self) -> bool:
        """Whether space is tiled, so that windows may overlap and reach outside the array."""
        return self.extents[1:] != self.sizes[1:]

    @property
    def total(self) -> int:
        return math.prod(map(ceil_div, self.sizes, self.extents))

    def tiles(self) -> Iterator[Tile]:
        return map(self._tile, tiles_of(whole(self.sizes), self.extents))

    def geometries(self) -> list[Geometry]:
        """Return each geometry that some tile has, the first tile's first."""
        ends = (
            dict.fromkeys(
                range(size)[at : at + extent] for at in (0, size - 1 - (size - 1) % extent) if size
            )
            for size, extent in zip(self.sizes, self.extents)
        )
        return list(dict.fromkeys(self._tile(at).geometry for at in itertools.product(*ends)))

    def _tile(self, region: Region) -> Tile:
        geometry, (samples, *outputs) = self.geometry, region
        windows, axes = zip(
            *(
                (range(axis.size), axis)
                if len(part) == axis.output
                else window_of(axis, part, geometry.transposed)
                for axis, part in zip(geometry.axes, outputs)
            )
        )
        return Tile(
            geometry._replace(batch=len(samples), axes=axes),
            window=(samples, range(geometry.in_channels), *windows),
            output=(samples, range(geometry.out_channels), *outputs),
        )
