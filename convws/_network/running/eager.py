"""Applying an operation: recording it for a stand-in, or running it at once on arrays."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from convws._core.arrays import Spec, address, describe
from convws._core.geometry import (
    DType,
    Shape,
)
from convws._core.plan import MIB
from convws._core.threads import get_num_threads
from convws._cpu.program import Program
from convws._memory.pool import default_pool
from convws._network.building.operation import Operation
from convws._network.building.recording import Symbol, Value
from convws._network.planning.lowering import Lowerer

_SCRATCH_BYTES = 16 * MIB  # for plain arrays, which come with no budget


@functools.lru_cache(maxsize=64)
def _program(
    operation: Operation, inputs: tuple[Spec, ...], result: Spec, limits: tuple[float, int]
) -> Program:
    schedule = Lowerer().lower(operation, inputs, result, result.dtype, limits).schedule
    schedule.check(["y", *map(str, range(len(inputs)))], math.inf)
    return Program(schedule)


def apply(operation: Operation, inputs: Sequence[Value], shape: Shape, dtype: DType) -> Value:
    for value in inputs:
        if isinstance(value, Symbol):
            return value._derive(operation, inputs, shape, dtype)
    result, pool = np.empty(shape, dtype), default_pool()
    limits = min(_SCRATCH_BYTES, pool._limit_bytes), get_num_threads()
    program = _program(operation, tuple(map(describe, inputs)), describe(result), limits)
    addresses = {str(i): address(array) for i, array in enumerate(inputs)}
    with pool._workspace(program.schedule.nbytes) as scratch:
        program.run(addresses | {"y": address(result), "workspace": scratch.address})
    return result
