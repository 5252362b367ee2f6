"""The tile sizes that Winograd may use for a problem, and what each costs."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from convws._core.geometry import Axis, Problem, Shape, ceil_div, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.implicit.segments import live_share
from convws._cpu.micro import gemm
from convws._cpu.pack.copies import Strides, copy_cycles
from convws._cpu.pack.phases import Phase
from convws._cpu.precision import tolerance
from convws._cpu.scratch import spread
from convws._cpu.winograd.filter_statistics import Sample
from convws._cpu.winograd.filters import Form, PackedPanels
from convws._cpu.winograd.groups import MANY_GROUPS, count_groups
from convws._cpu.winograd.matrices import MOST_SQUARE, POINT_COUNTS, bound_growth, error_growth
from convws._cpu.winograd.patches import (
    TileAxis,
    as_2d,
    input_chunk,
    patch_extent,
    replica_counts,
    stacked_planes,
)
from convws._cpu.winograd.products import RUN, count_chains

# The largest error, relative to the largest output, is about eps / 4 * growth * sqrt(depth).
# This limit on that estimate leaves a margin under 5e-5.
_MOST_ERROR = 2.5e-5
# From this worst error over the tolerance, suspects add this share to the time of a 3x3 kernel.
_DOUBTFUL_ERROR, _SUSPECT_SHARE = 0.35, 0.4
_DOUBLING_PADDING = 0.22  # with this share of products on padding, they add the whole time again
_DOUBLING_DEPTH = 256  # zeros among a point's weights, at which suspects double the time
_MANY_GROUPS_SHARE = 0.75  # of the error bound that few groups of points would give
_OTHER_ROUNDINGS = 10  # of a product, besides its run's, with the transforms' counted as such
PATCH_OUTPUTS = 512  # larger patches would share more halo, but overflow L2 between the stages
_PACKED_DEPTH = 1024  # the deepest product of packed weights; this bounds the table of steps
_PANEL_SHARE = 0.6  # the share of L2; the rest is for the sums
_PACKING_COST = 1.25  # of transforming weights for other cores, over doing so in a task's own L2


def _growth(sides: Sequence[TileAxis]) -> float:
    rows, columns = sides
    return max(error_growth(*rows[:2])) * max(error_growth(*columns[:2]))


def _check_factor(problem: Problem, sides: Sequence[TileAxis], depth: int) -> float:
    """Estimate how much its suspects slow a tile, between dense data and that after a ReLU."""
    if not tolerance(problem):
        return 1
    roundings = min(depth, RUN) / 2 + _OTHER_ROUNDINGS
    growth = math.prod(bound_growth(side.points, side.taps) for side in sides)
    error = float(np.finfo(problem.dtype).eps) * growth * roundings / tolerance(problem)
    error *= _MANY_GROUPS_SHARE if count_groups(depth) == MANY_GROUPS else 1
    axes = () if problem.geometry.transposed else problem.geometry.axes
    # A window that meets padding has a small S, and lies at a tile's edge, where E is largest.
    padding = 1 - math.prod(map(live_share, axes))
    suspects = _SUSPECT_SHARE + (padding / _DOUBLING_PADDING) ** 2
    # The norms of a larger window vary less, and so clear more.
    window = max(math.prod(side.taps for side in sides) / 9, 1)
    suspects *= min(error / _DOUBTFUL_ERROR, 1) ** 2 / window**0.8
    # The zeros that fill up short stride phases keep the norms from clearing anything.
    absent = 1 - math.prod(a.kernel / round_up(a.kernel, a.phases) for a in axes[-2:])
    return 1 + float(suspects) + min(absent * depth / _DOUBLING_DEPTH, 1)


class TileCosts:
    """Cycles for one choice of tile: its `input` and `output`, and all the `weights` of a group.

    They cover the phase's siblings too, which share its input.
    """

    def __init__(
        self,
        problem: Problem,
        phase: Phase,
        rows: TileAxis,
        columns: TileAxis,
        sampled: int,
        patch_outputs: int = PATCH_OUTPUTS,
    ) -> None:
        geometry, dtype, current = problem.geometry, problem.dtype, machine.for_outputs(problem)
        self.machine, self.lanes = current, current.lanes(dtype)
        self.problem, self.phase, self.rows, self.columns = problem, phase, rows, columns
        lanes, size, costs = current.lanes(dtype), dtype.itemsize, current.costs
        self.replicas = replicas = math.prod(replica_counts(phase.axes))
        self.phases = phases = 1 + len(phase.siblings)
        self.points = points = rows.points * columns.points
        self.sampled, self.sample = sampled, Sample.of(problem, phase, rows, columns, sampled)
        self.depth = depth = replicas * geometry.group_inputs
        self.vectors = vectors = ceil_div(geometry.group_outputs, lanes)
        maps = geometry.batch * math.prod(axis.output for axis in phase.axes[:-2])
        self.tiles = maps * rows.tiles * columns.tiles
        self.tile_bytes = points * replicas * round_up(geometry.group_inputs, lanes) * size
        self.weight_bytes = phases * points * depth * vectors * lanes * size
        self.gathered_bytes = geometry.taps * geometry.group_inputs * vectors * lanes * size
        self.shape = gemm.panel_shape(dtype, geometry.group_outputs)
        self.chains = count_chains(problem)

        self._check_factor = _check_factor(problem, (rows, columns), depth)
        self.planes = stacked_planes(phase.axes)
        height, width = patch_extent(rows, columns, patch_outputs)
        self._patch_tiles = height * width
        tiles, sweep, chunk = height * width, costs.transform, input_chunk(problem)
        lines = min(height * rows.outputs, rows.positions)
        length = min(width * columns.outputs, columns.positions)
        x, y, chunks = problem.x, phase.y, ceil_div(geometry.group_inputs, chunk)
        x_step = columns.dilation * phase.axes[-1].stride
        x_strides = Strides(x.dtype, x.strides[1], x.strides[-1] * x_step)
        packing = copy_cycles(x_strides, dtype, True, chunk, length + columns.taps - 1)
        pixels = (lines + rows.taps - 1) * (length + columns.taps - 1)
        chunk_vectors = chunk // lanes
        row_pixels = width * columns.outputs + columns.taps - 1
        sweeps = rows.points * height * row_pixels + points * tiles
        plane = (lines + rows.taps - 1) * packing + (2 * height + 2) * costs.call
        plane += chunk_vectors * (sweeps + pixels) * sweep
        self.input = (replicas * chunks * plane + costs.task / 2 + pixels * sweep) / tiles

        panel = min(self.shape.vectors * lanes, geometry.group_outputs)
        y_strides = Strides(y.dtype, y.strides[1], y.strides[-1] * columns.dilation)
        storing = lines * copy_cycles(y_strides, dtype, True, panel, length)
        storing += (2 * height + 1) * costs.call
        self.output = geometry.group_outputs / panel * storing / tiles
        self.output += vectors * (points + rows.points * columns.outputs) * sweep
        if tolerance(problem):  # the check's terms at the corners
            self.output += vectors * 8 * (1 + count_groups(depth)) * costs.load
        gathering = costs.transposition * geometry.taps * (3 if geometry.transposed else 1)
        sweeps = replicas * (points + rows.points * columns.taps)
        self.output, vectors = phases * self.output, phases * vectors
        self.weights = vectors * geometry.group_inputs * (gathering + sweeps * sweep)
        # The rest of that time goes to their statistics.
        self._gathered_weights = vectors * geometry.group_inputs * sweeps * sweep * 0.6

    def loaded_share(self, tiles: int) -> float:
        """Return the share of their replicas that a task of this many tiles has to transform."""
        stack = max(1, min(tiles / self._patch_tiles, self.phase.axes[0].output))
        return (stack + self.planes - 1) / (stack * self.planes)

    def in_patches_of(self, outputs: int) -> "TileCosts":
        return TileCosts(self.problem, self.phase, self.rows, self.columns, self.sampled, outputs)

    def point_pitch(self, width: int) -> int:
        return spread(self.depth * width * self.problem.dtype.itemsize)

    def panels(self, width: int, form: Form, offset: int = 0) -> PackedPanels:
        geometry, pixel_bytes = self.problem.geometry, width * self.problem.dtype.itemsize
        nbytes = self.points * self.point_pitch(width)
        if form is not Form.TRANSFORMED:
            channels = round_up(geometry.group_inputs, input_chunk(self.problem))
            nbytes = round_up(channels * geometry.taps * pixel_bytes, ALIGNMENT)
        pitch = nbytes + self.sample.panel_bytes(width // self.lanes)
        return PackedPanels(form, offset, pitch, nbytes)

    def packed_bytes(self, width: int, form: Form) -> int:
        panels = self.problem.geometry.groups * ceil_div(self.problem.geometry.group_outputs, width)
        return self.phases * panels * self.panels(width, form).pitch

    def is_kept(self, width: int, form: Form) -> bool:
        """Each phase may keep its own share of a layer's limit."""
        share = self.problem.geometry.taps / math.prod(map(len, self.phase.taps)) / self.phases
        return self.problem.keeps(self.packed_bytes(width, form) * share)

    def product_depth(self, shape: machine.Shape, form: Form) -> int:
        """A task's own transformed weights stay in L2 until they are used."""
        step_bytes = self.points * shape.vectors * self.machine.vector_bytes
        room = _PANEL_SHARE * self.machine.l2_bytes / step_bytes
        return _PACKED_DEPTH if form is Form.TRANSFORMED else max(1, int(room))

    def cycles(self, shape: machine.Shape, tiles: int, row_blocks: int, form: Form) -> float:
        """Estimate all groups on one thread, in tasks of this many tiles."""
        current, costs = self.machine, self.machine.costs
        panels = self.vectors / shape.vectors
        passes = ceil_div(self.depth, self.product_depth(shape, form))
        vectors, steps = shape.vectors * self.chains, self.depth / self.chains / passes
        product = gemm.product_cycles(
            shape._replace(vectors=vectors), tiles, vectors, steps, costs=costs
        )
        block = self.phases * panels * self.points * passes * product + tiles * self.output
        loaded = tiles * self.loaded_share(tiles)
        block += row_blocks * (loaded * self.input + costs.task)

        inputs = loaded * self.tile_bytes
        sums = tiles * self.points * self.vectors * current.vector_bytes
        if form is Form.TRANSFORMED:
            far = current.far_share(max(inputs, sums / row_blocks) + self.weight_bytes / row_blocks)
            block += far * costs.weight_byte * self.weight_bytes
            block += self.phases * min(far, 1) * costs.scratch_byte * (row_blocks * inputs + sums)
        else:
            weights = self.weight_bytes / self.phases / passes
            far = current.far_share((sums + weights) / panels + inputs / passes)
            block += self.weights if form is Form.RAW else self._gathered_weights
            block += far * costs.scratch_byte * 2 * passes * self.phases * sums
            reads = row_blocks + self.phases * panels
            block += costs.scratch_byte * reads * current.far_bytes(inputs)
        # A write first reads its line, and the points are more streams than the hardware follows.
        block += 2 * costs.scratch_byte * row_blocks * current.far_bytes(inputs)
        return self.problem.geometry.groups * self.tiles / tiles * block * self._check_factor

    def packing_cycles(self, form: Form) -> float:
        current, groups = self.machine, self.problem.geometry.groups
        nbytes = self.weight_bytes if form is Form.TRANSFORMED else self.gathered_bytes
        far = 2 * current.far_bytes(groups * nbytes)  # a write first reads its line
        return _PACKING_COST * groups * self.weights + current.costs.array_byte * far


