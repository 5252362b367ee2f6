"""A chain of elementwise instructions, which one pass over memory computes."""

from typing import NamedTuple

MOST_VALUES = 16  # the inputs and the instructions together


class Instruction(NamedTuple):
    """Values are numbered: first the inputs, and then the result of each instruction."""

    function: str
    arguments: tuple[int, ...] = (0,)
    first: float = 0.0  # the constants of a function of one argument
    second: float = 0.0
