"""Cutting the planar form into blocks that suit the caches, the budget and the threads."""

import functools
import math
from typing import Any

from convws._core.geometry import Problem, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu import machine
from convws._cpu.implicit import planar
from convws._cpu.implicit.planar import PlanarBuffers, PlanarInput, PlanarJob, PlanarWeights
from convws._cpu.launch import PART_CYCLES, TASK_CYCLES, Launch
from convws._cpu.micro import epilogue, gemm
from convws._cpu.micro.lookahead import queue_bytes
from convws._cpu.operands import conv_operands, result_operands
from convws._cpu.pack import weights
from convws._cpu.pack.blocks import (
    BlockLayout,
    Positions,
    is_channels_last,
    taps_in_place,
    worst_case,
)
from convws._cpu.pack.copies import Action
from convws._cpu.pack.grid import Split
from convws._cpu.pack.taps import weight_taps
from convws._cpu.schedule import (
    Schedule,
    array_cycles,
    beside_packed,
    busiest,
    input_misses_l3,
    is_far,
    single,
    with_packing,
)
from convws._cpu.scratch import INDEX, Scratch, aligned_total, spread, threads_that_fit

_SUMS_SHARE, _BLOCK_SHARE = 3 / 8, 1 / 4  # shares of L2; the rest is for the weights and the arrays
_STRIP_SHARE = 0.6  # the share of L1; the rest is for the weights and the sums
_COPY_DEPTH = 16  # copying the sums out takes as long as a product of this depth
_PLANE_BYTES = 64 * 1024  # with one channel on each side, long rows stream best from memory
_SHORT_ROW_BYTES = 768  # with fewer positions, a weight is used too seldom to repay its fetch
_SHALLOW = 128  # tiles shrink until a product can be this deep
_ROWS = 256  # enough products for each packed element to hide its copy
_DEPTH = 256  # enough steps to hide loading and storing the sums
_WIDEST = 8  # vectors in the widest microkernel
_THREAD_BYTES = 32 * 1024  # with less than this, another thread does not make up for tiny blocks
_IN_PLACE_ROWS = 64  # with more output channels, a packed copy repays itself in aligned loads
_BUSY_ROWS = 16  # with fewer, a product is too short to fetch much for the copies
_BANDS = 4  # more gain nothing, and are too many streams for the hardware to follow
_DIRECT_COST = 0.3  # of writing y from the registers, as a share of a copy's
_NULL: Any = 0  # a null pointer


