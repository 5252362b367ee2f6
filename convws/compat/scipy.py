"""`scipy.signal`'s convolutions and resamplers, on the kernels of convws and inside a budget.

>>> from convws.compat import scipy as signal
>>> signal.convolve([1, 2, 3], [1, 10])
array([ 1, 12, 23, 30])
"""

from convws._api.naming import publish as _publish
from convws._api.naming import refer_to as _refer_to
from convws.compat._scipy.functions import (
    convolve,
    convolve2d,
    correlate,
    correlate2d,
    fftconvolve,
    oaconvolve,
)
from convws.compat._scipy.resampling import resample_poly, upfirdn

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "oaconvolve",
    "resample_poly",
    "upfirdn",
]

_publish(__name__)
__getattr__ = _refer_to("scipy.signal", __name__)
