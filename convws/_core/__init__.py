"""Values and services that all the rest shares.

geometry.py   the shape of a convolution, and how its operands are stored
arrays.py     an array's description and its address
regions.py    regions of arrays, and copying one with its padding
filters.py    the passes of an ndimage filter
chain.py      elementwise instructions
plan.py       a call's buffers, and the public `Plan`
prepared.py   the packed weights that a layer keeps
progress.py   reporting how far a job has come
threads.py    how many threads a call may use
loading.py    late imports and compilation, safe from Ctrl-C and `fork`
collector.py  pausing Python's collector of cycles
disk.py       the kernel cache's files
"""
