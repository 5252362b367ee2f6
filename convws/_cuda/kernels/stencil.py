"""Small square kernels over single planes: depthwise layers, with no tables.

A thread computes `STENCIL_ROWS` outputs, one below the other. It keeps the weights in registers,
and loads each input once for all the outputs that it reaches. Neighbouring threads take
neighbouring columns or channels. The sums have the same order as the tiled product's.
"""

from collections.abc import Callable

from convws._core.geometry import DType
from convws._cuda.arguments import INDEX, OUTSIDE, Array, Dims, MatrixStrides, Options, SpatialAxis
from convws._cuda.kernels.indexing import divide
from convws._cuda.kernels.language import cuda, device_function, i32, put, u32, widen
from convws._cuda.tiles import STENCIL_ROWS


def _row_adder(dtype: DType, taps: int, stride: int, row: int) -> Callable[..., None]:
    """Return a function that adds input rows up to this one. NVVM would not unroll a loop."""
    zero = dtype.type(0)
    first, stop = max(0, (row - taps) // stride + 1), min(STENCIL_ROWS, row // stride + 1)
    earlier = (
        _row_adder(dtype, taps, stride, row - 1)
        if row
        else device_function(lambda x, start, top, down, columns, weights, sums: None)
    )

    def add_rows(
        x: Array,
        start: int,
        top: int,
        down: SpatialAxis,
        columns: Array,
        weights: Array,
        sums: Array,
    ) -> None:
        earlier(x, start, top, down, columns, weights, sums)
        element = i32(top + row * down.tap_step)
        is_inside, line = 0 <= element < down.size, i32(start + element * down.element_stride)
        for t in range(taps):
            value = (
                widen(x[u32(line + columns[t])]) if is_inside and columns[t] != OUTSIDE else zero
            )
            for r in range(first, stop):
                sums[r] += weights[row - r * stride, t] * value

    return device_function(add_rows)


def build(dtype: DType, taps: int, stride: int) -> Callable[..., None]:
    real, zero = dtype.type, dtype.type(0)
    add_rows = _row_adder(dtype, taps, stride, (STENCIL_ROWS - 1) * stride + taps - 1)

    def stencil(
        w: Array,
        x: Array,
        bias: Array,
        y: Array,
        sizes: Dims,
        w_strides: MatrixStrides,
        x_strides: MatrixStrides,
        y_strides: MatrixStrides,
        options: Options,
        w_origin: int,
        x_origin: int,
        y_origin: int,
        down: SpatialAxis,
        across: SpatialAxis,
    ) -> None:
        sums = cuda.local.array(STENCIL_ROWS, real)
        weights = cuda.local.array((taps, taps), real)
        columns = cuda.local.array(taps, INDEX)
        channels = i32(sizes.groups * sizes.rows)
        strips = i32(u32(down.positions + STENCIL_ROWS - 1) // u32(STENCIL_ROWS))
        items = sizes.column_outer * channels * strips * across.positions
        for item in range(cuda.grid(1), items, cuda.gridsize(1)):
            if options.along_groups:
                rest, channel = divide(item, channels)
                rest, column = divide(rest, across.positions)
                sample, strip = divide(rest, strips)
            else:
                rest, column = divide(item, across.positions)
                rest, strip = divide(rest, strips)
                sample, channel = divide(rest, channels)
            group, row = divide(channel, sizes.rows)
            first = i32(strip * STENCIL_ROWS)

            w_start = i32(w_origin + group * w_strides.group + row * w_strides.row)
            for t in range(taps):
                element = i32(across.origin + column * across.step + t * across.tap_step)
                is_inside = 0 <= element < across.size
                columns[t] = element * across.element_stride if is_inside else OUTSIDE
                for u in range(taps):
                    at = u32(w_start + u * down.tap_stride + t * across.tap_stride)
                    weights[u, t] = widen(w[at])
            for r in range(STENCIL_ROWS):
                sums[r] = zero
            x_start = i32(x_origin + group * x_strides.group + sample * x_strides.column)
            top = i32(down.origin + first * stride * down.tap_step)
            add_rows(x, x_start, top, down, columns, weights, sums)

            shift = zero
            if options.has_bias:
                shift = widen(bias[u32(options.bias_start + group * options.bias_group + row)])
            y_start = y_origin + group * y_strides.group + row * y_strides.row
            y_start += sample * y_strides.column + column * across.position_stride
            y_start += first * down.position_stride
            for r in range(STENCIL_ROWS):
                if first + r < down.positions:
                    put(y, u32(y_start + r * down.position_stride), sums[r] + shift)

    return stencil
