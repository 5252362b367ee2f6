"""The backward pass, put together from forward schedules and the weight gradient.

A convolution and its transpose are each other's input gradient, and share one weight gradient with
the roles of input and output gradient exchanged.
"""

import math

import numpy as np

from convws._core.geometry import Axis, DType, Fold, Geometry, Layout, Problem
from convws._core.plan import Buffer, total_bytes
from convws._cpu.im2col import columns
from convws._cpu.implicit import planning as implicit
from convws._cpu.schedule import Place, Schedule, in_turn


def input_problems(forward: Problem, result: Layout) -> list[Problem]:
    """Return the input gradient, then the strips of its padding, which are folded back onto it."""
    geometry = forward.geometry
    adjoint = geometry.adjoint()
    adjoint = adjoint._replace(axes=tuple(axis._replace(mode="zeros") for axis in adjoint.axes))
    inside = forward._replace(geometry=adjoint, x=forward.y, y=result)
    problems = [inside]
    sizes, modes = geometry.input_shape[2:], tuple(axis.mode for axis in geometry.axes)
    padded = [
        range(a.size) if a.mode == "zeros" else range(-a.before, a.size + max(a.after, 0))
        for a in geometry.axes
    ]
    for a, size in enumerate(sizes):
        for edge in filter(None, (range(padded[a].start, 0), range(size, padded[a].stop))):
            strip = [*map(range, sizes[:a]), edge, *padded[a + 1 :]]
            axes = tuple(
                axis._replace(output=len(elements), before=axis.before + elements.start)
                for axis, elements in zip(adjoint.axes, strip, strict=True)
            )
            fold = Fold(modes, tuple(elements.start for elements in strip), sizes)
            problems.append(inside._replace(geometry=adjoint._replace(axes=axes), fold=fold))
    return problems


def mirrored(problem: Problem) -> tuple[Problem, int]:
    """Return an input gradient with no stride as a convolution, and where its weights begin.

    That is only for depthwise layers, whose kernels share loads among taps in ascending order.
    """
    geometry, (dtype, strides) = problem.geometry, problem.w
    is_depthwise = geometry.group_inputs == geometry.group_outputs == 1
    is_plain = all(a.stride == 1 and a.before < a.span for a in geometry.axes)
    if not (geometry.transposed and is_depthwise and is_plain):
        return problem, 0
    axes = tuple(axis._replace(before=axis.span - 1 - axis.before) for axis in geometry.axes)
    w = Layout(dtype, (*strides[:2], *(-stride for stride in strides[2:])))
    last_tap = sum((axis.kernel - 1) * stride for axis, stride in zip(axes, strides[2:]))
    return problem._replace(geometry=geometry._replace(axes=axes, transposed=False), w=w), last_tap


def bias_problem(forward: Problem) -> Problem:
    """Return the bias's gradient as a weight gradient: a sum is a dot product with ones."""
    geometry, dtype = forward.geometry, forward.dtype
    axes = tuple(Axis(axis.output, axis.output) for axis in geometry.axes)
    summing = Geometry(geometry.batch, geometry.out_channels, 1, 1, axes)
    ones = Layout(dtype, (0,) * len(forward.y.strides))
    return Problem(summing, dtype, forward.y, Layout.contiguous(dtype, summing.weight_shape), ones)


class Narrowing:
    """Sums a weight gradient in scratch if the result is narrower, so that it is rounded once."""

    def __init__(self, problem: Problem, result: DType) -> None:
        count, dtype = math.prod(problem.geometry.weight_shape), problem.dtype
        self._sums = Buffer("sums", (0 if result == dtype else count,), dtype)
        flat = Geometry(1, 1, 1, 1, (Axis(count, count),))
        self._result = Layout.contiguous(result, flat.output_shape)
        sums = Layout.contiguous(dtype, flat.output_shape)
        self._flat = Problem(flat, dtype, sums, sums, sums)
        self.nbytes = total_bytes([self._sums])
        self.minimum_bytes = implicit.fill_bytes(self._flat) if self.nbytes else 0

    def around(self, inner: Schedule) -> Schedule:
        if not self.nbytes:
            return inner
        flat = self._flat
        zero = implicit.fill_with_bias(flat, self.minimum_bytes, 1).bound(y="total", bias=None)
        narrow = columns.store(flat.geometry.output_shape, self._result, flat.dtype, 0, 1)
        whole = in_turn(zero, inner.bound(w="total"), narrow.bound(x="w", y="total"))
        return whole.holding(total=self._sums)._replace(batch_tile=inner.batch_tile)


def backward(forward: Problem, gradients: dict[str, Schedule]) -> Schedule:
    """Run the schedules of the gradients of "x", "w" and "bias" in turn, in the same scratch.

    Operand "y" is the output's gradient, and the results are "dx", "dw" and "dbias". The last two
    must hold zeros.
    """
    fine, coarse = ("y", "x") if forward.geometry.transposed else ("x", "y")
    places: dict[str, dict[str, Place | str | None]] = {
        "x": {"x": "y", "y": "dx", "bias": None},
        "w": {"x": fine, "y": coarse, "w": "dw"},
        "bias": {"x": "y", "y": Place(np.ones(1, forward.dtype)), "w": "dbias"},
    }
    return in_turn(*(schedule.bound(**places[need]) for need, schedule in gradients.items()))
