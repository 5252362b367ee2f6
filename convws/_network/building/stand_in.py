"""The array that a model is given: NumPy's operators, methods and functions, as recorded steps."""

import difflib
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from convws._args.call import Context
from convws._args.dtypes import check_real
from convws._args.settings import Settings, integers
from convws._arrays.sources import as_array
from convws._memory import is_on_gpu
from convws._memory.pool import names_gpu
from convws._network.building.recording import Symbol, Value
from convws._network.building.ufuncs import (
    UFUNCS,
    WEAK_TYPES,
    apply_ufunc,
    as_operand,
    converted,
    promoted,
)
from convws._network.building.weights import Weights
from convws._network.operators import elementwise, joining, layers, logic, reductions, views
from convws._network.operators.views import View

_BASIC = (slice, int, np.integer, type(None), type(...))
_ADVICE = {
    "median": "mean",
    "var": "std",
    "percentile": "mean and std",
    "quantile": "mean and std",
    "nanmean": "np.where with np.isnan, and then sum",
    "nan_to_num": "np.where with np.isnan",
    "pad": "convws.nn.pad",
    "repeat": "convws.nn.upsample",
    "matmul": "convws.nn.linear",
    "dot": "convws.nn.linear",
    "convolve": "convws.conv",
    "flip": "a slice with a step of -1",
    "floor_divide": "np.floor of a quotient",
    "remainder": "np.floor of a quotient",
    "any": "max",
    "all": "min",
    "assignment": "np.where or np.concatenate",
    "indexing with an array or a list": "np.where, or slices and np.concatenate",
    "reading the values, or calling a function on them": (
        "np.where, in place of a branch. Call any other function outside the model"
    ),
}


class _NoSuchMethodError(TypeError, AttributeError):
    """A `TypeError` to the model's author, which `hasattr` still understands."""


