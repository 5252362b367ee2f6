"""The SciPy drop-ins."""

from functools import partial

import numpy as np

from convws.compat import scipy as drop_in

SIGNAL, IMAGE = (2**22,), (2048, 2048)
RATES = [(160, 147), (1, 3), (2, 1)]


def operands(shapes, dtype):
    rng = np.random.default_rng(0)
    return [rng.normal(0, 50, shape).astype(dtype) for shape in shapes]


class DropIn:
    params = [["image-5x5", "signal-3", "signal-1025"]]
    param_names = ["case"]

    def setup(self, case):
        function, *shapes = {
            "image-5x5": (drop_in.convolve2d, IMAGE, (5, 5)),
            "signal-3": (drop_in.convolve, SIGNAL, (3,)),
            "signal-1025": (drop_in.convolve, SIGNAL, (1025,)),
        }[case]
        self.call = partial(function, *operands(shapes, "float32"))
        self.call()

    def time_call(self, case):
        self.call()


class Resampling:
    params = [RATES]
    param_names = ["up and down"]

    def setup(self, rate):
        self.call = partial(drop_in.resample_poly, *operands([SIGNAL], "float32"), *rate)
        self.call()

    def time_call(self, rate):
        self.call()
