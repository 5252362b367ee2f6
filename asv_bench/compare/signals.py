"""`convws.compat.scipy` beside `scipy.signal`. Run as a command, it prints their ratios."""

import argparse
from functools import partial

import numpy as np

import convws
from benchmarks.signals import IMAGE, SIGNAL, operands
from convws.compat import scipy as drop_in

from .measuring import level_child_processes, markdown_table, median_seconds, new_process

# The function, the shapes of its operands, and their dtypes.
CASES = [
    ("convolve2d", IMAGE, (5, 5), ("float32", "float64", "int64", "complex128")),
    *(
        ("convolve", SIGNAL, (taps,), ("float32", "float64", "int64", "complex128"))
        for taps in (3, 9, 33, 65, 129, 257, 1025)
    ),
    *(("convolve", IMAGE, (taps, taps), ("float32", "float64")) for taps in (3, 9, 31)),
    ("convolve", (128,) * 3, (9,) * 3, ("float32", "float64")),
    ("correlate", (2**20,), (2**20,), ("float32", "float64")),
    ("correlate", (1024, 1024), (1024, 1024), ("float32", "float64")),
    ("correlate", (100,) * 3, (100,) * 3, ("float32", "float64")),
    ("correlate", (600, 600), (600, 600), ("complex128",)),
]
SLOWEST_DIRECT = 5e9  # products; SciPy's direct method has no hope beyond this


def race(name, shapes, dtype, rounds):
    """The seconds of convws, and of SciPy under its best method."""
    from scipy import signal

    arrays = operands(shapes, dtype)
    ours, theirs = (partial(getattr(module, name), *arrays) for module in (drop_in, signal))
    rivals = [theirs]
    if not name.endswith("2d"):
        products = arrays[0].size * arrays[1].size * (1 if len(shapes[0]) == 1 else 50)
        methods = ["fft", "direct"] if products < SLOWEST_DIRECT else ["fft"]
        rivals = [partial(theirs, method=method) for method in methods]
    result, expected = ours(), rivals[0]()
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    turns = [[median_seconds(call) for call in (ours, *rivals)] for _ in range(rounds)]
    first, *others = np.min(turns, axis=0)
    return first, min(others)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=convws.get_num_threads())
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    level_child_processes(options.threads)
    columns, rows = CASES[0][-1], []
    with new_process() as process:
        for name, *shapes, dtypes in CASES:
            elements = dict.fromkeys(columns, "-")
            for dtype in dtypes:
                ours, theirs = process.submit(race, name, shapes, dtype, options.rounds).result()
                elements[dtype] = f"{theirs / ours:.1f} ({1e3 * ours:.1f} ms)"
            rows.append(
                [name, *("x".join(map(str, shape)) for shape in shapes), *elements.values()]
            )
    print(markdown_table(["function", "in1", "in2", *columns], rows))


if __name__ == "__main__":
    main()
