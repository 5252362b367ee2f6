"""The pixel form: vectors across output channels, and the input broadcast from where it lies.

    for tile of positions and block of panels:                      a task
        pack the tile's input, unless it needs no padding and may be read in place
        for panel of output channels, phase, and block of input channels:
            y[position, output channel] += x[position, k] * panel[k, output channel]

A channels-last result is stored from the registers, each phase straight to its own pixels. Any
other passes through a block of sums, and is transposed from there.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convws._core.geometry import Problem, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, helper, kernel
from convws._cpu.jit.structs import Table, local_table, records
from convws._cpu.jit.team import Operands
from convws._cpu.launch import PART_CYCLES, Launch
from convws._cpu.micro import epilogue, gemm
from convws._cpu.micro.epilogue import Finish
from convws._cpu.micro.gemm import STEP_BYTES, Microkernels, Prefetch, Product, Rows
from convws._cpu.micro.lookahead import new_queue, queue_bytes
from convws._cpu.pack import weights
from convws._cpu.pack.blocks import (
    BlockLayout,
    Positions,
    dense_pitches,
    is_channels_last,
    taps_in_place,
    unsplit,
)
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import MAX_AXES, Grid, Split, Tile, blocks, find_tile, list_positions
from convws._cpu.pack.taps import Taps, list_tap_steps
from convws._cpu.pack.window import (
    Window,
    clear,
    copy,
    copy_out,
    corner_inside,
    list_copies,
    look_ahead,
)
from convws._cpu.schedule import (
    Schedule,
    array_cycles,
    busiest,
    is_far,
    result_operands,
    single,
    with_packing,
)
from convws._cpu.scratch import INDEX, PerThread, Scratch, locate, spread

_BLOCK_SHARE, _PANEL_SHARE = 1 / 4, 1 / 4  # of L2; the rest is for the sums and the arrays
_MOST_POSITIONS = 384  # of a tile: enough to hide its tables and the fetch of each panel
_FEW_CHANNELS = 8  # planes that may be read in place: each is a stream for the prefetcher


class _Matrix(NamedTuple):
    """Where A lies: its taps, and the bytes from one position to the next on each axis."""

    taps: Taps
    pitches: Sequence[int]


class _Source(NamedTuple):
    window: Window
    block_bytes: int
    packed: _Matrix
    may_stay: int
    in_place: _Matrix


class _Result(NamedTuple):
    window: Window  # on the sums, `[phase][position][output channel]`
    is_direct: int
    pitches: Sequence[int]  # of C: of y if that is written directly, or else of the sums
    phase_pitch: int


class _Panels(NamedTuple):
    taps: Taps
    per_group: int
    nbytes: int
    is_far: int  # they do not stay in L2, so each product fetches the next one's
    partial: Microkernels  # for the blocks of input channels before the last
    final: Microkernels
    narrow: Microkernels  # likewise, for a group's last panel


class _Buffers(NamedTuple):
    copy_lists: PerThread
    steps: PerThread
    rows: PerThread  # of the partial sums; then for each phase a `_Phase`, and those of A and of C
    block: PerThread
    partial_sums: PerThread
    sums: PerThread
    queue: PerThread


class _PixelJob(NamedTuple):
    grid: Grid
    positions: int  # of a whole tile
    panels: Split  # of all groups
    outputs: int  # channels of a group
    inputs: Split
    item_size: int
    source: _Source
    weights: _Panels
    result: _Result
    buffers: _Buffers


class _Phase(NamedTuple):
    positions: int
    offset: int  # of its first, in y or in the sums


@helper
def _phase_at(job: _PixelJob, tables: int, phase: int) -> tuple[int, int, int]:
    """Return the addresses of a phase's record, and of its tables of the rows of A and of C."""
    record = tables + 8 * job.positions + 16 * (1 + job.positions) * phase
    return record, record + 16, record + 16 + 8 * job.positions


@helper
def _list_phase(
    job: _PixelJob, tile: Tile, a: _Matrix, tables: int, phase: int, extents: Table
) -> None:
    """At the end of an axis, some phases have one position fewer than the others."""
    y, index, offset = job.result.window, phase, 0
    for axis in range(len(y.axes) - 1, -1, -1):
        side = y.axes[axis]
        index, place = divmod(index, len(side.replicas.origins))
        first = tile.starts[axis] * side.scale + side.replicas.origins[place]
        extents[axis] = max(0, min(tile.extents[axis], blocks(side.size - first, side.scale)))
        offset += first * side.stride
    record, a_rows, c_rows = _phase_at(job, tables, phase)
    list_positions(extents, job.result.pitches, c_rows)
    offset = offset if job.result.is_direct else phase * job.result.phase_pitch
    records(_Phase, record)[0] = _Phase(list_positions(extents, a.pitches, a_rows), offset)


