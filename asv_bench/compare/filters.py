"""`convws.compat.ndimage` in 8 MB, beside `scipy.ndimage` and OpenCV's `GaussianBlur`."""

import argparse
import itertools

import numpy as np

import convws
from benchmarks.filters import ARRAYS, BUDGET_MB, bind, picture
from convws.compat import ndimage

from .measuring import (
    level_child_processes,
    markdown_table,
    median_seconds,
    new_process,
    seconds_of,
)

CASES = [
    *(("gaussian_filter", sigma) for sigma in (1, 3, 10)),
    ("convolve", 5),
    ("sobel", -1),
    ("gaussian_gradient_magnitude", 2),
    *(("uniform_filter", size) for size in (3, 101, 4001)),
]
COLUMNS = list(itertools.product(ARRAYS, ("uint16", "float32")))


def race(name, size, array, dtype, rounds):
    """Return the seconds of convws, of SciPy, and of OpenCV where it has the same filter."""
    import cv2
    import scipy.ndimage

    x = picture(ARRAYS[array], dtype)
    calls = [
        bind(ndimage, name, size, x, workspace_mb=BUDGET_MB),
        bind(scipy.ndimage, name, size, x),
    ]
    if (name, array, dtype) == ("gaussian_filter", "image", "float32"):
        cv2.setNumThreads(convws.get_num_threads())
        taps = (8 * size + 1,) * 2
        calls.append(lambda: cv2.GaussianBlur(x, taps, size, borderType=cv2.BORDER_REFLECT))
    result, *others = (call() for call in calls)
    for other in others:
        np.testing.assert_allclose(result, other, rtol=0, atol=0.01)
    turns = [[median_seconds(calls[0], 0.3), *map(seconds_of, calls[1:])] for _ in range(rounds)]
    return np.median(turns, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=convws.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    options, rows = parser.parse_args(), []
    level_child_processes(options.threads)
    with new_process() as process:
        for case in CASES:
            times = [
                process.submit(race, *case, *each, options.rounds).result() for each in COLUMNS
            ]
            cells = [f"{theirs / ours:.1f} ({1e3 * ours:.0f} ms)" for ours, theirs, *_ in times]
            opencv = [f"{each[2] / each[0]:.1f}" for each in times if len(each) > 2]
            rows.append([*case, *cells, *(opencv or ["-"])])
    print(markdown_table(["function", "size", *map(", ".join, COLUMNS), "over OpenCV"], rows))


if __name__ == "__main__":
    main()
