"""`scipy.ndimage`'s linear filters.

functions.py, derivatives.py  the public functions
passes.py                     their settings, as passes
arrays.py                     their input and output
tracing.py                    passes as steps of a network
"""