def _step(name: str, is_view: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function of stand-ins one step of the model, whose result has a name of its own."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def step(*arguments: Any, **keywords: Any) -> Any:
            given = (*arguments, *keywords.values())
            items = (x for each in given for x in (each if type(each) in (tuple, list) else [each]))
            x = next(item for item in items if isinstance(item, Traced))
            with x._recording.naming(name):
                result = Traced(x._recording, function(*arguments, **keywords)._tensor)
            if is_view:
                x._shares_memory = result._shares_memory = True
            return result

        return step

    return decorate


def _reduction(name: str, reduce: Callable[[Value, list[int]], Value]) -> Callable[..., Any]:
    def method(x: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        axes = sorted(normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim))
        y = reduce(x, axes)
        return y if keepdims else views.without_axes(y, axes)

    method.__qualname__ = name
    return _step(name)(method)


def _place(name: str, sign: int) -> Callable[..., Any]:
    def method(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        if axis is None:
            y = reductions.place_of_extreme(views.reshape(x, (-1,)), 0, sign)
            return views.reshape(y, (1,) * x.ndim if keepdims else ())
        y = reductions.place_of_extreme(x, axis := normalize_axis_index(axis, x.ndim), sign)
        return y if keepdims else views.without_axes(y, [axis])

    method.__qualname__ = name
    return _step(name)(method)


def _sum(x: Value, axes: list[int]) -> Value:
    y = reductions.total(x, axes)
    return elementwise.as_dtype(y, np.dtype(np.uint64)) if x.dtype.kind == "u" else y


class Traced(Symbol):
    """Has an array's `shape` and `dtype`, but no values."""

    _shares_memory = False  # as a NumPy view of it, or it as a view, would
    __hash__ = None  # type: ignore[assignment]

    def _refuse(self, name: str, error: type[TypeError] = TypeError) -> NoReturn:
        word, names = name.rpartition(".")[2], [*UFUNCS, *_FUNCTIONS]
        nearest = _ADVICE.get(word) or f"np.{difflib.get_close_matches(word, names, 1, 0)[0]}"
        raise error(
            f"{self._recording.place(name)}: not supported; the nearest that is: {nearest}. "
            "A model may use convolutions with constant weights, convws.nn, the ndimage filters "
            "of convws, and NumPy's arithmetic, comparisons, slices and reductions"
        )

    def _record_convolution(
        self, settings: Settings, w: Any, bias: Any, out: Any, context: Context
    ) -> Any:
        """Record a call of a layer, or of a function, whose weights become constants."""
        with self._recording.naming("Deconv" if settings.transposed else "Conv"):
            if out is not None or names_gpu(context.device) or is_on_gpu(w):
                raise TypeError("a layer in a network runs on the CPU, and takes no out")
            if context.packed is None and not context.borrows_weights:
                w = self._recording.snapshot(as_array("w", w))
                bias = None if bias is None else self._recording.snapshot(as_array("bias", bias))
            weights = Weights(w, bias, is_borrowed=context.borrows_weights)
            return layers.convolve(self, settings, weights)

    def _update(self, ufunc: np.ufunc, other: Any) -> "Traced":
        """Every name for this array sees the result, as with NumPy. Its views could not."""
        result = ufunc(self, other)
        if self._shares_memory or (result.shape, result.dtype) != (self.shape, self.dtype):
            raise TypeError(
                f"{self._recording.place('+= and its like')}: not supported on a view, or where "
                "the shape or dtype would change; write x = x + y"
            )
        self._tensor = result._tensor
        return self

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    @_step("reshape", is_view=True)
    def reshape(self, *shape: Any) -> Any:
        sizes: Any = integers("shape", shape[0] if len(shape) == 1 else shape)
        return views.reshape(self, sizes if isinstance(sizes, tuple) else (sizes,))

    @_step("transpose", is_view=True)
    def transpose(self, *axes: Any) -> Any:
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"axes {given} do not order the {self.ndim} axes")
        return views.transpose(self, order)

    @_step("squeeze", is_view=True)
    def squeeze(self, axis: Any = None) -> Any:
        np.broadcast_to(False, self.shape).squeeze(axis)  # for its errors
        ones = [a for a, size in enumerate(self.shape) if size == 1]
        axes = ones if axis is None else normalize_axis_tuple(axis, self.ndim)
        self._recording.keeps_batch &= axis is not None
        return views.without_axes(self, axes)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return self._converted(dtype) if copy or np.dtype(dtype) != self.dtype else self

    @_step("astype")
    def _converted(self, dtype: Any) -> Any:
        check_real("the result", dtype := np.dtype(dtype).newbyteorder("="))
        return logic.converted(self, dtype)

    @_step("copy")
    def copy(self) -> Any:
        return self

    @_step("clip")
    def clip(self, min: Any = None, max: Any = None) -> Any:
        x, bounds = self, [bound for bound in (min, max) if bound is not None]
        if all(type(bound) in WEAK_TYPES and bound == bound for bound in bounds):
            x = logic.converted(x, np.result_type(x.dtype, *bounds))
            low, high = -math.inf if min is None else min, math.inf if max is None else max
            return elementwise.keeping_dtype("clip", x, low, high)
        x = x if min is None else apply_ufunc(np.maximum, x, min)
        return x if max is None else apply_ufunc(np.minimum, x, max)

    @_step("round")
    def round(self, decimals: int = 0) -> Any:
        if decimals:
            raise ValueError("decimals must be 0; multiply before rounding, and divide after it")
        return UFUNCS["rint"](self)

    sum = _reduction("sum", _sum)
    mean = _reduction("mean", functools.partial(reductions.total, is_mean=True))
    std = _reduction("std", reductions.deviation)
    max = _reduction("max", reductions.extreme)
    min = _reduction("min", functools.partial(reductions.extreme, sign=-1))
    argmax, argmin = _place("argmax", 1), _place("argmin", -1)

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if any(isinstance(item, bool) or not isinstance(item, _BASIC) for item in items):
            self._refuse("indexing with an array or a list")
        return self._sliced(items)

    @_step("slice", is_view=True)
    def _sliced(self, items: tuple[Any, ...]) -> Any:
        try:
            shape = np.broadcast_to(False, self.shape)[items].shape
        except (IndexError, TypeError) as error:
            raise ValueError(error) from None
        at = items.index(...) if ... in items else len(items)
        skipped = self.ndim - len([item for item in items if item is not None and item is not ...])
        items = (*items[:at], *[slice(None)] * skipped, *items[at + 1 :])
        # Even a slice that takes all of this batch may not take all of another.
        self._recording.keeps_batch &= items[:1] in ((slice(None),), (slice(0, None),))
        axes: list[tuple[int | None, int]] = []
        origin: list[int] = []
        for item in items:
            chosen = None if item is None else range(self.shape[len(origin)])[item]
            if isinstance(chosen, int):
                origin.append(chosen)
            elif chosen is None:
                axes.append((None, 1))
            else:
                axes.append((len(origin), chosen.step))
                origin.append(chosen.start if chosen else 0)
        return views.view(self, View(tuple(axes), tuple(origin)), shape)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if name not in UFUNCS or method != "__call__":
            self._refuse(f"np.{name}" if method == "__call__" else f"np.{name}.{method}")
        if options:
            self._refuse(f"{', '.join(options)}= of np.{name}")
        return _step(name)(apply_ufunc)(ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function.__name__ not in _FUNCTIONS:
            self._refuse(f"np.{function.__name__}")
        return _FUNCTIONS[function.__name__](*arguments, **keywords)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse(f".{name}", _NoSuchMethodError)


@_step("where")
def _where(condition: Any, x: Any, y: Any) -> Value:
    return logic.where(converted(as_operand(condition), logic.BOOL), *promoted(x, y))


@_step("concatenate")
def _concatenate(arrays: Any, axis: int = 0) -> Value:
    values = promoted(*arrays)
    return joining.concat(values, normalize_axis_index(axis, values[0].ndim))


def _expand_dims(a: Any, axis: Any) -> Any:
    ndim = a.ndim + np.size(axis)
    added = normalize_axis_tuple(axis, ndim)
    return a[tuple(None if i in added else slice(None) for i in range(ndim))]


def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    numbered = np.broadcast_to(False, range(1, a.ndim + 1))  # each axis's size is its number
    return a.transpose([size - 1 for size in np.moveaxis(numbered, source, destination).shape])


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if isinstance(a, Traced):
        return a.clip(low, high)
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


_METHODS = [
    "sum",
    "mean",
    "std",
    "max",
    "min",
    "argmax",
    "argmin",
    "squeeze",
    "round",
    "astype",
    "copy",
]
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Traced, name) for name in _METHODS},
    "amax": Traced.max,
    "amin": Traced.min,
    "transpose": lambda a, axes=None: a.transpose(axes),
    "reshape": lambda a, shape: a.reshape(shape),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "clip": _clip,
    "where": _where,
    "concatenate": _concatenate,
    "stack": lambda arrays, axis=0: _concatenate([np.expand_dims(a, axis) for a in arrays], axis),
    "expand_dims": _expand_dims,
    "moveaxis": _moveaxis,
}


