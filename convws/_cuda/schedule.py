"""What an algorithm hands to the runtime: its scratch buffers, and kernel launches in order.

These are values. They name memory, and hold no address, so one schedule serves every call of its
plan. Making them needs no GPU and no compiler.
"""

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from convws._core.geometry import DType, Layout, Shape, round_up
from convws._core.plan import Buffer

ALIGNMENT = 256  # the alignment of each buffer in the workspace, as cudaMalloc would give


class Span(NamedTuple):
    """Some elements of an operand or a buffer. A kernel gets a pointer to the first."""

    name: str
    dtype: DType
    size: int
    start: int = 0  # elements from element [0, ..., 0]

    def part(self, first: int, size: int) -> "Span":
        return self._replace(start=self.start + first, size=size)


class Operand(NamedTuple):
    """Where an operand lies. Its strides are in the problem's layouts."""

    span: Span
    offset: int = 0  # where the operand's element [0, ..., 0] lies in the span

    @classmethod
    def of(cls, name: str, shape: Shape, layout: Layout) -> "Operand":
        low, high = (bound // layout.dtype.itemsize for bound in byte_bounds(shape, layout))
        return cls(Span(name, layout.dtype, high - low, low), -low)


def byte_bounds(shape: Shape, layout: Layout) -> tuple[int, int]:
    """Return where an array's memory begins and ends, from its element [0, ..., 0]."""
    if 0 in shape:
        return 0, 0
    reaches = [(n - 1) * stride for n, stride in zip(shape, layout.strides)]
    low = sum(reach for reach in reaches if reach < 0)
    return low, sum(reaches) - low + layout.dtype.itemsize


class Kernel(NamedTuple):
    """The kernel that `build(*options)` makes, in the module of `kernels` with this name."""

    module: str
    options: tuple[Any, ...] = ()


class Role(enum.Enum):
    COMPUTE = "depends on the operands"
    FILL = "writes offset tables, which a later call may find still there"
    REFILL = "writes them over others of the same call"


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    threads: int
    args: tuple[Any, ...]  # spans, NumPy integers, and tuples of those integers
    role: Role = Role.COMPUTE


def parameters(args: Iterable[Any]) -> Iterator[Any]:
    """Yield the spans and the integers, in the order of a compiled kernel's parameters."""
    for arg in args:
        if isinstance(arg, tuple) and not isinstance(arg, Span):
            yield from parameters(arg)
        else:
            yield arg


class Schedule(NamedTuple):
    """The launches must run in order on one stream. The buffers may hold anything before.

    Spans name the buffers, and the operands: "x", "w", "bias" and "y" in a forward call, and in a
    backward call "x", "w", "y" (the output's gradient), "dx", "dw" and "dbias".
    """

    buffers: tuple[Buffer, ...]
    launches: Callable[[], Iterator[Launch]]


def scratch_bytes(buffers: Iterable[Buffer]) -> int:
    """The size of a workspace that holds `buffers` end to end, each aligned."""
    return sum(round_up(buffer.nbytes, ALIGNMENT) for buffer in buffers)


def places(buffers: Iterable[Buffer], start: int = 0) -> dict[str, int]:
    """Where each buffer begins, in such a workspace."""
    found = {}
    for buffer in buffers:
        found[buffer.name], start = start, start + scratch_bytes([buffer])
    return found
