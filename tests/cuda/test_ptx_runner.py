"""The checking tools themselves: each check fires on a faulty kernel, and right kernels pass."""

from typing import NamedTuple

import numpy as np
import pytest

from offline import MISSING, assemble, count_fmas, needs_toolkit, ptx_of
from ptx_runner import Kernel, KernelFault

if not MISSING:
    from numba import cuda

pytestmark = needs_toolkit

THREADS = 8
NO_FAULT, NO_BARRIER, NO_SECOND_BARRIER, NO_WRITE, PAST_THE_END, EARLY_RETURN = np.int32(range(6))


def run(function, grid, block, *args):
    Kernel(ptx_of(function, args))(grid, block, *args)


def numbers(count, dtype="float32"):
    return np.arange(count, dtype=dtype)


def reverse_blocks(x, y, fault):
    tile = cuda.shared.array(THREADS, np.float32)
    t, i = cuda.threadIdx.x, cuda.grid(1)
    if not (fault == NO_WRITE and i == THREADS):  # the block before did write this element
        tile[t + (fault == PAST_THE_END)] = x[i]
    if fault == EARLY_RETURN and t == 3:
        return
    if fault != NO_BARRIER:
        cuda.syncthreads()
    y[i] = tile[THREADS - 1 - t] if fault != NO_BARRIER else tile[0]
    if fault != NO_SECOND_BARRIER:
        cuda.syncthreads()
    if t == THREADS - 1:
        tile[t] = 0


def test_threads_exchange_values_across_a_barrier():
    x, y = numbers(2 * THREADS), np.zeros(2 * THREADS, "float32")
    run(reverse_blocks, 2, THREADS, x, y, NO_FAULT)
    np.testing.assert_array_equal(y, x.reshape(2, -1)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (NO_BARRIER, "shared-memory race at `ld.shared"),
        (NO_SECOND_BARRIER, "shared-memory race at `st.shared"),
        (NO_WRITE, r"unwritten shared memory .* thread \(7, 0, 0\) of block \(1, 0, 0\)"),
        (PAST_THE_END, "out of bounds at `st.shared"),
        (EARLY_RETURN, "divergent barrier"),
    ],
)
def test_faulty_use_of_shared_memory(fault, message):
    with pytest.raises(KernelFault, match=message):
        run(reverse_blocks, 2, THREADS, numbers(2 * THREADS), numbers(2 * THREADS), fault)


def test_threads_at_different_barriers():
    def kernel(y):
        if cuda.threadIdx.x:
            y[1] = 1
            cuda.syncthreads()
            y[2] = y[0]
        else:
            cuda.syncthreads()

    with pytest.raises(KernelFault, match="divergent barrier"):
        run(kernel, 1, 2, numbers(3))


def move(x, y, sources, targets):
    i = cuda.grid(1)
    y[np.uint32(targets[i])] = x[np.uint32(sources[i])]


