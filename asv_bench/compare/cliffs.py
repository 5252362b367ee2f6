"""What a smaller budget, awkward data and `precision="high"` each cost the fast transforms."""

import argparse
from functools import partial

import numpy as np

import convws
from benchmarks.budgets import FILTERS, filter_call
from benchmarks.signals import operands
from convws.compat import scipy as drop_in

from .measuring import markdown_table, median_seconds

BUDGETS = (128, 64, 32, 16, 8, 4, 2, 1)
PAIRS = ((2**20,), (1024, 1024), (64, 64, 64))
LAYERS = {
    "4001 taps": ((1, 1, 2**20), (1, 1, 4001)),
    "63x63": ((1, 1, 1024, 1024), (1, 1, 63, 63)),
    "15x31x31": ((1, 1, 32, 256, 256), (1, 1, 15, 31, 31)),
    "3x3, 64 channels": ((8, 64, 56, 56), (64, 64, 3, 3)),
}


def sweep(name, call):
    for mb in BUDGETS:  # to plan and to compile
        call(workspace_mb=mb)
    seconds = np.array([median_seconds(partial(call, workspace_mb=mb)) for mb in BUDGETS])
    return [name, *(f"{1e3 * s:.0f}" for s in seconds), f"{max(seconds[1:] / seconds[:-1]):.1f}"]


def awkward(x):
    places, ramp = (
        np.random.default_rng(0).integers(x.size, size=16),
        np.linspace(0, 1, x.shape[-1]),
    )
    nans, stars = x.copy(), np.abs(x)
    nans.flat[places], stars.flat[places] = np.nan, 1e6 * stars.max()
    return {
        "noise": x,
        "positive": np.abs(x),
        "16 NaNs": nans,
        "16 stars": stars,
        "half black": x * (ramp < 0.5),
        "fading": x * 10 ** (-12 * ramp).astype(x.dtype),
    }


def data_costs(shapes, rounds):
    """Return the time of "high" on each kind of data, over that of "fast" on noise."""
    x, w = operands(shapes, "float32")
    cases = {"fast": (x, w)} | {name: (data, w) for name, data in awkward(x).items()}
    cases["positive"] = np.abs(x), np.abs(w)
    calls = [
        partial(convws.conv, *pair, padding="same", precision="fast" if name == "fast" else "high")
        for name, pair in cases.items()
    ]
    turns = np.array([[median_seconds(call) for call in calls] for _ in range(rounds)])
    return dict(zip(list(cases)[1:], np.median(turns[:, 1:] / turns[:, :1], axis=0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    rows = [sweep(name, filter_call(shapes)) for name, shapes in FILTERS.items()]
    for shape in PAIRS:
        call = partial(drop_in.correlate, *operands([shape] * 2, "float64"))
        rows.append(sweep("two of " + "x".join(map(str, shape)), call))
    print(markdown_table(["ms at", *(f"{mb} MB" for mb in BUDGETS), "worst step"], rows), "\n")
    costs = {name: data_costs(shapes, rounds) for name, shapes in LAYERS.items()}
    rows = [[name, *(f"{ratio:.2f}" for ratio in row.values())] for name, row in costs.items()]
    print(markdown_table(["kernel", *next(iter(costs.values()))], rows))


if __name__ == "__main__":
    main()
