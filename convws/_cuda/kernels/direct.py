"""Convolution without tiles, for layers with few outputs in a group that no stencil takes.

A thread computes one position of one channel in `QUAD` samples, which share its weights and its
table entries. The sums have the same order as the tiled product's.

Without weights this is col2im: each element gathers its taps from the column matrix.
"""

from collections.abc import Callable

from convws._core.geometry import DType
from convws._cuda.arguments import INDEX, OUTSIDE, Array, Dims, LaunchPhase, MatrixStrides, Options
from convws._cuda.kernels.indexing import divide
from convws._cuda.kernels.language import cuda, i32, put, u32, widen
from convws._cuda.tiles import QUAD


def build(dtype: DType, weighted: bool) -> Callable[..., None]:
    real, zero, one = dtype.type, dtype.type(0), dtype.type(1)

    def direct(
        w: Array,
        x: Array,
        bias: Array,
        y: Array,
        tables: Array,
        sizes: Dims,
        w_strides: MatrixStrides,
        x_strides: MatrixStrides,
        y_strides: MatrixStrides,
        options: Options,
        phases: tuple[LaunchPhase, ...],
    ) -> None:
        sums = cuda.local.array(QUAD, real)
        values = cuda.local.array(QUAD, real)
        sample_offsets = cuda.local.array(QUAD, INDEX)
        phase = phases[cuda.blockIdx.y]
        samples, positions = sizes.column_outer, phase.column_inner
        channels = sizes.groups * sizes.rows
        items = u32(samples + QUAD - 1) // u32(QUAD) * channels * positions
        for item in range(cuda.grid(1), items, cuda.gridsize(1)):
            if options.along_groups:
                rest, channel = divide(item, channels)
                quad, position = divide(rest, positions)
            else:
                rest, position = divide(item, positions)
                quad, channel = divide(rest, channels)
            group, row = divide(channel, sizes.rows)
            sample, samples_left = i32(quad * QUAD), i32(samples - quad * QUAD)
            w_start = i32(phase.left + group * w_strides.group + row * w_strides.row)
            x_start = i32(phase.right + group * x_strides.group + sample * x_strides.column)

            # Samples past the last repeat it and are not stored, which keeps tests out of the loop.
            for n in range(QUAD):
                sample_offsets[n] = min(n, samples_left - 1) * x_strides.column
                sums[n] = zero
            inputs_left = sizes.depth_outer
            while inputs_left:
                tap, entry = i32(0), u32(phase.elements + position)
                while tap < phase.depth_inner:
                    element = tables[entry]
                    weight = one
                    if weighted:
                        weight = widen(w[u32(w_start + tables[u32(phase.depth_offsets + tap)])])
                    for n in range(QUAD):
                        values[n] = zero
                    if element != OUTSIDE:
                        for n in range(QUAD):
                            values[n] = widen(x[u32(x_start + element + sample_offsets[n])])
                    for n in range(QUAD):
                        sums[n] += weight * values[n]
                    tap, entry = i32(tap + 1), u32(entry + positions)
                w_start, x_start = i32(w_start + w_strides.depth), i32(x_start + x_strides.depth)
                inputs_left = i32(inputs_left - 1)

            shift = zero
            if options.has_bias:
                shift = widen(bias[u32(options.bias_start + group * options.bias_group + row)])
            y_start = phase.result + group * y_strides.group + row * y_strides.row
            y_start += sample * y_strides.column + tables[u32(phase.column_offsets + position)]
            for n in range(QUAD):
                if n < samples_left:
                    at = u32(y_start + n * y_strides.column)
                    put(y, at, sums[n] + (widen(y[at]) if options.accumulate else shift))

    return direct
