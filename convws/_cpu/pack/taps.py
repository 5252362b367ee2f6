"""The taps of a kernel, phase by phase, as a table of byte offsets.

A transposed convolution is one stride-1 convolution for each stride phase of its output, each with
taps of its own; a convolution has a single phase that holds them all.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from convws._core.geometry import Axis, Geometry
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.structs import opaque, table_at
from convws._cpu.pack.grid import blocks


class TapAxis(NamedTuple):
    """Tap `t` lies at `starts[t % len(starts)] + t // len(starts) * step`."""

    kernel: int
    first_taps: Sequence[int]  # each phase's first tap; its others are `len(first_taps)` apart
    starts: Sequence[int]
    step: int


class Taps(NamedTuple):
    axes: Sequence[TapAxis]
    channel_pitch: int
    per_phase: Sequence[int]  # the taps in each phase; the last axis's phase varies fastest


def output_phase(axis: Axis, tap: int) -> int:
    """Return the remainder, by the stride, of the fine elements that `tap` meets."""
    return (tap * axis.dilation - axis.before) % axis.stride


def phase_dilation(axis: Axis) -> int:
    """Return how far apart the taps of one stride phase lie, in elements of that phase."""
    return axis.dilation * axis.period // axis.stride


def first_taps(axis: Axis, transposed: bool) -> tuple[int, ...]:
    if not transposed:
        return (0,)
    return tuple(sorted(range(axis.phases), key=lambda tap: output_phase(axis, tap)))


def make_taps(axes: Sequence[TapAxis], channel_pitch: int) -> Taps:
    counts = ([len(range(t, a.kernel, len(a.first_taps))) for t in a.first_taps] for a in axes)
    return Taps(tuple(axes), channel_pitch, tuple(map(math.prod, product(*counts))))


def weight_taps(geometry: Geometry, channel_pitch: int, pitches: Sequence[int]) -> Taps:
    """Return the taps of weights that have these pitches on their kernel's axes."""
    axes = [
        TapAxis(axis.kernel, first_taps(axis, geometry.transposed), (0,), pitch)
        for axis, pitch in zip(geometry.axes, pitches, strict=True)
    ]
    return make_taps(axes, channel_pitch)


@helper
def list_taps(taps: Taps, channels: int, address: int, width: int) -> None:
    """Fill one column of a table `[phase][channel][tap of that phase][width]`."""
    table, start = table_at(address), 0
    for phase in range(len(taps.per_phase)):
        table[start], size = 0, width
        for a in range(len(taps.axes) - 1, -1, -1):
            axis = taps.axes[a]
            every = len(axis.first_taps)
            phase, place = divmod(phase, every)
            first = axis.first_taps[place]
            repeats = blocks(axis.kernel - first, every)
            for repeat in range(repeats - 1, -1, -1):  # backwards: repeat 0 overwrites its source
                turn, place = divmod(first + repeat * every, len(axis.starts))
                for i in range(start, start + size, width):
                    table[i + repeat * size] = table[i] + axis.starts[place] + turn * axis.step
            size *= repeats
        stop = start + channels * size
        for i in range(start, start + size, width):  # a tap at a time, so that no load waits
            offset = table[i]
            while i < stop:
                table[i], offset, i = offset, offset + taps.channel_pitch, opaque(i + size)
        start = stop


@helper
def list_tap_steps(a: Taps, b: Taps, channels: int, address: int) -> None:
    """Fill a microkernel's table of steps, for operands A and B whose taps lie so."""
    list_taps(a, channels, address, 2)
    list_taps(b, channels, address + 8, 2)
