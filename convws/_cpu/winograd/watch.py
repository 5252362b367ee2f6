"""Finding the pieces that are too wild to transform, from each pixel's largest magnitude."""

from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._cpu import machine as target
from convws._cpu.jit.compiler import Body, Kernel, kernel
from convws._cpu.jit.simd import Vector, largest_lane, load, magnitude, maximum, store
from convws._cpu.jit.structs import opaque, table_at
from convws._cpu.outliers import Limits, is_swamped, make_limits
from convws._cpu.winograd.pieces import Pieces, Stager

_LOST_DIGITS = 4


class Watch(NamedTuple):
    note: Kernel
    judge: Kernel
    limits: Limits
    nbytes: int  # of the magnitudes: a vector for each pixel, and a verdict


@kernel
def _note(dtype: DType, lanes: int) -> Body:
    kind, bits = Vector(dtype, lanes), Vector(np.dtype(f"i{dtype.itemsize}"), lanes)
    vector_bytes = lanes * dtype.itemsize

    def note(stager: Stager, plane: int, width: int, magnitudes: int) -> None:
        pixel_bytes = stager.pixel_bytes
        for row in range(stager.rows):
            pixel = plane + row * stager.row_pitch
            for _ in range(width):
                largest, stop = load(bits, magnitudes), pixel + pixel_bytes
                while pixel < stop:
                    largest = maximum(largest, magnitude(load(kind, pixel)))
                    pixel = opaque(pixel + vector_bytes)
                store(magnitudes, largest)
                magnitudes += vector_bytes

    return note


@kernel
def _judge(dtype: DType, lanes: int) -> Body:
    bits, vector_bytes = Vector(np.dtype(f"i{dtype.itemsize}"), lanes), lanes * dtype.itemsize

    def judge(
        limits: Limits, pieces: Pieces, rows: int, columns: int, width: int, magnitudes: int
    ) -> None:
        """Leave a verdict on `rows x columns` outputs in the first word of `magnitudes`."""
        pixels, largest, smallest = table_at(magnitudes), 0, limits.largest
        for i in range(pieces.rows.points * width):
            pixels[i] = local = largest_lane(load(bits, magnitudes + i * vector_bytes))
            largest, smallest = max(largest, local), min(smallest, local if local else limits.zero)
        is_wild = False
        if is_swamped(limits, smallest, largest):  # or else no window can be
            for output in range(rows * columns):
                corner, local = output // columns * width + output % columns, 0
                for tap in range(pieces.rows.taps * pieces.columns.taps):
                    down, across = divmod(tap, pieces.columns.taps)
                    local = max(local, pixels[corner + down * width + across])
                is_wild |= is_swamped(limits, local, largest)
        pixels[0] = is_wild

    return judge


def make_watch(dtype: DType, pieces: Pieces) -> Watch:
    lanes = target.current.lanes(dtype)
    pixels = pieces.rows.points * (pieces.grid.extents[-1] + pieces.columns.taps - 1)
    limits = make_limits(dtype, _LOST_DIGITS)
    return Watch(_note(dtype, lanes), _judge(dtype, lanes), limits, pixels * lanes * dtype.itemsize)
