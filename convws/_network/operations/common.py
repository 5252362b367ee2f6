"""What an operation is, and the rules for dtypes, layouts and scratch that all of them share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from convws._args.dtypes import FLOAT32, INT64, compute_dtype
from convws._args.operands import Spec
from convws._core.geometry import DType, Layout, Shape
from convws._core.loading import load

# Takes the addresses of the inputs, of the result and of the scratch.
Run = Callable[[Sequence[int], int, int], None]


class Scheduled(NamedTuple):
    algorithm: str
    nbytes: int  # of scratch: within the budget, unless the least that works is more
    run: Run


class Operation(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        """Check the inputs, and return the result's shape and dtype."""

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        """For a result that is not empty. `dtype` is its inferred one, however it is stored."""


def elementwise_kernels() -> Any:
    return load("convws._cpu.ops.elementwise")


def program_of(schedule: Any) -> Any:
    return load("convws._cpu.program").Program(schedule)


def layout_of(spec: Spec, shape: Shape | None = None) -> Layout:
    """Broadcast to `shape`, if that is given."""
    own, dtype, strides = spec
    missing = len(shape or own) - len(own)
    return Layout(dtype, (0,) * missing + tuple(s * (n > 1) for n, s in zip(own, strides)))


def check_real(name: str, dtype: DType) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} must hold real numbers of up to 64 bits, got dtype {dtype}")


def arithmetic_dtype(dtype: DType) -> DType:
    return compute_dtype(dtype) if dtype.kind == "f" else INT64


def floating_dtype(dtype: DType) -> DType:
    return np.result_type(dtype if dtype.kind == "f" else np.result_type(dtype, FLOAT32))


def scratch_bytes(*programs: Any) -> int:
    """Room for any layout of the operands, so that a network can plan before it sees them."""
    schedules = [program.schedule for program in programs]
    for schedule in schedules:
        schedule.check(("x", "w", "y"), schedule.nbytes)
    least: int = elementwise_kernels().MINIMUM_BYTES
    return max([least, *(schedule.nbytes for schedule in schedules)])
