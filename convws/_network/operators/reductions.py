"""Sums, means, deviations and extremes over some axes. Each result keeps them, with size 1."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convws._args.dtypes import FLOAT64, INT64, compute_dtype, floating_dtype
from convws._core.chain import Instruction
from convws._core.geometry import DType
from convws._network.building.recording import Value
from convws._network.operators.elementwise import activate, as_dtype, chain, combine, widened
from convws._network.operators.lines import reduce_lines
from convws._network.operators.norms import plane_statistic
from convws._network.operators.onnx_nodes import (
    NODES,
    Computed,
    check_rank,
    integers,
    onnx_node,
    read_axes,
    read_axis,
)
from convws._network.operators.pooling import pool
from convws._network.operators.views import sliced_along, transpose, without_axes

_LONGEST_LINE = 4096  # a line must be whole in a tile
_POOLED = 16  # elements of a longer one in each step towards its maximum


def _count(x: Value, axes: Sequence[int]) -> int:
    if not (count := math.prod(x.shape[axis] for axis in axes)):
        raise ValueError(f"axes {list(axes)} of shape {x.shape} have no elements to reduce")
    return count


def _from_moments(x: Value, axes: Sequence[int], statistic: str, dtype: DType) -> Value | None:
    """Use a pass of its own for a few results of many elements each, or else return None."""
    kept = [a for a in range(x.ndim) if a not in axes and (x.shape[a] > 1 or a == 0)]
    results, count = math.prod(x.shape[axis] for axis in kept[1:]), _count(x, axes)
    is_planes = list(axes) == list(range(2, x.ndim)) and x.shape[1] < _LONGEST_LINE
    if len(kept) > 2 or not (is_planes or count > max(_LONGEST_LINE, results)):
        return None
    order = [*[*kept, None, None][:2], *axes]
    y = plane_statistic(transpose(x, order), statistic, dtype)
    return transpose(y, [order.index(a) if a in order else None for a in range(x.ndim)])


def total(x: Value, axes: Sequence[int], is_mean: bool = False) -> Value:
    """Integers are summed in float64, and their sum is int64."""
    is_float = x.dtype.kind == "f"
    dtype = x.dtype if is_float else FLOAT64 if is_mean else INT64
    x = x if is_float or x.dtype.itemsize == 1 else as_dtype(x, FLOAT64)
    if not axes:
        return as_dtype(x, dtype)
    if (y := _from_moments(x, axes, "mean" if is_mean else "sum", dtype)) is not None:
        return y
    divisor, partial = (
        _count(x, axes) if is_mean else 1,
        compute_dtype(dtype) if is_float else INT64,
    )
    for axis in reversed(axes[1:]):
        x = reduce_lines("sum", x, axis, 1, partial)
    return reduce_lines("sum", x, axes[0], divisor, dtype)


def deviation(x: Value, axes: Sequence[int]) -> Value:
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT64
    x = as_dtype(x, compute_dtype(dtype))
    if axes and (y := _from_moments(x, axes, "deviation", dtype)) is not None:
        return y
    gaps = combine("subtract", x, total(x, axes, is_mean=True))
    return as_dtype(activate("sqrt", total(combine("multiply", gaps, gaps), axes, True)), dtype)


def _shortened(x: Value, axis: int) -> Value:
    """Return the maxima of short runs of an axis, which tiles can find apart."""
    order = [0 if axis else None, None, *range(axis > 0, x.ndim)]
    kernel = tuple(_POOLED if a == axis else 1 for a in order[2:])
    sides = [(0, 0)] * len(kernel)
    y = pool(transpose(x, order), kernel, kernel, sides, takes_maximum=True, ceil_mode=True)
    return transpose(y, list(map(order.index, range(x.ndim))))


def extreme(x: Value, axes: Sequence[int], sign: int = 1) -> Value:
    """Return the maximum; or with a `sign` of -1, the minimum."""
    _count(x, axes)
    dtype, is_long = x.dtype, any(x.shape[axis] > _LONGEST_LINE for axis in axes)
    if sign < 0 and is_long:
        minus = [Instruction("affine", (0,), -1, -0.0)]
        return chain([extreme(chain([x], minus, floating_dtype(dtype)), axes)], minus, dtype)
    for axis in reversed(axes):
        while x.shape[axis] > _LONGEST_LINE:
            x = _shortened(x, axis)
        x = reduce_lines("max", x, axis, sign, dtype)
    return x


def place_of_extreme(x: Value, axis: int, sign: int) -> Value:
    _count(x, [axis])
    return reduce_lines("argmax", x, axis, sign, INT64)


def _define_reduction(name: str, reduce: Callable[[Value, list[int]], Value]) -> None:
    def read(
        x: Computed, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        named = integers(axes) or ([] if noop_with_empty_axes else None)
        reduced = sorted(read_axes(named, x.ndim))
        y = reduce(x, reduced)
        y = as_dtype(
            y if x.dtype.kind == "f" or y.dtype.kind != "f" else activate("trunc", y), x.dtype
        )
        return y if keepdims else without_axes(y, reduced)

    NODES[name] = read


def _sum_of_squares(x: Value, axes: list[int]) -> Value:
    return total(combine("multiply", wide := widened(x), wide), axes)


def _define_place(name: str, sign: int) -> None:
    def read(x: Computed, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        size = x.shape[axis := read_axis(axis, x.ndim)]
        if select_last_index:
            y = place_of_extreme(sliced_along(x, axis, size - 1, -1, size), axis, sign)
            y = combine("subtract", np.array(size - 1), y)
        else:
            y = place_of_extreme(x, axis, sign)
        return y if keepdims else without_axes(y, [axis])

    NODES[name] = read


_define_reduction("ReduceSum", total)
_define_reduction("ReduceMean", lambda x, axes: total(x, axes, is_mean=True))
_define_reduction("ReduceSumSquare", _sum_of_squares)
_define_reduction("ReduceL1", lambda x, axes: total(activate("absolute", x), axes))
_define_reduction("ReduceL2", lambda x, axes: activate("sqrt", _sum_of_squares(x, axes)))
_define_reduction("ReduceMax", extreme)
_define_reduction("ReduceMin", lambda x, axes: extreme(x, axes, -1))
_define_place("ArgMax", 1)
_define_place("ArgMin", -1)


@onnx_node("GlobalMaxPool")
def _read_global_max_pool(x: Computed) -> Any:
    check_rank(x, 3)
    return extreme(x, range(2, x.ndim))
