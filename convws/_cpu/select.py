"""The list of algorithms, and the choice among them under a budget."""

import functools
import math
from collections.abc import Callable
from typing import Protocol

from convws._core.geometry import DType, Layout, Problem
from convws._core.plan import PlanningError, Selection
from convws._cpu import backward as gradients
from convws._cpu import implicit
from convws._cpu.fft import planning as fft
from convws._cpu.im2col import forward as im2col
from convws._cpu.im2col import gradient as im2col_gradient
from convws._cpu.implicit import gradient as implicit_gradient
from convws._cpu.schedule import NOMINAL_THREADS, Schedule, in_turn
from convws._cpu.winograd import gradient as winograd_gradient
from convws._cpu.winograd import planning as winograd


class Algorithm(Protocol):
    def refusal(self, problem: Problem) -> str | None:
        """Why it does not cover this problem, if it does not."""

    def floors(self, problem: Problem) -> tuple[float, float]:
        """Quick lower bounds on its bytes and its cycles, to spare planning a sure loser."""

    def minimum_bytes(self, problem: Problem) -> int:
        """The least workspace that it can run in."""

    def schedule(self, problem: Problem, budget: float, threads: int) -> Schedule:
        """Its best use of `budget`, which is at least the minimum, on up to `threads` threads."""


_FORWARD: dict[str, Algorithm] = {
    "implicit": implicit,
    "im2col": im2col,
    "winograd": winograd,
    "fft": fft,
}
_WEIGHT_GRADIENT: dict[str, Algorithm] = {
    "implicit": implicit_gradient,
    "im2col": im2col_gradient,
    "winograd": winograd_gradient,
}


class _Contest:
    """The algorithms that may run one problem."""

    def __init__(self, role: str, problem: Problem, choice: str) -> None:
        algorithms = _FORWARD if role == "forward" else _WEIGHT_GRADIENT
        if choice != "auto":
            choice = choice if choice in algorithms else "implicit"
            algorithms = {choice: algorithms[choice]}
            if reason := algorithms[choice].refusal(problem):
                raise ValueError(
                    f"algorithm {choice!r} does not cover this case: {reason}; use 'auto'"
                )
        self._algorithms, self._problem = algorithms, problem
        self._floors = {
            n: a.floors(problem) for n, a in algorithms.items() if not a.refusal(problem)
        }
        self._minimum = functools.cache(lambda name: algorithms[name].minimum_bytes(problem))
        first, *others = self._floors
        self.minimum = self._minimum(first)
        for name in others:
            if self._floors[name][0] < self.minimum:
                self.minimum = min(self.minimum, self._minimum(name))

    def winner(self, budget: float, threads: int) -> tuple[str, Schedule]:
        alone = len(self._floors) == 1
        best: dict[str, Schedule] = {}
        for name, (least_bytes, least_cycles) in self._floors.items():
            to_beat = min((schedule.cycles for schedule in best.values()), default=math.inf)
            may_fit = alone or least_bytes <= budget
            may_win = may_fit and least_cycles / NOMINAL_THREADS < to_beat
            if may_win and self._minimum(name) <= budget:
                count = threads if alone else NOMINAL_THREADS
                best[name] = self._algorithms[name].schedule(self._problem, budget, count)
        if not best:
            raise PlanningError(f"no algorithm fits {budget} bytes, though that is their minimum")
        name = min(best, key=lambda name: best[name].cycles)
        if alone or threads == NOMINAL_THREADS:
            return name, best[name]
        return name, self._algorithms[name].schedule(self._problem, budget, threads)


def _named(algorithm: str) -> str:
    """What a plan reports where there is no arithmetic to choose an algorithm for."""
    return "implicit" if algorithm == "auto" else algorithm


_contest = functools.lru_cache(maxsize=128)(_Contest)  # a search for a tile meets problems again


def forward_minimum(problem: Problem, algorithm: str) -> int:
    if 0 in problem.geometry.output_shape:
        return 0
    if problem.geometry.in_channels == 0:
        return implicit.fill_bytes(problem)
    return _contest("forward", problem, algorithm).minimum


