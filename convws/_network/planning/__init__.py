"""Fitting a graph to its budget.

crop.py           the graph that computes one tile of another
stage.py          the steps between tensors that are kept whole, as the tiler sees them
stage_costs.py    the memory and the time of a stage, for each size of tile
partition.py      which tensors to keep whole, and each stage's size of tile
storage.py        which tensors share memory
lowering.py       a step's kernels
tile_program.py   one variant of tile, placed in memory and joined into one schedule
arena_plan.py     all the stages in one arena
cache.py          the traces and plans of the sizes that were met lately
report.py         the printed plan
"""
