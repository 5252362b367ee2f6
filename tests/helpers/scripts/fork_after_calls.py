"""Children forked from a parent whose worker threads have started."""

import multiprocessing

from workload import check

check()
# This raises if the call above has fixed the start method, as Numba's threading layers do.
multiprocessing.set_start_method("fork")
with multiprocessing.Pool(2) as children:
    children.map(check, range(8))
check()
print("ok")
