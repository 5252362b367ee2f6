"""Cutting a job along the chunks of its input, one axis at a time.

A task is one `Part` from each axis. These are values made from shapes: no array belongs here.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from convws._args.settings import Settings
from convws._core.geometry import Axis, Geometry, Shape, ceil_div
from convws._core.regions import padded_runs
from convws._routes.tiles import window_of


class Copy(NamedTuple):
    """Elements `there` of a chunk fill those `here` in a window. A single one may fill many."""

    chunk: int
    here: slice
    there: slice


class Part(NamedTuple):
    """Some outputs, and their window of `length` elements, which is zero where no copy fills it."""

    output: range
    length: int
    copies: tuple[Copy, ...]
    # How a call on the window comes out as exactly `output`; None for the caller's own padding.
    padding: Shape | None = None
    output_padding: int = 0
    dilation: int = 1  # the geometry's, which may be narrower than the caller's

    @property
    def chunks(self) -> list[int]:
        return sorted({copy.chunk for copy in self.copies})


def cut_along_chunks(geometry: Geometry, chunks: tuple[Shape, ...]) -> list[list[Part]]:
    """The parts of each axis, given the lengths of its chunks. Both are channels first."""
    samples, channels, *space = ([0, *itertools.accumulate(lengths)] for lengths in chunks)
    inputs, outputs = geometry.group_inputs, geometry.group_outputs
    # A group stays in one task, so that its sum is rounded once and takes its bias once.
    group_edges = (ceil_div(edge, inputs) for edge in channels if inputs and outputs)
    parts = [
        [_unpadded(elements, elements, samples) for elements in _between(samples, geometry.batch)],
        [
            _unpadded(_scaled(groups, outputs), _scaled(groups, inputs), channels)
            for groups in _between(group_edges, geometry.groups)
        ],
    ]
    cuts = [_output_chunks(*pair, geometry.transposed) for pair in zip(geometry.axes, space)]
    # Padding may be named, so the windows take over that of every axis, or of none.
    keeps_padding = all(len(cut) == 1 for cut in cuts)
    for axis, edges, cut in zip(geometry.axes, space, cuts):
        if keeps_padding:
            parts.append([_unpadded(cut[0], range(axis.size), edges)])
        else:
            parts.append([_padded(geometry, axis, elements, edges) for elements in cut])
    return parts


def settings_of_window(settings: Settings, space: Iterable[Part]) -> Settings:
    """The settings that take a window to its output, given its spatial parts."""
    padding, extra, dilation = zip(*((p.padding, p.output_padding, p.dilation) for p in space))
    if None in padding:
        return settings
    settings = settings._replace(padding=padding, padding_mode="zeros", dilation=dilation)
    return settings._replace(output_padding=extra, output_size=None)


def as_slice(elements: range) -> slice:
    return slice(elements.start, elements.stop if elements.stop >= 0 else None, elements.step)


def _scaled(elements: range, factor: int) -> range:
    return range(elements.start * factor, elements.stop * factor)


def _between(edges: Iterable[int], size: int) -> list[range]:
    """`range(size)`, cut at the edges inside it. Only an empty axis has an empty part."""
    inner = sorted({edge for edge in edges if 0 < edge < size})
    return list(itertools.starmap(range, itertools.pairwise([0, *inner, size])))


def _output_chunks(axis: Axis, edges: list[int], transposed: bool) -> list[range]:
    """The input's chunks, scaled by the stride: an axis that keeps its size keeps its chunks."""
    shift = max(0, axis.before - axis.span + 1)  # padding that no kernel reaches across
    moved = (
        edge * axis.stride - shift if transposed else ceil_div(edge + shift, axis.stride)
        for edge in edges
        if 0 < edge < axis.size
    )
    return _between(moved, axis.output)


def _unpadded(output: range, window: range, edges: list[int]) -> Part:
    return Part(
        output, len(window), tuple(copies_from_chunks(window, window.start, edges, "zeros"))
    )


def _padded(geometry: Geometry, axis: Axis, elements: range, edges: list[int]) -> Part:
    window, local = window_of(axis, elements, geometry.transposed)
    before = excess = 0
    if geometry.transposed:
        # Elements that start in a gap between kernels would need a negative crop: lead with a zero.
        lead = int(local.before < 0)
        window, before = range(window.start - lead, window.stop), local.before + lead * axis.stride
        excess = (len(window) - 1) * axis.stride + axis.span - before - len(elements)
    copies = tuple(
        copy
        for read in _elements_read(axis, elements, geometry.transposed)
        for copy in copies_from_chunks(read, window.start, edges, axis.mode)
    )
    padding = before, max(0, excess)
    return Part(elements, len(window), copies, padding, max(0, -excess), axis.dilation)


def _elements_read(axis: Axis, elements: range, transposed: bool) -> list[range]:
    """The runs of a window that some tap meets. A wide dilation skips whole chunks between them."""
    runs: list[range] = []
    for tap in reversed(range(axis.kernel)) if transposed else range(axis.kernel):
        offset = tap * axis.dilation - axis.before
        if transposed:
            start = ceil_div(elements.start - offset, axis.stride)
            stop = ceil_div(elements.stop - offset, axis.stride)
        else:
            start, stop = (
                elements.start * axis.stride + offset,
                elements[-1] * axis.stride + offset + 1,
            )
        if runs and start <= runs[-1].stop:
            start = runs.pop().start
        runs.append(range(start, stop))
    return runs


def copies_from_chunks(elements: range, origin: int, edges: list[int], mode: str) -> Iterator[Copy]:
    """Where padded `elements` come from, for a window whose first element is `origin`."""
    for here, there in padded_runs(elements, edges[-1], mode):
        targets = range(elements.start - origin, elements.stop - origin)[here]
        start = there.start
        while start < there.stop:
            chunk = bisect.bisect_right(edges, start) - 1
            stop = min(there.stop, edges[chunk + 1])
            count = stop - start if stop < there.stop else len(targets)
            source = slice(start - edges[chunk], stop - edges[chunk])
            yield Copy(chunk, as_slice(targets[:count]), source)
            start, targets = stop, targets[count:]
