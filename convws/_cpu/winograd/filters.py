"""Transforming weights, for one panel of output channels and one chunk of input channels at a time.

They are gathered as `[input channel][tap][output channel]`, and transformed to
`[point][input channel][replica][output channel]`. Packed weights hold one of those for each panel
in turn, and after it the panel's `statistics`.
"""

import enum
from collections.abc import Sequence
from itertools import chain, product
from typing import NamedTuple

from convws._core.geometry import Problem
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.structs import call
from convws._cpu.operands import ConvOperands
from convws._cpu.pack.blocks import dense_pitches
from convws._cpu.pack.grid import blocks
from convws._cpu.pack.phases import Phase
from convws._cpu.pack.weights import Packer, WeightBlock, make_packer, pack_block
from convws._cpu.pack.window import clear
from convws._cpu.precision import tolerance
from convws._cpu.scratch import PerThread, locate, spread
from convws._cpu.winograd.filter_statistics import (
    FilterStatistics,
    Points,
    Sample,
    filter_statistics,
)
from convws._cpu.winograd.patches import Patches, replica_counts
from convws._cpu.winograd.transforms import TransformJob, Values, transform

_CHUNK_WEIGHTS = 256  # weights of one output channel in a chunk
_SWEEP_CHANNELS = 4  # channels transformed together, so the values between the passes stay in L1


class Form(enum.IntEnum):
    """How much is done to the weights beforehand. Each task does the rest for itself."""

    RAW = 0
    GATHERED = 1  # a fraction of the size of the next, which counts when they come from memory
    TRANSFORMED = 2


RAW, GATHERED, TRANSFORMED = map(int, Form)


class Replica(NamedTuple):
    """The taps that meet one replica of the input."""

    offset: int  # the first tap's offset among the gathered weights
    rows: int
    columns: int
    down: Kernel
    across: Kernel


class Filters(NamedTuple):
    packer: Packer
    replicas: Sequence[Replica]
    statistics: FilterStatistics
    row_pitch: int  # bytes between a replica's taps; negative where the kernel is flipped
    column_pitch: int
    channel_pitch: int
    rows: int  # points down a tile
    columns: int
    channels: int  # input channels of a group
    chunk: int
    width: int  # output channels of a panel
    pixel_bytes: int
    spare_pitch: int
    gathered_bytes: int
    scratch_bytes: int  # the gathered weights, a spare, and the copy list


