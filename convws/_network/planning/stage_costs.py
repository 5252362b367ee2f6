"""The memory and the time of one stage, for any size of tile and of turn."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from convws._core.arrays import Array
from convws._core.collector import weakly_cached
from convws._core.geometry import Layout, Shape, ceil_div
from convws._cpu import machine
from convws._cpu.launch import PART_CYCLES
from convws._cpu.schedule import busiest
from convws._network.building.graph import Step, Tensor
from convws._network.building.operation import replaced
from convws._network.operators.layers import Convolve
from convws._network.operators.views import is_view
from convws._network.planning.rolling import Rolling, measured
from convws._network.planning.shares import TileShares, TurnShares
from convws._network.planning.stage import Stage
from convws._network.planning.storage import locate_tensors
from convws._tiler.sizing import TileEstimate, count_tiles, ever_smaller

LEAST_TILE_BYTES = 16 * 1024  # a smaller tile is all overhead
MOST_WORK = 8  # the multiplications of all tiles and passes, over those of the whole
_LAUNCH_CYCLES = 14_000  # lost by every thread at each shared step, in waiting and in moved lines
_TASK_LAUNCH_CYCLES = 4000  # to start a step within one thread's task
_PYTHON_TILE_CYCLES = 30_000  # for a tile that is copied from or to a file
_MOVING_CYCLES = 2  # for a byte of a step's result, at most: the work that depends on its shape
# The wait for a tensor of so many times L2. Layers prefetch, so main memory is not far behind L3.
_CACHE_SIZES, _CACHE_WAITS = (0.5, 1.5, 16, 64), (0, 1, 1, 1.5)
_FILE_CYCLES = 2  # for each byte of the chunks that a copy meets
_LOWERING_CYCLES = 3_000_000  # to plan one step of one more variant
_LEAST_VARIANT_GAIN = 0.02  # of the time, that is worth waiting for one more to be planned
_MOST_INNER_VARIANTS = 64
_FEW_WAITS, _LITTLE_OVERLAP = 1.1, 1.02  # times the work; with less, the search may end
_WINOGRAD_ROWS = 4  # its usual tile, which a shorter turn leaves partly empty
_WINOGRAD_GROWTH = 4  # of its packed weights


class StepCost(NamedTuple):
    cycles: float
    multiplications: float = 0
    weight_bytes: float = 0  # in the form that it is likely to read
    gain: float = 1  # of Winograd over direct sums

    @classmethod
    def of(cls, step: Step) -> "StepCost":
        operation, result = step.operation, step.result
        if not result.nbytes:
            return cls(0)
        inputs = [tensor.spec() for tensor in step.inputs if tensor.constant is None]
        cycles = operation.cycles(inputs, result.spec())
        if not isinstance(operation, Convolve):
            return cls(cycles, operation.multiplications(result.shape))
        count, current = operation.multiplications(result.shape), machine.current
        gain = max(1, count / current.lanes(result.dtype) * current.costs.fma / cycles)
        growth = _WINOGRAD_GROWTH if gain > 1 else 1
        return cls(cycles, count, growth * operation.weights.nbytes, gain)


class TileOption(NamedTuple):
    extents: Shape  # over the stage's largest output
    nbytes: float
    work: float  # the steps' own cycles, over all the tiles
    multiplications: float
    cycles: float  # summed over the threads, waits included
    tiles_at_once: int = 1  # above 1, each tile is one thread's task
    rolling: Rolling | None = None


class _Tiles(NamedTuple):
    """A stage cut along some axes. The arrays have each tensor's share."""

    number: int
    largest: Array
    total: Array  # over all the tiles
    overhead: Array  # of short runs
    inner_variants: int


