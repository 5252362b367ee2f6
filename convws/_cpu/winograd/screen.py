"""The outlier check: finding the patches that must not be transformed, from their pixels' sizes."""

from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, kernel
from convws._cpu.jit.simd import (
    Vector,
    any_less,
    broadcast,
    largest_lane,
    load,
    magnitude,
    maximum,
    store,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, table_address, table_at
from convws._cpu.outliers import Limits, has_outlier, make_limits
from convws._cpu.winograd.patches import Patches, Transformer

_LOST_DIGITS = 4


class Screen(NamedTuple):
    measure: Kernel
    check: Kernel
    limits: Limits
    nbytes: int  # of the magnitudes: a vector for the whole patch, and then one for each pixel


class Pixels(NamedTuple):
    """The input pixels of a patch's outputs."""

    height: int
    width: int
    magnitudes: int


@kernel
def _measure(dtype: DType, lanes: int) -> Body:
    kind, bits = Vector(dtype, lanes), Vector(np.dtype(f"i{dtype.itemsize}"), lanes)
    vector_bytes = lanes * dtype.itemsize

    def measure(x: Transformer, plane: int, pixels: Pixels, is_first: int) -> None:
        """Raise the magnitudes to those of one more chunk of channels."""
        pixel_bytes, place, width = x.pixel_bytes, pixels.magnitudes, pixels.width
        overall = zeros(bits) if is_first else load(bits, place)
        for row in range(pixels.height):
            at = plane + row * x.row_pitch
            for _ in range(width):
                place, stop = place + vector_bytes, at + pixel_bytes
                largest = zeros(bits) if is_first else load(bits, place)
                while at < stop:
                    largest = maximum(largest, magnitude(load(kind, at)))
                    at = opaque(at + vector_bytes)
                store(place, largest)
                overall = maximum(overall, largest)
        store(pixels.magnitudes, overall)

    return measure


@kernel
def _check(dtype: DType, lanes: int) -> Body:
    bits, vector_bytes = Vector(np.dtype(f"i{dtype.itemsize}"), lanes), lanes * dtype.itemsize

    def check(limits: Limits, patches: Patches, pixels: Pixels) -> None:
        """Leave in the first word of the magnitudes whether some output would lose its digits."""
        first, count = pixels.magnitudes + vector_bytes, pixels.height * pixels.width
        largest, word = largest_lane(load(bits, pixels.magnitudes)), local_table(1)
        word[0] = largest - limits.ratio
        is_doubtful, enough = has_outlier(limits, 0, largest), broadcast(bits, table_address(word))
        for at in range(first, first + count * vector_bytes, vector_bytes):
            if not any_less(enough, load(bits, at)) and any_less(zeros(bits), load(bits, at)):
                is_doubtful = True  # some pixel is tiny, so a whole window may be
                break

        sizes, verdict = table_at(pixels.magnitudes), False
        if is_doubtful:
            for i in range(count):
                sizes[i] = largest_lane(load(bits, first + i * vector_bytes))
            for row in range(pixels.height - patches.rows.taps + 1):
                for column in range(pixels.width - patches.columns.taps + 1):
                    local = 0
                    for down in range(row, row + patches.rows.taps):
                        for across in range(column, column + patches.columns.taps):
                            local = max(local, sizes[down * pixels.width + across])
                    verdict |= has_outlier(limits, local, largest)
        sizes[0] = verdict

    return check


def make_screen(dtype: DType, patches: Patches) -> Screen:
    lanes, (*_, height, _, width) = machine.current.lanes(dtype), patches.grid.extents
    pixels = (height + patches.rows.taps - 1) * (width + patches.columns.taps - 1)
    nbytes = (1 + pixels) * lanes * dtype.itemsize
    return Screen(
        _measure(dtype, lanes), _check(dtype, lanes), make_limits(dtype, _LOST_DIGITS), nbytes
    )
