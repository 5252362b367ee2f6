"""The operations of a network, as values: each knows its result's shape, and which kernels make it.

`convws.nn` runs the same values on plain arrays.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from convws._dtypes import FLOAT32, INT64, compute_dtype
from convws._execute import packed_weights
from convws._geometry import Axis, DType, Geometry, Layout, Problem, Shape, ceil_div
from convws._loading import load
from convws._operands import Array, Spec, address, describe
from convws._plan import MIB, total_bytes
from convws._planning import forward_problem
from convws._settings import Settings

Run = Callable[
    [Sequence[int], int, int], None
]  # the inputs' addresses, the result's, the scratch's


class Scheduled(NamedTuple):
    algorithm: str
    nbytes: int  # of scratch: within the budget, unless the least that works is more
    run: Run


class Operation(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        """Check the inputs, and return the result's shape and dtype."""

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        """For a result that is not empty. `dtype` is its inferred one, however it is stored."""


def _elementwise() -> Any:
    return load("convws._cpu.elementwise")


def _layout(spec: Spec, shape: Shape | None = None) -> Layout:
    """Broadcast to `shape`, if that is given."""
    own, dtype, strides = spec
    missing = len(shape or own) - len(own)
    return Layout(dtype, (0,) * missing + tuple(s * (n > 1) for n, s in zip(own, strides)))


def _arithmetic(dtype: DType) -> DType:
    return compute_dtype(dtype) if dtype.kind == "f" else INT64


def _floating(dtype: DType) -> DType:
    return np.result_type(dtype if dtype.kind == "f" else np.result_type(dtype, FLOAT32))


@dataclass(frozen=True)
class Elementwise:
    """An activation of one input or of the sum of two. With neither, a copy."""

    activation: str = ""
    slope: float = 0.0
    adds: bool = False

    @property
    def name(self) -> str:
        return "+".join(filter(None, ("add" * self.adds, self.activation))) or "copy"

    def then(self, other: "Elementwise") -> "Elementwise":
        return dataclasses.replace(other, adds=self.adds)

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        shapes, dtypes, _ = zip(*inputs, strict=True)
        try:
            shape, dtype = np.broadcast_shapes(*shapes), np.result_type(*dtypes)
        except ValueError:
            raise ValueError(f"shapes {shapes[0]} and {shapes[1]} do not match") from None
        return shape, _floating(dtype) if self.activation in ("leaky_relu", "sigmoid") else dtype

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        shape = result[0]
        layouts = [_layout(spec, shape) for spec in (*inputs, result)]
        activation = "" if dtype.kind in "bu" else self.activation  # nothing is negative
        kernels = _elementwise().schedule(
            shape,
            layouts,
            _arithmetic(dtype),
            budget,
            threads,
            "add" * self.adds,
            activation,
            self.slope,
        )

        def run(inputs: Sequence[int], result: int, scratch: int) -> None:
            kernels.run((inputs[0], inputs[-1], 0, result, 0, scratch))

        return Scheduled("", _with_room(kernels), run)


