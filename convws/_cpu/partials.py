"""Partial sums of a weight gradient, which let threads share a small result in a fixed order."""

import math
from typing import Any, NamedTuple

from convws._core.geometry import DType, Problem, ceil_div, even_block, round_up
from convws._core.plan import ALIGNMENT, Buffer
from convws._cpu import machine
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Vector, load_some, store_some
from convws._cpu.launch import Launch
from convws._cpu.operands import ConvOperands, conv_operands
from convws._cpu.pack.grid import Split, TaskGrid
from convws._cpu.schedule import Schedule, in_turn, single
from convws._cpu.scratch import Scratch

PARTIAL_BYTES = 1024 * 1024  # the limit on all partial sums together; a single one may exceed it
_MOST_SPANS = 16
_SPAN_POSITIONS = 2048  # one chain of multiply-adds; its rounding error grows with the root of this
_TASK_BYTES = 16 * 1024  # bytes of the result in one task


class Partials(NamedTuple):
    """The partial sums, which lie end to end at the start of the workspace."""

    number: int
    nbytes: int  # the size of each; 0 if the sums go straight to the result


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


class Spans:
    """A grid's tiles, in spans. As many run at once as there are partial sums.

    Each span is `span_tasks` consecutive tasks.
    """

    def __init__(self, problem: Problem, grid: TaskGrid) -> None:
        most_tiles = _SPAN_POSITIONS // math.prod(grid.extents)
        self.tiles = Split(grid.tiles, even_block(grid.tiles, most_tiles))
        self.count, self._dtype = self.tiles.blocks, problem.dtype
        result_bytes = math.prod(problem.geometry.weight_shape) * problem.dtype.itemsize
        number = even_block(self.count, min(_MOST_SPANS, PARTIAL_BYTES // result_bytes))
        self.partials = Partials(number, result_bytes if self.count > 1 else 0)
        self._nbytes = number * self.partials.nbytes

    def threads(self, most: int, budget: float, span_tasks: int, thread_bytes: int) -> int:
        """Return how many threads have a task, and fit beside the partial sums. It may be 0."""
        left = budget - round_up(self._nbytes, ALIGNMENT)
        return int(max(0, min(most, span_tasks * self.partials.number, left / thread_bytes)))

    def new_scratch(self, threads: int) -> Scratch:
        shape = (self._nbytes // self._dtype.itemsize,)
        return Scratch(threads, Buffer("partial sums", shape, self._dtype))

    def schedule(
        self, task: Kernel, job: Any, span_tasks: int, scratch: Scratch, cycles: float
    ) -> Schedule:
        """Run some spans, add up their sums, and so on. `cycles` is the estimate for all spans."""
        partials, operands = self.partials, conv_operands("x", "w", "y")

        def some_spans(count: int, first: int) -> Schedule:
            tasks, share = span_tasks * count, cycles * count / self.count
            run = Launch(task, job, operands, tasks, scratch, share, first_task=span_tasks * first)
            if not partials.nbytes:
                return single(run)
            total = add_partials(self._dtype, partials._replace(number=count), scratch)
            return in_turn(single(run), total)

        turns, rest = divmod(self.count, partials.number)
        total = some_spans(partials.number, 0).repeated(turns, continues=True)
        return in_turn(total, some_spans(rest, self.count - rest)) if rest else total