def _define_operator(name: str, ufunc: Any) -> None:
    setattr(Traced, f"__{name}__", lambda *operands: ufunc(*operands))
    if ufunc.nin == 2 and ufunc.__name__ not in logic.COMPARISONS:
        setattr(Traced, f"__r{name}__", lambda self, other: ufunc(other, self))
        setattr(Traced, f"__i{name}__", lambda self, other: self._update(ufunc, other))


def _define_unsupported(name: str, what: str) -> None:
    setattr(Traced, f"__{name}__", lambda self, *arguments, **options: self._refuse(what))


for _pair in [
    "add:add",
    "sub:subtract",
    "mul:multiply",
    "truediv:divide",
    "pow:power",
    "floordiv:floor_divide",
    "mod:remainder",
    "matmul:matmul",
    "and:bitwise_and",
    "or:bitwise_or",
    "xor:bitwise_xor",
    "invert:invert",
    "neg:negative",
    "pos:positive",
    "abs:absolute",
    "lt:less",
    "le:less_equal",
    "gt:greater",
    "ge:greater_equal",
    "eq:equal",
    "ne:not_equal",
]:
    _name, _ufunc = _pair.split(":")
    _define_operator(_name, getattr(np, _ufunc))
_define_unsupported("setitem", "assignment")
for _name in ("array", "bool", "float", "int", "iter", "len"):
    _define_unsupported(_name, "reading the values, or calling a function on them")
