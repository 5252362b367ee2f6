"""Whole models beside ONNX Runtime, OpenVINO and torch: `python -m compare.networks`, on Linux."""

import statistics
import tempfile
import time
from contextlib import ExitStack

import numpy as np

import convws
from benchmarks.models import CASES

from .measuring import level_child_processes, markdown_table, median_seconds, new_process
from .runtimes import RUNTIMES, load, peak_bytes, this_process, write_onnx

ROUNDS = 5


def first_call(*case):
    load(*case)
    return np.array(this_process.call()), peak_bytes()


def take_turn():
    time.sleep(0.1)  # the last contender's threads stop spinning
    return median_seconds(this_process.call, 0.3)


def race(build, shape, path):
    """Return each runtime's seconds and peak."""
    write_onnx(build, shape, path)
    with new_process() as process:  # fills the kernel cache, so the compiler is not in the peak
        process.submit(first_call, "convws", build, shape, path).result()
    with ExitStack() as stack:
        processes = {name: stack.enter_context(new_process()) for name in RUNTIMES}
        firsts = [
            p.submit(first_call, n, build, shape, path).result() for n, p in processes.items()
        ]
        turns = [[p.submit(take_turn).result() for p in processes.values()] for _ in range(ROUNDS)]
    results, peaks = zip(*firsts)
    for result in results[1:]:
        np.testing.assert_allclose(results[0], result, atol=2e-4 * np.abs(result).max())
    return np.min(turns, axis=0), peaks


if __name__ == "__main__":
    level_child_processes(convws.get_num_threads())
    rows, ratios = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            seconds, peaks = race(*case, f"{folder}/model.onnx")
            ratios.append(min(seconds[1:]) / seconds[0])
            cells = (f"{each * 1e3:.1f} ({peak / 2**20:.0f})" for each, peak in zip(seconds, peaks))
            rows.append((name, *cells, f"{ratios[-1]:.2f}"))
    print(markdown_table(("ms (peak MiB)", *RUNTIMES, "ratio"), rows))
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}")
