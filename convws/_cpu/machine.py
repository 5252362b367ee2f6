"""The vector registers of the CPU that Numba compiles for, and the tile shapes that fill them."""

import platform
from typing import NamedTuple

from llvmlite.binding import get_host_cpu_name
from numba import config
from numba.core.codegen import get_host_cpu_features

from convws._core.geometry import DType


class TileShape(NamedTuple):
    rows: int
    vectors: int


class Target(NamedTuple):
    name: str
    vector_bytes: int
    # Tallest first. A product of few rows takes a wider tile, to keep enough sums in flight.
    tiles: tuple[TileShape, ...]
    dot_tile: tuple[int, int] = (4, 3)  # rows and taps

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


TARGETS = {
    target.name: target
    for target in (
        Target("avx512", 64, (TileShape(8, 2), TileShape(4, 4), TileShape(1, 8)), (4, 5)),
        Target("avx2", 32, (TileShape(6, 2), TileShape(3, 3), TileShape(1, 8))),
        Target("sse2", 16, (TileShape(4, 2), TileShape(2, 4), TileShape(1, 8)), (3, 3)),
        Target("neon", 16, (TileShape(5, 4), TileShape(2, 8)), (4, 5)),
    )
}


def cpu_name() -> str:
    return str(config.CPU_NAME or get_host_cpu_name())


def detect() -> Target:
    """Goes by the features that Numba uses, which NUMBA_CPU_FEATURES may narrow."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return TARGETS["neon"]
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    for feature, name in (("+avx512f", "avx512"), ("+avx2", "avx2")):
        if feature in features.split(","):
            return TARGETS[name]
    return TARGETS["sse2"]


current = detect()
