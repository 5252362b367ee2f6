"""A caller's arrays: taking them in, describing them to the planner, and finding their memory."""

import contextlib
import ctypes
import types
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convws._args.files import memory_map_of
from convws._args.out_of_core import OutOfCore, is_out_of_core, unwrap
from convws._args.settings import integers
from convws._core.geometry import DType, Layout, Shape
from convws._core.plan import ALIGNMENT
from convws._memory import is_on_gpu

Array = NDArray[Any]

_DLPACK_CUDA = (2, 13)  # the codes of device memory and of managed memory


class Spec(NamedTuple):
    """All that planning may know of an array. An out-of-core one has `Chunks` for strides."""

    shape: Shape
    dtype: DType
    strides: Shape

    @classmethod
    def contiguous(cls, shape: Shape, dtype: DType) -> "Spec":
        return cls(shape, dtype, Layout.contiguous(dtype, shape).strides)


_DATA_OFFSET = object.__basicsize__  # an ndarray's first field is its data pointer
_pointer_at = ctypes.c_int64.from_address


def address(array: Array) -> int:
    """Return `array.ctypes.data`, at a tenth of the cost."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


def aligned_bytes(nbytes: int) -> Array:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block[-address(block) % ALIGNMENT :][:nbytes]


def real_parts(array: Array) -> tuple[Array, ...]:
    """Return views of the real and imaginary parts, or a real array itself."""
    return (array.real, array.imag) if array.dtype.kind == "c" else (array,)


def as_source(name: str, value: Any) -> Array | OutOfCore:
    """Take in an operand that may be too large to read whole."""
    if type(value) is np.ndarray:
        return value
    value = unwrap(value)
    return OutOfCore(name, value) if is_out_of_core(value) else as_array(name, value)


def as_array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    if isinstance(value := unwrap(value), np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored; "
            f"pass {name}.filled(0) or {name}.filled(np.nan)"
        )
    if is_on_gpu(value):  # NumPy would copy it to the host without a word
        raise different_devices(name)
    if is_out_of_core(value):
        wrapped = OutOfCore(name, value)
        return np.asarray(wrapped[(slice(None),) * len(wrapped.shape)], wrapped.dtype, order="C")
    if is_tensor(value):
        return _view_of_tensor(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def _names_cuda(tensor: Any) -> bool:
    with contextlib.suppress(AttributeError, BufferError, RuntimeError, ValueError):
        return tensor.__dlpack_device__()[0] in _DLPACK_CUDA
    return False


def _view_of_tensor(name: str, tensor: Any) -> Array:
    if getattr(tensor, "requires_grad", False):
        if name == "out":
            raise ValueError("out requires grad, but autograd would not see the write; detach it")
        tensor = tensor.detach()
    for lazy in ("conj", "neg"):  # flags that DLPack cannot carry
        if hasattr(tensor, f"is_{lazy}") and getattr(tensor, f"is_{lazy}")():
            raise TypeError(f"{name} is a lazy view; pass {name}.resolve_{lazy}()")
    try:
        view = np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if _names_cuda(tensor):
            raise TypeError(
                f"{name} is on a GPU, but has no __cuda_array_interface__; "
                f"pass cupy.from_dlpack({name}) or torch.from_dlpack({name})"
            ) from None
        raise TypeError(
            f"{name} must be a dense CPU tensor of a dtype that NumPy has, such as float32; "
            f"got one of {getattr(tensor, 'dtype', 'unknown dtype')} ({error})"
        ) from None
    if name == "out" and not view.flags.writeable and hasattr(tensor, "__array__"):
        other = np.asarray(tensor)  # older NumPy takes all that comes by DLPack as read-only
        return other if address(other) == address(view) else view
    return view


def different_devices(name: str) -> ValueError:
    return ValueError(
        f"{name} is on a GPU, but other operands are on the host; pass all of them as device "
        "arrays, or all as host arrays (device='cuda' streams those through the GPU)"
    )


def describe(array: Any) -> Spec:
    return tuple.__new__(Spec, (array.shape, array.dtype, array.strides))  # twice as fast


def imagine(name: str, value: Any, dtype: DType) -> Spec:
    """Describe the C-contiguous array that a shape stands for."""
    shape: Any = integers(f"the shape of {name}", value)
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape of {name} must not be negative, got {shape}")
    return Spec.contiguous(shape, dtype)


def is_shape(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and all(np.ndim(item) == 0 for item in value)


def check_writable(out: Any, **inputs: Array | None) -> None:
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        if is_on_gpu(out):
            raise different_devices("out")
        raise TypeError(f"out must be a NumPy array with no mask, got {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("out must be writable, but it is read-only")
    if not out.flags.forc and _overlaps_itself(out):
        raise ValueError(f"out's elements overlap one another (strides {out.strides})")
    check_apart(out, inputs)


def check_apart(out: Array, inputs: dict[str, Array | None]) -> None:
    for name, array in inputs.items():
        if array is not None and shares_memory(out, as_seen_from(out, array)):
            raise ValueError(f"out overlaps {name} in memory; pass a separate array")


def as_seen_from(first: Array, second: Array) -> Array:
    """Return where `second` lies for one who writes to `first`. That is an address, not data."""
    if first.base is None or second.base is None:
        return second
    own, other = memory_map_of(first), memory_map_of(second)
    if own is None or other is None or own.is_private or own.file != other.file:
        return second
    start = address(second) - other.origin + own.origin
    interface = second.__array_interface__ | {"data": (start, True)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def shares_memory(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    """Whether any two of the array's elements share memory.

    Two elements that meet differ first on some axis, where one can be moved to index 0.
    """
    while array.ndim and array.size:
        if shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
