"""The kernels of each operation, as a schedule whose inputs are operands "0", "1" and so on."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convws._args.dtypes import INT64, compute_bias, compute_dtype
from convws._core.arrays import Array, Spec, address, describe
from convws._core.chain import Instruction
from convws._core.geometry import Axis, DType, Geometry, Layout, Problem, Shape, ceil_div
from convws._core.plan import MIB, Buffer
from convws._core.prepared import prepared_limit
from convws._core.threads import get_num_threads
from convws._cpu import select
from convws._cpu.implicit import planning as implicit
from convws._cpu.ops import elementwise, moments, pooling, resampling, softmax
from convws._cpu.program import Program
from convws._cpu.schedule import Place, Schedule, in_turn
from convws._memory.pool import default_pool
from convws._network import operations as ops
from convws._network.forms import Form, shared_form
from convws._network.weights import Weights

_SCRATCH_BYTES = 16 * MIB  # for plain arrays, which come with no budget
_MOST_REMEMBERED = 512


class Lowered(NamedTuple):
    schedule: Schedule  # within the budget, unless the least that works is more
    algorithm: str = ""
    forms: tuple[Form, ...] = ()  # that must be filled before it runs


class _StepSpecs(NamedTuple):
    inputs: Sequence[Spec]
    result: Spec
    dtype: DType  # of the arithmetic
    budget: float
    threads: int

    def chain(
        self,
        shape: Shape,
        inputs: Sequence[tuple[Layout, Place]],
        instructions: Sequence[Instruction],
        result: Layout,
        offset: int = 0,
    ) -> Schedule:
        layouts, places = zip(*inputs)
        kernels = elementwise.schedule(shape, layouts, instructions, result, *self[2:])
        return kernels.bound(
            **{str(i): place for i, place in enumerate(places)}, y=Place("y", offset)
        )

    def copy(
        self, shape: Shape, strides: Shape, result_strides: Shape, offset: int = 0
    ) -> Schedule:
        source = Layout(self.inputs[0].dtype, strides), Place("0", offset)
        return self.chain(shape, [source], (), Layout(self.result.dtype, result_strides))


def _layout(spec: Spec, rank: int = 0) -> Layout:
    """Given a rank, return the layout under broadcasting."""
    if not rank:
        return Layout(spec.dtype, spec.strides)
    own = (stride * (size > 1) for size, stride in zip(spec.shape, spec.strides))
    return Layout(spec.dtype, (*[0] * (rank - len(spec.shape)), *own))


def _elementwise(operation: ops.Elementwise, specs: _StepSpecs) -> Schedule:
    shape = specs.result.shape
    inputs = [(_layout(x, len(shape)), Place(str(i))) for i, x in enumerate(specs.inputs)]
    return specs.chain(shape, inputs, operation.instructions, _layout(specs.result))


def _view(operation: ops.View, specs: _StepSpecs) -> Schedule:
    offset, strides = operation.apply(specs.inputs[0].strides)
    return specs.copy(specs.result.shape, strides, specs.result.strides, offset)


def _reshape(operation: ops.Reshape, specs: _StepSpecs) -> Schedule:
    (x,), y = specs.inputs, specs.result
    strides = [0] * len(x.shape)
    for old, new in ops.reshaped_groups(x.shape, y.shape):
        pitch = y.strides[new[-1]]
        for axis in reversed(old):
            strides[axis], pitch = pitch, pitch * x.shape[axis]
    return specs.copy(x.shape, x.strides, tuple(strides))


def _concat(operation: ops.Concat, specs: _StepSpecs, in_place: Sequence[bool]) -> Schedule:
    copies, offset, y = [], 0, _layout(specs.result)
    for i, x in enumerate(specs.inputs):
        if 0 not in x.shape and not (in_place and in_place[i]):
            copies.append(specs.chain(x.shape, [(_layout(x), Place(str(i)))], (), y, offset))
        offset += x.shape[operation.axis] * y.strides[operation.axis]
    return in_turn(*copies)


def _expand(operation: ops.Expand, specs: _StepSpecs) -> Schedule:
    (x,), y, rank = specs.inputs, specs.result, len(operation.scale)
    *outer, channel = x.strides[:-rank]
    phase = {"copies": 0, "neighbouring channels": 1, "spread channels": y.shape[-rank - 1]}
    phases = [
        phase[operation.source] * channel * math.prod(operation.scale[a + 1 :]) for a in range(rank)
    ]
    if operation.source == "neighbouring channels":
        channel *= math.prod(operation.scale)
    shape = (*y.shape[:-rank], *x.shape[-rank:], *operation.scale)
    blocks = map(int.__mul__, y.strides[-rank:], operation.scale)
    result = (*y.strides[:-rank], *blocks, *y.strides[-rank:])
    return specs.copy(shape, (*outer, channel, *x.strides[-rank:], *phases), result)


def _resample(operation: ops.Resample, specs: _StepSpecs) -> Schedule:
    (x,), y, axis = specs.inputs, specs.result, operation.axis
    where = axis, x.shape[axis], operation.places, operation.is_linear
    return resampling.schedule(
        y.shape, *where, _layout(x), _layout(y), specs.dtype, specs.threads
    ).bound(x="0")


def _softmax(operation: ops.Softmax, specs: _StepSpecs) -> Schedule:
    x, y = _layout(specs.inputs[0]), _layout(specs.result)
    return softmax.schedule(specs.result.shape, operation.axis, x, y, *specs[2:]).bound(x="0")


def _moments(operation: ops.Moments, specs: _StepSpecs) -> Schedule:
    (x,), y = specs.inputs, specs.result
    kind = {"parts": y.shape[1], "has_squares": operation.has_squares, "adds": operation.adds}
    return moments.measure(x.shape, _layout(x), _layout(y), *specs[2:], **kind).bound(x="0")  # type: ignore[arg-type]


def _statistic(operation: ops.Statistic, specs: _StepSpecs) -> Schedule:
    (x,), y = specs.inputs, _layout(specs.result)
    schedule = moments.summarise(x.shape, _layout(x), y, operation.group, operation.epsilon)
    return schedule.bound(x="0")


def _within_reach(axis: Axis) -> Axis:
    """Return the same windows, without the taps and the steps that stay in the padding."""
    if axis.output <= 2 and axis.dilation == 1:  # the first window then covers everything
        excess = max(0, min(axis.stride, axis.before) - axis.size)
        kernel, stride, before = (n - excess for n in (axis.kernel, axis.stride, axis.before))
        axis = axis._replace(kernel=max(kernel, 1), stride=stride, before=before)
    return axis.with_taps(axis.live_taps())


def _pool(operation: ops.Pool, specs: _StepSpecs) -> Schedule:
    """Run a depthwise layer, all of whose weights are one element in memory."""
    (x,), y, live = specs.inputs, _layout(specs.result), tuple(map(_within_reach, operation.axes))
    (batch, channels), dtype = x.shape[:2], specs.dtype
    geometry = Geometry(batch, channels, channels, channels, live)
    problem = Problem(geometry, dtype, _layout(x), Layout(dtype, (0,) * len(x.shape)), y)
    if operation.counted is None:
        repeating = tuple(axis._replace(mode="replicate") for axis in live)
        problem = problem._replace(geometry=geometry._replace(axes=repeating))
        budget = max(specs.budget, implicit.minimum_bytes(problem))
        return pooling.maxima(problem, budget, specs.threads).bound(x="0", bias=None)
    sums = select.select_forward(problem, "implicit", specs.budget, specs.threads).schedule
    steps = [sums.bound(x="0", w=Place(np.array(1 / geometry.taps, dtype)), bias=None)]
    # Windows that count another number of elements are rescaled afterwards, an edge at a time.
    for a, (axis, counted) in enumerate(zip(operation.axes, operation.counted), 2):
        for outputs, counts in _uneven_windows(axis, counted, live[a - 2].kernel):
            factors = (live[a - 2].kernel / counts).astype(dtype)
            along = Layout(dtype, tuple(dtype.itemsize * (i == a) for i in range(len(x.shape))))
            shape = (*specs.result.shape[:a], len(outputs), *specs.result.shape[a + 1 :])
            offset, multiply = outputs.start * y.strides[a], [Instruction("multiply", (0, 1))]
            inputs = [(y, Place("y", offset)), (along, Place(factors))]
            steps.append(specs.chain(shape, inputs, multiply, y, offset))
    return in_turn(*steps)


def _uneven_windows(axis: Axis, counted: Shape, taps: int) -> list[tuple[range, Array]]:
    """Return runs of outputs that may not count `taps` elements, with how many each does."""
    low, high = -counted[0], axis.size + counted[1]
    first = min(max(0, ceil_div(low + axis.before, axis.stride)), axis.output)
    stop = min(max(first, (high + axis.before - axis.span) // axis.stride + 1), axis.output)
    runs = [range(first), range(stop, axis.output)] if taps == axis.kernel else [range(axis.output)]

    def counts(outputs: range) -> Array:
        starts = np.array(outputs) * axis.stride - axis.before
        ends = [np.clip(-((starts - end) // axis.dilation), 0, axis.kernel) for end in (low, high)]
        counted: Array = np.maximum(ends[1] - ends[0], 1)
        return counted

    return [(outputs, counts(outputs)) for outputs in runs if outputs]


_LOWERINGS: dict[type, Any] = {
    ops.Elementwise: _elementwise,
    ops.View: _view,
    ops.Reshape: _reshape,
    ops.Expand: _expand,
    ops.Resample: _resample,
    ops.Softmax: _softmax,
    ops.Moments: _moments,
    ops.Statistic: _statistic,
    ops.Pool: _pool,
}


def _arithmetic_dtype(operation: ops.Operation, inputs: Sequence[Spec], result: DType) -> DType:
    if isinstance(operation, ops.Moments):
        result = np.result_type(inputs[0].dtype, np.float32)
    return compute_dtype(result) if result.kind == "f" else INT64


class Lowerer:
    """Lowers the steps of one plan. Its tiles repeat them, and share each layer's packed form."""

    def __init__(self, budget: float, threads: int, is_cold: bool = False) -> None:
        self._budget, self._threads, self._is_cold = budget, threads, is_cold
        self._forms: dict[Weights, Hashable] = {}
        self._known: dict[Hashable, Lowered] = {}

    def lower(
        self,
        operation: ops.Operation,
        inputs: tuple[Spec, ...],
        result: Spec,
        dtype: DType,
        in_place: tuple[bool, ...] = (),
    ) -> Lowered:
        """`dtype` is the result's own, however it is stored."""
        key = operation, inputs, result, dtype, in_place
        if (lowered := self._known.get(key)) is None:
            compute = _arithmetic_dtype(operation, inputs, dtype)
            specs = _StepSpecs(inputs, result, compute, self._budget, self._threads)
            if 0 in result.shape:
                lowered = Lowered(Schedule())
            elif isinstance(operation, ops.Convolve):
                lowered = self._layer(operation, specs, dtype)
            elif isinstance(operation, ops.Concat):
                lowered = Lowered(_concat(operation, specs, in_place))
            else:
                lowered = Lowered(_LOWERINGS[type(operation)](operation, specs))
            if len(self._known) >= _MOST_REMEMBERED:
                self._known = {}
            self._known[key] = lowered
        return lowered

    def _layer(self, layer: ops.Convolve, specs: _StepSpecs, dtype: DType) -> Lowered:
        (x, *residual), y = specs.inputs, specs.result
        weights, epilogue = layer.weights, layer.epilogue
        axes = tuple(axis.normalised() for axis in layer.axes)
        geometry = Geometry(
            x.shape[0], x.shape[1], y.shape[1], layer.groups, axes, layer.transposed
        )
        rank, w = len(y.shape), describe(weights.w)
        is_fused = all(
            _layout(r, rank) == _layout(y, rank) and y.dtype == specs.dtype for r in residual
        )
        if weights.scale is not None:
            w = Spec.contiguous(w.shape, specs.dtype)
        problem = Problem(
            geometry,
            specs.dtype,
            x=_layout(x),
            w=_layout(w),
            y=_layout(y),
            prepared_limit=0 if weights.is_borrowed else prepared_limit(w, 0, specs.dtype),
            epilogue=epilogue if is_fused else None,
            is_cold=self._is_cold,
            precision=layer.precision,
        )
        how = layer.algorithm, min(specs.budget, layer.budget), specs.threads
        chosen = select.select_forward(problem, *how)
        packing = chosen.schedule.packing
        if packing and self._forms.setdefault(weights, packing.form) != packing.form:
            chosen = select.select_forward(problem._replace(prepared_limit=0), *how)
        schedule, forms = _with_weights(chosen.schedule.bound(x="0"), layer, specs, dtype)
        if epilogue and not is_fused:
            inputs = [(_layout(y), Place("y")), (_layout(residual[0]), Place("1"))]
            rest = [
                Instruction("add", (0, 1)),
                Instruction(epilogue.activation, (2,), *epilogue[1:3]),
            ]
            schedule = in_turn(schedule, specs.chain(y.shape, inputs, rest, _layout(y)))
        return Lowered(schedule, chosen.algorithm, forms)


