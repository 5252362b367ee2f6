"""The caller's arrays, of whatever library, taken in once at the start of a call.

sources.py      an input becomes a NumPy array, or an `OutOfCore` that is read in slices
targets.py      `out` becomes one of those, or is refused
overlap.py      whether arrays in memory overlap; storage.py and locations.py ask that of files
packed.py       arrays that store a narrower type than their dtype

What comes after sees only descriptions (`_core.arrays.Spec`), until the kernels or the tiler's loop
are given the arrays.
"""
