"""Patches: rectangles of tiles, the unit in which maps are packed and transformed.

A patch is packed a *chunk* of channels at a time as `[replica][row][column][channel]`, and is
transformed to `[point][tile][replica][channel]`.

In a volume, a patch's replicas are planes, and the next patch along the depth needs all but one of
them again. So a task takes a *stack* of such patches, and transforms each plane once, to
`[point][tile][plane][channel]`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import Axis, Layout, Problem, ceil_div, even_block
from convws._cpu import machine
from convws._cpu.jit.compiler import Kernel, helper
from convws._cpu.jit.structs import call, local_table, records
from convws._cpu.pack.copies import Action, CopyList, Row, Run
from convws._cpu.pack.grid import MAX_AXES, TaskGrid, TaskTile, blocks, find_tile
from convws._cpu.pack.phases import Phase
from convws._cpu.pack.window import Replicas, Window, clear, make_window, plain_axis, window_axis
from convws._cpu.scratch import spread
from convws._cpu.winograd.groups import PointGroups
from convws._cpu.winograd.transforms import (
    TransformJob,
    Values,
    transform,
)

_PIXEL_BYTES = 256  # a chunk's pixel: whole lines stream from memory, yet a few tiles fit L1
_LEAD_PIXELS = 8
_SEGMENT_SHARE = 0.3  # of L1, through which the arrays stream as well


class TileAxis(NamedTuple):
    """One of the two transformed axes."""

    points: int
    taps: int  # taps in each stride phase
    outputs: int  # outputs of one tile
    dilation: int
    size: int  # the output's length

    @classmethod
    def of(cls, axis: Axis, points: int) -> "TileAxis":
        taps = ceil_div(axis.kernel, axis.stride)
        return cls(points, taps, points - taps + 1, axis.dilation, axis.output)

    @property
    def phases(self) -> int:
        return min(self.dilation, self.size)

    @property
    def positions(self) -> int:
        """The outputs of the longest phase of the dilation."""
        return ceil_div(self.size, self.dilation)

    @property
    def tiles(self) -> int:
        """The tiles of all phases, of which some may be shorter by one position."""
        least, longer = divmod(self.size, self.dilation)
        shorter = self.dilation - longer
        return longer * ceil_div(least + 1, self.outputs) + shorter * ceil_div(least, self.outputs)


class Patches(NamedTuple):
    grid: TaskGrid  # sample, outer axes, row, row phase, column, column phase
    number: int
    height: int  # a whole patch's height, in tiles
    width: int
    planes: int  # of one patch, if patches are stacked; or else 1
    line: int  # a task's patches come from one line of this many
    step: int  # between the indices of neighbours in a line
    rows: TileAxis
    columns: TileAxis


class PatchExtent(NamedTuple):
    """A patch's height and width, in tiles."""

    height: int
    width: int


class Transformer(NamedTuple):
    """Takes one array between its own layout and the transformed one."""

    window: Window
    down: Kernel
    across: Kernel
    rows: TileAxis
    columns: TileAxis
    segment: int  # tiles of a row that take both passes together, with what lies between in L1
    replicas: int
    chunk: int  # channels of a pixel
    lanes: int
    item_size: int
    pixel_bytes: int
    row_pitch: int
    plane_bytes: int  # the size of one replica
    nbytes: int  # the size of all replicas and a spare row of tiles
    allows_in_place: int  # whether a patch that lacks no row may be read where it lies


def as_2d(phase: Phase) -> Phase:
    """Give a one-dimensional problem an axis of rows."""
    if len(phase.axes) > 1:
        return phase
    y = phase.y._replace(strides=(*phase.y.strides[:2], 0, phase.y.strides[2]))
    stored, siblings = phase.stored and (Axis(1, 1), *phase.stored), map(as_2d, phase.siblings)
    return Phase((Axis(1, 1), *phase.axes), phase.taps, y, phase.y_offset, stored, tuple(siblings))


def replica_counts(axes: Sequence[Axis]) -> list[int]:
    return [axis.kernel for axis in axes[:-2]] + [axis.phases for axis in axes[-2:]]


