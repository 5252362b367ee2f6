"""LLVM instructions that convert vectors between NumPy dtypes.

float16 and byte-swapped values are held as integers. LLVM's own half type would call library
functions that are missing where the CPU has no instruction for it.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from convws._core.geometry import DType

_HALF_MANTISSA, _HALF_BIAS = 10, 15
_HALF_SIGN, _HALF_INFINITY, _HALF_NAN = 0x8000, 0x7C00, 0x7E00


def element_type(dtype: DType) -> Any:
    if dtype.kind == "f" and dtype.isnative and dtype.itemsize > 2:
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


def convert(builder: Any, value: Any, source: DType, target: DType) -> Any:
    """Cast as NumPy would, rounding once. But a float becomes the nearest integer."""
    if source == target:
        return value
    if not source.isnative:
        native = source.newbyteorder("=")
        return convert(builder, _swap_bytes(builder, value, native), native, target)
    if not target.isnative:
        native = target.newbyteorder("=")
        return _swap_bytes(builder, convert(builder, value, source, native), target)
    if source == np.float16:
        return _from_half(builder, value, target)
    if target == np.float16:
        if source.kind != "f":
            value, source = convert(builder, value, source, np.dtype(float)), np.dtype(float)
        return _to_half(builder, value, source)
    if source.kind == "f" and target.kind != "f":
        nearest = _nearest if target.itemsize < 8 else _nearest_of_any
        value = nearest(builder, convert(builder, value, source, np.dtype(float)))
        return convert(builder, value, np.dtype(np.int64), target)
    result = _vector_of(value, element_type(target))
    if "b" in (source.kind, target.kind):
        value = builder.icmp_unsigned("!=", value, _constant(value.type, 0))
    if source.kind == "f":
        resize = builder.fpext if target.itemsize > source.itemsize else builder.fptrunc
        return resize(value, result)
    if target.kind == "f":
        return (builder.sitofp if source.kind == "i" else builder.uitofp)(value, result)
    if result.element.width < value.type.element.width:
        return builder.trunc(value, result)
    is_signed = source.kind == "i" and target.kind != "b"
    return (builder.sext if is_signed else builder.zext)(value, result)


def _vector_of(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count)


def _constant(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [value] * vector.count)


def _nearest(builder: Any, value: Any) -> Any:
    """For magnitudes below 2**51. Adding the magic number leaves the integer in the low bits."""
    magic, bits = _constant(value.type, 1.5 * 2.0**52), _vector_of(value, ir.IntType(64))
    shifted = builder.bitcast(builder.fadd(value, magic), bits)
    return builder.sub(shifted, builder.bitcast(magic, bits))


def _nearest_of_any(builder: Any, value: Any) -> Any:
    """Convert the multiples of 2**32 and the remainder separately. The result wraps."""
    magic = _constant(value.type, 1.5 * 2.0**84)
    high = builder.fsub(shifted := builder.fadd(value, magic), magic)
    bits = _vector_of(value, ir.IntType(64))
    upper = builder.shl(builder.bitcast(shifted, bits), _constant(bits, 32))
    return builder.add(upper, _nearest(builder, builder.fsub(value, high)))


def _swap_bytes(builder: Any, value: Any, result: DType) -> Any:
    size, count = result.itemsize, result.itemsize * value.type.count
    raw = builder.bitcast(value, ir.VectorType(ir.IntType(8), count))
    order = ir.Constant(ir.VectorType(ir.IntType(32), count), [i ^ size - 1 for i in range(count)])
    swapped = builder.shuffle_vector(raw, raw, order)
    return builder.bitcast(swapped, _vector_of(value, element_type(result)))


def _from_half(builder: Any, half: Any, target: DType) -> Any:
    info = np.finfo(target)
    floats, bits = _vector_of(half, element_type(target)), _vector_of(half, ir.IntType(info.bits))
    wide = builder.zext(half, bits)
    magnitude = builder.and_(wide, _constant(bits, _HALF_SIGN - 1))
    moved = builder.shl(magnitude, _constant(bits, info.nmant - _HALF_MANTISSA))
    normal = builder.add(moved, _constant(bits, (info.maxexp - 1 - _HALF_BIAS) << info.nmant))
    special = builder.or_(moved, _constant(bits, (2 * info.maxexp - 1) << info.nmant))
    tiny = builder.fmul(builder.sitofp(magnitude, floats), _constant(floats, 2.0**-24))
    is_tiny = builder.icmp_signed("<", magnitude, _constant(bits, 1 << _HALF_MANTISSA))
    is_finite = builder.icmp_signed("<", magnitude, _constant(bits, _HALF_INFINITY))
    result = builder.select(is_finite, normal, special)
    result = builder.select(is_tiny, builder.bitcast(tiny, bits), result)
    sign = builder.shl(builder.xor(wide, magnitude), _constant(bits, info.bits - 16))
    return builder.bitcast(builder.or_(result, sign), floats)


def _to_half(builder: Any, value: Any, source: DType) -> Any:
    info = np.finfo(source)
    bits = _vector_of(value, ir.IntType(info.bits))
    bias, dropped = info.maxexp - 1, info.nmant - _HALF_MANTISSA
    whole = builder.bitcast(value, bits)
    magnitude = builder.and_(whole, _constant(bits, (1 << info.bits - 1) - 1))

    def below(limit: int) -> Any:
        return builder.icmp_signed("<", magnitude, _constant(bits, limit))

    # Ties go to even: add just under half a step, and one more where the kept part is odd.
    odd = builder.and_(builder.lshr(magnitude, _constant(bits, dropped)), _constant(bits, 1))
    nudge = _constant(bits, ((_HALF_BIAS - bias) << info.nmant) + (1 << dropped - 1) - 1)
    normal = builder.add(builder.add(magnitude, nudge), odd)
    normal = builder.lshr(normal, _constant(bits, dropped))
    # Adding a number whose last place is the smallest subnormal makes the hardware round.
    magic = _constant(value.type, 2.0 ** (info.nmant - 24))
    tiny = builder.fadd(builder.bitcast(magnitude, value.type), magic)
    tiny = builder.sub(builder.bitcast(tiny, bits), builder.bitcast(magic, bits))

    is_number = below(((2 * bias + 1) << info.nmant) + 1)
    result = builder.select(is_number, _constant(bits, _HALF_INFINITY), _constant(bits, _HALF_NAN))
    result = builder.select(below((bias + _HALF_BIAS + 1) << info.nmant), normal, result)
    result = builder.select(below((bias - _HALF_BIAS + 1) << info.nmant), tiny, result)
    sign = builder.lshr(builder.xor(whole, magnitude), _constant(bits, info.bits - 16))
    return builder.trunc(builder.or_(result, sign), _vector_of(value, ir.IntType(16)))
