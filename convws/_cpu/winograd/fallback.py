"""Direct sums, for the outputs that the accuracy check has marked.

Marks are mostly few, so fetching the operands is most of the work. Each vector of filters is
therefore summed on its own, and from the check's sample of its weights wherever that reaches.
"""

from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import Vector, load, store, zeros
from convws._cpu.jit.structs import call, local_table, records, table_address, table_at
from convws._cpu.micro.gemm import NO_PREFETCH, KOffsets, Rows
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

MOST_ROWS = 48  # pixels that are summed at a time, which whole microkernels cover


@helper
def _list_taps(job: WinogradJob, table: int, is_sampled: bool) -> int:
    """Pair every tap with its pixel, and return how many there are.

    The taps are those of the sample, or else the gathered ones.
    """
    x, filters, starts, count = job.source, job.filters, records(KOffsets, table), 0
    for r in range(x.replicas):
        replica = filters.replicas[r]
        for tap in range(replica.rows * replica.columns):
            down, across = divmod(tap, replica.columns)
            a = r * x.plane_bytes + down * x.row_pitch + across * x.pixel_bytes
            b = replica.offset + down * filters.row_pitch + across * filters.column_pitch
            starts[count] = KOffsets(a, count * x.lanes * x.item_size if is_sampled else b)
            count += 1
    return count


class _Marked(NamedTuple):
    """A patch's marked pixels, and the least ranges of rows and of vectors that hold the marks."""

    pixels: int
    marks: int  # these three are tables
    x_rows: int
    y_rows: int
    top: int
    bottom: int
    first_vector: int
    stop_vector: int


@helper
def _list_pixels(job: WinogradJob, outputs: Outputs) -> _Marked:
    """List the marked pixels' offsets, and move their marks to the front."""
    x, y, marks = job.source, job.result, table_at(outputs.marks + 8)
    x_rows = outputs.marks + 8 + 8 * outputs.height * outputs.width
    y_rows = x_rows + 8 * outputs.height * outputs.width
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
    return _Marked(count, outputs.marks + 8, x_rows, y_rows, top, bottom, first, stop)


class _Part(NamedTuple):
    """A chunk of the input, and its weights for one vector of filters."""

    x: int
    w: int
    channel_pitch: int  # of the weights
    channels: int
    taps: int
    starts: int


@kernel
def fallback(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize

    @helper
    def add_chunk(
        job: WinogradJob, outputs: Outputs, marked: _Marked, v: int, part: _Part, is_first: bool
    ) -> None:
        """Add some channels' products to the pixels that are marked in one vector."""
        rows, places, i = local_table(MOST_ROWS), local_table(MOST_ROWS), 0
        at, sums = v * vector_bytes, outputs.plane + job.result.plane_bytes
        while i < marked.pixels:
            count = 0
            while i < marked.pixels and count < job.direct_rows:
                rows[count], places[count] = table_at(marked.x_rows)[i], table_at(marked.y_rows)[i]
                count, i = count + (table_at(marked.marks)[i] >> v & 1), i + 1
            product = Product(
                m=count,
                channels=part.channels,
                run=part.channels,
                segments=part.taps,
                starts=part.starts,
                a=Rows(part.x, table_address(rows)),
                b=part.w,
                b_pitch=part.channel_pitch,
                c=sums,
                c_pitch=vector_bytes,
                adds=0,
                fetch=NO_PREFETCH,
            )
            call(job.direct_kernel, product, 0, count)
            for row in range(count):
                pixel = outputs.plane + places[row]
                start = outputs.bias if is_first else pixel
                total = load(kind, start + at) if start else zeros(kind)
                store(pixel + at, total + load(kind, sums + row * vector_bytes))

    def fallback(
        job: WinogradJob,
        operands: ConvOperands,
        slot: int,
        patch: int,
        panel: Channels,
        outputs: Outputs,
    ) -> None:
        x, filters, statistics = job.source, job.filters, job.filters.statistics
        block = locate(job.buffers.pixels, operands, slot)
        gathered = locate(job.buffers.filters, operands, slot)
        marked = _list_pixels(job, outputs)
        starts = marked.y_rows + 8 * outputs.height * outputs.width
        taps = _list_taps(job, starts, True)

        tile, down = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES)), len(x.window.axes) - 2
        find_patch(job.patches, patch, tile)
        tile.starts[down] += marked.top * x.rows.dilation
        tile.extents[down] = marked.bottom - marked.top
        source = list_copies(x.window, tile, locate(job.buffers.copy_lists, operands, slot))
        if source.is_padded:
            clear(block, x.replicas * x.plane_bytes)
        first_row = panel.first + marked.first_vector * lanes
        rows = min(panel.stop, panel.first + marked.stop_vector * lanes) - first_row

        first_input, is_sampled = panel.group * job.inputs.size, True
        for chunk in range(blocks(job.inputs.size, filters.chunk)):
            channel = chunk * filters.chunk
            channels = min(filters.chunk, job.inputs.size - channel)
            copy(x.window, source, operands.x, first_input + channel, channels, block)
            if is_sampled and (channel + channels > statistics.sampled or not len(statistics.taps)):
                is_sampled = False
                _list_taps(job, starts, False)
                clear(gathered, filters.gathered_bytes)  # subnormals in spare lanes would be slow
            if is_sampled:
                pitch, vector_pitch = taps * vector_bytes, statistics.vector_pitch
                weights = outputs.filters + statistics.sample + channel * pitch
            else:
                weights, pitch, vector_pitch = gathered, filters.channel_pitch, vector_bytes
                some, offset = WeightBlock(panel.group, first_row, rows, chunk), marked.first_vector
                gather_weights(filters, operands.w, some, gathered, offset * vector_bytes)
            for v in range(marked.first_vector, marked.stop_vector):
                part = _Part(block, weights + v * vector_pitch, pitch, channels, taps, starts)
                add_chunk(job, outputs, marked, v, part, chunk == 0)

    return fallback
