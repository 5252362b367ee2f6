"""Named tuples that kernels read from memory, so that a job travels as one address.

A struct is a `NamedTuple` class. Every field takes one 64-bit word: an integer, a float, a kernel's
address, or a pointer to another struct or to a `Sequence` (a tuple or range), length first.
"""

import functools
from array import array
from typing import Any

from llvmlite import ir

from convws._cpu.jit.compiler import Kernel, intrinsic, load_kernels
from convws._cpu.jit.simd import cgutils, emits, numba_types, types

WORD = ir.IntType(64)
Table = Any  # in a kernel: a pointer to writable 64-bit integers


def word_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, WORD.as_pointer())


def _table() -> Any:
    return types.CPointer(types.int64)


@intrinsic
def table_at(typing: Any, address: Any) -> Any:
    """Return the integers at `address`."""
    return emits(_table()(types.int64), word_pointer)


@intrinsic
def records(typing: Any, layout: Any, address: Any) -> Any:
    """Return a writable array, at `address`, of named tuples of integers or of floats."""
    kind = layout.instance_class
    (field,) = set(numba_types.numba_type(kind).fields.values())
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
    return emits(_table()(size), lambda b, _: cgutils.alloca_once(b, WORD, size.literal_value))


@intrinsic
def stack_table(typing: Any, size: Any) -> Any:
    """Like `local_table`, for a size that is not constant. Call it outside any loop."""
    return emits(_table()(types.int64), lambda builder, count: builder.alloca(WORD, count))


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


@functools.cache
def _float_fields(layout: type) -> frozenset[int]:
    return frozenset(i for i, hint in enumerate(layout.__annotations__.values()) if hint is float)


class Image:
    """A struct and all that it points to, written out once. It lives as long as this."""

    def __init__(self, struct: tuple[Any, ...]) -> None:
        self._words = array("q")
        self.kernels: dict[int, Kernel] = {}  # by the word that `link` fills in
        pointers: list[int] = []
        start = self._write(struct, pointers, {})
        base, _ = self._words.buffer_info()
        for place in pointers:
            self._words[place] += base
        self._address = base + start

    def link(self) -> int:
        """Load its kernels, and return the struct's address."""
        load_kernels(self.kernels.values())
        for place, kernel in self.kernels.items():
            self._words[place] = kernel.address
        return self._address

    def _write(self, value: Any, pointers: list[int], written: dict[int, int]) -> int:
        """Append `value` after its children, and return its offset."""
        is_struct = hasattr(value, "_fields")
        own, nested, kernels = array("q", () if is_struct else (len(value),)), [], []
        floats = _float_fields(value.__class__) if is_struct else ()
        for i, item in enumerate(value):
            if isinstance(item, (tuple, range)):
                nested.append(len(own))
                known = written.get(id(item))
                own.append(self._write(item, pointers, written) if known is None else known)
            elif isinstance(item, Kernel):
                kernels.append((len(own), item))
                own.append(0)
            elif i in floats or (not is_struct and isinstance(item, float)):
                own.frombytes(array("d", [item]).tobytes())
            else:
                own.append(int(item))
        start = len(self._words)
        pointers += (start + place for place in nested)
        self.kernels.update((start + place, kernel) for place, kernel in kernels)
        self._words += own
        return written.setdefault(id(value), 8 * start)
