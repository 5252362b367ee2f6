"""The pixel form for few output channels, whose lanes hold the *input* channels instead.

That fills the vectors without transposing x, but adds the products in another order than the other
forms. So it is an algorithm of its own, which `algorithm="implicit"` leaves out.
"""

import dataclasses
import functools

from convws._core.geometry import Problem, ceil_div
from convws._cpu import machine
from convws._cpu.implicit import pixel_planning
from convws._cpu.implicit import planning as implicit
from convws._cpu.implicit.pixel import Panels
from convws._cpu.micro import channel_dots, gemm
from convws._cpu.pack import weights
from convws._cpu.pack.blocks import (
    Positions,
    flatten_pointwise,
    has_native_pixels,
    is_channels_last,
)
from convws._cpu.pack.grid import Split
from convws._cpu.schedule import Packing, Schedule, input_misses_l3, with_packing
from convws._cpu.scratch import spread

CHOICES = "dots"  # its `Packing.choices`

_LONG_PIXEL = 1024  # bytes, from which the hardware follows each pixel as a stream of its own
_WHOLE_BANDS = 48  # positions, which leave the microkernels few spare rows or none


class _Dots:
    """A group's weights are one panel, `[output channel][tap][input channel]`."""

    inputs, reads_pixels = Split(1, 1), True
    fetches_result = has_queue = False

    def __init__(self, problem: Problem) -> None:
        problem = flatten_pointwise(problem)
        self.positions = Positions(problem)
        geometry, size = problem.geometry, problem.dtype.itemsize
        self.width = geometry.group_outputs
        self.calls: float = geometry.groups * self.positions.phases
        self._shape = min(
            channel_dots.shapes(), key=lambda shape: self._cycles(shape, _WHOLE_BANDS)
        )
        self.rows = self._shape.rows
        self.is_direct = has_native_pixels(problem, problem.y) and problem.epilogue is None
        is_short = is_channels_last(problem.x) and geometry.group_inputs * size < _LONG_PIXEL
        self.fetches_run = is_short and input_misses_l3(problem)
        # Such a panel is an ordinary one of the opposite operation.
        self._opposite = problem._replace(geometry=geometry.adjoint())
        self._run = spread(geometry.group_inputs * size) // size
        self.nbytes = weights.packed_bytes(self._opposite, self._run)

    def _cycles(self, shape: machine.Shape, m: int) -> float:
        problem = self.positions.problem
        vectors = ceil_div(problem.geometry.group_inputs, machine.current.lanes(problem.dtype))
        taps = problem.geometry.taps / self.positions.phases
        return self.calls * channel_dots.product_cycles(shape, m, self.width, taps, vectors)

    def cycles(self, m: int) -> float:
        return self._cycles(self._shape, m)

    def panels(self, are_far: bool) -> Panels:
        problem = self.positions.problem
        microkernel = channel_dots.microkernel(problem.dtype, self._shape)
        kernels = gemm.Microkernels(microkernel, microkernel, self.rows, self.width)
        taps = weights.packed_taps(problem, self._run * problem.dtype.itemsize)
        nbytes = self.nbytes // problem.geometry.groups
        return Panels(taps, 1, nbytes, nbytes, False, kernels, kernels, kernels)

    def packing(self, budget: float, threads: int) -> Packing:
        packing = weights.packing(self._opposite, budget, threads, self._run)
        return dataclasses.replace(packing, choices=CHOICES)


def unsupported_reason(problem: Problem) -> str | None:
    geometry, lanes = problem.geometry, machine.current.lanes(problem.dtype)
    if problem.dtype.char != "f" or problem.fold or geometry.has_gaps:
        return "it takes float32, and outputs that all meet a tap"
    if not geometry.group_outputs <= lanes <= geometry.group_inputs:
        return "a vector must have room for a group's outputs, and be filled by its inputs"
    return None


def lower_bounds(problem: Problem) -> tuple[float, float]:
    return implicit.minimum_bytes(problem), 0  # skipping padding can save nearly all the products


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    """It exceeds the implicit algorithm's, so that an enlarged call never comes here."""
    dots = _Dots(problem)
    held = 0 if problem.keeps(dots.nbytes) else dots.nbytes
    least = max(pixel_planning.least(dots).nbytes, dots.packing(0, 1).schedule.nbytes)
    return max(held + least, implicit.minimum_bytes(problem) + 1)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    dots = _Dots(problem)
    return pixel_planning.with_products(dots, budget, threads) or with_packing(
        dots.packing(0, 1), pixel_planning.least(dots), problem.keeps(dots.nbytes)
    )
