"""What `precision` allows a fast transform, and the range of numbers that one is given."""

import numpy as np

from convws._core.geometry import DType, Problem

TOLERANCES = {4: 1e-3, 8: 1e-10}  # by the size of a float
_HEADROOM = 28  # binary digits that a transform's sums may grow by


def tolerance(problem: Problem) -> float:
    """Return the error allowed, as a share of a window's sum of |w * x|, or 0 for no limit."""
    return 0 if problem.precision == "fast" else TOLERANCES[problem.dtype.itemsize]


def huge(dtype: DType) -> float:
    """Return the magnitude from which values are treated as if they were not finite."""
    return 2.0 ** (np.finfo(dtype).maxexp - _HEADROOM)


def least_square(dtype: DType) -> float:
    """Return the sum of squares below which underflow may have taken much of it."""
    return float(np.finfo(dtype).tiny / np.finfo(dtype).eps)
