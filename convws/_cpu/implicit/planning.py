"""Choosing among the implicit algorithm's forms, for the part of a problem that meets data."""

import functools

from convws._core.geometry import Axis, Problem
from convws._cpu import machine
from convws._cpu.implicit import depthwise_planning as depthwise
from convws._cpu.implicit import pixel_planning as pixel
from convws._cpu.implicit import planar_planning as planar
from convws._cpu.implicit import stencil
from convws._cpu.implicit.swapping import swapped
from convws._cpu.implicit.trimming import trimmed
from convws._cpu.pack.blocks import flatten_pointwise, is_channels_last
from convws._cpu.schedule import Place, Schedule, covers_all, in_turn, no_bounds

unsupported_reason, lower_bounds = covers_all, no_bounds


def _bias_problem(problem: Problem) -> Problem:
    """Return a pointwise convolution of no input channels."""
    axes = tuple(Axis(axis.output, axis.output) for axis in problem.geometry.axes)
    geometry = problem.geometry._replace(in_channels=0, groups=1, axes=axes, transposed=False)
    return flatten_pointwise(problem._replace(geometry=geometry))


def fill_bytes(problem: Problem) -> int:
    return planar.minimum_bytes(_bias_problem(problem))


@functools.lru_cache(maxsize=4)  # every algorithm that leaves gaps wants the same
def fill_with_bias(problem: Problem, budget: float, threads: int) -> Schedule:
    return planar.launch(_bias_problem(problem), budget, threads)


def _needs_fill(problem: Problem, live: Problem) -> bool:
    """Whether some outputs meet no tap, and hold only the bias."""
    is_cropped = live.geometry.output_shape != problem.geometry.output_shape
    return (is_cropped or live.geometry.has_gaps) and not problem.fold


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    live = trimmed(problem).problem
    fill = fill_bytes(problem) if _needs_fill(problem, live) else 0
    return max(fill, planar.minimum_bytes(flatten_pointwise(live)))


def _fastest_form(problem: Problem, budget: float, threads: int) -> Schedule:
    forms: list[Schedule] = [
        each for form in (depthwise, pixel) if (each := form.schedule(problem, budget, threads))
    ]
    fills_vectors = problem.geometry.group_outputs >= machine.current.lanes(problem.dtype)
    is_ample = bool(forms) and budget > 2 * forms[0].nbytes
    if not (is_ample and fills_vectors and is_channels_last(problem.y)):  # there, planar loses
        forms.append(planar.schedule(problem, budget, threads))
    forms += filter(None, [stencil.schedule(problem, budget, threads)])
    return min(forms, key=lambda form: form.cycles)


def _direct(problem: Problem, budget: float, threads: int) -> Schedule:
    live, w_offset, y_offset = trimmed(problem)
    flat = flatten_pointwise(live)
    if budget <= minimum_bytes(problem):  # an enlarged call takes one sample at a time
        product = planar.launch(flat, planar.minimum_bytes(flat), 1)
    else:
        product = _fastest_form(flat, budget, threads)
    if w_offset or y_offset:
        product = product.bound(w=Place("w", w_offset)).at_output(y_offset)
    if _needs_fill(problem, live):
        return in_turn(fill_with_bias(problem, budget, threads), product)
    return product


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    direct, swap = _direct(problem, budget, threads), swapped(problem)
    if swap is None or minimum_bytes(swap.plane) > budget:
        return direct
    planes = swap.over_planes(_direct(swap.plane, budget, threads))
    return min(direct, planes, key=lambda schedule: schedule.cycles)
