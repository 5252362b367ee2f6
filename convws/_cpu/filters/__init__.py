"""Filters of arrays in memory, with vectors along their rows.

`sums` spells a pass out as lists of taps, `sweep` is the kernel that takes a tile through several
passes, and `planning` chooses the tiles and which passes share a sweep.
"""
