"""How a block of input is staged so that each tap reads it at one fixed offset.

Positions of a box are flattened, and row `k` of the column matrix is the staged block read from
`offsets[k]`. An axis is kept either *compact*, as one copy for each stride phase with a halo, or
*expanded*, as one copy for each tap. A halo on an inner axis makes junk columns, which are computed
and dropped; expanding costs more copying instead. The batch is the second axis, so that the
outermost halo, which is free, can be a spatial one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from convws._core.geometry import Axis, Layout, Problem, Shape, ceil_div, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu.jit.compiler import helper
from convws._cpu.pack.grid import Box, fit_extents
from convws._cpu.pack.taps import TapAxis, Taps, first_taps, make_taps, output_phase
from convws._cpu.pack.window import Copies, Window, folded, make_window, window_axis
from convws._cpu.scratch import spread

Item = TypeVar("Item")

# Measured costs of moving data in cache, in cycles.
CYCLES_PER_BYTE, CYCLES_PER_ROW = 0.05, 4.0
_EXPANSION_LOSS = 0.04  # copies crowd L1, which makes products shallower and this much slower
_EXPANDED_BYTES = 256 * 1024  # of one channel: more would fall out of L2


class Reach(NamedTuple):
    """One axis's copies, and each tap's (copy, shift) among them in the manner of `TapAxis`."""

    copies: Copies
    starts: Sequence[tuple[int, int]] = ((0, 0),)
    step: tuple[int, int] = (1, 0)

    def cells(self, extent: int) -> int:
        return len(self.copies.origins) * (extent + self.copies.halo)


def compact(axis: Axis, transposed: bool) -> Reach:
    jump, phases = axis.dilation * axis.period // axis.stride, range(axis.phases)
    if transposed:
        far = _lag(axis, axis.kernel - 1)
        starts = [(0, far - _lag(axis, tap)) for tap in phases]
        return Reach(Copies(1, (-far,), far - _lag(axis, 0)), starts, (0, -jump))
    origins = range(-axis.before, axis.phases * axis.dilation - axis.before, axis.dilation)
    halo = (axis.kernel - 1) // axis.period * jump
    return Reach(Copies(axis.stride, origins, halo), [(tap, 0) for tap in phases], (0, jump))


def expanded(axis: Axis, transposed: bool) -> Reach:
    if not transposed:
        origins = range(-axis.before, axis.span - axis.before, axis.dilation)
        return Reach(Copies(axis.stride, origins))
    (_, (origin,), halo), starts, (_, jump) = compact(axis, transposed)
    if halo < axis.kernel:  # taps of different phases share copies
        copies = Copies(1, range(origin, origin + halo + 1))
        return Reach(copies, [(shift, 0) for _, shift in starts], (jump, 0))
    return Reach(Copies(1, tuple(-_lag(axis, tap) for tap in range(axis.kernel))))


def _lag(axis: Axis, tap: int) -> int:
    """In a transposed convolution, position `j` meets input cell `j - lag` through this tap."""
    return (tap * axis.dilation - axis.before) // axis.stride


def in_box_order(batch: Item, spatial: Sequence[Item]) -> tuple[Item, ...]:
    return (spatial[0], batch, *spatial[1:]) if len(spatial) > 1 else (batch, *spatial)


def flatten_pointwise(problem: Problem) -> Problem:
    """Merge trailing axes that no tap spans, where memory allows: longer rows move faster."""
    while len(problem.geometry.axes) > 1 and not problem.fold:
        *outer, first, second = problem.geometry.axes
        is_joined = all(
            a.strides[-2] == a.strides[-1] * second.size for a in (problem.x, problem.y)
        )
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


def endless(problem: Problem) -> Problem:
    """The same kernel over so many channels and cells that they limit no block."""
    count = 2**20 * math.factorial(8)  # blocks of any usual size cut it evenly
    axes = tuple(
        axis._replace(size=axis.size + (count - axis.output) * axis.stride, output=count)
        for axis in problem.geometry.axes
    )
    geometry = problem.geometry._replace(
        batch=1, in_channels=count, out_channels=count, groups=1, axes=axes
    )
    x, w, y = (Layout.contiguous(problem.dtype, (1,) * (len(axes) + 2)),) * 3
    return Problem(geometry, problem.dtype, x, w, y, fold=problem.fold)


@helper
def count_columns(staged: Window, box: Box) -> int:
    """From the box's first position to its last, junk included."""
    last = 0
    for axis in range(len(staged.axes)):
        last += (box.extents[axis] - 1) * staged.axes[axis].pitch
    return last // staged.axes[len(staged.axes) - 1].pitch + 1