def _channel_units(problem: Problem) -> tuple[int, ...]:
    """Return the input channels that are best copied together, then the next best.

    One square transposes a vector of them for the cost of a single one. And the further away a
    pixel lies, the more of its lines should be fetched at once.
    """
    geometry, current, size = problem.geometry, machine.current, problem.x.dtype.itemsize
    if not is_channels_last(problem.x):
        return (1,)
    lines = (4, 2) if input_misses_l3(problem) else (2,) if is_far(problem) else (1,)
    lanes = current.lanes(problem.dtype)
    units = *(round_up(n * ALIGNMENT // size, lanes) for n in lines), lanes
    return tuple(max(1, min(unit, geometry.group_inputs)) for unit in units)


def _bundle(problem: Problem) -> int:
    """Return how many groups fill the squares of each array that is channels-last."""
    geometry, lanes = problem.geometry, machine.current.lanes(problem.dtype)
    sides = (problem.x, geometry.group_inputs), (problem.y, geometry.group_outputs)
    narrow = [n for array, n in sides if is_channels_last(array) and 0 < n < lanes]
    return min(geometry.groups, lanes // math.gcd(lanes, *narrow))


class _PlanarBlocking:
    """One way to cut a problem into tasks, with the scratch and the time that it takes."""

    def __init__(
        self,
        positions: Positions,
        most_positions: int,
        most_rows: int,
        most_depth: int,
        bundle: int = 1,
        is_least: bool = False,
    ) -> None:
        """With `is_least`, a tile is part of one row, packed as tightly as can be."""
        self.positions, self.most_positions, self.most_depth = positions, most_positions, most_depth
        self.problem = problem = positions.problem
        geometry, size, current = problem.geometry, problem.dtype.itemsize, machine.current
        self.lanes = lanes = current.lanes(problem.dtype)
        self.rows = even_block(geometry.group_outputs, most_rows)
        vectors = min(ceil_div(math.prod(positions.sizes), lanes), 48)  # all widths divide 48
        depth = min(geometry.group_inputs * geometry.taps, 64)
        self.shape = gemm.fastest_shape(min(geometry.group_outputs, 48), vectors, depth)
        self.width = self.shape.vectors * lanes
        if is_least:
            extents = positions.part_of_a_row(most_positions)
            axes = positions.smallest(extents)
        else:
            *outer, row = positions.tile_of(most_positions, 32 * lanes)
            # A row that is cut anyway is cut into whole strips.
            extents = (*outer, min(round_up(row, self.width), positions.sizes[-1]))
            fma = current.costs.fma
            axes = positions.fastest(extents, geometry.taps * self.rows * fma / lanes)
        self.block = block = BlockLayout(positions, extents, axes)
        most_channels = min(
            most_depth * positions.phases // geometry.taps,
            # A strip of the column matrix stays in L1 while the weights stream past.
            _STRIP_SHARE * current.l1_bytes // block.strip_bytes(self.width),
            _BLOCK_SHARE * current.l2_bytes // block.nbytes,
        )
        self.channels = even_block(max(geometry.group_inputs, 1), int(most_channels))
        room = min(
            most_depth * positions.phases / geometry.taps, current.l2_bytes / 2 / block.nbytes
        )
        unit = next((unit for unit in _channel_units(problem) if unit <= room), 1)
        if self.channels < geometry.group_inputs:
            self.channels = max(self.channels // unit, 1) * unit
        overrun = _WIDEST * lanes * size  # the last strip reads past the block
        is_whole = (self.channels, self.rows) == (geometry.group_inputs, geometry.group_outputs)
        self.bundle = bundle if is_whole else 1
        self.block_bytes = self.bundle * self.channels * block.nbytes + overrun
        self.phase_pitch = round_up(block.columns * size + lanes * size, ALIGNMENT)
        self.tasks = block.grid.tiles * ceil_div(geometry.group_outputs, self.rows)  # in each group

        self.packer, depth = None, self.channels * geometry.taps
        if problem.w.dtype != problem.dtype and geometry.in_channels:
            self.packer = weights.make_packer(problem, self.channels, row_pitch=depth * size)
        looks_ahead = not is_least and is_far(problem) and self.rows >= _BUSY_ROWS
        looks_ahead &= self.bundle == 1
        self._sizes = (
            block.list_bytes() + (self.packer.window.table_bytes if self.packer else 0),
            24 * self.rows + gemm.STEP_BYTES * depth,
            self.block_bytes,
            sum_bytes := self.bundle * self.rows * spread(positions.phases * self.phase_pitch),
            self.rows * depth * size if self.packer else 0,
            queue_bytes(self.block_bytes + sum_bytes) if looks_ahead else 0,
        )
        self.thread_bytes = aligned_total(self._sizes)

    def reserve(self, scratch: Scratch) -> PlanarBuffers:
        names = "copy lists", "offsets", "input block", "sums", "weight panel", "lookahead"
        dtypes = INDEX, INDEX, *[self.problem.dtype] * 3, INDEX
        return PlanarBuffers(*map(scratch.per_thread, names, self._sizes, dtypes))

    def direct_share(self) -> int:
        """Return the percentage of the usual strips that writing y directly may take, or 0.

        Each row of y then ends in a whole strip, which may cost as much as the copy that is saved.
        """
        geometry, y = self.problem.geometry, self.problem.y
        is_interleaved = geometry.transposed and any(axis.stride > 1 for axis in geometry.axes)
        is_native = y.dtype == self.problem.dtype and y.strides[-1] == y.dtype.itemsize
        if is_interleaved or self.problem.fold or not is_native:
            return 0
        return int(100 * (1 + _COPY_DEPTH / max(1, geometry.group_inputs * geometry.taps)))

    def ahead_bytes(self) -> int:
        """Return how much of a later plane a product prefetches, if it is too thin for a queue."""
        problem, extents = self.problem, self.block.extents
        is_whole = len(extents) > 2 and extents[2:] == self.positions.sizes[2:]
        if not (self.rows < _BUSY_ROWS and is_whole and is_far(problem)):
            return 0
        return extents[0] * problem.geometry.axes[0].stride * problem.x.strides[2]

    def task_cycles(self) -> float:
        """Estimate one tile, one block of rows and one group."""
        geometry, positions, block = self.problem.geometry, self.positions, self.block
        passes = ceil_div(max(geometry.group_inputs, 1), self.channels) * positions.phases
        depth = geometry.group_inputs * geometry.taps / passes
        vectors, split = ceil_div(block.columns, self.lanes), block.split_share()
        cycles = passes * gemm.product_cycles(self.shape, self.rows, vectors, depth, split)
        copied = self.bundle * self.channels
        cycles += block.load_cycles(copied) * geometry.group_inputs / copied
        store = positions.store_cycles(block.extents, self.bundle * self.rows) / self.bundle
        is_one_row = math.prod(block.extents[:-1]) == 1
        cycles += store * (_DIRECT_COST if is_one_row and self.direct_share() else 1)
        if self.packer:
            cycles += weights.pack_cycles(self.problem, self.packer, self.rows, is_panel=False)
        return cycles

    def halved(self, depth_too: bool) -> "_PlanarBlocking | None":
        """Return the next smaller blocking, keeping rows and positions in balance."""
        positions, rows = math.prod(self.block.extents), self.rows
        depth = self.channels * self.problem.geometry.taps // self.positions.phases
        can_cut_rows = rows > self.shape.rows
        can_cut_positions = positions > max(self.width, 4 * self.lanes)
        if self.bundle > 1:
            most = min(self.most_positions, positions) // 2 if can_cut_positions else positions
            bundle = self.bundle if can_cut_positions else self.bundle // 2
            return _PlanarBlocking(self.positions, most, rows, self.most_depth, bundle)
        if depth_too and self.channels > 1 and depth > max(16, min(positions, 4 * rows)):
            return _PlanarBlocking(self.positions, self.most_positions, rows, depth // 2)
        if can_cut_positions and (positions > 2 * rows * self.positions.phases or not can_cut_rows):
            fewer = min(self.most_positions, positions) // 2
            return _PlanarBlocking(self.positions, fewer, rows, self.most_depth)
        if can_cut_rows:
            fewer = ceil_div(rows, 2)
            return _PlanarBlocking(self.positions, self.most_positions, fewer, self.most_depth)
        return None


def _least(positions: Positions) -> _PlanarBlocking:
    columns = _WIDEST * machine.current.lanes(positions.problem.dtype)
    return _PlanarBlocking(positions, columns, machine.current.shapes[0].rows, 16, is_least=True)


@functools.lru_cache(maxsize=128)
def _least_bytes(problem: Problem) -> int:
    return _least(Positions(problem)).thread_bytes


@functools.lru_cache(maxsize=128)
def minimum_bytes(problem: Problem) -> int:
    """Return enough for an input of any size, and for this one: a narrow axis packs another way."""
    return max(_least_bytes(worst_case(problem)), _least_bytes(problem))


def _largest(positions: Positions) -> _PlanarBlocking:
    """Return the blocking that is fastest on one thread, given unlimited memory."""
    geometry, size = positions.problem.geometry, positions.problem.dtype.itemsize
    l2 = machine.current.l2_bytes
    rows = even_block(geometry.group_outputs, max(_ROWS // positions.phases, 8))
    replicas = math.prod(len(axis.replicas.origins) for axis in positions.compact)
    channels = min(geometry.group_inputs, ceil_div(_SHALLOW * positions.phases, geometry.taps))
    channels = max(channels, unit := _channel_units(positions.problem)[0])
    depth = max(_DEPTH, ceil_div(unit * geometry.taps, positions.phases))
    room = l2 / (bundle := _bundle(positions.problem))
    packed_row = max(_SHORT_ROW_BYTES, _BLOCK_SHARE * room / max(1, channels * replicas))
    row_bytes = min(_PLANE_BYTES, packed_row, _SUMS_SHARE * room / (rows * positions.phases))
    sizes = [_PlanarBlocking(positions, max(int(row_bytes / size), 32), rows, depth, bundle)]
    # A large halo can leave no room for a whole unit of channels.
    while sizes[-1].channels < unit and (smaller := sizes[-1].halved(depth_too=False)):
        sizes.append(smaller)
    return min(sizes, key=lambda each: each.tasks * each.task_cycles()) if sizes[1:] else sizes[0]


def _choose(positions: Positions, share: float, threads: int) -> _PlanarBlocking:
    blocking = _largest(positions) if share > minimum_bytes(positions.problem) else None
    while blocking and blocking.thread_bytes > share:
        blocking = blocking.halved(depth_too=True)
    if blocking is None:
        return _least(positions)
    while True:
        cycles = blocking.bundle * blocking.task_cycles()
        tasks = blocking.tasks * ceil_div(positions.problem.geometry.groups, blocking.bundle)
        is_even = busiest(threads, tasks, threads) < 1.06
        if cycles < PART_CYCLES / 2 and (is_even or cycles < 2 * TASK_CYCLES):
            return blocking
        smaller = blocking.halved(depth_too=False)
        if smaller is None or smaller.thread_bytes > share:
            return blocking
        blocking = smaller


def _allows_in_place(problem: Problem) -> bool:
    geometry, x = problem.geometry, problem.x
    is_native = x.dtype == problem.dtype and x.strides[-1] == x.dtype.itemsize
    has_set_conflicts = geometry.group_inputs > 1 and x.strides[1] % 512 == 0
    *outer, last = geometry.axes
    slides = last.is_pointwise or (last.stride == 1 and not geometry.transposed)
    is_one_row = slides and all(axis.is_pointwise for axis in outer)
    has_few_rows = geometry.group_outputs <= _IN_PLACE_ROWS
    return is_native and has_few_rows and is_one_row and not has_set_conflicts


def launch(
    problem: Problem,
    budget: float,
    threads: int,
    *,
    is_packed: bool = False,
    kernels: gemm.Microkernels | None = None,
) -> Schedule:
    """Return one launch over weights that are packed in rows, or else read as they lie.

    Pooling passes its own `kernels` in place of the microkernels, and those read no weights.
    """
    if is_packed:
        problem = problem._replace(w=problem.w._replace(dtype=problem.dtype))
    geometry, positions, size = problem.geometry, Positions(problem), problem.dtype.itemsize
    threads = int(max(1, min(threads, budget / _THREAD_BYTES)))
    blocking = _choose(positions, budget / threads, threads)
    block, task_cycles, costs = blocking.block, blocking.task_cycles(), machine.current.costs
    # Groups of one task share its tables, but leave enough tasks to even out the threads.
    most_groups = min(geometry.groups * blocking.tasks / (8 * threads), 500_000 / task_cycles)
    most_bundles = int(max(most_groups, TASK_CYCLES / task_cycles) / blocking.bundle)
    bundles = even_block(ceil_div(geometry.groups, blocking.bundle), most_bundles)
    group_block = bundles * blocking.bundle
    tasks = blocking.tasks * ceil_div(geometry.groups, group_block)
    scratch = Scratch(threads_that_fit(min(threads, tasks), budget, blocking.thread_bytes))

    if blocking.packer:
        row_pitch = blocking.channels * geometry.taps * size
        taps = weights.packed_taps(problem, size)
        matrix = PlanarWeights(taps, 0, row_pitch, is_converted=True, packer=blocking.packer)
    elif is_packed:
        row_pitch = geometry.group_inputs * geometry.taps * size
        taps, group_pitch = weights.packed_taps(problem, size), geometry.group_outputs * row_pitch
        matrix = PlanarWeights(taps, group_pitch, row_pitch, is_converted=False, packer=_NULL)
    else:
        group_stride, row_stride, channel_stride = weights.weight_strides(problem)
        taps = weight_taps(geometry, channel_stride, problem.w.strides[2:])
        matrix = PlanarWeights(taps, group_stride, row_stride, is_converted=False, packer=_NULL)
    plain = kernels or gemm.microkernels(problem.dtype, blocking.shape)
    direct_share = 0 if kernels else blocking.direct_share()
    final = gemm.microkernels(problem.dtype, blocking.shape, epilogue.variant(problem.epilogue))
    job = PlanarJob(
        grid=block.grid,
        groups=Split(geometry.groups, group_block),
        bundle=blocking.bundle,
        outputs=block.split_channels(geometry.group_outputs, blocking.rows),
        inputs=Split(geometry.group_inputs, blocking.channels),
        source=PlanarInput(
            window=block.input_window(),
            taps=block.taps(),
            block_bytes=blocking.block_bytes,
            allows_in_place=_allows_in_place(problem),
            taps_in_place=taps_in_place(positions),
            ahead_bytes=blocking.ahead_bytes(),
        ),
        weights=matrix,
        result=block.output_window(Action.STORE, blocking.phase_pitch),
        phase_pitch=blocking.phase_pitch,
        item_size=size,
        kernels=plain,
        final_kernels=final if direct_share else plain,
        direct_share=direct_share,
        fetches_result=gemm.fetches_result(
            problem, blocking.shape, blocking.channels * geometry.taps
        ),
        bands=1 if gemm.misses_caches(problem) else _BANDS,
        buffers=blocking.reserve(scratch),
    )
    reads = [] if not geometry.in_channels else ["x"] if kernels else ["x", "w"]
    cycles = task_cycles * blocking.tasks * geometry.groups + tasks * costs.task
    cycles += array_cycles(problem, ceil_div(geometry.group_outputs, blocking.rows))
    far = machine.current.far_bytes(weights.packed_bytes(problem))
    cycles += block.grid.tiles * costs.scratch_byte * far
    operands = [*reads, *result_operands(problem)]
    run = Launch(planar.convolve_tile(), job, conv_operands(*operands), tasks, scratch, cycles)
    return single(run, block.extents[positions.batch_axis])


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    """Pack the weights in rows once, if they do not lie so and there is room."""
    geometry, w, dtype = problem.geometry, problem.w, problem.dtype
    _, row_stride, channel_stride = weights.weight_strides(problem)
    is_by_rows = abs(channel_stride) <= abs(row_stride) or min(geometry.weight_shape[:2]) <= 4
    if w.dtype == dtype and is_by_rows:
        return launch(problem, budget, threads)

    nbytes = weights.packed_bytes(problem)
    left = beside_packed(problem, nbytes, budget)
    ample = min(budget / 2, threads * _SUMS_SHARE * machine.current.l2_bytes)
    if left < max(minimum_bytes(problem), ample):
        return launch(problem, budget, threads)
    packing = weights.packing(problem, left, threads)
    if not problem.keeps(nbytes) and packing.schedule.nbytes > left:
        return launch(problem, budget, threads)
    product = launch(problem, left, threads, is_packed=True)
    return with_packing(packing, product.bound(w="packed"), problem.keeps(nbytes))
