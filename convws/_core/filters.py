"""Filters, which keep an array's shape and have no channels: their passes, and their tiles."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convws._core.geometry import Shape, ceil_div, round_up


class Pass(NamedTuple):
    """One correlation, whose result is rounded to the output's dtype before the next reads it.

    No two passes of a filter span the same axis.
    """

    kernel: Shape  # with a size for every axis of the array
    before: Shape
    mode: str  # of the padding, in which `fill` takes the place of zeros
    fill: complex
    weights: tuple[bytes, ...]  # float64: the real part and any imaginary one; none for a mean
    is_line: bool = True  # it is summed in the order that SciPy's 1-D filters use

    @property
    def fills(self) -> bool:
        return self.mode == "zeros" and self.fill != 0

    def part(self, of_input: int, of_weights: int) -> "Pass":
        """Return the pass between a real (0) or imaginary (1) part of each operand."""
        fill = self.fill.imag if of_input else self.fill.real
        return self._replace(fill=fill, weights=self.weights[of_weights : of_weights + 1])


Passes = tuple[Pass, ...]


def halos_of(passes: Passes) -> Shape:
    return tuple(max(sizes) - 1 for sizes in zip(*(each.kernel for each in passes)))


def reaches_of(passes: Passes) -> Shape:
    """Return how far from an output its inputs may lie on each axis, either way."""
    befores = map(max, zip(*(each.before for each in passes)))
    return tuple(max(before, halo - before) for before, halo in zip(befores, halos_of(passes)))


def modes_of(passes: Passes) -> tuple[str, ...]:
    axes = range(len(passes[0].kernel))
    return tuple(next((p.mode for p in passes if p.kernel[a] > 1), "zeros") for a in axes)


class TileChoice(NamedTuple):
    """Choices compare by their fields, so any that fits beats all that do not."""

    excess: float  # bytes beyond the budget
    cost: float
    nbytes: int
    extents: Shape


def cheapest_tile(
    sizes: Shape,
    reaches: Shape,
    steps: Shape,
    estimate: Callable[[Shape], TileChoice],
    small_bytes: float,
    is_in_place: bool,
) -> TileChoice:
    """Halve whichever axis costs least, in multiples of `steps`, until a tile takes `small_bytes`.

    In place, only one filtered axis may be cut. Its tiles must run in turn, each being written
    after the next is read, and the first of a circular axis last of all.
    """
    filtered = [axis for axis, reach in enumerate(reaches) if reach]
    if is_in_place and filtered:
        floors = [
            [n if reach and a != cut else reach for a, (n, reach) in enumerate(zip(sizes, reaches))]
            for cut in filtered
        ]
    else:  # smaller tiles would be nearly all halo, and save little
        floors = [[reach // 2 for reach in reaches]]

    def halves(extents: Shape, least: Sequence[int]) -> Iterator[Shape]:
        for axis, (extent, step) in enumerate(zip(extents, steps)):
            most_tiles = max(1, sizes[axis] // max(least[axis], 1))
            half = max(ceil_div(extent, 2), ceil_div(sizes[axis], most_tiles))
            if (half := round_up(half, step if extent > step else 1)) < extent:
                yield (*extents[:axis], half, *extents[axis + 1 :])

    best = whole = estimate(sizes)
    for least in floors:
        choice = whole
        while choice.nbytes > small_bytes and (smaller := list(halves(choice.extents, least))):
            choice = min(map(estimate, smaller), key=lambda each: each.cost)
            best = min(best, choice)
    return best


def cut_axis(sizes: Shape, extents: Shape, reaches: Shape) -> int | None:
    """Return the axis along which the tiles of a filter in place must run in turn."""
    return next((a for a, reach in enumerate(reaches) if reach and extents[a] < sizes[a]), None)


def count_tiles(sizes: Shape, extents: Shape) -> int:
    return math.prod(map(ceil_div, sizes, extents))
