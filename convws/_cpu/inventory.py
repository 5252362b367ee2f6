"""Every kernel that a call may need when its operands all have one native dtype."""

import inspect
from collections.abc import Iterator
from itertools import product

import numpy as np

from convws._core.geometry import DType
from convws._cpu import machine as target
from convws._cpu import select  # noqa: F401  (for its factories)
from convws._cpu.fft.fourier import make_fourier
from convws._cpu.implicit import depthwise
from convws._cpu.jit import cache
from convws._cpu.jit import compiler as jit
from convws._cpu.jit.compiler import Kernel
from convws._cpu.micro.dots import dots_for
from convws._cpu.micro.gemm import tiles_for
from convws._cpu.ops import (
    elementwise,
    pooling,  # noqa: F401  (for its factories)
)
from convws._cpu.pack.pixels import pixel_mover
from convws._cpu.pack.rows import WEAVES, mover
from convws._cpu.winograd.transforms import POINT_COUNTS, transform

is_cache_writable = cache.is_writable


def describe_machine() -> dict[str, str]:
    shapes = ", ".join(f"{rows}x{vectors}" for rows, vectors in target.current.tiles)
    return {
        "cpu": target.cpu_name(),
        "vectors": f"{target.current.name}, in microkernels of {shapes}",
        "kernel cache": f"{cache.cache_folder()}{'' if cache.is_writable() else ' (not writable)'}",
    }


def compile_all() -> None:
    for dtype in (np.float32, np.float64):
        for kernel in list_kernels(np.dtype(dtype)):
            int(kernel)  # asking for its address compiles it


def list_kernels(dtype: DType) -> set[Kernel]:
    fourier = make_fourier(dtype, (64, 64))
    return {
        *_without_variants(dtype),
        *_movers(dtype),
        *_tiles(dtype),
        *_transforms(dtype),
        fourier.forward,
        fourier.inverse,
        *depthwise.every_tile(dtype),
        *elementwise.every_function(dtype),
    }


def _without_variants(dtype: DType) -> Iterator[Kernel]:
    known = {"stored": dtype, "dtype": dtype, "lanes": target.current.lanes(dtype)}
    for factory in jit.factories:
        names = inspect.signature(factory).parameters
        if names.keys() <= known.keys():
            yield factory(*map(known.get, names))


def _movers(dtype: DType) -> Iterator[Kernel]:
    strides = [step * dtype.itemsize for step in (1, 2, 3)]  # the last stands for any other
    for action, stride in product(("load", "store", "add"), strides):
        yield mover(action, dtype, dtype, stride)
    for weave in WEAVES:
        yield mover("store", dtype, dtype, strides[0], weave)
    for action, cell, channel in product(("gather", "scatter"), strides, strides):
        yield pixel_mover(action, dtype, dtype, cell, channel)


def _tiles(dtype: DType) -> Iterator[Kernel]:
    tallest = target.current.tiles[0].rows
    yield from tiles_for(dtype, tallest, transposed=True).by_height
    for rows in range(1, tallest + 1):
        yield from tiles_for(dtype, rows).by_height
        yield dots_for(dtype, rows)[0]


def _transforms(dtype: DType) -> Iterator[Kernel]:
    yield transform(dtype, "input", 1, 1)
    for points, adjoint in product(POINT_COUNTS, (False, True)):
        for taps in range(2, points):
            yield transform(dtype, "input", points, taps)
            yield transform(dtype, "output", points, taps, adjoint=adjoint)
            for used in (taps - 1, taps):  # stride phases differ by at most one tap
                yield transform(dtype, "weights", points, taps, used, adjoint)
