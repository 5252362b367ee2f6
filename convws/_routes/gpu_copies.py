"""Moving tiles to a GPU and back, while its kernels work on another tile.

    the copies' stream      read 0   read 1    write 0   read 2   write 1   ...
    the call's stream                compute 0     compute 1          compute 2

Tiles take turns in two sets of device buffers, if the plan has two. Every copy goes through one
half of a pinned buffer, while the host fills or empties the other.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from convws._core import regions
from convws._core.arrays import Array
from convws._core.geometry import Geometry
from convws._core.regions import Region
from convws._cuda.runtime import Gpu
from convws._cuda.schedule import places, scratch_bytes
from convws._routes.plan import Tiled

OTHER = "other "  # before the name of a buffer of the second set


class _Half(NamedTuple):
    memory: Array
    copied: Any  # an event


class _Write(NamedTuple):
    address: int
    region: Region
    store: Callable[[Region, Array], None]
    computed: Any  # an event


class DeviceCopies:
    """The copies of a tile's operands on a GPU, each a contiguous run of device memory."""

    def __init__(self, tiled: Tiled, gpu: Gpu, stream: int, workspace: int) -> None:
        *buffers, staging = tiled.copies.values()
        self._tiled, self._gpu, self._modes = tiled, gpu, tiled.job.modes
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

    def read(self, name: str, array: Any, region: Region) -> None:
        gpu, copy_stream, turn = self._gpu, self._copy_stream.handle, self._tiles % 2
        if not self._overlaps:
            self.finish_writes()
        gpu.wait(self._computed[turn if self._overlaps else 1 - turn], copy_stream)
        for part, half, staged, address in self._in_parts(self._sets[turn][name], region):
            gpu.wait_on_host(half.copied)
            with np.errstate(all="ignore"):  # casts overflow silently, as on the CPU
                regions.gather(array, part, self._modes(name), staged)
            gpu.upload(staged, address, copy_stream)
            gpu.record(half.copied, copy_stream)

    def compute(self, tile: Geometry) -> None:
        """Queue the kernels, and while they run, fetch the results of the tile before."""
        gpu, program, turn = self._gpu, self._tiled.schedules[tile]["all"], self._tiles % 2
        gpu.record(self._read, self._copy_stream.handle)
        gpu.wait(self._read, self._stream)
        program.run(
            gpu, self._stream, self._sets[turn], self._scratch, program is self._last_program
        )
        gpu.record(self._computed[turn], self._stream)
        self._tiles, self._last_program = self._tiles + 1, program
        self.finish_writes()

    def write(self, name: str, array: Any, region: Region) -> None:
        self._defer(
            name, region, lambda part, staged: array.__setitem__(regions.slices(part), staged)
        )

    def add(self, name: str, array: Any, region: Region) -> None:
        if not self._tiled.tiling.splits_samples:  # so no other tile has these elements
            self.write(name, array, region)
        else:
            self._defer(
                name,
                region,
                lambda part, staged: regions.scatter_add(staged, part, self._modes(name), array),
            )

    def _defer(self, name: str, region: Region, store: Callable[[Region, Array], None]) -> None:
        turn = (self._tiles - 1) % 2
        self._writes.append(_Write(self._sets[turn][name], region, store, self._computed[turn]))

    def finish_writes(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            self._gpu.wait(write.computed, self._copy_stream.handle)
            parts = self._fetch(write)
            coming = next(parts, None)
            while coming:  # each part is stored once the next is on its way
                (part, half, staged), coming = coming, next(parts, None)
                self._gpu.wait_on_host(half.copied)
                with np.errstate(all="ignore"):
                    write.store(part, staged)

    def close(self) -> None:
        """Wait for both streams, so that nothing touches the pinned memory or workspace later."""
        self._gpu.synchronize(self._stream)
        self._gpu.synchronize(self._copy_stream.handle)

    def _fetch(self, write: _Write) -> Iterator[tuple[Region, _Half, Array]]:
        for part, half, staged, address in self._in_parts(write.address, write.region):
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
