"""What `precision` allows a fast transform."""

from convws._core.geometry import Problem

_TOLERANCES = {4: 1e-3, 8: 1e-10}  # by the size of a float


def tolerance(problem: Problem) -> float:
    """Return the error allowed, as a share of a window's sum of |w * x|, or 0 for no limit."""
    return 0 if problem.precision == "fast" else _TOLERANCES[problem.dtype.itemsize]
