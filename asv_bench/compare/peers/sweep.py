"""Time against budget, for a few layers under each algorithm."""

import math
from itertools import product

from benchmarks.workloads import ALL_WORKLOADS, FORCED_ALGORITHMS

from ..measuring import median_seconds

LAYERS = ("resnet-56", "dcgan-up", "psf-63")
BUDGETS_MB = (1 / 16, 1 / 4, 1, 4, 16, 64, 256)
ROUNDS = 6


def sweep_budgets(layers=LAYERS):
    """Return {layer: {algorithm: {budget: seconds}}}, without budgets that would be enlarged."""
    return {layer: _curves(ALL_WORKLOADS[layer]) for layer in layers}


def _curves(workload):
    curves, calls = {name: {} for name in (*FORCED_ALGORITHMS, "auto")}, {}
    for algorithm, budget in product(curves, BUDGETS_MB):
        plan = workload.plan_if_covered(algorithm, workspace_mb=budget)
        if plan and not plan.enlarged:
            calls[algorithm, budget] = workload.warm_call(algorithm=algorithm, workspace_mb=budget)
    for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine spoils no curve
        for (algorithm, budget), call in calls.items():
            curve = curves[algorithm]
            curve[budget] = min(curve.get(budget, math.inf), median_seconds(call, 0.02))
    return curves
