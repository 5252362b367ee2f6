"""Depthwise layers with a vector's lanes across channels instead of positions.

Every load is then aligned, no column is junk, and small maps share their overheads among a vector
of channels; the price is transposing the input and the output. The sums run in the same order as
the plain tile's.
"""

import math
from typing import NamedTuple

from convws._core.geometry import DType, Problem, ceil_div, even_block, round_up
from convws._cpu import machine as target
from convws._cpu.implicit.tiling import least_bytes
from convws._cpu.jit.compiler import Body, Kernel, kernel
from convws._cpu.jit.simd import Vector, load, multiply_add, registers, regroup, store, zeros
from convws._cpu.jit.structs import call, local_table, opaque, table_at
from convws._cpu.jit.team import Operands
from convws._cpu.launch import TASK_CYCLES, Launch
from convws._cpu.pack import weights
from convws._cpu.pack.grid import MAX_AXES, Box, Grid, find_box
from convws._cpu.pack.staging import Positions, Staging, count_columns
from convws._cpu.pack.taps import Taps, list_taps
from convws._cpu.pack.window import Window, clear, move, plot_route
from convws._cpu.schedule import Schedule, single
from convws._cpu.scratch import INDEX, Scratch, Slab, locate

_STAGED_BYTES = 128 * 1024  # in L2: whole planes stream from memory much faster than strips do
_TILE_PIXELS = (8, 7)  # either keeps the multipliers as busy as the loads allow
_LONGEST_RUN = 7
_MOST_TAPS = 256


class _Job(NamedTuple):
    grid: Grid
    source: Window
    result: Window
    taps: Taps
    packer: weights.Packer
    tile: Kernel
    tile_pixels: int
    channels: int
    channel_block: int
    lanes: int
    kernel_size: int
    item_size: int
    row_pitch: int
    phase_pitch: int
    staged_bytes: int
    staged: Slab
    sums: Slab
    panel: Slab  # the weights as `[channel][tap]`, then as `[tap][channel]`
    tables: Slab  # the two routes, the offsets, and the packer's


class _Chunk(NamedTuple):
    """One vector of channels of one box."""

    channels: int
    columns: int
    width: int
    bias: int
    panel: int
    staged: int
    offsets: int
    sums: int


@kernel
def _tile(dtype: DType, lanes: int, pixels: int, run: int) -> Body:
    """Taps come in runs of `run` neighbouring pixels, which then share their loads."""
    kind, cell, size = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize
    pixel_bytes = lanes * size

    def tile(job: _Job, chunk: _Chunk) -> None:
        sums, start, offsets = registers(kind, pixels), registers(kind, 1), table_at(chunk.offsets)
        start[0], row_bytes = zeros(kind), job.kernel_size * size
        vectors = chunk.panel + lanes * row_bytes
        for lane in range(lanes):
            channel = min(lane, chunk.channels - 1)
            if chunk.bias:
                regroup(cell, start)[lane] = load(cell, chunk.bias + channel * size)
            for tap in range(job.kernel_size):
                weight = load(cell, chunk.panel + channel * row_bytes + tap * size)
                store(vectors + tap * pixel_bytes + lane * size, weight)

        first_tap = 0
        for phase in range(len(job.taps.per_phase)):
            stop = first_tap + job.taps.per_phase[phase]
            results = chunk.sums + phase * job.phase_pitch
            # A row's last tile runs over into the next row, which then overwrites that.
            for row in range(0, chunk.columns * pixel_bytes, job.row_pitch):
                for corner in range(row, row + chunk.width * pixel_bytes, pixels * pixel_bytes):
                    for i in range(pixels):
                        sums[i] = start[0]
                    tap, staged = first_tap, chunk.staged + corner
                    while tap < stop:
                        source = opaque(staged + offsets[tap])
                        for t in range(run):
                            weight = load(kind, vectors + (tap + t) * pixel_bytes)
                            for i in range(pixels):
                                vector = load(kind, source + (i + t) * pixel_bytes)
                                sums[i] = multiply_add(weight, vector, sums[i])
                        tap = opaque(tap + run)
                    for i in range(pixels):
                        store(results + corner + i * pixel_bytes, sums[i])
            first_tap = stop

    return tile


def every_tile(dtype: DType) -> list[Kernel]:
    lanes, runs = target.current.lanes(dtype), range(1, _LONGEST_RUN + 1)
    return [_tile(dtype, lanes, pixels, run) for pixels in _TILE_PIXELS for run in runs]


