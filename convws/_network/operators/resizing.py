"""Upsampling, resampling and pixel shuffles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from convws._args.dtypes import floating_dtype
from convws._core.chain import Instruction
from convws._core.geometry import DType, Places, Shape, ceil_div
from convws._cpu.ops import filtering, resampling
from convws._cpu.ops.filtering import Filter
from convws._cpu.schedule import Schedule
from convws._network.building.operation import Cut, Operation, Site, layout_of, replaced
from convws._network.building.recording import Value
from convws._network.operators.elementwise import as_dtype, chain
from convws._network.operators.onnx_nodes import (
    Computed,
    check_rank,
    integers,
    onnx_node,
    read_axes,
)
from convws._network.running.eager import apply
from convws._tiler.grid import Span

CUBIC = Filter(is_cubic=True, slope=-0.75, width=1.0, drops_outside=False)  # as in PyTorch
_MOST_ROUNDED = 2**20  # elements of a resized axis that float32 still counts well
_FEW_ELEMENTS = 8  # an axis this short is read whole, so that tiles need not keep to its scale


Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]


@dataclass(frozen=True)
class Expand(Operation):
    """Each position becomes a block of `scale`: of copies, or of what some channels held."""

    scale: Shape  # one factor for each of the last axes
    source: Literal["copies", "neighbouring channels", "spread channels"]

    is_copy = True

    ignores_tail = True

    @property
    def name(self) -> str:
        return "upsample" if self.source == "copies" else "pixel_shuffle"

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        if (axis := part.axis - len(result) + len(self.scale)) < 0:
            return None if axis == -1 and self.source != "copies" else self.same_part(part, inputs)
        scale = self.scale[axis]
        window = range(part.elements.start // scale, ceil_div(part.elements.stop, scale))
        covered = range(window.start * scale, window.stop * scale)
        return Cut(self, {0: Span(part.axis, window)}, covered, Fraction(1, scale))

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return len(result) > len(self.scale) + (0 if self.source == "copies" else 1)

    def lower(self, site: Site) -> Schedule:
        (x,), y, rank = site.inputs, site.result, len(self.scale)
        *outer, channel = x.strides[:-rank]
        phase = {"copies": 0, "neighbouring channels": 1, "spread channels": y.shape[-rank - 1]}
        phases = [
            phase[self.source] * channel * math.prod(self.scale[a + 1 :]) for a in range(rank)
        ]
        if self.source == "neighbouring channels":
            channel *= math.prod(self.scale)
        shape = (*y.shape[:-rank], *x.shape[-rank:], *self.scale)
        blocks = map(int.__mul__, y.strides[-rank:], self.scale)
        result = (*y.strides[:-rank], *blocks, *y.strides[-rank:])
        return site.copy(shape, (*outer, channel, *x.strides[-rank:], *phases), result)


@dataclass(frozen=True)
class Resample(Operation):
    """Each element is the one at or below its place, on the line to the next, or filtered."""

    axis: int
    places: Places
    is_linear: bool
    filter: Filter | None = None

    is_copy = True

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut:
        if part.axis != self.axis:
            return self.same_part(part, inputs)
        (start, step, denominator), elements = self.places, part.elements
        size, ratio = inputs[0][self.axis], Fraction(step, denominator)
        if size <= _FEW_ELEMENTS:
            places = Places(start + elements.start * step, step, denominator)
            return Cut(replace(self, places=places), {0: None}, elements)
        low, high = ((start + i * step) // denominator for i in (elements[0], elements[-1]))
        reach = self.filter.reach if self.filter else int(self.is_linear)
        behind = max(reach - 1, 0)
        low, high = low - behind, high + reach
        if ratio != (overall := Fraction(size, result[self.axis])):
            # Places that drift against the sizes would give every tile a window of its own.
            low = min(low, math.floor(elements.start * overall) - 1 - behind)
            high, ratio = max(high, math.ceil(elements.stop * overall) + behind), overall
        low, high = (min(max(end, 0), size - 1) for end in (low, high))
        places = Places(start + elements.start * step - low * denominator, step, denominator)
        window = Span(self.axis, range(low, high + 1))
        return Cut(replace(self, places=places), {0: window}, elements, ratio)

    def split_phase(self) -> tuple[Operation, int]:
        return replace(self, places=self.places._replace(start=0)), self.places.start

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        return self.axis > 0

    def lower(self, site: Site) -> Schedule:
        (x,), y, axis = site.inputs, site.result, self.axis
        where, arrays = (
            (y.shape, axis, x.shape[axis], self.places),
            (layout_of(x), layout_of(y), site.dtype),
        )
        if self.filter:
            return filtering.schedule(
                *where, self.filter, *arrays, site.budget, site.threads
            ).bound(x="0")
        return resampling.schedule(*where, self.is_linear, *arrays, site.threads).bound(x="0")


def expand(x: Value, scale: Shape, source: Any = "copies") -> Value:
    *outer, channels = x.shape[: -len(scale)]
    if source != "copies":
        channels, rest = divmod(channels, math.prod(scale))
        if rest:
            raise ValueError(
                f"x of shape {x.shape} needs a multiple of {math.prod(scale)} channels"
            )
    shape = (*outer, channels, *map(int.__mul__, x.shape[-len(scale) :], scale))
    return apply(Expand(scale, source), [x], shape, np.result_type(x.dtype))


def resample(
    x: Value,
    axes: dict[int, tuple[int, Places]],
    is_linear: bool,
    filters: Mapping[int, Filter] | None = None,
) -> Value:
    """Give some axes new sizes, the last first: it is the slow one in a channels-first array."""
    for axis, (size, places) in sorted(axes.items(), reverse=True):
        if min(size, x.shape[axis]) < 1:
            raise ValueError(f"axis {axis} of x, of shape {x.shape}, cannot be resized to {size}")
        shape = replaced(x.shape, axis, size)
        dtype = floating_dtype(x.dtype) if is_linear else x.dtype
        x = apply(Resample(axis, places, is_linear, (filters or {}).get(axis)), [x], shape, dtype)
    return x


def _ratio(scale: Any) -> Fraction:
    """Return the fraction that a float32 was rounded from, so that ties fall as they were meant."""
    simple = Fraction(float(scale)).limit_denominator(10_000)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(float(scale))


def _scaled_sizes(sizes: Sequence[int], scales: Any) -> list[int]:
    """A short axis is scaled in float32, as runtimes do. A long one would lose elements so."""
    if np.shape(scales) != (len(sizes),) or not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"scales must be {len(sizes)} positive numbers, got {scales}")
    exact = [math.floor(_ratio(scale) * size) for scale, size in zip(scales, sizes)]
    return [
        int(np.float32(scale) * np.float32(old)) if max(old, new) < _MOST_ROUNDED else new
        for scale, old, new in zip(scales, sizes, exact)
    ]


def _places(size: int, resized: int, scale: Fraction, coordinates: str, rounding: str) -> Places:
    half, step = Fraction(1, 2), 1 / scale
    start = half * step - half
    if coordinates == "half_pixel_symmetric":
        start += (size - resized * step) / 2
    elif coordinates == "tf_half_pixel_for_nn":
        start += half
    elif coordinates == "align_corners":
        start, step = Fraction(0), Fraction(size - 1, max(resized - 1, 1))
    elif coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and resized == 1):
        start = Fraction(0)
    start += {"round_prefer_floor": -half, "round_prefer_ceil": half}.get(rounding, 0)
    denominator = math.lcm(start.denominator, step.denominator)
    rounds_up = denominator - 1 if rounding in ("ceil", "round_prefer_floor") else 0
    return Places(int(start * denominator) + rounds_up, int(step * denominator), denominator)


@onnx_node("Resize")
def _read_resize(
    x: Computed,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: Literal[0, 1] = 0,
    axes: Any = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
    opset: int,
) -> Any:
    if opset < 11 and mode == "cubic":
        raise ValueError("it is cubic, which needs opset 11")
    if opset < 11:
        return _read_upsample(x, roi, mode="nearest" if mode == "nearest" else "linear")
    before = [x.shape[axis] for axis in read_axes(axes, x.ndim)]
    if after := integers(sizes):
        if scales is not None and scales.size:
            raise ValueError("it has both scales and sizes")
        if len(after) != len(before) or min(after) < 1:
            raise ValueError(f"sizes must be {len(before)} positive numbers, got {after}")
        ratios = [Fraction(new, old) for new, old in zip(after, before, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            ratio = min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)
            ratios = [ratio] * len(ratios)
            after = [math.floor(ratio * size + Fraction(1, 2)) for size in before]
    else:
        after, ratios = _scaled_sizes(before, scales), list(map(_ratio, scales))
    how = coordinate_transformation_mode, nearest_mode if mode == "nearest" else ""
    sides = zip(read_axes(axes, x.ndim), before, after, ratios)
    changed = {
        a: (new, _places(old, new, r, *how)) for a, old, new, r in sides if new != old or r != 1
    }
    filters = {}
    for axis, ratio in zip(read_axes(axes, x.ndim), ratios):
        width = max(float(1 / ratio), 1) if antialias and mode != "nearest" else 1.0
        if mode == "cubic" or width > 1:
            filters[axis] = Filter(mode == "cubic", cubic_coeff_a, width, exclude_outside)
    y = resample(x, changed, True, filters) if filters else _resampled(x, changed, mode == "linear")
    return _rounded_to(y, x.dtype)


@onnx_node("Upsample")
def _read_upsample(
    x: Computed, scales: Any, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Any:
    changed, after = {}, _scaled_sizes(x.shape, scales)
    for axis, (size, resized, scale) in enumerate(zip(x.shape, after, scales)):
        if scale != 1:
            rounding = "ceil" if scale < 1 and mode == "nearest" else ""
            changed[axis] = resized, _places(size, resized, _ratio(scale), "asymmetric", rounding)
    return _rounded_to(_resampled(x, changed, mode != "nearest"), x.dtype)


def _rounded_to(y: Any, dtype: DType) -> Any:
    """An ONNX node keeps its input's integers, whatever it computes between them."""
    if dtype.kind not in "iu" or y.dtype == dtype:
        return y
    limits = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    steps = [Instruction("rint"), Instruction("clip", (1,), *limits)]
    return as_dtype(chain([y], steps, y.dtype), dtype)


def _resampled(x: Any, changed: dict[int, tuple[int, Places]], is_linear: bool) -> Any:
    """Where each element is only repeated, that is one copy for all the axes."""
    scale = [1] * x.ndim
    for axis, (size, (start, step, denominator)) in changed.items():
        scale[axis], rest = divmod(size, x.shape[axis])
        if (
            is_linear
            or rest
            or axis == 0
            or not 0 <= start < step
            or denominator != step * scale[axis]
        ):
            return resample(x, changed, is_linear)
    return expand(x, tuple(scale[min(changed) :])) if changed else x


@onnx_node("DepthToSpace")
def _read_depth_to_space(
    x: Computed, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Any:
    check_rank(x, 4, 4)
    source = "spread channels" if mode == "DCR" else "neighbouring channels"
    return expand(x, (blocksize, blocksize), source)