def weight_chunk(problem: Problem, input_chunk: int) -> int:
    """Return a power of two that divides `input_chunk`."""
    most = max(1, min(_CHUNK_WEIGHTS // problem.geometry.taps, input_chunk & -input_chunk))
    return 1 << most.bit_length() - 1


def window_taps(replicas: Sequence[Replica]) -> list[tuple[int, int, int]]:
    """Return each tap's replica, row and column."""
    taps = (product([r], range(own.rows), range(own.columns)) for r, own in enumerate(replicas))
    return list(chain.from_iterable(taps))


def make_filters(
    problem: Problem,
    patches: Patches,
    chunk: int,
    run: int,
    width: int,
    sample: Sample,
    phase: Phase,
) -> Filters:
    dtype, kernel = problem.dtype, problem.geometry.weight_shape[2:]
    lanes, pixel_bytes = machine.for_outputs(problem).lanes(dtype), width * dtype.itemsize
    packer = make_packer(problem, chunk, panel_pitch=pixel_bytes)
    channel_pitch, *pitches = dense_pitches((1, *kernel), pixel_bytes)
    missing = len(phase.axes) - len(kernel)
    taps, pitches = [range(1)] * missing + list(phase.taps), [0] * missing + pitches
    counts, replicas = replica_counts(phase.axes), []
    for places in product(*map(range, counts)):
        own = [axis[place::count] for axis, place, count in zip(taps, places, counts, strict=True)]
        down, across = (
            transform(dtype, lanes, "weights", side.points, side.taps, len(used))
            for side, used in zip((patches.rows, patches.columns), own[-2:], strict=True)
        )
        offset = sum(axis[0] * pitch for axis, pitch in zip(own, pitches, strict=True))
        replicas.append(Replica(offset, len(own[-2]), len(own[-1]), down, across))
    row_pitch, column_pitch = (taps[a].step * counts[a] * pitches[a] for a in (-2, -1))
    spare_pitch = spread(min(chunk, _SWEEP_CHANNELS) * patches.columns.taps * pixel_bytes)
    spare_bytes = max(patches.rows.points * spare_pitch, chunk * len(replicas) * pixel_bytes)
    offsets = [
        replicas[r].offset + row * row_pitch + column * column_pitch
        for r, row, column in (window_taps(replicas) if tolerance(problem) else ())
    ]
    statistics = filter_statistics(
        problem, patches, sample, offsets, len(replicas), chunk, run, channel_pitch, width
    )
    return Filters(
        packer=packer,
        replicas=tuple(replicas),
        statistics=statistics,
        row_pitch=row_pitch,
        column_pitch=column_pitch,
        channel_pitch=channel_pitch,
        rows=patches.rows.points,
        columns=patches.columns.points,
        channels=problem.geometry.group_inputs,
        chunk=chunk,
        width=width,
        pixel_bytes=pixel_bytes,
        spare_pitch=spare_pitch,
        gathered_bytes=chunk * channel_pitch,
        scratch_bytes=chunk * channel_pitch + spare_bytes + packer.window.table_bytes,
    )


@helper
def gather_weights(filters: Filters, w: int, block: WeightBlock, scratch: int, offset: int) -> None:
    table = scratch + filters.scratch_bytes - filters.packer.window.table_bytes
    pack_block(filters.packer, w, block, scratch + offset, table)


@helper
def _sweep_chunk(filters: Filters, chunk: int, gathered: int, spare: int, points: Points) -> None:
    """The spare is `[row point][column][input channel][output channel]`."""
    pixel, pitch = filters.pixel_bytes, filters.spare_pitch
    total = min(filters.chunk, filters.channels - chunk * filters.chunk)
    for first in range(0, total, _SWEEP_CHANNELS):
        channels = min(_SWEEP_CHANNELS, total - first)
        for r in range(len(filters.replicas)):
            replica, run = filters.replicas[r], channels * pixel
            corner = gathered + first * filters.channel_pitch + replica.offset
            taps = Values(corner, filters.row_pitch, filters.column_pitch, filters.channel_pitch)
            columns, rows = Values(spare, pitch, run, pixel), Values(spare, run, pitch, pixel)
            place = points.address + first * points.channel + r * points.replica
            values = Values(place, points.point, filters.columns * points.point, points.channel)
            down = TransformJob(taps, columns, replica.columns, channels, pixel, 0, 0)
            call(replica.down, down, 0, 0, 0)
            lead = channels * points.channel
            across = TransformJob(rows, values, filters.rows, channels, pixel, 0, lead)
            call(replica.across, across, 0, 0, 0)


class Panel(NamedTuple):
    """Where the forms of a panel lie."""

    gathered: int  # 0 if only one chunk at a time is gathered, in the scratch
    transformed: int
    point_pitch: int
    statistics: int


@helper
def transform_weights(
    filters: Filters, w: int, block: WeightBlock, chunks: int, scratch: int, panel: Panel
) -> None:
    """Transform `chunks` chunks, of which `block` is the first.

    If `w` is 0, they have been gathered and measured before.
    """
    channel_pitch = len(filters.replicas) * filters.pixel_bytes
    spare, statistics = scratch + filters.gathered_bytes, filters.statistics
    for i in range(chunks):
        part = WeightBlock(block.group, block.first_row, block.rows, block.chunk + i)
        gathered = (
            panel.gathered + part.chunk * filters.gathered_bytes if panel.gathered else scratch
        )
        if w:
            if block.rows < filters.width and i == 0:  # stale subnormals in spare lanes are slow
                clear(gathered, filters.gathered_bytes)
            gather_weights(filters, w, part, scratch, gathered - scratch)
        place = panel.transformed + i * filters.chunk * channel_pitch
        points = Points(place, panel.point_pitch, channel_pitch, filters.pixel_bytes)
        _sweep_chunk(filters, part.chunk, gathered, spare, points)
        if w and len(statistics.taps):
            result = panel.statistics
            call(statistics.accumulate, statistics, gathered, points, part.chunk, spare, result)


class PackedPanels(NamedTuple):
    form: int
    offset: int  # where this phase begins among the packed weights
    pitch: int
    statistics: int  # their offset in a panel


class FilterPackJob(NamedTuple):
    filters: Filters
    outputs: int  # output channels of a group
    panels: PackedPanels
    point_pitch: int
    scratch: PerThread
    points: PerThread  # one transformed chunk, to measure weights that are only gathered


@kernel
def pack_filters() -> Body:
    def pack_filters(job: FilterPackJob, operands: ConvOperands, index: int, slot: int) -> None:
        filters, scratch = job.filters, locate(job.scratch, operands, slot)
        group, place = divmod(index, blocks(job.outputs, filters.width))
        first_row, chunks = place * filters.width, blocks(filters.channels, filters.chunk)
        rows = min(filters.width, job.outputs - first_row)
        packed = operands.packed + job.panels.offset + index * job.panels.pitch
        panel, step = Panel(0, packed, job.point_pitch, packed + job.panels.statistics), chunks
        if job.panels.form == GATHERED:
            points = locate(job.points, operands, slot)
            panel, step = Panel(packed, points, job.point_pitch, panel.statistics), 1
        for chunk in range(0, chunks, step):
            block = WeightBlock(group, first_row, rows, chunk)
            transform_weights(filters, operands.w, block, step, scratch, panel)

    return pack_filters
