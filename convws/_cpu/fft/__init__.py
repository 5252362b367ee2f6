"""Convolution by fast Fourier transform, in overlapping blocks (overlap-save).

The weights are real, so two blocks of input ride through each transform, as its real and its
imaginary part. Spectra stay in the scrambled order in which the forward transform leaves them.
"""
