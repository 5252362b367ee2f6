"""What `net.profile` returns."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from convws._network.planning.arena_plan import ArenaPlan

Times = defaultdict[tuple[int | None, str], float]  # seconds, by a step's number and its algorithm


class ProfileRow(NamedTuple):
    name: str
    operation: str
    algorithm: str
    seconds: float


class Profile(list[ProfileRow]):
    """A row for each step, over all its tiles and passes, slowest first."""

    @classmethod
    def of(cls, timed: Iterable[tuple[ArenaPlan, Times]]) -> "Profile":
        rows: dict[int | None, ProfileRow] = {}
        for plan, times in timed:
            steps = {step.number: step for step in plan.graph.steps if step.number is not None}
            for (number, algorithm), seconds in sorted(times.items(), key=lambda item: -item[1]):
                first = ProfileRow("histories and masks", "copy", "-", 0)
                if number is not None:
                    operation, _, result, _ = steps[number]
                    name = result.name or f"step {number}"
                    first = ProfileRow(name, operation.name, algorithm or "-", 0)
                row = rows.get(number, first)
                rows[number] = row._replace(seconds=row.seconds + seconds)
        return cls(sorted(rows.values(), key=lambda row: -row.seconds))

    def __str__(self) -> str:
        total = sum(row.seconds for row in self) or 1
        cells = [("name", "operation", "algorithm", "ms", "share")]
        cells += (
            (*row[:3], f"{1e3 * row.seconds:.2f}", f"{row.seconds / total:.1%}") for row in self
        )
        widths = [max(map(len, column)) for column in zip(*cells)]
        justified = (*[str.ljust] * 3, str.rjust, str.rjust)
        return "\n".join(
            "  ".join(f(c, n) for f, c, n in zip(justified, row, widths)) for row in cells
        )
