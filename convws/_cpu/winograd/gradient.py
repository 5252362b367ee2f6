"""Winograd's weight gradient: the adjoint of each forward stage, with products summed over tiles.

    for span of patches, group, and block of the weights:           a task
        for block of patches:
            transform the input and the output's gradient
            for point:
                sums[point, c, k] += inputs[point, tile, c] * gradients[point, tile, k]
        transform the sums back to taps, and check them (see `overlap`)

Spans depend only on the shapes, and their results are added in order, so threads never change the
bits.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from convws._core.geometry import Problem, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.implicit import gradient as implicit
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import call, local_table
from convws._cpu.jit.team import Operands
from convws._cpu.launch import PART_CYCLES
from convws._cpu.micro import gemm
from convws._cpu.micro.epilogue import UNFINISHED
from convws._cpu.micro.gemm import NO_PREFETCH, ZERO, Microkernels, Product, Rows
from convws._cpu.pack.grid import MAX_AXES, Split, Tile, blocks
from convws._cpu.pack.phases import split_phases
from convws._cpu.pack.weights import WeightBlock
from convws._cpu.pack.window import clear, copy, list_copies
from convws._cpu.partials import Partials, over_spans, result_of_span
from convws._cpu.schedule import Schedule, array_cycles, busiest, in_turn
from convws._cpu.scratch import INDEX, PerThread, Scratch, locate, spread
from convws._cpu.winograd import planning
from convws._cpu.winograd.costs import PATCH_OUTPUTS, Costs, candidates
from convws._cpu.winograd.filters import (
    Filters,
    Points,
    copy_weights,
    make_filters,
    restore_weights,
    weight_chunk,
)
from convws._cpu.winograd.overlap import (
    Moments,
    Overlap,
    Results,
    is_likely_passed,
    is_lost,
    make_overlap,
)
from convws._cpu.winograd.patches import (
    Extent,
    Patches,
    Transformed,
    Transformer,
    clear_unless_covered,
    find_patch,
    input_chunk,
    make_patches,
    make_transformer,
    patch_extent,
    transform_chunk,
)

_SPAN_TILES = 512  # one chain of multiply-adds; its rounding error grows with the root of this
# Channels of a block of the weights on each side, and tiles for each product.
_BLOCKS = ((128, 96), (64, 96), (64, 48), (32, 48), (16, 24), (1, 1))
_ROOMY_BYTES = 1024 * 1024  # a smaller budget has narrow panels and small patches

unsupported_reason, lower_bounds = planning.unsupported_reason, planning.lower_bounds


class _Operand(NamedTuple):
    """The input or the output's gradient, transformed to `[point][tile][replica][channel]`."""

    transformer: Transformer
    channels: Split  # of a group
    tile_pitch: int
    point_pitch: int
    values: PerThread
    moments: PerThread


class _GradientJob(NamedTuple):
    patches: Patches
    span: Split  # patches, by the product
    groups: int
    source: _Operand
    gradient: _Operand
    filters: Filters
    overlap: Overlap
    kernels: Microkernels
    partials: Partials
    sum_pitch: int  # between points; the rows lie as the gradient's tiles do
    sums: PerThread
    pixels: PerThread
    gathered: PerThread
    tables: PerThread
    copy_list: PerThread


class _Channels(NamedTuple):
    """The channels of an array that one task reads."""

    array: int
    first: int
    number: int


