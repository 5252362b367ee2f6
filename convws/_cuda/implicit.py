"""Implicit im2col: the column matrix is only addressed, through a table of offsets.

The table is shared by all samples and channels. A small budget narrows it to fewer positions, which
costs launches but does not change a convolution's bits.
"""

from collections.abc import Iterator

from convws._core.geometry import Geometry, Problem
from convws._cuda import launches, nests
from convws._cuda.nests import Nest, element_strides
from convws._cuda.schedule import Launch, Operand
from convws._cuda.scratch import Scratch


def sample_columns(geometry: Geometry) -> int:
    return 0


def _strides(problem: Problem) -> Iterator[tuple[int, ...]]:
    return map(element_strides, (problem.x, problem.w, problem.y))


def forward(
    problem: Problem, x: Operand, w: Operand, bias: Operand | None, y: Operand, scratch: Scratch
) -> Iterator[Launch]:
    geometry = problem.geometry
    each = (
        nests.transposition(geometry, *_strides(problem))
        if geometry.transposed
        else [product(problem)]
    )
    return launches.correlate(each, x, w, bias, y, scratch)


def product(problem: Problem) -> Nest:
    return nests.convolution(problem.geometry, *_strides(problem))


def weight_gradient(
    problem: Problem, x: Operand, y: Operand, dw: Operand, accumulate: bool, scratch: Scratch
) -> Iterator[Launch]:
    nest = product(problem)._replace(accumulate=accumulate)
    return launches.weight_gradient(nest, x, y, dw, scratch)
