"""Winograd's forward kernel.

for group, block of patches and block of output channels:       a task
    for patch: pack it unless it may be read in place, transform it, and measure it
    for stride phase that shares those, and some panels of output channels:
        for block of input channels, point, and panel:
            sums[point, tile, output] += inputs[point, tile, k] * weights[point, k, output]
        for panel and patch:
            transform the sums back, and add the bias
            check them, replace the inaccurate ones by direct sums, and copy them to y
"""

from typing import NamedTuple

from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import call, local_table, records, table_at
from convws._cpu.micro.gemm import KOffsets, Prefetch, Rows, multiply
from convws._cpu.micro.lookahead import new_queue
from convws._cpu.operands import ConvOperands
from convws._cpu.pack.copies import CopyList
from convws._cpu.pack.grid import MAX_AXES, TaskTile, blocks, find_block
from convws._cpu.pack.weights import WeightBlock
from convws._cpu.pack.window import (
    clear,
    copy,
    copy_bytes,
    copy_out,
    list_copies,
    look_ahead,
    look_ahead_out,
)
from convws._cpu.scratch import locate
from convws._cpu.winograd.filters import RAW, TRANSFORMED, Panel, transform_weights
from convws._cpu.winograd.input_statistics import Chunk, PatchPixels
from convws._cpu.winograd.job import Channels, PhaseJobs, WinogradJob
from convws._cpu.winograd.patches import (
    PatchExtent,
    Plane,
    Transformed,
    clear_unless_covered,
    find_patch,
    find_patches,
    from_points,
    plane_in_place,
    to_points,
)
from convws._cpu.winograd.products import Product
from convws._cpu.winograd.suspects import Outputs


class PatchRecord(NamedTuple):
    """What storing a transformed patch needs to know. Its output's copy list follows in memory."""

    patch: int
    height: int  # in outputs
    width: int
    row_count: int
    run_count: int


RECORD_BYTES = 8 * len(PatchRecord._fields)


@helper
def _panel_bias(job: WinogradJob, operands: ConvOperands, slot: int, first: int, count: int) -> int:
    """Return the address of a copy that whole vectors may read, or 0 for no bias."""
    if not operands.bias:
        return 0
    place, size = locate(job.buffers.bias, operands, slot), job.result.item_size
    clear(place, job.result.pixel_bytes)
    copy_bytes(operands.bias + first * size, place, count * size)
    return place


@helper
def _record_at(job: WinogradJob, operands: ConvOperands, slot: int, patch: int) -> int:
    first = locate(job.buffers.copy_lists, operands, slot) + job.source.window.table_bytes
    return first + patch * (RECORD_BYTES + job.result.window.table_bytes)


@helper
def _record(
    job: WinogradJob, operands: ConvOperands, slot: int, patch: int, index: int, tile: TaskTile
) -> None:
    record, last = _record_at(job, operands, slot, patch), len(job.result.window.axes) - 1
    result = list_copies(job.result.window, tile, record + RECORD_BYTES)
    height, width = tile.extents[last - 1], tile.extents[last]
    rows, runs = result.row_count, result.run_count
    records(PatchRecord, record)[0] = PatchRecord(index, height, width, rows, runs)


@helper
def _read_record(
    job: WinogradJob, operands: ConvOperands, slot: int, patch: int
) -> tuple[PatchRecord, CopyList]:
    table = _record_at(job, operands, slot, patch)
    record, rows = records(PatchRecord, table)[0], table + RECORD_BYTES
    runs = rows + job.result.window.row_bytes
    return record, CopyList(rows, record.row_count, runs, record.run_count, is_padded=0)


@helper
def _statistics(job: WinogradJob, operands: ConvOperands, slot: int, patch: int) -> int:
    inputs, maps = job.check.inputs, locate(job.buffers.statistics, operands, slot)
    return maps + 2 * inputs.map_bytes + patch * inputs.nbytes


