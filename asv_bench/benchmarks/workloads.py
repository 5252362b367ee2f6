"""Layers from real networks, and seeded calls of them."""

from functools import partial
from typing import NamedTuple

import numpy as np

import convws


class Workload(NamedTuple):
    operation: str
    x_shape: tuple
    w_shape: tuple
    geometry: dict

    def arrays(self, dtype="float32"):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, dtype) for shape in (self.x_shape, self.w_shape)]

    def warm_call(self, dtype="float32", **settings):
        """A call that has run once, so that timing it leaves out compilation and pool growth."""
        function = getattr(convws, self.operation)
        call = partial(function, *self.arrays(dtype), **self.geometry, **settings)
        call()
        return call

    def plan(self, **settings):
        planner = getattr(convws, f"plan_{self.operation}")
        return planner(self.x_shape, self.w_shape, **self.geometry, **settings)


def conv(x_shape, w_shape, **geometry):
    return Workload("conv", x_shape, w_shape, geometry)


def deconv(x_shape, w_shape, **geometry):
    return Workload("deconv", x_shape, w_shape, geometry)


WORKLOADS = {
    "resnet-stem": conv((8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    "resnet-56": conv((8, 64, 56, 56), (64, 64, 3, 3), padding=1),
    "resnet-7": conv((16, 512, 7, 7), (512, 512, 3, 3), padding=1),
    "bottleneck": conv((8, 256, 56, 56), (64, 256, 1, 1)),
    "mobilenet-depthwise": conv((8, 144, 56, 56), (144, 1, 3, 3), padding=1, groups=144),
    "whisper-1d": conv((1, 384, 3000), (384, 384, 3), stride=2, padding=1),
    "unet-3d": conv((1, 16, 32, 32, 32), (16, 16, 3, 3, 3), padding=1),
    "lenet-single": conv((1, 1, 28, 28), (6, 1, 5, 5), padding=2),
    "unet-up": deconv((2, 128, 128, 128), (128, 64, 2, 2), stride=2),
    "dcgan-up": deconv((16, 256, 8, 8), (256, 128, 4, 4), stride=2, padding=1),
}
