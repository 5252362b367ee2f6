"""Choosing which tensors to keep whole, and how large the tiles between them are.

A tile recomputes the halo that it shares with its neighbours. Keeping a tensor whole ends a stage,
and the halo with it, but takes memory. The best to keep are the small ones, so each candidate keeps
all that are below some size. The moments of a whole image are always kept.
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from convws._core.arrays import Array
from convws._core.geometry import Layout, Shape, ceil_div, round_up
from convws._cpu import machine
from convws._network import operations as ops
from convws._network.crop import period
from convws._network.graph import Graph, Step, Tensor
from convws._network.stage import Stage
from convws._network.storage import buffers_of, find_homes, is_view

MOST_WORK = 4  # of all tiles, over that of the whole
_LEAST_TILE_BYTES = 16 * 1024  # a smaller tile is all overhead
_LAUNCH_CYCLES, _TILE_CYCLES = 6000, 30_000  # for which every thread waits; the second is Python's
_WINOGRAD_GAIN = 2.5
_MEMORY_WEIGHT = 0.015  # beyond the caches, half of the memory is worth 1% of the time
_SPILL_CYCLES = 2  # for a byte, since the spill pool may be a file


def _work(step: Step) -> float:
    """Estimate a step's cycles on one thread, with its tensors in the cache."""
    current, (operation, inputs, result, _) = machine.current, step
    reads = (
        inputs if isinstance(operation, ops.Moments) else [t for t in inputs if t.constant is None]
    )
    nbytes = (
        2 * result.nbytes
        if isinstance(operation, ops.View)
        else sum(t.nbytes for t in (*reads, result))
    )
    cycles = nbytes / current.vector_bytes * current.costs.copy / 2
    if isinstance(operation, ops.Pool):
        taps = math.prod(min(axis.kernel, axis.size) for axis in operation.axes)
        cycles += taps * result.nbytes / current.vector_bytes * current.costs.load
    elif isinstance(operation, ops.Convolve):
        w, coarse = operation.weights.w, inputs[0] if operation.transposed else result
        vectors = coarse.nbytes * math.prod(w.shape[1:]) / current.vector_bytes
        taps = math.prod(ceil_div(axis.kernel, axis.stride) for axis in operation.axes)
        gain = min(_WINOGRAD_GAIN, math.sqrt(taps)) if min(w.shape[:2]) >= 16 else 1
        cycles += vectors * current.costs.fma / gain
    return cycles


def _score(cycles: float, nbytes: float) -> float:
    return float(cycles * max(nbytes, 8 * machine.current.l2_bytes) ** _MEMORY_WEIGHT)


class Option(NamedTuple):
    extents: Shape  # of a tile, over the stage's largest output
    nbytes: float
    work: float
    cycles: float