@kernel
def _convolve_box() -> Body:
    def convolve_box(job: _Job, operands: Operands, index: int, slot: int) -> None:
        index, channel_index = divmod(index, -(-job.channels // job.channel_block))
        box, x, y = Box(local_table(MAX_AXES), local_table(MAX_AXES)), job.source, job.result
        find_box(job.grid, index, box)
        tables, staged = locate(job.tables, operands, slot), locate(job.staged, operands, slot)
        source, result = plot_route(x, box, tables), plot_route(y, box, tables + x.table_bytes)
        offsets = tables + x.table_bytes + y.table_bytes
        packer_table = offsets + 8 * job.kernel_size
        list_taps(job.taps, 1, table_at(offsets))
        clear(staged, job.staged_bytes)

        columns, width = count_columns(x, box), box.extents[len(x.axes) - 1]
        sums, panel = locate(job.sums, operands, slot), locate(job.panel, operands, slot)
        stop = min((channel_index + 1) * job.channel_block, job.channels)
        for first in range(channel_index * job.channel_block, stop, job.lanes):
            channels = min(job.lanes, stop - first)
            block = weights.Panel(first, channels, 0, 1, panel, job.kernel_size * job.item_size)
            call(job.packer.pack, job.packer, operands.w, block, packer_table)
            move(x, source, operands.x, first, channels, staged)
            bias = operands.bias + first * job.item_size if operands.bias else 0
            call(
                job.tile, job, _Chunk(channels, columns, width, bias, panel, staged, offsets, sums)
            )
            move(y, result, operands.y, first, channels, sums)

    return convolve_box


def schedule(problem: Problem, budget: float, threads: int) -> Schedule | None:
    """None if the layer is not depthwise, or the budget is too small for this way."""
    geometry, dtype, size = problem.geometry, problem.dtype, problem.dtype.itemsize
    lanes, channels = target.current.lanes(dtype), geometry.groups
    is_depthwise = geometry.in_channels == geometry.out_channels == channels >= lanes // 2
    if not is_depthwise or problem.fold or geometry.taps > _MOST_TAPS:
        return None
    positions, pixel_bytes, chunks = Positions(problem), lanes * size, ceil_div(channels, lanes)
    growth = max(positions.phases, math.prod(len(r.copies.origins) for r, _ in positions.choices))
    pixels = min(
        int(min(_STAGED_BYTES, budget / threads / 4)) // (pixel_bytes * growth),
        math.prod(positions.sizes) * chunks // threads,
    )
    extents = positions.box_of(max(pixels, 16), 16 * lanes)
    staging = Staging(positions, extents, positions.smallest(extents), lanes=lanes)
    tile_pixels = min(_TILE_PIXELS, key=lambda pixels: round_up(extents[-1], pixels))
    last = geometry.axes[-1]
    has_runs = not geometry.transposed and last.stride == last.dilation == 1
    run = last.kernel if has_runs and last.kernel <= _LONGEST_RUN and extents[-1] > 1 else 1
    slack = tile_pixels * pixel_bytes
    phase_pitch = staging.columns * pixel_bytes + slack
    source, result = staging.input_window(), staging.output_window("scatter", phase_pitch)
    packer, grid = weights.make_packer(problem), Grid(positions.sizes, extents)

    rows = ceil_div(staging.columns * pixel_bytes, staging.pitches[-2])
    products = (
        rows
        * ceil_div(extents[-1], tile_pixels)
        * (0.6 * tile_pixels * geometry.taps + 20 * positions.phases)
    )
    is_scattered = (
        geometry.transposed and geometry.axes[-1].stride > 1 and problem.y.strides[1] != size
    )
    moves = math.prod(extents) * (2.5 * growth + positions.phases * (9 if is_scattered else 3))
    chunk_cycles = products + moves + 3 * lanes * geometry.taps + 300
    most_chunks = max(min(chunks * grid.boxes / (8 * threads), 64), TASK_CYCLES / chunk_cycles)
    channel_block = lanes * even_block(chunks, int(most_chunks))
    tasks = grid.boxes * ceil_div(channels, channel_block)

    scratch = Scratch(min(threads, tasks))
    tables = source.table_bytes + result.table_bytes + packer.table_bytes + 8 * geometry.taps
    job = _Job(
        grid,
        source,
        result,
        staging.taps(),
        packer,
        _tile(dtype, lanes, tile_pixels, run),
        tile_pixels,
        channels,
        channel_block,
        lanes,
        geometry.taps,
        size,
        staging.pitches[-2],
        phase_pitch,
        staging.channel_pitch + slack,
        scratch.per_thread("input block", staging.channel_pitch + slack, dtype),
        scratch.per_thread("sums", positions.phases * phase_pitch + slack, dtype),
        scratch.per_thread("weight panel", 2 * geometry.taps * pixel_bytes, dtype),
        scratch.per_thread("offsets", tables, INDEX),
    )
    if scratch.nbytes > budget or budget <= least_bytes(problem):
        return None
    launch = Launch(
        _convolve_box(),
        job,
        operands=("x", "w", "bias", "y"),
        tasks=tasks,
        scratch=scratch,
        cycles=chunk_cycles * chunks * grid.boxes,
    )
    return single(launch, extents[positions.batch_axis])
