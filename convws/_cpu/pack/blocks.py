"""How a block of input is laid out, so that each tap reads it at one fixed offset.

An axis is kept *compact*, as one replica for each stride phase with a halo; *expanded*, as one
replica for each tap; or *unsplit*, as it lies. Under the first two, neighbouring positions meet
neighbouring elements, so that a tile's positions flatten into the columns of a matrix whose row `k`
is the block read from `offsets[k]`. A halo on an inner axis then makes padding lanes, which are
computed and dropped; expanding costs more copying instead. The batch is the second axis, so that
the outermost halo, which is free, can be a spatial one.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from convws._core.geometry import Axis, Layout, Problem, Shape, ceil_div, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.jit.compiler import helper
from convws._cpu.pack.copies import INTERLEAVED_STRIDES, Action, Strides, copy_cycles
from convws._cpu.pack.grid import Split, TaskGrid, TaskTile, fit_extents
from convws._cpu.pack.taps import TapAxis, Taps, first_taps, make_taps, output_phase, phase_dilation
from convws._cpu.pack.window import (
    Replicas,
    Window,
    folded,
    joined_length,
    list_bytes,
    make_window,
    window_axis,
)
from convws._cpu.scratch import spread

Item = TypeVar("Item")

_EXPANSION_LOSS = 0.04  # replicas fill L1, which makes products shallower and this much slower
_BATCHED_POSITIONS = 1024  # a tile gains nothing from more samples, and its copies jump among them


class AxisLayout(NamedTuple):
    """One axis's replicas, and each tap's (replica, shift) in the manner of `TapAxis`."""

    replicas: Replicas
    starts: Sequence[tuple[int, int]] = ((0, 0),)
    step: tuple[int, int] = (1, 0)

    def elements(self, extent: int) -> int:
        return self.replicas.elements(extent)


@functools.lru_cache(maxsize=64)  # every candidate asks again
def compact(axis: Axis, transposed: bool) -> AxisLayout:
    jump, phases = phase_dilation(axis), range(axis.phases)
    if transposed:
        far = lag(axis, axis.kernel - 1)
        starts = [(0, far - lag(axis, tap)) for tap in phases]
        return AxisLayout(Replicas(1, (-far,), far - lag(axis, 0)), starts, (0, -jump))
    origins = range(-axis.before, axis.phases * axis.dilation - axis.before, axis.dilation)
    halo = (axis.kernel - 1) // axis.period * jump
    return AxisLayout(Replicas(axis.stride, origins, halo), [(tap, 0) for tap in phases], (0, jump))


@functools.lru_cache(maxsize=64)
def expanded(axis: Axis, transposed: bool) -> AxisLayout:
    if not transposed:
        origins = range(-axis.before, axis.span - axis.before, axis.dilation)
        return AxisLayout(Replicas(axis.stride, origins))
    (_, (origin,), halo, _), starts, (_, jump) = compact(axis, transposed)
    if halo < axis.kernel:  # taps of different phases share replicas
        replicas = Replicas(1, range(origin, origin + halo + 1))
        return AxisLayout(replicas, [(shift, 0) for _, shift in starts], (jump, 0))
    return AxisLayout(Replicas(1, tuple(-lag(axis, tap) for tap in range(axis.kernel))))


def unsplit(axis: Axis, transposed: bool) -> AxisLayout:
    if transposed:
        return compact(axis, transposed)
    replicas = Replicas(1, (-axis.before,), axis.span - 1, spacing=axis.stride)
    return AxisLayout(replicas, step=(0, axis.dilation))


def lag(axis: Axis, tap: int) -> int:
    """In a transposed convolution, position `j` meets input element `j - lag` through this tap."""
    return (tap * axis.dilation - axis.before) // axis.stride


def in_tile_order(batch: Item, spatial: Sequence[Item]) -> tuple[Item, ...]:
    return (spatial[0], batch, *spatial[1:]) if len(spatial) > 1 else (batch, *spatial)


def tile_strides(array: Layout) -> Shape:
    return in_tile_order(array.strides[0], array.strides[2:])


def is_channels_last(array: Layout) -> bool:
    return array.strides[1] == array.dtype.itemsize != array.strides[-1]


def has_native_pixels(problem: Problem, array: Layout) -> bool:
    """Whether a microkernel can take its channels as vectors, where they lie."""
    return array.dtype == problem.dtype and array.strides[1] == problem.dtype.itemsize


def flatten_pointwise(problem: Problem) -> Problem:
    """Merge trailing axes that no tap spans, where memory allows: longer rows move faster."""
    while len(problem.geometry.axes) > 1 and not problem.fold:
        *outer, first, second = problem.geometry.axes
        arrays = problem.x, problem.y
        is_joined = all(a.strides[-2] == a.strides[-1] * second.size for a in arrays)
        if not (first.is_pointwise and second.is_pointwise and is_joined):
            break
        size = first.size * second.size
        x, w, y = (
            Layout(dtype, (*strides[:-2], strides[-1]))
            for dtype, strides in (problem.x, problem.w, problem.y)
        )
        geometry = problem.geometry._replace(axes=(*outer, Axis(size, size)))
        problem = problem._replace(geometry=geometry, x=x, w=w, y=y)
    return problem


def worst_case(problem: Problem) -> Problem:
    """Return the same kernel over so many channels and elements that they limit no block."""
    count = 2**20 * math.factorial(8)  # blocks of any usual size cut it evenly
    axes = tuple(
        axis._replace(size=axis.size + (count - axis.output) * axis.stride, output=count)
        for axis in problem.geometry.axes
    )
    geometry = problem.geometry._replace(
        batch=1, in_channels=count, out_channels=count, groups=1, axes=axes
    )
    any_array = Layout.contiguous(problem.dtype, (1,) * (len(axes) + 2))
    w = problem.w._replace(strides=any_array.strides)
    return Problem(geometry, problem.dtype, any_array, w, any_array, fold=problem.fold)


@helper
def count_columns(packed: Window, tile: TaskTile) -> int:
    """Count from the tile's first position to its last, padding lanes included."""
    last = 0
    for axis in range(len(packed.axes)):
        last += (tile.extents[axis] - 1) * packed.axes[axis].pitch
    return last // packed.axes[len(packed.axes) - 1].pitch + 1


