"""Choosing the FFT's block, and with it the tiles and the terms."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from convws._core.geometry import Axis, Problem, Shape, ceil_div, even_block
from convws._core.plan import ALIGNMENT, MIB
from convws._cpu import machine
from convws._cpu.fft.error_bound import transform_roundings
from convws._cpu.fft.fourier import FourierLayout
from convws._cpu.fft.tiling import AxisParts
from convws._cpu.pack.phases import Phase
from convws._cpu.pack.taps import phase_dilation
from convws._cpu.pack.window import Replicas, list_bytes
from convws._cpu.precision import tolerance
from convws._cpu.schedule import array_cycles, busiest
from convws._cpu.scratch import aligned_total

_FINALISTS = 9
LEAST_ELEMENTS = 2 * 64 * 64  # with fewer, the direct sum is faster
_MOST_BYTES = 300 * MIB  # Ctrl-C waits for a block to be copied


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@functools.lru_cache(maxsize=1024)
def _smooth(least: int) -> int:
    """Return the next number that has no prime factor above 5, as the transform needs."""
    odd: list[int] = [3**a * 5**b for a, b in product(range(5), range(5))]
    return min(n * _power_of_two(ceil_div(least, n)) for n in odd)


def _dense(axis: Axis) -> tuple[AxisParts, AxisParts]:
    """Return the outputs and the taps, cut only as far as the stride and the dilation need."""
    jump = phase_dilation(axis)
    outputs = AxisParts(axis.output, jump, ceil_div(axis.output, jump))
    return outputs, AxisParts(axis.kernel, axis.period, ceil_div(axis.kernel, axis.period))


def _whole_length(axis: Axis) -> int:
    """Return the least length for all outputs and taps. Both ends share their zero padding."""
    outputs, taps = _dense(axis)
    wraps = axis.mode == "zeros" and axis.stride == axis.dilation == 1
    shared = max(0, min(axis.before, axis.after)) if wraps else 0
    return max(outputs.block, taps.block, outputs.block + taps.block - 1 - shared)


@functools.lru_cache(maxsize=1024)
def _cut(axis: Axis, length: int) -> tuple[AxisParts, AxisParts]:
    """More taps in a block leave fewer outputs; about half of each takes the fewest transforms."""
    outputs, taps = _dense(axis)
    if length >= _whole_length(axis):
        return outputs, taps
    fewest, halves = ceil_div(taps.block, length), ceil_div(2 * taps.block, length)
    beside_all = ceil_div(taps.block, max(1, length - outputs.block + 1))

    def transforms(parts: int) -> int:
        return (2 * parts + 1) * ceil_div(outputs.block, length + 1 - ceil_div(taps.block, parts))

    counts = sorted({fewest, max(fewest, halves - 1), halves, halves + 1, beside_all})
    block = ceil_div(taps.block, min(counts, key=transforms))
    tile = min(outputs.block, length + 1 - block)
    return outputs._replace(block=tile), taps._replace(block=block)


def _live_tiles(axis: Axis, outputs: AxisParts, taps: AxisParts) -> float:
    """Estimate for how many tiles a term reads more than zero padding."""
    if axis.mode != "zeros":
        return outputs.parts
    reach = (axis.size + (taps.block - 1) * taps.step * axis.dilation) / axis.stride
    return min(outputs.parts, reach / outputs.block + outputs.step)


class BudgetUse(NamedTuple):
    """How a budget is spent on a block. None of this changes the bits."""

    cycles: float
    threads: int
    row_block: int
    stored: int  # how many of the weights' spectra are made beforehand
    is_kept: bool


class FftBlock:
    def __init__(self, problem: Problem, phase: Phase, lengths: Shape) -> None:
        self.problem, self.phase, self.lengths = problem, phase, lengths
        geometry, self.elements = problem.geometry, math.prod(lengths)
        outputs, taps = zip(*map(_cut, phase.axes, lengths), strict=True)
        self.outputs = (AxisParts(geometry.batch, 1, 1), *outputs)
        self.taps = (AxisParts(geometry.group_inputs, 1, 1), *taps)
        self.tiles = math.prod(each.parts for each in self.outputs)
        self.terms = math.prod(each.parts for each in self.taps)
        live_tiles = math.prod(map(_live_tiles, phase.axes, outputs, taps))
        self.live_share = live_tiles * geometry.batch / self.tiles  # of each tile's terms
        self.group_tiles = self.tiles * geometry.groups
        self.spectra = geometry.out_channels * self.terms
        self.layout = FourierLayout(problem.dtype, lengths)
        self.nbytes = self.layout.nbytes
        self.table_cycles = 2 * self.elements if self.layout.twiddle_strips else 0
        self.tap_rows = math.prod(each.block for each in taps[:-1])

        size, last = problem.dtype.itemsize, phase.axes[-1]
        lines = ceil_div(outputs[-1].block * size, ALIGNMENT)
        padding = 0 if last.mode == "zeros" else max(0, last.before) + max(0, last.after)
        self.small_buffers = {
            "taps": self.tap_rows * (8 + taps[-1].block * size),
            "suspects": 8 * math.prod(each.block for each in outputs[:-1]) * lines,
            "line notes": self.nbytes // ALIGNMENT * 2 * size,
            "line peaks": self.nbytes // ALIGNMENT * size + ALIGNMENT,
            "copy list": list_bytes([Replicas()] * len(lengths), lengths, padding)[1],
        }
        small_bytes = aligned_total(self.small_buffers.values())
        self.thread_bytes = 2 * self.nbytes + small_bytes  # with all of the weights' spectra stored
        self.minimum_bytes = self.layout.table_bytes + self.thread_bytes + self.nbytes

    @functools.cached_property
    def _unit_cycles(self) -> tuple[float, float, float]:
        """Return the cycles of a transform, a tile's way in or out, and a product of spectra."""
        current, elements, nbytes = machine.current, self.elements / 2, 2 * self.nbytes
        distance = 1.0 if nbytes <= current.l1_bytes else 1.2 + 0.4 * current.far_share(nbytes)
        vectors = elements / current.lanes(self.problem.dtype)
        vectors *= current.costs.butterfly / 2  # the figures below are in its halves
        row_bytes = self.layout.columns * self.problem.dtype.itemsize
        vectors *= 0.9 + ALIGNMENT / row_bytes  # short rows cost more
        passes = 2.0 * math.log2(elements) + (12 if self.layout.twiddle_offset else 6)
        far = min(1, (self.spectra - 1) * self.nbytes / (8 * current.l2_bytes))
        moves = distance * 8 * vectors + 300
        return distance * vectors * passes + 600, moves, vectors * (5 + 11 * far**2)

    @functools.cached_property
    def _scattered_cycles(self) -> tuple[float, float]:
        """Return what a tile's input and output add, where no vector reaches their elements."""
        x, y, axes = self.problem.x, self.problem.y, self.phase.axes
        step = self.outputs[-1].step * axes[-1].stride
        inputs = min(self.elements, math.prod(axis.size for axis in axes))
        outputs = math.prod(each.block for each in self.outputs)
        inputs *= step * abs(x.strides[-1]) > 4 * x.dtype.itemsize
        inputs *= 3 if abs(x.strides[-1]) >= 4 * ALIGNMENT else 1  # no prefetcher follows them
        # Each channel visits every line of y again; with few tiles, from different threads.
        visits = 2 if self.tiles >= machine.current.nominal_threads else 5
        outputs *= visits * (abs(y.strides[-1]) > 4 * y.dtype.itemsize)
        return inputs * machine.current.costs.element, outputs * machine.current.costs.element

    @functools.cached_property
    def _check_cycles(self) -> float:
        """Estimate a tile's partial sums on noise. E, and so their length, grows with the block."""
        if self.problem.precision != "high":
            return 0
        dtype, taps = self.problem.dtype, math.prod(each.block for each in self.taps)
        eps, products = float(np.finfo(dtype).eps), math.prod(each.size for each in self.taps)
        error = eps / 2 * transform_roundings(self.elements) * math.sqrt(self.elements * taps)
        picked = self.terms * error / (tolerance(self.problem) + products * eps)
        vectors = math.prod(each.block for each in self.outputs) / machine.current.lanes(dtype)
        return vectors * picked * machine.current.costs.butterfly / 2

    def weight_cycles(self, spectra: int) -> float:
        transform, moves, _ = self._unit_cycles
        return spectra * (transform + moves / 2)

    def task_cycles(self, row_block: int, stored: int) -> float:
        """Estimate all tasks, on one thread."""
        (transform, moves, product), geometry = self._unit_cycles, self.problem.geometry
        rows, terms = geometry.group_outputs, self.terms * self.live_share
        loading, storing = (transform + moves + more for more in self._scattered_cycles)
        ends = rows * storing + ceil_div(rows, row_block) * terms * loading
        weights = self.weight_cycles(self.spectra - stored) * self.live_share / geometry.groups
        return self.group_tiles * (ends + rows * (terms * product + self._check_cycles) + weights)

    def tasks(self, row_block: int) -> int:
        return self.group_tiles * ceil_div(self.problem.geometry.group_outputs, row_block)

    def _use(self, threads: int, row_block: int, stored: int, is_kept: bool) -> BudgetUse:
        tasks = self.tasks(row_block)
        cycles = busiest(self.task_cycles(row_block, stored), tasks, threads) + 10_000
        cycles += array_cycles(self.problem) / min(threads, tasks)
        if not is_kept:
            cycles += self.weight_cycles(ceil_div(stored, threads))
            cycles += self.table_cycles
        return BudgetUse(cycles, threads, row_block, stored, is_kept)

    def uses(self, budget: float, threads: int, may_keep: bool) -> Iterator[BudgetUse]:
        rows, all_bytes = self.problem.geometry.group_outputs, self.spectra * self.nbytes
        is_kept = may_keep and self.problem.keeps(self.layout.table_bytes + all_bytes)
        left = budget if is_kept else budget - self.layout.table_bytes
        for row_block in {1, rows, even_block(rows, rows * self.group_tiles // (2 * threads))}:
            own = self.thread_bytes + (self.terms * self.nbytes if row_block > 1 else 0)
            fitting = int(min(threads, (left if is_kept else left - all_bytes) / own))
            if fitting > 0:
                yield self._use(fitting, row_block, self.spectra, is_kept)
            own += self.nbytes
            if fitting < threads and not is_kept and own <= left:
                fitting = int(min(threads, self.tasks(row_block), left / own))
                stored = min(self.spectra, int((left - fitting * own) / self.nbytes))
                yield self._use(fitting, row_block, stored, is_kept)
            elif self.tiles == 1 and not is_kept and own * threads <= left:  # each is used once
                yield self._use(threads, row_block, 0, is_kept)


def least_block(problem: Problem, phase: Phase) -> FftBlock:
    """Start from twice the kernel, and halve the longest axis that can be."""
    dtype, line = problem.dtype, ALIGNMENT // problem.dtype.itemsize
    spans = (taps.block - 1 + min(taps.block, out.block) for out, taps in map(_dense, phase.axes))
    *outer, last = map(_power_of_two, spans)
    if (rows := math.prod(outer)) > 1:
        outer[outer.index(max(outer))] *= max(1, 2 * line // rows)
    lengths = (*outer, max(last, line if rows > 1 else 2 * line * line))
    while math.prod(lengths) > LEAST_ELEMENTS:
        longest = sorted(range(len(lengths)), key=lambda axis: -lengths[axis])
        halved = ((*lengths[:a], lengths[a] // 2, *lengths[a + 1 :]) for a in longest)
        lengths = next(each for each in halved if FourierLayout.fit(dtype, each))
    return FftBlock(problem, phase, lengths)


def _axis_work(axis: Axis, most: int, multiples: Shape) -> Iterator[tuple[float, int]]:
    """Yield how many elements of an axis go through transforms, for each length that may serve.

    Those are the powers of two, their triples, and the least multiples of each of `multiples`
    that hold the axis in a few tiles.
    """
    (outputs, taps), whole = _dense(axis), _whole_length(axis)
    most = min(most, max(*multiples, _power_of_two(whole)), 512 * taps.block)
    lengths = {1, *(factor << n for factor in (2, 6) for n in range(most.bit_length()))}
    for least in (whole, *(taps.block - 1 + ceil_div(outputs.block, n) for n in (2, 3, 4))):
        lengths.update(multiple * _smooth(ceil_div(least, multiple)) for multiple in multiples)
    for length in lengths:
        if length <= most:
            tile, part = _cut(axis, length)
            yield length * (_live_tiles(axis, tile, part) * part.parts + tile.parts / 2), length


def _promising(problem: Problem, phase: Phase, budget: float) -> Iterator[FftBlock]:
    """Yield the blocks that fit, those that transform least first, and two of a size at most."""
    (*outer, last), line = phase.axes, ALIGNMENT // problem.dtype.itemsize
    most = int(min(_MOST_BYTES, budget / 3) / problem.dtype.itemsize)
    best: list[tuple[float, int, Shape]] = [(1, 1, ())]  # work, rows and lengths
    for axis in outer:
        pairs = product(best, _axis_work(axis, most, (2, 8, 2 * line)))
        longer = [(a * b, rows * n, (*lengths, n)) for (a, rows, lengths), (b, n) in pairs]
        # One of each size is kept, and of each power of two that divides the rows.
        by_size = {
            ((rows * rows).bit_length(), math.gcd(rows, 2 * line)): (work, rows, lengths)
            for work, rows, lengths in sorted(longer, reverse=True)
            if rows <= most
        }
        best = list(by_size.values())
    blocks = sorted(
        (a * b * (1 + line / n if rows > 1 else 1) * (7 + math.log2(rows * n)), (*lengths, n))
        for (a, rows, lengths), (b, n) in product(best, _axis_work(last, most, (line, 2 * line**2)))
        if rows * n <= most and FourierLayout.fit(problem.dtype, (rows, n))
    )
    sizes: Counter[int] = Counter()
    for _, lengths in blocks:
        size = (math.prod(lengths) - 1).bit_length()
        if sizes[size] < 2 and (block := FftBlock(problem, phase, lengths)).minimum_bytes <= budget:
            sizes[size] += 1
            yield block


@functools.lru_cache(maxsize=4)  # a winner is scheduled again, for the threads that there are
def choose_block(problem: Problem, phase: Phase, budget: float, may_keep: bool) -> FftBlock:
    """The block decides the bits, so the threads have no say."""
    return min(
        [*islice(_promising(problem, phase, budget), _FINALISTS), least_block(problem, phase)],
        key=lambda block: min(block.uses(budget, machine.current.nominal_threads, may_keep)),
    )
