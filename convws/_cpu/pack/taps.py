"""The taps of a kernel, phase by phase, as a table of byte offsets.

A transposed convolution is one stride-1 convolution for each stride phase of its output, each with
taps of its own; a convolution has a single phase that holds them all.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from convws._core.geometry import Axis, Geometry
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import Vector, load, store
from convws._cpu.jit.structs import local_table, opaque, table_address, table_at
from convws._cpu.micro.gemm import STEP_BYTES
from convws._cpu.pack.grid import MAX_AXES, TaskTile, blocks

_STEP = Vector(np.dtype(np.int64), 2)


class TapAxis(NamedTuple):
    """Tap `t` lies at `starts[t % len(starts)] + t // len(starts) * step`."""

    kernel: int
    first_taps: Sequence[int]  # each phase's first tap; its others are `len(first_taps)` apart
    starts: Sequence[int]
    step: int

    def offset(self, tap: int) -> int:
        turn, place = divmod(tap, len(self.starts))
        return self.starts[place] + turn * self.step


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
def _list_channel(taps: Taps, part: TaskTile, address: int, width: int) -> int:
    """Fill one column of a table `[tap][width]`, and return the number of taps."""
    table, size = table_at(address), width
    table[0] = 0
    for a in range(len(taps.axes) - 1, -1, -1):
        axis = taps.axes[a]
        for repeat in range(part.extents[a] - 1, -1, -1):  # repeat 0 overwrites its source
            turn, place = part.starts[a] + repeat * len(axis.first_taps), 0
            if len(axis.starts) > 1:  # a division takes longer than all the rest
                turn, place = divmod(turn, len(axis.starts))
            i, offset = 0, axis.starts[place] + turn * axis.step
            while i < size:
                table[i + repeat * size], i = table[i] + offset, opaque(i + width)
        size *= part.extents[a]
    return size // width


@helper
def _find_phase(taps: Taps, phase: int, part: TaskTile) -> None:
    for a in range(len(taps.axes) - 1, -1, -1):
        firsts = taps.axes[a].first_taps
        phase, place = divmod(phase, len(firsts))
        part.starts[a] = firsts[place]
        part.extents[a] = blocks(taps.axes[a].kernel - firsts[place], len(firsts))


@helper
def list_taps(taps: Taps, channels: int, address: int) -> None:
    """Fill a table `[channel][tap]`, for a convolution."""
    part, table = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES)), table_at(address)
    _find_phase(taps, 0, part)
    count = _list_channel(taps, part, address, 1)
    for tap in range(count):  # a tap at a time, so that no load waits
        at, offset = tap, table[tap]
        while at < channels * count:
            table[at], offset, at = offset, offset + taps.channel_pitch, opaque(at + count)


@helper
def list_steps(a: Taps, b: Taps, part: TaskTile, channels: int, address: int) -> int:
    """Fill a microkernel's table of steps `[channel][tap]`, for operands whose taps lie so.

    `part` has each axis's first tap, and how many of that phase are wanted. Return the table's end.
    """
    _list_channel(a, part, address, 2)
    nbytes, pitches = STEP_BYTES * _list_channel(b, part, address + 8, 2), local_table(2)
    pitches[0], pitches[1] = a.channel_pitch, b.channel_pitch
    advance, stop = load(_STEP, table_address(pitches)), address + channels * nbytes
    for at in range(address, address + nbytes, STEP_BYTES):
        step = load(_STEP, at)
        while at < stop:
            store(at, step)
            step, at = step + advance, opaque(at + nbytes)
    return stop


@helper
def list_tap_steps(a: Taps, b: Taps, channels: int, address: int) -> None:
    """Fill such a table for each whole phase in turn."""
    part = TaskTile(local_table(MAX_AXES), local_table(MAX_AXES))
    for phase in range(len(a.per_phase)):
        _find_phase(a, phase, part)
        address = list_steps(a, b, part, channels, address)
