"""The stencil form: small square kernels over single planes, read and written where they lie.

    for run of planes, or strip of one plane:                       a task
        for block of one or two bands of rows, and vector of columns:
            for input row, and tap of that row:
                load the vector once, and add its product to every output row that it reaches

Masks stand in for the padding, so nothing is packed. Each block fetches the one below it.
"""

from typing import Any, NamedTuple

from convws._core.geometry import DType, Layout, Problem, ceil_div, even_block, round_up
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    broadcast,
    load_between,
    multiply_add,
    prefetch,
    registers,
    store_some,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, table_address
from convws._cpu.launch import PART_CYCLES, TASK_CYCLES, Launch
from convws._cpu.micro.epilogue import USUAL, Constants, Finish, finisher, variant
from convws._cpu.operands import ConvOperands, conv_operands, residual_offset, result_operands
from convws._cpu.pack import weights
from convws._cpu.pack.grid import Split, find_block
from convws._cpu.pack.window import clear
from convws._cpu.schedule import Schedule, array_cycles, beside_packed, single, with_packing
from convws._cpu.scratch import Scratch

SHAPES = ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1))  # taps and stride
BANDS = (1, 2)  # two bands share each load of a weight, and hide the FMA's latency
_ROWS = 7  # rows in a band; 7 divides the usual heights of maps
_ZERO_WORDS = 24  # two vectors, and the taps between


class _Array(NamedTuple):
    sample: int  # strides, in bytes
    channel: int
    row: int
    height: int
    width: int


class _StencilJob(NamedTuple):
    planes: Split  # the output's planes, in runs
    strips: Split  # a plane's rows, in strips
    channels: int
    top: int  # padding
    left: int
    x: _Array
    y: _Array
    filter_stride: int
    epilogue: Constants


@kernel
def sweep_planes(
    dtype: DType, lanes: int, taps: int, stride: int, bands: int, activation: str | None
) -> Body:
    kind, size, span = Vector(dtype, lanes), dtype.itemsize, (_ROWS - 1) * stride + taps
    rows, (prepare, finished) = bands * _ROWS, finisher(kind, activation)

    @helper
    def accumulate(
        job: _StencilJob, sums: Any, plane: int, top: int, left: int, w: int, blank: int
    ) -> None:
        x = job.x
        height, width, pitch, ahead = x.height, x.width, x.row, _ROWS * stride * x.row
        place = plane + top * pitch + left * size
        lines, vectors = local_table(bands), registers(kind, bands)
        for i in range(span):
            for b in range(bands):
                is_inside = 0 <= top + i + b * _ROWS * stride < height
                lines[b] = place + b * ahead if is_inside else blank
                for line in range(stride if i < _ROWS * stride else 0):
                    prefetch(place + (bands + b) * ahead + line * lanes * size)
                unroll()
            for t in range(taps):
                first, stop = -left - t, width - left - t
                for b in range(bands):
                    vectors[b] = load_between(kind, lines[b] + t * size, first, stop, stride)
                    unroll()
                for r in range(_ROWS):
                    if 0 <= i - r * stride < taps:
                        weight = broadcast(kind, w + ((i - r * stride) * taps + t) * size)
                        for b in range(bands):
                            at = b * _ROWS + r
                            sums[at] = multiply_add(weight, vectors[b], sums[at])
                            unroll()
                    unroll()
                unroll()
            place = opaque(place + pitch)
            w = opaque(w) if taps > 3 else w  # too many weights to keep in registers
            unroll()

    def sweep_planes(job: _StencilJob, operands: ConvOperands, index: int, slot: int) -> None:
        x, y, sums, done = job.x, job.y, registers(kind, rows), registers(kind, rows)
        prepared = prepare(Finish(job.epilogue, residual_offset(operands)))
        blank = table_address(local_table(_ZERO_WORDS))
        clear(blank, 8 * _ZERO_WORDS)
        run, first, height = find_block(job.strips, index)
        start, stop = run * job.planes.block, first + height
        for plane in range(start, min(start + job.planes.block, job.planes.size)):
            sample, channel = divmod(plane, job.channels)
            source = operands.x + sample * x.sample + channel * x.channel
            result = operands.y + sample * y.sample + channel * y.channel
            w = operands.w + channel * job.filter_stride
            bias = broadcast(kind, operands.bias + channel * size) if operands.bias else zeros(kind)
            for row in range(first, stop, rows):
                for column in range(0, y.width, lanes):
                    for r in range(rows):
                        sums[r] = bias
                    top, left = row * stride - job.top, column * stride - job.left
                    accumulate(job, sums, source, top, left, w, blank)
                    pitch, count = y.row, y.width - column
                    place = result + row * pitch + column * size
                    # Via the stack, or LLVM moves each row's sums down to its store, and spills.
                    for r in range(rows):
                        done[r] = sums[r]
                        unroll()
                    for r in range(opaque(min(rows, stop - row))):
                        prefetch(place + rows * pitch)
                        store_some(place, finished(prepared, done[r], place, count), count, 1)
                        place = opaque(place + pitch)

    return sweep_planes