class StageCosts:
    def __init__(
        self,
        stage: Stage,
        chunks: Mapping[Tensor, Shape],
        cost_of: Callable[[Step], StepCost],
        threads: int,
    ) -> None:
        """`chunks` are those of out-of-core tensors, and `threads` may each take a tile."""
        self._stage, self._sizes, graph = stage, stage.shape, stage.whole
        self._chunk = chunks.get(stage.largest, (1,) * len(self._sizes))
        boundary = (*graph.sources(), *graph.outputs)
        locations = locate_tensors(graph, {t: Layout(t.dtype, t.dense_strides()) for t in boundary})
        tensors = sorted(locations, key=lambda tensor: id(locations[tensor].allocation))
        numbers = {tensor: i for i, tensor in enumerate(tensors)}
        self._files = {numbers[t]: (t, chunks[t]) for t in boundary if t in chunks}
        self._threads = 1 if self._files or stage.reduction else threads
        self._bytes = np.array([float(tensor.nbytes) for tensor in tensors])

        # A tile needs the same share of an allocation as the largest share of a tensor in it.
        allocations = [locations[tensor].allocation for tensor in tensors]
        firsts = [
            i for i, each in enumerate(allocations) if not i or each is not allocations[i - 1]
        ]
        self._firsts, self._shares_allocation = np.array(firsts), np.zeros(len(tensors))
        self._allocated = np.array([float(each.nbytes) for each in allocations])
        self._ends = np.array([(each.start, each.stop) for each in allocations]).T.ravel()

        steps = [step for step in graph.steps if not is_view(step, graph.outputs)]
        for step in steps:  # it lies in another's allocation, unless it has a history
            self._shares_allocation[numbers[step.result]] = (
                locations[step.result].allocation.owner is not step.result
            )
        self._measured = np.array([numbers[measured(step)] for step in steps])
        columns = np.array([cost_of(step) for step in steps], float).T
        self._work, self._multiplications, weights, self._gains = columns
        self._weight_bytes = float(weights.sum())
        self._written = np.array([float(step.result.nbytes) for step in steps])
        self._moving = np.minimum(self._work, _MOVING_CYCLES * self._written)
        self._is_whole = np.array(
            [s.result in graph.outputs and s.result not in chunks for s in steps]
        )
        self._tile_shares = functools.cache(functools.partial(TileShares, stage, tensors))
        self._turn_shares = functools.cache(functools.partial(TurnShares.of, stage, tensors))
        self._tiles = weakly_cached(self._cut)
        self.at = weakly_cached(self._estimate)
        self._rolled_at = weakly_cached(self._estimate_rolled)

    def _cut(self, extents: Shape) -> _Tiles:
        largest, mean, variants = np.ones(len(self._bytes)), np.ones(len(self._bytes)), 1
        overhead = np.zeros(len(self._bytes))
        for axis, extent in enumerate(extents):
            if extent < self._sizes[axis]:
                own = self._tile_shares(axis).at(extent)
                largest, mean = largest * own.largest, mean * own.mean
                overhead, variants = overhead + own.overhead, variants * own.inner_variants
        count = count_tiles(self._sizes, extents)
        return _Tiles(count, largest, count * mean, overhead, variants)

    def _live_bytes(self, shares: Array, apart: Array | float = 0) -> float:
        """`apart` has the bytes that some tensors take beside their allocations."""
        nbytes = np.zeros(len(shares)) + apart
        nbytes[self._firsts] += np.maximum.reduceat(self._allocated * shares, self._firsts)
        return float(np.bincount(self._ends, np.concatenate([nbytes, -nbytes])).cumsum().max())

    def _step_cycles(self, shares: Array, repeats: float, sharers: int, launch: float) -> float:
        """Return the waits of some tiles or turns: for their tensors, weights and launches."""
        current, written = machine.current, self._written * shares[self._measured]
        held = np.where(self._is_whole, self._written / current.nominal_threads, written / sharers)
        waits = np.interp(2 * held / current.l2_bytes, _CACHE_SIZES, _CACHE_WAITS)
        traffic = 2 * current.costs.array_byte * float(written @ waits)
        weights = sharers * current.costs.weight_byte * current.far_bytes(self._weight_bytes)
        return repeats * (traffic + weights + sharers * launch * len(written))

    def _file_costs(self, shares: Array, extents: Shape, count: float) -> tuple[float, float]:
        """Return the bytes and the cycles of copies. A file's library makes a copy too."""
        nbytes = cycles = 0.0
        for i, (tensor, chunk) in self._files.items():
            nbytes += 2 * self._bytes[i] * shares[i]
            sides = zip(tensor.shape, chunk, extents, self._sizes)
            excess = math.prod(
                max(1, min(c, n) * size / (n * extent))
                for n, c, extent, size in sides
                if n and extent
            )
            cycles += count * (
                _PYTHON_TILE_CYCLES + _FILE_CYCLES * self._bytes[i] * shares[i] * excess
            )
        return nbytes, cycles * machine.current.nominal_threads

    def _planning_cycles(self, tiles: _Tiles) -> float:
        if tiles.inner_variants > _MOST_INNER_VARIANTS:
            return math.inf
        each = len(self._work) * _LOWERING_CYCLES + _LEAST_VARIANT_GAIN * float(self._work.sum())
        return (tiles.inner_variants - 1) * each

    def _estimate(self, extents: Shape) -> list[TileOption]:
        """Return the option in which threads share each step, and any in which each has a tile."""
        tiles, threads = self._tiles(extents), machine.current.nominal_threads
        copies, cycles = self._file_costs(tiles.largest, extents, tiles.number)
        nbytes, repeats = self._live_bytes(tiles.largest) + copies, tiles.total[self._measured]
        amounts = float(self._work @ repeats), float(self._multiplications @ repeats)
        cycles, mean = (
            cycles + amounts[0] + self._planning_cycles(tiles),
            tiles.total / tiles.number,
        )
        cycles += float(self._moving @ (repeats * tiles.overhead[self._measured]))
        shared = cycles + self._step_cycles(mean, tiles.number, threads, _LAUNCH_CYCLES)
        options = [TileOption(extents, nbytes, *amounts, shared)]
        if 1 < self._threads <= tiles.number:
            alone = cycles + self._step_cycles(mean, tiles.number, 1, _TASK_LAUNCH_CYCLES)
            if alone / tiles.number < PART_CYCLES:  # Ctrl-C waits for a task
                cycles = busiest(alone, tiles.number, self._threads) * self._threads
                options.append(
                    TileOption(extents, nbytes * self._threads, *amounts, cycles, self._threads)
                )
        return options

    def _estimate_rolled(self, axis: int, sizes: Shape) -> list[TileOption]:
        """`sizes` are a strip's, with the rows of one copy from a file; then the rows of a turn."""
        rolled, (*extents, most), size = self._turn_shares(axis), sizes, self._sizes[axis]
        assert rolled is not None
        copied = ceil_div(extents[axis] if self._files else most, rolled.period)
        periods = next(
            n for n in range(min(ceil_div(most, rolled.period), copied), 0, -1) if copied % n == 0
        )
        rolling = Rolling(axis, periods * rolled.period, copied // periods)
        strips = replaced(tuple(extents), axis, size)
        tiles, turns, current = self._tiles(strips), ceil_div(size, rolling.rows), machine.current

        advances, strip_bytes = rolled.rates * rolling.rows, self._bytes * tiles.largest
        held_rows, has_history = rolled.held_rows(advances), rolled.histories > 0
        held = tiles.largest * rolled.share(held_rows)
        rings = float(strip_bytes @ (rolled.ring_rows(advances) * rolled.row_shares))
        apart = self._bytes * held * self._shares_allocation * has_history
        in_copy = np.minimum(1, rolled.share(advances * rolling.turns_per_copy + rolled.spreads))
        copy_extents = replaced(strips, axis, copied * rolled.period)
        copies, cycles = self._file_costs(
            tiles.largest * in_copy,
            copy_extents,
            tiles.number * ceil_div(turns, rolling.turns_per_copy),
        )
        nbytes = self._live_bytes(held, apart) + rings + copies

        computed, steps = np.where(has_history, advances, held_rows), np.maximum(advances, 1)
        repeats = (tiles.total * (computed / steps + turns * rolled.is_still))[self._measured]
        rows = steps[self._measured]
        waste = np.ceil(rows / _WINOGRAD_ROWS) * _WINOGRAD_ROWS / rows
        waste = np.where(rolled.is_in_plane[self._measured], np.minimum(waste, self._gains), 1)
        moved = 2 * np.minimum(rolled.histories, rolled.halos + advances) * rolled.row_shares
        moved_bytes = turns * float((self._bytes * tiles.total) @ moved)
        per_byte = current.costs.copy / current.vector_bytes
        per_byte += 2 * current.costs.array_byte * (0.5 + current.far_share(rings))
        launch = _LAUNCH_CYCLES * (1 + np.count_nonzero(rolled.histories) / len(self._work))
        mean, threads = tiles.total / tiles.number * rolled.share(advances), current.nominal_threads
        cycles += float(self._work @ (repeats * waste)) + moved_bytes * per_byte
        cycles += self._step_cycles(mean, tiles.number * turns, threads, launch)
        overhead = tiles.overhead + rolled.run_costs / steps
        cycles += float(self._moving @ (repeats * overhead[self._measured]))
        cycles += self._planning_cycles(tiles)
        amounts = float(self._work @ repeats), float(self._multiplications @ repeats)
        return [TileOption(strips, nbytes, *amounts, cycles, 1, rolling)]

    def _multiples(self, rolled: int | None) -> Iterator[Shape]:
        """Tiles keep in step with the strides, and with a file's chunks if they can."""
        periods = [
            1 if size < 2 or axis == rolled else self._tile_shares(axis).period
            for axis, size in enumerate(self._sizes)
        ]
        finest, turn, finest_turn = [1] * len(periods), [], []
        if rolled is not None and (shares := self._turn_shares(rolled)):
            finest[rolled] = periods[rolled] = shares.period
            turn, finest_turn = [math.lcm(shares.period, _WINOGRAD_ROWS)], [shares.period]
        yield (*map(math.lcm, periods, self._chunk), *turn)
        yield (*periods, *turn)
        yield (*finest, *finest_turn)

    def _smaller_tiles(
        self,
        at: Callable[[Shape], list[TileOption]],
        sizes: Shape,
        least: Shape,
        rolled: int | None,
        room: float,
    ) -> list[TileOption]:
        """Return ever smaller tiles, until they fit and only get slower."""
        most_work, most_products = (
            MOST_WORK * float(each.sum()) for each in (self._work, self._multiplications)
        )

        def estimate(extents: Shape) -> TileEstimate:
            shared = at(extents)[0]
            is_allowed = shared.work <= most_work and shared.multiplications <= most_products
            is_allowed = is_allowed or extents == sizes
            return TileEstimate(extents, shared.nbytes, shared.cycles if is_allowed else math.inf)

        def is_past_best(option: TileOption) -> bool:
            alike = (o for o in options if o.tiles_at_once == option.tiles_at_once)
            return any(o.nbytes <= room and 1.03 * o.cycles < option.cycles for o in alike)

        options: list[TileOption] = []
        multiples, threads = dict.fromkeys(self._multiples(rolled)), self._threads
        for tile in ever_smaller(
            sizes, estimate, multiples, least=least, factor=1.2, has_batch=self._has_batch
        ):
            options += (own := at(tile.extents))
            fits = own[-1].nbytes <= room
            if tile.nbytes <= (machine.current.l2_bytes / 2 if fits else LEAST_TILE_BYTES):
                break
            has_every_option = rolled is not None or own[-1].tiles_at_once == threads
            if fits and has_every_option and all(map(is_past_best, own)):
                break
        return options

    @functools.cached_property
    def _has_batch(self) -> bool:
        """Whether the first axis can be cut for nothing."""
        return math.prod(self._sizes[:1]) < 2 or not self._tile_shares(0).has_halo

    @property
    def _least(self) -> Shape:
        """A reduction takes all of the channels at once."""
        is_reduction = self._stage.reduction is not None
        return tuple(n if axis == 1 and is_reduction else 1 for axis, n in enumerate(self._sizes))

    def rolled_options(self, axis: int, room: float) -> list[TileOption]:
        """Return turns of many lengths: at the full width, and if that is slow, in strips too."""
        sizes = self._sizes
        may_roll = axis >= (2 if self._stage.reduction else self._has_batch) and 0 not in sizes
        if not (may_roll and (shares := self._turn_shares(axis))):
            return []
        at, whole = functools.partial(self._rolled_at, axis), (*sizes, sizes[axis])
        copied = 1 if self._files else sizes[axis]
        wide = replaced(replaced(sizes, 0, 1) if self._has_batch else sizes, axis, copied)
        options = self._smaller_tiles(at, whole, (*wide, 1), axis, room)
        # Rings have a local minimum there, which the search may step over.
        if (rows := shares.past_history(self._bytes)) < sizes[axis] and not self._files:
            options += at((*sizes, rows))
        fastest = min((o.cycles for o in options if o.nbytes <= room), default=math.inf)
        if fastest > _FEW_WAITS * options[0].work:
            options += self._smaller_tiles(
                at, whole, (*replaced(self._least, axis, copied), 1), axis, room
            )
        return [
            option for option in options if option.rolling and option.rolling.rows < sizes[axis]
        ]

    def options(self, room: float) -> list[TileOption]:
        """Return the whole, overlapping tiles of many sizes, and turns if those repeat work."""
        sizes = self._sizes
        if self.at(sizes)[0].nbytes <= min(room, 2 * machine.current.l2_bytes):
            return self.at(sizes)
        options = self._smaller_tiles(self.at, sizes, self._least, None, room)
        best = min((o for o in options if o.nbytes <= room), key=lambda o: o.cycles, default=None)
        if best is None or best.extents == sizes or best.work > _LITTLE_OVERLAP * options[0].work:
            options += self._along_axes(room, options[0].work)
        return options

    def _along_axes(self, room: float, work: float) -> list[TileOption]:
        """Outer axes move data best. Once one serves, only a larger inner one is tried."""
        options, serving = list[TileOption](), 0
        for axis, size in enumerate(self._sizes):
            if size > serving:
                options += (own := self.rolled_options(axis, room))
                if any(o.nbytes <= room and o.work <= _LITTLE_OVERLAP * work for o in own):
                    serving = size
        return options
