"""Applying a problem's epilogue, in whichever kernel stores the result.

A kernel's variant names the activation, or is None and has no such code at all.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from convws._core.geometry import Epilogue
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import Lanes, Vector, load_some, splat
from convws._cpu.micro.activations import activation

# Each has variants of all those kernels. Other functions run as steps of their own.
FUSED = ("clip", "leaky_relu", "hardswish", "sigmoid", "silu", "tanh", "elu", "gelu")
USUAL = (None, "clip")  # the only variants of the kernels that networks seldom need


class Constants(NamedTuple):
    """An `Epilogue` as kernels read it."""

    first: float = 0
    second: float = 0
    adds_residual: int = 0

    @classmethod
    def of(cls, epilogue: Epilogue | None) -> "Constants":
        if epilogue and epilogue.activation == "identity":
            return IDENTITY._replace(adds_residual=epilogue.adds_residual)
        return cls(epilogue.first, epilogue.second, epilogue.adds_residual) if epilogue else cls()


IDENTITY = Constants(-math.inf, math.inf)  # for the kernel that clips


class Finish(NamedTuple):
    constants: Constants
    residual: int  # the offset from any element of the result to that of the residual


NO_EPILOGUE = Finish(cast(Constants, 0), 0)  # a null pointer, for the variants with no epilogue


def variant(epilogue: Epilogue | None) -> str | None:
    """A residual alone takes the kernel that clips, so that there are fewer to compile."""
    return epilogue and ("clip" if epilogue.activation == "identity" else epilogue.activation)


@functools.cache
def finisher(
    kind: Vector, name: str | None, step: int = 1, adds: bool = True
) -> tuple[Callable[..., Any], ...]:
    """Return `prepare(finish)`, and `finished(prepared, value, place, count)`.

    The second gives the value to store in the `count` elements of the result from `place` on.
    If `adds` is false, the caller must add the residual itself.
    """
    if name is None:
        return helper(lambda finish: 0), helper(lambda prepared, value, place, count: value)
    activate = activation(name, kind)

    def prepare(finish: Any) -> tuple[Lanes, Lanes, int, int]:
        constants = finish.constants
        first, second = splat(kind, constants.first), splat(kind, constants.second)
        return first, second, constants.adds_residual, finish.residual

    def finished(prepared: Any, value: Lanes, place: int, count: int) -> Lanes:
        first, second, adds_residual, residual = prepared
        if adds and adds_residual:
            value = value + load_some(kind, place + residual, count, step)
        return activate(value, first, second)

    return helper(prepare), helper(finished)
