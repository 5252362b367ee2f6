"""The list of CUDA algorithms, and a call's schedule under a budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from convws._core.geometry import Geometry, Layout, Problem
from convws._core.plan import Selection
from convws._cuda import im2col, implicit, launches, nests
from convws._cuda.nests import Nest
from convws._cuda.schedule import ALIGNMENT, Launch, Operand, Operands, Schedule
from convws._cuda.scratch import Room, Scratch, least_room


class Algorithm(Protocol):
    def sample_columns(self, geometry: Geometry) -> int:
        """The elements of scratch that each sample of a batch tile takes."""

    def forward(
        self,
        problem: Problem,
        x: Operand,
        w: Operand,
        bias: Operand | None,
        y: Operand,
        scratch: Scratch,
    ) -> Iterator[Launch]:
        """A convolution, or its transpose, which folds a padding mode's elements back."""

    def weight_gradient(
        self,
        problem: Problem,
        x: Operand,
        y: Operand,
        dw: Operand,
        accumulate: bool,
        scratch: Scratch,
    ) -> Iterator[Launch]:
        """That of a convolution."""


_ALGORITHMS: dict[str, Algorithm] = {"implicit": implicit, "im2col": im2col}

# Tables and partial sums each get this share of a sample's columns before the batch tile grows, or
# a budget that the columns happen to fill would leave them at their slowest.
_SHARE = 1 / 32


def check_algorithm(algorithm: str) -> None:
    if algorithm not in (known := ("auto", *_ALGORITHMS)):
        raise ValueError(
            f"algorithm must be one of {', '.join(map(repr, known))} on CUDA; "
            f"got {algorithm!r}, which only the CPU has"
        )


def _named(algorithm: str) -> str:
    # im2col runs the same product as the implicit algorithm, after more work and in more memory.
    return "implicit" if algorithm == "auto" else algorithm


def _has_products(geometry: Geometry) -> bool:
    return 0 not in geometry.input_shape + geometry.output_shape


def _given(operands: Operands, name: str) -> Operand:
    operand = operands[name]
    assert operand is not None
    return operand


def _fit(
    problem: Problem,
    name: str,
    budget: float,
    run: Callable[[Operands, Scratch], Iterator[Launch]],
    *,
    multiplies: bool,
    positions: int,
    gradients: Sequence[Nest] = (),
) -> Selection:
    """Divide the budget. Tables of `positions` would do each nest in one tile; 0 needs none."""
    geometry, dtype = problem.geometry, problem.dtype
    sample = _ALGORITHMS[name].sample_columns(geometry) if multiplies else 0
    room = least_room(dtype, geometry.taps if multiplies else 1)._replace(columns=sample)
    if not positions:
        room = Room(dtype, 0, 0)
    minimum, batch_tile = room.nbytes, max(geometry.batch, 1)
    budget = max(budget, minimum)
    partials = [launches.wanted_partials(nest, dtype) for nest in gradients]

    if sample:
        sample_bytes = sample * dtype.itemsize
        share = min(sample_bytes * geometry.batch, budget - minimum) * _SHARE
        ample = room.with_positions(positions, minimum + share)
        ample = ample.with_partials(partials, ample.nbytes + share)
        more = max(0, budget - ample.nbytes - ALIGNMENT) / sample_bytes
        batch_tile = int(min(geometry.batch, 1 + more))
        room = room._replace(columns=sample * batch_tile)
    if positions:
        room = room.with_positions(positions, (room.nbytes + budget) / 2)
        room = room.with_partials(partials, budget).with_positions(positions, budget)

    schedule = Schedule(room.buffers, lambda operands, arrays: run(operands, room.filled(arrays)))
    return Selection(name, batch_tile, schedule.buffers, minimum, schedule)


def _output(
    name: str, problem: Problem, operands: Operands, roles: Sequence[str], scratch: Scratch
) -> Iterator[Launch]:
    """Compute the output of `problem`. `roles` has the names of its input and of its output."""
    geometry, bias = problem.geometry, operands.get("bias")
    if 0 in geometry.output_shape:
        return
    x, y = roles
    if _has_products(geometry):
        source, w, target = (_given(operands, role) for role in (x, "w", y))
        yield from _ALGORITHMS[name].forward(problem, source, w, bias, target, scratch)
    else:
        nest = nests.bias_only(geometry.output_shape, nests.element_strides(problem.y))
        yield from launches.correlate(nest, None, None, bias, _given(operands, y), scratch)


def _output_positions(geometry: Geometry) -> int:
    return 0 if 0 in geometry.output_shape else math.prod(geometry.output_shape[2:])


def select_forward(problem: Problem, algorithm: str, budget: float) -> Selection:
    name, geometry = _named(algorithm), problem.geometry

    def run(operands: Operands, scratch: Scratch) -> Iterator[Launch]:
        return _output(name, problem, operands, ("x", "y"), scratch)

    multiplies = _has_products(geometry)
    positions = max(_output_positions(geometry), geometry.positions * multiplies)
    return _fit(problem, name, budget, run, multiplies=multiplies, positions=positions)


def _channel_sums(forward: Problem) -> Nest:
    """The bias gradient, as that of a depthwise layer of one tap whose input is all ones."""
    nest = nests.bias_only(forward.geometry.output_shape, nests.element_strides(forward.y))
    return nest._replace(groups=nest.groups._replace(weight=1), inputs=nests.Loop(1))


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
    sums_weights = "w" in needs and _has_products(geometry)
    sums_bias = "bias" in needs and 0 not in geometry.output_shape

    def run(operands: Operands, scratch: Scratch) -> Iterator[Launch]:
        if "x" in needs:
            yield from _output(name, adjoint, {**operands, "bias": None}, ("y", "dx"), scratch)

        if sums_weights:
            roles = ("y", "x", "dw") if geometry.transposed else ("x", "y", "dw")
            fine, coarse, dw = (_given(operands, role) for role in roles)
            algorithm = _ALGORITHMS[name]
            yield from algorithm.weight_gradient(weights, fine, coarse, dw, accumulate, scratch)
        elif "w" in needs and not accumulate and (size := math.prod(geometry.weight_shape)):
            yield from launches.zeros(dtype, _given(operands, "dw"), size)

        if sums_bias:
            nest = _channel_sums(forward)._replace(accumulate=accumulate)
            y, dbias = _given(operands, "y"), _given(operands, "dbias")
            yield from launches.weight_gradient(nest, None, y, dbias, scratch)
        elif "bias" in needs and not accumulate and geometry.out_channels:
            yield from launches.zeros(dtype, _given(operands, "dbias"), geometry.out_channels)

    multiplies = bool(needs & {"x", "w"}) and _has_products(geometry)
    positions = max(
        geometry.positions * multiplies,
        _output_positions(adjoint.geometry) * ("x" in needs),
        _output_positions(geometry) * sums_bias,
    )
    gradients = [implicit.product(weights)] if sums_weights else []
    gradients += [_channel_sums(forward)] if sums_bias else []
    return _fit(
        forward, name, budget, run, multiplies=multiplies, positions=positions, gradients=gradients
    )
