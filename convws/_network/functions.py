"""The functions of `convws.nn`: each records its operation in a trace, or runs it at once."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convws._api.functional import Ints
from convws._args.operands import Array, Spec, address, as_array, describe
from convws._args.resolving import per_axis
from convws._args.settings import flag, integers
from convws._core.geometry import Shape
from convws._core.plan import MIB
from convws._core.threads import get_num_threads
from convws._memory.pool import default_pool
from convws._network import operations
from convws._network.trace import Traced

_SCRATCH_BYTES = 16 * MIB  # these take no budget, and their blocks are sized for the caches


def relu(x: ArrayLike) -> Array:
    """Return `max(x, 0)`; NaN stays NaN.

    >>> convws.nn.relu([-1.0, 2.0])
    array([0., 2.])
    """
    return _apply("relu", lambda ndim: operations.Elementwise("relu"), x)


def leaky_relu(x: ArrayLike, negative_slope: float = 0.01) -> Array:
    """Return `x`, times `negative_slope` where it is negative.

    >>> convws.nn.leaky_relu([-1.0, 2.0], 0.5)
    array([-0.5,  2. ])
    """

    def make(ndim: int) -> operations.Operation:
        if not isinstance(negative_slope, numbers.Real):
            raise TypeError(f"negative_slope must be a real number, got {negative_slope!r}")
        return operations.Elementwise("leaky_relu", float(negative_slope))

    return _apply("leaky_relu", make, x)


def sigmoid(x: ArrayLike) -> Array:
    """Return `1 / (1 + exp(-x))`.

    >>> convws.nn.sigmoid([-np.inf, 0.0, np.inf])
    array([0. , 0.5, 1. ])
    """
    return _apply("sigmoid", lambda ndim: operations.Elementwise("sigmoid"), x)


def max_pool(
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    *,
    ceil_mode: bool = False,
) -> Array:
    """Return each window's largest value. `stride` is `kernel_size` by default.

    With `ceil_mode`, a last window that starts inside the input counts although it is cut short.

    >>> convws.nn.max_pool([[[1.0, 3.0, 2.0]]], 2, ceil_mode=True)
    array([[[3., 2.]]])
    """
    return _pool("max_pool", x, kernel_size, stride, padding, ceil_mode, True)


def avg_pool(
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """Return each window's mean; see `max_pool`. Padding counts as zeros if `count_include_pad`.

    >>> convws.nn.avg_pool([[[1.0, 3.0, 2.0]]], 2, padding=1, count_include_pad=False)
    array([[[1. , 2.5]]])
    """
    return _pool("avg_pool", x, kernel_size, stride, padding, ceil_mode, count_include_pad)


def global_avg_pool(x: ArrayLike) -> Array:
    """Return the mean over all spatial axes, which are kept with size 1.

    >>> convws.nn.global_avg_pool([[[1.0, 3.0]]])
    array([[[2.]]])
    """
    return _apply("global_avg_pool", lambda ndim: operations.GlobalAverage(), x)


def upsample(x: ArrayLike, scale: Ints) -> Array:
    """Repeat each cell `scale` times on each spatial axis (nearest neighbour).

    >>> convws.nn.upsample([[[1.0, 3.0]]], 2)
    array([[[1., 1., 3., 3.]]])
    """
    return _apply(
        "upsample", lambda ndim: operations.Upsample(_spatial("scale", scale, ndim, 1)), x
    )


def concat(arrays: Sequence[ArrayLike], axis: int = 1) -> Array:
    """Join arrays along `axis`, by default the channels.

    >>> convws.nn.concat([[[1.0]], [[2.0, 3.0]]])
    array([[1., 2., 3.]])
    """
    if not isinstance(arrays, (tuple, list)):
        raise TypeError(f"arrays must be a tuple or a list of arrays, got {type(arrays).__name__}")
    if not arrays:
        raise ValueError("arrays must hold at least one array")

    def make(ndim: int) -> operations.Operation:
        if not ndim:
            raise ValueError("arrays must have an axis to be joined along, got scalars")
        index = integers("axis", axis)
        if not isinstance(index, int) or not -ndim <= index < ndim:
            raise ValueError(f"axis must be one integer from {-ndim} to {ndim - 1}, got {axis!r}")
        return operations.Concat(index % ndim)

    return _apply("concat", make, *arrays)


def _spatial(name: str, value: Any, ndim: int, least: int) -> Shape:
    if ndim < 3:
        raise ValueError(f"x must have shape (N, C, *spatial), but it has {ndim} axes")
    return per_axis(name, integers(name, value), ndim - 2, least)


def _pool(
    name: str, x: Any, kernel_size: Any, stride: Any, padding: Any, ceil_mode: Any, include_pad: Any
) -> Array:
    def make(ndim: int) -> operations.Operation:
        kernel = _spatial("kernel_size", kernel_size, ndim, 1)
        return operations.Pool(
            name,
            kernel,
            kernel if stride is None else _spatial("stride", stride, ndim, 1),
            _spatial("padding", padding, ndim, 0),
            flag("ceil_mode", ceil_mode),
            flag("count_include_pad", include_pad),
        )

    return _apply(name, make, x)


def _apply(name: str, make: Callable[[int], operations.Operation], *values: Any) -> Array:
    """Record the operation if a model is being traced, and otherwise run it."""
    for value in values:
        if isinstance(value, Traced):
            return value._record(name, functools.partial(make, value.ndim), values)  # type: ignore[return-value]
    argument = "arrays[i]" if name == "concat" else "x"
    arrays, pool = [as_array(argument, value) for value in values], default_pool()
    for array in arrays:
        operations.check_real(argument, array.dtype)
    operation, specs = make(arrays[0].ndim), tuple(map(describe, arrays))
    result = np.empty(*operation.infer(specs))
    if result.size:
        budget = min(_SCRATCH_BYTES, pool._limit_bytes)
        scheduled = _schedule(operation, specs, describe(result), budget, get_num_threads())
        with pool._workspace(scheduled.nbytes) as scratch:
            scheduled.run([address(array) for array in arrays], address(result), scratch.address)
    return result


@functools.lru_cache(maxsize=64)
def _schedule(
    operation: operations.Operation,
    inputs: tuple[Spec, ...],
    result: Spec,
    budget: float,
    threads: int,
) -> operations.Scheduled:
    return operation.schedule(inputs, result, result[1], budget, threads)
