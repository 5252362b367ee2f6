"""Nests as kernel launches: for each tile, its tables and then its arithmetic."""

import functools
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from convws._core.geometry import PADDING_MODES, DType, ceil_div, round_up
from convws._cuda import splitting, tiles
from convws._cuda.arguments import INDEX, Options, Sizes, Strides, TableAxis, TableSizes
from convws._cuda.compiler import LazyKernel
from convws._cuda.nests import Elements, Loop, Nest, Walk
from convws._cuda.schedule import DeviceArray, Launch, Operand
from convws._cuda.scratch import Scratch

Record = TypeVar("Record", Options, Sizes, Strides, TableAxis, TableSizes)

_ONCE = Loop(1)
_NO_WALK = Walk(_ONCE, _ONCE, Elements(1, 0))
_TABLE_AXES = 3


def _typed(record: Record, scalar: Any = INDEX) -> Record:
    """Python integers would be passed, and compiled for, as int64."""
    return type(record)(*map(scalar, record))


def _stride(loop: Loop, operand: str) -> int:
    """The stride of a single turn is never used, and may not fit 32 bits."""
    return getattr(loop, operand) if loop.size > 1 else 0


def for_items(kernel: LazyKernel, items: int, *args: Any) -> Launch:
    """A launch of a kernel whose threads loop over its items."""
    blocks = min(ceil_div(items, tiles.THREADS), tiles.MOST_LOOPING_BLOCKS)
    return Launch(kernel, (blocks,), (tiles.THREADS,), args)


def _window(operand: Operand, low: int, high: int) -> Operand:
    """The same operand, in an array where 32 bits reach its offsets from `low` to `high`."""
    array, offset = operand
    if array.size <= splitting.MAX_ELEMENTS:
        return operand
    return Operand(array[offset + low : offset + high + 1], -low)


def _matrix(
    nest: Nest, name: str, operand: Operand, row: Loop, column: Loop, depth: Loop
) -> tuple[DeviceArray, Strides]:
    start, low, high = splitting.extent(nest, name)
    array, offset = _window(operand, low, high)
    strides = (_stride(loop, name) for loop in (nest.groups, row, column, depth))
    return array, _typed(Strides(offset + start, *strides))


def _table_axis(walk: Walk, later: tuple[Walk, ...], mode: str) -> TableAxis:
    positions, taps, elements = walk
    axis = TableAxis(
        positions=positions.size,
        position_pitch=math.prod(other.positions.size for other in later),
        taps=taps.size,
        tap_pitch=math.prod(other.taps.size for other in later),
        origin=splitting.first_element(walk),
        step=positions.element,
        tap_step=taps.element,
        size=elements.size,
        anchor=splitting.element_bounds(walk, mode)[0],
        element_stride=elements.stride,
        element_tap_stride=taps.source,
        position_stride=positions.target,
        tap_stride=taps.weight + taps.target,  # only im2col has the second, and it has no weights
    )
    return _typed(axis, np.int64)  # an axis may be longer than any tile of it


@functools.lru_cache(splitting.REMEMBERED)
def _table_axes(walks: tuple[Walk, ...], mode: str) -> tuple[TableAxis, ...]:
    walks += (_NO_WALK,) * (-len(walks) % _TABLE_AXES)
    return tuple(_table_axis(walk, walks[a + 1 :], mode) for a, walk in enumerate(walks))


def _tables(nest: Nest, scratch: Scratch) -> Iterator[Launch]:
    axes = _table_axes(nest.walks, nest.padding_mode)
    mode = PADDING_MODES.index(nest.padding_mode)
    for first in range(0, len(axes), _TABLE_AXES):
        yield for_items(
            LazyKernel("tables"),
            nest.taps * nest.positions,
            scratch.elements,
            scratch.tap_offsets,
            scratch.position_offsets,
            _typed(TableSizes(nest.taps, nest.positions, mode, accumulate=first > 0)),
            *axes[first : first + _TABLE_AXES],
        )


def _pieces(nest: Nest, scratch: Scratch) -> Iterator[Nest]:
    return splitting.tiles(nest, scratch.room.taps, scratch.room.positions)


