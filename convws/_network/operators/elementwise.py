"""Activations and arithmetic, as chains of the instructions in `_cpu/micro/activations.py`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from convws._args.dtypes import compute_dtype, floating_dtype
from convws._core.arrays import Array
from convws._core.chain import Instruction
from convws._core.geometry import DType, Shape
from convws._cpu.schedule import Place, Schedule
from convws._network.building.operation import Cut, Operation, Site, layout_of
from convws._network.building.recording import Symbol, Value
from convws._network.operators.onnx_nodes import NODES, Computed, onnx_node
from convws._network.operators.views import transpose
from convws._network.running.eager import apply
from convws._tiler.grid import Span

Exponent = Annotated[
    Array, lambda n: n.size == 1 and n.item() in (1, 2, 3, 4), "an exponent other than 1, 2, 3 or 4"
]


Inference = Annotated[Any, lambda is_training: not is_training.any(), "training mode"]
_FLOATS = {1: np.float32, 10: np.float16, 11: np.float64}  # by ONNX's codes


@dataclass(frozen=True)
class Elementwise(Operation):
    """A chain over inputs that are broadcast as NumPy does. With no instruction, a copy."""

    instructions: tuple[Instruction, ...] = ()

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

    def lengthened(
        self, axis: int, inputs: Sequence[Shape], result: Shape
    ) -> tuple[Operation, bool] | None:
        return self, False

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
    return apply(Elementwise(tuple(instructions)), values, shape, dtype)


def activate(function: str, x: Value, first: float = 0.0, second: float = 0.0) -> Value:
    return chain([x], [Instruction(function, (0,), first, second)], floating_dtype(x.dtype))


def combine(function: str, left: Value, right: Value) -> Value:
    """Apply a binary function. One number becomes a constant of an instruction, where it can."""
    dtype = floating_dtype(np.result_type(left.dtype, right.dtype))
    for x, other, is_left in ((left, right, True), (right, left, False)):
        is_number = isinstance(other, np.ndarray) and other.size == 1 and other.ndim <= x.ndim
        if is_number and (unary := _with_number(function, float(other.flat[0]), is_left)):
            return chain([x], [unary], dtype)
    return chain([left, right], [Instruction(function, (0, 1))], dtype)


def _with_number(function: str, number: float, is_second: bool) -> Instruction | None:
    if not math.isfinite(number):
        return None
    if function == "divide":
        is_invertible = is_second and 1e-30 < abs(number) < 1e30
        return Instruction("affine", (0,), 1 / number, -0.0) if is_invertible else None
    name, *constants = {
        "add": ("affine", 1.0, number),
        "subtract": ("affine", 1.0, -number) if is_second else ("affine", -1.0, number),
        "multiply": ("affine", number, -0.0),  # which keeps the sign of a zero
        "maximum": ("clip", number, math.inf),
        "minimum": ("clip", -math.inf, number),
        "prelu": ("leaky_relu", number, 0.0) if is_second else ("", 0.0, 0.0),
    }[function]
    return Instruction(name, (0,), *constants) if name else None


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


_define_activation("Relu", "clip", 0, math.inf)
_define_activation("Sigmoid", "sigmoid")
_define_activation("Tanh", "tanh")
_define_activation("Erf", "erf")
_define_activation("HardSwish", "hardswish", 1 / 6, 1 / 2)
_define_activation("Neg", "affine", -1, -0.0)
_define_activation("Abs", "leaky_relu", -1)
_define_arithmetic("Add", "add")
_define_arithmetic("Sum", "add")
_define_arithmetic("Sub", "subtract")
_define_arithmetic("Mul", "multiply")
_define_arithmetic("Div", "divide")
_define_arithmetic("Max", "maximum")
_define_arithmetic("Min", "minimum")


@onnx_node("PRelu")
def _read_p_relu(x: Computed, slope: Computed) -> Any:
    return broadcast_onto("prelu", x, slope)


@onnx_node("Mean")
def _read_mean(*values: Computed) -> Any:
    terms = alike(*values)
    total = binary("add", *(widened(v) if isinstance(v, Symbol) else v for v in terms))
    return as_dtype(binary("divide", total, len(terms)), terms[0].dtype)


@onnx_node("Pow")
def _read_pow(x: Computed, exponent: Exponent) -> Any:
    x = transpose(x, [*[None] * (exponent.ndim - x.ndim), *range(x.ndim)])
    return binary("multiply", *[x] * int(exponent.item()))


@onnx_node("Clip")
def _read_clip(x: Computed, min: Any = None, max: Any = None) -> Any:
    bounds = -math.inf if min is None else min, math.inf if max is None else max
    return activate("clip", x, *(float(np.asarray(bound).item()) for bound in bounds))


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


@onnx_node("Cast")
def _read_cast(
    x: Computed, *, to: Literal[1, 10, 11], saturate: int = 1, round_mode: str = "", dtypes: Any
) -> Any:
    """`dtypes` maps the file's own float to the one that the caller chose."""
    return as_dtype(x, dtypes.get(named := np.dtype(_FLOATS[to]), named))
