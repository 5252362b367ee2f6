"""Layers from real networks and filters, and seeded calls of them."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

import convws


class Workload(NamedTuple):
    operation: str
    x_shape: tuple
    w_shape: tuple
    geometry: dict
    group: str = ""
    dtype: str = "float32"
    backward: bool = False

    def arrays(self, dtype=None):
        rng, shapes = np.random.default_rng(0), (self.x_shape, self.w_shape)
        return [rng.standard_normal(shape, dtype or self.dtype) for shape in shapes]

    def operands(self, dtype=None):
        """The arguments of `function`: x and w, after the output's gradient if backward."""
        if not self.backward:
            return self.arrays(dtype)
        gradient = np.random.default_rng(1).standard_normal(self.output_shape, dtype or self.dtype)
        return [gradient, *self.arrays(dtype)]

    @property
    def function(self):
        return getattr(convws, self.operation + ("_backward" if self.backward else ""))

    @property
    def output_shape(self):
        return self.plan().output_shape

    @property
    def direct_flops(self):
        """The arithmetic of the forward pass, done by the definition."""
        batch, _, *grid = self.output_shape if self.operation == "conv" else self.x_shape
        return 2 * batch * math.prod(grid) * math.prod(self.w_shape)

    def per_axis(self, key):
        value = self.geometry.get(key, 0 if key.endswith("padding") else 1)
        return list(value) if isinstance(value, tuple) else [value] * (len(self.x_shape) - 2)

    def warm_call(self, dtype=None, **settings):
        """A call that has run once, so that timing it leaves out compilation and pool growth."""
        call = partial(self.function, *self.operands(dtype), **self.geometry, **settings)
        call()
        return call

    def layer(self, w, **settings):
        return getattr(convws, self.operation.title())(w, **self.geometry, **settings)

    def plan(self, **settings):
        planner = getattr(convws, f"plan_{self.operation}")
        settings = {"dtype": self.dtype, "backward": self.backward} | settings
        return planner(self.x_shape, self.w_shape, **self.geometry, **settings)

    def plan_if_covered(self, algorithm, **settings):
        try:
            return self.plan(algorithm=algorithm, **settings)
        except ValueError as error:
            if "does not cover" not in str(error):
                raise
            return None


def conv(x_shape, w_shape, **geometry):
    return Workload("conv", x_shape, w_shape, geometry)


def deconv(x_shape, w_shape, **geometry):
    return Workload("deconv", x_shape, w_shape, geometry)


def _group(group, workloads, **fields):
    return {name: each._replace(group=group, **fields) for name, each in workloads.items()}


FORCED_ALGORITHMS = ("implicit", "im2col", "winograd", "fft")

