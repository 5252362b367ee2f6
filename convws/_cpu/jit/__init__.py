"""What kernels need from Numba and LLVM. Nothing outside touches either, or knows of them.

compiler.py       the marks on kernels and helpers, and where a kernel's code comes from
simd.py           vectors; `convert.py` has their casts
structs.py        named tuples in memory
team.py           the threads
target.py         the CPU that the code is for
fingerprint.py    a hash of all that a kernel's code is made from
loader.py         object code: its key in the cache, and its address
codegen.py        a kernel's body to object code; `numba_types.py` declares vectors and structs
workers.py        other processes that compile at the same time

Only the last three import Numba, and only when the cache lacks a kernel.
"""
