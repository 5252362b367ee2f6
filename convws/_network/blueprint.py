"""Where every tensor and every step's scratch lies, decided before anything runs."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from convws._args.operands import Spec
from convws._core.geometry import round_up
from convws._core.plan import ALIGNMENT, MIB
from convws._memory.arena import Placement, place
from convws._network.graph import Graph, Step, Storage, Tensor, find_storage
from convws._network.operations import Scheduled

# Kept back from the batch tile: layers that are left only their least scratch run far slower.
_SCRATCH_SHARE, _SCRATCH_BYTES = 4, 4 * MIB

Interval = tuple[int, int, int]  # bytes, first step, and the step after the last


class Stretch(NamedTuple):
    """Consecutive steps whose spills overlap in time, and so share one lease.

    Leased one by one, spills could fragment a limited pool, and fail in the middle of a call.
    """

    steps: range
    nbytes: int
    offsets: dict[int, int]  # of each spilled slot, within the lease


class Blueprint(NamedTuple):
    """Slots are the tensors' storage, and then one for each step's scratch."""

    samples: int
    slot_of: dict[Tensor, int]
    slots: list[Interval]
    arena: Placement  # a slot with no offset is spilled
    budgets: list[float]  # that each step was planned under
    algorithms: list[str]
    stretches: list[Stretch]  # every step is in one

    def scratch_slot(self, step: int) -> int:
        return len(self.slots) - len(self.budgets) + step

    @property
    def spilled(self) -> list[Interval]:
        return [slot for slot, offset in zip(self.slots, self.arena.offsets) if offset is None]

    @property
    def peak_spill(self) -> int:
        return max(stretch.nbytes for stretch in self.stretches)

    @property
    def total_bytes(self) -> int:
        return self.arena.size + self.peak_spill


def live_bytes(slots: Sequence[Interval], steps: int) -> list[int]:
    live = [0] * steps
    for nbytes, start, stop in slots:
        for step in range(start, stop):
            live[step] += nbytes
    return live


def schedule_step(
    step: Step, samples: int, budget: float, threads: int, given: dict[Tensor, Spec]
) -> tuple[Scheduled, list[int]]:
    """With its inputs' offsets in their tensors, which are contiguous unless they are `given`."""
    found = [
        view.within(given.get(view.tensor) or view.tensor.spec(samples)) for view in step.inputs
    ]
    specs, offsets = zip(*found, strict=True)
    result = given.get(step.result) or step.result.spec(samples)
    if 0 in result[0]:
        return Scheduled("", 0, lambda *addresses: None), list(offsets)
    return step.operation.schedule(specs, result, step.result.dtype, budget, threads), list(offsets)


def _largest_gap(
    slots: Sequence[Interval], offsets: Sequence[int], step: int, top: float
) -> tuple[float, int]:
    """The size and offset of the largest range below `top` that is free during `step`."""
    taken = sorted(
        (at, at + n) for (n, start, stop), at in zip(slots, offsets) if n and start <= step < stop
    )
    ends, starts = [0, *(end for _, end in taken)], [*(start for start, _ in taken), top]
    return max((start - end, end) for start, end in zip(starts, ends))


def _stretches(
    slots: Sequence[Interval], offsets: Sequence[int | None], steps: int
) -> list[Stretch]:
    spilled = {slot: slots[slot] for slot, offset in enumerate(offsets) if offset is None}
    borders = {0, steps, *(step for _, *life in spilled.values() for step in life)}
    borders -= {step for _, start, stop in spilled.values() for step in range(start + 1, stop)}
    stretches = []
    for stretch in itertools.starmap(range, itertools.pairwise(sorted(borders))):
        members = [slot for slot, (_, start, _) in spilled.items() if start in stretch]
        placed = place([spilled[slot] for slot in members], alignment=ALIGNMENT)
        within = {slot: offset or 0 for slot, offset in zip(members, placed.offsets)}
        stretches.append(Stretch(stretch, placed.size, within))
    return stretches


class _Planner:
    def __init__(self, graph: Graph, budget: float, capacity: int | None, threads: int) -> None:
        self.graph, self.budget, self.capacity, self.threads = graph, budget, capacity, threads
        homes = find_storage(graph)
        slots: dict[Storage, int] = {}
        self.slot_of = {
            tensor: slots.setdefault(home, len(slots)) for tensor, home in homes.items()
        }
        self.storage = list(slots)
        self.least_scratch = [
            (round_up(schedule_step(step, 1, 0, 1, {})[0].nbytes, ALIGNMENT), i, i + 1)
            for i, step in enumerate(graph.steps)
        ]

    def tensors(self, samples: int) -> list[Interval]:
        return [
            (round_up(s.sample_bytes * samples, ALIGNMENT), s.start, s.stop) for s in self.storage
        ]

    def most_samples(self, batch: int) -> int:
        """By the live bytes alone; placing them may lower it."""
        live = live_bytes(self.tensors(1), len(self.graph.steps))
        kept = min(self.budget / _SCRATCH_SHARE, _SCRATCH_BYTES)
        rooms = (self.budget - max(kept, least) for least, *_ in self.least_scratch)
        return int(max(1, min([batch, *(room / n for room, n in zip(rooms, live) if n)])))

    def blueprint(self, samples: int) -> Blueprint:
        """Tensors go first, and each step is offered the largest gap that they leave it.

        So a step's algorithm does not depend on the threads, though the scratch that it takes does.
        """
        tensors = self.tensors(samples)
        first = place(tensors + self.least_scratch, alignment=ALIGNMENT)
        offsets = [offset or 0 for offset in first.offsets[: len(tensors)]]
        top, most = max(self.budget, first.size), math.inf
        if self.capacity is not None:
            if first.size <= self.capacity:
                top = min(top, self.capacity)
            else:  # scratch would push out tensors
                most = min(self.capacity / _SCRATCH_SHARE, _SCRATCH_BYTES)

        slots, budgets, algorithms = list(tensors), [], []
        for i, step in enumerate(self.graph.steps):
            gap, offset = _largest_gap(tensors, offsets, i, top)
            budgets.append(min(gap, most))
            scheduled, _ = schedule_step(step, samples, budgets[-1], self.threads, {})
            nbytes = max(round_up(scheduled.nbytes, ALIGNMENT), self.least_scratch[i][0])
            slots.append((nbytes, i, i + 1))
            offsets.append(offset)
            algorithms.append(scheduled.algorithm)

        placed = place(slots, self.capacity, ALIGNMENT)
        in_gaps = max(offset + slot[0] for offset, slot in zip(offsets, slots))
        fits = self.capacity is None or in_gaps <= self.capacity
        if fits and (in_gaps < placed.size or None in placed.offsets):
            placed = Placement(tuple(offsets), in_gaps, placed.lower_bound, fragmented_bytes=0)
        stretches = _stretches(slots, placed.offsets, len(budgets))
        return Blueprint(samples, self.slot_of, slots, placed, budgets, algorithms, stretches)


def make_blueprint(
    graph: Graph, batch: int, budget: float, capacity: int | None, spill_limit: float, threads: int
) -> Blueprint:
    """For the most samples that fit `budget` and `spill_limit`, or else for one."""
    planner = _Planner(graph, budget, capacity, threads)
    blueprint = planner.blueprint(planner.most_samples(batch))
    while blueprint.samples > 1:
        limits = (budget, blueprint.total_bytes), (spill_limit, blueprint.peak_spill)
        share = min((limit / needed for limit, needed in limits if needed > limit), default=1)
        if share == 1:
            break
        blueprint = planner.blueprint(max(1, int(blueprint.samples * max(share, 0.5))))
    return blueprint
