"""Cutting the depthwise form into tiles and blocks of channels that suit the caches and threads."""

import math
from collections.abc import Iterable

from convws._core.geometry import Layout, Problem, Shape, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.implicit.depthwise import DepthwiseJob, PixelArray, convolve_tile
from convws._cpu.implicit.depthwise_runs import microkernel_cycles, row_lag, tap_run, with_taps_last
from convws._cpu.launch import TASK_CYCLES, Launch
from convws._cpu.micro import depthwise, epilogue
from convws._cpu.micro.depthwise import ComingRows, Patch, TapRun
from convws._cpu.micro.gemm import STEP_BYTES
from convws._cpu.operands import conv_operands, result_operands
from convws._cpu.pack import weights
from convws._cpu.pack.blocks import (
    BlockLayout,
    Positions,
    has_native_pixels,
    is_channels_last,
    tile_strides,
    unsplit,
)
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import Split, TaskGrid
from convws._cpu.schedule import Schedule, array_cycles, beside_packed, is_far, single, with_packing
from convws._cpu.scratch import INDEX, Scratch, spread

_MOST_TAPS = 1024
# An input that meets more taps repays a copy, which is aligned and stays in L1, unless its map is
# so small that it stays there anyway.
_MOST_REUSE, _SMALL_MAP = 30, 256
_FEW_TAPS = 9  # such a kernel waits for its loads more than for its arithmetic
_PAIRED_LOADS = 18  # taps times the stride, from which pairs of vectors pay
_COPY_SHARE = 0.5  # of a whole block's copy, since padding is left out and short rows are joined
_ROW_LEAD, _SIGNAL_LEAD = 2048, 8192  # the least distance of a prefetch, in bytes
_LEAST_VECTORS = 512  # vectors in a task: enough to amortise building its tables
_LEAST_PIXELS = 16
_MOST_PIXELS = 1024  # pixels in a tile that is read in place, so their addresses stay in L1
_MOST_TASK_PIXELS = 4096  # over the samples that share such a table
_ROWS_SHARE = 1 / 4  # of L2
_ROW_CYCLES = 30  # to start a microkernel on a row
_ROW_UNIT = 8  # a row that is cut fills whole microkernels of this width


def _covers(problem: Problem) -> bool:
    geometry, lanes = problem.geometry, machine.current.lanes(problem.dtype)
    group, widest = geometry.group_inputs, 1 if geometry.transposed else lanes // 2
    is_narrow = group == geometry.group_outputs <= widest and group in depthwise.RUNS
    return (
        is_narrow
        and 2 * geometry.in_channels >= lanes
        and geometry.taps <= _MOST_TAPS
        and not problem.fold
    )


def _reuse(problem: Problem) -> float:
    """Return the taps that meet each input."""
    return problem.geometry.taps / math.prod(axis.stride for axis in problem.geometry.axes)


def _lanes(problem: Problem) -> int:
    """Return the lanes: half as many, if short pixels then stay in place for little more work."""
    geometry, dtype, current = problem.geometry, problem.dtype, machine.current
    lanes, half = current.lanes(dtype), current.narrowed(dtype, 1).lanes(dtype)
    is_plain = geometry.group_inputs == 1 and problem.epilogue is None
    has_pixels = all(a.dtype == dtype and is_channels_last(a) for a in (problem.x, problem.y))
    most = lanes - 1 if _reuse(problem) <= _FEW_TAPS else half
    return half if is_plain and has_pixels and half <= geometry.in_channels <= most else lanes


def _is_crowded(problem: Problem) -> bool:
    """Whether a microkernel's pixels, two or three to a tap, evict one another from L1.

    Pixels a power of two apart share a few sets.
    """
    geometry, spacing = problem.geometry, math.gcd(problem.x.strides[-1], machine.WAY_BYTES)
    return 2 * geometry.taps * spacing > machine.current.l1_bytes and not geometry.transposed


def _widest_row(problem: Problem) -> int:
    """Return the positions whose rows of x stay in L2 from their prefetch to their last use."""
    *outer, last = problem.geometry.axes
    if not outer or problem.geometry.transposed or not is_far(problem):
        return last.output
    pixels = (outer[-1].span + outer[-1].stride) * last.stride
    nbytes = pixels * problem.geometry.in_channels * problem.dtype.itemsize
    most = max(_ROWS_SHARE * machine.current.l2_bytes / nbytes, _LEAST_PIXELS)
    return round_up(even_block(last.output, int(most)), _ROW_UNIT)