def _nearest(nest: Nest, operand: str, *loops: Loop, spatial: str = "") -> float:
    """The shortest step that any of these loops, or of the positions or taps, takes."""
    steps = [getattr(loop, operand) for loop in loops if loop.size > 1]
    for walk in nest.walks if spatial else ():
        loop = getattr(walk, spatial)
        if loop.size > 1:
            # Neighbouring elements share a cache line even at a stride or dilation above one.
            in_elements = walk.elements.stride if operand == "source" and loop.element else 0
            steps.append(getattr(loop, operand) + in_elements)
    return min(map(abs, steps), default=math.inf)


def _forward_sizes(nest: Nest) -> Sizes:
    sizes = Sizes(
        groups=nest.groups.size,
        rows=nest.outputs.size,
        column_outer=nest.samples.size,
        column_inner=nest.positions,
        depth_outer=nest.inputs.size,
        depth_inner=nest.taps,
        column_pitch=1,
        depth_pitch=nest.positions,
        part_depth=nest.inputs.size * nest.taps,
    )
    return _typed(sizes)


def correlate(
    whole: Nest,
    source: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    target: Operand,
    scratch: Scratch,
) -> Iterator[Launch]:
    """Compute a nest's target. Without `weight` all are one; without inputs nothing is read."""
    dtype = scratch.room.dtype
    for nest in _pieces(whole, scratch):
        samples, groups, outputs, inputs = nest.samples, nest.groups, nest.outputs, nest.inputs
        y, y_strides = _matrix(nest, "target", target, outputs, samples, _ONCE)
        # A kernel needs an array of the right type even where it reads none.
        x, x_strides = w, w_strides = y, y_strides
        if source and inputs.size:
            x, x_strides = _matrix(nest, "source", source, _ONCE, samples, inputs)
        if weight and inputs.size:
            w, w_strides = _matrix(nest, "weight", weight, outputs, _ONCE, inputs)

        continues = inputs.start > 0 or any(walk.taps.start for walk in nest.walks)
        accumulate = nest.accumulate or continues
        first = groups.start * groups.bias + outputs.start
        last = first + (groups.size - 1) * groups.bias + outputs.size - 1
        biases, bias_offset = _window(bias, first, last) if bias else (y, -first)
        along_positions = _nearest(nest, "source", samples, spatial="positions")
        options = Options(
            accumulate=accumulate,
            has_bias=bias is not None and not accumulate,
            bias_start=bias_offset + first,
            bias_group=_stride(groups, "bias"),
            left_along_depth=_nearest(nest, "weight", inputs, spatial="taps")
            <= _nearest(nest, "weight", outputs),
            right_along_depth=_nearest(nest, "source", inputs) < along_positions,
            along_groups=_nearest(nest, "source", groups) < along_positions,
        )
        args = (
            *(w, x, biases, y, scratch.elements, scratch.tap_offsets, scratch.position_offsets),
            *(_forward_sizes(nest), w_strides, x_strides, y_strides, _typed(options)),
        )

        yield from _tables(nest, scratch)
        columns, depth = samples.size * nest.positions, inputs.size * nest.taps
        tile, blocks, _ = tiles.deal(dtype, groups.size, outputs.size, columns, depth)
        if tile:
            yield Launch(LazyKernel("product", (dtype, tile)), (blocks,), (tile.threads,), args)
        else:
            items = ceil_div(samples.size, tiles.QUAD) * groups.size * outputs.size * nest.positions
            yield for_items(LazyKernel("direct", (dtype, weight is not None)), items, *args)


def unfold(whole: Nest, source: Operand, target: Operand, scratch: Scratch) -> Iterator[Launch]:
    """Copy the elements of a depthwise nest whose taps move through the target."""
    for nest in _pieces(whole, scratch):
        x, x_strides = _matrix(nest, "source", source, _ONCE, nest.samples, _ONCE)
        columns, strides = _matrix(nest, "target", target, _ONCE, nest.samples, _ONCE)
        yield from _tables(nest, scratch)
        yield for_items(
            LazyKernel("unfold", (scratch.room.dtype,)),
            nest.samples.size * nest.groups.size * nest.positions,
            *(x, columns, scratch.elements, scratch.tap_offsets, scratch.position_offsets),
            *(_forward_sizes(nest), x_strides, strides),
        )


