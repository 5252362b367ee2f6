"""im2col: copy the input's elements to `columns[sample, channel, tap, position]`.

Each channel is a group. A thread copies all the taps of one position.
"""

from collections.abc import Callable

from convws._core.geometry import DType
from convws._cuda.arguments import OUTSIDE, Sizes, Strides
from convws._cuda.compiler import cuda_module, i32, u32
from convws._cuda.kernels.indexing import divide
from convws._cuda.schedule import DeviceArray as Array

cuda = cuda_module()


def build(dtype: DType) -> Callable[..., None]:
    zero = dtype.type(0)

    def unfold(
        x: Array,
        columns: Array,
        elements: Array,
        tap_offsets: Array,
        position_offsets: Array,
        sizes: Sizes,
        x_strides: Strides,
        strides: Strides,
    ) -> None:
        samples, positions = sizes.column_outer, sizes.column_inner
        for item in range(cuda.grid(1), samples * sizes.groups * positions, cuda.gridsize(1)):
            rest, position = divide(item, positions)
            sample, channel = divide(rest, sizes.groups)
            x_start = i32(x_strides.start + channel * x_strides.group + sample * x_strides.column)
            start = strides.start + channel * strides.group + sample * strides.column
            start = i32(start + position_offsets[u32(position)])
            for tap in range(sizes.depth_inner):
                element = elements[u32(tap * positions + position)]
                value = zero if element == OUTSIDE else x[u32(x_start + element)]
                columns[u32(start + tap_offsets[u32(tap)])] = value

    return unfold
