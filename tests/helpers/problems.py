"""A problem is one call's shapes and geometry, with seeded data and the exact answer."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

import convws
import reference

MIB = 2**20


@dataclass(frozen=True)
class Problem:
    operation: str
    x_shape: tuple
    w_shape: tuple
    geometry: dict = field(default_factory=dict)

    @property
    def shapes(self):
        """The shapes of x, w and bias."""
        if self.operation == "conv":
            output_channels = self.w_shape[0]
        else:
            output_channels = self.w_shape[1] * self.geometry.get("groups", 1)
        return self.x_shape, self.w_shape, (output_channels,)

    def integers(self, dtype="float32"):
        """x, w and bias, as integers so small that every sum is exact in float32."""
        rng = np.random.default_rng(0)
        return [rng.integers(-3, 4, shape).astype(dtype) for shape in self.shapes]

    def noise(self, dtype="float32"):
        """x, w and bias, as values whose sums depend on the order of addition."""
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape).astype(dtype) for shape in self.shapes]

    @cached_property
    def expected(self):
        """The exact result for `integers()`."""
        return self.reference(*self.integers("int64"))

    def reference(self, *arrays):
        return getattr(reference, self.operation)(*arrays, **self.geometry)

    def run(self, *arrays, **settings):
        return getattr(convws, self.operation)(*arrays, **self.geometry, **settings)

    def gradient(self, dtype="float32", noise=False):
        """A gradient for the result, of small integers unless it is to be noise."""
        rng, shape = np.random.default_rng(1), self.plan().output_shape
        return (rng.standard_normal(shape) if noise else rng.integers(-3, 4, shape)).astype(dtype)

    @cached_property
    def expected_gradients(self):
        """The exact gradients for `gradient()` and `integers()`."""
        backward = getattr(reference, f"{self.operation}_backward")
        return backward(self.gradient("int64"), *self.integers("int64")[:2], **self.geometry)

    def backward(self, *arrays, **settings):
        return getattr(convws, f"{self.operation}_backward")(*arrays, **self.geometry, **settings)

    def plan(self, **settings):
        planner = getattr(convws, f"plan_{self.operation}")
        return planner(self.x_shape, self.w_shape, **self.geometry, **settings)

    def layer(self, *weights, **settings):
        return getattr(convws, self.operation.title())(*weights, **self.geometry, **settings)


def conv(x_shape, w_shape, **geometry):
    return Problem("conv", x_shape, w_shape, geometry)


def deconv(x_shape, w_shape, **geometry):
    return Problem("deconv", x_shape, w_shape, geometry)


# One unremarkable problem per operation, for tests whose subject is not the geometry.
ORDINARY = {
    "conv": conv((7, 6, 13, 11), (10, 3, 3, 2), stride=(2, 1), padding=1, groups=2),
    "deconv": deconv(
        (7, 6, 9, 7), (6, 5, 3, 4), stride=2, padding=1, output_padding=(1, 0), groups=2
    ),
}

# Sizes and channel counts are mostly prime, so that they fill no vector and no tile.
SMALL = {
    "single-element": conv((1, 1, 1), (1, 1, 1)),
    "pointwise": conv((2, 7, 5, 7), (13, 7, 1, 1)),
    "pointwise-strided": conv((2, 7, 9, 11), (5, 7, 1, 1), stride=2),
    "unpadded-3x3": conv((2, 3, 11, 13), (7, 3, 3, 3)),
    "padded-3x3": conv((3, 5, 7, 7), (17, 5, 3, 3), padding=1),
    "kernel-covers-image": conv((3, 5, 5, 3), (11, 5, 5, 3)),
    "patches": conv((2, 3, 13, 17), (19, 3, 4, 4), stride=4),
    "depthwise": conv((2, 5, 7, 19), (5, 1, 3, 3), padding=1, groups=5),
    "depthwise-doubling": conv((1, 3, 11, 13), (6, 1, 3, 3), stride=2, groups=3),
    "reflected-dilated": conv(
        (1, 2, 5, 7), (3, 2, 3, 3), padding=9, dilation=4, padding_mode="reflect"
    ),
    "volume": conv((1, 3, 5, 7, 5), (7, 3, 2, 3, 3), padding="same"),
    "up-pointwise": deconv((2, 7, 5, 7), (7, 13, 1, 1)),
    "up-2x2": deconv((2, 5, 7, 5), (5, 7, 2, 2), stride=2),
    "up-3x3": deconv((3, 3, 5, 11), (3, 5, 3, 3), stride=2, padding=1, output_padding=1),
    "up-with-gaps": deconv((1, 3, 13), (3, 2, 2), stride=5, output_padding=3),
    "up-depthwise": deconv((2, 5, 17), (5, 1, 6), stride=3, padding=2, groups=5),
}

# Each is large along some axis, so that it is cut into several blocks there.
LARGE = {
    "many-samples": conv((131, 3, 7, 7), (5, 3, 3, 3), padding=1),
    "many-inputs": conv((2, 521, 7, 7), (13, 521, 3, 3), padding=1),
    "many-outputs": conv((1, 11, 13, 13), (523, 11, 3, 3), padding=1),
    "deep-pointwise": conv((2, 1031, 13, 11), (19, 1031, 1, 1)),
    "resnet-stem": conv((2, 3, 149, 151), (13, 3, 7, 7), stride=2, padding=3),
    "unet-block": conv((2, 19, 67, 71), (11, 19, 3, 3), padding=1),
    "deeplab": conv((1, 37, 33, 33), (17, 37, 3, 3), padding=6, dilation=6),
    "mobilenet-depthwise": conv((2, 67, 57, 59), (67, 1, 3, 3), padding=1, groups=67),
    "resnext": conv((2, 44, 29, 31), (55, 4, 3, 3), padding=1, groups=11),
    "wrapped-photo": conv((1, 1, 521, 613), (2, 1, 5, 5), padding=2, padding_mode="circular"),
    "wide-rows": conv((1, 2, 3, 40009), (3, 2, 2, 3), padding=1, padding_mode="reflect"),
    "long-signal": conv((1, 2, 100003), (3, 2, 9), stride=2, padding="causal"),
    "dilated-signal": conv((2, 1, 70001), (1, 1, 5), padding=7, dilation=3, padding_mode="reflect"),
    "deep-ragged-row": conv((1, 307, 211), (13, 307, 1)),
    "long-filter": conv((1, 1, 3001), (2, 1, 1025), padding="same"),
    "unet3d": conv((1, 5, 23, 29, 31), (7, 5, 3, 3, 3), padding=1, padding_mode="replicate"),
    "four-axes": conv((1, 3, 11, 7, 13, 17), (5, 3, 2, 3, 2, 3), padding="same"),
    "dcgan-up": deconv((3, 263, 5, 7), (263, 7, 4, 4), stride=2, padding=1),
    "unet-up": deconv((2, 43, 5, 7), (43, 19, 2, 2), stride=2),
    "up-many-outputs": deconv((1, 5, 7, 7), (5, 263, 2, 2), stride=2),
    "pix2pix-up": deconv((1, 7, 101, 103), (7, 5, 3, 3), stride=2, padding=1, output_padding=1),
    "vocoder-up": deconv((1, 5, 5003), (5, 3, 16), stride=8, padding=4),
    "volume-up": deconv((2, 4, 11, 13, 17), (4, 3, 3, 2, 3), stride=(1, 2, 3), groups=2),
}

NAMED = SMALL | LARGE
