"""Scheduling the FFT."""

import math

from convws._core.geometry import Axis, Layout, Problem, Shape
from convws._core.plan import Buffer
from convws._cpu import machine
from convws._cpu.fft import forward
from convws._cpu.fft.blocks import LEAST_ELEMENTS, BudgetUse, FftBlock, choose_block, least_block
from convws._cpu.fft.error_bound import AxisWindows, Bound
from convws._cpu.fft.fourier import fill_tables, make_fourier
from convws._cpu.fft.magnitudes import Measurer, measure_block
from convws._cpu.fft.repair import Repairer, repair
from convws._cpu.fft.spectra import Spectra, SpectraJob, transform_weights
from convws._cpu.fft.tiling import AxisParts, FftTiling, Terms, load_inputs
from convws._cpu.implicit import planning as implicit
from convws._cpu.launch import PART_CYCLES, Launch
from convws._cpu.operands import conv_operands, result_operands
from convws._cpu.pack.copies import Action
from convws._cpu.pack.phases import split_phases
from convws._cpu.pack.weights import weight_strides
from convws._cpu.pack.window import Replicas, Window, make_window, window_axis
from convws._cpu.precision import huge, tolerance
from convws._cpu.schedule import (
    Packing,
    Schedule,
    direct_cycles,
    in_turn,
    single,
    with_packing,
)
from convws._cpu.scratch import INDEX, Scratch

_FEWEST_TAPS = 16  # in a stride phase; with fewer, a product of spectra alone costs about as much


def unsupported_reason(problem: Problem) -> str | None:
    return "it rounds, so it takes no integers" if problem.dtype.kind != "f" else None


def lower_bounds(problem: Problem) -> tuple[float, float]:
    """Every input and output goes through a transform, and every stride phase has its product."""
    geometry, current = problem.geometry, machine.current
    phases = math.prod(axis.phases for axis in geometry.axes)
    inputs, outputs = geometry.group_inputs, geometry.group_outputs
    ends = inputs * phases + outputs * (phases if geometry.transposed else 1)
    vectors = geometry.batch * geometry.groups * geometry.positions / current.lanes(problem.dtype)
    cycles = vectors * current.costs.butterfly / 2 * (16 * ends + 2.5 * phases * inputs * outputs)
    elements = min(max(geometry.taps / phases, 256), LEAST_ELEMENTS / 2)
    least_bytes = 3 * elements * 4  # three blocks of float32
    return least_bytes if geometry.taps >= _FEWEST_TAPS * phases else math.inf, cycles


def _window(
    block: FftBlock,
    action: Action,
    array: Layout,
    axes: list[Axis],
    steps: list[int],
    offset: int = 0,
) -> Window:
    """Return a window whose tiles start anywhere, and take elements that lie `steps` apart."""
    problem, pitches = block.problem, (0, *block.layout.pitches)
    made = [
        window_axis(axis, stride, Replicas(step, (-axis.before,)), pitch)._replace(scale=1)
        for axis, step, stride, pitch in zip(
            axes, steps, (array.strides[0], *array.strides[2:]), pitches, strict=True
        )
    ]
    epilogue = problem.epilogue if action is Action.STORE else None
    extents = (1, *block.lengths)
    return make_window(
        action, array, problem.dtype, made, extents, 0, epilogue=epilogue, offset=offset
    )


def _tiling(block: FftBlock) -> FftTiling:
    problem, phase, geometry = block.problem, block.phase, block.problem.geometry
    group_stride, row_stride, channel_stride = weight_strides(problem)
    taps = list(zip(phase.taps, problem.w.strides[2:], strict=True))
    w = Layout(problem.w.dtype, (channel_stride, 0, *(t.step * stride for t, stride in taps)))

    def window_on(
        partitions: tuple[AxisParts, ...], action: Action, array: Layout, offset: int
    ) -> Window:
        axes, steps = [Axis(c.size, c.size) for c in partitions], [c.step for c in partitions]
        return _window(block, action, array, axes, steps, offset)

    axes = [Axis(geometry.batch, geometry.batch), *phase.axes]
    steps = [each.step * axis.stride for each, axis in zip(block.outputs, axes, strict=True)]
    reaches = zip(block.outputs[1:], block.layout.pitches, strict=True)
    terms = Terms(
        taps=block.taps,
        number=block.terms,
        window=window_on(block.taps, Action.LOAD, w, sum(t[0] * stride for t, stride in taps)),
        rows=geometry.group_outputs,
        group_stride=group_stride,
        row_stride=row_stride,
    )
    return FftTiling(
        outputs=block.outputs,
        terms=terms,
        strides=tuple(axis.stride for axis in axes),
        dilations=(0, *(axis.dilation for axis in phase.axes)),
        source=_window(block, Action.LOAD, problem.x, axes, steps),
        result=window_on(block.outputs, Action.STORE, phase.y, phase.y_offset),
        valid_bytes=problem.dtype.itemsize + sum((each.block - 1) * p for each, p in reaches),
        skips_terms=block.live_share < 1,
        loader=load_inputs(),
    )


