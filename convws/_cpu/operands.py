"""The operands that several kernels share.

A kernel reads its operands as a struct of addresses. The first is always the workspace, and the
others are those that its launch names, in order. A kernel with other needs declares its own struct.
"""

from typing import NamedTuple

from convws._core.geometry import Problem
from convws._cpu.jit.compiler import helper


class UnaryOperands(NamedTuple):
    workspace: int
    x: int
    y: int


class ConvOperands(NamedTuple):
    """A convolution's operands. Those that a launch does not use are 0."""

    workspace: int
    x: int
    w: int
    bias: int
    y: int
    packed: int  # the weights, in the form that the algorithm asked for
    residual: int  # an array with the strides of y
    halt: int


def conv_operands(*used: str) -> tuple[str | None, ...]:
    return tuple(name if name in used else None for name in ConvOperands._fields[1:])


def result_operands(problem: Problem) -> tuple[str, ...]:
    adds_residual = problem.epilogue is not None and problem.epilogue.adds_residual
    return ("bias", "y", "residual") if adds_residual else ("bias", "y")


@helper
def residual_offset(operands: ConvOperands) -> int:
    """Return the distance from any element of the result to that of the residual."""
    return operands.residual - operands.y
