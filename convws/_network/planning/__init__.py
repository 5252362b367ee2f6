"""Fitting a graph to its budget.

crop.py           the graph that computes one tile of another
stage.py          the steps between tensors that are kept whole, as the tiler sees them
rolling.py        what each step computes and reads in each turn along one axis
turn_graph.py     the graph of one turn, with rings for the rows that outlive it
shares.py         how much of each tensor a tile or a turn holds
stage_costs.py    the memory and the time of a stage, for each size of tile and of turn
kept.py           sets of tensors that may be worth keeping whole
splitting.py      a graph in which the first rows of a large tensor can be kept
in_result.py      a tensor that can be kept in the result's own memory
partition.py      what is kept, and how each stage is cut
storage.py        which tensors share memory
lowering.py       a step's kernels
tile_program.py   one variant of tile, placed in memory and joined into one schedule
arena_plan.py     all the stages in one arena
halo.py           approximate tiles, each an image of its own
lengthening.py    one graph for the nearby lengths of a short signal
region.py         the graph that computes one region of the results
jobs.py           the plans of one call, and where in its arrays each runs
cache.py          the traces and plans of the sizes that were met lately
report.py         the printed plan
"""
