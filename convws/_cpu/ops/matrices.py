"""Arrays of one shape and any layouts, taken a matrix at a time.

The axes are merged and reordered, and a tile then spans only the last two. A tile whose rows are
contiguous, and of the compute dtype, is used where it lies; any other goes through a block.
"""

from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import DType, Layout, Shape, ceil_div, even_block, round_up
from convws._cpu import machine
from convws._cpu.jit.compiler import Kernel, helper
from convws._cpu.pack.copies import Action, CopySide, Matrix, Strides, copy_kernel, copy_matrix
from convws._cpu.pack.grid import TaskGrid, TaskTile

MOST_AXES = 66  # those that NumPy allows, and two that may be added
_SHORT = 8  # a row of fewer elements wastes most of a vector


class Dimension(NamedTuple):
    size: int
    strides: Shape  # one stride for each array


class TiledArray(NamedTuple):
    strides: Sequence[int]
    copier: Kernel
    is_in_place: int
    item_size: int  # bytes of an element in the block


def dimensions(shape: Shape, layouts: Sequence[Layout]) -> list[Dimension]:
    return list(map(Dimension, shape, zip(*(layout.strides for layout in layouts), strict=True)))


def merged(axes: Sequence[Dimension], arrays: int, least: int) -> list[Dimension]:
    """Return as few axes as all the arrays allow, in the order of the last one's memory."""
    kept: list[Dimension] = []
    for size, strides in sorted(axes, key=lambda axis: -abs(axis.strides[-1])):
        if kept and kept[-1].strides == tuple(size * stride for stride in strides):
            kept[-1] = Dimension(kept[-1].size * size, strides)
        elif size > 1:
            kept.append(Dimension(size, strides))
    return [Dimension(1, (0,) * arrays)] * (least - len(kept)) + kept


def for_vectors(axes: Sequence[Dimension], dtypes: Sequence[DType]) -> list[Dimension]:
    """Reorder the axes so that the last two are long, or are the pair that a copy transposes."""
    *outer, last = axes
    if last.size < _SHORT <= outer[-1].size:
        outer[-1], last = last, outer[-1]
    outer.sort(key=lambda axis: axis.size >= _SHORT)
    for array, dtype in enumerate(dtypes):
        if not 0 <= last.strides[array] <= 4 * dtype.itemsize:
            outer.sort(key=lambda axis, i=array, n=dtype.itemsize: axis.strides[i] == n)  # type: ignore[misc]
    return [*outer, last]


def matrix_grid(
    axes: Sequence[Dimension], dtype: DType, nbytes: float, least_rows: int
) -> TaskGrid:
    """Return tiles of about `nbytes`, with rows as long as `least_rows` of them allow."""
    (*outer, rows, columns), lanes = (axis.size for axis in axes), machine.current.lanes(dtype)
    elements = max(int(nbytes // dtype.itemsize), lanes)
    vectors = even_block(ceil_div(columns, lanes), elements // (min(rows, least_rows) * lanes))
    length = min(columns, vectors * lanes)
    height = even_block(rows, elements // length)
    if least_rows > 1 and (whole := round_up(height, lanes)) * length <= elements:
        height = min(whole, rows)  # so that squares are transposed whole
    return TaskGrid((*outer, rows, columns), (*[1] * len(outer), height, length))


def tiled_array(
    action: Action, axes: Sequence[Dimension], array: int, stored: DType, dtype: DType
) -> TiledArray:
    strides = tuple(axis.strides[array] for axis in axes)
    copier = copy_kernel(action, Strides(stored, *strides[-2:]), dtype, is_pixels=False)
    is_in_place = stored == dtype and (strides[-1] == dtype.itemsize or axes[-1].size == 1)
    return TiledArray(strides, copier, is_in_place, dtype.itemsize)


@helper
def corner_of(strides: Sequence[int], tile: TaskTile) -> int:
    offset = 0
    for axis in range(len(strides)):
        offset += tile.starts[axis] * strides[axis]
    return offset


@helper
def matrix_of(x: TiledArray, array: int, tile: TaskTile, block: int) -> Matrix:
    """Return where a tile's values lie: in the array itself, or else dense in the block."""
    last = len(x.strides) - 1
    if x.is_in_place:
        return Matrix(array + corner_of(x.strides, tile), x.strides[last - 1])
    return Matrix(block, tile.extents[last] * x.item_size)


@helper
def copy_tile(x: TiledArray, array: int, tile: TaskTile, matrix: Matrix) -> None:
    """Copy a tile into its matrix, or out of it for a result, unless that lies in the array."""
    if not x.is_in_place:
        last = len(x.strides) - 1
        side = CopySide(array + corner_of(x.strides, tile), x.strides[last - 1], x.strides[last])
        block = CopySide(matrix.address, matrix.pitch, x.item_size)
        copy_matrix(x.copier, side, tile.extents[last - 1], tile.extents[last], block)
