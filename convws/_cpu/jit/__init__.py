"""What kernels need from Numba and LLVM: vectors, structs, threads and a safe cache.

Nothing here knows about convolution, and nothing outside touches LLVM.
"""
