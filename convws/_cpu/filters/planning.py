"""Grouping a filter's passes into sweeps, and cutting each sweep into tiles.

Passes share a sweep as long as computing their halos twice costs less than another trip through
memory. The first sweep writes the output, and any others work on that in place.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from convws._args.dtypes import FLOAT32, FLOAT64
from convws._core.filters import Pass, Passes, halos_of, modes_of, reaches_of
from convws._core.geometry import Axis, Layout, Shape, ceil_div, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.filters.sums import Sum, sums_of
from convws._cpu.filters.sweep import PATCH_VECTORS, SumJob, SweepJob, sweep
from convws._cpu.launch import PART_CYCLES, Launch, worth_waking
from convws._cpu.ops import elementwise
from convws._cpu.ops.matrices import Dimension, dimensions, merged
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import Split, TaskGrid
from convws._cpu.pack.window import Replicas, list_bytes, make_window, plain_axis, window_axis
from convws._cpu.schedule import Place, Schedule, busiest, in_turn, single
from convws._cpu.scratch import INDEX, Scratch, spread
from convws._tiler.sizing import TileEstimate, count_tiles, ever_smaller

_SHORT_ROW = 16
_LEAST_BYTES = 32 * 1024  # smaller tiles are all overhead
_MOST_PASSES = 4  # in one sweep
_LISTING_CYCLES = 40  # for each element of padding on the last axis
_LEAD_BYTES = 2048  # how far ahead rows are fetched
_ROW_CYCLES = 60  # until the hardware has found the stream of a row of the array


def schedule(
    passes: Passes,
    shape: Shape,
    x: Layout,
    y: Layout,
    is_in_place: bool,
    budget: float,
    threads: int,
) -> Schedule:
    """Return the schedule of real passes, from operand "x" to "y". It may exceed a small budget."""
    if _row_axis(shape, x) != _row_axis(shape, y) and np.can_cast(x.dtype, y.dtype):
        # A sweep would gather its elements one by one; this copy transposes squares of them.
        dtype = FLOAT32 if y.dtype == FLOAT32 else FLOAT64
        copy = elementwise.schedule(shape, [x], (), y, dtype, budget, threads)
        rest = schedule(passes, shape, y, y, True, budget, threads)
        if rest.nbytes <= budget:
            return in_turn(copy.bound(**{"0": "x"}), rest.bound(x="y"))
    # For the passes from each one on: the bytes beyond the budget, the cycles, and the sweeps.
    best: dict[int, tuple[float, float, list[_SweepPlan]]] = {len(passes): (0, 0, [])}
    for first in reversed(range(len(passes))):
        options = []
        for stop in range(first + 1, min(first + _MOST_PASSES, len(passes)) + 1):
            if stop > first + 1 and passes[stop - 1].fills:
                break  # earlier passes would change its padding
            source, overwrites = (y, True) if first else (x, is_in_place)
            one = _SweepPlan(passes[first:stop], shape, source, y, overwrites, budget, threads)
            excess, cycles, later = best[stop]
            options.append((max(excess, one.excess), cycles + one.tile.cost, [one, *later]))
        best[first] = min(options, key=lambda option: option[:2])
    first_sweep, *others = (each.schedule() for each in best[0][2])
    return in_turn(first_sweep, *(each.bound(x="y") for each in others))


def _row_axis(shape: Shape, layout: Layout) -> int:
    long = (axis for axis, size in enumerate(shape) if size >= _SHORT_ROW)
    return min(long, key=lambda axis: abs(layout.strides[axis]) or math.inf, default=0)


def smaller_with_halos(
    sizes: Shape,
    reaches: Shape,
    multiple: Shape,
    estimate: Callable[[Shape], TileEstimate],
    small_bytes: float,
    is_in_place: bool,
) -> Iterator[TileEstimate]:
    """Yield the tiles that a filter may have, until they take `small_bytes`.

    In place, only one filtered axis may be cut: see `cut_axis`.
    """
    floors = [tuple(reach // 2 for reach in reaches)]  # smaller tiles would be nearly all halo
    if is_in_place and any(reaches):
        uncut = [size if reach else 0 for size, reach in zip(sizes, reaches)]
        floors = [(*uncut[:a], reach, *uncut[a + 1 :]) for a, reach in enumerate(reaches) if reach]
    for least in floors:
        for tile in ever_smaller(sizes, estimate, [multiple, (1,) * len(sizes)], least=least):
            yield tile
            if tile.nbytes <= small_bytes:
                break


def cut_axis(sizes: Shape, extents: Shape, reaches: Shape) -> int | None:
    """Return the axis along which the tiles of a filter in place must run in turn.

    Each is written after the next is read, and the first of a circular axis last of all.
    """
    return next((a for a, reach in enumerate(reaches) if reach and extents[a] < sizes[a]), None)


class _SumStep(NamedTuple):
    """A sum, and the blocks that it reads and writes. Block 0 holds the window."""

    of: Pass
    total: Sum
    halos: Shape  # what is left of the halos afterwards
    sources: Shape  # a block for each of its levels
    target: int
    ends_pass: bool


class _SweepBlocks(NamedTuple):
    pitches: Shape
    row_axis: int
    starts: Shape  # each block's start, and then the end of the last
    list_bytes: int


class _SweepPlan:
    """Its axes are the array's, merged and in the order of the output's memory."""

    def __init__(
        self,
        passes: Passes,
        shape: Shape,
        x: Layout,
        y: Layout,
        is_in_place: bool,
        budget: float,
        threads: int,
    ) -> None:
        self.x, self.y, self.is_in_place = x.dtype, y.dtype, is_in_place
        self.budget, self.threads, self.lanes = budget, threads, machine.current.lanes(FLOAT64)
        self._arrange(passes, dimensions(shape, [x, y]))
        self.sizes = tuple(axis.size for axis in self.axes)
        self.halos, self.reaches = halos_of(self.passes), reaches_of(self.passes)
        self.stages = self._list_stages()
        steps = (*[1] * (len(self.axes) - 1), PATCH_VECTORS * self.lanes)
        small = max(_LEAST_BYTES, min(budget / threads, machine.current.l2_bytes / 4))
        tiles = smaller_with_halos(
            self.sizes, self.reaches, steps, self._estimate, small, is_in_place
        )
        room = max(budget, _LEAST_BYTES)
        self.tile = min(tiles, key=lambda tile: (max(tile.nbytes, room), tile.cost, tile.nbytes))
        self.excess = max(0, self.tile.nbytes - room)

    def _arrange(self, passes: Passes, axes: list[Dimension]) -> None:
        """A short last axis becomes the channels of pixels, or if it is filtered, moves out."""
        halos = halos_of(passes)
        plain = merged([axis for axis, halo in zip(axes, halos) if not halo], 2, least=0)
        order: list[tuple[Dimension, int | None]] = [(axis, None) for axis in plain]
        order += [(axis, a) for a, axis in enumerate(axes) if halos[a]]
        order.sort(key=lambda each: -abs(each[0].strides[1]))
        self.channels = unit = Dimension(1, (0, 0))
        if len(order) > 1 and order[-1][0].size < _SHORT_ROW:
            if order[-1][1] is None:
                self.channels = order.pop()[0]
            else:
                order.append(order.pop(max(range(len(order)), key=lambda i: order[i][0].size)))
        order = [(unit, None)] * (2 - len(order)) + order
        self.axes, origins = [axis for axis, _ in order], [a for _, a in order]

        def arranged(each: Pass) -> Pass:
            kernel = tuple(1 if a is None else each.kernel[a] for a in origins)
            before = tuple(0 if a is None else each.before[a] for a in origins)
            return each._replace(kernel=kernel, before=before)

        self.originals, self.passes, self.origins = passes, tuple(map(arranged, passes)), origins

    def _list_stages(self) -> list[_SumStep]:
        """In place, the last result must outlive the packing of the next window."""
        stages, halos, target = [], self.halos, 0
        for original, each in zip(self.originals, self.passes):
            sums, sources = sums_of(original), [target]
            for total in sums:
                ends_pass = total is sums[-1]
                spares_window = self.is_in_place and ends_pass and each is self.passes[-1]
                free = itertools.count(1 if spares_window else 0)
                target = next(block for block in free if block not in sources)
                halos = tuple(total.halo if k > 1 else h for h, k in zip(halos, each.kernel))
                stages.append(_SumStep(original, total, halos, tuple(sources), target, ends_pass))
                sources.append(target)
        return stages

    def _cut_axis(self, extents: Shape) -> int | None:
        return cut_axis(self.sizes, extents, self.reaches) if self.is_in_place else None

    def _holds_first(self, extents: Shape) -> bool:
        cut = self._cut_axis(extents)
        return cut is not None and modes_of(self.passes)[cut] == "circular"

    def _blocks(self, extents: Shape) -> _SweepBlocks:
        """Short rows follow one another with no gap, and are computed as one."""
        size, row_axis = FLOAT64.itemsize, len(extents) - 1
        pitches = [self.channels.size * size]
        for a in range(len(extents) - 1, 0, -1):
            pitch = pitches[0] * (extents[a] + self.halos[a])
            joins = a == row_axis > 1 and pitch < 2 * PATCH_VECTORS * self.lanes * size
            row_axis -= 1 if joins else 0
            pitches.insert(0, pitch if joins else spread(pitch))
        halos = {0: self.halos}
        for stage in self.stages:  # halos only shrink, so a block's first use is its largest
            halos.setdefault(stage.target, stage.halos)
        ends = [
            pitches[-1] + sum((e + h - 1) * p for e, h, p in zip(extents, each, pitches))
            for each in (*halos.values(), self.stages[-1].halos)
        ]
        ends[-1] = ends[-1] if self._holds_first(extents) else 0
        starts = (0, *itertools.accumulate(round_up(end, ALIGNMENT) for end in ends))
        replicas = [Replicas(halo=halo) for halo in self.halos]
        _, table = list_bytes(replicas, extents, self.halos[-1])
        return _SweepBlocks(tuple(pitches), row_axis, starts, round_up(table, ALIGNMENT))

    def _lines(self, extents: Shape) -> Shape:
        cut = self._cut_axis(extents)
        return tuple(self.sizes[a] if a == cut else extent for a, extent in enumerate(extents))

    def _cycles(self, extents: Shape, blocks: _SweepBlocks) -> float:
        current, size = machine.current, FLOAT64.itemsize
        costs, strip = current.costs, PATCH_VECTORS * self.lanes
        vector_cycles = (
            costs.scratch_byte * size * self.lanes * current.far_share(blocks.starts[-1])
        )
        rows = math.prod(extent + halo for extent, halo in zip(extents[:-1], self.halos))
        padding = self.halos[-1] * extents[-1] / self.sizes[-1]  # of a row, on average
        cycles = costs.task + padding * (_LISTING_CYCLES + rows * costs.element)
        for halos, stored in ((self.halos, self.x), ((0,) * len(extents), self.y)):
            *outer, last = (extent + halo for extent, halo in zip(extents, halos))
            element = (costs.copy + vector_cycles) / self.lanes + costs.array_byte * stored.itemsize
            cycles += math.prod(outer) * (_ROW_CYCLES + last * self.channels.size * element)
        for stage in self.stages:
            lengths = [extent + halo for extent, halo in zip(extents, stage.halos)]
            row = lengths[blocks.row_axis] * blocks.pitches[blocks.row_axis] // size
            # A lone vector waits for each of its sums.
            vectors = (
                round_up(row, strip) / self.lanes if row >= strip else 4 * ceil_div(row, self.lanes)
            )
            each = len(stage.total.places) * costs.load + costs.accumulator + 2 * vector_cycles
            cycles += math.prod(lengths[: blocks.row_axis]) * vectors * each
        return cycles * count_tiles(self.sizes, extents)

    def _threads(self, nbytes: float, cycles: float, tasks: int) -> int:
        return worth_waking(cycles, int(max(1, min(self.threads, tasks, self.budget / nbytes))))

    def _estimate(self, extents: Shape) -> TileEstimate:
        blocks, tasks = self._blocks(extents), count_tiles(self.sizes, self._lines(extents))
        nbytes, cycles = blocks.starts[-1] + blocks.list_bytes, self._cycles(extents, blocks)
        # Halving is steered by the cost, so a tile that is still too large keeps all its threads.
        threads = self._threads(nbytes if nbytes <= self.budget else 1, cycles, tasks)
        return TileEstimate(extents, nbytes, busiest(cycles, tasks, threads))

    def _sum_jobs(self, blocks: _SweepBlocks) -> tuple[tuple[SumJob, ...], Place, Place]:
        """Return the jobs, the weights of all their taps, and the offsets."""
        jobs, offsets, first, before = [], [], 0, self.halos
        for stage in self.stages:
            total, taps = stage.total, len(stage.total.places)
            indices = np.unravel_index(total.places, stage.of.kernel or (1,))
            offsets.append(np.full(taps, np.take(blocks.starts, stage.sources)[total.levels]))
            for pitch, a in zip(blocks.pitches, self.origins):
                offsets[-1] += 0 if a is None else indices[a] * pitch
            along = max(range(blocks.row_axis), key=lambda a: (before[a] - stage.halos[a], a))
            job = SumJob(
                first=first,
                pairs=first + total.singles,
                stop=first + taps,
                divisor=total.divisor,
                ends_pass=stage.ends_pass,
                rounds=stage.ends_pass and stage is not self.stages[-1],
                halos=stage.halos,
                along=along,
                spans_rows=before[along] > stage.halos[along],
                target=blocks.starts[stage.target],
            )
            jobs.append(job)
            first, before = job.stop, stage.halos
        weights = np.concatenate([stage.total.weights for stage in self.stages], dtype=FLOAT64)
        return tuple(jobs), Place(weights), Place(np.concatenate(offsets, dtype=INDEX))

    def schedule(self) -> Schedule:
        extents, dtype, size = self.tile.extents, FLOAT64, FLOAT64.itemsize
        blocks, cut = self._blocks(extents), self._cut_axis(extents)
        lines, cycles = TaskGrid(self.sizes, self._lines(extents)), self._cycles(extents, blocks)
        befores = map(max, zip(*(each.before for each in self.passes)))
        sources, results = [], []
        for (length, (x_stride, y_stride)), halo, before, mode, pitch in zip(
            self.axes, self.halos, befores, modes_of(self.passes), blocks.pitches
        ):
            axis = Axis(length, length, halo + 1, before=before, mode=mode)
            replicas = Replicas(origins=(-before,), halo=halo)
            sources.append(window_axis(axis, x_stride, replicas, pitch))
            results.append(plain_axis(length, y_stride, pitch))

        is_pixels = self.channels.size > 1
        # With one channel, its stride only says which later row to fetch meanwhile.
        lead = min(ceil_div(_LEAD_BYTES, extents[-1] * self.x.itemsize), 16)
        ahead = self.channels.strides if is_pixels else [lead * s for s in self.axes[-2].strides]
        x, y = Layout(self.x, (0, ahead[0])), Layout(self.y, (0, ahead[1]))
        sums, weights, offsets = self._sum_jobs(blocks)
        scratch = Scratch(self._threads(self.tile.nbytes, cycles, lines.tiles))
        job = SweepJob(
            lines=lines,
            cut_axis=cut or 0,
            cut=Split(0, 0) if cut is None else Split(self.sizes[cut], extents[cut]),
            pitches=blocks.pitches,
            row_axis=blocks.row_axis,
            channels=self.channels.size,
            source=make_window(Action.LOAD, x, dtype, sources, extents, size, is_pixels=is_pixels),
            result=make_window(Action.STORE, y, dtype, results, extents, size, is_pixels=is_pixels),
            fill=self.passes[0].fill.real if self.passes[0].fills else 0,
            window_bytes=blocks.starts[1],
            sums=sums,
            held=blocks.starts[-2] if self._holds_first(extents) else 0,
            blocks=scratch.per_thread("blocks", blocks.starts[-1], dtype),
            copy_list=scratch.per_thread("copy list", blocks.list_bytes, INDEX),
        )
        is_long = cycles / lines.tiles > 4 * PART_CYCLES
        launch = Launch(
            sweep(self.lanes, self.y.newbyteorder("=")),
            job,
            ("x", "y", "weights", "offsets", "halt" if is_long else None),
            lines.tiles,
            scratch,
            cycles,
        )
        return single(launch).bound(weights=weights, offsets=offsets)
