"""The operations between a network's layers, with PyTorch's meanings.

Each works on plain arrays, returning a new one, and inside a `Network`'s model. Pooling and
upsampling take `(N, C, *spatial)`.

>>> convws.nn.max_pool(convws.nn.relu([[[-1.0, -2.0, 3.0, 4.0]]]), 2)
array([[[0., 4.]]])
"""

from convws._api.naming import publish as _publish
from convws._network.functions import (
    avg_pool,
    concat,
    global_avg_pool,
    leaky_relu,
    max_pool,
    relu,
    sigmoid,
    upsample,
)

__all__ = [
    "avg_pool",
    "concat",
    "global_avg_pool",
    "leaky_relu",
    "max_pool",
    "relu",
    "sigmoid",
    "upsample",
]

_publish(__name__)
