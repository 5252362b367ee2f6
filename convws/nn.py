"""The operations between a network's layers, with PyTorch's meanings.

Each works on plain arrays, returning a new one, and inside a `Network`'s model. Pooling and
upsampling take `(N, C, *spatial)`.
"""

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

for _name in __all__:
    globals()[_name].__module__ = __name__  # so that help() and pickles name only public things
del _name
