"""A vector type for Numba, so that SIMD kernels read as ordinary Python.

`Vector(dtype, lanes)` is a compile-time constant, the `kind` of the functions below. Memory is
reached by byte address and needs no alignment. Keep lane counts to powers of two: LLVM splits
those into registers, and spills others. Arithmetic is never reassociated.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from convws._cpu.native.convert import convert, element_type
from convws._geometry import DType

Lanes = Any  # in a kernel: a value of some Vector type
_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, element: DType, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        swapped = "" if element.isnative else "swapped_"
        super().__init__(f"{swapped}{element.name}x{lanes}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(element_type(self.element), self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _emits(signature: Any, emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns, given a function from the builder and the arguments to IR."""
    return signature, lambda context, builder, signature, args: emit(builder, *args)


def _load(builder: Any, vector: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    order = ir.Constant(ir.VectorType(_INDEX, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, order)


def _llvm_call(builder: Any, name: str, *args: Any) -> Any:
    vector = args[0].type
    function = ir.FunctionType(vector, [vector] * len(args))
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function, name), args)


@intrinsic
def load(typing: Any, kind: Any, address: Any) -> Any:
    vector = kind.instance_type
    return _emits(vector(kind, types.int64), lambda b, _, at: _load(b, vector.llvm, at))


@intrinsic
def store(typing: Any, address: Any, vector: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)

    return _emits(types.void(types.int64, vector), emit)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Ask for a line to be brought into L2. Any address will do: this is not a read."""

    def emit(builder: Any, address: Any) -> None:
        args = [builder.inttoptr(address, cgutils.voidptr_t), _INDEX(0), _INDEX(2), _INDEX(1)]
        function = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
        builder.call(
            cgutils.get_or_insert_function(builder.module, function, "llvm.prefetch.p0"), args
        )

    return _emits(types.void(types.int64), emit)


@intrinsic
def broadcast(typing: Any, kind: Any, address: Any) -> Any:
    """The element at `address`, in every lane."""
    vector = kind.instance_type

    def emit(builder: Any, _: Any, address: Any) -> Any:
        one = _load(builder, ir.VectorType(vector.llvm.element, 1), address)
        return _shuffle(builder, one, one, [0] * vector.lanes)

    return _emits(vector(kind, types.int64), emit)


@intrinsic
def load_evens(typing: Any, kind: Any, address: Any) -> Any:
    """Every second element. The two loads overlap, so as not to read past the last one."""
    vector = kind.instance_type
    lanes = vector.lanes

    def emit(builder: Any, _: Any, address: Any) -> Any:
        upper = builder.add(address, address.type((lanes - 1) * vector.element.itemsize))
        low, high = (_load(builder, vector.llvm, at) for at in (address, upper))
        return _shuffle(builder, low, high, [i + (i >= lanes) for i in range(0, 2 * lanes, 2)])

    return _emits(vector(kind, types.int64), emit)


@intrinsic
def zeros(typing: Any, kind: Any) -> Any:
    return _emits(kind.instance_type(kind), lambda b, _: ir.Constant(kind.instance_type.llvm, None))


@intrinsic
def cast(typing: Any, kind: Any, vector: Any) -> Any:
    target = kind.instance_type
    return _emits(
        target(kind, vector), lambda b, _, value: convert(b, value, vector.element, target.element)
    )


@intrinsic(prefer_literal=True)
def registers(typing: Any, kind: Any, count: Any) -> Any:
    """An array of vectors. It stays in registers if only loops of constant length index it."""
    vector = kind.instance_type
    return _emits(
        types.CPointer(vector)(kind, count),
        lambda b, *_: cgutils.alloca_once(b, vector.llvm, count.literal_value),
    )


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """`first * second + addend`, fused where the CPU can."""

    def emit(builder: Any, a: Any, b: Any, c: Any) -> Any:
        if first.element.kind == "f":
            return _llvm_call(builder, "fmuladd", a, b, c)
        return builder.add(builder.mul(a, b), c)

    return _emits(first(first, first, first), emit)


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    """A vector of one lane, made by adding halves."""

    def emit(builder: Any, value: Any) -> Any:
        add = builder.fadd if vector.element.kind == "f" else builder.add
        while (half := value.type.count // 2) > 0:
            value = add(*(_shuffle(builder, value, value, range(i, i + half)) for i in (0, half)))
        return value

    return _emits(Vector(vector.element, 1)(vector), emit)


@intrinsic
def is_nan(typing: Any, vector: Any) -> Any:
    """Whether the first lane is NaN."""

    def emit(builder: Any, value: Any) -> Any:
        if vector.element.kind != "f":
            return cgutils.false_bit
        first = builder.extract_element(value, _INDEX(0))
        return builder.fcmp_unordered("uno", first, first)

    return _emits(types.boolean(vector), emit)


@intrinsic
def interleave(typing: Any, first: Any, second: Any) -> Any:
    """The lanes of two vectors taken in turn, as a pair of vectors."""
    lanes = first.lanes
    order = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]

    def emit(builder: Any, a: Any, b: Any) -> Any:
        halves = [_shuffle(builder, a, b, half) for half in (order[:lanes], order[lanes:])]
        return cgutils.pack_array(builder, halves)

    return _emits(types.UniTuple(first, 2)(first, first), emit)


def _define_operator(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def typing(context: Any) -> Any:
        return lambda a, b: a if isinstance(a, Vector) and a == b else None

    @lower_builtin(operation, Vector, Vector)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prefix = "f" if signature.return_type.element.kind == "f" else ""
        return getattr(builder, prefix + instruction)(*args)


_define_operator(operator.add, "add")
_define_operator(operator.sub, "sub")
_define_operator(operator.mul, "mul")
