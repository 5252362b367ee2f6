"""Choosing the FFT's block, and with it the tiles and the terms."""

import functools
import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from convws._core.geometry import Axis, Problem, Shape, ceil_div, even_block
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.fft.fourier import Plane
from convws._cpu.fft.pieces import Comb
from convws._cpu.pack.phases import Phase
from convws._cpu.pack.taps import phase_dilation
from convws._cpu.pack.window import Replicas, list_bytes
from convws._cpu.schedule import array_cycles, busiest
from convws._cpu.scratch import aligned_total

_FINALISTS = 9
LEAST_ELEMENTS = 64 * 64  # with fewer, the direct sum is faster
_MOST_ELEMENTS = 2**21  # Ctrl-C waits for the transform of one block


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _dense(axis: Axis) -> tuple[Comb, Comb]:
    """Return the outputs and the taps, cut only as far as the stride and the dilation need."""
    jump = phase_dilation(axis)
    outputs = Comb(axis.output, jump, ceil_div(axis.output, jump))
    return outputs, Comb(axis.kernel, axis.period, ceil_div(axis.kernel, axis.period))


@functools.lru_cache(maxsize=1024)
def _cut(axis: Axis, length: int) -> tuple[Comb, Comb]:
    """More taps in a block leave fewer outputs; about half of each takes the fewest transforms."""
    outputs, taps = _dense(axis)
    fewest, halves = ceil_div(taps.block, length), ceil_div(2 * taps.block, length)
    beside_all = ceil_div(taps.block, max(1, length - outputs.block + 1))

    def transforms(parts: int) -> int:
        return (2 * parts + 1) * ceil_div(outputs.block, length + 1 - ceil_div(taps.block, parts))

    counts = sorted({fewest, max(fewest, halves - 1), halves, halves + 1, beside_all})
    block = ceil_div(taps.block, min(counts, key=transforms))
    tile = min(outputs.block, length + 1 - block)
    return outputs._replace(block=tile), taps._replace(block=block)


class Sharing(NamedTuple):
    """How a budget is spent on a block. None of this changes the bits."""

    cycles: float
    threads: int
    row_block: int
    stored: int  # of the weights' spectra
    is_kept: bool


