"""Models on large images in a budget, beside ONNX Runtime: `python -m compare.large_images`.

It runs on Linux, and ONNX Runtime takes up to 10 GiB.
"""

import math
import tempfile
import time

import convws
from benchmarks.models import unet, unet_3d, upscaler

from .measuring import markdown_table, new_process, seconds_of
from .runtimes import load, peak_bytes, start_peak, this_process, write_onnx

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
        ("onnxruntime", (1, 1, 192, 192, 192), None),
    ],
}


def measure(runtime, build, shape, path, workspace_mb):
    """Return the best time, and the resident growth beyond input, result and weights."""
    is_ours = runtime == "convws"
    load(runtime, build, shape, path, **({"workspace_mb": workspace_mb} if is_ours else {}))
    if is_ours:
        this_process.call()  # compiles, and packs the weights
        convws.default_pool().trim()
    start_peak()
    result_bytes = this_process.call().nbytes
    growth, end, times = peak_bytes() - result_bytes, time.monotonic() + 5, []
    while time.monotonic() < end:
        times.append(seconds_of(this_process.call))
    return min(times), growth


def rows(build, path):
    first = None
    for runtime, shape, budget in CASES[build]:
        write_onnx(build, shape, path)
        with new_process() as process:
            seconds, growth = process.submit(measure, runtime, build, shape, path, budget).result()
        first = first or seconds / math.prod(shape)
        figures = (
            f"{seconds:.2f}",
            f"{seconds / math.prod(shape) / first:.2f}",
            f"{growth / 2**20:.0f}",
        )
        yield build.__name__, "x".join(map(str, shape[2:])), runtime, budget or "", *figures


if __name__ == "__main__":
    header = ("model", "size", "runtime", "budget, MiB", "s", "time per pixel", "growth, MiB")
    with tempfile.TemporaryDirectory() as folder:
        print(markdown_table(header, []))
        for build in CASES:
            for row in rows(build, f"{folder}/model.onnx"):
                print(f"| {' | '.join(map(str, row))} |", flush=True)
