"""Running operations and plans.

eager.py    one operation, on plain arrays
call.py     the jobs of one call, in one lease
stages.py   a plan: in one native loop for each stage, or tile by tile on files
profile.py  the time that each step took
lazy.py     a graph on a Dask array
"""
