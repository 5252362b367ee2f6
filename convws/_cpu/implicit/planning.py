"""Choosing how the weights are read, and putting the launches together."""

from convws._core.geometry import Axis, Problem, ceil_div, even_block
from convws._core.plan import total_bytes
from convws._cpu import machine as target
from convws._cpu.implicit import depthwise
from convws._cpu.implicit.forward import Job, convolve_box
from convws._cpu.implicit.swapping import swapped
from convws._cpu.implicit.tiling import SUMS_BYTES, choose_tiling, least_bytes
from convws._cpu.implicit.trimming import trimmed
from convws._cpu.launch import TASK_CYCLES, Launch
from convws._cpu.micro.gemm import Tiles
from convws._cpu.pack import weights
from convws._cpu.pack.staging import Positions, flatten_pointwise
from convws._cpu.pack.taps import TapAxis, Taps, make_taps
from convws._cpu.schedule import Place, Schedule, in_turn, single, with_packing
from convws._cpu.scratch import Scratch, threads_that_fit

_THREAD_BYTES = 32 * 1024  # with less than this, another thread does not make up for tiny blocks
_COPY_CYCLES = 0.7  # to store a cell of the sums, the wait for memory included
_UNSTAGED_ROWS = 32  # with more output channels, a staged copy repays itself in aligned loads


def _may_skip_staging(problem: Problem) -> bool:
    geometry, x = problem.geometry, problem.x
    is_native = x.dtype == problem.dtype and x.strides[-1] == x.dtype.itemsize
    crowds_cache = geometry.group_inputs > 1 and x.strides[1] % 512 == 0  # of a few cache sets
    is_thin = geometry.group_outputs <= _UNSTAGED_ROWS
    *outer, last = geometry.axes
    slides = last.is_pointwise or (last.stride == 1 and not geometry.transposed)
    is_one_row = slides and all(axis.is_pointwise for axis in outer)
    return is_native and is_thin and is_one_row and not crowds_cache


def _unstaged_taps(problem: Problem) -> Taps:
    last, x = problem.geometry.axes[-1], problem.x
    return make_taps(
        [TapAxis(last.kernel, (0,), (0,), last.dilation * x.strides[-1])], x.strides[1]
    )


def _direct_share(problem: Problem) -> int:
    """Rows end in whole tiles there, which may cost as much as the copy that is saved."""
    geometry, y = problem.geometry, problem.y
    is_interleaved = geometry.transposed and any(axis.stride > 1 for axis in geometry.axes)
    is_native = y.dtype == problem.dtype and y.strides[-1] == y.dtype.itemsize
    if is_interleaved or problem.fold or not is_native:
        return 0
    copy_depth = _COPY_CYCLES * 2 * target.current.lanes(problem.dtype)
    return int(100 * (1 + copy_depth / max(1, geometry.group_inputs * geometry.taps)))


