"""Norms and means, from the moments of each plane."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from convws._args.dtypes import FLOAT32, compute_dtype, floating_dtype
from convws._core.arrays import Array, Spec
from convws._core.chain import Instruction
from convws._core.geometry import DType, Shape
from convws._cpu.ops import moments
from convws._cpu.schedule import Schedule
from convws._network.building.operation import Operation, Site, layout_of
from convws._network.building.recording import Value
from convws._network.operators.elementwise import chain, combine, per_channel
from convws._network.operators.onnx_nodes import Computed, check_channels, check_rank, onnx_node
from convws._network.operators.views import reshape, reshaped_from
from convws._network.running.eager import apply

_MOST_PARTS, _PART_ELEMENTS = 16, 2**15  # of a sample's moments, which threads share out


@dataclass(frozen=True)
class Moments(Operation):
    """The count, the sum and the squares of each plane, as `(N, parts, 3, C)` in float64."""

    purpose: str  # the function that it serves
    has_squares: bool
    dtype: DType  # of the arithmetic, whatever the input is stored as
    adds: bool = False  # the result already holds the moments of earlier tiles

    @property
    def name(self) -> str:
        return self.purpose

    def lower(self, site: Site) -> Schedule:
        (x,), y = site.inputs, site.result
        how = layout_of(x), layout_of(y), site.dtype, site.budget, site.threads
        return moments.measure(
            x.shape, *how, parts=y.shape[1], has_squares=self.has_squares, adds=self.adds
        ).bound(x="0")

    def arithmetic_dtype(self, inputs: Sequence[Spec], result: DType) -> DType:
        return self.dtype

    def channel_axis(self, known: Sequence[int | None], ranks: Sequence[int]) -> int | None:
        return None


@dataclass(frozen=True)
class Statistic(Operation):
    """From moments, one of the `STATISTICS` of each `group` of channels."""

    statistic: str
    group: int = 1
    epsilon: float = 0.0

    @property
    def name(self) -> str:
        return self.statistic.split()[-1]

    def lower(self, site: Site) -> Schedule:
        (x,), y = site.inputs, layout_of(site.result)
        schedule = moments.summarise(
            x.shape, layout_of(x), y, self.statistic, self.group, self.epsilon
        )
        return schedule.bound(x="0")


def check_planes(x: Value) -> None:
    if x.ndim < 3 or 0 in x.shape[2:]:
        raise ValueError(f"x must have shape (N, C, *spatial) with no empty plane, got {x.shape}")


def _moments(x: Value, purpose: str, has_squares: bool) -> Value:
    parts = min(_MOST_PARTS, math.prod(x.shape[1:]) // _PART_ELEMENTS + 1)
    shape = (x.shape[0], parts, 3, x.shape[1])
    operation = Moments(purpose, has_squares, np.result_type(x.dtype, FLOAT32))
    return apply(operation, [x], shape, np.dtype(np.float64))


def _one_per_plane(x: Value) -> Shape:
    return (*x.shape[:2], *[1] * (x.ndim - 2))


def plane_means(x: Value) -> Value:
    check_planes(x)
    moments = _moments(x, "global_avg_pool", has_squares=False)
    return apply(Statistic("mean"), [moments], _one_per_plane(x), floating_dtype(x.dtype))


def plane_statistic(x: Value, statistic: str, dtype: DType) -> Value:
    moments = _moments(x, statistic, has_squares=statistic == "deviation")
    return apply(Statistic(statistic), [moments], _one_per_plane(x), dtype)


def group_norm(x: Value, groups: int, weight: Any, bias: Any, epsilon: float) -> Value:
    """`weight` and `bias` have an item for each channel, or are None."""
    if x.shape[1] % groups:
        raise ValueError(f"groups must divide the channels of x, got {groups} for shape {x.shape}")
    dtype = floating_dtype(x.dtype)
    if 0 in x.shape:
        return chain([x], [], dtype)
    compute, group = compute_dtype(dtype), x.shape[1] // groups
    moments = _moments(x, "group_norm", has_squares=True)
    mean, scale = (
        apply(statistic, [moments], _one_per_plane(x), compute)
        for statistic in (Statistic("mean", group), Statistic("inverse deviation", group, epsilon))
    )
    if weight is not None:
        scale = combine("multiply", scale, per_channel(weight, x, compute))
    inputs = [x, mean, scale, *([] if bias is None else [per_channel(bias, x, compute)])]
    n = len(inputs)
    steps = [("subtract", (0, 1)), ("multiply", (n, 2)), ("add", (n + 1, 3))]
    return chain(inputs, [Instruction(*step) for step in steps[: n - 1]], dtype)


def batch_norm(x: Value, mean: Any, variance: Any, weight: Any, bias: Any, epsilon: float) -> Value:
    dtype = floating_dtype(x.dtype)
    with np.errstate(all="ignore"):
        scale = (1 if weight is None else weight) / np.sqrt(np.asarray(variance, float) + epsilon)
        shift = (0 if bias is None else bias) - mean * scale
        constants = [
            per_channel(each, x, np.result_type(dtype, FLOAT32)) for each in (scale, shift)
        ]
    steps = [Instruction("multiply", (0, 1)), Instruction("add", (3, 2))]
    return chain([x, *constants], steps, dtype)


@onnx_node("BatchNormalization")
def _read_batch_normalization(
    x: Computed,
    scale: Array,
    b: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Any:
    check_channels(x.shape[1], scale, b, mean, var)
    return batch_norm(x, mean, var, scale, b, epsilon)


@onnx_node("InstanceNormalization")
def _read_instance_normalization(
    x: Computed, scale: Array, b: Array, *, epsilon: float = 1e-5
) -> Any:
    """torch writes a group norm as this, of a tensor that it has reshaped to `(N, groups, -1)`."""
    check_rank(x, 3)
    check_channels(groups := x.shape[1], scale, b)
    image = reshaped_from(x)
    if image is None or image.ndim < 3 or image.shape[0] != x.shape[0] or image.shape[1] % groups:
        image = x
    return reshape(
        _read_group_normalization(image, scale, b, epsilon=epsilon, num_groups=groups), x.shape
    )


@onnx_node("GroupNormalization")
def _read_group_normalization(
    x: Computed,
    scale: Array,
    bias: Array,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
) -> Any:
    """Before opset 21 the constants are by group."""
    if x.shape[1] % num_groups:
        raise ValueError(f"num_groups={num_groups} does not divide {x.shape[1]} channels")
    check_channels(num_groups if len(scale) == num_groups else x.shape[1], scale, bias)
    scale, bias = (np.repeat(c, x.shape[1] // len(c)) for c in (scale, bias))
    weight = None if (scale == 1).all() else scale
    return group_norm(x, num_groups, weight, bias if bias.any() else None, epsilon)


@onnx_node("GlobalAveragePool")
def _read_global_average_pool(x: Computed) -> Any:
    check_rank(x, 3)
    return plane_means(x)
