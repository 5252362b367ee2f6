"""A convolution's weight gradient with vectors across output channels, as in the pixel form.

    for span of positions, group, block of panels and block of input channels:      a task
        for tile of the span:
            pack the input, unless it may be read in place
            for panel: pack the output's gradient, and add
                sums[(channel, tap), output] += x[(channel, tap), position] * y[position, output]
        copy the sums to the result

Spans depend only on the shapes, and their results are added in order, so threads never change the
bits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._core.geometry import Problem, ceil_div, even_block
from convws._cpu import machine
from convws._cpu.implicit.pixel import InputLayout, PixelInput
from convws._cpu.implicit.pixel_planning import InputBlock
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import local_table, records, table_at
from convws._cpu.micro import gemm
from convws._cpu.micro.epilogue import NO_EPILOGUE
from convws._cpu.micro.gemm import ZERO, KOffsets, Microkernels, Prefetch, Product, Rows
from convws._cpu.micro.lookahead import new_queue, queue_bytes
from convws._cpu.operands import ConvOperands
from convws._cpu.pack import weights
from convws._cpu.pack.blocks import Positions, flatten_pointwise
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import (
    MAX_AXES,
    Split,
    TaskGrid,
    TaskTile,
    find_block,
    find_tile,
    list_positions,
)
from convws._cpu.pack.taps import list_taps
from convws._cpu.pack.weights import Packer, WeightBlock, pack_block
from convws._cpu.pack.window import Window, clear, copy, corner_inside, list_copies, look_ahead
from convws._cpu.partials import Partials, Spans, result_of_span
from convws._cpu.schedule import Schedule, array_cycles, busiest, is_far
from convws._cpu.scratch import INDEX, PerThread, aligned_total, locate

_TILE_POSITIONS = 256  # the depth of a product
# Rows and panels of a task's sums, which stay in L2. With fewer, copies are repeated more often.
_BLOCKS = ((576, 2), (288, 8), (144, 16), (288, 2), (288, 1), (144, 1), (48, 1))


class _PanelBuffers(NamedTuple):
    copy_lists: PerThread
    tables: PerThread  # the rows of A and of C; then the steps, and their two halves
    queue: PerThread
    block: PerThread
    panel: PerThread
    sums: PerThread  # `[panel][channel][tap][output channel]`


class _PanelJob(NamedTuple):
    grid: TaskGrid
    tiles: Split  # the tiles, in spans
    positions: int  # positions in a whole tile
    groups: int
    outputs: Split  # a group's output channels, in blocks
    inputs: Split
    taps: int
    source: PixelInput
    gradient: Window
    gradient_pitches: Sequence[int]
    result: Packer
    partials: Partials
    kernels: Microkernels
    narrow: Microkernels  # the kernels for a last panel that is not full
    pixel_bytes: int
    buffers: _PanelBuffers


@helper
def _list_steps(job: _PanelJob, tile: TaskTile, a: InputLayout, steps: int) -> int:
    """Return how many positions the tile has."""
    in_a, in_b = steps + 16 * job.positions, steps + 24 * job.positions
    list_positions(tile.extents, job.gradient_pitches, in_b)
    positions = list_positions(tile.extents, a.pitches, in_a)
    for k in range(positions):
        records(KOffsets, steps)[k] = KOffsets(table_at(in_a)[k], table_at(in_b)[k])
    return positions


@kernel
def _correlate_span() -> Body:
    def correlate_span(job: _PanelJob, operands: ConvOperands, index: int, slot: int) -> None:
        x, y, buffers, width = job.source, job.gradient, job.buffers, job.kernels.columns
        index, first_channel, channels = find_block(job.inputs, index)
        index, first_row, rows = find_block(job.outputs, index)
        span, group = divmod(index, job.groups)
        channel, chunk = group * job.inputs.size + first_channel, first_channel // job.inputs.block
        m, output = channels * job.taps, group * job.outputs.size + first_row

        lists = locate(buffers.copy_lists, operands, slot)
        a_rows = locate(buffers.tables, operands, slot)
        c_rows, steps = gemm.list_rows(a_rows + 8 * m, m, job.pixel_bytes), a_rows + 16 * m
        block, panel = locate(buffers.block, operands, slot), locate(buffers.panel, operands, slot)
        sums = locate(buffers.sums, operands, slot)
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        clear(panel, buffers.panel.nbytes)  # stale subnormals in its spare lanes would be slow
        first = span * job.tiles.block
        for turn in range(first, min(first + job.tiles.block, job.tiles.size)):
            queue = new_queue(locate(buffers.queue, operands, slot), buffers.queue.nbytes)
            if queue:
                find_tile(job.grid, turn + 1, tile)
                coming = list_copies(x.window, tile, lists)
                look_ahead(x.window, coming, operands.x, channel, channels, queue)
                look_ahead(y, list_copies(y, tile, lists), operands.y, output, rows, queue)
            find_tile(job.grid, turn, tile)
            is_inside, corner = corner_inside(x.window, tile)
            a, corner = x.in_place, operands.x + corner + channel * x.window.channel_stride
            if not (is_inside and x.allows_in_place):
                a, corner, source = x.packed, block, list_copies(x.window, tile, lists)
                if source.is_padded:
                    clear(block, x.block_bytes)
                copy(x.window, source, operands.x, channel, channels, block)
            list_taps(a.taps, channels, a_rows)
            positions, where = _list_steps(job, tile, a, steps), list_copies(y, tile, lists)
            for row in range(0, rows, width):
                copy(y, where, operands.y, output + row, min(width, rows - row), panel)
                total = sums + row // width * m * job.pixel_bytes
                product = Product(
                    m=m,
                    n=width if row + width <= rows else job.narrow.columns,
                    k=positions,
                    a=Rows(corner, a_rows),
                    b=panel,
                    steps=steps,
                    c=Rows(total, c_rows),
                    start=gemm.from_matrix(total, job.pixel_bytes) if turn > first else ZERO,
                    finish=NO_EPILOGUE,
                    fetch=Prefetch(result=0, address=0, nbytes=0, queue=queue),
                )
                gemm.multiply(job.kernels if row + width <= rows else job.narrow, product)

        result = result_of_span(job.partials, operands, span)
        for row in range(0, rows, width):
            part = WeightBlock(group, first_row + row, min(width, rows - row), chunk)
            pack_block(job.result, result, part, sums + row // width * m * job.pixel_bytes, lists)

    return correlate_span


class _PanelBlocking:
    """A size of task, with the scratch and the time that it takes."""

    def __init__(self, positions: Positions, most_rows: int, most_panels: int) -> None:
        self.positions, problem, current = positions, positions.problem, machine.current
        geometry, dtype, size = problem.geometry, problem.dtype, problem.dtype.itemsize
        self.shape = shape = gemm.panel_shape(dtype, geometry.group_outputs)
        width = shape.vectors * current.lanes(dtype)
        extents = positions.tile_of(_TILE_POSITIONS, 128)
        panels = even_block(ceil_div(geometry.group_outputs, width), most_panels)
        channels = even_block(geometry.group_inputs, most_rows // geometry.taps)
        self.outputs = Split(geometry.group_outputs, panels * width)
        self.inputs = Split(geometry.group_inputs, channels)
        self.block, self.count = InputBlock(positions, extents, channels), math.prod(extents)
        tiles, m = self.block.layout.grid.tiles, channels * geometry.taps
        self.pixel_bytes = width * size
        self.spans = Spans(problem, self.block.layout.grid)
        self.span_tasks = geometry.groups * self.outputs.blocks * self.inputs.blocks
        self.packer = weights.make_packer(
            problem, channels, panel_pitch=self.pixel_bytes, action=Action.STORE
        )
        panel_bytes = self.count * self.pixel_bytes
        prefetched = self.block.nbytes + panels * panel_bytes if is_far(problem) else 0
        self._sizes = {
            "copy lists": max(self.block.layout.list_bytes(), self.packer.window.table_bytes),
            "offsets": 16 * m + 32 * self.count,
            "lookahead": queue_bytes(prefetched),
            "input block": self.block.nbytes,
            "gradient panel": panel_bytes,
            "sums": panels * m * self.pixel_bytes,
        }
        self.thread_bytes = aligned_total(self._sizes.values())

        depth, outputs = math.prod(positions.sizes) / tiles, min(width, geometry.group_outputs)
        vectors = ceil_div(geometry.group_outputs, current.lanes(dtype))
        tile = (vectors / shape.vectors / self.outputs.blocks) * (
            gemm.product_cycles(shape, m, shape.vectors, depth)
            + positions.pixel_cycles(extents, outputs)
        )
        tile += self.block.cycles() + current.costs.task + current.costs.element * (m + depth)
        storing = weights.pack_cycles(problem, self.packer, geometry.group_outputs, is_panel=True)
        self.cycles = self.span_tasks * tiles * tile + self.spans.count * (
            geometry.groups * storing
        )
        self.cycles += array_cycles(problem, self.outputs.blocks, self.inputs.blocks)

    def threads(self, budget: float, most: int) -> int:
        return self.spans.threads(most, budget, self.span_tasks, self.thread_bytes)

    def time(self, budget: float, threads: int) -> float:
        fitting = self.threads(budget, threads)
        tasks = self.span_tasks * self.spans.partials.number
        return busiest(self.cycles, tasks, fitting) if fitting else math.inf

    def schedule(self, threads: int) -> Schedule:
        problem, grid = self.positions.problem, self.block.layout.grid
        scratch = self.spans.new_scratch(threads)
        dtypes, extents = [INDEX] * 3 + [problem.dtype] * 3, tuple(grid.extents)
        gradient = self.positions.pixel_window(Action.LOAD, extents, self.pixel_bytes)
        last = gemm.last_shape(problem.dtype, self.shape, problem.geometry.group_outputs)
        buffers = map(scratch.per_thread, self._sizes, self._sizes.values(), dtypes)
        job = _PanelJob(
            grid=grid,
            tiles=self.spans.tiles,
            positions=self.count,
            groups=problem.geometry.groups,
            outputs=self.outputs,
            inputs=self.inputs,
            taps=problem.geometry.taps,
            source=self.block.source(),
            gradient=gradient,
            gradient_pitches=tuple(axis.pitch for axis in gradient.axes),
            result=self.packer,
            partials=self.spans.partials,
            kernels=gemm.microkernels(problem.dtype, self.shape),
            narrow=gemm.microkernels(problem.dtype, last),
            pixel_bytes=self.pixel_bytes,
            buffers=_PanelBuffers(*buffers),
        )
        total = self.spans.schedule(_correlate_span(), job, self.span_tasks, scratch, self.cycles)
        return total._replace(batch_tile=extents[self.positions.batch_axis])


def schedule(problem: Problem, budget: float, threads: int) -> Schedule | None:
    """Return None where few lanes would be used, or the smallest task does not fit."""
    geometry, lanes = problem.geometry, machine.current.lanes(problem.dtype)
    if 2 * geometry.group_outputs < lanes or geometry.taps > _BLOCKS[0][0]:
        return None
    positions = Positions(flatten_pointwise(problem))
    blockings = [_PanelBlocking(positions, *block) for block in _BLOCKS]
    best = min(blockings, key=lambda blocking: blocking.time(budget, threads))
    return best.schedule(fitting) if (fitting := best.threads(budget, threads)) else None
