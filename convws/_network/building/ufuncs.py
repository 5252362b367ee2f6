"""NumPy's ufuncs as recorded steps, with its rules for promoting their operands."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from convws._args.dtypes import check_real
from convws._arrays.sources import as_array
from convws._network.building.recording import Symbol, Value
from convws._network.operators import elementwise, logic

WEAK_TYPES = (int, float)  # NumPy gives these the other operand's dtype


def _rounding(function: str) -> Callable[[Value], Value]:
    return lambda x: elementwise.activate(function, x) if x.dtype.kind == "f" else x


def _bitwise(name: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: _LOGIC[name](a, b) if a.dtype == bool else elementwise.combine(name, a, b)


def _inverted(x: Value) -> Value:
    ones = np.asarray(~np.zeros((), x.dtype))
    return logic.negated(x) if x.dtype == bool else elementwise.combine("xor", x, ones)


def _on_truths(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: function(*(converted(x, logic.BOOL) for x in operands))


_partial = functools.partial
_LOGIC = {
    "and": _partial(elementwise.combine, "minimum"),
    "or": _partial(elementwise.combine, "maximum"),
    "xor": _partial(logic.compare, "not_equal"),
}
UFUNCS: dict[str, Callable[..., Value]] = {
    **{
        n: _partial(elementwise.activate, n)
        for n in ["sqrt", "exp", "log", "log1p", "sin", "cos", "tanh"]
    },
    **{n: _rounding(n) for n in ("floor", "rint", "trunc")},
    **{n: _partial(elementwise.combine, n) for n in ["add", "subtract", "multiply", "divide"]},
    **{n: _partial(elementwise.combine, n) for n in ("maximum", "minimum", "hypot")},
    **{n: _partial(logic.compare, n) for n in logic.COMPARISONS},
    **{f"bitwise_{n}": _bitwise(n) for n in _LOGIC},
    **{f"logical_{n}": _on_truths(function) for n, function in _LOGIC.items()},
    "invert": _inverted,
    "logical_not": _on_truths(logic.negated),
    "power": elementwise.power,
    "square": lambda x: elementwise.combine("multiply", x, x),
    "absolute": _partial(elementwise.keeping_dtype, "absolute"),
    "negative": lambda x: elementwise.keeping_dtype("affine", x, -1, -0.0),
    "positive": lambda x: x,
    "isnan": lambda x: logic.compare("not_equal", x, x),
}


def as_operand(value: Any) -> Any:
    if isinstance(value, Symbol) or type(value) in WEAK_TYPES:
        return value
    check_real("a constant", (array := as_array("a constant", value)).dtype)
    return array


def converted(value: Any, dtype: Any) -> Value:
    return logic.converted(value, dtype) if isinstance(value, Symbol) else np.asarray(value, dtype)


def promoted(*values: Any) -> list[Value]:
    operands = list(map(as_operand, values))
    dtype = np.result_type(*(getattr(operand, "dtype", operand) for operand in operands))
    return [converted(operand, dtype) for operand in operands]


def apply_ufunc(ufunc: np.ufunc, *values: Any) -> Value:
    operands = list(map(as_operand, values))
    given = (getattr(operand, "dtype", type(operand)) for operand in operands)
    *dtypes, result = ufunc.resolve_dtypes((*given, None))
    if result.kind == "b":  # a comparison takes any Python integer, even outside the other's range
        dtypes = [
            np.dtype(int) if type(o) is int and d.kind in "biu" else d
            for o, d in zip(operands, dtypes)
        ]
    return UFUNCS[ufunc.__name__](*map(converted, operands, dtypes))
