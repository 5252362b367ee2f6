"""Packing weights into the rows that the tile reads: `[output channel][phase][input channel][tap]`.

A convolution's weights, if contiguous and of the compute dtype, are in that form already.
"""

from typing import NamedTuple

from convws._core.geometry import DType, Problem, ceil_div, round_up
from convws._core.plan import ALIGNMENT, Buffer
from convws._cpu import machine as target
from convws._cpu.jit.compiler import Body, Kernel, kernel
from convws._cpu.jit.simd import Vector, cast, load, store
from convws._cpu.jit.structs import call, table_at
from convws._cpu.jit.team import Operands
from convws._cpu.launch import Launch
from convws._cpu.pack.pixels import Matrix, transpose, transposer
from convws._cpu.pack.taps import TapAxis, Taps, first_taps, list_taps, make_taps
from convws._cpu.schedule import Packing, single
from convws._cpu.scratch import INDEX, Scratch

CYCLES_PER_WEIGHT = 2.0
_TASK_WEIGHTS = 16_384


class Packer(NamedTuple):
    pack: Kernel
    taps: Taps
    group_rows: int
    group_stride: int
    row_stride: int
    chunk: int  # channels packed together, few enough that their lines stay in L1 across rows
    table_bytes: int
    transposer: Kernel | int  # where packing is one plain transposition, or else 0
    lanes: int


class Panel(NamedTuple):
    """Some output channels, counted over all groups, by some input channels of their group."""

    first_row: int
    rows: int
    first_channel: int
    channels: int
    address: int
    row_pitch: int


class _Job(NamedTuple):
    packer: Packer
    rows: int
    row_block: int
    channels: int
    row_pitch: int


def is_packed(problem: Problem) -> bool:
    geometry, w = problem.geometry, problem.w
    is_plain = not geometry.transposed and w.dtype == problem.dtype
    return is_plain and w.flattens(geometry.weight_shape, 1)


def weight_strides(problem: Problem) -> tuple[int, int, int]:
    """The bytes between groups, between output channels, and between input channels."""
    geometry, (first, second, *_) = problem.geometry, problem.w.strides
    if geometry.transposed:
        return first * geometry.group_inputs, second, first
    return first * geometry.group_outputs, first, second


def _is_transposition(problem: Problem) -> bool:
    """Of `[input channel][output channel, tap]`, since each tap is a phase, and in their order."""
    geometry = problem.geometry
    taps_are_phases = all(
        a.kernel == a.phases and first_taps(a, True) == tuple(range(a.kernel))
        for a in geometry.axes
    )
    is_dense = geometry.groups == 1 and problem.w.flattens(geometry.weight_shape, 1)
    return geometry.transposed and is_dense and taps_are_phases


def make_packer(problem: Problem) -> Packer:
    geometry = problem.geometry
    group_stride, row_stride, channel_stride = weight_strides(problem)
    axes = [
        TapAxis(axis.kernel, first_taps(axis, geometry.transposed), (0,), stride)
        for axis, stride in zip(geometry.axes, problem.w.strides[2:], strict=True)
    ]
    chunk = max(1, min(max(8, 16 // geometry.taps), 256 // geometry.taps))
    return Packer(
        _pack(problem.w.dtype, problem.dtype),
        make_taps(axes, channel_stride),
        geometry.group_outputs,
        group_stride,
        row_stride,
        chunk,
        round_up(8 * chunk * geometry.taps, ALIGNMENT),
        transposer(problem.w.dtype, problem.dtype) if _is_transposition(problem) else 0,
        target.current.lanes(problem.dtype),
    )


@kernel
def _pack(stored: DType, dtype: DType) -> Body:
    source_kind, kind, size = Vector(stored, 1), Vector(dtype, 1), dtype.itemsize
    stored_size = stored.itemsize

    def pack(packer: Packer, w: int, panel: Panel, table: int) -> None:
        offsets, chunk = table_at(table), packer.chunk
        list_taps(packer.taps, chunk, offsets)
        done, phases, pitch = 0, len(packer.taps.per_phase), packer.taps.channel_pitch
        if packer.transposer and panel.row_pitch == phases * panel.channels * size:
            done = panel.channels - panel.channels % packer.lanes
            corner = w + panel.first_channel * pitch + panel.first_row * packer.row_stride
            result = Matrix(panel.address, panel.channels * size)
            transpose(
                packer.transposer,
                Matrix(corner, pitch),
                done,
                panel.rows * phases,
                stored_size,
                result,
            )
        for channel in range(done, panel.channels, chunk):
            channels = min(chunk, panel.channels - channel)
            corner = w + (panel.first_channel + channel) * packer.taps.channel_pitch
            group, place = divmod(panel.first_row, packer.group_rows)
            for row in range(panel.rows):
                source = corner + group * packer.group_stride + place * packer.row_stride
                group, place = (
                    (group + 1, 0) if place + 1 == packer.group_rows else (group, place + 1)
                )
                earlier_taps = 0
                for phase in range(len(packer.taps.per_phase)):
                    taps = packer.taps.per_phase[phase]
                    first = earlier_taps * panel.channels + channel * taps
                    packed = panel.address + row * panel.row_pitch + first * size
                    for i in range(channels * taps):
                        weight = load(source_kind, source + offsets[earlier_taps * chunk + i])
                        store(packed + i * size, cast(kind, weight))
                    earlier_taps += taps

    return pack


@kernel
def _pack_rows() -> Body:
    def pack_rows(job: _Job, operands: Operands, index: int, slot: int) -> None:
        first = index * job.row_block
        rows = min(job.row_block, job.rows - first)
        address = operands.packed + first * job.row_pitch
        panel = Panel(first, rows, 0, job.channels, address, job.row_pitch)
        table = operands.workspace + slot * job.packer.table_bytes
        call(job.packer.pack, job.packer, operands.w, panel, table)

    return pack_rows


def packing(problem: Problem, threads: int) -> Packing:
    """The launch that packs all the weights."""
    geometry, packer = problem.geometry, make_packer(problem)
    rows, depth = geometry.out_channels, geometry.group_inputs * geometry.taps
    row_block = round_up(ceil_div(_TASK_WEIGHTS, max(depth, 1)), 16)
    job = _Job(packer, rows, row_block, geometry.group_inputs, depth * problem.dtype.itemsize)
    tasks, cycles = ceil_div(rows, row_block), rows * depth * CYCLES_PER_WEIGHT
    form = ("rows", rows, problem.dtype, packer.taps.axes)
    scratch = Scratch(min(threads, tasks))
    scratch.per_thread("weight offsets", packer.table_bytes, INDEX)
    launch = Launch(
        _pack_rows(), job, operands=("w", "packed"), tasks=tasks, scratch=scratch, cycles=cycles
    )
    return Packing(form, Buffer("packed weights", (rows, depth), problem.dtype), single(launch))
