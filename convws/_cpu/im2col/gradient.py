"""The classic weight gradient: the output's gradient times the columns, a batch tile at a time."""

from convws._core.geometry import Problem
from convws._core.plan import Buffer, total_bytes
from convws._cpu.im2col import columns
from convws._cpu.im2col import forward as im2col
from convws._cpu.im2col.forward import most_samples, over_batch, pointwise_twin
from convws._cpu.implicit import dot_gradient
from convws._cpu.schedule import Schedule, in_turn

unsupported_reason, lower_bounds = im2col.unsupported_reason, im2col.lower_bounds


def _columns(problem: Problem, samples: int) -> Buffer:
    shape = columns.columns_shape(problem.geometry._replace(batch=samples))
    return Buffer("columns", shape, problem.dtype)


def minimum_bytes(problem: Problem) -> int:
    unfold = columns.im2col(problem.geometry, problem.x, problem.dtype, 0, 1)
    blocks = max(unfold.nbytes, dot_gradient.minimum_bytes(pointwise_twin(problem)))
    return total_bytes([_columns(problem, 1)]) + blocks


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    sample_bytes = _columns(problem, 1).nbytes
    samples = most_samples(problem.geometry.batch, sample_bytes, budget - minimum_bytes(problem))
    matrix = _columns(problem, samples)
    left = budget - total_bytes([matrix])

    def for_samples(part: Problem) -> Schedule:
        unfold = columns.im2col(part.geometry, part.x, part.dtype, left, threads)
        product = dot_gradient.schedule(pointwise_twin(part), left, threads)
        return in_turn(unfold.bound(y="columns"), product.bound(x="columns"))

    return over_batch(problem, samples, for_samples).holding(columns=matrix)
