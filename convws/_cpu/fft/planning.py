"""Choosing the FFT's block."""

import math
from collections.abc import Iterator
from itertools import product

from convws._core.geometry import Axis, Layout, Problem, Shape, ceil_div, even_block, round_up
from convws._core.plan import Buffer, total_bytes
from convws._cpu import machine
from convws._cpu.fft import forward
from convws._cpu.fft.fourier import fill_tables, make_fourier, plane_bytes
from convws._cpu.launch import PART_CYCLES, Launch
from convws._cpu.micro import gemm
from convws._cpu.outliers import make_limits
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import Grid
from convws._cpu.pack.phases import split_phases
from convws._cpu.pack.weights import weight_strides
from convws._cpu.pack.window import Replicas, Window, make_window, window_axis
from convws._cpu.schedule import (
    Packing,
    Schedule,
    array_cycles,
    busiest,
    in_turn,
    result_operands,
    single,
    with_packing,
)
from convws._cpu.scratch import INDEX, Scratch, threads_that_fit

_MOST_AXES = 3
_MOST_ELEMENTS = 2**24  # of the smallest block
_FALLBACK_MARGIN = 4  # the direct fallback takes far longer, and Ctrl-C waits for a whole part
_LOST_DIGITS = 0  # its errors are those of a few roundings, spread over the whole block


def unsupported_reason(problem: Problem) -> str | None:
    axes = problem.geometry.axes
    if problem.dtype.kind != "f":
        return "it rounds, so it takes no integers"
    if any(axis.stride > 1 or axis.dilation > 1 for axis in axes):
        return "it takes no stride and no dilation"
    if len(axes) > _MOST_AXES or math.prod(_smallest_block(problem)) > _MOST_ELEMENTS:
        return (
            f"it takes at most {_MOST_AXES} spatial axes, and blocks of {_MOST_ELEMENTS} elements"
        )
    return None


