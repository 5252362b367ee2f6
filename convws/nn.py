"""The operations between a network's layers, with PyTorch's meanings.

Each works on plain arrays, returning a new one, and inside a `Network`'s model. Pooling,
padding and upsampling take `(N, C, *spatial)`.

>>> convws.nn.max_pool(convws.nn.relu([[[-1.0, -2.0, 3.0, 4.0]]]), 2)
array([[[0., 4.]]])
"""

from convws._api.naming import publish as _publish
from convws._network.functions import (
    avg_pool,
    batch_norm,
    clip,
    concat,
    elu,
    gelu,
    global_avg_pool,
    group_norm,
    hardsigmoid,
    hardswish,
    layer_norm,
    leaky_relu,
    linear,
    max_pool,
    pad,
    pixel_shuffle,
    prelu,
    relu,
    sigmoid,
    silu,
    softmax,
    tanh,
    upsample,
)

__all__ = [
    "avg_pool",
    "batch_norm",
    "clip",
    "concat",
    "elu",
    "gelu",
    "global_avg_pool",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "layer_norm",
    "leaky_relu",
    "linear",
    "max_pool",
    "pad",
    "pixel_shuffle",
    "prelu",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
    "upsample",
]

_publish(__name__)
