"""The kernels that `precompile` makes: all for one native dtype, and those of usual networks."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from convws._args.dtypes import FLOAT32, FLOAT64
from convws._core import disk
from convws._core.geometry import DType
from convws._cpu import interpreter, machine, select  # noqa: F401  (they import every algorithm)
from convws._cpu.fft.fourier import RADICES, butterflies
from convws._cpu.filters.sweep import sweep
from convws._cpu.implicit import depthwise_gradient, stencil
from convws._cpu.jit import compiler, target
from convws._cpu.jit.compiler import Kernel
from convws._cpu.micro import activations, channel_dots, depthwise, gemm
from convws._cpu.micro.dots import dots_for
from convws._cpu.micro.epilogue import FUSED, USUAL
from convws._cpu.ops import elementwise, filtering, lines, moments, pooling, resampling  # noqa: F401
from convws._cpu.ops import products as _products  # noqa: F401
from convws._cpu.pack.copies import (
    CROWDED_STRIDE,
    INTERLEAVED_STRIDES,
    STEPS,
    Action,
    Strides,
    copy_kernel,
)
from convws._cpu.paired import planning as paired
from convws._cpu.winograd import products
from convws._cpu.winograd.matrices import MOST_TAPS, POINT_COUNTS
from convws._cpu.winograd.transforms import transform

_STORED = [np.dtype(name) for name in ("float16", "uint8", "uint16", "int16")]
_STEPS = (0, *STEPS, 9, 99)  # 9 and 99 stand for all that no vector reaches


def describe_machine() -> dict[str, str]:
    current = machine.current
    shapes = ", ".join(f"{rows}x{vectors}" for rows, vectors in current.shapes)
    caches = f"L1 {current.l1_bytes >> 10} KiB, L2 {current.l2_bytes >> 10} KiB"
    state = "" if disk.is_writable() else " (not writable)"
    state = " (not used, since other users can write it)" if disk.is_shared() else state
    return {
        "cpu": f"{target.current.cpu}, {caches}",
        "vectors": f"{current.name}, in microkernels of {shapes}",
        "kernel cache": f"{disk.cache_folder()}{state}",
    }


def compile_all() -> None:
    compiler.load_kernels(every_kernel())


def every_kernel() -> set[Kernel]:
    return {*list_kernels(FLOAT32), *list_kernels(FLOAT64), *_network_kernels()}


def _network_kernels() -> Iterator[Kernel]:
    """Yield those that only networks of float32 or float16 use: fused, pooling and converting."""
    lanes = machine.current.lanes(FLOAT32)
    for activation in FUSED:
        yield from _stores(FLOAT32, activation)
        yield from _microkernels(FLOAT32, lanes, activation)
    yield from _depthwise(FLOAT32, lanes, 1, None, True)
    for stored, action in product(_STORED, (Action.LOAD, Action.STORE)):
        yield from _copies(stored, FLOAT32, action, _STEPS if stored.kind == "f" else (1, 3, 9))


def list_kernels(dtype: DType) -> set[Kernel]:
    lanes = machine.current.lanes(dtype)
    widths = {lanes, machine.current.narrowed(dtype, 1).lanes(dtype)}
    return {
        *(each for n in widths for each in _without_variants(dtype, n)),
        *(each for action in Action for each in _copies(dtype, dtype, action)),
        *_stores(dtype),
        # The SciPy drop-ins sum in float64, whatever their dtype.
        *(each for way in (Action.LOAD, Action.STORE) for each in _copies(dtype, FLOAT64, way)),
        *(dots_for(dtype, rows)[0] for rows in range(1, 5)),
        *_microkernels(dtype, lanes),
        *_depthwise(dtype, min(widths), 1, None, False),
        *(
            depthwise_gradient.correlate_span(dtype, lanes, n)
            for n in depthwise_gradient.TAPS_BY_RUN
        ),
        *(each for n in widths for each in _winograd(dtype, n)),
        *(_float32_only() if dtype == FLOAT32 else ()),
        sweep(machine.current.lanes(FLOAT64), dtype),
        *(butterflies(dtype, lanes, radix, way) for radix in RADICES for way in (True, False)),
        *(
            elementwise.function_kernel(dtype, name)
            for name in activations.UNARY + activations.BINARY
        ),
        *(
            lines.kernel_for(dtype, name, is_along)
            for name, is_along in product(lines.REDUCTIONS + lines.MAPS, (False, True))
        ),
        *(
            each.kernel_for(dtype, dtype, dtype, has_vectors)
            for each, has_vectors in product((resampling, filtering), (False, True))
        ),
    }


def _float32_only() -> Iterator[Kernel]:
    yield from paired.kernels(FLOAT32)
    yield from (channel_dots.microkernel(FLOAT32, shape) for shape in channel_dots.shapes())


def _without_variants(dtype: DType, lanes: int) -> Iterator[Kernel]:
    known = {"dtype": dtype, "lanes": lanes}
    for factory in compiler.factories:
        names = inspect.signature(factory).parameters
        if names.keys() <= known.keys():
            yield factory(*map(known.get, names))


def _copies(
    stored: DType,
    dtype: DType,
    action: Action,
    steps: Sequence[int] = _STEPS,
    activation: str | None = None,
) -> Iterator[Kernel]:
    strides = [*(step * stored.itemsize for step in steps), CROWDED_STRIDE]
    for channel, element, is_pixels in product(strides, strides, (False, True)):
        if not (is_pixels and action is Action.ADD):
            array = Strides(stored, channel, element)
            yield copy_kernel(action, array, dtype, is_pixels, 1, activation)


def _stores(dtype: DType, activation: str | None = None) -> Iterator[Kernel]:
    yield from _copies(dtype, dtype, Action.STORE, _STEPS[1:], activation)
    for phases in INTERLEAVED_STRIDES:
        yield copy_kernel(Action.STORE, Strides(dtype, 0, 0), dtype, False, phases, activation)


def _microkernels(dtype: DType, lanes: int, activation: str | None = None) -> Iterator[Kernel]:
    is_usual = activation in USUAL
    for shape in machine.current.shapes:
        yield from gemm.microkernels(dtype, shape, activation)[:2]
    for (taps, stride), bands in product(stencil.SHAPES, stencil.BANDS if is_usual else ()):
        yield stencil.sweep_planes(dtype, lanes, taps, stride, bands, activation)
    for run, patch in depthwise.paired_patches().items() if is_usual else ():
        yield depthwise.microkernel(dtype, 2 * lanes, patch, run, 1, activation, False)
    for group in depthwise.RUNS:
        if group == 1 or 2 * group <= lanes:
            yield from _depthwise(dtype, lanes, group, activation, False)


def _depthwise(
    dtype: DType, lanes: int, group: int, activation: str | None, takes_maximum: bool
) -> Iterator[Kernel]:
    for run in depthwise.RUNS[group]:
        for patch in (
            depthwise.patches(run, group) if depthwise.fuses(run, group, activation) else ()
        ):
            yield depthwise.microkernel(dtype, lanes, patch, run, group, activation, takes_maximum)


def _winograd(dtype: DType, lanes: int) -> Iterator[Kernel]:
    is_narrow = lanes < machine.current.lanes(dtype)
    for vectors in range(0 if is_narrow else machine.current.shapes[0].vectors):
        yield from products.microkernels(dtype, lanes, gemm.tallest(vectors + 1), 1)[:2]
    yield from products.microkernels(dtype, lanes, gemm.tallest(1), products.most_chains())[:2]
    yield from (transform(dtype, lanes, role, 1, 1) for role in ("input", "output"))
    for points in POINT_COUNTS:
        for taps in range(2, min(points, MOST_TAPS + 1)):
            yield transform(dtype, lanes, "input", points, taps)
            yield transform(dtype, lanes, "output", points, taps)
            for used in (taps - 1, taps):  # stride phases differ by at most one tap
                yield transform(dtype, lanes, "weights", points, taps, used)
