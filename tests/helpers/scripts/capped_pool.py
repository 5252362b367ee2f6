"""Many threads on a pool that has room for one call at a time."""

from concurrent.futures import ThreadPoolExecutor

from workload import W, X, check

import convws

one_call = convws.plan_conv(X, W, algorithm="implicit").workspace_bytes
pool = convws.WorkspacePool(limit_mb=one_call / 2**20)
with ThreadPoolExecutor(16) as executor:
    list(executor.map(lambda scale: check(scale, pool), range(200)))
assert pool.stats().in_use_bytes == 0
assert pool.stats().peak_bytes <= one_call
print("ok")
