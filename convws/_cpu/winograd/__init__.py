"""Winograd's minimal filtering over the last two axes: fewer multiplications for small kernels.

A *tile* of outputs and the kernel are each transformed to `points x points` values. Each point is
then a matrix product over channels, and the sums are transformed back. Vectors run across channels,
so no shape of map makes junk lanes. Taps of outer axes and stride phases count as more input
channels, and each phase of a dilation is a map of its own.
"""
