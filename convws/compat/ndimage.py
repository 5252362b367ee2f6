"""`scipy.ndimage`'s linear filters, on the kernels of convws and inside a budget.

>>> from convws.compat import ndimage
>>> ndimage.uniform_filter([3.0, 6.0, 9.0, 0.0], size=3)
array([4., 6., 5., 3.])
"""

from convws._api.naming import publish as _publish
from convws._api.naming import refer_to as _refer_to
from convws.compat._ndimage.derivatives import (
    gaussian_gradient_magnitude,
    gaussian_laplace,
    laplace,
    prewitt,
    sobel,
)
from convws.compat._ndimage.functions import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    uniform_filter,
    uniform_filter1d,
)

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

_publish(__name__)
__getattr__ = _refer_to("scipy.ndimage", __name__)