def run_move(x, y, sources, targets, grid=1):
    run(move, grid, len(sources) // grid, x, y, np.int32(sources), np.int32(targets))


@pytest.mark.parametrize("index", [-1, 4, 2**30])
def test_global_access_out_of_bounds(index):
    x, y = np.split(numbers(8), 2)  # adjacent, as the buffers of a workspace are
    with pytest.raises(KernelFault, match=r"out of bounds at `ld\.global"):
        run_move(x, y, [index], [0])
    with pytest.raises(KernelFault, match=r"out of bounds at `st\.global"):
        run_move(x, y, [0], [index])


def test_misaligned_access():
    with pytest.raises(KernelFault, match="misaligned"):
        run_move(numbers(4).view("uint8")[2:-2].view("float32"), numbers(4), [0], [0])


def test_write_to_a_read_only_array():
    frozen = numbers(4)
    frozen.flags.writeable = False
    run_move(frozen, numbers(4), [0], [0])
    with pytest.raises(KernelFault, match="read-only"):
        run_move(numbers(4), frozen, [0], [0])


@pytest.mark.parametrize("grid", [1, 2], ids=["threads", "blocks"])
@pytest.mark.parametrize(
    ("sources", "targets"),
    [([0, 1], [2, 2]), ([0, 1], [1, 2]), ([0, 1], [2, 0]), ([0, 0], [1, 0])],
    ids=["two-writes", "write-then-read", "read-then-write", "two-reads-then-write"],
)
def test_global_race(grid, sources, targets):
    x = numbers(4)
    run_move(x, x[:], [0, 0], [1, 2], grid)
    with pytest.raises(KernelFault, match="global-memory race"):
        run_move(x, x[:], sources, targets, grid)


def test_local_array_and_its_bounds():
    def kernel(y, written, read):
        scratch = cuda.local.array(1024, np.float32)  # ptxas keeps a small one in registers
        scratch[written] = cuda.threadIdx.x
        cuda.syncthreads()
        y[cuda.threadIdx.x] = scratch[read]

    y = np.zeros(3, "float32")
    run(kernel, 1, 3, y, 3, 3)
    np.testing.assert_array_equal(y, [0, 1, 2])
    with pytest.raises(KernelFault, match=r"out of bounds at `ld\.local"):
        run(kernel, 1, 3, y, 3, 1024)
    assert assemble(ptx_of(kernel, (y, 3, 3))).stack_bytes == 4096


@pytest.mark.parametrize(
    ("grid", "block"), [(0, 1), ((1, 65536), 1), (1, (33, 32)), (1, (1, 1, 65))]
)
def test_launch_past_the_limits(grid, block):
    with pytest.raises(KernelFault, match="cannot launch"):
        run(reverse_blocks, grid, block, numbers(1), numbers(1), NO_FAULT)


def test_arguments_of_another_type():
    kernel = Kernel(ptx_of(reverse_blocks, (numbers(8), numbers(8), NO_FAULT)))
    with pytest.raises(TypeError, match="takes parameters"):
        kernel(1, THREADS, numbers(8), numbers(8), np.int64(NO_FAULT))


def test_unknown_instruction():
    def kernel(y):
        cuda.atomic.add(y, 0, 1)

    with pytest.raises(NotImplementedError, match="atom"):
        run(kernel, 1, 1, numbers(1))


def formulas(a, b):
    arithmetic = a + b, a - b, a * b, a // b, a % b, a // 7, a % 7, min(a, b), max(a, b), abs(a), -a
    return arithmetic + (a & b, a | b, a ^ b, a << (b & 15), a >> (b & 15), a >> 5 & 63)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_integer_arithmetic_is_pythons(dtype):
    on_device = cuda.jit(device=True)(formulas)

    def kernel(a, b, y):
        i = cuda.grid(1)
        results = on_device(np.int64(a[i]), np.int64(b[i]))
        for j in range(len(results)):
            y[i, j] = results[j]

    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 256), dtype)
    b = b >> rng.integers(0, limits.bits, 256, dtype) | 1
    exact = np.array([formulas(*pair) for pair in zip(a.tolist(), b.tolist())], object)
    y = np.zeros(exact.shape, "uint64")
    run(kernel, 4, 64, a, b, y)
    np.testing.assert_array_equal(y, (exact % 2**64).astype("uint64"))


