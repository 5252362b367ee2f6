"""A filter inside a network's model, as layers of one channel."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from convws._api.functional import conv
from convws._core.arrays import Array
from convws._core.filters import NEGLIGIBLE, Pass, Passes, Terms
from convws._core.geometry import DType
from convws._network.operators.joining import pad


def _boxes(footprint: Array) -> Iterator[tuple[slice, ...]]:
    """Yield boxes that hold each true element once, and no other."""
    left = footprint.copy()
    while left.any():
        box = [slice(at, at + 1) for at in np.argwhere(left)[0].tolist()]
        for axis in reversed(range(left.ndim)):
            while (stop := box[axis].stop) < left.shape[axis]:
                if not left[(*box[:axis], stop, *box[axis + 1 :])].all():
                    break
                box[axis] = slice(box[axis].start, stop + 1)
        left[tuple(box)] = False
        yield tuple(box)


def _correlate(each: Pass, x: Any, has_integers: bool) -> Any:
    """A NaN must not meet the weights outside the footprint, so each box of that is a layer."""
    divisor = 1 if each.weights else math.prod(each.kernel)
    weights = np.ones(each.kernel)
    weights = np.frombuffer(each.weights[0]).reshape(each.kernel) if each.weights else weights
    sides = [(before, taps - 1 - before) for taps, before in zip(each.kernel, each.before)]
    has_batch = x.ndim > 1 and each.kernel[0] == 1
    weights, sides = (weights[0], sides[1:]) if has_batch else (weights, sides)
    planes = x[:, None] if has_batch else x[None, None]
    padded = pad(planes, sides, each.mode, each.fill.real if each.fills else 0)

    def through(box: tuple[slice, ...]) -> Any:
        window = (slice(at.start, at.stop + n - 1) for at, n in zip(box, planes.shape[2:]))
        own = padded if weights[box].shape == weights.shape else padded[(..., *window)]
        return conv(own, weights[box].astype(x.dtype)[None, None])

    terms = list(map(through, _boxes(each.is_line | (abs(weights) > NEGLIGIBLE))))
    y = functools.reduce(operator.add, terms) if terms else np.where(planes > planes, planes, 0)
    # A sum of integers must be exact, or truncating could take a whole unit from it.
    if has_integers and not (weights % 1).any() and not (each.fills and each.fill.real % 1):
        y = np.rint(y)
    y = y if divisor == 1 else y / divisor
    return y[:, 0] if has_batch else y[0, 0]


def _through(passes: Passes, x: Any, dtype: DType) -> Any:
    wide = np.result_type(x.dtype, dtype, np.float32) if dtype.kind == "f" else np.dtype(float)
    for each in passes:
        x = _correlate(each, x.astype(wide), x.dtype.kind != "f").astype(dtype)
    return x.astype(dtype)


def record(terms: Terms, x: Any, dtype: DType) -> Any:
    results = [_through(passes, x, dtype) for passes in terms.each or [()]]
    if not terms.is_magnitude:
        return functools.reduce(operator.add, results)
    return np.sqrt(functools.reduce(operator.add, (y * y for y in results))).astype(dtype)