def _job(block: FftBlock, use: BudgetUse, scratch: Scratch) -> forward.FftJob:
    problem, dtype = block.problem, block.problem.dtype
    lanes, is_local = machine.current.lanes(dtype), problem.precision == "local"
    spikes = 32 * block.elements // (block.tap_rows * (block.taps[-1].block + 32))
    spikes = 0 if problem.precision == "fast" else min(spikes, block.elements // 32)
    inputs = Measurer(measure_block(dtype, lanes), huge(dtype), spikes, finds_gaps=is_local)
    sizes = {
        "blocks": 2 * block.nbytes,
        "input spectra": block.terms * block.nbytes if use.row_block > 1 else 0,
        "weight spectrum": block.nbytes if use.stored < block.spectra else 0,
        **block.small_buffers,
    }
    blocks, held, weights, *small = map(
        scratch.per_thread, sizes, sizes.values(), [dtype] * 4 + [INDEX] * 4
    )
    buffers = forward.FftBuffers(blocks, held, *small)
    fourier, tiling = make_fourier(dtype, block.layout), _tiling(block)
    spectra = SpectraJob(
        fourier=fourier,
        terms=tiling.terms,
        measurer=inputs._replace(most_spikes=0),
        offset=block.layout.table_bytes,
        table=buffers.table,
    )
    return forward.FftJob(
        fourier=fourier,
        tiling=tiling,
        inputs=inputs,
        repairer=Repairer(
            kernel=repair(dtype),
            tolerance=tolerance(problem),
            flushes_noise=is_local,
            windows=tuple(map(AxisWindows.of, (Axis(1, 1), *block.phase.axes))),
            taps=math.prod(axis.kernel for axis in block.phase.axes),
            inputs=inputs,
            spectra=Spectra(spectra, use.stored, weights),
            bound=Bound.of(dtype, block.elements),
        ),
        add_bias=forward.add_bias(dtype, lanes),
        groups=problem.geometry.groups,
        row_block=use.row_block,
        buffers=buffers,
    )


def _schedule(block: FftBlock, use: BudgetUse) -> Schedule:
    problem, dtype, tasks = block.problem, block.problem.dtype, block.tasks(use.row_block)
    scratch = Scratch(min(use.threads, max(tasks, use.stored)))
    job = _job(block, use, scratch)
    cycles = block.task_cycles(use.row_block, use.stored)
    is_long = max(cycles / tasks, direct_cycles(problem) * 2) > 4 * PART_CYCLES
    tables = Launch(
        fill_tables(dtype, machine.current.lanes(dtype)),
        job.fourier,
        operands=conv_operands("packed"),
        tasks=1 + block.layout.twiddle_strips,
        scratch=Scratch(use.threads),
        cycles=block.table_cycles,
    )
    lists = Scratch(scratch.threads)
    table = lists.per_thread("copy list", block.small_buffers["copy list"], INDEX)
    spectra = Launch(
        transform_weights(),
        job.repairer.spectra.job._replace(table=table),
        operands=conv_operands(
            "w", "packed", "halt" if block.weight_cycles(1) > PART_CYCLES else ""
        ),
        tasks=use.stored,
        scratch=lists,
        cycles=block.weight_cycles(use.stored),
    )
    shape: Shape = ((block.layout.table_bytes + use.stored * block.nbytes) // dtype.itemsize,)
    packing = Packing(
        buffer=Buffer("weight spectra" if use.stored else "roots", shape, dtype),
        schedule=in_turn(single(tables), single(spectra)) if use.stored else single(tables),
    )
    main = Launch(
        forward.overlap_save(),
        job,
        operands=conv_operands(
            "x", "w", "packed", "halt" if is_long else "", *result_operands(problem)
        ),
        tasks=tasks,
        scratch=scratch,
        cycles=cycles,
    )
    return with_packing(packing, single(main), use.is_kept)._replace(cycles=use.cycles)


def minimum_bytes(problem: Problem) -> int:
    gaps = implicit.fill_bytes(problem) if problem.geometry.has_gaps else 0
    return max([gaps, *(least_block(problem, p).minimum_bytes for p in split_phases(problem))])


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    steps = [implicit.fill_with_bias(problem, budget, threads)] if problem.geometry.has_gaps else []
    phases = split_phases(problem)
    for phase in phases:
        may_keep = len(phases) == 1  # a layer keeps one packed form for each plan
        block = choose_block(problem, phase, budget, may_keep)
        steps.append(_schedule(block, min(block.uses(budget, threads, may_keep))))
    return in_turn(*steps)
