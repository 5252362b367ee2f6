"""Every kernel variant compiles and assembles, and makes the code that its speed depends on."""

import itertools
import pkgutil
import re

import pytest

import offline
from convws._args.dtypes import compute_dtype
from convws._core.geometry import Axis, Geometry, Layout, Problem
from convws._cuda import compiler, inventory, kernels, tiles
from convws._cuda.schedule import Kernel
from convws._cuda.select import ALGORITHMS, DTYPES, select_backward, select_forward

FLOAT16, FLOAT32, FLOAT64 = DTYPES
ARCHITECTURES = pytest.mark.parametrize("cc", [(7, 5), (9, 0)], ids=["sm_75", "sm_90"])
REGISTER_FILE = 65536
VARIANTS = sorted(set().union(*map(inventory.list_variants, DTYPES)), key=repr)


def name_of(variant):
    pointers = "".join(each.char for each in variant.types if each in DTYPES)
    module, options = variant.kernel
    named = (f"{o.rows}x{o.columns}" if isinstance(o, tiles.BlockTile) else o for o in options)
    return "-".join(map(str, (module, *named, pointers)))


def is_telling(variant):
    """All would take three minutes. These have the most registers, or conversions of their own."""
    module, options = variant.kernel
    if module == "stencil":
        return options[1:] == (7, 1)
    if FLOAT16 in variant.types:
        return module != "product" or options[1] == tiles.LARGE
    return FLOAT64 not in variant.types or module in ("product", "direct", "dots")


def variant_of(module, *options):
    (found,) = (v for v in inventory.list_variants(FLOAT32) if v.kernel == Kernel(module, options))
    return found


def built(variant, cc):
    """The machine code that users get."""
    return offline.disassemble(compiler.assemble(offline.ptx_of_variant(variant, cc), cc).cubin)


def registers(sass):
    return 1 + max(map(int, re.findall(r"\bR(\d+)", sass)))


def launches_of_layer(dtype, algorithm, transposed, stride, batch, channels, size, groups):
    """Those of a 3x3 layer and its gradients."""
    sizes = (size, size * stride) if transposed else (size * stride, size)
    axes = (Axis(*sizes, 3, stride, before=1),) * 2
    geometry = Geometry(batch, channels, channels, groups, axes, transposed)
    shapes = geometry.input_shape, geometry.weight_shape, geometry.output_shape
    layouts = (Layout.contiguous(dtype, shape) for shape in shapes)
    problem, needs = (
        Problem(geometry, compute_dtype(dtype), *layouts),
        frozenset({"x", "w", "bias"}),
    )
    yield from select_forward(problem, algorithm, 2**30).schedule.launches()
    yield from select_backward(problem, problem.x, needs, algorithm, 2**30).schedule.launches()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_inventory_has_what_layers_launch(dtype):
    layers = [(32, 256, 28, 1), (32, 64, 56, 1), (2, 64, 56, 1), (1, 32, 7, 1), (8, 32, 56, 32)]
    launched = {
        compiler.Variant.of(launch)
        for *settings, layer in itertools.product(ALGORITHMS, (False, True), (1, 2), layers)
        for launch in launches_of_layer(dtype, *settings, *layer)
    }
    assert launched <= inventory.list_variants(dtype)


def test_the_inventory_has_every_kernel():
    modules = {module.name for module in pkgutil.iter_modules(kernels.__path__)}
    assert {variant.kernel.module for variant in VARIANTS} == modules - {"indexing", "language"}


@pytest.mark.slow
@offline.needs_toolkit
@pytest.mark.parametrize("variant", list(filter(is_telling, VARIANTS)), ids=name_of)
def test_kernel_stays_in_registers_and_in_its_precision(variant):
    ptx = offline.ptx_of_variant(variant)
    assert (".f64" in ptx) == (FLOAT64 in variant.types)
    assert "atom." not in ptx
    assert not re.search(r"\b(LDL|STL)\b", built(variant, (9, 0)))  # local memory


@offline.needs_toolkit
@ARCHITECTURES
def test_large_tile_mostly_multiplies(cc):
    tile = tiles.LARGE
    sass = built(variant_of("product", FLOAT32, tile), cc)
    loop = offline.main_loop(sass)
    assert not re.search(r"\b(LDL|STL)\b", sass)
    assert offline.count_fmas(loop) == tile.thread_rows * tile.thread_columns * tiles.DEPTH
    assert offline.count_fmas(loop) >= 0.65 * len(loop)
    assert any(opcode.startswith("BAR") for opcode in loop)  # so the loads were counted too
    assert not any(opcode.startswith(("MUFU", "CALL")) for opcode in loop)  # as a division has
    assert all(".128" in opcode for opcode in loop if opcode.startswith("LDS"))
    # A second block must fit, to work while the first waits at its barrier.
    assert 2 * tile.threads * registers(sass) <= REGISTER_FILE


@offline.needs_toolkit
@pytest.mark.parametrize(("taps", "most"), [(3, 0.56), (7, 0.38)])
def test_the_stencil_reuses_its_loads(taps, most):
    sass = built(variant_of("stencil", FLOAT32, taps, 1), (9, 0))
    fmas, loads = (len(re.findall(rf"\b{opcode}\b", sass)) for opcode in ("FFMA", "LDG"))
    assert fmas >= tiles.STENCIL_ROWS * taps**2
    assert loads <= most * fmas
