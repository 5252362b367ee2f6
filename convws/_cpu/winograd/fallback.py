"""Direct sums, for the filters whose demands a patch does not meet."""

from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import local_table, records
from convws._cpu.jit.team import Operands
from convws._cpu.micro import gemm
from convws._cpu.micro.epilogue import UNFINISHED
from convws._cpu.micro.gemm import NO_PREFETCH, Product, Rows, Step
from convws._cpu.pack.grid import MAX_AXES, Tile, blocks
from convws._cpu.pack.weights import WeightBlock
from convws._cpu.pack.window import clear, copy, list_copies
from convws._cpu.scratch import locate
from convws._cpu.winograd.filters import gather_weights
from convws._cpu.winograd.job import Channels, WinogradJob
from convws._cpu.winograd.patches import find_patch


@helper
def _list_steps(job: WinogradJob, channels: int, table: int) -> int:
    """Pair every tap of some gathered channels with its pixel, and return how many there are."""
    x, filters, steps, depth = job.source, job.filters, records(Step, table), 0
    for r in range(x.replicas):
        replica = filters.replicas[r]
        for tap in range(replica.rows * replica.columns):
            down, across = divmod(tap, replica.columns)
            a = r * x.plane_bytes + down * x.row_pitch + across * x.pixel_bytes
            b = replica.offset + down * filters.row_pitch + across * filters.column_pitch
            for c in range(channels):
                steps[depth + c] = Step(a + c * x.item_size, b + c * filters.channel_pitch)
            depth += channels
    return depth


@kernel
def fallback() -> Body:
    def fallback(
        job: WinogradJob, operands: Operands, slot: int, patch: int, outputs: Channels, sums: int
    ) -> None:
        """Sum some outputs of a panel into a plane that lies after the input's."""
        x, y, filters = job.source, job.result, job.filters
        tile, last = Tile(local_table(MAX_AXES), local_table(MAX_AXES)), len(x.window.axes) - 1
        find_patch(job.patches, patch, tile)
        height, width = tile.extents[last - 1], tile.extents[last]
        source = list_copies(x.window, tile, locate(job.buffers.copy_lists, operands, slot))
        block = locate(job.buffers.pixels, operands, slot)
        weights = locate(job.buffers.filters, operands, slot)
        tables = locate(job.buffers.tables, operands, slot) + job.fallback_tables
        x_rows = gemm.list_rows(tables, width, x.pixel_bytes)
        y_rows = gemm.list_rows(tables + 8 * width, width, y.pixel_bytes)
        steps, count = tables + 16 * width, outputs.stop - outputs.first
        first_input = outputs.group * job.inputs.size
        first_output = outputs.group * job.outputs.size + outputs.first
        bias = gemm.from_column_bias(operands.bias, first_output * x.item_size)
        clear(block, x.replicas * x.plane_bytes * source.is_padded)
        for chunk in range(blocks(job.inputs.size, filters.chunk)):
            channel = chunk * filters.chunk
            channels = min(filters.chunk, job.inputs.size - channel)
            copy(x.window, source, operands.x, first_input + channel, channels, block)
            part = WeightBlock(outputs.group, outputs.first, count, chunk)
            gather_weights(filters, operands.w, part, weights)
            depth = _list_steps(job, channels, steps)
            for line in range(height):
                total = sums + line * y.row_pitch
                product = Product(
                    m=width,
                    n=count,
                    k=depth,
                    a=Rows(block + line * x.row_pitch, x_rows),
                    b=weights,
                    steps=steps,
                    c=Rows(total, y_rows),
                    start=gemm.from_matrix(total, y.pixel_bytes) if chunk else bias,
                    finish=UNFINISHED,
                    fetch=NO_PREFETCH,
                )
                gemm.multiply(job.kernels, product)

    return fallback