def handwritten(instructions):
    """Run instructions that are hard to coax out of Numba; they leave a result in %rd1."""
    ptx = f"""
    .const .align 8 .b8 table[16] = {{1, 0, 0, 0, 2, 0, 0, 0, 254, 255, 255, 255}};
    .shared .align 8 .b8 tile[24];
    .entry k({", ".join(f".param .u64 k_param_{i}" for i in range(7))}) {{
        {instructions};
        ld.param.u64 %rd0, [k_param_4];
        st.global.u64 [%rd0], %rd1;
    }}"""
    y = np.zeros(1, "int64")
    Kernel(ptx)(1, 1, y)
    return y[0]


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("mul.hi.u64 %rd1, -1, -1", -2),
        ("mul.hi.s32 %r1, -2147483648, 6; cvt.s64.s32 %rd1, %r1", -3),
        ("mad.wide.u32 %rd1, -1, 2, 4294967296", 3 * 2**32 - 2),
        ("shr.s64 %rd1, -5, 64", -1),
        ("bfe.s64 %rd1, 0xE50, 4, 8", -27),
        ("bfe.u64 %rd1, 0xE50, 4, 8", 0xE5),
        ("bfi.b64 %rd1, 0xAB, 0xFFF, 4, 4", 0xFBF),
        ("mov.b64 {%r1, %r2}, 0x100000002; mov.b64 %rd1, {%r2, %r1}", 0x200000001),
        ("ld.const.s32 %rd1, [table+8]", -2),
        ("cvt.rzi.s64.f32 %rd1, 0fC0200000", -2),
        ("cvt.rzi.s64.f32 %rd1, 0f7F800000", 2**63 - 1),
        (
            "st.shared.v4.u32 [tile+8], {1, 2, 3, 4}; ld.shared.v2.u32 {%r1, %r2}, [tile+16];"
            "mov.b64 %rd1, {%r1, %r2}",
            0x400000003,
        ),
    ],
)
def test_single_instructions(instructions, expected):
    assert handwritten(instructions) == expected


def test_vectors_need_the_alignment_of_their_whole_width():
    with pytest.raises(KernelFault, match="misaligned"):
        handwritten("st.shared.v4.u32 [tile], {1, 2, 3, 4}")


class Axis(NamedTuple):
    size: np.int32
    stride: np.int64


class Shape(NamedTuple):
    axes: tuple[Axis, ...]
    scale: np.float32


def test_nested_tuples_indexed_at_run_time():
    def kernel(shape, y):
        axis = shape.axes[cuda.threadIdx.y]
        y[cuda.threadIdx.y] = axis.size * axis.stride * shape.scale

    axes = tuple(Axis(np.int32(size), np.int64(2**33)) for size in (2, -3, 5))
    y = np.zeros(3)
    run(kernel, 1, (1, 3), Shape(axes, np.float32(0.5)), y)
    np.testing.assert_array_equal(y, [2 * 2**32, -3 * 2**32, 5 * 2**32])


def dot(x, w, y):
    total = cuda.shared.array(1, y.dtype)
    total[0] = 0
    for i in range(x.size):
        total[0] += x[i] * w[i]
        cuda.syncthreads()
    y[0] = total[0]


def test_products_are_fused(dtype):
    epsilon = np.finfo(dtype).eps
    x, w = np.array([[1, 1 + epsilon], [-1, 1 - epsilon]], dtype)
    y = np.zeros(1, dtype)
    run(dot, 1, 1, x, w, y)
    assert y[0] == -(epsilon**2)


@pytest.mark.parametrize("cc", [(7, 5), (9, 0)])
def test_assembly_figures(cc, dtype):
    assembly = assemble(ptx_of(dot, [numbers(1, dtype)] * 3, cc), cc)
    assert assembly.registers > 0
    assert assembly.stack_bytes == assembly.spill_bytes == 0
    assert assembly.shared_bytes == np.dtype(dtype).itemsize
    assert count_fmas(assembly.main_loop) > 0
    assert assembly.main_loop[-1] == "BRA"
    assert not any(opcode.startswith("STG") for opcode in assembly.main_loop)


def test_spills_are_reported():
    def kernel(x):
        held = cuda.local.array(24, np.float64)
        for i in range(24):
            held[i] = x[i]
        cuda.syncthreads()
        for i in range(24):
            x[i] += held[23 - i]

    # Two blocks of 1024 threads leave each thread 32 registers.
    assert assemble(ptx_of(kernel, [np.zeros(1)], launch_bounds=(1024, 2))).spill_bytes > 0
