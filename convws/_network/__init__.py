"""Whole networks in one planned arena: trace a model, simplify it, tile it, place it, and run.

What a model is
    graph.py       tensors, and the steps between them
    operations.py  what a step does, and which part of its input a part of its result needs
    weights.py     a layer's weights; forms.py has their packed forms
Where it comes from
    primitives.py  operations on shapes, each recorded for a stand-in or run at once on arrays
    recording.py   the stand-in, and the steps so far
    functions.py   `convws.nn`; trace.py has the operators, and onnx/ reads files
    simplify.py    folding and fusing steps, and choosing layouts
How it runs
    crop.py        the graph that computes one tile of another
    stage.py       the steps between tensors that are kept whole, and their grid of tiles
    staging.py     which tensors to keep whole, and how large each stage's tiles are
    storage.py     which tensors share memory
    lowering.py    a step's kernels
    tile.py        one cropped graph, placed and made into one native program
    plan.py        all the stages in one arena, and the loop over their tiles
    limits.py      the memory that a network may use, and its leases
    planner.py     the traces and plans of the sizes that were met lately
    network.py     checking a call; lazy.py makes one on Dask, and report.py prints a plan
"""

from convws._network.network import Network

__all__ = ["Network"]
