"""The kernels that apply `matrices` to runs of vectors."""

from typing import Any, NamedTuple

from convws._core.geometry import DType
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    larger_magnitude,
    linear_map,
    load,
    multiply_add,
    prefetch,
    registers,
    splat,
    store,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import opaque
from convws._cpu.winograd.groups import PointGroups
from convws._cpu.winograd.matrices import equal_points, matrix, steps_of


class Values(NamedTuple):
    """The source or the result of a `TransformJob`, with its pitches in bytes."""

    address: int
    pitch: int  # bytes between the values of one transform
    outer: int
    inner: int


class TransformJob(NamedTuple):
    """A transform applied to `outer x inner` runs of vectors."""

    source: Values
    result: Values
    outer: int
    inner: int
    run_bytes: int
    # How far ahead to prefetch, or 0. The values are more streams than the hardware follows.
    source_lead: int
    result_lead: int


@helper
def _fields(values: Values) -> tuple[int, int, int, int]:
    """Read them once, or LLVM loads them again inside the loops."""
    return values.address, values.pitch, values.outer, values.inner


@kernel
def _transform(dtype: DType, lanes: int, role: str, count: int, taps: int, used: int) -> Body:
    (outputs, inputs), is_output = matrix(role, count, taps)[:, :used].shape, role == "output"
    apply = linear_map(steps_of(role, count, taps, used), inputs, outputs)
    kind, vector_bytes, is_input = Vector(dtype, lanes), lanes * dtype.itemsize, role == "input"
    equal = equal_points(count)
    sets, first_of = len(equal), tuple(points[0] for points in equal)
    set_of = tuple(next(i for i in range(sets) if point in equal[i]) for point in range(count))

    @helper
    def fetch(place: int, pitch: int, count: int) -> None:
        for _ in range(count):
            prefetch(place)
            place = opaque(place + pitch)

    @helper
    def add_squares(squares: Any, groups: PointGroups, first_point: int, totals: int) -> None:
        for i in range(sets):
            point = first_point + first_of[i]
            place, weight = totals + groups.owners[point] * vector_bytes, groups.weights[point]
            store(place, multiply_add(squares[i], splat(kind, weight), load(kind, place)))
            unroll()

    def transform(job: TransformJob, bias: int, measures: int, groups: PointGroups) -> None:
        """For outputs, add the run at `bias`. Also measure the points of each inner run.

        Its `measures` are a run of the largest magnitudes; or for inputs, a vector for each of the
        `groups`, to which their squares are added. Whatever is not wanted is 0.
        """
        values, squares, run_bytes = registers(kind, count), registers(kind, sets), job.run_bytes
        x, source_pitch, x_outer, x_inner = _fields(job.source)
        y, result_pitch, y_outer, y_inner = _fields(job.result)
        runs, source_lead, result_lead = job.inner, job.source_lead, job.result_lead
        measure_pitch = groups.number * vector_bytes if is_input and measures else x_inner
        for outer in range(job.outer):
            source, result = x + outer * x_outer, y + outer * y_outer
            measure = measures
            for _ in range(runs):
                at = 0
                for i in range(sets):
                    squares[i] = zeros(kind)
                while at < run_bytes:
                    if source_lead:
                        fetch(source + at + source_lead, source_pitch, inputs)
                    if result_lead:
                        fetch(result + at + result_lead, result_pitch, outputs)
                    place = opaque(source + at)
                    for i in range(inputs):
                        values[i], place = load(kind, place), opaque(place + source_pitch)
                    if is_output and measures:
                        peak = load(kind, measure + at) if outer else zeros(kind)
                        for i in range(inputs):
                            peak = larger_magnitude(peak, absolute(values[i]))
                        store(measure + at, peak)
                    apply(values)
                    if is_input and measures:
                        for i in range(count):
                            own = set_of[i]
                            squares[own] = multiply_add(values[i], values[i], squares[own])
                            unroll()
                    if is_output and bias:
                        for i in range(outputs):
                            values[i] = values[i] + load(kind, bias + at)
                    place = opaque(result + at)
                    for i in range(outputs):
                        store(place, values[i])
                        place = opaque(place + result_pitch)
                    at = opaque(at + vector_bytes)
                if is_input and measures:
                    add_squares(squares, groups, outer * count, measure)
                source, result, measure = (
                    source + x_inner,
                    result + y_inner,
                    measure + measure_pitch,
                )

    return transform


def transform(dtype: DType, lanes: int, role: str, count: int, taps: int, used: int = 0) -> Kernel:
    """Weights may have only `used` of their taps, the rest being zero."""
    if role == "input" or (count == 1 and role == "weights"):  # one serves them all
        return _transform(dtype, lanes, "input", count, 1, count)
    return _transform(dtype, lanes, role, count, taps, used or count)
