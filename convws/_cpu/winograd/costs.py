"""The tile sizes that Winograd may use for a problem, and what each costs."""

import math
from itertools import product

import numpy as np

from convws._core.geometry import Axis, Problem, ceil_div, round_up
from convws._cpu import machine
from convws._cpu.micro import gemm
from convws._cpu.pack.copies import Strides, copy_cycles
from convws._cpu.pack.phases import Phase
from convws._cpu.scratch import spread
from convws._cpu.winograd.patches import Side, input_chunk, patch_extent, replica_counts, two_sides
from convws._cpu.winograd.transforms import POINT_COUNTS, error_growth

# The largest error over the largest output measures a quarter of a rounding, times the transforms'
# growth, times the root of the depth. Keeping that below this leaves a margin under 5e-5.
_MOST_ERROR = 2.5e-5
PATCH_OUTPUTS = 256  # its pixels pass between the transforms' stages in L1, or nearly


class Costs:
    """Cycles for each stage of one choice of tile, for one group."""

    def __init__(self, problem: Problem, phase: Phase, rows: Side, columns: Side) -> None:
        geometry, dtype, current = problem.geometry, problem.dtype, machine.current
        self.problem, self.phase, self.rows, self.columns = problem, phase, rows, columns
        lanes, size, costs = current.lanes(dtype), dtype.itemsize, current.costs
        self.replicas = replicas = math.prod(replica_counts(phase.axes))
        self.points = points = rows.points * columns.points
        self.depth = depth = replicas * geometry.group_inputs
        self.vectors = vectors = ceil_div(geometry.group_outputs, lanes)
        maps = geometry.batch * math.prod(axis.output for axis in phase.axes[:-2])
        self.tiles = maps * rows.tiles * columns.tiles
        self.tile_bytes = points * replicas * round_up(geometry.group_inputs, lanes) * size
        self.weight_bytes = points * depth * vectors * lanes * size
        self.shape = gemm.panel_shape(dtype, geometry.group_outputs)
        # Each phase may keep its own share of a layer's limit.
        share = geometry.taps / math.prod(map(len, phase.taps))
        self.is_kept = problem.keeps(self.packed_bytes(self.shape.vectors * lanes) * share)

        height, width = patch_extent(rows, columns, PATCH_OUTPUTS)
        tiles, sweep, chunk = height * width, costs.transform * current.passes, input_chunk(problem)
        lines = min(height * rows.outputs, rows.positions)
        length = min(width * columns.outputs, columns.positions)
        x, y, chunks = problem.x, phase.y, ceil_div(geometry.group_inputs, chunk)
        x_strides = Strides(
            x.dtype, x.strides[1], x.strides[-1] * columns.dilation * phase.axes[-1].stride
        )
        packing = copy_cycles(x_strides, dtype, True, chunk, length + columns.taps - 1)
        pixels = (lines + rows.taps - 1) * (length + columns.taps - 1)
        chunk_vectors = chunk // lanes
        sweeps = (
            rows.points * height * (width * columns.outputs + columns.taps - 1) + points * tiles
        )
        plane = (lines + rows.taps - 1) * packing + (2 * height + 2) * costs.call
        plane += chunk_vectors * (sweeps + pixels) * sweep
        self.input = (
            replicas * chunks * plane + costs.task / 2 + pixels * sweep
        ) / tiles  # of a tile

        panel = min(self.shape.vectors * lanes, geometry.group_outputs)
        storing = copy_cycles(
            Strides(y.dtype, y.strides[1], y.strides[-1] * columns.dilation),
            dtype,
            True,
            panel,
            length,
        )
        self.output = (
            geometry.group_outputs
            / panel
            * (lines * storing + (2 * height + 1) * costs.call)
            / tiles
        )
        self.output += vectors * (points + rows.points * columns.outputs) * sweep
        gathering = (
            costs.transposition * current.passes * geometry.taps * (1 + 2 * geometry.transposed)
        )
        self.weights = (
            vectors
            * geometry.group_inputs
            * (gathering + replicas * (points + rows.points * columns.taps) * sweep)
        )

    def point_pitch(self, width: int) -> int:
        return spread(self.depth * width * self.problem.dtype.itemsize)

    def packed_bytes(self, width: int) -> int:
        panels = self.problem.geometry.groups * ceil_div(self.problem.geometry.group_outputs, width)
        return panels * self.points * self.point_pitch(width)

    def cycles(
        self, shape: machine.Shape, tile_block: int, row_blocks: int, is_packed: bool
    ) -> float:
        """Estimate one group, on one thread."""
        current, panels = machine.current, self.vectors / shape.vectors
        block = (
            panels * self.points * gemm.product_cycles(shape, tile_block, shape.vectors, self.depth)
        )
        block += (
            row_blocks * (tile_block * self.input + current.costs.task) + tile_block * self.output
        )
        # What leaves L2 is waited for when it is written, and again for each panel that reads it.
        sums = tile_block * self.points * shape.vectors * current.vector_bytes
        held = tile_block * self.tile_bytes + sums
        block += current.memory_cycles(held) * row_blocks * (1 + panels / row_blocks / 2) / 2
        block += current.memory_cycles(self.weight_bytes) / 3 if is_packed else self.weights
        once = is_packed and not self.is_kept
        return self.tiles / tile_block * block + once * (
            self.weights + 2 * current.memory_cycles(self.weight_bytes)
        )


def _sides(axis: Axis) -> list[Side]:
    """Leave out a tile that takes no fewer multiplications than a smaller one."""
    taps = ceil_div(axis.kernel, axis.stride)
    sides: list[Side] = []
    for side in [Side.of(axis, n) for n in POINT_COUNTS if n > taps > 1] or [Side.of(axis, 1)]:
        if not sides or side.tiles * side.points < sides[-1].tiles * sides[-1].points:
            sides.append(side)
    return sides


def candidates(
    problem: Problem, phase: Phase, gradient_tiles: int = 0, most: int = 6
) -> list[Costs]:
    """Return the smallest, and the accurate ones that multiply least.

    A weight gradient sums over tiles instead of depth.
    """
    if len(phase.axes) == 1:
        strides = problem.x.strides
        problem = problem._replace(x=problem.x._replace(strides=(*strides[:2], 0, strides[2])))
    phase, rounding = two_sides(phase), float(np.finfo(problem.dtype).eps)
    maps = problem.geometry.batch * math.prod(axis.output for axis in phase.axes[:-2])
    depth = math.prod(replica_counts(phase.axes)) * problem.geometry.group_inputs

    def is_accurate(sides: tuple[Side, ...]) -> bool:
        terms = min(gradient_tiles, maps * sides[0].tiles * sides[1].tiles) or depth
        growth = math.prod(error_growth(s.points, s.taps, gradient_tiles > 0) for s in sides)
        return rounding / 4 * growth * math.sqrt(terms) <= _MOST_ERROR

    smallest, *others = product(*map(_sides, phase.axes[-2:]))
    # Each point also costs the transform of a weight, which is about that of a few more tiles.
    others.sort(
        key=lambda sides: (
            math.prod(s.points for s in sides) * (maps * math.prod(s.tiles for s in sides) + 12)
        )
    )
    return [
        Costs(problem, phase, *sides)
        for sides in [smallest, *list(filter(is_accurate, others))[:most]]
    ]
