"""One variant of tile: its graph, placed in memory and joined into one schedule."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from convws._core.arrays import Spec
from convws._core.geometry import Layout, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu.program import Program
from convws._cpu.schedule import Place, Schedule, in_turn
from convws._memory.arena import place
from convws._network.building.graph import Step, Tensor
from convws._network.building.operation import Lowered, replaced
from convws._network.building.weights import PackedForm, Weights
from convws._network.operators.joining import Concat
from convws._network.operators.layers import Convolve
from convws._network.operators.views import is_view
from convws._network.planning.crop import Cropped
from convws._network.planning.lowering import Lowerer
from convws._network.planning.rolling import Rolling, hull
from convws._network.planning.storage import allocations_of, locate_tensors
from convws._network.planning.turn_graph import Call, turn_graph
from convws._tiler.grid import Span

Interval = tuple[int, int, int]  # bytes, the first step, and the step after the last


class Tiers(NamedTuple):
    """Intervals in an arena, and in a spill for those that do not fit it."""

    intervals: Sequence[Interval]
    places: Sequence[tuple[str, int]]  # "arena" or "spill", and an offset
    arena_bytes: int
    spill_bytes: int
    lower_bound: int
    fragmented_bytes: int

    @classmethod
    def of(
        cls, intervals: Sequence[Interval], capacity: int | None, spilled: Sequence[bool] = ()
    ) -> "Tiers":
        intervals = [
            (round_up(nbytes, ALIGNMENT), start, stop) for nbytes, start, stop in intervals
        ]
        is_out = spilled or [False] * len(intervals)
        inside = [(0 if out else n, *life) for (n, *life), out in zip(intervals, is_out)]
        arena = place(inside, capacity, ALIGNMENT)  # type: ignore[arg-type]
        is_out = [out or offset is None for out, offset in zip(is_out, arena.offsets)]
        outside = [(n if out else 0, *life) for (n, *life), out in zip(intervals, is_out)]
        spill = place(outside if any(is_out) else [], alignment=ALIGNMENT)  # type: ignore[arg-type]
        places = [
            ("spill", spill.offsets[i] or 0) if out else ("arena", arena.offsets[i] or 0)
            for i, out in enumerate(is_out)
        ]
        return cls(
            intervals, places, arena.size, spill.size, arena.lower_bound, arena.fragmented_bytes
        )


class TileProgram:
    """Its schedule's operands are "arena", "spill", and the `operands`: its sources and outputs.

    One whose origin has no layout lies in a file, and has a buffer among the `copies`.
    """

    def __init__(
        self,
        layouts: Mapping[Tensor, Layout],
        lowerer: Lowerer,
        capacity: int | None,
        cropped: Cropped,
        rolling: Rolling | None,
        limits: tuple[float, int],
    ) -> None:
        self.origins, self.outputs = cropped.origins, cropped.graph.outputs
        self.turn = turn = turn_graph(cropped.graph, rolling)
        self.names = {t: f"{id(origin)} {parts}" for t, (origin, parts) in self.origins.items()}
        self.operands = {name: self.origins[tensor] for tensor, name in self.names.items()}
        self.turns_per_copy = rolling.turns_per_copy if rolling else 1
        in_files = (t for t, (origin, _) in self.origins.items() if origin not in layouts)
        self.copies = {tensor: self._copy_of(tensor) for tensor in in_files}
        self._layouts = {t: layouts[o] for t, (o, _) in self.origins.items() if o in layouts}
        self._layouts |= {t: Layout(t.dtype, copy.strides) for t, copy in self.copies.items()}
        given = {t: self._layout(window.tensor) for t, window in turn.windows.items()}
        self._locations = locate_tensors(graph := turn.graph, self._layouts | given)

        steps = {i: step for i, step in enumerate(graph.steps) if not is_view(step, graph.outputs)}
        self.forms: dict[PackedForm, Weights] = {}
        self.multiplications = 0.0
        lowered = {i: list(self._lower(step, lowerer, limits)) for i, step in steps.items()}
        self.algorithms = {i: calls[0][1].algorithm for i, calls in lowered.items()}

        # All steps share one scratch, which then stays in the cache. It is the last interval.
        scratch = max(each.schedule.nbytes for calls in lowered.values() for _, each in calls)
        allocations = allocations_of(self._locations)
        *offsets, self.history_bytes = itertools.accumulate(
            (round_up(ring.nbytes, ALIGNMENT) for ring in turn.rings), initial=0
        )
        lasting = (*(copy.nbytes for copy in self.copies.values()), self.history_bytes, scratch)
        intervals = [(b.nbytes, b.start, b.stop) for b in allocations]
        intervals += ((nbytes, 0, len(graph.steps)) for nbytes in lasting)
        self.tiers = Tiers.of(intervals, capacity)
        *places, (tier, rings), workspace = (Place(*at) for at in self.tiers.places)
        self._bases = dict(zip(allocations, places))
        self.buffers = dict(zip(self.copies, places[len(allocations) :]))
        self.buffers |= {ring: Place(tier, rings + at) for ring, at in zip(turn.rings, offsets)}

        self._moving: dict[str, tuple[Place, int]] = {}  # where each starts, and its pitch
        parts = [(steps[i], call) for i in steps for call in lowered[i]]
        # For each action of a turn: its step's number, and its algorithm.
        self.labels = [
            (s.number, each.algorithm) for s, (_, each) in parts for _ in each.schedule.steps
        ]
        whole = in_turn(*(self._bind(step, *call) for step, call in parts))
        if turn.calls:
            whole = self._rolled(whole)
        whole.check([*self.operands, "arena", "spill"], math.inf)
        self.schedule = whole.spread_out().bound(workspace=workspace)
        self.program = Program(self.schedule)

    def rows_of(self, tensor: Tensor, turns: range) -> Span | None:
        """Return what some turns read or write of an operand, which may reach outside it."""
        own = [window for window in self.turn.windows.values() if window.tensor is tensor]
        if not own or any(tensor in step.inputs for step in self.turn.graph.steps):
            return None
        rows, advance = hull(window.rows.elements for window in own), own[0].advance
        moved = range(rows.start + turns[0] * advance, rows.stop + turns[-1] * advance)
        return Span(own[0].rows.axis, moved)

    def _copy_of(self, tensor: Tensor) -> Spec:
        shape = tensor.shape
        if rows := self.rows_of(tensor, range(self.turns_per_copy)):
            shape = replaced(shape, rows.axis, min(len(rows.elements), shape[rows.axis]))
        return Spec.contiguous(shape, tensor.dtype)

    def _layout(self, tensor: Tensor) -> Layout:
        return self._layouts.get(tensor) or Layout(tensor.dtype, tensor.dense_strides())

    def _spec(self, tensor: Tensor, part: Span | None) -> Spec:
        spec = self._locations[tensor].spec(tensor)
        if part is None:
            return spec
        return spec._replace(shape=replaced(spec.shape, part.axis, len(part.elements)))

    def _in_place(self, step: Step) -> Iterator[int]:
        """Yield the inputs of a concatenation that are written straight into its result."""
        if isinstance(step.operation, Concat):
            location, axis = self._locations[step.result], step.operation.axis
            for i, tensor in enumerate(step.inputs):
                if self._locations[tensor] == location:
                    yield i
                length = tensor.shape[axis] * location.strides[axis]
                location = location._replace(offset=location.offset + length)

    def _lower(
        self, step: Step, lowerer: Lowerer, limits: tuple[float, int]
    ) -> Iterator[tuple[Call, Lowered]]:
        """The call with the most work comes first, since it chooses the layer's algorithm."""

        def work(call: Call) -> int:
            return len(call.turns) * self._spec(step.result, call.result).nbytes

        in_place, result = tuple(self._in_place(step)), step.result
        for call in sorted(self.turn.calls_of(step), key=work, reverse=True):
            inputs = tuple(self._spec(*each) for each in call.inputs)
            spec, operation = self._spec(result, call.result), call.operation
            lowered = lowerer.lower(operation, inputs, spec, result.dtype, limits, in_place)
            if isinstance(operation, Convolve):
                self.forms |= dict.fromkeys(lowered.forms, operation.weights)
            turns = range(self.turn.turns)[max(call.turns.start, 0) : call.turns.stop]
            self.multiplications += len(turns) * operation.multiplications(spec.shape)
            yield call, lowered

    def _outer_place(self, tensor: Tensor) -> Place:
        """Return where a tensor lies that no turn computes for itself."""
        if tensor.constant is not None:
            return Place(tensor.constant)
        if tensor in self.names:
            return Place(self.names[tensor])
        return self.buffers.get(tensor, Place("arena"))  # or it has no bytes

    def _place(self, tensor: Tensor, part: Span | None) -> Place:
        allocation, offset, _, strides = self._locations[tensor]
        offset += part.elements.start * strides[part.axis] if part else 0
        if (owner := allocation.owner) in self.turn.windows:
            return Place(f"window {id(owner)}", offset)
        base, start = self._bases.get(allocation) or self._outer_place(owner)
        return Place(base, start + offset)

    def _bind(self, step: Step, call: Call, lowered: Lowered) -> Schedule:
        places = {str(i): self._place(*each) for i, each in enumerate(call.inputs)}
        places["y"] = self._place(step.result, call.result)
        if any(call.phases):
            (first, growth), name = call.phases, f"phases {len(self._moving)}"
            table = first + growth * np.arange(len(call.turns) if growth else 1, dtype=np.int64)
            pitch = table.itemsize if growth else 0
            self._moving[name] = Place(table, -call.turns.start * pitch), pitch
            places["phase"] = Place(name)
        schedule = lowered.schedule.bound(**places, residual=places.get("1"))
        return schedule.only_in(call.turns) if self.turn.calls else schedule

    def _rolled(self, turn: Schedule) -> Schedule:
        moving, rings = self._moving, dict[str, tuple[int, int]]()
        for tensor, (outer, rows, advance, ring) in self.turn.windows.items():
            (base, offset), stride = (
                self._outer_place(outer),
                self._layout(outer).strides[rows.axis],
            )
            start = Place(base, offset + rows.elements.start * stride)
            moving[name := f"window {id(tensor)}"] = start, advance * stride
            rings |= {name: ring} if ring else {}
        pitches = {name: pitch for name, (_, pitch) in moving.items()}
        starts = {name: start for name, (start, _) in moving.items()}
        return turn.rolled(self.turn.turns, pitches, rings).bound(**starts)
