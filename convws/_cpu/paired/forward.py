"""The kernel of paired products.

    for tile of positions and block of panels:                      a task
        pack the tile's input, unless it can be read in place
        gather and scale its rows
        for panel of output channels, stride phase, and chain of products:
            multiply the rows that the panel may pair, and then the others

A transposed layer's kernel is as large as its stride, so all its phases have the same rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._cpu.implicit.pixel import PixelInput
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.simd import Lanes, Vector, any_less, broadcast, splat
from convws._cpu.jit.structs import local_table
from convws._cpu.micro import gemm
from convws._cpu.micro.epilogue import Constants, Finish
from convws._cpu.micro.lookahead import add_run, new_queue
from convws._cpu.operands import ConvOperands, residual_offset
from convws._cpu.pack.copies import CopyList
from convws._cpu.pack.grid import (
    MAX_AXES,
    Split,
    TaskGrid,
    TaskTile,
    find_block,
    find_tile,
    list_positions,
)
from convws._cpu.pack.window import (
    Window,
    clear_padding,
    copy,
    copy_out,
    corner_inside,
    list_copies,
    look_ahead,
    look_ahead_out,
)
from convws._cpu.paired.products import HUGE, WAYS, Product, Result
from convws._cpu.paired.rows import Matrix, Source, gatherer, sort_rows
from convws._cpu.paired.weights import Panels
from convws._cpu.scratch import PerThread, locate


class Runs(NamedTuple):
    """A row's runs of elements, and their offsets in either layout of the input."""

    length: int
    packed: Sequence[int]
    in_place: Sequence[int]


class PairedOutput(NamedTuple):
    """Matrix C: y itself if `is_direct`, or else a block of sums."""

    window: Window
    channels: int
    is_direct: int
    constants: Constants  # of the microkernel's epilogue
    pitches: Sequence[int]
    phases: Sequence[int]  # the offset of each


class PairedBuffers(NamedTuple):
    copy_lists: PerThread
    tables: PerThread  # each row's offsets in the input and the result; later, two orders of rows
    headers: PerThread
    queue: PerThread
    block: PerThread
    rows: PerThread
    partial_sums: PerThread
    sums: PerThread


class PairedJob(NamedTuple):
    grid: TaskGrid
    panels: Split  # of one phase, in blocks
    source: PixelInput
    inputs: int
    runs: Runs
    row_pitch: int
    weights: Panels
    is_cold: int  # if not, the hardware fetches the panels sooner than a queue would
    is_far: int  # whether the arrays are worth fetching ahead
    item_size: int
    chain: int
    kernels: gemm.Microkernels
    result: PairedOutput
    buffers: PairedBuffers


class _Rows(NamedTuple):
    number: int
    ordinary: int  # those that are not huge
    order: int  # a table of them all, with the huge ones last
    spare: int  # room for another
    least_allowance: Lanes


@helper
def _find_rows(job: PairedJob, operands: ConvOperands, slot: int, tile: TaskTile) -> Source:
    x, buffers = job.source, job.buffers
    is_inside, corner = corner_inside(x.window, tile)
    address, layout, runs = operands.x + corner, x.in_place, job.runs.in_place
    if not (x.allows_in_place and is_inside):
        address, layout, runs = locate(buffers.block, operands, slot), x.packed, job.runs.packed
        where = list_copies(x.window, tile, locate(buffers.copy_lists, operands, slot))
        for at in range(0, x.block_bytes if where.is_padded else 0, x.plane_bytes):
            clear_padding(x.window, where, address + at, x.plane_bytes)
        copy(x.window, where, operands.x, 0, job.inputs, address)
    starts = locate(buffers.tables, operands, slot)
    rows = list_positions(tile.extents, layout.pitches, starts)
    list_positions(tile.extents, job.result.pitches, starts + 8 * rows)
    return Source(rows, address, starts, runs, job.runs.length, starts + 8 * rows)


@helper
def _matrix(job: PairedJob, operands: ConvOperands, slot: int, k: int) -> Matrix:
    corner = locate(job.buffers.rows, operands, slot) + k * job.item_size
    return Matrix(corner, job.row_pitch, locate(job.buffers.headers, operands, slot))


