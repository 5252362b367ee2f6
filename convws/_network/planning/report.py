"""What `net.plan` returns, and `print` shows."""

import math
import string
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from convws._args.call import logger
from convws._core.geometry import Shape, ceil_div
from convws._core.plan import MIB, format_bytes
from convws._network.building.graph import Step
from convws._network.building.operation import replaced
from convws._network.building.trace import Trace
from convws._network.limits import WorkspaceWarning
from convws._network.operators.layers import own_weight_bytes
from convws._network.operators.norms import Moments
from convws._network.operators.views import Reshape, View
from convws._network.planning.arena_plan import ArenaPlan, PlannedStage
from convws._network.planning.jobs import Job
from convws._network.planning.stage_costs import MOST_WORK
from convws._network.planning.tile_program import Interval, Tiers

_WIDTH = 40
_QUIET_EXCESS = 64 * MIB  # a plan that is over its budget by more gives a warning
_MOST_NAMED = 3  # steps in one line of the summary


@dataclass(frozen=True)
class NetworkPlan:
    """Shapes come in a tuple if the model returns one."""

    output_shape: Any
    batch_tile: int
    tile_shape: Any
    enlarged: bool
    arena_bytes: int
    spilled_bytes: int
    work: float
    _lower_bound: int = field(repr=False)
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def _live_bytes(intervals: Sequence[Interval], step: int) -> int:
    return sum(nbytes for nbytes, start, stop in intervals if start <= step < stop)


def _picture(tiers: Tiers, live: Sequence[int]) -> str:
    """Draw the arena while some intervals are live: a letter for each, `#` for scratch."""
    marks, scale, spilled = ["."] * _WIDTH, _WIDTH / max(tiers.arena_bytes, 1), 0
    for slot in reversed(live):  # tensors are drawn over scratch
        (nbytes, *_), (tier, offset) = tiers.intervals[slot], tiers.places[slot]
        if tier == "spill":
            spilled += nbytes
        elif nbytes:
            mark = "#" if slot == len(tiers.places) - 1 else string.ascii_letters[slot % 52]
            first = int(offset * scale)
            count = max(1, round((offset + nbytes) * scale) - first)
            marks[first : first + count] = mark * count
    return "".join(marks) + (f" +{format_bytes(spilled)} spilled" if spilled else "")


def _rows(stage: PlannedStage) -> Iterator[tuple[str, ...]]:
    tile, live = stage.typical, defaultdict(list)
    for slot, (_, start, stop) in enumerate(tile.tiers.intervals):
        for step in range(start, stop):
            live[step].append(slot)
    for i, algorithm in tile.algorithms.items():
        operation, _, result, number = tile.turn.graph.steps[i]
        if number is None and tile.turn.calls:
            continue  # it stores or recalls a history
        yield (
            "-" if number is None else str(number),
            "copy" if isinstance(operation, View) else operation.name,
            algorithm or "-",
            str(result.shape),
            format_bytes(sum(tile.tiers.intervals[slot][0] for slot in live[i])),
            _picture(tile.tiers, live[i]),
        )


def _named(steps: Sequence[Step]) -> str:
    names = ", ".join(f"step {s.number} ({s.operation.name})" for s in steps[:_MOST_NAMED])
    return names + (f" and {len(steps) - _MOST_NAMED} more" if len(steps) > _MOST_NAMED else "")


def _whole_image(plan: ArenaPlan) -> Iterator[str]:
    forcing = [s for s in plan.graph.steps if isinstance(s.operation, (Moments, Reshape))]
    if forcing and (plan.is_enlarged or len(plan.stages) > 1):
        yield f"all of the image is needed by {_named(forcing)}"


def _cause_of_excess(plan: ArenaPlan) -> str:
    """Say what takes the memory of an enlarged plan, during the stage that needs most."""

    def kept_during(index: int) -> list[Step]:
        own = (s for s in plan.graph.steps if index in plan.kept.get(s.result, ()))
        return sorted(own, key=lambda step: -step.result.nbytes)

    kept = plan.tiers.intervals[: len(plan.kept)]
    needs = [_live_bytes(kept, i) + stage.arena_bytes for i, stage in enumerate(plan.stages)]
    stage = plan.stages[index := needs.index(max(needs))]
    if (nbytes := _live_bytes(kept, index)) > stage.arena_bytes:
        cause = (
            f"the results of {_named(kept_during(index))} are kept whole, in {format_bytes(nbytes)}"
        )
    elif 2 * (nbytes := stage.typical.history_bytes) > stage.arena_bytes:
        cause = f"the rows that later steps still need take {format_bytes(nbytes)}"
    elif _tile_extents(stage) == stage.stage.shape:
        cause = f"tensors are kept whole, in {format_bytes(stage.arena_bytes)}"
    else:
        cause = f"a tile of {_tile_extents(stage)} takes {format_bytes(stage.arena_bytes)}"
    limit = f"with less, the work would be over {MOST_WORK} times the whole, or all overhead"
    return "; ".join([cause, *_whole_image(plan), limit])


def tell_of_excess(plan: ArenaPlan, stacklevel: int) -> None:
    """Log that an enlarged plan is about to run; and warn, the first time, if it is far over."""
    needed = format_bytes(plan.nbytes)
    logger.info("workspace enlarged to %s, what the network needs at batch size 1", needed)
    if plan.nbytes - plan.limits.budget > _QUIET_EXCESS and not plan.has_warned:
        message = (
            f"this network takes {needed} on an input of shape {plan.operands[0].shape}, above its "
            f"budget of {format_bytes(int(plan.limits.budget))}: {_cause_of_excess(plan)}. For "
            "exact results within the budget, pass spill_pool=convws.WorkspacePool.on_disk(); for "
            "approximate tiles of a result that is a map of the input, pass halo"
        )
        warnings.warn(message, WorkspaceWarning, stacklevel)
        plan.has_warned = True


