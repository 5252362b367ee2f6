"""Convolutions, their transposes, and dense layers."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Annotated, Any

import numpy as np

from convws._args.call import Request, check_request
from convws._args.dtypes import compute_bias, compute_dtype
from convws._args.settings import DEFAULT_PRECISION, Settings, read_settings
from convws._core.arrays import Array, Spec, address, describe
from convws._core.chain import Instruction
from convws._core.geometry import Axis, DType, Epilogue, Geometry, Layout, Problem, Shape
from convws._core.plan import MIB, Buffer, Selection
from convws._core.prepared import prepared_limit
from convws._cpu import select
from convws._cpu.schedule import Place, Schedule, in_turn
from convws._network.building.graph import Graph
from convws._network.building.operation import Cut, Lowered, Operation, Site, layout_of, replaced
from convws._network.building.recording import Symbol, Value
from convws._network.building.weights import PackedForm, Weights, shared_form
from convws._network.operators.elementwise import as_dtype, binary, broadcast_onto, label, widened
from convws._network.operators.joining import pad
from convws._network.operators.onnx_nodes import (
    AutoPad,
    Computed,
    check_channels,
    check_rank,
    onnx_node,
    padding_pairs,
    per_axis,
)
from convws._network.operators.views import transpose
from convws._network.running.eager import apply
from convws._tiler.grid import Span
from convws._tiler.windows import clipped_window, window_of

Matrix = Annotated[Array, lambda b: b.ndim == 2, "a constant that is not a matrix"]


@functools.cache
def _ratio(stride: int, transposed: bool) -> Fraction:
    return Fraction(1, stride) if transposed else Fraction(stride)


@dataclass(frozen=True)
class Convolve(Operation):
    """A layer. A second input is the residual of its epilogue."""

    weights: Weights
    axes: tuple[Axis, ...]
    groups: int = 1
    transposed: bool = False
    algorithm: str = "auto"
    precision: str = "high"
    budget: float = math.inf
    epilogue: Epilogue | None = None

    @property
    def name(self) -> str:
        function, first, second, adds = self.epilogue or Epilogue()
        ending = "+add" if adds else ""
        ending += "" if function == "identity" else f"+{label(function, first, second)}"
        kernel = "x".join(str(axis.kernel) for axis in self.axes)
        return f"{'deconv' if self.transposed else 'conv'} {kernel}{ending}"

    def key(self, of_weights: Callable[[Weights], Hashable]) -> Hashable:
        weights, *settings = vars(self).values()
        return of_weights(weights), *settings

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        if part.axis < 2:
            return None if part.axis else self.same_part(part, inputs)
        axis = self.axes[part.axis - 2]
        window, local = clipped_window(axis, part.elements, self.transposed)
        windows = dict(enumerate([Span(part.axis, window), part][: len(inputs)]))
        weights, axes, *settings = vars(self).values()  # `replace` would slow all planning
        operation = Convolve(weights, replaced(axes, part.axis - 2, local), *settings)
        return Cut(operation, windows, part.elements, _ratio(axis.stride, self.transposed))

    def lengthened(
        self, axis: int, inputs: Sequence[Shape], result: Shape
    ) -> tuple[Operation, bool] | None:
        if axis < 2:
            return None
        old = self.axes[axis - 2]
        window, _ = window_of(old, range(old.output), self.transposed)
        meets_end = window.stop > old.size
        if old.mode != "zeros" and (meets_end or old.before >= old.size):
            return None
        new = old._replace(size=inputs[0][axis], output=result[axis])
        return replace(self, axes=replaced(self.axes, axis - 2, new)), meets_end

    def _problem(self, x: Spec, y: Spec, dtype: DType) -> Problem:
        axes, w = tuple(axis.normalised() for axis in self.axes), describe(self.weights.w)
        geometry = Geometry(x.shape[0], x.shape[1], y.shape[1], self.groups, axes, self.transposed)
        w = Spec.contiguous(self.weights.shape, dtype) if self.weights.is_derived else w
        limit = 0 if self.weights.is_borrowed else prepared_limit(w, 0, dtype)
        layouts = layout_of(x), layout_of(w), layout_of(y)
        return Problem(geometry, dtype, *layouts, limit, precision=self.precision)

    def cycles(self, inputs: Sequence[Spec], result: Spec) -> float:
        problem = self._problem(inputs[0], result, compute_dtype(result.dtype))
        return super().cycles(inputs, result) + select.arithmetic_cycles(problem, self.algorithm)

    def multiplications(self, result: Shape) -> float:
        strides = math.prod(axis.stride for axis in self.axes) if self.transposed else 1
        return result[0] * math.prod(result[2:]) * math.prod(self.weights.shape) / strides

    def channel_axis(self, known: Sequence[int | None], ranks: Sequence[int]) -> int | None:
        return 1

    def _select(self, problem: Problem, site: Site) -> Selection:
        """A layer's typical tile comes first, and chooses the algorithm and the packed form."""
        budget, forms = min(site.budget, self.budget), site.forms
        algorithm, choices = forms.algorithms.get(self.weights, ("", None))
        alike = problem._replace(packed_like=choices)
        if not (algorithm and select.can_run(alike, algorithm, budget)):
            algorithm, alike = self.algorithm, problem
        chosen = site.select_forward(alike, algorithm, budget, site.threads)
        packing = chosen.schedule.packing
        forms.algorithms.setdefault(self.weights, (chosen.algorithm, packing and packing.choices))
        if packing and forms.kept.setdefault(self.weights, packing.form) != packing.form:
            problem = problem._replace(prepared_limit=0)
            return site.select_forward(problem, self.algorithm, budget, site.threads)
        return chosen

    def lower(self, site: Site) -> Lowered:
        (x, *residual), y, epilogue = site.inputs, site.result, self.epilogue
        rank = len(y.shape)
        is_fused = all(
            layout_of(r, rank) == layout_of(y, rank) and y.dtype == site.dtype for r in residual
        )
        problem = self._problem(x, y, site.dtype)
        problem = problem._replace(
            epilogue=epilogue if is_fused else None,
            is_cold=site.is_cold,
            prepared_limit=site.forms.limits.get(self.weights, problem.prepared_limit),
        )
        chosen = self._select(problem, site)
        schedule, forms = _with_weights(chosen.schedule.bound(x="0"), self, site)
        if epilogue and not is_fused:
            inputs = [(layout_of(y), Place("y")), (layout_of(residual[0]), Place("1"))]
            rest = [
                Instruction("add", (0, 1)),
                Instruction(epilogue.activation, (2,), *epilogue[1:3]),
            ]
            schedule = in_turn(schedule, site.chain(y.shape, inputs, rest, layout_of(y)))
        return Lowered(schedule, chosen.algorithm, forms)


