"""The memory and the time of one stage, for any size of tile."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from convws._core.arrays import Array
from convws._core.geometry import Layout, Shape, ceil_div
from convws._cpu import machine
from convws._cpu.launch import PART_CYCLES
from convws._cpu.schedule import busiest
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.operators.layers import Convolve
from convws._network.operators.views import is_view
from convws._network.planning.crop import period
from convws._network.planning.stage import Stage
from convws._network.planning.storage import allocations_of, locate_tensors
from convws._tiler.grid import Span
from convws._tiler.sizing import TileEstimate, count_tiles, ever_smaller

LEAST_TILE_BYTES = 16 * 1024  # a smaller tile is all overhead
_LAUNCH_CYCLES = 14_000  # lost by every thread at each shared step, in waiting and in moved lines
_TASK_LAUNCH_CYCLES = 4000  # to start a step within one thread's task
_PYTHON_TILE_CYCLES = 30_000  # for a tile that is copied from or to a file


def step_cycles(step: Step) -> float:
    inputs = [tensor.spec() for tensor in step.inputs if tensor.constant is None]
    return step.operation.cycles(inputs, step.result.spec()) if step.result.nbytes else 0


class TileOption(NamedTuple):
    extents: Shape  # over the stage's largest output
    nbytes: float
    work: float  # the steps' own cycles, over all the tiles
    cycles: float  # summed over the threads, waits included
    tiles_at_once: int = 1  # above 1, each tile is one thread's task


class StageCosts:
    def __init__(
        self,
        stage: Stage,
        chunks: Mapping[Tensor, Shape],
        cycles: Mapping[Tensor, float],
        threads: int,
    ) -> None:
        """`chunks` are those of out-of-core tensors, and `threads` may each take a tile."""
        self._stage, self._sizes = stage, stage.shape
        self._chunk = chunks.get(stage.largest, (1,) * len(self._sizes))
        graph = Graph(stage.steps, stage.targets)
        boundary = (*graph.sources(), *graph.outputs)
        in_memory = {t: Layout(t.dtype, t.dense_strides()) for t in boundary if t not in chunks}
        self._has_files = any(tensor in chunks for tensor in boundary)
        self._threads = 1 if self._has_files or stage.reduction else threads
        locations = locate_tensors(graph, in_memory)
        self._tensors, allocations = list(locations), allocations_of(locations)
        steps = [step for step in graph.steps if not is_view(step, graph.outputs)]

        # A tile needs the same share of an allocation as of the neediest tensor in it.
        self._whole_bytes = np.zeros((len(allocations), len(locations)))
        self._live_copies = np.zeros((len(graph.steps), len(allocations)))
        numbers = {allocation: i for i, allocation in enumerate(allocations)}
        for i, (allocation, *_) in enumerate(locations.values()):
            if allocation in numbers:
                self._whole_bytes[numbers[allocation], i] = allocation.nbytes
        for allocation, i in numbers.items():
            self._live_copies[allocation.start : allocation.stop, i] = 1
            if allocation.owner in chunks:  # the file's library makes a copy too
                self._live_copies[:, i] += 1

        places = {tensor: i for i, tensor in enumerate(locations)}
        measured = [s.inputs[0] if s is stage.reduction else s.result for s in steps]
        self._measured = np.array([places[t] for t in measured])  # the tensor that sizes each step
        self._work = np.array([cycles.get(s.result) or step_cycles(s) for s in steps])
        self._written = np.array([float(step.result.nbytes) for step in steps])
        self._is_whole = np.array([step.result in in_memory for step in steps])
        layers = (s.operation for s in steps if isinstance(s.operation, Convolve))
        self._weight_bytes = sum(layer.weights.w.nbytes for layer in layers)
        self._shares = functools.cache(self._find_shares)
        self.at = functools.cache(self._estimate)

    def _find_shares(self, axis: int, extent: int) -> Array:
        """Return how much of each tensor a tile in the middle of an axis needs."""
        if extent >= (size := self._sizes[axis]):
            return np.ones(len(self._tensors))
        start = (ceil_div(size, extent) - 1) // 2 * extent
        held = self._stage.walk(Span(axis, range(start, start + extent))).held
        return np.array(
            [
                sum(len(p.elements) / t.shape[p.axis] if p else 1 for p in held.get(t, [None]))
                for t in self._tensors
            ]
        )

    def _estimate(self, extents: Shape) -> list[TileOption]:
        """Return the option in which threads share each step, and any in which each has a tile."""
        current, shares = machine.current, np.ones(len(self._tensors))
        for axis, extent in enumerate(extents):
            shares = shares * self._shares(axis, extent)
        nbytes = float((self._live_copies @ (self._whole_bytes * shares).max(1, initial=0)).max())
        tiles, threads = count_tiles(self._sizes, extents), current.nominal_threads
        repeats = math.prod(n / extent for n, extent in zip(self._sizes, extents) if n)
        work = repeats * float(self._work @ shares[self._measured])
        written = self._written * shares[self._measured]

        def total(sharers: int, waits: float) -> float:
            held = np.where(self._is_whole, self._written / threads, written / sharers) * 2
            traffic = current.costs.array_byte * float(written @ [*map(current.far_share, held)])
            waits += 2 * current.costs.weight_byte * self._weight_bytes
            return work + 2 * repeats * traffic + tiles * waits

        waits = _LAUNCH_CYCLES * len(written) + (_PYTHON_TILE_CYCLES if self._has_files else 0)
        options = [TileOption(extents, nbytes, work, total(threads, waits * threads))]
        alone = total(1, _TASK_LAUNCH_CYCLES * len(written))
        if 1 < self._threads <= tiles and alone / tiles < PART_CYCLES:  # Ctrl-C waits for a task
            cycles = busiest(alone, tiles, self._threads) * self._threads
            options.append(TileOption(extents, nbytes * self._threads, work, cycles, self._threads))
        return options

    def _multiples(self) -> Iterator[Shape]:
        """Tiles keep in step with the strides, and with a file's chunks if they can."""
        middles = (Span(a, range(n // 2, n // 2 + 1)) for a, n in enumerate(self._sizes))
        periods = tuple(
            period(self._stage.graph, self._stage.walk(span)) if size else 1
            for span, size in zip(middles, self._sizes)
        )
        yield from dict.fromkeys([tuple(map(math.lcm, periods, self._chunk)), periods])
        yield (1,) * len(periods)

    def options(self, room: float, most_work: float) -> list[TileOption]:
        """Return ever smaller tiles, until they fit and only get slower."""

        def estimate(extents: Shape) -> TileEstimate:
            shared = self.at(extents)[0]
            is_allowed = shared.work <= most_work or extents == self._sizes
            return TileEstimate(extents, shared.nbytes, shared.cycles if is_allowed else math.inf)

        def is_past_best(option: TileOption) -> bool:
            alike = (o for o in options if o.tiles_at_once == option.tiles_at_once)
            return any(o.nbytes <= room and 1.03 * o.cycles < option.cycles for o in alike)

        least = [n if a == 1 and self._stage.reduction else 1 for a, n in enumerate(self._sizes)]
        options: list[TileOption] = []
        for tile in ever_smaller(
            self._sizes, estimate, self._multiples(), least=least, factor=1.15, has_batch=True
        ):
            options += (own := self.at(tile.extents))
            fits = own[-1].nbytes <= room
            if tile.nbytes <= (machine.current.l2_bytes / 2 if fits else LEAST_TILE_BYTES):
                break
            if fits and own[-1].tiles_at_once == self._threads and all(map(is_past_best, own)):
                break
        return options
