"""The workspace of a call, declared before it runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from convws._core.geometry import DType, Shape, round_up

ALIGNMENT = 64  # a cache line, and the widest vector
MIB = 2**20


class PlanningError(RuntimeError):
    """The planner has broken one of its own rules. This is raised instead of running its plan."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.add_note("This is a bug in convws; please report the call. Nothing was written.")


@dataclass(frozen=True)
class Buffer:
    """One scratch array of a plan."""

    name: str
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Selection(NamedTuple):
    """A back end's choice, from which the plan is made."""

    algorithm: str
    batch_tile: int
    buffers: tuple[Buffer, ...]
    minimum: int  # a smaller budget was raised to this
    schedule: Any  # in the back end's own form
    prepared_bytes: int = 0


def total_bytes(buffers: Iterable[Buffer]) -> int:
    """The size of a workspace that holds `buffers` end to end, each aligned."""
    return sum(round_up(buffer.nbytes, ALIGNMENT) for buffer in buffers)


def format_bytes(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", MIB), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


@dataclass(frozen=True)
class Plan:
    """What a call will do, and every scratch buffer that it will use.

    `plan_conv`, `plan_deconv` and a layer's `plan` make plans; printing one gives a table.

    Attributes:
        output_shape: The shape of the forward result.
        algorithm: The algorithm that runs; never "auto" or "tune".
        batch_tile: How many samples run at a time.
        buffers: The scratch arrays, each with `name`, `shape`, `dtype` and `nbytes`.
        workspace_bytes: All the scratch of the call, over all threads.
        minimum_bytes: The least workspace that batch size 1 needs on one thread.
        enlarged: Whether the budget was below `minimum_bytes`, and was raised to it.
        prepared_bytes: The packed weights that a layer keeps for this plan, outside the budget and
            beside its snapshot; 0 for a function.

    >>> plan = convws.plan_conv((16, 64, 32, 32), (3, 64, 9, 9), padding=4,
    ...                         algorithm="im2col", workspace_mb=64)
    >>> plan.output_shape, plan.batch_tile, plan.enlarged
    ((16, 3, 32, 32), 3, False)
    """

    output_shape: Shape
    algorithm: str
    batch_tile: int
    buffers: tuple[Buffer, ...]
    workspace_bytes: int
    minimum_bytes: int
    enlarged: bool
    prepared_bytes: int = 0

    def __str__(self) -> str:
        rows = [("buffer", "shape", "dtype", "size")] + [
            (buffer.name, str(buffer.shape), str(buffer.dtype), format_bytes(buffer.nbytes))
            for buffer in self.buffers
        ]
        name, shape, dtype, size = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            [
                f"{self.algorithm}: output {self.output_shape}, batch tile {self.batch_tile}",
                *(f"  {a:{name}}  {b:{shape}}  {c:{dtype}}  {d:>{size}}" for a, b, c, d in rows),
                f"workspace {format_bytes(self.workspace_bytes)}, "
                f"minimum {format_bytes(self.minimum_bytes)}"
                + (" (enlarged to the minimum)" if self.enlarged else "")
                + (
                    f", prepared {format_bytes(self.prepared_bytes)}" if self.prepared_bytes else ""
                ),
            ]
        )
