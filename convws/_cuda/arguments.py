"""The records that kernels take, beside their arrays.

Every kernel with arithmetic computes, for each group,

    result[row, column] = sum over depth of left[row, depth] * right[depth, column]

where a column and a step of depth are each a pair (outer, inner). An outer index has a stride. An
inner index is a tap or a position, and its offset is looked up in a table:

                       left      right   result    row      column            depth
    convolution        weights   input   output    output   sample, position  input, tap
    weight gradient    output    input   weights   output   input, tap        sample, position

The input's offset depends on both inner indices, and is `elements[tap, position]`. That table holds
all there is to know of rank, stride, dilation and padding, so only the stencil depends on them.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from convws._core.geometry import PADDING_MODES

Array = Any  # in a kernel: a pointer, or a local or shared array
Record = TypeVar("Record", bound=tuple[Any, ...])

INDEX = np.int32
PHASES = 8  # the most phases that one launch computes
OUTSIDE = -(2**31)  # in `elements`: a zero of the padding
# The codes of the padding modes. The kernels take any other code for "symmetric".
ZEROS, REFLECT, REPLICATE, CIRCULAR = (
    PADDING_MODES.index(mode) for mode in ("zeros", "reflect", "replicate", "circular")
)


class Dims(NamedTuple):
    groups: int
    rows: int
    column_outer: int
    depth_outer: int
    parts: int  # the partial sums that the depth is cut into
    part_depth: int


class LaunchPhase(NamedTuple):
    """What differs between the rows of a grid, such as the stride phases of a deconvolution."""

    column_inner: int
    column_pitch: int  # the stride of `elements` from one inner column to the next
    column_offsets: int  # where a table begins in `tables`
    depth_inner: int
    depth_pitch: int
    depth_offsets: int
    elements: int
    left: int  # where an operand begins
    right: int
    result: int


class MatrixStrides(NamedTuple):
    """In elements. Those of column and depth are for the outer index."""

    group: int
    row: int
    column: int
    depth: int  # in the result of a product: from one partial sum to the next


class Options(NamedTuple):
    accumulate: int  # whether to add to the result
    # What neighbouring threads should differ in, so that they read neighbouring addresses.
    left_along_depth: int
    right_along_depth: int
    along_groups: int = False
    # Only a convolution has a bias.
    has_bias: int = False
    bias_start: int = 0
    bias_group: int = 0


class SpatialAxis(NamedTuple):
    """For the tables and the stencil. A tap reads at `origin + position*step + tap*tap_step`."""

    positions: int
    position_pitch: int  # the positions of all later axes
    taps: int
    tap_pitch: int
    origin: int
    step: int
    tap_step: int
    size: int
    anchor: int  # the element at offset 0
    mode: int
    element_stride: int
    element_tap_stride: int  # in a column matrix, where each tap has elements of its own
    position_stride: int
    tap_stride: int


class TableSizes(NamedTuple):
    taps: int
    positions: int
    accumulate: int  # whether earlier axes are in the tables already


def typed(record: Record, scalar: Any = INDEX) -> Record:
    """Give each field the type that a kernel is compiled for."""
    return type(record)(*map(scalar, record))
