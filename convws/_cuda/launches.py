"""Nests as kernel launches: for each tile, its tables and then its arithmetic."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from convws._core.geometry import DType, Layout, Shape, ceil_div, round_up
from convws._cuda import splitting, tiles
from convws._cuda.arguments import INDEX, PHASES, Dims, LaunchPhase, MatrixStrides, Options, typed
from convws._cuda.nests import Nest, NestLoop
from convws._cuda.schedule import Kernel, Launch, Operand, Span
from convws._cuda.scratch import Scratch
from convws._cuda.tables import Starts, spatial_axis
from convws._cuda.tiles import for_items

_ONCE = NestLoop(1)


class _MatrixArg(NamedTuple):
    span: Span
    strides: MatrixStrides
    start: int


def _stride(loop: NestLoop, operand: str) -> int:
    """Return a loop's stride, or 0 for a single turn, whose stride may not fit 32 bits."""
    return getattr(loop, operand) if loop.size > 1 else 0


def _window(operand: Operand, low: int, high: int) -> Operand:
    """The same operand, in a span where 32 bits reach its offsets from `low` to `high`."""
    span, offset = operand
    if span.size <= splitting.MAX_ELEMENTS:
        return operand
    return Operand(span.part(offset + low, high - low + 1), -low)


def _matrix(
    nest: Nest, name: str, operand: Operand, row: NestLoop, column: NestLoop, depth: NestLoop
) -> _MatrixArg:
    start, low, high = splitting.extent(nest, name)
    span, offset = _window(operand, low, high)
    strides = (_stride(loop, name) for loop in (nest.groups, row, column, depth))
    return _MatrixArg(span, typed(MatrixStrides(*strides)), offset + start)


def _phase(
    nest: Nest, at: Starts, matrices: Sequence[_MatrixArg], is_gradient: bool = False
) -> LaunchPhase:
    positions = nest.positions, 1, at.position_offsets
    taps = nest.taps, nest.positions, at.tap_offsets
    column, depth = (taps, positions) if is_gradient else (positions, taps)
    return typed(LaunchPhase(*column, *depth, at.elements, *(matrix.start for matrix in matrices)))


def _tiles_that_fit(nest: Nest, scratch: Scratch) -> Iterator[Nest]:
    return splitting.tiles(nest, scratch.capacity.taps, scratch.capacity.positions)


def _least_stride(nest: Nest, operand: str, *loops: NestLoop, spatial: str = "") -> float:
    """The least stride in `operand` among `loops` and the `spatial` ones: positions or taps."""
    steps = [getattr(loop, operand) for loop in loops if loop.size > 1]
    for walk in nest.walks if spatial else ():
        loop = getattr(walk, spatial)
        if loop.size > 1:
            # Neighbouring elements share a cache line even at a stride or dilation above one.
            in_elements = walk.elements.stride if operand == "source" and loop.element else 0
            steps.append(getattr(loop, operand) + in_elements)
    return min(map(abs, steps), default=math.inf)


class _Correlation:
    """One tile of a nest, as the operands of a forward kernel."""

    def __init__(
        self,
        nest: Nest,
        source: Operand | None,
        weight: Operand | None,
        bias: Operand | None,
        target: Operand,
    ) -> None:
        samples, groups, outputs, inputs = nest.samples, nest.groups, nest.outputs, nest.inputs
        # A kernel needs a pointer even where it reads nothing.
        x = w = y = _matrix(nest, "target", target, outputs, samples, _ONCE)
        if source and inputs.size:
            x = _matrix(nest, "source", source, _ONCE, samples, inputs)
        if weight and inputs.size:
            w = _matrix(nest, "weight", weight, outputs, _ONCE, inputs)
        first = groups.start * groups.bias + outputs.start
        last = first + (groups.size - 1) * groups.bias + outputs.size - 1
        biases, bias_offset = _window(bias, first, last) if bias else (y.span, -first)

        continues = inputs.start > 0 or any(walk.taps.start for walk in nest.walks)
        accumulate = nest.accumulate or continues
        along_positions = _least_stride(nest, "source", samples, spatial="positions")
        along_taps = _least_stride(nest, "weight", inputs, spatial="taps")
        self.options = Options(
            accumulate=accumulate,
            has_bias=bias is not None and not accumulate,
            bias_start=bias_offset + first,
            bias_group=_stride(groups, "bias"),
            left_along_depth=along_taps <= _least_stride(nest, "weight", outputs),
            right_along_depth=_least_stride(nest, "source", inputs) < along_positions,
            along_groups=_least_stride(nest, "source", groups) < along_positions,
        )
        self.nest, self.matrices, self.is_weighted = nest, (w, x, y), weight is not None
        self.spans = w.span, x.span, biases, y.span

    def may_join(self, other: "_Correlation") -> bool:
        """Whether the two differ only in their walks, and neither adds to what the other writes."""
        is_alike = self.nest.loops[:4] == other.nest.loops[:4] and self.spans == other.spans
        return is_alike and not (self.options.accumulate or other.options.accumulate)

    def records(self, part_depth: int) -> tuple[Any, ...]:
        samples, groups, outputs, inputs = (loop.size for loop in self.nest.loops[:4])
        sizes = Dims(groups, outputs, samples, inputs, parts=1, part_depth=part_depth)
        return typed(sizes), *(matrix.strides for matrix in self.matrices), typed(self.options)


