"""Calls that run tile by tile: on files, on complex numbers, through a GPU, and in Dask."""
