"""The stand-in for an array while a model is traced, and the steps that it has been through."""

import contextlib
import hashlib
import math
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convws._args.dtypes import is_real
from convws._core.arrays import Array, describe
from convws._core.geometry import DType, Shape
from convws._network.building.graph import Step, Tensor

if TYPE_CHECKING:
    from convws._network.building.operation import Operation

Value = Any  # an array or a Symbol

_MOST_ELEMENTS = 2**42  # of a tensor


class UnsupportedError(ValueError):
    """A model cannot run at any size."""


class Padded(NamedTuple):
    """What a tensor is a padded copy of. A layer that can pad for itself reads that instead."""

    source: "Symbol"
    padding: Sequence[Shape]
    mode: str


class Recording:
    def __init__(self, snapshots: MutableMapping[Hashable, Array]) -> None:
        # Of the network whose model is running: for layers that set none, and for a file's floats.
        self.precision: str = "high"
        self.dtype: DType = np.dtype(np.float32)
        self.writers: dict[Tensor, Step] = {}
        self.padded: dict[Tensor, Padded] = {}
        self.keeps_batch, self.is_open = True, True
        self._snapshots, self._count = snapshots, 0

    def place(self, name: str) -> str:
        return f"step {self._count} ({name})"

    @contextlib.contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Count one step of the model, and put its name on any error in it."""
        try:
            yield
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.place(name)}: {error}") from None
        self._count += 1

    def snapshot(self, array: Array) -> Array:
        """Return a copy that the caller cannot change, shared by the traces of every size."""
        copy = np.array(array, order="C")
        digest = hashlib.sha256(copy.reshape(-1).view(np.uint8).data).digest()
        return self._snapshots.setdefault((describe(copy), digest), copy)

    def add(self, operation: "Operation", inputs: Sequence[Any], result: Tensor) -> None:
        if not is_real(result.dtype):
            raise TypeError(f"a network computes in real numbers, but this gives {result.dtype}")
        if math.prod(filter(None, result.shape)) > _MOST_ELEMENTS:
            raise ValueError(f"a tensor may have at most 2**42 elements, got shape {result.shape}")
        step = Step(operation, tuple(map(self._tensor_of, inputs)), result)
        self.keeps_batch &= _keeps_batch(step)
        self.writers[result] = step

    def _tensor_of(self, value: Any) -> Tensor:
        if not isinstance(value, Symbol):
            return Tensor(value.shape, value.dtype, self.snapshot(value))
        if value._recording is not self or not self.is_open:
            raise TypeError("a traced array was kept from another network's model")
        return value._tensor


def _keeps_batch(step: Step) -> bool:
    operation, shape = step.operation, step.result.shape
    constants = [t.shape for t in step.inputs if t.constant is not None]
    others = [t.shape for t in step.inputs if t.constant is None]
    if not shape or not all(others):
        return False
    is_shared = all(operation.shares_constant(each, shape) for each in constants)
    return is_shared and (not others or operation.keeps_batch(others, shape))


class Symbol:
    """Has the `shape`, `ndim` and `dtype` of an array, but no values."""

    def __init__(self, recording: Recording, tensor: Tensor) -> None:
        self._recording, self._tensor = recording, tensor

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    def _derive(
        self, operation: "Operation", inputs: Sequence[Any], shape: Shape, dtype: DType
    ) -> "Symbol":
        self._recording.add(operation, inputs, tensor := Tensor(tuple(shape), dtype))
        return type(self)(self._recording, tensor)

    def _constant(self, array: Array) -> "Symbol":
        """Return a stand-in for a constant, so that what is made of it is recorded too."""
        return type(self)(self._recording, self._recording._tensor_of(array))

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape} and dtype {self.dtype}>"
