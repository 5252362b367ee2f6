"""Sliding the input over the kernel, where the input is much the smaller of the two.

Each output then meets only as many taps as the input has elements, and all the other taps would
meet padding. So the two change roles, for one plane of the output at a time. Every output still
adds its products in the order of the original taps, which is what the reversed axes below are for.
"""

import math
from typing import NamedTuple

from convws._core.geometry import Axis, Geometry, Layout, Problem, Shape, ceil_div
from convws._cpu.implicit.trimming import trimmed
from convws._cpu.pack.weights import weight_strides
from convws._cpu.schedule import Place, Schedule

_LEAST_SAVING = 8  # with less, products of a single row lose what the swap would gain


class Swap(NamedTuple):
    problem: Problem
    plane: Problem  # one sample and one output channel, with x and w exchanged
    offsets: dict[str, int]  # where `plane` begins in each operand of `problem`

    def over_planes(self, plane: Schedule) -> Schedule:
        """Return the whole problem's schedule, given that of one plane."""
        problem, geometry = self.problem, self.problem.geometry
        x, y, size = problem.x.strides, problem.y.strides, problem.dtype.itemsize
        group_stride, row_stride, _ = weight_strides(problem)
        inputs, outputs, at = geometry.group_inputs, geometry.group_outputs, self.offsets
        return (
            plane.bound(x=Place("w", at["w"]), w=Place("x", at["x"]))
            .at_output(at["y"])
            .repeated(outputs, w=row_stride, y=y[1], residual=y[1], bias=size)
            .repeated(
                geometry.groups,
                x=inputs * x[1],
                w=group_stride,
                y=outputs * y[1],
                residual=outputs * y[1],
                bias=outputs * size,
            )
            .repeated(geometry.batch, x=x[0], y=y[0], residual=y[0])
        )


def _products(geometry: Geometry) -> int:
    """Return what the implicit algorithm multiplies for one pair of channels, padding included."""
    return math.prod(
        axis.kernel * ceil_div(axis.output, axis.stride if geometry.transposed else 1)
        for axis in geometry.axes
    )


def _swapped_axes(problem: Problem) -> tuple[list[Axis], bool, str] | None:
    """Return the new axes, whether they are transposed, and the operands that they see reversed."""
    axes, swapped = problem.geometry.axes, []
    if problem.geometry.transposed:
        for size, output, kernel, stride, dilation, before, _ in axes:
            if not problem.fold:  # a fold promises no order, and cannot be reversed
                before = (kernel - 1) * dilation + (size - 1) * stride - (output - 1) - before
            swapped.append(Axis(kernel, output, size, dilation, stride, before))
        return swapped, True, "" if problem.fold else "xwy"
    if all(axis.stride == 1 for axis in axes):
        swapped = [
            Axis(a.kernel, a.output, a.size, a.dilation, 1, a.span - 1 - a.before) for a in axes
        ]
        return swapped, True, "w"
    if all(axis.dilation == 1 for axis in axes):
        swapped = [
            Axis(a.kernel, a.output, a.size, a.stride, 1, (a.output - 1) * a.stride - a.before)
            for a in axes
        ]
        return swapped, False, "y"
    return None


def swapped(problem: Problem) -> Swap | None:
    """Return None unless swapping is possible, and saves most of the products."""
    geometry = problem.geometry
    if not geometry.pads_only_zeros or (found := _swapped_axes(problem)) is None:
        return None
    axes, transposed, reversed_operands = found
    plane = Geometry(1, geometry.group_inputs, 1, 1, tuple(axes), transposed)
    if _LEAST_SAVING * _products(plane) > _products(trimmed(problem).problem.geometry):
        return None

    shapes = {"x": geometry.input_shape, "w": geometry.weight_shape, "y": geometry.output_shape}
    spatial: dict[str, Shape] = {name: getattr(problem, name).strides[2:] for name in shapes}
    offsets = dict.fromkeys(shapes, 0)
    for name in reversed_operands:
        offsets[name] = sum((n - 1) * stride for n, stride in zip(shapes[name][2:], spatial[name]))
        spatial[name] = tuple(-stride for stride in spatial[name])
    channels = (problem.x.strides[1], 0) if transposed else (0, problem.x.strides[1])
    swapped = problem._replace(
        geometry=plane,
        x=Layout(problem.w.dtype, (0, weight_strides(problem)[2], *spatial["w"])),
        w=Layout(problem.x.dtype, (*channels, *spatial["x"])),
        y=Layout(problem.y.dtype, (0, 0, *spatial["y"])),
        prepared_limit=0,
    )
    return Swap(problem, swapped, offsets)