def _copied_block(block: BlockLayout, pixel_bytes: int) -> tuple[BlockLayout, int]:
    """Return the layout to copy by, and how many stride phases of a row it takes at once.

    The table of addresses separates them at no cost, where a copy would shuffle them.
    """
    positions, (*outer, own) = block.positions, block.axes
    last, is_ascending = positions.axes[-1], positions.problem.x.strides[-1] > 0
    is_plain = not positions.transposed and last.dilation == 1 and last.mode == "zeros"
    has_all_phases = own == positions.compact[-1] and len(own.replicas.origins) == last.stride > 1
    if not (is_plain and has_all_phases and is_ascending):
        return block, 1
    axes = [*outer, unsplit(last, False)]
    return BlockLayout(positions, block.extents, axes, pixel_bytes=pixel_bytes), last.stride


class _DepthwiseBlocking:
    """A problem's tiles, microkernel and blocks of channels."""

    def __init__(self, problem: Problem, budget: float, threads: int, takes_maximum: bool) -> None:
        self.takes_maximum = takes_maximum
        self.problem, self.positions = problem, Positions(problem)
        geometry, size, current = problem.geometry, problem.dtype.itemsize, machine.current
        self.lanes = lanes = current.lanes(problem.dtype) if takes_maximum else _lanes(problem)
        self.vectors, group = ceil_div(geometry.in_channels, lanes), geometry.group_inputs
        fills_vector = geometry.in_channels >= lanes
        x_in_place, y_in_place = (
            has_native_pixels(problem, array) and fills_vector for array in (problem.x, problem.y)
        )
        run = tap_run(problem, geometry.axes[-1].output)
        y_in_place &= depthwise.fuses(run, group, epilogue.variant(problem.epilogue))
        is_reused = _reuse(problem) > _MOST_REUSE and geometry.positions > _SMALL_MAP
        has_room = budget / threads >= 4 * current.l1_bytes
        is_crowded = x_in_place and y_in_place and has_room and _is_crowded(problem)
        x_in_place &= not (is_crowded or is_reused)
        self.x_in_place, self.y_in_place = x_in_place, y_in_place
        part_bytes = ALIGNMENT * (4 if geometry.taps <= _FEW_TAPS else 2)
        is_wide = is_crowded and 4 * geometry.taps * part_bytes <= current.l1_bytes
        self.pixel_bytes = part_bytes if is_wide else lanes * size

        self.block = self._choose_block(run, budget / threads, threads)
        self.copied, self.copied_phases = _copied_block(self.block, self.pixel_bytes)
        self.run = tap_run(problem, self.block.extents[-1])
        self.patch = min(depthwise.patches(self.run, group), key=self._patches_cycles)
        self.grid, self.samples = self._share_samples(threads)
        self.tiles = self.grid.tiles * self.samples.blocks
        self._vector_cycles = self._tile_cycles() * self.samples.block
        if self._is_paired():
            self.patch, self.lanes = depthwise.paired_patches()[self.run], 2 * lanes
            self.vectors = ceil_div(geometry.in_channels, self.lanes)
            self._vector_cycles *= 2

        wanted_tasks = (2 if x_in_place or is_wide else 8) * threads
        even = self.vectors * self.tiles / wanted_tasks
        most_vectors = max(even, TASK_CYCLES / self._vector_cycles)
        channels = self.lanes * even_block(self.vectors, int(min(most_vectors, 64)))
        self.channels = round_up(channels, self.pixel_bytes // size)

    def _choose_block(self, run: TapRun, share: float, threads: int) -> BlockLayout:
        positions, pixel_bytes, current = self.positions, self.pixel_bytes, machine.current
        replicas = math.prod(len(axis.replicas.origins) for axis in positions.compact)
        growth, total = max(positions.phases, replicas), math.prod(positions.sizes)
        limits = list(positions.sizes)
        if self.x_in_place and self.y_in_place:
            most = min(_MOST_PIXELS, share / (64 * growth), self._task_pixels(threads))
            limits[-1], limits[positions.batch_axis] = _widest_row(self.problem), 1
        else:
            # Whole planes stream from memory much faster than strips do, so one may fill L2.
            # Several samples only share their tables, and stay in L1 with their sums.
            most = min(current.l2_bytes, share) / 4 / (pixel_bytes * growth)
            most = min(most, total * self.vectors / threads)
            sample_bytes = total / limits[positions.batch_axis] * pixel_bytes * growth
            limits[positions.batch_axis] = max(1, int(current.l1_bytes / 2 / sample_bytes))
        geometry, most = self.problem.geometry, int(most)
        rows = max(patch.rows for patch in depthwise.patches(run, geometry.group_inputs))
        rows = rows if row_lag(self.problem) < geometry.taps else 1  # a tile holds whole patches
        while True:  # a large kernel's halo can be most of a block
            extents = positions.tile_of(max(most, _LEAST_PIXELS), 16 * self.lanes, limits)
            if most > _LEAST_PIXELS:
                extents = min(round_up(extents[0], rows), positions.sizes[0]), *extents[1:]
            axes = positions.smallest(extents)
            block = BlockLayout(positions, extents, axes, pixel_bytes=pixel_bytes)
            if self.x_in_place or block.nbytes <= share / 2 or most <= _LEAST_PIXELS:
                return block
            most //= 2

    def _task_pixels(self, threads: int) -> float:
        """Whole pixels stream best, so arrays in place are shared out by rows first."""
        total = math.prod(self.positions.sizes)
        return max(total / (4 * threads), min(total / threads, _LEAST_VECTORS / self.vectors))

    def _share_samples(self, threads: int) -> tuple[TaskGrid, Split]:
        """In place, a task reuses its tables for several samples, if a tile holds all of one."""
        grid, batch = self.block.grid, self.problem.geometry.batch
        if not (self.x_in_place and self.y_in_place):
            return grid, Split(1, 1)
        sizes = tuple(1 if a == self.positions.batch_axis else n for a, n in enumerate(grid.sizes))
        pixels = min(self._task_pixels(threads), _MOST_TASK_PIXELS) if sizes == grid.extents else 0
        most = max(1, int(pixels) // math.prod(sizes))
        return grid._replace(sizes=sizes), Split(batch, even_block(batch, most))

    def _is_paired(self) -> bool:
        """Pairs of vectors pay where long rows are read in place, with many loads to an output."""
        problem, channels = self.problem, self.problem.geometry.in_channels
        is_plain = problem.geometry.group_inputs == 1 and not self.takes_maximum
        return (
            is_plain
            and self.x_in_place
            and self.y_in_place
            and self.run in depthwise.paired_patches()
            and (self.patch.rows == 1 or len(problem.geometry.axes) > 2)
            and problem.geometry.taps * self.run.stride >= _PAIRED_LOADS
            and self.block.extents[-1] >= _LEAST_PIXELS
            and channels >= 2 * self.lanes
            and self.vectors % 2 == 0
            and epilogue.variant(problem.epilogue) in epilogue.USUAL
        )

    def _patches_cycles(self, patch: Patch) -> float:
        first, *middle, last = self.block.extents
        calls = ceil_div(first, patch.rows) * math.prod(middle) * ceil_div(last, patch.width)
        return calls * microkernel_cycles(self.positions, patch, self.run)

    def _tile_cycles(self) -> float:
        """Estimate one vector of channels."""
        extents, sweep = self.block.extents, self.pixel_bytes // self.problem.dtype.itemsize
        rows = math.prod(extents[:-1])
        cycles = self._patches_cycles(self.patch)
        if not (self.x_in_place and self.y_in_place):
            copying = 0 if self.x_in_place else _COPY_SHARE * self.copied.load_cycles(sweep)
            cycles += (rows * _ROW_CYCLES + copying) * self.lanes / sweep
        if not self.y_in_place:
            cycles += self.positions.store_cycles(extents, self.lanes, is_pixels=True)
        return cycles

    def _coming_rows(self) -> tuple[ComingRows, ComingRows]:
        """Return those of x and of y: what the next patch adds.

        A microkernel visits a few pixels at a stride, which the hardware follows badly.
        """
        problem, outer = self.problem, self.problem.geometry.axes[:-1]
        is_linear = self.x_in_place and self.channels >= problem.geometry.in_channels
        if problem.geometry.transposed or not (is_linear and is_far(problem)):
            return ComingRows(), ComingRows()

        def coming(array: Layout, rows: Iterable[int], strides: Shape) -> ComingRows:
            pixels, pitch = self.patch.width * strides[-1], tile_strides(array)[0] * strides[0]
            lead = max(pixels * array.strides[-1], _ROW_LEAD if outer else _SIGNAL_LEAD)
            offsets = (lead + row + i * pitch for row in rows for i in range(self.patch.rows))
            return ComingRows(tuple(offsets), pixels * self.lanes * problem.dtype.itemsize)

        new_rows = min(outer[-1].stride, outer[-1].kernel) if outer else 1
        x_rows = (-row * problem.x.strides[-2] for row in range(new_rows))
        x = coming(problem.x, x_rows, tuple(axis.stride for axis in self.positions.axes))
        return x, coming(problem.y, (0,), (1,)) if self.y_in_place else ComingRows()

    def launch(self, threads: int) -> Launch:
        problem, block, pixel_bytes = self.problem, self.block, self.pixel_bytes
        geometry, dtype, size = problem.geometry, problem.dtype, problem.dtype.itemsize
        tasks = self.tiles * ceil_div(geometry.in_channels, self.channels)
        scratch, costs = Scratch(min(threads, tasks)), machine.current.costs
        # A patch may run over, into the next row or into some spare pixels.
        outer_pixels = block.pitches[0] // pixel_bytes
        spare = self.patch.width + -block.extents[0] % self.patch.rows * outer_pixels
        x_pixels, phase_pixels = block.nbytes // pixel_bytes + spare, block.columns + spare
        y_pixels = self.positions.phases * phase_pixels
        block_bytes = self.channels * size if self.x_in_place else x_pixels * pixel_bytes
        sum_bytes = 0 if self.y_in_place else y_pixels * pixel_bytes
        activation = epilogue.variant(problem.epilogue) if self.y_in_place else None
        microkernel = depthwise.microkernel(
            dtype,
            self.lanes,
            self.patch,
            self.run,
            geometry.group_inputs,
            activation,
            self.takes_maximum,
        )
        table_bytes = block.list_bytes() + STEP_BYTES * geometry.taps
        source, (x_coming, y_coming) = block.input_window(), self._coming_rows()
        result = block.output_window(Action.STORE, phase_pixels * pixel_bytes)
        job = DepthwiseJob(
            grid=self.grid,
            tiles=self.grid.tiles,
            samples=self.samples,
            channels=Split(geometry.in_channels, self.channels),
            source=PixelArray(
                window=source,
                copier=source if self.copied is block else self.copied.input_window(),
                phases=self.copied_phases,
                is_in_place=self.x_in_place,
                pixels=x_pixels,
                sample_stride=problem.x.strides[0],
                block=scratch.per_thread("input block", block_bytes, dtype),
                addresses=scratch.per_thread("input addresses", 8 * x_pixels, INDEX),
                coming=x_coming,
            ),
            result=PixelArray(
                window=result,
                copier=result,
                phases=1,
                is_in_place=self.y_in_place,
                pixels=y_pixels,
                sample_stride=problem.y.strides[0],
                block=scratch.per_thread("sums", sum_bytes, dtype),
                addresses=scratch.per_thread("output addresses", 8 * y_pixels, INDEX),
                coming=y_coming,
            ),
            taps=block.taps(),
            kernel_size=geometry.taps,
            weights=weights.packed_taps(problem, _panel_width(problem) * size),
            microkernel=microkernel,
            lanes=self.lanes,
            item_size=size,
            pixel_bytes=pixel_bytes,
            row_pixels=block.pitches[-2] // pixel_bytes,
            outer_pixels=outer_pixels,
            phase_pixels=phase_pixels,
            row_taps=geometry.axes[-1].kernel,
            lag=row_lag(problem),
            skips_rows=not self.takes_maximum,
            tables=scratch.per_thread("offsets", table_bytes, INDEX),
        )
        cycles = self._vector_cycles * self.vectors * self.tiles + array_cycles(problem)
        cycles += tasks * (costs.task + costs.element * (x_pixels + y_pixels) / 2)
        reads = ("x",) if self.takes_maximum else ("x", "packed")
        operands = conv_operands(*reads, *result_operands(problem))
        return Launch(convolve_tile(), job, operands, tasks, scratch, cycles)


def launch(
    problem: Problem, budget: float, threads: int, takes_maximum: bool = False
) -> Schedule | None:
    """Return one launch over a single panel of all the channels, or None if it cannot run."""
    if not _covers(problem):
        return None
    blocking = _DepthwiseBlocking(with_taps_last(problem), budget, threads, takes_maximum)
    run = blocking.launch(threads)
    samples = blocking.block.extents[blocking.positions.batch_axis]
    return single(run, samples) if run.scratch.nbytes <= budget else None


def _panel_width(problem: Problem) -> int:
    """Return the output channels, padded so that the taps fall in different cache sets."""
    size = problem.dtype.itemsize
    return spread(problem.geometry.out_channels * size) // size


def schedule(problem: Problem, budget: float, threads: int) -> Schedule | None:
    if not _covers(problem):
        return None
    panel = weights.as_one_group(problem)
    nbytes = weights.packed_bytes(panel, width := _panel_width(problem))
    if not (left := beside_packed(problem, nbytes, budget)):
        return None
    product, packing = launch(problem, left, threads), weights.packing(panel, left, 1, width)
    if product is None or packing.schedule.nbytes > left:
        return None
    return with_packing(packing, product, problem.keeps(nbytes))
