"""The ways to run a call whose operands the kernels cannot simply address.

layer_tiles.py   a layer as the tiler sees it; tile_plans.py fits its tiles to the budget
host.py          arrays in host memory or in files; host_tiles.py copies those that need it
gpu.py           host arrays streamed through a GPU; gpu_copies.py moves their tiles
lazy.py          Dask arrays
filters.py       the ndimage filters, on any of those arrays
"""
