"""A filter inside a network's model, as a layer of one channel for each pass."""

import math
from typing import Any

import numpy as np

from convws._api.functional import conv
from convws._core.filters import Passes
from convws._core.geometry import DType
from convws._network.operators.joining import pad


def record(passes: Passes, x: Any, dtype: DType) -> Any:
    wide = np.result_type(x.dtype, dtype, np.float32)
    wide = wide if dtype.kind == "f" else np.dtype(float)
    for each in passes:
        weights = np.full(each.kernel, 1 / math.prod(each.kernel))
        weights = np.frombuffer(each.weights[0]).reshape(each.kernel) if each.weights else weights
        sides = [(before, taps - 1 - before) for taps, before in zip(each.kernel, each.before)]
        has_batch = x.ndim > 1 and each.kernel[0] == 1
        y = x.astype(wide)[:, None] if has_batch else x.astype(wide)[None, None]
        y = pad(y, sides[has_batch:], each.mode, each.fill.real if each.fills else 0)
        y = conv(y, weights.astype(wide).reshape(1, 1, *each.kernel[has_batch:]))
        x = (y[:, 0] if has_batch else y[0, 0]).astype(dtype)
    return x.astype(dtype)
