"""Kernels that move rows between a caller's array and a block of scratch.

The array may have any dtype, strides and alignment; the block holds the compute dtype, and its
rows are contiguous. These are the only kernels that are compiled for an array's own dtype.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu import machine as target
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Vector, cast, interleave, load, load_evens, registers, store
from convws._cpu.jit.structs import table_at

WEAVES = (2, 4, 8)  # the strides whose phases are interleaved in registers


class Move(NamedTuple):
    """Every run of every row of some channels. Offsets and strides are in bytes."""

    rows: int  # table of (array offset, block offset)
    row_count: int
    runs: int  # table of (array offset, block offset, cells)
    run_count: int
    channels: int
    array: int
    block: int
    channel_stride: int
    channel_pitch: int
    cell_stride: int
    cell_pitch: int
    phase_pitch: int  # between the block's rows that are woven into one of the array


# Moves a fixed number of cells: piece(array row, block row, first cell, cell_stride, phase_pitch).
Piece = Callable[[int, int, int, int, int], None]


def _load_piece(stored: DType, dtype: DType, step: int, lanes: int) -> Piece:
    """`step` is the array's stride in elements where that is 1 or 2, and 0 otherwise."""
    width = lanes if step else 1
    source, kind, size = Vector(stored, width), Vector(dtype, width), dtype.itemsize
    read = load_evens if step == 2 and width > 1 else load

    def piece(array: int, block: int, first: int, cell_stride: int, phase_pitch: int) -> None:
        for i in range(0, lanes, width):
            cells = read(source, array + (first + i) * cell_stride)
            store(block + (first + i) * size, cast(kind, cells))

    return helper(piece)


def _store_piece(stored: DType, dtype: DType, step: int, lanes: int, adds: bool = False) -> Piece:
    width = lanes if step == 1 else 1
    result, kind, size = Vector(stored, width), Vector(dtype, width), dtype.itemsize

    def piece(array: int, block: int, first: int, cell_stride: int, phase_pitch: int) -> None:
        for i in range(0, lanes, width):
            place, cells = array + (first + i) * cell_stride, load(kind, block + (first + i) * size)
            if adds:
                cells = cast(kind, load(result, place)) + cells
            store(place, cast(result, cells))

    return helper(piece)


def _weave_piece(stored: DType, dtype: DType, phases: int, cells: int) -> Piece:
    lanes, half, rounds = max(1, cells // phases), phases // 2, phases.bit_length() - 1
    result, kind, size = Vector(stored, lanes), Vector(dtype, lanes), dtype.itemsize

    def one(array: int, block: int, cell: int, cell_stride: int, phase_pitch: int) -> None:
        place = block + cell % phases * phase_pitch + cell // phases * size
        store(array + cell * cell_stride, cast(result, load(kind, place)))

    def many(array: int, block: int, first: int, cell_stride: int, phase_pitch: int) -> None:
        rows, woven = registers(kind, phases), registers(kind, phases)
        for p in range(phases):
            rows[p] = load(kind, block + p * phase_pitch + first // phases * size)
        for _ in range(rounds):  # perfect shuffles
            for p in range(half):
                woven[2 * p], woven[2 * p + 1] = interleave(rows[p], rows[half + p], lanes)
            for p in range(phases):
                rows[p] = woven[p]
        for p in range(phases):
            store(array + (first + p * lanes) * cell_stride, cast(result, rows[p]))

    return helper(one if cells == 1 else many)


_PIECES: dict[str, Callable[..., Piece]] = {
    "load": _load_piece,
    "store": _store_piece,
    "add": partial(_store_piece, adds=True),
    "weave": _weave_piece,
}


def _sweep(piece: Piece, width: int) -> Callable[[Move, int, int, int, int], None]:
    """Cells `first` to `stop` of every row. The last piece steps back rather than overrun."""

    def sweep(move: Move, array: int, block: int, first: int, stop: int) -> None:
        rows, cell_stride, phase_pitch = table_at(move.rows), move.cell_stride, move.phase_pitch
        for row in range(move.row_count):
            array_row, block_row = array + rows[2 * row], block + rows[2 * row + 1]
            cell = first
            while cell < stop - width:
                piece(array_row, block_row, cell, cell_stride, phase_pitch)
                cell += width
            piece(array_row, block_row, stop - width, cell_stride, phase_pitch)

    return helper(sweep)


@kernel
def _move_rows(action: str, stored: DType, dtype: DType, step: int, lanes: int) -> Body:
    weave = step if action == "weave" else 1
    wide, narrow = lanes * weave, lanes // 2 * weave
    grain = wide if action == "add" else weave  # a sum must not visit a cell twice
    sweep_wide, sweep_narrow, sweep_cells = (
        _sweep(_PIECES[action](stored, dtype, step, width), width) for width in (wide, narrow, 1)
    )

    def move_rows(move: Move) -> None:
        runs = table_at(move.runs)
        for channel in range(move.channels):
            for run in range(move.run_count):
                array = move.array + channel * move.channel_stride + runs[3 * run]
                block = move.block + channel * move.channel_pitch + runs[3 * run + 1]
                cells = runs[3 * run + 2]
                done = cells - cells % grain
                if done >= wide:
                    sweep_wide(move, array, block, 0, done)
                elif done >= narrow:
                    sweep_narrow(move, array, block, 0, done)
                else:
                    done = 0
                if done < cells:
                    sweep_cells(move, array, block, done, cells)

    return move_rows


def mover(action: str, stored: DType, dtype: DType, cell_stride: int, weave: int = 1) -> Kernel:
    """The kernel that will "load", "store" or "add" rows whose cells are `cell_stride` apart."""
    lanes = target.current.lanes(dtype)
    if weave > 1:
        return _move_rows("weave", stored, dtype, weave, lanes)
    steps = (1, 2) if action == "load" else (1,)
    step = next((step for step in steps if cell_stride == step * stored.itemsize), 0)
    return _move_rows(action, stored, dtype, step, lanes)