@helper
def _multiply_panel(
    job: _PixelJob,
    operands: Operands,
    slot: int,
    panel: int,
    a: _Matrix,
    corner: int,
    c: int,
    queue: int,
) -> None:
    w, inputs, size, width = job.weights, job.inputs, job.item_size, job.weights.final.columns
    group, place = divmod(panel, w.per_group)
    columns = min(width, job.outputs - place * width)
    bias = gemm.from_column_bias(operands.bias, (group * job.outputs + place * width) * size)
    tables = locate(job.buffers.rows, operands, slot)
    steps = locate(job.buffers.steps, operands, slot)
    partial = Rows(locate(job.buffers.partial_sums, operands, slot), tables)
    for phase in range(len(w.taps.per_phase)):
        (record, a_rows, c_rows), taps = _phase_at(job, tables, phase), w.taps.per_phase[phase]
        positions, offset = records(_Phase, record)[0]
        for channel in range(0, inputs.size if positions else 0, inputs.block):
            channels = min(inputs.block, inputs.size - channel)
            is_last = channel + channels == inputs.size
            b = operands.packed + panel * w.nbytes + channel * w.taps.channel_pitch
            nbytes = channels * w.taps.channel_pitch
            product = Product(
                m=positions,
                n=columns,
                k=channels * taps,
                a=Rows(corner + channel * a.taps.channel_pitch, a_rows),
                b=b,
                steps=steps,
                c=Rows(c + offset, c_rows) if is_last else partial,
                start=gemm.from_matrix(partial.address, width * size) if channel else bias,
                finish=Finish(job.result.window.epilogue, operands.residual),
                fetch=Prefetch(
                    is_last * job.result.is_direct, b + nbytes, nbytes * w.is_far, queue
                ),
            )
            gemm.multiply(
                (w.final if columns == width else w.narrow) if is_last else w.partial, product
            )
        steps += STEP_BYTES * inputs.block * taps


@kernel
def _convolve_tile() -> Body:
    def convolve_tile(job: _PixelJob, operands: Operands, index: int, slot: int) -> None:
        x, w, y, buffers = job.source, job.weights, job.result.window, job.buffers
        index, panel_index = divmod(index, blocks(job.panels.size, job.panels.block))
        tile, extents = Tile(local_table(MAX_AXES), local_table(MAX_AXES)), local_table(MAX_AXES)
        find_tile(job.grid, index, tile)
        lists = locate(buffers.copy_lists, operands, slot)
        tables = locate(buffers.rows, operands, slot)
        block, sums = locate(buffers.block, operands, slot), locate(buffers.sums, operands, slot)
        source = list_copies(x.window, tile, lists)
        result = list_copies(y, tile, lists + x.window.table_bytes)

        is_inside, corner = corner_inside(x.window, tile)
        stays, width = is_inside and x.may_stay, w.final.columns
        a = x.in_place if stays else x.packed
        list_tap_steps(a.taps, w.taps, job.inputs.block, locate(buffers.steps, operands, slot))
        if job.inputs.block < job.inputs.size:
            gemm.list_rows(tables, job.positions, width * job.item_size)
        for phase in range(len(w.taps.per_phase)):
            _list_phase(job, tile, a, tables, phase, extents)
        if source.is_padded:
            clear(block, x.block_bytes)

        first = panel_index * job.panels.block
        for panel in range(first, min(first + job.panels.block, job.panels.size)):
            group, place = divmod(panel, w.per_group)
            channel, output = group * job.inputs.size, group * job.outputs + place * width
            outputs = min(width, job.outputs - place * width)
            if not stays and (place == 0 or panel == first):
                copy(x.window, source, operands.x, channel, job.inputs.size, block)
            queue = new_queue(locate(buffers.queue, operands, slot), buffers.queue.pitch)
            if not job.result.is_direct:
                look_ahead(y, result, operands.y, output, outputs, queue)
            if queue and panel == job.panels.size - 1:
                find_tile(job.grid, index + 1, tile)
                look_ahead(
                    x.window,
                    list_copies(x.window, tile, lists),
                    operands.x,
                    0,
                    job.inputs.size,
                    queue,
                )
            start = operands.x + corner + channel * x.window.channel_stride if stays else block
            c = operands.y + output * y.channel_stride if job.result.is_direct else sums
            _multiply_panel(job, operands, slot, panel, a, start, c, queue)
            if not job.result.is_direct:
                copy_out(y, result, operands, output, outputs, sums)

    return convolve_tile