def stacked_planes(axes: Sequence[Axis]) -> int:
    """Return the planes of a patch if its neighbours share them, or else 1."""
    is_shared = len(axes) == 3 and axes[0].stride == axes[0].dilation == 1
    return axes[0].kernel if is_shared and axes[1].phases == axes[2].phases == 1 else 1


def one_plane(phase: Phase) -> Phase:
    """Return a phase whose windows are the single planes that another's are made of."""
    depth, *others = phase.axes
    depth = depth._replace(output=depth.output + depth.kernel - 1, kernel=1)
    return phase._replace(axes=(depth, *others))


def input_chunk(problem: Problem) -> int:
    """Return how many channels are packed, measured and transformed at a time."""
    lanes = machine.for_outputs(problem).lanes(problem.dtype)
    most = _PIXEL_BYTES // (lanes * problem.dtype.itemsize)
    return lanes * even_block(ceil_div(problem.geometry.group_inputs, lanes), most)


def patch_extent(rows: TileAxis, columns: TileAxis, most_outputs: int) -> PatchExtent:
    """Long rows stream best from memory, and more of them share their halos."""
    tiles = max(1, most_outputs // (rows.outputs * columns.outputs))
    width = even_block(ceil_div(columns.positions, columns.outputs), tiles)
    return PatchExtent(even_block(ceil_div(rows.positions, rows.outputs), tiles // width), width)


def make_patches(
    problem: Problem,
    axes: Sequence[Axis],
    rows: TileAxis,
    columns: TileAxis,
    extent: PatchExtent,
    planes: int,
) -> Patches:
    maps = (problem.geometry.batch, *(axis.output for axis in axes[:-2]))
    grid = TaskGrid(
        (*maps, rows.positions, rows.phases, columns.positions, columns.phases),
        (*(1 for _ in maps), extent.height * rows.outputs, 1, extent.width * columns.outputs, 1),
    )
    line, step = (maps[1], grid.tiles // math.prod(maps)) if planes > 1 else (grid.tiles, 1)
    return Patches(grid, grid.tiles, *extent, planes, line, step, rows, columns)


def make_transformer(
    problem: Problem, phase: Phase, patches: Patches, chunk: int, role: str
) -> Transformer:
    """Return a transformer of the "input" or the "output"."""
    is_input, size, (*_, rows, columns) = role == "input", problem.dtype.itemsize, patches
    array: Layout = problem.x if is_input else phase.y
    stored = phase.stored or [Axis(axis.output, axis.output) for axis in phase.axes]
    axes = phase.axes if is_input else stored
    *maps, height, _, width, _ = patches.grid.extents
    row_pitch = spread((width + columns.taps - 1) * chunk * size)
    halo = rows.taps - 1 if is_input else 0
    plane_bytes, counts = (height + halo) * row_pitch, replica_counts(axes)

    sides = {-2: (rows.dilation, row_pitch), -1: (columns.dilation, chunk * size)}
    window_axes = [plain_axis(problem.geometry.batch, array.strides[0], 0)]
    for a, (axis, count) in enumerate(zip(axes, counts, strict=True), -len(axes)):
        dilation, pitch = sides.get(a, (1, 0))
        origins = range(-axis.before, count * axis.dilation - axis.before, axis.dilation)
        replicas = Replicas(axis.stride * dilation, origins, halo=ceil_div(axis.kernel, count) - 1)
        replica_pitch = plane_bytes * math.prod(counts[len(axes) + a + 1 :])
        made = window_axis(axis, array.strides[a], replicas, pitch, replica_pitch)
        window_axes.append(made._replace(scale=axis.stride))
    lanes = machine.for_outputs(problem).lanes(problem.dtype)
    down, across = (
        transform(problem.dtype, lanes, role, s.points, s.taps) for s in (rows, columns)
    )
    window = make_window(
        Action.LOAD if is_input else Action.STORE,
        array,
        problem.dtype,
        window_axes,
        (*maps, height, width),
        size,
        is_pixels=True,
        epilogue=None if is_input else problem.epilogue,
        offset=0 if is_input else phase.y_offset,
    )
    tile_bytes = rows.points * columns.outputs * chunk * size
    segment = int(_SEGMENT_SHARE * machine.current.l1_bytes / tile_bytes)
    return Transformer(
        window=window,
        down=down,
        across=across,
        rows=rows,
        columns=columns,
        segment=even_block(patches.width, max(2, segment)) if rows.points > 1 else patches.width,
        replicas=math.prod(counts),
        chunk=chunk,
        lanes=lanes,
        item_size=size,
        pixel_bytes=chunk * size,
        row_pitch=row_pitch,
        plane_bytes=plane_bytes,
        nbytes=math.prod(counts) * plane_bytes + rows.points * row_pitch,
        allows_in_place=(array.dtype, array.strides[1]) == (problem.dtype, size)
        and problem.geometry.group_inputs % lanes == 0
        and problem.geometry.pads_only_zeros
        and math.prod(counts) == 1,
    )


@helper
def find_patches(patches: Patches, most: int, index: int) -> tuple[int, int, int]:
    """Return a task's group, its first patch, and how many it has, up to the `most`."""
    index, place = divmod(index, patches.step)
    index, block = divmod(index, blocks(patches.line, most))
    group, line = divmod(index, patches.number // (patches.line * patches.step))
    first = (line * patches.line + block * most) * patches.step + place
    return group, first, min(most, patches.line - block * most)


@helper
def find_patch(patches: Patches, index: int, tile: TaskTile) -> PatchExtent:
    """Set `tile` in the terms of the windows. Past the end of a short phase, the extent is 0."""
    whole = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
    find_tile(patches.grid, index, whole)
    maps = len(patches.grid.sizes) - 4
    for axis in range(maps):
        tile.starts[axis], tile.extents[axis] = whole.starts[axis], 1
    for a in range(2):
        side, axis = patches.columns if a else patches.rows, maps + 2 * a
        start = whole.starts[axis] * side.dilation + whole.starts[axis + 1]
        left = max(0, blocks(side.size - start, side.dilation))
        tile.starts[maps + a], tile.extents[maps + a] = start, min(whole.extents[axis], left)
    height, width = tile.extents[maps], tile.extents[maps + 1]
    return PatchExtent(blocks(height, patches.rows.outputs), blocks(width, patches.columns.outputs))


class Plane(NamedTuple):
    """A chunk of one replica's pixels. The columns outside `first` to `stop` stand for zeros."""

    address: int
    row_pitch: int
    pixel_pitch: int
    first: int
    stop: int


class Transformed(NamedTuple):
    """Where a patch's first tile lies among the transformed values."""

    address: int
    point_pitch: int
    tile_pitch: int


@helper
def _tile_row(
    x: Transformer, spare: int, values: Transformed, first_tile: int
) -> tuple[Values, Values]:
    """Return the two sides of a transform across a row of tiles: the pixels, and the points."""
    address, point_pitch, tile_pitch = values
    pixels = Values(spare, x.pixel_bytes, x.row_pitch, x.columns.outputs * x.pixel_bytes)
    first = address + first_tile * tile_pitch
    return pixels, Values(first, point_pitch, x.columns.points * point_pitch, tile_pitch)


@helper
def to_points(
    x: Transformer,
    plane: Plane,
    spare: int,
    extent: PatchExtent,
    nbytes: int,
    values: Transformed,
    is_far: int,
    squares: int,
    groups: PointGroups,
) -> None:
    """Transform `nbytes` of each pixel of a plane, down its columns and then across its rows."""
    pixel, step = x.pixel_bytes, x.columns.outputs
    is_dense = plane.pixel_pitch == pixel == nbytes
    lead = _LEAD_PIXELS * plane.pixel_pitch if is_far else 0
    for row in range(extent.height):
        for left in range(0, extent.width, x.segment):
            tiles, tile = min(x.segment, extent.width - left), row * extent.width + left
            width = tiles * step + x.columns.taps - 1
            first = min(max(plane.first - left * step, 0), width)
            stop = max(min(plane.stop - left * step, width), first)
            for i in range(x.rows.points if stop - first < width else 0):
                clear(spare + i * x.row_pitch, first * pixel)
                clear(spare + i * x.row_pitch + stop * pixel, (width - stop) * pixel)
            corner = plane.address + row * x.rows.outputs * plane.row_pitch
            corner += (left * step + first) * plane.pixel_pitch
            pixels, points = _tile_row(x, spare, values, tile)
            if x.rows.points == 1 and stop - first == width:  # going down would only copy
                pixels = Values(corner, plane.pixel_pitch, 0, step * plane.pixel_pitch)
            else:
                runs, run_bytes = (
                    (1, (stop - first) * pixel) if is_dense else (stop - first, nbytes)
                )
                rows = Values(corner, plane.row_pitch, 0, plane.pixel_pitch)
                columns = Values(spare + first * pixel, x.row_pitch, 0, pixel)
                call(x.down, TransformJob(rows, columns, 1, runs, run_bytes, lead, 0), 0, 0, 0)
            ahead = points.outer if is_far else 0
            across = TransformJob(pixels, points, x.rows.points, tiles, nbytes, 0, ahead)
            own = squares + tile * groups.number * x.lanes * x.item_size if squares else 0
            call(x.across, across, 0, own, groups)


@helper
def from_points(
    y: Transformer,
    plane: int,
    extent: PatchExtent,
    nbytes: int,
    values: Transformed,
    bias: int,
    peaks: int,
) -> None:
    spare, step, goes_down = plane + y.plane_bytes, y.columns.outputs, y.rows.points > 1
    for row in range(extent.height):
        for left in range(0, extent.width, y.segment):
            tiles, tile = min(y.segment, extent.width - left), row * extent.width + left
            corner = plane + row * y.rows.outputs * y.row_pitch + left * step * y.pixel_bytes
            pixels, points = _tile_row(y, spare if goes_down else corner, values, tile)
            across = TransformJob(points, pixels, y.rows.points, tiles, nbytes, 0, 0)
            call(y.across, across, 0 if goes_down else bias, peaks + tile * values.tile_pitch, 0)
            if goes_down:
                columns = Values(spare, y.row_pitch, 0, y.pixel_bytes)
                rows = Values(corner, y.row_pitch, 0, y.pixel_bytes)
                call(y.down, TransformJob(columns, rows, 1, tiles * step, nbytes, 0, 0), bias, 0, 0)


@helper
def clear_unless_covered(
    x: Transformer, where: CopyList, tile: TaskTile, channels: int, block: int
) -> None:
    """A transform mixes in whatever lies beyond the array, so that must be zero."""
    last = len(x.window.axes) - 1
    height = blocks(tile.extents[last - 1], x.rows.outputs) * x.rows.outputs
    width = blocks(tile.extents[last], x.columns.outputs) * x.columns.outputs
    height = height + x.window.axes[last - 1].replicas.halo
    width = width + x.window.axes[last].replicas.halo
    if where.row_count < x.replicas * height or where.run_count != 1 or channels < x.chunk:
        clear(block, x.replicas * x.plane_bytes)
        return
    rows, run = records(Row, where.rows), records(Run, where.runs)[0]
    end = run.block + run.length * x.pixel_bytes
    for i in range(where.row_count):
        clear(block + rows[i].block, run.block)
        clear(block + rows[i].block + end, width * x.pixel_bytes - end)


@helper
def plane_in_place(x: Transformer, where: CopyList, extent: PatchExtent, array: int) -> Plane:
    """Return a plane of no columns if the patch has to be packed."""
    last, height = len(x.window.axes) - 1, extent.height * x.rows.outputs + x.rows.taps - 1
    if not (x.allows_in_place and where.row_count == height and where.run_count == 1):
        return Plane(0, 0, 0, 0, 0)
    down, across, run = x.window.axes[last - 1], x.window.axes[last], records(Run, where.runs)[0]
    first, pitch = run.block // x.pixel_bytes, across.stride * across.replicas.step
    corner = array + x.window.offset + records(Row, where.rows)[0].array + run.array - first * pitch
    return Plane(corner, down.stride * down.replicas.step, pitch, first, first + run.length)
