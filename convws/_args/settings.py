"""A call's settings, read into one hashable value."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from convws._core.arrays import Spec
from convws._core.geometry import PADDING_MODES, Axis, DType, Shape

ALGORITHMS = ("auto", "implicit", "im2col", "winograd", "fft", "tune")
MAX_EXTENT = 2**40  # products of strides and offsets then stay far inside 64 bits

Integers = int | tuple[Any, ...]


class _Unset(str):
    """A default that can be told from the same value, passed."""


DEFAULT_PRECISION: str = _Unset("high")  # in a network, the network's own takes its place


class Settings(NamedTuple):
    """A call's keywords, hashable and of the right types. `make_geometry` checks their values."""

    transposed: bool
    stride: Integers
    padding: Integers | str
    dilation: Integers
    groups: Integers
    output_padding: Integers
    output_size: Integers | None
    padding_mode: str | tuple[str, ...]
    workspace_mb: float
    channels_last: bool
    dtype: DType | None
    algorithm: str
    precision: str  # see `Problem`
    casts_out: bool = False  # for `compat`: `out` may be any integer or bool; sums round, and wrap
    axes: tuple[Axis, ...] | None = None  # for a tile of a layer, in place of the settings above


def read_settings(
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    workspace_mb: Any,
    algorithm: Any,
    precision: Any,
    padding_mode: Any = "zeros",
    channels_last: Any = False,
    dtype: Any = None,
    transposed: bool = False,
    output_padding: Any = 0,
    output_size: Any = None,
) -> Settings:
    """Check the keywords' types. This runs on every call, so the usual types skip the checks."""
    return Settings(
        transposed,
        stride if type(stride) is int else integers("stride", stride),
        padding
        if type(padding) is int or isinstance(padding, str)
        else integers("padding", padding),
        dilation if type(dilation) is int else integers("dilation", dilation),
        groups if type(groups) is int else integers("groups", groups),
        output_padding
        if type(output_padding) is int
        else integers("output_padding", output_padding),
        None if output_size is None else integers("output_size", output_size),
        _read_modes(padding_mode),
        read_megabytes("workspace_mb", workspace_mb),
        channels_last is not False and flag("channels_last", channels_last),
        None if dtype is None else read_dtype(dtype),
        choice("algorithm", algorithm, ALGORITHMS),
        choice("precision", precision, ("high", "fast")),
    )


def integers(name: str, value: Any) -> Integers:
    """An int, or nested tuples of them. 1.0 and True are refused: they would hash like 1."""
    if type(value) is int:
        return value
    if isinstance(value, (tuple, list, range)):
        return tuple([integers(name, item) for item in value])
    if isinstance(value, np.ndarray):
        return integers(name, value.tolist())
    if isinstance(value, (bool, np.bool_)) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be made of integers, got {value!r}")
    return operator.index(value)


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if isinstance(value, str) and value in options:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")


def _read_modes(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, (tuple, list)):
        return tuple(choice("padding_mode", item, PADDING_MODES) for item in value)
    return choice("padding_mode", value, PADDING_MODES)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def read_megabytes(name: str, value: Any) -> float:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number of MiB, got {value!r}")
    if value < 0 or value != value:
        raise ValueError(f"{name} must be a number of MiB >= 0, or math.inf; got {value!r}")
    return math.inf if type(value) is int and value > MAX_EXTENT else float(value)


def read_needs(needs: Any) -> frozenset[str]:
    if not isinstance(needs, Iterable):
        raise TypeError(f"needs must be some of ('x', 'w', 'bias'), got {needs!r}")
    names = [needs] if isinstance(needs, str) else needs
    return frozenset(choice("each of needs", name, ("x", "w", "bias")) for name in names)


def read_dtype(value: Any) -> DType:
    try:
        return np.dtype(value).newbyteorder("=")  # type: ignore[no-any-return]
    except TypeError:
        raise TypeError(f"dtype must be a NumPy dtype such as 'float32', got {value!r}") from None


def channels_first(settings: Settings, items: Shape, rank: int, missing: int) -> Shape:
    """A caller's shape or strides as (batch, channel, *spatial); `missing` stands for no batch."""
    if len(items) == rank + 1:
        items = (missing, *items)
    return (items[0], items[-1], *items[1:-1]) if settings.channels_last else items


def callers_shape(settings: Settings, shape: Shape, ndim: int) -> Shape:
    """The inverse of `channels_first`."""
    if settings.channels_last:
        shape = (shape[0], *shape[2:], shape[1])
    return shape[-ndim:]


def spec_of_shape(name: str, value: Any, dtype: DType) -> Spec:
    """Describe the C-contiguous array that a shape stands for."""
    shape: Any = integers(f"the shape of {name}", value)
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape of {name} must not be negative, got {shape}")
    return Spec.contiguous(shape, dtype)


def is_shape(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and all(np.ndim(item) == 0 for item in value)
