"""The `with` blocks that hold a pool's memory and present it as arrays."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Self, SupportsIndex
from weakref import ref

import numpy as np
from numpy.typing import DTypeLike, NDArray

from convws._core.geometry import round_up
from convws._core.plan import ALIGNMENT
from convws._memory.ledger import PoolLedger, Segment

ShapeLike = SupportsIndex | Iterable[SupportsIndex]


class Lease:
    """Any number of arrays that end together; see `WorkspacePool.lease`.

    >>> with convws.WorkspacePool().lease() as space:
    ...     flags, values = space.array(8, bool), space.array(8, "float32")
    """

    __slots__ = ("__weakref__", "_ledger", "_ticket")

    def __init__(self, ledger: PoolLedger) -> None:
        self._ledger = ledger
        self._ticket = ref(self)

    def __enter__(self) -> Self:
        if self._ledger.is_open(self._ticket):
            raise ValueError("this lease is already open: call pool.lease() for each `with` block")
        self._ledger.begin(self._ticket)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._ledger.end(self._ticket)

    def array(self, shape: ShapeLike, dtype: DTypeLike) -> NDArray[Any]:
        """Return an uninitialised, C-contiguous, 64-byte aligned array, valid until the lease ends.

        >>> with convws.WorkspacePool().lease() as space:
        ...     space.array((2, 3), "float32").shape
        (2, 3)
        """
        if not self._ledger.is_open(self._ticket):
            raise ValueError(
                "this lease is not open: call array() inside `with pool.lease() as space:`"
            )
        return self._new_array(*_checked_layout(shape, dtype))

    def _new_array(self, shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> NDArray[Any]:
        block, start, _ = self._ledger.take(self._ticket, round_up(nbytes, ALIGNMENT))
        return np.ndarray(shape, dtype, block.memory, start)


class Workspace:
    """One call's scratch: `nbytes` contiguous bytes at `address`, taken when the block begins."""

    __slots__ = ("__weakref__", "_ledger", "_nbytes", "_segment", "_ticket", "address")

    address: int

    def __init__(self, ledger: PoolLedger, nbytes: int) -> None:
        if nbytes < 0 or nbytes % ALIGNMENT:
            raise ValueError(f"nbytes must be a multiple of {ALIGNMENT} and >= 0, got {nbytes}")
        self._ledger = ledger
        self._nbytes = nbytes
        self._segment: Segment | None = None
        self._ticket = ref(self)

    def __enter__(self) -> Self:
        ledger, ticket = self._ledger, self._ticket
        try:
            ledger.begin(ticket)
            block, start, _ = self._segment = ledger.take(ticket, self._nbytes)
            self.address = block.address + start
            return self
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._segment = None  # so that the pool alone decides how long the block lives
        finally:
            self._ledger.end(self._ticket)

    def array(self, offset: int, shape: ShapeLike, dtype: DTypeLike) -> NDArray[Any]:
        """Return a C-contiguous view that starts `offset` bytes into the workspace."""
        if self._segment is None:
            raise ValueError("this workspace is not open: call array() inside its `with` block")
        block, start, _ = self._segment
        sizes, item, nbytes = _checked_layout(shape, dtype)
        if not 0 <= offset <= self._nbytes - nbytes:
            raise ValueError(
                f"an array of {nbytes} bytes at offset {offset} does not lie within the "
                f"workspace's {self._nbytes} bytes"
            )
        return np.ndarray(sizes, item, block.memory, start + offset)


def _checked_layout(shape: Any, dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """Return an array's shape, dtype and size in bytes."""
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"shape must be an int or a sequence of ints, got {shape!r}") from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"shape must have sizes >= 0, got {shape!r}")
    try:
        item = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype must be a NumPy dtype, such as 'float32', got {dtype!r}") from None
    # NumPy would follow whatever an earlier lease left behind as pointers.
    if item.hasobject or not item.itemsize:
        raise TypeError(
            f"dtype must have a fixed size and hold no Python objects, such as 'float32', "
            f"got {item!r}"
        )
    return sizes, item, math.prod(sizes) * item.itemsize
