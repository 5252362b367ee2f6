"""The weight gradient: the adjoint of each forward stage, with the products summed over tiles.

    For each point, sums[depth, output] = inputs[tile, depth].T @ gradients[tile, output].

A task sums one *span* of pieces for a block of the weights, and transforms that block back. Spans
depend only on the shapes, and their results are added in order, so threads never change the bits.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from convws._core.geometry import Problem, ceil_div, even_block
from convws._cpu import machine as target
from convws._cpu.implicit import dot_gradient as weight_gradient
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import local_table
from convws._cpu.jit.team import Operands
from convws._cpu.launch import PART_CYCLES, Launch
from convws._cpu.micro.gemm import Product, Tiles, list_offsets, multiply, tiles_for
from convws._cpu.pack.grid import MAX_AXES, Box
from convws._cpu.pack.phases import split_phases
from convws._cpu.pack.window import plot_route
from convws._cpu.schedule import NOMINAL_THREADS, Schedule, busiest, in_turn, single
from convws._cpu.scratch import INDEX, Scratch, Slab, locate, spread
from convws._cpu.winograd import planning
from convws._cpu.winograd.costs import Costs, candidates
from convws._cpu.winograd.filters import Block, Filters, make_filters, restore_weights
from convws._cpu.winograd.pieces import (
    Pieces,
    Stager,
    Transformed,
    find_piece,
    input_stager,
    make_pieces,
    output_stager,
    transform_channels,
)

_SPAN_TILES = 512  # one chain of multiply-adds; its rounding error grows with the root of this
_PARTIAL_BYTES, _MOST_PARTIALS = 1024 * 1024, 16
# Channels of a block of the weights on each side, and tiles for each product; fastest first.
_BLOCKS = ((128, 96), (64, 96), (64, 48), (32, 48), (16, 24), (1, 1))

refusal, floors = planning.refusal, planning.floors


class _Job(NamedTuple):
    pieces: Pieces
    source: Stager
    gradient: Stager
    filters: Filters
    tiles: Tiles
    span: int
    piece_block: int
    partials: int
    result_bytes: int  # 0 if there is one span, which goes straight to the result
    groups: int
    rows: int
    row_block: int
    channels: int
    channel_block: int
    input_tile_pitch: int
    input_pitch: int  # between points
    gradient_tile_pitch: int  # and between rows of the sums
    gradient_pitch: int
    sum_pitch: int
    inputs: Slab
    gradients: Slab
    sums: Slab
    staged: Slab
    filter_scratch: Slab
    offsets: Slab
    route: Slab


@helper
def _add_pieces(
    job: _Job, operands: Operands, slot: int, block: Block, first: int, stop: int, adds: bool
) -> None:
    inputs, gradients = locate(job.inputs, operands, slot), locate(job.gradients, operands, slot)
    staged, table = locate(job.staged, operands, slot), locate(job.route, operands, slot)
    box, total = Box(local_table(MAX_AXES), local_table(MAX_AXES)), 0
    channel = block.group * job.channels + block.chunk_index * job.source.chunk
    row = block.group * job.rows + block.first_row
    for index in range(first, stop):
        tiles = find_piece(job.pieces, index, box)
        for is_gradient in range(2 if tiles else 0):
            stager, array, lowest, count = job.source, operands.x, channel, block.channels
            address, pitch, tile_pitch = inputs, job.input_pitch, job.input_tile_pitch
            if is_gradient:
                stager, array, lowest, count = job.gradient, operands.y, row, block.rows
                address, pitch, tile_pitch = gradients, job.gradient_pitch, job.gradient_tile_pitch
            route = plot_route(stager.window, box, table)
            values = Transformed(address + total * tile_pitch, pitch, tile_pitch)
            transform_channels(stager, route, array, lowest, count, tiles, staged, values, 0, 0)
        total += tiles
    for point in range(job.source.rows * job.source.columns):
        sums = locate(job.sums, operands, slot) + point * job.sum_pitch
        product = Product(
            block.channels * job.source.copies, block.rows, total,
            inputs + point * job.input_pitch, job.input_tile_pitch,
            gradients + point * job.gradient_pitch, locate(job.offsets, operands, slot),
            sums, job.gradient_tile_pitch, sums if adds else 0, job.gradient_tile_pitch, 0, 0,
        )  # fmt: skip
        multiply(job.tiles, product)


@kernel
def _correlate_span() -> Body:
    def correlate_span(job: _Job, operands: Operands, index: int, slot: int) -> None:
        index, channel_index = divmod(index, -(-job.channels // job.channel_block))
        index, row_index = divmod(index, -(-job.rows // job.row_block))
        span, group = divmod(index, job.groups)
        x, filters, pitch = job.source, job.filters, job.gradient_tile_pitch
        first_row, first_channel = row_index * job.row_block, channel_index * job.channel_block
        rows = min(job.row_block, job.rows - first_row)
        channels = min(job.channel_block, job.channels - first_channel)
        block = Block(group, first_row, rows, first_channel // x.chunk, channels)

        list_offsets(locate(job.offsets, operands, slot), job.piece_block * job.pieces.tiles, pitch)
        first, stop = span * job.span, min((span + 1) * job.span, job.pieces.number)
        for piece in range(first, stop, job.piece_block):
            end = min(piece + job.piece_block, stop)
            _add_pieces(job, operands, slot, block, piece, end, piece > first)

        result, scratch = operands.w, locate(job.filter_scratch, operands, slot)
        if job.result_bytes:
            result = operands.workspace + span % job.partials * job.result_bytes
        for row in range(0, rows, filters.chunk):
            for channel in range(0, channels, x.chunk):
                count = min(x.chunk, channels - channel)
                chunk = (first_channel + channel) // x.chunk
                part = Block(group, first_row + row, min(filters.chunk, rows - row), chunk, count)
                sums = (
                    locate(job.sums, operands, slot)
                    + channel * x.copies * pitch
                    + row * x.item_size
                )
                restore_weights(filters, result, part, scratch, sums, job.sum_pitch, pitch)

    return correlate_span


class _Layout:
    def __init__(self, costs: Costs) -> None:
        self.costs, problem, phase = costs, costs.problem, costs.phase
        self.pieces = pieces = make_pieces(problem, phase.axes, costs.rows, costs.columns)
        self.source = input_stager(problem, phase, pieces)
        self.gradient = output_stager(problem, phase, pieces, adjoint=True)
        self.filters = make_filters(problem, phase, pieces, adjoint=True)
        self.span = even_block(pieces.number, _SPAN_TILES // pieces.tiles)
        self.spans = ceil_div(pieces.number, self.span)
        self.result_bytes = math.prod(problem.geometry.weight_shape) * problem.dtype.itemsize
        most = min(_MOST_PARTIALS, _PARTIAL_BYTES // self.result_bytes)
        self.partials = even_block(self.spans, most)

    def plan(self, channels: int, tiles: int, threads: int) -> tuple[_Job, Scratch]:
        problem, x, g = self.costs.problem, self.source, self.gradient
        geometry, dtype, points = problem.geometry, problem.dtype, self.costs.points
        row_block = g.chunk * even_block(self.costs.chunks, channels // g.chunk)
        chunks = ceil_div(geometry.group_inputs, x.chunk)
        channel_block = x.chunk * even_block(chunks, channels // (x.chunk * x.copies))
        piece_block = even_block(self.span, tiles // self.pieces.tiles)
        tiles, depth = piece_block * self.pieces.tiles, channel_block * x.copies
        input_row, gradient_row = (spread(n * dtype.itemsize) for n in (depth, row_block))
        pitches = (
            spread(tiles * input_row),
            spread(tiles * gradient_row),
            spread(depth * gradient_row),
        )
        staged = max((x.copies + 1) * x.plane_bytes, 2 * g.plane_bytes)

        scratch, has_partials = Scratch(threads), self.spans > 1
        scratch.shared(
            "partial sums", (self.partials * has_partials, *geometry.weight_shape), dtype
        )
        job = _Job(
            self.pieces,
            x,
            g,
            self.filters,
            tiles_for(dtype, target.current.tiles[0].rows, transposed=True),
            self.span,
            piece_block,
            self.partials,
            self.result_bytes * has_partials,
            geometry.groups,
            geometry.group_outputs,
            row_block,
            geometry.group_inputs,
            channel_block,
            input_row,
            pitches[0],
            gradient_row,
            pitches[1],
            pitches[2],
            scratch.per_thread("transformed input", points * pitches[0], dtype),
            scratch.per_thread("transformed gradient", points * pitches[1], dtype),
            scratch.per_thread("transformed sums", points * pitches[2], dtype),
            scratch.per_thread("pixels", staged, dtype),
            scratch.per_thread("gathered weights", self.filters.scratch_bytes, dtype),
            scratch.per_thread("offsets", 8 * tiles, INDEX),
            scratch.per_thread("routes", max(x.window.table_bytes, g.window.table_bytes), INDEX),
        )
        return job, scratch

    def options(self, budget: float, threads: int) -> Iterator[Schedule]:
        for channels, tiles in _BLOCKS:
            _, one = self.plan(channels, tiles, 1)
            _, two = self.plan(channels, tiles, 2)
            if one.nbytes <= budget:
                fitting = int(min(threads, 1 + (budget - one.nbytes) / (two.nbytes - one.nbytes)))
                yield self._schedule(*self.plan(channels, tiles, fitting))

    def _schedule(self, job: _Job, scratch: Scratch) -> Schedule:
        costs, threads = self.costs, scratch.threads
        row_blocks = ceil_div(job.rows, job.row_block)
        channel_blocks = ceil_div(job.channels, job.channel_block)
        tasks = job.groups * row_blocks * channel_blocks  # of each span
        per_tile = row_blocks * costs.input + costs.chunks * channel_blocks * costs.output
        per_tile += costs.chunks * costs.product * (1 + 12 / (job.piece_block * job.pieces.tiles))
        cycles = job.groups * (costs.tiles * per_tile + self.spans * costs.chunks * costs.weights)
        wave = tasks * self.partials

        def some_spans(spans: int, first: int) -> Schedule:
            """As many at a time as there are partial sums, which are then added to the result."""
            launch = Launch(
                _correlate_span(),
                job,
                operands=("x", "w", "y"),
                tasks=tasks * spans,
                scratch=scratch,
                cycles=cycles * spans / self.spans,
                first_task=tasks * first,
                advances=True,
            )
            if self.spans == 1:
                return single(launch)
            add = weight_gradient.add_partials(
                costs.problem.dtype, spans, self.result_bytes, scratch
            )
            return in_turn(single(launch), add)

        turns, rest = divmod(self.spans, self.partials)
        total = some_spans(self.partials, 0).repeated(turns)
        if rest:
            total = in_turn(total, some_spans(rest, self.spans - rest))
        is_long = cycles / (tasks * self.spans) > PART_CYCLES  # Ctrl-C would wait for it
        samples = ceil_div(job.piece_block * costs.problem.geometry.batch, job.pieces.number)
        return total._replace(
            batch_tile=samples, cycles=busiest(cycles, wave, threads) * (1 + is_long)
        )


def _layouts(problem: Problem) -> list[Costs]:
    (phase,) = split_phases(problem)
    return candidates(problem, phase, gradient_tiles=_SPAN_TILES)


def minimum_bytes(problem: Problem) -> int:
    _, scratch = _Layout(_layouts(problem)[0]).plan(*_BLOCKS[-1], 1)
    return max(scratch.nbytes, weight_gradient.minimum_bytes(problem))


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    def rough_cycles(costs: Costs) -> float:
        per_tile = 2 * costs.input + costs.chunks * (costs.product + 2 * costs.output)
        return costs.tiles * per_tile + costs.chunks * costs.weights

    layouts = map(_Layout, sorted(_layouts(problem), key=rough_cycles))
    layout = next(a for a in layouts if next(a.options(budget, NOMINAL_THREADS), None))
    fast = min(layout.options(budget, threads), key=lambda option: option.cycles)
    # The transforms smear a NaN or an infinity over taps that never meet it.
    plain = weight_gradient.schedule(problem, budget, threads)
    redo = plain.where_not_finite(math.prod(problem.geometry.weight_shape), problem.dtype)
    return in_turn(fast, redo)._replace(batch_tile=fast.batch_tile)
