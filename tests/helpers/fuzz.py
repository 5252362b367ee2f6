"""Compare random calls with SciPy. Case number `seed` is the same on every run."""

import argparse
import math
import multiprocessing
import random
import sys
import traceback
from dataclasses import dataclass

import numpy as np

import convws
import reference
from algorithms import EXACT_ALGORITHMS, transform_tolerance
from guard_pages import guarded_bytes
from layouts import LAYOUTS, WRITABLE_LAYOUTS
from problems import MIB, Problem
from targets import forced_target

# Of x, w and the result. Each combination compiles kernels of its own, so the lists are short.
QUICK_DTYPES = [("float32", "float32", "float32")]
REAL_DTYPES = QUICK_DTYPES * 5 + [
    ("float64", "float64", "float64"),
    ("uint8", "float32", "float32"),
    ("float16", "float16", "float16"),
    ("int16", "int16", "int64"),
]
COMPLEX_DTYPES = [("complex64", "complex64", "complex64"), ("float32", "complex64", "complex64")]

ALGORITHMS = [
    "auto",
    "auto",
    "implicit",
    "implicit",
    "im2col",
    "winograd",
    "winograd",
    "fft",
    "fft",
]
BUDGETS = [0, 0, 0.01, 0.03, 0.1, 0.3, 1, 8, math.inf]  # each is stretched by up to a half
MOST_PRODUCTS = 400_000  # keeps the reference to a few milliseconds
HANG_SECONDS = 300


@dataclass(frozen=True)
class Case:
    seed: int
    problem: Problem
    form: str  # "function", "layer" or "backward"
    dtypes: tuple
    layouts: tuple  # of x, w, and out or grad_output
    bias: bool
    out: bool
    needs: tuple
    unbatched: bool
    threads: int
    l2_bytes: int  # small caches cut a small case into as many blocks as a large one has
    settings: dict


def draw_channels(rng):
    """Groups, and the inputs and outputs of each."""
    few, many = rng.randint(1, 4), rng.choice([7, 9, 17, 33, 67])
    return rng.choice(
        [
            (1, few, rng.randint(1, 5)),
            (1, few, rng.randint(1, 5)),
            (rng.randint(2, 3), few, rng.randint(1, 3)),
            (rng.choice([2, 5, 9, 17]), 1, rng.choice([1, 1, 2])),
            (1, many, few),
            (1, few, many),
            (1, rng.randint(5, 18), rng.randint(5, 18)),
            (1, many, rng.choice([16, 24, 33, 70])),
            (rng.choice([8, 16, 19]), *[rng.choice([1, 2, 4])] * 2),
        ]
    )


def draw_problem(rng, algorithm):
    rank = rng.choices([1, 2, 3, 4], [6, 10, 4, 1])[0]
    operation = rng.choice(["conv", "deconv"])
    groups, inputs, outputs = draw_channels(rng)
    sizes = [rng.randint(1, [40, 14, 7, 4][rank - 1]) for _ in range(rank)]
    kernel = [rng.randint(1, [9, 5, 3, 3][rank - 1]) for _ in range(rank)]
    if rng.random() < 0.3:
        sizes[rng.randrange(rank)] = rng.randint(15, [3000, 150, 50, 20][rank - 1])
    if rng.random() < 0.1:
        kernel[rng.randrange(rank)] = rng.randint(6, 40)
    dense = rng.random() < (0.9 if algorithm == "fft" else 0.3)
    stride, dilation = (
        [1 if dense else rng.choice(steps) for _ in range(rank)]
        for steps in ([1, 1, 2, 2, 3, 5], [1, 1, 1, 2, 3, 4])
    )
    if rng.random() < 0.1:  # most taps meet only padding
        axis = rng.randrange(rank)
        sizes[axis] = rng.randint(1, 3)
        if dense or rng.random() < 0.5:
            kernel[axis] = rng.randint(12, 90)
        else:
            dilation[axis] = rng.randint(7, 40)
    geometry = {"stride": stride, "dilation": dilation, "groups": groups}
    names = ["valid", "same", "same_lower"] + ["full", "causal"] * (operation == "conv")
    pairs = [tuple(rng.choice([0, 0, 1, 1, 2, 3, 8]) for _ in range(2)) for _ in range(rank)]
    padding = geometry["padding"] = rng.choice(names) if rng.random() < 0.4 else pairs

    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation)]
    if operation == "conv":
        geometry["padding_mode"] = reference.draw_modes(rng, rank, 1)
        pads = map(reference.conv_pads, reference.per_axis(padding, rank), sizes, spans, stride)
        dense_sizes = [size + sum(pad) - span + 1 for size, pad, span in zip(sizes, pads, spans)]
        w_shape = (groups * outputs, inputs, *kernel)
    else:
        extra = [rng.randrange(max(steps)) for steps in zip(stride, dilation)]
        axes = reference.per_axis(padding, rank), sizes, spans, stride, extra, [None] * rank
        dense_sizes = [part.stop - part.start for part in map(reference.deconv_window, *axes)]
        geometry |= rng.choice([{"output_padding": extra}] * 3 + [{"output_size": dense_sizes}])
        w_shape = (groups * inputs, outputs, *kernel)

    batch = rng.choice([1, 1, 1, 2, 3, 7, 11])
    planes = batch * groups * outputs
    elements = math.prod(max(pair) for pair in zip(dense_sizes, sizes))
    products = planes * inputs * elements * math.prod(spans)
    if min(dense_sizes) < 1 or planes > 80 or products > MOST_PRODUCTS:
        return draw_problem(rng, algorithm)
    return Problem(operation, (batch, groups * inputs, *sizes), w_shape, geometry)


