"""Fit the cost model to this CPU, and print the `Costs` that describe it best.

An estimate is linear in the costs, as long as the plan stays the same. So each random layer is
planned under several made-up costs, which brings out different algorithms and blocks. Each plan is
timed, its estimate is differentiated by every cost, and least squares does the rest.
"""

import argparse
import contextlib
import functools
import json
import math
import random
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

import convws
from convws._cpu import machine, planning, select
from convws._cpu.machine import Costs

from .measuring import level_child_processes, median_seconds, new_process
from .random_layers import random_layers

ALGORITHMS = ("implicit", "implicit", "winograd", "winograd", "fft")
SHORTEST = 60e-6  # seconds; below this, much of the time is Python's
NUDGE = 1e-7  # too little to change a plan
PRIOR = 0.5  # the weight that holds a cost near its present value, against that of one layer


def forget_plans():
    """Clear every bounded cache. Those with no bound hold kernels and constants."""
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("convws.") else ():
            if hasattr(value, "cache_parameters") and value.cache_parameters()["maxsize"]:
                value.cache_clear()


@contextlib.contextmanager
def costing(costs):
    """Plan under these costs, and yield the list that the schedules are added to."""
    schedules, planner, before = [], planning.select_forward, machine.current

    def record(*arguments):
        selection = select.select_forward(*arguments)
        schedules.append(selection.schedule)
        return selection

    forget_plans()
    machine.current, planning.select_forward = before._replace(costs=Costs(*costs)), record
    try:
        yield schedules
    finally:
        machine.current, planning.select_forward = before, planner


def measure_plan(layer, algorithm, rng):
    """Return a plan's seconds, and its cycles for each unit of each cost."""
    x, w = layer.arrays()
    settings = layer.geometry | {"algorithm": algorithm, "channels_last": rng.random() < 0.5}
    if settings["channels_last"]:
        x = np.moveaxis(x, 1, -1).copy()
    if rng.random() < 0.6:
        prepared = getattr(convws, layer.operation.title())(w, **settings)
        run, plan = functools.partial(prepared, x), functools.partial(prepared.plan, x)
    else:
        names = layer.operation, f"plan_{layer.operation}"
        run, plan = (functools.partial(getattr(convws, name), x, w, **settings) for name in names)

    def estimate(costs):
        with costing(costs) as schedules:
            plan()
        return schedules[-1].cycles

    costs = np.array([cost * math.exp(rng.gauss(0, 0.3)) for cost in machine.current.costs])
    cycles = estimate(costs)
    slopes = [(estimate(costs + NUDGE * one) - cycles) / NUDGE for one in np.eye(len(costs))]
    with costing(costs):
        run()
        seconds = min(median_seconds(run, 0.003) for _ in range(4))
    return {
        "layer": repr(layer),
        **settings,
        "seconds": seconds,
        "slopes": slopes,
        "prepared": len(run.args) == 1,
        "plan": str(plan()),
    }


def measure(layer):
    rng, rows = random.Random(repr(layer)), []
    for algorithm in ALGORITHMS:
        if layer.plan_if_covered(algorithm) and (algorithm != "fft" or layer.group == "filter"):
            rows.append(measure_plan(layer, algorithm, rng))
    return [row for row in rows if row["seconds"] > SHORTEST]


def fit(rows):
    """Return the costs, scaled to keep that of a multiply-add, and each estimate over its time."""
    present = np.array(machine.current.costs)
    matrix = np.array([np.divide(row["slopes"], row["seconds"]) for row in rows]) * present
    matrix = matrix[(matrix >= 0).all(axis=1)]  # elsewhere the nudge broke a tie
    matrix /= np.median(matrix.sum(axis=1))
    factors = np.ones(len(present))
    for _ in range(5):  # outliers count for less each time
        weights = 1 / np.hypot(1, 5 * np.log(matrix @ factors))
        system = np.vstack([matrix * weights[:, None], PRIOR * np.eye(len(present))])
        factors, _ = nnls(system, np.append(weights, np.full(len(present), PRIOR)))
    scaled = present * factors / factors[0]
    return Costs(*(float(f"{cost:.3g}") for cost in scaled)), matrix @ factors


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the measurements here")
    options = parser.parse_args()
    level_child_processes(convws.get_num_threads())
    with new_process() as process:
        layers = random_layers(options.layers, options.seed)
        rows = [row for some in process.map(measure, layers) for row in some]
    if options.json:
        options.json.write_text(json.dumps(rows))
    costs, ratios = fit(rows)
    low, high = np.percentile(ratios, [10, 90])
    print(f"{costs}\nof {len(ratios)} estimates, 80% are from {low:.2f} to {high:.2f} of the time")


if __name__ == "__main__":
    main()