def _covers(problem: Problem) -> bool:
    geometry, dtype, size = problem.geometry, problem.dtype, problem.dtype.itemsize
    is_depthwise = geometry.in_channels == geometry.out_channels == geometry.groups
    if len(geometry.axes) != 2 or not is_depthwise or geometry.transposed or problem.fold:
        return False
    (taps, stride, dilation), other = ((a.kernel, a.stride, a.dilation) for a in geometry.axes)
    arrays = problem.x, problem.y
    return (
        machine.current.vector_bytes >= 32  # narrower vectors have no masked loads
        and dtype.kind == "f"
        and variant(problem.epilogue) in USUAL
        and (taps, stride, 1) == (taps, stride, dilation) == other
        and (taps, stride) in SHAPES
        and all(axis.mode == "zeros" or not axis.is_padded for axis in geometry.axes)
        and all(array.dtype == dtype and array.strides[-1] == size for array in arrays)
    )


def _launch(problem: Problem, threads: int) -> Schedule:
    geometry, dtype, costs = problem.geometry, problem.dtype, machine.current.costs
    (down, across), lanes = geometry.axes, machine.current.lanes(dtype)
    planes, taps, stride = geometry.batch * geometry.out_channels, down.kernel, down.stride
    bands = min(ceil_div(down.output, _ROWS), max(BANDS))
    rows, vectors = bands * _ROWS, bands * ((_ROWS - 1) * stride + taps) * taps * stride
    loads = vectors * 2 * costs.load  # most cross a line
    products = rows * taps**2 * costs.fma
    # Where weights are loaded too, the loads no longer overlap with the products.
    block = max(loads, products) if taps <= 3 else loads + products * (1 + 0.3 / bands)
    block += rows * costs.accumulator + costs.call  # the masks and the addresses
    cycles = planes * ceil_div(down.output, rows) * ceil_div(across.output, lanes) * block
    cycles += planes * costs.call + array_cycles(problem)

    wanted = max(min(8 * threads, cycles / TASK_CYCLES), 4 * cycles / PART_CYCLES, 1)
    runs = Split(planes, even_block(planes, int(planes / wanted)))
    strips = Split(down.output, round_up(int(1 + down.output * min(1, planes / wanted)), rows))

    job = _StencilJob(
        planes=runs,
        strips=strips,
        channels=geometry.out_channels,
        top=down.before,
        left=across.before,
        x=_Array._make((*problem.x.strides[:3], down.size, across.size)),
        y=_Array._make((*problem.y.strides[:3], down.output, across.output)),
        filter_stride=problem.w.strides[0],
        epilogue=Constants.of(problem.epilogue),
    )
    launch = Launch(
        sweep_planes(dtype, lanes, taps, stride, bands, variant(problem.epilogue)),
        job,
        operands=conv_operands("x", "w", *result_operands(problem)),
        tasks=runs.blocks * strips.blocks,
        scratch=Scratch(threads),
        cycles=cycles,
    )
    return single(launch)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule | None:
    """Pack the weights if their taps are not dense, as the mirrored ones of a gradient are not."""
    if not _covers(problem):
        return None
    dense = Layout.contiguous(problem.dtype, problem.geometry.weight_shape)
    if (problem.w.dtype, problem.w.strides[2:]) == (dense.dtype, dense.strides[2:]):
        return _launch(problem, threads)
    rows = weights.as_one_group(problem)
    left = beside_packed(problem, nbytes := weights.packed_bytes(rows), budget)
    if (packing := weights.packing(rows, left, 1)).schedule.nbytes > left:
        return None
    product = _launch(problem._replace(w=dense), threads)
    return with_packing(packing, product.bound(w="packed"), problem.keeps(nbytes))