def _deal_gradient(nest: Nest, dtype: DType, most_parts: int) -> tiles.Dealing:
    columns, depth = nest.inputs.size * nest.taps, nest.samples.size * nest.positions
    return tiles.deal(dtype, nest.groups.size, nest.outputs.size, columns, depth, most_parts)


def wanted_partials(nest: Nest, dtype: DType) -> tuple[int, int]:
    """The partial sums with which a weight gradient would fill the GPU, and the size of one."""
    size = nest.groups.size * nest.outputs.size * nest.inputs.size * nest.taps
    most = min(tiles.MOST_PARTS, splitting.MAX_ELEMENTS // size)
    return _deal_gradient(nest, dtype, most).parts, size


def weight_gradient(
    whole: Nest, source: Operand | None, target: Operand, weight: Operand, scratch: Scratch
) -> Iterator[Launch]:
    """Sum `source * target`, or `target` alone, into a nest's weights, which are dense."""
    dtype = scratch.room.dtype
    wanted, size = wanted_partials(whole, dtype)
    parts = max(1, min(wanted, scratch.room.partials // size))
    sums = Operand(scratch.partials) if parts > 1 else weight

    for nest in _pieces(whole, scratch):
        samples, outputs, inputs = nest.samples, nest.outputs, nest.inputs
        y, y_strides = x, x_strides = _matrix(nest, "target", target, outputs, _ONCE, samples)
        if source:
            x, x_strides = _matrix(nest, "source", source, _ONCE, inputs, samples)
        w, w_strides = _matrix(nest, "weight", sums, outputs, inputs, _ONCE)
        if parts > 1:
            w_strides = _typed(w_strides._replace(depth=size))

        sizes = Sizes(
            groups=nest.groups.size,
            rows=outputs.size,
            column_outer=inputs.size,
            column_inner=nest.taps,
            depth_outer=samples.size,
            depth_inner=nest.positions,
            column_pitch=nest.positions,
            depth_pitch=1,
            part_depth=round_up(ceil_div(samples.size * nest.positions, parts), tiles.DEPTH),
        )
        continues = samples.start > 0 or any(walk.positions.start for walk in nest.walks)
        options = Options(
            accumulate=continues or (nest.accumulate and parts == 1),
            has_bias=False,
            bias_start=0,
            bias_group=0,
            left_along_depth=_nearest(nest, "target", samples, spatial="positions")
            <= _nearest(nest, "target", outputs),
            right_along_depth=_nearest(nest, "source", samples, spatial="positions")
            <= _nearest(nest, "source", inputs),
            along_groups=False,
        )
        args = (
            *(y, x, w, w, scratch.elements, scratch.position_offsets, scratch.tap_offsets),
            *(_typed(sizes), y_strides, x_strides, w_strides, _typed(options)),
        )

        yield from _tables(nest, scratch)
        # Every tile writes every part, if only with zeros.
        tile, blocks, _ = _deal_gradient(nest, dtype, parts)
        if tile:
            kernel, threads = LazyKernel("product", (dtype, tile)), tile.threads
        else:
            kernel, threads = LazyKernel("dots", (dtype, source is not None)), tiles.THREADS
        yield Launch(kernel, (blocks * parts,), (threads,), args)

    if parts > 1:
        yield _total(dtype, scratch.partials, parts, weight, size, whole.accumulate)


def _total(
    dtype: DType, partials: DeviceArray, parts: int, result: Operand, size: int, accumulate: bool
) -> Launch:
    array, start = _window(result, 0, size - 1)
    arrays = (partials if parts else array, array)
    scalars = map(INDEX, (start, size, parts, accumulate))
    return for_items(LazyKernel("total", (dtype,)), size, *arrays, *scalars)


def zeros(dtype: DType, result: Operand, size: int) -> Iterator[Launch]:
    """Clear a dense operand."""
    for start in range(0, size, splitting.MAX_ELEMENTS):
        tile = result._replace(offset=result.offset + start)
        yield _total(dtype, None, 0, tile, min(size - start, splitting.MAX_ELEMENTS), False)
