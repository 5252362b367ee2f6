"""Partial sums of a weight gradient, which let threads share a small result in a fixed order."""

from typing import Any, NamedTuple

from convws._core.geometry import DType, ceil_div, even_block
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Vector, load_some, store_some
from convws._cpu.launch import Launch
from convws._cpu.operands import ConvOperands, conv_operands
from convws._cpu.schedule import Schedule, in_turn, single
from convws._cpu.scratch import Scratch

PARTIAL_BYTES = 1024 * 1024  # the limit on all partial sums together; a single one may exceed it
_MOST_SPANS = 16
_TASK_BYTES = 16 * 1024  # bytes of the result in one task


class Partials(NamedTuple):
    """The partial sums, which lie end to end at the start of the workspace."""

    number: int
    nbytes: int  # the size of each; 0 if the sums go straight to the result

    @classmethod
    def of_spans(cls, spans: int, result_bytes: int) -> "Partials":
        number = even_block(spans, min(_MOST_SPANS, PARTIAL_BYTES // result_bytes))
        return cls(number, result_bytes if spans > 1 else 0)

    @property
    def total_bytes(self) -> int:
        return self.number * self.nbytes


@helper
def result_of_span(partials: Partials, operands: ConvOperands, span: int) -> int:
    own = operands.workspace + span % partials.number * partials.nbytes
    return own if partials.nbytes else operands.w


@kernel
def _add_partials(dtype: DType, lanes: int) -> Body:
    kind, size = Vector(dtype, lanes), dtype.itemsize

    def add_partials(partials: Partials, operands: ConvOperands, index: int, slot: int) -> None:
        stop = min((index + 1) * _TASK_BYTES, partials.nbytes)
        for at in range(index * _TASK_BYTES, stop, lanes * size):
            left = (stop - at) // size
            total = load_some(kind, operands.w + at, left, 1)
            for partial in range(partials.number):
                place = operands.workspace + partial * partials.nbytes + at
                total = total + load_some(kind, place, left, 1)
            store_some(operands.w + at, total, left, 1)

    return add_partials


def add_partials(dtype: DType, partials: Partials, scratch: Scratch) -> Schedule:
    """Return the schedule that adds the partial sums to operand `w`, in order."""
    current, tasks = machine.current, ceil_div(partials.nbytes, _TASK_BYTES)
    task = _add_partials(dtype, current.lanes(dtype))
    cycles = (1 + partials.number) * partials.nbytes * 2 * current.costs.scratch_byte
    return single(Launch(task, partials, conv_operands("w"), tasks, scratch, cycles))


def over_spans(
    task: Kernel,
    job: Any,
    dtype: DType,
    *,
    spans: int,
    span_tasks: int,
    scratch: Scratch,
    cycles: float,
) -> Schedule:
    """Run as many spans of positions as `job.partials` has sums, add those up, and so on.

    Each span is `span_tasks` consecutive tasks, and `cycles` is the estimate for all spans.
    """
    partials: Partials = job.partials

    def some_spans(count: int, first: int) -> Schedule:
        run = Launch(
            task,
            job,
            operands=conv_operands("x", "w", "y"),
            tasks=span_tasks * count,
            scratch=scratch,
            cycles=cycles * count / spans,
            first_task=span_tasks * first,
        )
        if not partials.nbytes:
            return single(run)
        return in_turn(single(run), add_partials(dtype, partials._replace(number=count), scratch))

    turns, rest = divmod(spans, partials.number)
    total = some_spans(partials.number, 0).repeated(turns, continues=True)
    return in_turn(total, some_spans(rest, spans - rest)) if rest else total
