"""Which taps of a depthwise layer share their loads, and what its microkernel then costs."""

import math

from convws._core.geometry import Layout, Problem
from convws._cpu import machine
from convws._cpu.micro import depthwise
from convws._cpu.micro.depthwise import Patch, TapRun
from convws._cpu.micro.gemm import misses_caches
from convws._cpu.pack.blocks import Positions, is_channels_last

_LEAST_COLUMN = 8  # outputs, which fill a microkernel


def tap_run(problem: Problem, columns: int) -> TapRun:
    geometry, last = problem.geometry, problem.geometry.axes[-1]
    if geometry.transposed or last.dilation > 1 or columns == 1 or last.kernel <= last.stride:
        return TapRun()
    runs = (TapRun(taps, last.stride) for taps in (last.kernel, depthwise.SLIDING))
    return next((run for run in runs if run in depthwise.RUNS[geometry.group_inputs]), TapRun())


def with_taps_last(problem: Problem) -> Problem:
    """Turn a column of taps into a row, which shares its loads. The taps keep their order."""
    geometry, arrays = problem.geometry, (problem.x, problem.w, problem.y)
    tapped = [a for a, axis in enumerate(geometry.axes) if axis.kernel > 1]
    has_pixels = is_channels_last(problem.x) and is_channels_last(problem.y)
    is_long = tapped and geometry.axes[tapped[-1]].output >= _LEAST_COLUMN
    if not (has_pixels and is_long) or misses_caches(problem):  # main memory serves columns badly
        return problem
    order = sorted(range(len(geometry.axes)), key=lambda a: a == tapped[-1])
    x, w, y = (Layout(dtype, (*s[:2], *(s[2 + a] for a in order))) for dtype, s in arrays)
    geometry = geometry._replace(axes=tuple(geometry.axes[a] for a in order))
    turned = problem._replace(geometry=geometry, x=x, w=w, y=y)
    return problem if tap_run(turned, geometry.axes[-1].output) == TapRun() else turned


def row_lag(problem: Problem) -> int:
    """Return `Stencil.lag`. It is all the taps, unless the rows of a patch share rows of x."""
    geometry, (first, *others) = problem.geometry, problem.geometry.axes
    shares = others and first.dilation == 1 and first.stride < first.kernel
    return first.stride * geometry.taps // first.kernel if shares else geometry.taps


def microkernel_cycles(positions: Positions, patch: Patch, run: TapRun) -> float:
    geometry, costs = positions.problem.geometry, machine.current.costs
    run = run._replace(taps=geometry.axes[-1].kernel) if run.taps == depthwise.SLIDING else run

    def step(rows: int) -> float:
        vectors = (patch.width - 1) * run.stride + (1 + rows) * run.taps
        loads = (costs.load + costs.broadcast) * vectors
        return max(costs.fma * run.taps * rows * patch.width, loads) + 0.2 * loads

    shared = geometry.taps - row_lag(positions.problem)
    cycles = patch.rows * (geometry.taps - shared) * step(1) + shared * step(patch.rows)
    overhead = positions.phases * (costs.accumulator * math.prod(patch) + costs.run)
    return geometry.group_inputs * cycles / run.taps + overhead
