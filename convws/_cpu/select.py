"""The list of algorithms, and the choice among them under a budget."""

import functools
import math
from collections.abc import Callable
from typing import Protocol

from convws._core.geometry import DType, Layout, Problem
from convws._core.plan import PlanningError, Selection
from convws._cpu import backward as gradients
from convws._cpu import machine
from convws._cpu.fft import planning as fft
from convws._cpu.im2col import forward as im2col
from convws._cpu.im2col import gradient as im2col_gradient
from convws._cpu.implicit import channel_dots
from convws._cpu.implicit import gradient as implicit_gradient
from convws._cpu.implicit import planning as implicit
from convws._cpu.operands import result_operands
from convws._cpu.pack.weights import packed_bytes
from convws._cpu.paired import planning as paired
from convws._cpu.schedule import Place, Schedule, array_cycles, cold_cycles, direct_cycles, in_turn
from convws._cpu.winograd import planning as winograd


class Algorithm(Protocol):
    def unsupported_reason(self, problem: Problem) -> str | None:
        """Return why it does not cover this problem, if it does not."""

    def lower_bounds(self, problem: Problem) -> tuple[float, float]:
        """Return quick lower bounds on its bytes and its cycles, to spare planning a loser.

        The cycles leave out the wait for the arrays. In a budget below those bytes, the algorithm
        is left to callers who ask for it.
        """

    def minimum_bytes(self, problem: Problem) -> int:
        """Return the least workspace that it can run in."""

    def schedule(self, problem: Problem, budget: float, threads: int) -> Schedule:
        """Return its best use of `budget`, which is at least the minimum, on up to `threads`."""


_FORWARD: dict[str, Algorithm] = {
    "implicit": implicit,
    "dots": channel_dots,
    "im2col": im2col,
    "winograd": winograd,
    "paired": paired,
    "fft": fft,
}
FORWARD_NAMES = tuple(_FORWARD)
_PUBLIC = {"dots": "implicit", "paired": "winograd"}  # the names that users see
_WEIGHT_GRADIENT: dict[str, Algorithm] = {"implicit": implicit_gradient, "im2col": im2col_gradient}
# Estimates err by about a tenth, and these take more memory or round more, so they must gain.
# The estimate for dots errs by more, since it ignores which cache holds their pixels.
# Pairs need all of a core's issue slots, and so gain less on a busy host.
# Winograd needs no margin: on dense data, its estimate is already about a tenth too high.
_MARGINS = {"dots": 1.2, "im2col": 1.1, "paired": 1.2, "fft": 1.2}
_VECTOR_CYCLES = 16  # beyond a lower bound, to transform and check a vector of either array


def _forced(problem: Problem, choice: str) -> str:
    """Return the algorithm that a public name stands for.

    "winograd" means the transforms if they apply, unless the weights are already packed for pairs.
    Likewise, "implicit" means dots only where the weights are packed for those.
    """
    if choice == "implicit" and problem.packed_like == channel_dots.CHOICES:
        return choice if channel_dots.unsupported_reason(problem) else "dots"
    wants_pairs = problem.packed_like == paired.CHOICES or winograd.unsupported_reason(problem)
    has_pairs = choice == "winograd" and not paired.unsupported_reason(problem)
    return "paired" if has_pairs and wants_pairs else choice


class _Candidates:
    """The algorithms that may run one problem."""

    def __init__(self, role: str, problem: Problem, choice: str) -> None:
        algorithms = _FORWARD if role == "forward" else _WEIGHT_GRADIENT
        if choice != "auto":
            choice = _forced(problem, choice) if choice in algorithms else "implicit"
            algorithms = {choice: algorithms[choice]}
            if reason := algorithms[choice].unsupported_reason(problem):
                if choice == "winograd":
                    reason += f" (to pair products instead, {paired.unsupported_reason(problem)})"
                raise ValueError(
                    f"algorithm {choice!r} does not cover this case: {reason}; use 'auto'"
                )
        self._algorithms, self._problem = algorithms, problem
        self._bounds = {
            n: a.lower_bounds(problem)
            for n, a in algorithms.items()
            if not a.unsupported_reason(problem)
        }
        self._minimum = functools.cache(lambda name: algorithms[name].minimum_bytes(problem))
        first, *others = self._bounds
        self.minimum = self._minimum(first)
        for name in others:
            if (bound := self._bounds[name][0]) < self.minimum:
                self.minimum = min(self.minimum, max(math.ceil(bound), self._minimum(name)))

    def winner(self, budget: float, threads: int) -> tuple[str, Schedule]:
        alone, nominal = len(self._bounds) == 1, machine.current.nominal_threads
        best: dict[str, Schedule] = {}

        def with_margin(name: str) -> float:
            packing = best[name].packing
            weights = packing.buffer.nbytes if packing else packed_bytes(self._problem)
            return best[name].cycles * _MARGINS.get(name, 1) + cold_cycles(self._problem, weights)

        for name, (least_bytes, least_cycles) in self._bounds.items():
            to_beat = min(map(with_margin, best), default=math.inf)
            may_fit = alone or (least_bytes <= budget and least_bytes < math.inf)
            least_cycles += array_cycles(self._problem)
            may_win = least_cycles * _MARGINS.get(name, 1) / nominal < to_beat
            if may_fit and may_win and self._minimum(name) <= budget:
                count = threads if alone else nominal
                best[name] = self._algorithms[name].schedule(self._problem, budget, count)
        if not best:
            raise PlanningError(f"no algorithm fits {budget} bytes, though that is their minimum")
        name = min(best, key=with_margin)
        if not alone and threads != nominal:
            best[name] = self._algorithms[name].schedule(self._problem, budget, threads)
        return _PUBLIC.get(name, name), best[name]


