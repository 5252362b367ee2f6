"""The caller's arrays, of whatever library, taken in once at the start of a call.

sources.py      an input becomes a NumPy array, or an `OutOfCore`
out_of_core.py  that class, which reads and writes any library's array in slices
targets.py      `out` becomes one of those, or is refused
overlap.py      whether arrays in memory overlap; storage.py and locations.py ask that of files
files.py        which file a path names, or an array is mapped from
packed.py       arrays that store a narrower type than their dtype

What comes after sees only descriptions (`_core.arrays.Spec`), until the kernels or the tiler's loop
are given the arrays.
"""
