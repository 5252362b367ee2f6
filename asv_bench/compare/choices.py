"""Time "auto" against every forced algorithm on random layers."""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import convws
from benchmarks.workloads import FORCED_ALGORITHMS

from .measuring import level_child_processes, markdown_table, median_seconds, new_process
from .random_layers import KINDS, random_layers

LARGEST_WORKSPACE = 256 * 2**20
HOPELESS = 5  # times the best, after which an algorithm gets no more turns
ROUNDS = 3
TURN_SECONDS = 0.002  # short calls repeat, since the first finds another algorithm's caches
WORST_SHOWN = 12


def measure(layer):
    """The layer, its best time under each algorithm, and how "auto" fared."""
    run = partial(layer.function, *layer.operands(), **layer.geometry)
    calls = {"auto": run}
    for algorithm in FORCED_ALGORITHMS:
        plan = layer.plan_if_covered(algorithm)
        if plan and plan.workspace_bytes <= LARGEST_WORKSPACE:
            calls[algorithm] = partial(run, algorithm=algorithm)
    for call in calls.values():
        call()
    seconds = {name: median_seconds(call, TURN_SECONDS) for name, call in calls.items()}
    for _ in range(ROUNDS - 1):
        for name, call in calls.items():
            if name == "auto" or seconds[name] < HOPELESS * min(seconds.values()):
                seconds[name] = min(seconds[name], median_seconds(call, TURN_SECONDS))
    best = min(seconds.keys() - {"auto"}, key=seconds.get)
    return layer._asdict() | {
        "seconds": seconds,
        "chosen": layer.plan().algorithm,
        "best": best,
        "ratio": seconds["auto"] / seconds[best],
    }


def summary(records):
    means = [
        [kind, len(ratios), f"{geometric_mean(ratios):.3f}", f"{max(ratios):.2f}"]
        for kind in (*KINDS, "all")
        if (ratios := [each["ratio"] for each in records if kind in (each["group"], "all")])
    ]
    columns = ["operation", "x_shape", "w_shape", "geometry", "dtype", "chosen", "best"]
    worst = [
        [*map(each.get, columns), f"{each['seconds']['auto'] * 1e3:.3f}", f"{each['ratio']:.2f}"]
        for each in sorted(records, key=lambda each: -each["ratio"])[:WORST_SHOWN]
    ]
    return "\n\n".join(
        [
            markdown_table(["kind", "layers", "auto over best, geometric mean", "worst"], means),
            markdown_table([*columns, "auto, ms", "auto over best"], worst),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every layer and its times")
    options = parser.parse_args()
    level_child_processes(convws.get_num_threads())
    with new_process() as process:
        records = list(process.map(measure, random_layers(options.layers, options.seed)))
    if options.json:
        options.json.write_text(json.dumps(records, indent=1))
    print(summary(records))


if __name__ == "__main__":
    main()
