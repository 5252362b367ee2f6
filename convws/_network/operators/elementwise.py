"""Activations and arithmetic, as chains of the instructions in `_cpu/micro/activations.py`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from convws._args.dtypes import FLOAT32, FLOAT64, INT64, compute_dtype, floating_dtype
from convws._core.arrays import Spec
from convws._core.chain import Instruction
from convws._core.geometry import DType, Shape
from convws._cpu.schedule import Place, Schedule
from convws._network.building.operation import Cut, Operation, Site, layout_of
from convws._network.building.recording import Symbol, Value
from convws._network.operators.onnx_nodes import NODES, Computed, onnx_node
from convws._network.running.eager import apply
from convws._tiler.grid import Span

Inference = Annotated[Any, lambda is_training: not is_training.any(), "training mode"]
_TO_FLOATS = ("divide", "prelu", "power", "hypot")
_ON_BITS = ("and", "or", "xor")


@dataclass(frozen=True)
class Elementwise(Operation):
    """A chain over inputs that are broadcast as NumPy does. With no instruction, a copy."""

    instructions: tuple[Instruction, ...] = ()
    dtype: DType | None = None  # of the arithmetic, where the result is not a float

    ignores_tail = True

    @property
    def name(self) -> str:
        return "+".join(label(name, *rest) for name, _, *rest in self.instructions) or "copy"

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut:
        axes = [part.axis - len(result) + len(shape) for shape in inputs]
        windows = {
            i: Span(axis, part.elements) if axis >= 0 and shape[axis] > 1 else None
            for i, (axis, shape) in enumerate(zip(axes, inputs))
        }
        return Cut(self, windows, part.elements)

    def arithmetic_dtype(self, inputs: Sequence[Spec], result: DType) -> DType:
        return super().arithmetic_dtype(inputs, result) if self.dtype is None else self.dtype

    def lower(self, site: Site) -> Schedule:
        shape = site.result.shape
        inputs = [(layout_of(x, len(shape)), Place(str(i))) for i, x in enumerate(site.inputs)]
        return site.chain(shape, inputs, self.instructions, layout_of(site.result))

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return all((len(shape), shape[0]) == (len(result), result[0]) for shape in inputs)

    def shares_constant(self, constant: Shape, result: Shape) -> bool:
        return len(constant) < len(result) or constant[0] == 1


def label(function: str, first: float, second: float) -> str:
    return "relu" if (function, first, second) == ("clip", 0, math.inf) else function


def chain(inputs: Sequence[Value], instructions: Sequence[Instruction], dtype: DType) -> Value:
    """Apply elementwise instructions to inputs that are broadcast together.

    A model gets a step for each instruction, since some may yet be folded into a layer.
    """
    values = list(inputs)
    if len(instructions) > 1 and any(isinstance(value, Symbol) for value in values):
        for each in instructions:
            alone = each._replace(arguments=tuple(range(len(each.arguments))))
            values.append(chain([values[i] for i in each.arguments], [alone], dtype))
        return values[-1]
    shapes = [value.shape for value in values]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not match") from None
    arithmetic = None if dtype.kind == "f" else _exact_dtype([value.dtype for value in values])
    arithmetic = INT64 if any(each.function in _ON_BITS for each in instructions) else arithmetic
    return apply(Elementwise(tuple(instructions), arithmetic), values, shape, dtype)


def _exact_dtype(dtypes: Sequence[DType]) -> DType:
    """Return the fastest arithmetic that gives NumPy's integers and bools from these operands."""
    if (common := np.result_type(*dtypes)).kind == "f":
        return compute_dtype(common)
    return FLOAT32 if common.itemsize == 1 else INT64


def activate(function: str, x: Value, first: float = 0.0, second: float = 0.0) -> Value:
    return chain([x], [Instruction(function, (0,), first, second)], floating_dtype(x.dtype))


