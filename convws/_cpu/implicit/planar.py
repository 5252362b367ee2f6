"""The planar form: vectors along positions, and weights broadcast from where they lie.

    for tile of positions, group and block of output channels:      a task
        for block of input channels:
            pack the input block, unless a row of x is one already
            for phase:
                sums[output channel, position] += w[output channel, k] * block[k, position]
        copy the sums to y

Where y has long rows the last product writes them itself, so that the wait for memory passes while
it multiplies. Narrow groups of a channels-last array are copied in *bundles*, which fill the
squares that are transposed.
"""

from typing import NamedTuple

from convws._core.plan import ALIGNMENT
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import call, local_table, records
from convws._cpu.micro.epilogue import NO_EPILOGUE, Finish
from convws._cpu.micro.gemm import (
    STEP_BYTES,
    Microkernels,
    Prefetch,
    Product,
    Rows,
    from_column,
    from_matrix,
    from_row_bias,
    list_rows,
    multiply,
    tall_rows,
)
from convws._cpu.micro.lookahead import new_queue
from convws._cpu.operands import ConvOperands, residual_offset
from convws._cpu.pack.blocks import count_columns
from convws._cpu.pack.copies import CopyList, Row, Run
from convws._cpu.pack.grid import MAX_AXES, Split, TaskGrid, TaskTile, blocks, find_block, find_tile
from convws._cpu.pack.taps import Taps, list_tap_steps
from convws._cpu.pack.weights import Packer, WeightBlock, pack_block
from convws._cpu.pack.window import (
    Window,
    clear,
    copy,
    copy_out,
    corner_inside,
    list_copies,
    look_ahead,
    look_ahead_out,
)
from convws._cpu.scratch import PerThread, locate


class PlanarWeights(NamedTuple):
    """Matrix A: operand `w`, or a panel of it that each task converts for itself."""

    taps: Taps
    group_pitch: int
    row_pitch: int
    is_converted: int
    packer: Packer


class PlanarInput(NamedTuple):
    window: Window
    taps: Taps
    block_bytes: int
    allows_in_place: int  # whether a tile that needs no padding may be read in place
    taps_in_place: Taps
    ahead_bytes: int  # bytes of a later channel that each product prefetches


class PlanarBuffers(NamedTuple):
    copy_lists: PerThread  # three lists: the input's, the output's and the weights'
    tables: PerThread  # the rows of the weights, the sums and the output; then the steps
    block: PerThread
    sums: PerThread
    panel: PerThread
    queue: PerThread


class PlanarJob(NamedTuple):
    grid: TaskGrid
    groups: Split
    bundle: int  # above 1, a block of inputs or outputs is a whole group's
    outputs: Split  # a group's output channels, in blocks
    inputs: Split
    source: PlanarInput
    weights: PlanarWeights
    result: Window
    phase_pitch: int
    item_size: int
    kernels: Microkernels
    final_kernels: Microkernels  # the kernels that apply the epilogue
    direct_share: int  # see `_PlanarBlocking.direct_share`
    fetches_result: int
    bands: int  # microkernel heights of y that are written together, and so share each strip of x
    buffers: PlanarBuffers


class _Stretches(NamedTuple):
    """A tile as stretches of equal length, each gapless in both y and the sums."""

    rows: int  # a table of `Row`
    number: int
    length: int
    offset: int


@helper
def _direct_stretches(job: PlanarJob, where: CopyList, columns: int) -> _Stretches:
    """Return no stretches if it is cheaper to copy the sums to y than to write y directly."""
    if not (job.direct_share and where.run_count and where.row_count):
        return _Stretches(0, 0, 0, 0)
    run, number, width = records(Run, where.runs)[0], where.row_count, job.kernels.columns
    strips = number * (blocks(run.length, width) + 1) - 1  # a stretch costs about another strip
    pays = 100 * strips <= job.direct_share * blocks(columns, width)
    return _Stretches(where.rows, number if pays else 0, run.length, run.array)


@helper
def _clear_gaps(job: PlanarJob, where: CopyList, block: int) -> None:
    """Clear the padding, and whatever else the copies leave: stale subnormals would be slow."""
    row_bytes = records(Run, where.runs)[0].length * job.item_size
    is_gapless = not where.is_padded and where.run_count == 1
    end = block + where.row_count * row_bytes
    for i in range(where.row_count if is_gapless else 0):
        is_gapless &= records(Row, where.rows)[i].block == i * row_bytes
    if not is_gapless:
        clear(block, job.source.block_bytes)
        return
    strip_bytes = blocks(job.kernels.columns * job.item_size, ALIGNMENT) * ALIGNMENT
    for channel in range(job.bundle * job.inputs.block):
        clear(end + channel * job.source.window.channel_pitch, strip_bytes)


