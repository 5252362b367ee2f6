"""Threads race to the first call, then share the default pool, then one with room for one call."""

from concurrent.futures import ThreadPoolExecutor

from workload import W, X, check

import convws

with ThreadPoolExecutor(8) as executor:
    list(executor.map(check, range(64)))

    one_call = convws.plan_conv(X, W, algorithm="implicit").workspace_bytes
    tight = convws.WorkspacePool(limit_mb=one_call / 2**20)
    list(executor.map(lambda scale: check(scale, tight), range(64)))

assert tight.stats().peak_bytes <= one_call
print("ok")
