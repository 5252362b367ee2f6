"""Index arithmetic in 32 bits, shared by the kernels."""

from typing import NamedTuple

from convws._cuda.kernels.language import device_function, i32, u32


@device_function
def divide(index: int, size: int) -> tuple[int, int]:
    """`divmod` for numbers that are not negative."""
    quotient = i32(u32(index) // u32(size))
    return quotient, i32(index - quotient * size)


class Cursor(NamedTuple):
    """A place in the depth of one operand, or the distance between two places."""

    step: int
    inner: int
    offset: int  # the outer index times its stride


@device_function
def cursor_at(step: int, inner_size: int, stride: int) -> Cursor:
    outer, inner = divide(step, inner_size)
    return Cursor(i32(step), inner, i32(outer * stride))


@device_function
def advance(cursor: Cursor, by: Cursor, inner_size: int, stride: int) -> Cursor:
    """Add with a carry, which spares the main loops a division."""
    inner, offset = i32(cursor.inner + by.inner), i32(cursor.offset + by.offset)
    if inner >= inner_size:
        inner, offset = i32(inner - inner_size), i32(offset + stride)
    return Cursor(i32(cursor.step + by.step), inner, offset)
