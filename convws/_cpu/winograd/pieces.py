"""Pieces: runs of tiles along a row, the unit in which maps are staged and transformed.

A piece is staged a *chunk* of channels at a time as `[copy][row][column][channel]`, and transformed
to `[point][tile][depth]`. The depth runs over `[chunk][copy][channel of the chunk]`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import Axis, DType, Layout, Problem, ceil_div, even_block, round_up
from convws._cpu import machine as target
from convws._cpu.jit.compiler import Kernel, helper
from convws._cpu.jit.structs import call, local_table
from convws._cpu.pack.grid import MAX_AXES, Box, Grid, find_box
from convws._cpu.pack.phases import Phase
from convws._cpu.pack.window import Copies, Route, Window, clear, make_window, move, window_axis
from convws._cpu.scratch import spread
from convws._cpu.winograd.transforms import Sweep, transform

_PIECE_BYTES = 32 * 1024  # staged; longer rows stream better from memory, shorter ones stay in L1
_PIECE_TILES = 12
_GRID_AXES = MAX_AXES + 2


class Side(NamedTuple):
    """One of the two transformed axes."""

    points: int
    taps: int  # of each stride phase
    outputs: int  # of a tile
    dilation: int
    size: int  # of the output

    @classmethod
    def of(cls, axis: Axis, points: int) -> "Side":
        taps = ceil_div(axis.kernel, axis.stride)
        return cls(points, taps, points - taps + 1, axis.dilation, axis.output)

    @property
    def phases(self) -> int:
        return min(self.dilation, self.size)

    @property
    def positions(self) -> int:
        """In the longest phase of the dilation."""
        return ceil_div(self.size, self.dilation)

    @property
    def tiles(self) -> int:
        return self.phases * ceil_div(self.positions, self.outputs)


class Stager(NamedTuple):
    """Takes one array from its own layout to the transformed one."""

    window: Window
    down: Kernel
    across: Kernel
    row_step: int  # pixels from one tile to the next
    rows: int  # points
    columns: int
    copies: int
    chunk: int  # channels of a pixel
    pixel_bytes: int
    row_pitch: int
    plane_bytes: int  # of a copy
    item_size: int


class Pieces(NamedTuple):
    grid: Grid  # sample, outer axes, row phase, row, column phase, column
    number: int
    tiles: int  # of a whole piece
    rows: Side
    columns: Side


def two_sides(phase: Phase) -> Phase:
    """Give a one-dimensional problem an axis of rows."""
    if len(phase.axes) > 1:
        return phase
    y = phase.y._replace(strides=(*phase.y.strides[:2], 0, phase.y.strides[2]))
    return phase._replace(axes=(Axis(1, 1), *phase.axes), y=y)


def output_chunk(dtype: DType) -> int:
    """Output channels are summed a tile's width at a time."""
    return target.current.tiles[0].vectors * target.current.lanes(dtype)


def input_chunk(problem: Problem) -> int:
    channels = round_up(problem.geometry.group_inputs, target.current.lanes(problem.dtype))
    return min(output_chunk(problem.dtype), channels)


def copy_counts(axes: Sequence[Axis]) -> list[int]:
    return [axis.kernel for axis in axes[:-2]] + [axis.phases for axis in axes[-2:]]