@helper
def _write_output(
    job: PlanarJob, product: Product, direct: _Stretches, y: Rows, finish: Finish
) -> None:
    """Write a few whole channels at a time, since memory serves a few long streams best."""
    kernels, first_row, queue = job.final_kernels, 0, product.fetch.queue
    border = tall_rows(kernels, product.m)
    while first_row < product.m:
        if first_row < border:
            microkernel, stop_row = kernels.tall, min(first_row + job.bands * kernels.rows, border)
        else:
            microkernel = kernels.short
            stop_row = min(first_row + job.bands * (kernels.rows - 1), product.m)
        for i in range(direct.number):
            row = records(Row, direct.rows)[i]
            final = Product(
                m=product.m,
                n=direct.length,
                k=product.k,
                a=product.a,
                b=product.b + row.block,
                steps=product.steps,
                c=Rows(y.address + row.array + direct.offset, y.table),
                start=from_column(product.start, row.block),
                finish=finish,
                fetch=Prefetch(job.fetches_result, address=0, nbytes=0, queue=queue),
            )
            call(microkernel, final, first_row, stop_row)
        first_row = stop_row


@kernel
def convolve_tile() -> Body:
    def convolve_tile(job: PlanarJob, operands: ConvOperands, index: int, slot: int) -> None:
        (groups, outputs, inputs), buffers = (job.groups, job.outputs, job.inputs), job.buffers
        x, w, y, size = job.source, job.weights, job.result, job.item_size
        next_tile = find_block(outputs, index + 1)[0]  # if there is one group
        index, first_row, rows = find_block(outputs, index)
        index, first_group, task_groups = find_block(groups, index)
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        find_tile(job.grid, index, tile)

        lists = locate(buffers.copy_lists, operands, slot)
        tables = locate(buffers.tables, operands, slot)
        source = list_copies(x.window, tile, lists)
        result = list_copies(y, tile, lists + x.window.table_bytes)
        w_rows = list_rows(tables, rows, w.row_pitch)
        sum_rows = list_rows(tables + 8 * rows, rows, y.channel_pitch)
        y_rows, steps = list_rows(tables + 16 * rows, rows, y.channel_stride), tables + 24 * rows
        block, sums = locate(buffers.block, operands, slot), locate(buffers.sums, operands, slot)

        columns, (is_inside, corner) = count_columns(x.window, tile), corner_inside(x.window, tile)
        is_whole_strips = columns % job.kernels.columns == 0  # so that no load overruns x
        is_in_place = x.allows_in_place and is_inside and source.row_count == 1 and is_whole_strips
        direct = _direct_stretches(job, result, columns)
        list_tap_steps(w.taps, x.taps_in_place if is_in_place else x.taps, inputs.block, steps)
        if not is_in_place:
            _clear_gaps(job, source, block)

        for group in range(first_group, first_group + task_groups):
            output, place = group * outputs.size + first_row, (group - first_group) % job.bundle
            bundled = min(job.bundle, first_group + task_groups - group + place)
            # At least once: with no input channels, the sums are the bias.
            for channel in range(0, max(inputs.size, 1), inputs.block):
                first = group * inputs.size + channel
                channels = min(inputs.block, inputs.size - channel)
                b = operands.x + corner + first * x.window.channel_stride
                if not is_in_place:
                    b = block + place * channels * x.window.channel_pitch
                    if place == 0:
                        copy(x.window, source, operands.x, first, bundled * channels, block)
                a = operands.w + group * w.group_pitch + first_row * w.row_pitch
                a += channel * w.taps.channel_pitch
                if w.is_converted:
                    a = locate(buffers.panel, operands, slot)
                    table = lists + x.window.table_bytes + y.table_bytes
                    part = WeightBlock(group, first_row, rows, chunk=channel // inputs.block)
                    pack_block(w.packer, operands.w, part, a, table)

                queue = new_queue(locate(buffers.queue, operands, slot), buffers.queue.nbytes)
                is_last = channel + channels == inputs.size
                if not is_last:
                    more = min(inputs.block, inputs.size - channel - channels)
                    look_ahead(x.window, source, operands.x, first + channels, more, queue)
                elif not direct.number:
                    look_ahead_out(y, result, operands, output, rows, queue)
                if queue and is_last and groups.size == 1 and next_tile != index:
                    find_tile(job.grid, next_tile, tile)
                    coming = list_copies(x.window, tile, lists)
                    look_ahead(x.window, coming, operands.x, 0, inputs.block, queue)

                later = operands.x + corner + (first + channels + 1) * x.window.channel_stride
                phase_steps = steps
                for phase in range(len(x.taps.per_phase)):
                    taps = x.taps.per_phase[phase]
                    phase_sums = sums + place * rows * y.channel_pitch + phase * job.phase_pitch
                    bias = from_row_bias(operands.bias, output * size, size)
                    product = Product(
                        m=rows,
                        n=columns,
                        k=channels * taps,
                        a=Rows(a, w_rows),
                        b=b,
                        steps=phase_steps,
                        c=Rows(phase_sums, sum_rows),
                        start=from_matrix(phase_sums, y.channel_pitch) if channel else bias,
                        finish=NO_EPILOGUE,
                        fetch=Prefetch(0, later, x.ahead_bytes, queue),
                    )
                    if direct.number and is_last:
                        target = Rows(operands.y + output * y.channel_stride, y_rows)
                        finish = Finish(y.epilogue, residual_offset(operands))
                        _write_output(job, product, direct, target, finish)
                    else:
                        multiply(job.kernels, product)
                    phase_steps += STEP_BYTES * inputs.block * taps
            if not direct.number and place == bundled - 1:
                copy_out(y, result, operands, output - place * rows, bundled * rows, sums)

    return convolve_tile
