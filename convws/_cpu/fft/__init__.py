"""Convolution by fast Fourier transform, in overlapping blocks (overlap-save).

Spectra stay in the scrambled order in which the forward transform leaves them.

    fourier     the transform of a block
    tiling      cutting the outputs into tiles and the taps into terms, and loading them
    spectra     the weights' transforms
    magnitudes  how large a block's values are, and which are kept out of its transform
    repair      adding those (`outliers`), and the accuracy check: `error_bound`, `retry` with its
                `peaks`, `partial_sums` and `direct_sums`
    forward     the loop nest
    blocks      the choice of a block, for `planning`
"""
