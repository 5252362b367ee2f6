"""Implicit im2col: the column matrix is addressed through a table of offsets, and never built."""

from convws._cpu.implicit.planning import (
    fill_bytes,
    fill_with_bias,
    minimum_bytes,
    schedule,
    with_tiles,
)
from convws._cpu.schedule import covers_all as refusal
from convws._cpu.schedule import no_floors as floors

__all__ = [
    "fill_bytes",
    "fill_with_bias",
    "floors",
    "minimum_bytes",
    "refusal",
    "schedule",
    "with_tiles",
]