def draw_case(seed, dtypes):
    rng = random.Random(seed)
    algorithm = "tune" if rng.random() < 0.02 else rng.choice(ALGORITHMS)
    problem = draw_problem(rng, algorithm)
    inputs = ["plain"] * 6 + ["broadcast", *LAYOUTS]
    return Case(
        seed,
        problem,
        form=rng.choice(["function", "layer", "backward"]),
        layouts=(*rng.choices(inputs, k=2), rng.choice(["plain"] * 3 + [*WRITABLE_LAYOUTS])),
        bias=rng.random() < 0.5,
        out=rng.random() < 0.5,
        needs=rng.choice([("x", "w", "bias")] * 3 + [("x",), ("w",), ("bias",)]),
        unbatched=problem.x_shape[0] == 1 and rng.random() < 0.3,
        threads=rng.choice([1, 1, 2, 3, 8]),
        l2_bytes=rng.choice([2**14, 2**16, 2**20]),
        settings={
            "algorithm": algorithm,
            "workspace_mb": rng.choice(BUDGETS) * rng.uniform(1, 1.5),
            "channels_last": rng.random() < 0.3,
        },
        dtypes=rng.choice(dtypes),  # last, so that the list does not change the rest
    )


def small_integers(rng, shape, dtype):
    values = rng.integers(0 if np.dtype(dtype).kind == "u" else -3, 4, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-3, 4, shape)
    return values.astype(dtype)


def laid_out(array, layout):
    array = np.ascontiguousarray(array)
    if layout == "broadcast":
        return np.broadcast_to(array[..., :1], array.shape)
    with np.errstate(invalid="ignore"):  # an integer array's gaps cannot hold NaN
        return array if layout == "plain" else LAYOUTS[layout](array)


def as_given(case, array):
    array = np.moveaxis(array, 1, -1) if case.settings["channels_last"] else array
    return array[0] if case.unbatched else array


def as_reference(case, array):
    array = array[None] if case.unbatched else array
    return np.moveaxis(array, -1, 1) if case.settings["channels_last"] else array


def junk_pool(seed):
    """Its blocks are exactly as large as asked, beside a guard page, and full of NaN."""

    def allocate(nbytes):
        # The pool asks for 64 bytes to align with. Those beyond its block may be in the guard page.
        size, side = (nbytes - 1, "after") if seed % 2 else (nbytes, "before")
        block = guarded_bytes(size, side)
        block[:] = 0xFF
        return np.lib.stride_tricks.as_strided(block, (nbytes,))

    return convws.WorkspacePool(allocator=allocate)


def compare(case, result, expected):
    dtype = np.dtype(case.dtypes[2])
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    if dtype.kind == "i" or case.settings["algorithm"] in EXACT_ALGORITHMS:
        np.testing.assert_array_equal(result, np.round(expected).astype(dtype))
    else:
        # A transform's error follows its operands, even where their products cancel.
        tolerance = transform_tolerance(dtype) * np.abs(expected).max(initial=9)
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, equal_nan=False)


