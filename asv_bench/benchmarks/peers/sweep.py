"""Time against budget, for a few layers under each algorithm."""

from ..measuring import median_seconds
from ..workloads import ALL_WORKLOADS, FORCED_ALGORITHMS

LAYERS = ("resnet-56", "dcgan-up", "psf-63")
BUDGETS_MB = (1 / 16, 1 / 4, 1, 4, 16, 64, 256)


def sweep_budgets(layers=LAYERS):
    """Return {layer: {algorithm: {budget: seconds}}}, without budgets that would be enlarged."""
    return {
        layer: {name: _curve(ALL_WORKLOADS[layer], name) for name in (*FORCED_ALGORITHMS, "auto")}
        for layer in layers
    }


def _curve(workload, algorithm):
    curve = {}
    for budget in BUDGETS_MB:
        plan = workload.plan_if_covered(algorithm, workspace_mb=budget)
        if plan and not plan.enlarged:
            call = workload.warm_call(algorithm=algorithm, workspace_mb=budget)
            curve[budget] = min(median_seconds(call, 0.04) for _ in range(3))
    return curve
