"""One variant of tile: its graph, placed in memory and joined into one schedule."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from convws._core.geometry import Layout, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu.program import Program
from convws._cpu.schedule import Place, Schedule, in_turn
from convws._memory.arena import place
from convws._network.building.graph import Step, Tensor
from convws._network.building.operation import Lowered
from convws._network.operators.joining import Concat
from convws._network.operators.views import is_view
from convws._network.planning.crop import Cropped
from convws._network.planning.lowering import Lowerer
from convws._network.planning.storage import Location, allocations_of, locate_tensors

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

    @property
    def spilled(self) -> list[Interval]:
        return [each for each, (tier, _) in zip(self.intervals, self.places) if tier == "spill"]


class TileProgram:
    """Its schedule's operands are "arena", "spill", and the `operands` that lie in memory."""

    def __init__(
        self,
        layouts: Mapping[Tensor, Layout],
        lowerer: Lowerer,
        capacity: int | None,
        cropped: Cropped,
        limits: tuple[float, int],
    ) -> None:
        """Sources and outputs whose origins have no `layouts` are copied into the arena."""
        self.graph, self.origins = graph, origins = cropped
        given = {t: layouts[origin] for t, (origin, _) in origins.items() if origin in layouts}
        for tensor in origins.keys() - given.keys():
            tensor.inner_axis = -1
        self._locations = locate_tensors(graph, given)
        steps = {i: step for i, step in enumerate(graph.steps) if not is_view(step, graph.outputs)}
        lowered = {i: self._lower(step, lowerer, limits) for i, step in steps.items()}
        self.algorithms = {i: each.algorithm for i, each in lowered.items()}
        self.forms = [form for each in lowered.values() for form in each.forms]

        # All steps share one scratch, which then stays in the cache. It is the last interval.
        scratch = max(each.schedule.nbytes for each in lowered.values())
        allocations = allocations_of(self._locations)
        intervals = [(b.nbytes, b.start, b.stop) for b in allocations]
        intervals.append((scratch, 0, len(graph.steps)))
        self.tiers = Tiers.of(intervals, capacity)
        self._bases = {
            allocation: Place(*at) for allocation, at in zip(allocations, self.tiers.places)
        }
        names = {t: f"{id(origins[t][0])} {origins[t][1]}" for t in given}  # alike in every variant
        self.operands = {name: origins[tensor] for tensor, name in names.items()}
        self._bases |= {self._locations[t].allocation: Place(name) for t, name in names.items()}

        whole = in_turn(*(self._bind(lowered[i].schedule, step) for i, step in steps.items()))
        whole.check([*self.operands, "arena", "spill"], math.inf)
        self.schedule = whole.bound(workspace=Place(*self.tiers.places[-1]))
        self.program = Program(self.schedule)

    def _lower(self, step: Step, lowerer: Lowerer, limits: tuple[float, int]) -> Lowered:
        operation, inputs, result, _ = step
        locations, in_place, location = self._locations, [], self._locations[result]
        if isinstance(operation, Concat):
            for i, tensor in enumerate(inputs):
                if locations[tensor] == location:
                    in_place.append(i)
                length = tensor.shape[operation.axis] * location.strides[operation.axis]
                location = location._replace(offset=location.offset + length)
        specs = tuple(locations[tensor].spec(tensor) for tensor in inputs)
        return lowerer.lower(
            operation, specs, location.spec(result), result.dtype, limits, tuple(in_place)
        )

    def place_of(self, tensor: Tensor) -> Place:
        location: Location = self._locations[tensor]
        constant = location.allocation.owner.constant
        base, offset = (
            Place(constant)
            if constant is not None
            else self._bases.get(location.allocation, Place("arena"))
        )
        return Place(base, offset + location.offset)

    def _bind(self, schedule: Schedule, step: Step) -> Schedule:
        places = {str(i): self.place_of(tensor) for i, tensor in enumerate(step.inputs)}
        return schedule.bound(**places, y=self.place_of(step.result), residual=places.get("1"))
