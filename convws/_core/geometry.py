"""The shape of one convolution or transposed convolution, at any rank.

These are frozen values, checked once by `_args.resolving`; no array and no choice belongs here.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]
Shape = tuple[int, ...]

PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
MAX_RANK = 30  # with batch and channel, the 32 axes that every NumPy takes


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_block(size: int, most: int) -> int:
    """The smallest block that cuts `size` into as few blocks as a block of `most` does."""
    return ceil_div(size, ceil_div(size, max(1, most)))


class Axis(NamedTuple):
    """One spatial axis. Tap `t` joins coarse element `o` to fine `o*stride + t*dilation - before`.

    A convolution reads fine elements and writes coarse ones; its transpose does the opposite.
    `before` is negative where the output is a part of a larger one.
    """

    size: int
    output: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    mode: str = "zeros"  # the padding's

    @property
    def span(self) -> int:
        """The fine elements from the first tap to the last."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """The elements that a convolution reads past the end of its input."""
        return (self.output - 1) * self.stride + self.span - self.before - self.size

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.after > 0

    def normalised(self) -> "Axis":
        """Drop a padding mode that has nothing to pad, since it would rule out some kernels."""
        return self if self.is_padded else self._replace(mode="zeros")

    @property
    def period(self) -> int:
        """Taps this far apart meet the same stride phase of the fine elements."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def phases(self) -> int:
        """The stride phases that some tap meets."""
        return min(self.kernel, self.period)

    @property
    def is_pointwise(self) -> bool:
        return self == Axis(self.size, self.size)

    def live_taps(self, transposed: bool = False) -> range:
        """The taps that come within reach of the fine elements, and at least one."""
        fine, coarse = (self.output, self.size) if transposed else (self.size, self.output)
        first = ceil_div(self.before - (coarse - 1) * self.stride, self.dilation)
        first = min(max(0, first), self.kernel - 1)
        stop = min(self.kernel, ceil_div(self.before + fine, self.dilation))
        return range(first, max(stop, first + 1))

    def with_taps(self, taps: range) -> "Axis":
        """The axis that has only these of its taps."""
        dilation = self.dilation if len(taps) > 1 else 1
        before = self.before - taps.start * self.dilation
        return self._replace(kernel=len(taps), dilation=dilation, before=before)


class Places(NamedTuple):
    """Element `i` of a resampled axis lies at `(start + i * step) / denominator` in its input."""

    start: int
    step: int
    denominator: int


class Geometry(NamedTuple):
    batch: int
    in_channels: int
    out_channels: int
    groups: int
    axes: tuple[Axis, ...]
    transposed: bool = False

    @property
    def pads_only_zeros(self) -> bool:
        return all(axis.mode == "zeros" for axis in self.axes)

    @property
    def input_shape(self) -> Shape:
        return (self.batch, self.in_channels, *(axis.size for axis in self.axes))

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.out_channels, *(axis.output for axis in self.axes))

    @property
    def weight_shape(self) -> Shape:
        kernel = (axis.kernel for axis in self.axes)
        if self.transposed:
            return (self.in_channels, self.group_outputs, *kernel)
        return (self.out_channels, self.group_inputs, *kernel)

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def positions(self) -> int:
        """The coarse elements of one sample: the width of its column matrix."""
        return math.prod(axis.size if self.transposed else axis.output for axis in self.axes)

    @property
    def has_gaps(self) -> bool:
        """Whether some stride phases of the output meet no tap, and hold only the bias."""
        return self.transposed and any(axis.phases < axis.stride for axis in self.axes)

    def adjoint(self) -> "Geometry":
        """The operation that takes this one's output gradient to its input gradient."""
        return self._replace(
            in_channels=self.out_channels,
            out_channels=self.in_channels,
            axes=tuple(axis._replace(size=axis.output, output=axis.size) for axis in self.axes),
            transposed=not self.transposed,
        )


class Layout(NamedTuple):
    """How an operand lies in memory: its byte strides, batch first, then channel, then space."""

    dtype: DType
    strides: Shape

    @classmethod
    def contiguous(cls, dtype: DType, shape: Shape) -> "Layout":
        strides = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(dtype, tuple(strides))

    @classmethod
    def channels_last(cls, dtype: DType, shape: Shape) -> "Layout":
        batch, *space, channel = cls.contiguous(dtype, (shape[0], *shape[2:], shape[1])).strides
        return cls(dtype, (batch, channel, *space))

    def flattens(self, shape: Shape, first: int) -> bool:
        """Whether the axes from `first` on are one gapless run."""
        tight = Layout.contiguous(self.dtype, shape).strides
        return all(shape[i] == 1 or self.strides[i] == tight[i] for i in range(first, len(shape)))


class Fold(NamedTuple):
    """An output that is a strip of padding, to be added to the elements that it repeats."""

    modes: tuple[str, ...]
    starts: Shape  # the strip's corner, from the array's first element
    sizes: Shape  # the array's


class Epilogue(NamedTuple):
    """What follows a convolution and its bias: `activation(y + residual, first, second)`.

    The result is then of the compute dtype, and the residual is another array with its layout.
    """

    activation: str = "identity"
    first: float = 0.0
    second: float = 0.0
    adds_residual: bool = False


class Problem(NamedTuple):
    """All that an algorithm knows of a call: the geometry, and how its operands are stored."""

    geometry: Geometry
    dtype: DType  # the arithmetic's
    x: Layout
    w: Layout
    y: Layout
    prepared_limit: int = 0  # the bytes of packed weights that a layer may keep outside the budget
    fold: Fold | None = None
    epilogue: Epilogue | None = None
    is_cold: bool = False  # in a large network, weights leave the caches between their uses
    # "high" or "fast", as callers name them. Between them, "local" keeps outliers in their windows,
    # but takes no trouble over data that fades.
    precision: str = "high"
    # The `Packing.choices` of this layer at another size, whose packed weights it should share.
    packed_like: Hashable = None

    def keeps(self, packed_bytes: float) -> bool:
        """Whether packed weights of this size outlive the call, and so cost it nothing."""
        return packed_bytes <= self.prepared_limit

    def for_weight_gradient(self) -> "Problem":
        """A convolution whose weight gradient, contiguous, is this one's."""
        geometry = self.geometry
        problem = self._replace(w=Layout.contiguous(self.dtype, geometry.weight_shape))
        if geometry.transposed:
            return problem._replace(geometry=geometry.adjoint(), x=self.y, y=self.x)
        return problem