@kernel
def convolve_tile(kind: Vector) -> Body:
    gather, size = gatherer(kind), kind.element.itemsize

    @helper
    def gather_rows(job: PairedJob, operands: ConvOperands, slot: int, tile: TaskTile) -> _Rows:
        w, a, may_scale = job.weights, _matrix(job, operands, slot, 0), True
        for panel in range(w.number):  # a huge filter would overflow with a scaled row
            demand = broadcast(kind, operands.packed + w.demands + panel * size)
            may_scale &= any_less(demand, splat(kind, math.inf))
        x = _find_rows(job, operands, slot, tile)
        least = gather(x, a, w.errors, may_scale)
        order, spare = x.starts, gemm.list_rows(x.results, x.rows, 1)
        ordinary = sort_rows(kind, a.headers, splat(kind, -math.inf), spare, x.rows, order)
        return _Rows(x.rows, ordinary, order, spare, least)

    @helper
    def multiply_panel(
        job: PairedJob,
        operands: ConvOperands,
        slot: int,
        panel: int,
        a: _Rows,
        y: Result,
        queue: int,
    ) -> None:
        w, order, paired = job.weights, a.order, a.ordinary
        demand = broadcast(kind, operands.packed + w.demands + panel * size)
        if not any_less(demand, a.least_allowance):
            headers, order = locate(job.buffers.headers, operands, slot), a.spare
            paired = sort_rows(kind, headers, demand, a.order, a.ordinary, order)
        borders = 0, paired, a.ordinary, a.number
        for k in range(0, w.depth, job.chain):
            for way in range(WAYS):
                product = Product(
                    m=borders[way + 1] - borders[way],
                    k=min(job.chain, w.depth - k),
                    way=way,
                    a=_matrix(job, operands, slot, k),
                    order=(a.order if way == HUGE else order) + 8 * borders[way],
                    b=operands.packed + (panel * w.depth + k) * w.line_bytes,
                    terms=operands.packed + w.terms + 2 * panel * w.line_bytes,
                    partial_sums=locate(job.buffers.partial_sums, operands, slot),
                    is_first=int(k == 0),
                    is_last=int(k + job.chain >= w.depth),
                    result=y,
                    queue=queue,
                )
                if product.m:
                    gemm.multiply(job.kernels, product)

    def convolve_tile(job: PairedJob, operands: ConvOperands, index: int, slot: int) -> None:
        x, w, y, buffers = job.source, job.weights, job.result, job.buffers
        next_tile = find_block(job.panels, index + 1)[0]
        index, first, panels = find_block(job.panels, index)
        tile = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
        find_tile(job.grid, index, tile)
        a = gather_rows(job, operands, slot, tile)

        lists = locate(buffers.copy_lists, operands, slot)
        sums = locate(buffers.sums, operands, slot)
        corner, result = operands.y, CopyList(0, 0, 0, 0, is_padded=0)
        for axis in range(len(y.pitches)):
            corner += tile.starts[axis] * y.pitches[axis]
        if not y.is_direct:
            result = list_copies(y.window, tile, lists + x.window.table_bytes)
        phases, width = len(y.phases), job.kernels.columns
        panel_bytes = phases * w.depth * w.line_bytes
        for panel in range(first, first + panels):
            output, columns = panel * width, min(width, y.channels - panel * width)
            queue = new_queue(locate(buffers.queue, operands, slot), buffers.queue.nbytes)
            if job.is_cold:
                following = (panel + 1) % job.panels.size
                add_run(queue, operands.packed + following * panel_bytes, panel_bytes)
            if job.is_far and not y.is_direct:
                look_ahead_out(y.window, result, operands, output, columns, queue)
            if job.is_far and panel == first + panels - 1 and next_tile != index:
                find_tile(job.grid, next_tile, tile)
                coming = list_copies(x.window, tile, lists)
                look_ahead(x.window, coming, operands.x, 0, job.inputs, queue)
            c = corner + output * size if y.is_direct else sums
            bias = operands.bias + output * size if operands.bias else 0
            finish = Finish(y.constants, residual_offset(operands))
            for phase in range(phases):
                target = Result(c + y.phases[phase], columns, bias, finish)
                multiply_panel(job, operands, slot, panel * phases + phase, a, target, queue)
            if not y.is_direct:
                copy_out(y.window, result, operands, output, columns, sums)

    return convolve_tile
