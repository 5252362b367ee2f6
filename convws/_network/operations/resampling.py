"""Operations that resize each channel's plane: pooling and upsampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convws._args.operands import Array, Spec, address
from convws._core.geometry import Axis, DType, Geometry, Layout, Problem, Shape, ceil_div
from convws._core.loading import load
from convws._network.operations.common import (
    Run,
    Scheduled,
    arithmetic_dtype,
    elementwise_kernels,
    floating_dtype,
    layout_of,
    program_of,
    scratch_bytes,
)


def _check_planes(shape: Shape) -> None:
    if len(shape) < 3 or 0 in shape[2:]:
        raise ValueError(f"x must have shape (N, C, *spatial) with no empty plane, got {shape}")


def _depthwise(
    x: Spec,
    result: Spec,
    axes: Sequence[Axis],
    dtype: DType,
    transposed: bool = False,
    mode: str = "zeros",
) -> Problem:
    """A layer that treats every channel alike, and all of whose weights are one cell in memory."""
    batch, channels = x[0][:2]
    geometry = Geometry(batch, channels, channels, channels, tuple(axes), transposed, mode)
    weights = Layout(dtype, (0,) * len(x[0]))
    return Problem(geometry, dtype, Layout(*x[1:]), weights, Layout(*result[1:]))


def _uniform_layer(problem: Problem, weight: float, budget: float, threads: int) -> Scheduled:
    chosen = load("convws._cpu.select").select_forward(problem, "implicit", budget, threads)
    cell, program = np.array(weight, problem.dtype), program_of(chosen.schedule)

    def run(inputs: Sequence[int], result: int, scratch: int) -> None:
        program.run({"x": inputs[0], "w": address(cell), "y": result, "workspace": scratch})

    return Scheduled("", max(chosen.minimum, scratch_bytes(program)), run)


def _within_reach(axis: Axis) -> Axis:
    """The same windows on the input, without the taps and the steps that stay in the padding."""
    # A stride above the size leaves at most two windows, and the first of them covers everything.
    excess = max(0, min(axis.stride, axis.before) - axis.size)
    axis = axis._replace(
        kernel=axis.kernel - excess, stride=axis.stride - excess, before=axis.before - excess
    )
    return axis.with_taps(axis.live_taps())


@dataclass(frozen=True)
class Pool:
    name: str  # "max_pool" or "avg_pool"
    kernel: Shape
    stride: Shape
    padding: Shape
    ceil_mode: bool
    count_include_pad: bool = True

    def _axes(self, shape: Shape) -> list[Axis]:
        axes = []
        for size, kernel, stride, pad in zip(shape[2:], self.kernel, self.stride, self.padding):
            if 2 * pad > kernel:
                raise ValueError(f"padding must be at most half of kernel_size {kernel}, got {pad}")
            room = size + 2 * pad - kernel
            output = (ceil_div(room, stride) if self.ceil_mode else room // stride) + 1
            output -= (output - 1) * stride >= size + pad  # the last window starts inside the input
            if output < 1:
                raise ValueError(f"kernel_size {self.kernel} does not fit x of shape {shape}")
            axes.append(Axis(size, output, kernel, stride, 1, pad))
        return axes

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        ((shape, dtype, _),) = inputs
        _check_planes(shape)
        if self.name == "max_pool" and (dtype.kind, dtype.itemsize) == ("u", 8):
            raise TypeError("x must not be uint64; pass x.astype('int64')")
        dtype = np.result_type(dtype) if self.name == "max_pool" else floating_dtype(dtype)
        return (*shape[:2], *(axis.output for axis in self._axes(shape))), dtype

    def _counts(self, axis: Axis) -> Array:
        """The cells that each window's sum is divided by."""
        starts = np.arange(axis.output) * axis.stride - axis.before
        margin = axis.before * self.count_include_pad
        ends = np.minimum(starts + axis.kernel, axis.size + margin)
        return ends - np.maximum(starts, -margin)

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        axes, dtype = self._axes(inputs[0][0]), arithmetic_dtype(dtype)
        live = list(map(_within_reach, axes))
        if self.name == "max_pool":
            problem = _depthwise(inputs[0], result, live, dtype, mode="replicate")
            minimum = load("convws._cpu.implicit.planning").minimum_bytes(problem)
            kernels = program_of(
                load("convws._cpu.ops.pooling").maxima(problem, max(budget, minimum), threads)
            )
            return Scheduled("", max(minimum, scratch_bytes(kernels)), _from_one_input(kernels))

        problem = _depthwise(inputs[0], result, live, dtype)
        means = _uniform_layer(
            problem, 1 / math.prod(axis.kernel for axis in live), budget, threads
        )
        # A window that counts another number of cells is rescaled afterwards, one axis at a time.
        corrections = []
        for a, axis in enumerate(axes, 2):
            factors = (live[a - 2].kernel / self._counts(axis)).astype(dtype)
            if (factors != 1).any():
                strides = tuple(dtype.itemsize * (i == a) for i in range(len(result[0])))
                ops, y = elementwise_kernels(), layout_of(result)
                sources = [ops.Input(y, "x"), ops.Input(Layout(dtype, strides), "w")]
                chain = [ops.Instruction("multiply", (0, 1))]
                scale = ops.schedule(result[0], sources, chain, y, dtype, budget, threads)
                corrections.append((factors, program_of(scale)))

        def run(inputs: Sequence[int], result: int, scratch: int) -> None:
            means.run(inputs, result, scratch)
            for factors, scale in corrections:
                scale.run({"x": result, "w": address(factors), "y": result, "workspace": scratch})

        return Scheduled(
            "", max(means.nbytes, scratch_bytes(*(scale for _, scale in corrections))), run
        )


def _from_one_input(kernels: Any) -> Run:
    return lambda inputs, result, scratch: kernels.run(
        {"x": inputs[0], "y": result, "workspace": scratch}
    )


@dataclass(frozen=True)
class GlobalAverage:
    name = "global_avg_pool"

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        ((shape, dtype, _),) = inputs
        _check_planes(shape)
        return (*shape[:2], *(1 for _ in shape[2:])), floating_dtype(dtype)

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        x, y, dtype = layout_of(inputs[0]), layout_of(result), arithmetic_dtype(dtype)
        kernels = program_of(
            load("convws._cpu.ops.pooling").means(inputs[0][0], x, y, dtype, budget, threads)
        )
        return Scheduled("", scratch_bytes(kernels), _from_one_input(kernels))


@dataclass(frozen=True)
class Upsample:
    """A depthwise transposed convolution with ones, whose windows do not overlap."""

    scale: Shape
    name = "upsample"

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        ((shape, dtype, _),) = inputs
        _check_planes(shape)
        return (*shape[:2], *map(int.__mul__, shape[2:], self.scale)), np.result_type(dtype)

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        axes = [Axis(size, size * n, n, n) for size, n in zip(inputs[0][0][2:], self.scale)]
        problem = _depthwise(inputs[0], result, axes, arithmetic_dtype(dtype), True)
        return _uniform_layer(problem, 1, budget, threads)