def _with_weights(
    schedule: Schedule, layer: ops.Convolve, specs: _StepSpecs, dtype: DType
) -> tuple[Schedule, tuple[Form, ...]]:
    weights, compute, forms = layer.weights, specs.dtype, []
    w, bias, packing = weights.w, weights.bias, schedule.packing
    scale = weights.scale_by_group(layer.transposed, layer.groups)
    if packing:
        forms.append(shared_form(w, scale, packing))
        schedule = schedule._replace(packing=None).bound(packed=Place(forms[-1].memory))
    if scale is not None and "w" in schedule.operands():
        forms.append(shared_form(w, scale, None))
        w = forms[-1].memory
    schedule = schedule.bound(w=Place(w))
    if bias is None or not weights.is_borrowed:
        place = None if bias is None else Place(compute_bias(bias, dtype))
        return schedule.bound(bias=place), tuple(forms)
    held, source = Buffer("bias", bias.shape, compute), (_layout(describe(bias)), Place(bias))
    convert = specs.chain(bias.shape, [source], (), Layout.contiguous(compute, bias.shape))
    return in_turn(convert.bound(y="bias"), schedule).holding(bias=held), tuple(forms)


@functools.lru_cache(maxsize=64)
def _program(
    operation: ops.Operation, inputs: tuple[Spec, ...], result: Spec, budget: float, threads: int
) -> Program:
    schedule = Lowerer(budget, threads).lower(operation, inputs, result, result.dtype).schedule
    schedule.check(["y", *map(str, range(len(inputs)))], math.inf)
    return Program(schedule)


def run_at_once(
    operation: ops.Operation, inputs: Sequence[Array], shape: Shape, dtype: DType
) -> Array:
    result, pool = np.empty(shape, dtype), default_pool()
    limits = min(_SCRATCH_BYTES, pool._limit_bytes), get_num_threads()
    program = _program(operation, tuple(map(describe, inputs)), describe(result), *limits)
    addresses = {str(i): address(array) for i, array in enumerate(inputs)}
    with pool._workspace(program.schedule.nbytes) as scratch:
        program.run(addresses | {"y": address(result), "workspace": scratch.address})
    return result
