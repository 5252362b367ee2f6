"""Calls in spawned children, and in joblib's threads and processes, after one in the parent."""

import multiprocessing

import joblib
from workload import check

if __name__ == "__main__":
    check()
    child = multiprocessing.get_context("spawn").Process(target=check, args=(2,))
    child.start()
    child.join()
    assert child.exitcode == 0
    for backend in ("threading", "loky"):
        joblib.Parallel(2, backend=backend)(joblib.delayed(check)(scale) for scale in range(8))
    print("ok")
