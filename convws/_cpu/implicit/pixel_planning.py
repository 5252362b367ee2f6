"""Cutting the pixel form into tiles and panels that suit the caches, the budget and the threads."""

import functools
import math
import operator
from collections.abc import Iterator

from convws._core.geometry import Geometry, Problem, Shape, ceil_div, even_block
from convws._core.plan import ALIGNMENT
from convws._cpu import machine, panel_tasks
from convws._cpu.implicit.pixel import (
    CELL_BYTES,
    InputLayout,
    PixelBuffers,
    PixelInput,
    PixelJob,
    PixelOutput,
    convolve_tile,
)
from convws._cpu.implicit.pixel_products import Broadcasts, Products
from convws._cpu.implicit.segments import choose_cells, live_share
from convws._cpu.launch import Launch
from convws._cpu.micro.gemm import STEP_BYTES
from convws._cpu.micro.lookahead import queue_bytes
from convws._cpu.operands import conv_operands, result_operands
from convws._cpu.pack.blocks import (
    BlockLayout,
    Positions,
    has_native_pixels,
    is_channels_last,
    taps_in_place,
    tile_strides,
    unsplit,
)
from convws._cpu.pack.copies import Action
from convws._cpu.schedule import (
    Schedule,
    array_cycles,
    beside_packed,
    single,
    with_packing,
)
from convws._cpu.scratch import INDEX, Scratch, aligned_total, spread

_BLOCK_SHARE, _NEAR_SHARE = 1 / 4, 1 / 2  # shares of L2
# A tile has enough positions to amortise each panel's fetch. Thin ones need more, for its tables.
_POSITIONS, _MOST_POSITIONS, _TILE_PRODUCTS = 384, 3072, 2**19
# A cell's product leaves this share of a microkernel's rows unused, and takes a while to set up.
_SPARE_ROWS, _CELL_CYCLES = 0.6, 400
_DEEP_VECTORS = 4  # this many vectors of input channels are worth transposing into pixels
_SHARED_SPACING, _L1_SHARE = 512, 0.75  # pixels closer together spread over enough sets
# Below this share of live products, try tiles with samples for so many microkernels' heights.
_MOST_LIVE, _CELL_BANDS = 0.6, 4
_MOST_GROWTH = 1.2  # the factor by which an axis may grow, if copied with what its stride skips
_SCALAR_GROWTH = 1.5  # the same, for short rows that would be transposed an element at a time
_MOST_ROWS = 8  # of a microkernel
_FEW_CHANNELS = 8  # planes that may be read in place: each is a stream for the prefetcher


def _is_crowded(positions: Positions) -> bool:
    """Whether the pixels under a microkernel's taps overflow the few sets of L1 that they share."""
    geometry, last = positions.problem.geometry, positions.axes[-1]
    spacing = math.gcd(positions.problem.x.strides[-1], machine.WAY_BYTES)
    if geometry.taps <= positions.phases or spacing < _SHARED_SPACING:
        return False
    step = 1 if geometry.transposed else last.stride
    row = min(_MOST_ROWS * last.kernel, (_MOST_ROWS - 1) * step + last.span)
    return row * geometry.taps / last.kernel * spacing > _L1_SHARE * machine.current.l1_bytes


class InputBlock:
    """Some channels of a tile's input, as pixels if the array has them or if `wants_pixels`."""

    def __init__(
        self, positions: Positions, extents: Shape, channels: int, wants_pixels: bool = False
    ) -> None:
        problem, self.channels = positions.problem, channels
        has_pixels = is_channels_last(problem.x) and problem.geometry.group_inputs > 1
        is_pixels = has_pixels or wants_pixels
        layouts = [unsplit(axis, positions.transposed) for axis in positions.axes]
        growths = [_MOST_GROWTH] * len(layouts)
        is_short = positions.sizes[-1] < machine.current.lanes(problem.dtype)
        if is_pixels != has_pixels and positions.axes[-1].stride > 2 and is_short:
            growths[-1] = _SCALAR_GROWTH
        axes = [
            plain if plain.elements(extent) <= growth * split.elements(extent) else split
            for plain, split, extent, growth in zip(
                layouts, positions.smallest(extents), extents, growths
            )
        ]
        pixel_bytes = channels * problem.dtype.itemsize
        pixel_bytes = pixel_bytes if pixel_bytes < 4 * ALIGNMENT else spread(pixel_bytes)
        self.layout = BlockLayout(
            positions, extents, axes, pixel_bytes=pixel_bytes if is_pixels else None
        )
        self.nbytes = self.layout.nbytes * (1 if is_pixels else channels)
        is_near = (
            has_pixels and not _is_crowded(positions) if is_pixels else channels <= _FEW_CHANNELS
        )
        self.allows_in_place = problem.x.dtype == problem.dtype and is_near
        self.is_padded = any(map(positions.meets_padding, range(len(extents))))

    def cycles(self, reads_padding: bool = True) -> float:
        is_packed = (self.is_padded and reads_padding) or not self.allows_in_place
        return self.layout.load_cycles(self.channels) if is_packed else 0

    def source(self) -> PixelInput:
        window, in_place = self.layout.input_window(), taps_in_place(self.layout.positions)
        pitches = tuple(a.pitch * a.replicas.spacing for a in window.axes)
        return PixelInput(
            window=window,
            block_bytes=self.nbytes,
            plane_bytes=self.layout.nbytes,
            packed=InputLayout(self.layout.taps(), pitches),
            allows_in_place=self.allows_in_place,
            in_place=InputLayout(in_place, tuple(a.stride * a.scale for a in window.axes)),
        )


