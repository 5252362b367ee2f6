"""How layers and models scale with threads, beside the peers: `python -m compare.threads`."""

import argparse
import statistics
import tempfile
from importlib.util import find_spec
from types import SimpleNamespace

import convws
from benchmarks.models import CASES
from benchmarks.workloads import ALL_WORKLOADS

from .measuring import level_child_processes, markdown_table, median_seconds, new_process
from .peers.contenders import CONTENDERS
from .runtimes import RUNTIMES, load, this_process, write_onnx

GROUPS = ("dense", "3x3", "pointwise", "grouped", "deconv")
LAYERS = {name: each for name, each in ALL_WORKLOADS.items() if each.group in GROUPS}
LAYER_CONTENDERS = {
    "convws": "convws layer",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "torch",
}


def time_all(runtime, threads, folder):
    """Return the seconds of every layer and model."""
    options, seconds = SimpleNamespace(threads=threads, workspace_mb=None), {}
    for name, workload in LAYERS.items():
        call = CONTENDERS[LAYER_CONTENDERS[runtime]].build(workload, workload.operands(), options)
        call()
        seconds[name] = median_seconds(call, 0.05)
    for name, case in CASES.items():
        load(runtime, *case, f"{folder}/{name}.onnx")
        this_process.call()
        seconds[name] = median_seconds(this_process.call, 0.2)
    return seconds


def measure(runtimes, counts):
    """Return seconds by runtime and count of threads, and then by case."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            write_onnx(*case, f"{folder}/{name}.onnx")
        for threads in counts:
            level_child_processes(threads)
            for runtime in runtimes:
                with new_process() as process:
                    timing = process.submit(time_all, runtime, threads, folder)
                    seconds[runtime, threads] = timing.result()
    return seconds


def main():
    most = convws.get_num_threads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, -(-most // 4), most}))
    installed = [name for name in RUNTIMES if name != "convws" and find_spec(name)]
    parser.add_argument("--peers", nargs="*", choices=installed, default=installed)
    options = parser.parse_args()
    counts, peers = options.threads, options.peers
    seconds = measure(["convws", *peers], counts)

    def ratios(case):
        ours = [seconds["convws", threads][case] for threads in counts]
        theirs = [min(seconds[peer, n][case] for peer in peers) for n in counts] if peers else []
        return [ours[0] / each for each in ours[1:]] + [a / b for a, b in zip(theirs, ours)]

    def row(name, milliseconds, values):
        return name, milliseconds, *(f"{value:.2f}" for value in values)

    rows = []
    for title, cases in (("layers", LAYERS), ("models", CASES)):
        for case in cases:
            rows.append(row(case, f"{seconds['convws', counts[0]][case] * 1e3:.2f}", ratios(case)))
        means = map(statistics.geometric_mean, zip(*map(ratios, cases)))
        rows.append(row(f"**geometric mean of {title}**", "", means))
    header = ["", f"ms on {counts[0]}", *(f"speed-up on {threads}" for threads in counts[1:])]
    header += [f"over the fastest peer on {threads}" for threads in counts if peers]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
