"""Whole networks in one planned arena: trace a model, simplify it, place its tensors, and run.

functions.py  `convws.nn`
trace.py      the stand-in that records a model
operations/   each step's shape and kernels
graph.py      the steps, simplified, and how long each tensor lives
blueprint.py  the batch tile, and where everything lies
network.py    checking a call, and running it
report.py     `print(net)`
"""

from convws._network.network import Network

__all__ = ["Network"]
