"""The list of algorithms, and the choice among them under a budget."""

from typing import Protocol

from convws._cpu import im2col, implicit
from convws._cpu.schedule import Schedule
from convws._geometry import Problem


class Algorithm(Protocol):
    def minimum_bytes(self, problem: Problem) -> int:
        """The least workspace that it can run in."""

    def schedule(self, problem: Problem, budget: float, threads: int) -> Schedule:
        """Its best use of `budget`, which is at least the minimum, on up to `threads` threads."""


_ALGORITHMS: dict[str, Algorithm] = {"implicit": implicit, "im2col": im2col}

# "auto" must not depend on the thread count, or results would. It compares costs at this one.
_NOMINAL_THREADS = 2


def select(
    problem: Problem, algorithm: str, budget: float, threads: int
) -> tuple[str, Schedule, int]:
    """The algorithm's name, its schedule, and the minimum that a smaller budget is raised to."""
    geometry = problem.geometry
    names = list(_ALGORITHMS) if algorithm == "auto" else [algorithm]
    if 0 in geometry.output_shape:
        return names[0], Schedule(1, (), 0, lambda operands: ()), 0
    if geometry.in_channels == 0:
        minimum = implicit.minimum_bytes(problem)
        return names[0], implicit.fill_with_bias(problem, max(budget, minimum), threads), minimum

    minimums = {name: _ALGORITHMS[name].minimum_bytes(problem) for name in names}
    minimum = min(minimums.values())
    budget = max(budget, minimum)
    fitting = [name for name in names if minimums[name] <= budget]
    if len(fitting) > 1:
        fitting.sort(
            key=lambda n: _ALGORITHMS[n].schedule(problem, budget, _NOMINAL_THREADS).cycles
        )
    return fitting[0], _ALGORITHMS[fitting[0]].schedule(problem, budget, threads), minimum
