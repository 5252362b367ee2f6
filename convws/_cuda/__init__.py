"""The CUDA back end. Only running a call needs numba-cuda and a GPU; planning needs neither.

The kernels are reached through `select.py`, which turns a problem into launches. The host side:

backend.py    which GPU, pool and stream a call has, and its plan
program.py    a schedule's launches, prepared once
memory.py     the pool's blocks and leases, ordered across streams
ordering.py   which stream a call runs on, and who waits for whom
arrays.py     a caller's device arrays, as addresses and strides
runtime.py    every call to the driver, for each of devices.py; simulator.py stands in for it
compiler.py   kernels as machine code, cached on disk; inventory.py lists them all
"""
