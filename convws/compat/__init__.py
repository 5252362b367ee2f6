"""Drop-in replacements for the convolutions of other libraries: `scipy`, `ndimage` and `torch`."""
