"""The CUDA back end. Only running a call needs numba-cuda and a GPU; planning needs neither.

The kernels are reached through `select.py`, which turns a problem into launches. The host side:

streaming.py  host arrays through the card, a box at a time
resident.py   arrays that are already on the card
memory.py     the pool's blocks and leases, ordered across streams
ordering.py   which stream a call runs on, and who waits for whom
arrays.py     a caller's device arrays, as addresses and strides
runtime.py    every call to numba-cuda's host API
"""
