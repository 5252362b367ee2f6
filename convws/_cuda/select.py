"""A call's schedule on a GPU, under a budget.

The implicit algorithm runs a layer's nests as they are: the column matrix is only addressed,
through a table of offsets. The table is shared by all samples and channels. A small budget narrows
it to fewer positions, which costs launches but does not change a convolution's bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from convws._core.geometry import Geometry, Layout, Problem
from convws._core.plan import Buffer, Selection
from convws._cuda import im2col, launches, nests
from convws._cuda.nests import Nest
from convws._cuda.schedule import ALIGNMENT, Launch, Operand, Schedule, Span, scratch_bytes
from convws._cuda.scratch import Capacity, Scratch, least_capacity

ALGORITHMS = ("implicit", "im2col")
DTYPES = tuple(map(np.dtype, ("float16", "float32", "float64")))

# Tables and partial sums each get this share of a sample's columns before the batch tile grows.
# Otherwise columns that just fill the budget would leave them at their smallest and slowest.
_SHARE = 1 / 32


def check_algorithm(algorithm: str) -> None:
    if algorithm not in (known := ("auto", *ALGORITHMS)):
        raise ValueError(
            f"algorithm must be one of {', '.join(map(repr, known))} on CUDA; "
            f"got {algorithm!r}, which only the CPU has"
        )


def _named(algorithm: str) -> str:
    # im2col runs the same product as the implicit algorithm, after more work and in more memory.
    return "implicit" if algorithm == "auto" else algorithm


def _has_products(geometry: Geometry) -> bool:
    return 0 not in geometry.input_shape + geometry.output_shape


def _fit(
    problem: Problem,
    name: str,
    budget: float,
    run: Callable[[Scratch], Iterator[Launch]],
    *,
    multiplies: bool,
    positions: int,
    gradients: Sequence[Nest] = (),
    sums: int = 0,
) -> Selection:
    """Divide the budget. Tables of `positions` would hold those of all the nests; 0 needs none."""
    geometry, dtype = problem.geometry, problem.dtype
    sample = im2col.sample_columns(geometry) if multiplies and name == "im2col" else 0
    taps = geometry.taps if multiplies else 1
    capacity = least_capacity(dtype, taps)._replace(columns=sample, sums=sums)
    if not positions:
        capacity = Capacity(dtype, 0, 0)
    minimum, batch_tile = capacity.nbytes, max(geometry.batch, 1)
    budget = max(budget, minimum)
    partials = [launches.wanted_partials(nest, dtype) for nest in gradients]

    if sample:
        sample_bytes = sample * dtype.itemsize
        share = min(sample_bytes * geometry.batch, budget - minimum) * _SHARE
        ample = capacity.with_positions(positions, minimum + share)
        ample = ample.with_partials(partials, ample.nbytes + share)
        more = max(0, budget - ample.nbytes - ALIGNMENT) / sample_bytes
        batch_tile = int(min(geometry.batch, 1 + more))
        capacity = capacity._replace(columns=sample * batch_tile)
    if positions:
        capacity = capacity.with_positions(positions, (capacity.nbytes + budget) / 2)
        capacity = capacity.with_partials(partials, budget).with_positions(positions, budget)

    schedule = Schedule(capacity.buffers, lambda: run(capacity.new_scratch()))
    return Selection(name, batch_tile, schedule.buffers, minimum, schedule)


def _output(
    name: str, problem: Problem, roles: tuple[str, str], bias: Operand | None, scratch: Scratch
) -> Iterator[Launch]:
    """Compute the output of `problem`. `roles` has the names of its input and of its output."""
    geometry = problem.geometry
    if 0 in geometry.output_shape:
        return
    x = Operand.of(roles[0], geometry.input_shape, problem.x)
    w = Operand.of("w", geometry.weight_shape, problem.w)
    y = Operand.of(roles[1], geometry.output_shape, problem.y)
    if not _has_products(geometry):
        nest = nests.bias_only(geometry.output_shape, nests.element_strides(problem.y))
        yield from launches.correlate([nest], None, None, bias, y, scratch)
    elif name == "im2col":
        yield from im2col.forward(problem, x, w, bias, y, scratch)
    else:
        yield from launches.correlate(nests.of_layer(problem), x, w, bias, y, scratch)


def _output_positions(geometry: Geometry) -> int:
    return 0 if 0 in geometry.output_shape else math.prod(geometry.output_shape[2:])


def _table_positions(name: str, geometry: Geometry) -> int:
    """Count the positions of all tables. im2col has some for its columns too."""
    products = geometry.positions if _has_products(geometry) else 0
    columns = products + 1 if name == "im2col" and products else 0
    return max(_output_positions(geometry), products) + columns


def select_forward(
    problem: Problem, algorithm: str, budget: float, bias: Layout | None = None
) -> Selection:
    """The kernels read a gapless bias of the result's dtype, so any other is copied first."""
    name, geometry, dtype = _named(algorithm), problem.geometry, problem.y.dtype
    shape = (geometry.out_channels,)
    is_ready = bias in (None, Layout.contiguous(dtype, shape)) or 0 in geometry.output_shape
    copies = () if is_ready else (Buffer("converted bias", shape, dtype),)
    span = Span(copies[0].name if copies else "bias", dtype, geometry.out_channels)

    def run(scratch: Scratch) -> Iterator[Launch]:
        if bias and copies:
            yield from launches.gather("bias", shape, bias, span)
        yield from _output(name, problem, ("x", "y"), Operand(span) if bias else None, scratch)

    reserved, multiplies = scratch_bytes(copies), _has_products(geometry)
    positions = _table_positions(name, geometry)
    fitted = _fit(problem, name, budget - reserved, run, multiplies=multiplies, positions=positions)
    schedule = fitted.schedule._replace(buffers=(*copies, *fitted.buffers))
    return fitted._replace(
        buffers=schedule.buffers, minimum=fitted.minimum + reserved, schedule=schedule
    )


