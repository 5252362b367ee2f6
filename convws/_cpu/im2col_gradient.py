"""The classic weight gradient: the output's gradient times the columns, a batch tile at a time."""

from collections.abc import Iterator

from convws._cpu import columns, im2col, weight_gradient
from convws._cpu.im2col import most_samples, over_batch, pointwise_twin
from convws._cpu.native.team import Operands
from convws._cpu.schedule import Schedule, Scratch, Step, in_turn
from convws._geometry import Problem

refusal, floors = im2col.refusal, im2col.floors


def _columns(problem: Problem, samples: int) -> Scratch:
    scratch = Scratch(1)
    shape = columns.columns_shape(problem.geometry._replace(batch=samples))
    scratch.shared("columns", shape, problem.dtype)
    return scratch


def minimum_bytes(problem: Problem) -> int:
    unfold = columns.im2col(problem.geometry, problem.x, problem.dtype, 0, 1)
    blocks = max(unfold.nbytes, weight_gradient.minimum_bytes(pointwise_twin(problem)))
    return _columns(problem, 1).nbytes + blocks


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    sample_bytes = _columns(problem, 1).buffers[0].nbytes
    samples = most_samples(problem.geometry.batch, sample_bytes, budget - minimum_bytes(problem))
    scratch = _columns(problem, samples)
    left = budget - scratch.nbytes

    def for_samples(part: Problem) -> Schedule:
        unfold = columns.im2col(part.geometry, part.x, part.dtype, left, threads)
        product = weight_gradient.schedule(pointwise_twin(part), left, threads)

        def steps(operands: Operands) -> Iterator[Step]:
            matrix = operands.workspace
            operands = operands._replace(workspace=matrix + scratch.nbytes)
            yield from unfold.steps(operands._replace(y=matrix))
            yield from product.steps(operands._replace(x=matrix))

        return in_turn(unfold, product)._replace(steps=steps)

    tiled = over_batch(problem, samples, for_samples)
    return tiled._replace(buffers=scratch.buffers + tiled.buffers)
