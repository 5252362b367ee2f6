"""The loop over tiles whose operands must be copied: from files, or to a GPU."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from convws._core import regions
from convws._core.arrays import Array
from convws._core.progress import Report
from convws._tiler.grid import Grid, Tile, Transfer

_UFUNC_BUFFER = 256  # elements; NumPy's own buffers are in no plan, so keep them tiny


@contextlib.contextmanager
def like_a_kernel() -> Iterator[None]:
    """Have NumPy give no warning of overflow, and allocate next to nothing."""
    with np.errstate(all="ignore"):  # which restores the buffer size too
        np.setbufsize(_UFUNC_BUFFER)
        yield


def move(transfer: Transfer, array: Any, copy: Array) -> None:
    """Carry out a transfer between an operand, in memory or in a file, and a copy of its region."""
    action, _, region, modes, _ = transfer
    with like_a_kernel():
        if action == "read":
            regions.gather(array, region, modes or ["zeros"] * len(region), copy)
        elif action == "add":
            regions.scatter_add(copy, region, modes, array)
        else:
            array[regions.slices(region)] = copy


class TileRunner(abc.ABC):
    """Holds the copies of one tile's operands, and runs the kernels on them."""

    @abc.abstractmethod
    def transfers(self, tile: Tile) -> Iterable[Transfer]: ...

    @abc.abstractmethod
    def compute(self, tile: Tile) -> None: ...

    def copy_of(self, transfer: Transfer) -> Array:
        """Return where a region is held. A runner with no host copies overrides `move` instead."""
        raise NotImplementedError

    def move(self, tile: Tile, transfer: Transfer, array: Any) -> None:
        move(transfer, array, self.copy_of(transfer))

    def run(self, grid: Grid, arrays: Mapping[Any, Any], report: Report | None = None) -> None:
        """The last report is left to the caller, which may have other results to store first."""
        for done, tile in enumerate(grid):
            if report and done:
                report(done, grid.total)
            self.run_tile(tile, arrays)

    def run_tile(self, tile: Tile, arrays: Mapping[Any, Any]) -> None:
        transfers = list(self.transfers(tile))
        for transfer in transfers:
            if transfer.action == "read":
                self.move(tile, transfer, arrays[transfer.operand])
        self.compute(tile)
        for transfer in transfers:
            if transfer.action != "read":
                self.move(tile, transfer, arrays[transfer.operand])
