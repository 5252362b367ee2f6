"""Tracing a model: the operators of its stand-in array, and the graph that comes of them."""

from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from convws._args.call import Context
from convws._args.dtypes import check_real
from convws._args.settings import Settings, integers
from convws._arrays.sources import as_array
from convws._core.arrays import Array
from convws._core.geometry import DType, Shape
from convws._memory import is_on_gpu
from convws._memory.pool import names_gpu
from convws._network.building.graph import Graph, Tensor
from convws._network.building.recording import Recording, Symbol
from convws._network.building.simplify import simplify
from convws._network.building.weights import Weights
from convws._network.operators import elementwise, layers, views
from convws._network.operators.views import View

_SUPPORTED = (
    "a model may use convolutions with constant weights, + - * /, basic slices, reshape and "
    "convws.nn"
)
_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
_BASIC = (slice, int, np.integer, type(None), type(...))


class _NoSuchMethodError(TypeError, AttributeError):
    """A `TypeError` to the model's author, which `hasattr` still understands."""


class Traced(Symbol):
    """The array that a model is given."""

    _shares_memory = False  # as a NumPy view of it, or it as a view, would

    def _refuse(self, name: str, error: type[TypeError] = TypeError) -> NoReturn:
        raise error(f"{self._recording.place(name)}: not supported; {_SUPPORTED}")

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

    def _combine(self, function: str, *operands: Any) -> Any:
        with self._recording.naming(function):
            return elementwise.combine(function, *map(self._operand, operands))

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            return value
        array = as_array("a constant", value)
        check_real("a constant", array.dtype)
        is_weak = type(value) in (bool, int, float)  # NumPy gives these the other operand's dtype
        return array.astype(self.dtype if is_weak else np.result_type(array, self.dtype))

    def _update(self, function: str, other: Any) -> "Traced":
        """Every name for this array sees the result, as with NumPy. Its views could not."""
        result = self._combine(function, self, other)
        if self._shares_memory or (result.shape, result.dtype) != (self.shape, self.dtype):
            self._refuse("+= and its like on a view, or where the shape or dtype would change")
        self._tensor = result._tensor
        return self

    def _as_view(self, result: Symbol) -> "Traced":
        view = Traced(self._recording, result._tensor)
        self._shares_memory = view._shares_memory = True
        return view

    def __neg__(self) -> Any:
        return self._combine("multiply", self, -1)

    def reshape(self, *shape: Any) -> "Traced":
        with self._recording.naming("reshape"):
            sizes: Any = integers("shape", shape[0] if len(shape) == 1 else shape)
            return self._as_view(views.reshape(self, sizes))

    def __getitem__(self, index: Any) -> "Traced":
        items = index if isinstance(index, tuple) else (index,)
        if any(isinstance(item, bool) or not isinstance(item, _BASIC) for item in items):
            self._refuse("indexing with an array or a list")
        try:
            shape = np.broadcast_to(False, self.shape)[items].shape
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(f"{self._recording.place('slice')}: {error}") from None
        at = items.index(...) if ... in items else len(items)
        skipped = self.ndim - sum(item is not None and item is not ... for item in items)
        items = (*items[:at], *[slice(None)] * skipped, *items[at + 1 :])
        if items[0] not in (slice(None), slice(0, None)):
            self._refuse("slicing the batch axis")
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
        return self._as_view(views.view(self, View(tuple(axes), tuple(origin)), shape))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc.__name__ in _OPERATORS.values() and method == "__call__" and not options:
            return self._combine(ufunc.__name__, *inputs)  # such as `constant + x`
        self._refuse(f"np.{ufunc.__name__}")

    def __array_function__(self, function: Any, *rest: Any) -> NoReturn:
        self._refuse(f"np.{function.__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse(f".{name}", _NoSuchMethodError)


def _define_operator(name: str, function: str) -> None:
    setattr(Traced, f"__{name}__", lambda self, other: self._combine(function, self, other))
    setattr(Traced, f"__r{name}__", lambda self, other: self._combine(function, other, self))
    setattr(Traced, f"__i{name}__", lambda self, other: self._update(function, other))


def _define_unsupported(name: str, what: str) -> None:
    setattr(Traced, f"__{name}__", lambda self, *arguments, **options: self._refuse(what))


for _pair in _OPERATORS.items():
    _define_operator(*_pair)
_BINARY = ("floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("pos", "abs", "lt", "le", "gt", "ge", "eq", "ne", "setitem", "iter", "len")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    _define_unsupported(_name, f"__{_name}__")
for _name in ("array", "bool", "float", "int"):
    _define_unsupported(_name, "reading the values, or calling a function on them")


@dataclass(frozen=True, eq=False)
class Trace:
    source: Tensor
    graph: Graph
    returns_tuple: bool
    keeps_batch: bool  # so that it serves for any number of samples, a few at a time

    def borrowed_arrays(self) -> dict[str, Array]:
        """Return the caller's own weights and biases, by the names that errors give them."""
        arrays = {}
        for layer, _, _, number in self.graph.steps:
            if isinstance(layer, layers.Convolve) and layer.weights.is_borrowed:
                arrays[f"the w of step {number}"] = layer.weights.w
                if layer.weights.bias is not None:
                    arrays[f"the bias of step {number}"] = layer.weights.bias
        return arrays


def trace(
    model: Callable[[Any], Any],
    shape: Shape,
    dtype: DType,
    snapshots: MutableMapping[Hashable, Array],
    must_keep_batch: bool,
    precision: str = "high",
) -> Trace:
    recording, source = Recording(snapshots, must_keep_batch, precision), Tensor(shape, dtype)
    try:
        returned = model(Traced(recording, source))
    finally:
        recording.is_open = False
    is_tuple = isinstance(returned, (tuple, list))
    results = returned if is_tuple else [returned]
    if not results or not all(isinstance(r, Traced) and r._recording is recording for r in results):
        raise TypeError(
            f"{recording.place('return')}: model must return arrays made from its input, "
            f"one or a tuple; got {returned!r}"
        )
    graph = Graph(tuple(recording.writers.values()), tuple(r._tensor for r in results))
    return Trace(source, simplify(graph), is_tuple, recording.keeps_batch and bool(shape))
