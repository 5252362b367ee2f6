"""Time convws against torch, ONNX Runtime, OpenVINO, ncnn, SciPy and OpenCV, and print Markdown."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import convws
from benchmarks.workloads import ALL_WORKLOADS

from ..measuring import level_child_processes, new_process
from ..random_layers import random_layers
from . import plots, tables
from .contenders import CONTENDERS
from .sweep import sweep_budgets
from .turns import compare


def read_options():
    names = sorted({*ALL_WORKLOADS, *(workload.group for workload in ALL_WORKLOADS.values())})
    parser = argparse.ArgumentParser(prog="python -m compare.peers", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help="groups or cases")
    parser.add_argument("--threads", type=int, default=convws.get_num_threads())
    parser.add_argument("--workspace-mb", type=float, help="the budget of convws")
    parser.add_argument("--rounds", type=int, default=4, help="turns per contender and case")
    parser.add_argument("--report", type=Path, metavar="FOLDER", help="save the tables and plots")
    parser.add_argument("--random", type=int, metavar="N", help="so many random layers instead")
    parser.add_argument("--seed", type=int, default=0, help="of the random layers")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if options.report and not find_spec("matplotlib"):
        parser.error("--report needs matplotlib")
    return options


def choose_workloads(options):
    if not options.random:
        return ALL_WORKLOADS
    drawn = random_layers(2 * options.random, options.seed)
    layers = [each for each in drawn if each.dtype == "float32" and each.group != "filter"]
    return {f"{n.x_shape} by {n.w_shape}": n for n in layers[: options.random]}


def compare_all(workloads, options):
    results, notes, processes = {}, [], {}
    with ExitStack() as stack:
        answer_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "answer.npz")
        for name, contender in CONTENDERS.items():
            if missing := contender.missing_modules():
                notes.append(f"{name} is skipped: {' and '.join(missing)} not installed.")
            else:
                processes[name] = stack.enter_context(new_process())
        for case, workload in workloads.items():
            if not options.only or case in options.only or workload.group in options.only:
                print(f"timing {case}", file=sys.stderr)
                results[case], failures = compare(case, workload, processes, options, answer_file)
                notes += failures
    return results, notes


def main():
    options = read_options()
    level_child_processes(options.threads)
    results, notes = compare_all(workloads := choose_workloads(options), options)
    parts = [tables.cases(results, workloads, options), tables.means(results, workloads)]
    parts.append(tables.machine(options))
    text = "\n\n".join(parts + notes)
    print(text, flush=True)
    if options.report:
        options.report.mkdir(parents=True, exist_ok=True)
        (options.report / "peers.md").write_text(text + "\n")
        plots.plot_peers(results, options.report / "peers.png")
        with new_process() as process:
            curves = process.submit(sweep_budgets).result()
        plots.plot_budgets(curves, options.report / "budget.png")


if __name__ == "__main__":
    main()