def _with_room(*schedules: Any) -> int:
    """Room for any layout of the operands, so that a network can plan before it sees them."""
    return max([_elementwise().MINIMUM_BYTES, *(schedule.nbytes for schedule in schedules)])  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Concat:
    axis: int
    name = "concat"

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        shapes, dtypes, _ = zip(*inputs, strict=True)
        before, after = shapes[0][: self.axis], shapes[0][self.axis + 1 :]
        if any(
            len(s) != len(shapes[0]) or (s[: self.axis], s[self.axis + 1 :]) != (before, after)
            for s in shapes
        ):
            raise ValueError(
                f"arrays must match on every axis but {self.axis}, got shapes {shapes}"
            )
        return (*before, sum(shape[self.axis] for shape in shapes), *after), np.result_type(*dtypes)

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        dtype, start, copies = _arithmetic(dtype), 0, []
        for index, spec in enumerate(inputs):
            if 0 not in spec[0]:
                layouts = [_layout(spec), _layout(result)]
                kernels = _elementwise().schedule(spec[0], layouts, dtype, budget, threads)
                copies.append((index, start * result[2][self.axis], kernels))
            start += spec[0][self.axis]

        def run(inputs: Sequence[int], result: int, scratch: int) -> None:
            for index, offset, kernels in copies:
                kernels.run((inputs[index], 0, 0, result + offset, 0, scratch))

        return Scheduled("", _with_room(*(kernels for *_, kernels in copies)), run)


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
    *_, minimum, kernels = load("convws._select").select_forward(
        problem, "implicit", budget, threads
    )
    cell = np.array(weight, problem.dtype)

    def run(inputs: Sequence[int], result: int, scratch: int) -> None:
        kernels.run((inputs[0], address(cell), 0, result, 0, scratch))

    return Scheduled("", max(minimum, _with_room(kernels)), run)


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
        dtype = np.result_type(dtype) if self.name == "max_pool" else _floating(dtype)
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
        axes, dtype = self._axes(inputs[0][0]), _arithmetic(dtype)
        if self.name == "max_pool":
            problem = _depthwise(inputs[0], result, axes, dtype, mode="replicate")
            minimum = load("convws._cpu.implicit").minimum_bytes(problem)
            kernels = load("convws._cpu.pooling").maxima(problem, max(budget, minimum), threads)
            return Scheduled("", max(minimum, _with_room(kernels)), _from_one_input(kernels))

        problem = _depthwise(inputs[0], result, axes, dtype)
        means = _uniform_layer(problem, 1 / math.prod(self.kernel), budget, threads)
        # A window that is cut short is scaled up afterwards, one axis at a time.
        corrections = []
        for a, axis in enumerate(axes, 2):
            factors = (axis.kernel / self._counts(axis)).astype(dtype)
            if (factors != 1).any():
                strides = tuple(dtype.itemsize * (i == a) for i in range(len(result[0])))
                layouts = [_layout(result), Layout(dtype, strides), _layout(result)]
                scale = _elementwise().schedule(
                    result[0], layouts, dtype, budget, threads, "multiply"
                )
                corrections.append((factors, scale))

        def run(inputs: Sequence[int], result: int, scratch: int) -> None:
            means.run(inputs, result, scratch)
            for factors, scale in corrections:
                scale.run((result, address(factors), 0, result, 0, scratch))

        return Scheduled("", _with_room(means, *(scale for _, scale in corrections)), run)


def _from_one_input(kernels: Any) -> Run:
    return lambda inputs, result, scratch: kernels.run((inputs[0], 0, 0, result, 0, scratch))


@dataclass(frozen=True)
class GlobalAverage:
    name = "global_avg_pool"

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        ((shape, dtype, _),) = inputs
        _check_planes(shape)
        return (*shape[:2], *(1 for _ in shape[2:])), _floating(dtype)

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        x, y, dtype = _layout(inputs[0]), _layout(result), _arithmetic(dtype)
        kernels = load("convws._cpu.pooling").means(inputs[0][0], x, y, dtype, budget, threads)
        return Scheduled("", _with_room(kernels), _from_one_input(kernels))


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
        problem = _depthwise(inputs[0], result, axes, _arithmetic(dtype), True)
        return _uniform_layer(problem, 1, budget, threads)


@dataclass(frozen=True, eq=False)
class Convolve:
    """A `Conv` or a `Deconv`, with its weights and the dictionary that keeps their packed forms."""

    settings: Settings
    w: Array
    bias: Array | None
    packed: dict[Any, Array] | None

    @property
    def name(self) -> str:
        kernel = "x".join(map(str, self.w.shape[2:]))
        return f"{'deconv' if self.settings.transposed else 'conv'} {kernel}"

    def _problem(self, x: Spec, result: Spec | None) -> tuple[Problem, Shape, DType]:
        bias = None if self.bias is None else (self.bias.shape, self.bias.dtype)
        prepared = self.packed is not None
        return forward_problem(self.settings, x, describe(self.w), bias, result, prepared)

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        if len(inputs[0][0]) != self.w.ndim:
            raise ValueError(
                f"x must have a batch and {self.w.ndim} axes in all, got {inputs[0][0]}"
            )
        return self._problem(inputs[0], None)[1:]

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        (problem, *_), settings = self._problem(inputs[0], result), self.settings
        algorithm = "auto" if settings.algorithm == "tune" else settings.algorithm
        budget = min(budget, settings.workspace_mb * MIB)
        chosen = load("convws._select").select_forward(problem, algorithm, budget, threads)
        kernels, w, packing = chosen.schedule, self.w, chosen.schedule.packing

        def run(inputs: Sequence[int], result: int, scratch: int) -> None:
            packed, bias = 0, self.bias
            if packing and self.packed is not None:
                packed = address(packed_weights(packing, w, self.packed))
            if bias is not None:
                bias = np.ascontiguousarray(bias.astype(dtype, copy=False), problem.dtype)
            start = 0 if bias is None else address(bias)
            kernels.run((inputs[0], address(w), start, result, packed, scratch))

        return Scheduled(chosen.algorithm, max(chosen.minimum, total_bytes(chosen.buffers)), run)