@helper
def _transform_planes(
    job: WinogradJob,
    operands: ConvOperands,
    slot: int,
    tile: TaskTile,
    first_input: int,
    pixels: PatchPixels,
    values: Transformed,
) -> None:
    """Pack, measure and transform a patch's replicas, or one plane of a stack."""
    x, measures, last = job.loaded, job.check.inputs, len(job.loaded.window.axes) - 1
    block = locate(job.buffers.pixels, operands, slot)
    source = list_copies(x.window, tile, locate(job.buffers.copy_lists, operands, slot))
    height, width = tile.extents[last - 1], tile.extents[last]
    extent = PatchExtent(blocks(height, x.rows.outputs), blocks(width, x.columns.outputs))
    array = plane_in_place(x, source, extent, operands.x + first_input * x.item_size)
    if not array.stop:
        clear_unless_covered(x, source, tile, job.inputs.size, block)
    spare, columns = block + x.replicas * x.plane_bytes, x.row_pitch // x.pixel_bytes
    groups, tiles = job.check.bound.groups, extent.height * extent.width
    squares = locate(job.buffers.peaks, operands, slot) if job.check.bound.rounding else 0
    if squares:
        clear(squares, tiles * groups.number * x.lanes * x.item_size)
    for channel in range(0, job.inputs.size, x.chunk):
        channels, offset = min(x.chunk, job.inputs.size - channel), channel * x.item_size
        if not array.stop:
            if channel and channels % x.lanes:  # stale lanes would count in the 1-norms
                clear(block, x.replicas * x.plane_bytes)
            copy(x.window, source, operands.x, first_input + channel, channels, block)
        for replica in range(x.replicas):
            plane = Plane(block + replica * x.plane_bytes, x.row_pitch, x.pixel_bytes, 0, columns)
            if array.stop:
                plane = Plane(
                    array.address + offset,
                    array.row_pitch,
                    array.pixel_pitch,
                    array.first,
                    array.stop,
                )
            place = values.address + offset + replica * job.a.replica_pitch
            own = Transformed(place, values.point_pitch, values.tile_pitch)
            to_points(
                x, plane, spare, extent, channels * x.item_size, own, job.a.is_far, squares, groups
            )
            if squares:
                call(measures.measure, measures, plane, Chunk(replica, channel, channels), pixels)
    if squares:
        call(
            measures.add_lanes,
            squares,
            tiles * groups.number,
            pixels.statistics + measures.groups_offset,
        )


@helper
def _transform_inputs(
    job: WinogradJob, operands: ConvOperands, slot: int, first: int, count: int, group: int
) -> tuple[int, int]:
    """Return how many patches and tiles there are, and list where each tile lies."""
    x, a, measures, last = job.source, job.a, job.check.inputs, len(job.source.window.axes) - 1
    tile, planes = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES)), job.patches.planes
    inputs = locate(job.buffers.transformed, operands, slot) + a.offset
    offsets = table_at(locate(job.buffers.tables, operands, slot))
    sums, patches, tiles = locate(job.buffers.statistics, operands, slot), 0, 0
    for i in range(count):
        index = first + i * job.patches.step
        extent = find_patch(job.patches, index, tile)
        if extent.height * extent.width == 0:
            continue
        height, width = tile.extents[last - 1], tile.extents[last]
        _record(job, operands, slot, patches, index, tile)
        height, width = height + x.rows.taps - 1, width + x.columns.taps - 1
        statistics, depth = _statistics(job, operands, slot, patches), tile.starts[1]
        offset = patches * a.replica_pitch if planes > 1 else tiles * a.tile_pitch
        for plane in range(planes - 1 if patches else 0, planes):
            tile.starts[1], own = depth + plane, statistics + plane * measures.replica_pitch
            own_sums = own + measures.maps_offset + measures.ranks * measures.map_bytes
            pixels = PatchPixels(height, width, own_sums if planes > 1 else sums, own)
            place = inputs + offset + plane * a.replica_pitch
            values = Transformed(place, a.point_pitch, a.tile_pitch)
            _transform_planes(job, operands, slot, tile, group * job.inputs.size, pixels, values)
        if job.check.bound.rounding:
            pixels = PatchPixels(height, width, sums, statistics)
            call(measures.find_norms, measures, job.patches, pixels)
        for own_tile in range(extent.height * extent.width):
            offsets[tiles + own_tile] = offset + own_tile * a.tile_pitch
        patches, tiles = patches + 1, tiles + extent.height * extent.width
    return patches, tiles


