"""Print each algorithm's largest error over largest output, on the layers that it covers."""

import argparse
from collections import defaultdict

from benchmarks.workloads import ALL_WORKLOADS, FORCED_ALGORITHMS

from .measuring import markdown_table
from .reference import answers, relative_error

DTYPES = ("float32", "float64")
LARGEST_WORKSPACE = 2**30  # im2col needs gigabytes for one sample of a long filter


def errors_by_algorithm(workloads):
    errors = defaultdict(list)
    for name, workload in workloads.items():
        for dtype in DTYPES:
            operands = workload.operands(dtype)
            expected = answers(workload, operands)
            for algorithm in FORCED_ALGORITHMS:
                settings = {"dtype": dtype, "workspace_mb": 256}
                plan = workload.plan_if_covered(algorithm, **settings)
                if plan and plan.workspace_bytes <= LARGEST_WORKSPACE:
                    settings |= workload.geometry
                    result = workload.function(*operands, algorithm=algorithm, **settings)
                    errors[algorithm, dtype].append((relative_error(result, expected), name))
    return errors


def _worst(errors):
    return "{:.1e} ({}; worst of {})".format(*max(errors), len(errors)) if errors else "-"


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    errors = errors_by_algorithm(ALL_WORKLOADS)
    rows = [
        [name, *(_worst(errors[name, dtype]) for dtype in DTYPES)] for name in FORCED_ALGORITHMS
    ]
    print(markdown_table(["algorithm", *DTYPES], rows))
    print("\nThe answers are computed in float64, so that column includes their own rounding.")


if __name__ == "__main__":
    main()