class _Estimator:
    """The memory and the time of one stage, for any size of tile."""

    def __init__(
        self, stage: Stage, copied: Collection[Tensor], grains: Mapping[Tensor, Shape]
    ) -> None:
        self.stage, self.sizes = stage, stage.largest.shape
        self._grain = grains.get(stage.largest, (1,) * len(self.sizes))
        graph = Graph(stage.steps, stage.targets)
        ends = [tensor for tensor in (*graph.sources(), *graph.outputs) if tensor not in copied]
        homes = find_homes(graph, {t: Layout(t.dtype, t.dense_strides()) for t in ends})
        self._tensors, buffers = list(homes), buffers_of(homes)
        steps = [step for step in graph.steps if not is_view(step, graph)]

        # A buffer is as much of its whole size as is needed of any tensor in it.
        self._holds = np.zeros((len(buffers), len(homes)))
        self._lives = np.zeros((len(graph.steps), len(buffers)))
        numbers = {buffer: i for i, buffer in enumerate(buffers)}
        for i, home in enumerate(homes.values()):
            if home.buffer in numbers:
                self._holds[numbers[home.buffer], i] = home.buffer.nbytes
        for buffer, i in numbers.items():
            self._lives[buffer.start : buffer.stop, i] = 1
            self._lives[:, i] += buffer.owner in copied  # the file's library makes a copy too

        places = {tensor: i for i, tensor in enumerate(homes)}
        paced = [s.inputs[0] if s is stage.reduction else s.result for s in steps]
        self._paces = np.array([places[tensor] for tensor in paced])
        self._work = np.array(list(map(_work, steps)))
        self._written = np.array([float(step.result.nbytes) for step in steps])
        self._is_whole = np.array([step.result in ends for step in steps])
        self._weight_bytes = sum(
            s.operation.weights.w.nbytes for s in steps if isinstance(s.operation, ops.Convolve)
        )
        self._shares = functools.cache(self._find_shares)
        self._period = functools.cache(self._find_period)

    def _find_shares(self, axis: int, extent: int) -> Array:
        """Return how much of each tensor a tile in the middle of an axis needs."""
        if extent >= (size := self.sizes[axis]):
            return np.ones(len(self._tensors))
        start = (ceil_div(size, extent) - 1) // 2 * extent
        held = self.stage.walk(axis, range(start, start + extent)).held
        return np.array(
            [
                sum(len(p.elements) / t.shape[p.axis] if p else 1 for p in held.get(t, [None]))
                for t in self._tensors
            ]
        )

    def _find_period(self, axis: int) -> int:
        middle = self.sizes[axis] // 2
        return period(self.stage.graph, self.stage.walk(axis, range(middle, middle + 1)))

    def _shorter(self, axis: int, extent: int) -> int:
        """Return the next extent, in step with the strides and with a file's chunks if it can."""
        size = self.sizes[axis]
        wanted = ceil_div(size, math.ceil(1.15 * ceil_div(size, extent)))
        steps = math.lcm(self._period(axis), self._grain[axis]), self._period(axis), 1
        step = next(step for step in steps if step < extent)
        if step == 1 < self._period(axis):
            return ceil_div(extent, 2)
        return min(round_up(wanted, step), (extent - 1) // step * step)

    def option(self, extents: Shape) -> Option:
        current, shares = machine.current, np.ones(len(self._tensors))
        for axis, extent in enumerate(extents):
            shares = shares * self._shares(axis, extent)
        nbytes = float((self._lives @ (self._holds * shares).max(axis=1, initial=0)).max())
        tiles = math.prod(ceil_div(n, extent) for n, extent in zip(self.sizes, extents) if n)
        repeats = math.prod(n / extent for n, extent in zip(self.sizes, extents) if n)
        work = repeats * float(self._work @ shares[self._paces])
        written = self._written * shares[self._paces]
        held = np.where(self._is_whole, self._written, written) * 2 / current.nominal_threads
        traffic = 2 * current.costs.array_byte * float(written @ [*map(current.far_share, held)])
        waits: float = (_LAUNCH_CYCLES * len(written) + _TILE_CYCLES) * current.nominal_threads
        waits += 2 * current.costs.weight_byte * self._weight_bytes
        return Option(extents, nbytes, work, work + repeats * traffic + tiles * waits)

    def options(self, room: float, most_work: float) -> list[Option]:
        """Return ever smaller tiles, until one fits and the next is slower."""
        options = [latest := self.option(self.sizes)]

        def loss(option: Option) -> float:
            """The time that is lost for the memory that is saved."""
            return math.log(option.cycles / latest.cycles + 0.01) / (
                1 - option.nbytes / latest.nbytes
            )

        while latest.nbytes > (
            machine.current.l2_bytes if latest.nbytes <= room else _LEAST_TILE_BYTES
        ):
            extents, tries = latest.extents, []
            for axis, extent in enumerate(extents):
                while extent > 1 and not (axis == 1 and self.stage.reduction):
                    extent = self._shorter(axis, extent)
                    option = self.option((*extents[:axis], extent, *extents[axis + 1 :]))
                    if option.work > most_work or option.nbytes < 0.97 * latest.nbytes:
                        tries += [option] * (option.work <= most_work)
                        break
                if tries and axis == 0:
                    break
            if not tries:
                break
            latest = min(tries, key=loss)
            if latest.cycles > 1.03 * min(
                (o.cycles for o in options if o.nbytes <= room), default=math.inf
            ):
                break
            options.append(latest)
        return options


class Staging(NamedTuple):
    stages: Sequence[tuple[Stage, Shape]]  # each with the extents of its tiles
    nbytes: float  # estimated, of the tensors
    cycles: float
    spills: bool = False  # the tensors between the stages do not count against the budget


def lifetimes(stages: Sequence[Stage]) -> dict[Tensor, range]:
    """Return the stages during which each tensor between them is kept."""
    starts = {tensor: i for i, stage in enumerate(stages) for tensor in stage.targets}
    reads = ((t, i) for i, stage in enumerate(stages) for step in stage.steps for t in step.inputs)
    return {t: range(starts[t], i + 1) for t, i in reads if starts.get(t, i) < i}


class _Candidate(NamedTuple):
    stages: Sequence[Stage]
    options: Sequence[Sequence[Option]]
    kept_bytes: Sequence[int]  # during each stage

    def within(self, room: float, most_work: float, spills: bool) -> Staging | None:
        chosen, peak = [], 0.0
        for options, kept in zip(self.options, self.kept_bytes):
            held = 0 if spills else kept
            if not (fitting := [o for o in options if o.nbytes + held <= room]):
                return None
            _, best = min((_score(o.cycles, o.nbytes + held), o) for o in fitting)
            chosen.append(best)
            peak = max(peak, best.nbytes + held)
        if sum(option.work for option in chosen) > most_work:
            return None
        cycles = sum(o.cycles for o in chosen) + spills * _SPILL_CYCLES * sum(self.kept_bytes)
        return Staging([(s, o.extents) for s, o in zip(self.stages, chosen)], peak, cycles, spills)


class Stager:
    """`copied` sources and outputs are out-of-core, and `grains` has the chunks of some outputs."""

    def __init__(
        self, graph: Graph, copied: Collection[Tensor], grains: Mapping[Tensor, Shape]
    ) -> None:
        self._graph = graph
        self._estimator = functools.cache(lambda stage: _Estimator(stage, copied, grains))
        self._work = {s.result: _work(s) for s in graph.steps if not is_view(s, graph)}
        self._most_work = MOST_WORK * sum(self._work.values())
        self.whole = self._estimator(Stage(graph)).option(Stage(graph).largest.shape)

    def kept_sets(self) -> Iterator[list[Tensor]]:
        graph = self._graph
        reductions = [step for step in graph.steps if isinstance(step.operation, ops.Moments)]
        moments, measured = {s.result for s in reductions}, {s.inputs[0] for s in reductions}
        inner = [tensor for tensor in self._work if tensor not in graph.outputs]
        # Sizes within a third of one another count as one, which keeps the candidates few.
        classes = {t: math.ceil(math.log(max(t.nbytes, _LEAST_TILE_BYTES), 4 / 3)) for t in inner}
        for most in [0, *sorted(set(classes.values()))]:
            small = [tensor for tensor in inner if classes[tensor] <= most or tensor in moments]
            yield small
            if len(few := [t for t in small if t in moments or t in measured]) > len(moments):
                yield few

    def stages(self, kept: Sequence[Tensor]) -> list[Stage] | None:
        """Return the stages between the `kept` tensors, or None if they repeat too much work."""
        known, stages, work = set(kept), [], 0.0
        for targets in [*([tensor] for tensor in kept), self._graph.outputs]:
            stages.append(stage := Stage.leading_to(self._graph, targets, known))
            work += sum(self._work.get(step.result, 0) for step in stage.steps)
            if work > self._most_work:
                return None
        return stages

    def fewest_kept(self) -> list[Tensor]:
        return next(kept for kept in self.kept_sets() if self.stages(kept))

    def _candidates(self, room: float, spills: bool) -> Iterator[_Candidate]:
        whole = Stage(self._graph)
        yield _Candidate([whole], [[self.whole]], [0])
        for kept in dict.fromkeys(map(tuple, self.kept_sets())):
            if stages := self.stages(kept):
                lives = lifetimes(stages).items()
                held = [sum(t.nbytes for t, life in lives if i in life) for i in range(len(stages))]
                options = [
                    self._estimator(stage).options(room - nbytes * (not spills), self._most_work)
                    for stage, nbytes in zip(stages, held)
                ]
                yield _Candidate(stages, options, held)

    def choose(self, room: float, may_spill: bool) -> Staging:
        """Return the fastest that fits; or else one that needs little more than the least."""
        whole = Stage(self._graph)
        if self.whole.nbytes <= min(room, 2 * machine.current.l2_bytes):
            return Staging([(whole, self.whole.extents)], self.whole.nbytes, self.whole.cycles)
        for spills in (False, True)[: 1 + may_spill]:
            candidates = list(self._candidates(room, spills))

            def fastest(room: float) -> Staging | None:
                fitting = (each.within(room, self._most_work, spills) for each in candidates)  # noqa: B023
                return min(
                    filter(None, fitting), key=lambda s: _score(s.cycles, s.nbytes), default=None
                )

            if best := fastest(room):
                return self._merged(best)
        room = max(room, _LEAST_TILE_BYTES)
        while not (best := fastest(room)):
            room *= 1.1
        return self._merged(fastest(1.05 * room) or best)

    def _merged(self, staging: Staging) -> Staging:
        """Join neighbouring stages of one tile, whose tensors can then share memory."""
        stages: list[tuple[Stage, Shape]] = []
        lives, stop = lifetimes([stage for stage, _ in staging.stages]), 0
        known: set[Tensor] = set()
        for is_whole, some in itertools.groupby(
            staging.stages, lambda s: s[1] == s[0].largest.shape
        ):
            run = list(some)
            stop, targets = stop + len(run), [t for stage, _ in run for t in stage.targets]
            if is_whole and not staging.spills:
                needed = [t for t in targets if t not in lives or lives[t].stop > stop]
                stage = Stage(self._graph.leading_to(needed, known))
                run = [(stage, stage.largest.shape)]
            stages += run
            known.update(targets)
        return staging._replace(stages=stages)
