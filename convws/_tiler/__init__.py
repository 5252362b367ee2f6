"""The one tiler, which cuts layers, filters and networks alike. It knows no kernel.

windows.py   which inputs a range of a sliding window's outputs needs
sizing.py    ever smaller tiles, to choose from
grid.py      the tiles of anything that is `Tileable`, and their variants
loop.py      reading, computing and writing them in turn
dask.py      making a Dask task of each instead
"""
