"""Every kernel variant compiles and assembles, and makes the code that its speed depends on."""

import pkgutil
from functools import cache

import numpy as np
import pytest

import offline
from convws._core.geometry import Axis, Geometry, Layout, Problem
from convws._cuda import kernels, tiles
from convws._cuda.compiler import LazyKernel
from convws._cuda.schedule import Operand
from convws._cuda.select import select_backward, select_forward

pytestmark = offline.needs_toolkit

FLOAT32, FLOAT64 = DTYPES = np.dtype("float32"), np.dtype("float64")
ARCHITECTURES = pytest.mark.parametrize("cc", [(7, 5), (9, 0)], ids=["sm_75", "sm_90"])
REGISTER_FILE = 65536


def variants(dtype):
    yield from (LazyKernel("product", (dtype, tile)) for tile in tiles.tiles_for(dtype))
    for module in ("direct", "dots"):
        yield from (LazyKernel(module, (dtype, flag)) for flag in (True, False))
    yield from (LazyKernel(module, (dtype,)) for module in ("unfold", "total"))


VARIANTS = [LazyKernel("tables"), *variants(FLOAT32), *variants(FLOAT64)]


def launches_of_layer(dtype, algorithm, batch, channels, size, groups):
    """Those of a 3x3 layer and its gradients. Nothing runs, so one element stands for an array."""
    geometry = Geometry(batch, channels, channels, groups, (Axis(size, size, 3, before=1),) * 2)
    shapes = geometry.input_shape, geometry.weight_shape, geometry.output_shape
    problem = Problem(geometry, dtype, *(Layout.contiguous(dtype, shape) for shape in shapes))
    names = "x", "w", "bias", "y", "dx", "dw", "dbias"
    operands = dict.fromkeys(names, Operand(np.empty(1, dtype)))
    for selection in (
        select_forward(problem, algorithm, 2**30),
        select_backward(problem, problem.x, frozenset(names[:3]), algorithm, 2**30),
    ):
        scratch = [np.empty(1, buffer.dtype) for buffer in selection.buffers]
        yield from selection.schedule.launches(operands, scratch)


@cache
def signatures():
    """The arguments that each kernel is launched with, over a range of layers."""
    layers = [(32, 256, 28, 1), (32, 64, 56, 1), (2, 64, 56, 1), (1, 32, 7, 1), (8, 32, 56, 32)]
    found = {}
    for dtype in DTYPES:
        for algorithm in ("implicit", "im2col"):
            for layer in layers:
                for launch in launches_of_layer(dtype, algorithm, *layer):
                    types = tuple(map(offline.device_type, launch.args))
                    found.setdefault(launch.kernel, {})[types] = launch.args
    return found


def ptx_of(kernel, cc):
    (args,) = signatures()[kernel].values()  # one signature: no shape compiles another variant
    return offline.ptx_of(kernel.function(), args, cc)


def test_the_variants_are_those_that_layers_launch():
    assert set(signatures()) == set(VARIANTS)
    modules = {module.name for module in pkgutil.iter_modules(kernels.__path__)}
    # "indexing" has no kernel, and "gather" is the runtime's, which is compiled in its tests.
    assert {kernel.module for kernel in VARIANTS} == modules - {"indexing", "gather"}


@pytest.mark.slow
@ARCHITECTURES
@pytest.mark.parametrize("kernel", VARIANTS, ids=lambda kernel: kernel.name)
def test_kernel_stays_in_registers_and_in_its_precision(kernel, cc):
    ptx = ptx_of(kernel, cc)
    assembly = offline.assemble(ptx, cc)
    assert (assembly.stack_bytes, assembly.spill_bytes) == (0, 0)
    assert (".f64" in ptx) == any(option is FLOAT64 for option in kernel.options)
    assert "atom." not in ptx


@ARCHITECTURES
def test_large_tile_mostly_multiplies(cc):
    tile = tiles.LARGE
    assembly = offline.assemble(ptx_of(LazyKernel("product", (FLOAT32, tile)), cc), cc)
    loop = assembly.main_loop
    assert offline.count_fmas(loop) == tile.thread_rows * tile.thread_columns * tiles.DEPTH
    assert offline.count_fmas(loop) >= 0.65 * len(loop)
    assert any(opcode.startswith("BAR") for opcode in loop)  # so the loads were counted too
    assert not any(opcode.startswith(("MUFU", "CALL")) for opcode in loop)  # as a division has
    assert all(".128" in opcode for opcode in loop if opcode.startswith("LDS"))
    # A second block must fit, to work while the first waits at its barrier.
    assert 2 * tile.threads * assembly.registers <= REGISTER_FILE
