"""The route of host arrays through a GPU: their tiles' device copies lie in the workspace."""

import bisect
import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from convws._args.call import Call, Context, Planned, Request, make_plan
from convws._core.arrays import Array
from convws._core.geometry import Geometry, Layout, Problem, Shape, ceil_div
from convws._core.plan import Buffer, Selection
from convws._core.progress import reporter
from convws._cuda import graphs, select
from convws._cuda.backend import GpuChoice, check_on_gpu
from convws._cuda.memory import DeviceLease
from convws._cuda.program import Program
from convws._cuda.schedule import scratch_bytes
from convws._routes.gpu_copies import OTHER, DeviceRunner
from convws._routes.layer_tiles import BY_TILE
from convws._routes.tile_plans import TiledSchedule, TilePlanner

# A tile with fewer outputs than this would be all launch overhead, and mostly halo.
LEAST_OUTPUTS = 256
# Elements pass through this much pinned host memory, or twice as much if copies overlap kernels.
STAGING_BYTES = 2**20
_STAGING = "host staging"  # the budget counts it, but the pool does not provide it


class Streamed(GpuChoice):
    def __init__(self, context: Context) -> None:
        super().__init__(context, {})

    @staticmethod
    def plan(request: Request, limit: float, threads: int) -> Planned:
        if request.is_out_of_core:
            raise TypeError(
                "an operand is in a file, and only the CPU reads those in tiles; "
                "on CUDA, pass a NumPy array or a memory map"
            )
        call, budget = check_on_gpu(request, is_resident=False), request.budget(limit)
        selection = _StreamPlanner(request, call, request.settings.algorithm).select(budget)
        return make_plan(call, selection, budget, limit, scratch_bytes)

    def allocate(self, name: str, call: Call) -> Array:
        return np.zeros(call.results[name], call.dtype)

    def run(self, planned: Planned, arrays: Mapping[str, Any]) -> None:
        tiled: TiledSchedule = planned.schedule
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
                with contextlib.closing(DeviceRunner(tiled, gpu, self.stream, workspace)) as runner:
                    runner.run(tiled.grid, arrays, report)
            report(*[max(tiled.grid.total, 1)] * 2)


class _StreamPlanner(TilePlanner):
    """A call streamed through a GPU. Under "im2col", its tiles are always whole samples."""

    measure = staticmethod(scratch_bytes)

    def copies(self, extents: Shape) -> dict[str, Buffer]:
        if 0 in self.geometry.output_shape:
            return {}
        tile, dtype = self.first_tile(extents), self.call.problem.dtype
        copies = {
            name: Buffer(name, self.shape(name, tile), dtype) for name in self.reads + self.writes
        }
        overlaps = extents != self.layer.shape and not (extents[0] == 1 and self.is_least(extents))
        for name in [name for name in copies if name in BY_TILE and overlaps]:
            copies[OTHER + name] = Buffer(OTHER + name, copies[name].shape, dtype)
        nbytes = min(
            max(copy.nbytes for copy in copies.values()), STAGING_BYTES * (2 if overlaps else 1)
        )
        return copies | {
            _STAGING: Buffer(_STAGING, (2, ceil_div(nbytes, 2 * dtype.itemsize)), dtype)
        }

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

    def is_least(self, extents: Shape) -> bool:
        return self.algorithm == "im2col" or math.prod(extents[2:]) <= LEAST_OUTPUTS

    def fits(self, extents: Shape, room: float) -> bool:
        left, tile = room - self.copy_bytes(extents), self.first_tile(extents)
        if not super().fits(extents, room):
            return False
        return tile.batch == 0 or self.kernels(tile, left)["all"].batch_tile == tile.batch

    def largest(self, larger: list[Shape], least: Shape, room: float) -> Shape:
        """Choose the first tile that fits. If it keeps samples whole, take as many as fit."""
        samples, *rest = extents = next((each for each in larger if self.fits(each, room)), least)
        if extents[1:] != self.layer.shape[1:]:
            return extents
        more = range(samples + 1, self.geometry.batch + 1)
        samples += bisect.bisect(more, False, key=lambda n: not self.fits((n, *rest), room))
        return (samples, *rest)
