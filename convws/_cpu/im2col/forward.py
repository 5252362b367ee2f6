"""Classic im2col: build the column matrix of a few samples, and multiply it by the weights.

    convolution:  y[output channel, position] = w @ columns[(input channel, tap), position]
    transposed:   columns[(output channel, tap), position] = w.T @ x, then col2im adds them to y

The product is the implicit algorithm's own, over a pointwise layer.
"""

import functools
import math
from collections.abc import Callable

from convws._core.geometry import Axis, Geometry, Layout, Problem
from convws._core.plan import ALIGNMENT, Buffer, total_bytes
from convws._cpu import machine
from convws._cpu.im2col import columns
from convws._cpu.implicit import planning as implicit
from convws._cpu.pack import weights
from convws._cpu.pack.blocks import is_channels_last
from convws._cpu.schedule import Place, Schedule, covers_all, direct_cycles, in_turn

# Each sample reserves a little room for the product's blocks. Otherwise columns that just fill the
# budget would leave the product one thread and the smallest tiles.
_BLOCK_SHARE, _BLOCK_BYTES = 32, 512 * 1024

unsupported_reason = covers_all


def lower_bounds(problem: Problem) -> tuple[float, float]:
    geometry = problem.geometry.adjoint() if problem.geometry.transposed else problem.geometry
    nbytes = math.prod(columns.columns_shape(geometry)[1:]) * problem.dtype.itemsize
    current, all_bytes = machine.current, geometry.batch * nbytes
    copy_cycles = all_bytes / current.vector_bytes * current.costs.copy
    copy_cycles += 2 * current.costs.array_byte * current.far_bytes(all_bytes)
    return nbytes, 1.05 * direct_cycles(problem) + copy_cycles


def pointwise_twin(problem: Problem) -> Problem:
    """Return the matrix product of a convolution, as a layer that reads its columns."""
    geometry, w = problem.geometry, problem.w
    twin = geometry._replace(
        in_channels=geometry.in_channels * geometry.taps,
        axes=tuple(Axis(axis.output, axis.output) for axis in geometry.axes),
    )
    matrix = Layout(w.dtype, (w.strides[0], *(w.dtype.itemsize for _ in w.strides[1:])))
    x = Layout.contiguous(problem.dtype, twin.input_shape)
    return problem._replace(geometry=twin, x=x, w=matrix)


