"""What an algorithm hands to the runtime: its scratch buffers, and kernel launches in order.

These are values. Making them needs no GPU and no compiler, and nothing here launches anything.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from convws._core.geometry import round_up
from convws._core.plan import Buffer

ALIGNMENT = 256  # of each buffer in the workspace, as cudaMalloc would give

DeviceArray = Any


class Operand(NamedTuple):
    """Where an operand lies. Its strides are in the problem's layouts."""

    array: DeviceArray  # flat, of the compute dtype, and spanning the whole operand
    offset: int = 0  # of the operand's element [0, ..., 0] in `array`


class Kernel(Protocol):
    """One variant of a kernel, built when it is first asked for."""

    @property
    def name(self) -> str: ...

    def function(self) -> Callable[..., None]:
        """The plain Python function, for compiling without a GPU."""

    def dispatcher(self) -> Any:
        """The `cuda.jit` object, which is made once."""


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[Any, ...]  # device arrays, NumPy scalars and tuples of NumPy scalars


# Forward: "x", "w", "bias" and "y". Backward: "x", "w", "y" (the output's gradient), "dx", "dw"
# and "dbias". What a call lacks or does not need is None.
Operands = Mapping[str, Operand | None]


class Schedule(NamedTuple):
    """`launches(operands, scratch)` must run in order on one stream.

    `scratch` has a flat array for each of `buffers`, of its dtype and size, holding anything.
    """

    buffers: tuple[Buffer, ...]
    launches: Callable[[Operands, Sequence[DeviceArray]], Iterable[Launch]]


def scratch_bytes(buffers: Iterable[Buffer]) -> int:
    """The size of a workspace that holds `buffers` end to end, each aligned."""
    return sum(round_up(buffer.nbytes, ALIGNMENT) for buffer in buffers)
