"""The ndimage drop-ins."""

from functools import partial

import numpy as np

ARRAYS = {"image": (4096, 4096), "volume": (128, 512, 512)}
BUDGET_MB = 8


def picture(shape, dtype):
    return np.random.default_rng(0).integers(0, 4096, shape, "uint16").astype(dtype)


def bind(module, name, size, x, **keywords):
    """`size` is a sigma, an axis, or the side of a box or of a kernel over the last two axes."""
    if name == "convolve":
        size, keywords["axes"] = (
            np.random.default_rng(1).normal(1, 1, (size, size)) / size**2,
            (-2, -1),
        )
    return partial(getattr(module, name), x, size, **keywords)


class Filter:
    params = [["gaussian_filter", "uniform_filter", "convolve"], ["uint16", "float32"]]
    param_names = ["function", "dtype"]

    def setup(self, function, dtype):
        try:
            from convws.compat import ndimage
        except ImportError:  # the first release has none
            raise NotImplementedError from None
        self.call = bind(ndimage, function, 5, picture((2048, 2048), dtype), workspace_mb=BUDGET_MB)
        self.call()

    def time_call(self, function, dtype):
        self.call()
