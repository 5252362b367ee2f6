"""Classic im2col: build `columns[sample, channel, tap, position]`, and multiply it by the weights.

    convolution:  y[output channel, position] = w @ columns[(input channel, tap), position]
    transposed:   columns[(output channel, tap), position] = w.T @ x, then col2im gathers them

im2col and col2im are depthwise nests whose taps move through the columns instead of the weights.
"""

import itertools
import operator
from collections.abc import Iterator

from convws._core.geometry import Axis, Geometry, Problem, Shape
from convws._cuda import launches, nests
from convws._cuda.nests import Elements, Nest, dense_strides, element_strides
from convws._cuda.schedule import Launch, Operand
from convws._cuda.scratch import Scratch


def sample_columns(geometry: Geometry) -> int:
    """The elements of scratch that each sample of a batch tile takes."""
    channels = geometry.out_channels if geometry.transposed else geometry.in_channels
    return channels * geometry.taps * geometry.positions


def _column_strides(geometry: Geometry) -> tuple[Shape, Shape]:
    """The strides of the columns as an image for each tap, and of their taps as weights."""
    conv = geometry.adjoint() if geometry.transposed else geometry
    kernel, coarse = conv.weight_shape[2:], conv.output_shape[2:]
    sample, channel, *rest = dense_strides((conv.batch, conv.in_channels, *kernel, *coarse))
    return (sample, channel, *rest[len(kernel) :]), (0, 0, *rest[: len(kernel)])


def _depthwise(geometry: Geometry, channels: int) -> Geometry:
    return geometry._replace(in_channels=channels, out_channels=channels, groups=channels)


def _move_taps(nest: Nest, operand: str) -> Nest:
    """Make what a nest would add to the weight's offset go to another operand's."""
    loops = (
        loop._replace(weight=0, **{operand: getattr(loop, operand) + loop.weight})
        for loop in nest.loops
    )
    start = getattr(nest, operand) + nest.weight
    return nest.with_loops(loops)._replace(weight=0, **{operand: start})


def _unfolding(problem: Problem) -> Nest:
    geometry = _depthwise(problem.geometry, problem.geometry.in_channels)
    image, taps = _column_strides(geometry)
    return _move_taps(
        nests.convolution(geometry, element_strides(problem.x), taps, image), "target"
    )


def product(problem: Problem) -> Nest:
    """A convolution that reads its columns: every tap meets the same element of its own image."""
    image, taps = _column_strides(problem.geometry)
    w, y = element_strides(problem.w), element_strides(problem.y)
    nest = nests.convolution(problem.geometry, image, w, y)
    walks = tuple(
        walk._replace(
            positions=walk.positions._replace(element=1),
            taps=walk.taps._replace(element=0, source=taps[a]),
            elements=Elements(walk.positions.size, image[a]),
        )
        for a, walk in enumerate(nest.walks, 2)
    )
    return nest._replace(walks=walks)


def _transposed_products(problem: Problem) -> Iterator[Nest]:
    """One product where channels and taps are a single axis of `w`, or else one for each tap."""
    geometry = problem.geometry
    image, taps = _column_strides(geometry)
    x, w = element_strides(problem.x), element_strides(problem.w)
    pointwise = geometry._replace(axes=tuple(Axis(axis.size, axis.size) for axis in geometry.axes))
    if problem.w.flattens(geometry.weight_shape, 1):
        pointwise = pointwise._replace(out_channels=geometry.out_channels * geometry.taps)
        rows = (image[0], geometry.positions, *image[2:])
        yield from nests.transposition(pointwise, x, (w[0], 1, *w[2:]), rows)
        return
    (nest,) = nests.transposition(pointwise, x, w, image)
    for tap in itertools.product(*(range(axis.kernel) for axis in geometry.axes)):
        weight, target = (sum(map(operator.mul, tap, strides[2:])) for strides in (w, taps))
        yield nest._replace(weight=weight, target=target)


def _foldings(problem: Problem) -> Iterator[Nest]:
    geometry = _depthwise(problem.geometry, problem.geometry.out_channels)
    image, taps = _column_strides(geometry)
    for nest in nests.transposition(geometry, image, taps, element_strides(problem.y)):
        yield _move_taps(nest, "source")


def _batch_tiles(
    problem: Problem, x: Operand, y: Operand, scratch: Scratch
) -> Iterator[tuple[Problem, Operand, Operand]]:
    geometry = problem.geometry
    samples = scratch.capacity.columns // sample_columns(geometry)
    x_stride, y_stride = element_strides(problem.x)[0], element_strides(problem.y)[0]
    for first in range(0, geometry.batch, samples):
        yield (
            problem._replace(
                geometry=geometry._replace(batch=min(samples, geometry.batch - first))
            ),
            x._replace(offset=x.offset + first * x_stride),
            y._replace(offset=y.offset + first * y_stride),
        )


def forward(
    problem: Problem, x: Operand, w: Operand, bias: Operand | None, y: Operand, scratch: Scratch
) -> Iterator[Launch]:
    """A convolution, or its transpose, which folds a padding mode's elements back."""
    columns = Operand(scratch.columns)
    for tile, x_tile, y_tile in _batch_tiles(problem, x, y, scratch):
        if problem.geometry.transposed:
            products = _transposed_products(tile)
            yield from launches.correlate(products, x_tile, w, None, columns, scratch)
            yield from launches.correlate(_foldings(tile), columns, None, bias, y_tile, scratch)
        else:
            yield from launches.unfold(_unfolding(tile), x_tile, columns, scratch)
            yield from launches.correlate([product(tile)], columns, w, bias, y_tile, scratch)


def weight_gradient(
    problem: Problem, x: Operand, y: Operand, dw: Operand, accumulate: bool, scratch: Scratch
) -> Iterator[Launch]:
    """Write a convolution's weight gradient to `dw`, or add it if `accumulate`."""
    columns = Operand(scratch.columns)
    for index, (tile, x_tile, y_tile) in enumerate(_batch_tiles(problem, x, y, scratch)):
        nest = product(tile)._replace(accumulate=accumulate or index > 0)
        yield from launches.unfold(_unfolding(tile), x_tile, columns, scratch)
        yield from launches.weight_gradient(nest, columns, y_tile, dw, scratch)