def combine(function: str, left: Value, right: Value) -> Value:
    """Apply a binary function. One number becomes a constant of an instruction, where it can."""
    dtype = np.result_type(left.dtype, right.dtype)
    dtype = floating_dtype(dtype) if function in _TO_FLOATS else dtype
    if dtype.kind != "f":
        function = "maximum" if (function, dtype.kind) == ("add", "b") else function
        return chain([left, right], [Instruction(function, (0, 1))], dtype)
    for x, other, is_left in ((left, right, True), (right, left, False)):
        is_number = _is_number(other, x)
        if is_number and (unary := _with_number(function, float(other.flat[0]), is_left)):
            return chain([x], [unary], dtype)
    return chain([left, right], [Instruction(function, (0, 1))], dtype)


def _is_number(value: Value, x: Value) -> bool:
    """Whether it is a constant of one element, which adds no axis to `x` by broadcasting."""
    return isinstance(value, np.ndarray) and value.size == 1 and value.ndim <= x.ndim


def _with_number(function: str, number: float, is_second: bool) -> Instruction | None:
    if not math.isfinite(number):
        return None
    if function == "divide":
        return Instruction("divide_by", (0,), number) if is_second else None
    name, *constants = {
        "add": ("affine", 1.0, number),
        "subtract": ("affine", 1.0, -number) if is_second else ("affine", -1.0, number),
        "multiply": ("affine", number, -0.0),  # which keeps the sign of a zero
        "maximum": ("clip", number, math.inf),
        "minimum": ("clip", -math.inf, number),
        "prelu": ("leaky_relu", number, 0.0) if is_second else ("", 0.0, 0.0),
    }.get(function, ("", 0.0, 0.0))
    return Instruction(name, (0,), *constants) if name else None


def power(x: Value, exponent: Value) -> Value:
    """The usual exponents are products and roots, which are exact and far faster."""
    is_number = _is_number(exponent, x)
    number = exponent.item() if is_number and np.result_type(x.dtype, exponent) == x.dtype else None
    if number in (1, 2, 3, 4):
        return functools.reduce(functools.partial(combine, "multiply"), [x] * int(number))
    if (dtype := np.result_type(x.dtype, exponent.dtype)).kind != "f":
        return chain(
            [combine("power", as_dtype(x, FLOAT64), exponent)], [Instruction("rint")], dtype
        )
    return activate("sqrt", x) if number == 0.5 else combine("power", x, exponent)


def keeping_dtype(function: str, x: Value, *constants: float) -> Value:
    """Apply a function that takes integers to integers."""
    return chain([x], [Instruction(function, (0,), *constants)], x.dtype)


def per_channel(values: Any, x: Value, dtype: DType) -> Any:
    return np.asarray(values, dtype).reshape(-1, *[1] * (x.ndim - 2))


def alike(*values: Any) -> list[Any]:
    """Give constants the dtype of the computed values, which the caller may have chosen."""
    dtype = next(value.dtype for value in values if isinstance(value, Symbol))
    return [v if isinstance(v, Symbol) else np.asarray(v).astype(dtype, copy=False) for v in values]


def binary(function: str, *values: Any) -> Any:
    return functools.reduce(functools.partial(combine, function), alike(*values))