def _launch_bundle(bundle: Sequence[_Correlation], scratch: Scratch) -> Iterator[Launch]:
    """Launch the phases of a transposed convolution, or any such tiles, as rows of one grid."""
    dtype, tables, nests = scratch.capacity.dtype, scratch.tables, [each.nest for each in bundle]
    yield from tables.provide(nests)
    lead = max(bundle, key=lambda each: each.nest.taps)
    samples, groups, outputs, inputs = (loop.size for loop in lead.nest.loops[:4])
    positions, depth = max(nest.positions for nest in nests), inputs * lead.nest.taps
    phases = [_phase(each.nest, tables[each.nest], each.matrices) for each in bundle]
    phases += phases[:1] * (PHASES - len(phases))  # pad, so one kernel serves any number of phases
    args = *lead.spans, tables.span, *lead.records(depth), tuple(phases)

    products, columns = groups * len(bundle), samples * positions
    tile, blocks, _ = tiles.partition(dtype, products, outputs, columns, depth)
    if tile:
        grid = blocks // len(bundle), len(bundle)
        yield Launch(Kernel("product", (dtype, tile)), grid, tile.threads, args)
    else:
        items = ceil_div(samples, tiles.QUAD) * groups * outputs * positions
        yield for_items(Kernel("direct", (dtype, lead.is_weighted)), items, args, len(bundle))


def _stencil(work: _Correlation, dtype: DType) -> Launch | None:
    """Return a launch that needs no tables, if the nest is a small depthwise one in a plane."""
    nest = work.nest
    is_plain = work.is_weighted and not nest.accumulate
    is_plain &= all(walk.elements.mode == "zeros" for walk in nest.walks)
    is_depthwise = nest.inputs.size == 1 and nest.outputs.size <= tiles.MOST_UNTILED_ROWS
    if not (is_plain and is_depthwise and len(nest.walks) == 2):
        return None
    down, across = map(spatial_axis, nest.walks)
    taps = down.taps
    if taps != across.taps or any(walk.taps.source for walk in nest.walks):  # as im2col's have
        return None
    stride, rest = divmod(abs(down.step), abs(down.tap_step))
    reaches = (
        abs(a.origin) + a.positions * abs(a.step) + taps * abs(a.tap_step) for a in (down, across)
    )
    is_small = max(*reaches, *(span.size for span in work.spans)) <= splitting.MAX_ELEMENTS
    if rest or (taps, stride) not in tiles.STENCILS or not is_small:
        return None

    w, x, y = (matrix.start for matrix in work.matrices)
    x -= sum(axis.anchor * axis.element_stride for axis in (down, across))
    if down.tap_step < 0:  # go up the rows, so that positions and taps move the same way
        last, pitch = down.positions - 1, down.position_stride
        y += last * pitch
        down = down._replace(origin=down.origin + last * down.step, position_stride=-pitch)
    strips = ceil_div(down.positions, tiles.STENCIL_ROWS) * across.positions
    items = math.prod(loop.size for loop in nest.loops[:3]) * strips
    args = *work.spans, *work.records(0), *map(INDEX, (w, x, y)), typed(down), typed(across)
    return for_items(Kernel("stencil", (dtype, taps, stride)), items, args)


def correlate(
    nests: Iterable[Nest],
    source: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    target: Operand,
    scratch: Scratch,
) -> Iterator[Launch]:
    """Compute the nests' targets. No `weight` means weights of 1; no inputs, only the bias."""
    bundle: list[_Correlation] = []
    for whole in nests:
        is_whole = splitting.fits(whole)
        work = _Correlation(whole, source, weight, bias, target) if is_whole else None
        if work and (stencil := _stencil(work, scratch.capacity.dtype)):
            yield from _launch_bundle(bundle, scratch) if bundle else ()
            yield stencil
            bundle = []
            continue
        for nest in _tiles_that_fit(whole, scratch):
            work = _Correlation(nest, source, weight, bias, target)
            fits = scratch.tables.has_room_for([nest, *(each.nest for each in bundle)])
            if bundle and not (fits and len(bundle) < PHASES and work.may_join(bundle[0])):
                yield from _launch_bundle(bundle, scratch)
                bundle = []
            bundle.append(work)
    yield from _launch_bundle(bundle, scratch) if bundle else ()


