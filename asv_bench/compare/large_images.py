"""Published models on large inputs in a budget, beside ONNX Runtime and OpenVINO in none.

    python -m compare.large_images [--scaling] [--plot FILE]

It runs on Linux, and a peer takes up to 6 GiB.
"""

import argparse
import math
import statistics
import tempfile
from contextlib import ExitStack

import numpy as np

import convws
from benchmarks.published import CASES, srvgg

from .measuring import level_child_processes, markdown_table, new_process, seconds_of
from .runtimes import load, peak_bytes, this_process, write_onnx

ROUNDS, MIB = 2, 2**20
PEERS = "onnxruntime", "openvino"


def first_call(runtime, build, shape, path, budget):
    """Return the peak that loading and one call gain beyond the result, and a sample of that."""
    load(runtime, build, shape, path, **({"workspace_mb": budget} if runtime == "convws" else {}))
    result = this_process.call()
    return (peak_bytes() - result.nbytes) / MIB, result.ravel()[::101].copy()


def take_turn():
    return seconds_of(this_process.call)


def race(build, cases, path):
    """Return the seconds, the MiB and a sample of the result for each runtime, shape and budget."""
    firsts = []
    with ExitStack() as stack:
        processes = [stack.enter_context(new_process()) for _ in cases]
        for process, (runtime, shape, budget) in zip(processes, cases):
            write_onnx(build, shape, path)
            arguments = runtime, build, shape, path, budget
            if runtime == "convws":  # so that compiling is not counted
                with new_process() as compiling:
                    compiling.submit(first_call, *arguments).result()
            firsts.append(process.submit(first_call, *arguments).result())
        turns = [[each.submit(take_turn).result() for each in processes] for _ in range(ROUNDS)]
    return np.min(turns, axis=0), *zip(*firsts)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def plot(results, path):
    """`results` has each model's seconds and MiB, for each runtime."""
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), 85, layout="constrained")
    panels, rows = figure.subplots(1, 2, sharey=True), np.arange(len(results))
    titles = "seconds", "peak MiB beyond the result, weights included"
    for axes, title, digits, values in zip(panels, titles, ("%.1f", "%d"), zip(*results.values())):
        for i, (name, column) in enumerate(zip(("convws", *PEERS), np.transpose(values))):
            bars = axes.barh(rows + 0.27 * (i - 1), column, 0.27, label=name)
            axes.bar_label(bars, fmt=digits, padding=2, fontsize=8)
        axes.set(xlabel=title, xmargin=0.12)
    panels[0].set_yticks(rows, results)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path)


def compare_with_peers(path, picture):
    header = "model", "input", "budget, MiB", "work", "convws", *PEERS, "ratio"
    print(markdown_table(header, []))
    ratios, results = [], {}
    for name, (build, shape, budget) in CASES.items():
        times, peaks, samples = race(build, [(r, shape, budget) for r in ("convws", *PEERS)], path)
        assert abs(samples[0] - samples[1]).max() < 1e-3 * abs(samples[1]).max(), name
        plan = convws.Network.from_onnx(path, workspace_mb=budget).plan(shape)
        assert not plan.enlarged, name
        ratios.append(min(times[1:]) / times[0])
        cells = (f"{seconds:.2f} ({peak:.0f})" for seconds, peak in zip(times, peaks))
        size = "x".join(map(str, shape[2:]))
        results[f"{name}\n{size}"] = times, peaks
        print_row(name, size, budget, f"{plan.work:.2f}", *cells, f"{ratios[-1]:.2f}")
    print(f"\nseconds (MiB beyond the result); mean ratio {statistics.geometric_mean(ratios):.2f}")
    if picture:
        plot(results, picture)


def compare_sizes(path):
    shapes = (1, 3, 540, 960), (1, 3, 5400, 960), (1, 3, 1708, 3036)
    times, peaks, _ = race(srvgg, [("convws", shape, 32) for shape in shapes], path)
    print(markdown_table(("SRVGG x4 in 32 MiB", "pixels", "time", "MiB beyond the result"), []))
    for shape, seconds, peak in zip(shapes, times, peaks):
        ratios = math.prod(shape) / math.prod(shapes[0]), seconds / times[0]
        print_row("x".join(map(str, shape[2:])), *(f"{n:.1f}" for n in ratios), f"{peak:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scaling", action="store_true", help="try ten times the pixels instead")
    parser.add_argument("--plot", metavar="FILE", help="draw the comparison, with matplotlib")
    options = parser.parse_args()
    level_child_processes(convws.get_num_threads())
    with tempfile.TemporaryDirectory() as folder:
        if options.scaling:
            compare_sizes(f"{folder}/model.onnx")
        else:
            compare_with_peers(f"{folder}/model.onnx", options.plot)
