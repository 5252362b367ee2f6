"""Cutting a job into boxes of output, each with its window of the input and its own geometry.

Nothing here knows where a box runs, or what kind of array its window comes from.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from convws._core.geometry import Axis, Geometry, Shape, ceil_div, even_block, round_up

Region = tuple[range, ...]  # a range for each axis; cells outside the array are padding


class Box(NamedTuple):
    """`geometry` takes the cells of `window` to those of `output`. Both are channels first."""

    geometry: Geometry
    window: Region
    output: Region


class Cut(NamedTuple):
    """Boxes of up to `samples` samples and `cells` output cells on each spatial axis.

    A window holds its own padding wherever the cut passes, so boxes of one size share a geometry.
    For that, a transposed geometry is cut at multiples of its strides.
    """

    geometry: Geometry
    samples: int
    cells: Shape

    @classmethod
    def between_samples(cls, geometry: Geometry, samples: int) -> "Cut":
        return cls(geometry, samples, geometry.output_shape[2:])

    @property
    def splits_samples(self) -> bool:
        """If so, windows may overlap one another and reach outside the array."""
        return self.cells != self.geometry.output_shape[2:]

    @property
    def total(self) -> int:
        return math.prod(map(len, self._starts()))

    def boxes(self) -> Iterator[Box]:
        return map(self._box, _product(self._starts()))

    def geometries(self) -> list[Geometry]:
        """Each geometry that some box has, the first box's first."""
        ends = (dict.fromkeys((*starts[:1], *starts[-1:])) for starts in self._starts())
        return list(dict.fromkeys(self._box(at).geometry for at in itertools.product(*ends)))

    def _starts(self) -> list[range]:
        sizes = (self.geometry.batch, *self.geometry.output_shape[2:])
        return [range(0, size, step) for size, step in zip(sizes, (self.samples, *self.cells))]

    def _box(self, starts: Shape) -> Box:
        whole = self.geometry
        samples = range(starts[0], min(starts[0] + self.samples, whole.batch))
        # A geometry has one padding mode, so the windows take over all padding but zeros, or none.
        mode = "zeros" if self.splits_samples else whole.padding_mode
        axes, windows, outputs = [], [], []
        for axis, start, step in zip(whole.axes, starts[1:], self.cells):
            cells = range(start, min(start + step, axis.output))
            if step >= axis.output and mode == whole.padding_mode:
                window = range(axis.size)
            else:
                window, axis = part_of_axis(axis, cells, whole.transposed)
            axes.append(axis)
            windows.append(window)
            outputs.append(cells)
        return Box(
            whole._replace(batch=len(samples), axes=tuple(axes), padding_mode=mode),
            (samples, range(whole.in_channels), *windows),
            (samples, range(whole.out_channels), *outputs),
        )


