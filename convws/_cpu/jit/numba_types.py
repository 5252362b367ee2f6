"""Vectors and structs as Numba's types."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, get_args, get_origin, get_type_hints

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from convws._core.geometry import DType
from convws._cpu.jit.convert import element_type

WORD = ir.IntType(64)


class VectorType(types.Type):
    def __init__(self, element: DType, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        swapped = "" if element.isnative else "swapped_"
        super().__init__(f"{swapped}{element.name}x{lanes}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(element_type(self.element), self.lanes)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def _define_operator(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def typing(context: Any) -> Any:
        return lambda a, b: a if isinstance(a, VectorType) and a == b else None

    @lower_builtin(operation, VectorType, VectorType)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prefix = "f" if signature.return_type.element.kind == "f" else ""
        return getattr(builder, prefix + instruction)(*args)


_define_operator(operator.add, "add")
_define_operator(operator.sub, "sub")
_define_operator(operator.mul, "mul")
_define_operator(operator.truediv, "div")  # floats only


class _Pointer(types.Type):
    """The address of read-only words."""


class _Struct(_Pointer):
    def __init__(self, layout: type) -> None:
        self.fields = {name: numba_type(hint) for name, hint in get_type_hints(layout).items()}
        super().__init__(f"{layout.__module__}.{layout.__name__}")


class _Sequence(_Pointer):
    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"sequence of {item}")


@register_model(_Struct)
@register_model(_Sequence)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: _Pointer) -> None:
        super().__init__(manager, pointer, WORD)


@functools.cache
def numba_type(hint: Any) -> Any:
    """Return the type that a field or a kernel's parameter has in compiled code."""
    if hint is float:
        return types.float64
    if get_origin(hint) is Sequence:
        return _Sequence(numba_type(get_args(hint)[0]))
    struct = next((each for each in (hint, *get_args(hint)) if hasattr(each, "_fields")), None)
    return _Struct(struct) if struct else types.int64


def _word(builder: Any, address: Any, index: Any) -> Any:
    """No store changes it while the kernel runs, so it may be read once before a loop."""
    word = builder.load(builder.gep(builder.inttoptr(address, WORD.as_pointer()), [index]))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = _Struct

    def generic_resolve(self, struct: _Struct, name: str) -> Any:
        return struct.fields.get(name)


@lower_getattr_generic(_Struct)
def _field(context: Any, builder: Any, struct: _Struct, address: Any, name: str) -> Any:
    word = _word(builder, address, WORD(list(struct.fields).index(name)))
    return builder.bitcast(word, context.get_value_type(struct.fields[name]))


@type_callable(operator.getitem)
def _item_type(context: Any) -> Any:
    return lambda items, index: items.item if isinstance(items, _Sequence) else None


@lower_builtin(operator.getitem, _Sequence, types.Integer)
def _item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    word = _word(builder, args[0], builder.add(args[1], WORD(1)))
    return builder.bitcast(word, context.get_value_type(signature.return_type))


@type_callable(len)
def _length_type(context: Any) -> Any:
    return lambda items: types.int64 if isinstance(items, _Sequence) else None


@lower_builtin(len, _Sequence)
def _length(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _word(builder, args[0], WORD(0))
