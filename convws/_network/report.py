"""What `print(net)` shows."""

import string

from convws._core.plan import format_bytes
from convws._network.blueprint import Blueprint, live_bytes
from convws._network.graph import Graph

_WIDTH = 40


def _picture(blueprint: Blueprint, step: int) -> str:
    """The arena during one step: a letter for each tensor, `#` for scratch."""
    cells, scale = ["."] * _WIDTH, _WIDTH / max(blueprint.arena.size, 1)
    for slot in reversed(range(len(blueprint.slots))):  # tensors are drawn over scratch
        (nbytes, start, stop), offset = blueprint.slots[slot], blueprint.arena.offsets[slot]
        if offset is not None and nbytes and start <= step < stop:
            mark = "#" if slot >= blueprint.scratch_slot(0) else string.ascii_letters[slot % 52]
            first = int(offset * scale)
            count = max(1, round((offset + nbytes) * scale) - first)
            cells[first : first + count] = mark * count
    return "".join(cells)


def describe_network(
    graph: Graph, blueprint: Blueprint, enlarged: bool, spills_to_pool: bool
) -> str:
    warning = "spills go to pool, beside the arena, and save no memory: pass a spill_pool"
    count = len(graph.steps)
    live, spilled = live_bytes(blueprint.slots, count), live_bytes(blueprint.spilled, count)
    rows = [("step", "operation", "algorithm", "shape", "live", "arena (# is scratch)")]
    for i, step in enumerate(graph.steps):
        shape = str(step.result.spec(blueprint.samples)[0])
        picture = _picture(blueprint, i)
        if spilled[i]:
            picture += f" +{format_bytes(spilled[i])} spilled"
        algorithm = blueprint.algorithms[i] or "-"
        rows.append((str(i), step.operation.name, algorithm, shape, format_bytes(live[i]), picture))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        [
            f"batch tile {blueprint.samples}{' (enlarged)' * enlarged}, "
            f"arena {format_bytes(blueprint.arena.size)}, "
            f"lower bound {format_bytes(blueprint.arena.lower_bound)}",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
            f"spilled {format_bytes(sum(slot[0] for slot in blueprint.spilled))}, of which "
            f"{format_bytes(blueprint.arena.fragmented_bytes)} only through fragmentation",
            *[warning] * (spills_to_pool and any(spilled)),
        ]
    )
