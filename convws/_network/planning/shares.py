"""How much of each tensor a tile or a turn holds. One walk of an axis serves for every extent."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from convws._core.arrays import Array
from convws._core.collector import weakly_cached
from convws._core.geometry import ceil_div
from convws._network.building.graph import Tensor
from convws._network.planning.crop import Walk, scales
from convws._network.planning.rolling import Sweep, find_rates, hull, least_rows
from convws._network.planning.stage import Stage
from convws._tiler.grid import Span

_SAMPLED_TURNS = 16
# To begin and end a run along the last axis, the one before it, or another costs as much as moving
# this many of its elements, since prefetching starts again.
_RUN_COSTS = (30, 8, 3)
_CHANNEL_RUN_COST = 64  # where channels are contiguous, a part of them wastes vectors and lines


def _run_cost(tensor: Tensor, axis: int) -> int:
    if axis == tensor.inner_axis:
        return _CHANNEL_RUN_COST
    return _RUN_COSTS[min(len(tensor.shape) - 1 - axis, 2)] if axis > 1 else 0


def _phases(axis_walk: Walk) -> list[int]:
    return [cut.operation.split_phase()[1] for cuts in axis_walk.cuts.values() for cut in cuts]


class AxisShares(NamedTuple):
    """What tiles of one extent hold of each tensor, along their axis."""

    largest: Array
    mean: Array  # over all tiles, of which only some may meet a tensor
    overhead: Array  # what shorter runs add to the cost of moving it, as a share of that
    inner_variants: int  # of tile, apart from those at the two ends


class TileShares:
    """The part of a tensor that a tile needs along one axis is a halo, and a line in its extent."""

    def __init__(self, stage: Stage, tensors: Sequence[Tensor], axis: int) -> None:
        self._size = size = stage.shape[axis]
        self.at = weakly_cached(self._measure_extent)
        outputs = (t for t in stage.graph.outputs if axis < len(t.shape))
        self._ratios = {tensor: Fraction(tensor.shape[axis], size) for tensor in outputs}
        first = stage.walk(Span(axis, range(size // 2, size // 2 + 1)))
        ratios = scales(stage.graph, first, self._ratios)
        # How far a tile has to move for every stride and scale to be in step again.
        self.period = math.lcm(*{ratio.denominator for ratio in ratios.values()})
        extent = min(self.period, ceil_div(size, 4))
        start = (ceil_div(size, extent) - 1) // 2 * extent
        walked = first if extent == 1 else stage.walk(Span(axis, range(start, start + extent)))
        self._whole, self._halos, self._slopes, self._runs = np.zeros((4, len(tensors)))
        missing = self._measure(stage, walked, extent, dict(enumerate(tensors)))
        # Parts that have layers of their own each go through all of what they share.
        self._sweeps = np.ones(len(tensors))
        layers = {s.result for s in stage.steps if s.operation.multiplications(s.result.shape)}
        for at in (0, (size - 1) // extent * extent):  # the parts of a concatenation lie apart
            if missing:
                end = stage.walk(Span(axis, range(size)[at : at + extent]))
                if any(t in layers and t in end.held for t in missing.values()):
                    met = (t in end.held and i not in missing for i, t in enumerate(tensors))
                    self._sweeps += list(met)
                missing = self._measure(stage, end, extent, missing)
        self._drifts = False  # whether tiles differ even a period apart
        if any(_phases(walked)) and start + extent + self.period <= size:
            later = range(start + self.period, start + self.period + extent)
            self._drifts = _phases(walked) != _phases(stage.walk(Span(axis, later)))

    def _measure(
        self, stage: Stage, walked: Walk, extent: int, tensors: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """Return the tensors that this tile does not meet."""
        ratios, missing = scales(stage.graph, walked, self._ratios), {}
        for i, tensor in tensors.items():
            parts = walked.held.get(tensor, [None] if tensor in stage.targets else [])
            if not parts:
                missing[i] = tensor
            elif parts[0] is None or tensor not in ratios:
                self._whole[i] = 1
            else:
                length = tensor.shape[parts[0].axis]
                self._runs[i] = _run_cost(tensor, parts[0].axis) / length
                self._slopes[i] = len(parts) * float(ratios[tensor]) / length
                held = sum(len(part.elements) for part in parts if part) / length
                self._halos[i] = max(0, held - self._slopes[i] * extent)
        return missing

    @property
    def has_halo(self) -> bool:
        return bool(self._halos.any())

    def _measure_extent(self, extent: int) -> AxisShares:
        count = ceil_div(self._size, extent)
        # Of two tiles, each has a halo on one side only.
        largest = self._shares(extent, 0.5 if 2 * extent >= self._size else 1)
        meeting = np.maximum(1 / np.maximum(self._slopes * self._size, 1), 1 / count)
        mean = self._shares(self._size / count, 1 - 1 / count) * meeting
        inner, phases = max(count - 2, 1), self.period // math.gcd(self.period, extent)
        return AxisShares(
            largest=largest,
            mean=np.minimum(1, mean * self._sweeps),
            overhead=self._runs * (1 - largest) / np.where(largest, largest, 1),
            inner_variants=inner if self._drifts else min(inner, phases),
        )

    def _shares(self, extent: float, sides: float) -> Array:
        shares: Array = np.minimum(1, self._whole + sides * self._halos + extent * self._slopes)
        return shares


class TurnShares(NamedTuple):
    """What rolling along one axis holds of each tensor. Rates, halos and the like count rows."""

    period: int
    is_still: Array  # 1 for a tensor that does not move
    row_shares: Array  # of one row in its tensor
    rates: Array
    halos: Array  # by how much its longest reader's window exceeds a turn's rows
    spreads: Array  # the same, of all its readers' windows together
    histories: Array
    run_costs: Array
    is_in_plane: Array  # whether it rolls along one of its last two axes

    @classmethod
    def of(cls, stage: Stage, tensors: Sequence[Tensor], axis: int) -> "TurnShares | None":
        if stage.shape[axis] < 2 or (rates := find_rates(stage.whole, axis)) is None:
            return None
        period, size = least_rows(rates), stage.shape[axis]
        if period >= size:
            return None
        sweep = Sweep(stage.whole, rates, max(size // _SAMPLED_TURNS // period, 1) * period)
        slabs = (slab for each in sweep.slabs.values() for slab in each)
        if any(len(slab.runs) > _SAMPLED_TURNS * 3 // 4 for slab in slabs):
            return None  # no two turns are alike, as where the axis is reversed
        columns = np.zeros((8, len(tensors)))
        columns[0] = 1
        for i, tensor in enumerate(tensors):
            if tensor in rates and not (stage.reduction and tensor in stage.targets):
                (own, advance), reaches = sweep.advances[tensor], sweep.reaches[tensor]
                widths = (max(map(len, reaches)), len(hull(reaches))) if reaches else (0, 0)
                columns[:, i] = (
                    not tensor.shape[own],
                    1 / (tensor.shape[own] or math.inf),
                    float(rates[tensor].rows),
                    *(max(width - advance, 0) for width in widths),
                    sweep.histories.get(tensor, 0),
                    _run_cost(tensor, own),
                    own >= len(tensor.shape) - 2,
                )
        return cls(period, *columns)

    def share(self, rows: Array) -> Array:
        """Return the share of each tensor that so many of its rows are."""
        shares: Array = rows * self.row_shares + self.is_still
        return shares

    def held_rows(self, advances: Array) -> Array:
        rows: Array = advances + np.minimum(self.spreads, self.halos + advances)
        return rows

    def past_history(self, nbytes: Array) -> int:
        """Return the shortest turn that is longer than the commonest history, by bytes."""
        turns = (self.histories / np.where(self.rates, self.rates, 1) // self.period).astype(int)
        lengths, which = np.unique(turns, return_inverse=True)
        weights = np.bincount(which, nbytes * self.histories * self.row_shares)
        return (int(lengths[weights.argmax()]) + 1) * self.period

    def ring_rows(self, advances: Array) -> Array:
        slots = np.ceil(self.histories / np.maximum(advances, 1))
        slots += (self.histories >= advances) & (self.histories > self.halos)  # for a late reader
        rows: Array = slots * np.minimum(self.histories, advances)
        return rows
