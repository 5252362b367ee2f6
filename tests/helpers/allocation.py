"""Measures what a call really allocates, whatever its plan says."""

import tracemalloc
from contextlib import contextmanager

import numpy as np

import convws

# The budget leaves out small Python objects.
PYTHON_OBJECT_BYTES = 64 * 1024


@contextmanager
def tracing():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def peak_bytes(call):
    with tracing():
        call()
        return tracemalloc.get_traced_memory()[1]


def run_measured(problem, *arrays, **settings):
    """The result, and the peak allocation beside it of a call on an empty pool."""
    # These calls compile, plan and start threads, which the budget leaves out.
    out = problem.run(*arrays, pool=convws.WorkspacePool(), **settings)
    problem.run(*arrays, out=out, pool=convws.WorkspacePool(), **settings)
    out[...] = np.nan
    pool = convws.WorkspacePool()
    return out, peak_bytes(lambda: problem.run(*arrays, out=out, pool=pool, **settings))
