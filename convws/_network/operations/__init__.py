"""The operations of a network, as values: each knows its result's shape, and which kernels make it.

`convws.nn` runs the same values on plain arrays.
"""

from convws._network.operations.cellwise import Concat, Elementwise
from convws._network.operations.common import Operation, Run, Scheduled, check_real
from convws._network.operations.convolution import Convolve
from convws._network.operations.resampling import GlobalAverage, Pool, Upsample

__all__ = [
    "Concat",
    "Convolve",
    "Elementwise",
    "GlobalAverage",
    "Operation",
    "Pool",
    "Run",
    "Scheduled",
    "Upsample",
    "check_real",
]
