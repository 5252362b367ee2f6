"""The kernel. A task owns one box of positions for some output channels.

It stages the input a few channels at a time, lets the tile add their products to its sums, and
stores the sums. Where the output has long rows, the last product writes them itself, so that the
wait for memory passes while it multiplies.
"""

from typing import NamedTuple

from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import call, local_table, table_at
from convws._cpu.jit.team import Operands
from convws._cpu.micro.gemm import Product, Tiles, multiply
from convws._cpu.pack import weights
from convws._cpu.pack.grid import MAX_AXES, Box, Grid, find_box
from convws._cpu.pack.staging import count_columns
from convws._cpu.pack.taps import Taps, list_taps
from convws._cpu.pack.window import (
    Route,
    Runs,
    Window,
    clear,
    first_cell,
    join_rows,
    move,
    plot_route,
)
from convws._cpu.scratch import Slab, locate


class Job(NamedTuple):
    grid: Grid
    source: Window
    result: Window
    taps: Taps
    tiles: Tiles
    item_size: int
    groups: int
    group_block: int
    rows: int  # output channels of a group
    row_block: int
    channels: int  # input channels of a group
    channel_block: int
    kernel_size: int
    phase_pitch: int
    weight_pitch: int  # between packed rows; 0 if each task packs a panel for itself
    packer: weights.Packer
    staged: Slab
    staged_bytes: int
    sums: Slab
    tables: Slab  # the two routes, the offsets, and the packer's
    panel: Slab
    may_skip_staging: int  # a row of the input that needs no padding is its own staged block
    unstaged_taps: Taps
    direct_share: int  # the percentage of the usual columns that writing the output may cost, or 0


@helper
def _write_output(tiles: Tiles, product: Product, runs: Runs, y: int, y_pitch: int) -> None:
    """A few channels at a time from end to end, since memory serves a few long streams best."""
    count, first_row = -(-product.rows // len(tiles.by_height)), 0
    for left in range(count, 0, -1):
        height = -((first_row - product.rows) // left)
        for run in range(runs.number):
            places = table_at(runs.table + run * runs.table_pitch)
            start = product.start + places[1] if product.start_pitch else product.start
            final = Product(
                product.rows, runs.cells, product.depth, product.scalars, product.scalar_pitch,
                product.vectors + places[1], product.offsets,
                y + places[0], y_pitch, start, product.start_pitch, 0, 1,
            )  # fmt: skip
            call(tiles.by_height[height - 1], final, first_row, 1, height)
        first_row += height


@helper
def _accumulate(
    job: Job,
    operands: Operands,
    slot: int,
    block: weights.Panel,
    offsets: int,
    columns: int,
    vectors: int,
    runs: Runs,
) -> None:
    """Add the staged channels' products to the sums of every phase."""
    size, sum_pitch = job.item_size, job.result.channel_pitch
    bias = operands.bias + block.first_row * size if operands.bias else 0
    if job.weight_pitch:
        pitch, packed_channels, skipped = job.weight_pitch, job.channels, block.first_channel
        packed = operands.w + block.first_row * pitch
    else:
        pitch, packed_channels, skipped, packed = block.row_pitch, block.channels, 0, block.address
        table = offsets + 8 * job.channel_block * job.kernel_size
        call(job.packer.pack, job.packer, operands.w, block, table)
    earlier_taps = 0
    for phase in range(len(job.taps.per_phase)):
        taps = job.taps.per_phase[phase]
        sums = locate(job.sums, operands, slot) + phase * job.phase_pitch
        start, start_pitch = (sums, sum_pitch) if block.first_channel else (bias, 0)
        product = Product(
            block.rows, columns, block.channels * taps,
            packed + (earlier_taps * packed_channels + skipped * taps) * size, pitch,
            vectors, offsets + 8 * earlier_taps * job.channel_block,
            sums, sum_pitch, start, start_pitch, 0, 0,
        )  # fmt: skip
        if runs.number and block.first_channel + block.channels == job.channels:
            y = operands.y + runs.offset + block.first_row * job.result.channel_stride
            _write_output(job.tiles, product, runs, y, job.result.channel_stride)
        else:
            multiply(job.tiles, product)
        earlier_taps += taps


@helper
def _direct_runs(job: Job, result: Route, columns: int) -> Runs:
    """The runs of the output, or none if the tile had better not write them."""
    runs, width = join_rows(job.result, result), job.tiles.columns
    tiles = runs.number * (1 - -runs.cells // width) - 1  # another run costs about another tile
    pays = runs.cells >= width and 100 * tiles <= job.direct_share * -(-columns // width)
    return runs if pays else Runs(0, 0, 0, 0, 0)


@kernel
def convolve_box() -> Body:
    def convolve_box(job: Job, operands: Operands, index: int, slot: int) -> None:
        index, row_index = divmod(index, -(-job.rows // job.row_block))
        index, group_index = divmod(index, -(-job.groups // job.group_block))
        box = Box(local_table(MAX_AXES), local_table(MAX_AXES))
        find_box(job.grid, index, box)
        columns = count_columns(job.source, box)

        staged, tables = locate(job.staged, operands, slot), locate(job.tables, operands, slot)
        source = plot_route(job.source, box, tables)
        result = plot_route(job.result, box, tables + job.source.table_bytes)
        offsets = tables + job.source.table_bytes + job.result.table_bytes
        is_one_run = source.rows == source.runs == 1 and not source.is_padded
        in_place = job.may_skip_staging and is_one_run and columns % job.tiles.columns == 0
        if in_place:  # no tile overruns it
            list_taps(job.unstaged_taps, job.channel_block, table_at(offsets))
        else:
            list_taps(job.taps, job.channel_block, table_at(offsets))
            clear(staged, job.staged_bytes)  # junk columns too: stale subnormals would be slow

        runs = _direct_runs(job, result, columns)
        rows = min(job.row_block, job.rows - row_index * job.row_block)
        panel = locate(job.panel, operands, slot)
        panel_pitch = job.channel_block * job.kernel_size * job.item_size
        first_group = group_index * job.group_block
        for group in range(first_group, min(first_group + job.group_block, job.groups)):
            first_row = group * job.rows + row_index * job.row_block
            # At least once: with no input channels, the sums are the bias.
            for channel in range(0, max(job.channels, 1), job.channel_block):
                first = group * job.channels + channel
                channels, vectors = min(job.channel_block, job.channels - channel), staged
                if in_place:
                    vectors = first_cell(job.source, source, operands.x, first)
                else:
                    move(job.source, source, operands.x, first, channels, staged)
                block = weights.Panel(first_row, rows, channel, channels, panel, panel_pitch)
                _accumulate(job, operands, slot, block, offsets, columns, vectors, runs)
            if not runs.number:
                sums = locate(job.sums, operands, slot)
                move(job.result, result, operands.y, first_row, rows, sums)

    return convolve_box
