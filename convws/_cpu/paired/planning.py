"""Which layers paired products cover, and the tiles that suit the caches, budget and threads."""

import functools
import itertools
import math
from collections.abc import Iterator

from convws._core.geometry import (
    Axis,
    DType,
    Geometry,
    Problem,
    Shape,
    ceil_div,
    even_block,
    round_up,
)
from convws._core.plan import ALIGNMENT, Buffer
from convws._cpu import machine, panel_tasks
from convws._cpu.implicit.pixel_planning import InputBlock
from convws._cpu.jit.compiler import Kernel
from convws._cpu.jit.simd import Vector
from convws._cpu.launch import Launch
from convws._cpu.micro.epilogue import IDENTITY, USUAL, Constants, variant
from convws._cpu.micro.lookahead import queue_bytes
from convws._cpu.operands import conv_operands, result_operands
from convws._cpu.pack import weights
from convws._cpu.pack.blocks import (
    Positions,
    flatten_pointwise,
    has_native_pixels,
    is_channels_last,
)
from convws._cpu.pack.copies import Action
from convws._cpu.pack.taps import Taps
from convws._cpu.paired import error_bound, products
from convws._cpu.paired.forward import PairedBuffers, PairedJob, PairedOutput, Runs, convolve_tile
from convws._cpu.paired.rows import HEADER_BYTES
from convws._cpu.paired.weights import VECTORS, Panels, scale_panel
from convws._cpu.schedule import (
    Packing,
    Schedule,
    array_cycles,
    beside_packed,
    direct_cycles,
    in_turn,
    is_far,
    single,
    with_packing,
)
from convws._cpu.scratch import INDEX, Scratch, aligned_total, spread

CHOICES = "paired"  # its `Packing.choices`

_LEAST_SIDE, _MOST_DEPTH = 64, 4096  # of the matrix of weights
_LEAST_CHANNELS = 16  # that are worth vectors of their own
_CHAIN = 258  # products between fresh sums: that limits their roundings, and keeps a panel in L1
_TIME_SHARE = 0.77  # of plain products; two thirds would need six instructions in every cycle
_ROWS_SHARE = 1 / 3  # of L2
_LEAST_ROWS, _MOST_ROWS = 96, 512  # of the largest tile
_VECTOR_CYCLES, _ROW_CYCLES = 6, 50  # to gather and scale
_SCALING_CYCLES = 12  # for a vector of weights
_LEAST_BYTES = 64 * 1024  # with less, tiles are too small to gain


def _sides(geometry: Geometry) -> tuple[int, int]:
    """Return the products of an output, and the stride phases."""
    if geometry.transposed:
        return geometry.in_channels, geometry.taps
    return geometry.in_channels * geometry.taps, 1


def _is_tiled(axis: Axis) -> bool:
    """Whether each output of a transposed layer meets exactly one input."""
    is_covered = 0 <= axis.before <= axis.size * axis.stride - axis.output
    return axis.kernel == axis.stride == axis.span and is_covered


def unsupported_reason(problem: Problem) -> str | None:
    geometry, (depth, phases) = problem.geometry, _sides(problem.geometry)
    if problem.dtype.char != "f" or geometry.groups > 1:
        return "it takes float32, in one group"
    if not _LEAST_SIDE <= depth <= _MOST_DEPTH:
        return f"an output must be a sum of {_LEAST_SIDE} to {_MOST_DEPTH} products"
    if geometry.out_channels < (least := max(ceil_div(_LEAST_SIDE, phases), _LEAST_CHANNELS)):
        return f"it takes at least {least} output channels"
    if geometry.transposed and not all(map(_is_tiled, geometry.axes)):
        return "a transposed kernel must be as large as its stride"
    return None


def lower_bounds(problem: Problem) -> tuple[float, float]:
    nbytes = _LEAST_BYTES if machine.current.has_own_adders else math.inf
    return nbytes, _TIME_SHARE * direct_cycles(problem)


def _row_positions(problem: Problem) -> Positions:
    """A transposed layer reads its input as a pointwise one does."""
    if (geometry := problem.geometry).transposed:
        axes = tuple(Axis(axis.size, axis.size) for axis in geometry.axes)
        problem = problem._replace(geometry=geometry._replace(axes=axes, transposed=False))
    return Positions(problem)


def _is_direct(problem: Problem) -> bool:
    """Whether the microkernel can store the result itself."""
    geometry, has_pixels = problem.geometry, has_native_pixels(problem, problem.y)
    is_cropped = geometry.transposed and any(a.output < a.size * a.stride for a in geometry.axes)
    return has_pixels and not is_cropped and variant(problem.epilogue) in USUAL