def _tile_extents(stage: PlannedStage) -> Shape:
    rolling = stage.rolling
    return replaced(stage.extents, rolling.axis, rolling.rows) if rolling else stage.extents


def _heading(stage: PlannedStage) -> str:
    count, rolling = stage.grid.total, stage.rolling
    tiles = f"in {count} tiles of {stage.extents}" if count > 1 else "whole"
    if rolling is None:
        return f"{tiles}:"
    return (
        f"{tiles + ', ' if count > 1 else ''}rolling along axis {rolling.axis} in "
        f"{stage.typical.turn.turns} turns of {rolling.rows}, "
        f"with {format_bytes(stage.typical.history_bytes)} of history:"
    )


def _table(plan: ArenaPlan) -> Iterator[str]:
    header = ("step", "operation", "algorithm", "shape", "live", "arena (# is scratch)")
    tables = [list(_rows(stage)) for stage in plan.stages]
    widths = [max(map(len, column)) for column in zip(header, *(r for t in tables for r in t))]
    tiers = {tensor: tier for tensor, (tier, _) in zip(plan.kept, plan.tiers.places)}
    tiers |= {plan.held: "result"} if plan.held else {}
    yield "  ".join(map(str.ljust, header, widths)).rstrip()
    for stage, table in zip(plan.stages, tables):
        if len(tables) > 1 or stage.grid.total > 1 or stage.rolling:
            yield _heading(stage)
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        for step in stage.stage.graph.steps:
            if step.result in tiers:
                size = f"{format_bytes(step.result.nbytes)} in the {tiers[step.result]}"
                yield f"the result of {_named([step])} is kept whole: {size}"


def _memory(plans: Sequence[ArenaPlan], arena: int, spilled: int) -> str:
    packed = sum(form.memory.nbytes for form in {form for plan in plans for form in plan.forms})
    weights = own_weight_bytes(plans[0].graph) + packed
    return (
        f"memory {format_bytes(arena + spilled + weights)}: arena {format_bytes(arena)}, "
        f"spilled {format_bytes(spilled)}, weights {format_bytes(weights)}"
    )


def _tile_shapes(job: Job, has_halo: bool) -> list[Shape]:
    """With a halo, a tile is what runs as an image of its own."""
    outputs = job.plan.graph.outputs
    if has_halo:
        return [tensor.shape for tensor in outputs]
    shapes = []
    for tensor in outputs:
        last = next(stage for stage in job.plan.stages if tensor in stage.stage.targets)
        sides = list(zip(_tile_extents(last), last.stage.shape))
        cut = (ceil_div(n * extent, size or 1) for n, (extent, size) in zip(tensor.shape, sides))
        shapes.append((*cut, *tensor.shape[len(sides) :]))
    return shapes


def explain(
    traced: Trace, jobs: Sequence[Job], shapes: Sequence[Shape], has_halo: bool
) -> NetworkPlan:
    """The jobs are those of one group of samples. The first is shown."""
    plans, plan = [job.plan for job in jobs], jobs[0].plan
    arena = max(each.tiers.arena_bytes for each in plans)
    spilled = max(each.tiers.spill_bytes for each in plans)
    largest = max(plans, key=lambda each: each.nbytes)
    kept = plan.tiers.intervals[: len(plan.kept)]
    lower_bound = max(_live_bytes(kept, i) + s.lower_bound for i, s in enumerate(plan.stages))
    fragmented = plan.tiers.fragmented_bytes
    fragmented += sum(stage.typical.tiers.fragmented_bytes for stage in plan.stages)

    counts = [math.prod(map(len, job.bands)) for job in jobs]
    done = sum(count * each.multiplications for count, each in zip(counts, plans))
    graph = traced.at_batch(plan.samples).graph
    whole = graph.multiplications()
    work = done / whole if whole else 1.0
    passes = f"{len(plan.stages)} passes" if len(plan.stages) > 1 else "1 pass"

    lines = [
        _memory(plans, arena, spilled),
        f"work {work:.2f} times the whole input's, in {passes}; "
        f"batch tile {plan.samples}; the arena's lower bound is {format_bytes(lower_bound)}",
    ]
    if sum(counts) > 1:
        lines.append(f"{sum(counts)} tiles with a halo run as images of their own; one is shown")
    if largest.is_enlarged:
        lines.append(f"enlarged: {_cause_of_excess(largest)}; see spill_pool and halo")
    else:
        lines += _whole_image(plan)
    if fragmented:
        lines.append(f"{format_bytes(fragmented)} are spilled only through fragmentation")
    if spilled and not plan.limits.has_spill_pool:
        lines.append("spills go to pool, beside the arena, and save no memory: pass a spill_pool")

    tiles = _tile_shapes(jobs[0], has_halo)
    if jobs[0].lengthened:
        lines.append(f"it runs as one of shape {plan.operands[0].shape}, as nearby lengths do")
        tiles = [(own[0], *map(min, own[1:], shape[1:])) for own, shape in zip(tiles, shapes)]
    return NetworkPlan(
        output_shape=tuple(shapes) if traced.returns_tuple else shapes[0],
        batch_tile=plan.samples,
        tile_shape=tuple(tiles) if traced.returns_tuple else tiles[0],
        enlarged=largest.is_enlarged,
        arena_bytes=arena,
        spilled_bytes=spilled,
        work=work,
        _lower_bound=lower_bound,
        _text="\n".join([*lines, "", *_table(plan)]),
    )
