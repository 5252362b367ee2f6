"""Winograd's minimal filtering over the last two axes: fewer multiplications for small kernels.

A *tile* of outputs and the kernel are each transformed to `points x points` values. Each point is
then a matrix product over channels, and the sums are transformed back. Vectors run across channels,
so no shape of map wastes lanes. Taps of outer axes and stride phases are *replicas* of the input,
which count as more channels, and each phase of a dilation is a map of its own.

matrices.py             the one-dimensional transforms
transforms.py           their kernels
patches.py              the input and the output, a patch of tiles at a time
filters.py              the weights
products.py             the microkernel, which sums in short runs to limit its rounding errors
error_bound.py          the bound on rounding errors
groups.py               the groups of points whose norms it uses
roundings.py            the transforms' share of that bound
suspects.py             the outputs that fail the accuracy check
input_statistics.py     what the check needs to know of the input
filter_statistics.py    what it needs to know of the weights
fallback.py             direct sums, for the outputs that fail
forward.py              the kernel, whose structs are in job.py
costs.py                the tile sizes, and what each costs
layouts.py              channels-last copies of strided or dilated arrays
planning.py             the choice of tiles and blocks
"""
