"""What `net.plan` returns, and `print` shows."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from convws._core.geometry import Shape, ceil_div
from convws._core.plan import format_bytes
from convws._network.building.graph import Tensor
from convws._network.operators.norms import Moments
from convws._network.operators.views import Reshape, View
from convws._network.planning.arena_plan import ArenaPlan, PlannedStage
from convws._network.planning.tile_program import Interval, Tiers

_WIDTH = 40


@dataclass(frozen=True)
class NetworkPlan:
    """Shapes come in a tuple if the model returns one."""

    output_shape: Any
    batch_tile: int
    tile_shape: Any
    enlarged: bool
    arena_bytes: int
    spilled_bytes: int
    _lower_bound: int = field(repr=False)
    _table: str = field(repr=False)

    def __str__(self) -> str:
        return self._table


def _live_bytes(intervals: Sequence[Interval], step: int) -> int:
    return sum(nbytes for nbytes, start, stop in intervals if start <= step < stop)


def _picture(tiers: Tiers, step: int) -> str:
    """Draw the arena during one step: a letter for each tensor, `#` for scratch."""
    marks, scale = ["."] * _WIDTH, _WIDTH / max(tiers.arena_bytes, 1)
    for slot in reversed(range(len(tiers.places))):  # tensors are drawn over scratch
        (nbytes, start, stop), (tier, offset) = tiers.intervals[slot], tiers.places[slot]
        if tier == "arena" and nbytes and start <= step < stop:
            mark = "#" if slot == len(tiers.places) - 1 else string.ascii_letters[slot % 52]
            first = int(offset * scale)
            count = max(1, round((offset + nbytes) * scale) - first)
            marks[first : first + count] = mark * count
    spilled = _live_bytes(tiers.spilled, step)
    return "".join(marks) + (f" +{format_bytes(spilled)} spilled" if spilled else "")


def _rows(stage: PlannedStage) -> Iterator[tuple[str, ...]]:
    tile = stage.typical
    for i, algorithm in tile.algorithms.items():
        operation, _, result, number = tile.graph.steps[i]
        live = _live_bytes(tile.tiers.intervals, i)
        name = "copy" if isinstance(operation, View) else operation.name
        label = "-" if number is None else str(number)
        yield (
            label,
            name,
            algorithm or "-",
            str(result.shape),
            format_bytes(live),
            _picture(tile.tiers, i),
        )


def _reasons(plan: ArenaPlan) -> Iterator[str]:
    """Name what is kept whole, and the steps that force it."""
    steps = {step.result: step for step in plan.graph.steps}

    def name(tensor: Tensor) -> str:
        return f"step {steps[tensor].number} ({steps[tensor].operation.name})"

    is_tiled = plan.is_enlarged or len(plan.stages) > 1
    forcing = [t for t, s in steps.items() if isinstance(s.operation, (Moments, Reshape))]
    if forcing and is_tiled:
        yield f"all of the image is needed by {', '.join(map(name, forcing))}"
    for tensor, (tier, _) in zip(plan.kept, plan.tiers.places):
        if not isinstance(steps[tensor].operation, Moments):
            size = format_bytes(tensor.nbytes)
            yield f"the result of {name(tensor)} is kept whole: {size} in the {tier}"
    if plan.is_enlarged:
        yield "smaller tiles would be all overhead, or make the work over four times the whole"


def explain(plan: ArenaPlan, shapes: Sequence[Shape], returns_tuple: bool) -> NetworkPlan:
    own, last = plan.tiers.places[len(plan.kept) :: 2], plan.stages[-1]
    kept = plan.tiers.intervals[: len(plan.kept)]
    lower_bound = max(_live_bytes(kept, i) + s.lower_bound for i, s in enumerate(plan.stages))
    spilled = sum(n for (n, *_), (tier, _) in zip(kept, plan.tiers.places) if tier == "spill")
    fragmented = plan.tiers.fragmented_bytes
    for stage, (tier, _) in zip(plan.stages, own):
        spilled += sum(n for n, *_ in stage.typical.tiers.spilled)
        spilled += stage.arena_bytes if tier == "spill" else 0
        fragmented += stage.typical.tiers.fragmented_bytes

    header = ("step", "operation", "algorithm", "shape", "live", "arena (# is scratch)")
    tables = [list(_rows(stage)) for stage in plan.stages]
    widths = [max(map(len, column)) for column in zip(header, *(r for t in tables for r in t))]
    lines = [
        f"batch tile {plan.samples}{' (enlarged)' if plan.is_enlarged else ''}, "
        f"arena {format_bytes(plan.tiers.arena_bytes)}, lower bound {format_bytes(lower_bound)}",
        "  ".join(map(str.ljust, header, widths)).rstrip(),
    ]
    for stage, table in zip(plan.stages, tables):
        if len(tables) > 1 or stage.grid.total > 1:
            lines.append(
                f"in {stage.grid.total} tiles of {stage.extents}:"
                if stage.grid.total > 1
                else "whole:"
            )
        lines += ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    lines += _reasons(plan)
    lines.append(
        f"spilled {format_bytes(spilled)}, "
        f"of which {format_bytes(fragmented)} only through fragmentation"
    )
    if spilled and not plan.limits.has_spill_pool:
        lines.append("spills go to pool, beside the arena, and save no memory: pass a spill_pool")

    sides = list(zip(last.extents, last.stage.shape))
    tiles = [
        (
            *(ceil_div(n * extent, size or 1) for n, (extent, size) in zip(t.shape, sides)),
            *t.shape[len(sides) :],
        )
        for t in plan.graph.outputs
    ]
    return NetworkPlan(
        output_shape=tuple(shapes) if returns_tuple else shapes[0],
        batch_tile=plan.samples,
        tile_shape=tuple(tiles) if returns_tuple else tiles[0],
        enlarged=plan.is_enlarged,
        arena_bytes=plan.tiers.arena_bytes,
        spilled_bytes=spilled,
        _lower_bound=lower_bound,
        _table="\n".join(lines),
    )