def arithmetic_cycles(problem: Problem, choice: str) -> float:
    """Estimate the best algorithm's time on one thread, with its arrays in the cache."""
    estimates = [direct_cycles(problem)] if choice in ("auto", "implicit", "im2col") else []
    geometry = problem.geometry
    elements = math.prod(geometry.input_shape) + math.prod(geometry.output_shape)
    vectors = elements / machine.current.lanes(problem.dtype)
    for name in ("winograd", "fft"):
        if choice in ("auto", name) and not _FORWARD[name].unsupported_reason(problem):
            nbytes, cycles = _FORWARD[name].lower_bounds(problem)
            if nbytes < math.inf:
                estimates.append(_MARGINS.get(name, 1) * cycles + _VECTOR_CYCLES * vectors)
    return min(estimates, default=direct_cycles(problem))


def _named(algorithm: str) -> str:
    """Return what a plan reports where there is no arithmetic to choose an algorithm for."""
    return "implicit" if algorithm == "auto" else _PUBLIC.get(algorithm, algorithm)


_candidates = functools.lru_cache(maxsize=128)(_Candidates)  # a search for a tile repeats them


def can_run(problem: Problem, algorithm: str, budget: float) -> bool:
    is_covered = not _FORWARD[_forced(problem, algorithm)].unsupported_reason(problem)
    return is_covered and forward_minimum(problem, algorithm) <= budget


def forward_minimum(problem: Problem, algorithm: str) -> int:
    if 0 in problem.geometry.output_shape:
        return 0
    if problem.geometry.in_channels == 0:
        return implicit.fill_bytes(problem)
    return _candidates("forward", problem, algorithm).minimum


@functools.lru_cache(maxsize=256)  # a network's sizes share it, as do calls with or without `out`
def select_forward(problem: Problem, algorithm: str, budget: float, threads: int) -> Selection:
    geometry, name = problem.geometry, _named(algorithm)
    budget = max(budget, minimum := forward_minimum(problem, algorithm))
    if 0 in geometry.output_shape:
        schedule = Schedule()
    elif geometry.in_channels == 0:
        schedule = implicit.fill_with_bias(problem, budget, threads)
    else:
        name, schedule = _candidates("forward", problem, algorithm).winner(budget, threads)
    schedule.check(("x", "w", *result_operands(problem)), budget, problem.prepared_limit)
    prepared = schedule.packing.buffer.nbytes if schedule.packing else 0
    return Selection(name, schedule.batch_tile, schedule.buffers, minimum, schedule, prepared)


# A gradient's minimum, and how to schedule it within a budget on some threads.
_Part = tuple[int, Callable[[float, int], tuple[str, Schedule]]]


def _input_part(forward: Problem, result: Layout, algorithm: str) -> _Part:
    inside, *strips = gradients.input_problems(forward, result)
    inside, w_offset = gradients.mirrored(inside)
    candidates = _candidates("forward", inside, algorithm)

    def choose(budget: float, threads: int) -> tuple[str, Schedule]:
        name, first = candidates.winner(budget, threads)
        # Tiles of padding fold onto the same elements, so one thread takes them in order.
        folds = [implicit.schedule(strip, budget, 1) for strip in strips]
        whole = in_turn(first.bound(w=Place("w", w_offset)), *folds)
        return name, whole._replace(batch_tile=first.batch_tile)

    return max([candidates.minimum, *map(implicit.minimum_bytes, strips)]), choose


def _weight_part(problem: Problem, result: DType, algorithm: str) -> _Part:
    candidates = _candidates("weight gradient", problem, algorithm)
    narrowing = gradients.Narrowing(problem, result)

    def choose(budget: float, threads: int) -> tuple[str, Schedule]:
        name, schedule = candidates.winner(budget - narrowing.nbytes, threads)
        return name, narrowing.around(schedule)

    return narrowing.nbytes + max(candidates.minimum, narrowing.minimum_bytes), choose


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
    operands = ["y", "w", *(f"d{need}" for need in needs), *(["x"] if "w" in needs else [])]
    schedule.check(operands, max(budget, minimum))
    main = [chosen[need] for need in ("x", "w") if need in chosen]
    return Selection(
        main[0][0] if main else _named(algorithm),
        min((each.batch_tile for _, each in main), default=1),
        schedule.buffers,
        minimum,
        schedule,
    )
