"""A vector type for Numba, so that SIMD kernels read as ordinary Python.

`Vector(dtype, lanes)` is a compile-time constant, the `kind` of the functions below. Memory is
reached by byte address and needs no alignment. Keep lane counts to powers of two: LLVM splits
those into registers, and spills others. Arithmetic is never reassociated.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from convws._core.geometry import DType
from convws._core.loading import LateModule
from convws._cpu.jit import target
from convws._cpu.jit.compiler import intrinsic
from convws._cpu.jit.convert import convert

types, cgutils = LateModule("numba.core.types"), LateModule("numba.core.cgutils")
numba_types = LateModule("convws._cpu.jit.numba_types")

Lanes = Any  # in a kernel: a value of some Vector type
_Typed = Any  # the type that Numba has for a Vector
SHUFFLE_BYTES = 16  # shuffles are cheap within this much of a vector
_INDEX = ir.IntType(32)


@dataclass(frozen=True)
class Vector:
    element: DType
    lanes: int

    @property
    def _numba_type_(self) -> Any:
        return types.TypeRef(numba_types.VectorType(self.element, self.lanes))


def emits(signature: Any, emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns, given a function from the builder and the arguments to IR."""
    return signature, lambda context, builder, signature, args: emit(builder, *args)


def _load(builder: Any, vector: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    order = ir.Constant(ir.VectorType(_INDEX, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, order)


def _interleave(builder: Any, first: Any, second: Any, lanes: int, group: int) -> list[Any]:
    low = [i - i % group + i % group // 2 + i % 2 * lanes for i in range(lanes)]
    high = [
        i - i % group + (group + i % group) // 2 + (group + i) % 2 * lanes for i in range(lanes)
    ]
    return [_shuffle(builder, first, second, half) for half in (low, high)]


def _fold_lanes(
    builder: Any, value: Any, combine: Callable[[Any, Any], Any], lanes: int = 1
) -> Any:
    while (half := value.type.count // 2) >= lanes:
        value = combine(*(_shuffle(builder, value, value, range(i, i + half)) for i in (0, half)))
    return value


def _allocate(builder: Any, vector: _Typed, count: int) -> Any:
    return cgutils.alloca_once(builder, vector.llvm, count)


def call_external(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C function, whose return type is `result`."""
    function = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function, name), args)


def _llvm_call(builder: Any, name: str, *args: Any) -> Any:
    vector = args[0].type
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return call_external(builder, name, vector, *args)


@intrinsic
def load(typing: Any, kind: Any, address: Any) -> Any:
    vector = kind.instance_type
    return emits(vector(kind, types.int64), lambda b, _, at: _load(b, vector.llvm, at))


@intrinsic
def store(typing: Any, address: Any, vector: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)

    return emits(types.void(types.int64, vector), emit)


def _prefetcher(locality: int) -> Any:
    def emit(builder: Any, address: Any) -> None:
        pointer, read, data = builder.inttoptr(address, cgutils.voidptr_t), _INDEX(0), _INDEX(1)
        arguments = pointer, read, _INDEX(locality), data
        call_external(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)

    return intrinsic(lambda typing, address: emits(types.void(types.int64), emit))


# Ask for a line in L1, or for one that is needed much later, in L2. Any address will do.
prefetch, prefetch_early = _prefetcher(3), _prefetcher(2)


@intrinsic
def broadcast(typing: Any, kind: Any, address: Any) -> Any:
    """The element at `address`, in every lane."""
    vector = kind.instance_type

    def emit(builder: Any, _: Any, address: Any) -> Any:
        one = _load(builder, ir.VectorType(vector.llvm.element, 1), address)
        return _shuffle(builder, one, one, [0] * vector.lanes)

    return emits(vector(kind, types.int64), emit)


@intrinsic
def broadcast_pair(typing: Any, kind: Any, address: Any) -> Any:
    """The two elements at `address`, in every two lanes."""
    vector = kind.instance_type

    def emit(builder: Any, _: Any, address: Any) -> Any:
        two = _load(builder, ir.VectorType(vector.llvm.element, 2), address)
        return _shuffle(builder, two, two, [0, 1] * (vector.lanes // 2))

    return emits(vector(kind, types.int64), emit)


def _masks(builder: Any, vector: _Typed, address: Any, count: Any, step: int) -> Iterator[Any]:
    """Yield the address and the mask of each vector of memory that `count` elements lie in."""
    lanes, indices = vector.lanes, ir.VectorType(_INDEX, vector.lanes)
    whole = count.type(lanes)
    count = builder.select(builder.icmp_signed("<", count, whole), count, whole)
    count = builder.bitcast(builder.trunc(count, _INDEX), ir.VectorType(_INDEX, 1))
    count = _shuffle(builder, count, count, [0] * lanes)
    for first in range(0, lanes * step, lanes):
        owners = [lanes if i % step else i // step for i in range(first, first + lanes)]
        at = builder.add(address, address.type(first * vector.element.itemsize))
        mask = builder.icmp_signed("<", ir.Constant(indices, owners), count)
        yield builder.inttoptr(at, vector.llvm.as_pointer()), mask


def _masked(builder: Any, action: str, vector: _Typed, result: Any, *args: Any) -> Any:
    name = f"llvm.masked.{action}.v{vector.lanes}{vector.llvm.element.intrinsic_name}.p0"
    return call_external(builder, name, result, *args)


def _unless_whole(builder: Any, vector: _Typed, count: Any, emit: Callable[[Any], None]) -> None:
    """Masks are slow before AVX-512. There, branch so that a whole vector has a constant mask."""
    if vector.lanes * vector.element.itemsize == 64:
        emit(count)
        return
    lanes = count.type(vector.lanes)
    with builder.if_else(builder.icmp_signed(">=", count, lanes), likely=True) as (whole, part):
        with whole:
            emit(lanes)
        with part:
            emit(count)


@intrinsic(prefer_literal=True)
def load_some(typing: Any, kind: Any, address: Any, count: Any, step: Any) -> Any:
    """Load up to `count` elements that lie a constant `step` apart; other lanes are zero."""
    vector, every = kind.instance_type, step.literal_value
    lanes, zero = vector.lanes, ir.Constant(vector.llvm, None)

    def emit(builder: Any, _: Any, address: Any, count: Any, __: Any) -> Any:
        def read(count: Any) -> None:
            value = zero
            for part, (at, mask) in enumerate(_masks(builder, vector, address, count, every)):
                loaded = _masked(builder, "load", vector, vector.llvm, at, _INDEX(1), mask, zero)
                order = [
                    lanes + i * every % lanes if i * every // lanes == part else i
                    for i in range(lanes)
                ]
                value = _shuffle(builder, value, loaded, order)
            builder.store(value, result)

        result = cgutils.alloca_once(builder, vector.llvm)
        _unless_whole(builder, vector, count, read)
        return builder.load(result)

    return emits(vector(kind, types.int64, types.int64, step), emit)


@intrinsic(prefer_literal=True)
def load_between(typing: Any, kind: Any, address: Any, first: Any, stop: Any, step: Any) -> Any:
    """Load elements 1 or 2 apart, with zeros for any whose index is outside [first, stop)."""
    vector, every = kind.instance_type, step.literal_value
    lanes, zero = vector.lanes, ir.Constant(vector.llvm, None)
    integer = ir.IntType(8 * vector.element.itemsize)

    def emit(builder: Any, _: Any, address: Any, first: Any, stop: Any, __: Any) -> Any:
        def bound(value: Any) -> Any:
            for order, limit in ((">", value.type(0)), ("<", value.type(lanes * every))):
                value = builder.select(builder.icmp_signed(order, value, limit), value, limit)
            one = builder.bitcast(builder.trunc(value, integer), ir.VectorType(integer, 1))
            return _shuffle(builder, one, one, [0] * lanes)

        low, high, parts = bound(first), bound(stop), []
        for start in range(0, lanes * every, lanes):
            places = ir.Constant(low.type, list(range(start, start + lanes)))
            mask = builder.icmp_signed(">=", places, low)
            mask = builder.and_(mask, builder.icmp_signed("<", places, high))
            at = builder.add(address, address.type(start * vector.element.itemsize))
            arguments = builder.inttoptr(at, vector.llvm.as_pointer()), _INDEX(1), mask, zero
            parts.append(_masked(builder, "load", vector, vector.llvm, *arguments))
        return _shuffle(builder, parts[0], parts[-1], range(0, lanes * every, every))

    return emits(vector(kind, types.int64, types.int64, types.int64, step), emit)


@intrinsic(prefer_literal=True)
def store_some(typing: Any, address: Any, vector: Any, count: Any, step: Any) -> Any:
    """Store up to `count` lanes, a constant `step` apart, and touch nothing between them."""
    lanes, every = vector.lanes, step.literal_value

    def emit(builder: Any, address: Any, value: Any, count: Any, _: Any) -> None:
        def write(count: Any) -> None:
            for part, (at, mask) in enumerate(_masks(builder, vector, address, count, every)):
                order = [(part * lanes + i) // every for i in range(lanes)]
                spaced = _shuffle(builder, value, value, order)
                _masked(builder, "store", vector, ir.VoidType(), spaced, at, _INDEX(1), mask)

        _unless_whole(builder, vector, count, write)

    return emits(types.void(types.int64, vector, types.int64, step), emit)


@intrinsic
def zeros(typing: Any, kind: Any) -> Any:
    return emits(kind.instance_type(kind), lambda b, _: ir.Constant(kind.instance_type.llvm, None))


@intrinsic
def cast(typing: Any, kind: Any, vector: Any) -> Any:
    result = kind.instance_type
    return emits(
        result(kind, vector), lambda b, _, value: convert(b, value, vector.element, result.element)
    )


@intrinsic(prefer_literal=True)
def registers(typing: Any, kind: Any, count: Any) -> Any:
    """Return an array of vectors. It stays in registers if only unrolled loops index it."""
    vector = kind.instance_type
    return emits(
        types.CPointer(vector)(kind, count), lambda b, *_: _allocate(b, vector, count.literal_value)
    )


@intrinsic
def unroll(typing: Any) -> Any:
    """As a loop's last statement, have it unrolled whole, however large that makes it."""

    def emit(builder: Any) -> None:
        def jump_back(header: Any) -> None:
            del builder.branch
            hint = builder.module.add_metadata(["llvm.loop.unroll.full"])
            loop = ir.values.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
            loop.operands = (loop, hint)
            builder.branch(header).set_metadata("llvm.loop", loop)

        builder.branch = jump_back  # Numba's next branch is the one that closes the loop

    return emits(types.void(), emit)


@intrinsic
def splat(typing: Any, kind: Any, number: Any) -> Any:
    """Return a float64, rounded, in every lane."""
    vector = kind.instance_type

    def emit(builder: Any, _: Any, value: Any) -> Any:
        one = builder.bitcast(value, ir.VectorType(value.type, 1))
        if vector.element.kind == "f":
            one = convert(builder, one, np.dtype(float), vector.element)
        else:  # an infinity becomes the largest integer
            name = f"llvm.fptosi.sat.{vector.llvm.element}.f64"
            one = call_external(builder, name, vector.llvm.element, value)
            one = builder.bitcast(one, ir.VectorType(one.type, 1))
        return _shuffle(builder, one, one, [0] * vector.lanes)

    return emits(vector(kind, types.float64), emit)


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """`first * second + addend`, fused where the CPU can."""

    def emit(builder: Any, a: Any, b: Any, c: Any) -> Any:
        if first.element.kind == "f":
            return _llvm_call(builder, "fmuladd", a, b, c)
        return builder.add(builder.mul(a, b), c)

    return emits(first(first, first, first), emit)


@intrinsic
def accumulate(typing: Any, first: Any, second: Any, total: Any) -> Any:
    """Like `multiply_add`, for floats, but in the register of `total` on AVX-512.

    LLVM would overwrite a factor that is not needed again, and then spend a move on each sum.
    """

    def emit(builder: Any, a: Any, b: Any, c: Any) -> Any:
        result = _llvm_call(builder, "fmuladd", a, b, c)
        if "+avx512f" not in target.current.features.split(","):
            return result
        kind = ir.FunctionType(first.llvm, [first.llvm] * 3)
        return builder.asm(kind, "", "=v,0,v,v", [result, a, b], True)

    return emits(first(first, first, first), emit)


def lane_sums(count: int) -> Any:
    """A function that adds up the lanes of each of `count` registers, and returns their total.

    Pairs of registers share their shuffles. Every sum is taken in the same order.
    """

    def typing(context: Any, vectors: Any, sums: Any) -> Any:
        lanes, side = vectors.dtype.lanes, SHUFFLE_BYTES // vectors.dtype.element.itemsize

        def emit(builder: Any, vectors_at: Any, sums_at: Any) -> Any:
            add = builder.fadd if vectors.dtype.element.kind == "f" else builder.add
            values = [builder.load(builder.gep(vectors_at, [_INDEX(i)])) for i in range(count)]
            totals = []
            for first in range(0, count, side):
                group = [values[min(first + i, count - 1)] for i in range(side)]
                while half := len(group) // 2:
                    pairs = zip(group[:half], group[half:], strict=True)
                    group = [add(*_interleave(builder, a, b, lanes, side)) for a, b in pairs]
                totals.append(_fold_lanes(builder, group[0], add, side))
            for i in range(count):
                one = _shuffle(builder, totals[i // side], totals[i // side], [i % side])
                builder.store(one, builder.gep(sums_at, [_INDEX(i)]))
            return _fold_lanes(builder, functools.reduce(add, totals), add)

        return emits(sums.dtype(vectors, sums), emit)

    return intrinsic(typing)


@intrinsic
def is_nan(typing: Any, vector: Any) -> Any:
    """Whether the first lane is NaN."""

    def emit(builder: Any, value: Any) -> Any:
        if vector.element.kind != "f":
            return cgutils.false_bit
        first = builder.extract_element(value, _INDEX(0))
        return builder.fcmp_unordered("uno", first, first)

    return emits(types.boolean(vector), emit)


def _unary(name: str) -> Any:
    """Return a function that applies one of LLVM's intrinsics to each lane."""
    return intrinsic(lambda typing, v: emits(v(v), lambda b, value: _llvm_call(b, name, value)))


absolute, square_root = map(_unary, ("fabs", "sqrt"))
truncated, floored, rounded = map(_unary, ("trunc", "floor", "rint"))
slow_sine, slow_cosine = map(_unary, ("sin", "cos"))  # the C library's, a lane at a time


def _reduction(combine: Callable[[Any, _Typed, Any, Any], Any]) -> Any:
    """Return a function that folds the lanes of floats into a plain float64."""

    def typing(context: Any, vector: Any) -> Any:
        def emit(builder: Any, value: Any) -> Any:
            one = _fold_lanes(builder, value, functools.partial(combine, builder, vector))
            wide = convert(builder, one, vector.element, np.dtype(float))
            return builder.extract_element(wide, _INDEX(0))

        return emits(types.float64(vector), emit)

    return intrinsic(typing)


def _larger(builder: Any, vector: _Typed, first: Any, second: Any) -> Any:
    return builder.select(_is_less(builder, vector, second, first), first, second)


def _smaller(builder: Any, vector: _Typed, first: Any, second: Any) -> Any:
    return builder.select(_is_less(builder, vector, first, second), first, second)


lane_total = _reduction(lambda builder, vector, first, second: builder.fadd(first, second))
largest_lane, least_lane = _reduction(_larger), _reduction(_smaller)


def _binary(combine: Callable[[Any, _Typed, Any, Any], Any]) -> Any:
    return intrinsic(lambda typing, v, _: emits(v(v, v), lambda b, *both: combine(b, v, *both)))


# Lane by lane, in one instruction; the second if either is NaN.
larger, smaller = _binary(_larger), _binary(_smaller)


def every_lane(adds: bool) -> Any:
    """Return a function that puts the lanes' sum, or else their `maximum`, in all of them."""

    def typing(context: Any, vector: Any) -> Any:
        def emit(builder: Any, value: Any) -> Any:
            combine = builder.fadd if adds else functools.partial(_maximum, builder, vector)
            one = _fold_lanes(builder, value, combine)
            return _shuffle(builder, one, one, [0] * vector.lanes)

        return emits(vector(vector), emit)

    return intrinsic(typing)


def lane_numbers(kind: Vector) -> Any:
    """Return a function that gives 0, 1, 2 and so on, as floats."""

    def typing(context: Any) -> Any:
        vector, numbers = kind._numba_type_.instance_type, list(map(float, range(kind.lanes)))
        return emits(vector(), lambda builder: ir.Constant(vector.llvm, numbers))

    return intrinsic(typing)


def _bits_type(vector: _Typed) -> Any:
    return ir.VectorType(ir.IntType(8 * vector.element.itemsize), vector.lanes)


def _bitwise(instruction: str) -> Any:
    def combine(builder: Any, vector: _Typed, first: Any, second: Any) -> Any:
        bits = (builder.bitcast(value, _bits_type(vector)) for value in (first, second))
        return builder.bitcast(getattr(builder, instruction)(*bits), vector.llvm)

    return _binary(combine)


both_bits, either_bits, differing_bits = map(_bitwise, ("and_", "or_", "xor"))


@_binary
def larger_magnitude(builder: Any, vector: _Typed, first: Any, second: Any) -> Any:
    """The larger of two non-negative floats, in one instruction; NaN if either is."""
    a, b = (builder.bitcast(value, _bits_type(vector)) for value in (first, second))
    return builder.bitcast(builder.select(builder.icmp_signed(">", a, b), a, b), vector.llvm)


def from_bits(kind: Vector, patterns: Sequence[int]) -> Any:
    """Return a function that gives a constant vector, whose lanes have these bits."""

    def typing(context: Any) -> Any:
        vector = kind._numba_type_.instance_type
        return emits(vector(), lambda b: b.bitcast(_bits_type(vector)(list(patterns)), vector.llvm))

    return intrinsic(typing)


@intrinsic(prefer_literal=True)
def interleave(typing: Any, first: Any, second: Any, group: Any) -> Any:
    """Within each `group` lanes, those of two vectors taken in turn, as a pair of vectors."""

    def emit(builder: Any, a: Any, b: Any, _: Any) -> Any:
        return cgutils.pack_array(
            builder, _interleave(builder, a, b, first.lanes, group.literal_value)
        )

    return emits(types.UniTuple(first, 2)(first, first, group), emit)


def _transpose_blocks(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose a square whose elements are each an equal part of a vector."""
    lanes = rows[0].type.count
    side = lanes // len(rows)
    evens = [i // side * 2 * side + i % side for i in range(lanes)]
    halves = evens, [i + side for i in evens]
    for _ in range(len(rows).bit_length() - 1):
        pairs = list(zip(rows[::2], rows[1::2]))
        rows = [_shuffle(builder, *pair, half) for half in halves for pair in pairs]
    return rows


def _in_place(square: Any, count: int, change: Callable[[Any, list[Any]], list[Any]]) -> Any:
    def emit(builder: Any, array: Any) -> None:
        places = [builder.gep(array, [_INDEX(i)]) for i in range(count)]
        for row, place in zip(change(builder, list(map(builder.load, places))), places):
            builder.store(row, place)

    return emits(types.void(square), emit)


@intrinsic
def transpose_blocks(typing: Any, square: Any) -> Any:
    """Transpose the blocks of 16 bytes, in as many registers as each has blocks."""
    count = square.dtype.lanes * square.dtype.element.itemsize // SHUFFLE_BYTES
    return _in_place(square, count, _transpose_blocks)


@intrinsic
def transpose(typing: Any, square: Any) -> Any:
    """Transpose as many registers as each has lanes: within 16 bytes first, where that is cheap."""
    lanes = square.dtype.lanes
    side = min(SHUFFLE_BYTES // square.dtype.element.itemsize, lanes)

    def transposed(builder: Any, rows: list[Any]) -> list[Any]:
        for first in range(0, lanes, side):
            for _ in range(side.bit_length() - 1):
                pairs = zip(rows[first:], rows[first + side // 2 : first + side])
                rows[first : first + side] = [
                    row for pair in pairs for row in _interleave(builder, *pair, lanes, side)
                ]
        for first in range(side):
            rows[first::side] = _transpose_blocks(builder, rows[first::side])
        return rows

    return _in_place(square, lanes, transposed)


def permutation(order: Sequence[int]) -> Any:
    """Return a function that gives these lanes of a vector."""
    return intrinsic(
        lambda typing, vector: emits(
            vector(vector), lambda b, value: _shuffle(b, value, value, order)
        )
    )


@intrinsic
def any_less(typing: Any, first: Any, second: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = builder.bitcast(_is_less(builder, first, a, b), ir.IntType(first.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return emits(types.boolean(first, first), emit)


def linear_map(steps: Sequence[Sequence[tuple[float, int]]], inputs: int, outputs: int) -> Any:
    """A function that appends to its input registers one sum of (factor, register) for each step.

    The last `outputs` sums replace the first registers. It is straight-line code, which adds the
    terms in their order. A factor of 1, or a later one of -1, costs no multiplication.
    """

    def emit(builder: Any, array: Any) -> None:
        values = [builder.load(builder.gep(array, [_INDEX(i)])) for i in range(inputs)]
        for terms in steps:
            total = None
            for factor, index in terms:
                value = values[index]
                scale = ir.Constant(value.type, [factor] * value.type.count)
                if total is None:
                    total = value if factor == 1 else builder.fmul(scale, value)
                elif abs(factor) == 1:
                    total = (builder.fadd if factor > 0 else builder.fsub)(total, value)
                else:
                    total = _llvm_call(builder, "fmuladd", scale, value, total)
            values.append(total or ir.Constant(values[0].type, None))
        for i, value in enumerate(values[-outputs:]):
            builder.store(value, builder.gep(array, [_INDEX(i)]))

    return intrinsic(lambda typing, array: emits(types.void(array), emit))


@intrinsic
def negative(typing: Any, vector: Any) -> Any:
    return emits(vector(vector), lambda builder, value: builder.fneg(value))


def _is_less(builder: Any, vector: _Typed, first: Any, second: Any) -> Any:
    compare = builder.fcmp_ordered if vector.element.kind == "f" else builder.icmp_signed
    return compare("<", first, second)


@intrinsic
def where_less(typing: Any, first: Any, second: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then if first < second else otherwise`."""
    return emits(
        first(first, first, first, first),
        lambda builder, a, b, *choices: builder.select(_is_less(builder, first, a, b), *choices),
    )


@intrinsic
def where_equal(typing: Any, first: Any, second: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then if first == second else otherwise`, for floats."""
    return emits(
        first(first, first, first, first),
        lambda builder, a, b, *choices: builder.select(builder.fcmp_ordered("==", a, b), *choices),
    )


def _maximum(builder: Any, vector: _Typed, first: Any, second: Any) -> Any:
    """Lane by lane; NaN if either is."""
    largest = builder.select(_is_less(builder, vector, first, second), second, first)
    if vector.element.kind != "f":
        return largest
    return builder.select(builder.fcmp_unordered("uno", second, second), second, largest)


maximum = _binary(_maximum)


@intrinsic
def split_exponent(typing: Any, vector: Any) -> Any:
    """Write positive normal floats as `m * 2**n`, with m within a factor of sqrt(2) of 1."""
    bits, element = _bits_type(vector), vector.element
    shift = bits([np.finfo(element).nmant] * vector.lanes)
    least = int(np.array(0.5**0.5, element).view(f"i{element.itemsize}"))

    def emit(builder: Any, value: Any) -> Any:
        whole = builder.bitcast(value, bits)
        n = builder.ashr(builder.sub(whole, bits([least] * vector.lanes)), shift)
        m = builder.bitcast(builder.sub(whole, builder.shl(n, shift)), vector.llvm)
        short = builder.trunc(n, ir.VectorType(ir.IntType(16), vector.lanes))
        return cgutils.pack_array(builder, [m, builder.sitofp(short, vector.llvm)])

    return emits(types.UniTuple(vector, 2)(vector), emit)


@intrinsic
def to_exponent(typing: Any, vector: Any) -> Any:
    """The power of two whose biased exponent is in each lane's lowest bits."""
    bits = _bits_type(vector)
    shift = bits([np.finfo(vector.element).nmant] * vector.lanes)
    return emits(vector(vector), lambda b, v: b.bitcast(b.shl(b.bitcast(v, bits), shift), v.type))
