"""A stream's push, beside a call on the same block: `python -m compare.streams`."""

import itertools
from functools import partial

import numpy as np

from benchmarks.streams import Block

from .measuring import markdown_table, median_seconds

if __name__ == "__main__":
    rows = []
    for case in itertools.product(*Block.params):
        (block := Block()).setup(*case)
        calls = partial(block.time_push, *case), partial(block.time_call, *case)
        push, call = np.median([list(map(median_seconds, calls)) for _ in range(7)], axis=0)
        rows.append((*case, f"{1e6 * push:.0f}", f"{1e6 * call:.0f}", f"{push / call:.2f}"))
    print(markdown_table((*Block.param_names, "push, µs", "call, µs", "ratio"), rows))