def _launch(
    problem: Problem, weight_pitch: int, budget: float, threads: int, tiles: Tiles | None = None
) -> Schedule:
    """One launch over weights that are packed at `weight_pitch`, or, if that is 0, not packed."""
    geometry, positions = problem.geometry, Positions(problem)
    packer, packs = weights.make_packer(problem), weight_pitch == 0
    if budget < threads * _THREAD_BYTES:
        threads = max(1, int(budget // _THREAD_BYTES))
    tiling = choose_tiling(positions, packer, packs, budget / threads, threads)

    block_cycles = tiling.block_cycles
    if packs:
        depth = geometry.group_inputs * geometry.taps
        block_cycles += tiling.rows * depth * weights.CYCLES_PER_WEIGHT
    # Groups of one task share its tables, but leave enough tasks to even out the threads.
    most_groups = min(geometry.groups * tiling.blocks / (8 * threads), 500_000 / block_cycles)
    group_block = even_block(geometry.groups, int(max(most_groups, TASK_CYCLES / block_cycles)))
    tasks = tiling.blocks * ceil_div(geometry.groups, group_block)
    cycles = block_cycles * tiling.blocks * geometry.groups

    scratch = Scratch(
        threads_that_fit(min(threads, tasks), budget, tiling.thread_bytes(packer, packs))
    )
    tables, staged, sums, panel = tiling.reserve(scratch, packer, packs)
    job = Job(
        tiling.grid,
        tiling.source,
        tiling.result,
        tiling.staging.taps(),
        tiles or tiling.tiles,
        problem.dtype.itemsize,
        geometry.groups,
        group_block,
        geometry.group_outputs,
        tiling.rows,
        geometry.group_inputs,
        tiling.channels,
        geometry.taps,
        tiling.phase_pitch,
        weight_pitch,
        packer if packs else packer._replace(pack=0, transposer=0),  # type: ignore[arg-type]  # not compiled
        staged,
        tiling.staged_bytes,
        sums,
        tables,
        panel,
        _may_skip_staging(problem),
        _unstaged_taps(problem),
        0 if tiles else _direct_share(problem),
    )
    operands = ["bias", "y"]
    if geometry.in_channels:
        operands += ["x"] if tiles else ["x", "w"]
    launch = Launch(
        convolve_box(), job, operands=operands, tasks=tasks, scratch=scratch, cycles=cycles
    )
    return single(launch, tiling.extents[positions.batch_axis])


def _convolve(problem: Problem, budget: float, threads: int) -> Schedule:
    """Use the weights where they lie, or pack them once if there is room, or panel by panel."""
    geometry, dtype = problem.geometry, problem.dtype
    depth = geometry.group_inputs * geometry.taps
    if depth == 0 or (weights.is_packed(problem) and problem.w.strides[0]):
        return _launch(problem, problem.w.strides[0] or 1, budget, threads)
    packing = weights.packing(problem, threads)
    is_kept = problem.keeps(packing.buffer.nbytes)
    left = budget if is_kept else budget - total_bytes([packing.buffer])
    least = max(
        least_bytes(problem), packing.schedule.nbytes, min(budget / 2, threads * SUMS_BYTES)
    )
    if left < least and not is_kept:
        return _launch(problem, 0, budget, threads)
    product = _launch(problem, depth * dtype.itemsize, left, threads)
    return with_packing(packing, product.bound(w="packed"), is_kept)


def _bias_problem(problem: Problem) -> Problem:
    """A pointwise convolution of no input channels."""
    axes = tuple(Axis(axis.output, axis.output) for axis in problem.geometry.axes)
    geometry = problem.geometry._replace(
        in_channels=0, groups=1, axes=axes, transposed=False, padding_mode="zeros"
    )
    return flatten_pointwise(problem._replace(geometry=geometry))


def fill_bytes(problem: Problem) -> int:
    """The least that `fill_with_bias` needs."""
    return least_bytes(_bias_problem(problem))


def fill_with_bias(problem: Problem, budget: float, threads: int) -> Schedule:
    return _convolve(_bias_problem(problem), budget, threads)


def with_tiles(problem: Problem, tiles: Tiles, budget: float, threads: int) -> Schedule:
    """For tiles that read no weights, and are as wide as the usual ones."""
    return _launch(problem, 1, budget, threads, tiles)


def _needs_fill(problem: Problem, live: Problem) -> bool:
    """Whether some outputs meet no tap, and hold only the bias."""
    is_cropped = live.geometry.output_shape != problem.geometry.output_shape
    return (is_cropped or live.geometry.has_gaps) and not problem.fold


def minimum_bytes(problem: Problem) -> int:
    live = trimmed(problem).problem
    fill = fill_bytes(problem) if _needs_fill(problem, live) else 0
    return max(fill, least_bytes(flatten_pointwise(live)))


def _direct(problem: Problem, budget: float, threads: int) -> Schedule:
    live, w_offset, y_offset = trimmed(problem)
    flat = flatten_pointwise(live)
    room = (
        least_bytes(flat) if budget <= minimum_bytes(problem) else budget
    )  # one sample, if enlarged
    product = _convolve(flat, room, threads)
    if across_channels := depthwise.schedule(flat, room, threads):
        product = min(product, across_channels, key=lambda schedule: schedule.cycles)
    if w_offset or y_offset:
        product = product.bound(w=Place("w", w_offset), y=Place("y", y_offset))
    if _needs_fill(problem, live):
        return in_turn(fill_with_bias(problem, budget, threads), product)
    return product


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    """Every way that is tried here sums in the same order, so the fastest may be taken."""
    direct = _direct(problem, budget, threads)
    swap = swapped(problem)
    if swap is None or minimum_bytes(swap.plane) > budget:
        return direct
    planes = swap.over_planes(_direct(swap.plane, budget, threads))
    return min(direct, planes, key=lambda schedule: schedule.cycles)
