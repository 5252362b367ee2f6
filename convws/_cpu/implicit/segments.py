"""Cutting a tile into *cells*, whose positions all meet the same taps.

A cell is one *segment* of each axis. The stride phases of a transposed convolution are segments.
So are the positions near an end whose outer taps would meet zero padding, if the axis is *split*:
their cells leave those taps out. On a small map that is much of the work, and where every axis is
split no padding has to exist.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from convws._core.geometry import Axis, Shape, ceil_div
from convws._cpu.pack.blocks import Positions, lag
from convws._cpu.pack.taps import first_taps, output_phase, phase_dilation

_MOST_CELLS = 1024  # that splitting may make, since every tile goes through their list
_MOST_TAPS = 64  # of an axis that is split; each adds a segment at either end
_LEAST_GAIN = 0.015  # the estimate errs by about this much


class Segment(NamedTuple):
    start: int  # positions
    stop: int
    first_tap: int
    taps: int
    offset: int  # of its output, among those of one position


def _phase_segments(axis: Axis, transposed: bool, first: int, is_split: bool) -> Iterator[Segment]:
    # Tap `i` of position `p` meets element `p * stride + origin + i * step`.
    taps, offset = range(first, axis.kernel, axis.period if transposed else 1), 0
    count, stride, origin, step = axis.output, axis.stride, -axis.before, axis.dilation
    if transposed:
        offset = output_phase(axis, first)
        count, stride = max(0, ceil_div(axis.output - offset, axis.stride)), 1
        origin, step = -lag(axis, first), -phase_dilation(axis)
    if not is_split:
        yield Segment(0, count, first, len(taps), offset)
        return
    origins = range(origin, origin + len(taps) * step, step)
    ends = (ceil_div(end - at, stride) for at in origins for end in (0, axis.size))
    for start, stop in pairwise(sorted({0, count, *(end for end in ends if 0 < end < count)})):
        at = start * stride + origin
        at = axis.size - 1 - at if transposed else at  # from the end that its taps move away from
        low, high = (max(0, ceil_div(end - at, abs(step))) for end in (0, axis.size))
        live = taps[low:high]
        yield Segment(start, stop, live[0] if live else first, len(live), offset)


@functools.lru_cache(maxsize=256)  # every size of tile asks again
def _segments(axis: Axis, transposed: bool, is_split: bool) -> tuple[Segment, ...]:
    firsts = first_taps(axis, transposed)
    return tuple(s for first in firsts for s in _phase_segments(axis, transposed, first, is_split))


def _amounts(segments: Sequence[Segment], extent: int) -> tuple[int, int]:
    """Return the taps of all positions, and of all the pieces that tiles cut the segments into."""
    pieces = ((ceil_div(s.stop, extent) - s.start // extent) * s.taps for s in segments)
    return sum((s.stop - s.start) * s.taps for s in segments), sum(pieces)


@functools.lru_cache(maxsize=64)  # every candidate asks again
def live_share(axis: Axis) -> float:
    """Return the share of a convolution's products, along one axis, that meet no zero padding."""
    products, _ = _amounts(_segments(axis, False, axis.mode == "zeros"), axis.output)
    return products / (axis.kernel * axis.output)


class Cells(NamedTuple):
    axes: Sequence[Sequence[Segment]]
    reads_padding: bool
    share: float  # of the time that whole phases would take

    @property
    def number(self) -> int:
        return math.prod(map(len, self.axes))


def choose_cells(positions: Positions, extents: Shape, waste: float, packing: float) -> Cells:
    """Split the axes on which that pays. A cell costs as much as `waste` more positions.

    Reading no padding saves `packing`, as a share of the time.
    """
    axes = [_segments(axis, positions.transposed, False) for axis in positions.axes]
    padded = {a: axis for a, axis in enumerate(positions.axes) if positions.meets_padding(a)}
    split = {
        a: _segments(axis, positions.transposed, True)
        for a, axis in padded.items()
        if axis.mode == "zeros" and axis.kernel <= _MOST_TAPS
    }
    amounts = list(map(_amounts, axes, extents))
    split_amounts = {a: _amounts(segments, extents[a]) for a, segments in split.items()}

    def cycles() -> float:
        products, pieces = map(math.prod, zip(*amounts))
        return float(products + waste * pieces)

    whole, best, least = cycles() or 1, Cells(tuple(axes), bool(padded), 1), 1 - _LEAST_GAIN
    by_gain = sorted(split, key=lambda a: split_amounts[a][0] / (amounts[a][0] or 1))
    for done, a in enumerate(by_gain, 1):
        axes[a], amounts[a] = split[a], split_amounts[a]
        cells = Cells(tuple(axes), done < len(padded), cycles() / whole)
        time = cells.share - (0 if cells.reads_padding else packing)
        if time < least and cells.number <= _MOST_CELLS:
            least, best = time, cells
    return best
