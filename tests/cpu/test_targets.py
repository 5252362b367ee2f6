"""Every CPU's microkernels: right answers when forced here, and no spills in their own assembly."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from algorithms import assert_matches, assert_same_bits
from convws._cpu import machine
from convws._cpu.jit import codegen, target
from convws._cpu.micro import depthwise, dots, gemm
from problems import NAMED, conv
from targets import forced_target

# The triple, a CPU, and the registers that its multiplications must use.
MACHINES = {
    "avx512": ("x86_64-unknown-linux-gnu", "skylake-avx512", "%zmm"),
    "avx2": ("x86_64-unknown-linux-gnu", "haswell", "%ymm"),
    "sse2": ("x86_64-unknown-linux-gnu", "x86-64", "%xmm"),
    "neon": ("aarch64-unknown-linux-gnu", "neoverse-n1", r"v\d+\.(4s|2d)"),
}
LAYERS = ("padded-3x3", "unet-block", "depthwise", "long-signal", "pix2pix-up", "vocoder-up")


@pytest.mark.slow
@pytest.mark.parametrize("name", machine.TARGETS)
def test_forced_shapes_give_the_same_bits(name):
    problems = [NAMED[layer] for layer in LAYERS]
    native = [problem.run(*problem.noise(), algorithm="implicit") for problem in problems]
    with forced_target(name):
        for problem, expected in zip(problems, native):
            assert_same_bits(problem.run(*problem.noise(), algorithm="implicit"), expected)
            tight = problem.run(*problem.integers(), algorithm="implicit", workspace_mb=0)
            assert_matches(tight, problem.expected, "implicit")
        problem = NAMED["unet-block"]
        operands = problem.gradient(), *problem.integers()[:2]
        gradients = problem.backward(*operands, algorithm="implicit")
    for gradient, expected in zip(gradients, problem.expected_gradients):
        assert_matches(gradient, expected, "implicit")


@pytest.mark.slow
@pytest.mark.parametrize("name", machine.TARGETS)
def test_forced_shapes_of_the_other_kernels(name):
    cases = [(conv((2, 19, 13, 14), (n, 19, 3, 3), padding=1), "winograd") for n in (3, 37)]
    cases += [(conv((1, 21, 9, 47), (21, 1, 5, 5), stride=2, padding=2, groups=21), "implicit")]
    with forced_target(name):
        for problem, algorithm in cases:
            x, w, bias = problem.integers()
            found = problem.run(
                np.moveaxis(x, 1, -1).copy(), w, bias, channels_last=True, algorithm=algorithm
            )
            assert_matches(np.moveaxis(found, -1, 1), problem.expected, algorithm)


def innermost_loops(kernel, name):
    """The assembly, for another machine, of each loop that multiplies and holds no other label.

    A depthwise loop branches around its products, so there it is every block that multiplies.
    """
    triple, cpu, register = MACHINES[name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
    # The empty `asm` statements would need an assembler for that machine.
    source = str(codegen.optimised_module(kernel.body(), "entry"))
    source = re.sub(r'(tail )?call i64 asm "", "=r,0"\((.*?)\).*', r"freeze \2", source)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    loops = []
    for label, body in re.findall(
        r"^(\.LBB\w+):(.*?)(?=^\.L)", machine.emit_assembly(module), re.S | re.M
    ):
        if jump := re.search(rf"{label}\b", body):
            loops.append(body[: jump.start()])
        elif "depthwise" in kernel.name:
            loops.append(body)
    return [loop for loop in loops if re.search(rf"(fmadd|fmla|mulp).*{register}", loop)]


def vector_spills(loop):
    return re.findall(r"\(%rsp\).*%[xyz]mm|%[xyz]mm.*\(%rsp\)|\bq\d+.*\[sp", loop)


@pytest.mark.slow
@pytest.mark.parametrize("name", machine.TARGETS)
def test_microkernels_stay_in_registers(name, dtype):
    chosen, dtype = machine.TARGETS[name], np.dtype(dtype)
    lanes, patches = chosen.lanes(dtype), [(depthwise.Patch(1, 8), depthwise.TapRun(3))]
    for stride in (1, 2) if chosen.fuses else ():  # a product that is not fused takes a register
        run = depthwise.TapRun(depthwise.SLIDING, stride)
        with forced_target(name):
            patches.append((depthwise.patches(run, 1)[-1], run))
    if chosen.registers > 16:
        patches.append((depthwise.Patch(2, 8), depthwise.TapRun(7)))
    for kernel in (
        dots._dots(dtype, lanes, *chosen.dot_shape),
        *(gemm._microkernel(dtype, lanes, *shape, None) for shape in chosen.shapes),
        *(depthwise.microkernel(dtype, lanes, *each, 1, None, False) for each in patches),
    ):
        loops = innermost_loops(kernel, name)
        assert loops
        assert [spill for loop in loops for spill in vector_spills(loop)] == [], kernel.name


def test_an_oversized_microkernel_is_seen_to_spill():
    loops = innermost_loops(gemm._microkernel(np.dtype("float32"), 8, 8, 2, None), "avx2")
    assert any(map(vector_spills, loops))


@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("+avx,+avx2,+avx512f", "avx512"),
        ("+avx2,+fma,-avx512f", "avx2"),
        ("+avx2,-fma", "sse2"),
        ("", "sse2"),
    ],
)
def test_target_follows_numbas_features(monkeypatch, features, name):
    monkeypatch.setattr(machine.platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    monkeypatch.setattr(target, "current", target.detect())
    assert machine.detect().name == name


def test_cache_sizes_come_from_the_system(tmp_path):
    caches = ["1 Data 48K", "1 Instruction 32K", "2 Unified 1280K", "3 Unified 32768K", "2"]
    for index, facts in enumerate(caches):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, fact in zip(("level", "type", "size"), facts.split()):
            (folder / name).write_text(f"{fact}\n")
    assert machine.cache_sizes(tmp_path) == {"l1_bytes": 48 * 1024, "l2_bytes": 1280 * 1024}
    assert machine.cache_sizes(tmp_path / "absent") == {}
