"""Rolling: moving along one axis in *turns*, each of which computes the next rows of every tensor.

A tensor moves on by the same number of rows in every turn, its `advance`. So rows are counted in
a *frame* that moves with it: row `r` of the frame is row `r + turn * advance` of the tensor. Within
the frame, what a step computes and reads is the same from turn to turn, but for the image's ends.

Going backwards through the graph, each tensor computes just far enough ahead for its readers. What
they read further back is its *history*, which is kept and never computed again. `turn_graph.py`
gives all of this a place in memory.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from convws._core.geometry import ceil_div
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.operation import Cut, Operation
from convws._network.operators.norms import Moments
from convws._tiler.grid import Span

# A first layer that feeds a long skip is computed twice, if it is this small a share of the work.
_CHEAP_SHARE, _LONG_HISTORY = 0.03, 16


class Rate(NamedTuple):
    """How a tensor moves, for each row that the stage's largest output does."""

    axis: int
    rows: Fraction


class Rolling(NamedTuple):
    """How a stage rolls, in rows of its largest output."""

    axis: int
    rows: int  # of a turn
    turns_per_copy: int = 1  # files are read and written for this many at once


class Advance(NamedTuple):
    axis: int
    rows: int


class Run(NamedTuple):
    """Turns in which a step does the same: it takes `windows` to `rows`, all in their frames."""

    turns: range
    operation: Operation
    windows: Mapping[int, range | None]  # by input; None is all of one that does not move
    rows: range
    phases: tuple[int, int] = (0, 0)  # the first turn's, and what each turn adds


class Slab(NamedTuple):
    """The rows of a tensor's frame that one step computes in each turn, and how."""

    rows: range
    runs: Sequence[Run]

    @property
    def turns(self) -> range:
        return range(self.runs[0].turns.start, self.runs[-1].turns.stop)

    def reach(self, index: int) -> range | None:
        """Return all that it ever reads of a moving input, in that input's frame."""
        windows = [window for run in self.runs if (window := run.windows.get(index))]
        return hull(windows) if windows else None


def hull(ranges: Iterable[range]) -> range:
    starts, stops = zip(*((each.start, each.stop) for each in ranges))
    return range(min(starts), max(stops))


def shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def turns_meeting(elements: range, rows: range, advance: int) -> range:
    """Return the turns in which some rows of a frame are among these elements of the tensor."""
    first = (elements.start - rows.stop) // advance + 1
    return range(first, ceil_div(elements.stop - rows.start, advance))


def measured(step: Step) -> Tensor:
    """Return the tensor whose rows a step goes through: its result, or what it reduces."""
    return step.inputs[0] if isinstance(step.operation, Moments) else step.result


def _restricted(step: Step, part: Span) -> Cut | None:
    if isinstance(step.operation, Moments):
        return Cut(step.operation, {0: part}, part.elements)
    return step.operation.restricted(part, [t.shape for t in step.inputs], step.result.shape)


def rates_behind(graph: Graph, output: Tensor, axis: int) -> tuple[dict[Tensor, Rate], set[Tensor]]:
    """Return the rates of all that moves with one output, and the tensors that are needed whole."""
    rates, whole = {output: Rate(axis, Fraction(1))}, set[Tensor]()
    for step in reversed(graph.steps):
        cut, shape = None, measured(step).shape
        is_inner_reduction = measured(step) is not step.result and step.result is not output
        if (rate := rates.get(step.result)) and 0 not in shape and not is_inner_reduction:
            cut = _restricted(step, Span(rate.axis, range(shape[rate.axis])))
        if rate is None or cut is None:
            whole.update([step.result, *step.inputs] if rate or step.result in whole else ())
            continue
        for i, window in cut.windows.items():
            own = window and Rate(window.axis, cut.scaled(rate.rows, i))
            if own is None:
                whole.add(step.inputs[i])
            elif rates.setdefault(step.inputs[i], own) != own:
                whole.add(step.result)
    return rates, whole


def find_rates(graph: Graph, axis: int) -> dict[Tensor, Rate] | None:
    """Return how each tensor moves as the graph rolls along an axis, or None if it cannot.

    Tensors that have no rate are small, as a rule, and each turn computes them whole.
    """
    rates, whole = dict[Tensor, Rate](), {t for step in graph.steps for t in step.inputs}
    whole.intersection_update(graph.outputs)  # an output has no history to be read from
    writers = {step.result: step for step in graph.steps}
    for output in sorted(graph.outputs, key=lambda tensor: -math.prod(tensor.shape)):
        if not -(rank := len(measured(writers[output]).shape)) <= axis < rank:
            return None
        own, needed_whole = rates_behind(graph, output, axis % rank)
        whole |= needed_whole
        scale = next((rates[t].rows / own[t].rows for t in own if t in rates), Fraction(1))
        for tensor, (own_axis, rows) in own.items():
            rate = Rate(own_axis, rows if scale == 1 else rows * scale)
            if rates.setdefault(tensor, rate) != rate:
                return None
    return None if any(tensor in rates and tensor in writers for tensor in whole) else rates