class Positions:
    """The grid of positions of a problem, and the ways to lay out each of its axes."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        geometry = problem.geometry
        self.transposed = transposed = geometry.transposed
        self.axes = in_tile_order(Axis(geometry.batch, geometry.batch), geometry.axes)
        self.sizes = tuple(ceil_div(a.output, a.stride if transposed else 1) for a in self.axes)
        self.phases = math.prod(axis.phases for axis in self.axes) if transposed else 1
        self.compact = [compact(axis, transposed) for axis in self.axes]
        self.expanded = [expanded(axis, transposed) for axis in self.axes]
        self.batch_axis = min(1, len(geometry.axes) - 1)
        self.outputs = [
            Replicas(axis.stride, tuple(output_phase(axis, tap) for tap in first_taps(axis, True)))
            if transposed
            else Replicas()
            for axis in self.axes
        ]

    def meets_padding(self, a: int) -> bool:
        axis, replicas = self.axes[a], unsplit(self.axes[a], self.transposed).replicas
        first = replicas.origins[0]
        return first < 0 or first + replicas.length(self.sizes[a]) > axis.size

    def tile_of(
        self, positions: int, long_row: int, limits: Sequence[int] = (), room: int = 1
    ) -> Shape:
        """Return extents of at most `positions`, which leave few samples over for a last tile.

        The spatial extents leave `room` for so many samples, and no extent exceeds its `limits`.
        """
        sizes = list(map(min, self.sizes, limits or self.sizes))
        halos = [axis.replicas.halo for axis in self.compact]
        most_samples, _ = sizes.pop(self.batch_axis), halos.pop(self.batch_axis)
        batch = self.sizes[self.batch_axis]
        room = min(room, positions)
        extents = fit_extents(sizes, halos, positions // room, long_row if room == 1 else 1)
        most = min(most_samples, max(1, min(positions, _BATCHED_POSITIONS) // math.prod(extents)))
        samples = min(range(most, max(most // 2, most - 16), -1), key=lambda n: round_up(batch, n))
        return in_tile_order(samples, extents)

    def part_of_a_row(self, positions: int) -> Shape:
        return (*(1 for _ in self.sizes[1:]), min(self.sizes[-1], positions))

    def smallest(self, extents: Shape) -> list[AxisLayout]:
        return [
            first if first.elements(extent) <= second.elements(extent) else second
            for first, second, extent in zip(self.compact, self.expanded, extents, strict=True)
        ]

    def fastest(self, extents: Shape, product_cycles: float) -> list[AxisLayout]:
        """Expand the axes whose padding lanes cost more than replicas.

        Each position of each input channel takes `product_cycles`.
        """
        axes, size = self.smallest(extents), self.problem.dtype.itemsize
        step, row = axes[-1].replicas.step, extents[-1]
        element_cycles = self.load_cycles(step, row, 16) / (16 * row)
        for a in reversed(range(len(extents))):
            if max(extents[:a], default=1) > 1:
                elements = math.prod(map(AxisLayout.elements, axes, extents))
                growth = self.expanded[a].elements(extents[a]) / axes[a].elements(extents[a]) - 1
                copying = growth * elements / math.prod(extents) * element_cycles
                saving = (axes[a].replicas.halo / extents[a] - _EXPANSION_LOSS) * product_cycles
                fits_cache = (1 + growth) * elements * size <= machine.current.l2_bytes / 2
                if copying < saving and fits_cache:
                    axes[a] = self.expanded[a]
        return axes

    def load_cycles(self, step: int, length: int, channels: int, is_pixels: bool = False) -> float:
        x = self.problem.x
        strides = Strides(x.dtype, x.strides[1], x.strides[-1] * step)
        return copy_cycles(strides, self.problem.dtype, is_pixels, channels, length)

    def store_cycles(self, extents: Shape, channels: int, is_pixels: bool = False) -> float:
        """Estimate copying all phases of a tile to the output."""
        y, step = self.problem.y, self.outputs[-1].step
        if step in INTERLEAVED_STRIDES and not is_pixels and y.strides[-1] == y.dtype.itemsize:
            step = 1  # the phases are interleaved in registers
        strides = Strides(y.dtype, y.strides[1], y.strides[-1] * step)
        runs = self.phases * math.prod(extents[:-1])
        return runs * copy_cycles(strides, self.problem.dtype, is_pixels, channels, extents[-1])

    def pixel_window(
        self, action: Action, extents: Shape, pixel_bytes: int, is_cropped: bool = False
    ) -> Window:
        """Return a window on a block that holds a tile of the output in channels-last order.

        The samples are outermost there, as in the array, so that short rows join. If it
        `is_cropped`, the tiles are those of a transposed layer's output before its padding is cut.
        """
        problem = self.problem
        dense = [
            Replicas(1, (-axis.before if is_cropped else 0,), phases.step - 1, phases.step)
            for axis, phases in zip(self.axes, self.outputs)
        ]
        lengths = list(map(Replicas.length, dense, extents))
        sample, *spatial = dense_pitches([lengths.pop(self.batch_axis), *lengths], pixel_bytes)
        pitches = in_tile_order(sample, spatial)
        axes = [
            window_axis(Axis(axis.output, axis.output), stride, replicas, pitch)
            for axis, stride, replicas, pitch in zip(
                self.axes, tile_strides(problem.y), dense, pitches
            )
        ]
        return make_window(
            action,
            problem.y,
            problem.dtype,
            axes,
            extents,
            problem.dtype.itemsize,
            is_pixels=True,
            epilogue=problem.epilogue,
            joins_rows=True,
        )

    def pixel_cycles(self, extents: Shape, channels: int) -> float:
        """Estimate a copy through `pixel_window`."""
        y = self.problem.y
        lengths = [min(n * a.step, b.output) for n, a, b in zip(extents, self.outputs, self.axes)]
        samples, length = lengths.pop(self.batch_axis), joined_length(lengths, y.strides[2:])
        strides = Strides(y.dtype, y.strides[1], y.strides[-1])
        runs = samples * math.prod(lengths) // length
        return runs * copy_cycles(strides, self.problem.dtype, True, channels, length)


class BlockLayout:
    """The layout of one channel's block, `[replicas of each axis][elements of each axis]`.

    With `pixel_bytes`, each element is instead a pixel of several channels. Each replica is
    followed by `slack` bytes.
    """

    def __init__(
        self,
        positions: Positions,
        extents: Shape,
        axes: Sequence[AxisLayout],
        *,
        slack: int = 0,
        pixel_bytes: int | None = None,
    ) -> None:
        self.positions, self.extents, self.axes = positions, extents, axes
        # A sample's tiles follow one another, so that threads never write beside each other.
        self.grid = TaskGrid(positions.sizes, extents, positions.batch_axis)
        self.is_pixels = pixel_bytes is not None
        size = pixel_bytes or positions.problem.dtype.itemsize
        lengths = [axis.replicas.length(extent) for axis, extent in zip(axes, extents, strict=True)]
        self._row = lengths[-1]
        lengths[-1] -= (shared := self._shared_padding())
        self.pitches = dense_pitches(lengths, size)
        self.columns = 1 + sum((e - 1) * p for e, p in zip(extents, self.pitches)) // size
        plane = spread((math.prod(lengths) + shared) * size + slack)
        counts = [len(axis.replicas.origins) for axis in axes]
        self.replica_pitches = dense_pitches(counts, plane)
        self.nbytes = spread(math.prod(counts) * plane)

    def _shared_padding(self) -> int:
        """Return how many of the zeros that end one whole row may also begin the next."""
        positions, last = self.positions, self.axes[-1].replicas
        is_whole = self.extents[-1] == positions.sizes[-1] and last.step == len(last.origins) == 1
        if not is_whole or positions.axes[-1].mode != "zeros":
            return 0
        after = last.origins[0] + self._row - positions.axes[-1].size
        return max(0, min(-last.origins[0], after, last.halo))

    def split_channels(self, size: int, block: int) -> Split:
        """Cut y's channels, or its panels, so that tasks come in the order of memory.

        Threads then share few planes of y. But x is read again for each block, so it must be near.
        """
        problem, batch_axis = self.positions.problem, self.positions.batch_axis
        geometry, samples = problem.geometry, self.extents[batch_axis]
        elements = samples * geometry.group_inputs * math.prod(axis.size for axis in geometry.axes)
        is_near = elements * problem.x.dtype.itemsize <= machine.current.l2_bytes
        if not is_near or is_channels_last(problem.x) or is_channels_last(problem.y):
            return Split(size, block)
        return Split(size, block, repeats=self.grid.tiles // ceil_div(geometry.batch, samples))

    def input_window(self) -> Window:
        problem, dtype = self.positions.problem, self.positions.problem.dtype
        sides = zip(
            self.positions.axes,
            tile_strides(problem.x),
            self.axes,
            self.pitches,
            self.replica_pitches,
            strict=True,
        )
        axes = [
            window_axis(axis, stride, layout.replicas, *pitches)
            for axis, stride, layout, *pitches in sides
        ]
        pitch = dtype.itemsize if self.is_pixels else self.nbytes
        return make_window(
            Action.LOAD, problem.x, dtype, axes, self.extents, pitch, is_pixels=self.is_pixels
        )

    def output_window(self, action: Action, phase_pitch: int) -> Window:
        """Return a window on a block `[channel][phase][position]`, or with the channel last.

        That block has the same padding lanes as this one.
        """
        positions, problem = self.positions, self.positions.problem
        outputs, y, dtype = positions.outputs, problem.y, problem.dtype
        phase_pitches = dense_pitches([len(phases.origins) for phases in outputs], phase_pitch)
        sides = zip(
            positions.axes, tile_strides(y), outputs, self.pitches, phase_pitches, strict=True
        )
        axes = [
            window_axis(Axis(axis.output, axis.output), stride, phases, pitch, apart)
            for axis, stride, phases, pitch, apart in sides
        ]
        if fold := problem.fold:
            starts = in_tile_order(0, fold.starts)
            sizes = in_tile_order(problem.geometry.batch, fold.sizes)
            action = Action.ADD
            axes = list(map(folded, axes, in_tile_order("zeros", fold.modes), starts, sizes))
        is_pixels, epilogue = self.is_pixels, problem.epilogue
        pitch = dtype.itemsize if is_pixels else spread(positions.phases * phase_pitch)
        return make_window(
            action,
            y,
            dtype,
            axes,
            self.extents,
            pitch,
            is_pixels=is_pixels,
            epilogue=epilogue,
            joins_rows=not is_pixels,
        )

    def list_bytes(self) -> int:
        """Return the bytes of both windows' copy lists, without the cost of making them."""
        last = self.positions.axes[-1]
        padding = 0 if last.mode == "zeros" else max(0, last.before) + max(0, last.after)
        _, source = list_bytes([axis.replicas for axis in self.axes], self.extents, padding)
        folded_elements = last.output if self.positions.problem.fold else 0
        _, result = list_bytes(self.positions.outputs, self.extents, folded_elements)
        return source + result

    def taps(self) -> Taps:
        size = self.positions.problem.dtype.itemsize
        pitch = size if self.is_pixels else self.nbytes
        return _taps(self.positions, self.axes, self.pitches, self.replica_pitches, pitch)

    def split_share(self) -> float:
        """Return the share of vectors that straddle two cache lines, as a tap reads them."""
        shifts = (axis.replicas.halo * pitch for axis, pitch in zip(self.axes, self.pitches))
        is_misaligned = any(shift % ALIGNMENT for shift in shifts)
        return machine.current.vector_bytes / ALIGNMENT if is_misaligned else 0

    def strip_bytes(self, columns: int) -> int:
        """Return the cache lines of one channel that `columns` read, in an average phase."""
        positions, last = self.positions, self.axes[-1].replicas
        geometry, size = positions.problem.geometry, positions.problem.dtype.itemsize
        taps = ceil_div(geometry.taps, positions.phases)
        apart = taps * (columns * size + (ALIGNMENT if self.split_share() else 0))
        rows = ceil_div(geometry.taps, geometry.axes[-1].kernel) * len(last.origins)
        return min(apart, rows * ((columns + last.halo) * size + ALIGNMENT), self.nbytes)

    def load_cycles(self, channels: int) -> float:
        runs = math.prod(map(AxisLayout.elements, self.axes, self.extents)) / self._row
        step = self.axes[-1].replicas.step
        return runs * self.positions.load_cycles(step, self._row, channels, self.is_pixels)