def _channel_sums(forward: Problem) -> Nest:
    """The bias gradient, as that of a depthwise layer of one tap whose input is all ones."""
    nest = nests.bias_only(forward.geometry.output_shape, nests.element_strides(forward.y))
    return nest._replace(groups=nest.groups._replace(weight=1), inputs=nests.NestLoop(1))


def select_backward(
    forward: Problem,
    x_result: Layout,
    needs: frozenset[str],
    algorithm: str,
    budget: float,
    accumulate: bool = False,
) -> Selection:
    """`forward.y` is the output's gradient. `accumulate` adds to those of `w` and `bias`.

    The gradients run in turn, in the same scratch.
    """
    name, geometry, dtype = _named(algorithm), forward.geometry, forward.dtype
    adjoint = forward._replace(geometry=geometry.adjoint(), x=forward.y, y=x_result)
    weights = forward.for_weight_gradient()
    results = {
        "w": Span("dw", forward.y.dtype, math.prod(geometry.weight_shape)),
        "bias": Span("dbias", forward.y.dtype, geometry.out_channels),
    }
    is_narrow = forward.y.dtype != dtype
    x = Operand.of("x", geometry.input_shape, forward.x)
    y = Operand.of("y", geometry.output_shape, forward.y)
    fine, coarse = (y, x) if geometry.transposed else (x, y)

    positions = _table_positions(name, adjoint.geometry) if "x" in needs else 0
    summed: dict[str, Nest] = {}  # the gradients of w and the bias, if they have any terms
    if "w" in needs and _has_products(geometry):
        positions += _table_positions(name, weights.geometry) + 1
        summed["w"] = next(nests.of_layer(weights))
    if "bias" in needs and 0 not in geometry.output_shape:
        positions += _output_positions(geometry) + 1
        summed["bias"] = _channel_sums(forward)

    def add_up(need: str, into: Operand, scratch: Scratch) -> Iterator[Launch]:
        if need == "w" and name == "im2col":
            return im2col.weight_gradient(weights, fine, coarse, into, accumulate, scratch)
        source, target = (fine, coarse) if need == "w" else (None, y)
        nest = summed[need]._replace(accumulate=accumulate)
        return launches.weight_gradient(nest, source, target, into, scratch)

    def run(scratch: Scratch) -> Iterator[Launch]:
        if "x" in needs:
            yield from _output(name, adjoint, ("y", "dx"), None, scratch)
        for need, result in results.items():
            if need in summed and is_narrow:  # so that it is rounded only once
                yield from add_up(need, Operand(scratch.sums), scratch)
                dense = Layout.contiguous(dtype, (result.size,))
                yield from launches.gather(scratch.sums.name, (result.size,), dense, result)
            elif need in summed:
                yield from add_up(need, Operand(result), scratch)
            elif need in needs and not accumulate:
                yield from launches.zeros(dtype, result)

    return _fit(
        forward,
        name,
        budget,
        run,
        multiplies=bool(needs & {"x", "w"}) and _has_products(geometry),
        positions=positions,
        gradients=list(summed.values()),
        sums=max((results[need].size for need in summed), default=0) if is_narrow else 0,
    )
