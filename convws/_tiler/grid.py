"""A grid of tiles. Each axis is cut into *bands*, and a tile is where one band of each axis meets.

Tiles of one *variant* differ only in where they lie, so they share their kernels.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from convws._core.geometry import Shape
from convws._core.regions import Region, whole

# An axis with more bands than this is refused if so many samples find no pattern in them.
_MOST_UNEVEN_BANDS, _MOST_SAMPLES = 2**20, 2000
_MOST_KEPT = 4096  # bands of an axis


class Span(NamedTuple):
    axis: int
    elements: range


class Band(NamedTuple):
    outputs: Span
    variant: Hashable
    spans: Mapping[Any, Sequence[Span | None]]  # the parts of each operand; None is all of it
    inner_starts: Sequence[int] = ()  # any other positions that move from band to band

    def starts(self) -> list[int]:
        spans = filter(None, itertools.chain(*self.spans.values()))
        return [*(span.elements.start for span in spans), *self.inner_starts]


class Tile(NamedTuple):
    variant: Shape  # each band's, numbered along its axis
    bands: tuple[Band, ...]

    def region(self, operand: Any, shape: Shape, parts: Shape = ()) -> Region:
        """Return what it has of an operand. Where bands have several parts, `parts` chooses."""
        region = list(whole(shape))
        for band, part in zip(self.bands, parts or itertools.repeat(0)):
            if span := band.spans[operand][part]:
                region[span.axis] = span.elements
        return tuple(region)


class Transfer(NamedTuple):
    """A region of an operand that a tile reads or writes, in the operand's own order of axes."""

    action: Literal["read", "write", "add"]
    operand: Any
    region: Region
    modes: Sequence[str] = ()  # each axis's padding, if the region may reach outside
    runs: Sequence[Sequence[range]] = ()  # on each axis, the parts of the region that matter


class Tileable(Protocol):
    """A computation that can say what any range of its outputs needs."""

    @property
    def shape(self) -> Shape: ...

    def band(self, outputs: Span) -> Band: ...


class GridAxis:
    """The bands of one axis. Their variants are found without a look at every one."""

    def __init__(self, work: Tileable, axis: int, edges: Sequence[int]) -> None:
        self.length = len(edges) - 1
        variants: dict[Hashable, int] = {}

        @functools.lru_cache(_MOST_KEPT)
        def numbered(index: int) -> tuple[int, Band]:
            band = work.band(Span(axis, range(work.shape[axis])[edges[index] : edges[index + 1]]))
            number = variants.setdefault(band.variant, len(variants))
            return number, band._replace(variant=number)

        self._numbered, self.examples = numbered, dict[int, Band]()
        self.runs: list[range] = []  # of bands that are of one variant, and evenly spaced
        self.counts = Counter[int]()  # of each variant's bands
        pending = [range(self.length)] if self.length else []
        while pending:
            indices = pending.pop()
            if self.length > _MOST_UNEVEN_BANDS and numbered.cache_info().misses > _MOST_SAMPLES:
                raise ValueError(
                    f"a result of shape {work.shape} needs {self.length} tiles along axis "
                    f"{axis}, which do not repeat; at most 2**20 such tiles can be planned"
                )
            # A start is a line, rounded. If its first step is also its mean step, all are equal.
            samples = [numbered(i) for i in (*indices[:2], indices[-1])]
            is_even = len(dict(samples)) == 1 and all(
                starts[-1] - starts[0] == (len(indices) - 1) * (starts[1] - starts[0])
                for starts in zip(*(band.starts() for _, band in samples))
            )
            self.examples = dict(samples) | self.examples
            if len(indices) > 1 and not (is_even and isinstance(edges, range)):
                pending += indices[len(indices) // 2 :], indices[: len(indices) // 2]
            else:
                self.runs.append(indices)
                self.counts[samples[0][0]] += len(indices)

    def __getitem__(self, index: int) -> tuple[int, Band]:
        number, band = self._numbered(range(self.length)[index])
        assert number in self.examples, "a variant of tile was not planned for"
        return number, band


class Grid:
    def __init__(self, work: Tileable, edges: Mapping[int, Sequence[int]]) -> None:
        """`edges` are the tiles' on each axis that is cut, outermost first. They may overshoot."""
        self.axes = [GridAxis(work, axis, ends) for axis, ends in edges.items()]
        self.total = math.prod(axis.length for axis in self.axes)

    def __iter__(self) -> Iterator[Tile]:
        for number in range(self.total):  # `itertools.product` would list every band first
            index = []
            for axis in reversed(self.axes):
                number, place = divmod(number, axis.length)
                index.append(axis[place])
            yield _tile(index[::-1])

    def variants(self) -> dict[Shape, Tile]:
        """Return a tile of every variant, beginning with that of the tile in the middle."""
        if not self.total:
            return {}
        middle = [axis[(axis.length - 1) // 2] for axis in self.axes]
        every = itertools.product(*(axis.examples.items() for axis in self.axes))
        return {tile.variant: tile for tile in map(_tile, [middle, *every])}

    def count(self, variant: Shape) -> int:
        """Return how many tiles are of a variant."""
        return math.prod(axis.counts[number] for axis, number in zip(self.axes, variant))


def _tile(bands: Sequence[tuple[int, Band]]) -> Tile:
    return Tile(tuple(number for number, _ in bands), tuple(band for _, band in bands))


def even_edges(shape: Shape, extents: Shape) -> dict[int, range]:
    """Return the edges of tiles of these extents, on the axes that they cut."""
    sides = enumerate(zip(shape, extents, strict=True))
    return {axis: range(0, n + extent, extent) for axis, (n, extent) in sides if extent < n}