class Block:
    def __init__(self, problem: Problem, phase: Phase, lengths: Shape) -> None:
        self.problem, self.phase, self.lengths = problem, phase, lengths
        geometry, self.elements = problem.geometry, math.prod(lengths)
        outputs, taps = zip(*map(_cut, phase.axes, lengths), strict=True)
        self.outputs = (Comb(geometry.batch, 1, 1), *outputs)
        self.taps = (Comb(geometry.group_inputs, 1, 1), *taps)
        self.tiles = math.prod(comb.pieces for comb in self.outputs)
        self.terms = math.prod(comb.pieces for comb in self.taps)
        self.pairs = ceil_div(self.tiles, 2) * geometry.groups
        self.spectra = geometry.out_channels * self.terms
        self.plane = Plane(problem.dtype, lengths)
        self.nbytes = 2 * self.plane.nbytes
        self.tap_rows = math.prod(comb.block for comb in taps[:-1])

        size, last = problem.dtype.itemsize, phase.axes[-1]
        lines = ceil_div(outputs[-1].block * size, ALIGNMENT)
        padding = (max(0, last.before) + max(0, last.after)) * (last.mode != "zeros")
        self.small_buffers = {
            "taps": self.tap_rows * (8 + taps[-1].block * size),
            "suspects": 16 * math.prod(comb.block for comb in outputs[:-1]) * lines,
            "flags": self.nbytes // ALIGNMENT + ALIGNMENT,
            "copy list": list_bytes([Replicas()] * len(lengths), lengths, padding)[1],
        }
        small_bytes = aligned_total(self.small_buffers.values())
        self.thread_bytes = 2 * self.nbytes + small_bytes  # with all of the weights' spectra stored
        self.minimum_bytes = self.plane.table_bytes + self.thread_bytes + self.nbytes

    @functools.cached_property
    def _unit_cycles(self) -> tuple[float, float, float]:
        """Return the cycles of a transform, a pair's way in or out, and a product of spectra."""
        current, elements, nbytes = machine.current, self.elements, 2 * self.nbytes
        distance = 1.0 if nbytes <= current.l1_bytes else 1.2 + 0.4 * current.far_share(nbytes)
        vectors = elements / current.lanes(self.problem.dtype)
        vectors *= current.costs.butterfly / 2  # the figures below are in its halves
        row_bytes = self.plane.columns * self.problem.dtype.itemsize
        vectors *= 0.9 + ALIGNMENT / row_bytes  # short rows cost more
        passes = 2.0 * math.log2(elements) + (12 if self.plane.twiddle_offset else 6)
        step = self.outputs[-1].step * self.phase.axes[-1].stride
        moves = distance * 8 * vectors + 300
        moves += 2 * elements * current.costs.element * (step > 4)
        is_far = self.spectra * self.nbytes > 8 * current.l2_bytes
        return distance * vectors * passes + 600, moves, vectors * (15 if is_far else 5)

    def weight_cycles(self, spectra: int) -> float:
        transform, moves, _ = self._unit_cycles
        return spectra * (transform + moves / 2)

    def task_cycles(self, row_block: int, stored: int) -> float:
        """Estimate all tasks, on one thread."""
        (transform, moves, product), geometry = self._unit_cycles, self.problem.geometry
        rows = geometry.group_outputs
        ends = (rows + ceil_div(rows, row_block) * self.terms) * (transform + moves)
        weights = self.weight_cycles(self.spectra - stored) / geometry.groups
        return self.pairs * (ends + rows * self.terms * product + weights)

    def tasks(self, row_block: int) -> int:
        return self.pairs * ceil_div(self.problem.geometry.group_outputs, row_block)

    def _sharing(self, threads: int, row_block: int, stored: int, is_kept: bool) -> Sharing:
        tasks = self.tasks(row_block)
        cycles = busiest(self.task_cycles(row_block, stored), tasks, threads) + 10_000
        cycles += array_cycles(self.problem) / min(threads, tasks)
        if not is_kept:
            cycles += self.weight_cycles(ceil_div(stored, threads))
            cycles += 6 * self.elements * bool(self.plane.twiddle_offset)
        return Sharing(cycles, threads, row_block, stored, is_kept)

    def sharings(self, budget: float, threads: int, may_keep: bool) -> Iterator[Sharing]:
        rows, all_bytes = self.problem.geometry.group_outputs, self.spectra * self.nbytes
        is_kept = may_keep and self.problem.keeps(self.plane.table_bytes + all_bytes)
        left = budget - self.plane.table_bytes * (not is_kept)
        for row_block in {1, rows, even_block(rows, rows * self.pairs // (2 * threads))}:
            own = self.thread_bytes + (row_block > 1) * self.terms * self.nbytes
            fitting = int(min(threads, (left - all_bytes * (not is_kept)) / own))
            if fitting > 0:
                yield self._sharing(fitting, row_block, self.spectra, is_kept)
            own += self.nbytes
            if fitting < threads and not is_kept and own <= left:
                fitting = int(min(threads, self.tasks(row_block), left / own))
                stored = min(self.spectra, int((left - fitting * own) / self.nbytes))
                yield self._sharing(fitting, row_block, stored, is_kept)
            elif self.tiles <= 2 and not is_kept and own * threads <= left:  # each is used once
                yield self._sharing(threads, row_block, 0, is_kept)


def least_block(problem: Problem, phase: Phase) -> Block:
    """Start from twice the kernel, and halve the longest axis that can be."""
    dtype, line = problem.dtype, ALIGNMENT // problem.dtype.itemsize
    spans = (taps.block - 1 + min(taps.block, out.block) for out, taps in map(_dense, phase.axes))
    *outer, last = map(_power_of_two, spans)
    if (rows := math.prod(outer)) > 1:
        outer[outer.index(max(outer))] *= max(1, line // rows)
    lengths = (*outer, max(last, line if rows > 1 else line * line))
    while math.prod(lengths) > LEAST_ELEMENTS:
        longest = sorted(range(len(lengths)), key=lambda axis: -lengths[axis])
        halved = ((*lengths[:a], lengths[a] // 2, *lengths[a + 1 :]) for a in longest)
        lengths = next(each for each in halved if Plane.is_whole(dtype, each))
    return Block(problem, phase, lengths)


def _axis_work(axis: Axis, most: int, enough: int) -> Iterator[tuple[float, int]]:
    """Yield how many elements of an axis go through transforms, for each length that may serve."""
    outputs, taps = _dense(axis)
    most = min(most, max(enough, _power_of_two(outputs.block + taps.block - 1)), 256 * taps.block)
    for length in (1 << n for n in range(most.bit_length())):
        tile, part = _cut(axis, length)
        yield length * tile.pieces * (part.pieces + 0.5), length


def _promising(problem: Problem, phase: Phase, most: int) -> list[Shape]:
    """Return the lengths of up to `most` elements that transform least, two of a size at most."""
    (*outer, last), line = phase.axes, ALIGNMENT // problem.dtype.itemsize
    best: dict[int, tuple[float, Shape]] = {1: (1, ())}  # by the number of rows
    for axis in outer:
        pairs = product(best.items(), _axis_work(axis, most, line))
        longer = [(a * b, rows * n, (*lengths, n)) for (rows, (a, lengths)), (b, n) in pairs]
        best = {rows: (work, ns) for work, rows, ns in sorted(longer, reverse=True) if rows <= most}
    blocks = sorted(
        (a * b * (1 + line / n * (rows > 1)) * (8 + math.log2(rows * n)), rows * n, (*lengths, n))
        for (rows, (a, lengths)), (b, n) in product(best.items(), _axis_work(last, most, line**2))
        if rows * n <= most and Plane.is_whole(problem.dtype, (rows, n))
    )
    chosen: list[Shape] = []
    for _, elements, lengths in blocks:
        if len(chosen) < _FINALISTS and sum(math.prod(each) == elements for each in chosen) < 2:
            chosen.append(lengths)
    return chosen


@functools.lru_cache(maxsize=4)  # a winner is scheduled again, for the threads that there are
def choose_block(problem: Problem, phase: Phase, budget: float, may_keep: bool) -> Block:
    """The block decides the bits, so the threads have no say."""
    most = int(min(_MOST_ELEMENTS, budget / (6 * problem.dtype.itemsize)))
    blocks = [Block(problem, phase, lengths) for lengths in _promising(problem, phase, most)]
    return min(
        (
            block
            for block in [*blocks, least_block(problem, phase)]
            if block.minimum_bytes <= budget
        ),
        key=lambda block: min(block.sharings(budget, machine.current.nominal_threads, may_keep)),
    )