class _Blocking:
    """A size of tile, with the scratch and the time that it takes."""

    def __init__(self, positions: Positions, shape: machine.Shape, most_positions: int) -> None:
        self.positions, self.shape, self.problem = positions, shape, positions.problem
        problem, current = self.problem, machine.current
        geometry, size = problem.geometry, problem.dtype.itemsize
        lanes = current.lanes(problem.dtype)
        self.width = shape.vectors * lanes
        self.panels = geometry.groups * ceil_div(geometry.group_outputs, self.width)
        self.is_direct = problem.y.dtype == problem.dtype and problem.y.strides[1] == size
        is_pixels = is_channels_last(problem.x) and geometry.group_inputs > 1
        extents = positions.tile_of(
            most_positions, 16 if self.is_direct and is_pixels else 8 * lanes
        )
        self.count = math.prod(extents)

        layouts = [unsplit(axis, positions.transposed) for axis in positions.axes]
        axes = [
            plain if plain.elements(extent) <= 1.2 * split.elements(extent) else split
            for plain, split, extent in zip(layouts, positions.smallest(extents), extents)
        ]
        pixel_bytes = geometry.group_inputs * size
        pixel_bytes = pixel_bytes if pixel_bytes < 4 * ALIGNMENT else spread(pixel_bytes)
        self.block = BlockLayout(
            positions, extents, axes, pixel_bytes=pixel_bytes if is_pixels else None
        )
        self.block_bytes = self.block.nbytes * (1 if is_pixels else geometry.group_inputs)
        # Neighbouring taps that lie a few kilobytes apart would evict one another from L1.
        crowds_cache = geometry.taps > positions.phases and problem.x.strides[-1] % 512 == 0
        is_near = not crowds_cache if is_pixels else geometry.group_inputs <= _FEW_CHANNELS
        self.may_stay = problem.x.dtype == problem.dtype and is_near
        self.packs = not self.may_stay or any(
            axis.replicas.origins[0] < 0
            or axis.replicas.origins[0] + axis.replicas.length(count) > side.size
            for axis, side, count in zip(layouts, positions.axes, positions.sizes)
        )

        # A block of the panel stays in L2 while the positions stream past.
        most_channels = _PANEL_SHARE * current.l2_bytes // (geometry.taps * self.width * size)
        self.channels = even_block(geometry.group_inputs, int(most_channels))
        self.phase_pitch = self.count * self.width * size
        self._sizes = (
            self.block.list_bytes(),
            STEP_BYTES * self.channels * geometry.taps,
            8 * self.count + 16 * (1 + self.count) * positions.phases,
            self.block_bytes,
            self.phase_pitch * (self.channels < geometry.group_inputs),
            sum_bytes := self.phase_pitch * positions.phases * (not self.is_direct),
            queue_bytes((self.block_bytes + sum_bytes) * is_far(problem)),
        )
        self.thread_bytes = sum(round_up(nbytes, ALIGNMENT) for nbytes in self._sizes)

    def cycles(self, panel_block: int) -> float:
        """Estimate the whole problem on one thread."""
        positions, geometry, current = self.positions, self.problem.geometry, machine.current
        tiles, panel_blocks = self.block.grid.tiles, ceil_div(self.panels, panel_block)
        passes = ceil_div(geometry.group_inputs, self.channels) * positions.phases
        depth = geometry.group_inputs * geometry.taps / passes
        m = ceil_div(math.prod(positions.sizes), tiles)
        vectors = (
            ceil_div(geometry.group_outputs, current.lanes(self.problem.dtype)) * geometry.groups
        )
        tile = (
            passes
            * vectors
            / self.shape.vectors
            * gemm.product_cycles(self.shape, m, self.shape.vectors, depth)
        )
        packings = max(panel_blocks, geometry.groups)
        tile += packings * self.packs * self.block.load_cycles(geometry.group_inputs)
        if not self.is_direct:
            columns = min(self.width, geometry.group_outputs)
            tile += self.panels * positions.store_cycles(
                self.block.extents, columns, is_pixels=True
            )
        tables = self.channels * geometry.taps + self.count * positions.phases / 2
        tile += panel_blocks * (current.costs.task + current.costs.element * tables)
        far = current.far_bytes(weights.packed_bytes(self.problem, self.width))
        tile += current.costs.weight_byte * far
        return tiles * tile + array_cycles(self.problem, packings / geometry.groups)

    def launch(self, panel_block: int, threads: int) -> Schedule:
        problem, positions, block = self.problem, self.positions, self.block
        geometry, dtype, size = problem.geometry, problem.dtype, problem.dtype.itemsize
        tasks = block.grid.tiles * ceil_div(self.panels, panel_block)
        scratch = Scratch(min(threads, tasks))
        sum_pitches = dense_pitches(block.extents, self.width * size)
        names = (
            "copy lists",
            "steps",
            "row offsets",
            "input block",
            "partial sums",
            "sums",
            "lookahead",
        )
        buffers = _Buffers(
            *map(scratch.per_thread, names, self._sizes, [INDEX] * 3 + [dtype] * 3 + [INDEX])
        )

        x = block.input_window()
        y = positions.output_window(
            Action.STORE, block.extents, sum_pitches, self.phase_pitch, is_pixels=True
        )
        activation = epilogue.variant(problem.epilogue) if self.is_direct else None
        final = gemm.microkernels(dtype, self.shape, activation)
        rest = ceil_div(
            (geometry.group_outputs - 1) % self.width + 1, self.width // self.shape.vectors
        )
        nbytes = weights.packed_bytes(problem, self.width)
        job = _PixelJob(
            grid=block.grid,
            positions=self.count,
            panels=Split(self.panels, panel_block),
            outputs=geometry.group_outputs,
            inputs=Split(geometry.group_inputs, self.channels),
            item_size=size,
            source=_Source(
                window=x,
                block_bytes=self.block_bytes,
                packed=_Matrix(block.taps(), tuple(a.pitch * a.replicas.spacing for a in x.axes)),
                may_stay=self.may_stay,
                in_place=_Matrix(
                    taps_in_place(positions), tuple(a.stride * a.scale for a in x.axes)
                ),
            ),
            weights=_Panels(
                taps=weights.packed_taps(problem, self.width * size),
                per_group=self.panels // geometry.groups,
                nbytes=nbytes // self.panels,
                is_far=nbytes > machine.current.l2_bytes / 2 or block.grid.tiles <= 2 * threads,
                partial=gemm.microkernels(dtype, self.shape)
                if self.channels < geometry.group_inputs
                else final,
                final=final,
                narrow=gemm.microkernels(dtype, gemm.tallest(rest), activation),
            ),
            result=_Result(
                window=y,
                is_direct=self.is_direct,
                pitches=tuple(a.stride * a.scale for a in y.axes)
                if self.is_direct
                else sum_pitches,
                phase_pitch=self.phase_pitch,
            ),
            buffers=buffers,
        )
        operands, cycles = ("x", "packed", *result_operands(problem)), self.cycles(panel_block)
        run = Launch(
            _convolve_tile(), job, operands=operands, tasks=tasks, scratch=scratch, cycles=cycles
        )
        return single(run, block.extents[positions.batch_axis])


