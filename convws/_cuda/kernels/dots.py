"""The weight gradient without tiles, for depthwise layers and others with few outputs in a group.

A block computes `QUAD` weights of one row. Its threads take the steps of depth in turn, and then
add their sums as a tree, which fixes the order.

Without an input this is the bias gradient: the sum of each channel.
"""

from collections.abc import Callable

from convws._core.geometry import DType
from convws._cuda.arguments import INDEX, OUTSIDE, Array, Dims, LaunchPhase, MatrixStrides, Options
from convws._cuda.kernels.indexing import advance, cursor_at, divide
from convws._cuda.kernels.language import cuda, i32, u32, widen
from convws._cuda.tiles import QUAD, THREADS


def build(dtype: DType, has_input: bool) -> Callable[..., None]:
    real, zero, one = dtype.type, dtype.type(0), dtype.type(1)
    width = QUAD if has_input else 1

    def dots(
        y: Array,
        x: Array,
        bias: Array,
        w: Array,
        tables: Array,
        sizes: Dims,
        y_strides: MatrixStrides,
        x_strides: MatrixStrides,
        w_strides: MatrixStrides,
        options: Options,
        phases: tuple[LaunchPhase, ...],
    ) -> None:
        tree = cuda.shared.array((width, THREADS), real)
        sums = cuda.local.array(width, real)
        x_starts = cuda.local.array(width, INDEX)
        entries = cuda.local.array(width, INDEX)

        phase = phases[0]
        thread, positions = u32(cuda.threadIdx.x), phase.depth_inner
        columns = i32(sizes.column_outer * phase.column_inner)
        rest, quad = divide(cuda.blockIdx.x, u32(columns + width - 1) // u32(width))
        rest, row = divide(rest, sizes.rows)
        part, group = divide(rest, sizes.groups)
        start = i32(part * sizes.part_depth)
        stop = i32(min(start + sizes.part_depth, sizes.depth_outer * positions))

        y_start = i32(phase.left + group * y_strides.group + row * y_strides.row)
        for n in range(width):
            channel, tap = divide(min(quad * width + n, columns - 1), phase.column_inner)
            x_starts[n] = phase.right + group * x_strides.group + channel * x_strides.column
            entries[n] = phase.elements + tap * positions
            sums[n] = zero

        y_at = cursor_at(start + thread, positions, y_strides.depth)
        y_by = cursor_at(THREADS, positions, y_strides.depth)
        x_at = cursor_at(start + thread, positions, x_strides.depth)
        x_by = cursor_at(THREADS, positions, x_strides.depth)
        while y_at.step < stop:
            offset = y_at.offset + tables[u32(phase.depth_offsets + y_at.inner)]
            gradient = widen(y[u32(y_start + offset)])
            for n in range(width):
                value = one
                if has_input:
                    element = tables[u32(entries[n] + x_at.inner)]
                    at = u32(x_starts[n] + x_at.offset + element)
                    value = zero if element == OUTSIDE else widen(x[at])
                sums[n] += gradient * value
            y_at = advance(y_at, y_by, positions, y_strides.depth)
            x_at = advance(x_at, x_by, positions, x_strides.depth)

        for n in range(width):
            tree[n, thread] = sums[n]
        half = u32(THREADS // 2)
        while half:
            cuda.syncthreads()
            if thread < half:
                for n in range(width):
                    tree[n, thread] += tree[n, u32(thread + half)]
            half = u32(half >> 1)

        w_start = phase.result + group * w_strides.group + row * w_strides.row
        for n in range(width):
            if thread == 0 and quad * width + n < columns:
                channel, tap = divide(quad * width + n, phase.column_inner)
                corner = w_start + part * w_strides.depth + channel * w_strides.column
                at = u32(corner + tables[u32(phase.column_offsets + tap)])
                w[at] = tree[n, 0] + (w[at] if options.accumulate else zero)

    return dots
