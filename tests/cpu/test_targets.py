"""Every CPU's tile shapes: right answers when forced here, and no spills in their own assembly."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from algorithms import assert_matches, assert_same_bits
from convws._cpu import machine as target
from convws._cpu.micro import dots
from convws._cpu.micro import gemm as tile
from problems import NAMED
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
@pytest.mark.parametrize("name", target.TARGETS)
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


def innermost_loops(kernel, name):
    """The assembly, for another machine, of each loop that multiplies and holds no other label."""
    triple, cpu, register = MACHINES[name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
    # The empty `asm` statements would need an assembler for that machine.
    source = kernel.compile(cached=False).inspect_llvm()
    source = re.sub(r'(tail )?call i64 asm "", "=r,0"\((.*?)\).*', r"freeze \2", source)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    loops = []
    for label, body in re.findall(
        r"^(\.LBB\w+):(.*?)(?=^\.L)", machine.emit_assembly(module), re.S | re.M
    ):
        if jump := re.search(rf"{label}\b", body):
            loops.append(body[: jump.start()])
    return [loop for loop in loops if re.search(rf"(fmadd|fmla|mulp).*{register}", loop)]


def vector_spills(loop):
    return re.findall(r"\(%rsp\).*%[xyz]mm|%[xyz]mm.*\(%rsp\)|\bq\d+.*\[sp", loop)


@pytest.mark.slow
@pytest.mark.parametrize("name", target.TARGETS)
def test_tiles_stay_in_registers(name, dtype):
    chosen, dtype = target.TARGETS[name], np.dtype(dtype)
    for factory, shape in [(dots._dots, chosen.dot_tile), *((tile._tile, s) for s in chosen.tiles)]:
        loops = innermost_loops(factory(dtype, chosen.lanes(dtype), *shape), name)
        assert loops
        assert [spill for loop in loops for spill in vector_spills(loop)] == [], shape


def test_an_oversized_tile_is_seen_to_spill():
    loops = innermost_loops(tile._tile(np.dtype("float32"), 8, 8, 2), "avx2")
    assert any(map(vector_spills, loops))


@pytest.mark.parametrize(
    ("features", "name"),
    [("+avx,+avx2,+avx512f", "avx512"), ("+avx2,-avx512f", "avx2"), ("", "sse2")],
)
def test_target_follows_numbas_features(monkeypatch, features, name):
    monkeypatch.setattr(target.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(target.config, "CPU_FEATURES", features)
    assert target.detect().name == name
