"""im2col: copy the input's elements to `columns[sample, channel, tap, position]`.

Each channel is a group. A thread copies all the taps of one position.
"""

from collections.abc import Callable

from convws._core.geometry import DType
from convws._cuda.arguments import OUTSIDE, Array, LaunchPhase, MatrixStrides
from convws._cuda.kernels.indexing import divide
from convws._cuda.kernels.language import cuda, i32, u32, widen


def build(dtype: DType) -> Callable[..., None]:
    zero = dtype.type(0)

    def unfold(
        x: Array,
        columns: Array,
        tables: Array,
        samples: int,
        channels: int,
        x_strides: MatrixStrides,
        strides: MatrixStrides,
        phase: LaunchPhase,
    ) -> None:
        positions = phase.column_inner
        for item in range(cuda.grid(1), samples * channels * positions, cuda.gridsize(1)):
            rest, position = divide(item, positions)
            sample, channel = divide(rest, channels)
            x_start = i32(phase.right + channel * x_strides.group + sample * x_strides.column)
            start = phase.result + channel * strides.group + sample * strides.column
            start = i32(start + tables[u32(phase.column_offsets + position)])
            for tap in range(phase.depth_inner):
                element = tables[u32(phase.elements + tap * positions + position)]
                value = zero if element == OUTSIDE else widen(x[u32(x_start + element)])
                columns[u32(start + tables[u32(phase.depth_offsets + tap)])] = value

    return unfold
