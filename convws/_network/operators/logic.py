"""Comparisons, logic, choices, and conversions to integers. A bool is computed as 0 or 1."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np

from convws._args.dtypes import floating_dtype
from convws._core.arrays import Array
from convws._core.chain import Instruction
from convws._core.geometry import DType
from convws._network.building.recording import Symbol, Value
from convws._network.operators.elementwise import (
    Elementwise,
    activate,
    alike,
    as_dtype,
    chain,
    combine,
    widened,
)
from convws._network.operators.onnx_nodes import (
    FLOATS,
    INTEGERS,
    NODES,
    Computed,
    onnx_node,
    read_axis,
)

BOOL = np.dtype(bool)
_DTYPES = FLOATS | INTEGERS
_Code = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12]
_ZeroPoint = Annotated[Any, lambda zero: zero.dtype.kind in "iu", "quantisation to a small float"]
# Each is a function, whether its operands are swapped, and whether its result is negated.
COMPARISONS = {
    "less": ("less", False, False),
    "greater": ("less", True, False),
    "less_equal": ("less_equal", False, False),
    "greater_equal": ("less_equal", True, False),
    "equal": ("equal", False, False),
    "not_equal": ("equal", False, True),
}


def negated(x: Value) -> Value:
    return chain([x], [Instruction("affine", (0,), -1, 1)], BOOL)


def compare(name: str, left: Value, right: Value) -> Value:
    function, swaps, negates = COMPARISONS[name]
    y = chain([right, left] if swaps else [left, right], [Instruction(function, (0, 1))], BOOL)
    return negated(y) if negates else y


def converted(x: Value, dtype: DType) -> Value:
    """Convert as NumPy's `astype` does. A float outside the new range gives some value."""
    if dtype == BOOL != x.dtype:
        return compare("not_equal", x, np.zeros((), x.dtype))
    if x.dtype.kind == "f" != dtype.kind:
        return chain([x], [Instruction("trunc")], dtype)
    return as_dtype(x, dtype)


def where(condition: Value, then: Value, otherwise: Value) -> Value:
    """Adding -0.0 changes no value, not even a zero's sign."""
    steps = [
        Instruction("mask", (1, 0), second=-0.0),
        Instruction("unless", (2, 0), second=-0.0),
        Instruction("add", (3, 4)),
    ]
    return chain([condition, then, otherwise], steps, np.result_type(then.dtype, otherwise.dtype))


def _define_binary(name: str, apply: Callable[[str, Value, Value], Value], function: str) -> None:
    def read(left: Computed, right: Computed) -> Any:
        return apply(function, *alike(left, right))

    NODES[name] = read


_define_binary("Less", compare, "less")
_define_binary("Greater", compare, "greater")
_define_binary("LessOrEqual", compare, "less_equal")
_define_binary("GreaterOrEqual", compare, "greater_equal")
_define_binary("Equal", compare, "equal")
_define_binary("Xor", compare, "not_equal")
_define_binary("And", combine, "minimum")
_define_binary("Or", combine, "maximum")


@onnx_node("Not")
def _read_not(x: Computed) -> Any:
    return negated(x)


@onnx_node("IsNaN")
def _read_is_nan(x: Computed) -> Any:
    return compare("not_equal", x, x)


@onnx_node("Where")
def _read_where(condition: Computed, then: Computed, otherwise: Computed, *, dtypes: Any) -> Any:
    if isinstance(then, Symbol) or isinstance(otherwise, Symbol):
        return where(condition, *alike(then, otherwise))
    dtype = dtypes.get(then.dtype, then.dtype)
    return where(condition, then.astype(dtype), otherwise.astype(dtype))


@onnx_node("Cast")
def _read_cast(
    x: Computed, *, to: _Code, saturate: int = 1, round_mode: str = "", dtypes: Any
) -> Any:
    """`dtypes` maps the file's own float to the one that the caller chose."""
    return converted(x, dtypes.get(named := np.dtype(_DTYPES[to]), named))


@onnx_node("CastLike")
def _read_cast_like(
    x: Computed, like: Computed, *, saturate: int = 1, round_mode: str = "", dtypes: Any
) -> Any:
    dtype = like.dtype if isinstance(like, Symbol) else dtypes.get(like.dtype, like.dtype)
    if dtype.kind not in "biuf":
        raise ValueError(f"it converts to {dtype}")
    return converted(x, dtype) if isinstance(x, Symbol) else x.astype(dtype)


def _spread(values: Array, x: Value, axis: int, block_size: int, dtype: DType) -> Array:
    """Return a scale or a zero point so that it broadcasts over `x`."""
    if values.size == 1:
        return values.reshape(()).astype(dtype)
    axis = read_axis(axis, x.ndim)
    if block_size:
        return values.astype(dtype).take(np.arange(x.shape[axis]) // block_size, axis)
    return values.astype(dtype).reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))


@onnx_node("QuantizeLinear")
def _read_quantize_linear(
    x: Computed,
    scale: Array,
    zero_point: _ZeroPoint = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 2, 3, 4, 5] = 0,
    precision: Literal[0] = 0,
    saturate: int = 1,
) -> Any:
    """It divides, since a product with the inverse would move the ties."""
    dtype = np.dtype(_DTYPES[output_dtype or 2]) if zero_point is None else zero_point.dtype
    x = widened(as_dtype(x, floating_dtype(x.dtype)))
    step = _spread(scale, x, axis, block_size, x.dtype)
    y = activate("rint", chain([x, step], [Instruction("divide", (0, 1))], x.dtype))
    if zero_point is not None and zero_point.any():
        y = combine("add", y, _spread(zero_point, x, axis, block_size, x.dtype))
    return chain([y], [Instruction("clip", (0,), np.iinfo(dtype).min, np.iinfo(dtype).max)], dtype)


def _as_floats(x: Symbol, dtype: DType) -> Value:
    """What has just been quantised stays in floats, so that the two nodes become one chain."""
    step = x._recording.writers.get(x._tensor)
    if step and isinstance(step.operation, Elementwise) and step.inputs[0].dtype.kind == "f":
        instructions, source = step.operation.instructions, type(x)(x._recording, step.inputs[0])
        if [each.function for each in instructions] == ["clip"]:
            return as_dtype(chain([source], instructions, source.dtype), dtype)
    return as_dtype(x, dtype)


@onnx_node("DequantizeLinear")
def _read_dequantize_linear(
    x: Computed,
    scale: Array,
    zero_point: _ZeroPoint = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10] = 0,
    dtypes: Any,
) -> Any:
    named = np.dtype(_DTYPES[output_dtype]) if output_dtype else scale.dtype
    dtype = dtypes.get(named, named)
    y = _as_floats(x, wide := np.result_type(dtype, np.float32))
    if zero_point is not None and zero_point.any():
        y = combine("subtract", y, _spread(zero_point, x, axis, block_size, wide))
    return as_dtype(combine("multiply", y, _spread(scale, x, axis, block_size, wide)), dtype)
