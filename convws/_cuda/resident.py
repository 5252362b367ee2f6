"""Running a schedule on arrays that are already on the GPU."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from convws._core.geometry import Layout, Shape
from convws._core.plan import Buffer
from convws._core.progress import Report
from convws._cuda.arrays import OPERAND_NAMES, GpuArray, read_array
from convws._cuda.compiler import LazyKernel
from convws._cuda.launches import for_items
from convws._cuda.memory import carve
from convws._cuda.ordering import traffic
from convws._cuda.runtime import Gpu
from convws._cuda.schedule import DeviceArray, Launch, Operand, Operands, Schedule


def copy_launches(
    source: Operand, shape: Shape, layout: Layout, target: DeviceArray
) -> list[Launch]:
    """Fill the flat `target` with the elements of `source`, in C order."""
    sizes = tuple(map(np.int64, shape[::-1]))
    steps = tuple(np.int64(stride // layout.dtype.itemsize) for stride in layout.strides[::-1])
    args = (source.array, np.int64(source.offset), sizes, steps, target)
    return [] if 0 in shape else [for_items(LazyKernel("gather"), math.prod(shape), *args)]


def with_converted_bias(schedule: Schedule, bias: Layout, converted: Buffer) -> Schedule:
    """The kernels read a gapless bias of their own dtype, so any other is copied first."""

    def launches(operands: Operands, scratch: Sequence[DeviceArray]) -> Iterator[Launch]:
        source = operands["bias"]
        assert source is not None
        yield from copy_launches(source, converted.shape, bias, scratch[0])
        yield from schedule.launches({**operands, "bias": Operand(scratch[0])}, scratch[1:])

    return Schedule((converted, *schedule.buffers), launches)


def run_resident(
    schedule: Schedule,
    arrays: Mapping[str, GpuArray],
    gpu: Gpu,
    stream: int,
    workspace: int,
    report: Report | None,
) -> None:
    """`report` hears of launches as they are queued; the GPU may be far behind."""
    operands: dict[str, Operand | None] = dict.fromkeys(OPERAND_NAMES)
    operands.update((name, array.operand(gpu)) for name, array in arrays.items())
    launches = schedule.launches(operands, carve(gpu, schedule.buffers, workspace))
    total = len(launches := list(launches)) if report else 0
    try:
        for done, launch in enumerate(launches, 1):
            gpu.launch(launch, stream)
            if report:
                report(done, total)
    except BaseException:
        gpu.synchronize(stream)  # nothing may write to `out` after an interrupted call
        raise
    if report and total == 0:
        report(1, 1)


def contiguous_copy(array: GpuArray, gpu: Gpu, stream: int) -> DeviceArray:
    """A new array, complete on return, so that it is tied to no stream."""
    copy = gpu.allocate(array.shape, array.dtype)
    flat = read_array("copy", copy).operand(gpu).array
    with traffic(gpu).using([array], stream):
        layout = Layout(array.dtype, array.strides)
        for launch in copy_launches(array.operand(gpu), array.shape, layout, flat):
            gpu.launch(launch, stream)
    gpu.synchronize(stream)
    traffic(gpu).release_finished()
    return copy