def _options(
    positions: Positions, shape: machine.Shape, budget: float, threads: int
) -> Iterator[tuple[float, _Blocking, int, int]]:
    """Yield the time, blocking, panels of a task and threads, for ever smaller tiles."""
    geometry, size = positions.problem.geometry, positions.problem.dtype.itemsize
    replicas = math.prod(len(axis.replicas.origins) for axis in positions.compact)
    block_bytes = _BLOCK_SHARE * machine.current.l2_bytes  # the input stays in L2 for every panel
    most = int(
        min(
            max(block_bytes / (geometry.group_inputs * size * replicas), 16 * shape.rows),
            _MOST_POSITIONS,
        )
    )
    while most:
        blocking = _Blocking(positions, shape, most)
        fitting, panel_block = int(min(threads, budget / blocking.thread_bytes)), blocking.panels
        while fitting:
            tasks = blocking.block.grid.tiles * ceil_div(blocking.panels, panel_block)
            cycles = blocking.cycles(panel_block)
            is_short = cycles / tasks < PART_CYCLES / 2
            if is_short or panel_block == 1:
                yield busiest(cycles, tasks, fitting), blocking, panel_block, fitting
            if panel_block == 1 or (is_short and tasks >= 16 * fitting):
                break
            panel_block = ceil_div(panel_block, 2)
        if fitting == threads and blocking.block.grid.tiles >= 16 * threads and is_short:
            return
        most = blocking.count // 2 * (blocking.count > shape.rows)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule | None:
    """Return None where few lanes would be used, or the panels and a small tile do not fit."""
    geometry, lanes = problem.geometry, machine.current.lanes(problem.dtype)
    if problem.fold or 4 * geometry.group_outputs < lanes:
        return None
    shape = gemm.panel_shape(problem.dtype, geometry.group_outputs)
    nbytes = weights.packed_bytes(problem, shape.vectors * lanes)
    is_kept = problem.keeps(nbytes)
    if (left := budget if is_kept else budget - round_up(nbytes, ALIGNMENT)) <= 0:
        return None
    options = _options(Positions(problem), shape, left, threads)
    best = min(options, key=lambda option: option[0], default=None)
    packing = weights.packing(problem, left, threads, shape.vectors * lanes)
    if best is None or packing.schedule.nbytes > left:
        return None
    _, blocking, panel_block, fitting = best
    return with_packing(packing, blocking.launch(panel_block, fitting), is_kept)