def check_forward(case, rng, x, w):
    problem, settings, out = case.problem, case.settings | {"pool": junk_pool(case.seed)}, None
    bias = small_integers(rng, problem.shapes[2], case.dtypes[1]) if case.bias else None
    expected = as_given(case, problem.reference(as_reference(case, x), w, bias))
    if case.out:
        out = laid_out(np.full(expected.shape, 12345, case.dtypes[2]), case.layouts[2])
    if case.form == "layer":
        settings |= problem.geometry
        sizing = {key: settings.pop(key) for key in settings.keys() & {"output_size"}}
        layer = getattr(convws, problem.operation.title())(w, bias, **settings)
        if case.seed % 3 == 0 and not case.unbatched:  # it first packs for another batch size
            layer(np.concatenate([x] * 9), **sizing)
        result = layer(x, out=out, **sizing)
        plan = None if case.out else layer.plan(x, **sizing)
    else:
        result = problem.run(x, w, bias, out=out, **settings)
        plan = plan_of(case, x, w, bias=bias, out=out)
    assert out is None or result is out
    compare(case, result, expected)
    return plan


def check_backward(case, rng, x, w):
    problem = case.problem
    gradient = small_integers(rng, problem.plan().output_shape, case.dtypes[2])
    backward = getattr(reference, f"{problem.operation}_backward")
    x_gradient, *others = backward(gradient, as_reference(case, x), w, **problem.geometry)
    gradient = laid_out(as_given(case, gradient), case.layouts[2])
    results = problem.backward(
        gradient, x, w, needs=case.needs, pool=junk_pool(case.seed), **case.settings
    )
    for name, result, expected in zip(
        results._fields, results, [as_given(case, x_gradient), *others]
    ):
        if name in case.needs:
            compare(case, result, expected)
        else:
            assert result is None
    if case.settings["algorithm"] == "tune":  # its plan is for a contiguous gradient only
        return None
    return plan_of(case, x, w, backward=True, needs=case.needs)


def plan_of(case, x, w, **arguments):
    planner = getattr(convws, f"plan_{case.problem.operation}")
    return planner(x, w, **case.problem.geometry, **case.settings, **arguments)


def check(case):
    """Raise if the case goes wrong. Return False if its forced algorithm does not cover it."""
    rng = np.random.default_rng(case.seed)
    x, w = map(small_integers, [rng, rng], case.problem.shapes, case.dtypes)
    x, w = map(laid_out, [as_given(case, x), w], case.layouts)
    convws.set_num_threads(case.threads)
    try:
        with forced_target(l1_bytes=case.l2_bytes // 16, l2_bytes=case.l2_bytes):
            plan = (check_backward if case.form == "backward" else check_forward)(case, rng, x, w)
    except ValueError as error:
        if case.settings["algorithm"] in ("winograd", "fft") and "does not cover" in str(error):
            return False
        raise
    if plan is not None:
        assert plan.workspace_bytes <= max(case.settings["workspace_mb"] * MIB, plan.minimum_bytes)
    return True


def work(seeds, dtypes, pipe):
    for seed in seeds:
        try:
            pipe.send("passed" if check(draw_case(seed, dtypes)) else "not covered")
        except Exception:
            pipe.send(traceback.format_exc())


def outcomes(seeds, dtypes):
    """Yield each seed with its outcome, from a child that is replaced if it dies or hangs."""
    context = multiprocessing.get_context("spawn")
    while seeds:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(seeds, dtypes, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            while seeds:
                seed, seeds = seeds[0], seeds[1:]
                if not ours.poll(HANG_SECONDS):
                    yield seed, "the process hung"
                    break
                yield seed, ours.recv()
        except EOFError:
            child.join()
            yield seed, f"the process died with exit code {child.exitcode}"
        finally:
            child.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--complex", action="store_true", help="draw complex dtypes too")
    options = parser.parse_args()
    dtypes = REAL_DTYPES + COMPLEX_DTYPES * options.complex
    flag = " --complex" * options.complex
    counts = dict.fromkeys(["passed", "not covered", "failed"], 0)
    try:
        for seed, outcome in outcomes(range(options.seed, options.seed + options.cases), dtypes):
            if outcome not in counts:
                print(f"FAILED: python tests/helpers/fuzz.py --cases 1 --seed {seed}{flag}")
                print(draw_case(seed, dtypes), outcome, sep="\n", flush=True)
            counts[outcome if outcome in counts else "failed"] += 1
            if sum(counts.values()) % 1000 == 0:
                print(counts, file=sys.stderr)
    finally:
        print(f"{sum(counts.values())} cases:", ", ".join(f"{n} {k}" for k, n in counts.items()))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
