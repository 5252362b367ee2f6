"""The route of host arrays through a GPU: their tiles' device copies lie in the workspace."""

import bisect
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from convws._args.call import Call, Context, Planned, Request, make_plan
from convws._args.operands import Array
from convws._core import regions
from convws._core.geometry import Geometry, Layout, Problem
from convws._core.plan import Buffer, Selection
from convws._core.regions import Region
from convws._cuda import select
from convws._cuda.arrays import OPERAND_NAMES
from convws._cuda.backend import Placement, check_on_gpu
from convws._cuda.memory import carve, place
from convws._cuda.runtime import Gpu
from convws._cuda.schedule import Operand, scratch_bytes
from convws._tiled.plan import BY_TILE, Tiled, TiledJob
from convws._tiled.run import run_tiles
from convws._tiled.tiles import Tiling

# A tile with fewer outputs than this would be all launch overhead, and mostly halo.
LEAST_OUTPUTS = 256
# Elements that cannot be copied as they lie pass through host memory, this much at a time.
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
        with self._leased(scratch_bytes(on_gpu)) as (gpu, workspace, report):
            if tiled.copies:
                copies = _DeviceCopies(tiled, gpu, self.stream, workspace)
                whole = {
                    n: regions.whole(arrays[n].shape)
                    for n in job.reads + job.writes
                    if n not in BY_TILE
                }
                try:
                    for name in whole:  # the gradients among them start as zeros, and accumulate
                        copies.read(name, arrays[name], whole[name])
                    run_tiles(tiled, arrays, copies, report)
                    for name in whole.keys() & job.writes:
                        copies.write(name, arrays[name], whole[name])
                finally:
                    gpu.synchronize(self.stream)  # nothing may touch the caller's arrays later
            report(*[max(tiled.tiling.total, 1)] * 2)


@functools.lru_cache(maxsize=128)
def _plan(request: Request, limit: float) -> Planned:
    call, budget = check_on_gpu(request, is_resident=False), request.budget(limit)
    selection = _StreamedJob(request, call, request.settings.algorithm).select(budget)
    return make_plan(call, selection, budget, limit, scratch_bytes)


class _StreamedJob(TiledJob):
    """Under "im2col" it is the classic: whole samples, as many as there is room for columns."""

    def copies(self, tiling: Tiling) -> dict[str, Buffer]:
        if 0 in self.geometry.output_shape:
            return {}
        tile, dtype = next(tiling.tiles()).geometry, self.call.dtype
        copies = {
            name: Buffer(name, self.shape(name, tile), dtype) for name in self.reads + self.writes
        }
        nbytes = min(max(copy.nbytes for copy in copies.values()), STAGING_BYTES)
        return copies | {_STAGING: Buffer(_STAGING, (nbytes // dtype.itemsize,), dtype)}

    def measure(self, buffers: Iterable[Buffer]) -> int:
        return scratch_bytes(buffers)

    def kernels(self, geometry: Geometry, budget: float) -> dict[str, Selection]:
        dtype, needs = self.call.dtype, self.request.needs
        x, y = (self.layout(name, geometry, dtype) for name in "xy")
        problem = Problem(geometry, dtype, x, Layout.contiguous(dtype, geometry.weight_shape), y)
        if needs is None:
            return {"all": select.select_forward(problem, self.algorithm, budget)}
        return {
            "all": select.select_backward(
                problem, x, needs, self.algorithm, budget, accumulate=True
            )
        }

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
        """Each tile waits for its copies, so it takes as many samples as fit."""
        tiling = next((each for each in larger if self.fits(each, room)), least)
        if tiling.splits_samples:
            return tiling
        samples, *space = tiling.extents
        more = range(samples + 1, self.geometry.batch + 1)
        samples += bisect.bisect(
            more, False, key=lambda n: not self.fits(Tiling(self.geometry, (n, *space)), room)
        )
        return Tiling(self.geometry, (samples, *space))


class _DeviceCopies:
    """Each is a contiguous run of device memory."""

    def __init__(self, tiled: Tiled, gpu: Gpu, stream: int, workspace: int) -> None:
        *buffers, staging = tiled.copies.values()
        self._tiled, self._gpu, self._stream = tiled, gpu, stream
        self._mode, self._scratch = (
            tiled.job.geometry.padding_mode,
            workspace + scratch_bytes(buffers),
        )
        self._staging = np.empty(staging.shape, staging.dtype)
        self._addresses = dict(zip(tiled.copies, place(buffers, workspace)))
        self._operands: dict[str, Operand | None] = dict.fromkeys(OPERAND_NAMES)
        self._operands.update(zip(tiled.copies, map(Operand, carve(gpu, buffers, workspace))))

    def compute(self, tile: Geometry) -> None:
        schedule = self._tiled.schedules[tile]["all"]
        for launch in schedule.launches(
            self._operands, carve(self._gpu, schedule.buffers, self._scratch)
        ):
            self._gpu.launch(launch, self._stream)

    def read(self, name: str, array: Any, region: Region) -> None:
        if (run := self._as_it_lies(array, region)) is not None:
            self._gpu.upload(run, self._addresses[name], self._stream)
            return
        for part, staged, address in self._in_parts(name, region):
            with np.errstate(all="ignore"):  # casts overflow silently, as on the CPU
                regions.gather(array, part, self._mode, staged)
            self._gpu.upload(staged, address, self._stream)
            self._gpu.synchronize(self._stream)

    def write(self, name: str, array: Any, region: Region) -> None:
        if (run := self._as_it_lies(array, region)) is not None:
            self._fetch(self._addresses[name], run)
            return
        for part, staged, address in self._in_parts(name, region):
            with np.errstate(all="ignore"):
                array[regions.slices(part)] = self._fetch(address, staged)

    def add(self, name: str, array: Any, region: Region) -> None:
        if not self._tiled.tiling.splits_samples:  # so no other tile has these elements
            self.write(name, array, region)
            return
        for part, staged, address in self._in_parts(name, region):
            with np.errstate(all="ignore"):
                regions.scatter_add(self._fetch(address, staged), part, self._mode, array)

    def _fetch(self, address: int, host: Array) -> Array:
        self._gpu.download(address, host, self._stream)
        self._gpu.synchronize(self._stream)
        return host

    def _as_it_lies(self, array: Array, region: Region) -> Array | None:
        if array.dtype != self._staging.dtype or not regions.is_inside(region, array.shape):
            return None
        run = array[regions.slices(region)]
        return run if run.size and run.flags.c_contiguous and run.flags.aligned else None

    def _in_parts(self, name: str, region: Region) -> Iterator[tuple[Region, Array, int]]:
        """Yield each part that fits the staging buffer, with its place there and on the GPU."""
        address = self._addresses[name]
        for part in regions.runs_of(region, self._staging.size):
            shape = regions.shape_of(part)
            yield part, (staged := self._staging[: math.prod(shape)].reshape(shape)), address
            address += staged.nbytes
