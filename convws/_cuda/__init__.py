"""The CUDA back end. Only running a call needs numba-cuda and a GPU; planning needs neither.

The kernels are reached through `select.py`, which turns a problem into launches. The host side:

backend.py    which GPU, pool and stream a call has, and its plan
resident.py   running a schedule on device arrays
memory.py     the pool's blocks and leases, ordered across streams
ordering.py   which stream a call runs on, and who waits for whom
arrays.py     a caller's device arrays, as addresses and strides
runtime.py    every call to numba-cuda's host API
"""