def as_dtype(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else chain([x], [], dtype)


def widened(x: Any) -> Any:
    """Keep the steps within one node from overflowing float16."""
    return as_dtype(x, compute_dtype(x.dtype))


def broadcast_onto(function: str, x: Any, other: Any) -> Any:
    if (y := binary(function, x, other)).shape != x.shape:
        raise ValueError(f"shape {other.shape} cannot be broadcast to {x.shape}")
    return y


def _define_activation(name: str, function: str, *constants: float) -> None:
    def read(x: Computed) -> Any:
        return activate(function, x, *constants)

    NODES[name] = read


def _define_arithmetic(name: str, function: str) -> None:
    def read(*values: Computed) -> Any:
        return binary(function, *values)

    NODES[name] = read


_define_activation("Sigmoid", "sigmoid")
_define_activation("Tanh", "tanh")
_define_activation("Erf", "erf")
_define_activation("HardSwish", "hardswish", 1 / 6, 1 / 2)
_define_activation("Sqrt", "sqrt")
_define_activation("Exp", "exp")
_define_activation("Log", "log")
_define_activation("Sin", "sin")
_define_activation("Cos", "cos")
_define_activation("Softplus", "softplus")
_define_activation("Floor", "floor")
_define_activation("Round", "rint")
_define_arithmetic("Add", "add")
_define_arithmetic("Sum", "add")
_define_arithmetic("Sub", "subtract")
_define_arithmetic("Mul", "multiply")
_define_arithmetic("Max", "maximum")
_define_arithmetic("Min", "minimum")


@onnx_node("Relu")
def _read_relu(x: Computed) -> Any:
    return keeping_dtype("clip", x, 0, math.inf)


@onnx_node("Neg")
def _read_neg(x: Computed) -> Any:
    return keeping_dtype("affine", x, -1, -0.0)


@onnx_node("Abs")
def _read_abs(x: Computed) -> Any:
    return keeping_dtype("absolute", x)


@onnx_node("Ceil")
def _read_ceil(x: Computed) -> Any:
    return _read_neg(activate("floor", _read_neg(x)))


@onnx_node("Reciprocal")
def _read_reciprocal(x: Computed) -> Any:
    return binary("divide", 1, x)


@onnx_node("Mish")
def _read_mish(x: Computed) -> Any:
    return x * activate("tanh", activate("softplus", x))


@onnx_node("Div")
def _read_div(left: Computed, right: Computed) -> Any:
    left, right = alike(left, right)
    if left.dtype.kind == "f":
        return combine("divide", left, right)
    wide = (as_dtype(each, FLOAT64) if isinstance(each, Symbol) else each for each in (left, right))
    return chain([combine("divide", *wide)], [Instruction("trunc")], left.dtype)


@onnx_node("PRelu")
def _read_p_relu(x: Computed, slope: Computed) -> Any:
    return broadcast_onto("prelu", x, slope)


@onnx_node("Mean")
def _read_mean(*values: Computed) -> Any:
    terms = alike(*values)
    total = binary("add", *(widened(v) if isinstance(v, Symbol) else v for v in terms))
    return as_dtype(binary("divide", total, len(terms)), terms[0].dtype)


@onnx_node("Pow")
def _read_pow(x: Computed, exponent: Computed) -> Any:
    """The exponent may have another dtype than the base, which the result has."""
    if isinstance(exponent, np.ndarray) and (x.dtype.kind == "f" or exponent.dtype.kind != "f"):
        exponent = exponent.astype(x.dtype)
    y = power(x, exponent)
    return (
        as_dtype(y, x.dtype)
        if x.dtype.kind == "f" or y.dtype.kind != "f"
        else chain([y], [Instruction("trunc")], x.dtype)
    )


@onnx_node("Clip")
def _read_clip(x: Computed, min: Any = None, max: Any = None) -> Any:
    bounds = -math.inf if min is None else min, math.inf if max is None else max
    return keeping_dtype("clip", x, *(float(np.asarray(bound).item()) for bound in bounds))


@onnx_node("LeakyRelu")
def _read_leaky_relu(x: Computed, *, alpha: float = 0.01) -> Any:
    return activate("leaky_relu", x, alpha)


@onnx_node("Elu")
def _read_elu(x: Computed, *, alpha: float = 1) -> Any:
    return activate("elu", x, alpha)


@onnx_node("HardSigmoid")
def _read_hard_sigmoid(x: Computed, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return activate("hardsigmoid", x, alpha, beta)


@onnx_node("Swish")
def _read_swish(x: Computed, *, alpha: float = 1) -> Any:
    return x * activate("sigmoid", x * alpha)


@onnx_node("Gelu")
def _read_gelu(x: Computed, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    if approximate == "none":
        return activate("gelu", x)
    return x * activate("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


@onnx_node("Identity")
def _read_identity(x: Computed) -> Any:
    return x


@onnx_node("Dropout")
def _read_dropout(
    x: Computed, ratio: Any = None, training_mode: Inference = None, *, seed: int = 0
) -> Any:
    return x
