"""The register tile: the one place where products are summed.

    sums[row, column] = start + sum over k of scalars[row, k] * vectors[offsets[k] + column]

A direct convolution has a row per output channel, a column per position and a `k` per (input
channel, tap). Every tile shape continues one chain of multiply-adds in the order of `k`, so the
way in which a product is cut never changes its bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu import machine as target
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    broadcast,
    load,
    multiply_add,
    prefetch,
    registers,
    store,
    zeros,
)
from convws._cpu.jit.structs import call, local_table, opaque, table_at

_ROW_LINES = 6  # fetched for each row of a tile; more would fill the queue of misses and stall it
_AHEAD_BYTES = 256  # how far before they are written the lines of a caller's array are fetched


class Product(NamedTuple):
    """Addresses, and pitches from row to row, in bytes."""

    rows: int
    columns: int  # computed up to a whole number of tiles, unless `is_final`
    depth: int
    scalars: int
    scalar_pitch: int
    vectors: int
    offsets: int
    sums: int
    sum_pitch: int
    start: int  # what the sums begin with, or 0 for zeros
    start_pitch: int  # 0 if that is one value for each row
    coming: int  # a contiguous strip of vectors to fetch for the next product, or 0
    is_final: int  # the sums are a caller's array, of at least one tile's columns


class Tiles(NamedTuple):
    """Tiles of one width, and of every height up to the tallest."""

    by_height: Sequence[Kernel]
    columns: int


@kernel
def _tile(dtype: DType, lanes: int, rows: int, vectors: int, transposed: bool = False) -> Body:
    """If `transposed`, the scalars are `[k, row]`, and their pitch is between values of `k`."""
    kind, size, count = Vector(dtype, lanes), dtype.itemsize, rows * vectors
    vector_bytes, tile_bytes = lanes * size, vectors * lanes * size

    def tile(product: Product, first_row: int, tiles: int, height: int) -> None:
        offsets, depth, is_final = table_at(product.offsets), product.depth, product.is_final
        start, is_spread = product.start, product.start_pitch != 0
        start_pitch = product.start_pitch or size
        sum_pitch = product.sum_pitch
        pitch = product.scalar_pitch
        row_pitch, step = (size, pitch) if transposed else (pitch, size)
        sums, scalars = registers(kind, count), local_table(rows)
        scalar_rows, start_rows, sum_rows = local_table(rows), local_table(rows), local_table(rows)
        for r in range(rows):
            place = min(r, height - 1)  # a shorter tile repeats its last row
            scalar_rows[r] = opaque(place * row_pitch)
            start_rows[r], sum_rows[r] = opaque(place * start_pitch), opaque(place * sum_pitch)
        row_lines = 0
        if product.coming:
            row_lines = min(_ROW_LINES, -(-depth * tile_bytes // (ALIGNMENT * product.rows)))

        # Columns outermost: their strip of vectors stays in L1 while the scalars stream past.
        for strips, column in enumerate(range(0, product.columns * size, tile_bytes)):
            if is_final:  # the last tile steps back rather than overrun
                column = min(column, product.columns * size - tile_bytes)
            strip, row, stop_row = product.vectors + column, first_row, first_row + tiles * height
            while row < stop_row:
                corner = opaque(product.sums + column + row * sum_pitch)
                first_scalar = opaque(product.scalars + row * row_pitch)
                for r in range(rows):
                    scalars[r] = opaque(first_scalar + scalar_rows[r])
                if is_final:
                    for r in range(rows):
                        for ahead in range(_AHEAD_BYTES, _AHEAD_BYTES + tile_bytes, ALIGNMENT):
                            prefetch(corner + sum_rows[r] + ahead)
                elif strips * ALIGNMENT < depth * size:
                    for r in range(rows):  # a line of the scalars that the next product will want
                        prefetch(scalars[r] + opaque(depth * size + strips * ALIGNMENT))
                if row_lines:  # each tile fetches its share, so that none waits for it
                    line, stop = row_lines * row, row_lines * (row + height)
                    while line < stop:
                        prefetch(product.coming + line * ALIGNMENT)
                        line = opaque(line + 1)

                if start == 0:
                    for i in range(count):
                        sums[i] = zeros(kind)
                elif is_spread:
                    place = opaque(start + column + row * start_pitch)
                    for r in range(rows):
                        for v in range(vectors):
                            sums[r * vectors + v] = load(
                                kind, place + start_rows[r] + v * vector_bytes
                            )
                else:
                    for i in range(count):
                        sums[i] = broadcast(kind, start + row * size + start_rows[i // vectors])
                k = 0
                while k < depth:
                    source = strip + offsets[k]
                    for r in range(rows):
                        scalar = broadcast(kind, scalars[r] + k * step)
                        for v in range(vectors):
                            vector, i = load(kind, source + v * vector_bytes), r * vectors + v
                            sums[i] = multiply_add(scalar, vector, sums[i])
                    k = opaque(k + 1)  # one index for all the rows, not a pointer to step for each
                for r in range(rows):
                    for v in range(vectors):
                        store(corner + sum_rows[r] + v * vector_bytes, sums[r * vectors + v])
                row += height

    return tile


def tiles_for(dtype: DType, rows: int, transposed: bool = False) -> Tiles:
    """The tiles for a product of `rows` rows: the widest that covers them, or else the tallest."""
    lanes, shapes = target.current.lanes(dtype), target.current.tiles
    shape = min((shape for shape in shapes if shape.rows >= rows), default=shapes[0])
    # Tiles of under half the height would wait for their own results, and are not worth compiling.
    heights = (max(height, shape.rows // 2 + 1) for height in range(1, shape.rows + 1))
    kernels = (_tile(dtype, lanes, height, shape.vectors, transposed) for height in heights)
    return Tiles(tuple(kernels), shape.vectors * lanes)


@helper
def multiply(tiles: Tiles, product: Product) -> None:
    """Cut the rows into tiles whose heights differ by at most one, so that none is left thin."""
    count = -(-product.rows // len(tiles.by_height))
    height, taller = divmod(product.rows, count)
    if taller:
        call(tiles.by_height[height], product, 0, taller, height + 1)
    call(tiles.by_height[height - 1], product, taller * (height + 1), count - taller, height)


@helper
def list_offsets(table: int, depth: int, pitch: int) -> None:
    """For vectors that are evenly spaced."""
    for k in range(depth):
        table_at(table)[k] = k * pitch