class _Layer:
    """A problem as a product of matrices."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem = flatten_pointwise(problem)
        geometry, x, size = problem.geometry, problem.x, problem.dtype.itemsize
        self.inputs, self.outputs = _row_positions(problem), Positions(problem)
        self.lanes, (depth, self.phases) = machine.current.lanes(problem.dtype), _sides(geometry)

        # A run is one pixel. With few channels it is a row of taps, of pixels or of one plane.
        last, channels = self.inputs.axes[-1], geometry.in_channels
        is_dense = last.dilation == 1 and last.stride <= last.kernel
        self.joins_taps = is_dense and channels < _LEAST_CHANNELS
        self.is_pixels = not self.joins_taps or (is_channels_last(x) and channels > 1)
        pixel = channels if self.is_pixels else 1
        self.run_length = pixel * (last.kernel if self.joins_taps else 1)
        self.allows_in_place = (
            x.dtype == problem.dtype
            and (x.strides[1] == size or not self.is_pixels)
            and (x.strides[-1] == pixel * size or not self.joins_taps)
        )

        self.row_pitch = spread((depth + self.lanes) * size)
        self.chain = 3 * even_block(ceil_div(depth, 3), _CHAIN // 3)
        number = ceil_div(geometry.out_channels, VECTORS * self.lanes) * self.phases
        line = VECTORS * self.lanes * size
        self.panels = Panels(
            number=number,
            depth=depth,
            line_bytes=line,
            terms=number * depth * line,
            demands=number * (depth + 2) * line,
            errors=error_bound.roundings(problem.dtype, depth, self.chain),
        )
        self.packed_bytes = round_up(self.panels.demands + number * size, ALIGNMENT)

    def run_offsets(self, taps: Taps) -> tuple[int, ...]:
        axes = [[axis.offset(tap) for tap in range(axis.kernel)] for axis in taps.axes]
        if self.joins_taps:
            del axes[-1][1:]
        planes = range(1 if self.is_pixels else self.problem.geometry.in_channels)
        starts = [plane * taps.channel_pitch for plane in planes]
        return tuple(map(sum, itertools.product(starts, *axes)))

    def packing(self, budget: float, threads: int) -> Packing:
        problem, panels, dtype = self.problem, self.panels, self.problem.dtype
        by_taps = (
            problem.geometry.in_channels if self.is_pixels and problem.geometry.taps > 1 else 0
        )
        copying = weights.packing(problem, budget, threads, VECTORS * self.lanes, by_taps)
        task, operands = scale_panel(Vector(dtype, self.lanes)), conv_operands("packed")
        cycles = _SCALING_CYCLES * VECTORS * panels.depth * panels.number
        scaling = Launch(task, panels, operands, panels.number, Scratch(threads), cycles)
        buffer = Buffer("packed weights", (self.packed_bytes // dtype.itemsize,), dtype)
        return Packing(buffer, in_turn(copying.schedule, single(scaling)), CHOICES)


class _PairedBlocking:
    """A size of tile, with the scratch and the time that it takes."""

    def __init__(self, layer: _Layer, extents: Shape) -> None:
        self.layer, self.extents, self.count = layer, extents, math.prod(extents)
        problem, geometry, w = layer.problem, layer.problem.geometry, layer.panels
        self.block = InputBlock(layer.inputs, extents, geometry.in_channels, layer.is_pixels)
        self.tiles, self.panels = self.block.layout.grid.tiles, w.number // layer.phases
        self.is_packed = self.block.is_padded or not layer.allows_in_place
        self.is_direct = _is_direct(problem)
        self.result = layer.outputs.pixel_window(
            Action.STORE, extents, w.line_bytes, is_cropped=geometry.transposed
        )
        sum_bytes = 0 if self.is_direct else layer.phases * self.count * w.line_bytes
        fetched = self.block.nbytes + 2 * sum_bytes if is_far(problem) else 0
        fetched += layer.phases * w.depth * w.line_bytes if problem.is_cold else 0
        self._sizes = {
            "copy lists": self.block.layout.list_bytes() + self.result.table_bytes,
            "row offsets": 16 * self.count,
            "row headers": HEADER_BYTES * self.count,
            "lookahead": queue_bytes(fetched),
            "input block": self.block.nbytes if self.is_packed else 0,
            "rows": self.count * layer.row_pitch,
            "partial sums": self.count * w.line_bytes if layer.chain < w.depth else 0,
            "sums": sum_bytes,
        }
        self.thread_bytes = aligned_total(self._sizes.values())

    def cycles(self, panel_block: int) -> float:
        layer, w, costs = self.layer, self.layer.panels, machine.current.costs
        rows, height = ceil_div(math.prod(layer.inputs.sizes), self.tiles), products.height()
        padded, chains = (
            max(rows, ceil_div(rows, height) * (height - 1)),
            ceil_div(w.depth, layer.chain),
        )
        each_sum = _TIME_SHARE * costs.fma * w.depth + (chains + 2) * costs.accumulator
        tile = w.number * (padded * VECTORS * each_sum + 2 * chains * costs.call)
        tile += costs.weight_byte * machine.current.far_bytes(layer.packed_bytes)
        if not self.is_direct:
            tile += self.panels * layer.outputs.pixel_cycles(self.extents, VECTORS * layer.lanes)
        vectors = w.depth // layer.run_length * ceil_div(layer.run_length, layer.lanes)
        task = costs.task + rows * (_ROW_CYCLES + _VECTOR_CYCLES * vectors)
        task += self.block.layout.load_cycles(self.block.channels) if self.is_packed else 0
        tasks = ceil_div(self.panels, panel_block)
        return self.tiles * (tile + tasks * task) + array_cycles(layer.problem, tasks)

    def largest_share(self, panel_block: int) -> float:
        return panel_block / self.panels * self.count / math.prod(self.layer.inputs.sizes)

    def _output(self) -> PairedOutput:
        problem, axes = self.layer.problem, self.result.axes
        strides = [axis.stride if self.is_direct else axis.pitch for axis in axes]
        phases = ([p * stride for p in range(axis.scale)] for axis, stride in zip(axes, strides))
        epilogue = problem.epilogue if self.is_direct else None
        return PairedOutput(
            window=self.result,
            channels=problem.geometry.out_channels,
            is_direct=self.is_direct,
            constants=Constants.of(epilogue) if epilogue else IDENTITY,
            pitches=tuple(axis.scale * stride for axis, stride in zip(axes, strides)),
            phases=tuple(map(sum, itertools.product(*phases))),
        )

    def launch(self, panel_block: int, threads: int) -> Schedule:
        layer, problem, x = self.layer, self.layer.problem, self.block.source()
        tasks = self.tiles * ceil_div(self.panels, panel_block)
        scratch, dtypes = Scratch(min(threads, tasks)), [INDEX] * 4 + [problem.dtype] * 4
        buffers = PairedBuffers(*map(scratch.per_thread, self._sizes, self._sizes.values(), dtypes))
        job = PairedJob(
            grid=self.block.layout.grid,
            panels=self.block.layout.split_channels(self.panels, panel_block),
            source=x._replace(allows_in_place=layer.allows_in_place),
            inputs=problem.geometry.in_channels,
            runs=Runs(layer.run_length, *map(layer.run_offsets, (x.packed.taps, x.in_place.taps))),
            row_pitch=layer.row_pitch,
            weights=layer.panels,
            is_cold=problem.is_cold,
            is_far=is_far(problem),
            item_size=problem.dtype.itemsize,
            chain=layer.chain,
            kernels=products.microkernels(problem.dtype),
            result=self._output(),
            buffers=buffers,
        )
        operands = conv_operands("x", "packed", *result_operands(problem))
        task = convolve_tile(Vector(problem.dtype, layer.lanes))
        run = Launch(task, job, operands, tasks, scratch, self.cycles(panel_block))
        return single(run, self.extents[layer.inputs.batch_axis])


def kernels(dtype: DType) -> Iterator[Kernel]:
    kind = Vector(dtype, machine.current.lanes(dtype))
    yield from (scale_panel(kind), convolve_tile(kind), *products.microkernels(dtype)[:2])


def _least(layer: _Layer) -> _PairedBlocking:
    return _PairedBlocking(layer, layer.inputs.part_of_a_row(products.height()))


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    layer = _Layer(problem)
    held = 0 if problem.keeps(layer.packed_bytes) else layer.packed_bytes
    return held + max(_least(layer).thread_bytes, layer.packing(0, 1).schedule.nbytes)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    layer = _Layer(problem)
    long_row = 16 if _is_direct(problem) else 8 * layer.lanes

    def tile_of(rows: int) -> _PairedBlocking:
        return _PairedBlocking(layer, layer.inputs.tile_of(rows, long_row))

    row_bytes = max(layer.row_pitch, layer.phases * layer.panels.line_bytes)
    room = int(_ROWS_SHARE * machine.current.l2_bytes / row_bytes)
    left, best = beside_packed(problem, layer.packed_bytes, budget), None
    if budget > minimum_bytes(problem):  # an enlarged call takes one sample at a time
        most = min(max(room, _LEAST_ROWS), _MOST_ROWS)
        best = panel_tasks.fastest(
            panel_tasks.options(tile_of, most, products.height(), left, threads)
        )
    product = (
        best.launch() if best else _least(layer).launch(layer.panels.number // layer.phases, 1)
    )
    return with_packing(layer.packing(left, threads), product, problem.keeps(layer.packed_bytes))