def part_of_axis(axis: Axis, cells: range, transposed: bool) -> tuple[range, Axis]:
    """The input cells that these output `cells` depend on, and the axis that joins the two."""
    if transposed:
        first = ceil_div(cells.start + axis.before - axis.span + 1, axis.stride)
        last = max(first, (cells[-1] + axis.before) // axis.stride)
        before = cells.start + axis.before - first * axis.stride
    else:
        first = cells.start * axis.stride - axis.before
        last = cells[-1] * axis.stride - axis.before + axis.span - 1
        before = 0
    window = range(first, last + 1)
    return window, axis._replace(size=len(window), output=len(cells), before=before)


def cuts_of_a_sample(geometry: Geometry, least_cells: int) -> Iterator[Cut]:
    """One whole sample, then ever smaller boxes until they have at most `least_cells` cells.

    Each halves the longest axis, which keeps the overlap between windows small.
    """
    units = [axis.stride if geometry.transposed else 1 for axis in geometry.axes]
    cells = list(geometry.output_shape[2:])
    while True:
        yield Cut(geometry, 1, tuple(cells))
        divisible = [index for index, unit in enumerate(units) if cells[index] > unit]
        if math.prod(cells) <= least_cells or not divisible:
            return
        longest = max(divisible, key=cells.__getitem__)
        cells[longest] = round_up(ceil_div(cells[longest], 2), units[longest])


def largest_cut(geometry: Geometry, least_cells: int, fits: Callable[[Cut], bool]) -> Cut | None:
    """The most samples that fit, or else the largest part of one."""
    cut = next(filter(fits, cuts_of_a_sample(geometry, least_cells)), None)
    if cut is None or cut.splits_samples:
        return cut
    fitting, too_many = 1, geometry.batch + 1
    while too_many - fitting > 1:
        samples = (fitting + too_many) // 2
        if fits(Cut.between_samples(geometry, samples)):
            fitting = samples
        else:
            too_many = samples
    return Cut.between_samples(geometry, fitting)


def pieces(region: Region, most: int) -> Iterator[Region]:
    """Parts of up to `most` cells, which follow one another in a C-contiguous copy of `region`."""
    shape = tuple(map(len, region))
    if 0 in shape:
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = even_block(shape[axis], most // math.prod(shape[axis + 1 :]))
    for *outer, start in _product([*region[:axis], range(0, shape[axis], step)]):
        singles = (range(index, index + 1) for index in outer)
        yield (*singles, region[axis][start : start + step], *region[axis + 1 :])


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(cells.start, cells.stop) for cells in region)


def is_inside(region: Region, shape: Shape) -> bool:
    return all(cells.start >= 0 and cells.stop <= size for cells, size in zip(region, shape))


def gather(source: Any, region: Region, padding_mode: str, out: NDArray[Any]) -> None:
    """Fill `out` with `region` of `source`, padded as the whole of `source` would be.

    `source` needs only a `shape`, and slices with a step of one.
    """
    if padding_mode == "zeros" and not is_inside(region, source.shape):
        out[...] = 0
    for here, there in _matches(region, source.shape, padding_mode):
        out[here] = source[there]


def scatter_add(values: NDArray[Any], region: Region, padding_mode: str, target: Any) -> None:
    """The adjoint of `gather`: add each value to the cell that it would have been read from."""
    for here, there in _matches(region, target.shape, padding_mode):
        part = values[here]
        repeated = [axis for axis, at in enumerate(there) if at.stop - at.start < part.shape[axis]]
        target[there] += part.sum(tuple(repeated), keepdims=True) if repeated else part


def _matches(region: Region, shape: Shape, mode: str) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """Pairs of an index into the region's copy and an index into the array."""
    for runs in itertools.product(*(padded_runs(*axis, mode) for axis in zip(region, shape))):
        yield tuple(zip(*runs))


def padded_runs(cells: range, size: int, mode: str) -> Iterator[tuple[slice, slice]]:
    """Pairs of a slice of the padded `cells`, and the slice of an axis of `size` that fills it.

    A mirrored run walks the cells backwards, since files cannot.
    """
    cell = cells.start
    while cell < cells.stop:
        here, left = cell - cells.start, cells.stop - cell
        source, direction, length = _repeated_cell(cell, size, mode)
        length = min(length, left) if length else left
        if direction < 0:
            backwards = slice(here + length - 1, here - 1 if here else None, -1)
            yield backwards, slice(source - length + 1, source + 1)
        elif direction or mode != "zeros":
            yield slice(here, here + length), slice(source, source + (length if direction else 1))
        cell += length


def _repeated_cell(cell: int, size: int, mode: str) -> tuple[int, int, int | None]:
    """The array's cell that `cell` repeats, the step to the next one, and how long that lasts."""
    if 0 <= cell < size or mode == "circular":
        return cell % size, 1, size - cell % size
    if mode in ("zeros", "replicate") or size == 1:
        return (0, 0, -cell) if cell < 0 else (size - 1, 0, None)
    period = 2 * size if mode == "symmetric" else 2 * size - 2
    phase = cell % period
    if phase < size:
        return phase, 1, size - phase
    return period - phase - (mode == "symmetric"), -1, period - phase


def _product(ranges: Sequence[range]) -> Iterator[Shape]:
    """`itertools.product`, which would first turn each range into a tuple."""
    if not ranges:
        return iter([()])
    return ((first, *rest) for first in ranges[0] for rest in _product(ranges[1:]))
