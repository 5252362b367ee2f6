"""The scratch buffers that all algorithms share, and how a budget is divided among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convws._core.geometry import DType
from convws._core.plan import Buffer
from convws._cuda.arguments import INDEX
from convws._cuda.schedule import ALIGNMENT, Span, scratch_bytes
from convws._cuda.tables import Tables, entries

MOST_TAPS = 2048  # taps in the tables at a time; this keeps the minimum near half a MiB at worst
FEWEST_POSITIONS = 64
MOST_ELEMENTS = 2**22  # larger tables would save few launches, and fall out of the L2 cache

_INDEX = np.dtype(INDEX)


class Capacity(NamedTuple):
    """How many elements of each kind the scratch holds."""

    dtype: DType
    taps: int
    positions: int
    partials: int = 0
    columns: int = 0
    sums: int = 0  # wide sums for a gradient that is stored in fewer bits

    def _all_buffers(self) -> tuple[Buffer, ...]:
        return (
            Buffer("offset tables", (entries(self.taps, self.positions),), _INDEX),
            Buffer("partial sums", (self.partials,), self.dtype),
            Buffer("columns", (self.columns,), self.dtype),
            Buffer("sums", (self.sums,), self.dtype),
        )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self._all_buffers() if buffer.nbytes)

    @property
    def nbytes(self) -> int:
        return scratch_bytes(self.buffers)

    def new_scratch(self) -> "Scratch":
        tables, *others = (Span(b.name, b.dtype, b.shape[0]) for b in self._all_buffers())
        return Scratch(self, Tables(tables), *others)

    def with_positions(self, wanted: int, budget: float) -> "Capacity":
        """Widen the tables as far as the budget allows."""
        wide = self._replace(positions=max(self.positions, min(wanted, MOST_ELEMENTS // self.taps)))
        if wide.nbytes <= budget:
            return wide
        more = (budget - self.nbytes - ALIGNMENT) // ((self.taps + 1) * _INDEX.itemsize)
        return self._replace(positions=self.positions + max(0, int(more)))

    def with_partials(self, wanted: Sequence[tuple[int, int]], budget: float) -> "Capacity":
        """Make room for as many as fit of the (parts, size) that each gradient would like."""
        most = (budget - self.nbytes - ALIGNMENT) / self.dtype.itemsize
        fitting = ((int(min(parts, most / size)), size) for parts, size in wanted)
        return self._replace(partials=max((n * size for n, size in fitting if n > 1), default=0))


class Scratch(NamedTuple):
    capacity: Capacity
    tables: Tables
    partials: Span
    columns: Span
    sums: Span


def least_capacity(dtype: DType, taps: int) -> Capacity:
    return Capacity(dtype, min(taps, MOST_TAPS), FEWEST_POSITIONS)
