"""The tiled matrix product, for convolutions and weight gradients alike.

A block walks the depth in panels of `DEPTH`. While it multiplies one pair of panels in shared
memory, the next pair is on its way to registers, and the table entries for the one after that
follow. Each sum is one chain of FMAs in order of depth, whatever the tile.

Rows and columns past the edge repeat the last one and are not stored, so loads test only the depth
and the padding.
"""

from collections.abc import Callable
from typing import Any

from convws._core.geometry import DType
from convws._cuda.arguments import INDEX, OUTSIDE, Array, Dims, LaunchPhase, MatrixStrides, Options
from convws._cuda.kernels.indexing import Cursor, advance, cursor_at, divide
from convws._cuda.kernels.language import (
    SHARED_ALIGNMENT,
    cuda,
    device_function,
    i32,
    put,
    u32,
    widen,
)
from convws._cuda.tiles import DEPTH, QUAD, BlockTile


def build(dtype: DType, tile: BlockTile) -> Callable[..., None]:
    real, zero = dtype.type, dtype.type(0)
    tile_rows, tile_columns, thread_rows, thread_columns = tile
    threads_down, threads_across = tile_rows // thread_rows, tile_columns // thread_columns
    # A thread loads one step of depth, for rows and columns that are `spacing` apart.
    spacing = tile.threads // DEPTH
    left_loads, right_loads = tile_rows // spacing, tile_columns // spacing
    # The extra quad moves each step of depth to other banks, and keeps it aligned.
    left_shape, right_shape = (2, DEPTH, tile_rows + QUAD), (2, DEPTH, tile_columns + QUAD)

    @device_function
    def share_of_panel(thread: int, along_depth: int) -> tuple[int, int]:
        """The step of depth that a thread loads, and its first row or column."""
        if along_depth:
            return i32(u32(thread) % u32(DEPTH)), i32(u32(thread) // u32(DEPTH))
        return divide(thread, spacing)

    @device_function
    def place(quads: int, thread: int, index: int) -> int:
        """Where a thread's row or column lies in a panel, among `quads` threads' quads."""
        return u32(index // QUAD * (quads * QUAD) + index % QUAD + u32(thread * QUAD))

    @device_function
    def column_place(column: int) -> int:
        """Threads own the columns in turn, so that they store side by side.

        This only permutes bits, so the place of a sum of disjoint bits is the sum of their places.
        """
        index, thread = divide(column, threads_across)
        return place(threads_across, thread, u32(index))

    @device_function
    def locate_left(at: Cursor, stop: int, tables: Array, depth_offsets: int) -> int:
        return i32(tables[u32(depth_offsets + at.inner)] if at.step < stop else OUTSIDE)

    @device_function
    def locate_right(
        at: Cursor, stop: int, tables: Array, pitch: int, entries: Array, found: Array
    ) -> None:
        for n in range(right_loads):
            found[n] = tables[u32(entries[n] + at.inner * pitch)] if at.step < stop else OUTSIDE

    @device_function
    def fetch(array: Array, start: int, at: Cursor, found: int) -> Any:
        return zero if found == OUTSIDE else widen(array[u32(start + at.offset + found)])

    @device_function
    def multiply_step(
        lefts: Array, rights: Array, side: int, step: int, down: int, across: int, sums: Array
    ) -> None:
        for i in range(thread_rows):
            value = lefts[side, step, place(threads_down, down, i)]
            for j in range(thread_columns):
                sums[i, j] += value * rights[side, step, place(threads_across, across, j)]

    @device_function
    def multiply(
        lefts: Array, rights: Array, side: int, down: int, across: int, sums: Array
    ) -> None:
        # NVVM does not unroll a loop with so large a body.
        multiply_step(lefts, rights, side, u32(0), down, across, sums)
        multiply_step(lefts, rights, side, u32(1), down, across, sums)
        multiply_step(lefts, rights, side, u32(2), down, across, sums)
        multiply_step(lefts, rights, side, u32(3), down, across, sums)
        multiply_step(lefts, rights, side, u32(4), down, across, sums)
        multiply_step(lefts, rights, side, u32(5), down, across, sums)
        multiply_step(lefts, rights, side, u32(6), down, across, sums)
        multiply_step(lefts, rights, side, u32(7), down, across, sums)

    def product(
        left: Array,
        right: Array,
        bias: Array,
        result: Array,
        tables: Array,
        sizes: Dims,
        left_strides: MatrixStrides,
        right_strides: MatrixStrides,
        result_strides: MatrixStrides,
        options: Options,
        phases: tuple[LaunchPhase, ...],
    ) -> None:
        lefts = cuda.shared.array(left_shape, real, alignment=SHARED_ALIGNMENT)
        rights = cuda.shared.array(right_shape, real, alignment=SHARED_ALIGNMENT)
        sums = cuda.local.array((thread_rows, thread_columns), real)
        left_starts = cuda.local.array(left_loads, INDEX)
        left_values = cuda.local.array(left_loads, real)
        right_starts = cuda.local.array(right_loads, INDEX)
        right_entries = cuda.local.array(right_loads, INDEX)
        right_found = cuda.local.array(right_loads, INDEX)
        right_values = cuda.local.array(right_loads, real)
        column_starts = cuda.local.array(thread_columns, INDEX)

        # Rows vary fastest, so blocks that read the same input run together.
        phase = phases[cuda.blockIdx.y]
        rows, columns = sizes.rows, i32(sizes.column_outer * phase.column_inner)
        rest, row_tile = divide(cuda.blockIdx.x, u32(rows + tile_rows - 1) // u32(tile_rows))
        rest, column_tile = divide(rest, u32(columns + tile_columns - 1) // u32(tile_columns))
        part, group = divide(rest, sizes.groups)
        if part >= sizes.parts:  # the grid is as wide as the largest phase
            return
        first_row, first_column = i32(row_tile * tile_rows), i32(column_tile * tile_columns)
        start = i32(part * sizes.part_depth)
        stop = i32(min(start + sizes.part_depth, sizes.depth_outer * phase.depth_inner))

        thread, inner_size = cuda.threadIdx.x, phase.depth_inner
        left_step, left_row = share_of_panel(thread, options.left_along_depth)
        right_step, right_column = share_of_panel(thread, options.right_along_depth)
        right_place = column_place(right_column)
        for n in range(left_loads):
            row = min(first_row + left_row + n * spacing, rows - 1)
            left_starts[n] = phase.left + group * left_strides.group + row * left_strides.row
        for n in range(right_loads):
            column = min(first_column + right_column + n * spacing, columns - 1)
            outer, inner = divide(column, phase.column_inner)
            right_starts[n] = (
                phase.right + group * right_strides.group + outer * right_strides.column
            )
            right_entries[n] = phase.elements + inner * phase.column_pitch

        left_at = cursor_at(start + left_step, inner_size, left_strides.depth)
        left_by = cursor_at(DEPTH, inner_size, left_strides.depth)
        right_at = cursor_at(start + right_step, inner_size, right_strides.depth)
        right_by = cursor_at(DEPTH, inner_size, right_strides.depth)
        left_found = locate_left(left_at, stop, tables, phase.depth_offsets)
        locate_right(right_at, stop, tables, phase.depth_pitch, right_entries, right_found)

        down, across = divide(thread, threads_across)
        for i in range(thread_rows):
            for j in range(thread_columns):
                sums[i, j] = zero

        # The first turn has nothing to multiply yet, and the last fetches only zeros.
        panel, side = i32(start - DEPTH), u32(0)
        while panel < stop:
            for n in range(left_loads):
                left_values[n] = fetch(left, left_starts[n], left_at, left_found)
            for n in range(right_loads):
                right_values[n] = fetch(right, right_starts[n], right_at, right_found[n])

            if panel >= start:
                multiply(lefts, rights, side, down, across, sums)

            left_at = advance(left_at, left_by, inner_size, left_strides.depth)
            right_at = advance(right_at, right_by, inner_size, right_strides.depth)
            left_found = locate_left(left_at, stop, tables, phase.depth_offsets)
            locate_right(right_at, stop, tables, phase.depth_pitch, right_entries, right_found)

            panel, side = i32(panel + DEPTH), u32(side ^ 1)
            for n in range(left_loads):
                lefts[side, u32(left_step), u32(u32(left_row) + n * spacing)] = left_values[n]
            for n in range(right_loads):
                # Left uncast, the constant goes into the instruction and not into a register.
                slot = right_place + column_place(n * spacing)
                rights[side, u32(right_step), slot] = right_values[n]
            cuda.syncthreads()

        for j in range(thread_columns):
            column = i32(first_column + across + j * threads_across)
            outer, inner = divide(column, phase.column_inner)
            offset = outer * result_strides.column + tables[u32(phase.column_offsets + inner)]
            column_starts[j] = offset if column < columns else OUTSIDE
        origin = phase.result + group * result_strides.group + part * result_strides.depth
        for i in range(thread_rows):
            row = i32(first_row + place(threads_down, down, i))
            if row < rows:
                row_start, shift = i32(origin + row * result_strides.row), zero
                if options.has_bias:
                    shift = widen(bias[u32(options.bias_start + group * options.bias_group + row)])
                for j in range(thread_columns):
                    if column_starts[j] != OUTSIDE:
                        at = u32(row_start + column_starts[j])
                        old = widen(result[at]) if options.accumulate else shift
                        put(result, at, sums[i, j] + old)

    return product