def _with_weights(
    schedule: Schedule, layer: Convolve, site: Site
) -> tuple[Schedule, tuple[PackedForm, ...]]:
    weights, compute, forms = layer.weights, site.dtype, []
    w, bias, packing = weights.w, weights.bias, schedule.packing
    origin = weights.source(layer.transposed, layer.groups, compute)
    if packing:
        forms.append(shared_form(origin, packing))
        schedule = schedule._replace(packing=None).bound(packed=Place(forms[-1].memory))
    if weights.is_derived and "w" in schedule.operands():
        forms.append(shared_form(origin, None))
        w = forms[-1].memory
    schedule = schedule.bound(w=Place(w))
    if bias is None or not weights.is_borrowed:
        place = None if bias is None else Place(compute_bias(bias, site.declared_dtype))
        return schedule.bound(bias=place), tuple(forms)
    held, source = Buffer("bias", bias.shape, compute), (layout_of(describe(bias)), Place(bias))
    convert = site.chain(bias.shape, [source], (), Layout.contiguous(compute, bias.shape))
    return in_turn(convert.bound(y="bias"), schedule).holding(bias=held), tuple(forms)


def own_weight_bytes(graph: Graph) -> int:
    layers = (step.operation for step in graph.steps if isinstance(step.operation, Convolve))
    return sum({address(layer.weights.w): layer.weights.w.nbytes for layer in layers}.values())


def convolve(x: Symbol, settings: Settings, weights: Weights) -> Value:
    if x.ndim != weights.w.ndim:
        raise ValueError(f"x must have a batch and {weights.w.ndim} axes in all, got {x.shape}")
    bias = None if weights.bias is None else describe(weights.bias)
    request = Request(settings, Spec.contiguous(x.shape, x.dtype), describe(weights.w), bias)
    call = check_request(request)
    if call.dtype.kind != "f":
        raise TypeError(f"a network's layers compute in real floats, but this gives {call.dtype}")
    geometry, last = call.problem.geometry, x.ndim - 1
    axes = geometry.axes
    if settings.channels_last:
        x = transpose(x, (0, last, *range(1, last)))
    if any(axis.mode == "circular" for axis in axes):
        x, axes = _unwrapped(x, axes)
    elif not geometry.transposed:
        x, axes = _unpadded(x, axes)
    layer = Convolve(
        weights=weights,
        axes=axes,
        groups=geometry.groups,
        transposed=geometry.transposed,
        algorithm=settings.algorithm.replace("tune", "auto"),
        precision=x._recording.precision
        if settings.precision is DEFAULT_PRECISION
        else settings.precision,
        budget=settings.workspace_mb * MIB,
    )
    y = apply(layer, [x], geometry.output_shape, call.dtype)
    return transpose(y, (0, *range(2, x.ndim), 1)) if settings.channels_last else y