def _are_near(products: Products) -> bool:
    """Whether the weights stay in L2 from one tile to the next."""
    return products.nbytes <= _NEAR_SHARE * machine.current.l2_bytes


class _PixelBlocking:
    """A size of tile, with the scratch and the time that it takes."""

    def __init__(self, products: Products, most_positions: int, samples: int = 1) -> None:
        self.products, self.positions = products, products.positions
        self.problem = problem = (positions := products.positions).problem
        geometry, size, current = problem.geometry, problem.dtype.itemsize, machine.current
        lanes, steps = current.lanes(problem.dtype), products.inputs.block * geometry.taps
        self.width, self.is_direct = products.width, products.is_direct
        self.panels = geometry.groups * ceil_div(geometry.group_outputs, self.width)
        long_row = 16 if self.is_direct and is_channels_last(problem.x) else 8 * lanes
        self.extents = positions.tile_of(most_positions, long_row, room=samples)
        # From a planar block, each step would take a few elements of yet another cache line.
        wants_pixels = products.reads_pixels or geometry.group_inputs >= _DEEP_VECTORS * lanes
        self.block = InputBlock(positions, self.extents, geometry.group_inputs, wants_pixels)
        if products.reads_pixels:  # it runs along them, so it does not mind if they share sets
            self.block.allows_in_place = has_native_pixels(problem, problem.x)
        self.count, self.tiles = math.prod(self.extents), self.block.layout.grid.tiles
        tile_bytes = positions.phases * self.count * self.width * size
        sum_bytes = 0 if self.is_direct else tile_bytes
        cycles = products.cycles(m := ceil_div(math.prod(positions.sizes), self.tiles))
        packing = geometry.groups * (self.block.cycles() - self.block.cycles(False))
        waste = _SPARE_ROWS * products.rows + _CELL_CYCLES * m * products.calls / cycles
        self.cells = choose_cells(positions, self.extents, waste, packing / cycles)
        self._run_bytes = self._input_run() if products.fetches_run else 0
        has_queue = products.has_queue and not self._run_bytes
        self._sizes = {
            "copy lists": self.block.layout.list_bytes(),
            "steps": STEP_BYTES * steps,
            "cells": CELL_BYTES * min(self.cells.number, self.count * positions.phases),
            "row offsets": 24 * self.count * positions.phases,
            "lookahead": queue_bytes(self.block.nbytes + sum_bytes) if has_queue else 0,
            "input block": self.block.nbytes,
            "partial sums": tile_bytes if products.inputs.blocks > 1 else 0,
            "sums": sum_bytes,
        }
        self.thread_bytes = aligned_total(self._sizes.values())

        far = current.far_bytes(products.nbytes)
        self._tile_cycles = cycles * self.cells.share + current.costs.weight_byte * far
        if not self.is_direct:
            columns = min(self.width, geometry.group_outputs)
            self._tile_cycles += self.panels * positions.pixel_cycles(self.extents, columns)
        tables = steps + self.count * positions.phases / 2
        self._task_cycles = current.costs.task + current.costs.element * tables
        self._packing_cycles = self.block.cycles(self.cells.reads_padding)

    def _input_run(self) -> int:
        """Return the bytes of a tile's input, if it is one run and the weights are near.

        A run costs the microkernel less than a queue of its lines.
        """
        problem, layout = self.problem, self.block.layout
        if not (is_channels_last(problem.x) and _are_near(self.products)):
            return 0
        axes, transposed = self.positions.axes, self.positions.transposed
        reaches = (unsplit(a, transposed).elements(n) for a, n in zip(axes, self.extents))
        lengths = [min(reach, axis.size) for reach, axis in zip(reaches, axes)]
        pixel_bytes = problem.geometry.in_channels * problem.x.dtype.itemsize
        run = pixel_bytes + sum((n - 1) * s for n, s in zip(lengths, tile_strides(problem.x)))
        used = pixel_bytes * min(math.prod(lengths), layout.nbytes // layout.pitches[-1])
        return run if 0 < run <= 1.2 * used else 0

    def cycles(self, panel_block: int) -> float:
        tasks, groups = ceil_div(self.panels, panel_block), self.problem.geometry.groups
        packing = max(tasks, groups) * self._packing_cycles
        tile = self._tile_cycles + tasks * self._task_cycles + packing
        return self.tiles * tile + array_cycles(self.problem, max(tasks / groups, 1))

    def largest_share(self, panel_block: int) -> float:
        outputs = min(panel_block * self.width / self.problem.geometry.out_channels, 1)
        return outputs * self.count / math.prod(self.positions.sizes)

    def _result(self) -> PixelOutput:
        positions, pixel_bytes = self.positions, self.width * self.problem.dtype.itemsize
        window = positions.pixel_window(Action.STORE, self.extents, pixel_bytes)
        block_pitches = tuple(a.pitch for a in window.axes)
        strides = tile_strides(self.problem.y) if self.is_direct else block_pitches
        pitches = tuple(map(operator.mul, strides, (phases.step for phases in positions.outputs)))
        return PixelOutput(window, self.is_direct, self.products.fetches_result, strides, pitches)

    def launch(self, panel_block: int, threads: int) -> Schedule:
        problem, tasks = self.problem, self.tiles * ceil_div(self.panels, panel_block)
        scratch, dtypes = Scratch(min(threads, tasks)), [INDEX] * 5 + [problem.dtype] * 3
        buffers = PixelBuffers(*map(scratch.per_thread, self._sizes, self._sizes.values(), dtypes))
        job = PixelJob(
            grid=self.block.layout.grid,
            rows=self.count * self.positions.phases,
            segments=self.cells.axes,
            batch_axis=self.positions.batch_axis,
            cells=self.cells.number,
            reads_padding=self.cells.reads_padding,
            panels=self.block.layout.split_channels(self.panels, panel_block),
            outputs=problem.geometry.group_outputs,
            channels=problem.geometry.group_inputs,
            inputs=self.products.inputs,
            item_size=problem.dtype.itemsize,
            source=self.block.source()._replace(run_bytes=self._run_bytes),
            weights=self.products.panels(not _are_near(self.products) or self.tiles <= 2 * threads),
            result=self._result(),
            buffers=buffers,
        )
        operands, cycles = ("x", "packed", *result_operands(problem)), self.cycles(panel_block)
        run = Launch(convolve_tile(), job, conv_operands(*operands), tasks, scratch, cycles)
        return single(run, self.extents[self.positions.batch_axis])


def _options(
    products: Products, budget: float, threads: int, samples: int
) -> Iterator[panel_tasks.Option]:
    positions, problem, current = products.positions, products.positions.problem, machine.current
    replicas = math.prod(len(axis.replicas.origins) for axis in positions.compact)
    geometry, panel_bytes = problem.geometry, products.width * problem.dtype.itemsize
    sums = 0 if products.is_direct else positions.phases * panel_bytes
    channels = geometry.in_channels if products.fetches_run else geometry.group_inputs
    position_bytes = max(channels * problem.dtype.itemsize * replicas, sums)
    room = _BLOCK_SHARE * current.l2_bytes / position_bytes
    fmas = geometry.group_inputs * geometry.taps * panel_bytes / current.vector_bytes
    touched = 2 * (position_bytes + positions.phases * panel_bytes)  # each comes and goes
    thin = min(_TILE_PRODUCTS / max(fmas, 1), current.l2_bytes / 2 / touched)
    wanted = max(_POSITIONS, min(thin, math.prod(positions.sizes) / (8 * threads), _MOST_POSITIONS))
    most = int(min(max(room, 16 * products.rows), wanted))
    tile_of = functools.partial(_PixelBlocking, products, samples=samples)
    return panel_tasks.options(tile_of, most, products.rows, budget, threads)


def _sample_counts(geometry: Geometry, rows: int) -> tuple[int, ...]:
    """Where much of the work is on padding, a tile of many samples has cells of enough rows."""
    if geometry.transposed or geometry.batch < rows - 1:
        return (1,)
    is_padded = math.prod(map(live_share, geometry.axes)) < _MOST_LIVE
    return (1, even_block(geometry.batch, _CELL_BANDS * rows)) if is_padded else (1,)


def least(products: Products) -> Schedule:
    """Return the launch that takes one position at a time."""
    blocking = _PixelBlocking(products, 1)
    return blocking.launch(blocking.panels, 1)


def with_products(products: Products, budget: float, threads: int) -> Schedule | None:
    """Return None where the panels and a small tile do not fit."""
    problem = products.positions.problem
    if not (left := beside_packed(problem, products.nbytes, budget)):
        return None
    options = (
        option
        for samples in _sample_counts(problem.geometry, products.rows)
        for option in _options(products, left, threads, samples)
    )
    best, packing = panel_tasks.fastest(options), products.packing(left, threads)
    if best is None or packing.schedule.nbytes > left:
        return None
    return with_packing(packing, best.launch(), problem.keeps(products.nbytes))


def schedule(problem: Problem, budget: float, threads: int) -> Schedule | None:
    """Return None also where few lanes would be used."""
    geometry, lanes = problem.geometry, machine.current.lanes(problem.dtype)
    leaves_holes = geometry.has_gaps and not has_native_pixels(problem, problem.y)
    # The planar form deals each row into its stride's phases; many cost more than idle lanes.
    is_dealt = geometry.axes[-1].stride > 2 and geometry.groups == 1 and not geometry.transposed
    if problem.fold or leaves_holes or (4 * geometry.group_outputs < lanes and not is_dealt):
        return None
    return with_products(Broadcasts(Positions(problem)), budget, threads)
