"""The route of host arrays through a GPU: their tiles' device copies lie in the workspace."""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from convws._args.call import Call, Context, Planned, Request, make_plan
from convws._core import regions
from convws._core.arrays import Array
from convws._core.geometry import Geometry, Layout, Problem, ceil_div
from convws._core.plan import Buffer, Selection
from convws._core.progress import reporter
from convws._cuda import graphs, select
from convws._cuda.backend import Placement, check_on_gpu
from convws._cuda.memory import DeviceLease
from convws._cuda.program import Program
from convws._cuda.schedule import scratch_bytes
from convws._routes.gpu_copies import OTHER, DeviceCopies
from convws._routes.plan import BY_TILE, TiledJob
from convws._routes.run import run_tiles
from convws._routes.tiles import Tiling

# A tile with fewer outputs than this would be all launch overhead, and mostly halo.
LEAST_OUTPUTS = 256
# Elements pass through this much pinned host memory, or twice as much if copies overlap kernels.
STAGING_BYTES = 2**20
_STAGING = "host staging"  # the budget counts it, but the pool does not provide it


class Streamed(Placement):
    def __init__(self, context: Context) -> None:
        super().__init__(context, {})

    def plan(self, request: Request) -> Planned:
        return _plan(request, self._limit())

    def allocate(self, name: str, call: Call) -> Array:
        return np.zeros(call.results[name], call.dtype)

    def run(self, planned: Planned, arrays: Mapping[str, Any]) -> None:
        tiled, job = planned.schedule, planned.schedule.job
        on_gpu = [buffer for buffer in planned.plan.buffers if buffer.name != _STAGING]
        gpu = self._gpu()
        with gpu:
            graphs.refuse_capture(gpu, self.stream, "a call on host arrays", "pass device arrays")
        with (
            reporter(self._context.progress) as report,
            gpu,
            DeviceLease(self._chosen_pool()._ledger, self.stream) as lease,
        ):
            workspace, _ = lease.workspace(scratch_bytes(on_gpu))
            if tiled.copies:
                whole = {
                    n: regions.whole(arrays[n].shape)
                    for n in job.reads + job.writes
                    if n not in BY_TILE
                }
                with contextlib.closing(DeviceCopies(tiled, gpu, self.stream, workspace)) as copies:
                    for name in whole:  # the gradients among them start as zeros, and accumulate
                        copies.read(name, arrays[name], whole[name])
                    run_tiles(tiled, arrays, copies, report)
                    for name in whole.keys() & job.writes:
                        copies.write(name, arrays[name], whole[name])
                    copies.finish_writes()
            report(*[max(tiled.tiling.total, 1)] * 2)


@functools.lru_cache(maxsize=128)
def _plan(request: Request, limit: float) -> Planned:
    call, budget = check_on_gpu(request, is_resident=False), request.budget(limit)
    selection = _StreamedJob(request, call, request.settings.algorithm).select(budget)
    return make_plan(call, selection, budget, limit, scratch_bytes)


class _StreamedJob(TiledJob):
    """A call streamed through a GPU. Under "im2col", its tiles are always whole samples."""

    def copies(self, tiling: Tiling) -> dict[str, Buffer]:
        if 0 in self.geometry.output_shape:
            return {}
        tile, dtype = next(tiling.tiles()).geometry, self.call.problem.dtype
        copies = {
            name: Buffer(name, self.shape(name, tile), dtype) for name in self.reads + self.writes
        }
        overlaps = tiling.total > 1 and not (tiling.extents[0] == 1 and self.is_least(tiling))
        for name in [name for name in copies if name in BY_TILE and overlaps]:
            copies[OTHER + name] = Buffer(OTHER + name, copies[name].shape, dtype)
        nbytes = min(max(copy.nbytes for copy in copies.values()), STAGING_BYTES * (1 + overlaps))
        return copies | {
            _STAGING: Buffer(_STAGING, (2, ceil_div(nbytes, 2 * dtype.itemsize)), dtype)
        }

    def measure(self, buffers: Iterable[Buffer]) -> int:
        return scratch_bytes(buffers)

    def kernels(self, geometry: Geometry, budget: float) -> dict[str, Selection]:
        dtype, needs, algorithm = self.call.problem.dtype, self.request.needs, self.algorithm
        x, y = (self.layout(name, geometry, dtype) for name in "xy")
        problem = Problem(geometry, dtype, x, Layout.contiguous(dtype, geometry.weight_shape), y)
        if needs is None:
            bias = Layout(dtype, (dtype.itemsize,)) if self.request.bias else None
            choice = select.select_forward(problem, algorithm, budget, bias)
        else:
            choice = select.select_backward(problem, x, needs, algorithm, budget, accumulate=True)
        return {"all": choice._replace(schedule=Program(choice.schedule))}

    def kernel_minimum(self, geometry: Geometry) -> int:
        return self.kernels(geometry, 0)["all"].minimum

    def is_least(self, tiling: Tiling) -> bool:
        return self.algorithm == "im2col" or math.prod(tiling.extents) <= LEAST_OUTPUTS

    def fits(self, tiling: Tiling, room: float) -> bool:
        left, tiles = room - self.measure(self.copies(tiling).values()), tiling.geometries()[:1]
        return super().fits(tiling, room) and all(
            self.kernels(tile, left)["all"].batch_tile == tile.batch for tile in tiles
        )

    def largest(self, larger: list[Tiling], least: Tiling, room: float) -> Tiling:
        """Choose the first tiling that fits. If it keeps samples whole, take as many as fit."""
        tiling = next((each for each in larger if self.fits(each, room)), least)
        if tiling.splits_samples:
            return tiling
        samples, *space = tiling.extents
        more = range(samples + 1, self.geometry.batch + 1)
        samples += bisect.bisect(
            more, False, key=lambda n: not self.fits(Tiling(self.geometry, (n, *space)), room)
        )
        return Tiling(self.geometry, (samples, *space))
