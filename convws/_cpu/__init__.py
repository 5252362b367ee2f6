"""The CPU algorithms, one module each, over their shared kernels."""
