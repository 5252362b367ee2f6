"""Convolve and deconvolve one batch at several budgets, and show what each budget buys."""

import time

import numpy as np

import convws

BUDGETS_MB = (0, 1, 8, 32, 128)
GEOMETRY = {"stride": 2, "padding": 1}


def best_milliseconds(function, *arrays, **settings):
    """The best of a few runs, since the first one may compile."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        function(*arrays, **settings)
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def sweep(function, planner, x, w):
    print(f"\n{function.__name__}: x {x.shape}, w {w.shape}")
    print("algorithm  budget MiB  batch tile  workspace MiB  time ms")
    for algorithm in ("im2col", "implicit"):
        for budget in BUDGETS_MB:
            settings = {**GEOMETRY, "algorithm": algorithm, "workspace_mb": budget}
            plan = planner(x, w, **settings)
            milliseconds = best_milliseconds(function, x, w, **settings)
            print(
                f"{algorithm:9}  {budget:10}  {plan.batch_tile:10}"
                f"  {plan.workspace_bytes / 2**20:13.3f}  {milliseconds:7.1f}"
                + ("  (enlarged)" if plan.enlarged else "")
            )


def main():
    rng = np.random.default_rng(0)
    images = rng.standard_normal((16, 32, 64, 64), dtype=np.float32)
    w = rng.standard_normal((64, 32, 4, 4), dtype=np.float32)

    print("The first run compiles the kernels; later runs load them from disk.", flush=True)
    features = convws.conv2d(images, w, **GEOMETRY)
    sweep(convws.conv2d, convws.plan_conv, images, w)
    sweep(convws.deconv2d, convws.plan_deconv, features, w)


if __name__ == "__main__":
    main()
