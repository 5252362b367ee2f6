"""Calls whose cost must follow the taps that meet data, and the time that planning takes."""

import itertools

import numpy as np

import convws
from convws.compat.scipy import convolve2d


def ones(*shape):
    return np.ones(shape, "float32")


SMALL, LARGE, MAP, KERNEL = ones(3, 3), ones(600, 600), ones(1, 1, 8, 8), ones(1, 1, 3, 3)
CUBES, WIDE = ones(64, 16, 2, 2, 2), ones(16, 1, 16, 16, 16)
FAR = {"padding": "same", "padding_mode": "circular", "dilation": 30_000}
CALLS = {
    "kernel-second": lambda: convolve2d(LARGE, SMALL),
    "kernel-first": lambda: convolve2d(SMALL, LARGE),
    "huge-dilation": lambda: convws.conv_backward(MAP, MAP, KERNEL, **FAR),
    "huge-window": lambda: convws.nn.max_pool(MAP, 10**9, padding=10**9 // 2),
    "dead-taps": lambda: convws.conv(CUBES, WIDE, padding=7, groups=16),
}
PLANS = {
    "3x3": (convws.plan_conv, (64, 56), (64, 64, 3, 3), {"padding": 1}),
    "many-phases": (convws.plan_deconv, (64, 32), (64, 32, 8, 8), {"stride": 4}),
    "large-kernel": (convws.plan_conv, (1, 512), (1, 1, 63, 63), {"workspace_mb": 1}),
    "gradients": (convws.plan_conv, (64, 56), (64, 64, 3, 3), FAR | {"backward": True}),
}


class MostlyPadding:
    params = list(CALLS)
    param_names = ["call"]

    def setup(self, name):
        CALLS[name]()

    def time_call(self, name):
        CALLS[name]()


class Planning:
    params = list(PLANS)
    param_names = ["layer"]

    def setup(self, name):
        self.steps = itertools.cycle(range(1000))  # more sizes than any cache of plans holds
        self.time_new_size(name)

    def time_new_size(self, name):
        plan, (channels, side), w, settings = PLANS[name]
        plan((1, channels, side, side + next(self.steps)), w, **settings)
