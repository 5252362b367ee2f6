"""Models on large images in a budget, beside ONNX Runtime: `python -m compare.large_images`.

It runs on Linux, and ONNX Runtime takes up to 10 GiB.
"""

import math
import tempfile
from contextlib import ExitStack

import numpy as np

import convws
from benchmarks.models import unet, unet_3d, upscaler

from .measuring import level_child_processes, markdown_table, median_seconds, new_process
from .runtimes import load, peak_bytes, start_peak, this_process, write_onnx

ROUNDS = 2
# A model's first case is what the others' times per pixel are compared with.
CASES = {
    unet: [
        ("convws", (1, 1, 1024, 1024), math.inf),
        ("convws", (1, 1, 1296, 1296), 64),
        ("convws", (1, 1, 4096, 4096), 64),
        ("onnxruntime", (1, 1, 4096, 4096), None),
    ],
    upscaler: [
        ("convws", (1, 3, 1024, 1024), math.inf),
        ("convws", (1, 3, 2160, 3840), 64),
        ("onnxruntime", (1, 3, 2160, 3840), None),
    ],
    unet_3d: [
        ("convws", (1, 1, 128, 128, 128), math.inf),
        ("convws", (1, 1, 256, 256, 256), 256),
        ("onnxruntime", (1, 1, 128, 128, 128), None),
    ],
}


def warm_up(runtime, build, shape, path, workspace_mb):
    """Return the resident growth of a call, beyond input, result and weights."""
    is_ours = runtime == "convws"
    load(runtime, build, shape, path, **({"workspace_mb": workspace_mb} if is_ours else {}))
    if is_ours:
        this_process.call()  # compiles, and packs the weights
        convws.default_pool().trim()
    start_peak()
    result = this_process.call()
    return peak_bytes() - result.nbytes


def take_turn():
    return median_seconds(this_process.call, 1.5)


def rows(build, path):
    cases, growths = CASES[build], []
    with ExitStack() as stack:
        processes = [stack.enter_context(new_process()) for _ in cases]
        for process, (runtime, shape, budget) in zip(processes, cases):
            write_onnx(build, shape, path)
            growths.append(process.submit(warm_up, runtime, build, shape, path, budget).result())
        turns = [[each.submit(take_turn).result() for each in processes] for _ in range(ROUNDS)]
    times = np.min(turns, axis=0)
    paces = times / [math.prod(shape) for _, shape, _ in cases]
    for (runtime, shape, budget), seconds, pace, growth in zip(cases, times, paces, growths):
        figures = f"{seconds:.2f}", f"{pace / paces[0]:.2f}", f"{growth / 2**20:.0f}"
        yield build.__name__, "x".join(map(str, shape[2:])), runtime, budget or "", *figures


if __name__ == "__main__":
    level_child_processes(convws.get_num_threads())
    header = ("model", "size", "runtime", "budget, MiB", "s", "time per pixel", "growth, MiB")
    with tempfile.TemporaryDirectory() as folder:
        print(markdown_table(header, []))
        for build in CASES:
            for row in rows(build, f"{folder}/model.onnx"):
                print(f"| {' | '.join(map(str, row))} |", flush=True)
