"""The graph of one turn of a sweep. Its sources and outputs are windows that move with the turns.

A tensor's history lies in a *ring* of slots, which outlives the turn. A reader that needs both old
and new rows gets a concatenation of them, in which the new rows are computed in place:

    ring --> [ old rows | new rows ] --> readers
                            '--> ring

Between turns a tensor takes only its history. Its other rows share the arena, as in any graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convws._core.geometry import ceil_div, round_up
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.operation import Operation, replaced
from convws._network.operators.joining import Concat
from convws._network.operators.views import View
from convws._network.planning.rolling import (
    Rolling,
    Run,
    Slab,
    Sweep,
    find_rates,
    hull,
    least_rows,
    measured,
    shifted,
    turns_meeting,
)
from convws._tiler.grid import Span


class Window(NamedTuple):
    """Rows of a tensor that outlives the turn, which move on by `advance` in each."""

    tensor: Tensor
    rows: Span  # in the first turn; of a ring, within the slot
    advance: int
    ring: tuple[int, int] | None = None  # its slots, and the first turn's


class Call(NamedTuple):
    """What a step does in some of the turns, to parts of its tensors. None is all of one."""

    turns: range
    operation: Operation
    inputs: Sequence[tuple[Tensor, Span | None]]
    result: Span | None = None
    phases: tuple[int, int] = (0, 0)  # the first turn's, and what each turn adds


class TurnGraph(NamedTuple):
    graph: Graph
    turns: int
    calls: Mapping[Tensor, Sequence[Call]]  # by result; any other step is the same in every turn
    windows: Mapping[Tensor, Window]
    first_output_turn: int = 0

    def calls_of(self, step: Step) -> Sequence[Call]:
        inputs = [(tensor, None) for tensor in step.inputs]
        return self.calls.get(step.result) or [Call(range(self.turns), step.operation, inputs)]

    @property
    def rings(self) -> list[Tensor]:
        return list(dict.fromkeys(each.tensor for each in self.windows.values() if each.ring))


@dataclass(frozen=True)
class _Copy(Operation):
    """Stands for a view or a concatenation whose parts lie differently from turn to turn."""

    @property
    def name(self) -> str:
        return "copy"


class _Rows(NamedTuple):
    """A tensor of the turn, and the rows of its origin's frame that it holds."""

    tensor: Tensor
    rows: range


