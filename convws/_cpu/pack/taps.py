"""The taps of a kernel, phase by phase, as a table of byte offsets.

A transposed convolution is one stride-1 convolution for each stride phase of its output, each with
taps of its own; a convolution has a single phase that holds them all.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from convws._core.geometry import Axis
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.structs import Table


class TapAxis(NamedTuple):
    """Tap `t` lies at `starts[t % len(starts)] + t // len(starts) * step`."""

    kernel: int
    first_taps: Sequence[int]  # of each phase, whose taps are `len(first_taps)` apart
    starts: Sequence[int]
    step: int


class Taps(NamedTuple):
    axes: Sequence[TapAxis]
    channel_pitch: int
    per_phase: Sequence[int]  # the last axis's phase varies fastest


def output_phase(axis: Axis, tap: int) -> int:
    """The remainder, by the stride, of the fine cells that `tap` meets."""
    return (tap * axis.dilation - axis.before) % axis.stride


def first_taps(axis: Axis, transposed: bool) -> tuple[int, ...]:
    if not transposed:
        return (0,)
    return tuple(sorted(range(axis.phases), key=lambda tap: output_phase(axis, tap)))


def make_taps(axes: Sequence[TapAxis], channel_pitch: int) -> Taps:
    counts = ([len(range(t, a.kernel, len(a.first_taps))) for t in a.first_taps] for a in axes)
    return Taps(tuple(axes), channel_pitch, tuple(map(math.prod, product(*counts))))


@helper
def _tap_offset(axis: TapAxis, tap: int) -> int:
    turn, place = divmod(tap, len(axis.starts))
    return axis.starts[place] + turn * axis.step


@helper
def list_taps(taps: Taps, channels: int, table: Table) -> None:
    """Fill `table[phase][channel][tap of that phase]`."""
    start = 0
    for phase in range(len(taps.per_phase)):
        table[start], count = 0, 1
        for a in range(len(taps.axes) - 1, -1, -1):
            axis = taps.axes[a]
            every = len(axis.first_taps)
            phase, place = divmod(phase, every)
            first = axis.first_taps[place]
            repeats = (axis.kernel - first + every - 1) // every
            for repeat in range(repeats - 1, -1, -1):  # backwards: repeat 0 overwrites its source
                offset = _tap_offset(axis, first + repeat * every)
                for i in range(start, start + count):
                    table[i + repeat * count] = table[i] + offset
            count *= repeats
        for channel in range(1, channels):
            for i in range(start, start + count):
                table[i + channel * count] = table[i] + channel * taps.channel_pitch
        start += channels * count
