"""The backward pass, put together from forward schedules and the weight gradient.

A convolution and its transpose are each other's input gradient, and share one weight gradient with
the roles of input and output gradient exchanged.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convws._cpu import columns, implicit
from convws._cpu.native.team import Operands
from convws._cpu.schedule import Schedule, Scratch, Step, run_steps
from convws._geometry import Axis, DType, Fold, Geometry, Layout, Problem
from convws._operands import Array, address
from convws._progress import Report


def input_problems(forward: Problem, result: Layout) -> list[Problem]:
    """The input gradient, then the slabs of its padding, which are folded back onto it."""
    geometry = forward.geometry
    adjoint = geometry.adjoint()._replace(padding_mode="zeros")
    inside = forward._replace(geometry=adjoint, x=forward.y, y=result)
    problems = [inside]
    if geometry.padding_mode == "zeros":
        return problems
    sizes = geometry.input_shape[2:]
    padded = [range(-axis.before, axis.size + max(axis.after, 0)) for axis in geometry.axes]
    for a, size in enumerate(sizes):
        for edge in filter(None, (range(padded[a].start, 0), range(size, padded[a].stop))):
            slab = [*map(range, sizes[:a]), edge, *padded[a + 1 :]]
            axes = tuple(
                axis._replace(output=len(cells), before=axis.before + cells.start)
                for axis, cells in zip(adjoint.axes, slab, strict=True)
            )
            fold = Fold(geometry.padding_mode, tuple(cells.start for cells in slab), sizes)
            problems.append(inside._replace(geometry=adjoint._replace(axes=axes), fold=fold))
    return problems


def bias_problem(forward: Problem) -> Problem:
    """A sum is a dot product with ones: the weight gradient of a pointwise layer of one row."""
    geometry, dtype = forward.geometry, forward.dtype
    axes = tuple(Axis(axis.output, axis.output) for axis in geometry.axes)
    summing = Geometry(geometry.batch, geometry.out_channels, 1, 1, axes)
    ones = Layout(dtype, (0,) * len(forward.y.strides))
    return Problem(summing, dtype, forward.y, Layout.contiguous(dtype, summing.weight_shape), ones)


@functools.cache
def _one(dtype: DType) -> Array:
    return np.ones(1, dtype)


class Narrowing:
    """Sums a weight gradient in scratch, for a result that may be rounded only once."""

    def __init__(self, problem: Problem, result: DType) -> None:
        self._scratch = Scratch(1)
        count, dtype = math.prod(problem.geometry.weight_shape), problem.dtype
        self._scratch.shared("sums", (count * (result != dtype),), dtype)
        flat = Geometry(1, 1, 1, 1, (Axis(count, count),))
        self._result = Layout.contiguous(result, flat.output_shape)
        sums = Layout.contiguous(dtype, flat.output_shape)
        self._flat = Problem(flat, dtype, sums, sums, sums)
        self.nbytes = self._scratch.nbytes
        self.minimum_bytes = self.nbytes and implicit.minimum_bytes(self._flat)

    def around(self, inner: Schedule) -> Schedule:
        if not self.nbytes:
            return inner
        flat = self._flat
        zero = implicit.fill_with_bias(flat, self.minimum_bytes, 1)
        narrow = columns.store(flat.geometry.output_shape, self._result, flat.dtype, 0, 1)

        def steps(operands: Operands) -> Iterator[Step]:
            sums, result = operands.workspace, operands.w
            operands = operands._replace(w=sums, workspace=sums + self.nbytes)
            yield from zero.steps(operands._replace(y=sums))
            yield from inner.steps(operands)
            yield from narrow.steps(operands._replace(x=result, y=sums))

        largest = max(inner, zero, narrow, key=lambda schedule: schedule.nbytes)
        return inner._replace(buffers=self._scratch.buffers + largest.buffers, steps=steps)


class Backward(NamedTuple):
    """The schedules of the gradients that are needed. They run in turn, in the same scratch."""

    forward: Problem
    x: Schedule | None
    w: Schedule | None
    bias: Schedule | None

    @property
    def cycles(self) -> float:
        return sum(schedule.cycles for schedule in (self.x, self.w, self.bias) if schedule)

    def run(self, addresses: tuple[int, ...], report: Report | None = None) -> None:
        """The gradients of `w` and `bias` must hold zeros."""
        gradient, x, w, x_result, w_result, bias_result, workspace = addresses
        fine, coarse = (gradient, x) if self.forward.geometry.transposed else (x, gradient)
        one = address(_one(self.forward.dtype))

        def steps() -> Iterator[Step]:
            if self.x:
                yield from self.x.steps(Operands(gradient, w, 0, x_result, 0, workspace))
            if self.w:
                yield from self.w.steps(Operands(fine, w_result, 0, coarse, 0, workspace))
            if self.bias:
                yield from self.bias.steps(Operands(gradient, bias_result, 0, one, 0, workspace))

        run_steps(steps, report)
