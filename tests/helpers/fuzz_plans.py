"""Plan random calls for every CPU, and check what each plan promises. No kernel is run.

Planning checks each schedule against its threads, its buffers and its operands, so a fault shows
here as an exception. Case number `seed` is the same on every run.
"""

import argparse
import math
import random
import sys
import time
import traceback
from dataclasses import dataclass

import numpy as np

import convws
from convws._core.prepared import PackedWeights
from convws._cpu import machine
from problems import MIB, Problem
from reference import draw_modes
from targets import forced_target

ALGORITHMS = ["auto", "auto", "auto", "implicit", "im2col", "winograd", "fft"]
DTYPES = ["float32"] * 5 + ["float64", "float64", "float16", "int64", "complex64"]


@dataclass(frozen=True)
class Case:
    seed: int
    problem: Problem
    form: str  # "function", "layer" or "backward"
    target: str
    threads: int
    flips_kernel: bool
    needs: tuple
    workspace_mb: float | None  # None stands for the minimum and a little more
    settings: dict


def up_to(rng, most):
    """As likely to be in one octave as in another."""
    return int(math.exp(rng.uniform(0, math.log(most + 1))))


def draw_problem(rng, algorithm):
    rank, operation = rng.choices([1, 2, 3, 4], [5, 10, 4, 1])[0], rng.choice(["conv", "deconv"])
    groups, inputs, outputs = rng.choice(
        [
            (1, up_to(rng, 8), up_to(rng, 8)),
            (1, up_to(rng, 600), up_to(rng, 600)),
            (up_to(rng, 16), up_to(rng, 20), up_to(rng, 20)),
            (up_to(rng, 600), 1, rng.choice([1, 1, 2])),
        ]
    )
    is_usual = rng.random() < (0.9 if algorithm == "winograd" else 0.5)
    sizes = [up_to(rng, [100_000, 1000, 100, 30][rank - 1]) for _ in range(rank)]
    kernel = [up_to(rng, 7 if is_usual else [2000, 40, 12, 5][rank - 1]) for _ in range(rank)]
    if rng.random() < 0.3:  # a kernel that is far wider than this axis
        sizes[rng.randrange(rank)] = rng.randint(1, 3)
    is_dense = rng.random() < (0.9 if algorithm == "fft" else 0.3)
    stride, dilation = (
        [1 if is_dense else rng.choice(steps) for _ in range(rank)]
        for steps in ([1, 1, 2, 2, 3, 5], [1, 1, 1, 1, 2, 3, 12, 1000])
    )
    names = ["valid", "same", "same", "same_lower"] + ["full", "causal"] * (operation == "conv")
    pairs = [(up_to(rng, 40) - 1, up_to(rng, 40) - 1) for _ in range(rank)]
    geometry = {"stride": stride, "dilation": dilation, "groups": groups}
    geometry["padding"] = rng.choice([*names, pairs, pairs, 1])
    if operation == "conv":
        geometry["padding_mode"] = draw_modes(rng, rank, 4)
    channels = (outputs, inputs) if operation == "conv" else (inputs, outputs)
    w_shape = (groups * channels[0], channels[1], *kernel)
    return Problem(operation, (up_to(rng, 70), groups * inputs, *sizes), w_shape, geometry)


def draw_case(seed):
    rng = random.Random(seed)
    algorithm = rng.choice(ALGORITHMS)
    return Case(
        seed,
        draw_problem(rng, algorithm),
        form=rng.choice(["function", "layer", "backward"]),
        target=rng.choice(sorted(machine.TARGETS)),
        threads=rng.choice([1, 1, 2, 3, 8, 64]),
        flips_kernel=rng.random() < 0.2,
        needs=rng.choice([("x", "w", "bias")] * 2 + [("x",), ("w",), ("bias",)]),
        workspace_mb=rng.choice(
            [0, None, None, 2 ** rng.uniform(-8, 0), 2 ** rng.uniform(-2, 8), math.inf]
        ),
        settings={
            "algorithm": algorithm,
            "dtype": rng.choice(DTYPES),
            "channels_last": rng.random() < 0.3,
        },
    )


def plan_of(case, workspace_mb):
    problem, settings = case.problem, case.settings | {"workspace_mb": workspace_mb}
    x, dtype = problem.x_shape, np.dtype(settings["dtype"])
    if settings["channels_last"]:
        x = (x[0], *x[2:], x[1])
    # An array with no memory behind it, since a layer's snapshot would take longer than its plan.
    strides = np.cumprod([dtype.itemsize, *problem.w_shape[:0:-1]])[::-1]
    w = np.lib.stride_tricks.as_strided(np.empty(1, dtype), problem.w_shape, strides)
    w = w[..., ::-1] if case.flips_kernel and case.form != "layer" else w
    if case.form == "layer":
        layer = problem.layer(w, copy=False, **settings)
        layer._context = layer._context._replace(packed=PackedWeights())
        return layer.plan(x)
    planner = getattr(convws, f"plan_{problem.operation}")
    backward = case.form == "backward"
    return planner(x, w, backward=backward, needs=case.needs, **problem.geometry, **settings)


def check(case):
    """Return the seconds that planning took, or None if the arguments were rightly refused."""
    convws.set_num_threads(case.threads)
    with forced_target(case.target):
        budget, least = case.workspace_mb, None
        try:
            start = time.thread_time()
            plan = plan_of(case, budget or 0)
            seconds = time.thread_time() - start
        except ValueError as error:
            if any(
                map(
                    str(error).__contains__,
                    ("does not cover", "kernel spans", "crops all", "too large for"),
                )
            ):
                return None
            raise
        if budget is None:
            least = plan.minimum_bytes
            budget = least * (1 + case.seed % 4 * random.Random(case.seed).random()) / MIB
            plan = plan_of(case, budget)
    assert least in (None, plan.minimum_bytes)
    assert plan.enlarged == (plan.minimum_bytes > budget * MIB)
    assert sum(b.nbytes for b in plan.buffers) <= plan.workspace_bytes
    assert plan.workspace_bytes <= max(budget * MIB, plan.minimum_bytes)
    assert 1 <= plan.batch_tile <= case.problem.x_shape[0]
    weights, dtype = math.prod(case.problem.w_shape), np.dtype(case.settings["dtype"])
    bound = max(8 * weights * max(dtype.itemsize, 4), 4 * MIB) - weights * dtype.itemsize
    assert plan.prepared_bytes <= (bound if case.form == "layer" else 0)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    options, times, failures = parser.parse_args(), {}, 0
    for seed in range(options.seed, options.seed + options.cases):
        try:
            if (seconds := check(draw_case(seed))) is not None:
                times[seed] = 1000 * seconds
        except Exception:
            failures += 1
            print(f"FAILED: python tests/helpers/fuzz_plans.py --cases 1 --seed {seed}")
            print(draw_case(seed), traceback.format_exc(), sep="\n", flush=True)
    print(f"{options.cases} cases: {len(times)} planned, {failures} failed")
    if times:
        median, most, slowest = (
            *np.percentile(list(times.values()), [50, 99.9]),
            max(times, key=times.get),
        )
        print(f"planning: median {median:.1f} ms, 99.9% within {most:.1f} ms")
        print(f"slowest, at {times[slowest]:.1f} ms: {draw_case(slowest)}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
