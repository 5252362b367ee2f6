"""Winograd's inner product: two products for one multiplication and two more additions.

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms are *corrections*. One serves all output channels, and the other all positions,
so they cost next to nothing. This pays on a CPU whose adders run beside its multiply-adders. Of
every three products, the first two are *paired* so, and the third is plain, which keeps both kinds
of unit busy. It needs no taps, so it suits the layers that Winograd's transforms do not.

A *row* is all the inputs of one position. Rows and filters are scaled by powers of two to about one
magnitude, since each sum above would otherwise round the smaller operand away.

error_bound.py    which rows may be paired
weights.py        scaling the filters
rows.py           gathering and scaling the rows
products.py       the microkernel
forward.py        the kernel
planning.py       the choice of tiles
"""