def over_last_axis(x: Value, matrix: Array, layer: Callable[[Value, Array], Value]) -> Value:
    """Apply a matrix as a pointwise channels-last `layer(x, w)`, which needs a spatial axis."""
    w = np.expand_dims(matrix, tuple(range(2, max(x.ndim, 3))))
    if x.ndim > 2:
        return layer(x, w)
    order = (0, None, 1) if x.ndim == 2 else (None, None, 0)
    return transpose(layer(transpose(x, order), w), (0, 2)[-x.ndim :])


def _unwrapped(x: Symbol, axes: tuple[Axis, ...]) -> tuple[Symbol, tuple[Axis, ...]]:
    """Make a layer's circular padding a step of its own.

    A tile at one edge of a circular axis needs the other, which only a copy brings beside it.
    """
    sides = [(max(a.before, 0), max(a.after, 0)) if a.mode == "circular" else (0, 0) for a in axes]
    x = pad(x, sides, "circular")
    return x, tuple(
        axis._replace(
            size=size, before=axis.before - before, mode=axis.mode.replace("circular", "zeros")
        )
        for axis, size, (before, _) in zip(axes, x.shape[2:], sides, strict=True)
    )


def _unpadded(x: Symbol, axes: tuple[Axis, ...]) -> tuple[Symbol, tuple[Axis, ...]]:
    """Let a layer do the padding of the step before it."""
    if (padded := x._recording.padded.get(x._tensor)) is None or padded.mode == "circular":
        return x, axes
    source, sides = padded.source, padded.padding[-len(axes) :]
    clashes = any(axis.is_padded and {axis.mode, padded.mode} != {"zeros"} for axis in axes)
    if source.shape[:2] != x.shape[:2] or clashes:
        return x, axes
    return source, tuple(
        axis._replace(size=size, before=axis.before + before, mode=padded.mode)
        for axis, size, (before, _) in zip(axes, source.shape[2:], sides, strict=True)
    )


def _layer(x: Any, w: Array, b: Array | None, transposed: bool = False, **given: Any) -> Any:
    check_rank(x, w.ndim, w.ndim)
    sides = len(w), w.shape[1] * given.get("groups", 1)
    inputs, outputs = sides if transposed else sides[::-1]
    if (channels := x.shape[-1 if given.get("channels_last") else 1]) != inputs:
        raise ValueError(f"weights of shape {w.shape} take {inputs} channels, not {channels}")
    if b is not None:
        check_channels(outputs, b)
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    settings = read_settings(
        **defaults | given,
        transposed=transposed,
        workspace_mb=math.inf,
        dtype=x.dtype,
        algorithm="auto",
        precision=DEFAULT_PRECISION,
    )
    return convolve(x, settings, Weights(w, b))


def _window(
    w: Array, auto_pad: str, dilations: Any, kernel_shape: Any, pads: Any, strides: Any
) -> Any:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape {kernel_shape} is not that of weights of shape {w.shape}")
    named = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
    return {
        "stride": per_axis("strides", strides, w.ndim - 2),
        "dilation": per_axis("dilations", dilations, w.ndim - 2),
        "padding": named.get(auto_pad) or padding_pairs(pads, w.ndim - 2),
    }


@onnx_node("Conv")
def _read_conv(
    x: Computed,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: AutoPad = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    return _layer(
        x, w, b, groups=group, **_window(w, auto_pad, dilations, kernel_shape, pads, strides)
    )


@onnx_node("ConvTranspose")
def _read_conv_transpose(
    x: Computed,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: AutoPad = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    given = _window(w, auto_pad, dilations, kernel_shape, pads, strides)
    given["output_padding"] = per_axis("output_padding", output_padding, w.ndim - 2, default=0)
    if output_shape:
        sizes = output_shape[2:] if len(output_shape) == w.ndim else output_shape
        given["output_size"] = per_axis("output_shape", sizes, w.ndim - 2)
        given["padding"] = "same" if auto_pad == "SAME_UPPER" else "same_lower"
    return _layer(x, w, b, True, groups=group, **given)


def dense(x: Any, matrix: Array, bias: Array | None = None) -> Any:
    return over_last_axis(x, matrix, functools.partial(_layer, b=bias, channels_last=True))


@onnx_node("Gemm")
def _read_gemm(
    a: Computed,
    b: Matrix,
    c: Array | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Any:
    if opset < 29:
        check_rank(a, 2, 2)
    if transA and a.ndim > 1:
        a = transpose(a, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2))
    b = b if transB else b.T
    c = c if beta else None
    if alpha == 1 and (
        c is None or (beta == 1 and c.shape in (b.shape[:1], (1, len(b))[-a.ndim :]))
    ):
        return dense(a, b, None if c is None else c.ravel())
    y = binary("multiply", dense(widened(a), b), alpha)
    if c is not None:
        y = broadcast_onto("add", y, beta * c.astype(y.dtype))
    return as_dtype(y, a.dtype)
