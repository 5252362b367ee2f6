"""Contenders take turns from separate processes, so that their thread pools never compete."""

import random
import time

import numpy as np

from ..measuring import median_seconds
from ..reference import answers, relative_error
from .contenders import CONTENDERS, OURS

TOLERANCE = {"float32": 5e-5, "float64": 1e-12}
SLOW_SECONDS = 1
SETTLE_SECONDS = 0.05  # idle thread pools spin for a while before they sleep

_call = None  # what this contender's process has prepared


def _prepare(name, workload, options, answer_file):
    """Return the error and the time of a first call."""
    global _call
    _call = CONTENDERS[name].build(workload, workload.operands(), options)
    start = time.perf_counter()
    result = _call()
    seconds = time.perf_counter() - start
    with np.load(answer_file) as expected:
        return relative_error(result, expected.values()), seconds


def _take_turn():
    time.sleep(SETTLE_SECONDS)
    return median_seconds(_call)


def compare(case, workload, processes, options, answer_file):
    """Return the seconds of each contender that applies, and notes on those left out."""
    np.savez(answer_file, *answers(workload, workload.operands()))
    seconds, notes = {}, []
    for name, process in processes.items():
        if not CONTENDERS[name].applies(workload):
            continue
        try:
            error, first = process.submit(_prepare, name, workload, options, answer_file).result()
            if error > TOLERANCE[workload.dtype]:
                raise ArithmeticError(f"{name} is off by {error:.1e} on {case}")
        except Exception as failure:
            if name in OURS:
                raise
            notes.append(f"{name} is left out of {case}: {failure}")
        else:
            seconds[name] = first
    # Our first call may have compiled, so its time says nothing.
    racing = [name for name in seconds if name in OURS or seconds[name] < SLOW_SECONDS]
    for _ in range(options.rounds):
        random.shuffle(racing)
        for name in racing:
            seconds[name] = min(seconds[name], processes[name].submit(_take_turn).result())
    return seconds, notes
