"""Filtering at a rational rate, as strided convolutions whose output channels are the phases.

    y[m] = sum of x[i] * h[offset + m * down - i * up]

After a period of `up` outputs the same taps come again, `down` samples further on. Neighbouring
phases read nearly the same samples, so a group of them shares one kernel, with zeros at its ends.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convws._api.functional import conv
from convws._core.arrays import Array
from convws._core.geometry import ceil_div
from convws._core.plan import MIB
from convws._core.regions import slices, tiles_of, whole
from convws._tiler.loop import like_a_kernel
from convws.compat._scipy.parts import is_finite

Reader = Callable[[tuple[slice, ...], int, Array], None]  # fills a window of some lines, from here

_GROUPS = (64, 32, 16, 8, 4, 2, 1)
_MOST_ZEROS = 2  # in a group's kernel, for each tap
_BLOCK_SHARE = 1 / 2  # of the budget, for a window and its outputs
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 32 * 1024, 8 * MIB


class Rate(NamedTuple):
    up: int
    down: int
    offset: int


class _Group(NamedTuple):
    phases: slice
    first: int  # the earliest sample that it reads in the first period
    w: Array


def _groups(h: Array, rate: Rate, phases: int, size: int) -> list[_Group]:
    groups, taps = [], ceil_div(len(h), rate.up)
    for start in range(0, phases, size):
        times = rate.offset + np.arange(start, min(start + size, phases)) * rate.down
        samples = np.arange(times[0] // rate.up - taps + 1, times[-1] // rate.up + 1)
        places = times[:, None, None] - samples * rate.up
        w = np.where((places >= 0) & (places < len(h)), h.take(places, mode="clip"), 0)
        groups.append(_Group(slice(start, start + len(times)), int(samples[0]), w))
    return groups


def resample(h: Array, rate: Rate, read: Reader, y: Array, workspace_mb: float) -> None:
    """Fill `y`, whose last axis is time. `h` has its dtype, or that of its real part."""
    if not y.size:
        return
    common, taps, length = math.gcd(rate.up, rate.down), ceil_div(len(h), rate.up), y.shape[-1]
    phases, stride = min(rate.up // common, length), rate.down // common
    size = next(n for n in _GROUPS if (n - 1) * rate.down <= _MOST_ZEROS * taps * rate.up)
    groups = functools.cache(functools.partial(_groups, h, rate, phases))
    first = rate.offset // rate.up - taps + 1
    reach = (rate.offset + (phases - 1) * rate.down) // rate.up + 1 - first

    nbytes = min(max(workspace_mb * MIB * _BLOCK_SHARE, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
    room, total = int(nbytes) // y.itemsize, ceil_div(length, phases)
    periods = min(max((room - reach) // (stride + phases), 1), total)
    width, extents = (periods - 1) * stride + reach, [periods * phases]
    lines = max(room // (width + periods * phases), 1)
    for n in reversed(y.shape[:-1]):
        extents.insert(0, min(n, lines))
        lines = max(lines // n, 1)
    lines = math.prod(extents[:-1])
    windows = np.empty((lines, 1, width), y.dtype)
    results = np.empty((lines, periods, phases), y.dtype)
    settings = {"stride": stride, "workspace_mb": workspace_mb * (1 - _BLOCK_SHARE)}

    for tile in tiles_of(whole(y.shape), extents):
        outer, outputs = tuple(map(len, tile[:-1])), tile[-1]
        span = (ceil_div(len(outputs), phases) - 1) * stride
        x = windows[: math.prod(outer), :, : span + reach]
        block = results[: len(x), : span // stride + 1]
        with like_a_kernel():
            start = outputs.start // phases * stride + first
            read(slices(tile[:-1]), start, x.reshape(*outer, -1))
        # A NaN would reach other outputs than its own through a group's zeros.
        for own, earliest, w in groups(size if min(size, phases) == 1 or is_finite(x) else 1):
            part = x[..., earliest - first : earliest - first + span + w.shape[-1]]
            conv(part, w, out=block[..., own].swapaxes(1, 2), **settings)  # type: ignore[arg-type]
        y[slices(tile)] = block.reshape(*outer, -1)[..., : len(outputs)]