def _tile_axes(axis: Axis, most_points: int) -> list[TileAxis]:
    """Leave out a tile that takes no fewer multiplications than a smaller one."""
    taps = ceil_div(axis.kernel, axis.stride)
    sides: list[TileAxis] = []
    for points in [n for n in POINT_COUNTS if most_points >= n > taps > 1] or [1]:
        side = TileAxis.of(axis, points)
        if not sides or side.tiles * side.points < sides[-1].tiles * sides[-1].points:
            sides.append(side)
    return sides


def _with_rows(problem: Problem, phase: Phase) -> tuple[Problem, Phase]:
    if len(phase.axes) == 1:
        strides = problem.x.strides
        problem = problem._replace(x=problem.x._replace(strides=(*strides[:2], 0, strides[2])))
    return problem, as_2d(phase)


def tile_of(problem: Problem, phase: Phase, sampled_weights: int, points: Shape) -> TileCosts:
    problem, phase = _with_rows(problem, phase)
    rows, columns = map(TileAxis.of, phase.axes[-2:], points)
    return TileCosts(problem, phase, rows, columns, sampled_weights)


def candidates(
    problem: Problem, phase: Phase, sampled_weights: int, most: int = 4
) -> list[TileCosts]:
    """Return the smallest tile, then the `most` cheapest accurate ones, then accurate squares."""
    (problem, phase), rounding = _with_rows(problem, phase), float(np.finfo(problem.dtype).eps)
    maps = problem.geometry.batch * math.prod(axis.output for axis in phase.axes[:-2])
    depth = math.prod(replica_counts(phase.axes)) * problem.geometry.group_inputs

    def is_accurate(sides: tuple[TileAxis, ...]) -> bool:
        return rounding / 4 * _growth(sides) * math.sqrt(depth) <= _MOST_ERROR

    def rough_cost(sides: tuple[TileAxis, ...]) -> float:
        """Transforming the weights costs about as much as 12 more tiles."""
        tiles = maps * math.prod(side.tiles for side in sides) + 12
        return math.prod(s.points for s in sides) * tiles * _check_factor(problem, sides, depth)

    is_line = any(axis.kernel <= axis.stride for axis in phase.axes[-2:])
    most_points = POINT_COUNTS[-1] if is_line else MOST_SQUARE
    smallest, *others = product(*(_tile_axes(axis, most_points) for axis in phase.axes[-2:]))
    others.sort(key=rough_cost)
    accurate = list(filter(is_accurate, others)) if most else []
    squares = [sides for sides in accurate[most:] if sides[0].points == sides[1].points]
    tiles = [smallest, *accurate[:most], *squares]
    return [TileCosts(problem, phase, rows, columns, sampled_weights) for rows, columns in tiles]
