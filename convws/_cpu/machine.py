"""All that describes a CPU: its vector registers, its caches, and what its operations cost."""

import math
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from convws._core.geometry import DType, Problem
from convws._cpu.jit import target

WAY_BYTES = 4096  # addresses this far apart share a set of L1


class Shape(NamedTuple):
    """A microkernel's accumulators."""

    rows: int
    vectors: int


class Costs(NamedTuple):
    """Cycles for each unit of work, as `python -m compare.fit` finds them.

    They only rank the ways to run a call, so what counts is how they stand to one another.
    """

    # For each vector.
    fma: float = 0.52  # two a cycle, at best
    load: float = 0.6  # bounds the microkernels that load nearly as often as they multiply
    accumulator: float = 2.4  # initialising and storing an accumulator
    copy: float = 3.4
    transposition: float = 7.2  # a vector's share of the shuffles of its square, and its copy
    transform: float = 4.4  # one pass of a Winograd transform
    butterfly: float = 3.3  # one radix-2 stage of the FFT
    # For each event.
    broadcast: float = 0.6  # any load of one element
    element: float = 2.3  # copying one element without vectors
    run: float = 6.8  # starting to copy a run of elements
    call: float = 70.0  # a call from one kernel to another
    task: float = 1400.0  # claiming a task, and listing its copies
    # For each byte from beyond L2.
    array_byte: float = 0.062  # the caller's arrays, which are partly prefetched
    weight_byte: float = 0.028  # packed weights, which are wholly prefetched
    scratch_byte: float = 0.035  # scratch, which is not prefetched
    cold_byte: float = 0.1  # more, for weights that come from main memory


# The defaults are AVX-512's. AVX2's vectors are half a cache line, and cheaper to move.
_AVX2_COSTS = Costs(
    load=0.4,
    accumulator=1.8,
    copy=2.2,
    butterfly=2.2,
    broadcast=0.75,
    task=2200.0,
    scratch_byte=0.013,
)

# Some CPUs run a vector as two halves. That doubles arithmetic, but not the wait for caches.
_HALF_WIDTH = {("znver4", "avx512"), ("znver1", "avx2")}
_HALF_WIDTH_COSTS = Costs(
    fma=1.04, load=1.0, accumulator=3.8, copy=5.4, transposition=7.2, transform=5.7, butterfly=4.3
)


_FEWEST_NARROW_LANES = 8


class Machine(NamedTuple):
    name: str
    vector_bytes: int
    # Each shape leaves registers for all the vectors of B and one of A, or the other way round.
    # More than 8 rows would run out of integer registers for their addresses.
    shapes: tuple[Shape, ...]
    dot_shape: Shape  # output channels by taps, in the weight gradient
    l1_bytes: int = 32 * 1024  # typical sizes, for a system that does not report its own
    l2_bytes: int = 512 * 1024
    # Choices that change a result's bits assume this many threads instead of the real count. It is
    # the number of cores, capped to suit a process that has only a small share of a server.
    nominal_threads: int = 2
    costs: Costs = Costs()
    has_own_adders: bool = False  # beside the multiply-adders, and registers enough to feed both

    @property
    def registers(self) -> int:
        return 32 if self.name in ("avx512", "neon") else 16

    @property
    def fuses(self) -> bool:
        """Whether a multiply-add is rounded only once."""
        return self.name != "sse2"

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def narrowed(self, dtype: DType, channels: float) -> "Machine":
        """Return the CPU with vectors of half the width, if so many channels fill no more."""
        if channels <= self.lanes(dtype) // 2 >= _FEWEST_NARROW_LANES:
            return self._replace(vector_bytes=self.vector_bytes // 2, costs=_AVX2_COSTS)
        return self

    def far_share(self, nbytes: float) -> float:
        """Return the share of accesses that miss L2, if `nbytes` are touched between two uses.

        A miss counts twice if it misses L3 too. A core's share of L3 is taken as 16 times its L2.
        """
        size = nbytes / self.l2_bytes
        return min(1, max(0, size - 0.5)) + min(1, max(0, size / 16 - 1))

    def misses_l3(self, shape: Sequence[int], dtype: DType) -> bool:
        return self.far_share(math.prod(shape) * dtype.itemsize) > 1

    def far_bytes(self, nbytes: float) -> float:
        return nbytes * self.far_share(nbytes)


def _shapes(*pairs: tuple[int, int]) -> tuple[Shape, ...]:
    return tuple(Shape(*pair) for pair in pairs)


_THIRTY_TWO = _shapes((6, 4), (8, 3), (8, 2), (8, 1), (4, 4), (3, 8), (1, 8))
TARGETS = {
    machine.name: machine
    for machine in (
        Machine("avx512", 64, _THIRTY_TWO, Shape(4, 5)),
        Machine(
            "avx2",
            32,
            _shapes((4, 3), (6, 2), (8, 1), (2, 4), (1, 8)),
            Shape(4, 3),
            costs=_AVX2_COSTS,
        ),
        # With no fused multiply-add, each product needs a register too.
        Machine("sse2", 16, _shapes((5, 2), (8, 1), (2, 4), (1, 8)), Shape(3, 3)),
        Machine("neon", 16, _shapes((6, 4), (8, 3), (8, 2), (8, 1), (2, 8)), Shape(4, 5)),
    )
}


def cache_sizes(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> dict[str, int]:
    """Return `l1_bytes` and `l2_bytes`, as far as the system gives them."""
    sizes = {}
    for cache in folder.glob("index*"):
        try:
            level, kind, size = (
                (cache / name).read_text().strip() for name in ("level", "type", "size")
            )
        except OSError:
            continue
        if level in ("1", "2") and kind != "Instruction" and size[:-1].isdecimal():
            # An L2 above 2 MiB is shared by several cores, and a virtual machine may claim none.
            sizes[f"l{level}_bytes"] = 1024 * min(max(int(size[:-1]), 16), 2048)
    return sizes


def detect() -> Machine:
    """Go by the features that kernels are compiled for, which may be fewer than this CPU's."""
    _, cpu, features = target.current
    if platform.machine().lower() in ("aarch64", "arm64"):
        name = "neon"
    else:
        needs = {"avx512": {"+avx512f"}, "avx2": {"+avx2", "+fma"}}
        name = next((each for each in needs if needs[each] <= {*features.split(",")}), "sse2")
    return TARGETS[name]._replace(
        costs=_HALF_WIDTH_COSTS if (cpu, name) in _HALF_WIDTH else TARGETS[name].costs,
        has_own_adders=cpu.startswith("znver") and name == "avx512",
        nominal_threads=min(os.cpu_count() or 1, 8),
        **cache_sizes(),  # type: ignore[arg-type]
    )


current = detect()


def for_outputs(problem: Problem) -> Machine:
    """Return the CPU as Winograd sees it, with narrower vectors for few output channels."""
    return current.narrowed(problem.dtype, problem.geometry.group_outputs)