class Positions:
    """The grid of positions of a problem, and the two ways to stage each of its axes."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        geometry = problem.geometry
        self.transposed = transposed = geometry.transposed
        self.axes = in_box_order(Axis(geometry.batch, geometry.batch), geometry.axes)
        self.sizes = tuple(ceil_div(a.output, a.stride if transposed else 1) for a in self.axes)
        self.phases = math.prod(axis.phases for axis in self.axes) if transposed else 1
        self.choices = [(compact(a, transposed), expanded(a, transposed)) for a in self.axes]
        self.halos = tuple(reach.copies.halo for reach, _ in self.choices)
        self.batch_axis = min(1, len(geometry.axes) - 1)

    def box_of(self, positions: int, long_row: int) -> Shape:
        """At most `positions`. The samples that a last box lacks are junk, so few are left over."""
        sizes, halos = (
            [n for a, n in enumerate(each) if a != self.batch_axis]
            for each in (self.sizes, self.halos)
        )
        extents, batch = fit_extents(sizes, halos, positions, long_row), self.sizes[self.batch_axis]
        most = min(batch, positions // math.prod(extents))
        samples = min(range(most, max(most // 2, most - 16), -1), key=lambda n: round_up(batch, n))
        return in_box_order(samples, extents)

    def part_of_a_row(self, positions: int) -> Shape:
        return (*(1 for _ in self.sizes[1:]), min(self.sizes[-1], positions))

    def smallest(self, extents: Shape) -> list[Reach]:
        return [
            min(choices, key=lambda reach: reach.cells(extent))
            for choices, extent in zip(self.choices, extents, strict=True)
        ]

    def fastest(self, extents: Shape, product_cycles: float) -> list[Reach]:
        """Expand the axes whose junk costs more than copies; a position takes `product_cycles`."""
        reaches = self.smallest(extents)
        cell_cycles = CYCLES_PER_BYTE * self.problem.dtype.itemsize + CYCLES_PER_ROW / extents[-1]
        for a in reversed(range(len(extents))):
            if max(extents[:a], default=1) > 1:
                cells = math.prod(map(Reach.cells, reaches, extents)) / math.prod(extents)
                growth = self.choices[a][1].cells(extents[a]) / reaches[a].cells(extents[a]) - 1
                junk = reaches[a].copies.halo / extents[a]
                nbytes = (1 + growth) * cells * math.prod(extents) * self.problem.dtype.itemsize
                if (
                    nbytes <= _EXPANDED_BYTES
                    and growth * cells * cell_cycles < (junk - _EXPANSION_LOSS) * product_cycles
                ):
                    reaches[a] = self.choices[a][1]
        return reaches


class Staging:
    """The layout of one channel's block, `[copies of each axis][cells of each axis]`.

    With `lanes`, each cell is instead a pixel of that many channels.
    """

    def __init__(
        self,
        positions: Positions,
        extents: Shape,
        reaches: Sequence[Reach],
        slack: int = 0,
        lanes: int = 0,
    ) -> None:
        self.positions, self.extents, self.reaches, self.lanes = positions, extents, reaches, lanes
        size = positions.problem.dtype.itemsize * (lanes or 1)
        cells = [extent + r.copies.halo for extent, r in zip(extents, reaches, strict=True)]
        shared = self._shared_padding()
        cells[-1] -= shared
        self.pitches = _pitches(cells, size)
        self.columns = (
            1 + sum((e - 1) * p for e, p in zip(extents, self.pitches, strict=True)) // size
        )
        plane = round_up((math.prod(cells) + shared) * size + slack, ALIGNMENT)
        copies = [len(reach.copies.origins) for reach in reaches]
        self.copy_pitches = _pitches(copies, spread(plane))
        self.channel_pitch = spread(math.prod(copies) * spread(plane))

    def _shared_padding(self) -> int:
        """The zeros that end one whole row may also begin the next."""
        positions, (step, origins, halo) = self.positions, self.reaches[-1].copies
        is_whole = self.extents[-1] == positions.sizes[-1] and step == len(origins) == 1
        if not is_whole or positions.problem.geometry.padding_mode != "zeros":
            return 0
        after = origins[0] + self.extents[-1] + halo - positions.axes[-1].size
        return max(0, min(-origins[0], after, halo))

    def input_window(self) -> Window:
        problem, x = self.positions.problem, self.positions.problem.x
        mode = problem.geometry.padding_mode
        strides = in_box_order(x.strides[0], x.strides[2:])
        axes = [
            window_axis(axis, mode, stride, reach.copies, *pitches)
            for axis, stride, reach, *pitches in zip(
                self.positions.axes,
                strides,
                self.reaches,
                self.pitches,
                self.copy_pitches,
                strict=True,
            )
        ]
        if self.lanes:
            return make_window(
                "gather", x, problem.dtype, axes, self.extents, problem.dtype.itemsize
            )
        return make_window("load", x, problem.dtype, axes, self.extents, self.channel_pitch)

    def output_window(self, action: str, phase_pitch: int) -> Window:
        """For a block `[channel][phase][column]` with the same junk columns as the input's."""
        positions, y = self.positions, self.positions.problem.y
        phases = [
            Copies(axis.stride, tuple(output_phase(axis, tap) for tap in first_taps(axis, True)))
            if positions.transposed
            else Copies()
            for axis in positions.axes
        ]
        phase_pitches = _pitches([len(copies.origins) for copies in phases], phase_pitch)
        strides = in_box_order(y.strides[0], y.strides[2:])
        axes = [
            window_axis(Axis(axis.output, axis.output), "zeros", stride, copies, *pitches)
            for axis, stride, copies, *pitches in zip(
                positions.axes, strides, phases, self.pitches, phase_pitches, strict=True
            )
        ]
        if fold := positions.problem.fold:
            starts = in_box_order(0, fold.starts)
            sizes = in_box_order(positions.problem.geometry.batch, fold.sizes)
            places = zip(axes, starts, sizes, strict=True)
            action, axes = "add", [folded(a, fold.padding_mode, *place) for a, *place in places]
        channel_pitch = spread(positions.phases * phase_pitch)
        return make_window(action, y, positions.problem.dtype, axes, self.extents, channel_pitch)

    def taps(self) -> Taps:
        axes = []
        for axis, reach, pitch, copy_pitch in zip(
            self.positions.axes, self.reaches, self.pitches, self.copy_pitches, strict=True
        ):
            *starts, step = (c * copy_pitch + s * pitch for c, s in (*reach.starts, reach.step))
            firsts = first_taps(axis, self.positions.transposed)
            axes.append(TapAxis(axis.kernel, firsts, tuple(starts), step))
        return make_taps(axes, self.channel_pitch)

    def strip_bytes(self, columns: int) -> int:
        """The cache lines of one channel that a tile of `columns` reads, in an average phase."""
        positions, last = self.positions, self.reaches[-1].copies
        geometry, size = positions.problem.geometry, positions.problem.dtype.itemsize
        taps = ceil_div(geometry.taps, positions.phases)
        is_aligned = all(
            r.copies.halo * p % ALIGNMENT == 0 for r, p in zip(self.reaches, self.pitches)
        )
        apart = taps * (columns * size + (0 if is_aligned else ALIGNMENT))
        rows = ceil_div(geometry.taps, geometry.axes[-1].kernel) * len(last.origins)
        return min(apart, rows * ((columns + last.halo) * size + ALIGNMENT), self.channel_pitch)

    def load_cycles(self) -> float:
        """To stage one channel of one box."""
        cells = math.prod(map(Reach.cells, self.reaches, self.extents))
        row = self.extents[-1] + self.reaches[-1].copies.halo
        size = self.positions.problem.dtype.itemsize
        return cells * (
            CYCLES_PER_BYTE * size * self.reaches[-1].copies.step + CYCLES_PER_ROW / row
        )


def _pitches(counts: Sequence[int], innermost: int) -> Shape:
    return tuple(innermost * math.prod(counts[axis + 1 :]) for axis in range(len(counts)))
