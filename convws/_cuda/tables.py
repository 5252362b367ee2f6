"""Finding room for each nest's offset tables, and the launches that write them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import PADDING_MODES
from convws._cuda import splitting, tiles
from convws._cuda.arguments import SpatialAxis, TableSizes, typed
from convws._cuda.nests import AxisWalk, Elements, Nest, NestLoop
from convws._cuda.schedule import Kernel, Launch, Role, Span

_NO_WALK = AxisWalk(NestLoop(1), NestLoop(1), Elements(1, 0))
_AXES = 3  # axes that one launch writes


class Starts(NamedTuple):
    """Where one nest's tables begin in their buffer."""

    tap_offsets: int
    position_offsets: int
    elements: int


def entries(taps: int, positions: int) -> int:
    return taps + positions + taps * positions


def spatial_axis(walk: AxisWalk, later: tuple[AxisWalk, ...] = ()) -> SpatialAxis:
    """A stride that is never taken is 0, since it may not fit 32 bits."""
    positions, taps, elements = walk
    return SpatialAxis(
        positions=positions.size,
        position_pitch=math.prod(other.positions.size for other in later),
        taps=taps.size,
        tap_pitch=math.prod(other.taps.size for other in later),
        origin=splitting.first_element(walk),
        step=positions.element,
        tap_step=taps.element,
        size=elements.size,
        anchor=splitting.element_bounds(walk)[0],
        mode=PADDING_MODES.index(elements.mode),
        element_stride=elements.stride if elements.size > 1 else 0,
        element_tap_stride=taps.source,
        position_stride=positions.target if positions.size > 1 else 0,
        tap_stride=taps.weight + taps.target,  # only im2col has the second, and it has no weights
    )


class Tables:
    """Tracks which tables the buffer holds during a call. When it is full, it starts over."""

    def __init__(self, span: Span) -> None:
        self.span, self._used, self._role = span, 0, Role.FILL
        self._held: dict[tuple[AxisWalk, ...], Starts] = {}

    def has_room_for(self, nests: Sequence[Nest]) -> bool:
        return sum(entries(nest.taps, nest.positions) for nest in nests) <= self.span.size

    def provide(self, nests: Sequence[Nest]) -> Iterator[Launch]:
        """Yield the launches after which the buffer holds the tables of all these nests."""
        missing = (nest for nest in nests if nest.walks not in self._held)
        if self._used + sum(entries(n.taps, n.positions) for n in missing) > self.span.size:
            self._held, self._used, self._role = {}, 0, Role.REFILL
        for nest in nests:
            if nest.walks not in self._held:
                first, taps, positions = self._used, nest.taps, nest.positions
                self._held[nest.walks] = Starts(first, first + taps, first + taps + positions)
                self._used += entries(taps, positions)
                yield from self._write(nest)

    def __getitem__(self, nest: Nest) -> Starts:
        return self._held[nest.walks]

    def _write(self, nest: Nest) -> Iterator[Launch]:
        taps, positions = nest.taps, nest.positions
        spans = tuple(map(self.span.part, self[nest], (taps, positions, taps * positions)))
        walks = nest.walks + (_NO_WALK,) * (-len(nest.walks) % _AXES)
        # In 64 bits, since an axis may be longer than any tile of it.
        axes = [typed(spatial_axis(walk, walks[a + 1 :]), np.int64) for a, walk in enumerate(walks)]
        for first in range(0, len(axes), _AXES):
            sizes = TableSizes(taps, positions, accumulate=first > 0)
            args = *spans, typed(sizes), *axes[first : first + _AXES]
            launch = tiles.for_items(Kernel("tables"), taps * positions, args)
            yield launch._replace(role=self._role)
