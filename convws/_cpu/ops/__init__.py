"""The kernels of a network's steps that are not convolutions."""
