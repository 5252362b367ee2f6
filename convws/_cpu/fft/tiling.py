"""Cutting a convolution into dense ones, of stride 1, that each fit a block.

On one axis, output `o` reads element `o * stride + t * dilation` for tap `t`. Take every J-th
output and every p-th tap, where `J * stride == p * dilation`: they read evenly spaced elements, as
a dense convolution does. So one cut serves for strides, dilations and kernels larger than a block.
A part of the outputs is a *tile*. A part of one input channel's taps is a *term* of its sum.

A block may be too short for the zero padding at the end of an axis, since the transform wraps
around to the padding at its start. Direct sums need no such wrap: an offset past the end of a row
or a slab falls in the padding that begins the next one, and the block is followed by zeros.
"""

from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import ceil_div
from convws._cpu.fft.fourier import Fourier
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel, subroutine
from convws._cpu.jit.structs import call, local_table, records, table_at
from convws._cpu.jit.team import is_halted
from convws._cpu.operands import ConvOperands
from convws._cpu.pack.copies import CopyList, Row, Run
from convws._cpu.pack.grid import MAX_AXES, TaskTile, blocks
from convws._cpu.pack.window import Window, clear, copy, copy_out, list_copies

_ZERO_BYTES = 1024  # after a block of inputs, where there is room for a transposed strip
_ROW_BYTES = 8 * len(Row._fields)
_HALT_BYTES = 2**22  # written between checks for Ctrl-C, since new pages can be slow to touch


class AxisParts(NamedTuple):
    """`size` outputs or taps, in parts. Each part has up to `block` of them, `step` apart."""

    size: int
    step: int
    block: int

    @property
    def parts(self) -> int:
        return min(self.step, self.size) * ceil_div(self.size, self.step * self.block)


class Terms(NamedTuple):
    """Where the weights of each term lie. None of this depends on the size of the input."""

    taps: Sequence[AxisParts]  # the input channels of a group, and then space
    number: int  # in the sum of one output channel
    window: Window
    rows: int  # output channels of a group
    group_stride: int
    row_stride: int


class FftTiling(NamedTuple):
    outputs: Sequence[AxisParts]  # the batch, and then space
    terms: Terms
    strides: Sequence[int]
    dilations: Sequence[int]
    source: Window
    result: Window
    valid_bytes: int  # from a block's first output to the end of its last
    skips_terms: int  # some may read only zero padding
    loader: Kernel


class FftTask(NamedTuple):
    """A tile of one group, and the memory that its thread uses."""

    number: int
    group: int
    slot: int
    x: int
    w: int
    spare: int  # a block
    loaded: int  # the address of a word that says which term the spare block holds, or -1
    table: int  # for one copy list at a time
    halt: int


class TermTaps(NamedTuple):
    """A term's weights, with no gaps between their rows."""

    values: int
    offsets: int  # a table: where each row would begin in a block
    rows: int
    row_taps: int


@helper
def find_part(partitions: Sequence[AxisParts], index: int, part: TaskTile) -> None:
    for axis in range(len(partitions) - 1, -1, -1):
        size, step, block = partitions[axis].size, partitions[axis].step, partitions[axis].block
        phases = min(step, size)
        index, place = divmod(index, phases * blocks(size, step * block))
        part.starts[axis] = start = place % phases + place // phases * step * block
        part.extents[axis] = max(0, min(block, blocks(size - start, step)))