class _Builder:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.steps: list[Step] = []
        self.outputs: list[Tensor] = []
        self.calls: dict[Tensor, list[Call]] = {}
        self.windows: dict[Tensor, Window] = {}
        self._held: dict[Tensor, list[_Rows]] = {}
        self._rings: dict[Tensor, Tensor] = {}

    def _with_rows(self, origin: Tensor, rows: range) -> Tensor:
        return origin.resized(self.sweep.advances[origin].axis, len(rows))

    def _counted(self, turns: range) -> range:
        """Count turns from the sweep's first."""
        return shifted(turns, -self.sweep.turns.start)

    def _window(self, origin: Tensor, rows: range) -> Tensor:
        """Return some rows of a source or of an output."""
        axis, advance = self.sweep.advances[origin]
        first = Span(axis, shifted(rows, self.sweep.turns.start * advance))
        self.windows[tensor := self._with_rows(origin, rows)] = Window(origin, first, advance)
        return tensor

    def _view(self, origin: Tensor, held: _Rows, rows: range, result: Tensor) -> Tensor:
        axis, corner = self.sweep.advances[origin].axis, (0,) * len(origin.shape)
        view = View.at(replaced(corner, axis, rows.start - held.rows.start))
        self.steps.append(Step(view, (held.tensor,), result))
        return result

    def _in_ring(self, origin: Tensor, rows: range, age: int) -> Tensor:
        """Return rows of the frame that were new `age` turns ago."""
        (axis, advance), ring = self.sweep.advances[origin], self._rings[origin]
        slot = min(self.sweep.histories[origin], advance)
        start = self.sweep.slabs[origin][0].rows.stop - age * advance - slot
        slots, tensor = ring.shape[axis] // slot, self._with_rows(origin, rows)
        within = Span(axis, shifted(rows, -start))
        self.windows[tensor] = Window(ring, within, slot, (slots, -age % slots))
        return tensor

    def _recalled(self, origin: Tensor, rows: range) -> list[Tensor]:
        """Return some rows of a history, oldest first, as a tensor for each slot that they meet."""
        new, pieces = self.sweep.slabs[origin][0].rows, []
        for age in range(ceil_div(new.start - rows.start, len(new)), 0, -1):
            then = shifted(new, -age * len(new))
            if common := range(max(then.start, rows.start), min(then.stop, rows.stop)):
                pieces.append(self._in_ring(origin, common, age))
        return pieces

    def _joined(self, origin: Tensor, pieces: Sequence[Tensor], rows: range) -> _Rows:
        if len(pieces) == 1:
            return _Rows(pieces[0], rows)
        axis, advance = self.sweep.advances[origin]
        step = Step(Concat(axis), tuple(pieces), self._with_rows(origin, rows))
        self.steps.append(step)
        self._only_in(turns_meeting(range(origin.shape[axis]), rows, advance), step)
        return _Rows(step.result, rows)

    def _only_in(self, turns: range, step: Step) -> None:
        inputs = [(tensor, None) for tensor in step.inputs]
        self.calls[step.result] = [Call(self._counted(turns), step.operation, inputs)]

    def _read(self, origin: Tensor, rows: range) -> Tensor:
        if origin not in self._held:
            return self._window(origin, rows)
        held = next((h for h in self._held[origin] if hull([h.rows, rows]) == h.rows), None)
        if held is None:
            self._held[origin].append(
                held := self._joined(origin, self._recalled(origin, rows), rows)
            )
        if held.rows == rows:
            return held.tensor
        return self._view(origin, held, rows, self._with_rows(origin, rows))

    def _with_history(self, origin: Tensor, slab: Slab, new: Tensor) -> _Rows:
        """Put the old rows that are read with the new ones before them, and store the new ones."""
        (axis, advance), history = self.sweep.advances[origin], self.sweep.histories[origin]
        reaches, rows = self.sweep.reaches[origin], slab.rows
        near = hull([rows, *(reach for reach in reaches if reach.stop > rows.start)])
        # Other readers come later in the turn, so the new rows must not take their slot.
        has_late_readers = any(reach.start < near.start for reach in reaches)
        slots, slot = ceil_div(history, advance) + has_late_readers, min(history, advance)
        self._rings[origin] = origin.resized(axis, slots * slot)
        held = self._joined(
            origin, [*self._recalled(origin, range(near.start, rows.start)), new], near
        )
        stored = self._view(origin, held, rows[-slot:], self._in_ring(origin, rows[-slot:], 0))
        self._only_in(slab.turns, self.steps[-1])
        self.outputs.append(stored)
        return held

    def _call(self, step: Step, slab: Slab, run: Run, inputs: Mapping[int, _Rows]) -> Call:
        def within(origin: Tensor, rows: range | None, held: range) -> Span | None:
            axis = self.sweep.advances[origin].axis if rows else 0
            return Span(axis, shifted(rows, -held.start)) if rows and rows != held else None

        read = [
            (inputs[i].tensor, within(step.inputs[i], rows, inputs[i].rows))
            for i, rows in run.windows.items()
        ]
        is_reduction = measured(step) is not step.result
        result = None if is_reduction else within(step.result, run.rows, slab.rows)
        return Call(self._counted(run.turns), run.operation, read, result, run.phases)

    def _compute(self, step: Step, slab: Slab) -> Tensor:
        inputs = {}
        for i, tensor in enumerate(step.inputs):
            if reach := slab.reach(i):
                inputs[i] = _Rows(self._read(tensor, reach), reach)
            elif any(i in run.windows for run in slab.runs):
                inputs[i] = _Rows(tensor, range(0))
        origin, operation = step.result, slab.runs[0].operation
        if origin not in self.sweep.graph.outputs:
            result = self._with_rows(origin, slab.rows)
        else:
            is_reduction = measured(step) is not origin
            self.outputs.append(
                result := origin if is_reduction else self._window(origin, slab.rows)
            )
        axis = self.sweep.advances[origin].axis
        is_moved_view = isinstance(operation, View) and (
            operation.axes[axis][0] is None or operation.axes[axis][1] < 1
        )
        if is_moved_view or operation == Concat(axis):
            operation = _Copy()
        tensors = tuple(each.tensor for each in inputs.values())
        self.steps.append(Step(operation, tensors, result, step.number))
        self.calls[result] = [self._call(step, slab, run, inputs) for run in slab.runs]
        return result

    def add(self, step: Step) -> None:
        origin = step.result
        if origin not in self.sweep.advances:
            self.steps.append(step)
        for slab in self.sweep.slabs.get(origin, ()):
            held = _Rows(self._compute(step, slab), slab.rows)
            if self.sweep.histories.get(origin):
                held = self._with_history(origin, slab, held.tensor)
            self._held.setdefault(origin, []).append(held)


def turn_graph(graph: Graph, rolling: Rolling | None) -> TurnGraph:
    """A graph that does not roll is its own single turn."""
    if rolling is None or (rates := find_rates(graph, rolling.axis)) is None:
        return TurnGraph(graph, 1, {}, {})
    rows = round_up(rolling.rows, least_rows(rates))
    builder = _Builder(sweep := Sweep(graph, rates, rows))
    for step in graph.steps:
        builder.add(step)
    graph = Graph(tuple(builder.steps), ()).leading_to(builder.outputs)
    return TurnGraph(graph, len(sweep.turns), builder.calls, builder.windows, -sweep.turns.start)
