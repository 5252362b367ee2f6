"""Every kernel that a call may need when its operands all have one dtype."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from convws._args.dtypes import compute_dtype
from convws._core.geometry import Axis, DType, Geometry, Layout, Problem
from convws._cuda import devices, launches, select, tiles
from convws._cuda.compiler import Variant
from convws._cuda.schedule import Kernel, Launch, Span

_NEEDS = frozenset({"x", "w", "bias"})


def _launches(dtype: DType) -> Iterator[Launch]:
    """Yield the launches of a few layers and their gradients, which together use every kernel."""
    for groups, taps, batch in ((1, 3, 8), (8, 3, 8), (8, 2, 8), (1, 3, 0)):
        axes = (Axis(64, 65 - taps, taps),) * 2
        geometry = Geometry(batch, 8, 8, groups, axes)
        shapes = geometry.input_shape, geometry.weight_shape, geometry.output_shape
        x, w, y = (Layout.contiguous(dtype, shape) for shape in shapes)
        problem = Problem(geometry, compute_dtype(dtype), x, w, y)
        for algorithm in select.ALGORITHMS:
            yield from select.select_forward(problem, algorithm, np.inf).schedule.launches()
            yield from select.select_backward(
                problem, problem.x, _NEEDS, algorithm, np.inf
            ).schedule.launches()
    for rank in (1, 3, 4, 5):  # the snapshots of a bias and of weights
        shape = (1,) * rank
        yield from launches.gather("w", shape, Layout.contiguous(dtype, shape), Span("w", dtype, 1))


def list_variants(dtype: DType) -> set[Variant]:
    compute = compute_dtype(dtype)
    siblings: dict[str, list[tuple[Any, ...]]] = {
        "product": [(compute, tile) for tile in tiles.tiles_for(compute)],
        "stencil": [(compute, *shape) for shape in tiles.STENCILS],
    }
    return {
        Variant(Kernel(kernel.module, options), types)
        for kernel, types in map(Variant.of, _launches(dtype))
        for options in siblings.get(kernel.module, [kernel.options])
    }


def compile_all() -> None:
    try:
        gpus = devices.all_gpus()
    except (ImportError, RuntimeError):  # no GPU can be used
        return
    for dtype in select.DTYPES:
        for variant in list_variants(dtype):
            for gpu in gpus:
                gpu.kernel(variant)
