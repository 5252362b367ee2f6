"""Children forked while another thread loads kernels, runs them and holds the pool's memory."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from workload import W, X, check

import convws

# With room for one call only, a child would wait for ever on a lease that it inherited.
one_call = convws.plan_conv(X, W, algorithm="implicit").workspace_bytes
convws.set_default_pool(convws.WorkspacePool(limit_mb=one_call / 2**20))
finished = threading.Event()


def keep_busy():
    while not finished.is_set():
        check(2)


with ThreadPoolExecutor(1) as executor:
    busy = executor.submit(keep_busy)
    try:
        for scale in range(12):
            time.sleep(0.02)
            child = multiprocessing.get_context("fork").Process(target=check, args=(scale,))
            child.start()
            child.join()
            assert child.exitcode == 0
    finally:
        finished.set()
    busy.result()
print("ok")
