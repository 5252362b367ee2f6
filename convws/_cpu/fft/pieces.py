"""Cutting a convolution into dense ones, of stride 1, that each fit a block.

On one axis, output `o` reads element `o * stride + t * dilation` for tap `t`. Take every J-th
output and every p-th tap, where `J * stride == p * dilation`: they read evenly spaced elements, as
a dense convolution does. So one cut serves for strides, dilations and kernels larger than a block.
A piece of the outputs is a *tile*. A piece of one input channel's taps is a *term* of its sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import ceil_div
from convws._cpu.fft.fourier import Fourier, values_of
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.structs import Table, local_table, records, table_at
from convws._cpu.pack.copies import CopyList, Row
from convws._cpu.pack.grid import MAX_AXES, TaskTile, blocks
from convws._cpu.pack.window import Window, clear, copy, list_copies


class Comb(NamedTuple):
    """A piece takes up to `block` of so many things, `step` apart."""

    size: int
    step: int
    block: int

    @property
    def pieces(self) -> int:
        return min(self.step, self.size) * ceil_div(self.size, self.step * self.block)


class Terms(NamedTuple):
    """Where the weights of each term lie. None of this depends on the size of the input."""

    taps: Sequence[Comb]  # the input channels of a group, and then space
    number: int  # in the sum of one output channel
    window: Window
    rows: int  # output channels of a group
    group_stride: int
    row_stride: int


class Pieces(NamedTuple):
    outputs: Sequence[Comb]  # the batch, and then space
    tiles: int
    terms: Terms
    strides: Sequence[int]
    dilations: Sequence[int]
    source: Window
    result: Window
    valid_bytes: int  # from a block's first output to the end of its last
    loader: Kernel


class Pair(NamedTuple):
    """Two tiles of one group, and what one thread works on them with."""

    number: int
    group: int
    x: int
    w: int
    spare: int  # a block
    loaded: int  # of a word: the term whose inputs the spare holds, or -1
    table: int  # for one copy list at a time


class Taps(NamedTuple):
    """A term's weights, with no gaps between their rows."""

    values: int
    offsets: int  # a table: where each row would begin in a block
    rows: int
    row_taps: int


@helper
def _find_piece(combs: Sequence[Comb], index: int, piece: TaskTile) -> None:
    for axis in range(len(combs) - 1, -1, -1):
        size, step, block = combs[axis].size, combs[axis].step, combs[axis].block
        phases = min(step, size)
        index, place = divmod(index, phases * blocks(size, step * block))
        piece.starts[axis] = start = place % phases + place // phases * step * block
        piece.extents[axis] = max(0, min(block, blocks(size - start, step)))


@helper
def tiles_of(pieces: Pieces, pair: Pair) -> int:
    return min(2, pieces.tiles - 2 * pair.number)


@helper
def list_outputs(pieces: Pieces, pair: Pair, part: int) -> CopyList:
    tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
    _find_piece(pieces.outputs, 2 * pair.number + part, tile)
    return list_copies(pieces.result, tile, pair.table)


@helper
def _elements(extents: Table, axes: int) -> int:
    count = 1
    for axis in range(axes):
        count *= extents[axis]
    return count


@kernel
def load_inputs() -> Body:
    def load_inputs(pieces: Pieces, fourier: Fourier, pair: Pair, term: int) -> None:
        """Fill the spare block with what a term of both tiles reads, unless it holds that."""
        if table_at(pair.loaded)[0] == term:
            return
        table_at(pair.loaded)[0], axes = term, len(pieces.terms.taps)
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        taps = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        _find_piece(pieces.terms.taps, term, taps)
        channel = pair.group * pieces.terms.taps[0].size + taps.starts[0]
        for part in range(2):
            plane = values_of(fourier, pair.spare) + part * fourier.plane_bytes
            _find_piece(pieces.outputs, 2 * pair.number + part, tile)
            for a in range(axes):
                tile.starts[a] *= pieces.strides[a]
                tile.starts[a] += taps.starts[a] * pieces.dilations[a]
                is_live = tile.extents[a] * taps.extents[a] > 0 and part < tiles_of(pieces, pair)
                tile.extents[a] = (tile.extents[a] + taps.extents[a] - 1) * is_live
            where = list_copies(pieces.source, tile, pair.table)
            if where.is_padded or _elements(tile.extents, axes) < fourier.rows * fourier.columns:
                clear(plane, fourier.rows * fourier.row_pitch)
            copy(pieces.source, where, pair.x, channel, 1, plane)

    return load_inputs


@helper
def _list_weights(terms: Terms, row: int, term: int, table: int) -> tuple[CopyList, int, int]:
    """Return a term's copy list, the offset of its output channel, and the length of its rows."""
    taps = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
    _find_piece(terms.taps, term, taps)
    group, row = divmod(row, terms.rows)
    offset = group * terms.group_stride + row * terms.row_stride
    return list_copies(terms.window, taps, table), offset, taps.extents[len(terms.taps) - 1]


@helper
def load_weights(
    terms: Terms, fourier: Fourier, w: int, row: int, term: int, table: int, block: int
) -> None:
    where, offset, _ = _list_weights(terms, row, term, table)
    clear(block, 2 * fourier.plane_bytes)
    copy(terms.window, where, w + offset, 0, 1, values_of(fourier, block))


@helper
def load_taps(pieces: Pieces, pair: Pair, row: int, term: int, size: int, buffer: int) -> Taps:
    where, offset, row_taps = _list_weights(pieces.terms, row, term, pair.table)
    rows, values = records(Row, where.rows), buffer + 8 * where.row_count
    for i in range(where.row_count):
        table_at(buffer)[i] = rows[i].block
        rows[i] = Row(rows[i].array, i * row_taps * size)
    copy(pieces.terms.window, where, pair.w + offset, 0, 1, values)
    return Taps(values, buffer, where.row_count, row_taps)
