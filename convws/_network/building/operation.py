"""What a step does, as a value. The shapes belong to its tensors.

Every operation can be *restricted* to a range of its result on one axis. That gives another
operation, and the window of each input that it reads. Tiling a graph is made of nothing else.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, NamedTuple, TypeVar

from convws._args.dtypes import INT64, compute_dtype
from convws._core.arrays import Spec
from convws._core.chain import Instruction
from convws._core.geometry import DType, Layout, Shape
from convws._core.plan import Selection
from convws._cpu import machine
from convws._cpu.ops import elementwise
from convws._cpu.schedule import Place, Schedule
from convws._network.building.weights import FormChoices, PackedForm, Weights
from convws._tiler.grid import Span

Item = TypeVar("Item")


class Cut(NamedTuple):
    """The `operation` takes the `windows` to the range that is `covered`, which may be wider."""

    operation: "Operation"
    windows: Mapping[int, Span | None]  # by input; None is all of it, and one left out is not read
    covered: range
    ratio: Fraction = Fraction(1)  # elements of the first input for each of the result

    def scaled(self, rate: Fraction, index: int) -> Fraction:
        """Return how fast an input's window moves, given how fast the result's part does."""
        return rate if index or self.ratio == 1 else rate * self.ratio


class Lowered(NamedTuple):
    schedule: Schedule
    algorithm: str = ""
    forms: tuple[PackedForm, ...] = ()  # weights to fill before it runs


class Site(NamedTuple):
    """Where an operation runs. Its inputs are operands "0", "1" and so on; its result is "y"."""

    inputs: Sequence[Spec]
    result: Spec
    declared_dtype: DType  # the result's in the graph; an `out` may store another
    dtype: DType  # the arithmetic's
    budget: float
    threads: int
    in_place: Collection[int]  # the inputs of a concatenation that already lie in its result
    is_cold: bool  # see `Problem`
    forms: FormChoices
    select_forward: Callable[..., Selection]  # which remembers all its choices for one plan

    def chain(
        self,
        shape: Shape,
        inputs: Sequence[tuple[Layout, Place]],
        instructions: Sequence[Instruction],
        result: Layout,
        offset: int = 0,
    ) -> Schedule:
        layouts, places = zip(*inputs)
        how = self.dtype, self.budget, self.threads
        kernels = elementwise.schedule(shape, layouts, instructions, result, *how)
        return kernels.bound(
            **{str(i): place for i, place in enumerate(places)}, y=Place("y", offset)
        )

    def copy(
        self, shape: Shape, strides: Shape, result_strides: Shape, offset: int = 0
    ) -> Schedule:
        source = Layout(self.inputs[0].dtype, strides), Place("0", offset)
        return self.chain(shape, [source], (), Layout(self.result.dtype, result_strides))


def layout_of(spec: Spec, rank: int = 0) -> Layout:
    """Given a rank, return the layout under broadcasting."""
    if not rank:
        return Layout(spec.dtype, spec.strides)
    own = (stride if size > 1 else 0 for size, stride in zip(spec.shape, spec.strides))
    return Layout(spec.dtype, (*[0] * (rank - len(spec.shape)), *own))


@dataclass(frozen=True)
class Operation:
    """A subclass must define `lower`. The other methods have defaults that are safe, if slow."""

    # Whether it does little but move data. A rolling stage then repeats rows, and keeps none.
    is_copy: ClassVar[bool] = False
    # Whether it can be `lengthened` as it is, since no element reads a later one on a rolled axis.
    ignores_tail: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def key(self, of_weights: Callable[[Weights], Hashable]) -> Hashable:
        """Return a value that is equal for like operations, whose weights a function describes."""
        return self

    def lower(self, site: Site) -> Schedule | Lowered:
        """Return its kernels, within the budget unless the least that works is more."""
        raise NotImplementedError

    def restricted(self, part: Span, inputs: Sequence[Shape], result: Shape) -> Cut | None:
        """Return None if the whole of this axis has to be computed at once."""
        is_batch = part.axis == 0 and self.keeps_batch(inputs, result)
        return self.same_part(part, inputs) if is_batch else None

    def same_part(self, part: Span, inputs: Sequence[Shape]) -> Cut:
        """Return the cut of an axis that every input has too, element for element."""
        return Cut(self, dict.fromkeys(range(len(inputs)), part), part.elements)

    def lengthened(
        self, axis: int, inputs: Sequence[Shape], result: Shape
    ) -> tuple["Operation", bool] | None:
        """Return one for tensors that go on past their ends, with the same values before those.

        With it comes whether its first input must be zero there. `axis` is the result's.
        """
        return (self, False) if self.ignores_tail else None

    def split_phase(self) -> tuple["Operation", int]:
        """Take out an integer that differs for each part, so that the parts can share kernels.

        The kernels of the operation that is left read it from operand "phase".
        """
        return self, 0

    def multiplications(self, result: Shape) -> float:
        """Return a layer's products, were they summed directly. Other steps count none."""
        return 0

    def keeps_batch(self, inputs: Sequence[Shape], result: Shape) -> bool:
        """Whether each sample's result comes from the same sample of each computed input alone."""
        return True

    def shares_constant(self, constant: Shape, result: Shape) -> bool:
        """Whether a constant input of this shape would serve a batch of any size."""
        return False

    def channel_axis(self, known: Sequence[int | None], ranks: Sequence[int]) -> int | None:
        """Return the result's axis of channels, given the inputs'. The result's rank comes last."""
        return next((a for a, n in zip(known, ranks) if a is not None and n == ranks[-1]), None)

    def arithmetic_dtype(self, inputs: Sequence[Spec], result: DType) -> DType:
        return compute_dtype(result) if result.kind == "f" else INT64

    def cycles(self, inputs: Sequence[Spec], result: Spec) -> float:
        """Estimate its time on one thread, with its tensors in the cache."""
        nbytes, current = sum(spec.nbytes for spec in (*inputs, result)), machine.current
        return nbytes / current.vector_bytes * current.costs.copy / 2


def replaced(items: tuple[Item, ...], index: int, item: Item) -> tuple[Item, ...]:
    return (*items[:index], item, *items[index + 1 :])
