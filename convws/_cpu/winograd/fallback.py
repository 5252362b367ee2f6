"""Direct sums, for the outputs that the accuracy check has marked."""

from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import Vector, load, store, zeros
from convws._cpu.jit.structs import local_table, records, table_at
from convws._cpu.micro.gemm import NO_PREFETCH, KOffsets, Rows, multiply
from convws._cpu.operands import ConvOperands
from convws._cpu.pack.grid import MAX_AXES, TaskTile, blocks
from convws._cpu.pack.weights import WeightBlock
from convws._cpu.pack.window import clear, copy, list_copies
from convws._cpu.scratch import locate
from convws._cpu.winograd.filters import gather_weights
from convws._cpu.winograd.job import Channels, WinogradJob
from convws._cpu.winograd.patches import find_patch
from convws._cpu.winograd.products import Product
from convws._cpu.winograd.suspects import Outputs


@helper
def _list_taps(job: WinogradJob, table: int) -> int:
    """Pair every tap of the gathered weights with its pixel, and return how many there are."""
    x, filters, starts, count = job.source, job.filters, records(KOffsets, table), 0
    for r in range(x.replicas):
        replica = filters.replicas[r]
        for tap in range(replica.rows * replica.columns):
            down, across = divmod(tap, replica.columns)
            a = r * x.plane_bytes + down * x.row_pitch + across * x.pixel_bytes
            b = replica.offset + down * filters.row_pitch + across * filters.column_pitch
            starts[count], count = KOffsets(a, b), count + 1
    return count


class _Marked(NamedTuple):
    """A patch's marked pixels, and the least ranges of rows and of vectors that hold the marks."""

    pixels: int
    top: int
    bottom: int
    first_vector: int
    stop_vector: int


@helper
def _list_pixels(job: WinogradJob, outputs: Outputs, x_rows: int, y_rows: int) -> _Marked:
    """List the marked pixels' offsets, and move their marks to the front."""
    x, y, marks = job.source, job.result, table_at(outputs.marks + 8)
    count = top = bottom = vectors = 0
    for row in range(outputs.height):
        for column in range(outputs.width):
            own = marks[row * outputs.width + column]
            if own:
                if count == 0:
                    top = row
                bottom, vectors = row + 1, vectors | own
                marks[count] = own
                table_at(x_rows)[count] = (row - top) * x.row_pitch + column * x.pixel_bytes
                table_at(y_rows)[count] = row * y.row_pitch + column * y.pixel_bytes
                count += 1
    first = stop = 0
    while not vectors >> first & 1:
        first += 1
    while vectors >> stop:
        stop += 1
    return _Marked(count, top, bottom, first, stop)


@kernel
def fallback(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize

    @helper
    def add_marked(outputs: Outputs, marks: int, sums: int, pixel: int, is_first: bool) -> None:
        """Other vectors keep their values, since a panel's width depends on the threads."""
        for v in range(outputs.vectors):
            if marks >> v & 1:
                at = v * vector_bytes
                start = outputs.bias if is_first else pixel
                total = load(kind, start + at) if start else zeros(kind)
                store(pixel + at, total + load(kind, sums + at))

    def fallback(
        job: WinogradJob,
        operands: ConvOperands,
        slot: int,
        patch: int,
        panel: Channels,
        outputs: Outputs,
    ) -> None:
        x, y, filters = job.source, job.result, job.filters
        block = locate(job.buffers.pixels, operands, slot)
        weights = locate(job.buffers.filters, operands, slot)
        kernels = job.kernels if outputs.vectors * lanes == filters.width else job.narrow_kernels

        pixels, sums = outputs.height * outputs.width, outputs.plane + y.plane_bytes
        x_rows = outputs.marks + 8 + 8 * pixels
        y_rows, starts = x_rows + 8 * pixels, x_rows + 16 * pixels
        marked = _list_pixels(job, outputs, x_rows, y_rows)
        count, taps = marked.pixels, _list_taps(job, starts)
        most = min(job.direct_rows, count)

        # Most calls have a pixel or two, so fetching their operands is most of the work.
        tile, down = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES)), len(x.window.axes) - 2
        find_patch(job.patches, patch, tile)
        tile.starts[down] += marked.top * x.rows.dilation
        tile.extents[down] = marked.bottom - marked.top
        source = list_copies(x.window, tile, locate(job.buffers.copy_lists, operands, slot))
        first_row = panel.first + marked.first_vector * lanes
        rows = min(panel.stop, panel.first + marked.stop_vector * lanes) - first_row
        clear(weights, filters.gathered_bytes)  # subnormals in the other lanes would be slow

        first_input = panel.group * job.inputs.size
        if source.is_padded:
            clear(block, x.replicas * x.plane_bytes)
        for chunk in range(blocks(job.inputs.size, filters.chunk)):
            channel = chunk * filters.chunk
            channels = min(filters.chunk, job.inputs.size - channel)
            copy(x.window, source, operands.x, first_input + channel, channels, block)
            part = WeightBlock(panel.group, first_row, rows, chunk)
            gather_weights(filters, operands.w, part, weights, marked.first_vector * vector_bytes)
            for first in range(0, count, most):
                product = Product(
                    m=min(most, count - first),
                    channels=channels,
                    run=channels,
                    segments=taps,
                    starts=starts,
                    a=Rows(block, x_rows + 8 * first),
                    b=weights,
                    b_pitch=filters.channel_pitch,
                    c=sums,
                    c_pitch=y.pixel_bytes,
                    adds=0,
                    fetch=NO_PREFETCH,
                )
                multiply(kernels, product)
                for i in range(product.m):
                    marks = table_at(outputs.marks + 8)[first + i]
                    pixel = outputs.plane + table_at(y_rows)[first + i]
                    add_marked(outputs, marks, sums + i * y.pixel_bytes, pixel, chunk == 0)

    return fallback