@helper
def _panel(job: WinogradJob, operands: ConvOperands, slot: int, group: int, row: int) -> Panel:
    """Return the weights of the panel that begins with an output channel."""
    packed, pitch, own = job.b.packed, job.b.point_pitch, locate(job.buffers.panel, operands, slot)
    if packed.form == RAW:
        return Panel(0, own, pitch, own + job.filters.rows * job.filters.columns * pitch)
    index = group * blocks(job.outputs.size, job.filters.width) + row // job.filters.width
    first = operands.packed + packed.offset + index * packed.pitch
    if packed.form == TRANSFORMED:
        return Panel(0, first, pitch, first + packed.statistics)
    return Panel(first, own, pitch, first + packed.statistics)


@helper
def _multiply_points(
    job: WinogradJob, operands: ConvOperands, slot: int, outputs: Channels, tiles: int, queue: int
) -> None:
    a, b, filters, tables = job.a, job.b, job.filters, locate(job.buffers.tables, operands, slot)
    points = filters.rows * filters.columns
    channel_pitch = job.source.replicas * filters.pixel_bytes
    count = outputs.stop - outputs.first
    panels = blocks(count, filters.width)
    transformed = locate(job.buffers.transformed, operands, slot)
    first_panel = _panel(job, operands, slot, outputs.group, outputs.first)
    for channel in range(0, job.inputs.size, job.inputs.block):
        channels = min(job.inputs.block, job.inputs.size - channel)
        weights, prefetched = first_panel.transformed, channels * channel_pitch
        next_block = first_panel.gathered + (channel + channels) * filters.channel_pitch
        if b.packed.form == TRANSFORMED:
            weights += channel * channel_pitch
        else:
            block = WeightBlock(outputs.group, outputs.first, count, channel // filters.chunk)
            w, chunks = operands.w if b.packed.form == RAW else 0, blocks(channels, filters.chunk)
            scratch = locate(job.buffers.filters, operands, slot)
            transform_weights(filters, w, block, chunks, scratch, first_panel)
            prefetched = channels * filters.channel_pitch // points
            if channel + channels == job.inputs.size:
                next_block = first_panel.gathered + b.packed.pitch
        for point in range(points):
            for panel in range(panels):
                columns = min(filters.width, count - panel * filters.width)
                own = weights + panel * b.packed.pitch + point * b.point_pitch
                next_point = weights + (point + 1) * b.point_pitch
                coming = own + b.packed.pitch if panel + 1 < panels else next_point
                if first_panel.gathered:
                    coming = next_block + point * prefetched
                inputs = transformed + a.offset + point * a.point_pitch
                sums = transformed + point * job.c.point_pitch + panel * job.c.panel_pitch
                product = Product(
                    m=tiles,
                    channels=channels,
                    run=filters.statistics.run,
                    segments=job.source.replicas,
                    starts=tables + 8 * tiles,
                    a=Rows(inputs + channel * job.source.item_size, tables),
                    b=own,
                    b_pitch=channel_pitch,
                    c=sums,
                    c_pitch=filters.pixel_bytes,
                    adds=channel,
                    fetch=Prefetch(0, coming, prefetched if b.is_far else 0, queue),
                )
                is_whole = columns == filters.width
                multiply(job.kernels if is_whole else job.narrow_kernels, product)


@helper
def _store_outputs(
    job: WinogradJob, operands: ConvOperands, slot: int, outputs: Channels, patches: int
) -> None:
    x, y, sums = job.source, job.result, locate(job.buffers.transformed, operands, slot)
    plane = locate(job.buffers.pixels, operands, slot) + x.replicas * x.plane_bytes
    for row in range(outputs.first, outputs.stop, y.chunk):
        count, first = min(y.chunk, outputs.stop - row), outputs.group * job.outputs.size + row
        bias, place = _panel_bias(job, operands, slot, first, count), sums
        panel = Channels(outputs.group, row, row + count)
        weights = _panel(job, operands, slot, outputs.group, row)
        for patch in range(patches):
            record, where = _read_record(job, operands, slot, patch)
            result = Outputs(
                plane=plane,
                height=record.height,
                width=record.width,
                vectors=blocks(count, y.lanes),
                bias=bias,
                peaks=locate(job.buffers.peaks, operands, slot),
                inputs=_statistics(job, operands, slot, patch),
                filters=weights.statistics,
                scratch=locate(job.buffers.suspects, operands, slot),
                marks=locate(job.buffers.marks, operands, slot),
            )
            values = Transformed(place, job.c.point_pitch, y.pixel_bytes)
            extent = PatchExtent(
                blocks(record.height, y.rows.outputs), blocks(record.width, y.columns.outputs)
            )
            from_points(y, plane, extent, count * y.item_size, values, bias, result.peaks)
            call(job.check.kernel, job.check, y, result)
            if table_at(result.marks)[0]:
                call(job.fallback, job, operands, slot, record.patch, panel, result)
            copy_out(y.window, where, operands, first, count, plane)
            place += extent.height * extent.width * y.pixel_bytes
        sums += job.c.panel_pitch


@helper
def _look_ahead(
    job: WinogradJob,
    operands: ConvOperands,
    slot: int,
    outputs: Channels,
    patches: int,
    coming: int,
) -> int:
    """Queue these outputs, and after a group's last, the input of any `coming` task."""
    x, y = job.loaded.window, job.result.window
    queue = new_queue(locate(job.buffers.queue, operands, slot), job.buffers.queue.nbytes)
    first, count = outputs.group * job.outputs.size + outputs.first, outputs.stop - outputs.first
    for patch in range(patches if queue else 0):
        look_ahead_out(
            y, _read_record(job, operands, slot, patch)[1], operands, first, count, queue
        )
    group, start, number = find_patches(job.patches, job.patch_block, coming)
    if queue and coming and outputs.stop == job.outputs.size and group == outputs.group:
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        for i in range(number + job.patches.planes - 1):
            find_patch(job.patches, start + min(i, number - 1) * job.patches.step, tile)
            tile.starts[1] += max(i - number + 1, 0)
            where = list_copies(x, tile, locate(job.buffers.copy_lists, operands, slot))
            channels = job.inputs.size
            look_ahead(x, where, operands.x, outputs.group * channels, channels, queue)
    return queue


@kernel
def convolve_patches() -> Body:
    def convolve_patches(jobs: PhaseJobs, operands: ConvOperands, index: int, slot: int) -> None:
        job, phases = jobs.phases[0], len(jobs.phases)
        index, first, rows = find_block(job.outputs, index)
        group, start, count = find_patches(job.patches, job.patch_block, index)
        outputs = Channels(group, first, first + rows)
        patches, tiles = _transform_inputs(job, operands, slot, start, count, group)

        tables = locate(job.buffers.tables, operands, slot)
        step = job.panel_block * job.filters.width
        for r in range(job.source.replicas):
            starts = KOffsets(r * job.a.replica_pitch, r * job.filters.pixel_bytes)
            records(KOffsets, tables + 8 * tiles)[r] = starts
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        for phase in range(phases if tiles else 0):
            job, coming = jobs.phases[phase], index + 1 if phase == phases - 1 else 0
            for patch in range(patches if phase else 0):
                number = _read_record(job, operands, slot, patch)[0].patch
                find_patch(job.patches, number, tile)
                _record(job, operands, slot, patch, number, tile)
            for row in range(outputs.first, outputs.stop, step):
                some = Channels(group, row, min(row + step, outputs.stop))
                queue = _look_ahead(job, operands, slot, some, patches, coming)
                _multiply_points(job, operands, slot, some, tiles, queue)
                _store_outputs(job, operands, slot, some, patches)

    return convolve_patches
