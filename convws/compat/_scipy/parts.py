"""Taking a kernel in parts, where the whole is too large, too inexact or not finite."""

import math

import numpy as np

from convws._api import dispatch
from convws._args.call import Context
from convws._args.dtypes import real_dtype
from convws._core.arrays import Array, real_parts
from convws._core.geometry import Shape
from convws._core.plan import MIB
from convws._core.regions import Region, overlap, shape_of, shifted, slices, tiles_of, whole
from convws._memory import WorkspaceError
from convws._tiler.sizing import largest_tile
from convws.compat._scipy.sliding import Method, exact_taps, prepare, slide

_MANY_TAPS = 2048  # with more, a block that is summed directly takes longer than SciPy's FFT
_FEW_TAPS = 512  # smaller parts are not worth their passes over the output
_LEAST_TILE_BYTES = 64 * 1024


def convolve_finite(
    image: Array,
    kernel: Array,
    region: Region,
    how: Method,
    conjugates: tuple[bool, bool] = (False, False),
) -> Array:
    """Return `region` of the full convolution.

    Nothing lies beyond the image, not even zeros that a NaN in the kernel would spoil.
    """
    if how.dtype.kind not in "fc":  # rounding the result removes every error
        how = how._replace(precision="fast")
    elif kernel.size > _MANY_TAPS and how.precision == "high":
        how = how._replace(precision="local")
    # To spare copying the larger operand, the other and the result are conjugated in its place.
    out = _in_parts(image, kernel, region, how._replace(conjugates=any(conjugates)))
    return np.conjugate(out, out=out) if conjugates[0] else out


def _in_parts(image: Array, kernel: Array, region: Region, how: Method) -> Array:
    out, most = np.empty(shape_of(region), how.dtype), exact_taps(image, kernel, how.dtype)
    in_floats = most >= min(kernel.size, _MANY_TAPS)
    taps, how = prepare(kernel, out.size, how, in_floats)
    most = most if in_floats else math.inf

    # An infinite tap first stands in as its sign: a zero would turn the image's infinities to NaN.
    finite = taps if is_finite(taps) else np.nan_to_num(taps, posinf=1, neginf=-1)
    if (shape := _part_shape(finite, most, how)) == finite.shape:
        slide(image, finite, region, out, how)
    else:
        _sum_parts(image, finite, shape, region, out, how)
    if finite is not taps:
        rest = taps - finite
        for tap in np.argwhere(rest).tolist():
            _add_part(image, rest, tuple(range(i, i + 1) for i in tap), region, out, how)
    return out


def is_finite(array: Array) -> bool:
    """Whether all values are finite. Unlike `np.isfinite`, this makes no array of the same size."""
    return all(math.isfinite(end) for part in real_parts(array) for end in (part.min(), part.max()))


def _part_shape(taps: Array, most: float, how: Method) -> Shape:
    """Return a shape of at most `most` taps, whose direct sum fits beside a tile of sums."""
    if taps.size <= _MANY_TAPS:
        return taps.shape
    dtype = real_dtype(how.float_dtype if how.dtype.kind in "fc" else taps.dtype)
    share = 1 / 4 if how.dtype.kind == "c" else 1  # complex numbers need blocks of their own too

    def fits(shape: Shape, share: float) -> bool:
        if math.prod(shape) > most or not how.is_direct:  # the FFT cuts a kernel by itself
            return math.prod(shape) <= most
        budget, w = how.workspace_mb * share, (1, 1, *(size for size in shape if size > 1))
        settings = how._replace(workspace_mb=budget).settings(0, dtype, "implicit")
        try:
            return not dispatch.explain(settings, {"x": w, "w": w}, None, Context()).enlarged
        except WorkspaceError:
            return False

    if fits(taps.shape, share):
        return taps.shape
    return largest_tile(taps.shape, lambda s: math.prod(s) <= _FEW_TAPS or fits(s, share / 2))


def _sum_parts(
    image: Array, taps: Array, shape: Shape, region: Region, out: Array, how: Method
) -> None:
    """Fill `out` from parts of this shape. A result narrower than its sums is rounded only once."""
    if how.dtype.kind not in "fc" or how.float_dtype == out.dtype:
        out[...] = 0
        for part in tiles_of(whole(taps.shape), shape):
            _add_part(image, taps, part, region, out, how)
        return
    sums, rest = _take_tile(region, how._replace(dtype=how.float_dtype))
    for tile in tiles_of(region, sums.shape):
        here = sums[slices(shifted(tile, tile))]
        _sum_parts(image, taps, shape, tile, here, rest)
        with np.errstate(all="ignore"):
            out[slices(shifted(tile, region))] = here


def _take_tile(region: Region, how: Method) -> tuple[Array, Method]:
    """Return scratch for a tile of `region`, and the method with the budget that is left."""
    most = max(how.workspace_mb * MIB / 4, _LEAST_TILE_BYTES) / how.dtype.itemsize
    shape = largest_tile(shape_of(region), lambda shape: math.prod(shape) <= most)
    return np.empty(shape, how.dtype), how._replace(workspace_mb=how.workspace_mb * 3 / 4)


def _add_part(
    image: Array, taps: Array, part: Region, region: Region, out: Array, how: Method
) -> None:
    """Add the products of some taps to the outputs that they reach, a tile at a time."""
    reach = tuple(range(p.start, p.stop + n - 1) for p, n in zip(part, image.shape))
    reach = overlap(reach, region)
    if not all(reach):
        return
    scratch, how = _take_tile(reach, how)
    for tile in tiles_of(reach, scratch.shape):
        sums = scratch[slices(shifted(tile, tile))]
        slide(image, taps[slices(part)], shifted(tile, part), sums, how)
        with np.errstate(all="ignore"):
            out[slices(shifted(tile, region))] += sums