@helper
def _moments(side: _Operand, operands: Operands, slot: int, channel: int) -> Moments:
    sizes = locate(side.moments, operands, slot) + channel * side.transformer.item_size
    return Moments(sizes, sizes + side.moments.pitch // 2)


@helper
def _transform(
    job: _GradientJob,
    operands: Operands,
    slot: int,
    side: _Operand,
    part: _Channels,
    tile: Tile,
    extent: Extent,
    done: int,
) -> int:
    """Return how many values of each channel were measured."""
    array, first, count = part
    last = len(side.transformer.window.axes) - 1
    height = tile.extents[last - 1] + side.transformer.window.axes[last - 1].replicas.halo
    width = tile.extents[last] + side.transformer.window.axes[last].replicas.halo
    x, block = side.transformer, locate(job.pixels, operands, slot)
    where = list_copies(x.window, tile, locate(job.copy_list, operands, slot))
    clear_unless_covered(x, where, tile, count, block)
    for channel in range(0, count, x.chunk):
        channels = min(x.chunk, count - channel)
        copy(x.window, where, array, first + channel, channels, block)
        if job.overlap.is_strict:
            call(
                job.overlap.measure,
                x,
                block,
                height,
                width,
                _moments(side, operands, slot, channel),
            )
        place = locate(side.values, operands, slot) + done * side.tile_pitch + channel * x.item_size
        values = Transformed(place, side.point_pitch, side.tile_pitch)
        transform_chunk(x, block, extent, channels, values, side.channels.block * x.item_size)
    return int(height * width * x.replicas)


@kernel
def _correlate_span() -> Body:
    def correlate_span(job: _GradientJob, operands: Operands, index: int, slot: int) -> None:
        if is_lost(job.overlap, operands.w):
            return
        x, g = job.source, job.gradient
        filters, size = job.filters, job.source.transformer.item_size
        index, channel_index = divmod(index, blocks(x.channels.size, x.channels.block))
        index, row_index = divmod(index, blocks(g.channels.size, g.channels.block))
        span, group = divmod(index, job.groups)
        first_row, first_channel = row_index * g.channels.block, channel_index * x.channels.block
        rows = min(g.channels.block, g.channels.size - first_row)
        channels = min(x.channels.block, x.channels.size - first_channel)
        inputs = _Channels(operands.x, group * x.channels.size + first_channel, channels)
        outputs = _Channels(operands.y, group * g.channels.size + first_row, rows)

        depth = x.transformer.replicas * x.channels.block
        tables = locate(job.tables, operands, slot)
        x_rows = gemm.list_rows(tables, depth, size)
        sum_rows = gemm.list_rows(tables + 8 * depth, depth, g.tile_pitch)
        most_tiles = job.span.block * job.patches.height * job.patches.width
        steps = gemm.list_steps(tables + 16 * depth, most_tiles, x.tile_pitch, g.tile_pitch)
        tile = Tile(local_table(MAX_AXES), local_table(MAX_AXES))
        sums = locate(job.sums, operands, slot)
        first, stop = span * job.span.size, min((span + 1) * job.span.size, job.patches.number)
        pixels, overlap = 0, job.overlap
        for side in (x, g):
            clear(locate(side.moments, operands, slot), side.moments.pitch)
        for start in range(first, stop, job.span.block):
            tiles = 0
            for patch in range(start, min(start + job.span.block, stop)):
                extent = find_patch(job.patches, patch, tile)
                if extent.height * extent.width:
                    pixels += _transform(job, operands, slot, x, inputs, tile, extent, tiles)
                    _transform(job, operands, slot, g, outputs, tile, extent, tiles)
                    tiles += extent.height * extent.width
            for point in range(filters.rows * filters.columns):
                for replica in range(x.transformer.replicas):
                    total = sums + point * job.sum_pitch + replica * x.channels.block * g.tile_pitch
                    values = locate(x.values, operands, slot) + point * x.point_pitch
                    product = Product(
                        m=channels,
                        n=blocks(rows, filters.width) * filters.width,
                        k=tiles,
                        a=Rows(values + replica * x.channels.block * size, x_rows),
                        b=locate(g.values, operands, slot) + point * g.point_pitch,
                        steps=steps,
                        c=Rows(total, sum_rows),
                        start=gemm.from_matrix(total, g.tile_pitch) if start > first else ZERO,
                        finish=UNFINISHED,
                        fetch=NO_PREFETCH,
                    )
                    gemm.multiply(job.kernels, product)

        result = result_of_span(job.partials, operands, span)
        gathered = locate(job.gathered, operands, slot)
        for side in (x, g):
            call(overlap.settle, _moments(side, operands, slot, 0), side.moments.pitch // 2)
        for row in range(0, rows, filters.width):
            for channel in range(0, channels, filters.chunk):
                chunk = (first_channel + channel) // filters.chunk
                block = WeightBlock(group, first_row + row, min(filters.width, rows - row), chunk)
                corner = sums + channel * g.tile_pitch + row * size
                replica_pitch = x.channels.block * g.tile_pitch
                points = Points(corner, job.sum_pitch, g.tile_pitch, replica_pitch)
                restore_weights(filters, chunk, gathered, points)
                if overlap.is_strict:
                    results = Results(
                        address=gathered,
                        channels=min(filters.chunk, channels - channel),
                        rows=block.rows,
                        x=_moments(x, operands, slot, channel),
                        gradient=_moments(g, operands, slot, row),
                        pixels=pixels,
                    )
                    call(overlap.check, overlap, results, operands.w)
                copy_weights(filters, result, block, gathered)

    return correlate_span


class _GradientPlan:
    def __init__(self, costs: Costs, is_roomy: bool) -> None:
        self.costs, problem, phase = costs, costs.problem, costs.phase
        lanes = machine.current.lanes(problem.dtype)
        self.shape = costs.shape if is_roomy else gemm.tallest(1)
        chunk, width = input_chunk(problem) if is_roomy else lanes, self.shape.vectors * lanes
        extent = patch_extent(costs.rows, costs.columns, PATCH_OUTPUTS if is_roomy else 32)
        self.patches = patches = make_patches(
            problem, phase.axes, costs.rows, costs.columns, extent
        )
        self.source = make_transformer(problem, phase, patches, chunk, "input")
        self.gradient = make_transformer(problem, phase, patches, width, "output")
        self.filters = make_filters(
            problem, phase, patches, weight_chunk(problem, chunk), width, adjoint=True
        )
        self.patch_tiles = extent.height * extent.width
        self.span = even_block(patches.number, _SPAN_TILES // self.patch_tiles)
        self.spans = ceil_div(patches.number, self.span)
        result_bytes = math.prod(problem.geometry.weight_shape) * problem.dtype.itemsize
        self.partials = Partials.of_spans(self.spans, result_bytes)

    def job(self, channels: int, tiles: int, threads: int) -> tuple[_GradientJob, Scratch]:
        geometry, dtype = self.costs.problem.geometry, self.costs.problem.dtype
        points = self.costs.points
        patch_block, scratch = even_block(self.span, tiles // self.patch_tiles), Scratch(threads)
        tiles, has_partials = patch_block * self.patch_tiles, self.spans > 1
        scratch.shared(
            "partial sums", (self.partials.number * has_partials, *geometry.weight_shape), dtype
        )

        def operand(name: str, x: Transformer, count: int) -> _Operand:
            block = x.chunk * even_block(
                ceil_div(count, x.chunk), channels // (x.chunk * x.replicas)
            )
            tile_pitch = spread(block * x.replicas * dtype.itemsize)
            values = scratch.per_thread(name, points * spread(tiles * tile_pitch), dtype)
            moments = scratch.per_thread(
                "moments", 2 * round_up(block * dtype.itemsize, ALIGNMENT), dtype
            )
            return _Operand(
                x, Split(count, block), tile_pitch, spread(tiles * tile_pitch), values, moments
            )

        x = operand("transformed input", self.source, geometry.group_inputs)
        g = operand("transformed gradient", self.gradient, geometry.group_outputs)
        depth, sides = x.channels.block * self.source.replicas, (self.source, self.gradient)
        job = _GradientJob(
            patches=self.patches,
            span=Split(self.span, patch_block),
            groups=geometry.groups,
            source=x,
            gradient=g,
            filters=self.filters,
            overlap=make_overlap(self.costs.problem, self.filters),
            kernels=gemm.microkernels(dtype, self.shape),
            partials=self.partials,
            sum_pitch=spread(depth * g.tile_pitch),
            sums=scratch.per_thread(
                "transformed sums", points * spread(depth * g.tile_pitch), dtype
            ),
            pixels=scratch.per_thread("pixels", max(side.nbytes for side in sides), dtype),
            gathered=scratch.per_thread("gathered weights", self.filters.scratch_bytes, dtype),
            tables=scratch.per_thread("offsets", 16 * depth + gemm.STEP_BYTES * tiles, INDEX),
            copy_list=scratch.per_thread(
                "copy lists", max(side.window.table_bytes for side in sides), INDEX
            ),
        )
        return job, scratch

    def options(self, budget: float, threads: int) -> Iterator[tuple[float, int, int, int]]:
        for channels, tiles in _BLOCKS:
            job, scratch = self.job(channels, tiles, 1)
            shared = math.prod(job.partials) + 64
            if scratch.nbytes <= budget:
                others = (budget - scratch.nbytes) / (scratch.nbytes - shared + 128)
                fitting = int(min(threads, 1 + others))
                tasks, cycles = self._work(job)
                is_long = cycles / (tasks * self.spans) > PART_CYCLES  # Ctrl-C would wait for it
                time = busiest(cycles, tasks * self.partials.number, fitting) * (1 + is_long)
                yield time, channels, tiles, fitting

    def _work(self, job: _GradientJob) -> tuple[int, float]:
        """Return the tasks of each span, and the cycles of all."""
        costs, x, g, current = self.costs, job.source, job.gradient, machine.current
        row_blocks, channel_blocks = (ceil_div(*side.channels) for side in (g, x))
        tiles = ceil_div(costs.tiles * job.span.block, self.patches.number)
        block = gemm.product_cycles(
            self.shape, x.channels.block, g.channels.block // self.source.lanes, tiles
        )
        block *= costs.points * costs.replicas
        block += current.costs.scratch_byte * current.far_bytes(
            job.sums.pitch + x.values.pitch + g.values.pitch
        )
        per_tile = (
            row_blocks * costs.input
            + channel_blocks * costs.output
            + row_blocks * channel_blocks * block / tiles
        )
        cycles = job.groups * (costs.tiles * per_tile + self.spans * costs.weights)
        cycles += array_cycles(costs.problem, row_blocks)
        return job.groups * row_blocks * channel_blocks, cycles

    def schedule(self, budget: float, threads: int) -> Schedule:
        estimate, *chosen = min(self.options(budget, threads))
        job, scratch = self.job(*chosen)
        tasks, cycles = self._work(job)

        total = over_spans(
            _correlate_span(),
            job,
            self.costs.problem.dtype,
            spans=self.spans,
            span_tasks=tasks,
            scratch=scratch,
            cycles=cycles,
        )
        samples = ceil_div(job.span.block * self.costs.problem.geometry.batch, job.patches.number)
        return total._replace(batch_tile=samples, cycles=estimate)


def _candidates(problem: Problem, most: int = 6) -> list[Costs]:
    (phase,) = split_phases(problem)
    return candidates(problem, phase, gradient_tiles=_SPAN_TILES, most=most)


def minimum_bytes(problem: Problem) -> int:
    _, scratch = _GradientPlan(_candidates(problem, 0)[0], is_roomy=False).job(*_BLOCKS[-1], 1)
    return max(scratch.nbytes, implicit.minimum_bytes(problem))


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    def rough_cycles(costs: Costs) -> float:
        product = (
            costs.points * gemm.product_cycles(costs.shape, costs.depth, costs.vectors, 48) / 48
        )
        return costs.tiles * (2 * costs.input + 2 * costs.output + product) + costs.weights

    every = sorted(_candidates(problem), key=rough_cycles)
    plans = (
        _GradientPlan(c, roomy) for roomy in [True, False][budget < _ROOMY_BYTES :] for c in every
    )
    plan = next(plan for plan in plans if plan.job(*_BLOCKS[-1], 1)[1].nbytes <= budget)
    fast = plan.schedule(budget, threads)
    # The transforms smear a NaN over taps that never meet it, and `overlap` leaves one on purpose.
    direct = implicit.schedule(problem, budget, threads)
    redo = direct.where_not_finite(math.prod(problem.geometry.weight_shape), problem.dtype)
    cycles = fast.cycles + direct.cycles * (not is_likely_passed(problem))
    return in_turn(fast, redo)._replace(batch_tile=fast.batch_tile, cycles=cycles)
