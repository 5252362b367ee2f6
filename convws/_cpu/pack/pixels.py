"""Kernels that move rows between a caller's array and a block that has its channels last.

A block's cell is then a *pixel*, and one vector holds several channels of it. Where channels run
out, lanes repeat the last one.
"""

from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu import machine as target
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    SHUFFLE_BYTES,
    Vector,
    cast,
    interleave,
    load,
    load_evens,
    registers,
    regroup,
    store,
)
from convws._cpu.jit.structs import call, local_table, opaque, table_address, table_at
from convws._cpu.pack.rows import Move

_CHANNELS_LAST = -1


@kernel
def _move_pixels(gathers: bool, stored: DType, dtype: DType, step: int, lanes: int) -> Body:
    """`step` is the array's stride between cells in elements if that is 1 or 2, or else 0."""
    size = dtype.itemsize
    side = SHUFFLE_BYTES // size  # cells are transposed in squares of this side
    squares, half, rounds = lanes // side, side // 2, side.bit_length() - 1
    pixel, stored_pixel = Vector(dtype, lanes), Vector(stored, lanes)
    part, stored_part = Vector(dtype, side), Vector(stored, side)
    cell, stored_cell = Vector(dtype, 1), Vector(stored, 1)
    read = load_evens if step == 2 else load
    transposes, is_channels_last = step > 0, step == _CHANNELS_LAST

    def move_pixels(move: Move) -> None:
        rows, runs, channels = table_at(move.rows), table_at(move.runs), local_table(lanes)
        cell_stride, cell_pitch = move.cell_stride, move.cell_pitch
        square, woven, lone = registers(pixel, side), registers(pixel, side), registers(pixel, 1)
        parts, cells = regroup(part, square), regroup(cell, lone)

        def transpose() -> None:
            for _ in range(rounds):
                for i in range(half):
                    woven[2 * i], woven[2 * i + 1] = interleave(square[i], square[half + i], side)
                for i in range(side):
                    square[i] = woven[i]

        def move_square(array: int, block: int) -> None:
            if gathers:
                for i in range(lanes):
                    loaded = read(stored_part, channels[i] + array)
                    parts[i % side * squares + i // side] = cast(part, loaded)
                transpose()
                for i in range(side):
                    store(block + i * cell_pitch, square[i])
            else:
                for i in range(side):
                    square[i] = load(pixel, block + i * cell_pitch)
                transpose()
                for i in range(lanes - 1, -1, -1):  # the repeats are junk, so they go first
                    value = parts[i % side * squares + i // side]
                    store(channels[i] + array, cast(stored_part, value))

        def move_pixel(array: int, block: int, is_dense: bool) -> None:
            if gathers:
                if is_dense:
                    lone[0] = cast(pixel, load(stored_pixel, channels[0] + array))
                else:
                    for i in range(lanes):
                        cells[i] = cast(cell, load(stored_cell, channels[i] + array))
                store(block, lone[0])
            elif is_dense:
                store(channels[0] + array, cast(stored_pixel, load(pixel, block)))
            else:
                for i in range(lanes - 1, -1, -1):
                    store(channels[i] + array, cast(stored_cell, load(cell, block + i * size)))

        for first in range(0, move.channels, lanes):
            for i in range(lanes):
                channels[i] = move.array + min(first + i, move.channels - 1) * move.channel_stride
            is_dense = is_channels_last and first + lanes <= move.channels
            for run in range(move.run_count):
                length = runs[3 * run + 2]
                for row in range(move.row_count):
                    array = rows[2 * row] + runs[3 * run]
                    block = move.block + first * size + rows[2 * row + 1] + runs[3 * run + 1]
                    done = 0
                    while transposes and done < length >= side:
                        done = min(done, length - side)  # the last square steps back
                        move_square(opaque(array + done * cell_stride), block + done * cell_pitch)
                        done += side
                    while done < length:
                        at = opaque(array + done * cell_stride)
                        move_pixel(at, block + done * cell_pitch, is_dense)
                        done += 1

    return move_pixels


def pixel_mover(
    action: str, stored: DType, dtype: DType, cell_stride: int, channel_stride: int
) -> Kernel:
    """The kernel that will "gather" an array's cells into pixels, or "scatter" them back."""
    gathers, size = action == "gather", stored.itemsize
    step = next((step for step in (1, 2)[: 1 + gathers] if cell_stride == step * size), 0)
    if channel_stride == size and step != 1:
        step = _CHANNELS_LAST
    return _move_pixels(gathers, stored, dtype, step, target.current.lanes(dtype))


class Matrix(NamedTuple):
    address: int
    pitch: int  # in bytes; the cells of a row are contiguous


def transposer(stored: DType, dtype: DType) -> Kernel:
    return pixel_mover("gather", stored, dtype, stored.itemsize, 0)


@helper
def transpose(
    mover: Kernel | int, source: Matrix, rows: int, columns: int, item_size: int, result: Matrix
) -> None:
    """The source's `rows` fill whole vectors, and each of its cells takes `item_size` bytes."""
    route = local_table(5)  # one row of one run
    route[0] = route[1] = route[2] = route[3] = 0
    route[4], table = columns, table_address(route)
    move = Move(
        table, 1, table + 16, 1, rows, source.address, result.address,
        source.pitch, 0, item_size, result.pitch, 0,
    )  # fmt: skip
    call(mover, move)
