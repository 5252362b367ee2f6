"""Recording what a model does to a stand-in for its input."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from convws._args.call import Context
from convws._args.operands import Spec, as_array
from convws._args.prepared import PackedWeights
from convws._args.settings import Settings
from convws._core.geometry import DType, Shape
from convws._memory import is_on_gpu
from convws._memory.pool import names_gpu
from convws._network.graph import Graph, Step, Tensor, View, simplify
from convws._network.operations import Convolve, Elementwise, Operation, check_real

_SUPPORTED = "a model may use convolutions with constant weights, +, basic slices and convws.nn"


class _NoSuchMethodError(TypeError, AttributeError):
    """A `TypeError` to the model's author, which `hasattr` still understands."""


class _Recording:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.steps: list[Step] = []
        self.is_open = True

    def place(self, name: str) -> str:
        return f"step {len(self.steps)} ({name})"


class Traced:
    """Has the `shape`, `ndim` and `dtype` of an array, and records what is done to it."""

    def __init__(self, recording: _Recording, view: View) -> None:
        self._recording, self._view, self._was_sliced = recording, view, False

    @property
    def _spec(self) -> Spec:
        return self._view.within(self._view.tensor.spec(self._recording.batch))[0]

    @property
    def shape(self) -> Shape:
        return self._spec[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self._view.tensor.dtype

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape} and dtype {self.dtype}>"

    def _refuse(self, name: str, error: type[TypeError] = TypeError) -> NoReturn:
        raise error(f"{self._recording.place(name)}: not supported; {_SUPPORTED}")

    def _record(
        self, name: str, make: Callable[[], Operation], operands: Sequence[Any]
    ) -> "Traced":
        """Any error in making the operation or in checking its operands names the step."""
        recording = self._recording
        try:
            operation, views = make(), tuple(map(self._view_of, operands))
            specs = [view.within(view.tensor.spec(recording.batch))[0] for view in views]
            shape, dtype = operation.infer(specs)
            # With a batch of another size, the shapes must agree just as well.
            other = [view.within(view.tensor.spec(recording.batch + 1))[0] for view in views]
            ranks = {
                len(spec[0]) for spec, view in zip(specs, views) if view.tensor.constant is None
            }
            if ranks != {len(shape)} or operation.infer(other)[0] != (shape[0] + 1, *shape[1:]):
                raise ValueError("the first axis must stay the batch, whose size may change")
            if dtype.kind != "f":
                raise TypeError(f"a network computes in real floats, but this gives {dtype}")
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{recording.place(name)}: {error}") from None
        recording.steps.append(Step(operation, views, Tensor(shape[1:], dtype)))
        return Traced(recording, View(recording.steps[-1].result))

    def _view_of(self, value: Any) -> View:
        if isinstance(value, Traced):
            if value._recording is not self._recording or not self._recording.is_open:
                raise TypeError("a traced array was kept from another network's model")
            return value._view
        array = as_array("a constant", value)
        check_real("a constant", array.dtype)
        is_weak = type(value) in (bool, int, float)  # NumPy gives these the other operand's dtype
        constant = np.array(
            array, self.dtype if is_weak else np.result_type(array, self.dtype), order="C"
        )
        return View(Tensor(constant.shape, constant.dtype, constant))

    def _record_convolution(
        self, settings: Settings, w: Any, bias: Any, out: Any, context: Context
    ) -> "Traced":
        """Record a call of a layer, or of a function, whose weights become constants."""

        def make() -> Convolve:
            if out is not None or names_gpu(context.device) or is_on_gpu(w):
                raise TypeError("a layer in a network runs on the CPU, and takes no out")
            if context.packed is None and not context.borrows_weights:
                kept = None if bias is None else np.array(as_array("bias", bias))
                made = Convolve(
                    settings, np.array(as_array("w", w), order="C"), kept, PackedWeights()
                )
            else:
                made = Convolve(settings, w, bias, context.packed)
            # Fixed now, so that an input of another dtype is converted as it is read.
            dtype = made.infer([self._spec])[1]
            return dataclasses.replace(made, settings=settings._replace(dtype=dtype))

        return self._record("Deconv" if settings.transposed else "Conv", make, [self])

    def __add__(self, other: Any) -> "Traced":
        return self._record("add", lambda: Elementwise(adds=True), [self, other])

    __radd__ = __add__

    def __iadd__(self, other: Any) -> "Traced":
        """Every name for this array sees the sum, as with NumPy. Slices could not."""
        total = self + other
        if self._was_sliced or self._view.indices or total._spec[:2] != self._spec[:2]:
            self._refuse("+= on a sliced array, or one that would change its shape or dtype")
        self._view = total._view
        return self

    def __getitem__(self, index: Any) -> "Traced":
        items = index if isinstance(index, tuple) else (index,)
        if any(isinstance(item, bool) or not isinstance(item, _BASIC) for item in items):
            self._refuse("indexing with an array or a list")
        used = sum(item is not None and item is not ... for item in items)
        first = next((item for item in items if item is not ... or used >= self.ndim), slice(None))
        skips_batch = items[:1] == (...,) and used < self.ndim
        if not (skips_batch or first in (slice(None), slice(0, None))):
            self._refuse("slicing the batch axis")
        view = View(self._view.tensor, (*self._view.indices, items))
        try:
            view.within(view.tensor.spec(1))
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(f"{self._recording.place('slice')}: {error}") from None
        self._was_sliced = True
        return Traced(self._recording, view)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> "Traced":
        if ufunc is np.add and method == "__call__" and not options:  # such as `constant + x`
            return self._record("add", lambda: Elementwise(adds=True), inputs)
        self._refuse(f"np.{ufunc.__name__}")

    def __array_function__(self, function: Any, *rest: Any) -> NoReturn:
        self._refuse(f"np.{function.__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse(f".{name}", _NoSuchMethodError)


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(self: Traced, *arguments: Any, **options: Any) -> NoReturn:
        self._refuse(name)

    return refuse


_BASIC = (slice, int, np.integer, type(None), type(...))
_BINARY = ("sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne", "setitem", "iter", "len")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Traced, f"__{_name}__", _refusal(f"__{_name}__"))
for _name in ("array", "bool", "float", "int"):
    setattr(Traced, f"__{_name}__", _refusal("reading the values, or calling a function on them"))


def trace(model: Callable[[Any], Any], shape: Shape, dtype: DType) -> Graph:
    recording, source = _Recording(shape[0]), Tensor(shape[1:], dtype)
    try:
        returned = model(Traced(recording, View(source)))
    finally:
        recording.is_open = False
    is_tuple = isinstance(returned, (tuple, list))
    results = returned if is_tuple else [returned]
    if not results or not all(isinstance(r, Traced) and r._recording is recording for r in results):
        raise TypeError(
            f"{recording.place('return')}: model must return arrays made from its input, "
            f"one or a tuple; got {returned!r}"
        )
    return simplify(source, recording.steps, [result._view for result in results], is_tuple)
