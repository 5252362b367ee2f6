"""The weight gradient's microkernel: dot products along positions.

    sums[row, k] += sum over columns of gradient[row, column] * packed[offsets[k] + column]

Each dot product has an accumulator to itself, so the microkernel's shape never changes its bits.
"""

from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    is_nan,
    lane_sums,
    load,
    multiply_add,
    registers,
    store,
    zeros,
)
from convws._cpu.jit.structs import local_table, opaque, records, table_at
from convws._cpu.pack.copies import CopyList, Row, Run


class Dots(NamedTuple):
    """The microkernel's operands, as addresses and as pitches from row to row in bytes."""

    rows: int
    columns: int  # computed up to a whole vector; the gradient is zero in padding lanes
    depth: int
    gradient: int
    gradient_pitch: int
    packed: int
    offsets: int
    sums: int
    sum_pitch: int
    is_first: int  # whether to overwrite the sums instead of adding to them
    real: CopyList  # the gradient's copy list, which tells real columns from padding lanes


@kernel
def _dots(dtype: DType, lanes: int, rows: int, taps: int) -> Body:
    kind, scalar, size, count = Vector(dtype, lanes), Vector(dtype, 1), dtype.itemsize, rows * taps

    add_up_lanes = lane_sums(count)

    def dots(job: Dots) -> None:
        offsets, stop = table_at(job.offsets), job.columns * size
        sums, totals = registers(kind, count), registers(scalar, count)
        gradients, inputs = local_table(rows), local_table(taps)
        sum_pitch, is_first = job.sum_pitch, job.is_first

        def add_to(place: int, total: Lanes) -> None:
            store(place, total if is_first else total + load(scalar, place))

        for row in range(0, job.rows, rows):
            for r in range(rows):  # spare rows repeat the last one, as spare taps do below
                gradients[r] = job.gradient + min(row + r, job.rows - 1) * job.gradient_pitch
            for k in range(0, job.depth, taps):
                for t in range(taps):
                    inputs[t] = job.packed + offsets[min(k + t, job.depth - 1)]
                for i in range(count):
                    sums[i] = zeros(kind)
                column = 0
                while column < stop:
                    for r in range(rows):
                        gradient = load(kind, gradients[r] + column)
                        for t in range(taps):
                            vector, i = load(kind, inputs[t] + column), r * taps + t
                            sums[i] = multiply_add(gradient, vector, sums[i])
                    column = opaque(column + lanes * size)
                corner, total = job.sums + row * sum_pitch + k * size, add_up_lanes(sums, totals)
                if row + rows <= job.rows and k + taps <= job.depth and not is_nan(total):
                    for i in range(count):
                        add_to(corner + i // taps * sum_pitch + i % taps * size, totals[i])
                    continue
                for r in range(min(rows, job.rows - row)):
                    for t in range(min(taps, job.depth - k)):
                        total = totals[r * taps + t]
                        if is_nan(total):  # perhaps only zero times infinity, in a padding lane
                            source = job.gradient + (row + r) * job.gradient_pitch
                            total = real_dot(job, source, job.packed + offsets[k + t])
                        add_to(corner + r * sum_pitch + t * size, total)

    @helper
    def real_dot(job: Dots, gradient: int, packed: int) -> Lanes:
        total, real_rows = zeros(scalar), records(Row, job.real.rows)
        length = records(Run, job.real.runs)[0].length
        for row in range(job.real.row_count):
            start = real_rows[row].block
            for at in range(start, start + length * size, size):
                total = multiply_add(load(scalar, gradient + at), load(scalar, packed + at), total)
                if is_nan(total):
                    return total
        return total

    return dots


def dots_for(dtype: DType, rows: int) -> tuple[Kernel, int, int]:
    """Return the kernel for `rows` output channels, and its shape. Nine taps suit a 3x3 kernel."""
    shape = {1: (1, 9), 2: (2, 5), 3: (3, 3)}.get(rows, machine.current.dot_shape)
    return _dots(dtype, machine.current.lanes(dtype), *shape), *shape