@helper
def store_outputs(
    tiling: FftTiling, task: FftTask, operands: ConvOperands, row: int, block: int
) -> None:
    tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
    find_part(tiling.outputs, task.number, tile)
    where = list_copies(tiling.result, tile, task.table)
    last = tiling.result.axes[len(tiling.outputs) - 1]
    runs, most = records(Run, where.runs), _HALT_BYTES // last.pitch
    whole, stride = runs[0], last.stride * last.replicas.step
    for start in range(0, whole.length if where.run_count else 0, most):
        length = min(most, whole.length - start)
        runs[0] = Run(whole.array + start * stride, whole.block + start * last.pitch, length)
        for first in range(0, where.row_count, most // length):
            count = min(most // length, where.row_count - first)
            if not is_halted(task.halt):
                part = CopyList(where.rows + first * _ROW_BYTES, count, where.runs, 1, 0)
                copy_out(tiling.result, part, operands, row, 1, block)


@helper
def clear_unless_halted(block: int, nbytes: int, halt: int) -> None:
    for at in range(0, nbytes, _HALT_BYTES):
        if not is_halted(halt):
            clear(block + at, min(_HALT_BYTES, nbytes - at))


@helper
def _find_inputs(tiling: FftTiling, task: FftTask, term: int, inputs: TaskTile) -> int:
    """Set `inputs` to what a term of the tile reads, and return its channel."""
    taps = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
    find_part(tiling.terms.taps, term, taps)
    find_part(tiling.outputs, task.number, inputs)
    for a in range(len(tiling.outputs)):
        inputs.starts[a] *= tiling.strides[a]
        inputs.starts[a] += taps.starts[a] * tiling.dilations[a]
        is_empty = inputs.extents[a] == 0 or taps.extents[a] == 0
        inputs.extents[a] = 0 if is_empty else inputs.extents[a] + taps.extents[a] - 1
    channel: int = task.group * tiling.terms.taps[0].size + taps.starts[0]
    return channel


@helper
def reads_only_zeros(tiling: FftTiling, task: FftTask, term: int) -> bool:
    """Whether a term of the tile lies wholly in zero padding, so that it can be skipped."""
    if not tiling.skips_terms:
        return False
    inputs = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
    _find_inputs(tiling, task, term, inputs)
    for a in range(len(tiling.outputs)):
        axis = tiling.source.axes[a]
        first = inputs.starts[a] + axis.replicas.origins[0]
        if first >= axis.high or first + (inputs.extents[a] - 1) * axis.replicas.step < axis.low:
            return True
    return False


@kernel
def load_inputs() -> Body:
    def load_inputs(tiling: FftTiling, fourier: Fourier, task: FftTask, term: int) -> None:
        """Fill the spare block with what a term of the tile reads, unless it holds that."""
        if table_at(task.loaded)[0] == term:
            return
        table_at(task.loaded)[0] = term
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        channel = _find_inputs(tiling, task, term, tile)
        where = list_copies(tiling.source, tile, task.table)
        copied = where.row_count * records(Run, where.runs)[0].length if where.run_count == 1 else 0
        if copied < 2 * fourier.rows * fourier.columns:
            clear_unless_halted(task.spare, 2 * fourier.plane_bytes + _ZERO_BYTES, task.halt)
        else:  # what an earlier task left between the rows must not sway the check's choices
            used, end = fourier.columns * fourier.item_size, task.spare + 2 * fourier.plane_bytes
            for at in range(task.spare + used, end, fourier.row_pitch):
                clear(at, fourier.row_pitch - used)
            clear(end, _ZERO_BYTES)
        if not is_halted(task.halt):
            copy(tiling.source, where, task.x, channel, 1, task.spare)

    return load_inputs


@subroutine
def load_term(tiling: FftTiling, fourier: Fourier, task: FftTask, term: int) -> bool:
    """Load a term's inputs into the spare block, or return False if it is to be skipped."""
    if is_halted(task.halt) or reads_only_zeros(tiling, task, term):
        return False
    call(tiling.loader, tiling, fourier, task, term)
    return True


@helper
def _list_weights(terms: Terms, row: int, term: int, table: int) -> tuple[CopyList, int, int]:
    """Return a term's copy list, the offset of its output channel, and the length of its rows."""
    taps = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
    find_part(terms.taps, term, taps)
    group, row = divmod(row, terms.rows)
    offset = group * terms.group_stride + row * terms.row_stride
    return list_copies(terms.window, taps, table), offset, taps.extents[len(terms.taps) - 1]


@helper
def load_weights(
    terms: Terms,
    fourier: Fourier,
    operands: ConvOperands,
    row: int,
    term: int,
    table: int,
    block: int,
) -> None:
    where, offset, _ = _list_weights(terms, row, term, table)
    clear_unless_halted(block, 2 * fourier.plane_bytes, operands.halt)
    if not is_halted(operands.halt):
        copy(terms.window, where, operands.w + offset, 0, 1, block)


@subroutine
def load_taps(
    tiling: FftTiling, task: FftTask, row: int, term: int, size: int, buffer: int
) -> TermTaps:
    where, offset, row_taps = _list_weights(tiling.terms, row, term, task.table)
    rows, values = records(Row, where.rows), buffer + 8 * where.row_count
    for i in range(where.row_count):
        table_at(buffer)[i] = rows[i].block
        rows[i] = Row(rows[i].array, i * row_taps * size)
    copy(tiling.terms.window, where, task.w + offset, 0, 1, values)
    return TermTaps(values, buffer, where.row_count, row_taps)
