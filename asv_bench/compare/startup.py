"""Whole processes, from Python's start to its exit: `python -m compare.startup`, on Linux."""

import os
import statistics
import subprocess
import sys
import tempfile
from time import perf_counter

from benchmarks.models import CASES

from .measuring import markdown_table
from .runtimes import write_onnx

ROUNDS = 7
FRAME = """
import re, sys
import numpy as np
x = np.ones((1, 3, 224, 224), "f")
{}
print("numba" in sys.modules, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
PEER = "MobileNetV2 in ONNX Runtime"
PROGRAMS = {
    PEER: 'import onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": x})',
    "MobileNetV2 from ONNX": "import convws; convws.Network.from_onnx(sys.argv[1])(x)",
    "a 3x3 layer of 64 channels": """import convws
convws.conv2d(np.ones((1, 64, 56, 56), "f"), np.ones((64, 64, 3, 3), "f"), padding=1)""",
}


def run(program, path, cache):
    """Return the seconds, the peak MiB, and whether Numba was imported."""
    # As in an installed package, Python's bytecode is cached.
    environment = os.environ | {"CONVWS_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    start = perf_counter()
    command = [sys.executable, "-c", FRAME.format(program), path]
    has_numba, peak = subprocess.check_output(command, env=environment, text=True).split()
    return perf_counter() - start, int(peak) / 1024, has_numba == "True"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(*CASES["MobileNetV2"], path := f"{folder}/model.onnx")
        calls = {name: (code, path, f"{folder}/{name}") for name, code in PROGRAMS.items()}
        cold = {name: run(*call) for name, call in calls.items()}
        turns = [[run(*call) for call in calls.values()] for _ in range(ROUNDS)]
    warm = {name: [*map(statistics.median, zip(*runs))] for name, runs in zip(calls, zip(*turns))}
    assert not any(has_numba for *_, has_numba in warm.values())

    def cell(seconds, peak, _):
        return f"{seconds:.2f} s, {seconds / warm[PEER][0]:.1f} times; {peak:.0f} MiB"

    rows = [(name, cell(*warm[name]), "-" if name == PEER else cell(*cold[name])) for name in calls]
    print(markdown_table(("process", "warm kernel cache", "cold"), rows))
