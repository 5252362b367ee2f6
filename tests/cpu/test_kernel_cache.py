"""The cache holds code that is loaded as it is, so it must be fresh, whole and the user's own."""

import os
import sys

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from onnx import parser, save

from convws._core import disk
from convws._cpu.jit import loader, target, workers
from convws._cpu.jit.compiler import Kernel
from convws._cpu.ops import elementwise
from processes import run_python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs owners and permissions")

# It prints what the kernel stored, and whether that had to be compiled.
PROGRAM = """
import ctypes, sys
from convws._cpu.jit.compiler import helper, kernel
from convws._cpu.jit.structs import table_at

@helper
def answer():
    return 41

@kernel
def store():
    def body(address: int) -> None:
        table_at(address)[0] = answer()
    return body

word = ctypes.c_int64()
ctypes.CFUNCTYPE(None, ctypes.c_int64)(int(store()))(ctypes.addressof(word))
print(word.value, "compiled" if "numba" in sys.modules else "loaded")
"""


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVWS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(program=PROGRAM, **environment):
    return run_python("-c", program, **environment)


def test_a_change_of_source_or_of_cpu_compiles_anew(folder):
    assert [run(), run()] == ["41 compiled", "41 loaded"]
    assert run(PROGRAM.replace("41", "42")) == "42 compiled"
    assert run(NUMBA_CPU_NAME="generic") == "41 compiled"
    assert (run(), len(list(folder.iterdir()))) == ("41 loaded", 3)


def test_the_key_has_the_versions_of_numba_and_llvm(monkeypatch):
    tools, before = loader._TOOLS, loader.symbol_of("name", "hash")
    assert f'"{numba.__version__}"' in tools[0][0]
    assert llvm.llvm_version_info in tools[0]
    monkeypatch.setattr(loader, "_TOOLS", (tools[0][1:], tools[1]))
    assert loader.symbol_of("name", "hash") != before
    monkeypatch.undo()
    monkeypatch.setattr(target, "current", target.current._replace(features="+sse2"))
    assert loader.symbol_of("name", "hash") != before


def test_a_cut_or_misplaced_entry_is_a_miss(folder):
    disk.write("key", b"some code")
    (path,) = folder.iterdir()
    assert disk.read("key") == b"some code"
    disk.write("other", b"other code")
    whole, other = path.read_bytes(), next(p for p in folder.iterdir() if p != path).read_bytes()
    for content in (other, *(whole[:n] for n in range(len(whole)))):
        path.write_bytes(content)
        assert disk.read("key") is None


def test_a_full_disk_leaves_nothing_behind(folder):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
    assert run(limit + PROGRAM) == "41 compiled"
    assert list(folder.iterdir()) == []


def test_a_read_only_cache_is_used(folder):
    run()
    folder.chmod(0o555)
    assert run() == "41 loaded"


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770])
def test_a_folder_that_others_can_write_is_not_used(folder, mode):
    disk.write("key", b"code")
    folder.chmod(mode)
    disk.write("other", b"code")
    assert (disk.read("key"), len(list(folder.iterdir())), disk.is_writable()) == (None, 1, False)


def test_an_entry_that_others_can_write_is_not_used(folder):
    before = os.umask(0)
    try:
        disk.write("key", b"code")
    finally:
        os.umask(before)
    assert disk.read("key") == b"code"
    next(folder.iterdir()).chmod(0o666)
    assert disk.read("key") is None


@pytest.mark.skipif(os.name == "posix" and os.geteuid(), reason="only root can give a file away")
@pytest.mark.parametrize("is_folder", [False, True])
def test_what_another_user_owns_is_not_used(folder, is_folder):
    disk.write("key", b"code")
    os.chown(folder if is_folder else next(folder.iterdir()), 12345, -1)
    assert disk.read("key") is None


def test_a_warm_start_imports_neither_numba_nor_onnx(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
    model (float[1, 1, n] x) => (float[1, n] y) <float[1, 1, 1] w = {2}, int64[1] last = {2}> {
        waves = Sin(x)
        twice = Conv(waves, w)
        shape = Shape(x)
        length = Gather(shape, last)
        y = Reshape(twice, length)
    }"""
    save(parser.parse_model(text), tmp_path / "model.onnx")
    program = f"""
import sys, convws
y = convws.Network.from_onnx({str(tmp_path / "model.onnx")!r})([[[1e9, 1]]])
print(*y.round(2), *{{"numba", "onnx", "scipy"}} & sys.modules.keys())
"""
    run(program)
    assert run(program) == "1.09 1.68"


@pytest.mark.parametrize("has_python", [True, False])
def test_workers_compile_kernels_or_leave_them_to_the_caller(folder, monkeypatch, has_python):
    def compile_late(kernel):
        """The caller's first kernel waits for a worker's, unless no worker can deliver."""
        own.append(kernel)
        if has_python and len(own) == 1:
            feeders[0]._done.put(feeders[0]._done.get(timeout=120))
        return usual(kernel)

    names, own, usual = ("absolute", "minimum", "less"), [], Kernel.compile
    known = (elementwise.function_kernel(np.dtype("f4"), name) for name in names)
    kernels, feeders = [Kernel(k.factory, k.constants) for k in known], [workers._Workers()]
    monkeypatch.setattr(workers, "_Workers", lambda: feeders[0])
    monkeypatch.setattr(Kernel, "compile", compile_late)
    monkeypatch.setattr(loader, "load_code", lambda symbol, code: symbol.encode() in code)
    monkeypatch.setattr(sys, "executable", sys.executable if has_python else "false")
    workers.compile_together(kernels, 1)
    assert all(kernel.address for kernel in kernels)
    assert (len(own) < len(kernels), len(list(folder.iterdir()))) == (has_python, len(kernels))