def make_pieces(problem: Problem, axes: Sequence[Axis], rows: Side, columns: Side) -> Pieces:
    tile_bytes = (
        rows.points * columns.outputs * output_chunk(problem.dtype) * problem.dtype.itemsize
    )
    most_tiles = min(_PIECE_TILES * (8 if columns.points == 1 else 1), _PIECE_BYTES // tile_bytes)
    tiles = even_block(ceil_div(columns.positions, columns.outputs), most_tiles)
    maps = (problem.geometry.batch, *(axis.output for axis in axes[:-2]))
    grid = Grid(
        (*maps, rows.phases, rows.positions, columns.phases, columns.positions),
        (*(1 for _ in maps), 1, rows.outputs, 1, tiles * columns.outputs),
    )
    return Pieces(grid, grid.boxes, tiles, rows, columns)


def _make_stager(
    action: str,
    problem: Problem,
    array: Layout,
    axes: Sequence[Axis],
    pieces: Pieces,
    chunk: int,
    transforms: Sequence[Kernel],
    mode: str = "zeros",
) -> Stager:
    rows, columns, size = pieces.rows, pieces.columns, problem.dtype.itemsize
    width, pixel_bytes = pieces.grid.extents[-1], chunk * size
    row_pitch = spread((width + columns.taps - 1) * pixel_bytes)
    plane_bytes, counts = rows.points * row_pitch, copy_counts(axes)
    batch = Axis(problem.geometry.batch, problem.geometry.batch)
    window_axes = [window_axis(batch, "zeros", array.strides[0], Copies(), 0, 0)]
    for a, (axis, copies) in enumerate(zip(axes, counts, strict=True), -len(axes)):
        side = {-2: rows, -1: columns}.get(a)
        origins = range(-axis.before, copies * axis.dilation - axis.before, axis.dilation)
        step, halo = axis.stride * (side.dilation if side else 1), ceil_div(axis.kernel, copies) - 1
        pitch = {-2: row_pitch, -1: pixel_bytes}.get(a, 0)
        copy_pitch = plane_bytes * math.prod(counts[len(axes) + a + 1 :])
        made = window_axis(
            axis, mode, array.strides[a], Copies(step, origins, halo), pitch, copy_pitch
        )
        window_axes.append(made._replace(scale=axis.stride))
    extents = (*pieces.grid.extents[:-4], rows.outputs, width)
    return Stager(
        make_window(action, array, problem.dtype, window_axes, extents, size),
        transforms[0],
        transforms[1],
        columns.outputs,
        rows.points,
        columns.points,
        math.prod(counts),
        chunk,
        pixel_bytes,
        row_pitch,
        plane_bytes,
        size,
    )


def input_stager(problem: Problem, phase: Phase, pieces: Pieces) -> Stager:
    kernels = [transform(problem.dtype, "input", s.points, s.taps) for s in pieces[-2:]]
    chunk, mode = input_chunk(problem), problem.geometry.padding_mode
    return _make_stager("gather", problem, problem.x, phase.axes, pieces, chunk, kernels, mode)


def output_stager(problem: Problem, phase: Phase, pieces: Pieces, adjoint: bool = False) -> Stager:
    """For the output or, as the adjoint, for its gradient."""
    kernels = [
        transform(problem.dtype, "output", s.points, s.taps, 0, adjoint) for s in pieces[-2:]
    ]
    axes = [Axis(axis.output, axis.output) for axis in phase.axes]
    action, chunk = "gather" if adjoint else "scatter", output_chunk(problem.dtype)
    return _make_stager(action, problem, phase.y, axes, pieces, chunk, kernels)


@helper
def find_piece(pieces: Pieces, index: int, box: Box) -> int:
    """Set `box` in the terms of the windows, and return its tiles; 0 past a short phase's end."""
    whole = Box(local_table(_GRID_AXES), local_table(_GRID_AXES))
    find_box(pieces.grid, index, whole)
    maps = len(pieces.grid.sizes) - 4
    for axis in range(maps):
        box.starts[axis], box.extents[axis] = whole.starts[axis], 1
    for a in range(2):
        side, phase = pieces.columns if a else pieces.rows, maps + 2 * a
        start = whole.starts[phase] + whole.starts[phase + 1] * side.dilation
        left = (side.size - start + side.dilation - 1) // side.dilation
        box.starts[maps + a], box.extents[maps + a] = start, min(whole.extents[phase + 1], left)
    if box.extents[maps] <= 0:
        return 0
    return -int(-box.extents[maps + 1] // pieces.columns.outputs)


class Transformed(NamedTuple):
    """Where a piece's first tile lies among the transformed values."""

    address: int
    point_pitch: int
    tile_pitch: int


@helper
def to_points(stager: Stager, plane: int, spare: int, tiles: int, values: Transformed) -> None:
    """Transform one staged plane, down its columns and then across its rows."""
    pixel = stager.pixel_bytes
    row_pitch = stager.row_pitch
    step = stager.row_step * stager.pixel_bytes
    width = min(row_pitch, (tiles - 1) * step + stager.columns * pixel)
    call(stager.down, Sweep(plane, row_pitch, 0, 0, spare, row_pitch, 0, 0, 1, 1, width))
    address, point_pitch, tile_pitch = values
    across = Sweep(
        spare, pixel, row_pitch, step,
        address, point_pitch, stager.columns * point_pitch, tile_pitch,
        stager.rows, tiles, pixel,
    )  # fmt: skip
    call(stager.across, across)


@helper
def from_points(stager: Stager, plane: int, spare: int, tiles: int, values: Transformed) -> None:
    pixel = stager.pixel_bytes
    row_pitch = stager.row_pitch
    step = stager.row_step * stager.pixel_bytes
    address, point_pitch, tile_pitch = values
    across = Sweep(
        address, point_pitch, stager.columns * point_pitch, tile_pitch,
        spare, pixel, row_pitch, step,
        stager.rows, tiles, pixel,
    )  # fmt: skip
    call(stager.across, across)
    call(stager.down, Sweep(spare, row_pitch, 0, 0, plane, row_pitch, 0, 0, 1, 1, tiles * step))


@helper
def transform_channels(
    stager: Stager,
    route: Route,
    array: int,
    first: int,
    channels: int,
    tiles: int,
    staged: int,
    values: Transformed,
    note: Kernel | int,  # 0 to take no magnitudes
    magnitudes: int,
) -> None:
    """Stage and transform a piece's channels. `staged` holds the copies and a spare plane."""
    spare = staged + stager.copies * stager.plane_bytes
    clear(staged, stager.copies * stager.plane_bytes)
    address, width = values.address, (tiles - 1) * stager.row_step + stager.columns
    for channel in range(0, channels, stager.chunk):
        count = min(stager.chunk, channels - channel)
        move(stager.window, route, array, first + channel, count, staged)
        for copy in range(stager.copies):
            plane = staged + copy * stager.plane_bytes
            if note:
                call(note, stager, plane, width, magnitudes)
            # A short chunk's junk lanes are overwritten by the next copy, or fall in slack.
            to_points(stager, plane, spare, tiles, Transformed(address, values[1], values[2]))
            address += count * stager.item_size
