"""`activation(x)`, `activation(x + w)` and `x * w`, over arrays of one shape and any layouts.

Boxes are staged, so operand `y` may be the very memory of `x` or `w`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from convws._core.geometry import Axis, DType, Layout, Shape
from convws._cpu import machine as target
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    load,
    multiply_add,
    negative,
    splat,
    store,
    to_exponent,
    where_less,
    zeros,
)
from convws._cpu.jit.structs import as_float, call, local_table, opaque
from convws._cpu.jit.team import Operands
from convws._cpu.launch import Launch
from convws._cpu.pack.grid import Box, Grid, find_box, fit_extents
from convws._cpu.pack.staging import count_columns
from convws._cpu.pack.window import Copies, Window, make_window, move, plot_route, window_axis
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import INDEX, Scratch, Slab, locate

_BLOCK_BYTES = 8 * 1024  # two of these stay in L1
_BLOCK_ROWS = 128
_MOST_AXES = 64  # that NumPy allows
MINIMUM_BYTES = 2 * _BLOCK_BYTES + 16 * _BLOCK_ROWS + 64  # the blocks, and a route over their rows
_CYCLES_PER_BYTE = {"sigmoid": 0.8}


class _Job(NamedTuple):
    grid: Grid
    windows: Sequence[Window]  # of the one or two inputs, then of the result
    apply: Kernel
    slope: int  # the bits of a float64
    item_size: int
    block_bytes: int
    blocks: Slab
    table: Slab


def _activation(name: str, dtype: DType, kind: Vector) -> Callable[[Lanes, float], Lanes]:
    def copy(x: Lanes, slope: float) -> Lanes:
        return x

    def relu(x: Lanes, slope: float) -> Lanes:
        return where_less(x, zeros(kind), zeros(kind), x)

    def leaky_relu(x: Lanes, slope: float) -> Lanes:
        return where_less(x, zeros(kind), x * splat(kind, slope), x)

    if name != "sigmoid":
        return helper({"": copy, "relu": relu, "leaky_relu": leaky_relu}[name])

    info = np.finfo(dtype)
    terms = tuple(1 / math.factorial(n) for n in range(7 if dtype.itemsize == 4 else 13, -1, -1))
    lowest, rounder = math.log(2) * info.minexp, 1.5 * 2.0**info.nmant + info.maxexp - 1
    log_2, log_2_rest = 0.693359375, -2.1219444005469058e-4  # multiples of the first are exact

    def sigmoid(x: Lanes, slope: float) -> Lanes:
        """By exp(-|x|) = 2**n * exp(rest), which cannot overflow."""
        zero, one = zeros(kind), splat(kind, 1.0)
        power = where_less(x, zero, x, negative(x))
        shifted = multiply_add(power, splat(kind, 1 / math.log(2)), splat(kind, rounder))
        n = shifted - splat(kind, rounder)
        rest = multiply_add(n, splat(kind, -log_2), power)
        rest, series = multiply_add(n, splat(kind, -log_2_rest), rest), zero
        for term in terms:
            series = multiply_add(series, rest, splat(kind, term))
        small = where_less(power, splat(kind, lowest), zero, series * to_exponent(shifted))
        return where_less(x, zero, small, one) / (one + small)

    return helper(sigmoid)


@kernel
def _apply(dtype: DType, lanes: int, combination: str, activation: str) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize
    activate = _activation(activation, dtype, kind)
    adds, multiplies = combination == "add", combination == "multiply"

    def apply(job: _Job, block: int, nbytes: int) -> None:
        stop, other, slope = block + nbytes, job.block_bytes, as_float(job.slope)
        while block < stop:
            value = load(kind, block)
            if adds:
                value = value + load(kind, block + other)
            elif multiplies:
                value = value * load(kind, block + other)
            store(block, activate(value, slope))
            block = opaque(block + vector_bytes)

    return apply


def every_function(dtype: DType) -> list[Kernel]:
    uses = [*product(("", "add"), ("", "relu", "leaky_relu", "sigmoid")), ("multiply", "")]
    return [_apply(dtype, target.current.lanes(dtype), *use) for use in uses]


@kernel
def _map_box() -> Body:
    def map_box(job: _Job, operands: Operands, index: int, slot: int) -> None:
        box, last = Box(local_table(_MOST_AXES), local_table(_MOST_AXES)), len(job.windows) - 1
        find_box(job.grid, index, box)
        blocks, table = locate(job.blocks, operands, slot), locate(job.table, operands, slot)
        for i in range(last + 1):
            window, array, block = job.windows[i], operands.w if i else operands.x, blocks
            if i == last:
                array = operands.y
                call(job.apply, job, blocks, count_columns(window, box) * job.item_size)
            else:
                block += i * job.block_bytes
            move(window, plot_route(window, box, table), array, 0, 1, block)

    return map_box


def merge_axes(shape: Shape, layouts: Sequence[Layout]) -> tuple[Shape, list[Layout]]:
    """As few axes as all the layouts allow, and at least one."""
    axes: list[tuple[int, Shape]] = []
    for size, *strides in zip(shape, *(layout.strides for layout in layouts), strict=True):
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            axes[-1] = (axes[-1][0] * size, tuple(strides))
        elif size > 1:
            axes.append((size, tuple(strides)))
    sizes, steps = zip(*axes or [(1, (0,) * len(layouts))], strict=True)
    return sizes, [Layout(a.dtype, s) for a, s in zip(layouts, zip(*steps), strict=True)]


def contiguous_boxes(sizes: Shape, cells: int) -> Grid:
    """Boxes that are one run of a C-contiguous copy, so that a short one leaves no holes."""
    cells, extents = min(cells, _BLOCK_ROWS * sizes[-1]), [1] * len(sizes)
    for axis in reversed(range(len(sizes))):
        (extents[axis],) = fit_extents([sizes[axis]], [0], cells)
        if extents[axis] < sizes[axis]:
            break
        cells //= sizes[axis]
    return Grid(sizes, tuple(extents))


def box_window(
    action: str,
    array: Layout,
    dtype: DType,
    grid: Grid,
    channel_stride: int = 0,
    channel_pitch: int = 0,
) -> Window:
    """A window with no padding, onto a block that is one box, C-contiguous."""
    pitches = Layout.contiguous(dtype, tuple(grid.extents)).strides
    axes = [
        window_axis(Axis(size, size), "zeros", stride, Copies(), pitch, 0)
        for size, stride, pitch in zip(grid.sizes, array.strides, pitches, strict=True)
    ]
    array = Layout(array.dtype, (0, channel_stride))
    return make_window(action, array, dtype, axes, tuple(grid.extents), channel_pitch)


def schedule(
    shape: Shape,
    layouts: Sequence[Layout],
    dtype: DType,
    budget: float,
    threads: int,
    combination: str = "",
    activation: str = "",
    slope: float = 0.0,
) -> Schedule:
    """`layouts` are those of `x`, of `w` if there is a `combination`, and of `y`."""
    sizes, (*inputs, result) = merge_axes(shape, layouts)
    grid = contiguous_boxes(sizes, _BLOCK_BYTES // dtype.itemsize)
    windows = [box_window("load", layout, dtype, grid) for layout in inputs]
    windows.append(box_window("store", result, dtype, grid))
    scratch = Scratch(int(max(1, min(threads, grid.boxes, budget / MINIMUM_BYTES))))
    job = _Job(
        grid,
        tuple(windows),
        _apply(dtype, target.current.lanes(dtype), combination, activation),
        int(np.float64(slope).view(np.int64)),
        dtype.itemsize,
        _BLOCK_BYTES,
        scratch.per_thread("blocks", len(inputs) * _BLOCK_BYTES, dtype),
        scratch.per_thread("offsets", windows[0].table_bytes, INDEX),
    )
    cycles = math.prod(shape) * dtype.itemsize * _CYCLES_PER_BYTE.get(activation, 0.3)
    operands = ("x", "w", "y") if combination else ("x", "y")
    return single(
        Launch(_map_box(), job, operands=operands, tasks=grid.boxes, scratch=scratch, cycles=cycles)
    )