ALL_WORKLOADS = {}
ALL_WORKLOADS |= _group(
    "dense",
    {
        "resnet-stem": conv((8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
        "resnet-down-3x3": conv((8, 128, 56, 56), (128, 128, 3, 3), stride=2, padding=1),
        "alexnet-5x5": conv((8, 64, 27, 27), (192, 64, 5, 5), padding=2),
        "deeplab-dilated": conv((2, 256, 33, 33), (256, 256, 3, 3), padding=6, dilation=6),
        "inception-1x7": conv((8, 128, 17, 17), (128, 128, 1, 7), padding=(0, 3)),
        "vit-patches": conv((4, 3, 224, 224), (768, 3, 16, 16), stride=16),
        "whisper-1d": conv((1, 384, 3000), (384, 384, 3), stride=2, padding=1),
    },
)
ALL_WORKLOADS |= _group(
    "3x3",
    {
        "resnet-56": conv((8, 64, 56, 56), (64, 64, 3, 3), padding=1),
        "resnet-28-single": conv((1, 128, 28, 28), (128, 128, 3, 3), padding=1),
        "resnet-14": conv((8, 256, 14, 14), (256, 256, 3, 3), padding=1),
        "resnet-7": conv((16, 512, 7, 7), (512, 512, 3, 3), padding=1),
        "vgg-112": conv((2, 128, 112, 112), (128, 128, 3, 3), padding=1),
        "unet-512": conv((1, 32, 512, 512), (32, 32, 3, 3), padding=1),
        "unet3d-48": conv((1, 32, 48, 48, 48), (32, 32, 3, 3, 3), padding=1),
    },
)
ALL_WORKLOADS |= _group(
    "pointwise",
    {
        "bottleneck-reduce": conv((8, 256, 56, 56), (64, 256, 1, 1)),
        "bottleneck-expand": conv((8, 256, 14, 14), (1024, 256, 1, 1)),
        "mobilenet-project": conv((1, 144, 56, 56), (24, 144, 1, 1)),
    },
)
ALL_WORKLOADS |= _group(
    "grouped",
    {
        "mobilenet-dw": conv((8, 144, 56, 56), (144, 1, 3, 3), padding=1, groups=144),
        "mobilenet-dw-down": conv((8, 96, 112, 112), (96, 1, 3, 3), stride=2, padding=1, groups=96),
        "convnext-dw-7x7": conv((8, 384, 14, 14), (384, 1, 7, 7), padding=3, groups=384),
        "resnext-32": conv((8, 128, 56, 56), (128, 4, 3, 3), padding=1, groups=32),
    },
)
ALL_WORKLOADS |= _group(
    "deconv",
    {
        "unet-up": deconv((2, 128, 128, 128), (128, 64, 2, 2), stride=2),
        "dcgan-up": deconv((16, 256, 8, 8), (256, 128, 4, 4), stride=2, padding=1),
        "dcgan-rgb": deconv((16, 64, 32, 32), (64, 3, 4, 4), stride=2, padding=1),
        "pix2pix-up": deconv(
            (1, 128, 128, 128), (128, 64, 3, 3), stride=2, padding=1, output_padding=1
        ),
        "hifigan-1d": deconv((1, 256, 800), (256, 128, 16), stride=8, padding=4),
    },
)
ALL_WORKLOADS |= _group(
    "float64",
    {
        "f64-resnet-56": ALL_WORKLOADS["resnet-56"],
        "f64-volume": conv((1, 8, 64, 64, 64), (8, 8, 3, 3, 3), padding=1),
        "f64-depthwise": conv((4, 64, 64, 64), (64, 1, 5, 5), padding=2, groups=64),
        "f64-up": deconv((4, 64, 32, 32), (64, 32, 4, 4), stride=2, padding=1),
    },
    dtype="float64",
)
ALL_WORKLOADS |= _group(
    "filter",
    {
        "photo-5x5": conv((1, 1, 2048, 2048), (1, 1, 5, 5), padding=2),
        "gabor-bank": conv((1, 1, 1024, 1024), (8, 1, 15, 15), padding=7),
        "psf-63": conv((1, 1, 512, 512), (1, 1, 63, 63), padding=31),
        "fir-1025": conv((2, 1, 200000), (1, 1, 1025), padding=512),
    },
)
ALL_WORKLOADS |= _group(
    "tiny",
    {
        "lenet-single": conv((1, 1, 28, 28), (6, 1, 5, 5), padding=2),
        "board-8x8": conv((1, 16, 8, 8), (16, 16, 3, 3), padding=1),
    },
)
ALL_WORKLOADS |= _group(
    "backward",
    {
        "grad-resnet-56": ALL_WORKLOADS["resnet-56"],
        "grad-down": conv((8, 128, 28, 28), (256, 128, 3, 3), stride=2, padding=1),
        "grad-pointwise": conv((8, 256, 28, 28), (128, 256, 1, 1)),
        "grad-depthwise": ALL_WORKLOADS["mobilenet-dw"],
        "grad-dcgan-up": ALL_WORKLOADS["dcgan-up"],
    },
    backward=True,
)

# asv times these on every commit, and files their history under these keys.
WORKLOADS = {
    "resnet-stem": ALL_WORKLOADS["resnet-stem"],
    "resnet-56": ALL_WORKLOADS["resnet-56"],
    "resnet-7": ALL_WORKLOADS["resnet-7"],
    "bottleneck": ALL_WORKLOADS["bottleneck-reduce"],
    "mobilenet-depthwise": ALL_WORKLOADS["mobilenet-dw"],
    "whisper-1d": ALL_WORKLOADS["whisper-1d"],
    "unet-3d": conv((1, 16, 32, 32, 32), (16, 16, 3, 3, 3), padding=1),
    "lenet-single": ALL_WORKLOADS["lenet-single"],
    "unet-up": ALL_WORKLOADS["unet-up"],
    "dcgan-up": ALL_WORKLOADS["dcgan-up"],
}
