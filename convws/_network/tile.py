"""One kind of tile: its graph, placed in memory and joined into one native program."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from convws._core.geometry import Layout, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu.program import Program
from convws._cpu.schedule import Place, Schedule, in_turn
from convws._memory.arena import place
from convws._network import operations as ops
from convws._network.crop import Cropped
from convws._network.graph import Step, Tensor
from convws._network.lowering import Lowered, Lowerer
from convws._network.storage import Home, buffers_of, find_homes, is_view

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
        inside = [(n * (not out), *life) for (n, *life), out in zip(intervals, is_out)]
        arena = place(inside, capacity, ALIGNMENT)  # type: ignore[arg-type]
        is_out = [out or offset is None for out, offset in zip(is_out, arena.offsets)]
        outside = [(n * out, *life) for (n, *life), out in zip(intervals, is_out)]
        spill = place(outside if any(is_out) else [], alignment=ALIGNMENT)  # type: ignore[arg-type]
        places = [
            ("spill", spill.offsets[i] or 0) if out else ("arena", arena.offsets[i] or 0)
            for i, out in enumerate(is_out)
        ]
        return cls(
            intervals, places, arena.size, spill.size, arena.lower_bound, arena.fragmented_bytes
        )

    @property
    def spilled(self) -> list[Interval]:
        return [each for each, (tier, _) in zip(self.intervals, self.places) if tier == "spill"]


class Tile:
    """Its program's operands are "arena", "spill", and a name for each end."""

    def __init__(
        self,
        cropped: Cropped,
        layouts: Mapping[Tensor, Layout],
        lowerer: Lowerer,
        capacity: int | None,
    ) -> None:
        """`layouts` has the ends that lie in memory, by their origins. The others are copied."""
        self.graph, self.ends = graph, ends = cropped
        given = {
            tensor: layouts[origin] for tensor, (origin, _) in ends.items() if origin in layouts
        }
        for tensor in ends.keys() - given.keys():
            tensor.inner_axis = -1
        self._homes = find_homes(graph, given)
        steps = {i: step for i, step in enumerate(graph.steps) if not is_view(step, graph)}
        lowered = {i: self._lower(step, lowerer) for i, step in steps.items()}
        self.algorithms = {i: each.algorithm for i, each in lowered.items()}
        self.forms = [form for each in lowered.values() for form in each.forms]

        # All steps share one scratch, which then stays in the cache. It is the last interval.
        scratch = max(each.schedule.nbytes for each in lowered.values())
        buffers = buffers_of(self._homes)
        intervals = [(b.nbytes, b.start, b.stop) for b in buffers]
        intervals.append((scratch, 0, len(graph.steps)))
        self.tiers = Tiers.of(intervals, capacity)
        self._bases = {buffer: Place(*at) for buffer, at in zip(buffers, self.tiers.places)}
        self.names = {tensor: f"end {i}" for i, tensor in enumerate(given)}
        self._bases |= {self._homes[t].buffer: Place(name) for t, name in self.names.items()}

        whole = in_turn(*(self._bind(lowered[i].schedule, step) for i, step in steps.items()))
        whole.check([*self.names.values(), "arena", "spill"], math.inf)
        self.program = Program(whole.bound(workspace=Place(*self.tiers.places[-1])))
        self.is_ready = False

    def _lower(self, step: Step, lowerer: Lowerer) -> Lowered:
        operation, inputs, result, _ = step
        homes, in_place, home = self._homes, [], self._homes[result]
        if isinstance(operation, ops.Concat):
            for tensor in inputs:
                in_place.append(homes[tensor] == home)
                length = tensor.shape[operation.axis] * home.strides[operation.axis]
                home = home._replace(offset=home.offset + length)
        specs = tuple(homes[tensor].spec(tensor) for tensor in inputs)
        return lowerer.lower(operation, specs, home.spec(result), result.dtype, tuple(in_place))

    def place_of(self, tensor: Tensor) -> Place:
        home: Home = self._homes[tensor]
        constant = home.buffer.owner.constant
        base, offset = (
            Place(constant)
            if constant is not None
            else self._bases.get(home.buffer, Place("arena"))
        )
        return Place(base, offset + home.offset)

    def _bind(self, schedule: Schedule, step: Step) -> Schedule:
        places = {str(i): self.place_of(tensor) for i, tensor in enumerate(step.inputs)}
        return schedule.bound(**places, y=self.place_of(step.result), residual=places.get("1"))

    def prepare(self) -> None:
        for form in self.forms:
            form.fill()
        self.is_ready = True