@functools.lru_cache(maxsize=64)  # calls that differ only in a bias, or in passing `out`, share it
def select_forward(problem: Problem, algorithm: str, budget: float, threads: int) -> Selection:
    geometry, name = problem.geometry, _named(algorithm)
    budget = max(budget, minimum := forward_minimum(problem, algorithm))
    if 0 in geometry.output_shape:
        schedule = Schedule()
    elif geometry.in_channels == 0:
        schedule = implicit.fill_with_bias(problem, budget, threads)
    else:
        name, schedule = _contest("forward", problem, algorithm).winner(budget, threads)
    schedule.check(("x", "w", "bias", "y"), budget, problem.prepared_limit)
    prepared = schedule.packing.buffer.nbytes if schedule.packing else 0
    return Selection(name, schedule.batch_tile, schedule.buffers, minimum, schedule, prepared)


# A gradient's minimum, and how to schedule it within a budget on some threads.
_Part = tuple[int, Callable[[float, int], tuple[str, Schedule]]]


def _input_part(forward: Problem, result: Layout, algorithm: str) -> _Part:
    inside, *slabs = gradients.input_problems(forward, result)
    contest = _contest("forward", inside, algorithm)

    def choose(budget: float, threads: int) -> tuple[str, Schedule]:
        name, first = contest.winner(budget, threads)
        # Boxes of padding fold onto the same cells, so one thread takes them in order.
        folds = [implicit.schedule(slab, budget, 1) for slab in slabs]
        return name, in_turn(first, *folds)._replace(batch_tile=first.batch_tile)

    return max([contest.minimum, *map(implicit.minimum_bytes, slabs)]), choose


def _weight_part(problem: Problem, result: DType, algorithm: str) -> _Part:
    contest = _contest("weight gradient", problem, algorithm)
    narrowing = gradients.Narrowing(problem, result)

    def choose(budget: float, threads: int) -> tuple[str, Schedule]:
        name, schedule = contest.winner(budget - narrowing.nbytes, threads)
        return name, narrowing.around(schedule)

    return narrowing.nbytes + max(contest.minimum, narrowing.minimum_bytes), choose


def _parts(
    forward: Problem, x_result: Layout, needs: frozenset[str], algorithm: str
) -> dict[str, _Part]:
    geometry, parts = forward.geometry, {}
    has_products = 0 not in (geometry.batch, geometry.in_channels, geometry.out_channels)
    if "x" in needs and has_products:
        parts["x"] = _input_part(forward, x_result, algorithm)
    if "w" in needs and has_products:
        parts["w"] = _weight_part(forward.for_weight_gradient(), x_result.dtype, algorithm)
    if "bias" in needs and 0 not in geometry.output_shape:
        parts["bias"] = _weight_part(gradients.bias_problem(forward), x_result.dtype, "implicit")
    return parts


def backward_minimum(
    forward: Problem, x_result: Layout, needs: frozenset[str], algorithm: str
) -> int:
    return max(
        (least for least, _ in _parts(forward, x_result, needs, algorithm).values()), default=0
    )


def select_backward(
    forward: Problem,
    x_result: Layout,
    needs: frozenset[str],
    algorithm: str,
    budget: float,
    threads: int,
) -> Selection:
    """`forward.y` is the output's gradient. The plan is named after the first gradient needed."""
    parts = _parts(forward, x_result, needs, algorithm)
    minimum = max((least for least, _ in parts.values()), default=0)
    chosen = {need: choose(max(budget, minimum), threads) for need, (_, choose) in parts.items()}
    schedule = gradients.backward(forward, {need: each for need, (_, each) in chosen.items()})
    operands = ["y", "w", *(f"d{need}" for need in needs), *["x"] * ("w" in needs)]
    schedule.check(operands, max(budget, minimum))
    main = [chosen[need] for need in ("x", "w") if need in chosen]
    return Selection(
        main[0][0] if main else _named(algorithm),
        min((each.batch_tile for _, each in main), default=1),
        schedule.buffers,
        minimum,
        schedule,
    )