def unfold(whole: Nest, source: Operand, target: Operand, scratch: Scratch) -> Iterator[Launch]:
    """Copy the elements of a depthwise nest whose taps move through the target."""
    for nest in _tiles_that_fit(whole, scratch):
        x = _matrix(nest, "source", source, _ONCE, nest.samples, _ONCE)
        columns = _matrix(nest, "target", target, _ONCE, nest.samples, _ONCE)
        yield from scratch.tables.provide([nest])
        samples, channels = nest.samples.size, nest.groups.size
        phase = _phase(nest, scratch.tables[nest], (x, x, columns))
        args = x.span, columns.span, scratch.tables.span, INDEX(samples), INDEX(channels)
        yield for_items(
            Kernel("unfold", (scratch.capacity.dtype,)),
            samples * channels * nest.positions,
            (*args, x.strides, columns.strides, phase),
        )


def _partition_gradient(nest: Nest, dtype: DType, most_parts: int) -> tiles.Partition:
    columns, depth = nest.inputs.size * nest.taps, nest.samples.size * nest.positions
    return tiles.partition(dtype, nest.groups.size, nest.outputs.size, columns, depth, most_parts)


def wanted_partials(nest: Nest, dtype: DType) -> tuple[int, int]:
    """The partial sums with which a weight gradient would fill the GPU, and the size of one."""
    size = nest.groups.size * nest.outputs.size * nest.inputs.size * nest.taps
    most = min(tiles.MOST_PARTS, splitting.MAX_ELEMENTS // size)
    return _partition_gradient(nest, dtype, most).parts, size


def weight_gradient(
    whole: Nest, source: Operand | None, target: Operand, weight: Operand, scratch: Scratch
) -> Iterator[Launch]:
    """Sum `source * target`, or `target` alone, into a nest's weights, which are dense."""
    dtype = scratch.capacity.dtype
    wanted, size = wanted_partials(whole, dtype)
    parts = max(1, min(wanted, scratch.capacity.partials // size))
    sums = Operand(scratch.partials) if parts > 1 else weight

    for nest in _tiles_that_fit(whole, scratch):
        samples, outputs, inputs = nest.samples, nest.outputs, nest.inputs
        y = x = _matrix(nest, "target", target, outputs, _ONCE, samples)
        if source:
            x = _matrix(nest, "source", source, _ONCE, inputs, samples)
        w = _matrix(nest, "weight", sums, outputs, inputs, _ONCE)
        w_strides = typed(w.strides._replace(depth=size if parts > 1 else 0))
        part_depth = round_up(ceil_div(samples.size * nest.positions, parts), tiles.DEPTH)
        sizes = Dims(nest.groups.size, outputs.size, inputs.size, samples.size, parts, part_depth)
        continues = samples.start > 0 or any(walk.positions.start for walk in nest.walks)
        y_stride = _least_stride(nest, "target", samples, spatial="positions")
        x_stride = _least_stride(nest, "source", samples, spatial="positions")
        options = Options(
            accumulate=continues or (nest.accumulate and parts == 1),
            left_along_depth=y_stride <= _least_stride(nest, "target", outputs),
            right_along_depth=x_stride <= _least_stride(nest, "source", inputs),
        )

        yield from scratch.tables.provide([nest])
        phase = _phase(nest, scratch.tables[nest], (y, x, w), is_gradient=True)
        args = (
            *(y.span, x.span, w.span, w.span, scratch.tables.span, typed(sizes)),
            *(y.strides, x.strides, w_strides, typed(options), (phase,) * PHASES),
        )
        # Every tile writes every part, if only with zeros.
        tile, blocks, _ = _partition_gradient(nest, dtype, parts)
        if tile:
            kernel, threads = Kernel("product", (dtype, tile)), tile.threads
        else:
            kernel, threads = Kernel("dots", (dtype, source is not None)), tiles.THREADS
        yield Launch(kernel, (blocks * parts, 1), threads, args)

    if parts > 1:
        yield _total(dtype, scratch.partials, parts, weight, size, whole.accumulate)


def _total(
    dtype: DType, partials: Span, parts: int, result: Operand, size: int, accumulate: bool
) -> Launch:
    span, start = _window(result, 0, size - 1)
    args = partials, span, *map(INDEX, (start, size, parts, accumulate))
    return for_items(Kernel("total", (dtype,)), size, args)


def zeros(dtype: DType, result: Span) -> Iterator[Launch]:
    for start in range(0, result.size, splitting.MAX_ELEMENTS):
        part = result.part(start, min(result.size - start, splitting.MAX_ELEMENTS))
        yield _total(dtype, part, 0, Operand(part), part.size, False)


def gather(name: str, shape: Shape, layout: Layout, target: Span) -> Iterator[Launch]:
    """Fill `target` with the elements of an operand, in C order, and convert them."""
    source = Operand.of(name, shape, layout)
    sizes = tuple(map(np.int64, shape[::-1]))
    steps = tuple(np.int64(stride // layout.dtype.itemsize) for stride in layout.strides[::-1])
    if count := math.prod(shape):
        args = source.span, target, np.int64(source.offset), np.int64(count), sizes, steps
        yield for_items(Kernel("gather"), count, args)
