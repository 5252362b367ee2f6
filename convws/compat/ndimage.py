"""`scipy.ndimage`'s linear filters, on the kernels of convws and inside a budget.

>>> from convws.compat import ndimage
>>> ndimage.uniform_filter([3.0, 6.0, 9.0, 0.0], size=3)
array([4., 6., 5., 3.])
"""

from convws._api.naming import publish as _publish
from convws.compat._ndimage.functions import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    uniform_filter,
)

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "uniform_filter",
]

_publish(__name__)
