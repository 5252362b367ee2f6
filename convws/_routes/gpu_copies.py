"""Moving tiles to a GPU and back, while its kernels work on another tile.

    the copies' stream      read 0   read 1    write 0   read 2   write 1   ...
    the call's stream                compute 0     compute 1          compute 2

Tiles take turns in two sets of device buffers, if the plan has two. Every copy goes through one
half of a pinned buffer, while the host fills or empties the other.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from convws._core import regions
from convws._core.arrays import Array
from convws._core.progress import Report
from convws._core.regions import Region
from convws._cuda.runtime import Gpu
from convws._cuda.schedule import places, scratch_bytes
from convws._routes.layer_tiles import BY_TILE
from convws._routes.tile_plans import TiledSchedule
from convws._tiler.grid import Grid, Tile, Transfer
from convws._tiler.loop import TileRunner, move

OTHER = "other "  # before the name of a buffer of the second set


class _Half(NamedTuple):
    memory: Array
    copied: Any  # an event


class _Write(NamedTuple):
    address: int
    transfer: Transfer
    array: Any
    computed: Any  # an event


class DeviceRunner(TileRunner):
    """The copies of a tile's operands on a GPU, each a contiguous run of device memory."""

    def __init__(self, tiled: TiledSchedule, gpu: Gpu, stream: int, workspace: int) -> None:
        *buffers, staging = tiled.copies.values()
        self._tiled, self._planner, self._gpu = tiled, tiled.planner, gpu
        self._scratch, first = workspace + scratch_bytes(buffers), places(buffers, workspace)
        second = {name: first.get(OTHER + name, address) for name, address in first.items()}
        self._overlaps, self._tiles = first != second, 0
        self._sets, self._computed = (first, second), (gpu.new_event(), gpu.new_event())
        self._stream, self._copy_stream, self._read = stream, gpu.new_stream(), gpu.new_event()
        pinned = gpu.pinned(math.prod(staging.shape), staging.dtype).reshape(staging.shape)
        self._halves = itertools.cycle([_Half(half, gpu.new_event()) for half in pinned])
        self._half_size, self._writes, self._last_program = pinned.shape[1], list[_Write](), None
        for event in self._computed:  # the workspace is ready only on the call's stream
            gpu.record(event, stream)

    def run(self, grid: Grid, arrays: Mapping[Any, Any], report: Report | None = None) -> None:
        """The gradients of w and the bias are uploaded as zeros, and summed on the GPU."""
        reads, writes = self._planner.reads, self._planner.writes
        whole = {n: regions.whole(arrays[n].shape) for n in reads + writes if n not in BY_TILE}
        for name, region in whole.items():
            self._upload(Transfer("read", name, region), arrays[name])
        super().run(grid, arrays, report)
        for name in whole.keys() & writes:
            self._defer(Transfer("write", name, whole[name]), arrays[name])
        self._finish_writes()

    def transfers(self, tile: Tile) -> Iterable[Transfer]:
        return self._planner.layer.transfers(tile, self._planner.reads, self._planner.writes)

    def move(self, tile: Tile, transfer: Transfer, array: Any) -> None:
        if len(tile.bands) == 1 and transfer.action == "add":  # no other tile has these samples
            transfer = transfer._replace(action="write")
        (self._upload if transfer.action == "read" else self._defer)(transfer, array)

    def _upload(self, transfer: Transfer, array: Any) -> None:
        gpu, copy_stream, turn = self._gpu, self._copy_stream.handle, self._tiles % 2
        if not self._overlaps:
            self._finish_writes()
        gpu.wait(self._computed[turn if self._overlaps else 1 - turn], copy_stream)
        start = self._sets[turn][transfer.operand]
        for part, half, staged, address in self._in_parts(start, transfer.region):
            gpu.wait_on_host(half.copied)
            move(transfer._replace(region=part), array, staged)
            gpu.upload(staged, address, copy_stream)
            gpu.record(half.copied, copy_stream)

    def compute(self, tile: Tile) -> None:
        """Queue the kernels, and while they run, fetch the results of the tile before."""
        program = self._tiled.programs[self._planner.geometry_of(tile)]["all"]
        gpu, turn = self._gpu, self._tiles % 2
        gpu.record(self._read, self._copy_stream.handle)
        gpu.wait(self._read, self._stream)
        program.run(
            gpu, self._stream, self._sets[turn], self._scratch, program is self._last_program
        )
        gpu.record(self._computed[turn], self._stream)
        self._tiles, self._last_program = self._tiles + 1, program
        self._finish_writes()

    def _defer(self, transfer: Transfer, array: Any) -> None:
        turn = (self._tiles - 1) % 2
        address = self._sets[turn][transfer.operand]
        self._writes.append(_Write(address, transfer, array, self._computed[turn]))

    def _finish_writes(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            self._gpu.wait(write.computed, self._copy_stream.handle)
            parts = self._fetch(write)
            coming = next(parts, None)
            while coming:  # each part is stored once the next is on its way
                (part, half, staged), coming = coming, next(parts, None)
                self._gpu.wait_on_host(half.copied)
                move(write.transfer._replace(region=part), write.array, staged)

    def close(self) -> None:
        """Wait for both streams, so that nothing touches the pinned memory or workspace later."""
        self._gpu.synchronize(self._stream)
        self._gpu.synchronize(self._copy_stream.handle)

    def _fetch(self, write: _Write) -> Iterator[tuple[Region, _Half, Array]]:
        for part, half, staged, address in self._in_parts(write.address, write.transfer.region):
            self._gpu.download(address, staged, self._copy_stream.handle)
            self._gpu.record(half.copied, self._copy_stream.handle)
            yield part, half, staged

    def _in_parts(self, address: int, region: Region) -> Iterator[tuple[Region, _Half, Array, int]]:
        """Yield each part that fits a half, with its place there and on the GPU."""
        for part in regions.runs_of(region, self._half_size):
            shape, half = regions.shape_of(part), next(self._halves)
            staged = half.memory[: math.prod(shape)].reshape(shape)
            yield part, half, staged, address
            address += staged.nbytes
