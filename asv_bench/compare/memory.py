"""Resident memory, scaling, conversion costs and Ctrl-C latency: `python -m compare.memory`."""

import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import convws
from benchmarks.workloads import conv, deconv

from .measuring import markdown_table, new_process, seconds_of

BUDGET_MB = 8
LARGE = {
    "float64 volume": (conv((1, 8, 128, 128, 128), (8, 8, 3, 3, 3), padding=1), "float64"),
    "image": (conv((1, 32, 1024, 1024), (32, 32, 3, 3), padding=1), "float32"),
    "deconvolution": (deconv((1, 64, 512, 512), (64, 32, 4, 4), stride=2, padding=1), "float32"),
    "plane": (conv((1, 1, 4096, 4096), (1, 1, 31, 31), padding=15), "float32"),
}


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def resident_growth(name):
    """In a fresh process, with kernels loaded, the pool empty, and the output already touched."""
    workload, dtype = LARGE[name]
    call = workload.warm_call(dtype, workspace_mb=BUDGET_MB)
    out = call()
    convws.default_pool().trim()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    call(out=out)
    return status_bytes("VmHWM") - before


def best_seconds(calls, rounds):
    return np.min([[seconds_of(call) for call in calls] for _ in range(rounds)], axis=0)


def large_row(name):
    whole, dtype = LARGE[name]
    with new_process() as process:
        growth = process.submit(resident_growth, name).result()
    batch, channels, first, *others = whole.x_shape
    tenfold = whole._replace(x_shape=(batch, channels, 10 * first, *others))
    plans, calls = [w.plan(dtype=dtype, workspace_mb=BUDGET_MB) for w in (whole, tenfold)], []
    for size in (first // 5, first // 5 * 10):  # small enough for a laptop
        workload = whole._replace(x_shape=(batch, channels, size, *others))
        call = workload.warm_call(dtype, workspace_mb=BUDGET_MB)
        calls.append(partial(call, out=call()))
    small, large = best_seconds(calls, 4)

    stamps = [perf_counter()]
    calls[1](progress=lambda done, total: stamps.append(perf_counter()))
    scratch = " and ".join(f"{plan.workspace_bytes / 2**20:.2f}" for plan in plans)
    return (
        f"{name}, {'x'.join(map(str, whole.x_shape))}",
        plans[0].algorithm,
        f"{growth / 2**20:.1f}",
        f"{large / small:.1f}",
        scratch,
        f"{1e3 * np.diff(stamps).max():.0f}",
    )


def conversion_rows(folder):
    x, w = conv((2, 128, 112, 112), (128, 128, 3, 3)).arrays()
    pixels = (40 * np.abs(x)).astype(np.uint8)
    x = pixels.astype(np.float32)
    np.save(folder / "x.npy", x)
    inputs = {
        "clean": (x, False),
        "uint8": (pixels, False),
        "channels last": (np.moveaxis(x, 1, -1).copy(), True),
        "memory-mapped": (np.load(folder / "x.npy", mmap_mode="r"), False),
    }
    calls = [
        partial(convws.conv, a, w, padding=1, channels_last=last) for a, last in inputs.values()
    ]
    seconds = best_seconds(calls, 15)
    return [(name, f"{each / seconds[0]:.2f}") for name, each in zip(inputs, seconds)][1:]


def main():
    if sys.platform != "linux":
        sys.exit("resident memory is read from /proc, so this runs only on Linux")
    header = (
        f"case, at {BUDGET_MB} MiB",
        "algorithm",
        "resident growth, MiB",
        "time, twice the size over a fifth",
        "scratch, and at 10 times the size, MiB",
        "longest part, ms",
    )
    print(markdown_table(header, map(large_row, LARGE)), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        print(markdown_table(("input", "time over clean"), conversion_rows(Path(folder))))


if __name__ == "__main__":
    main()
