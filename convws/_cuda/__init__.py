"""The CUDA back end. Only running a call needs numba-cuda and a GPU; planning needs neither.

From a problem to launches:

select.py     a call's schedule under a budget; im2col.py builds the columns, if they are asked for
nests.py      a geometry as nests of loops; splitting.py tiles them to fit 32-bit indices
launches.py   a nest as launches of the kernels in kernels/, which take the records of arguments.py
tiles.py      how a product is partitioned among blocks of threads
scratch.py    how a budget is divided among the buffers; tables.py fills the offset tables
schedule.py   the buffers and the launches, as values

Running them:

backend.py    which GPU, pool and stream a call has, and its plan
program.py    a schedule's launches, prepared once
memory.py     the pool's blocks and leases, ordered across streams
graphs.py     what a captured graph keeps, until it is destroyed
ordering.py   which stream a call runs on, and who waits for whom
arrays.py     a caller's device arrays, as addresses and strides
results.py    the arrays that callers get, whose views and readers follow their stream
runtime.py    every call to the driver, for each of devices.py; simulator.py stands in for it
compiler.py   kernels as machine code, cached on disk; inventory.py lists them all
"""