def lower_bounds(problem: Problem) -> tuple[float, float]:
    geometry, elements = problem.geometry, math.prod(_smallest_block(problem))
    least_bytes = 2 * (3 + geometry.group_inputs) * elements * problem.dtype.itemsize
    vectors = math.prod(geometry.output_shape) / machine.current.lanes(problem.dtype)
    vectors *= machine.current.costs.butterfly / 2
    return least_bytes, vectors * (16 + 2.5 * geometry.group_inputs)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _smallest_block(problem: Problem) -> Shape:
    """Return one a quarter longer than the kernel, with whole vectors in both directions."""
    lanes = machine.current.lanes(problem.dtype)
    *outer, last = (_power_of_two(axis.kernel + axis.kernel // 4) for axis in problem.geometry.axes)
    if not outer:
        return (max(last, lanes * lanes),)
    outer[-1] *= max(1, lanes // math.prod(outer))
    return (*outer, max(last, lanes))


def _blocks(problem: Problem) -> Iterator[Shape]:
    """Yield up to a few doublings of each axis, while it is shorter than the input."""
    axes = problem.geometry.axes
    doublings = range({1: 7, 2: 5, 3: 3}[len(axes)])
    return product(
        *(
            [
                least << d
                for d in doublings
                if d == 0 or least << d < 2 * (axis.output + axis.kernel)
            ]
            for axis, least in zip(axes, _smallest_block(problem), strict=True)
        )
    )


def _cycles(
    problem: Problem,
    lengths: Shape,
    row_blocks: int,
    has_spectra: bool,
    is_kept: bool,
    threads: int,
) -> float:
    geometry, size = problem.geometry, problem.dtype.itemsize
    elements = math.prod(lengths)
    tiles = geometry.batch * math.prod(
        ceil_div(axis.output, length - axis.kernel + 1)
        for axis, length in zip(geometry.axes, lengths)
    )
    vectors, nbytes = elements / machine.current.lanes(problem.dtype), 4 * elements * size
    current = machine.current
    distance = 1.0 if nbytes <= current.l1_bytes else 1.2 if nbytes <= current.l2_bytes else 1.7
    vectors *= current.costs.butterfly / 2  # the figures below are in its halves
    fourier = (
        distance * vectors * (2.0 * math.log2(elements) + (12 if len(lengths) == 1 else 6)) + 600
    )
    moves = distance * 8 * vectors + 10 * elements / lengths[-1] + 300
    pairs, kernels = ceil_div(tiles, 2), geometry.group_outputs * geometry.group_inputs
    per_kernel = vectors * (5 if kernels * nbytes < 2**24 else 15) + (not has_spectra) * fourier
    ends = geometry.group_outputs + row_blocks * geometry.group_inputs
    main = geometry.groups * pairs * (ends * (fourier + moves) + kernels * per_kernel)
    cycles = busiest(main, pairs * geometry.groups * row_blocks, threads) + 10_000
    cycles += array_cycles(problem) / min(threads, pairs * geometry.groups * row_blocks)
    if not is_kept:
        kernels *= geometry.groups * has_spectra
        cycles += ceil_div(kernels, threads) * (fourier + moves) + 20 * elements * (
            len(lengths) == 1
        )
    return cycles


class _BlockPlan:
    def __init__(self, problem: Problem, lengths: Shape) -> None:
        self.problem, self.lengths = problem, lengths
        geometry, dtype = problem.geometry, problem.dtype
        (self.phase,) = split_phases(problem)
        axes = self.phase.axes
        self.fourier = make_fourier(dtype, lengths)
        rows = [
            self.fourier.row_pitch * math.prod(lengths[a + 1 : -1]) for a in range(len(axes) - 1)
        ]
        self.pitches = (*rows, dtype.itemsize)
        self.extents = tuple(min(a.output, n - a.kernel + 1) for a, n in zip(axes, lengths))
        self.grid = Grid(geometry.output_shape[:1] + geometry.output_shape[2:], (1, *self.extents))

        batch = Axis(geometry.batch, geometry.batch)
        outputs = [Axis(a.output, a.output) for a in axes]
        self.source = self._window(
            Action.LOAD, problem.x, (batch, *axes), self.grid, geometry.padding_mode
        )
        self.result = self._window(Action.STORE, problem.y, (batch, *outputs), self.grid)
        self.weights = self._weights()
        kernels = geometry.out_channels * geometry.group_inputs
        self.spectra_bytes = kernels * 2 * self.fourier.plane_bytes

    def _window(
        self, action: Action, array: Layout, axes: tuple[Axis, ...], grid: Grid, mode: str = "zeros"
    ) -> Window:
        strides = (array.strides[0], *array.strides[2:])
        made = [
            window_axis(axis, mode, stride, Replicas(1, (-axis.before,), axis.kernel - 1), pitch, 0)
            for axis, stride, pitch in zip(axes, strides, (0, *self.pitches), strict=True)
        ]
        dtype, block_bytes = self.problem.dtype, 2 * self.fourier.plane_bytes
        epilogue = self.problem.epilogue if action is Action.STORE else None
        return make_window(
            action, array, dtype, made, tuple(grid.extents), block_bytes, epilogue=epilogue
        )

    def _weights(self) -> forward.Weights:
        w, kernel = self.problem.w, (1, *self.problem.geometry.weight_shape[2:])
        group_stride, row_stride, channel_stride = weight_strides(self.problem)
        taps = list(zip(self.phase.taps, w.strides[2:], strict=True))
        array = Layout(w.dtype, (0, channel_stride, *(t.step * stride for t, stride in taps)))
        grid, offset = Grid(kernel, kernel), sum(t[0] * stride for t, stride in taps)
        window = self._window(Action.LOAD, array, tuple(Axis(n, n) for n in kernel), grid)
        return forward.Weights(window, grid, offset, group_stride, row_stride, kernel[-1])

    def _screen(self) -> forward.Screen:
        dtype, fourier, kernel = self.problem.dtype, self.fourier, self.weights.grid.sizes
        lanes = machine.current.lanes(dtype)
        return forward.Screen(
            measure=forward.measure(dtype, lanes),
            limits=make_limits(dtype, _LOST_DIGITS, self.problem.precision == "high"),
            rows=math.prod(self.lengths[:-1]),
            row_pitch=fourier.row_pitch,
            row_bytes=self.lengths[-1] * dtype.itemsize,
            height=ceil_div(kernel[-2], 2),
            width_bytes=round_up(ceil_div(kernel[-1], 2), lanes) * dtype.itemsize,
        )

    def job(self, scratch: Scratch, row_block: int, has_spectra: bool) -> forward.FftJob:
        geometry, dtype = self.problem.geometry, self.problem.dtype
        planes = (3 + geometry.group_inputs) * 2 * self.fourier.plane_bytes
        steps = 8 + gemm.STEP_BYTES * self.weights.row_taps
        tables = max(self.source.table_bytes, self.result.table_bytes, steps)
        return forward.FftJob(
            fourier=self.fourier,
            grid=self.grid,
            tiles=self.grid.tiles,
            source=self.source,
            result=self.result,
            weights=self.weights,
            screen=self._screen(),
            kernels=gemm.microkernels(dtype, machine.current.shapes[-1]),
            add_bias=forward.add_bias(dtype, machine.current.lanes(dtype)),
            groups=geometry.groups,
            rows=geometry.group_outputs,
            row_block=row_block,
            channels=geometry.group_inputs,
            valid_bytes=dtype.itemsize
            + sum((e - 1) * p for e, p in zip(self.extents, self.pitches)),
            spectra_offset=self.fourier.table_bytes * has_spectra,
            planes=scratch.per_thread("spectra", planes, dtype),
            tables=scratch.per_thread("offsets", self.weights.window.table_bytes + tables, INDEX),
        )

    @property
    def thread_bytes(self) -> int:
        scratch = Scratch(1)
        self.job(scratch, 1, False)
        return scratch.nbytes

    def schedule(self, budget: float, threads: int) -> Schedule:
        problem, geometry, size = self.problem, self.problem.geometry, self.problem.dtype.itemsize
        pairs, thread_bytes = ceil_div(self.grid.tiles, 2), self.thread_bytes
        packed_bytes = self.fourier.table_bytes + self.spectra_bytes
        is_kept = problem.keeps(packed_bytes)
        has_spectra = is_kept or (
            pairs > 1 and packed_bytes + min(threads, 2) * thread_bytes <= budget
        )
        packed_bytes -= self.spectra_bytes * (not has_spectra)
        buffer = Buffer(
            "weight spectra" if has_spectra else "roots", (packed_bytes // size,), problem.dtype
        )
        left = budget if is_kept else budget - total_bytes([buffer])
        threads, rows = threads_that_fit(threads, left, thread_bytes), geometry.group_outputs

        def cycles(row_block: int) -> float:
            return _cycles(
                problem, self.lengths, ceil_div(rows, row_block), has_spectra, is_kept, threads
            )

        longest = max(
            1, int(rows * pairs * geometry.groups * PART_CYCLES / (threads * cycles(rows)))
        )
        row_block = min({even_block(rows, min(longest, rows) >> n) for n in range(8)}, key=cycles)
        tasks = pairs * geometry.groups * ceil_div(rows, row_block)
        scratch = Scratch(min(threads, tasks))
        job, total = self.job(scratch, row_block, has_spectra), cycles(row_block)

        kernels, spent = geometry.out_channels * geometry.group_inputs, total * scratch.threads
        tables = Launch(
            fill_tables(problem.dtype),
            self.fourier,
            operands=("packed",),
            tasks=1,
            scratch=scratch,
            cycles=spent / tasks,
        )
        spectra = Launch(
            forward.transform_weights(),
            job,
            operands=("w", "packed"),
            tasks=kernels,
            scratch=scratch,
            cycles=spent / pairs,
        )
        prepare = in_turn(*map(single, [tables, spectra][: 1 + has_spectra]))._replace(cycles=0)
        packing = Packing(("fft", problem.dtype, self.lengths), buffer, prepare)
        main = Launch(
            forward.convolve_pair(),
            job,
            operands=("x", "w", "packed", *result_operands(problem)),
            tasks=tasks,
            scratch=scratch,
            cycles=_FALLBACK_MARGIN * spent,
        )
        return with_packing(packing, single(main)._replace(cycles=total), is_kept)

    @property
    def minimum_bytes(self) -> int:
        return self.fourier.table_bytes + self.thread_bytes


def minimum_bytes(problem: Problem) -> int:
    return _BlockPlan(problem, _smallest_block(problem)).minimum_bytes


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    """The block decides the bits, so it is chosen without regard to the threads."""
    geometry = problem.geometry

    def rough_cycles(lengths: Shape) -> float:
        block_bytes = 2 * plane_bytes(problem.dtype, lengths)
        thread_bytes = (3 + geometry.group_inputs) * block_bytes
        fitting = int(max(1, min(machine.current.nominal_threads, budget / thread_bytes)))
        spectra_bytes = geometry.out_channels * geometry.group_inputs * block_bytes
        is_kept = problem.keeps(spectra_bytes + 2 * block_bytes)  # the tables take up to that
        has_spectra = is_kept or spectra_bytes + fitting * thread_bytes <= budget
        row_blocks = min(fitting, geometry.group_outputs)
        return _cycles(problem, lengths, row_blocks, has_spectra, is_kept, fitting)

    def may_fit(lengths: Shape) -> bool:
        return 2 * (3 + geometry.group_inputs) * plane_bytes(problem.dtype, lengths) <= budget

    blocks = sorted(filter(may_fit, _blocks(problem)), key=rough_cycles)
    layouts = (_BlockPlan(problem, lengths) for lengths in blocks)
    return next(a for a in layouts if a.minimum_bytes <= budget).schedule(budget, threads)
