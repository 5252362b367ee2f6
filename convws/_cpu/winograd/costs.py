"""The tile sizes that Winograd may use for a problem, and what each costs."""

import math
from itertools import product

import numpy as np

from convws._core.geometry import Axis, Problem, ceil_div, round_up
from convws._cpu import machine as target
from convws._cpu.pack.phases import Phase
from convws._cpu.scratch import spread
from convws._cpu.winograd.pieces import Side, copy_counts, input_chunk, output_chunk, two_sides
from convws._cpu.winograd.transforms import POINT_COUNTS, error_growth

_L2_BYTES = 384 * 1024
# The largest error over the largest output measures a quarter of a rounding, times the transforms'
# growth, times the root of the depth. Keeping that below this leaves a margin under 5e-5.
_MOST_ERROR = 2.5e-5


def _sides(axis: Axis) -> list[Side]:
    taps = ceil_div(axis.kernel, axis.stride)
    return [Side.of(axis, n) for n in POINT_COUNTS if n > taps] if taps > 1 else [Side.of(axis, 1)]


class Costs:
    """Cycles for each stage of one choice of tile. The factors are measured, for each vector."""

    def __init__(self, problem: Problem, phase: Phase, rows: Side, columns: Side) -> None:
        geometry, dtype = problem.geometry, problem.dtype
        self.problem, self.phase, self.rows, self.columns = problem, phase, rows, columns
        lanes, chunk = target.current.lanes(dtype), output_chunk(dtype)
        copies = math.prod(copy_counts(phase.axes))
        self.points = points = rows.points * columns.points
        self.depth = depth = copies * geometry.group_inputs
        self.chunks = ceil_div(geometry.group_outputs, chunk)
        maps = geometry.batch * math.prod(axis.output for axis in phase.axes[:-2])
        self.tiles = maps * rows.tiles * columns.tiles
        self.tile_bytes = points * depth * dtype.itemsize
        self.weight_bytes = self.tile_bytes * self.chunks * chunk
        self.packed_pitch = spread(depth * chunk * dtype.itemsize)
        self.packed_bytes = geometry.groups * self.chunks * points * self.packed_pitch
        # Each phase may keep its own share of a layer's limit.
        self.is_kept = problem.keeps(
            self.packed_bytes * geometry.taps / math.prod(map(len, phase.taps))
        )

        is_spaced = columns.dilation > 1 or columns.positions < 4  # rows then move cell by cell
        is_interleaved = geometry.transposed and geometry.axes[-1].stride > 1
        gather, scatter = 7.0 if is_spaced else 3.5, 12.0 if is_spaced or is_interleaved else 5.0
        inputs = copies * round_up(geometry.group_inputs, input_chunk(problem)) / lanes
        staged, stored = rows.points * columns.outputs, rows.outputs * columns.outputs
        vectors = chunk / lanes
        # The first three are for one tile; the last three, for one chunk of output channels.
        self.input = inputs * ((gather + 3.5) * staged + 3.0 * points) + 8.0 * staged + 150
        self.output = vectors * (2.5 * points + 2.0 * staged + scatter * stored)
        self.product = vectors * points * (0.55 * depth + 3.0)
        self.weights = vectors * depth * (3.0 * points + 5.0 * rows.taps * columns.taps)

    def cycles(self, tile_block: int, row_blocks: int, is_packed: bool) -> float:
        """Of one group, on one thread."""
        blocks = self.tiles / tile_block
        per_tile = row_blocks * self.input + self.chunks * (self.product + self.output)
        if tile_block * self.tile_bytes > _L2_BYTES:
            per_tile += 0.1 * row_blocks * self.tile_bytes + 0.01 * self.chunks * self.tile_bytes
        per_block = self.chunks * self.points * 60.0
        if not is_packed:
            per_block += self.chunks * self.weights
        elif self.weight_bytes > _L2_BYTES:
            per_block += self.weight_bytes * (0.2 if self.weight_bytes > 2**24 else 0.04)
        once = 0.0
        if is_packed and not self.is_kept:
            once = self.chunks * self.weights + 0.15 * self.weight_bytes
        return self.tiles * per_tile + blocks * per_block + once + 3000


def candidates(problem: Problem, phase: Phase, gradient_tiles: int = 0) -> list[Costs]:
    """The accurate ones, smallest first. A weight gradient sums over tiles instead of depth."""
    if len(phase.axes) == 1:
        strides = problem.x.strides
        problem = problem._replace(x=problem.x._replace(strides=(*strides[:2], 0, strides[2])))
    phase, rounding = two_sides(phase), float(np.finfo(problem.dtype).eps)

    def is_accurate(costs: Costs) -> bool:
        is_gradient, depth = gradient_tiles > 0, min(gradient_tiles, costs.tiles) or costs.depth
        growth = math.prod(
            error_growth(s.points, s.taps, is_gradient) for s in (costs.rows, costs.columns)
        )
        return rounding / 4 * growth * math.sqrt(depth) <= _MOST_ERROR

    every = [Costs(problem, phase, *sides) for sides in product(*map(_sides, phase.axes[-2:]))]
    return every[:1] + list(filter(is_accurate, every[1:]))