def least_rows(rates: Mapping[Tensor, Rate]) -> int:
    """Return the shortest turn in which every tensor moves by whole rows."""
    return math.lcm(*{rate.rows.denominator for rate in rates.values()})


def _joined_runs(turns: range, run_in: Callable[[int], Run]) -> list[Run]:
    """Find the runs from a few turns. A window's ends never move back in, once they are free."""
    known: dict[int, Run] = {}

    def at(turn: int) -> Run:
        return known.get(turn) or known.setdefault(turn, run_in(turn))

    runs: list[Run] = []
    pending = [each for each in (turns[1:][-1:], turns[1:-1], turns[:1]) if each]
    while pending:
        some = pending.pop()
        if at(some[0])[1:4] != at(some[-1])[1:4]:
            pending += some[len(some) // 2 :], some[: len(some) // 2]
            continue
        if runs and runs[-1][1:4] == at(some[0])[1:4]:
            some = range(runs.pop().turns.start, some.stop)
        first, last = at(some[0]).phases[0], at(some[-1]).phases[0]
        phases = first, (last - first) // max(len(some) - 1, 1)
        runs.append(at(some[0])._replace(turns=some, phases=phases))
    return runs


class Sweep:
    """What each step of a graph computes in each turn. The outputs begin in turn 0."""

    def __init__(self, graph: Graph, rates: Mapping[Tensor, Rate], rows: int) -> None:
        self.graph, self._computed = graph, {step.result for step in graph.steps}
        self._cheap = _CHEAP_SHARE * graph.multiplications()
        self.advances = {
            t: Advance(axis, rate.numerator * rows // rate.denominator)
            for t, (axis, rate) in rates.items()
        }
        self.slabs: dict[Tensor, list[Slab]] = {}
        self.reaches: dict[Tensor, list[range]] = defaultdict(list)  # its readers', in its frame
        self.histories: dict[Tensor, int] = {}  # the rows that are read behind the newest slab
        self._needed: dict[Tensor, list[range]] = defaultdict(list)  # in the tensor itself
        for step in reversed(graph.steps):
            if step.result in graph.outputs:
                axis, advance = self.advances[step.result]
                self._add(
                    step, [self._slab(step, range(advance), range(measured(step).shape[axis]))]
                )
            elif step.result in self.reaches:
                self._add(step, self._slabs(step))
        first = min(slab.turns.start for slabs in self.slabs.values() for slab in slabs)
        self.turns = range(first, max(self.slabs[t][0].turns.stop for t in graph.outputs))

    def _slab(self, step: Step, rows: range, needed: range) -> Slab:
        (axis, advance), inputs = self.advances[step.result], step.inputs
        low, high = needed.start, needed.stop

        def run_in(turn: int) -> Run:
            offset = turn * advance
            part = range(max(rows.start + offset, low), min(rows.stop + offset, high))
            cut = _restricted(step, Span(axis, part))
            assert cut is not None, "an operation can be restricted to any part of an axis, or none"
            windows = {
                i: span and shifted(span.elements, -turn * self.advances[inputs[i]].rows)
                for i, span in cut.windows.items()
            }
            operation, phase = cut.operation.split_phase()
            return Run(range(0), operation, windows, shifted(cut.covered, -offset), (phase, 0))

        runs = _joined_runs(turns_meeting(needed, rows, advance), run_in)
        return Slab(hull(run.rows for run in runs), runs)

    def _is_cheap(self, step: Step) -> bool:
        """Whether a step is a small part of the work, and reads only what needs no history."""
        own = step.operation.multiplications(step.result.shape)
        return own <= self._cheap and self._computed.isdisjoint(step.inputs)

    def _slabs(self, step: Step) -> list[Slab]:
        """Return one slab of new rows; or, where nothing is kept, one for each group of readers."""
        tensor = step.result
        reaches, needed = self.reaches[tensor], hull(self._needed[tensor])
        read = hull(reaches)
        rows = range(read.stop - self.advances[tensor].rows, read.stop)
        history = max(0, rows.start - read.start)
        if not (step.operation.is_copy or (history >= _LONG_HISTORY and self._is_cheap(step))):
            slab = self._slab(step, rows, needed)
            if hull([rows, slab.rows]) == rows:  # or it covers more than it is asked for
                self.histories[tensor] = history
                return [slab._replace(rows=rows)]
        groups: list[range] = []
        for reach in sorted(reaches, key=lambda reach: reach.start):
            overlaps = groups and reach.start < groups[-1].stop
            groups.append(hull([groups.pop(), reach]) if overlaps else reach)
        return [self._slab(step, rows, needed) for rows in groups]

    def _add(self, step: Step, slabs: list[Slab]) -> None:
        self.slabs[step.result] = slabs
        for slab in slabs:
            for i, tensor in enumerate(step.inputs):
                if reach := slab.reach(i):
                    self.reaches[tensor].append(reach)
                    advance = self.advances[tensor].rows
                    self._needed[tensor] += (
                        range(at.start + turns[0] * advance, at.stop + turns[-1] * advance)
                        for turns, _, windows, *_ in slab.runs
                        if (at := windows.get(i))
                    )
