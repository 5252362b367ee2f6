"""Named tuples that kernels read from memory, so that a job travels as one address.

A struct is a `NamedTuple` class. Every field takes one 64-bit word: an integer, a float, a kernel's
address, or a pointer to another struct or to a `Sequence` (a tuple or range), length first.
"""

import functools
import itertools
import operator
from array import array
from collections.abc import Sequence
from typing import Any, get_args, get_origin, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from convws._cpu.jit.simd import emits

WORD, _TABLE = ir.IntType(64), types.CPointer(types.int64)
Table = Any  # in a kernel: a pointer to writable 64-bit integers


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


def word_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, WORD.as_pointer())


def _word(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(builder.gep(word_pointer(builder, address), [index]))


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


@intrinsic
def table_at(typing: Any, address: Any) -> Any:
    """Return the integers at `address`."""
    return emits(_TABLE(types.int64), word_pointer)


@intrinsic
def records(typing: Any, layout: Any, address: Any) -> Any:
    """Return a writable array, at `address`, of named tuples of integers or of floats."""
    kind = layout.instance_class
    (field,) = set(numba_type(kind).fields.values())
    pointer = types.CPointer(types.NamedUniTuple(field, len(kind._fields), kind))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], context.get_value_type(pointer))

    return pointer(layout, types.int64), generate


@intrinsic
def table_address(typing: Any, table: Any) -> Any:
    return emits(types.int64(table), lambda builder, pointer: builder.ptrtoint(pointer, WORD))


@intrinsic(prefer_literal=True)
def local_table(typing: Any, size: Any) -> Any:
    """Return a constant number of integers, valid until the calling function returns."""
    return emits(_TABLE(size), lambda b, _: cgutils.alloca_once(b, WORD, size.literal_value))


@intrinsic
def stack_table(typing: Any, size: Any) -> Any:
    """Like `local_table`, for a size that is not constant. Call it outside any loop."""
    return emits(_TABLE(types.int64), lambda builder, count: builder.alloca(WORD, count))


@intrinsic
def opaque(typing: Any, value: Any) -> Any:
    """Return `value`, kept in a register of its own and not derived again inside a loop."""
    kind = ir.FunctionType(WORD, [WORD])
    return emits(types.int64(types.int64), lambda b, at: b.asm(kind, "", "=r,0", [at], False))


@intrinsic
def call(typing: Any, kernel: Any, *arguments: Any) -> Any:
    """Call the kernel at an address. A named tuple made in compiled code arrives as a struct."""
    star = types.StarArgTuple.from_types(arguments)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def as_word(value: Any) -> Any:
            if value.type in (WORD, ir.DoubleType()):
                return builder.bitcast(value, WORD)
            fields = cgutils.pack_array(builder, list(map(as_word, fields_of(value))))
            return builder.ptrtoint(cgutils.alloca_once_value(builder, fields), WORD)

        fields_of = functools.partial(cgutils.unpack_tuple, builder)
        words = list(map(as_word, fields_of(args[1])))
        function = ir.FunctionType(ir.VoidType(), [WORD] * len(words))
        builder.call(builder.inttoptr(args[0], function.as_pointer()), words)

    return types.void(types.int64, star), generate


class Image:
    """A struct and all that it points to, written out once; `address` lives as long as this."""

    def __init__(self, struct: tuple[Any, ...]) -> None:
        self._words = array("q")
        pointers: list[int] = []
        start = self._write(struct, pointers, {})
        base, _ = self._words.buffer_info()
        for place in pointers:
            self._words[place] += base
        self.address = base + start

    def _write(self, value: Any, pointers: list[int], written: dict[int, int]) -> int:
        """Append `value` after its children, unless it is there already, and return its offset."""
        if id(value) in written:
            return written[id(value)]
        is_struct = hasattr(value, "_fields")
        own, nested = array("q", () if is_struct else (len(value),)), []
        kinds = numba_type(value.__class__).fields.values() if is_struct else ()
        for item, kind in itertools.zip_longest(value, kinds):
            if isinstance(item, (tuple, range)):
                nested.append(len(own))
                own.append(self._write(item, pointers, written))
            elif kind is types.float64 or (kind is None and isinstance(item, float)):
                own.frombytes(array("d", [item]).tobytes())
            else:
                own.append(int(item))
        start = len(self._words)
        pointers += (start + place for place in nested)
        self._words += own
        return written.setdefault(id(value), 8 * start)