def most_samples(batch: int, sample_bytes: int, above_minimum: float) -> int:
    """Return how many samples' columns fit, with their share for the product's blocks."""
    if above_minimum == math.inf:
        return batch
    room = above_minimum + sample_bytes - 2 * ALIGNMENT
    with_share = room // (sample_bytes + sample_bytes / _BLOCK_SHARE)
    return int(min(batch, max(1, with_share, (room - _BLOCK_BYTES) // sample_bytes)))


def over_batch(
    problem: Problem, samples: int, for_samples: Callable[[Problem], Schedule]
) -> Schedule:
    """Run the batch `samples` at a time, and then the short tile that is left."""

    def tile(size: int, prepared_limit: int = problem.prepared_limit) -> Schedule:
        geometry = problem.geometry._replace(batch=size)
        return for_samples(problem._replace(geometry=geometry, prepared_limit=prepared_limit))

    tiles, rest = divmod(problem.geometry.batch, samples)
    x_step, y_step = samples * problem.x.strides[0], samples * problem.y.strides[0]
    schedule = tile(samples).repeated(tiles, x=x_step, y=y_step, residual=y_step)
    if rest:
        last = tile(rest)
        if schedule.packing and last.packing and last.packing.form != schedule.packing.form:
            last = tile(rest, prepared_limit=0)  # a call reads one kept form of its weights
        last = last.bound(x=Place("x", tiles * x_step)).at_output(tiles * y_step)
        schedule = in_turn(schedule, last)
    return schedule._replace(batch_tile=samples)


class _BatchTile:
    """The buffers that a batch tile keeps from one launch to the next."""

    def __init__(self, problem: Problem, samples: int, wants_sums: bool = False) -> None:
        geometry, dtype = problem.geometry._replace(batch=samples), problem.dtype
        self.forward: Geometry = geometry.adjoint() if geometry.transposed else geometry
        self.buffers = {"columns": Buffer("columns", columns.columns_shape(self.forward), dtype)}
        # col2im adds many times to an element, but a result is rounded, or activated, only once.
        is_finished = problem.y.dtype != dtype or problem.epilogue is not None
        self.has_sums = geometry.transposed and (is_finished or wants_sums)
        if self.has_sums:
            self.buffers["sums"] = Buffer("sums", geometry.output_shape, dtype)
        self.sample_bytes = sum(buffer.nbytes for buffer in self.buffers.values()) // samples

        self.pack = Schedule()
        if not problem.w.flattens(geometry.weight_shape, 1):
            packing = weights.packing(problem._replace(geometry=self.forward), math.inf, 1)
            self.pack = packing.schedule.bound(packed="matrix")
            self.buffers["matrix"] = Buffer("weight matrix", geometry.weight_shape, dtype)
            w = Layout.contiguous(dtype, geometry.weight_shape)
            problem = problem._replace(w=w, prepared_limit=0)
        self.problem, self.nbytes = problem, total_bytes(self.buffers.values())

    def product(self, part: Problem) -> Problem:
        """Return the matrix product for a part of the batch."""
        limit = min(self.problem.prepared_limit, part.prepared_limit)
        problem = self.problem._replace(prepared_limit=limit)
        forward = self.forward._replace(batch=part.geometry.batch)
        twin = pointwise_twin(problem._replace(geometry=forward))
        if not problem.geometry.transposed:
            return twin
        return twin._replace(geometry=twin.geometry.adjoint(), x=problem.x, y=twin.x, epilogue=None)


def _convolve(tile: _BatchTile, problem: Problem, budget: float, threads: int) -> Schedule:
    unfold = columns.im2col(problem.geometry, problem.x, problem.dtype, budget, threads)
    product = implicit.schedule(tile.product(problem), budget, threads)
    return in_turn(unfold.bound(y="columns"), product.bound(x="columns"))


def _deconvolve(tile: _BatchTile, problem: Problem, budget: float, threads: int) -> Schedule:
    geometry, dtype, shape = problem.geometry, problem.dtype, problem.geometry.output_shape
    sums = Layout.contiguous(dtype, shape) if tile.has_sums else problem.y
    product = implicit.schedule(tile.product(problem), budget, threads)
    fill = implicit.fill_with_bias(problem._replace(y=sums, epilogue=None), budget, threads)
    fold = columns.col2im(geometry.adjoint(), sums, dtype, budget, threads)
    total = in_turn(product.bound(y="columns", bias=None), fill, fold.bound(x="y", y="columns"))
    if not tile.has_sums:
        return total
    narrow = columns.store(shape, problem.y, dtype, budget, threads, problem.epilogue)
    return in_turn(total.bound(y="sums"), narrow.bound(x="y", y="sums"))


def _block_bytes(tile: _BatchTile) -> int:
    """Return the least that the launches of one tile need, beside the columns."""
    problem = tile.problem
    sample = problem._replace(geometry=problem.geometry._replace(batch=1))
    least = [tile.pack.nbytes, implicit.minimum_bytes(tile.product(sample))]
    least.append(columns.col2im(tile.forward, problem.x, problem.dtype, 0, 1).nbytes)
    if problem.geometry.transposed:
        least.append(columns.store(tile.forward.input_shape, problem.y, problem.dtype, 0, 1).nbytes)
        least.append(implicit.fill_bytes(problem))
    return max(least)


@functools.lru_cache(maxsize=16)
def minimum_bytes(problem: Problem) -> int:
    tile = _BatchTile(problem, 1)
    return tile.nbytes + _block_bytes(tile)


def schedule(problem: Problem, budget: float, threads: int) -> Schedule:
    sample_bytes = _BatchTile(problem, 1).sample_bytes
    samples = most_samples(problem.geometry.batch, sample_bytes, budget - minimum_bytes(problem))
    tile = _BatchTile(problem, samples)
    # To add to thin pixels would transpose mostly empty vectors, so add in planes if there is room.
    is_thin = problem.geometry.out_channels < machine.current.lanes(problem.dtype)
    if is_thin and is_channels_last(problem.y):
        in_planes = _BatchTile(problem, samples, wants_sums=True)
        tile = (
            in_planes
            if in_planes.nbytes + 2 * _BLOCK_BYTES + _block_bytes(tile) <= budget
            else tile
        )
    run = _deconvolve if problem.geometry.transposed else _convolve
    left = budget - tile.nbytes
    tiled = over_batch(problem, samples, lambda part: run(tile, part, left, threads))
    if tile.pack.steps:
        tiled = in_turn(tile.pack, tiled.bound(w="matrix"))
    return tiled.holding(**tile.buffers)
