"""`scipy.signal`'s convolutions, on the kernels of convws and inside a budget.

>>> from convws.compat import scipy as signal
>>> signal.convolve([1, 2, 3], [1, 10])
array([ 1, 12, 23, 30])
"""

from convws._api.naming import publish as _publish
from convws.compat._scipy.functions import (
    convolve,
    convolve2d,
    correlate,
    correlate2d,
    fftconvolve,
    oaconvolve,
)

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve"]

_publish(__name__)
