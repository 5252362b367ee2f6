"""What the readers of ONNX's nodes share. Each is a function of a node's inputs, then attributes.

A signature says what is supported: only a `Computed` input may depend on the model's, and a
`Literal` lists an attribute's values. `Annotated` gives a test of a constant, and the objection if
it fails. What was an attribute in older opsets arrives by the same name. An error names a size only
if it depends on that size: one that is the same at two sizes of the input is the file's fault.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import numpy as np

from convws._core.arrays import Array
from convws._core.geometry import Shape

FLOATS = {1: "f4", 10: "f2", 11: "f8"}  # by ONNX's numbers
INTEGERS = {2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 12: "u4", 13: "u8"}
Computed = Annotated[Any, "computed"]
AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Reader = TypeVar("Reader", bound=Callable[..., Any])

NODES: dict[str, Callable[..., Any]] = {}


def onnx_node(name: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        NODES[name] = reader
        return reader

    return register


def integers(values: Any) -> list[int]:
    return [] if values is None else list(map(int, np.ravel(values)))


def read_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is not among {ndim}")
    return axis % ndim


def read_axes(axes: Any, ndim: int) -> list[int]:
    """None stands for all."""
    found = list(range(ndim)) if axes is None else [read_axis(a, ndim) for a in integers(axes)]
    if len(set(found)) < len(found):
        raise ValueError(f"axes {found} repeat")
    return found


def check_rank(x: Any, least: int, most: float = math.inf) -> None:
    if not least <= x.ndim <= most:
        wanted = least if least == most else f"at least {least}"
        raise ValueError(f"its input must have {wanted} axes, not {x.ndim}")


def check_channels(count: int, *constants: Array) -> None:
    if any(constant.shape != (count,) for constant in constants):
        raise ValueError(f"constants of shapes {[c.shape for c in constants]} are not ({count},)")


def per_axis(name: str, values: Sequence[int] | None, rank: int, default: int = 1) -> Shape:
    if values and len(values) != rank:
        raise ValueError(f"{name} must have {rank} items, got {values}")
    return tuple(values or [default] * rank)


def padding_pairs(pads: Any, rank: int) -> list[Shape]:
    pads = integers(pads) or [0] * 2 * rank
    if len(pads) != 2 * rank:
        raise ValueError(f"pads must have {2 * rank} items, got {pads}")
    return list(zip(pads[:rank], pads[rank:]))