def taps_in_place(positions: Positions) -> Taps:
    """Return the taps in the input itself, from the corner that `corner_inside` gives."""
    x, axes = positions.problem.x, [unsplit(a, positions.transposed) for a in positions.axes]
    shifted = [
        axis._replace(starts=[(0, shift + axis.replicas.origins[0]) for _, shift in axis.starts])
        for axis in axes
    ]
    return _taps(positions, shifted, tile_strides(x), [0] * len(axes), x.strides[1])


def _taps(
    positions: Positions,
    layouts: Sequence[AxisLayout],
    pitches: Shape,
    replica_pitches: Sequence[int],
    channel_pitch: int,
) -> Taps:
    axes = []
    for axis, layout, pitch, replica_pitch in zip(
        positions.axes, layouts, pitches, replica_pitches, strict=True
    ):
        *starts, step = (r * replica_pitch + s * pitch for r, s in (*layout.starts, layout.step))
        firsts = first_taps(axis, positions.transposed)
        axes.append(TapAxis(axis.kernel, firsts, tuple(starts), step))
    del axes[positions.batch_axis]
    return make_taps(axes, channel_pitch)


def dense_pitches(counts: Sequence[int], innermost: int) -> Shape:
    pitches = [innermost]
    for count in reversed(counts[1:]):
        pitches.append(pitches[-1] * count)
    return tuple(reversed(pitches))
