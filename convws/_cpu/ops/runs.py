"""Runs of cheap elementwise instructions, applied to a tile in one pass.

    for group of vectors:
        load them, apply each instruction in turn, and store them

Each instruction takes the result of the one before, so nothing between them leaves the registers.
A run is data: choosing an instruction costs a branch for each group, and compiles nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from convws._core.geometry import DType
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import (
    Lanes,
    Vector,
    broadcast,
    load_some,
    prefetch,
    registers,
    splat,
    store_some,
    unroll,
    zeros,
)
from convws._cpu.jit.structs import opaque, records
from convws._cpu.micro.activations import activation
from convws._cpu.pack.copies import Matrix

CHEAP = ("add", "subtract", "multiply", "prelu", "leaky_relu", "clip", "affine")
_ADD, _SUBTRACT, _MULTIPLY, _PRELU, _LEAKY_RELU, _CLIP, _ = range(len(CHEAP))
_FEW = 4  # vectors, in a group that may be masked
_LEAD_BYTES = 16 * 1024


class Link(NamedTuple):
    """One instruction of a run."""

    function: int  # its place among the `CHEAP`
    operand: int  # the value that is its second argument, or -1 if that is the `first` constant
    is_broadcast: int  # whether that value has one element for each row
    first: float
    second: float


class Lead(NamedTuple):
    """How far ahead to prefetch. The hardware alone keeps too few lines on their way."""

    rows: int
    nbytes: int

    @classmethod
    def of(cls, row_bytes: int) -> "Lead":
        rows = _LEAD_BYTES // row_bytes
        return cls(rows, 0 if rows else _LEAD_BYTES)


@helper
def lead_in(matrix: Matrix, lead: Lead) -> int:
    return lead.rows * matrix.pitch + lead.nbytes


class Run(NamedTuple):
    """A function that is not cheap is a run of one link, with a kernel of its own."""

    kernel: Kernel
    source: int  # a value, as is the result
    links: Sequence[Link]
    result: int
    may_go_down: int  # unless what is broadcast differs from row to row
    lead: Lead


class Tile(NamedTuple):
    values: int  # a table of `Matrix`
    rows: int
    columns: int


class _Group(NamedTuple):
    """Vectors that follow one another along a row, or else down a column."""

    row: int
    offset: int  # bytes into the row
    goes_down: int


def _group_function(kind: Vector, vectors: int) -> Callable[..., None]:
    vector_bytes = kind.lanes * kind.element.itemsize
    add, subtract, multiply, _, leaky_relu, clip, affine = (activation(n, kind) for n in CHEAP)

    @helper
    def find(run: Run, matrix: Matrix, group: _Group) -> tuple[int, int]:
        """Return the first vector's address and the step to the next, and prefetch later ones."""
        step = matrix.pitch if group.goes_down else vector_bytes
        at = matrix.address + group.row * matrix.pitch + group.offset
        lead = lead_in(matrix, run.lead)
        if lead:
            ahead = at + lead
            for _ in range(vectors):
                prefetch(ahead)
                ahead += step
                unroll()
        return at, step

    @helper
    def with_each(function: Any, x: Any, at: int, step: int, count: int, second: Lanes) -> None:
        for i in range(vectors):
            x[i], at = function(x[i], load_some(kind, at, count, 1), second), opaque(at + step)
            unroll()

    @helper
    def with_one(function: Any, x: Any, first: Lanes, second: Lanes) -> None:
        for i in range(vectors):
            x[i] = function(x[i], first, second)
            unroll()

    @helper
    def apply(run: Run, values: Any, group: _Group, count: int) -> None:
        x, (at, step) = registers(kind, vectors), find(run, values[run.source], group)
        for i in range(vectors):
            x[i], at = load_some(kind, at, count, 1), opaque(at + step)
            unroll()
        for n in range(len(run.links)):
            link = run.links[n]
            function, second = link.function, zeros(kind)
            if link.operand < 0:
                first, second = splat(kind, link.first), splat(kind, link.second)
            elif link.is_broadcast:
                column = values[link.operand]
                first = broadcast(kind, column.address + group.row * column.pitch)
            elif group.goes_down and values[link.operand].pitch == 0:
                first = load_some(kind, values[link.operand].address + group.offset, count, 1)
            else:
                at, step = find(run, values[link.operand], group)
                if function == _ADD:
                    with_each(add, x, at, step, count, second)
                elif function == _SUBTRACT:
                    with_each(subtract, x, at, step, count, second)
                elif function == _MULTIPLY:
                    with_each(multiply, x, at, step, count, second)
                else:
                    with_each(leaky_relu, x, at, step, count, second)
                continue
            if function == _ADD:
                with_one(add, x, first, second)
            elif function == _SUBTRACT:
                with_one(subtract, x, first, second)
            elif function == _MULTIPLY:
                with_one(multiply, x, first, second)
            elif function in (_PRELU, _LEAKY_RELU):
                with_one(leaky_relu, x, first, second)
            elif function == _CLIP:
                with_one(clip, x, first, second)
            else:
                with_one(affine, x, first, second)
        at, step = find(run, values[run.result], group)
        for i in range(vectors):
            store_some(at, x[i], count, 1)
            at = opaque(at + step)
            unroll()

    return apply


def group_vectors(vector_bytes: int) -> int:
    """Return the size of a whole group, which takes half of the registers."""
    return 16 if vector_bytes == 64 else 8


@kernel
def apply_run(dtype: DType, lanes: int) -> Body:
    kind, size, many = Vector(dtype, lanes), dtype.itemsize, group_vectors(lanes * dtype.itemsize)
    to_many, to_few, to_one = (_group_function(kind, count) for count in (many, _FEW, 1))

    def apply_run(run: Run, tile: Tile) -> None:
        """Each call is written once, since it is a large piece of code."""
        values, columns = records(Matrix, tile.values), tile.columns
        along = columns - columns % (many * lanes)
        for top in range(0, tile.rows, many):
            bottom, column = min(top + many, tile.rows), 0
            goes_down = int(run.may_go_down and bottom - top >= _FEW)
            while column < columns:
                left, row = columns - column, top
                is_down = goes_down if column >= along else 0
                room = (bottom - top if is_down else left // lanes) if left >= lanes else 0
                vectors = many if room >= many else _FEW if room >= _FEW or is_down else 1
                while row < bottom:
                    group = _Group(row, column * size, is_down)
                    if vectors == many:
                        to_many(run, values, group, lanes)
                    elif vectors == _FEW and not (is_down and bottom - row < _FEW):
                        to_few(run, values, group, left)
                    else:
                        vectors = 1
                        to_one(run, values, group, left)
                    row += vectors if is_down else 1
                column += lanes if is_down else vectors * lanes

    return apply_run
