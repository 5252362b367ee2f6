"""Write the offset tables, three axes at a time: higher ranks take further launches."""

from collections.abc import Callable

from convws._cuda.arguments import (
    CIRCULAR,
    OUTSIDE,
    REFLECT,
    REPLICATE,
    ZEROS,
    Array,
    SpatialAxis,
    TableSizes,
)
from convws._cuda.kernels.indexing import divide
from convws._cuda.kernels.language import cuda, device_function, i32, u32


@device_function
def repeated_element(element: int, size: int, mode: int) -> int:
    """The element of the array that an element of its padding repeats."""
    if mode == REPLICATE or size == 1:
        return 0 if element < 0 else size - 1
    period = size if mode == CIRCULAR else 2 * size - 2 if mode == REFLECT else 2 * size
    element %= period
    if element < size:
        return element
    return period - element if mode == REFLECT else period - element - 1


@device_function
def add_axis(
    offsets: tuple[int, int, int], axis: SpatialAxis, tap: int, position: int
) -> tuple[int, int, int]:
    element_offset, tap_offset, position_offset = offsets
    tap = divide(divide(tap, axis.tap_pitch)[0], axis.taps)[1]
    position = divide(divide(position, axis.position_pitch)[0], axis.positions)[1]
    element = axis.origin + position * axis.step + tap * axis.tap_step
    if element < 0 or element >= axis.size:
        if axis.mode == ZEROS:
            element_offset = i32(OUTSIDE)
        else:
            element = repeated_element(element, axis.size, axis.mode)
    if element_offset != OUTSIDE:
        from_anchor = (element - axis.anchor) * axis.element_stride
        element_offset += from_anchor + tap * axis.element_tap_stride
    return (
        i32(element_offset),
        i32(tap_offset + tap * axis.tap_stride),
        i32(position_offset + position * axis.position_stride),
    )


def tables(
    tap_offsets: Array,
    position_offsets: Array,
    elements: Array,
    sizes: TableSizes,
    first: SpatialAxis,
    second: SpatialAxis,
    third: SpatialAxis,
) -> None:
    for entry in range(cuda.grid(1), sizes.taps * sizes.positions, cuda.gridsize(1)):
        tap, position = divide(entry, sizes.positions)
        element_offset = tap_offset = position_offset = i32(0)
        if sizes.accumulate:
            element_offset = elements[u32(entry)]
            if position == 0:
                tap_offset = tap_offsets[u32(tap)]
            if tap == 0:
                position_offset = position_offsets[u32(position)]

        offsets = element_offset, tap_offset, position_offset
        offsets = add_axis(offsets, first, tap, position)
        offsets = add_axis(offsets, second, tap, position)
        offsets = add_axis(offsets, third, tap, position)
        element_offset, tap_offset, position_offset = offsets

        elements[u32(entry)] = element_offset
        if position == 0:
            tap_offsets[u32(tap)] = tap_offset
        if tap == 0:
            position_offsets[u32(position)] = position_offset


def build() -> Callable[..., None]:
    return tables
