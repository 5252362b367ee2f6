"""Clocks, process settings and tables that the commands share."""

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import numpy as np

SPAWN = multiprocessing.get_context("spawn")


def seconds_of(call):
    start = perf_counter()
    call()
    return perf_counter() - start


def median_seconds(call, duration=0.08):
    end = perf_counter() + duration
    samples = [seconds_of(call)]
    while perf_counter() < end:
        samples.append(seconds_of(call))
    return statistics.median(samples)


def level_child_processes(threads):
    """Give new processes equal threads, and memory whose page faults are paid only once."""
    for library in ("CONVWS", "OMP", "MKL", "OPENBLAS"):
        os.environ[f"{library}_NUM_THREADS"] = str(threads)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 30)
    os.environ["MALLOC_TRIM_THRESHOLD_"] = str(2 << 30)
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # NumPy asks for huge pages; torch needs telling


def new_process():
    """Spawned, because malloc reads its settings only at start-up."""
    return ProcessPoolExecutor(1, SPAWN)


def relative_times(calls, rounds):
    """Return each call's time over the first one's, as the median of some turns."""
    for call in calls:  # to plan and to compile
        call()
    turns = np.array([[median_seconds(call, 0.02) for call in calls] for _ in range(rounds)])
    return np.median(turns[:, 1:] / turns[:, :1], axis=0)


def markdown_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
