"""Compiles and assembles CUDA kernels on a machine with no GPU and no driver."""

import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from convws._cuda import compiler

WHEELS = {"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}


def wheel_files(wheel):
    try:
        return metadata.files(wheel) or []
    except metadata.PackageNotFoundError:
        return []


@cache
def find_program(name):
    """A wheel's copy comes first, since ptxas rejects the PTX of a compiler newer than itself."""
    for file in wheel_files(WHEELS[name]) if name in WHEELS else []:
        if file.name == name:
            return str(file.locate())
    return shutil.which(name)


MISSING = [name for name in (*WHEELS, "gcc") if not find_program(name)]
if not wheel_files("numba-cuda"):
    MISSING.append("numba-cuda")

# In CI a skip would leave the kernels unchecked, so there the tests run, and fail.
needs_toolkit = pytest.mark.skipif(
    bool(MISSING) and os.environ.get("CI") != "true", reason=f"needs {', '.join(MISSING)}"
)


def require_toolkit():
    if MISSING:
        raise RuntimeError(f"checking CUDA kernels needs {', '.join(MISSING)}")


def run_program(name, *args):
    """Run one of the toolkit's programs, and return all that it printed."""
    require_toolkit()
    process = subprocess.run([find_program(name), *args], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{name} failed:\n{process.stderr}")
    return process.stdout + process.stderr


def ptx_of(function, args, cc=(9, 0), **options):
    """The PTX of a plain Python kernel, for arguments of the types of `args`.

    NumPy arrays stand for contiguous device arrays. `options` go to `cuda.compile_ptx`.
    """
    require_toolkit()
    return compile_kernel(function, tuple(map(device_type, args)), tuple(cc), **options)


def device_type(argument):
    from numba.cuda.typing.typeof import Purpose, typeof

    if isinstance(argument, np.ndarray):
        argument = np.empty((1,) * argument.ndim, argument.dtype)  # no device array is read-only
    return typeof(argument, Purpose.argument)


def pretend_gpu(cc):
    """Compiling a device function would otherwise ask the driver for the current device."""
    device = SimpleNamespace(compute_capability=cc)
    return mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device)


@cache
def ptx_of_variant(variant, cc=(9, 0)):
    require_toolkit()
    with pretend_gpu(cc):
        return compiler.ptx_of(variant, cc)


@cache
def compile_kernel(function, signature, cc, **options):
    from numba import cuda

    with pretend_gpu(cc):
        ptx, _ = cuda.compile_ptx(function, signature, cc=cc, **options)
    return ptx


class Assembly(NamedTuple):
    registers: int
    stack_bytes: int
    spill_bytes: int  # stores and loads
    shared_bytes: int
    main_loop: list[str]  # opcodes with their modifiers, such as "FFMA" and "LDS.128"


@cache
def assemble(ptx, cc=(9, 0)):
    """What ptxas makes of one kernel."""
    with tempfile.TemporaryDirectory() as directory:
        source, cubin = Path(directory, "kernel.ptx"), Path(directory, "kernel.cubin")
        source.write_text(ptx)
        report = run_program("ptxas", "-v", "-arch=sm_{}{}".format(*cc), source, "-o", cubin)
        sass = run_program("nvdisasm", "--print-code", cubin)

    def figures(pattern):
        return [int(figure) for figure in re.findall(pattern, report)]

    # max() raises if a figure is absent, so that a reworded report cannot pass for a zero.
    return Assembly(
        registers=max(figures(r"Used (\d+) registers")),
        stack_bytes=max(figures(r"(\d+) bytes stack frame")),
        spill_bytes=max(figures(r"(\d+) bytes spill stores"))
        + max(figures(r"(\d+) bytes spill loads")),
        shared_bytes=sum(figures(r"(\d+) bytes smem")),  # left out when there is none
        main_loop=main_loop(sass),
    )


def disassemble(cubin):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "kernel.cubin")).write_bytes(cubin)
        return run_program("nvdisasm", path)


def main_loop(sass):
    """The opcodes of the shortest loop among those with the most FMAs; empty if none has any."""
    opcodes, labels, loops = [], {}, []
    for line in sass.splitlines():
        if label := re.match(r"\s*(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", line):
            opcodes.append(instruction[1])
            branch = re.search(r"\bBRA\b.*`\((\.L\w+)\)", line)
            if branch and branch[1] in labels:
                loops.append(opcodes[labels[branch[1]] :])
    return max(filter(count_fmas, sorted(loops, key=len)), key=count_fmas, default=[])


def count_fmas(opcodes):
    return sum(opcode.startswith(("FFMA", "DFMA")) for opcode in opcodes)
